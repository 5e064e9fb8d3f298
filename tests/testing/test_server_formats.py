"""The model server in each wire format, read by our own models."""

import math

import attrs
import httpx
import pytest
import trio

from agentloop import (
    Agent,
    FilePart,
    ImagePart,
    ModelError,
    ReasoningPart,
    TextDelta,
    ToolError,
    Usage,
)
from agentloop.models import Anthropic, Bedrock, Gemini, OpenAIChat, OpenAIResponses, Retry, Vertex
from agentloop.testing import Call, Finish, Wait, open_model_server

MODELS = {
    "chat": (OpenAIChat, "m", {}),
    "responses": (OpenAIResponses, "m", {}),
    "anthropic": (Anthropic, "claude-sonnet-4-5", {}),
    "gemini": (Gemini, "gemini-3-flash", {}),
    "bedrock": (Bedrock, "us.anthropic.claude-sonnet-4-5-20250929-v1:0", {}),
    "vertex-claude": (Vertex, "claude-sonnet-4-5@20250929", {"project": "p"}),
    "vertex-gemini": (Vertex, "gemini-3-flash", {"project": "p"}),
}
pytestmark = pytest.mark.parametrize("format", MODELS)


def model_for(server, format, **options):
    model_class, name, own = MODELS[format]
    retry = Retry(attempts=1)
    return model_class(name, base_url=server.base_url, api_key="k", retry=retry, **own, **options)


async def double(n: int) -> int:
    """Twice n."""
    if n < 0:
        raise ToolError("Too small.")
    return n * 2


async def test_a_turn_crosses_the_wire_and_comes_back(format):
    """The second request holds the first reply and its results, on the same connection."""
    prompt = [
        "look",
        ImagePart(b"\x89PNG\xff\xfe", "image/png"),
        FilePart(b"%PDF-", "application/pdf"),
    ]
    calls = Call("double", {"n": 4}), Call("double", {"n": -1}, id="mine")
    first = [ReasoningPart("hm", signature="c2ln"), "Let ", "me.", *calls]
    async with open_model_server(first, ["Eig", "ht."]) as server:
        agent = Agent(model_for(server, format), tools=[double], instructions="Be brief.")
        result = await agent.run(prompt)
    assert (result.text, server.connections) == ("Eight.", 1)
    assert result.usage.input_tokens > 0 < result.usage.output_tokens
    request = server.requests[1]
    [tool] = request.tools
    assert (request.instructions, tool.name, tool.description) == (
        "Be brief.",
        "double",
        "Twice n.",
    )
    assert tool.schema["properties"]["n"]["type"] == "integer"
    asked, reply, doubled, refused = request.messages
    assert asked.text == "look"
    assert [(x.data, x.media_type) for x in asked.content[1:]] == [
        (x.data, x.media_type) for x in prompt[1:]
    ]
    assert (reply.text, [call.arguments["n"] for call in reply.calls]) == ("Let me.", [4, -1])
    assert doubled == result.messages[2]
    assert (refused.call_id, refused.name) == ("mine", "double")
    assert refused.status == ("ok" if format in ("chat", "responses") else "error")
    assert result.messages[1].content[0].text == "hm"
    if format != "chat":
        assert reply.content[0] == ReasoningPart("hm", signature="c2ln")


async def test_tool_choice_and_output_schema_are_shown(format):
    choices = [None, "auto", "none", "required", "double"]

    @attrs.frozen
    class Answer:
        n: int

    async with open_model_server(lambda request: '{"n": 1}') as server:
        for choice in choices:
            await Agent(model_for(server, format, tool_choice=choice), tools=[double]).run("go")
        await Agent(model_for(server, format), output=Answer).run("go")
    if format == "bedrock":  # "auto" is its default, and for "none" the tools are withheld
        choices[1:3] = None, None
    assert [request.tool_choice for request in server.requests[:-1]] == choices
    if format == "vertex-claude":  # it is asked for in words
        assert '"properties":{"n"' in server.requests[-1].instructions
    else:
        assert list(server.requests[-1].output_schema["properties"]) == ["n"]


@pytest.mark.parametrize("reason", ["length", "refusal"])
async def test_usage_and_finish(reason, format):
    usage = Usage(input_tokens=9, output_tokens=5, cache_read_tokens=9, reasoning_tokens=2)
    async with open_model_server(["a", usage, "b", Finish(reason)]) as server:
        result = await Agent(model_for(server, format)).run("go")
    if format == "bedrock":
        usage = attrs.evolve(usage, reasoning_tokens=0)
    assert (result.text, result.finish_reason) == ("ab", reason)
    assert list(result.usage.by_model.values()) == [usage + Usage(requests=1)]


async def test_broken_arguments_run_no_tool(format):
    """Gemini never passes them on, and reports a malformed call instead."""
    async with open_model_server(Call("double", '{"n": 4'), "Sorry.") as server:
        agent = Agent(model_for(server, format), tools=[double])
        if "gemini" in format:
            with pytest.raises(ModelError, match="MALFORMED_FUNCTION_CALL"):
                await agent.run("go")
        else:
            assert (await agent.run("go")).messages[2].status == "error"


@pytest.mark.parametrize("before", [[], ["partial"]])
async def test_each_kind_of_error_reaches_the_client(before, format):
    """As an HTTP error when it is first, and inside the stream when it is later."""
    kinds = "auth rate_limit quota context_overflow not_found bad_request server network protocol"
    async with open_model_server(
        *([*before, ModelError("No.", kind=k)] for k in kinds.split())
    ) as server:
        for kind in kinds.split():
            with pytest.raises(ModelError) as caught:
                await Agent(model_for(server, format)).run("go")
            assert (caught.value.kind, caught.value.result.text) == (kind, "".join(before))


async def test_a_stop_during_a_wait_ends_the_connection(format):
    async with open_model_server(["a", Wait(math.inf)]) as server:
        async with Agent(model_for(server, format)).open_turn("go") as turn:
            async for event in turn:
                if isinstance(event, TextDelta):
                    turn.stop()
        with trio.fail_after(10):
            await server.wait_disconnected()
    assert turn.result.text == "a"


async def test_a_body_of_the_wrong_shape_gets_400(format):
    """Whichever field holds the wrong thing, the server answers and lives."""
    sent = []

    async def keep(request):
        sent.append(request)

    async with (
        open_model_server(lambda request: "Hi.") as server,
        httpx.AsyncClient(trust_env=False, verify=False, event_hooks={"request": [keep]}) as client,
    ):
        await Agent(model_for(server, format, client=client), tools=[double]).run("go")
        base = {"model": "m", "stream": True}
        wrong = [7, [7], [{}], [{"role": "user", "content": [{}], "parts": [{}]}], []]
        for body in (
            [],
            base,
            *(base | dict.fromkeys(("messages", "input", "contents"), x) for x in wrong),
        ):
            response = await client.post(sent[0].url, json=body)
            assert (response.status_code, "cannot be read" in response.text) == (400, True)
