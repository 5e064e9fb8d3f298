"""The workloads through agno."""

import common  # isort: skip
from agno.agent import Agent
from agno.models.openai import OpenAIChat


def build(base_url, model, tools):
    agent = Agent(
        model=OpenAIChat(id=model, base_url=base_url, api_key="none"), tools=tools, telemetry=False
    )

    async def turn():
        seen = 0
        async for event in agent.arun("go", stream=True, stream_events=True):
            seen += event.event == "RunContent" and bool(event.content)
        return seen

    return turn


if __name__ == "__main__":
    common.run_on_asyncio(build)
