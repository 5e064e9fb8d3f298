"""Running a command that leaves nothing behind."""

import codecs
import contextlib
import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

import attrs
import trio

from .._hosts.crossings import either_loop
from .._hosts.threads import in_own_thread
from .._tools.context import ToolContext
from .._values.checks import require, require_count, require_seconds
from .._values.groups import bare_errors
from .._values.json import mend_surrogates
from ._process_group import Process, StrPath, end_group, is_credential, launch, wait_for_leader

_READ_BYTES = 64 * 2**10
_FULL_PIPE_BYTES = 2**20  # the most that Linux lets an ordinary process make a pipe hold
_MAX_GRACE = 60
_LINE_CHARS = 8192
_Decoder = codecs.getincrementaldecoder("utf-8")


@attrs.frozen(kw_only=True)
class CommandResult:
    """How a command ended. A tool can return it as it is.

    Attributes:
        returncode: The exit status, or minus the signal that ended it.
        stdout: Its head and tail, as UTF-8 with U+FFFD for what is not. A marker shows a cut.
        stderr: Likewise.
        stdout_cut_bytes: How much of the middle of `stdout` was left out.
        stderr_cut_bytes: Likewise.
        timed_out: Whether `timeout` passed before it had ended and its events were sent.
    """

    returncode: int
    stdout: str
    stderr: str
    stdout_cut_bytes: int = 0
    stderr_cut_bytes: int = 0
    timed_out: bool = False


@either_loop
async def run_command(
    argv: Sequence[StrPath],
    *,
    ctx: ToolContext[Any] | None = None,
    on_line: Callable[[str], object] | None = None,
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    stdin: str | bytes | None = None,
    timeout: float | None = None,  # noqa: ASYNC109 (a cancel scope would lose the output)
    max_output_bytes: int = 64 * 2**10,
    grace: float = 1.0,
) -> CommandResult:
    """Run a program, with no shell, in a process group of its own.

    However this ends, cancellation included, the whole group is gone first. A process that has
    moved to another group or session is out of reach. A failing status raises nothing.

    Args:
        argv: The program and its arguments.
        ctx: If given, each line is emitted as a custom event named "stdout" or "stderr".
        on_line: A quick sync function, called on Trio's thread with each line of either stream.
        cwd: The folder to run in.
        env: The whole environment. By default, this process's without its credentials.
        stdin: The whole input. By default, none.
        timeout: Seconds until the group is ended, time blocked in `emit` included.
        max_output_bytes: What is kept of each of stdout and stderr.
        grace: Seconds between SIGTERM and SIGKILL, at most 60.

    Raises:
        ConfigError: An argument cannot work, or the program cannot be started.
    """
    require_count("max_output_bytes", max_output_bytes, minimum=0)
    if timeout is not None:
        require_seconds("timeout", timeout)
    require_seconds("grace", grace, allow_zero=True)
    require(grace <= _MAX_GRACE, "grace", grace, f"at most {_MAX_GRACE} seconds")
    require(ctx is None or hasattr(ctx, "emit"), "ctx", ctx, "the tool's ToolContext")
    is_sync = callable(on_line) and not inspect.iscoroutinefunction(on_line)
    require(on_line is None or is_sync, "on_line", on_line, "a sync function")
    require(isinstance(stdin, str | bytes | bytearray | None), "stdin", stdin, "a str or bytes")
    if env is None:
        env = {k: v for k, v in os.environ.items() if not is_credential(k, v)}
    data = mend_surrogates(stdin).encode() if isinstance(stdin, str) else bytes(stdin or b"")
    deadline = trio.current_time() + (timeout or math.inf)
    process = await in_own_thread(lambda: launch(argv, cwd, env, feed=bool(data), setting="argv"))
    with contextlib.ExitStack() as pipes:
        for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
            pipes.enter_context(pipe)
        running = _RunningCommand(process, ctx, on_line, deadline)
        return await running.finish(data, max_output_bytes, grace)


class HeadAndTail:
    """Keeps the first and the last bytes of a stream, `max_bytes` in all."""

    def __init__(self, max_bytes: int) -> None:
        self.cut = 0
        self._tail_size = max_bytes // 2
        self._head_size = max_bytes - self._tail_size
        self._head = bytearray()
        self._tail = bytearray()

    def add(self, data: bytes) -> None:
        room = self._head_size - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        excess = max(0, len(self._tail) - self._tail_size)
        del self._tail[:excess]
        self.cut += excess

    def text(self) -> str:
        if not self.cut:
            return (self._head + self._tail).decode(errors="replace")
        # A character that the cut went through is left out, not shown as invalid.
        head = _Decoder("replace").decode(self._head)
        tail = self._tail[:3].lstrip(bytes(range(0x80, 0xC0))) + self._tail[3:]
        return f"{head}\n[... {self.cut:,} bytes left out ...]\n{tail.decode(errors='replace')}"


class Lines:
    """Splits a stream into lines, each with its newline. A long one comes in pieces."""

    def __init__(self) -> None:
        self._decoder = _Decoder("replace")
        self._rest = ""

    def split(self, data: bytes) -> list[str]:
        """The lines that `data` completes. Empty data ends the stream."""
        text = self._rest + self._decoder.decode(data, final=not data)
        lines, start = [], 0
        while start < len(text):
            end = text.find("\n", start, start + _LINE_CHARS) + 1 or start + _LINE_CHARS
            if end > len(text) and data:
                break
            lines.append(text[start:end])
            start = end
        self._rest = text[start:]
        return lines


class _RunningCommand:
    def __init__(
        self,
        process: Process,
        ctx: ToolContext[Any] | None,
        on_line: Callable[[str], object] | None,
        deadline: float,
    ) -> None:
        self._process, self._ctx, self._on_line, self._deadline = process, ctx, on_line, deadline
        self._timed_out = self._ended = False

    async def finish(self, data: bytes, max_output_bytes: int, grace: float) -> CommandResult:
        process = self._process
        assert process.stdout is not None
        assert process.stderr is not None
        stdout, stderr = HeadAndTail(max_output_bytes), HeadAndTail(max_output_bytes)
        with bare_errors():
            async with trio.open_nursery() as nursery:
                try:
                    nursery.start_soon(self._drain, "stdout", process.stdout, stdout)
                    nursery.start_soon(self._drain, "stderr", process.stderr, stderr)
                    if process.stdin is not None:
                        nursery.start_soon(self._feed, process.stdin, data)
                    with trio.move_on_at(self._deadline) as scope:
                        await wait_for_leader(process)
                    self._timed_out |= scope.cancelled_caught
                finally:
                    await self._end(grace)
        return CommandResult(
            returncode=-9 if process.returncode is None else process.returncode,
            stdout=stdout.text(),
            stderr=stderr.text(),
            stdout_cut_bytes=stdout.cut,
            stderr_cut_bytes=stderr.cut,
            timed_out=self._timed_out,
        )

    async def _end(self, grace: float) -> None:
        process = self._process
        try:
            await end_group(process, grace)
        finally:
            # A process that left the group may hold a pipe open for ever.
            self._ended = True
            for pipe in (process.stdin, process.stdout, process.stderr):
                if pipe is not None and not pipe.closed:
                    trio.lowlevel.notify_closing(pipe)

    async def _feed(self, pipe: IO[bytes], data: bytes) -> None:
        os.set_blocking(pipe.fileno(), False)
        rest = memoryview(data)
        with pipe, contextlib.suppress(BrokenPipeError, trio.ClosedResourceError):
            while rest and not self._ended:
                await trio.lowlevel.wait_writable(pipe)
                rest = rest[pipe.write(rest) or 0 :]

    async def _drain(self, name: str, pipe: IO[bytes], kept: HeadAndTail) -> None:
        os.set_blocking(pipe.fileno(), False)
        try:
            await self._keep(name, pipe, kept)
        except trio.Cancelled:
            # A child that writes as it cleans up must not block on a full pipe.
            with (
                trio.move_on_after(_MAX_GRACE, shield=True),
                contextlib.suppress(trio.ClosedResourceError),
            ):
                while not self._ended and pipe.read(_READ_BYTES) != b"":
                    await trio.lowlevel.wait_readable(pipe)
            raise

    async def _keep(self, name: str, pipe: IO[bytes], kept: HeadAndTail) -> None:
        lines = Lines()
        is_last = False
        while not is_last:
            if not self._ended:
                with contextlib.suppress(trio.ClosedResourceError):
                    await trio.lowlevel.wait_readable(pipe)
            is_last = self._ended
            data = pipe.read(_FULL_PIPE_BYTES if is_last else _READ_BYTES)  # None: nothing yet
            if data == b"":
                break
            if data:
                kept.add(data)
                await self._emit(name, lines, data)
        await self._emit(name, lines, b"")

    async def _emit(self, name: str, lines: Lines, data: bytes) -> None:
        if (self._ctx is None and self._on_line is None) or self._timed_out:
            return
        with trio.move_on_at(self._deadline) as scope:
            for line in lines.split(data):
                if self._on_line is not None:
                    self._on_line(line)
                if self._ctx is not None:
                    await self._ctx.emit(name, line)
        self._timed_out |= scope.cancelled_caught
