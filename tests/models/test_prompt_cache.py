"""The provider's prompt cache, judged on the bytes that are sent."""

import itertools
import json
from contextlib import asynccontextmanager

import httpx
import pytest

from agentloop import Agent, ToolCallDelta, ToolStarted, dump_messages, load_messages, tool
from agentloop.models import Anthropic, Bedrock, Gemini, OpenAIChat, OpenAIResponses, Vertex
from agentloop.testing import Call, Cassette, open_model_server

CLAUDE = "claude-sonnet-4-6"
FORMATS = [OpenAIChat, OpenAIResponses, Anthropic, Gemini, Bedrock]
BEDROCK, VERTEX = {"region": "eu-west-1"}, {"project": "my-project"}
SEARCH = Call("search_tools", {"query": "parcel"})


@tool(deferred=True)
async def track_parcel(waybill: int = 0) -> str:
    """Find where a parcel is."""
    return f"{waybill} is in Lisbon."


async def stock() -> int:
    """Count what is left."""
    return 3


def wrapped(arguments):
    return Call("call_found_tool", f'{{"tool_name": "track_parcel", {arguments}}}')


@asynccontextmanager
async def playing(kind, *script, name=CLAUDE, **options):
    """A model that keeps its provider's URL, while its requests go to the test server."""
    bodies = []

    class ToServer(httpx.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            bodies.append(json.loads(request.content))
            request.url = httpx.URL(server.base_url).copy_with(raw_path=request.url.raw_path)
            return await super().handle_async_request(request)

    async with (
        open_model_server(*script) as server,
        httpx.AsyncClient(transport=ToServer()) as client,
    ):
        options |= {Bedrock: BEDROCK, Vertex: VERTEX}.get(kind, {})
        yield kind(name, api_key="test", client=client, **options), bodies


def unmarked(value):
    if isinstance(value, dict):
        return {key: unmarked(each) for key, each in value.items() if key != "cache_control"}
    if isinstance(value, list):
        return [unmarked(x) for x in value if not (isinstance(x, dict) and "cachePoint" in x)]
    return value


def assert_each_extends_the_last(bodies):
    for before, after in itertools.pairwise(map(unmarked, bodies)):
        (key,) = before.keys() & {"messages", "input", "contents"}
        assert before == {**after, key: after[key][: len(before[key])]}


@pytest.mark.parametrize("kind", FORMATS)
async def test_a_found_tool_keeps_its_name_and_the_prefix(kind, tmp_path):
    early, direct = Call("track_parcel", {}), Call("track_parcel", {"waybill": 8})
    script = [early, SEARCH, wrapped('"tool_arguments": {"waybill": 7}'), SEARCH, direct, "A", "B"]

    async def converse(model):
        agent = Agent(model, tools=[track_parcel, stock], instructions="Be brief.")
        async with agent.open_turn("Where is it?") as turn:
            events = [event async for event in turn]
        await agent.run("Thanks.", history=load_messages(dump_messages(turn.result.messages)))
        names = ["search_tools", "track_parcel"] * 2
        assert [x.name for x in events if isinstance(x, ToolStarted)][-4:] == names
        assert "call_found_tool" not in f"{events}{turn.result.messages}"
        call = turn.result.messages[5].calls[0]
        deltas = [x.text for x in events if isinstance(x, ToolCallDelta) and x.call_id == call.id]
        assert json.loads("".join(deltas)) == call.arguments == {"waybill": 7}

    async with playing(kind, *script) as (model, bodies):
        await converse(Cassette(tmp_path / "tape.json", model))
    await converse(Cassette(tmp_path / "tape.json"))
    assert ["waybill" in json.dumps(body) for body in bodies[:3]] == [False, False, True]
    assert "7 is in Lisbon." in json.dumps(bodies[3])
    assert json.dumps(bodies[-1]).count("Call them with") == 1
    assert_each_extends_the_last(bodies)


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ('"tool_arguments": {"waybill": 12345678901234567890123}', "12345678901234567890123 "),
        ('"tool_arguments": "{\\"waybill\\": 7}"', "7 is in"),
        ('"waybill": 7', "7 is in"),
        ('"tool_arguments": {}, "waybill": 7', None),
        ('"tool_arguments": [7]', None),
        ('"tool_arguments": {"waybill": ', None),
    ],
)
async def test_a_wrapped_call_runs_as_written_or_not_at_all(arguments, told):
    async with playing(OpenAIChat, SEARCH, wrapped(arguments), "Done.") as (model, _):
        result = (await Agent(model, tools=[track_parcel]).run("Go.")).messages[4]
    assert (result.name, result.status) == ("track_parcel", "ok" if told else "error")
    assert result.text.startswith(told or "")


async def test_wrapping_does_not_reach_a_tool_that_was_not_found():
    async with playing(OpenAIChat, wrapped('"tool_arguments": {}'), "Done.") as (model, _):
        result = (await Agent(model, tools=[track_parcel]).run("Go.")).messages[2]
    assert "no tool named 'track_parcel'" in result.text


class DropFirstRound:
    async def around_model(self, ctx, request, call_next):
        return await call_next(request.replace(messages=request.messages[4:] or request.messages))


async def test_a_tool_whose_search_was_cut_is_listed_and_stays_so():
    async with playing(OpenAIChat, SEARCH, "A", SEARCH, "B") as (model, bodies):
        agent = Agent(model, tools=[track_parcel], hooks=[DropFirstRound()])
        await agent.run("Again.", history=(await agent.run("Go.")).messages)
    assert "waybill" in json.dumps(bodies[2]["tools"])
    assert_each_extends_the_last(bodies[2:])


@pytest.mark.parametrize(
    ("kind", "options", "is_cached"),
    [
        (Anthropic, {}, True),
        (Vertex, {}, True),
        (Bedrock, {"name": f"eu.anthropic.{CLAUDE}"}, True),
        (Bedrock, {"name": "anthropic.claude-3-5-sonnet-20240620-v1:0"}, False),
        (Bedrock, {"name": "us.amazon.nova-pro-v1:0"}, False),
        (Anthropic, {"extra_body": {"cache_control": None}}, False),
        *((kind, {"cache": False}, False) for kind in (Anthropic, Bedrock, Vertex)),
        *((x, {"base_url": "https://models.example"}, False) for x in (Anthropic, Bedrock, Vertex)),
    ],
)
async def test_claude_is_cached_by_default_on_its_own_hosts(kind, options, is_cached):
    async with playing(kind, "A", "B", "C", **options) as (model, bodies):
        lone = await Agent(model).run("Go.")
        await Agent(model).run("Go on.", history=lone.messages)
        await Agent(model, tools=[stock]).run("Go.")
    assert [body != unmarked(body) for body in bodies] == [False, is_cached, is_cached]


def marks_in(body):
    """For each mark in the messages, how many blocks it covers."""
    marks, count = [], 0
    for block in (block for message in body["messages"] for block in message["content"]):
        count += "cachePoint" not in block
        if block.keys() & {"cachePoint", "cache_control"}:
            marks.append(count)
    return [*marks, count] if "cache_control" in body else marks


@pytest.mark.parametrize("kind", [Anthropic, Bedrock, Vertex])
async def test_a_mark_is_within_reach_of_the_last_requests(kind):
    script = [[Call("stock", {})] * count for count in (1, 10, 9, 40, 8)]
    async with playing(kind, *script, "Done.") as (model, bodies):
        await Agent(model, tools=[stock], instructions="Be brief.").run("Go.")
    for before, after in itertools.pairwise(map(marks_in, bodies)):
        assert any(0 <= mark - before[-1] < 20 for mark in after)
        assert len(after) <= 2  # four are allowed in all
    assert_each_extends_the_last(bodies)


@pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses])
async def test_openais_cache_key_outlasts_a_cut_and_new_instructions(kind):
    async with playing(kind, *"ABCD", name="gpt-5") as (model, bodies):
        history = ()
        for text in "I am Annika.", "Two.", "Three.", "Four.":
            agent = Agent(model, instructions=text, hooks=[DropFirstRound()])
            history = (await agent.run(text, history=history)).messages
    (key,) = {body["prompt_cache_key"] for body in bodies}
    assert "Annika" not in key
    for options in (
        {"base_url": "https://models.example"},
        {"extra_body": {"prompt_cache_key": None}},
    ):
        async with playing(kind, "A", **options) as (model, bodies):
            await Agent(model).run("Go.")
        assert "prompt_cache_key" not in bodies[0]


@pytest.mark.parametrize("write", [json.dumps, lambda x: json.dumps(json.dumps(x))])
async def test_a_wrapped_call_is_mended_and_checked_as_a_direct_one(write):
    @tool(deferred=True, needs_approval=True)
    async def label_parcel(text: str) -> None:
        """Label a parcel."""

    @tool(deferred=True, enabled=lambda ctx: False)
    async def burn_parcel() -> None:
        """Burn a parcel."""

    calls = [
        Call("call_found_tool", write({"tool_name": name, "tool_arguments": arguments}))
        for name, arguments in [("label_parcel", {"text": "a\ud83d"}), ("burn_parcel", {})]
    ]
    async with playing(OpenAIChat, SEARCH, calls) as (model, _):
        result = await Agent(model, tools=[label_parcel, burn_parcel]).run("Go.")
    assert [(x.name, x.arguments) for x in result.pending] == [
        ("label_parcel", {"text": "a\ufffd"})
    ]
    assert (result.messages[-1].name, result.messages[-1].status) == ("burn_parcel", "error")
