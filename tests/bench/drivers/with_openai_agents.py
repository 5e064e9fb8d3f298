"""The workloads through OpenAI Agents."""

import common  # isort: skip
from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)


def make_agent(base_url, model, tools):
    client = AsyncOpenAI(base_url=base_url, api_key="none")
    return Agent(
        name="bench",
        model=OpenAIChatCompletionsModel(model, client),
        tools=[function_tool(tool) for tool in tools],
    )


def build(base_url, model, tools):
    agent = make_agent(base_url, model, tools)

    async def turn():
        seen = 0
        async for event in Runner.run_streamed(agent, "go", max_turns=1000).stream_events():
            if (
                event.type == "raw_response_event"
                and event.data.type == "response.output_text.delta"
            ):
                seen += bool(event.data.delta)
        return seen

    return turn


if __name__ == "__main__":
    common.run_on_asyncio(build)
