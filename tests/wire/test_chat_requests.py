"""What OpenAIChat sends, against the official SDK's request types."""

import json

import httpx
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from agentloop import ConfigError, FilePart, ImagePart, ReasoningPart, UserMessage
from agentloop.models import OpenAIChat, Request, ToolSpec
from agentloop.models._protocol import Reply
from tests.wire.harness import cases, chunk, play, sse
from tests.wire.sdk_types import validate

IMAGE, PDF = ImagePart(b"png", "image/png"), FilePart(b"%PDF", "application/pdf")
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CALL = {"index": 0, "id": "a", "function": {"name": "look", "arguments": "{}"}}
CALLING = [sse(chunk("tool_calls", tool_calls=[CALL]))]
OPENAI = {"base_url": "https://api.openai.com/v1"}  # caught by the mock transport


def look():
    return ["See:", IMAGE, PDF]


async def test_a_turn_with_every_option_fits_the_sdks_types():
    """A forced tool is forced only until it has been called."""
    options = {
        **OPENAI,
        "max_tokens": 9,
        "temperature": 0.5,
        "reasoning_effort": "low",
        "tool_choice": "look",
    }
    played = await play(
        CALLING,
        prompt=["What?", IMAGE, PDF],
        options=options,
        tools=[look],
        instructions="Be brief.",
    )
    first, second = played.requests
    for body in played.requests:
        validate(CompletionCreateParamsStreaming, body)
    assert (first["max_completion_tokens"], first["reasoning_effort"]) == (9, "low")
    assert first["tool_choice"]["function"] == {"name": "look"}
    assert "tool_choice" not in second
    assert second["messages"][:2] == first["messages"]


async def test_a_tool_choice_must_name_a_tool():
    """Before anything is sent."""
    played = await play(options={"tool_choice": "lok"}, tools=[look])
    assert isinstance(played.result.error, ConfigError)
    assert played.requests == []


async def test_a_file_that_openai_cannot_take_is_named():
    """With what to convert it to."""
    played = await play(prompt=FilePart(b"PK", "application/zip"), options=OPENAI)
    assert "application/zip" in str(played.result.error)
    assert played.requests == []


@pytest.mark.parametrize(
    ("options", "tools", "kind", "in_words"),
    [
        (OPENAI, True, "json_schema", False),
        ({}, False, "json_schema", True),
        ({}, True, None, True),
        ({"provider": "groq"}, False, None, True),
        ({"provider": "deepseek"}, False, "json_object", True),
        ({"provider": "groq"}, True, None, True),
    ],
)
async def test_an_output_schema_goes_where_the_provider_takes_it(options, tools, kind, in_words):
    """As a response format, in the instructions, or both."""
    sent = []

    def respond(request):
        sent.append(json.loads(request.content))
        return httpx.Response(200, content=sse(chunk("stop", content="{}")))

    async with httpx.AsyncClient(transport=httpx.MockTransport(respond)) as client:
        model = OpenAIChat(
            "m", **{"base_url": "http://127.0.0.1:1", **options}, api_key="k", client=client
        )
        specs = [ToolSpec(name="look", description="", schema=SCHEMA)] * tools
        await model.respond(
            Request(messages=[UserMessage("go")], tools=specs, output_schema=SCHEMA),
            Reply(),
        )
    validate(CompletionCreateParamsStreaming, sent[0])
    assert sent[0].get("response_format", {}).get("type") == kind
    assert ("city" in str(sent[0]["messages"])) == in_words


def signatures_in(value):
    if isinstance(value, dict):
        own = {value.get(name) for name in ("signature", "thought_signature")}
        own |= {value.get("data")} if value.get("type") == "reasoning.encrypted" else set()
        return {item for item in own if item} | signatures_in(list(value.values()))
    return set().union(*map(signatures_in, value)) if isinstance(value, list) else set()


@pytest.mark.parametrize("row", cases("recorded", formats=["chat"]))
async def test_a_recorded_reply_goes_back_with_its_reasoning_and_signatures(row):
    """Whatever was signed in the stream is in the next request."""
    if row["error"]:
        return
    first = await play([row["body"]])
    sent = (await play(history=first.result.messages)).requests[0]["messages"]
    lines = [line[5:] for line in row["body"].splitlines() if line.startswith(b"data: {")]
    assert signatures_in(sent) == signatures_in([json.loads(line) for line in lines])
    reply = first.result.messages[1]
    for part in reply.content:
        if isinstance(part, ReasoningPart) and reply.calls:
            assert json.dumps(part.text)[1:-1] in json.dumps(sent[1])
