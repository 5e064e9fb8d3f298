"""Think tags, empty replies, rejected calls and the response's names, in every format."""

import json

import attrs
import httpx
import pytest

from agentloop import Agent, ModelError, ReasoningDelta, ReasoningPart, TextDelta
from agentloop.models import Retry
from tests.wire.converse import delta, ending, frames
from tests.wire.harness import FORMATS, chunk, play, sse

every_format = pytest.mark.parametrize("format", FORMATS)


def gemini(*parts, **fields):
    return {"candidates": [{"content": {"parts": parts}, **fields}]}


def streamed(format, *texts):
    names = {"id": "r1", "model": "m-1"}
    if format == "chat":
        unnamed = {"id": "", "model": "", "choices": []}  # as Azure begins
        return sse(unnamed, *[chunk(content=text) | names for text in texts], chunk("stop"))
    if format == "bedrock":
        return frames(*[delta(text=text) for text in texts], ending())
    if format == "gemini":
        names = {"responseId": "r1", "modelVersion": "m-1"}
        return sse(*[gemini({"text": text}) | names for text in texts], gemini(finishReason="STOP"))
    if format == "responses":
        return sse(
            {"type": "response.created", "response": names},
            *[{"type": "response.output_text.delta", "delta": text} for text in texts],
            {"type": "response.completed", "response": json.loads(whole(format, "".join(texts)))},
        )
    return sse(
        {"type": "message_start", "message": names},
        *[
            {"type": "content_block_delta", "delta": {"type": "text_delta", "text": t}}
            for t in texts
        ],
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
    )


def whole(format, text):
    names, content = {"id": "r1", "model": "m-1"}, [{"type": "text", "text": text}]
    body = {
        "chat": {"choices": [{"message": {"content": text}}], **names},
        "responses": {"output": [{"type": "message", "content": content}], **names},
        "anthropic": {"content": content, "stop_reason": "end_turn", **names},
        "bedrock": {"output": {"message": {"content": [{"text": text}]}}, "stopReason": "end_turn"},
        "gemini": gemini({"text": text}, finishReason="STOP")
        | {"responseId": "r1", "modelVersion": "m-1"},
    }
    return json.dumps(body[format]).encode()


async def converse(format, *replies, **options):
    """The result, and the requests as text. A reply is a body, or a status and its JSON."""
    requests = []

    def respond(request):
        reply = replies[len(requests)]
        requests.append(request.content.decode())
        if isinstance(reply, bytes):
            return httpx.Response(200, content=reply, headers={"x-amzn-requestid": "r1"})
        return httpx.Response(reply[0], json=reply[1])

    async with httpx.AsyncClient(transport=httpx.MockTransport(respond)) as client:
        model = FORMATS[format].model(
            "m",
            base_url="http://127.0.0.1:1",
            api_key="key-for-tests",
            client=client,
            retry=Retry(initial_delay=0),
        )
        return await Agent(model, **options).run("go"), requests


async def stock() -> int:
    return 7


CALL = chunk("stop", tool_calls=[{"id": "c", "function": {"name": "stock"}}])


@every_format
@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("\n<think>\na </b é</think>\n\nHi </think>", "a </b é", "Hi </think>"),
        ("<think>\n\n</think>\n\nHi", "", "Hi"),
        ("\n</think>\n\nHi", "", "Hi"),
        ("</think> closes it.", "", "</think> closes it."),
        ("[THINK]a[/THINK]Hi", "a", "Hi"),
        ("Use <think>a</think>.", "", "Use <think>a</think>."),
        ("Close it:\n</think>\n\nLike so.", "", "Close it:\n</think>\n\nLike so."),
        (" <thinker>", "", " <thinker>"),
        ("<thi", "", "<thi"),
    ],
)
async def test_think_tags(format, text, reasoning, answer):
    """Deltas and parts agree, however the text is split, and also if it is not streamed."""
    splits = [text, [text], [text[:4], text[4:-6], text[4:][-6:]]]
    for body in [whole(format, text), *[streamed(format, *texts) for texts in splits]]:
        played = await play([body], format=format)
        for kind, wanted in ((ReasoningDelta, reasoning), (TextDelta, answer)):
            assert "".join(e.text for e in played.events if isinstance(e, kind)) == wanted
        parts = played.result.messages[-1].content
        assert "".join(p.text for p in parts if isinstance(p, ReasoningPart)) == reasoning
        assert played.result.text == answer


async def test_reasoning_that_is_cut_is_no_answer():
    """The output limit ends the reply inside the tags."""
    played = await play([sse(chunk("length", content="<think>so </th"))])
    assert (played.result.text, played.result.finish_reason) == ("", "length")
    assert played.result.messages[-1].content[0].text == "so </th"


async def test_tags_that_a_prompt_asked_of_a_closed_model_stay():
    """A program may parse them out of Claude's answer itself."""
    body, options = (
        whole("anthropic", "<think>a</think>b"),
        {"base_url": "https://api.anthropic.com"},
    )
    played = await play([body], format="anthropic", options=options)  # through a mock transport
    assert played.result.text == "<think>a</think>b"


async def test_tagged_reasoning_goes_back_in_its_tags():
    """Groq refuses a reasoning field. Only the reasoning behind calls is still needed."""
    first = sse(chunk(content="<think>count</think>"), CALL)
    result, requests = await converse(
        "chat", first, whole("chat", "<think>b</think>7"), tools=[stock]
    )
    sent = json.loads(requests[1])["messages"][1]
    assert sent.keys() == {"role", "content", "tool_calls"}
    assert sent["content"] == "<think>\ncount</think>\n\n"
    later = await play(history=result.messages)
    assert later.requests[0]["messages"][3] == {"role": "assistant", "content": "7"}


@attrs.define
class Note:
    text: str


@pytest.mark.parametrize(
    "lead", ["", '<think>{"text": "no"}</think>', 'Not {"text": 1}.\n</think>\n']
)
async def test_typed_output_after_reasoning(lead):
    """The opening tag may be missing, and a closing one inside the answer is text."""
    result, _ = await converse("chat", streamed("chat", lead, '{"text": "</think>"}'), output=Note)
    assert result.output == Note("</think>")


@every_format
@pytest.mark.parametrize("text", ["", " \n", "<think>a</think>\n", "<think>a"])
async def test_an_empty_answer_is_retried_and_then_reported(format, text):
    """Blank text and reasoning alone are no answer."""
    empty = streamed(format, text)
    result, _ = await converse(format, empty, streamed(format, "Hi"))
    assert [message.text for message in result.messages] == ["go", "Hi"]
    with pytest.raises(ModelError, match="no text and no tool call"):
        await converse(format, empty, empty, empty)


async def test_silence_that_is_no_slip():
    """A model may have nothing to add to its tools, or answer with an image alone."""
    result, _ = await converse("chat", sse(CALL), streamed("chat", ""), tools=[stock])
    assert (result.status, result.text) == ("completed", "")
    image = gemini({"inlineData": {"mimeType": "image/png", "data": "AA=="}}, finishReason="STOP")
    assert (await converse("gemini", sse(image)))[0].status == "completed"


GROQ = {"message": "Bad item.", "code": "tool_use_failed", "failed_generation": "stock(nails)"}
MALFORMED = gemini(finishReason="MALFORMED_FUNCTION_CALL", finishMessage="stock(nails)")


@pytest.mark.parametrize(
    ("format", "failure", "heard"),
    [
        *[(format, (400, {"error": GROQ}), "stock(nails)") for format in FORMATS],
        ("chat", sse(chunk(content="So"), {"error": GROQ | {"status_code": 400}}), "Bad item."),
        ("responses", sse({"type": "response.failed", "response": {"error": GROQ}}), "Bad item."),
        ("chat", (500, {"error": "error parsing tool call: raw='x'"}), "raw='x'"),
        ("chat", sse(chunk("function_call_filter: MALFORMED_FUNCTION_CALL")), "malformed"),
        ("gemini", sse(MALFORMED), "stock(nails)"),
    ],
)
async def test_the_model_hears_of_a_rejected_call(format, failure, heard):
    """It hears once, however often it slips, and the history keeps none of it."""
    result, requests = await converse(format, failure, failure, streamed(format, "Hi"))
    assert [request.count(heard) for request in requests] == [0, 1, 1]
    assert [message.text for message in result.messages] == ["go", "Hi"]


@pytest.mark.parametrize(
    ("wording", "kind"),
    [
        ("Range of input length should be [1, 8192]", "context_overflow"),
        ("`inputs` tokens + `max_new_tokens` must be <= 8192.", "context_overflow"),
        ("Your request exceeded model token limit: 8192", "context_overflow"),
        ("The input (9 tokens) is longer than the model's context length (8).", "context_overflow"),
        ("prompt token count of 9 exceeds the limit of 8", "context_overflow"),
        ("invalid params, context window exceeds limit", "context_overflow"),
        ("too many tokens: total number of tokens in the prompt", "context_overflow"),
        ("However, the model's context length is only 8192 tokens.", "context_overflow"),
        ("max_tokens must be at least 1, got -120.", "context_overflow"),
        ("Prompt has 9 tokens, but the configured context size is 8 tokens", "context_overflow"),
        ("max_tokens must be at least 1, got 0.", "bad_request"),
        ("Range of max_tokens should be [1, 8192]", "bad_request"),
        ("`max_new_tokens` must be <= 1024", "bad_request"),
        ("Too many tokens per minute", "bad_request"),
    ],
)
async def test_overflow_wording(wording, kind):
    """Only what a shorter history would cure is an overflow."""
    played = await play([json.dumps({"error": wording}).encode()], status=400)
    assert played.result.error.kind == kind


@every_format
async def test_hooks_learn_the_names_of_a_response(format):
    """They are read from a stream or a whole body."""
    seen = []

    class Watch:
        async def around_model(self, ctx, request, call_next):
            reply = await call_next(request)
            seen.append((ctx.response_id, ctx.response_model))
            return reply

    for body in (streamed(format, "Hi"), whole(format, "Hi")):
        await converse(format, body, hooks=[Watch()])
    assert seen == [("r1", None if format == "bedrock" else "m-1")] * 2  # Converse names no model
