"""Callers with no loop. Calls that overlap share one Trio thread, which ends with the last."""

import contextlib
import contextvars
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import trio

from .._values.errors import ConfigError
from .context import asyncio_caller, loop_keeper
from .errands import Errand, HeldBlock, TrioThread, is_here

T = TypeVar("T")


class _SharedRun:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._run: TrioThread | None = None
        self._users = 0

    @contextlib.contextmanager
    def using(self) -> Iterator[trio.lowlevel.TrioToken]:
        with self._lock:
            run = self._run = self._run or TrioThread()
            self._users += 1
        try:
            yield run.token
        finally:
            with self._lock:
                self._users -= 1
                if is_last := not self._users:
                    self._run = None
            if is_last:
                run.end()
                run.thread.join()


_shared = _SharedRun()


def _forget_parent_process() -> None:
    """A forked worker has none of its parent's threads, nor the turn whose tool forked it."""
    global _shared
    _shared = _SharedRun()
    loop_keeper.set(None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent_process)


def run_of_this_tool() -> trio.lowlevel.TrioToken | None:
    """On a sync tool's thread, its turn's run. There `trio.from_thread.run` notices a stop."""
    if (keeper := loop_keeper.get()) is None or trio.lowlevel.in_trio_run():
        return None
    try:
        trio.from_thread.check_cancelled()
    except RuntimeError:  # some other thread, which only inherited the tool's variables
        return None
    return keeper.token


def refuse_deadlock(token: trio.lowlevel.TrioToken) -> None:
    is_on_its_asyncio = False
    if "asyncio" in sys.modules:
        from .to_asyncio import link_of_loop, running_loop

        link = link_of_loop.get(running_loop())
        is_on_its_asyncio = link is not None and link.token is token
    if is_here(token) or is_on_its_asyncio:
        raise ConfigError(
            "A sync call was made from async code of another sync call, whose loop it would block.",
            next_action="There, use `await agent.run(...)` or `async with agent.open_turn(...)`.",
        )


class _Call(Errand):
    def __init__(
        self, token: trio.lowlevel.TrioToken, function: Callable[[], Awaitable[Any]]
    ) -> None:
        refuse_deadlock(token)
        self.ended = threading.Event()
        super().__init__(token, function, self.ended.set)
        context = contextvars.copy_context()
        context.run(asyncio_caller.set, token)  # most libraries are written for asyncio
        self.start(context)

    def join(self) -> Any:
        """Its value. Ctrl-C, or any error from a signal handler, cancels it and waits first."""
        try:
            self.ended.wait()
        except BaseException:
            self.cancel_and_wait()
            raise
        return self.take()

    def cancel_and_wait(self) -> None:
        while not self.ended.is_set():
            with contextlib.suppress(KeyboardInterrupt):  # the caller raises its first one
                self.cancel()
                self.ended.wait()
        self.log_unclaimed_error()


def run_sync(function: Callable[[], Awaitable[T]]) -> T:
    if run_of_this_tool() is not None:
        return trio.from_thread.run(_for_sync_caller, function)
    with _shared.using() as token:
        return _Call(token, function).join()  # type: ignore[no-any-return]


async def _for_sync_caller(function: Callable[[], Awaitable[T]]) -> T:
    asyncio_caller.set(trio.lowlevel.current_trio_token())
    return await function()


def wait_in(token: trio.lowlevel.TrioToken, function: Callable[[], Awaitable[T]]) -> T:
    """Run `function` in a run that an open `enter_sync` block keeps going."""
    if run_of_this_tool() is token:
        return trio.from_thread.run(function)
    return _Call(token, function).join()  # type: ignore[no-any-return]


@contextlib.contextmanager
def enter_sync(block: AbstractAsyncContextManager[T]) -> Iterator[T]:
    values, settled = list[T](), threading.Event()

    def note_entered(value: T) -> None:
        values.append(value)
        settled.set()

    async def hold() -> None:
        try:
            await held.run()
        finally:
            settled.set()

    # A thread cannot be cancelled, so a broken block raises only when it is left.
    held = HeldBlock(block, note_entered, on_broken=lambda: None)
    parent = run_of_this_tool()
    with _shared.using() if parent is None else contextlib.nullcontext(parent) as token:
        call = _Call(token, hold)
        try:
            settled.wait()
            if values:
                yield values.pop()
        except (KeyboardInterrupt, trio.Cancelled):
            call.cancel()
            held.leave(token, None)
            call.cancel_and_wait()
            raise
        except BaseException as error:
            held.leave(token, error)
        else:
            held.leave(token, None)
        call.join()
