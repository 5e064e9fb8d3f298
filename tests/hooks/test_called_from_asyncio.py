"""A user's asyncio code may call what we ship for a turn to call."""

import asyncio

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agentloop import Agent, AssistantMessage, ToolContext, UserMessage
from agentloop.hooks import CompactHistory, TrimHistory
from agentloop.mcp import open_mcp
from agentloop.otel import Tracing
from agentloop.testing import Call, ScriptedModel
from tests.mcp.support import COMMAND

HISTORY = [UserMessage("ask " * 100), AssistantMessage("say " * 100)] * 10


class Delegating:
    """Puts asyncio code on both sides of a shipped hook."""

    def __init__(self, inner):
        self.inner = inner

    async def around_model(self, ctx, request, call_next):
        async def after_a_nap(request):
            await asyncio.sleep(0.001)
            return await call_next(request)

        await asyncio.sleep(0.001)
        return await self.inner.around_model(ctx, request, after_a_nap)


def sent_through(hook):
    model = ScriptedModel("done")
    asyncio.run(Agent(model, hooks=[Delegating(hook)]).run("go", history=HISTORY))
    return model.requests[0].messages


def test_history_hooks_shorten_the_request():
    """The summary is a nested turn, begun from asyncio."""
    assert len(sent_through(TrimHistory(max_tokens=1000))) < len(HISTORY)
    compacting = CompactHistory(ScriptedModel(lambda _: "the gist"), max_tokens=1000)
    assert "the gist" in sent_through(compacting)[0].text


def test_tracing_makes_its_spans():
    """Around the model and around a tool."""

    class DelegatingTools(Delegating):
        async def around_tool(self, ctx, call, call_next):
            return await self.inner.around_tool(ctx, call, call_next)

    async def work():
        await asyncio.sleep(0.001)

    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    hooks = [DelegatingTools(Tracing(tracer_provider=provider))]
    asyncio.run(Agent(ScriptedModel(Call("work"), "done"), tools=[work], hooks=hooks).run("go"))
    names = [span.name.split()[0] for span in exporter.get_finished_spans()]
    assert names == ["chat", "execute_tool", "chat"]


def test_an_asyncio_tool_calls_an_mcp_tool_and_a_sub_agent():
    """Each through its `function`."""
    helper = Agent(ScriptedModel("helped")).as_tool(name="helper", description="Helps.")

    async def main():
        async with open_mcp(command=COMMAND) as tools:
            text = next(each for each in tools if each.name == "text")

            async def both(ctx: ToolContext):
                await asyncio.sleep(0.001)
                return f"{await text.function(ctx, size=7)} {await helper.function(ctx, 'go')}"

            return await Agent(ScriptedModel(Call("both"), "done"), tools=[both]).run("go")

    answer = asyncio.run(main()).messages[2]
    assert (answer.status, "x" * 7 in answer.text, "helped" in answer.text) == ("ok", True, True)
