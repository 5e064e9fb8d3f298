"""`check_cancellation`: the same turn again and again, cancelled at each point in turn."""

import re
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._hosts.crossings import LoopName
from .._tools.tools import is_async
from .._turn.agent import Agent
from .._values.checks import require, require_count, require_seconds, takes_arguments
from .._values.errors import ConfigError
from .._values.messages import Message, Prompt
from .._values.pausing import Answer
from .._values.results import TurnResult
from ._findings import (
    UNCANCELLED,
    CancellationFinding,
    CancellationReport,
    Setup,
    check_failed,
)
from ._internals import require_known_trio, seeded_scheduling
from ._trial import Trial
from ._watching import hearing_audit_events

_ONE_AT_A_TIME = threading.Lock()  # the whole process shares Trio's source of randomness


def check_cancellation(
    agent: Agent[Any, Any] | Callable[[], object],
    prompt: Prompt | None,
    *,
    history: Iterable[Message] = (),
    answers: Mapping[str, Answer] | None = None,
    deps: object = None,
    make_deps: Callable[[], object] | None = None,
    invariant: Callable[[TurnResult[Any], Any], object] | None = None,
    runs_on: LoopName = "trio",
    cleanup_timeout: float = 5,
    trial_timeout: float = 30,
    real_time: bool = False,
    max_points: int = 200,
    seed: int = 0,
    replay: str | None = None,
) -> CancellationReport:
    """Run a turn, then cancel it at each scheduling point, by `stop()` and by the host's scope.

    Call it without `await`, from anywhere. The tools really run, many times.
    Provisional: it reads private parts of Trio. It seeds Trio's scheduler while it runs, and sees
    threads and processes through an audit hook, which stays, idle, afterwards. On Python 3.11,
    which has no audit event for a thread, it wraps `Thread.start`. A turn that cannot be ended
    stops the check, and stays parked in a daemon thread with its deps open.

    Args:
        agent: An agent, or a function that makes one for each trial, as `make_deps` does.
        prompt: As for `Agent.run`.
        history: As for `Agent.run`.
        answers: As for `Agent.run`, if `history` is paused.
        deps: One value for all trials.
        make_deps: Makes fresh deps for each trial. It may be async, or give a context manager.
        invariant: Called with the result and the deps after each turn. It fails by raising, or
            by returning something false other than `None`. It may be async.
        runs_on: The event loop that your service opens turns from. Async tools, hooks,
            `make_deps` and `invariant` run on it, as they would there.
        cleanup_timeout: Seconds that a tool may take to end, once cancelled.
        trial_timeout: Real seconds after which a trial counts as hung.
        real_time: Use the real clock, as tools with real sockets need.
        max_points: Past this many points, an even sample is tried.
        seed: Chooses the order in which ready tasks run.
        replay: Try only this point, as a failure names it, and raise any original exception.

    Raises:
        CancellationCheckError: Something was found. It is an `AssertionError`.
        ConfigError: An argument cannot work, or this version of Trio lacks a part that is read.
    """
    __tracebackhide__ = True  # pytest then shows the user's test, not this function
    require_seconds("cleanup_timeout", cleanup_timeout)
    require_seconds("trial_timeout", trial_timeout)
    require_count("max_points", max_points)
    require_count("seed", seed, minimum=0)
    _check_options(deps, make_deps, invariant, replay)
    require(runs_on in ("trio", "asyncio"), "runs_on", runs_on, '"trio" or "asyncio"')
    require_known_trio()

    async def give_deps() -> object:  # awaited, so that a context manager stays as given
        return deps

    setup = Setup(
        make_agent=agent if callable(agent) else lambda: agent,
        prompt=prompt,
        history=tuple(history),
        answers=answers,
        make_deps=make_deps or give_deps,
        invariant=invariant,
        cleanup_timeout=cleanup_timeout,
        trial_timeout=trial_timeout,
        real_time=real_time,
        runs_on=runs_on,
    )
    with _ONE_AT_A_TIME, seeded_scheduling(seed), hearing_audit_events():
        findings, report, note = _replay(setup, replay) if replay else _explore(setup, max_points)
    if not findings:
        return report
    failure = check_failed(findings, report, note, replayed=bool(replay))
    if not replay:
        raise failure
    for finding in findings:
        if finding.error is not None and finding.cause != "swallowed":
            finding.error.add_note(str(failure))
            raise finding.error
    raise failure from findings[0].error


def _explore(
    setup: Setup, max_points: int
) -> tuple[list[CancellationFinding], CancellationReport, str]:
    first = Trial(setup, UNCANCELLED)
    first.run()
    points, findings, tools = first.steps, list(first.findings), _tools_of(first)
    steps = [] if findings else _spread(points, max_points)
    trials, note = 0, ""
    reached: set[int] = set()
    for step, point in ((step, f"{way}@{step}") for step in steps for way in ("stop", "scope")):
        trial = Trial(setup, point)
        trial.run()
        trials += 1
        findings += trial.findings
        if trial.stuck:
            note = "A turn would not end, so the check stopped there."
            reached.update([step] if trial.steps >= step else [])
            break
        if _differs(first, trial, step):
            problem = "The turn differs between trials, so some of it was never cancelled."
            findings.append(CancellationFinding(cause="differs", problem=problem, point=point))
        elif trial.steps >= step:
            reached.add(step)
    report = CancellationReport(
        points=points,
        points_tried=len(reached),
        trials=trials + 1,
        tools=tools,
        sampled=0 < len(steps) < points,
    )
    return findings, report, note


def _differs(first: Trial, later: Trial, step: int) -> bool:
    """Whether `later` took another course than the uncancelled turn, before `step`."""
    if first.exact and not any(call.work for call in first.calls):
        return later.progress[:step] != first.progress[:step]
    # Real time shifts the points, so only a turn that ran to its end can be compared.
    if later.steps >= step:
        return False
    ran, expected = (
        {(call.tool.name, is_async(call.tool) and call.waited) for call in trial.calls}
        for trial in (later, first)
    )
    return not expected <= ran


def _replay(setup: Setup, point: str) -> tuple[list[CancellationFinding], CancellationReport, str]:
    trial = Trial(setup, point)
    trial.run()
    step = int(point.partition("@")[2] or 0)
    if trial.steps < step and not trial.findings:
        raise ConfigError(
            f"replay={point!r} was never reached: the turn has {trial.steps} points.",
            next_action="Remove replay= to check every point of the turn as it is now.",
        )
    report = CancellationReport(
        points=trial.steps, points_tried=min(step, 1), trials=1, tools=_tools_of(trial)
    )
    return trial.findings, report, ""


def _tools_of(trial: Trial) -> tuple[str, ...]:
    return tuple(sorted({call.tool.name for call in trial.calls}))


def _spread(points: int, max_points: int) -> list[int]:
    """The middle point of each of `max_points` equal stretches, or every point."""
    count = min(points, max_points)
    return [(2 * index + 1) * points // (2 * count) + 1 for index in range(count)]


def _check_options(deps: object, make_deps: object, invariant: object, replay: object) -> None:
    require(deps is None or make_deps is None, "deps", deps, "None, since make_deps= is given")
    for setting, value, count, wanted in (
        ("make_deps", make_deps, 0, "a function of no arguments, without calling it"),
        ("invariant", invariant, 2, "a function of the result and the deps"),
    ):
        require(value is None or takes_arguments(value, count), setting, value, wanted)
    pattern = rf"(stop|scope)@[1-9][0-9]*|{UNCANCELLED}"
    is_point = replay is None or re.fullmatch(pattern, str(replay))
    require(is_point, "replay", replay, 'a point that a failure names, such as "stop@17"')
