"""The connections of one turn.

A transport is either idle here or owned by exactly one request, so a request that fails
or is cancelled closes its own without touching another's.
"""

from typing import TYPE_CHECKING

from .closing import close_quietly

if TYPE_CHECKING:
    import httpx

    from .pool import Pool
    from .routes import Route


class Connections:
    """Keeps one connection to each origin between requests, and nothing of any request.

    It costs nothing until it is used, and stays fit for use after a cancelled request.
    """

    __slots__ = ("__weakref__", "_closed", "_idle", "_pool", "last_route")

    def __init__(self, pool: "Pool | None" = None) -> None:
        self._pool = pool
        self._idle: dict[Route, httpx.AsyncBaseTransport] = {}
        self._closed = False
        self.last_route: tuple[httpx.URL, Route] | None = None

    def take(self, route: "Route") -> "httpx.AsyncBaseTransport | None":
        """An idle transport, if there is one. The caller must `give_back` or close it."""
        transport = self._idle.pop(route, None)
        if transport is None and self._pool is not None:
            transport = self._pool.take(route)
        return transport

    async def give_back(self, route: "Route", transport: "httpx.AsyncBaseTransport") -> None:
        """Keep a transport whose response has been closed."""
        if self._closed or route in self._idle:
            await close_quietly(transport)
        else:
            self._idle[route] = transport

    async def aclose(self) -> None:
        """Pass the connections to the pool, or close them. Prompt, even under cancellation."""
        self._closed = True
        while self._idle:
            route, transport = self._idle.popitem()
            if self._pool is None:
                await close_quietly(transport)
            else:
                await self._pool.give_back(route, transport)
