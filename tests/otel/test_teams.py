"""Spans of handoffs, paused sub-agents and guarded replies."""

import pytest
import trio

from agentloop import Agent, AssistantMessage, GuardError, tool
from agentloop.hooks import Guard
from agentloop.otel import Tracing
from agentloop.testing import Call, ScriptedModel
from tests.otel.test_tracing import provider  # noqa: F401

# ruff: noqa: F811


@pytest.mark.parametrize("is_on_root", [True, False])
async def test_spans_name_the_agent_that_has_the_step(provider, is_on_root):
    """On a target alone, the hook sees that agent's steps, inside a span for the turn."""
    hooks = [Tracing(tracer_provider=provider)]
    billing = Agent(ScriptedModel("Paid.", "Yes.", name="b"), name="billing", hooks=hooks)
    model = ScriptedModel(Call("transfer_to_billing"), name="t")
    triage = Agent(model, name="triage", handoffs=[billing], hooks=hooks if is_on_root else [])
    result = await triage.run("Hi")
    *inner, turn = spans = provider.spans()
    before = [("chat t", "triage"), ("execute_tool transfer_to_billing", "triage")] * is_on_root
    assert [(span.name, span.attributes["gen_ai.agent.name"]) for span in spans] == [
        *before,
        ("chat b", "billing"),
        ("invoke_agent triage", "triage"),
    ]
    assert {span.parent.span_id for span in inner} == {turn.context.span_id}
    assert turn.attributes["agentloop.turn.agent"] == "billing"
    await triage.run("Sure?", history=result.messages)
    assert provider.spans()[-1].name == "invoke_agent billing"


async def test_a_sub_agents_pause_is_neither_an_error_nor_a_stop(provider):
    """The call's span says that it paused."""
    hooks = [Tracing(tracer_provider=provider)]
    pay = tool(lambda: "paid", name="pay", needs_approval=True)
    child = Agent(ScriptedModel(Call("pay")), name="child", tools=[pay], hooks=hooks)
    model = ScriptedModel(Call("child", {"prompt": "Pay."}))
    await Agent(model, tools=[child.as_tool()], hooks=hooks).run("Hi")
    spans = {span.name: span for span in provider.spans()}
    assert spans["execute_tool child"].attributes["agentloop.tool.paused"]
    for span in spans.values():
        assert span.status.is_ok
        assert "agentloop.stop_reason" not in span.attributes


async def test_content_holds_no_reply_that_a_guard_replaced_or_refused(provider):
    """What was kept in its place is in the next request."""

    async def check(ctx, message):
        if len(ctx.messages) > 1:
            raise GuardError("No.")
        return AssistantMessage("[redacted]")

    hooks = [Tracing(tracer_provider=provider, content=True), Guard(reply=check)]
    agent = Agent(ScriptedModel("secret 1", "secret 2"), hooks=hooks)
    result = await agent.run("Hi")
    with pytest.raises(GuardError):
        await agent.run("More", history=result.messages)
    recorded = "".join(span.to_json() for span in provider.spans())
    assert "[redacted]" in recorded
    assert "secret" not in recorded


@pytest.mark.parametrize("seconds", [0, 5])
async def test_content_holds_no_prompt_that_a_guard_refused(provider, autojump_clock, seconds):
    """Nor its answer, even if the model was the faster. One that passed is there."""

    async def check(ctx, message):
        await trio.sleep(seconds)
        if "secret" in message.text:
            raise GuardError("No.")

    hooks = [Tracing(tracer_provider=provider, content=True), Guard(prompt=check)]
    agent = Agent(ScriptedModel(lambda request: f"Re: {request.messages[-1].text}"), hooks=hooks)
    await agent.run("Hi")
    chat, _ = provider.spans()
    assert "Hi" in chat.attributes["gen_ai.input.messages"]
    assert "Re: Hi" in chat.attributes["gen_ai.output.messages"]
    with pytest.raises(GuardError):
        await agent.run("A secret")
    assert "secret" not in "".join(span.to_json() for span in provider.spans())
