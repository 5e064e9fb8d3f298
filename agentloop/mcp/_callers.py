"""Who a request is for, so that the user's code runs with that caller's variables and ends with it.

The SDK runs callbacks in tasks of its own, which outlive a turn and serve every other turn too.
"""

import contextvars
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import trio

from .._tools.context import ToolContext
from .._turn.family import current_parent
from .._values.groups import bare_errors

T = TypeVar("T")


class CallerLeftError(Exception):
    """The request that the code ran for is over."""


class _Job:
    def __init__(self, owners: int) -> None:
        self.owners = owners
        self.scope = trio.CancelScope()
        self.ended = trio.Event()


class Caller:
    """Made in the task that wants an answer. The SDK may keep it, so it is emptied as it leaves."""

    def __init__(self, tool_context: ToolContext[Any] | None = None) -> None:
        self.tool_context = tool_context
        self.variables = contextvars.copy_context()
        # Equal for the calls of one turn, which serve one user. Two users may pick one `turn_id`.
        link = current_parent() if tool_context else None
        self.turn: object = id(link.state) if link else object()
        self.jobs: set[_Job] = set()
        self.has_left = False

    async def leave(self) -> None:
        """Cancel the code that runs for this caller alone, and wait for it, as a nursery would."""
        self.has_left, self.tool_context, self.variables = True, None, contextvars.Context()
        for job in self.jobs:
            job.owners -= 1
        orphans = [job for job in self.jobs if not job.owners]
        for job in orphans:
            job.scope.cancel()
        with trio.CancelScope(shield=True):
            for job in orphans:
                await job.ended.wait()


# The SDK carries context variables from a request to the tasks that send it and read its reply.
current_caller = contextvars.ContextVar[Caller | None]("agentloop.mcp_caller", default=None)


async def run_for(callers: Sequence[Caller], function: Callable[[], Awaitable[T]]) -> T:
    """Run it with the first caller's variables. Raises `CallerLeftError` once all have left."""
    if callers := [each for each in callers if not each.has_left]:
        job = _Job(len(callers))
        for each in callers:
            each.jobs.add(job)
        try:
            with job.scope:
                return await run_with(callers[0].variables, function)
        finally:
            for each in callers:
                each.jobs.remove(job)
            job.ended.set()
    raise CallerLeftError


async def run_with(variables: contextvars.Context, function: Callable[[], Awaitable[T]]) -> T:
    """Run it with a copy of these context variables, and none of the current task's."""
    values: list[T] = []

    async def run() -> None:
        values.append(await function())

    with bare_errors():
        async with trio.open_nursery() as nursery:
            variables.copy().run(nursery.start_soon, run)
    return values.pop()
