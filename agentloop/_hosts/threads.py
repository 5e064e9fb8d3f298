"""Blocking calls that must not wait in line behind the host program's threads."""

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
