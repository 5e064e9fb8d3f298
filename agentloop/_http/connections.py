"""The connections of one turn, and the idle ones that are kept warm between turns.

Each is a transport of its own: one big httpx pool costs the square of its size.
"""

import errno
import os
from collections import OrderedDict, deque
from typing import TYPE_CHECKING

import trio

from .._values.errors import ModelError
from .waiting import Closable, close_quietly

if TYPE_CHECKING:
    from .routes import Route
    from .values import URL

IDLE_SECONDS = 60


class Pool:
    """Holds at most `capacity` connections, each for `IDLE_SECONDS`, while `run` runs."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        # Both oldest first. The newest is lent first, so that a surplus grows old and is closed.
        self._by_age: OrderedDict[Closable, tuple[Route, float]] = OrderedDict()
        self._by_route: dict[Route, deque[Closable]] = {}
        self._not_empty = trio.lowlevel.ParkingLot()
        self._closed = False

    def __len__(self) -> int:
        return len(self._by_age)

    def take(self, route: "Route") -> Closable | None:
        if (idle := self._by_route.get(route)) is None:
            return None
        transport = idle.pop()
        del self._by_age[transport]
        if not idle:
            del self._by_route[route]
        return transport

    async def give_back(self, route: "Route", transport: Closable) -> None:
        if self._closed:
            await close_quietly(transport)
            return
        self._by_age[transport] = route, trio.current_time() + IDLE_SECONDS
        self._by_route.setdefault(route, deque()).append(transport)
        self._not_empty.unpark()
        if len(self._by_age) > self._capacity:
            await self._close_oldest()

    async def run(self) -> None:
        """Close connections as they expire, and all of them when cancelled."""
        try:
            while True:
                if not self._by_age:
                    await self._not_empty.park()
                elif (expiry := next(iter(self._by_age.values()))[1]) > trio.current_time():
                    await trio.sleep_until(expiry)
                else:
                    await self._close_oldest()
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        self._closed = True
        while self._by_age:
            await self._close_oldest()

    async def _close_oldest(self) -> None:
        transport, (route, _) = self._by_age.popitem(last=False)
        self._by_route[route].popleft()
        if not self._by_route[route]:
            del self._by_route[route]
        await close_quietly(transport)


class Connections:
    """Keeps one connection to each origin between requests, and nothing of any request.

    It costs nothing until it is used, and stays fit for use after a cancelled request.
    """

    __slots__ = ("__weakref__", "_closed", "_idle", "_pool", "last_route")

    def __init__(self, pool: "Pool | None" = None) -> None:
        self._pool = pool
        self._idle: dict[Route, Closable] = {}
        self._closed = False
        self.last_route: tuple[URL, Route] | None = None

    def take(self, route: "Route") -> Closable | None:
        """An idle transport, if there is one. The caller must `give_back` or close it."""
        transport = self._idle.pop(route, None)
        if transport is None and self._pool is not None:
            transport = self._pool.take(route)
        return transport

    async def give_back(self, route: "Route", transport: Closable) -> None:
        """Keep a transport whose response has been closed."""
        if self._closed or route in self._idle:
            await close_quietly(transport)
        else:
            self._idle[route] = transport

    async def aclose(self) -> None:
        """Pass the connections on, or close them. Prompt, even under cancellation."""
        self._closed = True
        while self._idle:
            route, transport = self._idle.popitem()
            if self._pool is None:
                if set_aside := getattr(transport, "set_aside", None):  # httpcore's have none
                    set_aside()
                await close_quietly(transport)
            else:
                await self._pool.give_back(route, transport)


def out_of_descriptors(error: BaseException) -> ModelError | None:
    """The error to raise in place of this one, if that is its cause. Others may soon free some."""
    # By its text, since an extension module that cannot be opened gives an ImportError.
    for reason in map(os.strerror, (errno.ENFILE, errno.EMFILE)):
        if reason in str(error):
            return ModelError(
                f"The model cannot be reached, as no file descriptor is left: {reason}.",
                kind="network",
                next_action="Raise the limit on open files (`ulimit -n`), "
                "or run fewer turns at once with open_scheduler(max_turns=...).",
            )
    return None
