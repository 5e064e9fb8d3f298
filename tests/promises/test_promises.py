"""The nine promises hold for any script, any reader and any moment of interruption."""

import gc
import itertools
import logging

import attrs
import pytest
from hypothesis import Phase, example, given, settings

from agentloop import (
    AssistantMessage,
    CustomEvent,
    GuardError,
    HandedOff,
    ModelError,
    PayloadTooLargeError,
    SubagentEvent,
    TextDelta,
    ToolBackgrounded,
    ToolFinished,
    ToolResultMessage,
    ToolStarted,
    TurnFinished,
    TurnStarted,
    Usage,
    UserMessage,
    dump_messages,
    load_messages,
)
from agentloop.testing import check_history
from tests.promises.playing import REPLY_CAP, RESULT_CAP, BodyError, Play
from tests.promises.playing_on_asyncio import AsyncioPlay
from tests.promises.scenarios import (
    HANDOFF,
    RARE,
    SUBAGENTS,
    TOOL_KINDS,
    may_leave_its_step,
    scenarios,
)
from tests.support import of_type, tool_results


def notices(play):
    messages = of_type(play.turn.result.messages, UserMessage)
    return [each for each in messages if each.source == "notice"]


def outcomes(play):
    """Each call's result. For a background call that is its notice's, or else "interrupted"."""
    told = {each.call_id: each for each in notices(play) if each.status}
    assert len(told) == len([each for each in notices(play) if each.status])
    results = []
    for result in tool_results(play.turn.result):
        if notice := told.pop(result.call_id, None):
            assert result.is_background
            assert result.call_id in notice.text
            changes = {"status": notice.status, "subagent_calls": notice.subagent_calls}
            result = attrs.evolve(result, content=notice.content[1:], **changes)
        elif result.is_background:
            result = attrs.evolve(result, content="lost", status="interrupted")
        results.append(result)
    assert not told
    return results


def is_unadopted(play, call_id):
    """An early call that its step never began, and of which nothing may show."""
    is_early = call_id.endswith(".void") or play.plan_of(call_id).kind == "read_only"
    return is_early and call_id not in [each.call_id for each in of_type(play.events, ToolStarted)]


def reaped(play):
    assert not play.tasks_left
    assert not play.unreaped_at_exit
    assert not play.unreaped_at_finish
    assert not play.begun_after_stop
    assert not play.cancelled_twice
    assert not play.asking
    # No time passes between a stop and the clean-ups, however slow the reader.
    assert play.interrupted_at is None or play.due_by <= play.interrupted_at
    reasons = {"stop": "asked", "cancel": "cancelled", "after_step": "after the step"}
    reason = reasons.get(play.scenario.interruption, "stopped")
    assert play.reasons_seen <= {reason}
    assert play.turn.result.stop_reason in (reason, None)
    if play.scenario.interruption == "after_step":
        cut = {each.name for each in outcomes(play) if each.status == "interrupted"}
        # That sub-agent had paused, and the stop ended its pause.
        assert all(name == "gated_subagent" or may_leave_its_step(name) for name in cut)


def alone(play):
    assert play.sibling_result.output == "fine"
    assert not play.body_cancelled or play.host.cancel_called


def assert_call_order(events, call_id, status):
    own = [
        event
        for event in of_type(events, ToolStarted, CustomEvent, SubagentEvent, ToolFinished)
        if event.call_id == call_id
    ]
    values = [event.value for event in of_type(own, CustomEvent)]
    assert values == sorted(set(values))
    assert [type(event) for event in own] == [
        *[ToolStarted] * (status != "not_run"),
        *[CustomEvent] * len(values),
        *[SubagentEvent] * len(of_type(own, SubagentEvent)),
        *[ToolFinished] * (status in ("ok", "error", "set aside", "cancelled")),
    ]
    life = of_type(events, ToolStarted, ToolBackgrounded, ToolFinished)
    life = [type(each) for each in life if each.call_id == call_id]
    assert ToolBackgrounded not in life or life[:2] == [ToolStarted, ToolBackgrounded]
    if inner := [event.event for event in of_type(own, SubagentEvent)]:
        assert of_type(inner, TurnFinished) == [inner[-1]]
        assert [event.seq for event in inner] == sorted({event.seq for event in inner})


def assert_order_across_pauses(play, call_id, status):
    """A call whose sub-agent pauses starts again in each turn, and finishes only in the last."""
    starts = [event for event in of_type(play.events, ToolStarted) if event.call_id == call_id]
    assert bool(starts) == (status != "not_run")
    for start in starts:
        events = [event for event in play.events if event.turn_id == start.turn_id]
        assert_call_order(events, call_id, status if start is starts[-1] else "interrupted")


def set_aside(play):
    """The pending calls that a steer overtook."""
    told = {each.call_id for each in outcomes(play) if "new message" in each.text}
    ends = of_type(play.events, ToolFinished)
    return told | {
        each.call_id
        for each in ends
        if each.name.endswith("gated_subagent") and each.status == "interrupted"
        if each.call_id not in [x.call_id for x in of_type(play.events, ToolBackgrounded)]
    }


def ordered(play):
    for turn in play.turns:
        events = [event for event in play.events if event.turn_id == turn.id]
        assert [event.seq for event in events] == list(range(1, len(events) + 1))
        assert of_type(events, TurnStarted, TurnFinished) == [events[0], events[-1]]
    results = outcomes(play)
    for result in results:
        status = "set aside" if result.call_id in set_aside(play) else result.status
        if result.is_background and status == "interrupted":
            is_told = result.call_id in [
                each.call_id for each in of_type(play.events, ToolFinished)
            ]
            assert is_told or play.turn.result.status != "completed"
            status = "cancelled" if is_told else status
        if result.name.endswith("gated_subagent"):
            assert_order_across_pauses(play, result.call_id, status)
        else:
            assert_call_order(play.events, result.call_id, status)
    assert play.steered or not set_aside(play)
    assert play.most_asked <= 1
    shown = {each.call_id for each in of_type(play.events, ToolStarted, CustomEvent, ToolFinished)}
    assert shown <= {each.call_id for each in results} | {x.id for x in play.turn.result.pending}
    handoffs = [each.call_id for each in results if (each.name, each.status) == (HANDOFF, "ok")]
    before_each = [a for a, b in itertools.pairwise(play.events) if isinstance(b, HandedOff)]
    assert [event.call_id for event in of_type(before_each, ToolFinished)] == handoffs
    assert play.turn.result.agent == ("other" if handoffs else "root")


def flat(play):
    inner = [event.event for event in of_type(play.events, SubagentEvent)]
    heard = len(of_type([*play.events, *inner], CustomEvent))
    sent = [values for call_id, values in play.emitted.items() if not is_unadopted(play, call_id)]
    lost = sum(map(len, sent)) - heard
    assert lost >= -play.in_doubt.total()
    assert inner or lost <= play.turn.statistics().events_dropped  # a child counts its own
    assert lost <= 0 or play.turn.result.status in ("stopped", "failed")
    # The end of each running sub-agent may wait in the tail, and so may a denial.
    # So may both events of a call that is refused, and a handoff's last.
    kinds = [call.kind for step in play.scenario.steps for call in step.calls]
    tail = len(of_type(inner, TurnFinished)) + 2 * bool(play.denied)
    tail += 2 * (kinds.count("disabled") + kinds.count(HANDOFF) + len(set_aside(play)))
    tail += 2 * sum(map(may_leave_its_step, kinds)) + 2 * len(play.denied)  # a move, and an end
    assert play.most_buffered <= play.scenario.event_buffer + tail


def resumable(play):
    result = play.turn.result
    assert load_messages(dump_messages(result.messages)) == result.messages
    answers = {answer.call_id: answer.status for answer in outcomes(play)}
    calls = [call.id for message in result.messages for call in getattr(message, "calls", ())]
    pending = [call.id for call in result.pending if "/" not in call.id]
    in_step = [call for call in calls if call not in answers]
    assert in_step == [call for call in pending if call not in answers]
    replies = of_type(result.messages, AssistantMessage)
    assert result.status == "paused" or "subagent_history" not in dump_messages(replies)
    if result.status != "paused":
        check_history(result.messages)
    for call_id, status in answers.items():
        kind = play.plan_of(call_id).kind
        if kind in TOOL_KINDS and not is_unadopted(play, call_id):
            has_passed = call_id in play.passed_hook or not play.scenario.hooked
            assert (status == "ok") == (call_id in play.returned and has_passed)
            assert status != "not_run" or call_id not in play.begun
        if kind in SUBAGENTS:
            assert status != "not_run" or f"{call_id}.child" not in play.begun
    for call_id in [each for each in play.begun if not each.endswith(".void")]:
        kind = play.plan_of(call_id).kind
        assert kind != "disabled"
        assert call_id in play.approved or "gated" not in kind
    assert len(play.begun) == len(set(play.begun))
    assert [
        each.text for each in notices(play) if not each.call_id and "steer" in each.text
    ] == play.notified
    prompts = [x.text for x in of_type(result.messages, UserMessage) if x.source != "notice"]
    assert prompts == ["go", *play.steered]
    texts = [each.text for each in (*result.messages, *of_type(play.events, TextDelta))]
    assert "forbidden" not in texts


def bounded(play):
    result = play.turn.result
    assert all(len(answer.text) <= RESULT_CAP for answer in outcomes(play))
    assert len(result.text) <= REPLY_CAP


def loud(play):
    result, last = play.turn.result, play.events[-1]
    assert last.status == result.status
    assert (result.status == "failed") == (result.error is not None) == (last.error is not None)
    if play.interrupted_at is None and result.stop_reason != "after the step":
        errors = {
            "model_error": ModelError,
            "oversized": PayloadTooLargeError,
            "refused": GuardError,
        }
        has_reached_ending = (
            len(play.scenario.steps) in play.attempts
        )  # a final tool may come first
        expected = errors.get(play.scenario.ending) if has_reached_ending else None
        assert isinstance(result.error, expected or type(None))
        assert has_reached_ending or "final" in [x.name for x in outcomes(play) if x.status == "ok"]
        assert result.status != "stopped"
    if play.interrupted_at is not None and play.scenario.interruption == "raise":
        assert isinstance(play.raised, BodyError)
    elif play.body_cancelled or result.stop_reason == "cancelled":
        assert play.host.cancelled_caught
    elif not play.host.cancelled_caught:
        assert play.raised is result.error


def true(play):
    result, answers = play.turn.result, outcomes(play)
    if result.status == "completed":
        given = {"huge": "x" * 10 * RESULT_CAP}
        finals = [each for each in answers if (each.name, each.status) == ("final", "ok")]
        values = [given.get(play.plan_of(each.call_id).outcome, "fine") for each in finals]
        assert result.output in ["all done", *values]
        # The answer has seen the outcome of every call that it was to wait for.
        last_reply = max(
            i for i, x in enumerate(result.messages) if isinstance(x, AssistantMessage)
        )
        heard = {
            each.call_id
            for each in of_type(result.messages[:last_reply], UserMessage)
            if each.status
        }
        assert all(x.call_id in heard for x in answers if x.is_background and x.name != "daemon")
    for answer in answers:
        if answer.name in TOOL_KINDS and answer.status == "ok":
            is_whole = play.plan_of(answer.call_id).outcome != "huge"
            assert answer.text == "fine" if is_whole else answer.text.strip("x")
        if answer.call_id in play.cut_off and not is_unadopted(play, answer.call_id):
            assert answer.status == "interrupted"
    statuses = {answer.call_id: answer.status for answer in answers}
    assert all(statuses[each.call_id] == each.status for each in of_type(play.events, ToolFinished))
    inner = [each for answer in answers for each in answer.subagent_calls or ()]
    kept = {each.call_id.rpartition("/")[2] for each in of_type(inner, ToolResultMessage)}
    approved = {each for each in play.approved if each.endswith(".child")}
    assert result.status == "paused" or approved & set(play.begun) <= kept <= approved
    usage = sum((turn.result.usage for turn in play.turns), Usage())
    assert (usage.cost or 0) == usage.input_tokens
    if not play.scenario.reports_usage:
        assert not of_type(play.events, TextDelta) or (usage.is_estimate and usage.output_tokens)
    elif not usage.is_estimate:
        assert usage.input_tokens == play.attempts.total()
    assert usage.input_tokens >= play.attempts.total()


def forgotten(play):
    """The agent and its model live on; the caller drops the turn."""
    play.turn = play.turns = play.raised = play.events = None
    if play.deps_ref() is not None:
        gc.collect(1)
    if play.deps_ref() is not None:
        gc.collect()
    assert play.deps_ref() is None


@pytest.fixture
def no_logs():
    """Captured records would hold the tools' tracebacks, and so the deps."""
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def check(promises, player=Play, examples=200, **options):
    """Each scenario runs once to its end, and once interrupted. `tests/mutants` calls this too."""

    @settings(max_examples=examples, derandomize=True, deadline=None, database=None, **options)
    @given(scenarios)
    def check_scenario(scenario):
        whole = player(scenario)
        cut = player(scenario, interrupt_at=1 + int(scenario.point * whole.points))
        for play in (whole, cut):
            for promise in promises:
                promise(play)

    for scenario in RARE:
        check_scenario = example(scenario)(check_scenario)
    check_scenario()


ALL = [reaped, alone, ordered, flat, resumable, bounded, loud, true, forgotten]


def test_the_promises_hold(no_logs):
    """All nine, on every scenario."""
    check(ALL)


def test_the_promises_hold_for_an_asyncio_host(no_logs):
    """All nine, with asyncio tools and hooks, and `task.cancel()` for the host's cancellation."""
    check(ALL, AsyncioPlay, examples=40, phases=[Phase.generate])
