"""Anthropic's Messages format: what is read from it, and what is sent to it."""

import dataclasses
import itertools
import json
import re

import pytest
from anthropic.types.beta import message_create_params as beta
from anthropic.types.message_create_params import MessageCreateParamsStreaming

from agentloop import (
    AssistantMessage,
    ConfigError,
    FilePart,
    HostedToolCalled,
    ImagePart,
    PayloadTooLargeError,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from agentloop._wire.anthropic import encode
from agentloop._wire.format import Settings
from agentloop._wire.history_cache import HistoryCache
from agentloop.models import Anthropic, Request, WebSearch
from tests.wire.harness import cases, play, read, sse
from tests.wire.sdk_types import validate

SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
TEXT = {"type": "text", "text": "Looking. "}
THINKING = {"type": "thinking", "thinking": "", "signature": ""}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "look", "input": {}}


def block(start, *deltas, closed=True):
    events = [{"type": "content_block_start", "index": 0, "content_block": start}]
    events += [{"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas]
    return sse(*events, *[{"type": "content_block_stop", "index": 0}] * closed)


def ending(reason, **usage):
    return sse({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage})


def signed(signature):
    return {"type": "signature_delta", "signature": signature}


def typed(text):
    return {"type": "input_json_delta", "partial_json": text}


async def look():
    return [ImagePart(b"png", "image/png"), FilePart(b"%PDF", "application/pdf", name="a.pdf")]


async def run(pieces=None, sdk_type=MessageCreateParamsStreaming, **options):
    played = await play(pieces, format="anthropic", **options)
    for body in played.requests:
        validate(sdk_type, body)
        for message, role in zip(body["messages"], itertools.cycle(["user", "assistant"])):
            assert message["role"] == role
            assert message["content"]
            assert all(part.get("text", "x").strip() for part in message["content"])
    return played


def replayed(played):
    return played.requests[-1]["messages"][1]["content"]


@pytest.mark.parametrize("row", cases("recorded", formats=["anthropic"]))
async def test_recorded_reply_goes_back_intact(row):
    """Signatures, calls, citations and server blocks all return, in a request the SDK allows."""
    # Server blocks go back as they came, and the SDK's types lack this field of one.
    body = row["body"].replace(b',"abort_reason":null', b"")
    first = await play([body], format="anthropic")
    again = await run(history=first.result.messages, sdk_type=beta.MessageCreateParamsStreaming)
    events = [json.loads(line) for line in re.findall(rb"(?m)^data: ?(\{.*)$", row["body"])]
    starts = [event["content_block"] for event in events if "content_block" in event]
    # Some recordings hold only half of a server tool's pair, which cannot follow a new prompt.
    ids = {part["id"] for part in starts if part["type"] == "server_tool_use"}
    ids |= {part["id"] for part in starts if part["type"] == "mcp_tool_use"}
    halves = ids ^ {part["tool_use_id"] for part in starts if "tool_use_id" in part}
    starts = [part for part in starts if part.get("id", part.get("tool_use_id")) not in halves]
    deltas = [event["delta"] for event in events if "delta" in event]
    sent = replayed(again)
    for field in ("signature", "thinking", "data"):
        wanted = "".join(
            part.get(field) or ""
            for event in events
            for part in (event.get("content_block", {}), event.get("delta", {}))
        )
        assert "".join(part.get(field, "") for part in sent) == wanted
    assert [part["type"] for part in sent if part["type"] != "text"] == [
        part["type"] for part in starts if part["type"] != "text"
    ]
    cited = [delta["citation"]["cited_text"] for delta in deltas if "citation" in delta]
    assert [one["cited_text"] for part in sent for one in part.get("citations", ())] == cited


async def test_a_step_goes_back_with_its_results_and_the_same_prefix():
    """Empty signed thinking is replayed, results carry media, and caching moves no mark."""
    calls = block(CALL) + block({**CALL, "name": "missing"})
    body = block(THINKING, signed("a"), signed("b")) + calls + ending("tool_use")
    played = await run([body], tools=[look], instructions="Hi.", options={"cache": "1h"})
    first, second = played.requests
    assert {**second, "messages": second["messages"][:1]} == first
    assert first["cache_control"] == first["system"][0]["cache_control"]
    assert first["cache_control"]["ttl"] == "1h"
    thinking, *uses = replayed(played)
    assert thinking == {**THINKING, "signature": "ab"}
    good, bad = second["messages"][2]["content"]
    assert uses[0]["id"] == good["tool_use_id"] != bad["tool_use_id"] == uses[1]["id"]
    assert [part["type"] for part in good["content"]] == ["image", "document"]
    assert (good.get("is_error"), bad["is_error"]) == (None, True)


async def test_unclosed_thinking_is_not_replayed():
    """A signature may be only half there until its block closes."""
    first = await run([block(TEXT) + block(THINKING, signed("a"), closed=False)])
    assert replayed(await run(history=first.result.messages)) == [TEXT]


async def test_a_paused_server_tool_is_sent_only_while_it_can_finish():
    """It goes back with its input to resume, but never alone after a prompt, nor elsewhere."""
    body = block(TEXT) + block(SEARCH, typed('{"query"'), typed(':"x"}')) + ending("pause_turn")
    played = await run([body])
    assert replayed(played) == [TEXT, {**SEARCH, "input": {"query": "x"}}]
    assert played.result.text == "Looking. Done."
    paused = played.result.messages[:2]
    assert replayed(await run(history=paused)) == [TEXT]
    whole = (await run([block(SEARCH) + block(FOUND) + block(TEXT) + ending("end_turn")])).result
    assert replayed(await run(history=whole.messages)) == [SEARCH, FOUND, TEXT]
    elsewhere = await run(history=whole.messages, options={"base_url": "http://localhost:2"})
    assert replayed(elsewhere) == [TEXT]


PAGE = {"url": "https://tides.example/", "title": "Tides"}
HIT = {**FOUND, "content": [{"type": "web_search_result", **PAGE, "encrypted_content": "c"}]}
CITATION = {"type": "web_search_result_location", **PAGE, "cited_text": "", "encrypted_index": "i"}
CITED = {"type": "text", "text": "At 12°. ", "citations": [CITATION]}


async def test_a_paused_search_keeps_its_answer_and_sources():
    """Each search is told once, and a source goes back for as long as its search does."""
    body = block(TEXT) + block(SEARCH, typed('{"query":"x"}')) + block(HIT) + block(CITED)
    played = await run([body + ending("pause_turn")], tools=[WebSearch()])
    result = played.result
    assert played.requests[0]["tools"] == [{"type": "web_search_20250305", "name": "web_search"}]
    told = [(x.name, x.arguments) for x in played.events if isinstance(x, HostedToolCalled)]
    assert told == [("web_search", {"query": "x"})]
    assert result.output == result.text == "Looking. At 12°. Done."
    sources = [(x.url, x.title, result.text[x.start : x.end]) for x in result.citations]
    assert sources == [(*PAGE.values(), "At 12°. ")]
    later = await run([block(CITED) + ending("end_turn")], history=result.messages)
    assert later.result.text == "At 12°. "
    whole = await run(history=later.result.messages)
    assert whole.requests[0]["messages"][3]["content"] == [CITED]
    trimmed = await run(history=later.result.messages[-2:])
    assert replayed(trimmed) == [{"type": "text", "text": "At 12°. "}]


async def test_a_typed_answer_may_follow_a_pause():
    """What was said before the search does not spoil it."""
    paused = (await run([block(TEXT) + block(SEARCH) + ending("pause_turn")])).result.messages[:2]
    rest = block(FOUND) + block({**TEXT, "text": '{"grams": 40}'}) + ending("end_turn")
    parcel = dataclasses.make_dataclass("Parcel", [("grams", int)])
    played = await run([rest], prompt=None, history=paused, output=parcel)
    assert (played.result.output, len(played.requests)) == (parcel(40), 1)


async def test_search_is_declared_once():
    """The API refuses two tools of one name."""
    own = {"type": "web_search_20250305", "name": "web_search", "max_uses": 1}
    played = await run(tools=[WebSearch()], options={"extra_body": {"tools": [own]}})
    assert played.requests[0]["tools"] == [own]

    async def web_search(): ...

    played = await run(tools=[WebSearch(), web_search])
    assert (played.requests, type(played.result.error)) == ([], ConfigError)


async def test_a_failed_search_goes_back_and_a_cut_one_does_not():
    """The first is a whole pair, and the second never ran."""
    error = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
    failed = {**FOUND, "content": error}
    cut = block({**SEARCH, "id": "srvtoolu_2"}, typed('{"que'))
    first = await run([block(SEARCH) + block(failed) + cut + ending("max_tokens")])
    assert sum(isinstance(event, HostedToolCalled) for event in first.events) == 1
    assert replayed(await run(history=first.result.messages)) == [SEARCH, failed]


async def test_a_refusal_says_why():
    """Its details are in the history, and are not sent back."""
    details = {"type": "refusal", "category": "cyber", "explanation": "Declined."}
    delta = {"stop_reason": "refusal", "stop_details": details}
    result = (await run([sse({"type": "message_delta", "delta": delta})])).result
    assert (result.text, result.finish_reason) == ("Declined.", "refusal")
    assert result.messages[-1].content[-1].provider_data == {"stop_details": details}
    assert replayed(await run(history=result.messages)) == [{**TEXT, "text": "Declined."}]


async def test_a_model_that_declined_leaves_only_its_text():
    """After the server's own fallback, its calls are not run and its thinking is not sent."""
    handover = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}
    body = block(THINKING, signed("a")) + block(TEXT) + block(CALL) + block(handover) + block(TEXT)
    first = await run([body + ending("end_turn")], tools=[look])
    assert (len(first.requests), first.result.finish_reason) == (1, "stop")
    again = await run(history=first.result.messages, sdk_type=beta.MessageCreateParamsStreaming)
    assert replayed(again) == [TEXT, handover, TEXT]


async def test_the_model_that_takes_over_reopens_no_call():
    """Its call would be streamed as more of the one that was taken back."""
    handover = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}
    body = block(CALL) + block(handover) + block(CALL) + ending("tool_use")
    played = await run([body], beta.MessageCreateParamsStreaming, tools=[look])
    [call] = played.result.messages[1].calls
    assert call.id != CALL["id"]


async def test_paused_work_goes_on_in_its_container():
    """Even if `extra_body` names the container's skills."""
    delta = {"stop_reason": "pause_turn", "container": {"id": "box"}}
    body = block(SEARCH) + sse({"type": "message_delta", "delta": delta})
    options = {"extra_body": {"container": {"skills": []}}}
    played = await run([body], beta.MessageCreateParamsStreaming, options=options)
    assert played.requests[1]["container"] == {"skills": [], "id": "box"}


async def test_a_server_tool_may_finish_after_our_calls():
    """Its use waits beside our results, and stays once the next reply has its result."""
    played = await run([block(CALL) + block(SEARCH) + ending("tool_use")], tools=[look])
    assert replayed(played) == [CALL, SEARCH]
    rest = [block(FOUND) + block(TEXT) + ending("end_turn")]
    finished = await run(rest, prompt=None, history=played.result.messages[:3])
    later = await run(history=finished.result.messages)
    assert replayed(later) == [CALL, SEARCH]
    assert later.requests[0]["messages"][3]["content"] == [FOUND, TEXT]


async def test_a_foreign_history_is_made_legal():
    """It gains a first user message and legal ids, and results come before the prompt."""
    history = [AssistantMessage([ToolCall("a:0", "look")]), ToolResultMessage("a:0", "look", "")]
    played = await run(history=history)
    result, prompt = played.requests[0]["messages"][2]["content"]
    assert replayed(played)[0]["id"] == result["tool_use_id"]
    assert (result["tool_use_id"].isalnum(), prompt["text"]) == (True, "go")


async def test_bad_input_names_its_remedy():
    """Media that the API cannot take and an unknown cache lifetime are refused unsent."""
    played = await run(prompt=FilePart(b"x", "audio/wav"))
    assert (played.requests, played.result.error.kind) == ([], "bad_request")
    with pytest.raises(ConfigError, match="cache="):
        Anthropic("m", cache="1d")


async def test_settings():
    """Provider tools add to ours, and thinking waits until a forced call has been made."""
    extra = {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    options = {"reasoning_effort": "high", "tool_choice": "required", "extra_body": extra}
    played = await run([block(CALL) + ending("tool_use")], tools=[look], options=options)
    first, second = played.requests
    assert [tool["name"] for tool in first["tools"]] == ["look", "web_search"]
    assert (first["tool_choice"], first.get("thinking")) == ({"type": "any"}, None)
    assert second["thinking"] == {"type": "adaptive"}
    assert second["output_config"] == {"effort": "high"}
    assert "cache_control" not in second


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("claude-haiku-4-5-20251001", "enabled"),
        ("claude-sonnet-4-20250514", "enabled"),
        ("claude-opus-4-6", "adaptive"),
        ("claude-sonnet-5", "adaptive"),
    ],
)
def test_older_models_think_on_a_budget(name, kind):
    """Models up to 4.5 refuse adaptive thinking."""
    settings = Settings(model=name, reasoning_effort="max")
    body = json.loads(encode(Request(messages=[UserMessage("go")]), settings, HistoryCache()))
    validate(MessageCreateParamsStreaming, body)
    assert body["thinking"]["type"] == kind
    assert body["thinking"].get("budget_tokens", 0) < body["max_tokens"]


def encoded(request=None, **settings):
    request = Request(messages=[UserMessage("go")], **(request or {}))
    return json.loads(encode(request, Settings(**settings), HistoryCache()))


@pytest.mark.parametrize(
    ("model", "effort", "extra", "kept"),
    [
        ("claude-sonnet-4-5", None, {}, "temperature top_k top_p"),
        ("claude-sonnet-4-6", "none", {}, "temperature top_k top_p"),
        ("claude-sonnet-4-5", "low", {}, ""),
        ("claude-sonnet-4-6", "low", {"top_p": 0.95}, "top_p"),
        ("claude-sonnet-4-6", None, {"thinking": {"type": "adaptive"}}, ""),
        ("claude-opus-4-7", None, {"top_p": 0.95}, ""),
        ("claude-mythos-preview", None, {}, ""),
        ("qwen3", "low", {}, "temperature top_k top_p"),
    ],
)
def test_sampling_options_go_only_where_they_are_taken(model, effort, extra, kept):
    """Claude refuses them while it thinks, and from 4.7 on always."""
    extra = {"top_k": 5, "top_p": 0.5, **extra}
    body = encoded(model=model, reasoning_effort=effort, temperature=0, extra_body=extra)
    assert body.keys() & {"temperature", "top_k", "top_p"} == set(kept.split())


@pytest.mark.parametrize(("version", "thinks"), [("4-5", False), ("4-6", True)])
def test_only_a_budget_excludes_a_forced_call(version, thinks):
    """Adaptive thinking stays on."""
    body = encoded(model=f"claude-opus-{version}", reasoning_effort="high", tool_choice="required")
    assert ("thinking" in body) == thinks


@pytest.mark.parametrize(
    ("vendor", "searches", "is_native"),
    [("anthropic", False, True), ("anthropic", True, False), ("vertex", False, False)],
)
def test_a_schema_is_asked_for_in_words_where_a_format_may_fail(vendor, searches, is_native):
    """Vertex AI's default policy forbids one, and citations exclude one."""
    schema = {"type": "object", "properties": {"grams": {"type": "integer"}}}
    request = {"output_schema": schema, "web_search": searches}
    body = encoded(request, model="claude-sonnet-4-6", vendor=vendor)
    assert "grams" in str(body["output_config" if is_native else "system"])
    assert ("output_config" in body) == is_native


@pytest.mark.parametrize(
    ("field", "reduced"),
    [
        ({"type": "integer", "minimum": 1}, {"type": "integer", "description": '{"minimum":1}'}),
        ({"oneOf": [{"type": "null"}]}, {"anyOf": [{"type": "null"}]}),
        ({"type": "object", "additionalProperties": {"type": "string"}}, None),
        ({"$ref": "#/$defs/A"}, None),
        ({}, None),
    ],
)
def test_output_schema(field, reduced):
    """A schema is reduced, or asked for in words if reducing it would shut out good answers."""
    inner = {"type": "object", "properties": {"a": field}}
    schema = {"$ref": "#/$defs/A", "$defs": {"A": inner}}
    request = Request(messages=[UserMessage("go")], output_schema=schema)
    body = json.loads(encode(request, Settings(model="m"), HistoryCache()))
    validate(MessageCreateParamsStreaming, body)
    if reduced is None:
        assert "output_config" not in body
        assert json.loads(body["system"][0]["text"].splitlines()[-1]) == schema
    else:
        closed = {**inner, "properties": {"a": reduced}, "additionalProperties": False}
        assert body["output_config"]["format"]["schema"] == closed


def test_usage_unknown_events_and_unknown_endings():
    """Counts are running totals, new events are skipped, and a new ending is no success."""
    usage = {"input_tokens": 1, "cache_read_input_tokens": 2, "cache_creation_input_tokens": 4}
    start = sse({"type": "message_start", "message": {"usage": {**usage, "output_tokens": 1}}})
    start += sse({"type": "novel", "delta": "x", "index": []}) + block(TEXT, {"type": "novel"})
    reply, error = read([start, ending("end_turn", output_tokens=9)], format="anthropic")
    assert (error, reply.usage.input_tokens, reply.usage.output_tokens) == (None, 7, 9)
    assert "novel" in str(read([start, ending("novel")], format="anthropic")[1])


def test_a_plain_json_body():
    """A server that does not stream gives the same reply."""
    body = json.dumps({"content": [TEXT, {**CALL, "input": {"a": 1}}], "stop_reason": "tool_use"})
    reply, error = read([body.encode()], format="anthropic")
    message = reply.to_message()
    assert (error, message.text, message.calls[0].arguments) == (None, "Looking. ", {"a": 1})


@pytest.mark.parametrize(
    ("start", "delta"),
    [
        (THINKING, signed("x" * 999)),
        (SEARCH, typed("x" * 999)),
        (TEXT, {"type": "citations_delta", "citation": {}}),
        ({"type": "compaction"}, {"type": "compaction_delta", "content": "x" * 999}),
    ],
)
def test_all_that_is_kept_counts(start, delta):
    """An endless block of any kind reaches the cap."""
    piece = sse({"type": "content_block_delta", "index": 0, "delta": delta})
    with pytest.raises(PayloadTooLargeError):
        read([block(start, closed=False), *[piece] * 999], format="anthropic", max_bytes=2**16)
