"""A server in a child process. The SDK's own transport has no cap on a line."""

import os
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import IO

import anyio
import trio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

from .._hosts.threads import in_own_thread
from .._values import json
from .._values.checks import require
from .._values.log import logger
from .._values.secrets import SHORTEST_SECRET, Secrets
from ..toolkit._commands import Lines
from ..toolkit._process_group import Process, StrPath, end_group, launch, wait_for_leader
from ._messages import Streams, too_large

_GRACE_SECONDS = 1
_EDGE_BYTES = 256
_LAST_WORDS_CHARS = 2000

# A reply that cannot be parsed still shows its id, before or after the payload.
_VERSION = rb'(?:"jsonrpc":"2\.0",?)?'
_ID_FIRST = re.compile(rb'\{%b"id":(\d+),%b"(?:result|error)"' % (_VERSION, _VERSION))
_ID_LAST = re.compile(rb'"id":(\d+),?%b\}$' % _VERSION)


class StdioServer:
    remedy = "Check that command= runs an MCP server on stdio, and that env= has what it needs."

    def __init__(
        self,
        command: Sequence[StrPath],
        env: Mapping[str, str] | None,
        cwd: StrPath | None,
        max_bytes: int,
    ) -> None:
        self._command, self._cwd, self._max_bytes = command, cwd, max_bytes
        require(isinstance(env, Mapping | None), "env", env, "a dict")
        self._env = {**get_default_environment(), **(env or {})}
        self.secrets = Secrets().add(*map(str, (env or {}).values()), shortest=SHORTEST_SECRET)
        self.label = "process"
        self._stderr_tail = ""
        self._process: Process | None = None
        self._overflowed = False

    def explain(self, error: BaseException) -> str | None:
        return too_large(self._max_bytes) if self._overflowed else None

    def was_never_sent(self, error: BaseException) -> bool:
        return False  # a pipe does not tell what its reader took

    def last_words(self) -> str:
        status = self._process and self._process.returncode
        exited = "" if status is None else f" It exited with status {status}."
        return exited + (f" Its stderr ended: {self._stderr_tail!r}." if self._stderr_tail else "")

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Streams]:
        self._process, self._stderr_tail, self._overflowed = None, "", False
        self._process = process = await in_own_thread(self._launch)
        try:
            with ExitStack() as stack:
                stdin, stdout, stderr = (
                    _take_pipe(pipe, stack)
                    for pipe in (process.stdin, process.stdout, process.stderr)
                )
                received, incoming = anyio.create_memory_object_stream[SessionMessage]()
                outgoing, unsent = anyio.create_memory_object_stream[SessionMessage]()
                for end in (received, incoming, outgoing, unsent):
                    stack.enter_context(end)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_write, unsent, stdin)
                    nursery.start_soon(self._read, stdout, received)
                    nursery.start_soon(self._log, stderr)
                    nursery.start_soon(_outlive, process, received)
                    try:
                        yield incoming, outgoing
                    finally:
                        outgoing.close()  # which closes stdin, the protocol's request to exit
                        with trio.move_on_after(_GRACE_SECONDS):
                            await wait_for_leader(process)
                        await end_group(process, _GRACE_SECONDS)
                    nursery.cancel_scope.cancel()
        finally:
            await end_group(process, _GRACE_SECONDS)

    def _launch(self) -> Process:
        process = launch(self._command, self._cwd, self._env, feed=True, setting="command")
        self.label = repr(os.fspath(self._command[0]))  # its arguments may hold secrets
        self._command = tuple(self._command)  # a restart runs the same thing, in the same folder
        with suppress(OSError):  # ours may have been deleted
            self._cwd = Path(self._cwd or "").absolute()
        return process

    async def _read(
        self, stdout: trio.abc.ReceiveStream, received: MemoryObjectSendStream[SessionMessage]
    ) -> None:
        line = bytearray()
        is_cut = False
        with received, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            while data := bytes(await stdout.receive_some()):
                for index, piece in enumerate(data.split(b"\n")):
                    if index:
                        message = self._refuse(line) if is_cut else _parse(line)
                        line.clear()
                        is_cut = False
                        if self._overflowed:
                            return
                        if message:
                            await received.send(message)
                    line += piece
                    is_cut = is_cut or len(line) > self._max_bytes
                    if is_cut:
                        del line[_EDGE_BYTES:-_EDGE_BYTES]
                data = piece = b""  # an idle session keeps nothing of the last result

    def _refuse(self, line: bytearray) -> SessionMessage | None:
        message = _failed_reply(line, too_large(self._max_bytes))
        # With no id, any call might wait for ever, so the connection ends.
        self._overflowed = message is None
        return message

    async def _log(self, stderr: trio.abc.ReceiveStream) -> None:
        lines = Lines()
        while True:
            data = bytes(await stderr.receive_some())
            for line in lines.split(data):
                said = self.secrets.hide(line)
                self._stderr_tail = (self._stderr_tail + said)[-_LAST_WORDS_CHARS:]
                logger.info("MCP server %s: %r", self.label, said.rstrip())
            if not data:
                return


def _take_pipe(pipe: IO[bytes] | None, stack: ExitStack) -> "trio.lowlevel.FdStream":
    assert pipe is not None
    with pipe:
        stream = trio.lowlevel.FdStream(os.dup(pipe.fileno()))
    stack.callback(stream.close)
    return stream


async def _outlive(process: Process, received: MemoryObjectSendStream[SessionMessage]) -> None:
    """End the connection when the server exits, even if a child of it holds the pipe open."""
    await wait_for_leader(process)
    await end_group(process, _GRACE_SECONDS)
    await trio.sleep(_GRACE_SECONDS)  # for replies that are still in the pipe
    received.close()


async def _write(
    unsent: MemoryObjectReceiveStream[SessionMessage], stdin: trio.abc.SendStream
) -> None:
    with unsent, suppress(trio.BrokenResourceError):
        async with stdin:
            async for each in unsent:
                await stdin.send_all(
                    json.dumps(each.message.model_dump(by_alias=True, exclude_unset=True)) + b"\n"
                )
                del each


def _parse(line: bytearray) -> SessionMessage | None:
    """`None` for noise, such as a banner printed to stdout."""
    validate = types.jsonrpc_message_adapter.validate_json
    with suppress(ValueError):
        return SessionMessage(validate(line, by_name=False))
    with suppress(ValueError, TypeError):  # JavaScript servers can send half a surrogate pair
        return SessionMessage(validate(json.dumps(json.loads(line)), by_name=False))
    return _failed_reply(line, "The server's reply is not valid JSON-RPC.")


def _failed_reply(line: bytearray, reason: str) -> SessionMessage | None:
    head, tail = (b"".join(edge.split()) for edge in (line[:_EDGE_BYTES], line[-_EDGE_BYTES:]))
    found = _ID_FIRST.match(head) or (b'"method"' not in head[:32] and _ID_LAST.search(tail))
    if not found or not head.startswith(b"{"):
        return None
    error = types.ErrorData(code=types.PARSE_ERROR, message=reason)
    return SessionMessage(types.JSONRPCError(jsonrpc="2.0", id=int(found[1]), error=error))
