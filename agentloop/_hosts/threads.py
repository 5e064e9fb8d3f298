"""Blocking calls that must not wait in line behind the host program's threads."""

import contextvars
import functools
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

T = TypeVar("T")


def in_own_thread(
    function: Callable[[], T], *, name: str | None = None, abandon: bool = False
) -> Awaitable[T]:
    """Call `function` on a thread, outside Trio's shared limit on threads.

    Under that limit, one turn's slow calls would hold up every other turn, and host lookups too.
    Unless `abandon` is set, a function that has begun gives its result despite a cancellation.
    """
    return trio.to_thread.run_sync(
        function, limiter=trio.CapacityLimiter(1), thread_name=name, abandon_on_cancel=abandon
    )


@trio.lowlevel.enable_ki_protection
async def in_stoppable_thread(
    function: Callable[[], object], stop: Callable[[], object], name: str
) -> None:
    """A cancellation calls `stop`, which must not raise, and then waits for `function` to end.

    That takes no task to watch for it, but `function` cannot use `trio.from_thread`.
    """

    def abort(_: object) -> trio.lowlevel.Abort:
        stop()
        return trio.lowlevel.Abort.FAILED

    await trio.lowlevel.checkpoint_if_cancelled()
    task, token = trio.lowlevel.current_task(), trio.lowlevel.current_trio_token()
    run = functools.partial(contextvars.copy_context().run, function)
    wake = functools.partial(token.run_sync_soon, trio.lowlevel.reschedule, task)
    trio.lowlevel.start_thread_soon(run, wake, name)
    await trio.lowlevel.wait_task_rescheduled(abort)
    await trio.lowlevel.checkpoint_if_cancelled()
