"""Callers with no loop. Calls that overlap share one Trio thread, which ends with the last."""

import atexit
import contextlib
import contextvars
import gc
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import trio

from .._values.errors import ConfigError
from .._values.log import logger
from .context import asyncio_caller, loop_keeper
from .trio_calls import HeldBlock, TrioCall, TrioThread, is_here

T = TypeVar("T")

_EXIT_SECONDS = 10


class _SharedRun:
    """What the sync callers of one process share.

    Attributes:
        blocks: Each open `enter_sync` block's call, and how to end it without waiting.
        collector: The thread on which the cycle collector is at work, once a block has opened.
    """

    def __init__(self) -> None:
        self.blocks: dict[_Call, Callable[[], None]] = {}
        self.collector: int | None = None
        self._lock = threading.Lock()
        self._run: TrioThread | None = None
        self._users = 0

    def acquire(self) -> trio.lowlevel.TrioToken:
        _refuse_green_threads()
        with self._lock:
            self._run = self._run or TrioThread()
            self._users += 1
            return self._run.token

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users or (run := self._run) is None:
                return
            self._run = None
        run.end()
        if run.thread is not threading.current_thread():
            run.thread.join()

    def note_collection(self, phase: str, _: object) -> None:
        self.collector = threading.get_ident() if phase == "start" else None


_shared = _SharedRun()


def _refuse_green_threads() -> None:
    """Trio's wait for I/O would block every greenlet, the caller's included."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and any(map(monkey.is_module_patched, ["threading", "select"])):
        raise ConfigError(
            "gevent has patched this process, and agentloop needs real threads and selectors.",
            next_action="Run turns in a process that gevent does not patch: start gunicorn with "
            "`--worker-class gthread`, or Celery with `--pool threads` or `--pool prefork`.",
        )


@atexit.register
def _reap_open_blocks() -> None:
    """Any later, our threads are frozen, and the tools of a suspended generator never clean up."""
    blocks, deadline = _shared.blocks.copy(), time.monotonic() + _EXIT_SECONDS
    for abandon in blocks.values():
        abandon()
    for call in blocks:
        call.ended.wait(deadline - time.monotonic())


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


def _would_block(token: trio.lowlevel.TrioToken) -> bool:
    """Whether this thread is that run's, or that of its asyncio loop."""
    if "asyncio" in sys.modules:
        from .to_asyncio import link_of_loop, running_loop

        if (link := link_of_loop.get(running_loop())) is not None and link.token is token:
            return True
    return is_here(token)


def refuse_deadlock(token: trio.lowlevel.TrioToken) -> None:
    if _would_block(token):
        raise ConfigError(
            "A sync call was made from async code of a turn, whose loop it would block.",
            next_action="There, use `await agent.run(...)` or `async with agent.open_turn(...)`.",
        )


class _Call(TrioCall):
    def __init__(
        self, token: trio.lowlevel.TrioToken, function: Callable[[], Awaitable[Any]]
    ) -> None:
        refuse_deadlock(token)
        if (keeper := loop_keeper.get()) is not None and keeper.token is not None:
            refuse_deadlock(keeper.token)  # a parent must be free to take its child's events
        self.ended = threading.Event()
        super().__init__(token, function, self.ended.set)
        context = contextvars.copy_context()
        context.run(asyncio_caller.set, token)  # most libraries are written for asyncio
        context.run(loop_keeper.set, None)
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
    shared = _shared
    token = shared.acquire()
    try:
        return _Call(token, function).join()  # type: ignore[no-any-return]
    finally:
        shared.release()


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
    values, settled, is_abandoned = list[T](), threading.Event(), False

    def note_entered(value: T) -> None:
        values.append(value)
        settled.set()

    async def hold() -> None:
        try:
            await held.run()
        except Exception:
            if not is_abandoned:
                raise
            logger.exception("A turn failed, and its block was never left")
        finally:
            settled.set()
            if is_abandoned:
                uses.pop_all().close()

    def abandon() -> None:
        """It waits for nothing and touches no task, so it is safe between any two bytecodes."""
        nonlocal is_abandoned
        is_abandoned = True
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(held.leave, token, None)

    def may_wait() -> bool:
        """A dropped generator is closed wherever it dies, even inside code that its turn needs."""
        return not (
            is_abandoned
            or shared is not _shared
            or shared.collector == threading.get_ident()
            or loop_keeper.get() is not keeper
            or _would_block(token)
        )

    # A thread cannot be cancelled, so a broken block raises only when it is left.
    held = HeldBlock(block, note_entered, on_broken=lambda: None)
    shared, keeper, uses = _shared, loop_keeper.get(), contextlib.ExitStack()
    try:
        if (parent := run_of_this_tool()) is None:
            token = shared.acquire()
            uses.callback(shared.release)
        else:
            token = parent
        if shared.note_collection not in gc.callbacks:
            gc.callbacks.append(shared.note_collection)
        call = _Call(token, hold)
        shared.blocks[call] = abandon
        uses.callback(shared.blocks.pop, call)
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
            if isinstance(error, GeneratorExit) and not may_wait():
                abandon()
                raise
            held.leave(token, error)
        else:
            held.leave(token, None)
        call.join()
    finally:
        if not is_abandoned:
            uses.pop_all().close()
