"""Reading a turn's journal as it grows: from memory if it runs here, or else from the database.

A follower sees only what is committed, unless it is *eager*. Then it also gets each delta that
continues a committed one. A crash may lose those, but they open nothing, so the `Retrying` that
follows voids them along with the rest.
"""

import contextlib
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol, Self
from weakref import WeakValueDictionary

import trio

from .._hosts.crossings import either_loop
from .._values.events import Event, ReasoningDelta, TextDelta, ToolCallDelta, TurnFinished
from .._values.serial import load_event
from ._database import Database
from ._reads import events_after

_PAGE_BYTES = 256 * 2**10  # which each stalled follower keeps in memory
# Reads that wait together are made in one batch, and one event can be megabytes. So only this
# many of a turn's followers read at once.
_READS_AT_ONCE = 4
_EVENT_BYTES = 128  # in memory, besides its text

Delta = TextDelta | ReasoningDelta | ToolCallDelta


class Signals:
    """Wakes a turn's followers when it may have news."""

    def __init__(self) -> None:
        self.is_closed = False
        self._watchers: dict[str, set[trio.Event]] = {}
        self._readers: WeakValueDictionary[str, trio.Semaphore] = WeakValueDictionary()

    def readers_of(self, turn_id: str) -> trio.Semaphore:
        return self._readers.setdefault(turn_id, trio.Semaphore(_READS_AT_ONCE))

    def fire(self, turn_id: str | None) -> None:
        """`None` stands for every turn."""
        for each in self._watchers if turn_id is None else [turn_id]:
            for event in self._watchers.get(each, ()):
                event.set()

    def close(self) -> None:
        self.is_closed = True
        self.fire(None)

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


class Tail:
    """A running turn's latest events: those of its last write, and all since.

    Attributes:
        committed: The `seq` up to which the store has them.
        eagerness: Of the followers that it has had.
    """

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.committed = 0
        self.eagerness: set[bool] = set()
        # Any event but a continuing delta is kept as it is stored, since its values may change.
        self._events: list[Delta | str] = []
        self._before = 0  # the `seq` before the first
        self._written = 0
        self._open_part: object = None

    def add(self, event: Event, dumped: str) -> bool:
        """True if the event only continues the one before."""
        before, self._open_part = self._open_part, None
        if isinstance(event, Delta) and event.text:
            self._open_part = event.call_id if isinstance(event, ToolCallDelta) else type(event)
            if self._open_part == before:
                self._events.append(event)
                return True
        self._events.append(dumped)
        return False

    def note_written(self, count: int, last_seq: int) -> None:
        del self._events[: self._written]
        self._written, self.committed, self._before = count, last_seq, last_seq - count

    def page_after(self, seq: int, is_eager: bool) -> list[Event] | None:
        """`None` if it does not reach back so far."""
        if seq < self._before:
            return None
        page: list[Event] = []
        size = 0
        for index in range(seq - self._before, len(self._events) if is_eager else self._written):
            kept = self._events[index]
            size += _EVENT_BYTES + len(kept if isinstance(kept, str) else kept.text)
            if (page and size > _PAGE_BYTES) or (isinstance(kept, str) and index >= self._written):
                break
            if isinstance(kept, str) and len(kept) > _PAGE_BYTES:
                return None  # so that it is decoded on a thread, and by few at once
            page.append(load_event(kept) if isinstance(kept, str) else kept)
        return page


class _HasTail(Protocol):
    tail: Tail


class Follower:
    """Holds one page at a time, so however slow it is, the turn does not notice."""

    def __init__(
        self,
        database: Database,
        signals: Signals,
        own: Mapping[str, _HasTail],
        turn_id: str,
        after: int,
        *,
        is_eager: bool = False,
    ) -> None:
        self._database = database
        self._signals = signals
        self._own = own
        self._turn_id = turn_id
        self._is_eager = is_eager
        # What it has had between these two are deltas of `_owner`'s, which may never be stored.
        self._committed = self._after = after
        self._owner = ""
        self._page: deque[Event] = deque()
        self._has_ended = False

    @property
    def has_more_now(self) -> bool:
        return bool(self._page)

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
                if self._page or self._has_ended:
                    return
                if self._turn_id in self._own:
                    await changed.wait()
                else:
                    await wait_for_news(changed, self._database.backend.poll_seconds)

    async def fetch(self) -> None:
        if self._take_from_tail():
            return
        while True:
            async with self._signals.readers_of(self._turn_id):
                page, was_over = await self._database.read(
                    lambda db: events_after(db, self._turn_id, self._committed, _PAGE_BYTES)
                )
            self._take_stored(row.event for row in page)
            self._has_ended = isinstance(page[-1].event, TurnFinished) if page else was_over
            if self._page or not page:
                return

    def _take_stored(self, events: Iterable[Event]) -> None:
        for event in events:
            self._committed = event.seq
            # Anything but a delta in a place that it has passed is a new owner's, so it goes back.
            if event.seq > self._after or not isinstance(event, Delta):
                self._after = event.seq
                self._page.append(event)

    def _take_from_tail(self) -> bool:
        """False if only the database can tell what comes next."""
        if (journal := self._own.get(self._turn_id)) is None or self._signals.is_closed:
            return False
        tail = journal.tail
        tail.eagerness.add(self._is_eager)
        is_anothers = self._after > self._committed and self._owner != tail.owner
        if is_anothers or self._committed > tail.committed:
            return False
        page = tail.page_after(self._after, self._is_eager)
        if page:
            self._page.extend(page)
            self._after, self._has_ended = page[-1].seq, isinstance(page[-1], TurnFinished)
        self._committed, self._owner = min(self._after, tail.committed), tail.owner
        return page is not None
