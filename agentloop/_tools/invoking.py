"""Calling a tool's function: in a task or a thread, within its timeout."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import trio

from .._hosts.context import UNBOUNDED, CallEndedError, call_bounds
from .._hosts.crossings import on_its_loop, resolve
from .._hosts.threads import in_own_thread
from .._values.errors import ToolError
from .tools import Tool, is_async

_NO_SCOPE = contextlib.nullcontext()


@trio.lowlevel.disable_ki_protection
async def invoke(tool: Tool, bound: Callable[[], Any]) -> object:
    # The shield is bounded: a tool that is not interruptible always has a timeout.
    with (
        _NO_SCOPE
        if tool.timeout is None
        else trio.CancelScope(relative_deadline=tool.timeout, shield=not tool.interruptible)
    ) as scope:
        if scope is not None:
            call_bounds.set((scope.deadline, scope.shield))
        try:
            if is_async(tool):
                return await on_its_loop(bound(), tool.runs_on)
            return await resolve(await _in_thread(bound, f"tool:{tool.name}"), tool.runs_on)
        except CallEndedError:
            await trio.lowlevel.checkpoint_if_cancelled()
            raise
        finally:
            if scope is not None:  # a hook may go on to open turns of its own
                call_bounds.set(UNBOUNDED)
    raise ToolError(
        f"The call timed out after {tool.timeout:g} s and may have had effects. "
        "Ask for less at a time, or go on without it."
    )


async def _in_thread(bound: Callable[[], Any], name: str) -> object:
    # The outcome comes back in these lists. Trio would refuse the coroutine that a sync wrapper
    # returns, and its frames would tie an exception, and so the whole turn, into a reference cycle.
    values: list[object] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            values.append(bound())
        except BaseException as error:
            errors.append(error)

    await in_own_thread(run, name=name)
    if not errors:
        return values.pop()
    if (asyncio := sys.modules.get("asyncio")) and isinstance(errors[0], asyncio.CancelledError):
        raise RuntimeError("The tool's own asyncio task was cancelled.") from errors.pop()
    raise errors.pop()
