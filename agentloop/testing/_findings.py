"""What `check_cancellation` found, and how it is told."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import attrs

from .._hosts.crossings import loop_needed_by
from .._values.errors import AgentloopError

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
BLOCKED = "Move blocking clean-up to a thread and shorten it, or raise cleanup_timeout=."
CONVERTED = "Let the cancellation pass: catch Exception, not BaseException or trio.Cancelled."
NO_DEPS = "No deps were given: if a tool needs them, set make_deps= or deps=."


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


def fix_for(error: BaseException, *, has_deps: bool) -> str:
    """The remedy for an error that no cancellation caused."""
    if loop := loop_needed_by(error):
        return f'It seems to need {loop}. If your service runs on that, set runs_on="{loop}".'
    own = error.next_action if isinstance(error, AgentloopError) else ""
    if "deps" in own:
        return f"{own} For fresh deps in each trial, set make_deps=."
    if own or has_deps:
        return own or _REMEDIES["failed"]
    return f"{NO_DEPS} {_REMEDIES['failed']}"


def summary(error: BaseException) -> str:
    text = error.message if isinstance(error, AgentloopError) else str(error)
    first_line = text.partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")
