"""The eight promises hold for any script, any reader and any moment of interruption."""

import gc
import logging

import pytest
from hypothesis import given, settings

from agentloop import (
    CustomEvent,
    ModelError,
    PayloadTooLargeError,
    ToolFinished,
    ToolStarted,
    TurnFinished,
    TurnStarted,
    dump_messages,
    load_messages,
)
from agentloop.testing import check_history
from tests.promises.playing import REPLY_CAP, RESULT_CAP, BodyError, Play
from tests.promises.scenarios import scenarios
from tests.support import of_type, tool_results


def reaped(play):
    assert not play.tasks_left
    assert not play.unreaped_at_exit
    assert not play.unreaped_at_finish
    assert not play.begun_after_stop
    # No time passes between a stop and the clean-ups, however slow the reader.
    assert play.interrupted_at is None or play.due_by <= play.interrupted_at
    reason = {"stop": "asked", "cancel": "cancelled"}.get(play.scenario.interruption, "stopped")
    assert play.reasons_seen <= {reason}
    assert play.turn.result.stop_reason in (reason, None)


def alone(play):
    assert play.sibling_result.output == "fine"
    assert not play.body_cancelled or play.host.cancel_called


def ordered(play):
    events = play.events
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert of_type(events, TurnStarted, TurnFinished) == [events[0], events[-1]]
    for result in tool_results(play.turn.result):
        own = [
            event
            for event in of_type(events, ToolStarted, CustomEvent, ToolFinished)
            if event.call_id == result.call_id
        ]
        values = [event.value for event in of_type(own, CustomEvent)]
        assert values == sorted(set(values))
        assert [type(event) for event in own] == [
            *[ToolStarted] * (result.status != "not_run"),
            *[CustomEvent] * len(values),
            *[ToolFinished] * (result.status in ("ok", "error")),
        ]


def flat(play):
    dropped = play.turn.statistics().events_dropped
    lost = sum(map(len, play.emitted.values())) - len(of_type(play.events, CustomEvent))
    assert 0 <= lost <= dropped
    assert not dropped or play.turn.result.status != "completed"
    assert play.most_buffered <= play.scenario.event_buffer


def resumable(play):
    result = play.turn.result
    check_history(result.messages)
    assert load_messages(dump_messages(result.messages)) == result.messages
    answers = tool_results(result)
    assert {answer.call_id for answer in answers if answer.status == "ok"} == set(play.returned)
    assert {answer.call_id for answer in answers if answer.status != "not_run"} == set(play.begun)
    assert len(play.begun) == len(set(play.begun))
    # The last attempt may have been cut before it reported anything.
    assert 0 <= play.attempts.total() - result.usage.input_tokens <= (result.status == "stopped")


def bounded(play):
    result = play.turn.result
    assert all(len(answer.text) <= RESULT_CAP for answer in tool_results(result))
    assert len(result.text) <= REPLY_CAP


def loud(play):
    result, last = play.turn.result, play.events[-1]
    assert last.status == result.status
    assert (result.status == "failed") == (result.error is not None) == (last.error is not None)
    if play.interrupted_at is None:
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
    play.turn = play.raised = play.events = None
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


def test_the_promises_hold(no_logs):
    """Each scenario runs once to its end, and once interrupted."""

    @settings(max_examples=250, derandomize=True, deadline=None, database=None)
    @given(scenarios)
    def check(scenario):
        whole = Play(scenario)
        cut = Play(scenario, interrupt_at=1 + int(scenario.point * whole.points))
        for play in (whole, cut):
            for promise in (reaped, alone, ordered, flat, resumable, bounded, loud, forgotten):
                promise(play)

    check()
