"""Plays stored provider traffic to a model. A new wire format is one more entry in `FORMATS`."""

import json
import os
import random
from pathlib import Path

import attrs
import httpx
import pytest

from agentloop import Agent, ModelError
from agentloop._wire.anthropic import AnthropicDecoder
from agentloop._wire.bedrock import BedrockDecoder
from agentloop._wire.chat import ChatDecoder
from agentloop._wire.gemini import GeminiDecoder
from agentloop._wire.reader import ResponseReader
from agentloop._wire.reply import ReplyBuffer
from agentloop._wire.responses import ResponsesDecoder
from agentloop.models import Anthropic, Bedrock, Gemini, OpenAIChat, OpenAIResponses, Retry
from tests.wire.converse import delta, ending, frames

SSE = "text/event-stream"
DONE = b"data: [DONE]\n\n"


def sse(*events):
    return b"".join(b"data: %s\n\n" % json.dumps(event).encode() for event in events)


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


@attrs.frozen
class Format:
    model: type
    decoder: type
    last_reply: bytes  # a plain answer, to end a turn whose first reply called tools


FORMATS = {
    "responses": Format(
        OpenAIResponses,
        ResponsesDecoder,
        sse(
            {"type": "response.output_text.delta", "delta": "Done."}, {"type": "response.completed"}
        ),
    ),
    "gemini": Format(
        Gemini,
        GeminiDecoder,
        sse({"candidates": [{"content": {"parts": [{"text": "Done."}]}, "finishReason": "STOP"}]}),
    ),
    "bedrock": Format(Bedrock, BedrockDecoder, frames(delta(text="Done."), ending())),
    "chat": Format(OpenAIChat, ChatDecoder, sse(chunk("stop", content="Done."))),
}
FORMATS["anthropic"] = Format(
    Anthropic,
    AnthropicDecoder,
    sse(
        {
            "type": "message_start",
            "message": {"content": [{"type": "text", "text": "Done."}], "stop_reason": "end_turn"},
        }
    ),
)


def load_rows(folder):
    """The rows of `folder`, each with its file's `body`. Only the quirks are in the repository."""
    root = Path(__file__).parent if folder == "quirks" else os.environ.get("AGENTLOOP_WIRE_DATA")
    if not root:
        return []
    lines = Path(root, folder, "expected.jsonl").read_text("utf-8").splitlines()
    rows = [json.loads(line) for line in lines]
    return [{**row, "body": Path(root, folder, row["file"]).read_bytes()} for row in rows]


def cases(*folders, formats=FORMATS):
    skip = pytest.mark.skip(reason="AGENTLOOP_WIRE_DATA is not set")
    found = []
    for folder in folders:
        found += [
            pytest.param(row, id=f"{folder}/{row['file']}")
            for row in load_rows(folder)
            if formats is None or row["format"] in formats
        ] or [pytest.param(None, id=folder, marks=skip)]
    return found


def cut_at(body, points):
    edges = [0, *sorted(points), len(body)]
    return [body[edges[i] : edges[i + 1]] for i in range(len(edges) - 1)]


def random_pieces(body, seed):
    rng = random.Random(seed)
    return cut_at(body, [rng.randrange(len(body) + 1) for _ in range(rng.randint(1, 60))])


def single_bytes(body):
    return [body[i : i + 1] for i in range(len(body))]


def read(pieces, *, format="chat", content_type=SSE, max_bytes=2**24):
    """The reply and the `ModelError`, if any, without a turn or HTTP: for many quick reads."""
    reply = ReplyBuffer(max_bytes=max_bytes)
    decoder = FORMATS[format].decoder(reply)
    reader = ResponseReader(decoder, content_type=content_type, max_bytes=max_bytes)
    try:
        for piece in pieces:
            reader.feed(piece)
        reader.finish()
    except ModelError as error:
        return reply, error
    return reply, None


class Pieces(httpx.AsyncByteStream):
    def __init__(self, pieces):
        self._pieces = iter(pieces)

    def __aiter__(self):
        return self

    async def __anext__(self):
        for piece in self._pieces:
            return piece
        raise StopAsyncIteration


@attrs.frozen
class Played:
    result: object
    events: list
    requests: list


async def play(
    pieces=None,
    *,
    format="chat",
    name="m",
    status=200,
    content_type=SSE,
    headers=None,
    prompt="go",
    history=(),
    options=None,
    **agent_options,
):
    """Run a turn whose first response is `pieces`, and whose later ones are a plain answer."""
    requests, events = [], []

    def respond(request):
        requests.append(json.loads(request.content))
        if pieces is None or len(requests) > 1:
            stream = Pieces([FORMATS[format].last_reply])
            return httpx.Response(200, headers={"content-type": SSE}, stream=stream)
        all_headers = {"content-type": content_type, **(headers or {})}
        return httpx.Response(status, headers=all_headers, stream=Pieces(pieces))

    async with httpx.AsyncClient(transport=httpx.MockTransport(respond)) as client:
        model = FORMATS[format].model(
            name,
            **{"base_url": "http://127.0.0.1:1/v1", **(options or {})},
            api_key="key-for-tests",
            retry=Retry(attempts=1),
            client=client,
        )
        agent = Agent(model, **agent_options)
        try:
            async with agent.open_turn(prompt, history=history) as turn:
                async for event in turn:
                    events.append(event)
        except Exception as error:
            if getattr(error, "result", None) is None:
                raise
    return Played(turn.result, events, requests)
