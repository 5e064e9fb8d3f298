"""The connections of one turn.

A transport is either idle in the lease or owned by exactly one request, so a request that fails
or is cancelled closes its own without touching another's.
"""

from typing import TYPE_CHECKING

from .closing import close_quietly

if TYPE_CHECKING:
    import httpx

    from .routes import Route


class Lease:
    """Keeps one connection to each origin between requests, and nothing of any request.

    It costs nothing until it is used, and stays fit for use after a cancelled request.
    """

    __slots__ = ("__weakref__", "_closed", "_idle")

    def __init__(self) -> None:
        self._idle: dict[Route, httpx.AsyncHTTPTransport] = {}
        self._closed = False

    def take(self, route: "Route") -> "httpx.AsyncHTTPTransport":
        """A transport for one request. The caller must `give_back` or close it."""
        return self._idle.pop(route, None) or route.make_transport()

    async def give_back(self, route: "Route", transport: "httpx.AsyncHTTPTransport") -> None:
        """Keep a transport whose response has been closed."""
        if self._closed or route in self._idle:
            await close_quietly(transport)
        else:
            self._idle[route] = transport

    async def aclose(self) -> None:
        """Close the connections. Prompt, safe under cancellation, and never raises."""
        self._closed = True
        while self._idle:
            await close_quietly(self._idle.popitem()[1])
