"""`Compaction` works between runs, not within one, so it is not here."""

from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.models.openai import OpenAIChat
from agno.offload import ResultStore
from agno.run.agent import RunOutput
from agno.skills import LocalSkills, Skills
from agno.tools import Function, Toolkit, tool
from agno.tools.code import CodeMode
from openai import AsyncOpenAI

import features as f


def features(url, n, folder):
    def agent(*tools, **options):
        model = OpenAIChat(id="played", async_client=AsyncOpenAI(base_url=url, api_key="none"))
        return Agent(model=model, tools=list(tools), telemetry=False, **options)

    return {
        "plain calls": lambda: agent(f.work),
        "toolset": lambda: agent(
            Toolkit(tools=[f.work], instructions=f.INSTRUCTIONS, add_instructions=True)
        ),
        "turn hooks": lambda: agent(
            f.work,
            pre_hooks=[lambda: f.note("hooks") for _ in range(n)],
            post_hooks=[lambda: None for _ in range(n)],
        ),
        "approval": lambda: agent(tool(requires_confirmation=True)(f.work)),
        "citations": agent,
        "shortened results": lambda: agent(
            f.work,
            db=SqliteDb(db_file=str(folder / "a.db")),
            offload_tool_results=ResultStore(threshold_chars=f.RESULT_BYTES, preview_lines=10),
        ),
        "skills": (
            lambda: agent(skills=Skills(loaders=[LocalSkills(str(folder))])),
            *(("get_skill_instructions", {"skill_name": f"s{i}"}) for i in range(n)),
        ),
        "code mode": (lambda: agent(CodeMode(tools=[f.work])), ("execute", f.program(n))),
        "raw schema": lambda: agent(
            Function(
                name="work", parameters=f.SCHEMA, entrypoint=f.raw, skip_entrypoint_processing=True
            )
        ),
    }


async def turn(agent):
    options = {"stream": True, "stream_events": True, "yield_run_output": True}
    events = [event async for event in agent.arun("Go.", **options)]
    while (run := next(e for e in reversed(events) if isinstance(e, RunOutput))).is_paused:
        for requirement in run.active_requirements:
            f.note("asked")
            requirement.confirm()
        events = [event async for event in agent.acontinue_run(run, **options)]
    return events


HOSTS = f.on_asyncio(turn)
