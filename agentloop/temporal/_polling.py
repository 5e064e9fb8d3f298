"""The SDK's worker, run so that cancelling it takes a bounded time. All of this is on asyncio."""

import asyncio

import temporalio.worker

_CANCEL_SECONDS = 0.5


async def run_poller(poller: temporalio.worker.Worker) -> None:
    """As `poller.run`, which once cancelled would still wait for a server that may be gone."""
    running = asyncio.create_task(poller.run())
    try:
        await asyncio.shield(running)
    except asyncio.CancelledError:
        for _ in range(2):  # the first cancellation may only begin the SDK's shutdown
            if left := [task for task in {running, *_tasks_of(poller)} if task.cancel()]:
                await asyncio.wait(left, timeout=_CANCEL_SECONDS)
        raise


def _tasks_of(poller: temporalio.worker.Worker) -> list[asyncio.Task[object]]:
    """The tasks that run a method of the poller or of its parts, on a loop that others share.

    The SDK does not list them, and Python 3.11 cannot show which context a task has.
    """
    parts = {id(part) for part in (poller, *vars(poller).values()) if part is not None}
    return [
        task
        for task in asyncio.all_tasks()
        if (frame := getattr(task.get_coro(), "cr_frame", None))
        and frame.f_globals.get("__name__", "").startswith("temporalio.")
        and id(frame.f_locals.get("self")) in parts
    ]
