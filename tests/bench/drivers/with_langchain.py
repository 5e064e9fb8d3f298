"""The workloads through LangChain."""

import common  # isort: skip
from langchain.agents import create_agent
from langchain_core.messages import AIMessageChunk
from langchain_openai import ChatOpenAI

PROMPT = {"messages": [{"role": "user", "content": "go"}]}


def make_agent(base_url, model, tools, **options):
    llm = ChatOpenAI(model=model, base_url=base_url, api_key="none", use_responses_api=False)
    return create_agent(llm, tools, **options)


def build(base_url, model, tools):
    agent = make_agent(base_url, model, tools)

    async def turn():
        seen = 0
        async for message, _ in agent.astream(
            PROMPT, {"recursion_limit": 2000}, stream_mode="messages"
        ):
            seen += isinstance(message, AIMessageChunk) and bool(message.content)
        return seen

    return turn


if __name__ == "__main__":
    common.run_on_asyncio(build)
