"""From what was seen in one trial to findings."""

import traceback
from collections.abc import Iterable, Sequence
from typing import Any

import trio
from trio.lowlevel import Task

from .._hosts.crossings import resolve
from .._values.errors import HistoryError, ToolError
from .._values.groups import lone_leaf, without_cancelled
from .._values.history import find_open_calls
from .._values.messages import ToolResultMessage
from .._values.results import TurnResult
from ._findings import (
    BLOCKED,
    CONVERTED,
    UNCANCELLED,
    CancellationCause,
    CancellationFinding,
    fix_for,
    summary,
)
from ._history import check_history
from ._internals import place_in
from ._setup import Setup
from ._watching import CURRENT_CALL, WatchedCall, led_to

# How the loop's answer begins when it refuses a call's name or arguments.
_REFUSALS = ("There is no tool named ", "Invalid arguments for ", "The call was not run: its arg")


class Judge:
    """Collects one trial's findings. The trial adds to `calls` and sets `cancelled` as it goes."""

    def __init__(
        self, setup: Setup, point: str, calls: Sequence[WatchedCall], cancelled: trio.Event
    ) -> None:
        self.findings: list[CancellationFinding] = []
        self.has_deps = False
        self._setup = setup
        self._point = point
        self._calls = calls
        self._cancelled = cancelled

    async def judge_turn(
        self, result: TurnResult[Any], deps: object, tasks: Iterable[Task]
    ) -> None:
        """`tasks` are those that are still alive."""
        for call in self._calls:
            if not call.overstayed:
                self.judge_call(call)
                self._find_leaks(call, tasks)
        if result.error is not None:
            fix = fix_for(result.error, has_deps=self.has_deps)
            self.add("failed", f"The turn failed with {summary(result.error)}", result.error, fix)
        elif self._point == UNCANCELLED:
            self._find_calls_not_run(result)
        try:
            if result.status == "paused":  # its pending calls rightly have no results
                find_open_calls(result.messages)
            else:
                check_history(result.messages)
        except HistoryError as error:
            self.add("history", error.message, error)
        # Having broken into a tool's clean-up, we cannot hold it to the outcome.
        if self._setup.invariant and not any(call.overstayed for call in self._calls):
            try:
                verdict = await resolve(self._setup.invariant(result, deps))
                if verdict is not None and not verdict:
                    self.add("invariant", f"The invariant returned {verdict!r}.")
            except (KeyboardInterrupt, SystemExit, trio.Cancelled):
                raise
            except BaseException as error:  # pytest.fail does not raise an Exception
                self.add("invariant", f"The invariant raised {summary(error)}", error)

    def _find_calls_not_run(self, result: TurnResult[Any]) -> None:
        earlier = set(map(id, self._setup.history))
        refused = [
            f"The call to {each.name!r} was refused: {each.text!r}"
            for each in result.messages
            if isinstance(each, ToolResultMessage) and id(each) not in earlier
            if each.status == "error" and each.text.startswith(_REFUSALS)
        ]
        nothing = [] if self._calls else ["No tool ran, so there is nothing to check."]
        if nothing or refused:
            self.add("no_tool", "\n  ".join(nothing + refused))

    def judge_call(self, call: WatchedCall) -> None:
        if call.blocked > self._setup.cleanup_timeout + call.grace:
            problem = f"blocked the loop past cleanup_timeout={self._setup.cleanup_timeout:g}"
            self.blame(call, "overstayed", problem, call.interrupted_at, fix=BLOCKED)
        error = without_cancelled(call.error) if call.error else None
        if call.dropped or (call.received and call.error is None):
            caught = (call.dropped or list(call.received.values()))[0]
            problem = f"swallowed the cancellation and {'went on' if call.dropped else 'returned'}"
            self.blame(call, "swallowed", problem, call.interrupted_at, caught)
        if error is None:
            return
        error = lone_leaf(error)
        place = place_in(traceback.walk_tb(error.__traceback__))
        while_cancelled = led_to(lambda each: isinstance(each, trio.Cancelled), error)
        if self._cancelled.is_set() and (call.received or while_cancelled):
            problem = f"raised {summary(error)} in its clean-up, at {place}"
            converted = isinstance(error, ToolError) or isinstance(error.__cause__, trio.Cancelled)
            fix = CONVERTED if converted else ""
            self.blame(call, "raised", problem, call.interrupted_at, error, fix)
        elif not isinstance(error, ToolError):
            fix = fix_for(error, has_deps=self.has_deps)
            self.blame(call, "failed", f"raised {summary(error)}", place, error, fix)

    def _find_leaks(self, call: WatchedCall, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if task.context.get(CURRENT_CALL) is call:
                place = call.interrupted_at or place_in(task.iter_await_frames())
                name = task.name.rpartition(".")[2]
                self.blame(call, "leaked", f"left the task {name!r} running", place)
        for work in call.work:
            if work.is_running():
                place = call.interrupted_at or work.place
                self.blame(call, "leaked", f"left {work.what} running", place)

    def report_timeout(self) -> None:
        problem = f"had not ended after trial_timeout={self._setup.trial_timeout:g} real seconds"
        cause: CancellationCause = "overstayed" if self._cancelled.is_set() else "failed"
        running = [call for call in self._calls if call.running]
        for call in running:
            self.blame(call, cause, problem, call.place())
        if not running:
            self.add(cause, f"The model, the invariant or make_deps {problem}.")

    def blame(
        self,
        call: WatchedCall,
        cause: CancellationCause,
        problem: str,
        place: str | None,
        error: BaseException | None = None,
        fix: str = "",
    ) -> None:
        name = call.tool.name
        self.findings.append(
            CancellationFinding(
                cause=cause,
                problem=f"Tool {name!r} {problem}.",
                point=self._point,
                tool=name,
                places=(f"{name} at {place}",) if place else (),
                error=error,
                fix=fix,
            )
        )

    def add(
        self,
        cause: CancellationCause,
        problem: str,
        error: BaseException | None = None,
        fix: str = "",
    ) -> None:
        places = tuple(
            f"{call.tool.name} at {call.interrupted_at}"
            for call in self._calls
            if call.interrupted_at
        )
        self.findings.append(
            CancellationFinding(
                cause=cause, problem=problem, point=self._point, places=places, error=error, fix=fix
            )
        )
