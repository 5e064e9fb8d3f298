"""Bedrock's ConverseStream: its frames, its replies, and requests that botocore's model accepts."""

import base64
import json

import attrs
import pytest
from botocore.eventstream import EventStreamBuffer

from agentloop import (
    AssistantMessage,
    FilePart,
    ImagePart,
    PayloadTooLargeError,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from agentloop.models._rate_limits import is_overload
from tests.wire import rules
from tests.wire.converse import call, delta, ending, frame, frames, prelude, start, stop
from tests.wire.harness import cases, play, random_pieces, read, single_bytes

CLAUDE, NOVA = "us.anthropic.claude-sonnet-4-6", "us.amazon.nova-2-lite-v1:0"
OLD_CLAUDE, LLAMA = "anthropic.claude-3-7-sonnet-20250219-v1:0", "us.meta.llama4-scout-v1:0"
IMAGE = ImagePart(b"\x89PNG\r\n\x1a\n", "image/png")
PDF = FilePart(b"%PDF-1.4", "application/pdf", name="Q3  résumé.v2.pdf")
COUNTS = {"inputTokens": 1, "outputTokens": 2, "cacheReadInputTokens": 30}
USAGE = {"metadata": {"usage": {**COUNTS, "cacheWriteInputTokens": 400}}}
CALLING = frames(*call(0, "c1", "look", '{"at": "é"}'), ending("tool_use"), USAGE)
POINT = {"cachePoint": {"type": "default"}}


async def look(at: str = "") -> str:
    """Look at something."""
    return f"saw {at}"


async def talk(*events, name=CLAUDE, **options):
    """A turn whose requests all obey Converse's rules."""
    played = await play(
        [frames(*events)] if events else None, format="bedrock", name=name, **options
    )
    beside = {CLAUDE: ("text", "image"), NOVA: ("text", "image", "document")}.get(name, ())
    for body in played.requests:
        rules.bedrock(body, beside)
    return played


def looked(*content, status="ok"):
    asked = AssistantMessage([ToolCall("c1", "look", '{"at": "x"}')])
    return [UserMessage("Hi."), asked, ToolResultMessage("c1", "look", content, status=status)]


def outcome(pieces, **options):
    reply, error = read(pieces, format="bedrock", **options)
    return reply.to_message(), reply.usage, error and error.kind


@pytest.mark.parametrize("row", cases("bedrock"))
def test_splits_change_nothing(row):
    """Byte by byte and at random, a recorded reply is the same."""
    whole = outcome([row["body"]])
    for pieces in (single_bytes(row["body"]), *(random_pieces(row["body"], n) for n in range(3))):
        assert outcome(pieces) == whole


def test_a_cut_or_a_changed_bit_anywhere_is_an_error():
    """Only the whole frame of usage may be missing."""
    without_usage = len(CALLING) - len(frames(USAGE))
    for at in range(len(CALLING)):
        assert outcome([CALLING[:at]])[2] == (None if at == without_usage else "network")
        changed = CALLING[:at] + bytes([CALLING[at] ^ 1]) + CALLING[at + 1 :]
        assert outcome([changed])[2] == ("protocol" if at < 12 else "network")


async def test_a_corrupt_last_frame_runs_no_tool():
    """Although the call and the stop reason were whole."""
    played = await play([CALLING[:-1] + b"?"], format="bedrock", tools=[look])
    assert played.result.error.kind == "network"
    assert not any(isinstance(each, ToolResultMessage) for each in played.result.messages)


def test_headers_of_every_type_are_passed_over():
    """botocore reads the same frame."""
    sizes = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 6: 2, 8: 8, 9: 16}
    others = b"".join(bytes([1, 97 + kind, kind]) + bytes(size) for kind, size in sizes.items())
    payload = json.dumps({"delta": {"text": "Hi"}}).encode()
    body = frame({":event-type": "contentBlockDelta"}, payload, other_headers=others)
    (theirs := EventStreamBuffer()).add_data(body)
    assert next(theirs).payload == payload
    assert outcome([body, frames({"newEvent": {}}, ending())])[0].text == "Hi"


@pytest.mark.parametrize(
    "body",
    [
        prelude(0, 0),
        prelude(20, 5),
        frame({}, b"", other_headers=b"\x01a\x07\xff\xff"),
        frame({}, b"", other_headers=b"\x01a\x63"),
        frame({":event-type": "contentBlockDelta"}, b"[1"),
        frames(delta(toolUse={"input": "{}"})),
        frames(delta(reasoningContent={"redactedContent": "!"})),
        frames(delta(text=5)),
        frames(ending("unheard_of")),
        b"data: this server speaks another format\n\n",
    ],
)
def test_nonsense_is_a_protocol_error(body):
    """Also with checksums that are right."""
    assert outcome([body])[2] == "protocol"


@pytest.mark.parametrize(
    "pieces",
    [
        [prelude(2**31, 0)],
        [frames(delta(text="x" * 900))] * 20,
        [frames(delta(reasoningContent={"signature": "x" * 900}))] * 20,
        [frames(delta(reasoningContent={"redactedContent": "x" * 900}))] * 20,
        [frames(start(n, toolUse={"name": "look"})) for n in range(99)],
        [frames(start(toolResult={"toolUseId": "s"})), *[frames(delta(toolResult=[{}] * 99))] * 99],
    ],
)
def test_whatever_grows_meets_the_cap(pieces):
    """A frame that is too large does so by its first twelve bytes."""
    with pytest.raises(PayloadTooLargeError):
        outcome(pieces, max_bytes=10_000)


@pytest.mark.parametrize(
    ("name", "status", "message", "kind"),
    [
        ("throttlingException", 429, "Too many tokens.", "rate_limit"),
        ("modelNotReadyException", 429, "Not ready.", "rate_limit"),
        ("serviceUnavailableException", 503, "Busy.", "server"),
        ("internalServerException", 500, "Oops.", "server"),
        ("modelStreamErrorException", 424, "Broke.", "server"),
        ("modelTimeoutException", 408, "Slow.", "server"),
        ("validationException", 400, "No such field.", "bad_request"),
        ("validationException", 400, "Input is too long for requested model.", "context_overflow"),
        ("accessDeniedException", 403, "Not allowed.", "auth"),
        ("resourceNotFoundException", 404, "Retired.", "not_found"),
        ("serviceQuotaExceededException", 400, "Over.", "quota"),
    ],
)
async def test_errors_have_one_kind_in_a_stream_or_as_a_status(name, status, message, kind):
    """With the server's words, and no tool runs."""
    headers = {"x-amzn-errortype": f"{name.title()}:http://internal/", "x-amzn-requestid": "r1"}
    body = json.dumps({"Message": message}).encode()
    refused = await play([body], format="bedrock", status=status, headers=headers)
    broken = await talk(*call(0, "c1", "look", "{}"), {name: {"message": message}}, tools=[look])
    for played in (refused, broken):
        assert (played.result.error.kind, len(played.requests)) == (kind, 1)
        assert message in played.result.error.message
        assert is_overload(played.result.error) == (status in (429, 503))  # other turns then wait
    assert refused.result.error.details["request_id"] == "r1"


@pytest.mark.parametrize(
    ("reason", "expected"),
    [("max_tokens", "length"), ("guardrail_intervened", "refusal"), ("stop_sequence", "stop")],
)
def test_stop_reasons_and_usage(reason, expected):
    """Input counts the cached tokens too."""
    message, usage, _ = outcome([frames(delta(text="Hi"), ending(reason), USAGE)])
    assert message.finish_reason == expected
    assert (usage.input_tokens, usage.cache_read_tokens, usage.cache_write_tokens) == (431, 30, 400)


def test_a_malformed_call_is_told_to_the_model():
    """The loop sends a correction for an error with this detail."""
    _, error = read([frames(ending("malformed_tool_use"))], format="bedrock")
    assert error.retryable
    assert "rejected_reply" in error.details


async def test_a_reply_goes_back_whole_but_only_to_its_maker():
    """Reasoning, a server's tool and parallel calls, whose deltas may be interleaved."""
    first, second = call(4, "a", "look", '{"at": "1"}'), call(5, "b", "look", "")
    played = await talk(
        delta(0, reasoningContent={"text": "Hm."}),
        *[delta(0, reasoningContent={"signature": half}) for half in ("si", "g")],
        *[delta(1, reasoningContent={"redactedContent": half}) for half in ("YQ==", "Yg==")],
        *call(2, "s", "look", '{"q": 1}', type="server_tool_use"),
        start(3, toolResult={"toolUseId": "s"}),
        delta(3, toolResult=[{"json": {"n": 2}}]),
        stop(3),
        *[event for pair in zip(first, second, strict=True) for event in pair],
        ending("tool_use"),
        tools=[look],
    )
    _, reply, results = played.requests[1]["messages"]
    own = {"toolUseId": "s", "name": "look", "type": "server_tool_use", "input": {"q": 1}}
    assert reply["content"] == [
        {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "sig"}}},
        {"reasoningContent": {"redactedContent": base64.b64encode(b"ab").decode()}},
        {"toolUse": own},
        {"toolResult": {"toolUseId": "s", "content": [{"json": {"n": 2}}]}},
        {"toolUse": {"toolUseId": "a", "name": "look", "input": {"at": "1"}}},
        {"toolUse": {"toolUseId": "b", "name": "look", "input": {}}},
    ]
    assert [each["toolResult"]["toolUseId"] for each in results["content"]] == ["a", "b"]
    for name, is_sent in [(OLD_CLAUDE, True), (NOVA, False)]:
        later = await talk(name=name, history=played.result.messages, tools=[look])
        assert ("reasoningContent" in json.dumps(later.requests)) == is_sent


@pytest.mark.parametrize("options", [{}, {"tools": [look], "options": {"tool_choice": "none"}}])
async def test_calls_are_told_in_words_when_no_tool_is_offered(options):
    """As after a handoff to an agent with none. Converse would refuse the blocks."""
    (body,) = (await talk(history=looked("A cat.", IMAGE), **options)).requests
    assert "toolConfig" not in body
    assert body["messages"][1]["content"] == [{"text": '[Called look (call c1) with {"at": "x"}]'}]
    assert {"text": "A cat."} in body["messages"][2]["content"]


@pytest.mark.parametrize(("name", "inside"), [(CLAUDE, 3), (NOVA, 2), (LLAMA, 1)])
async def test_attachments_go_where_the_model_takes_them(name, inside):
    """None is lost, documents have legal names that differ, and an error is marked."""
    history = looked("No.", IMAGE, PDF, status="error")
    played = await talk(
        name=name, history=history, prompt=[PDF], tools=[look], options={"cache": True}
    )
    (body,) = played.requests
    result = body["messages"][2]["content"][0]["toolResult"]
    assert len({next(iter(block)) for block in result["content"]}) == inside
    assert result.get("status") == "error" or result["content"][0] == {"text": "Error: No."}
    assert [json.dumps(body).count(f'"{kind}":') for kind in ("image", "document")] == [1, 2]
    assert "document" in body["messages"][-1]["content"][-1]


async def test_cache_points_follow_what_is_shared_and_the_history():
    """Only Claude takes one among the tools."""
    options = {"tools": [look], "options": {"cache": True}}
    (body,) = (await talk(instructions="Be brief.", **options)).requests
    assert body["system"][-1] == body["messages"][-1]["content"][-1] == POINT
    for name in (CLAUDE, NOVA):
        (body,) = (await talk(name=name, **options)).requests
        assert (POINT in body["toolConfig"]["tools"]) == (name == CLAUDE)
    assert '"ttl": "1h"' in json.dumps((await talk(options={"cache": "1h"})).requests)


@attrs.define
class City:
    name: str


@pytest.mark.parametrize("name", [CLAUDE, OLD_CLAUDE, NOVA])
async def test_typed_output(name):
    """Natively where the model can, and otherwise in words."""
    played = await talk(delta(text='{"name": "Oslo"}'), ending(), name=name, output=City)
    assert played.result.output == City("Oslo")
    (body,) = played.requests
    assert ("outputConfig" in body, "system" in body) == (name == CLAUDE, name != CLAUDE)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        (CLAUDE, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}),
        (OLD_CLAUDE, {"thinking": {"type": "enabled", "budget_tokens": 2048}}),
        (NOVA, {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": "low"}}),
        ("openai.gpt-oss-120b-1:0", {"reasoning_effort": "low"}),
    ],
)
async def test_effort_is_in_each_makers_words(name, fields):
    """`extra_body` adds to those fields and to the tools."""
    own_tool = {"systemTool": {"name": "nova_grounding"}}
    extra = {"additionalModelRequestFields": {"top_k": 5}, "toolConfig": {"tools": [own_tool]}}
    options = {"reasoning_effort": "low", "extra_body": extra}
    (body,) = (await talk(name=name, options=options, tools=[look])).requests
    assert body["additionalModelRequestFields"] == {**fields, "top_k": 5}
    assert body["toolConfig"]["tools"][1:] == [own_tool]


@pytest.mark.parametrize(
    ("choice", "sent"), [("required", {"any": {}}), ("look", {"tool": {"name": "look"}})]
)
async def test_a_forced_call_has_no_thinking(choice, sent):
    """Claude refuses it beside a budget of thinking."""
    options = {
        "tool_choice": choice,
        "reasoning_effort": "low",
        "temperature": 0,
        "max_tokens": 9000,
    }
    (body,) = (await talk(name=OLD_CLAUDE, options=options, tools=[look])).requests
    assert body["toolConfig"]["toolChoice"] == sent
    assert body["inferenceConfig"] == {"maxTokens": 9000, "temperature": 0}
    assert "additionalModelRequestFields" not in body
