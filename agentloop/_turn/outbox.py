"""A turn's events, on their way to its consumer: a bounded queue, with these additions.

- **Numbers.** An event gets its `seq` as it enters, never before, so a sender that is cancelled
  while it waits leaves no gap.
- **A tail.** At most `capacity` events are unread, plus those that `put` forced in: one for each
  call or sub-agent that ended while stopping, and those of calls that were answered without
  running. So no ending waits for a reader.
- **Stops.** After `stop_waiting`, an event that finds no room is dropped and counted.
- **A listener,** such as the store, which gets every event too.
- **Readers on other threads,** which take what is there without a visit to Trio's thread.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from .._hosts.trio_calls import tell_trio
from .._values.events import Event, TurnFinished

# The slots' own setters: events are frozen, and these are faster than `object.__setattr__`.
_set_turn_id, _set_step, _set_seq = (
    vars(Event)[name].__set__ for name in ("turn_id", "step", "seq")
)


class Listener(Protocol):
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
        self._listener: Listener | None = None
        self._stopping = False
        self._turn_id = turn_id
        self._capacity = capacity
        self._unread = deque[Event]()
        self._readers = trio.lowlevel.ParkingLot()
        self._room = trio.lowlevel.ParkingLot()
        self._is_closed = False
        # What wakes each reader that is not a Trio task, and so cannot park.
        self._outsiders: dict[Callable[[], object], None] | None = None
        self._discarders = 0
        self._read_since_yield = 0

    @property
    def buffered(self) -> int:
        """Unread events, but for `TurnFinished`, which needs no room."""
        return max(0, len(self._unread) - self._is_closed)

    @property
    def senders_waiting(self) -> int:
        return len(self._room)

    def begin_step(self, number: int) -> None:
        self.step = number

    def set_listener(self, listener: Listener | None) -> None:
        self._listener = listener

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
        listener = self._listener
        if len(self._unread) < self._capacity and (listener is None or listener.blocker() is None):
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
        if len(self._unread) >= self._capacity:
            return self._room
        return None if self._listener is None else self._listener.blocker()

    async def wait_for_room(self) -> None:
        """Not a checkpoint unless it waits."""
        if self._outsiders is not None and not self._room and not self.has_room():
            # An asyncio reader often makes room within one pass of its loop. Parking at once would
            # send a guest run to sleep on a thread, which costs far more than that pass.
            await checkpoint()
        while (lot := self.blocker()) is not None:
            await lot.park()

    @trio.lowlevel.enable_ki_protection
    def put(self, event: Event) -> None:
        """Send the event whether or not there is room."""
        # Nobody has seen the event yet, so it is still ours to complete.
        self.seq += 1
        _set_turn_id(event, self._turn_id)
        _set_step(event, self.step)
        _set_seq(event, self.seq)
        if self._listener is not None:
            self._listener.record(event)
        if self._discarders and not self._is_closed:
            return
        self._unread.append(event)
        if self._readers:
            self._readers.unpark_all()
        if self._outsiders:
            # A copy, as a reader on another thread may call `forget_reader` meanwhile.
            waiting, self._outsiders = list(self._outsiders), {}
            for wake in waiting:
                wake()

    def wake_senders(self) -> None:
        self._room.unpark_all()
        if self._listener is not None:
            self._listener.wake()

    def close(self, last: TurnFinished) -> None:
        self._is_closed = self._stopping = True
        self.put(last)
        self._room.unpark_all()

    @trio.lowlevel.enable_ki_protection
    async def receive(self) -> Event:
        """The next event; after the last one, raises `StopAsyncIteration`."""
        # Yielding for each event of a burst would cost more than all the rest of the turn.
        if self._unread and self._read_since_yield < self._capacity:
            self._read_since_yield += 1
            await checkpoint_if_cancelled()
            if (event := self.pop()) is not None:
                return event
        self._read_since_yield = 0
        if self._unread or self._is_closed:
            await checkpoint()
        while (event := self.pop()) is None:
            self._before_waiting()
            await self._readers.park()
        return event

    def _before_waiting(self) -> None:
        if self._is_closed:
            raise StopAsyncIteration
        if self._room:
            self._room.unpark_all()  # the sender that we woke last may have left without sending

    def pop(self) -> Event | None:
        """The next event, if there is one already."""
        if not self._unread:
            return None
        if self._room:
            self._room.unpark()
        try:
            return self._unread.popleft()
        except IndexError:  # another thread was quicker
            return None

    def pop_from_thread(self, token: trio.lowlevel.TrioToken) -> Event | None:
        """`pop` for other threads, one at a time. Senders go on once there is room for a batch."""
        try:
            event = self._unread.popleft()
        except IndexError:
            return None
        if len(self._unread) == self._capacity // 4:
            tell_trio(token, self._room.unpark_all)
        return event

    def take(self, wake: Callable[[], object]) -> Event | None:
        """`receive` for a reader that is not on Trio. After `None`, `wake` says to try again."""
        return None if self.must_wait(wake) else self.pop()

    def must_wait(self, wake: Callable[[], object]) -> bool:
        """Whether there is no event yet. Then `wake` is called at the next."""
        if self._outsiders is None:
            self._outsiders = {}
        if self._unread:
            return False
        self._before_waiting()
        self._outsiders[wake] = None
        return True

    def forget_reader(self, wake: Callable[[], object]) -> None:
        if outsiders := self._outsiders:
            outsiders.pop(wake, None)

    @contextlib.contextmanager
    def discarding(self) -> Iterator[None]:
        """Throw away every event but the last, so that no sender waits."""
        self._discard()
        self._discarders += 1
        try:
            yield
        finally:
            self._discarders -= 1

    def _discard(self) -> None:
        while (event := self.pop()) is not None:
            if isinstance(event, TurnFinished):
                self._unread.append(event)
                break
        self._room.unpark_all()
