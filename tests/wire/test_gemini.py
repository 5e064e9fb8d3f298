"""What Gemini is sent, checked against google-genai's types, and how its replies are read."""

import itertools
import json
import re

import httpx
import pytest
from google.genai import types

from agentloop import (
    Agent,
    AssistantMessage,
    ConfigError,
    FilePart,
    ImagePart,
    ModelError,
    PayloadTooLargeError,
    ProviderPart,
    ReasoningPart,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    dump_messages,
    load_messages,
)
from agentloop.models import Gemini, Request, ToolSpec
from agentloop.models._protocol import Reply
from tests.wire.harness import FORMATS, cases, read, sse
from tests.wire.test_properties import assert_reply_or_model_error, slots

OLD, NEW = "gemini-2.5-flash", "gemini-3-flash-preview"
SCHEMA = {"type": "object", "properties": {"a_b": {"const": None}}, "additionalProperties": False}
TOOLS = [ToolSpec(name="f", description="Does it.", schema=SCHEMA)]
GO = UserMessage("go")
PNG, PDF = ImagePart(b"png", "image/png"), FilePart(b"pdf", "application/pdf")
SDK_TYPES = {
    "contents": types.Content,
    "systemInstruction": types.Content,
    "tools": types.Tool,
    "toolConfig": types.ToolConfig,
    "generationConfig": types.GenerationConfig,
}


def chunk(*parts, end=None, **fields):
    candidate = {"content": {"role": "model", "parts": list(parts)}, "finishReason": end}
    return {"candidates": [candidate], **fields}


EVERY_PART = [
    chunk({"text": "Hm", "thought": True}, {"text": ".", "thought": True}),
    chunk({"text": "So", "thought": True, "thoughtSignature": "c2lnMQ=="}, {"text": "A"}),
    chunk({"text": "B"}, {"text": "C", "thoughtSignature": "c2lnMg=="}, {"text": "D"}),
    chunk({"inlineData": {"mimeType": "image/png", "data": "cG5n"}}, promptFeedback={}),
    chunk(
        {
            "functionCall": {"name": "f", "args": {"a": 1}, "id": "x"},
            "thoughtSignature": "c2lnMw==",
        },
        {"functionCall": {"name": "f", "args": {}}},
        end="STOP",
        usageMetadata={"promptTokenCount": 1},
    ),
]


async def exchange(request, *, name=NEW, answer=FORMATS["gemini"].last_reply, **options):
    """The HTTP request that a model sends, and its reply to `answer`."""
    seen, reply = [], Reply()

    def respond(http_request):
        seen.append(http_request)
        return httpx.Response(200, stream=httpx.ByteStream(answer))

    async with httpx.AsyncClient(transport=httpx.MockTransport(respond)) as client:
        model = Gemini(name, base_url="http://127.0.0.1:1", api_key="k3y", client=client, **options)
        await model.respond(request, reply)
    return seen[0], reply.to_message()


async def sent(*messages, tools=(), output_schema=None, **options):
    request = Request(messages=messages, tools=tools, output_schema=output_schema)
    body = json.loads((await exchange(request, **options))[0].content)
    for field, value in body.items():
        for item in value if isinstance(value, list) else [value]:
            SDK_TYPES[field].model_validate_json(json.dumps(item))
    return body


async def step(answer):
    """The history after a reply and its results, as it comes back from storage."""
    _, message = await exchange(Request(messages=[GO]), answer=answer)
    results = [ToolResultMessage(call.id, call.name, "ok") for call in message.calls]
    return load_messages(dump_messages([GO, message, *results]))


@pytest.mark.parametrize(
    ("name", "path"),
    [(OLD, OLD), (f"models/{OLD}", OLD), ("../a b?c#d", "..%2Fa%20b%3Fc%23d")],
)
async def test_address(name, path):
    """The name stays one path segment, and the key is in a header alone."""
    request, _ = await exchange(Request(messages=[GO]), name=name)
    assert request.url.raw_path.decode() == f"/v1beta/models/{path}:streamGenerateContent?alt=sse"
    assert request.headers["x-goog-api-key"] == "k3y"
    assert isinstance(Agent(f"gemini:{name}").model, Gemini)


@pytest.mark.parametrize("row", cases("recorded", formats=["gemini"]))
async def test_recorded_signatures_go_back(row):
    """Each signed part, call and unmodelled part goes back exactly as it came, in one turn."""
    events = [json.loads(line) for line in re.findall(rb"(?m)^data: ?(\{.*)$", row["body"])]
    given = [p for e in events for p in e["candidates"][0]["content"].get("parts", ())]
    body = await sent(*await step(row["body"]), name=OLD)

    def whole(parts):
        return [part for part in parts if part.keys() - {"text", "thought"}]

    assert whole(body["contents"][1]["parts"]) == whole(given)


async def test_own_reply_goes_back():
    """Signed parts stay apart, ids go only where given, and responses share a turn."""
    history = await step(sse(*EVERY_PART))
    _, model, results = (await sent(*history))["contents"]
    given = [part for event in EVERY_PART for part in event["candidates"][0]["content"]["parts"]]
    assert model["parts"] == [
        {"text": "Hm.", "thought": True},
        given[2],
        {"text": "AB"},
        *given[5:],
    ]
    response = {"name": "f", "response": {"output": "ok"}}
    assert [p["functionResponse"] for p in results["parts"]] == [{**response, "id": "x"}, response]


FOREIGN = [
    AssistantMessage("Hello."),
    AssistantMessage(
        [
            ReasoningPart("hm", signature="theirs"),
            ProviderPart({"type": "theirs"}),
            ToolCall("theirs1", "f", provider_data={"id": "theirs"}),
            ToolCall("theirs2", "f", '{"cut'),
        ],
        origin="anthropic:elsewhere",
    ),
    ToolResultMessage("theirs1", "f", ["See.", PNG, PDF]),
    ToolResultMessage("theirs2", "f", "Bad.", status="error"),
    UserMessage(["And?", PDF]),
    AssistantMessage("Well"),
]


async def test_foreign_history():
    """Another provider's data is left out, its first call gets the stand-in, and order holds."""
    turns = (await sent(*FOREIGN))["contents"]
    assert " ".join(turn["role"] for turn in turns) == "user model user model user user model user"
    call = {"functionCall": {"name": "f", "args": {}}}
    assert turns[3]["parts"] == [
        {**call, "thoughtSignature": "skip_thought_signature_validator"},
        call,
    ]
    first, second = (part["functionResponse"] for part in turns[4]["parts"])
    assert first["parts"][0] == {"inlineData": {"mimeType": "image/png", "data": "cG5n"}}
    assert first["parts"][1] == turns[5]["parts"][1]
    assert second["response"] == {"error": "Bad."}
    assert "theirs" not in json.dumps(turns)


async def test_media_in_results_before_gemini_3():
    """It follows the responses, in a turn of its own; a type that cannot go is named."""
    turns = (await sent(*FOREIGN[:4], name=OLD))["contents"]
    assert "inlineData" not in json.dumps(turns[4])
    assert [p["inlineData"]["data"] for p in turns[5]["parts"][1::2]] == ["cG5n", "cGRm"]
    with pytest.raises(ModelError, match="application/zip"):
        await sent(UserMessage(FilePart(b"PK", "application/zip")))


@pytest.mark.parametrize("name", [OLD, NEW])
async def test_prefix_is_stable(name):
    """A step's bytes, up to the end of its contents, begin the next step's."""
    history = [*FOREIGN, *await step(sse(*EVERY_PART))]
    bodies = []
    for end in (1, 5, 7, len(history)):
        request = Request(messages=history[:end], instructions="Be brief.", tools=TOOLS)
        bodies.append((await exchange(request, name=name))[0].content)
    for before, after in itertools.pairwise(bodies):
        assert after.startswith(before.removesuffix(b"]}"))


async def test_output_schema():
    """It is a constraint where the model takes one, and otherwise an instruction."""
    config = {"responseMimeType": "application/json", "responseJsonSchema": SCHEMA}
    for name, tools in ((OLD, ()), (NEW, TOOLS), ("gemini-flash-latest", TOOLS)):
        body = await sent(GO, name=name, tools=tools, output_schema=SCHEMA)
        assert body["generationConfig"] == config
    body = await sent(GO, name=OLD, tools=TOOLS, output_schema=SCHEMA)
    assert "generationConfig" not in body
    assert json.loads(body["systemInstruction"]["parts"][0]["text"].splitlines()[1]) == SCHEMA
    assert body["tools"][0]["functionDeclarations"][0]["parametersJsonSchema"] == SCHEMA
    body = await sent(GO, tools=TOOLS, output_schema=SCHEMA, tool_choice="f")
    assert "generationConfig" not in body
    assert body["toolConfig"] == {
        "functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["f"]}
    }


@pytest.mark.parametrize(
    ("name", "effort", "field", "value"),
    [
        (OLD, "none", "thinkingBudget", 0),
        (OLD, "max", "thinkingBudget", 24576),
        ("gemini-2.5-pro", "none", "thinkingBudget", 128),
        (NEW, "medium", "thinkingLevel", "MEDIUM"),
        ("gemini-3-pro-preview", "medium", "thinkingLevel", "HIGH"),
        ("gemini-3.1-pro-preview", "minimal", "thinkingLevel", "LOW"),
    ],
)
async def test_effort(name, effort, field, value):
    """An effort is a budget or a level that the model takes."""
    config = (await sent(GO, name=name, reasoning_effort=effort))["generationConfig"]
    shown = {} if effort == "none" else {"includeThoughts": True}
    assert config == {"thinkingConfig": {field: value, **shown}}


async def test_extra_body_merges():
    """A user's config joins ours under either spelling, and their tools join the agent's."""
    config = {"top_k": 3, "temperature": None, "thinkingConfig": {"thinking_budget": 9}}
    extra = {"generation_config": config, "tools": [{"googleSearch": {}}]}
    body = await sent(
        GO, tools=TOOLS, max_tokens=5, temperature=0, reasoning_effort="low", extra_body=extra
    )
    thinking = {"includeThoughts": True, "thinkingBudget": 9}
    assert body["generationConfig"] == {"maxOutputTokens": 5, "topK": 3, "thinkingConfig": thinking}
    assert [[*tool] for tool in body["tools"]] == [["functionDeclarations"], ["googleSearch"]]
    with pytest.raises(ConfigError, match="one reply"):
        await sent(GO, extra_body={"generationConfig": {"candidateCount": 2}})


@pytest.mark.parametrize(
    ("event", "outcome"),
    [
        (chunk(end="MAX_TOKENS"), "length"),
        (chunk({"functionCall": {"name": "f"}}, end="SAFETY"), "refusal"),
        ({"promptFeedback": {"blockReason": "OTHER"}}, "refusal"),
        (chunk(end="MALFORMED_FUNCTION_CALL"), "server"),
        (chunk(end="SOMETHING_NEW"), "protocol"),
        (chunk({"functionCall": {"name": "f", "willContinue": True}}, end="STOP"), "protocol"),
        (chunk({"text": "Cut"}), "network"),
        ({"error": {"code": 429, "message": "Slow down."}}, "rate_limit"),
    ],
)
def test_endings(event, outcome):
    """A stream, an object and an array end alike, and unknown events are skipped."""
    events = [{"news": 1}, event]
    for body in (sse(*events), json.dumps(event).encode(), json.dumps(events).encode()):
        reply, error = read([body], format="gemini")
        assert (error.kind if error else reply.to_message().finish_reason) == outcome
        assert not reply.to_message().calls


@pytest.mark.parametrize("last", [chunk(end="STOP"), chunk(end="OTHER"), {"error": "No."}])
def test_usage(last):
    """The latest count is kept however the reply ends, with thoughts and built-in tools."""
    counts = {
        "promptTokenCount": 10,
        "toolUsePromptTokenCount": 5,
        "cachedContentTokenCount": 4,
        "thoughtsTokenCount": 7,
    }
    usages = [{**counts, "candidatesTokenCount": n} for n in range(41)]
    body = sse(*[chunk({"text": "a"}, usageMetadata=usage) for usage in usages], last)
    usage = read([body], format="gemini")[0].usage
    assert (usage.input_tokens, usage.cache_read_tokens) == (15, 4)
    assert (usage.output_tokens, usage.reasoning_tokens) == (47, 7)


def test_a_character_split_between_deltas():
    """The halves of a surrogate pair are joined."""
    body = sse(
        chunk({"text": "\ud83d"}, usageMetadata={"a": 1}), chunk({"text": "\ude00"}, end="STOP")
    )
    assert read([body], format="gemini")[0].to_message().text == "\U0001f600"


@pytest.mark.parametrize(
    "part",
    [
        {"thoughtSignature": "x" * 4096},
        {"thought": True, "thoughtSignature": "x" * 4096},
        {"functionCall": {"name": "f"}, "thoughtSignature": "x" * 4096},
        {"inlineData": {"data": "x" * 4096}},
    ],
)
def test_all_that_is_kept_counts(part):
    """Signatures and unmodelled parts reach the cap."""
    with pytest.raises(PayloadTooLargeError):
        read([sse(chunk(part))] * 20, format="gemini", max_bytes=2**16)


@pytest.mark.parametrize(
    "value",
    [None, True, 7, 10**400, "", "\ud83d", [], [1], {}, {"text": 1}],
    ids=lambda value: ascii(value)[:12],
)
def test_any_shape_gives_a_reply_or_a_model_error(value):
    """Each value of a stream with every kind of part may be replaced with any other."""
    events = json.loads(json.dumps(EVERY_PART))
    for container, key in list(slots(events)):
        kept, container[key] = container[key], value
        assert_reply_or_model_error(sse(*events), "gemini")
        container[key] = kept


ENTRY_POINT = {"searchEntryPoint": {"renderedContent": "<div>tides</div>" * 99}}
BLOCKED = {"promptFeedback": {"blockReason": "OTHER"}}
EXPLAINED = {"promptFeedback": {"blockReason": "OTHER", "blockReasonMessage": "Not allowed."}}
UNSAFE = {"finishReason": "SAFETY", "finishMessage": "Unsafe."}
GROUNDED = {"candidates": [{"groundingMetadata": ENTRY_POINT}]}


@pytest.mark.parametrize(
    ("events", "kept", "text", "written"),
    [
        ([GROUNDED, GROUNDED, chunk({"text": "Noon."}, end="STOP")], ENTRY_POINT, "Noon.", 5),
        ([BLOCKED], BLOCKED, "", 0),
        ([EXPLAINED], EXPLAINED, "Not allowed.", 0),
        ([{"candidates": [UNSAFE]}], UNSAFE, "", 0),
    ],
)
async def test_remarks_on_a_reply_are_kept_but_not_billed_or_sent(events, kept, text, written):
    history = await step(sse(*events))
    reply = history[-1]
    assert [x.provider_data for x in reply.content if isinstance(x, ProviderPart)] == [kept]
    assert reply.text == text
    assert read([sse(*events)], format="gemini")[0].progress == written
    contents = (await sent(*history, GO))["contents"]
    replies = [each["parts"] for each in contents if each["role"] == "model"]
    assert replies == ([[{"text": text}]] if text else [])
