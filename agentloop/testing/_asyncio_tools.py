"""Watching a `runs_on="asyncio"` tool, whose steps and tasks Trio's instruments cannot see."""

import asyncio
import contextlib
import functools
import inspect
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from typing import Any

import trio

from .._hosts.to_asyncio import run_on_asyncio, using_asyncio
from ._watching import CURRENT_CALL, WatchedCall, Work

_SETTLING_STEPS = 20  # for a cancellation to get from the turn to the tool's call


@contextlib.asynccontextmanager
async def noting_asyncio_tasks() -> AsyncIterator[None]:
    """Keep the trial's asyncio loop past the turn, whose end would cancel what a tool leaked."""

    def create(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        task = asyncio.Task(coroutine, loop=loop, **options)
        if call := CURRENT_CALL.get():
            call.work.append(Work("an asyncio task", call.place(), lambda: not task.done()))
        return task

    async with using_asyncio() as link:
        link.tell_asyncio(lambda: link.loop.set_task_factory(create))
        yield


async def follow_on_asyncio(call: WatchedCall, awaitable: Awaitable[object]) -> object:
    """From Trio, await the tool on asyncio, with a scheduling point wherever it is suspended."""
    token, waiter = trio.lowlevel.current_trio_token(), trio.lowlevel.current_task()
    cancellations: list[BaseException] = []

    async def run() -> object:
        task = asyncio.current_task()
        assert task is not None

        def pause() -> None:
            # This holds the loop still, so that a cancellation lands at this very await.
            if not task.cancelling():
                trio.from_thread.run(_offer_point, trio_token=token)

        call.cancel_again = functools.partial(task.get_loop().call_soon_threadsafe, task.cancel)
        try:
            return await _pausing(awaitable, pause, cancellations)
        finally:
            if not task.cancelling():  # any were its own, such as those of `asyncio.timeout`
                cancellations.clear()

    call.on_asyncio = awaitable
    try:
        return await run_on_asyncio(run())
    finally:
        if cancellations and call.tool.interruptible:
            call.received[waiter] = cancellations[-1]
        if (
            inspect.iscoroutine(awaitable)
            and inspect.getcoroutinestate(awaitable) == "CORO_CREATED"
        ):
            awaitable.close()  # or Python would warn that it was never awaited


async def _offer_point() -> None:
    await trio.lowlevel.checkpoint()
    trio.lowlevel.current_task().name = "<settling>"  # a trial counts no steps of such a task
    for _ in range(_SETTLING_STEPS):
        await trio.lowlevel.checkpoint()


@types.coroutine
def _pausing(
    awaitable: Awaitable[object], pause: Callable[[], None], cancellations: list[BaseException]
) -> Generator[Any, Any, Any]:
    """As `await`, but it calls `pause` before each suspension, and notes cancellations."""
    steps = awaitable.__await__()
    resume: Callable[[Any], Any] = steps.send
    value: object = None
    while True:
        try:
            awaited = resume(value)
        except StopIteration as stop:
            return stop.value
        pause()
        try:
            resume, value = steps.send, (yield awaited)
        except BaseException as error:
            resume, value = steps.throw, error
            if isinstance(error, asyncio.CancelledError):
                cancellations[:] = [error]
