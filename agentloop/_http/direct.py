"""An httpx transport for the usual case: one connection, straight to the server, over HTTP/1.1.

It costs a fraction of httpcore's CPU time. Proxies, a caller's own client, and a process in which
anything has patched httpx's transport, as tracing and mocks do, stay on httpcore.
"""

import contextlib
import os
import re
import ssl
import sys
import types
from typing import Self

import httpx
import trio

from .parsing import ResponseParser, asks_to_close
from .reads import PromptStream
from .sockets import Socket

_KEEP_ALIVE_SECONDS = 60
_ILLEGAL_IN_HEADER = re.compile(rb"[\0\r\n]")


def is_httpx_patched() -> bool:
    owners = [(httpx, httpx.AsyncHTTPTransport)]
    if httpcore := sys.modules.get("httpcore"):
        owners += [(httpcore, getattr(httpcore, "AsyncConnectionPool", object))]
    for package, owner in owners:
        method = vars(owner).get("handle_async_request")
        if type(method) is not types.FunctionType:
            return True
        if not method.__code__.co_filename.startswith(package.__path__[0] + os.sep):
            return True
    return False


class DirectTransport(httpx.AsyncBaseTransport):
    """Serves one request at a time. The connection is kept only after a whole, clean response.

    Attributes:
        is_unanswered: The latest request went over a kept connection, and no byte has come back.
    """

    def __init__(self, host: str, port: int, context: ssl.SSLContext | None) -> None:
        self.is_unanswered = False
        self._address = host, port, context
        self._idle: Socket | None = None
        self._idle_until = 0.0

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        head = _head_of(request)
        socket = self._take_idle() or await self._connect(request.extensions["timeout"]["connect"])
        try:
            assert isinstance(request.stream, httpx.AsyncByteStream)
            is_sent = False
            # A server may refuse a request and hang up before it has read it all. Read its reason.
            with contextlib.suppress(OSError):
                async for piece in request.stream:
                    if not head:  # A fast reader never makes us wait, and other tasks must run.
                        await trio.lowlevel.checkpoint()
                    await socket.send_all(head + piece)
                    head = piece = b""  # so that neither is held while the model thinks
                await socket.send_all(head)
                is_sent = True
            parser, rest = ResponseParser(), await socket.receive()
            self.is_unanswered &= not rest
            rest = parser.feed_head(rest)
            while not parser.status:
                rest = parser.feed_head(await socket.receive())
        except BaseException as error:
            socket.close()
            if isinstance(error, OSError):
                raise httpx.ReadError(str(error)) from error
            raise
        parser.keeps_alive &= is_sent and not asks_to_close(request.headers.raw)
        body = _Body(self, socket, parser, rest)
        return httpx.Response(parser.status, headers=parser.take_headers(), stream=body)

    def _take_idle(self) -> Socket | None:
        socket, self._idle = self._idle, None
        if socket is not None and not (
            trio.current_time() < self._idle_until and socket.is_quiet()
        ):
            socket.close()
            socket = None
        self.is_unanswered = socket is not None
        return socket

    async def _connect(self, seconds: float) -> Socket:
        with trio.move_on_after(seconds):
            try:
                return await Socket.connect(*self._address)
            except OSError as error:
                raise httpx.ConnectError(str(error)) from error
        raise httpx.ConnectTimeout("Connecting took too long.")

    def keep(self, socket: Socket) -> None:
        self._idle, self._idle_until = socket, trio.current_time() + _KEEP_ALIVE_SECONDS

    async def aclose(self) -> None:
        socket, self._idle = self._idle, None
        if socket is not None:
            socket.close()


def _head_of(request: httpx.Request) -> bytes:
    lines = [b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path)]
    lines += map(b": ".join, request.headers.raw)
    if _ILLEGAL_IN_HEADER.search(b"".join(lines)):
        raise httpx.LocalProtocolError("A header has a line break in it.")
    return b"\r\n".join([*lines, b"", b""])


class _Body(PromptStream):
    def __init__(
        self, transport: DirectTransport, socket: Socket, parser: ResponseParser, rest: bytes
    ) -> None:
        self._transport = transport
        self._socket: Socket | None = socket
        self._parser = parser
        self._rest = rest

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        parser = self._parser
        if self._rest:
            rest, self._rest = self._rest, b""
            if body := parser.feed_body(rest):
                return body
        while not parser.is_complete:
            parser.raise_if_corrupt()
            if self._socket is None:
                raise httpx.StreamClosed
            try:
                data = await self._socket.receive()
            except OSError as error:
                raise httpx.ReadError(str(error)) from error
            if body := parser.feed_body(data):
                return body
        raise StopAsyncIteration

    async def aclose(self) -> None:
        socket, self._socket = self._socket, None
        if socket is None:
            return
        if self._parser.is_complete and self._parser.keeps_alive and not self._rest:
            self._transport.keep(socket)
        else:
            socket.close()
