"""Ways to wait that work on Trio and on asyncio, for code that must stay on its caller's loop.

A client's sockets belong to one loop, so reading its responses cannot cross to Trio. asyncio is
imported only where it is running already.
"""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

import trio
from trio.lowlevel import in_trio_task

from .._values.log import logger


async def checkpoint() -> None:
    if in_trio_task():
        await trio.lowlevel.checkpoint()
        return
    import asyncio

    await asyncio.sleep(0)


def new_lock() -> AbstractAsyncContextManager[None, None]:
    if in_trio_task():
        return trio.Lock()
    import asyncio

    return asyncio.Lock()


@contextlib.asynccontextmanager
async def move_on_after(seconds: float) -> AsyncIterator[None]:
    if in_trio_task():
        with trio.move_on_after(seconds):
            yield
        return
    import asyncio

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            yield


async def shielded(function: Callable[[], Awaitable[None]], seconds: float) -> None:
    """Give `function`, which must not raise, that long however often its caller is cancelled."""
    if in_trio_task():
        with trio.move_on_after(seconds, shield=True):
            await function()
        return
    import asyncio

    from .._hosts.from_asyncio import outlast

    async def run() -> None:
        async with move_on_after(seconds):
            await function()

    # Nothing shields a task from `cancel()`, so the work gets a task of its own.
    ended, task = asyncio.Event(), asyncio.create_task(run())
    task.add_done_callback(lambda _: ended.set())
    await outlast(ended)


# Closing a socket waits for no peer, so only a caller's own transport could take this long.
CLOSE_SECONDS = 1.0


class Closable(Protocol):
    async def aclose(self) -> None: ...


async def close_quietly(resource: Closable) -> None:
    """Close under a bounded shield. A failure is logged, so that it hides no other error."""

    async def close() -> None:
        try:
            await resource.aclose()
        except Exception as error:
            # Only the class: the text may hold a URL or a header.
            logger.warning("Closing a connection raised %s.", type(error).__name__)

    await shielded(close, CLOSE_SECONDS)
