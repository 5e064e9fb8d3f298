"""A turn's events, on their way to its consumer: a Trio memory channel, and what it lacks.

- **Numbers.** An event gets its `seq` as it enters, never before, so a sender that is cancelled
  while it waits leaves no gap. Senders therefore wait for room here, and not in the channel.
- **A tail.** At most `capacity` events are unread, plus those that `put` forced in: one for each
  call or sub-agent that ended while stopping, and those of calls that were answered without
  running. They wait behind the channel, so that no ending waits for a reader.
- **Stops.** After `stop_waiting`, an event that finds no room is dropped and counted.
- **A listener,** such as the store, which gets every event too.
- **Batches** for readers on other threads. What they have yet to read of one still takes room.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from .._hosts.trio_calls import tell_trio
from .._values.events import Event, TurnFinished
from .waits import Wait

# The slots' own setters: events are frozen, and these are faster than `object.__setattr__`.
_set_turn_id, _set_step, _set_seq = (
    vars(Event)[name].__set__ for name in ("turn_id", "step", "seq")
)
_NO_BATCH = deque[Event](maxlen=0)  # a deque of its own would cost each turn 760 bytes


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
        self.unread = self.dropped = 0
        self.step = step
        self._listener: Listener | None = None
        self._stopping = False
        self._turn_id = turn_id
        self._capacity = capacity
        self._sender, self._receiver = trio.open_memory_channel[Event](capacity)
        self._tail: list[Event] = []
        self._batch = _NO_BATCH  # out of the channel, and not counted in `unread`
        self._room = trio.lowlevel.ParkingLot()
        self._blocked_at = 0.0
        self._is_closed = False
        # What wakes each reader that is not a Trio task, and so cannot wait on the channel.
        self._outsiders: dict[Callable[[], object], None] | None = None
        self._discarders = 0
        self._read_since_yield = 0

    @property
    def buffered(self) -> int:
        """Unread events, but for `TurnFinished`, which needs no room."""
        return max(0, self.unread + len(self._batch) - self._is_closed)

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
        held = self.unread + len(self._batch)
        if held < self._capacity and (listener is None or listener.blocker() is None):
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
        lot: trio.lowlevel.ParkingLot | None = self._room
        if self.unread + len(self._batch) < self._capacity:
            lot = None if self._listener is None else self._listener.blocker()
        if lot is not None and not lot:  # whoever asks is the first to wait there
            self._blocked_at = time.time()
        return lot

    def find_wait(self) -> Wait | None:
        """What holds up a sender, if any is held up. An outermost turn's listener is its store."""
        if self._room or (self._listener is not None and self._listener.blocker()):
            return "reader" if self._room else "store", self._blocked_at
        return None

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
        self.unread += 1
        if self._tail:
            self._tail.append(event)
        else:
            try:
                self._sender.send_nowait(event)
            except trio.WouldBlock:
                self._tail.append(event)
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
        if not self._tail:
            self._sender.close()

    @trio.lowlevel.enable_ki_protection
    async def receive(self) -> Event:
        """The next event; after the last one, raises `StopAsyncIteration`."""
        if self._batch:
            await checkpoint()
            if (event := self.pop_batched(trio.lowlevel.current_trio_token())) is not None:
                return event
        # Yielding for each event of a burst would cost more than all the rest of the turn.
        if self.unread and self._read_since_yield < self._capacity:
            self._read_since_yield += 1
            await checkpoint_if_cancelled()
            if (event := self.pop()) is not None:
                return event
        self._read_since_yield = 0
        if self._room and not self.unread:
            self._room.unpark_all()  # the sender that we woke last may have left without sending
        try:
            event = await self._receiver.receive()
        except trio.EndOfChannel:
            raise StopAsyncIteration from None
        self.unread -= 1
        self._fill()
        if self._discarders:  # they could not free the room that this event still held
            self._discard()
        return event

    def pop(self) -> Event | None:
        """The next event, if there is one already."""
        try:
            event = self._receiver.receive_nowait()
        except (trio.WouldBlock, trio.EndOfChannel):
            return None
        self.unread -= 1
        if self._tail or self._room:
            self._fill()
        return event

    def _fill(self) -> None:
        """Give the room that a reader has made to the tail, or else to a sender."""
        if self._tail:
            with contextlib.suppress(trio.WouldBlock):
                self._sender.send_nowait(self._tail[0])
                del self._tail[0]
            if self._is_closed and not self._tail:
                self._sender.close()
        elif self._room:
            self._room.unpark()

    def take(self, wake: Callable[[], object]) -> Event | None:
        """`receive` for a reader that is not on Trio. After `None`, `wake` says to try again."""
        if self._outsiders is None:
            self._outsiders = {}
        if self.unread and (event := self.pop()) is not None:
            return event
        if self._is_closed:
            raise StopAsyncIteration
        if self._room:
            self._room.unpark_all()
        self._outsiders[wake] = None
        return None

    def fetch_batch(self, wake: Callable[[], object]) -> bool:
        """`take` for all that is there, which `pop_batched` then gives. False if there is none."""
        if not self._batch:
            if (first := self.take(wake)) is None:
                return False
            if self._batch is _NO_BATCH:
                self._batch = deque()
            self._batch.extend([first, *iter(self.pop, None)])
        return True

    def pop_batched(self, token: trio.lowlevel.TrioToken) -> Event | None:
        """From any thread. Senders are woken once for a batch, as it runs low."""
        try:
            event = self._batch.popleft()
        except IndexError:
            return None
        if len(self._batch) == self._capacity // 4:
            tell_trio(token, self._room.unpark_all)
        return event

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
        with contextlib.suppress(IndexError):
            while not isinstance(event := self._batch.popleft(), TurnFinished):
                pass
            self._batch.append(event)
        waiting = self._receiver.statistics().current_buffer_used + len(self._tail)
        for _ in range(waiting - self._is_closed):
            self.pop()
        self._room.unpark_all()
