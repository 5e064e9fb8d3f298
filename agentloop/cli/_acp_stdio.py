"""JSON-RPC on standard input and output, a message to a line.

The `acp` package's own connection runs on asyncio, and reads a line of any length.
"""

import contextlib
import io
import itertools
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any, BinaryIO

import jiter
import trio
from acp import RequestError

from .._threads.records import Json
from .._values import json

MAX_MESSAGE_BYTES = 32 * 2**20
_MAX_OPEN_REQUESTS = 256
_LAST_ANSWERS_SECONDS = 3
Handler = Callable[[str, Any], Awaitable[Json]]


class _Log(io.FileIO):
    """The editor reads it. Once that has died, a `print` must not break a tool's clean-up."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def take_stdio() -> tuple[BinaryIO, int]:
    """Give the editor's pipes. To all other code, stdin is now empty and stdout is stderr.

    This is done to the descriptors, which child processes and C code use too, and it is never
    undone, since an `atexit` function may print.
    """
    source, sink = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    log = io.BufferedWriter(_Log(2, "w", closefd=False))
    sys.stderr = io.TextIOWrapper(log, sys.stderr.encoding, "backslashreplace", line_buffering=True)
    return open(source, "rb", closefd=False), sink


class Peer:
    """The editor. Threads do the I/O, as its ends may be pipes, sockets or files, on any system."""

    def __init__(self, source: BinaryIO, sink: int) -> None:
        self._source, self._sink = source, sink
        # One task writes, so that a cancelled sender cannot leave half a line.
        self._outgoing, self._unwritten = trio.open_memory_channel[bytes](32)
        self._ids = itertools.count(1)
        self._awaited: dict[int, trio.MemorySendChannel[Any]] = {}

    async def serve(self, handle: Handler, on_hangup: Callable[[], None]) -> None:
        """Answer each request in a task of its own, until either pipe is closed."""
        async with trio.open_nursery() as writing:
            writing.start_soon(self._write, writing.cancel_scope)
            async with self._outgoing, trio.open_nursery() as requests:
                while line := await self._read_line():
                    if line.strip():
                        await self._receive(line, handle, requests)
                on_hangup()
                writing.cancel_scope.relative_deadline = _LAST_ANSWERS_SECONDS

    async def notify(self, method: str, params: Json) -> None:
        await self._send(method=method, params=params)

    async def request(self, method: str, params: Json) -> Any:
        """The result, or `None` if the editor answers with an error."""
        id = next(self._ids)
        self._awaited[id], answer = trio.open_memory_channel[Any](1)
        try:
            await self._send(id=id, method=method, params=params)
            return await answer.receive()
        finally:
            self._awaited.pop(id, None)

    async def _send(self, **fields: object) -> None:
        await self._outgoing.send(json.dumps({"jsonrpc": "2.0", **fields}) + b"\n")

    async def _write(self, serving: trio.CancelScope) -> None:
        try:
            async for line in self._unwritten:
                waiting = self._unwritten.statistics().current_buffer_used
                lines = [line, *(self._unwritten.receive_nowait() for _ in range(waiting))]
                rest = memoryview(b"".join(lines))
                while rest:
                    rest = rest[await _in_thread(os.write, self._sink, rest) :]
        except OSError:  # on Windows, a closed pipe is no ConnectionError
            serving.cancel()

    async def _read_line(self) -> bytes:
        """Of a line that is too long, only the start is kept."""
        try:
            line = rest = await _in_thread(self._source.readline, MAX_MESSAGE_BYTES + 1)
            while rest and not rest.endswith(b"\n") and len(line) > MAX_MESSAGE_BYTES:
                rest = await _in_thread(self._source.readline, 2**20)
        except ConnectionError:
            return b""
        return bytes(line)

    async def _receive(self, line: bytes, handle: Handler, requests: trio.Nursery) -> None:
        message, error = _parse(line)
        id, method = message.get("id"), message.get("method")
        if method is None and "id" in message and message.keys() & {"result", "error"}:
            if type(id) is int and (waiter := self._awaited.pop(id, None)):
                waiter.send_nowait(None if error else message.get("result"))
            if error is None:  # perhaps late, as after a cancellation
                return
            id = None
        is_id = id is None or type(id) in (int, str)
        if not (error or (is_id and isinstance(method, str) and message.get("jsonrpc") == "2.0")):
            error = RequestError(-32600, 'Send one object with "jsonrpc", "method" and "id".')
        if not error and "id" in message and len(requests.child_tasks) >= _MAX_OPEN_REQUESTS:
            error = RequestError(-32603, "Too many requests are open. Wait for their answers.")
        if error:
            await self._send(id=id if is_id else None, error=error.to_error_obj())
        else:
            await requests.start(self._answer, handle, message)

    async def _answer(
        self, handle: Handler, message: Json, task_status: trio.TaskStatus[None]
    ) -> None:
        # The next line is read only once this task waits, so no cancel can overtake its prompt.
        task_status.started()
        try:
            answer = {"result": await handle(message["method"], message.get("params"))}
        except RequestError as error:
            answer = {"error": error.to_error_obj()}
        if "id" in message:
            await self._send(id=message["id"], **answer)


def _parse(line: bytes) -> tuple[Json, RequestError | None]:
    message, error = None, None
    if len(line) > MAX_MESSAGE_BYTES:
        error = RequestError(-32600, f"The message is over {MAX_MESSAGE_BYTES:,} bytes. Send less.")
        with contextlib.suppress(ValueError):  # with its id, the editor need not wait for ever
            message = jiter.from_json(line[:4096], partial_mode=True)
    else:
        try:
            message = json.loads(line)
        except ValueError:
            error = RequestError(-32700, "The line is not JSON. Send one message a line, in UTF-8.")
    return message if isinstance(message, dict) else {}, error


async def _in_thread(function: Callable[..., Any], *args: object) -> Any:
    limiter = trio.CapacityLimiter(1)  # tools may have taken all of the default one
    return await trio.to_thread.run_sync(function, *args, abandon_on_cancel=True, limiter=limiter)
