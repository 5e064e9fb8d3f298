import asyncio
import tempfile

import httpx
import trio

import features as f
from agentloop import Agent, Approve, Limits, ToolContext, open_scheduler, tool
from agentloop.asgi import create_app
from agentloop.code import CodeMode
from agentloop.hooks import CompactHistory, ShortenResults, TrimHistory
from agentloop.models import OpenAIChat
from agentloop.skills import Skills
from agentloop.store import open_store


class Toolset:
    instructions = f.INSTRUCTIONS
    tools = (f.work,)


class Around:
    async def around_turn(self, ctx, deps, call_next):
        f.note("hooks")
        return await call_next(deps)


async def approve(ctx, pending):
    f.note("asked")
    return Approve()


async def later(ctx: ToolContext, n: int) -> str:
    """Do some work."""
    ctx.started("Started.")
    await trio.lowlevel.checkpoint()
    return await f.work(n)


def features(url, n, folder):
    def model(name):
        return OpenAIChat(name, base_url=url, api_key="none")

    def agent(*tools, **options):
        return Agent(model("played"), tools=tools, limits=Limits(max_steps=1000), **options)

    budget = f.HISTORY_BYTES // 3
    return {
        "plain calls": lambda: agent(f.work),
        "toolset": lambda: agent(Toolset()),
        "turn hooks": lambda: agent(f.work, hooks=[Around() for _ in range(n)]),
        "background": lambda: agent(tool(later, name="work", background_after=60, runs_on="trio")),
        "approval": lambda: agent(tool(f.work, needs_approval=True), ask=approve),
        "early starts": lambda: agent(tool(f.work, read_only=True)),
        "citations": agent,
        "trimming": lambda: agent(f.work, hooks=[TrimHistory(max_tokens=budget)]),
        "summaries": lambda: agent(
            f.work, hooks=[CompactHistory(model("summariser"), max_tokens=budget)]
        ),
        "shortened results": lambda: agent(f.work, ShortenResults(f.RESULT_BYTES // 3)),
        "tool search": (
            lambda: agent(*(tool(each, deferred=True) for each in f.catalogue(n))),
            ("search_tools", {"query": "topic7"}),
            ("call_found_tool", {"tool_name": "topic7", "tool_arguments": {"n": 0}}),
        ),
        "skills": (
            lambda: agent(Skills(folder)),
            *(("load_skill", {"name": f"s{i}"}) for i in range(n)),
        ),
        "code mode": (lambda: agent(CodeMode([f.work])), ("run_code", f.program(n))),
        "gathered code": (lambda: agent(CodeMode([f.work])), ("run_code", f.gathering(n))),
        "raw schema": lambda: agent(tool(f.raw, name="work", schema=f.SCHEMA)),
    }


async def awaited(agent, timed):
    with timed():
        async with agent.open_turn("Go.") as turn:
            async for _ in turn:
                pass
    return turn.result.text, turn.result.citations


def in_sync(agent, timed):
    with timed(), agent.open_turn_sync("Go.") as turn:
        for _ in turn:
            pass
    return turn.result.text, turn.result.citations


async def on_web(agent, timed):
    prompt = {"id": "m", "role": "user", "content": "Go."}
    body = {"threadId": "t", "runId": "r", "messages": [prompt]}
    with tempfile.TemporaryDirectory() as folder:
        async with open_store(f"{folder}/a.db") as store, open_scheduler(store=store) as scheduler:
            transport = httpx.ASGITransport(create_app(agent, scheduler=scheduler))
            async with httpx.AsyncClient(transport=transport) as client:
                with timed():
                    response = await client.post("http://127.0.0.1/", json=body)
    assert "RUN_FINISHED" in response.text, response.text[-500:]
    return response.text


HOSTS = {
    "Trio": lambda *arguments: trio.run(awaited, *arguments),
    "asyncio": lambda *arguments: asyncio.run(awaited(*arguments)),
    "sync": in_sync,
    "web": lambda *arguments: trio.run(on_web, *arguments),
}
