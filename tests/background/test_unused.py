"""An agent with no background or read-only tool sends the bytes that it always did."""

import functools
import hashlib

import h11
import pytest
import trio

from agentloop import (
    Agent,
    AssistantMessage,
    ModelError,
    TextPart,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    tool,
)
from agentloop.models import Anthropic, Gemini, OpenAIChat, OpenAIResponses

# The SHA-256 of each body, as release 13d3d78 sent it.
SENT = {
    OpenAIChat: "c1358da636e4b8f8",
    OpenAIResponses: "7617d9895e81689b",
    Anthropic: "d7afdb268638648f",
    Gemini: "78afa88649614492",
}
HISTORY = [
    UserMessage("Look it up."),
    AssistantMessage([TextPart("Looking."), ToolCall("c1", "look", '{"word":"a"}')]),
    ToolResultMessage("c1", "look", "Found."),
    UserMessage("Be brief.", source="steer"),
    AssistantMessage([TextPart("A letter.")]),
]


@tool(idempotent=True)
async def look(word: str) -> None:
    """Look a word up."""


async def refuse(body, stream):
    connection = h11.Connection(h11.SERVER)
    while not isinstance(event := connection.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            connection.receive_data(await stream.receive_some())
        elif isinstance(event, h11.Data):
            body += event.data
    await stream.send_all(b"HTTP/1.1 400 Bad Request\r\ncontent-length: 0\r\n\r\n")


@pytest.mark.parametrize("kind", SENT)
async def test_the_same_bytes(nursery, kind):
    serve = functools.partial(trio.serve_tcp, host="127.0.0.1")
    [listener] = await nursery.start(serve, functools.partial(refuse, body := bytearray()), 0)
    url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
    agent = Agent(kind("m", base_url=url, api_key="k"), instructions="Help.", tools=[look])
    with pytest.raises(ModelError):
        await agent.run("And b?", history=HISTORY)
    assert hashlib.sha256(body).hexdigest()[:16] == SENT[kind], body.decode()
