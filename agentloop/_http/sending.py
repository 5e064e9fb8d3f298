"""Sending one request, on a turn's connections or a user's client."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import trio

from .connections import Connections
from .direct import DirectTransport, is_httpx_patched
from .reads import AnyResponse
from .routes import Route, trusting_context
from .values import URL, errors
from .waiting import Closable, close_quietly

if TYPE_CHECKING:
    import httpx

_DROPPED = "ReadError", "WriteError", "RemoteProtocolError"
# A connection that was already closing fails in a round trip. Later, the server may have worked.
_ROUND_TRIP_SECONDS = 0.5


async def post(
    url: URL,
    headers: Mapping[str, str],
    body: bytes,
    *,
    via: "Connections | httpx.AsyncClient",
    connect_timeout: float,
    on_resend: Callable[[], None] = lambda: None,
) -> AnyResponse:
    """Give the response with its body unread, following no redirect. Read it with `Body`.

    Raises `ConnectTimeout` if connecting takes too long. The caller bounds the rest.
    """
    if not isinstance(via, Connections):
        from .via_httpx import post_on_client

        return await post_on_client(via, url, headers, body, connect_timeout)
    headers = {"host": url.netloc, "content-length": str(len(body)), **headers}
    route = route_of(via, url)
    kept = via.take(route)
    if kept is None and route.scheme == "https" and not route.proxy:
        context = trusting_context(route.ca_variable)
        kept = DirectTransport.from_spare(route.ascii_host, route.port, context)
    if isinstance(kept, DirectTransport) and is_httpx_patched():
        # It was made before the mock or the tracing began, and would go round them.
        await close_quietly(kept)
        kept = None
    while True:
        transport = kept or _make_transport(route)
        give_back = functools.partial(via.give_back, route, transport)
        sent_at = trio.current_time()
        try:
            if isinstance(transport, DirectTransport):
                response = await transport.post(url, headers, body, connect_timeout)
                response.on_close = give_back
                return response
            from .via_httpx import CoreTransport

            assert isinstance(transport, CoreTransport)
            return await transport.post(url, headers, body, connect_timeout, give_back)
        except BaseException as error:
            is_prompt = trio.current_time() - sent_at < _ROUND_TRIP_SECONDS
            # A pool that was interrupted may keep a half-made connection for good.
            await close_quietly(transport)
            # A server may close an idle connection just as we use it.
            is_unanswered = getattr(kept, "is_unanswered", False)
            if not (is_unanswered and is_prompt and isinstance(error, errors(*_DROPPED))):
                raise
            # Only once, on a new connection: the request itself may be what the server drops.
            kept = None
            on_resend()  # nothing tells us whether the server read it


def _make_transport(route: Route) -> Closable:
    context = trusting_context(route.ca_variable) if route.scheme == "https" else None
    if not route.proxy and not is_httpx_patched():
        return DirectTransport(route.ascii_host, route.port, context)
    from .via_httpx import make_transport

    return make_transport(route, context)


def route_of(connections: Connections, url: URL) -> Route:
    """The proxy variables are read again only when the turn's URL changes."""
    last = connections.last_route
    if last is None or last[0] is not url:
        last = connections.last_route = url, Route.to(url)
    return last[1]
