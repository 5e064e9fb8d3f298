"""Every cell of the table of phases."""

import pytest
import trio

from agentloop import Agent, ToolContext
from agentloop._turn.lifecycle import Lifecycle, Phase
from agentloop._turn.outbox import Outbox
from agentloop._values.log import TurnIds
from agentloop.testing import Call, ScriptedModel

CAUSES = {
    "after_step": lambda turn: turn.stop("after", after_step=True),
    "stop": lambda turn: turn.stop("now"),
    "cancelled": lambda turn: turn.note_cancelled(),
    "hand_over": lambda turn: turn.hand_over(),
    "fail": lambda turn: turn.fail(LookupError()),
}
# By phase: the cause that leads to it, and where each of CAUSES leads from it.
TABLE = {
    "RUNNING": (None, "LAST_STEP STOPPING STOPPING HANDING_OVER FAILING"),
    "LAST_STEP": ("after_step", "LAST_STEP STOPPING STOPPING STOPPING FAILING"),
    "STOPPING": ("stop", "STOPPING " * 5),
    "HANDING_OVER": ("hand_over", "HANDING_OVER " * 5),
    "FAILING": ("fail", "FAILING " * 5),
}


@pytest.mark.parametrize("has_ended", [False, True])
@pytest.mark.parametrize("cause", CAUSES)
@pytest.mark.parametrize("phase", TABLE)
async def test_a_cause_moves_the_phase_as_the_table_says(phase, cause, has_ended, caplog):
    """The first reason wins, a late error is logged, and nothing moves once the work has ended."""
    way_in, row = TABLE[phase]
    turn = Lifecycle("t", TurnIds("t"), Outbox("t", 1, 0, 0), list, lambda: None)
    if way_in:
        CAUSES[way_in](turn)
    assert turn.phase is Phase[phase]
    reason, error = turn.reason, turn.error
    if has_ended:
        turn.end_work()
    CAUSES[cause](turn)
    expected = phase if has_ended else dict(zip(CAUSES, row.split(), strict=True))[cause]
    assert turn.phase is Phase[expected]
    assert reason in (None, turn.reason)
    is_new_error = cause == "fail" and expected != phase
    assert (turn.error is not error, len(caplog.records)) == (
        is_new_error,
        cause == "fail" and not is_new_error,
    )
    assert cause == "cancelled" or turn.scope.cancel_called == turn.is_stopping


async def test_a_kept_tool_context_still_has_its_deps_after_a_failure():
    """A tool may have handed it to work that outlives the turn."""

    class Deps:
        pass

    kept = []

    async def keep(ctx: ToolContext):
        kept.append(ctx)

    agent = Agent(ScriptedModel(Call("keep"), LookupError()), tools=[keep])
    with pytest.raises(LookupError):
        await agent.run("go", deps=Deps())
    await trio.lowlevel.checkpoint()
    assert isinstance(kept[0].deps, Deps)
