"""Hosted search, apart from any one wire format: asking for it, its events and its sources."""

import math

import attrs
import pytest
import trio

from agentloop import (
    Agent,
    AssistantMessage,
    Citation,
    ConfigError,
    GuardError,
    HostedToolCalled,
    Limits,
    ModelError,
    PayloadTooLargeError,
    StepFinished,
    TextDelta,
    TextPart,
    dump_event,
    dump_messages,
    load_event,
    load_messages,
    open_scheduler,
)
from agentloop._threads.callers import Caller, Thread
from agentloop.hooks import Guard
from agentloop.models import (
    Anthropic,
    Bedrock,
    Fallback,
    Gemini,
    OpenAIChat,
    OpenAIResponses,
    Reply,
    Retry,
    WebSearch,
)
from agentloop.store import open_store
from agentloop.testing import Call, Cassette, CassetteError, ScriptedModel, Wait, open_model_server

URL = "https://tides.example/today"
SEARCH = HostedToolCalled(name="web_search", arguments={"query": "tides"})
CITED = TextPart("À noon.", citations=(Citation(URL, "Tides", 2, 6),))
REPLY = [SEARCH, "Marée? ", CITED]


def spans(result):
    return [(each.url, result.text[each.start : each.end]) for each in result.citations]


def queries(events):
    return [each.arguments["query"] for each in events if isinstance(each, HostedToolCalled)]


async def watch(agent, stop_at=None):
    events = []
    async with agent.open_turn("go") as turn:
        async for event in turn:
            events.append(event)
            if isinstance(event, TextDelta) and event.text == stop_at:
                turn.stop()
    return events, turn.result


async def test_searches_and_sources_are_told_and_survive_dumps():
    events, result = await watch(Agent(ScriptedModel(REPLY)))
    assert (queries(events), spans(result)) == (["tides"], [(URL, "noon")])
    assert [x.citations for x in events if isinstance(x, StepFinished)] == [result.citations]
    assert [load_event(dump_event(each)) for each in events] == events
    loaded = load_messages(dump_messages(result.messages))
    assert loaded == result.messages
    assert [(x.name, x.arguments) for x in loaded[-1].hosted_calls] == [
        ("web_search", {"query": "tides"})
    ]


def test_text_without_sources_is_stored_and_named_as_it_was_released():
    dump = dump_messages([AssistantMessage("Hi")])
    assert "citations" not in dump
    assert "hosted_calls" not in dump
    thread = Thread(Caller("ann"), "t")
    assert thread.message_turn_id("m", [TextPart("Hi")]) == "ef13f254b7385ab64fd9f8b4f2c618dd"
    assert thread.turn_id("edit", "r", "m", [TextPart("Hi")]) == "a4aabbc4f0fc95d1ebadebb120eef36b"


async def test_only_the_agent_that_lists_it_searches():
    inner, outer = ScriptedModel("Noon."), ScriptedModel(Call("ask", {"prompt": "?"}), "Noon.")
    helper = Agent(inner, name="ask", description="Asks.")
    await Agent(outer, tools=[WebSearch(), helper.as_tool()]).replace(instructions="Hi").run("go")
    assert [each.web_search for each in outer.requests + inner.requests] == [True, True, False]
    assert [tool.name for tool in outer.requests[0].tools] == ["ask"]


@pytest.mark.parametrize("kind", [OpenAIChat, Bedrock])
async def test_a_model_with_no_search_is_refused(kind, tmp_path):
    model = kind("m", base_url="http://127.0.0.1:1")
    for each in model, Fallback(ScriptedModel("Hi"), model), Cassette(tmp_path / "c.json", model):
        with pytest.raises(ConfigError, match="no web search"):
            Agent(each, tools=[WebSearch()])

    class Wrapper:
        name, respond = "wrapper", model.respond

    with pytest.raises(ConfigError, match="no web search"):
        await Agent(Wrapper(), tools=[WebSearch()]).run("go")


def test_odd_sources_are_dropped_or_fitted():
    reply = Reply()
    draft = reply.start("text")
    for source in ("javascript:x()",), (None,), (URL, None, None, "4"), (URL,), (URL, "T", -1, 99):
        draft.cite(*source)
    draft.append("noon")
    assert reply.to_message().citations == (Citation(URL), Citation(URL, "T", 0, 4))
    assert TextPart("x", citations=(Citation("data:text/html,x"),)).citations == ()


def test_sources_follow_the_answer_past_think_tags():
    reply, text = Reply(), "<think>Hm.</think>\nAt noon."
    reply.expect_think_tags()
    reply.add_text_part(
        TextPart(text, citations=(Citation(URL, "", text.index("noon"), len(text) - 1),))
    )
    assert spans(reply.to_message()) == spans(reply.to_partial_message("")) == [(URL, "noon")]


@pytest.mark.parametrize("item", [SEARCH, TextPart("", citations=(Citation(URL * 20),))])
async def test_both_count_toward_the_cap(item):
    agent = Agent(ScriptedModel([item] * 8), limits=Limits(max_response_bytes=2000))
    with pytest.raises(PayloadTooLargeError):
        await agent.run("go")


async def test_a_stopped_reply_keeps_its_sources():
    _, result = await watch(Agent(ScriptedModel([*REPLY, Wait(math.inf)])), stop_at=CITED.text)
    assert (result.status, spans(result)) == ("stopped", [(URL, "noon")])


async def test_a_guard_lets_through_only_the_searches_of_the_reply_that_passed():
    async def passes(ctx, message):
        return None

    async def redacts(ctx, message):
        return attrs.evolve(message, content=["No. ", CITED])

    def guarded(check):
        failed = [attrs.evolve(SEARCH, arguments={"query": "x"}), ModelError("x", kind="server")]
        model = ScriptedModel(failed, REPLY, retry=Retry(initial_delay=0.001))
        return Agent(model, hooks=[Guard(reply=check)])

    events, result = await watch(guarded(passes))
    assert (queries(events), spans(result)) == (["tides"], [(URL, "noon")])
    events, result = await watch(guarded(redacts))
    assert (queries(events), spans(result)) == ([], [(URL, "noon")])
    assert result.messages[-1].hosted_calls == ()


@pytest.mark.parametrize("kind", ["prompt", "reply"])
async def test_a_refusal_hides_the_search(kind):
    async def refuses(ctx, message):
        await trio.sleep(0.01)
        raise GuardError("No.")

    events = []
    agent = Agent(ScriptedModel(REPLY), hooks=[Guard(**{kind: refuses})])
    with pytest.raises(GuardError):
        async with agent.open_turn("go") as turn:
            async for event in turn:
                events.append(event)
    assert events
    assert queries(events) == []


async def test_a_cassette_replays_both_and_tells_requests_apart(tmp_path):
    path = tmp_path / "c.json"
    for model in ScriptedModel(REPLY, "Yes."), None:
        agent = Agent(Cassette(path, model), tools=[WebSearch()])
        events, result = await watch(agent)
        assert (queries(events), spans(result)) == (["tides"], [(URL, "noon")])
        assert len(result.messages[-1].hosted_calls) == 1
        assert (await agent.run("Sure?", history=result.messages)).output == "Yes."
    with pytest.raises(CassetteError, match="web_search"):
        await Agent(Cassette(path)).run("go")


async def test_a_cassette_holds_no_key_from_a_query_or_a_source(tmp_path, monkeypatch):
    path, key = tmp_path / "c.json", "sk-0123456789abcdef"
    monkeypatch.setenv("TIDES_API_KEY", key)
    part = TextPart("Noon.", citations=(Citation(f"{URL}?key={key}", key),))
    model = ScriptedModel([attrs.evolve(SEARCH, arguments={"query": key}), part])
    await Agent(Cassette(path, model)).run("go")
    assert key not in path.read_text()
    events, result = await watch(Agent(Cassette(path)))
    assert len(queries(events)) == len(result.citations) == 1


@pytest.mark.parametrize("kind", [OpenAIResponses, Anthropic, Gemini, OpenAIChat])
async def test_the_model_server_plays_both(kind):
    searches = kind is not OpenAIChat
    async with open_model_server(REPLY if searches else REPLY[1:], "Yes.") as server:
        model = kind("m", base_url=server.base_url, api_key="key")
        agent = Agent(model, tools=[WebSearch()] * searches)
        events, result = await watch(agent)
        assert (await agent.run("Sure?", history=result.messages)).output == "Yes."
    assert spans(result) == [(URL, "noon")]
    assert ["tides" in str(x.arguments) for x in events if isinstance(x, HostedToolCalled)] == [
        True
    ] * searches
    assert server.requests[0].web_search is searches


async def test_a_store_keeps_both(tmp_path):
    async with open_store(tmp_path / "s.db") as store, open_scheduler(store=store) as scheduler:
        handle = await scheduler.start_turn(Agent(ScriptedModel(REPLY)), "go", conversation_id="c")
        result = await handle.wait()
        reply = (await store.read_messages("c"))[-1].message
    assert spans(reply) == spans(result) == [(URL, "noon")]
    assert len(reply.hosted_calls) == 1
