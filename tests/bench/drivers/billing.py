"""One streamed turn with Claude, in a library as it comes. Usage: billing.py LIBRARY URL"""

import asyncio
import os
import sys

CLAUDE = "claude-sonnet-4-5"
INSTRUCTIONS = "Follow the house rules. " * 200
MAX_STEPS = 1000


async def read(page: int) -> str:
    """Read a page."""
    return f"Line of page {page}. " * 200


async def drain(events):
    async for _ in events:
        pass


async def agentloop(url):
    import httpx

    from agentloop import Agent, Limits
    from agentloop.models import Anthropic

    class ToServer(httpx.AsyncHTTPTransport):
        """The default depends on the host, so the model keeps Anthropic's URL."""

        async def handle_async_request(self, request):
            request.url = httpx.URL(url).copy_with(raw_path=request.url.raw_path)
            return await super().handle_async_request(request)

    model = Anthropic(CLAUDE, api_key="none", client=httpx.AsyncClient(transport=ToServer()))
    limits = Limits(max_steps=MAX_STEPS)
    await Agent(model, tools=[read], instructions=INSTRUCTIONS, limits=limits).run("go")


async def agno(url):
    from agno.agent import Agent
    from agno.models.anthropic import Claude

    model = Claude(id=CLAUDE, api_key="none", client_params={"base_url": url})
    agent = Agent(model=model, tools=[read], instructions=INSTRUCTIONS, telemetry=False)
    await drain(agent.arun("go", stream=True))


async def strands(url):
    from strands import Agent, tool
    from strands.models.anthropic import AnthropicModel

    client = {"base_url": url, "api_key": "none"}
    model = AnthropicModel(client_args=client, model_id=CLAUDE, max_tokens=1000)
    agent = Agent(model, tools=[tool(read)], system_prompt=INSTRUCTIONS, callback_handler=None)
    await drain(agent.stream_async("go"))


async def openai_agents(url):
    for table in "MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS":
        os.environ[f"LITELLM_LOCAL_{table}"] = "True"  # or it downloads one
    from agents import Agent, Runner, function_tool, set_tracing_disabled
    from agents.extensions.models.litellm_model import LitellmModel

    set_tracing_disabled(True)
    model = LitellmModel(f"anthropic/{CLAUDE}", base_url=url, api_key="none")
    agent = Agent("bench", model=model, tools=[function_tool(read)], instructions=INSTRUCTIONS)
    await drain(Runner.run_streamed(agent, "go", max_turns=MAX_STEPS).stream_events())


async def langchain(url):
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic

    model = ChatAnthropic(model=CLAUDE, base_url=url, api_key="none")
    agent = create_agent(model, [read], system_prompt=INSTRUCTIONS)
    prompt = {"messages": [{"role": "user", "content": "go"}]}
    await drain(agent.astream(prompt, {"recursion_limit": MAX_STEPS}, stream_mode="messages"))


async def pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    model = AnthropicModel(CLAUDE, provider=AnthropicProvider(base_url=url, api_key="none"))
    agent = Agent(model, tools=[read], instructions=INSTRUCTIONS)
    async with agent.run_stream_events("go") as events:
        await drain(events)


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](sys.argv[2]))
