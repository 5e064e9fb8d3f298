"""asyncio awaits Trio, which runs as a guest on the caller's own loop while anything needs it."""

import asyncio
import contextlib
import contextvars
import functools
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import trio

from .context import asyncio_caller
from .to_asyncio import (
    Link,
    adopt_variables,
    current_call,
    link_of_loop,
    link_of_run,
    passing_variables_to_threads,
    sparing_child_tasks,
)
from .trio_calls import HeldBlock, TrioCall, TrioThread, ask_trio, is_here, tell_trio

T = TypeVar("T")


async def outlast(ended: asyncio.Event) -> None:
    """Wait however often the task is cancelled, and only then raise `CancelledError`."""
    cancellations: list[asyncio.CancelledError] = []
    # AnyIO cancels again on every tick, so without its shield this would burn a core.
    anyio = sys.modules.get("anyio")
    with anyio.CancelScope(shield=True) if anyio else contextlib.nullcontext():
        while not ended.is_set():
            try:
                await ended.wait()
            except asyncio.CancelledError as error:
                cancellations[:] = [error]
    if cancellations:
        raise cancellations.pop()


def _interrupt() -> None:
    raise KeyboardInterrupt


class _Guest(Link):
    """The Trio run of an asyncio host. A thread holds one run, so all its users share this."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(loop)
        self.users = 0
        self.has_ended = asyncio.Event()
        self._is_ending = False
        self._idle = trio.lowlevel.ParkingLot()
        self._thread: TrioThread | None = None
        if trio.lowlevel.in_trio_run():  # the program has a guest of its own
            self._thread = TrioThread(lambda: self.tell_asyncio(self._note_end))
            self.token = self._thread.token
        else:
            # Empty contexts, or the run would keep its first caller's variables alive.
            context = contextvars.Context()
            contextvars.Context().run(
                trio.lowlevel.start_guest_run,
                self._serve,
                run_sync_soon_threadsafe=functools.partial(
                    loop.call_soon_threadsafe, context=context
                ),
                run_sync_soon_not_threadsafe=functools.partial(loop.call_soon, context=context),
                done_callback=self._note_end,
                host_uses_signal_set_wakeup_fd=True,
                restrict_keyboard_interrupt_to_checkpoints=True,
            )
            self.token = trio.lowlevel.current_trio_token()
        ask_trio(self.token, link_of_run.set, self)
        link_of_loop[loop] = self
        self._on_the_loop = contextlib.ExitStack()
        self._on_the_loop.enter_context(passing_variables_to_threads(loop))
        self._on_the_loop.enter_context(sparing_child_tasks(loop))

    async def _serve(self) -> None:
        while not self._is_ending:
            try:
                await self._idle.park()
            except KeyboardInterrupt:  # Trio takes SIGINT if the host has no handler of its own
                self.loop.call_soon(_interrupt)

    def expect_answer(self) -> None:
        # A guest with nothing to run waits on a thread, and waking it costs more than a quick tool.
        # With its main task to run, it stays for one more pass of the host's loop.
        self._idle.unpark()

    def _note_end(self, ending: Any = None) -> None:
        del link_of_loop[self.loop]
        self._on_the_loop.close()
        self.has_ended.set()
        if ending is not None:
            ending.unwrap()  # a late Ctrl-C, or a bug, goes to the host

    async def release(self) -> None:
        self.users -= 1
        if self.users:
            return
        if self._thread is None:
            self._is_ending = True
            tell_trio(self.token, self._idle.unpark)
        else:
            self._thread.end()
        try:
            await outlast(self.has_ended)
        finally:
            if self._thread is not None:
                self._thread.thread.join()


async def _acquire() -> Link:
    loop = asyncio.get_running_loop()
    while isinstance(link := link_of_loop.get(loop), _Guest) and not link.users:
        await link.has_ended.wait()
    link = link or _Guest(loop)
    if isinstance(link, _Guest):
        link.users += 1
    return link


class _Call(TrioCall):
    def __init__(self, link: Link, function: Callable[[], Awaitable[Any]]) -> None:
        self.ended = ended = asyncio.Event()
        self._variables = variables = list[contextvars.Context]()

        def note_end() -> None:
            variables.append(contextvars.copy_context())
            link.tell_asyncio(ended.set)

        super().__init__(link.token, function, note_end)

    def pass_variables_back(self) -> None:
        if self._variables:
            adopt_variables(self._variables.pop())

    def start_for_caller(self, link: Link) -> None:
        context = contextvars.copy_context()
        context.run(asyncio_caller.set, link.token)
        self.start(context)

    async def join(self) -> None:
        """Wait for its end. A cancellation is passed on, and raised only then."""
        try:
            await self.ended.wait()
        except asyncio.CancelledError:
            await self.cancel_and_wait()
            raise

    async def cancel_and_wait(self) -> None:
        self.cancel()
        with contextlib.suppress(asyncio.CancelledError):  # the caller raises its first one
            await outlast(self.ended)
        self.log_unclaimed_error()

    async def release(self, link: Link) -> None:
        try:
            if isinstance(link, _Guest):
                await link.release()
        except asyncio.CancelledError:
            self.log_unclaimed_error()
            raise

    def result(self) -> Any:
        if self.was_cancelled:  # by Trio, whose Cancelled asyncio code must never see
            raise asyncio.CancelledError
        return self.take()


async def run_on_trio(
    function: Callable[[], Awaitable[T]], undo: Callable[[T], Awaitable[None]] | None = None
) -> T:
    """`undo` is given a value that the caller will never get, as it was cancelled too late."""
    link = await _acquire()
    call = _Call(link, function)
    try:
        call.start_for_caller(link)
        await call.join()
    except asyncio.CancelledError:
        if undo is not None and call.has_value:
            (undoing := _Call(link, functools.partial(undo, call.take()))).start_for_caller(link)
            await outlast(undoing.ended)
        raise
    finally:
        call.pass_variables_back()
        await call.release(link)
    return call.result()  # type: ignore[no-any-return]


async def call_back(function: Callable[[], Awaitable[T]]) -> T:
    """`run_on_trio`, inside the Trio task that awaits this code, so that its stop applies."""
    callback = current_call.get()
    if callback is None or (nursery := callback.nursery) is None:
        raise RuntimeError("call_next works only inside its hook, and before that has returned.")
    call = _Call(callback.link, function)
    callback.begin_call_back()
    try:
        call.start(contextvars.copy_context(), nursery)
        await call.join()
        if call.was_cancelled:
            callback.cancel(now=True)
            await asyncio.sleep(0)  # where that lands, unless it has already
        return call.result()  # type: ignore[no-any-return]
    finally:
        call.pass_variables_back()
        callback.end_call_back()


class AsyncioBlock:
    """A Trio block, entered from asyncio. Any task may leave it."""

    def __init__(self, block: AbstractAsyncContextManager[Any]) -> None:
        self._block = block

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            await self._exit(error)
        finally:
            del error, trace  # or they form a cycle with this frame

    async def __aenter__(self) -> Any:
        self._link = link = await _acquire()
        self._task, self._has_cancelled_task = asyncio.current_task(), False
        values, settled = list[Any](), asyncio.Event()

        async def hold() -> None:
            try:
                await held.run()
            finally:
                link.tell_asyncio(settled.set)

        def note_entered(value: object) -> None:
            values.append(value)
            link.tell_asyncio(settled.set)

        self._held = held = HeldBlock(
            self._block, note_entered, lambda: link.tell_asyncio(self._break)
        )
        self._call = _Call(link, hold)
        self._call.start_for_caller(link)
        try:
            await settled.wait()
        except asyncio.CancelledError as error:
            try:
                await self._exit(error)
            finally:
                values.clear()  # or the turn stays in a cycle with this block
            raise
        if not values:
            await self._exit(None)  # which raises what kept it from being entered
        return values.pop()

    def _break(self) -> None:
        if self._task is not None:
            self._has_cancelled_task = self._task.cancel()

    async def _exit(self, error: BaseException | None) -> None:
        task, self._task = self._task, None
        is_cancelled = isinstance(error, asyncio.CancelledError)
        if task is not None and self._has_cancelled_task and not task.uncancel() and is_cancelled:
            is_cancelled, error = False, None  # as a TaskGroup does, raise the failure in its place
        try:
            if is_cancelled:
                self._call.cancel()
            self._held.leave(self._link.token, None if is_cancelled else error)
            await (self._call.cancel_and_wait() if is_cancelled else self._call.join())
        finally:
            del error, task
            await self._call.release(self._link)
        if not is_cancelled:
            self._call.result()


async def take_from_trio(
    token: trio.lowlevel.TrioToken,
    take: Callable[[Callable[[], object]], T | None],
    forget: Callable[[Callable[[], object]], object],
) -> T:
    """Call `take(wake)` on Trio's thread until it gives a value, sleeping until `wake` between."""
    link, woken = Link(asyncio.get_running_loop()), asyncio.Event()
    wake = functools.partial(link.tell_asyncio, woken.set)
    if not is_here(token):
        await asyncio.sleep(0)  # another thread may always have more, and would starve this loop
    try:
        while (value := ask_trio(token, take, wake)) is None:
            await woken.wait()
            woken.clear()
        return value
    finally:
        forget(wake)
