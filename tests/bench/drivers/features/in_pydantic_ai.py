"""With its makers' add-on, pydantic-ai-harness."""

from pydantic_ai import Agent, FunctionToolset, Tool, UsageLimits
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai_harness import BackgroundTools, CodeMode
from pydantic_ai_harness.compaction import SlidingWindowCompaction, SummarizingCompaction
from pydantic_ai_harness.skills import Skills
from pydantic_ai_harness.tool_output_limits import Band, LocalFileStore, Spill, ToolOutputLimits

import features as f


async def around(ctx, *, handler):
    f.note("hooks")
    return await handler()


async def approve(ctx, requests):
    return requests.build_results(approve_all=f.note("asked"))


def features(url, n, folder):
    def model(name):
        return OpenAIChatModel(name, provider=OpenAIProvider(base_url=url, api_key="none"))

    def agent(*capabilities, tools=(f.work,), **options):
        return Agent(model("played"), tools=tools, capabilities=capabilities, **options)

    budget = {"max_tokens": f.HISTORY_BYTES // 4, "keep_tokens": f.HISTORY_BYTES // 8}
    band = Band(f.RESULT_BYTES, Spill(preview_chars=f.RESULT_BYTES))
    return {
        "plain calls": agent,
        "toolset": lambda: agent(
            tools=(), toolsets=[FunctionToolset([f.work], instructions=f.INSTRUCTIONS)]
        ),
        "turn hooks": lambda: agent(*(Hooks(run=around) for _ in range(n))),
        "background": lambda: agent(BackgroundTools(tools=["work"])),
        "approval": lambda: agent(
            HandleDeferredToolCalls(approve), tools=[Tool(f.work, requires_approval=True)]
        ),
        "citations": lambda: agent(tools=()),
        "trimming": lambda: agent(SlidingWindowCompaction(**budget)),
        "summaries": lambda: agent(SummarizingCompaction(model("summariser"), **budget)),
        "shortened results": lambda: agent(ToolOutputLimits([band], store=LocalFileStore(folder))),
        "tool search": (
            lambda: agent(tools=[Tool(each, defer_loading=True) for each in f.catalogue(n)]),
            ("search_tools", {"queries": ["topic7"]}),
            ("topic7", {"n": 0}),
        ),
        "skills": (
            lambda: agent(Skills(folder), tools=()),
            *(("load_capability", {"id": f"s{i}"}) for i in range(n)),
        ),
        "code mode": (lambda: agent(CodeMode()), ("run_code", f.program(n))),
        "gathered code": (lambda: agent(CodeMode()), ("run_code", f.gathering(n))),
        "raw schema": lambda: agent(tools=[Tool.from_schema(f.raw, "work", "Work.", f.SCHEMA)]),
    }


async def turn(agent):
    limits = UsageLimits(request_limit=None)
    async with agent.run_stream_events("Go.", usage_limits=limits) as events:
        return [event async for event in events][-1].result.response.__dict__


HOSTS = f.on_asyncio(turn)
