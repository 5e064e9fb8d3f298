"""Sending one turn to one client. It reads the journal, so the turn never waits for it."""

import hashlib
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import ClassVar, NamedTuple, Protocol, Self
from weakref import WeakValueDictionary

import attrs
import trio

from .._threads.errors import Invalid, Refusal
from .._threads.records import Json
from .._values import json
from .._values.events import Event
from .._values.groups import bare_errors
from ..store._following import Follower
from ._http import ClientGone, HttpConnection

_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-store, no-transform",  # a proxy that compresses would hold events back
    "x-accel-buffering": "no",
}
_WORTH_SHARING = 256 * 1024
_BATCH_BYTES = 32 * 1024


class EventId(NamedTuple):
    """A turn's number in its thread, an event's `seq`, and which frame since that event began.

    Deltas count as frames of the event before them, since a crash may give their `seq` to others.
    The last event of a turn has the `part` 0, as has the place before the first.
    """

    turn: int
    seq: int = 0
    part: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        if not re.fullmatch(r"[1-9][0-9]{0,14}(\.[0-9]{1,15}){2}", text):
            raise unknown_event_id()
        return cls(*map(int, text.split(".")))

    @property
    def is_last(self) -> bool:
        return self.seq > 0 and self.part == 0

    def __str__(self) -> str:
        return f"{self.turn}.{self.seq}.{self.part}"


def unknown_event_id() -> Refusal:
    return Invalid(
        "unknown_event_id",
        "Last-Event-ID is not the id of an event in this thread.",
        "Send the last id that you received, or none to start from the top of the turn.",
    )


def frame(event: Json, event_id: EventId | None = None) -> bytes:
    head = b"" if event_id is None else f"id: {event_id}\n".encode()
    return b"%bdata: %b\n\n" % (head, json.dumps(event))


@attrs.frozen
class _Frames:
    data: bytes


_being_sent: WeakValueDictionary[bytes, _Frames] = WeakValueDictionary()


def _shared(data: bytes) -> _Frames:
    """Followers that stall on the same large event, such as a picture, hold one copy of it."""
    if len(data) < _WORTH_SHARING:
        return _Frames(data)
    return _being_sent.setdefault(hashlib.sha256(data).digest(), _Frames(data))


class Encoder(Protocol):
    """A turn in some protocol's bytes."""

    headers: ClassVar[Mapping[str, str]]

    def begin(self) -> bytes: ...

    def feed(self, event: Event) -> bytes: ...


async def stream(
    http: HttpConnection,
    events: Follower,
    encoder: Encoder,
    *,
    keep_alive: float,
    when_quiet: Callable[[], Awaitable[None]],
) -> None:
    """Send the turn to its end, or raise `ClientGone`."""
    writing = trio.Lock()
    last_write = trio.current_time()

    async def write(data: bytes) -> None:
        nonlocal last_write
        if not data:
            await trio.lowlevel.checkpoint()  # a rejoin may skip a great many events
            return
        try:
            writing.acquire_nowait()  # which spares a pass of the scheduler
        except trio.WouldBlock:
            await writing.acquire()
        try:
            await http.write(data)
        finally:
            writing.release()
        last_write = trio.current_time()

    async def send_comments() -> None:
        while True:
            await trio.sleep_until(last_write + keep_alive)
            if trio.current_time() >= last_write + keep_alive:
                await write(b": keep-alive\n\n")
                await when_quiet()

    async def send_events() -> None:
        batch = bytearray()  # a write costs far more than a frame
        async for event in events:
            frames = _shared(encoder.feed(event))
            del event  # it may hold a whole reply, and the client may stall
            is_large = len(frames.data) >= _BATCH_BYTES
            if not is_large:
                batch += frames.data
            if is_large or len(batch) >= _BATCH_BYTES or not events.has_more_now:
                await write(bytes(batch))
                batch.clear()
            if is_large:
                await write(frames.data)

    async def watch() -> None:
        await http.wait_for_disconnect()
        raise ClientGone

    await http.begin(200, {**_HEADERS, **encoder.headers})
    await write(encoder.begin())
    try:
        with bare_errors():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch)
                nursery.start_soon(send_comments)
                await send_events()
                async with writing:  # so that no comment is cut in half
                    nursery.cancel_scope.cancel()
    except ExceptionGroup as group:
        if group.subgroup(ClientGone) is None:
            raise
        raise ClientGone from None
    await http.end()
