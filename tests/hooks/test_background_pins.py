"""A call that pins keeps its result in every request, also if it went to the background."""

import pytest
import trio

from agentloop import Agent, ToolContext, dump_messages, load_messages, tool
from agentloop.hooks import CompactHistory, ShortenResults, TrimHistory
from agentloop.testing import Call, ScriptedModel, Wait

PLAN = "Drain, deploy, check. " * 30


@tool(background_after=0)
async def plan(ctx: ToolContext) -> str:
    await trio.sleep(10)
    ctx.pin("plan")
    return PLAN


async def work() -> str:
    return "done"


@pytest.mark.parametrize("compacts", [False, True])
@pytest.mark.parametrize("pause", [0.3, 20])
async def test_a_background_outcome_stays_whole(autojump_clock, compacts, pause):
    steps = [[Wait(pause), "On it. " * 30, Call("work")] for _ in range(45)]
    model = ScriptedModel(Call("plan"), *steps, "Done.", "Still done.")
    summariser = ScriptedModel(lambda request: "Work goes on.")
    hook = CompactHistory(summariser, max_tokens=2500) if compacts else TrimHistory(max_tokens=2500)
    agent = Agent(model, tools=[plan, work, ShortenResults(100)], hooks=[hook])
    result = await agent.run("Go.")
    await agent.run("And?", history=load_messages(dump_messages(result.messages)))

    counts = [sum(PLAN in each.text for each in request.messages) for request in model.requests]
    assert counts == sorted(counts) and counts[-1] == 1
    assert len(model.requests[-1].messages) < len(result.messages) - 20
