"""What `check_cancellation` finds in a trial, and how it is told."""

import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import attrs
import trio
from trio.lowlevel import Task

from .._hosts.crossings import LoopName, loop_needed_by, resolve
from .._values.errors import AgentloopError, HistoryError, ToolError
from .._values.groups import lone_leaf, without_cancelled
from .._values.history import find_open_calls
from .._values.messages import Message, Prompt, ToolResultMessage
from .._values.pausing import Answer
from .._values.results import TurnResult
from ._internals import place_in
from ._script import check_history
from ._watching import CURRENT_CALL, REFUSED_CALLS, WatchedCall, led_to

CancellationCause: TypeAlias = Literal[
    "swallowed",
    "overstayed",
    "leaked",
    "raised",
    "history",
    "invariant",
    "failed",
    "no_tool",
    "differs",
]
"""The kind of a fault, as in `CancellationFinding.cause`."""
UNCANCELLED = "uncancelled"

_REMEDIES: dict[CancellationCause, str] = {
    "swallowed": "Let the cancellation pass: catch Exception, or end the handler with `raise`.",
    "overstayed": "Bound clean-up with trio.move_on_after(..., shield=True), call "
    "trio.from_thread.check_cancelled() in a thread, or raise cleanup_timeout=.",
    "leaked": "Keep tasks in the tool's own nursery; end threads and processes in a `finally`.",
    "raised": "Make the clean-up work wherever the tool was interrupted.",
    "history": "Give each call exactly one result.",
    "invariant": "Undo half-done work in a shielded `finally`, or set interruptible=False.",
    "failed": "The turn must work and end by itself. For real sockets, set real_time=True.",
    "no_tool": "Script a Call(name, arguments) that one of the agent's tools accepts.",
    "differs": "Keep no state between trials: use make_deps= or an agent factory.",
}
_BLOCKED = "Move blocking clean-up to a thread and shorten it, or raise cleanup_timeout=."
_CONVERTED = "Let the cancellation pass: catch Exception, not BaseException or trio.Cancelled."
_NO_DEPS = "No deps were given: if a tool needs them, set make_deps= or deps=."


@attrs.frozen(kw_only=True)
class CancellationFinding:
    """One fault that `check_cancellation` found at one point.

    Attributes:
        cause: Its kind, such as `"swallowed"` or `"leaked"`.
        problem: What happened, in words.
        point: The value of `replay=` that shows it again.
        tool: The tool at fault, if one is.
        places: Where the tools concerned were suspended, as `name at file:line`.
        error: The exception behind it, if there is one.
        fix: What to do about it.
    """

    cause: CancellationCause
    problem: str
    point: str
    tool: str | None = None
    places: tuple[str, ...] = ()
    error: BaseException | None = attrs.field(default=None, repr=False, eq=False)
    fix: str = ""

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "fix", self.fix or _REMEDIES[self.cause])


@attrs.frozen(kw_only=True)
class CancellationReport:
    """The summary of a cancellation check: how many points it tried, and which tools ran.

    Attributes:
        points: The scheduling points in the uncancelled turn.
        points_tried: How many of them were reached, and cancelled at.
        trials: The turns that were run.
        tools: The names of the tools that ran.
        sampled: There were more points than `max_points`.
    """

    points: int
    points_tried: int
    trials: int
    tools: tuple[str, ...]
    sampled: bool = False

    def __str__(self) -> str:
        sample = " (an even sample)" if self.sampled else ""
        return (
            f"Cancelled at {self.points_tried} of {self.points} points{sample}, in {self.trials} "
            f"turn{'s' * (self.trials != 1)}. Tools run: {', '.join(self.tools) or 'none'}."
        )


class CancellationCheckError(AgentloopError, AssertionError):
    """`check_cancellation` found faults.

    Attributes:
        findings: Each fault, at each point where it showed.
        report: What was tried.
    """

    code = "cancellation_check_failed"
    findings: tuple[CancellationFinding, ...]
    report: CancellationReport

    def __str__(self) -> str:
        return self.message


def check_failed(
    findings: Sequence[CancellationFinding],
    report: CancellationReport,
    note: str,
    *,
    replayed: bool,
) -> CancellationCheckError:
    groups: dict[object, list[CancellationFinding]] = {}
    for finding in findings:
        groups.setdefault((finding.cause, finding.tool, finding.fix), []).append(finding)
    heading = f"Found {len(groups)} problem{'s' * (len(groups) > 1)}. {report} {note}".strip()
    problems = (_describe(group, replayed) for group in groups.values())
    error = CancellationCheckError("\n\n".join([heading, *problems]), next_action=findings[0].fix)
    error.findings, error.report = tuple(findings), report
    return error


def _describe(group: list[CancellationFinding], replayed: bool) -> str:
    first = group[0]
    points = dict.fromkeys(finding.point for finding in group)
    places = dict.fromkeys(place for finding in group for place in finding.places)
    others = f" (and {len(points) - 1} more)" if len(points) > 1 else ""
    lines = [
        first.problem + (" The turn was not cancelled." if first.point == UNCANCELLED else ""),
        *(f"where: {place}" for place in places),
        f"fix:   {first.fix}",
    ]
    if not replayed and first.cause != "differs":  # one trial alone cannot differ
        lines.append(f'again: replay="{first.point}"{others}')
    return "\n  ".join(lines)


def _fix_for(error: BaseException, *, has_deps: bool) -> str:
    """The remedy for an error that no cancellation caused."""
    if loop := loop_needed_by(error):
        return f'It seems to need {loop}. If your service runs on that, set runs_on="{loop}".'
    own = error.next_action if isinstance(error, AgentloopError) else ""
    if own or has_deps:
        return own or _REMEDIES["failed"]
    return f"{_NO_DEPS} {_REMEDIES['failed']}"


def _summary(error: BaseException) -> str:
    text = error.message if isinstance(error, AgentloopError) else str(error)
    first_line = text.partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


@attrs.frozen(kw_only=True)
class Setup:
    """What all the trials of one check share."""

    make_agent: Callable[[], object]
    prompt: Prompt | None
    history: tuple[Message, ...]
    answers: Mapping[str, Answer] | None
    make_deps: Callable[[], object]
    invariant: Callable[[TurnResult[Any], Any], object] | None
    cleanup_timeout: float
    trial_timeout: float
    real_time: bool
    runs_on: LoopName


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
            fix = _fix_for(result.error, has_deps=self.has_deps)
            self.add("failed", f"The turn failed with {_summary(result.error)}", result.error, fix)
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
                self.add("invariant", f"The invariant raised {_summary(error)}", error)

    def _find_calls_not_run(self, result: TurnResult[Any]) -> None:
        earlier = set(map(id, self._setup.history))
        refused = [
            f"The call to {each.name!r} was refused: {each.text!r}"
            for each in result.messages
            if isinstance(each, ToolResultMessage) and id(each) not in earlier
            if each.status == "error" and (each.call_id, each.name) in REFUSED_CALLS.get()
        ]
        nothing = [] if self._calls else ["No tool ran, so there is nothing to check."]
        if nothing or refused:
            self.add("no_tool", "\n  ".join(nothing + refused))

    def judge_call(self, call: WatchedCall) -> None:
        if call.blocked > self._setup.cleanup_timeout + call.grace:
            problem = f"blocked the loop past cleanup_timeout={self._setup.cleanup_timeout:g}"
            self.blame(call, "overstayed", problem, call.interrupted_at, fix=_BLOCKED)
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
        if (self._cancelled.is_set() or call.is_cut) and (call.received or while_cancelled):
            problem = f"raised {_summary(error)} in its clean-up, at {place}"
            converted = isinstance(error, ToolError) or isinstance(error.__cause__, trio.Cancelled)
            fix = _CONVERTED if converted else ""
            self.blame(call, "raised", problem, call.interrupted_at, error, fix)
        elif not isinstance(error, ToolError):
            fix = _fix_for(error, has_deps=self.has_deps)
            self.blame(call, "failed", f"raised {_summary(error)}", place, error, fix)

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
        places = (f"{name} at {place}",) if place else ()
        text = f"Tool {name!r} {problem}."
        self._note(cause=cause, problem=text, tool=name, places=places, error=error, fix=fix)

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
        self._note(cause=cause, problem=problem, places=places, error=error, fix=fix)

    def _note(self, **fields: Any) -> None:
        self.findings.append(CancellationFinding(point=self._point, **fields))
