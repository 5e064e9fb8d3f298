"""What a crossing between loops needs to know of the turn and the call that led to it."""

import contextvars
import math
from collections.abc import Awaitable, Callable

import trio
from trio.lowlevel import Task

from .._values.errors import AgentloopError

# The Trio run in which the caller counts as being on asyncio. It names the run because a thread
# inherits this variable, and may start a Trio run of its own.
asyncio_caller = contextvars.ContextVar[trio.lowlevel.TrioToken | None](
    "agentloop.asyncio_caller", default=None
)


class CallEndedError(AgentloopError):
    """Stands for the call's cancellation, which cannot be raised on another thread's loop."""


class CutOffError(RuntimeError):
    """A callback's asyncio task was cancelled from outside. The callback did not fail."""


class LoopKeeper:
    """Keeps the asyncio loop that a turn's tools share from their first use to the turn's end.

    Attributes:
        token: The turn's Trio run; `None` once the turn is over.
    """

    __slots__ = ("_release", "token")

    def __init__(self) -> None:
        self.token: trio.lowlevel.TrioToken | None = trio.lowlevel.current_trio_token()
        self._release: Callable[[], Awaitable[None]] | None = None

    def adopt(self, release: Callable[[], Awaitable[None]]) -> bool:
        """Take over one use of the loop. False if it has one already, or its turn is over."""
        if self._release is None and self.token is trio.lowlevel.current_trio_token():
            self._release = release
            return True
        return False

    async def aclose(self) -> None:
        release, self._release, self.token = self._release, None, None
        if release is not None:
            await release()


# `None` outside any turn, and in a task that serves a sync caller, which no stop would reach.
loop_keeper = contextvars.ContextVar[LoopKeeper | None]("agentloop.loop_keeper", default=None)

UNBOUNDED = (math.inf, False)
# The deadline of the tool call that this code is in, and whether a stop leaves that call alone.
call_bounds = contextvars.ContextVar("agentloop.call_bounds", default=UNBOUNDED)


# How to stop each running turn, by the task that drives it.
stop_of_driver: dict[Task, Callable[[str], None]] = {}
# What to do first for the turns under a task, if their asyncio loop is ending.
at_loop_end: dict[Task, Callable[[], None]] = {}


def stop_turns_around(task: Task | None, is_loop_ending: bool) -> bool:
    """On Trio's thread, stop each turn that the task is in. False if there is none."""
    stops = []
    while task is not None and (nursery := task.parent_nursery) is not None:
        if stop := stop_of_driver.get(task := nursery.parent_task):
            stops.append(stop)
        elif is_loop_ending and stops and task in at_loop_end:
            at_loop_end[task]()
    for stop in reversed(stops):
        stop("cancelled")
    return bool(stops)
