"""The workloads through Pydantic AI's `iter`, which has no task or queue before the consumer."""

import common  # isort: skip
from with_pydantic_ai import (
    Agent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    UsageLimits,
    make_agent,
)


def build(base_url, model, tools):
    agent = make_agent(base_url, model, tools)

    async def turn():
        seen = 0
        async with agent.iter("go", usage_limits=UsageLimits(request_limit=None)) as run:
            async for node in run:
                if Agent.is_model_request_node(node) or Agent.is_call_tools_node(node):
                    async with node.stream(run.ctx) as events:
                        async for event in events:
                            if isinstance(event, PartDeltaEvent):
                                seen += isinstance(event.delta, TextPartDelta) and bool(
                                    event.delta.content_delta
                                )
                            elif isinstance(event, PartStartEvent):
                                seen += isinstance(event.part, TextPart) and bool(
                                    event.part.content
                                )
        return seen

    return turn


if __name__ == "__main__":
    common.run_on_asyncio(build)
