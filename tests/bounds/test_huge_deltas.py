"""Deltas that are nearly as large as the cap, in every format."""

import itertools
import json
import tracemalloc

import httpx
import pytest

from agentloop import Agent, Limits, PayloadTooLargeError
from tests.wire import converse
from tests.wire.harness import FORMATS, Pieces, chunk, cut_at, sse

CAP = 2 * 2**20


def gemini(**part):
    return [{"candidates": [{"content": {"parts": [part]}}]}]


def anthropic(block, **delta):
    return [
        {"type": "content_block_start", "content_block": {"type": block, "name": "f"}},
        {"type": "content_block_delta", "delta": delta},
    ]


def responses(kind):
    return [{"type": f"response.{kind}.delta", "delta": "TEXT"}]


STREAMS = [
    ("chat", [chunk(content="TEXT")]),
    ("chat", [chunk(reasoning_content="TEXT")]),
    ("chat", [chunk(content="<think>"), chunk(content="TEXT")]),
    ("chat", [chunk(tool_calls=[{"function": {"name": "f", "arguments": "TEXT"}}])]),
    ("responses", responses("output_text")),
    ("responses", responses("reasoning_text")),
    ("responses", responses("function_call_arguments")),
    ("anthropic", anthropic("text", type="text_delta", text="TEXT")),
    ("anthropic", anthropic("thinking", type="thinking_delta", thinking="TEXT")),
    ("anthropic", anthropic("thinking", type="signature_delta", signature="TEXT")),
    ("anthropic", anthropic("tool_use", type="input_json_delta", partial_json="TEXT")),
    ("gemini", gemini(text="TEXT")),
    ("gemini", gemini(text="TEXT", thought=True)),
    ("gemini", gemini(functionCall={"name": "f", "args": {"a": "TEXT"}})),
    ("bedrock", [converse.delta(text="TEXT")]),
    ("bedrock", [converse.delta(reasoningContent={"signature": "TEXT"})]),
    ("bedrock", converse.call(0, "c", "f", "TEXT")[:2]),
]


@pytest.mark.parametrize(("format", "events"), STREAMS)
async def test_huge_deltas_take_three_times_the_cap(format, events):
    """That holds with escapes in the text, and a consumer that keeps the latest event."""
    start, end = sse(events[-1]).split(b"TEXT")
    delta = [start, *[b"x" * (2**14 - 2) + b"\\n"] * (CAP * 15 // 16 // 2**14), end]
    opening = sse(*events[:-1])
    if format == "bedrock":
        body = converse.frames(json.loads(b"".join(delta).removeprefix(b"data: ")))
        opening = converse.frames(*events[:-1])
        delta = cut_at(body, range(2**14, len(body), 2**14))

    def respond(request):
        pieces = itertools.chain([opening], itertools.cycle(delta))
        return httpx.Response(200, stream=Pieces(filter(None, pieces)))

    async def flood(max_bytes):
        with pytest.raises(PayloadTooLargeError):
            await read_all(Agent(model, limits=Limits(max_response_bytes=max_bytes)))

    async def read_all(agent):
        async with agent.open_turn("go") as turn:
            async for _ in turn:
                pass

    async with httpx.AsyncClient(transport=httpx.MockTransport(respond)) as client:
        model = FORMATS[format].model(
            "m", base_url="http://127.0.0.1:1", api_key="key", client=client
        )
        await flood(1024)  # imports
        tracemalloc.start()
        try:
            await flood(CAP)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < 3.6 * CAP  # traced sizes include spare capacity, which is never resident
