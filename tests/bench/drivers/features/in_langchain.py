"""With its makers' add-ons, deepagents and langchain-quickjs. It drops Chat's citations."""

from deepagents.backends import FilesystemBackend
from deepagents.middleware import FilesystemMiddleware, SkillsMiddleware
from langchain.agents import create_agent, middleware
from langchain_core.messages import trim_messages
from langchain_core.tools import StructuredTool, tool
from langchain_openai import ChatOpenAI
from langchain_quickjs import CodeInterpreterMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

import features as f

BUDGET = f.HISTORY_BYTES // 4


@middleware.wrap_model_call
async def trim(request, handler):
    kept = trim_messages(
        request.messages, max_tokens=BUDGET, token_counter="approximate", start_on=("human", "ai")
    )
    return await handler(request.override(messages=kept))


def features(url, n, folder):
    def model(name):
        return ChatOpenAI(model=name, base_url=url, api_key="none", use_responses_api=False)

    def agent(*layers, tools=(f.work,), **options):
        return create_agent(model("played"), tools, middleware=layers, **options)

    files = {"backend": FilesystemBackend(root_dir=folder, virtual_mode=True)}
    program = f"for (let n = 0; n < {n}; n++) await tools.work({{n}}); 0"
    return {
        "plain calls": agent,
        "approval": lambda: agent(
            middleware.HumanInTheLoopMiddleware({"work": True}), checkpointer=InMemorySaver()
        ),
        "trimming": lambda: agent(trim),
        "summaries": lambda: agent(
            middleware.SummarizationMiddleware(
                model("summariser"), trigger=("tokens", BUDGET), keep=("tokens", BUDGET // 2)
            )
        ),
        "shortened results": lambda: agent(
            FilesystemMiddleware(
                tools=["read_file"], tool_token_limit_before_evict=f.RESULT_BYTES // 4
            )
        ),
        "tool search": (
            lambda: agent(
                middleware.ToolSearchMiddleware(),
                tools=[tool(each, extras={"defer_loading": True}) for each in f.catalogue(n)],
            ),
            ("tool_search", {"query": "topic7"}),
            ("topic7", {"n": 0}),
        ),
        "skills": (
            lambda: agent(
                SkillsMiddleware(**files, sources=["/"]),
                FilesystemMiddleware(**files, tools=["read_file"]),
                tools=(),
            ),
            *(("read_file", {"file_path": f"/s{i}/SKILL.md"}) for i in range(n)),
        ),
        "code mode": (
            lambda: agent(CodeInterpreterMiddleware(ptc=[tool(f.work)]), tools=()),
            ("eval", {"code": program}),
        ),
        "raw schema": lambda: agent(
            tools=[StructuredTool(name="work", args_schema=f.SCHEMA, coroutine=f.raw)]
        ),
    }


async def turn(agent):
    given = {"messages": [{"role": "user", "content": "Go."}]}
    config = {"recursion_limit": 2000, "configurable": {"thread_id": "t"}}
    while True:
        events = [e async for e in agent.astream(given, config, stream_mode="messages")]
        if not (agent.checkpointer and (await agent.aget_state(config)).interrupts):
            return [message for message, _ in events]
        f.note("asked")
        given = Command(resume={"decisions": [{"type": "approve"}]})


HOSTS = f.on_asyncio(turn)
