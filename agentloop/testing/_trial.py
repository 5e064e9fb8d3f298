"""One turn in a Trio run of its own, cancelled at one scheduling point."""

import contextlib
import contextvars
import math
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import trio
from trio.lowlevel import Task

from .._hosts.context import asyncio_caller
from .._hosts.crossings import is_ours, on_its_loop, resolve
from .._hosts.shared_loop import open_asyncio
from .._tools.definition import tool
from .._tools.tools import Tool
from .._tools.toolsets import ChangedToolset, Toolset
from .._turn.agent import Agent, team_of
from .._turn.handoffs import Transfers
from .._turn.turn import Turn
from .._values.checks import require
from .._values.groups import lone_leaf
from .._values.results import TurnResult
from ..models._fallback import Fallback
from ..models._protocol import Model
from . import _cassette, _script
from ._findings import Judge, Setup
from ._internals import incoming_cancellation, place_in, waits_for_real_work
from ._watching import CURRENT_CALL, REFUSED_CALLS, WatchedCall, led_to, watch

_MAX_DROPPED = 100  # past this, a tool is retrying its cancellation for ever
_SETTLING_STEPS = 20  # for a task that was told to end, and needs only to be run
_LAST_CHANCE_SECONDS = 5  # real ones for a thread or asyncio, so a busy machine must fit in them


class Trial(trio.abc.Instrument):
    """
    Attributes:
        steps: The scheduling points so far: steps of any task while the turn was running.
        stuck: The turn could not be ended, so its thread is parked for good.
        progress: How many calls had begun, and how many were running, at each point.
        exact: Nothing kept its own time, so the same turn has the same points.
    """

    def __init__(self, setup: Setup, point: str) -> None:
        from trio.testing import MockClock  # slow, since it imports pytest

        self.calls: list[WatchedCall] = []
        self.steps = 0
        self.stuck = False
        self.progress: list[tuple[int, int]] = []
        self.exact = not setup.real_time
        self._timed_step: tuple[WatchedCall, float] | None = None
        self._setup = setup
        self._point = point
        self._way, _, step = point.partition("@")
        self._cancel_step = int(step) if step else None
        self._clock = None if setup.real_time else MockClock(autojump_threshold=0)
        self._host = trio.CancelScope()
        self._turn: Turn[Any] | None = None
        self._timers: trio.Nursery | None = None
        self._cancelled = trio.Event()
        self._cancelled_at = math.inf
        self._tasks: dict[Task, None] = {}
        self._in_real_work: set[Task] = set()
        self._repeat: tuple[WatchedCall, BaseException, trio.Cancelled] | None = None
        self._over = threading.Event()
        self._crash: BaseException | None = None
        self._judge = Judge(setup, point, self.calls, self._cancelled)
        self.findings = self._judge.findings

    def run(self) -> None:
        # In a thread, which can be left behind if the turn hangs, and needs no loop to be absent.
        context = contextvars.copy_context()
        context.run(REFUSED_CALLS.set, set())
        thread = threading.Thread(
            target=context.run, args=(self._run_trio,), name="check_cancellation", daemon=True
        )
        thread.start()
        try:
            if not self._over.wait(min(self._setup.trial_timeout, threading.TIMEOUT_MAX)):
                self._judge.report_timeout()
        finally:
            self.stuck = self.stuck or not self._over.is_set()
            for call in self.calls:
                for work in call.work:
                    work.end()
        if not self.stuck:
            thread.join()
        if self._crash is not None and not self.findings:
            self._crash.add_note(f'In check_cancellation, with replay="{self._point}".')
            raise self._crash

    def _run_trio(self) -> None:
        try:
            trio.run(self._main, clock=self._clock, instruments=[self])
        except BaseException as error:
            self._crash = lone_leaf(error)
        finally:
            self._over.set()

    def _park(self) -> None:
        # Dropping the run instead would have the garbage collector resume the stuck tool.
        self.stuck = True
        self._over.set()
        threading.Event().wait()

    def task_spawned(self, task: Task) -> None:
        self._tasks[task] = None

    def task_exited(self, task: Task) -> None:
        self._tasks.pop(task, None)

    def before_io_wait(self, timeout: float) -> None:
        if self.stuck:  # with nothing to jump to, a virtual clock would spin for ever
            self._park()

    def before_task_step(self, task: Task) -> None:
        if self.stuck:
            self._park()
        call, cancelled = task.context.get(CURRENT_CALL), incoming_cancellation(task)
        if call is not None and call.running and (self._cancelled.is_set() or call.is_cut):
            self._timed_step = (call, time.perf_counter())
        if call is None or cancelled is None:
            return
        is_cancelled = self._cancelled.is_set() or call.is_cut
        if not is_cancelled and self._timers and call.is_cancelled_from_outside():
            is_cancelled = call.is_cut = True
            self._timers.start_soon(self._time_cut_call, call, name="<clean-up timer>")
        # Whether a cancellation reached asyncio code can only be seen on that loop.
        if call.on_asyncio is not None:
            return
        call.note_abandoned_thread(task)
        if is_cancelled and call.tool.interruptible and call.shields_over(task) == []:
            if not call.received:
                call.interrupted_at = place_in(task.iter_await_frames()) or call.place()
            if earlier := call.received.get(task):
                self._repeat = (call, earlier, cancelled)
            call.received[task] = cancelled

    def after_task_step(self, task: Task) -> None:
        if self._timed_step is not None:
            (timed, began), self._timed_step = self._timed_step, None
            timed.blocked += min(time.perf_counter(), timed.ended_at) - began
        if (current := task.context.get(CURRENT_CALL)) is not None:
            current.waited = True
        self._notice_dropped_cancellation()
        self._pace_clock(task)
        if self._turn is None or task.name.startswith("<"):  # Trio's own tasks
            return
        self.steps += 1
        self.progress.append((len(self.calls), sum(call.running for call in self.calls)))
        if self.steps == self._cancel_step:
            for call in self.calls:
                call.interrupted_at = call.place() if call.running else None
            self._cancelled_at = trio.current_time()
            self._cancelled.set()
            (self._turn.stop if self._way == "stop" else self._host.cancel)()

    def _notice_dropped_cancellation(self) -> None:
        if self._repeat is None:
            return
        (call, earlier, later), self._repeat = self._repeat, None
        # An await in a `finally` is cancelled too, but then the first is still being handled.
        if not led_to(lambda error: error is earlier, later):
            call.dropped.append(earlier)
            if len(call.dropped) > _MAX_DROPPED:
                self._judge.judge_call(call)
                self._park()

    def _pace_clock(self, task: Task) -> None:
        """Virtual time passes at the real rate while any task waits for anything but Trio."""
        if self._clock is None:
            return
        self._in_real_work.discard(task)
        if task in self._tasks and waits_for_real_work(task):
            self._in_real_work.add(task)
            self.exact = False
        if bool(self._in_real_work) != bool(self._clock.rate):
            self._clock.rate = 1 if self._in_real_work else 0
            self._clock.autojump_threshold = math.inf if self._in_real_work else 0

    async def _main(self) -> None:
        with trio.CancelScope() as teardown:
            async with contextlib.AsyncExitStack() as stack:
                if is_hosted := self._setup.runs_on == "asyncio":
                    asyncio_caller.set(trio.lowlevel.current_trio_token())
                    await stack.enter_async_context(open_asyncio())  # one loop for deps and tools
                deps = await _entered(self._setup.make_deps, stack)
                self._judge.has_deps = deps is not None
                agent = self._watched(await _entered(self._setup.make_agent, stack))
                tools = (tool for plan in team_of(agent).plans for tool in plan.tools.values())
                # A toolset may bring an asyncio tool at any step.
                if is_hosted or _toolsets_of(agent) or any(x.runs_on == "asyncio" for x in tools):
                    from ._asyncio_tools import noting_asyncio_tasks

                    await stack.enter_async_context(noting_asyncio_tasks())
                result = await self._take_turn(agent, deps)
                for _ in range(_SETTLING_STEPS):
                    await trio.lowlevel.checkpoint()
                await self._judge.judge_turn(result, deps, self._tasks)
                if self.findings:  # what was left in the deps' nursery may never end
                    teardown.relative_deadline = self._setup.cleanup_timeout

    def _watched(self, agent: Any) -> Agent[Any, Any]:
        require(isinstance(agent, Agent), "agent", agent, "an Agent, or a function that makes one")
        return _copy_team(agent, lambda tool: watch(tool, self.calls, _on_its_loop))

    async def _take_turn(self, agent: Agent[Any, Any], deps: object) -> TurnResult[Any]:
        setup = self._setup
        async with trio.open_nursery() as nursery:
            self._timers = nursery
            nursery.start_soon(self._time_cleanup, name="<clean-up timer>")
            try:
                with self._host:
                    opened = agent.open_turn(
                        setup.prompt, history=setup.history, deps=deps, answers=setup.answers
                    )
                    async with opened as turn:
                        self._turn = turn
                        await turn.wait()
            except Exception as error:
                if self._turn is None or error is not self._turn.result.error:
                    raise
            self._turn = self._timers = None
            nursery.cancel_scope.cancel()
        return turn.result

    async def _time_cleanup(self) -> None:
        await self._cancelled.wait()
        allowance = self._setup.cleanup_timeout
        due = self._cancelled_at + allowance + 1e-6  # to take exactly the allowance is fine
        await trio.sleep_until(due)
        for call in sorted(self.calls, key=lambda call: call.grace):
            await self._end_by(call, due)
        await trio.sleep(_LAST_CHANCE_SECONDS)
        if not self.findings:
            self._judge.add("overstayed", f"The turn overstayed cleanup_timeout={allowance:g}.")
        self._park()

    async def _time_cut_call(self, call: WatchedCall) -> None:
        await self._end_by(call, trio.current_time() + self._setup.cleanup_timeout + 1e-6)
        if call.running:
            await trio.sleep(_LAST_CHANCE_SECONDS)
        if call.running:
            self._park()

    async def _end_by(self, call: WatchedCall, due: float) -> None:
        """Break into the clean-up of a call that outlasts its allowance."""
        if call.running:
            await trio.sleep_until(due + call.grace)
        if call.running and not call.overstayed:
            call.overstayed = True
            problem = f"overstayed cleanup_timeout={self._setup.cleanup_timeout:g}"
            self._judge.blame(call, "overstayed", problem, call.place())
            call.cancel_again()
            for task in list(self._tasks):
                for shield in call.shields_over(task) or ():
                    shield.shield = False


def _on_its_loop(call: WatchedCall, awaitable: Awaitable[object]) -> Awaitable[object]:
    follows_caller = asyncio_caller.get() is not None and not is_ours(awaitable)
    if (call.tool.runs_on or ("asyncio" if follows_caller else "trio")) == "trio":
        return on_its_loop(awaitable, "trio")
    from ._asyncio_tools import follow_on_asyncio

    return follow_on_asyncio(call, awaitable)


async def _entered(make: Callable[[], object], stack: contextlib.AsyncExitStack) -> object:
    made = make()
    if isinstance(made, contextlib.AbstractAsyncContextManager):
        if asyncio_caller.get() is not None:
            return await (await stack.enter_async_context(open_asyncio())).enter(made)
        return await stack.enter_async_context(made)
    if isinstance(made, contextlib.AbstractContextManager):
        return stack.enter_context(made)
    return await resolve(made)


def _toolsets_of(root: Agent[Any, Any]) -> list[Toolset]:
    found = (each for plan in team_of(root).plans for each in plan.catalog.toolsets)
    return [each for each in found if not isinstance(each, Transfers)]


def _copy_team(root: Agent[Any, Any], change: Callable[[Tool], Tool]) -> Agent[Any, Any]:
    """Each tool goes through `change`, and each script or cassette starts again.

    What was shared still is, or the hook methods of a shared toolset would run twice.
    """
    copies: dict[Agent[Any, Any], Agent[Any, Any]] = {}
    models: dict[Model, Model] = {}
    toolsets: dict[int, Any] = {}

    def changed(toolset: Toolset) -> Any:
        new = ChangedToolset(toolset, lambda x: change(x if isinstance(x, Tool) else tool(x)))
        return toolsets.setdefault(id(toolset), new)

    for each in _toolsets_of(root):
        changed(each)

    def rewound(model: Model) -> Model:
        if isinstance(model, _script.ScriptedModel):
            return models.setdefault(model, _script.rewound(model))
        if isinstance(model, _cassette.Cassette):
            return models.setdefault(model, _cassette.rewound(model))
        return Fallback(*map(rewound, model.models)) if isinstance(model, Fallback) else model

    def copy(agent: Agent[Any, Any]) -> Agent[Any, Any]:
        def copy_targets() -> Sequence[Agent[Any, Any]]:  # called later, so a cycle ends
            listed = agent.handoffs() if callable(agent.handoffs) else agent.handoffs
            return [copy(each) for each in listed]

        if agent not in copies:
            copies[agent] = agent.replace(
                model=rewound(agent.model),
                tools=[change(x) if isinstance(x, Tool) else changed(x) for x in agent.tools],
                hooks=[toolsets.get(id(each), each) for each in agent.hooks],
                handoffs=copy_targets if agent.handoffs else (),
            )
        return copies[agent]

    return copy(root)
