"""Requests that need httpx: on a user's client, through a proxy, or under a patch on httpx."""

import functools
import importlib
import math
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Self

import httpx
import trio

from .direct import UPLOAD_BYTES
from .routes import Route, trusting_context
from .values import URL
from .waiting import Closable, close_quietly

_OnClose = Callable[[], Awaitable[None]]
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=1, keepalive_expiry=60)


async def post_on_client(
    client: httpx.AsyncClient, url: URL, headers: Mapping[str, str], body: bytes, seconds: float
) -> httpx.Response:
    request = client.build_request("POST", str(url), headers=headers, content=body, timeout=None)
    request.stream = _Upload(body)
    send = functools.partial(client.send, stream=True, follow_redirects=False)
    return await _Dialling(request, seconds).watch(send)


def make_transport(route: Route, context: ssl.SSLContext | None) -> "CoreTransport":
    proxy_context = trusting_context() if route.proxy.startswith("https:") else None
    try:
        proxy = httpx.Proxy(route.proxy, ssl_context=proxy_context) if route.proxy else None
        kind = _SocksTransport if route.proxy.startswith("socks") else CoreTransport
        return kind(verify=context or _unused_context(), proxy=proxy, limits=_LIMITS)
    except (ImportError, ValueError, httpx.InvalidURL) as error:
        unusable = route.proxy_error(error, "httpx")
    raise unusable  # outside the handler, whose error quotes the URL with its password


@functools.cache
def _unused_context() -> ssl.SSLContext:
    """For plain HTTP, where httpx would still load every certificate. It trusts nobody."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class CoreTransport(httpx.AsyncHTTPTransport):
    """httpx's transport, with `is_unanswered` as in `DirectTransport`.

    httpcore raises the same error for half a head as for none, so its reads have to be watched.
    """

    is_unanswered = False
    _kept: Any = None

    async def post(
        self, url: URL, headers: Mapping[str, str], body: bytes, seconds: float, on_close: _OnClose
    ) -> httpx.Response:
        upload = _Upload(body)
        request = httpx.Request("POST", str(url), headers=headers, stream=upload)
        try:
            response = await _Dialling(request, seconds).watch(self.handle_async_request)
        finally:
            upload.data = b""  # httpx holds the request for as long as the response streams
        assert isinstance(response.stream, httpx.AsyncByteStream)
        response.stream = _ReturningStream(response.stream, on_close)
        return response

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        kept, self._kept, self.is_unanswered = self._kept, None, False

        async def first_read(*arguments: Any, **options: Any) -> bytes:
            del kept.read
            self.is_unanswered = True
            data: bytes = await kept.read(*arguments, **options)
            self.is_unanswered = not data
            return data

        if kept is not None:
            kept.read = first_read
        try:
            response = await super().handle_async_request(request)
        finally:
            if kept is not None:
                vars(kept).pop("read", None)
        self._kept = response.extensions.get("network_stream")
        return response


class _SocksTransport(CoreTransport):
    """httpx lets socksio's own error through when a proxy hangs up or does not speak SOCKS."""

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            return await super().handle_async_request(request)
        except importlib.import_module("socksio").SOCKSError as error:
            raise httpx.ProxyError(str(error), request=request) from error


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
        piece = self._upload.data[self._offset : self._offset + UPLOAD_BYTES]
        if not piece:
            raise StopAsyncIteration
        self._offset += len(piece)
        return piece


class _ReturningStream(httpx.AsyncByteStream):
    """A response body whose closing returns the transport to the turn's connections."""

    def __init__(self, stream: httpx.AsyncByteStream, on_close: _OnClose) -> None:
        self._stream = stream
        self._on_close = on_close

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._stream)

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            await self._on_close()
