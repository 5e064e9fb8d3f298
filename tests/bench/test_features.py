"""Ten times the use of a feature must cost about ten times the CPU time, on every host."""

import asyncio
import tempfile
import time

import httpx
import pytest
import trio

from agentloop import Agent, Approve, Citation, Limits, TextPart, ToolContext, open_scheduler, tool
from agentloop.asgi import create_app
from agentloop.code import CodeMode
from agentloop.hooks import CompactHistory, ShortenResults
from agentloop.skills import Skills
from agentloop.store import open_store
from agentloop.testing import ScriptedModel

USUAL = 10
MAX_GROWTH = 15


class Model:
    """Makes one call at each step. Unlike `ScriptedModel`, it does not read the whole history."""

    name = "bench"

    def __init__(self, calls, parts):
        self.calls, self.parts = list(reversed(calls)), parts

    async def respond(self, request, reply):
        if self.calls:
            reply.add_call(*self.calls.pop())
        else:
            for part in self.parts:
                reply.add_text_part(part)
        await reply.flush()


def agent_for(steps, tools, call=("work", '{"n":1}'), parts=None, **options):
    calls = [call] * steps if isinstance(call, tuple) else call
    model = Model(calls, parts or [TextPart("Done.")])
    return Agent(model, tools=tools, limits=Limits(max_steps=1000), **options)


async def work(n: int) -> str:
    return "output " * 200


class Toolset:
    instructions = "Work."
    tools = (work,)


class Around:
    async def around_turn(self, ctx, deps, call_next):
        return await call_next(deps)


async def approve(ctx, pending):
    return Approve()


async def later(ctx: ToolContext, n: int) -> str:
    ctx.started("Started.")
    await trio.lowlevel.checkpoint()
    return "Finished."


def citing(n, folder):
    part = TextPart("At noon. ", citations=(Citation("https://a.example", "A", start=3, end=7),))
    return agent_for(0, [], parts=[part] * n)


def summarising(n, folder):
    summariser = ScriptedModel(lambda request: "The gist.", record=False)
    return agent_for(n, [work], hooks=[CompactHistory(summariser, max_tokens=3000)])


def with_skills(n, folder):
    for i in range(n):
        (folder / f"s{i}").mkdir(exist_ok=True)
        (folder / f"s{i}/SKILL.md").write_text(f"---\nname: s{i}\ndescription: Use it.\n---\nGo.\n")
    return agent_for(n, [Skills(folder)], [("load_skill", f'{{"name":"s{i}"}}') for i in range(n)])


def in_code(n, folder):
    program = f'{{"code":"for n in range({n}):\\n    await work(n=n)"}}'
    return agent_for(1, [CodeMode([work])], ("run_code", program))


def with_raw_schema(n, folder):
    async def raw(**arguments):
        return "Done."

    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    return agent_for(n, [tool(raw, name="work", schema=schema)])


FEATURES = {
    "plain calls": lambda n, _: agent_for(n, [work]),
    "toolset": lambda n, _: agent_for(n, [Toolset()]),
    "around_turn": lambda n, _: agent_for(n, [work], hooks=[Around() for _ in range(n // 2)]),
    "background, notices": lambda n, _: agent_for(
        n, [tool(later, name="work", background_after=60, runs_on="trio")]
    ),
    "ask": lambda n, _: agent_for(n, [tool(work, needs_approval=True)], ask=approve),
    "early starts": lambda n, _: agent_for(n, [tool(work, read_only=True)]),
    "citations": citing,
    "summaries": summarising,
    "ShortenResults": lambda n, _: agent_for(n, [work, ShortenResults(200)]),
    "Skills": with_skills,
    "CodeMode": in_code,
    "raw schema": with_raw_schema,
}


def check(messages, start):
    spent = time.process_time() - start
    assert {getattr(message, "status", None) for message in messages} <= {None, "ok"}
    assert messages[-1].text.startswith(("Done.", "At noon."))
    return spent


async def awaited(agent):
    start = time.process_time()
    return check((await agent.run("Go.")).messages, start)


def in_sync(agent):
    start = time.process_time()
    return check(agent.run_sync("Go.").messages, start)


async def on_web(agent):
    prompt = {"id": "m", "role": "user", "content": "Go."}
    body = {"threadId": "t", "runId": "r", "messages": [prompt]}
    with tempfile.TemporaryDirectory() as folder:
        async with open_store(f"{folder}/a.db") as store, open_scheduler(store=store) as scheduler:
            transport = httpx.ASGITransport(create_app(agent, scheduler=scheduler))
            async with httpx.AsyncClient(transport=transport) as client:
                start = time.process_time()
                response = await client.post("http://127.0.0.1/", json=body)
                spent = time.process_time() - start
    assert "RUN_FINISHED" in response.text, response.text[-500:]
    return spent


HOSTS = {
    "Trio": lambda agent: trio.run(awaited, agent),
    "asyncio": lambda agent: asyncio.run(awaited(agent)),
    "sync": in_sync,
    "web": lambda agent: trio.run(on_web, agent),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_ten_times_the_use(pytestconfig, report, tmp_path, feature):
    def least(run, size):
        (folder := tmp_path / str(size)).mkdir(exist_ok=True)
        runs = range(pytestconfig.option.repeat)
        return min(run(FEATURES[feature](size, folder)) for _ in runs) * 1000

    row, worst = {f"CPU ms for {USUAL} / {USUAL * 10} uses": feature}, 0
    for host, run in HOSTS.items():
        usual, large = least(run, USUAL), least(run, USUAL * 10)
        row[host] = f"{usual:.1f} / {large:.1f} ({large / usual:.1f}x)"
        worst = max(worst, large / usual)
    report.add("Features", row)
    report.judge(worst <= MAX_GROWTH, f"{worst:.1f}x, over the target of {MAX_GROWTH}x")
