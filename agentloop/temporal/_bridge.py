"""Temporal's SDK needs asyncio, so it gets a thread with a loop of its own."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import trio

T = TypeVar("T")

_JOIN_SECONDS = 5


class Bridge:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._token = trio.lowlevel.current_trio_token()

    async def call(self, function: Callable[[], Awaitable[T]]) -> T:
        """From Trio, run `function` on asyncio. Cancelling this cancels it."""

        async def run() -> T:
            return await function()

        await trio.lowlevel.checkpoint_if_cancelled()
        done = trio.Event()
        future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        future.add_done_callback(lambda _: self.to_trio(done.set))
        try:
            await done.wait()
        finally:
            future.cancel()
        return future.result()

    def to_asyncio(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)

    def to_trio(self, callback: Callable[[], object]) -> None:
        """The callback must not raise."""
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(callback)


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.closing(loop):
        loop.run_forever()
        if left := asyncio.all_tasks(loop):
            for task in left:
                task.cancel()
            loop.run_until_complete(asyncio.wait(left, timeout=1))


@contextlib.asynccontextmanager
async def open_bridge() -> AsyncIterator[Bridge]:
    loop = asyncio.new_event_loop()
    thread = threading.Thread(
        target=_run_until_stopped, args=[loop], name="agentloop temporal", daemon=True
    )
    thread.start()
    try:
        yield Bridge(loop)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        with trio.move_on_after(_JOIN_SECONDS, shield=True):
            await trio.to_thread.run_sync(
                thread.join, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1)
            )
