from openai import AsyncOpenAI
from strands import Agent, tool
from strands.agent.conversation_manager import NullConversationManager
from strands.context_manager import ContextManager, Offload
from strands.hooks import AfterInvocationEvent, BeforeInvocationEvent
from strands.models.openai import OpenAIModel
from strands.tools import PythonAgentTool
from strands.vended_interventions.hitl import HumanInTheLoop
from strands.vended_plugins.skills import AgentSkills
from strands.vended_tools import programmatic_tool_caller

import features as f


class Around:
    def register_hooks(self, registry):
        registry.add_callback(BeforeInvocationEvent, lambda event: f.note("hooks"))
        registry.add_callback(AfterInvocationEvent, lambda event: None)


async def raw(use, **state):
    content = [{"text": await f.raw(**use["input"])}]
    return {"toolUseId": use["toolUseId"], "status": "success", "content": content}


def features(url, n, folder):
    def model(name, **options):
        return OpenAIModel(
            client=AsyncOpenAI(base_url=url, api_key="none"), model_id=name, **options
        )

    def agent(*tools, **options):
        whole = {"conversation_manager": NullConversationManager()}
        return Agent(model("played"), tools=list(tools), callback_handler=None, **whole, **options)

    def managed(strategy, **options):
        manager = ContextManager(strategies=[strategy])
        llm = model("played", **options)
        return Agent(llm, tools=[work], callback_handler=None, context_manager=manager)

    def when_full(strategy):
        strategy = strategy.when(context_utilization=0.5, preserve_recent=4)
        return managed(strategy, context_window_limit=f.HISTORY_BYTES // 4 * 2)

    work, tokens = tool(f.work), f.RESULT_BYTES // 4
    spec = {"name": "work", "description": "Work.", "inputSchema": {"json": f.SCHEMA}}
    return {
        "plain calls": lambda: agent(work),
        "turn hooks": lambda: agent(work, hooks=[Around() for _ in range(n)]),
        "background": lambda: agent(work, background_tasks={"always": ["work"]}),
        "approval": lambda: agent(
            work, interventions=[HumanInTheLoop(ask=lambda prompt, **_: f.note("asked"))]
        ),
        "trimming": lambda: when_full(Offload.drop("*")),
        "summaries": lambda: when_full(Offload.summarize("*", {"model": model("summariser")})),
        "shortened results": lambda: managed(
            Offload.truncate("tool_results", {"preview_tokens": tokens}).when(
                block_threshold=tokens + 1
            )
        ),
        "skills": (
            lambda: agent(plugins=[AgentSkills(skills=[str(folder)])]),
            *(("skills", {"skill_name": f"s{i}"}) for i in range(n)),
        ),
        "code mode": (
            lambda: agent(work, programmatic_tool_caller),
            ("programmatic_tool_caller", f.program(n)),
        ),
        "gathered code": (
            lambda: agent(work, programmatic_tool_caller),
            ("programmatic_tool_caller", f.gathering(n)),
        ),
        "raw schema": lambda: agent(PythonAgentTool("work", spec, raw)),
    }


async def turn(agent):
    return [event async for event in agent.stream_async("Go.")][-1]


HOSTS = f.on_asyncio(turn)
