"""Sending one turn to one client. It reads the journal, so the turn never waits for it."""

import hashlib
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from typing import Protocol
from weakref import WeakValueDictionary

import attrs
import trio

from .._values.events import Event
from .._values.groups import bare_errors
from ._http import ClientGone, Exchange

_HEADERS = {"content-type": "text/event-stream", "x-accel-buffering": "no"}
_WORTH_SHARING = 256 * 1024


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

    def begin(self) -> bytes: ...

    def feed(self, event: Event) -> bytes: ...


async def stream(
    exchange: Exchange,
    events: AsyncIterable[Event],
    encoder: Encoder,
    *,
    keep_alive: float,
    when_quiet: Callable[[], Awaitable[None]],
    headers: Mapping[str, str] | None = None,
) -> None:
    """Send the turn to its end, or raise `ClientGone`."""
    writing = trio.Lock()
    last_write = trio.current_time()

    async def write(data: bytes) -> None:
        nonlocal last_write
        async with writing:
            await exchange.write(data)
        last_write = trio.current_time()

    async def send_comments() -> None:
        while True:
            await trio.sleep_until(last_write + keep_alive)
            if trio.current_time() >= last_write + keep_alive:
                await write(b": keep-alive\n\n")
                await when_quiet()

    async def watch() -> None:
        await exchange.wait_for_disconnect()
        raise ClientGone

    await exchange.begin(200, {**_HEADERS, **(headers or {})})
    await write(encoder.begin())
    try:
        with bare_errors():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch)
                nursery.start_soon(send_comments)
                async for event in events:
                    frames = _shared(encoder.feed(event))
                    del event  # it may hold a whole reply, and the client may stall
                    if frames.data:
                        await write(frames.data)
                async with writing:  # so that no comment is cut in half
                    nursery.cancel_scope.cancel()
    except ExceptionGroup as group:
        if group.subgroup(ClientGone) is None:
            raise
        raise ClientGone from None
    await exchange.end()
