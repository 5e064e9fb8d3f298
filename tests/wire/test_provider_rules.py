"""Requests follow each vendor's and each model's rules."""

from dataclasses import field, make_dataclass

import pytest

from agentloop import AssistantMessage, UserMessage
from agentloop.models import OpenAIChat, OpenAIResponses, make_model
from tests.wire.harness import play

Stock = make_dataclass("Stock", [("tally", int)])


async def look() -> int:
    return 1


async def request_to(format, name="m", *, tools=(look,), output=None, history=(), **options):
    more = {"output": output} if output else {}
    played = await play(
        format=format, name=name, options=options, tools=tools, history=history, **more
    )
    return played.requests[0]


@pytest.mark.parametrize(
    ("format", "place", "able"),
    [
        ("chat", "response_format", "openai/gpt-4.1"),
        ("responses", "text", "gpt-5"),
        ("anthropic", "output_config", "claude-opus-5"),
    ],
)
async def test_an_output_format_is_left_out_where_it_would_block_tools(format, place, able):
    """An open model is told the schema in words. Without tools, nothing changes."""
    request = await request_to(format, "gpt-oss-20b", output=Stock)
    assert place not in request
    assert "tally" in str(request)
    assert place in await request_to(format, "gpt-oss-20b", output=Stock, tools=())
    assert place in await request_to(format, able, output=Stock)


@pytest.mark.parametrize(("unions", "optional"), [(16, 24), (17, 0), (0, 25)])
async def test_an_output_past_claudes_limits_is_asked_for_in_words(unions, optional):
    """Up to 16 unions and 24 optional fields are native."""
    fields = [(f"u{n}", str | None) for n in range(unions)]
    fields += [(f"o{n}", int, field(default=0)) for n in range(optional)]
    request = await request_to("anthropic", "claude-opus-5", output=make_dataclass("Form", fields))
    assert ("output_config" in request) == (unions == 16) != ("system" in request)


@pytest.mark.parametrize(
    ("name", "effort", "thinking", "sent"),
    [
        ("claude-sonnet-5-5", "none", "between_tools", None),
        ("anthropic/claude-sonnet-5.5", "none", "between_tools", None),
        ("claude-sonnet-5", "none", "disabled", None),
        ("claude-haiku-5-5", "none", "disabled", None),
        ("claude-opus-5-5", "none", "adaptive", "low"),
        ("claude-fable-5", "none", "adaptive", "low"),
        ("claude-opus-4-6", "xhigh", "adaptive", "high"),
        ("claude-opus-4-7", "xhigh", "adaptive", "xhigh"),
    ],
)
async def test_claude_gets_the_nearest_effort_that_it_takes(name, effort, thinking, sent):
    """Not every model can stop thinking."""
    request = await request_to("anthropic", name, reasoning_effort=effort)
    assert request["thinking"] == {"type": thinking}
    assert request.get("output_config", {}).get("effort") == sent


@pytest.mark.parametrize(
    ("name", "is_new"),
    [("gpt-5.6-sol", True), ("prod-gpt-6", True), ("gpt-5-2025-08-07", False), ("mine", False)],
)
async def test_newer_gpts_can_use_tools(name, is_new):
    """On Azure they get Responses. Held to Chat Completions, they do not reason beside tools."""
    assert type(make_model(f"azure:{name}")) is (OpenAIChat if name == "mine" else OpenAIResponses)
    request = await request_to("chat", name, provider="azure")
    assert request.get("reasoning_effort") == ("none" if is_new else None)
    assert "reasoning_effort" not in await request_to("chat", name, provider="azure", tools=())


async def test_deepseek_gets_reasoning_on_every_reply():
    """Also on one that another model wrote, with no call."""
    history = [UserMessage("Hi"), AssistantMessage("Hello.")]
    request = await request_to("chat", provider="deepseek", history=history)
    assert request["messages"][1]["reasoning_content"] == ""
    assert "thinking" not in request


@pytest.mark.parametrize("options", [{"reasoning_effort": "none"}, {"tool_choice": "required"}])
async def test_deepseek_stops_thinking_when_told_to_or_forced_to_call(options):
    """Each format has its own switch."""
    request = await request_to("chat", provider="deepseek", **options)
    assert request["thinking"] == {"type": "disabled"}
    assert "reasoning_effort" not in request
    request = await request_to("responses", provider="deepseek", **options)
    assert request["reasoning"] == {"effort": "none"}


@pytest.mark.parametrize(
    ("provider", "asked", "sent"),
    [
        ("ollama", "xhigh", "high"),
        ("groq", "minimal", "low"),
        ("groq", "max", "high"),
        ("xai", "minimal", "low"),
        ("xai", "xhigh", "xhigh"),
        ("xai", "max", "xhigh"),
        ("mistral", "max", "high"),
    ],
)
async def test_a_provider_gets_the_nearest_effort_that_it_knows(provider, asked, sent):
    options = {"provider": provider, "reasoning_effort": asked}
    assert (await request_to("chat", **options))["reasoning_effort"] == sent
    assert (await request_to("responses", **options))["reasoning"] == {"effort": sent}
