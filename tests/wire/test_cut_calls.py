"""A reply that is cut or repeated runs no unfinished call, and keeps its usage."""

import contextlib
import json

import httpx
import pytest
import trio

from agentloop import Agent, ModelError, TextDelta
from agentloop.models import Anthropic, Gemini, OpenAIResponses, Retry

STOP = {"type": "message_stop"}
BLOCK_STOP = {"type": "content_block_stop", "index": 0}
CUT = {"incomplete_details": {"reason": "max_output_tokens"}}


def block(index=0, kind="tool_use"):
    content = {"type": kind, "id": f"t{index}", "name": "wipe"}
    return {"type": "content_block_start", "index": index, "content_block": content}


def reason(name, **more):
    return {"type": "message_delta", "delta": {"stop_reason": name, **more}}


def call(index=0, arguments="", **more):
    ids = {"id": f"f{index}", "call_id": f"c{index}"}
    return {"type": "function_call", "name": "wipe", "arguments": arguments, **ids, **more}


def added(index=0, arguments=""):
    item = call(index, arguments)
    return {"type": "response.output_item.added", "output_index": index, "item": item}


def ending(*output, **more):
    return {"type": "response.done", "response": {"output": output, **more}}


def chunk(part, finish=None, **usage):
    candidate = {"content": {"parts": [part]}, "finishReason": finish}
    return {"candidates": [candidate], "usageMetadata": usage}


async def run(model_class, body, *, gap=0, stop_at=None):
    """Serve `body` once. Gives the calls that ran, the result and any error's text."""
    ran, error = [], ""

    async def wipe(path: str = "ALL") -> str:
        """Wipe a path."""
        ran.append(path)
        return "ok"

    async def stream():
        for event in body:
            yield f"data: {json.dumps(event)}\n\n".encode()
            await trio.sleep(gap)

    async with contextlib.aclosing(stream()) as events:
        content = json.dumps(body) if isinstance(body, dict) else events
        responses = [httpx.Response(400), httpx.Response(200, content=content)]
        transport = httpx.MockTransport(lambda _: responses.pop())
        async with httpx.AsyncClient(transport=transport) as client:
            options = {"client": client, "retry": Retry(attempts=1), "progress_timeout": 10}
            model = model_class("m", base_url="http://127.0.0.1:1", api_key="k", **options)
            try:
                async with Agent(model, tools=[wipe]).open_turn("hi") as turn:
                    async for event in turn:
                        if isinstance(event, TextDelta) and event.text == stop_at:
                            break
            except ModelError as caught:
                error = str(caught)
    return ran, turn.result, error


@pytest.mark.parametrize(
    ("model_class", "body"),
    [
        (Anthropic, [block(), BLOCK_STOP, reason("max_tokens", container={"id": "c"}), STOP]),
        (OpenAIResponses, [added(0, "{}"), ending(**CUT)]),
        (OpenAIResponses, [added(0, "{}"), ending(call(0, "{}"), **CUT)]),
        (OpenAIResponses, [added(0), added(1), ending(status="incomplete", **CUT)]),
        (OpenAIResponses, [added(), ending(call(status="incomplete"), status="completed")]),
        (Gemini, [chunk({"functionCall": {"name": "wipe"}}), chunk({"text": "x"}, "MAX_TOKENS")]),
    ],
)
async def test_cut_call_does_not_run(model_class, body):
    """Arguments that never came are not taken for none."""
    ran, result, _ = await run(model_class, body)
    assert (ran, result.messages[1].finish_reason) == ([], "length")


@pytest.mark.parametrize(
    ("model_class", "body"),
    [
        (Anthropic, [block(), BLOCK_STOP, block(1), reason("max_tokens"), STOP]),
        (OpenAIResponses, [ending(call(status="completed"), call(1), **CUT)]),
        (OpenAIResponses, [added(), added(), ending(call())]),
        (OpenAIResponses, [added(0, "{}"), added(0, "{}"), ending()]),
        (Gemini, [chunk({"functionCall": {"name": "wipe"}}, "FUNCTION_CALL")]),
    ],
)
async def test_finished_call_runs_once(model_class, body):
    """Even beside a cut call, or when announced twice."""
    assert (await run(model_class, body))[0] == ["ALL"]


@pytest.mark.parametrize(
    "body",
    [[block(), STOP], [STOP], {"content": [], "stop_reason": None}, [reason("end_turn"), block()]],
)
async def test_anthropic_needs_a_stop_reason(body):
    """A reply that no stop reason ends is not whole."""
    ran, _, error = await run(Anthropic, body)
    assert not ran
    assert "before the reply was whole" in error


@pytest.mark.parametrize(
    ("model_class", "make"), [(Anthropic, lambda i: block(i, "text")), (OpenAIResponses, added)]
)
async def test_empty_parts_are_not_progress(model_class, make, autojump_clock):
    """The progress timeout passes however many of them come."""
    _, _, error = await run(model_class, [make(index) for index in range(50)], gap=3)
    assert "added nothing" in error
    assert trio.current_time() == pytest.approx(10)


@pytest.mark.parametrize("stop_at", [None, "31"])
async def test_gemini_usage_is_merged_and_current(stop_at, autojump_clock):
    """A cut or a stop keeps the latest of each count."""
    body = [chunk({"text": str(n)}, candidatesTokenCount=n) for n in range(1, 32)]
    body.insert(20, chunk({"text": "x"}, promptTokenCount=7))
    _, result, _ = await run(Gemini, body, gap=1, stop_at=stop_at)
    assert (result.usage.input_tokens, result.usage.output_tokens) == (7, 31)


async def test_failed_document_keeps_usage():
    """Tokens spent on a failed response are counted."""
    body = {"status": "failed", "error": {"message": "Broke"}, "usage": {"input_tokens": 9}}
    _, result, error = await run(OpenAIResponses, body)
    assert "Broke" in error
    assert result.usage.input_tokens == 9
