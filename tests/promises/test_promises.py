"""The eight promises hold for any script, any reader and any moment of interruption."""

import gc
import logging

import pytest
from hypothesis import Phase, given, settings

from agentloop import (
    CustomEvent,
    ModelError,
    PayloadTooLargeError,
    SubagentEvent,
    ToolFinished,
    ToolStarted,
    TurnFinished,
    TurnStarted,
    UserMessage,
    dump_messages,
    load_messages,
)
from agentloop.testing import check_history
from tests.promises.playing import REPLY_CAP, RESULT_CAP, BodyError, Play
from tests.promises.playing_on_asyncio import AsyncioPlay
from tests.promises.scenarios import scenarios
from tests.support import of_type, tool_results


def reaped(play):
    assert not play.tasks_left
    assert not play.unreaped_at_exit
    assert not play.unreaped_at_finish
    assert not play.begun_after_stop
    assert not play.cancelled_twice
    # No time passes between a stop and the clean-ups, however slow the reader.
    assert play.interrupted_at is None or play.due_by <= play.interrupted_at
    reasons = {"stop": "asked", "cancel": "cancelled", "after_step": "after the step"}
    reason = reasons.get(play.scenario.interruption, "stopped")
    assert play.reasons_seen <= {reason}
    assert play.turn.result.stop_reason in (reason, None)
    if play.scenario.interruption == "after_step":
        assert all(answer.status != "interrupted" for answer in tool_results(play.turn.result))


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
        *[ToolFinished] * (status in ("ok", "error")),
    ]
    if inner := [event.event for event in of_type(own, SubagentEvent)]:
        assert of_type(inner, TurnFinished) == [inner[-1]]
        assert [event.seq for event in inner] == sorted({event.seq for event in inner})


def ordered(play):
    for turn in play.turns:
        events = [event for event in play.events if event.turn_id == turn.id]
        assert [event.seq for event in events] == list(range(1, len(events) + 1))
        assert of_type(events, TurnStarted, TurnFinished) == [events[0], events[-1]]
    for result in tool_results(play.turn.result):
        assert_call_order(play.events, result.call_id, result.status)


def flat(play):
    inner = [event.event for event in of_type(play.events, SubagentEvent)]
    heard = len(of_type([*play.events, *inner], CustomEvent))
    lost = sum(map(len, play.emitted.values())) - heard
    assert lost >= -play.in_doubt.total()
    assert inner or lost <= play.turn.statistics().events_dropped  # a child counts its own
    assert lost <= 0 or play.turn.result.status in ("stopped", "failed")
    # The end of each running sub-agent may wait in the tail, and so may a denial.
    assert play.most_buffered <= play.scenario.event_buffer + len(
        of_type(inner, TurnFinished)
    ) + 2 * bool(play.denied)


def resumable(play):
    result = play.turn.result
    assert load_messages(dump_messages(result.messages)) == result.messages
    answers = {answer.call_id: answer.status for answer in tool_results(result)}
    calls = [call.id for message in result.messages for call in getattr(message, "calls", ())]
    assert [call for call in calls if call not in answers] == [call.id for call in result.pending]
    if result.status != "paused":
        check_history(result.messages)
    for call_id, status in answers.items():
        kind = play.plan_of(call_id).kind
        if kind != "subagent":
            assert (status == "ok") == (call_id in play.returned)
            assert status != "not_run" or call_id not in play.begun
        if kind.startswith("gated") and call_id in play.begun:
            assert call_id in play.approved
    assert len(play.begun) == len(set(play.begun))
    prompts = [message.text for message in result.messages if isinstance(message, UserMessage)]
    assert prompts == ["go", *play.steered]
    # An attempt may have been cut before it reported anything.
    unreported = play.attempts.total() - sum(turn.result.usage.input_tokens for turn in play.turns)
    assert unreported == 0 or (unreported > 0 and result.status == "stopped")


def bounded(play):
    result = play.turn.result
    assert all(len(answer.text) <= RESULT_CAP for answer in tool_results(result))
    assert len(result.text) <= REPLY_CAP


def loud(play):
    result, last = play.turn.result, play.events[-1]
    assert last.status == result.status
    assert (result.status == "failed") == (result.error is not None) == (last.error is not None)
    if play.interrupted_at is None and result.stop_reason != "after the step":
        expected = {"model_error": ModelError, "oversized": PayloadTooLargeError}
        assert isinstance(result.error, expected.get(play.scenario.ending, type(None)))
        assert result.status != "stopped"
    if play.interrupted_at is not None and play.scenario.interruption == "raise":
        assert isinstance(play.raised, BodyError)
    elif play.body_cancelled or result.stop_reason == "cancelled":
        assert play.host.cancelled_caught
    elif not play.host.cancelled_caught:
        assert play.raised is result.error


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

    check_scenario()


ALL = [reaped, alone, ordered, flat, resumable, bounded, loud, forgotten]


def test_the_promises_hold(no_logs):
    """All eight, on every scenario."""
    check(ALL)


def test_the_promises_hold_for_an_asyncio_host(no_logs):
    """All eight, with asyncio tools and hooks, and `task.cancel()` for the host's cancellation."""
    check(ALL, AsyncioPlay, examples=40, phases=[Phase.generate])
