"""Work in the background on Temporal's workers, and what a client's handle makes of it."""

import pytest

from agentloop import Approve, ConfigError, Deny, StepFinished, ToolFinished
from tests.cluster.in_process import Rig
from tests.store.backgrounds import approvals, check_ending, make_agent, outcomes
from tests.store.conformance import followed, stored
from tests.support import of_type, read_until


async def test_a_handover_cuts_off_background_calls_and_the_next_worker_says_so(temporal, url):
    rig, ran = Rig(temporal, url), []
    agent = make_agent(ran.append, "look serve hang sign")
    async with rig.client() as client:
        handle = await client.start_turn(agent, "go", conversation_id="c")
        async with rig.worker(agent), client.follow(handle.id) as events:
            await read_until(events, StepFinished)
            await read_until(events, StepFinished)
        async with rig.worker(agent):
            check_ending(result := await handle.wait())
        ended = of_type(await followed(client.store, handle.id), ToolFinished)
    assert sorted(outcomes(result.messages)) == [("hang", "interrupted"), ("serve", "interrupted")]
    assert sorted(ran) == sorted(x.call_id for x in ended) == ["hang", "look", "serve", "sign"]


@pytest.mark.parametrize(
    ("calls", "prompt"), [("clerk", None), ("clerk build pay", None), ("clerk pay", "And hurry.")]
)
async def test_a_sub_agent_paused_in_the_background_goes_on_elsewhere(temporal, url, calls, prompt):
    """The paused turn's handle gives the same result afterwards."""
    rig, ran = Rig(temporal, url), []
    agent = make_agent(ran.append, calls)
    async with rig.client() as client:

        async def answer(answers):
            return await client.start_turn(agent, prompt, conversation_id="c", answers=answers)

        async with rig.worker(agent):
            pausing = await client.start_turn(agent, "go", conversation_id="c")
            paused = await pausing.wait()
        assert [call.id for call in paused.pending][-2:] == ["clerk", "clerk/r"]
        assert paused.messages == await stored(client.store, "c")
        for wrong in ({"clerk/x": Approve()}, {"clerk": Approve({"prompt": "No."})}):
            with pytest.raises(ConfigError):
                await answer(wrong)
        async with rig.worker(agent):
            check_ending(result := await (await answer(approvals(paused))).wait())
        assert result.messages == await stored(client.store, "c")
        assert (await pausing.wait()).messages == paused.messages
    assert dict(outcomes(result.messages))["clerk"] == "ok"
    assert ran.count("refund") == 1


@pytest.mark.parametrize("how", ["deny", "prompt", "stop"])
async def test_a_sub_agent_paused_in_the_background_can_be_ended(temporal, url, how):
    rig, ran = Rig(temporal, url), []
    agent = make_agent(ran.append, "clerk")
    async with rig.client() as client:
        async with rig.worker(agent):
            paused = await (await client.start_turn(agent, "go", conversation_id="c")).wait()
        answers = {"deny": {"clerk": Deny()}, "prompt": None, "stop": approvals(paused)}[how]
        prompt = "Forget it." if how == "prompt" else None
        handle = await client.start_turn(agent, prompt, conversation_id="c", answers=answers)
        if how == "stop":
            await client.store.request_stop(handle.id)
        async with rig.worker(agent):
            result = await handle.wait()
    assert result.status == ("stopped" if how == "stop" else "completed")
    assert outcomes(result.messages) == [("clerk", "error" if how == "deny" else "interrupted")]
    assert not ran
