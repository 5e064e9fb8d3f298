"""Trio's half of a call from elsewhere. asyncio and sync callers differ only in how they wait."""

import contextlib
import contextvars
import queue
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import outcome
import trio
from trio.lowlevel import TrioToken

from .._values.groups import without_cancelled
from .._values.log import logger

T = TypeVar("T")


def is_here(token: TrioToken) -> bool:
    """Whether this thread is that Trio run's, and so may use its synchronous functions."""
    return trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is token


def tell_trio(token: TrioToken, callback: Callable[[], object]) -> None:
    """From any thread, without waiting. The callback must not raise."""
    if is_here(token):
        callback()
    else:
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(callback)


def ask_trio(token: TrioToken, function: Callable[..., T], *args: object) -> T:
    """From any thread, call a quick synchronous function on Trio's, and give what it returns."""
    if not is_here(token):
        answer = queue.SimpleQueue[outcome.Outcome[T]]()
        try:
            token.run_sync_soon(lambda: answer.put(outcome.capture(function, *args)))
        except trio.RunFinishedError:
            pass  # the run is over, so no other thread can be using what `function` touches
        else:
            return answer.get().unwrap()
    return function(*args)


class TrioCall:
    """A Trio function that runs for a caller who is not on Trio.

    Attributes:
        was_cancelled: It ended by a cancellation, so there is nothing to `take`.
        has_value: The function returned.
    """

    def __init__(
        self, token: TrioToken, function: Callable[[], Awaitable[Any]], on_end: Callable[[], object]
    ) -> None:
        self.was_cancelled = self.has_value = False
        self.error: BaseException | None = None
        self._value: object = None
        self._token = token
        self._function: Callable[[], Awaitable[Any]] | None = function
        self._on_end = on_end
        self._scope = trio.CancelScope()

    def start(self, context: contextvars.Context, nursery: trio.Nursery | None = None) -> None:
        """In `nursery`, or else in a task that only `cancel` and the end of the run can cancel."""

        def spawn() -> None:
            try:
                if nursery is None:
                    trio.lowlevel.spawn_system_task(self._run, name="agentloop", context=context)
                else:
                    context.run(nursery.start_soon, self._run)
            except RuntimeError:  # the nursery or the run has just closed
                self.was_cancelled = True
                self._on_end()

        if is_here(self._token):
            spawn()
        else:
            self._token.run_sync_soon(spawn)

    def cancel(self) -> None:
        tell_trio(self._token, self._scope.cancel)

    def take(self) -> Any:
        """The value, or the error raised. Neither is kept: the error's traceback leads here."""
        value, error, self._value, self.error = self._value, self.error, None, None
        try:
            if error is not None:
                raise error
            return value
        finally:
            del error

    def log_unclaimed_error(self) -> None:
        """For a caller that raises its own cancellation in place of this error."""
        if self.error is not None:
            logger.error("A call failed as it was being cancelled", exc_info=self.error)
            self.error = None

    async def _run(self) -> None:
        self.was_cancelled = True
        try:
            with self._scope:
                try:
                    assert self._function is not None
                    self._value = await self._function()
                    self.has_value = True
                except BaseException as error:
                    if without_cancelled(error) is None:
                        raise
                    self.error = without_cancelled(error)
                self.was_cancelled = False
        finally:
            self._function = None
            self._on_end()


class HeldBlock:
    """Keeps an `async with` block open in one Trio task, since its nursery cannot span tasks.

    Args:
        on_entered: Gets the block's value.
        on_broken: Called if one of the block's own tasks fails, so that its body should end.
    """

    def __init__(
        self,
        block: AbstractAsyncContextManager[Any],
        on_entered: Callable[[Any], object],
        on_broken: Callable[[], object],
    ) -> None:
        self._blocks = [block]
        self._on_entered = on_entered
        self._on_broken = on_broken
        self._is_left = trio.Event()
        self._errors: list[BaseException] = []

    def leave(self, token: TrioToken, error: BaseException | None) -> None:
        """End the body, with `error` if it raised one. For a cancellation, cancel the call."""
        if error is not None:
            self._errors.append(error)
        tell_trio(token, self._is_left.set)

    async def run(self) -> None:
        try:
            async with self._blocks.pop() as value:
                self._on_entered(value)
                del value  # or a turn, its error and this frame form a cycle
                try:
                    await self._is_left.wait()
                finally:
                    if not self._is_left.is_set():
                        self._on_broken()
                    # What the block holds must outlive the body, which is what bounds this wait.
                    with trio.CancelScope(shield=True):
                        await self._is_left.wait()
                    if self._errors:
                        raise self._errors.pop()
                await trio.lowlevel.checkpoint_if_cancelled()
        finally:
            self._errors.clear()


class TrioThread:
    """A Trio run that only serves calls from elsewhere, on a thread of its own."""

    def __init__(self, on_end: Callable[[], object] = lambda: None) -> None:
        started = queue.SimpleQueue[outcome.Outcome[TrioToken]]()
        self._is_ending = trio.Event()

        async def serve() -> None:
            started.put(outcome.Value(trio.lowlevel.current_trio_token()))
            await self._is_ending.wait()

        def run() -> None:
            try:
                trio.run(serve)
            except BaseException as error:  # such as no file descriptor for its selector
                started.put(outcome.Error(error))
                if hasattr(self, "token"):  # it had started, so nobody reads that
                    raise
            finally:
                on_end()

        self.thread = threading.Thread(
            target=contextvars.Context().run, args=[run], name="agentloop trio", daemon=True
        )
        self.thread.start()
        self.token = started.get().unwrap()

    def end(self) -> None:
        tell_trio(self.token, self._is_ending.set)
