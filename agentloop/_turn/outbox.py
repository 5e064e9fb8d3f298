"""A turn's events, on their way to its consumer.

Invariants:

- An event gets its `seq` as it enters, never before, so a sender that is cancelled while it waits
  leaves no gap.
- At most `capacity` events are unread, plus those that `put` forced into the tail: one for each
  call or sub-agent that ended while stopping, and those of calls that were answered without
  running.
- After `stop_waiting`, no sender waits here: an event that finds no room is dropped and counted.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

import trio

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
        self.unread = 0
        self.dropped = 0
        self.step = step
        self._stopping = False
        self._tap: Tap | None = None
        self._turn_id = turn_id
        self._capacity = capacity
        self._sender, self._receiver = trio.open_memory_channel[Event](capacity)
        self._tail: deque[Event] = deque()
        self._last: TurnFinished | None = None
        self._room = trio.lowlevel.ParkingLot()
        self._is_closed = False
        self._readers: dict[Callable[[], object], None] = {}  # those not on Trio, while they wait
        self._discarders = 0
        self._read_since_yield = 0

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
        if self.unread < self._capacity and (self._tap is None or self._tap.blocker() is None):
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
        if self.unread >= self._capacity:
            return self._room
        return None if self._tap is None else self._tap.blocker()

    async def wait_for_room(self) -> None:
        """Not a checkpoint unless it waits."""
        while (lot := self.blocker()) is not None:
            await lot.park()

    def put(self, event: Event) -> None:
        """Send the event whether or not there is room."""
        self._stamp(event)
        if self._discarders:
            return
        if self._tail or self.unread >= self._capacity:
            self._tail.append(event)
        else:
            self._sender.send_nowait(event)
        self.unread += 1
        if self._readers:
            self._wake_readers()

    def wake_senders(self) -> None:
        self._room.unpark_all()
        if self._tap is not None:
            self._tap.wake()

    def close(self, last: TurnFinished) -> None:
        self._stamp(last)
        self._last = last
        self._sender.close()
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

    async def receive(self) -> Event:
        """The next event; after the last one, raises `StopAsyncIteration`."""
        self._read_since_yield += 1
        if self.unread and self._read_since_yield >= self._capacity:
            self._read_since_yield = 0
            await trio.lowlevel.checkpoint()
        if self.unread:
            await trio.lowlevel.checkpoint_if_cancelled()
            event = self._take()
            if event is not None:
                return event
        self._read_since_yield = 0
        self._room.unpark_all()  # the sender that we woke last may have left without sending
        try:
            event = await self._receiver.receive()
        except trio.EndOfChannel:
            return self._take() or self._take_last()
        self.unread -= 1
        if self._room:
            self._room.unpark()
        return event

    def take(self, wake: Callable[[], object]) -> Event | None:
        """`receive` for a reader that is not on Trio. After `None`, `wake` says to try again."""
        if (event := self._take()) is not None:
            return event
        if self._is_closed:
            return self._take_last()
        self._room.unpark_all()
        self._readers[wake] = None
        return None

    def forget_reader(self, wake: Callable[[], object]) -> None:
        self._readers.pop(wake, None)

    def _wake_readers(self) -> None:
        readers, self._readers = list(self._readers), {}
        for wake in readers:
            wake()

    def _take(self) -> Event | None:
        try:
            event = self._receiver.receive_nowait()
        except (trio.WouldBlock, trio.EndOfChannel):
            if not self._tail:
                return None
            event = self._tail.popleft()
        self.unread -= 1
        if self._room:
            self._room.unpark()
        return event

    def _take_last(self) -> Event:
        last, self._last = self._last, None
        if last is None:
            raise StopAsyncIteration from None
        return last

    @contextlib.contextmanager
    def discarding(self) -> Iterator[None]:
        """Throw away every event but the last, so that no sender waits."""
        while self._take() is not None:
            pass
        self._room.unpark_all()
        self._discarders += 1
        try:
            yield
        finally:
            self._discarders -= 1
