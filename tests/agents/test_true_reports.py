"""What was approved, set aside or left unanswered is reported as what it is."""

import pytest
import trio

from agentloop import (
    Agent,
    Approve,
    ConfigError,
    Deny,
    StepStarted,
    TextDelta,
    ToolContext,
    ToolFinished,
    ToolResultMessage,
    client_tool,
    dump_messages,
    load_messages,
    tool,
)
from agentloop.testing import Call, ScriptedModel, Wait
from tests.support import of_type, read_all, read_until, tool_results


def calling(*tools, name=None):
    """An agent that calls each tool in a step of its own, with the tool's name as the id."""

    def reply(request):
        done = sum(isinstance(each, ToolResultMessage) for each in request.messages)
        if done == len(tools):
            return "Done."
        return Call(tools[done].name, {"prompt": "go"}, id=tools[done].name)

    return Agent(ScriptedModel(reply), tools=tools, name=name)


def paying(name, seconds=0):
    async def pay(ctx: ToolContext, prompt: str) -> str:
        await trio.sleep(seconds)
        return f"Receipt of {name}."

    return tool(pay, name=name, needs_approval=True)


def resuming(paused, answer=Approve()):  # noqa: B008
    answers = {call.id: answer for call in paused.pending if call.kind == "approval"}
    return {"history": load_messages(dump_messages(paused.messages)), "answers": answers}


def record_of(result):
    reply, *results = tool_results(result)[0].subagent_calls
    assert [call.id for call in reply.calls] == [each.call_id for each in results]
    return {each.call_id: each.status for each in results}


async def test_approved_calls_stay_in_the_history_at_any_depth_and_reach_no_model():
    inner = calling(paying("a"), paying("b"), name="inner")
    lead = calling(calling(inner.as_tool(), paying("c"), name="clerk").as_tool())
    result = await lead.run("go")
    for answer in Approve(), Deny(), Approve():
        result = await lead.run(None, **resuming(result, answer))
    assert record_of(result) == {"clerk/inner/a": "ok", "clerk/c": "ok"}
    history = load_messages(dump_messages(result.messages))
    assert history == result.messages
    assert "Receipt of a." in dump_messages((await lead.run("More.", history=history)).messages)
    assert not any("Receipt" in dump_messages(each.messages) for each in lead.model.requests)


@pytest.mark.parametrize(("seconds", "status"), [(0, "not_run"), (1, "interrupted")])
async def test_an_approved_call_that_a_stop_cuts_is_kept(autojump_clock, seconds, status):
    lead = calling(calling(paying("a", 5), name="clerk").as_tool())
    async with lead.open_turn(None, **resuming(await lead.run("go"))) as turn:
        if seconds:
            await trio.sleep(seconds)
        turn.stop()
    assert record_of(turn.result) == {"clerk/a": status}


@pytest.mark.parametrize("how", ["prompt", "deny"])
async def test_an_approved_call_outlasts_a_later_pause_that_is_given_up(how):
    lead = calling(calling(paying("a"), paying("b"), name="clerk").as_tool())
    paused = await lead.run(None, **resuming(await lead.run("go")))
    prompt, answers = ("Stop.", {}) if how == "prompt" else (None, {"clerk": Deny()})
    result = await lead.run(prompt, history=paused.messages, answers=answers)
    assert record_of(result) == {"clerk/a": "ok"}


@pytest.mark.parametrize("is_nested", [False, True])
async def test_an_approval_is_not_spent_without_the_deps(is_nested):
    agent = calling(paying("a"), name="clerk")
    agent = calling(agent.as_tool()) if is_nested else agent
    paused = await agent.run("go", deps="bank")
    with pytest.raises(ConfigError, match="had deps"):
        await agent.run(None, **resuming(paused))
    assert (await agent.run(None, **resuming(paused), deps="bank")).output == "Done."


async def test_a_sub_agent_that_says_nothing_has_not_succeeded():
    async def look() -> None: ...

    clerk = Agent(ScriptedModel(Call("look"), ""), tools=[look], name="clerk")
    [result] = tool_results(await calling(clerk.as_tool()).run("go"))
    assert result.status == "error"
    assert "no answer" in result.text


async def test_calls_that_a_steer_sets_aside_finish_before_the_next_step(autojump_clock):
    clerk = calling(paying("a"), name="clerk").as_tool()
    calls = [Call("ask_user", id="q"), Call("clerk", {"prompt": "go"}, id="c")]
    model = ScriptedModel(["Wait.", Wait(1), *calls], "Fine.")
    async with Agent(model, tools=[client_tool("ask_user"), clerk]).open_turn("go") as turn:
        await read_until(turn, TextDelta)
        turn.steer("The blue one.")
        question, child, step = of_type(await read_all(turn), ToolFinished, StepStarted)
    assert (question.status, child.status, step.step) == ("not_run", "interrupted", 2)
    assert [question.text, child.text] == [each.text for each in tool_results(turn.result)]
    assert "sent a new message" in question.text
