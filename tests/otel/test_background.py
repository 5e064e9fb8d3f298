"""Spans of background calls, early calls and questions, and what is recorded of notices."""

import json
import math

import trio

from agentloop import Agent, Approve, ToolContext, tool
from agentloop.otel import Tracing
from agentloop.testing import Call, ScriptedModel, Wait
from tests.otel.test_tracing import provider  # noqa: F401

# ruff: noqa: F811


async def test_a_background_calls_span_lasts_to_its_real_end(provider, autojump_clock):
    """It has the real outcome, and the model's notice of that is not the user's."""

    @tool(background_after=1)
    async def slow() -> str:
        await trio.sleep(5)
        provider.get_tracer("test").start_span("late").end()
        return "41 passed"

    @tool(background_after=math.inf)
    async def serve(ctx: ToolContext) -> None:
        ctx.started(daemon=True)
        await trio.sleep_forever()

    model = ScriptedModel([Call("slow"), Call("serve")], "Waiting.", "Green.", name="m")
    hooks = [Tracing(tracer_provider=provider, content=True)]
    await Agent(model, tools=[slow, serve], hooks=hooks).run("Go.")
    _, _, late, call, chat, daemon, turn = spans = provider.spans()
    assert {span.parent.span_id for span in spans[:-1] if span is not late} == {
        turn.context.span_id
    }
    assert late.parent.span_id == call.context.span_id
    assert call.attributes["gen_ai.tool.call.result"] == "41 passed"
    assert daemon.attributes["agentloop.stop_reason"] == "cancelled"
    assert daemon.status.is_ok
    assert "agentloop.stop_reason" not in turn.attributes
    messages = json.loads(chat.attributes["gen_ai.input.messages"])
    roles = ["user", "assistant", "tool", "tool", "assistant", "system"]
    assert [message["role"] for message in messages] == roles
    assert messages[-1]["parts"][-1]["content"] == "41 passed"


async def test_early_and_asked_calls_are_under_the_turn(provider, autojump_clock):
    """Though the early one ends while `chat` is still open."""

    @tool(read_only=True)
    async def read() -> None:
        pass

    @tool(needs_approval=True)
    async def pay() -> None:
        pass

    async def ask(ctx, pending):
        return Approve()

    model = ScriptedModel([Call("read"), Call("pay"), Wait(1)], "Done.", name="m")
    hooks = [Tracing(tracer_provider=provider)]
    await Agent(model, tools=[read, pay], hooks=hooks, ask=ask).run("Go.")
    *inner, turn = provider.spans()
    names = ["execute_tool read", "chat m", "execute_tool pay", "chat m"]
    assert [span.name for span in inner] == names
    assert {span.parent.span_id for span in inner} == {turn.context.span_id}
