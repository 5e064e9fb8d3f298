"""Watching tool calls from outside: where they wait, what reaches them and what they start."""

import contextlib
import contextvars
import functools
import inspect
import math
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import attrs
import trio
from trio.lowlevel import Task

from .._tools.tools import Tool, is_async
from ._internals import awaited_frames, awaited_thread, patched, place_in, scopes_around

# Tasks and Trio's threads inherit this, so it tells whose they are in any nursery.
CURRENT_CALL: contextvars.ContextVar["WatchedCall | None"] = contextvars.ContextVar(
    "watched_call", default=None
)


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
def noting_threads_and_processes() -> Iterator[None]:
    start_thread, start_process = threading.Thread.start, subprocess.Popen.__init__

    @functools.wraps(start_thread)
    def start(thread: threading.Thread) -> None:
        starter = sys._getframe(1).f_globals.get("__name__", "")
        start_thread(thread)
        # A pool's workers outlive their jobs by design.
        if not starter.startswith(("trio.", "asyncio.", "concurrent.futures.")):
            _note("a thread", thread.is_alive, lambda: None)

    @functools.wraps(start_process)
    def init(process: "subprocess.Popen[Any]", *args: Any, **kwargs: Any) -> None:
        start_process(process, *args, **kwargs)

        def end() -> None:
            process.kill()
            process.wait()

        _note("a child process", lambda: process.poll() is None, end)

    with patched(threading.Thread, "start", start), patched(subprocess.Popen, "__init__", init):
        yield


def _note(what: str, is_running: Callable[[], bool], end: Callable[[], None]) -> None:
    if call := CURRENT_CALL.get():
        call.work.append(Work(what, call.place(), is_running, end))
