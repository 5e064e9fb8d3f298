"""Trio awaits asyncio: on the host's loop if there is one, or else on one thread for each run."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent import futures
from typing import Any, TypeVar

import sniffio
import trio

from .._values.errors import ConfigError
from .._values.groups import bare_errors, without_cancelled
from .context import CutOffError, asyncio_caller, loop_keeper, stop_turns_around
from .threads import in_own_thread
from .trio_calls import ask_trio, is_here, tell_trio

T = TypeVar("T")

_JOIN_SECONDS = 5
# Set while a cancellation of ours passes down to whatever its task awaits.
_is_our_cancel = contextvars.ContextVar("agentloop.is_our_cancel", default=False)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class Link:
    """An asyncio loop and the Trio run that it is paired with. Each finds the other by this."""

    token: trio.lowlevel.TrioToken

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop

    def tell_asyncio(self, callback: Callable[[], object], *, may_be_at_once: bool = True) -> None:
        """From any thread, without waiting. The callback must not raise."""
        if running_loop() is not self.loop:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(callback, context=contextvars.Context())
        elif may_be_at_once:
            callback()
        else:
            self.loop.call_soon(callback, context=contextvars.Context())

    def expect_answer(self) -> None:
        """From Trio, as it begins to wait for an asyncio task that may end at once."""


link_of_loop: dict[asyncio.AbstractEventLoop | None, Link] = {}
link_of_run = trio.lowlevel.RunVar[Link | None]("agentloop.link", None)


class _SideLoop(Link):
    """The asyncio loop of a Trio run that has no asyncio host. It lasts while it has users."""

    def __init__(self) -> None:
        super().__init__(asyncio.new_event_loop())
        self.token = trio.lowlevel.current_trio_token()
        self.users = 0
        self._is_ending = False
        self._thread = threading.Thread(
            target=contextvars.Context().run,
            args=[self._serve],
            name="agentloop asyncio",
            daemon=True,
        )
        self._thread.start()

    def _serve(self) -> None:
        link_of_loop[self.loop] = self
        try:
            with (
                passing_variables_to_threads(self.loop),
                asyncio.Runner(loop_factory=lambda: self.loop) as runner,
            ):
                while not self._is_ending:
                    # asyncio ends a loop if any task exits, but other turns' tools still need it.
                    with contextlib.suppress(SystemExit, KeyboardInterrupt):
                        runner.get_loop().run_forever()
        finally:
            del link_of_loop[self.loop]

    def _end(self) -> None:
        self._is_ending = True
        self.loop.stop()

    async def release(self) -> None:
        self.users -= 1
        if not self.users:
            link_of_run.set(None)
            self.tell_asyncio(self._end)
            with trio.CancelScope(shield=True):
                await in_own_thread(functools.partial(self._thread.join, _JOIN_SECONDS))


@contextlib.asynccontextmanager
async def using_asyncio() -> AsyncIterator[Link]:
    """This Trio run's link. If a turn is the user, the loop lasts until that turn ends."""
    if (link := link_of_run.get()) is None:
        link_of_run.set(link := _SideLoop())
    if not isinstance(link, _SideLoop):
        yield link
        return
    keeper = loop_keeper.get()
    # One use is this block's. The turn's keeper may take a second, which lasts until the turn ends.
    link.users += 2 if keeper is not None and keeper.adopt(link.release) else 1
    try:
        yield link
    finally:
        await link.release()


class _HeardTask(asyncio.Task[None]):
    """A task whose owner decides what comes of anyone else's `cancel()`, until it is done."""

    on_cancel: Callable[[object], bool] | None = None
    on_uncancel: Callable[[int], None] | None = None

    def cancel(self, msg: object = None) -> bool:
        return self.on_cancel(msg) if self.on_cancel else super().cancel(msg)

    def cancel_unheard(self, msg: object = None) -> bool:
        before = _is_our_cancel.set(True)
        try:
            return super().cancel(msg)
        finally:
            _is_our_cancel.reset(before)

    def uncancel(self) -> int:
        left = super().uncancel()
        if self.on_uncancel:
            self.on_uncancel(left)
        return left


class _ChildTask(asyncio.Task[Any]):
    """One that a call's code made. The end of `asyncio.run` leaves it to that code at first.

    Or its task group would cancel it a second time, in the middle of its clean-up.
    """

    call: "AsyncioCall | None" = None
    _before: int | None = None  # what `cancelling()` was as the loop began to end

    def cancel(self, msg: object = None) -> bool:
        parent = self.call.task if self.call else None
        if parent is None or self.done() or self.get_loop().is_running():
            return super().cancel(msg)
        if self._before is None:
            self._before = self.cancelling()
            parent.add_done_callback(self._cancel_if_left)
        return super().cancel(msg) if _is_our_cancel.get() else True

    def uncancel(self) -> int:
        if self._before is not None:
            self.get_loop().call_soon(self._cancel_if_left)
        return super().uncancel()

    def _cancel_if_left(self, _: object = None) -> None:
        assert self.call is not None and self._before is not None
        if self.call.task is None and self.cancelling() <= self._before:
            super().cancel()


def _create_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
    if (call := current_call.get()) is None:
        return asyncio.Task(coroutine, loop=loop, **options)
    task = _ChildTask(coroutine, loop=loop, **options)
    task.call = call
    return task


@contextlib.contextmanager
def sparing_child_tasks(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """A loop has one task factory, so the program's own is never displaced."""
    if loop.get_task_factory() is None:
        loop.set_task_factory(_create_task)
    try:
        yield
    finally:
        if loop.get_task_factory() is _create_task:
            loop.set_task_factory(None)


class AsyncioCall:
    """An asyncio task that runs for a Trio task, and is cancelled at most once on its behalf.

    Attributes:
        task: `None` before it begins and once it has ended.
        variables: The task's context.
        is_cut_off: The loop's end or a stranger cancelled it, which stops its turn.
        nursery: Where it may call back into the Trio task's own tree, as `call_next` must.
    """

    def __init__(self, link: Link, awaitable: Awaitable[Any]) -> None:
        self.nursery: trio.Nursery | None = None
        self.link = link
        self._waiter: trio.lowlevel.Task | None = trio.lowlevel.current_task()
        self.values: list[object] = []
        self.errors: list[BaseException] = []
        self._awaitable: Awaitable[Any] | None = awaitable
        self.task: _HeardTask | None = None
        self._calls_back = 0
        self._is_cancel_due = self._is_cancelled = self._is_cancelled_by_stranger = False
        self.is_cut_off = False
        self.variables = contextvars.copy_context()

    @trio.lowlevel.enable_ki_protection  # or `_end` could wake a task that has moved on
    async def make(self) -> None:
        self.link.tell_asyncio(functools.partial(self._start, self.variables))
        self.link.expect_answer()
        await trio.lowlevel.wait_task_rescheduled(self._pass_cancellation_on)

    @trio.lowlevel.enable_ki_protection
    async def make_with_nursery(self) -> None:
        # `run_on_asyncio` raises the cancellation again.
        with contextlib.suppress(trio.Cancelled), bare_errors():
            async with trio.open_nursery() as nursery:
                self.nursery = nursery
                try:
                    await self.make()
                finally:
                    self.nursery = None
                    nursery.cancel_scope.cancel()

    def _pass_cancellation_on(self, _: object) -> trio.lowlevel.Abort:
        # Trio calls this inside cancel() itself, so no code that has yet to begin outruns a stop.
        # The wait goes on, as unbounded as any for cancelled code; a stop reports it if it is slow.
        self._is_cancel_due = True
        self.link.tell_asyncio(self.cancel)
        return trio.lowlevel.Abort.FAILED

    def _start(self, context: contextvars.Context) -> None:
        if self._is_cancel_due:
            self._end(None)
            return
        context.run(current_call.set, self)
        # anyio.run names its backend here, which would send httpx and the like to Trio.
        context.run(sniffio.current_async_library_cvar.set, None)
        self.task = task = _HeardTask(self._run(), loop=self.link.loop, context=context)
        task.add_done_callback(self._end, context=contextvars.Context())
        task.on_cancel, task.on_uncancel = self._hear_cancel, self._hear_uncancel

    async def _run(self) -> None:
        try:
            assert self._awaitable is not None
            self.values.append(await self._awaitable)
        except BaseException as error:  # even an exit, which would otherwise end the loop
            self.errors.append(error)
        if self.task is not None and is_here(self.link.token):
            # Trio cannot run before this task is done, so it need not wait a pass for the callback.
            self.task.remove_done_callback(self._end)
            self._end(None)

    def _end(self, _: object) -> None:
        if inspect.iscoroutine(self._awaitable):
            self._awaitable.close()  # it was never begun, if the task was cancelled at once
        if self.task is not None:
            self.task.on_cancel = self.task.on_uncancel = None
        if self._is_cancelled_by_stranger and not self.values:
            self._cut_off()
        waiter, self._awaitable, self.task, self._waiter = self._waiter, None, None, None
        assert waiter is not None
        tell_trio(self.link.token, functools.partial(trio.lowlevel.reschedule, waiter))

    def cancel(self, *, now: bool = False) -> None:
        """Held back during a call back, so that a hook still sees a result that beat the stop."""
        self._is_cancel_due = True
        if self.task is None or self._is_cancelled or self._is_cancelled_by_stranger:
            return
        if now or not self._calls_back:
            self._is_cancelled = True
            self.task.cancel_unheard()

    def _hear_cancel(self, msg: object = None) -> bool:
        """Anyone else's `task.cancel()`, which must not add up with ours and cut a clean-up."""
        assert self.task is not None
        if not self.link.loop.is_running() and self._cut_off():
            # `asyncio.run` is ending, and cancels every task. The turn's stop takes the place of
            # that. It lands in this same pass, so the tasks that ours awaits feel only one.
            if self._is_cancel_due:
                self.cancel()
            return True
        if current_call.get() is not self:  # its own timeouts and task groups have its variables
            self._is_cancelled_by_stranger = True
        return self.task.cancel_unheard(msg)

    def _hear_uncancel(self, left: int) -> None:
        if not left and self._is_cancelled_by_stranger:
            self._is_cancelled_by_stranger = False  # the code goes on, so a stop must reach it
            if self._is_cancel_due:
                self.link.loop.call_soon(self.cancel)

    def _cut_off(self) -> bool:
        self.is_cut_off, link = True, self.link
        return ask_trio(link.token, stop_turns_around, self._waiter, not link.loop.is_running())

    def begin_call_back(self) -> None:
        self._calls_back += 1

    def end_call_back(self) -> None:
        self._calls_back -= 1
        if self._is_cancel_due:
            self.link.loop.call_soon(self.cancel)


current_call = contextvars.ContextVar[AsyncioCall | None]("agentloop.asyncio_call", default=None)
_OF_ONE_SIDE = (current_call, asyncio_caller, sniffio.current_async_library_cvar)


def adopt_variables(variables: contextvars.Context) -> None:
    """Set here what awaited code set on the other loop, as a plain `await` would have."""
    for variable, value in variables.items():
        if variable.get(variables) is not value and variable not in _OF_ONE_SIDE:
            variable.set(value)


async def run_on_asyncio(awaitable: Awaitable[T], may_call_back: bool = True) -> T:
    """From Trio. A cancellation is passed on, and then waits for the asyncio code to end.

    What that code returns is returned, even then: the next checkpoint raises `Cancelled`.
    Code that will not call back into this task, such as a tool's, is spared a nursery.
    """
    async with using_asyncio() as link:
        call = AsyncioCall(link, awaitable)
        await (call.make_with_nursery() if may_call_back else call.make())
    adopt_variables(call.variables)
    call.variables = contextvars.Context()  # they name the call, which would be a cycle
    if call.values:
        return call.values.pop()  # type: ignore[return-value]
    if call.errors and not isinstance(call.errors[0], asyncio.CancelledError):
        raise call.errors.pop()
    try:
        await trio.lowlevel.checkpoint_if_cancelled()
        cause = call.errors.pop() if call.errors else None
        kind = CutOffError if call.is_cut_off else RuntimeError
        raise kind("Its asyncio task was cancelled, and not by its caller.") from cause
    finally:
        call.errors.clear()


_HOLDER = "agentloop client"


class Entered:
    """A context manager, held open in one asyncio task, as many must be left where they began."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    async def enter(self) -> Any:
        loop = asyncio.get_running_loop()
        entered: asyncio.Future[Any] = loop.create_future()
        self._ending: asyncio.Future[BaseException | None] = loop.create_future()
        self._task = _HeardTask(self._hold(entered), loop=loop, name=_HOLDER)
        self._task.on_cancel = self._hear_cancel
        self._task.add_done_callback(lambda task: delattr(task, "on_cancel"))
        try:
            await asyncio.wait([entered, self._task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            self._task.cancel()
            await asyncio.wait([self._task])
            raise
        return entered.result() if entered.done() else self._task.result()

    async def leave(self, error: BaseException | None) -> None:
        """The manager sees what ended the block, so that a transaction can roll back."""
        if error is not None and without_cancelled(error) is None:
            error = asyncio.CancelledError()
        if not self._ending.done():
            self._ending.set_result(error)
        await self._task

    def _hear_cancel(self, msg: object = None) -> bool:
        """When `asyncio.run` ends, tools may need the client to clean up, so it goes last."""
        loop, cancel = self._task.get_loop(), functools.partial(self._task.cancel_unheard, msg)
        if loop.is_running():
            return cancel()
        others = [each for each in asyncio.all_tasks(loop) if each.get_name() != _HOLDER]
        if not others:
            return cancel()
        # By then its block has been left, unless nobody is going to leave it.
        asyncio.gather(*others, return_exceptions=True).add_done_callback(lambda _: cancel())
        return True

    async def _hold(self, entered: asyncio.Future[Any]) -> None:
        manager = self._manager
        if callable(manager) and (isinstance(manager, type) or not hasattr(manager, "__aenter__")):
            manager = manager()
        if not hasattr(manager, "__aenter__"):
            if asyncio.iscoroutine(manager):
                manager.close()
            raise ConfigError(
                f"A {type(manager).__name__} is not an async context manager.",
                next_action="Pass enter() what `async with` takes, or a function that makes it. "
                "To await something, use run().",
            )
        error = None
        try:
            async with manager as value:
                entered.set_result(value)
                if (error := await self._ending) is not None:
                    raise error
        except BaseException as raised:
            if raised is not error:
                raise


@contextlib.contextmanager
def passing_variables_to_threads(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Have this one loop's `run_in_executor` pass context variables on, for a turn's code alone.

    Without them, a turn opened on such a thread would escape its parent's budget. There is no
    supported way: `set_default_executor` would displace the program's pool, and miss any other.
    """
    own, plain = getattr(loop, "__dict__", {}), loop.run_in_executor
    before = own.get("run_in_executor")

    def run_in_executor(executor: futures.Executor | None, func: Any, *args: Any) -> Any:
        # Any other executor may pickle its work, as 3.14's pool of interpreters does.
        pickles = getattr(futures, "InterpreterPoolExecutor", ())
        is_thread = isinstance(executor, futures.ThreadPoolExecutor | None)
        if is_thread and not isinstance(executor, pickles) and loop_keeper.get() is not None:
            return plain(executor, contextvars.copy_context().run, func, *args)
        return plain(executor, func, *args)

    own["run_in_executor"] = run_in_executor
    try:
        yield
    finally:
        if own.get("run_in_executor") is run_in_executor:
            del own["run_in_executor"]
            if before is not None:
                own["run_in_executor"] = before
