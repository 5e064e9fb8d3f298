"""Sending one request, on a turn's connections or a user's client. The caller bounds the time."""

from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

import httpx

from .closing import Closable, close_quietly
from .connections import Connections
from .routes import Route

_PIECE_BYTES = 256 * 2**10
_DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)


async def post(
    url: httpx.URL, headers: Mapping[str, str], body: bytes, *, via: Connections | httpx.AsyncClient
) -> httpx.Response:
    """Give the response with its body unread, following no redirect. Read it with `Body`."""
    upload = _Upload(body)
    if not isinstance(via, Connections):
        request = via.build_request("POST", url, headers=headers, content=body, timeout=None)
        request.stream = upload
        return await via.send(request, stream=True, follow_redirects=False)
    framing = {"host": url.netloc.decode(), "content-length": str(len(body))}
    try:
        request = httpx.Request("POST", url, headers={**framing, **headers}, stream=upload)
        return await _send(via, route_of(via, url), request)
    finally:
        # httpx holds the request for as long as the response streams.
        upload.data = b""


def route_of(connections: Connections, url: httpx.URL) -> Route:
    """The proxy variables are read again only when the turn's URL changes."""
    last = connections.last_route
    if last is None or (last[0] is not url and last[0] != url):  # comparing URLs is slow
        last = connections.last_route = url, Route.to(url)
    return last[1]


async def _send(connections: Connections, route: Route, request: httpx.Request) -> httpx.Response:
    while True:
        transport = connections.take(route)
        dialling = _Dialling(request.extensions)
        try:
            response = await transport.handle_async_request(request)
        except BaseException as error:
            # A pool that was interrupted may keep a half-made connection for good.
            await close_quietly(transport)
            if dialling.socket is not None:
                await close_quietly(dialling.socket)
            # A server may close an idle connection just as we use it.
            if dialling.began or not isinstance(error, _DROPPED):
                raise
        else:
            assert isinstance(response.stream, httpx.AsyncByteStream)
            response.stream = _ReturningStream(response.stream, connections, route, transport)
            return response


class _Dialling:
    """Notes a new connection. httpcore leaves its socket open if a TLS handshake is cancelled."""

    def __init__(self, extensions: dict[str, Any]) -> None:
        self.began = False
        self.socket: Closable | None = None
        self._extensions = extensions
        extensions["trace"] = self

    async def __call__(self, event: str, info: Mapping[str, Any]) -> None:
        if event.endswith(".connect_tcp.started"):
            self.began = True
            return
        if event.endswith(".connect_tcp.complete"):
            self.socket = info["return_value"]
        self._extensions.pop("trace", None)  # the rest is of no use, and tracing it is not free


class _Upload(httpx.AsyncByteStream):
    """A request body. httpx's own is a generator, which warns if a stop interrupts the sending."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    def __aiter__(self) -> AsyncIterator[bytes]:
        return _Pieces(self)


class _Pieces:
    def __init__(self, upload: _Upload) -> None:
        self._upload = upload
        self._offset = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        piece = self._upload.data[self._offset : self._offset + _PIECE_BYTES]
        if not piece:
            raise StopAsyncIteration
        self._offset += len(piece)
        return piece


class _ReturningStream(httpx.AsyncByteStream):
    """A response body whose closing returns the transport to the turn's connections."""

    def __init__(
        self,
        stream: httpx.AsyncByteStream,
        connections: Connections,
        route: Route,
        transport: httpx.AsyncHTTPTransport,
    ) -> None:
        self._stream = stream
        self._connections = connections
        self._route = route
        self._transport = transport

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._stream)

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            await self._connections.give_back(self._route, self._transport)
