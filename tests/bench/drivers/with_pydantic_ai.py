"""The workloads through Pydantic AI's `run_stream_events`."""

import common  # isort: skip
from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.usage import UsageLimits


def make_agent(base_url, model, tools):
    return Agent(
        OpenAIChatModel(model, provider=OpenAIProvider(base_url=base_url, api_key="none")),
        tools=tools,
    )


def build(base_url, model, tools):
    agent = make_agent(base_url, model, tools)

    async def turn():
        seen = 0
        async with agent.run_stream_events(
            "go", usage_limits=UsageLimits(request_limit=None)
        ) as events:
            async for event in events:
                if isinstance(event, PartDeltaEvent):
                    seen += isinstance(event.delta, TextPartDelta) and bool(
                        event.delta.content_delta
                    )
                elif isinstance(event, PartStartEvent):
                    seen += isinstance(event.part, TextPart) and bool(event.part.content)
        return seen

    return turn


if __name__ == "__main__":
    common.run_on_asyncio(build)
