"""What Chat Completions servers are sent, and the dialects that they answer in."""

import json

import pytest

from agentloop import (
    AssistantMessage,
    FilePart,
    ImagePart,
    ReasoningPart,
    ToolCall,
    ToolError,
    ToolResultMessage,
    UserMessage,
)
from agentloop._wire.chat import encode
from agentloop._wire.format import Settings
from agentloop._wire.history_cache import HistoryCache
from agentloop._wire.request import Request
from tests.wire.harness import DONE, chunk, play, read, sse

PNG = ImagePart(b"png", "image/png")
SIGNATURE = {"google": {"thought_signature": "c2ln"}}


async def look():
    return "seen"


def fragment(name=None, arguments=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


LOOK = fragment("look", "{}", id="c1", index=0)


def body_for(messages, **settings):
    return json.loads(
        encode(Request(messages=messages), Settings(model="m", **settings), HistoryCache())
    )


def step(call_id, arguments="{}", name="look", result="seen"):
    call = ToolCall(call_id, name, arguments)
    return [AssistantMessage([call]), ToolResultMessage(call_id, name, result)]


async def test_request_shape():
    """A tool round trip is sent in the standard shape, with nothing that was not asked for."""
    played = await play([sse(LOOK), DONE], tools=[look], instructions="Be brief.")
    body = played.requests[1]
    assert body.pop("tools")[0]["function"]["name"] == "look"
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    assert body == {
        "model": "m",
        "stream": True,
        "stream_options": {"include_usage": True},
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "go"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "seen"},
        ],
    }


def detail(**fields):
    return {"type": "reasoning.text", "index": 0, **fields}


THINKING = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]
ENCRYPTED = {"type": "reasoning.encrypted", "index": 0, "data": "ZW5j"}


@pytest.mark.parametrize(
    ("deltas", "replayed"),
    [
        ([{"reasoning_content": "Hm.", "reasoning": "Hm."}], {"reasoning_content": "Hm."}),
        ([{"reasoning": "H"}, {"reasoning": "m."}], {"reasoning": "Hm."}),
        ([{"content": THINKING}], {"content": THINKING}),
        (
            [
                {"reasoning": "H", "reasoning_details": [detail(text="H", signature="")]},
                {"reasoning_details": [detail(text="m.")]},
                {"reasoning_details": [detail(signature="c2ln"), ENCRYPTED]},
            ],
            {"reasoning_details": [detail(text="Hm.", signature="c2ln"), ENCRYPTED]},
        ),
    ],
)
async def test_reasoning_goes_back_as_it_came_and_only_to_its_origin(deltas, replayed):
    """Reasoning and signatures return in their own fields, and never reach another server."""
    signed = fragment("look", "{}", id="c1", extra_content=SIGNATURE)
    played = await play([sse(*[chunk(**delta) for delta in deltas], signed), DONE], tools=[look])
    assert played.result.messages[1].content[0].text == "Hm."
    sent = played.requests[1]["messages"][1]
    assert sent.pop("tool_calls")[0]["extra_content"] == SIGNATURE
    assert sent == {"role": "assistant", "content": None, **replayed}

    other = {"base_url": "http://localhost:2/v1"}
    sent = (await play(history=played.result.messages, options=other)).requests[0]["messages"][1]
    assert "extra_content" not in sent.pop("tool_calls")[0]
    assert sent == {"role": "assistant", "content": None}


async def test_refusal_is_text_and_runs_nothing():
    """A refusal is shown and marked, and a call beside it does not run."""
    result = (await play([sse(chunk(refusal="No."), LOOK, chunk("stop"))], tools=[look])).result
    assert (result.text, result.finish_reason, len(result.messages)) == ("No.", "refusal", 2)


async def test_usage_includes_cache_and_reasoning():
    """Reasoning that a server counts only in the total is still output."""
    counts = {
        "prompt_tokens": 10,
        "completion_tokens": 2,
        "total_tokens": 17,
        "prompt_tokens_details": {"cached_tokens": 4, "cache_write_tokens": 3},
        "completion_tokens_details": {"reasoning_tokens": 5},
    }
    usage = (await play([sse(chunk("stop", content="Hi"), {"usage": counts})])).result.usage
    assert (usage.input_tokens, usage.cache_read_tokens, usage.cache_write_tokens) == (10, 4, 3)
    assert (usage.output_tokens, usage.reasoning_tokens) == (7, 5)


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (b"\xef\xbb\xbf" + sse(chunk("stop", content="Hi")), "application/json"),
        (b'\n\n{"choices": [{"message": {"content": "Hi"}}]}', "text/event-stream"),
    ],
)
async def test_content_type_may_lie(body, content_type):
    """The body decides how it is read."""
    assert (await play([body], content_type=content_type)).result.output == "Hi"


@pytest.mark.parametrize(
    ("fragments", "calls"),
    [
        (
            [
                *(fragment("a", '{"x"', index=0), fragment("b", "{", index=1)),
                *(fragment(None, ":1}", index=0), fragment(None, "}", index=1)),
            ],
            [("a", '{"x":1}'), ("b", "{}")],
        ),
        ([fragment("a", "{}"), fragment("a", "{}")], [("a", "{}"), ("a", "{}")]),
        ([fragment("a", "{}", id="1"), fragment("a", "{}", id="1")], [("a", "{}")]),
        ([fragment("a", '{"x":'), fragment("a", "{}}")], [("a", '{"x":{}}')]),
        ([fragment("a", "{", id="1"), fragment("a", "}", id="2")], [("a", "{}")]),
        ([fragment("a", "", id="1"), fragment("a", "", id="2")], [("a", "{}"), ("a", "{}")]),
        ([fragment(None, "{}", index="0"), fragment("a", index="0")], [("a", "{}")]),
        ([fragment("", "", index=0, id="")], []),
    ],
    ids=["interleaved", "bare", "resent", "nested", "new id", "no arguments", "late name", "empty"],
)
def test_fragments_find_their_call(fragments, calls):
    """Calls are told apart, and kept together, without trusting index or id alone."""
    reply, error = read([sse(*fragments), DONE])
    assert error is None
    assert [(call.name, call.arguments_json) for call in reply.to_message().calls] == calls


async def test_images_and_files():
    """Attachments go in the prompt, and after all of a step's results; errors are marked."""

    async def snap():
        return PNG

    async def jam():
        raise ToolError("Jammed.")

    pdf, csv = FilePart(b"pdf", "application/pdf"), FilePart(b"caf\xe9", "text/csv", name="a.csv")
    calls = sse(fragment("snap", "{}", id="1"), fragment("jam", "{}", id="2"))
    played = await play([calls, DONE], prompt=[pdf, csv], tools=[snap, jam])
    prompt, _, snapped, jammed, attached = played.requests[1]["messages"]
    file = {"filename": "document.pdf", "file_data": "data:application/pdf;base64,cGRm"}
    assert prompt["content"] == [
        {"type": "file", "file": file},
        {"type": "text", "text": "[File: a.csv]\ncafé"},
    ]
    assert "attached" in snapped["content"]
    assert jammed["content"] == "Error: Jammed."
    assert attached["role"] == "user"
    assert attached["content"][1]["image_url"] == {"url": "data:image/png;base64,cG5n"}


async def test_a_damaged_history_is_sent_whole_and_stable():
    """Blanks go, broken calls are mended, and repeated ids stay the same from step to step."""
    history = [
        UserMessage("one"),
        AssistantMessage([ReasoningPart("Hm"), " \n"], finish_reason="interrupted"),
        UserMessage(["two", " "]),
        *step("c1", '{"cut": "of', name="no such.tool", result=""),
        *step("c1"),
        AssistantMessage(["a", ReasoningPart("Hm"), " ", ReasoningPart("Hm"), "b"]),
    ]
    first, second = (await play([sse(LOOK), DONE], history=history, tools=[look])).requests
    sent = second["messages"]
    assert sent[:-2] == first["messages"]
    assert sent[0] == {"role": "user", "content": "one\n\ntwo"}
    assert sent[1]["tool_calls"][0]["function"] == {"name": "no_such_tool", "arguments": "{}"}
    assert (sent[2]["content"], sent[5]["content"]) == ("(empty)", "a b")
    ids = [call["id"] for message in sent for call in message.get("tool_calls", ())]
    assert len(set(ids)) == 3
    assert ids == [message["tool_call_id"] for message in sent if message["role"] == "tool"]


def test_mistral_dialect():
    """Ids are nine alphanumerics, and no user message directly follows a result."""
    body = body_for([UserMessage("a"), *step("call_1"), UserMessage("b")], vendor="mistral")
    _, reply, result, bridge, _ = body["messages"]
    call_id = reply["tool_calls"][0]["id"]
    assert (len(call_id), call_id.isalnum(), result["tool_call_id"]) == (9, True, call_id)
    assert bridge["role"] == "assistant"
    assert "stream_options" not in body


def test_another_models_calls_get_the_fields_that_a_vendor_requires():
    """DeepSeek wants reasoning_content and Gemini a signature, whoever made the call."""
    history = [UserMessage("a"), *step("c1")]
    assert body_for(history, vendor="deepseek")["messages"][1]["reasoning_content"] == ""
    call = body_for(history, vendor="google")["messages"][1]["tool_calls"][0]
    assert call["extra_content"]["google"]["thought_signature"]


def test_options():
    """The token limit has each vendor's name, and extra_body adds and removes fields."""
    history = [UserMessage("a")]
    body = body_for(history, vendor="openai", max_tokens=5, temperature=0)
    assert (body["max_completion_tokens"], body["temperature"]) == (5, 0)
    body = body_for(history, max_tokens=5, extra_body={"seed": 1, "stream_options": None})
    assert body.keys() == {"model", "messages", "stream", "max_tokens", "seed"}
