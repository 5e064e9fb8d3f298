"""Its tool search, code mode and compaction run at OpenAI, and its skills need a sandbox."""

import json

from agents import Agent, FunctionTool, OpenAIChatCompletionsModel, Runner, function_tool
from openai import AsyncOpenAI

import features as f


async def raw(ctx, arguments):
    return await f.raw(**json.loads(arguments))


def features(url, n, folder):
    def agent(*tools):
        model = OpenAIChatCompletionsModel("played", AsyncOpenAI(base_url=url, api_key="none"))
        return Agent(name="bench", model=model, tools=list(tools))

    return {
        "plain calls": lambda: agent(function_tool(f.work)),
        "approval": lambda: agent(function_tool(f.work, needs_approval=True)),
        "citations": agent,
        "raw schema": lambda: agent(FunctionTool("work", "Work.", dict(f.SCHEMA), raw)),
    }


async def turn(agent):
    given = "Go."
    while True:
        run = Runner.run_streamed(agent, given, max_turns=1000)
        async for _ in run.stream_events():
            pass
        if not run.interruptions:
            return run.new_items[-1].raw_item
        given = run.to_state()
        for call in run.interruptions:
            f.note("asked")
            given.approve(call)


HOSTS = f.on_asyncio(turn)
