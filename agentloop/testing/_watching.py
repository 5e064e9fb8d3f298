"""Watching tool calls from outside: where they wait, what reaches them and what they start."""

import contextlib
import contextvars
import functools
import inspect
import math
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from types import FrameType
from typing import Any

import attrs
import trio
from trio.lowlevel import Task

from .._tools.tools import Tool, is_async
from ._internals import awaited_frames, awaited_thread, place_in, scopes_around

# Tasks and Trio's threads inherit this, so it tells whose they are in any nursery.
CURRENT_CALL: contextvars.ContextVar["WatchedCall | None"] = contextvars.ContextVar(
    "watched_call", default=None
)
# The id and name of each call that the trial's turn refused for its name or arguments.
REFUSED_CALLS = contextvars.ContextVar[set[tuple[str, str]]]("refused_calls")
_THREAD_EVENTS = ("_thread.start_new_thread", "_thread.start_joinable_thread")
_EVENTS = frozenset([*_THREAD_EVENTS, "subprocess.Popen", "agentloop.call_refused"])
_POOLS = ("trio.", "asyncio.", "concurrent.futures.")  # whose workers outlive their jobs by design


@attrs.frozen
class Work:
    """A thread, a process or an asyncio task that a tool started."""

    what: str
    place: str | None
    is_running: Callable[[], bool]
    end: Callable[[], object] = lambda: None


@attrs.define(eq=False)
class WatchedCall:
    """
    Attributes:
        scope: Directly around an async tool; a cancellation from outside must pass through it.
        on_asyncio: What the tool gave, if that is awaited on asyncio.
        cancel_again: Breaks into its clean-up on asyncio, where a turn cancels only once.
        is_cut: The turn itself cancelled it, as it does a daemon or a void reply's early call.
        received: The latest such cancellation in each of the call's tasks.
        dropped: Those that were caught, with the tool going on to its next checkpoint.
        waited: It has been suspended at least once.
        blocked: Real seconds for which its steps held the loop, once the turn was cancelled.
    """

    tool: Tool
    scope: trio.CancelScope | None = None
    task: Task | None = None
    thread_id: int | None = None
    on_asyncio: object = None
    cancel_again: Callable[[], object] = lambda: None
    running: bool = True
    is_cut: bool = False
    overstayed: bool = False
    waited: bool = False
    blocked: float = 0
    ended_at: float = math.inf
    error: BaseException | None = None
    interrupted_at: str | None = None
    received: dict[Task, BaseException] = attrs.Factory(dict)
    dropped: list[BaseException] = attrs.Factory(list)
    work: list[Work] = attrs.Factory(list)

    @property
    def grace(self) -> float:
        """Seconds that it may run on top of the clean-up allowance."""
        return 0 if self.tool.interruptible else self.tool.timeout or 0

    def place(self) -> str | None:
        if self.thread_id is not None and (frame := sys._current_frames().get(self.thread_id)):
            stack = reversed(list(traceback.walk_stack(frame)))
            return place_in(each for each in stack if each[0].f_globals is not vars(threading))
        if self.on_asyncio is not None:
            return place_in(awaited_frames(self.on_asyncio))
        return place_in(self.task.iter_await_frames()) if self.task else None

    def shields_over(self, task: Task) -> list[trio.CancelScope] | None:
        """The shields between the task and this call; `None` if it is not inside the call."""
        shields: list[trio.CancelScope] = []
        for scope in scopes_around(task):
            if scope is self.scope:
                return shields
            if scope.shield:
                shields.append(scope)
        return None

    def is_cancelled_from_outside(self) -> bool:
        """And not by a timeout, which has a deadline."""
        scopes = list(scopes_around(self.task)) if self.task else []
        outer = scopes[scopes.index(self.scope) :] if self.scope in scopes else []
        return any(scope.cancel_called and scope.deadline == math.inf for scope in outer)

    def note_abandoned_thread(self, task: Task) -> None:
        if is_running := awaited_thread(task):
            self.work.append(Work("a thread", place_in(task.iter_await_frames()), is_running))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        token, self.running = CURRENT_CALL.set(self), True
        try:
            yield
        except BaseException as error:
            self.error = error
            raise
        finally:
            self.running, self.thread_id = False, None
            self.ended_at = time.perf_counter()
            CURRENT_CALL.reset(token)


def watch(
    tool: Tool,
    calls: list[WatchedCall],
    on_its_loop: Callable[[WatchedCall, Awaitable[object]], Awaitable[object]],
) -> Tool:
    """A copy of the tool that adds each of its calls to `calls`."""

    async def follow(call: WatchedCall, start: Callable[[], Awaitable[object]]) -> object:
        call.task = trio.lowlevel.current_task()
        with call.watching(), trio.CancelScope() as call.scope:
            return await on_its_loop(call, start())
        raise AssertionError("Nothing cancels this scope.")

    async def in_task(*args: Any, **kwargs: Any) -> object:
        calls.append(call := WatchedCall(tool))
        return await follow(call, lambda: tool.function(*args, **kwargs))

    def in_thread(*args: Any, **kwargs: Any) -> object:
        calls.append(call := WatchedCall(tool, thread_id=threading.get_ident()))
        with call.watching():
            value = tool.function(*args, **kwargs)
        return follow(call, lambda: value) if inspect.isawaitable(value) else value

    return attrs.evolve(tool, function=in_task if is_async(tool) else in_thread)


def led_to(earlier: Callable[[BaseException], bool], error: BaseException | None) -> bool:
    """Whether `error` is, holds, or was raised while handling, such an exception."""
    pending, seen = [error], set()
    while pending:
        if (each := pending.pop()) is not None and id(each) not in seen:
            if earlier(each):
                return True
            seen.add(id(each))
            pending += [each.__context__, *getattr(each, "exceptions", ())]
    return False


@contextlib.contextmanager
def hearing_audit_events() -> Iterator[None]:
    _add_audit_hook()
    if sys.version_info >= (3, 12):
        yield
        return
    # Python 3.11 has no event for a new thread, nor any other way to tell who started it.
    start = threading.Thread.start

    def announce_and_start(self: threading.Thread) -> None:
        _hear(_THREAD_EVENTS[0], (self.join,))
        start(self)

    threading.Thread.start = announce_and_start  # type: ignore[method-assign]
    try:
        yield
    finally:
        threading.Thread.start = start  # type: ignore[method-assign]


@functools.cache
def _add_audit_hook() -> None:
    """Python cannot remove one, so it is added once, and is idle outside a trial."""
    sys.addaudithook(_hear)


def _hear(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (refused := REFUSED_CALLS.get(None)) is None:
        return
    if (call := CURRENT_CALL.get()) is None:
        if event == "agentloop.call_refused":
            refused.add(args)
    elif event in _THREAD_EVENTS:
        _note_thread(call, getattr(args[0], "__self__", None), sys._getframe(1))
    elif event == "subprocess.Popen":
        _note_process(call, sys._getframe(1).f_locals["self"])  # the event names only its command


def _note_thread(call: WatchedCall, thread: object, starter: FrameType) -> None:
    if isinstance(thread, threading.Thread):
        while starter.f_back and starter.f_locals.get("self") is thread:  # `start` and its wrappers
            starter = starter.f_back
        if not starter.f_globals.get("__name__", "").startswith(_POOLS):
            call.work.append(Work("a thread", call.place(), thread.is_alive))


def _note_process(call: WatchedCall, process: Any) -> None:
    def is_running() -> bool:
        return process.pid is not None and process.poll() is None  # it may have failed to start

    def end() -> None:
        if is_running():
            process.kill()
            process.wait()

    call.work.append(Work("a child process", call.place(), is_running, end))
