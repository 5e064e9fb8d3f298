"""Random turns: what the model says, what the tools do, how the caller reads and interrupts."""

import math

import attrs
from hypothesis import strategies as st

TOOL_KINDS = {
    "plain": {},
    "sequential": {"sequential": True},
    "timed": {"timeout": 2.5},
    "uninterruptible": {"interruptible": False, "timeout": 2.5},
    "gated": {"needs_approval": True},
    "gated_write": {"needs_approval": True, "sequential": True},
    "disabled": {"enabled": lambda ctx: False},
    "final": {"final": True},
    "background": {"background_after": 1.5},
    "daemon": {"background_after": math.inf},
    "read_only": {"read_only": True},
}
# With the tool that each calls.
SUBAGENTS = {
    "subagent": "plain",
    "gated_subagent": "gated",
    "background_subagent": "plain",
    "background_gated_subagent": "gated",
}
STOP_CALL = "stop_call"  # which names the turn's first call
HANDOFF = "transfer_to_other"


@attrs.frozen
class CallPlan:
    kind: str
    emits: int
    seconds: int
    outcome: str
    cleanup_emits: int


@attrs.frozen
class StepPlan:
    failed_attempts: int
    deltas: int
    calls: list[CallPlan]


@attrs.frozen
class Scenario:
    steps: list[StepPlan]
    ending: str
    event_buffer: int
    workers: int
    reader_delay: float
    hooked: bool
    reports_usage: bool
    guarded: frozenset[str]
    asks: bool
    steer_at: list[int]  # at an odd point it is a notice
    interruption: str
    point: float  # as a share of the scheduling points of an uninterrupted run


calls = st.builds(
    CallPlan,
    kind=st.sampled_from(
        [*TOOL_KINDS, *SUBAGENTS, "gated_subagent", "background", "read_only", HANDOFF, STOP_CALL]
    ),
    emits=st.integers(0, 5),
    seconds=st.integers(0, 3),
    outcome=st.sampled_from(["ok", "huge", "tool_error", "crash", "crash_in_cleanup", "swallow"]),
    cleanup_emits=st.integers(0, 2),
)
steps = st.builds(
    StepPlan,
    failed_attempts=st.integers(0, 1),
    deltas=st.integers(0, 3),
    calls=st.lists(calls, min_size=1, max_size=4),
)
scenarios = st.builds(
    Scenario,
    steps=st.lists(steps, min_size=1, max_size=3),
    ending=st.sampled_from(["answer", "answer", "model_error", "oversized", "refused"]),
    event_buffer=st.sampled_from([1, 2, 5, 64]),
    workers=st.sampled_from([1, 2, 16]),
    reader_delay=st.sampled_from([0, 0.25, 100]),
    hooked=st.booleans(),
    reports_usage=st.booleans(),
    guarded=st.frozensets(st.sampled_from(["prompt", "reply"])),
    asks=st.booleans(),
    steer_at=st.lists(st.integers(1, 120), max_size=2),
    interruption=st.sampled_from(["stop", "after_step", "cancel", "break", "raise"]),
    point=st.integers(0, 100).map(lambda percent: percent / 100),
)

_LONG_FINAL = Scenario(
    steps=[StepPlan(0, 0, [CallPlan("final", 0, 0, "huge", 0)])],
    ending="answer",
    event_buffer=64,
    workers=16,
    reader_delay=0,
    hooked=False,
    reports_usage=True,
    guarded=frozenset(),
    asks=False,
    steer_at=[],
    interruption="stop",
    point=1,
)


def _calling(*kinds, point=1):
    steps = [StepPlan(0, 0, [CallPlan(kind, 1, 3, "ok", 0) for kind in kinds])]
    return attrs.evolve(_LONG_FINAL, steps=steps, asks=True, point=point)


# Too rare among the random ones: an answer longer than the history keeps, a daemon that outlasts
# the answer, two questions at once, and stops during an early call and a question.
RARE = [
    _LONG_FINAL,
    _calling("daemon"),
    _calling("gated", "gated_subagent", "gated_subagent"),
    *(_calling("read_only", "gated", point=tenths / 10) for tenths in range(10)),
]


def may_leave_its_step(kind):
    return kind.startswith(("background", "daemon"))
