"""Sending one request, on a turn's connections or a user's client."""

import functools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Self

import httpx
import trio

from .connections import Connections
from .direct import DirectTransport, is_httpx_patched
from .routes import Route
from .waiting import Closable, close_quietly

_PIECE_BYTES = 256 * 2**10
_DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
# A connection that was already closing fails in a round trip. Later, the server may have worked.
_ROUND_TRIP_SECONDS = 0.5


async def post(
    url: httpx.URL,
    headers: Mapping[str, str],
    body: bytes,
    *,
    via: Connections | httpx.AsyncClient,
    connect_timeout: float,
    on_resend: Callable[[], None] = lambda: None,
) -> httpx.Response:
    """Give the response with its body unread, following no redirect. Read it with `Body`.

    Raises `httpx.ConnectTimeout` if connecting takes too long. The caller bounds the rest.
    """
    upload = _Upload(body)
    if not isinstance(via, Connections):
        request = via.build_request("POST", url, headers=headers, content=body, timeout=None)
        request.stream = upload
        send = functools.partial(via.send, stream=True, follow_redirects=False)
        return await _Dialling(request, connect_timeout).watch(send)
    framing = {"host": url.netloc.decode(), "content-length": str(len(body))}
    request = httpx.Request("POST", url, headers={**framing, **headers}, stream=upload)
    route = route_of(via, url)
    kept = via.take(route)
    if isinstance(kept, DirectTransport) and is_httpx_patched():
        # It was made before the mock or the tracing began, and would go round them.
        await close_quietly(kept)
        kept = None
    while True:
        transport = kept or route.make_transport()
        sent_at = trio.current_time()
        try:
            if isinstance(transport, DirectTransport):
                request.extensions["timeout"] = {"connect": connect_timeout}
                response = await transport.handle_async_request(request)
            else:
                dialling = _Dialling(request, connect_timeout)
                response = await dialling.watch(transport.handle_async_request)
        except BaseException as error:
            is_prompt = trio.current_time() - sent_at < _ROUND_TRIP_SECONDS
            # A pool that was interrupted may keep a half-made connection for good.
            await close_quietly(transport)
            # A server may close an idle connection just as we use it.
            is_unanswered = getattr(kept, "is_unanswered", False)
            if not (is_unanswered and is_prompt and isinstance(error, _DROPPED)):
                upload.data = b""
                raise
            # Only once, on a new connection: the request itself may be what the server drops.
            kept = None
            on_resend()  # nothing tells us whether the server read it
        else:
            upload.data = b""  # httpx holds the request for as long as the response streams
            assert isinstance(response.stream, httpx.AsyncByteStream)
            response.stream = _ReturningStream(response.stream, via, route, transport)
            return response


def route_of(connections: Connections, url: httpx.URL) -> Route:
    """The proxy variables are read again only when the turn's URL changes."""
    last = connections.last_route
    if last is None or (last[0] is not url and last[0] != url):  # comparing URLs is slow
        last = connections.last_route = url, Route.to(url)
    return last[1]


class _Dialling:
    """Limits the time from a new connection's lookup until the request can be sent.

    httpx's own connect timeout leaves out a proxy's answer to CONNECT, and the SOCKS handshake.
    """

    def __init__(self, request: httpx.Request, seconds: float) -> None:
        self._request = request
        self._seconds = seconds
        self._half_made: Closable | None = None

    async def watch(
        self, send: Callable[[httpx.Request], Awaitable[httpx.Response]]
    ) -> httpx.Response:
        self._request.extensions["trace"] = self._trace
        self._scope = trio.CancelScope()
        try:
            with self._scope:
                return await send(self._request)
            raise httpx.ConnectTimeout("Connecting took too long.")
        finally:
            self._request.extensions.pop("trace", None)
            if self._half_made is not None:  # httpcore leaves it open if a handshake is cancelled
                await close_quietly(self._half_made)

    async def _trace(self, event: str, info: Mapping[str, Any]) -> None:
        if event.endswith((".connect_tcp.started", ".connect_unix_socket.started")):
            self._scope.deadline = trio.current_time() + self._seconds
        elif event.endswith(".connect_tcp.complete"):
            self._half_made = info["return_value"]
        elif event.endswith(".send_request_headers.started"):
            if info["request"].method == b"CONNECT":
                return
            self._scope.deadline, self._half_made = math.inf, None
            # The rest is of no use, and tracing it is not free.
            info["request"].extensions.pop("trace", None)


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
        transport: httpx.AsyncBaseTransport,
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
