"""Running a turn's callback where that turn runs its own, from a child on any thread or loop."""

import contextvars
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from .._values.errors import AgentloopError
from .context import asyncio_caller
from .sync import refuse_deadlock
from .trio_calls import TrioCall, is_here, tell_trio

T = TypeVar("T")


class OwnLoop:
    """The Trio run that it is made in, and whether the caller there counts as being on asyncio."""

    __slots__ = ("_caller", "_token")

    def __init__(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._caller = asyncio_caller.get()

    async def run(self, function: Callable[[], Awaitable[T]]) -> T:
        """From any Trio run. A cancellation goes with it, and waits for its clean-up."""
        before = asyncio_caller.set(self._caller)
        try:
            return await (function() if is_here(self._token) else self._send(function))
        finally:
            asyncio_caller.reset(before)

    async def _send(self, function: Callable[[], Awaitable[T]]) -> T:
        refuse_deadlock(self._token)
        here, ended = trio.lowlevel.current_trio_token(), trio.Event()
        call = TrioCall(self._token, function, lambda: tell_trio(here, ended.set))
        call.start(contextvars.copy_context())
        try:
            await ended.wait()
        except BaseException:
            call.cancel()
            with trio.CancelScope(shield=True):  # as long as it would take in this task
                await ended.wait()
            call.log_unclaimed_error()
            raise
        if call.was_cancelled:
            raise AgentloopError("The loop of this turn's parent has ended.", code="call_ended")
        return call.take()  # type: ignore[no-any-return]
