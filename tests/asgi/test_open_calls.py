"""Which calls each moment of a turn cuts off."""

import pytest

from agentloop._threads.calls import OpenCalls


@pytest.mark.parametrize(
    ("moment", "interrupted", "not_run"),
    [
        ("retry", [], ["shown"]),
        ("step_end", ["running"], []),
        ("next_step", ["running", "paused"], ["shown"]),
        ("turn_end", ["running", "paused", "background"], ["shown"]),
    ],
)
def test_a_background_call_stays_open_until_the_turn_ends(moment, interrupted, not_run):
    calls = OpenCalls("Not run.")
    for state in ("shown", "running", "paused", "background"):
        calls.open(state, None, state)
    expected = dict.fromkeys(interrupted, "interrupted") | dict.fromkeys(not_run, "not_run")
    assert {call_id: status for call_id, status, _ in calls.cut_off_by(moment)} == expected
