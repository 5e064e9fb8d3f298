"""What is particular to the Responses format: its requests, and what goes back in them."""

import json
import re

import pytest
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from agentloop import (
    AssistantMessage,
    FilePart,
    ImagePart,
    PayloadTooLargeError,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
    dump_messages,
    load_messages,
    tool,
)
from agentloop._wire.format import Settings
from agentloop._wire.history_cache import HistoryCache
from agentloop._wire.responses import encode
from agentloop.models import Request, ToolSpec
from tests.wire.harness import cases, play, read, sse
from tests.wire.sdk_types import validate

THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
CALL = {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "f", "arguments": "{}"}
SEARCH = {
    "type": "web_search_call",
    "id": "ws_1",
    "status": "completed",
    "action": {"type": "search", "query": "tides"},
}
SAID = {
    "type": "message",
    "id": "msg_1",
    "role": "assistant",
    "phase": "commentary",
    "status": "completed",
    "content": [{"type": "output_text", "text": "Looking.", "annotations": []}],
}
PLAIN = {"type": "message", "role": "assistant", "phase": "commentary", "content": "Looking."}
CLOSED = {"type": "object", "properties": {}, "additionalProperties": False}


def event(name, **fields):
    return {"type": f"response.{name}", **fields}


def stream(*items, ending="completed", **response):
    done = [event("output_item.done", item=item, output_index=i) for i, item in enumerate(items)]
    return sse(*done, event(ending, response={"output": items, **response}))


def message_of(body):
    reply, error = read([body], format="responses")
    assert error is None
    reply.origin = "here"
    return reply.to_message()


def body_for(request, **settings):
    settings = {"model": "m", "vendor": "openai", "origin": "here", **settings}
    body = json.loads(encode(request, Settings(**settings), HistoryCache()))
    validate(ResponseCreateParamsStreaming, body)
    return body


def replayed(message, **settings):
    results = [ToolResultMessage(call.id, call.name, "ok") for call in message.calls]
    history = load_messages(dump_messages([UserMessage("go"), message, *results]))
    items = body_for(Request(messages=history), **settings)["input"]
    return items[1 : len(items) - len(results)]


@pytest.mark.parametrize("row", cases("recorded", "quirks", formats=["responses"]))
def test_traffic_goes_back_with_its_signatures(row):
    """A stored reply makes a valid request with each signature unchanged, and none for others."""
    if row["error"]:
        assert read([row["body"]], format="responses")[1] is not None
        return
    lines = re.findall(rb"(?m)^data: ?(\{.*output_item\.done.*\})\s*$", row["body"])
    done = [json.loads(line)["item"] for line in lines]
    sealed = [item["encrypted_content"] for item in done if item.get("encrypted_content")]
    message = message_of(row["body"])
    for vendor in ("openai", ""):
        items = replayed(message, vendor=vendor)
        assert [i["encrypted_content"] for i in items if "encrypted_content" in i] == sealed
        assert items[-1]["type"] != "reasoning"
    for item in replayed(message, origin="elsewhere"):
        assert item["type"] in ("message", "function_call")
        assert not item.keys() & {"id", "phase"}


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([THOUGHT, SEARCH, SAID, CALL], [THOUGHT, SEARCH, SAID, CALL]),
        ([THOUGHT], []),
        ([THOUGHT, SAID, {**THOUGHT, "id": "rs_2"}], [THOUGHT, SAID]),
        ([{**THOUGHT, "encrypted_content": None}, SEARCH, SAID], [PLAIN]),
        ([THOUGHT, {**SAID, "content": []}], []),
        ([THOUGHT, {"type": "custom_tool_call", "id": "x", "call_id": "y"}, SAID], [PLAIN]),
    ],
)
def test_reasoning_and_its_follower_go_together(items, expected):
    """No reasoning goes without what followed it, and no id without its reasoning."""
    assert replayed(message_of(stream(*items))) == expected


async def test_a_failed_reply_goes_back_as_plain_text():
    """Reasoning is not replayed once the item after it has lost its id."""
    cut = sse(event("output_item.done", item=THOUGHT), event("output_text.delta", delta="Half"))
    history = (await play([cut], format="responses")).result.messages
    items = (await play(format="responses", history=history)).requests[0]["input"]
    assert [item["content"] for item in items] == ["go", "Half", "go"]


async def test_each_request_begins_as_the_last_did():
    """Parallel calls are answered in order, after an unchanged prefix."""

    async def f():
        """Do it."""
        return "ok"

    other = {**CALL, "id": "fc_2", "call_id": "c2"}
    played = await play([stream(THOUGHT, CALL, other)], format="responses", tools=[tool(f)])
    first, second = played.requests
    assert json.dumps({**second, "input": second["input"][:1]}) == json.dumps(first)
    assert second["input"][1:4] == [THOUGHT, CALL, other]
    assert [item["call_id"] for item in second["input"][4:]] == ["c1", "c2"]
    assert (first["store"], first["include"]) == (False, ["reasoning.encrypted_content"])


def test_settings():
    """Each setting reaches its field, and `extra_body` adds to ours or removes them."""
    tools = [ToolSpec(name="f", description="", schema=CLOSED)]
    body = body_for(
        Request(messages=[UserMessage("go")], instructions="Hi", tools=tools, output_schema=CLOSED),
        max_tokens=20,
        temperature=0,
        reasoning_effort="low",
        tool_choice="f",
        extra_body={"reasoning": {"summary": "auto"}, "store": None},
    )
    assert (body["instructions"], body["max_output_tokens"], body["temperature"]) == ("Hi", 20, 0)
    assert body["reasoning"] == {"effort": "low", "summary": "auto"}
    assert body["tool_choice"] == {"type": "function", "name": "f"}
    assert body["text"]["format"]["schema"] == CLOSED
    assert "store" not in body


@pytest.mark.parametrize(
    ("field", "required", "strict"),
    [
        ({"type": "string"}, ["a"], True),
        ({"type": "array", "items": CLOSED}, ["a"], True),
        ({"type": "string"}, [], False),
        ({"type": "object"}, ["a"], False),
        ({"type": "array"}, ["a"], False),
        ({"oneOf": [CLOSED]}, ["a"], False),
        ({}, ["a"], False),
    ],
)
def test_strict_only_where_the_schema_allows(field, required, strict):
    """An optional argument, an open object or an unknown keyword turns strict mode off."""
    schema = {**CLOSED, "properties": {"a": field}, "required": required}
    request = Request(messages=[], tools=[ToolSpec(name="f", description="", schema=schema)])
    assert body_for(request)["tools"][0]["strict"] is strict


def test_media():
    """Images and PDFs go in prompts and results."""
    parts = ["see", ImagePart(b"i", "image/png"), FilePart(b"p", "application/pdf")]
    call = AssistantMessage([ToolCall("c", "f")])
    history = [UserMessage(parts), call, ToolResultMessage("c", "f", parts)]
    prompt, _, result = body_for(Request(messages=history))["input"]
    assert prompt["content"] == result["output"]
    assert result["output"][1]["image_url"] == "data:image/png;base64,aQ=="
    assert result["output"][2]["file_data"] == "data:application/pdf;base64,cA=="


def test_a_reply_may_come_whole():
    """A JSON body, or only the last event, reads as the stream does."""
    usage = {
        "input_tokens": 9,
        "output_tokens": 5,
        "input_tokens_details": {"cached_tokens": 4},
        "output_tokens_details": {"reasoning_tokens": 3},
    }
    response = {"status": "completed", "output": [THOUGHT, SAID, CALL], "usage": usage}
    for body in (json.dumps(response).encode(), sse(event("completed", response=response))):
        assert message_of(body) == message_of(stream(THOUGHT, SAID, CALL))
        assert read([body], format="responses")[0].usage == Usage(
            input_tokens=9, output_tokens=5, cache_read_tokens=4, reasoning_tokens=3
        )


@pytest.mark.parametrize("keys", [["item_id"], ["output_index"], ["item_id", "output_index"]])
def test_interleaved_calls(keys):
    """Deltas find their call by its id or by its index."""
    calls = [{**CALL, "id": f"fc_{i}", "call_id": f"c{i}", "arguments": ""} for i in (0, 1)]
    events = [event("output_item.added", item=c, output_index=i) for i, c in enumerate(calls)]
    for i, text in [(0, '{"a":'), (1, '{"b":'), (0, "0}"), (1, "1}")]:
        where = {"item_id": f"fc_{i}", "output_index": i}
        given = {key: where[key] for key in keys}
        events.append(event("function_call_arguments.delta", delta=text, **given))
    message = message_of(sse(*events, event("completed")))
    assert [call.arguments for call in message.calls] == [{"a": 0}, {"b": 1}]


def test_summaries_are_paragraphs():
    """The parts of a summary do not run together."""
    deltas = [event("reasoning_summary_text.delta", delta="a", summary_index=i) for i in (0, 0, 1)]
    assert message_of(sse(*deltas, event("completed"))).content[0].text == "aa\n\na"


def test_endings():
    """A cut and a refusal say so, and no other ending passes for success."""

    def incomplete(reason):
        return stream(SAID, ending="incomplete", incomplete_details={"reason": reason})

    assert message_of(incomplete("max_output_tokens")).finish_reason == "length"
    assert message_of(incomplete("content_filter")).finish_reason == "refusal"
    refusal = message_of(stream({**SAID, "content": [{"type": "refusal", "refusal": "No."}]}))
    assert (refusal.finish_reason, refusal.text) == ("refusal", "No.")
    for body, kind in [
        (incomplete("novel"), "protocol"),
        (stream(SAID, status="queued"), "protocol"),
        (stream(ending="failed", error={"code": "rate_limit_exceeded"}), "rate_limit"),
        (sse({"type": "error", "code": "insufficient_quota"}), "quota"),
        (sse(event("output_text.delta", delta="a")) + b"data: [DONE]\n\n", "network"),
    ]:
        assert read([body], format="responses")[1].kind == kind


@pytest.mark.parametrize(
    ("name", "item", "field"),
    [
        ("done", THOUGHT, "encrypted_content"),
        ("done", SEARCH, "status"),
        ("added", SAID, "id"),
        ("added", CALL, "arguments"),
    ],
)
def test_all_that_is_kept_counts(name, item, field):
    """Signatures, unmodelled items, ids and held arguments reach the cap."""
    pieces = (
        sse(event(f"output_item.{name}", item={**item, "id": str(i), field: "x" * 50_000}))
        for i in range(30)
    )
    with pytest.raises(PayloadTooLargeError):
        read(pieces, format="responses", max_bytes=2**20)
