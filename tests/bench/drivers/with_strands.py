"""The workloads through Strands."""

import common  # isort: skip
import strands
from openai import AsyncOpenAI
from strands.agent.conversation_manager import NullConversationManager
from strands.models.openai import OpenAIModel


def build(base_url, model, tools):
    # One shared client (the default builds one for each request), and no history window.
    llm = OpenAIModel(client=AsyncOpenAI(base_url=base_url, api_key="none"), model_id=model)
    tools = [strands.tool(tool) for tool in tools]

    async def turn():  # a strands Agent is one conversation, so each turn needs its own
        agent = strands.Agent(
            model=llm,
            tools=tools,
            callback_handler=None,
            conversation_manager=NullConversationManager(),
        )
        seen = 0
        async for event in agent.stream_async("go"):
            seen += bool(event.get("data"))
        return seen

    return turn


if __name__ == "__main__":
    common.run_on_asyncio(build)
