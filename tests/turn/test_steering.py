"""Steering, and stopping after the step."""

import trio

from agentloop import Agent, Limits, Steered, TextDelta, ToolStarted, open_scheduler, tool
from agentloop.hooks import TrimHistory
from agentloop.testing import Call, ScriptedModel, Wait
from tests.support import agent_calling, of_type, read_all, read_until, statuses


async def slow():
    await trio.sleep(10)


async def test_a_steer_follows_the_steps_results(autojump_clock):
    """And the next model call sees it."""
    agent = agent_calling(slow)
    async with agent.open_turn("go") as turn:
        await read_until(turn, ToolStarted)
        assert turn.steer("in French")
        [steered] = of_type(await read_all(turn), Steered)
        assert not turn.steer("too late")
    assert (steered.text, steered.step) == ("in French", 2)
    assert [message.text for message in agent.model.requests[1].messages[2:]] == [
        "null",
        "in French",
    ]


async def test_a_steer_forces_another_call_unless_no_step_is_left(autojump_clock):
    """The answer is the last reply."""
    model = ScriptedModel(["one", Wait(1)], ["two", Wait(1)])
    async with Agent(model, limits=Limits(max_steps=2)).open_turn("go") as turn:
        for accepted in (True, False):
            await read_until(turn, TextDelta)
            assert turn.steer("more") == accepted
        assert (await turn.wait()).output == "two"


async def test_accepted_steers_survive_a_stop_and_are_bounded(autojump_clock):
    """Through a handle too."""
    async with open_scheduler() as scheduler:
        handle = await scheduler.start_turn(agent_calling(slow), "go")
        await trio.sleep(1)
        assert [handle.steer(f"{number}") for number in range(17)] == [True] * 16 + [False]
    assert [message.text for message in (await handle.wait()).messages[3:]] == list(
        map(str, range(16))
    )


async def test_a_steer_overrides_a_pause(autojump_clock):
    """As a new prompt does."""
    async with agent_calling(slow, tool(slow, name="gated", needs_approval=True)).open_turn(
        "go"
    ) as turn:
        await read_until(turn, ToolStarted)
        turn.steer("never mind")
        result = await turn.wait()
    assert (result.status, statuses(result)) == ("completed", ["ok", "not_run"])


async def test_after_step_lets_the_tools_finish_unless_a_plain_stop_follows(autojump_clock):
    """The first reason stands either way."""
    for override, expected in [(False, ["ok", "ok"]), (True, ["interrupted", "not_run"])]:
        model = ScriptedModel([Call("slow"), Call("slow")])
        async with Agent(model, tools=[slow], limits=Limits(max_tool_workers=1)).open_turn(
            "go"
        ) as turn:
            await read_until(turn, ToolStarted)
            turn.stop("enough", after_step=True)
            assert not turn.steer("wait")
            if override:
                turn.stop("now")
            result = await turn.wait()
        assert (result.status, result.stop_reason, statuses(result)) == (
            "stopped",
            "enough",
            expected,
        )


async def test_after_step_begins_no_further_step_behind_a_slow_reader(autojump_clock):
    """Wherever in the step it is asked for."""
    agent = Agent(
        ScriptedModel(lambda request: Call("slow")), tools=[slow], limits=Limits(event_buffer=1)
    )
    for count in range(1, 9):
        async with agent.open_turn("go") as turn:
            for _ in range(count):
                await anext(turn)
                await trio.sleep(20)
            step = turn.statistics().step
            turn.stop(after_step=True)
            assert (await turn.wait()).usage.requests == step


async def test_trimming_keeps_the_task_and_not_just_the_steer():
    """A steer is not the turn's prompt."""

    async def big():
        return "x" * 1200

    model = ScriptedModel(*[Call("big")] * 10, "ok")
    async with Agent(model, tools=[big], hooks=[TrimHistory(max_tokens=2000)]).open_turn(
        "TASK"
    ) as turn:
        turn.steer("be brief")
        await turn.wait()
    sent = model.requests[-1].messages
    assert sent[0].text == "TASK"
    assert len(sent) < len(turn.result.messages) - 1
