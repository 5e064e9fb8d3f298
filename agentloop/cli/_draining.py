"""Shutting a service down on a signal."""

import contextlib
import sys
from collections.abc import AsyncIterator
from typing import Protocol

import trio


class Service(Protocol):
    async def shutdown(self, *, grace: float) -> None: ...


async def drain_on_signal(
    signals: AsyncIterator[int], service: Service, grace: float, notice: str
) -> None:
    """Shut down at the first signal, and end the grace period at the second."""

    async def hurry() -> None:
        await anext(signals)
        await service.shutdown(grace=0)

    await anext(signals)
    say(f"Shutting down. {notice}")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(hurry)
        await service.shutdown(grace=grace)
        nursery.cancel_scope.cancel()


def say(text: str) -> None:
    # A log that nobody reads any more must not cut a drain short.
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)
