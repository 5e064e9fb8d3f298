"""A turn's events, on their way to its consumer.

Invariants:

- An event gets its `seq` as it enters, never before, so a sender that is cancelled while it waits
  leaves no gap.
- An event stays here until a reader returns it, so a reader that is cancelled loses none.
- At most `capacity` events are unread, plus those that `put` forced in: one for each call or
  sub-agent that ended while stopping, and those of calls that were answered without running.
- After `stop_waiting`, no sender waits here: an event that finds no room is dropped and counted.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

import trio
from trio.lowlevel import Abort, current_task, reschedule, wait_task_rescheduled

from .._values.events import Event, TurnFinished

# The slots' own setters: events are frozen, and these are faster than `object.__setattr__`.
_set_turn_id, _set_step, _set_seq = (
    vars(Event)[name].__set__ for name in ("turn_id", "step", "seq")
)


class Tap(Protocol):
    """Gets every event too, even those that the consumer discards, and can hold senders up."""

    def blocker(self) -> trio.lowlevel.ParkingLot | None:
        """Where senders must wait until it has room; `None` if it has."""

    def wake(self) -> None:
        """Wake all who wait there, so that they look again."""

    def record(self, event: Event) -> None: ...


class Outbox:
    def __init__(self, turn_id: str, capacity: int, step: int, seq: int) -> None:
        self.seq = seq
        self.dropped = 0
        self.step = step
        self._stopping = False
        self._tap: Tap | None = None
        self._turn_id = turn_id
        self._capacity = capacity
        self._events: deque[Event] = deque()
        self._last: TurnFinished | None = None
        self._room = trio.lowlevel.ParkingLot()
        self._is_closed = False
        self._readers: dict[Callable[[], object], None] = {}  # what wakes each, while it waits
        self._is_read_off_trio = False
        self._discarders = 0
        self._read_since_yield = 0

    @property
    def unread(self) -> int:
        return len(self._events)

    @property
    def senders_waiting(self) -> int:
        return len(self._room)

    def begin_step(self, number: int) -> None:
        self.step = number

    def set_tap(self, tap: Tap | None) -> None:
        self._tap = tap

    def stop_waiting(self) -> None:
        """Those who wait already go on at the next `wake_senders`."""
        self._stopping = True

    def offer_or_drop(self, event: Event) -> bool:
        """Send the event if there is room, or else count it as dropped. True if it was sent."""
        before = self.seq
        if not self.offer(event):
            self.dropped += 1
        return self.seq > before

    def offer(self, event: Event) -> bool:
        """Send the event, or drop it if the turn is stopping. False if it has to wait."""
        tap = self._tap
        if len(self._events) < self._capacity and (tap is None or tap.blocker() is None):
            self.put(event)
        elif self._stopping:
            self.dropped += 1
        else:
            return False
        return True

    async def send(self, event: Event) -> None:
        while not self.offer(event):
            await self.wait_for_room()

    def has_room(self) -> bool:
        """Whether an event fits, or nobody waits any more because the turn is stopping."""
        return self.blocker() is None

    def blocker(self) -> trio.lowlevel.ParkingLot | None:
        """Where a sender has to wait, if it has to."""
        if self._stopping:
            return None
        if len(self._events) >= self._capacity:
            return self._room
        return None if self._tap is None else self._tap.blocker()

    async def wait_for_room(self) -> None:
        """Not a checkpoint unless it waits."""
        if self._is_read_off_trio and not self._room and not self.has_room():
            # An asyncio reader often makes room within one pass of its loop. Parking at once would
            # send a guest run to sleep on a thread, which costs far more than that pass.
            await trio.lowlevel.checkpoint()
        while (lot := self.blocker()) is not None:
            await lot.park()

    def put(self, event: Event) -> None:
        """Send the event whether or not there is room."""
        self._stamp(event)
        if self._discarders:
            return
        self._events.append(event)
        if self._readers:
            self._wake_readers()

    def wake_senders(self) -> None:
        self._room.unpark_all()
        if self._tap is not None:
            self._tap.wake()

    def close(self, last: TurnFinished) -> None:
        self._stamp(last)
        self._last = last
        self._is_closed = self._stopping = True
        self._room.unpark_all()
        self._wake_readers()

    def _stamp(self, event: Event) -> None:
        # Nobody has seen the event yet, so it is still ours to complete.
        self.seq += 1
        _set_turn_id(event, self._turn_id)
        _set_step(event, self.step)
        _set_seq(event, self.seq)
        if self._tap is not None:
            self._tap.record(event)

    @trio.lowlevel.enable_ki_protection  # or Ctrl-C could leave a running task listed as waiting
    async def receive(self) -> Event:
        """The next event; after the last one, raises `StopAsyncIteration`."""
        if self._events or self._is_closed:
            self._read_since_yield += 1
            if not self._events or self._read_since_yield >= self._capacity:
                self._read_since_yield = 0
                await trio.lowlevel.checkpoint()
            else:
                await trio.lowlevel.checkpoint_if_cancelled()
        while (event := self.pop()) is None:
            if self._is_closed:
                return self._take_last()
            self._read_since_yield = 0
            # Cheaper than a ParkingLot, and a slow stream's reader waits here for every delta.
            wake = functools.partial(reschedule, current_task())
            self._await_event(wake)
            await wait_task_rescheduled(functools.partial(self._abort_wait, wake))
        return event

    def pop(self) -> Event | None:
        """The next event, if one is `unread`."""
        if not self._events:
            return None
        if self._room:
            self._room.unpark()
        return self._events.popleft()

    def take(self, wake: Callable[[], object]) -> Event | None:
        """`receive` for a reader that is not on Trio. After `None`, `wake` says to try again."""
        self._is_read_off_trio = True
        if self._events:
            return self.pop()
        if self._is_closed:
            return self._take_last()
        self._await_event(wake)
        return None

    def _await_event(self, wake: Callable[[], object]) -> None:
        if self._room:
            self._room.unpark_all()  # the sender that we woke last may have left without sending
        self._readers[wake] = None

    def _abort_wait(self, wake: Callable[[], object], _: object) -> Abort:
        self.forget_reader(wake)
        return Abort.SUCCEEDED

    def forget_reader(self, wake: Callable[[], object]) -> None:
        self._readers.pop(wake, None)

    @trio.lowlevel.enable_ki_protection
    def _wake_readers(self) -> None:
        # A copy, as a reader on another thread may call `forget_reader` meanwhile.
        readers, self._readers = list(self._readers), {}
        for wake in readers:
            wake()

    def _take_last(self) -> Event:
        last, self._last = self._last, None
        if last is None:
            raise StopAsyncIteration from None
        return last

    @contextlib.contextmanager
    def discarding(self) -> Iterator[None]:
        """Throw away every event but the last, so that no sender waits."""
        self._events.clear()
        self._room.unpark_all()
        self._discarders += 1
        try:
            yield
        finally:
            self._discarders -= 1
