"""One turn in a Trio run of its own, cancelled at one scheduling point, and then judged."""

import contextlib
import contextvars
import inspect
import math
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import attrs
import trio
import trio.testing
from trio.lowlevel import Task

from .._turn.agent import Agent
from .._turn.turn import Turn
from .._values.errors import ConfigError, HistoryError, ToolError
from .._values.groups import lone_leaf, without_cancelled
from .._values.messages import Message, Prompt, ToolResultMessage
from .._values.results import TurnResult
from ._findings import BLOCKED, CONVERTED, UNCANCELLED, Cause, Finding, fix_for, summary
from ._history import check_history
from ._internals import incoming_cancellation, place_in, waits_for_real_work
from ._model import ScriptedModel
from ._watching import CURRENT_CALL, WatchedCall, led_to, watch

_MAX_DROPPED = 100  # past this, a tool is retrying its cancellation for ever
_SETTLING_STEPS = 20  # for a task that was told to end, and needs only to be run
_LAST_CHANCE_SECONDS = 1
# How the loop's answer begins when it refuses a call's name or arguments.
_REFUSALS = ("There is no tool named ", "Invalid arguments for ", "The call was not run: its arg")


@attrs.frozen(kw_only=True)
class Setup:
    make_agent: Callable[[], object]
    prompt: Prompt | None
    history: tuple[Message, ...]
    make_deps: Callable[[], object]
    invariant: Callable[[TurnResult[Any], Any], object] | None
    cleanup_timeout: float
    trial_timeout: float
    real_time: bool


class Trial(trio.abc.Instrument):
    """
    Attributes:
        steps: The scheduling points so far: steps of any task while the turn was running.
        stuck: The turn could not be ended, so its thread is parked for good.
        progress: How many calls had begun, and how many were running, at each point.
        exact: Nothing kept its own time, so the same turn has the same points.
    """

    def __init__(self, setup: Setup, point: str) -> None:
        self.findings: list[Finding] = []
        self.calls: list[WatchedCall] = []
        self.steps = 0
        self.stuck = False
        self.progress: list[tuple[int, int]] = []
        self.exact = not setup.real_time
        self._has_deps = False
        self._timed_step: tuple[WatchedCall, float] | None = None
        self._setup = setup
        self._point = point
        self._way, _, step = point.partition("@")
        self._cancel_step = int(step) if step else None
        self._clock = None if setup.real_time else trio.testing.MockClock(autojump_threshold=0)
        self._host = trio.CancelScope()
        self._turn: Turn[Any] | None = None
        self._cancelled = trio.Event()
        self._cancelled_at = math.inf
        self._tasks: dict[Task, None] = {}
        self._in_real_work: set[Task] = set()
        self._repeat: tuple[WatchedCall, trio.Cancelled, trio.Cancelled] | None = None
        self._over = threading.Event()
        self._crash: BaseException | None = None

    def run(self) -> None:
        # In a thread, which can be left behind if the turn hangs, and needs no loop to be absent.
        context = contextvars.copy_context()
        thread = threading.Thread(
            target=context.run, args=(self._run_trio,), name="check_cancellation", daemon=True
        )
        thread.start()
        try:
            if not self._over.wait(min(self._setup.trial_timeout, threading.TIMEOUT_MAX)):
                self._report_timeout()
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
        if call is not None and call.running and self._cancelled.is_set():
            self._timed_step = (call, time.perf_counter())
        if call is None or cancelled is None:
            return
        call.note_abandoned_thread(task)
        if self._cancelled.is_set() and call.tool.interruptible and call.shields_over(task) == []:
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
                self._judge_call(call)
                self._park()

    def _pace_clock(self, task: Task) -> None:
        """Virtual time passes at the real rate while any task waits for a thread or process."""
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
                deps = await _entered(self._setup.make_deps, stack)
                self._has_deps = deps is not None
                agent = self._watched(await _entered(self._setup.make_agent, stack))
                result = await self._take_turn(agent, deps)
                await self._judge(result, deps)
                if self.findings:  # what was left in the deps' nursery may never end
                    teardown.relative_deadline = self._setup.cleanup_timeout

    def _watched(self, agent: object) -> Agent[Any, Any]:
        if not isinstance(agent, Agent):
            raise ConfigError(
                f"The agent cannot be a {type(agent).__name__}.",
                next_action="Pass an Agent, or a function of no arguments that makes one.",
            )
        model = agent.model._rewound() if isinstance(agent.model, ScriptedModel) else agent.model
        return agent.replace(model=model, tools=[watch(tool, self.calls) for tool in agent.tools])

    async def _take_turn(self, agent: Agent[Any, Any], deps: object) -> TurnResult[Any]:
        setup = self._setup
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._time_cleanup, name="<clean-up timer>")
            try:
                with self._host:
                    opened = agent.open_turn(setup.prompt, history=setup.history, deps=deps)
                    async with opened as turn:
                        self._turn = turn
                        await turn.wait()
            except Exception as error:
                if self._turn is None or error is not self._turn.result.error:
                    raise
            self._turn = None
            nursery.cancel_scope.cancel()
        return turn.result

    async def _time_cleanup(self) -> None:
        await self._cancelled.wait()
        allowance = self._setup.cleanup_timeout
        due = self._cancelled_at + allowance + 1e-6  # to take exactly the allowance is fine
        await trio.sleep_until(due)
        for call in sorted(self.calls, key=lambda call: call.grace):
            if call.running:
                await trio.sleep_until(due + call.grace)
            if call.running:
                call.overstayed = True
                problem = f"overstayed cleanup_timeout={allowance:g}"
                self._blame(call, "overstayed", problem, call.place())
                for task in list(self._tasks):
                    for shield in call.shields_over(task) or ():
                        shield.shield = False
        await trio.sleep(_LAST_CHANCE_SECONDS)
        if not self.findings:
            self._add("overstayed", f"The turn overstayed cleanup_timeout={allowance:g}.")
        self._park()

    async def _judge(self, result: TurnResult[Any], deps: object) -> None:
        for _ in range(_SETTLING_STEPS):
            await trio.lowlevel.checkpoint()
        for call in self.calls:
            if not call.overstayed:
                self._judge_call(call)
                self._find_leaks(call)
        if result.error is not None:
            fix = fix_for(result.error, has_deps=self._has_deps)
            self._add("failed", f"The turn failed with {summary(result.error)}", result.error, fix)
        elif self._point == UNCANCELLED:
            self._find_calls_not_run(result)
        try:
            check_history(result.messages)
        except HistoryError as error:
            self._add("history", error.message, error)
        # Having broken into a tool's clean-up, we cannot hold it to the outcome.
        if self._setup.invariant and not any(call.overstayed for call in self.calls):
            try:
                verdict = self._setup.invariant(result, deps)
                verdict = await verdict if inspect.isawaitable(verdict) else verdict
                if verdict is not None and not verdict:
                    self._add("invariant", f"The invariant returned {verdict!r}.")
            except (KeyboardInterrupt, SystemExit, trio.Cancelled):
                raise
            except BaseException as error:  # pytest.fail does not raise an Exception
                self._add("invariant", f"The invariant raised {summary(error)}", error)

    def _find_calls_not_run(self, result: TurnResult[Any]) -> None:
        earlier = set(map(id, self._setup.history))
        refused = [
            f"The call to {each.name!r} was refused: {each.text!r}"
            for each in result.messages
            if isinstance(each, ToolResultMessage) and id(each) not in earlier
            if each.status == "error" and each.text.startswith(_REFUSALS)
        ]
        nothing = [] if self.calls else ["No tool ran, so there is nothing to check."]
        if nothing or refused:
            self._add("no_tool", "\n  ".join(nothing + refused))

    def _judge_call(self, call: WatchedCall) -> None:
        if call.blocked > self._setup.cleanup_timeout + call.grace:
            problem = f"blocked the loop past cleanup_timeout={self._setup.cleanup_timeout:g}"
            self._blame(call, "overstayed", problem, call.interrupted_at, fix=BLOCKED)
        error = without_cancelled(call.error) if call.error else None
        if call.dropped or (call.received and call.error is None):
            caught = (call.dropped or list(call.received.values()))[0]
            problem = f"swallowed the cancellation and {'went on' if call.dropped else 'returned'}"
            self._blame(call, "swallowed", problem, call.interrupted_at, caught)
        if error is None:
            return
        error = lone_leaf(error)
        place = place_in(traceback.walk_tb(error.__traceback__))
        while_cancelled = led_to(lambda each: isinstance(each, trio.Cancelled), error)
        if self._cancelled.is_set() and (call.received or while_cancelled):
            problem = f"raised {summary(error)} in its clean-up, at {place}"
            converted = isinstance(error, ToolError) or isinstance(error.__cause__, trio.Cancelled)
            fix = CONVERTED if converted else ""
            self._blame(call, "raised", problem, call.interrupted_at, error, fix)
        elif not isinstance(error, ToolError):
            fix = fix_for(error, has_deps=self._has_deps)
            self._blame(call, "failed", f"raised {summary(error)}", place, error, fix)

    def _find_leaks(self, call: WatchedCall) -> None:
        for task in self._tasks:
            if task.context.get(CURRENT_CALL) is call:
                place = call.interrupted_at or place_in(task.iter_await_frames())
                name = task.name.rpartition(".")[2]
                self._blame(call, "leaked", f"left the task {name!r} running", place)
        for work in call.work:
            if work.is_running():
                place = call.interrupted_at or work.place
                self._blame(call, "leaked", f"left {work.what} running", place)

    def _report_timeout(self) -> None:
        problem = f"had not ended after trial_timeout={self._setup.trial_timeout:g} real seconds"
        cause: Cause = "overstayed" if self._cancelled.is_set() else "failed"
        running = [call for call in self.calls if call.running]
        for call in running:
            self._blame(call, cause, problem, call.place())
        if not running:
            self._add(cause, f"The model, the invariant or make_deps {problem}.")

    def _blame(
        self,
        call: WatchedCall,
        cause: Cause,
        problem: str,
        place: str | None,
        error: BaseException | None = None,
        fix: str = "",
    ) -> None:
        name = call.tool.name
        self.findings.append(
            Finding(
                cause=cause,
                problem=f"Tool {name!r} {problem}.",
                point=self._point,
                tool=name,
                places=(f"{name} at {place}",) if place else (),
                error=error,
                fix=fix,
            )
        )

    def _add(
        self, cause: Cause, problem: str, error: BaseException | None = None, fix: str = ""
    ) -> None:
        places = tuple(
            f"{call.tool.name} at {call.interrupted_at}"
            for call in self.calls
            if call.interrupted_at
        )
        self.findings.append(
            Finding(
                cause=cause, problem=problem, point=self._point, places=places, error=error, fix=fix
            )
        )


async def _entered(make: Callable[[], object], stack: contextlib.AsyncExitStack) -> object:
    made = make()
    if isinstance(made, contextlib.AbstractAsyncContextManager):
        return await stack.enter_async_context(made)
    if isinstance(made, contextlib.AbstractContextManager):
        return stack.enter_context(made)
    return await made if inspect.isawaitable(made) else made
