"""Reading a turn's journal as it grows. A follower sees only what is committed."""

import contextlib
import math
from collections import deque
from collections.abc import Container, Iterator
from typing import Self
from weakref import WeakValueDictionary

import trio

from .._hosts.crossings import either_loop
from .._values.events import Event, TurnFinished
from ._database import Database
from ._reads import events_after

_PAGE_BYTES = 256 * 2**10  # which each stalled follower keeps in memory
# Reads that wait together are made in one batch, and one event can be megabytes. So only this
# many of a turn's followers read at once.
_READS_AT_ONCE = 4


class Signals:
    """Wakes a turn's followers when it may have news."""

    def __init__(self) -> None:
        self._watchers: dict[str, set[trio.Event]] = {}
        self._readers: WeakValueDictionary[str, trio.Semaphore] = WeakValueDictionary()

    def readers_of(self, turn_id: str) -> trio.Semaphore:
        return self._readers.setdefault(turn_id, trio.Semaphore(_READS_AT_ONCE))

    def fire(self, turn_id: str | None) -> None:
        """`None` stands for every turn."""
        for each in self._watchers if turn_id is None else [turn_id]:
            for event in self._watchers.get(each, ()):
                event.set()

    @contextlib.contextmanager
    def watch(self, turn_id: str) -> Iterator[trio.Event]:
        watchers = self._watchers.setdefault(turn_id, set())
        watchers.add(event := trio.Event())
        try:
            yield event
        finally:
            watchers.remove(event)
            if not watchers:
                del self._watchers[turn_id]


async def wait_for_news(changed: trio.Event, poll_seconds: float | None) -> None:
    with trio.move_on_after(math.inf if poll_seconds is None else poll_seconds):
        await changed.wait()


class Follower:
    """Holds one page at a time, so however slow it is, the turn does not notice."""

    def __init__(
        self, database: Database, signals: Signals, own: Container[str], turn_id: str, after: int
    ) -> None:
        self._database = database
        self._signals = signals
        self._own = own
        self._turn_id = turn_id
        self._after = after
        self._page: deque[Event] = deque()
        self._has_ended = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if trio.lowlevel.in_trio_task():
            await trio.lowlevel.checkpoint_if_cancelled()
        if not self._page:
            await self._wait_for_page()
        if not self._page:
            raise StopAsyncIteration
        return self._page.popleft()

    @either_loop
    async def _wait_for_page(self) -> None:
        while not (self._page or self._has_ended):
            # Watching from before the read, so that nothing falls between the two.
            with self._signals.watch(self._turn_id) as changed:
                await self.fetch()
                if not (self._page or self._has_ended):
                    poll = self._database.backend.poll_seconds
                    await wait_for_news(changed, None if self._turn_id in self._own else poll)

    async def fetch(self) -> None:
        async with self._signals.readers_of(self._turn_id):
            page, was_over = await self._database.read(
                lambda db: events_after(db, self._turn_id, self._after, _PAGE_BYTES)
            )
        self._page.extend(row.event for row in page)
        if page:
            self._after = page[-1].event.seq
        self._has_ended = isinstance(page[-1].event, TurnFinished) if page else was_over
