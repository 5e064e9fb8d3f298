import json
import math

import httpx
import pytest
import trio

from agentloop import Agent, ImagePart, ModelError, TextDelta, UserMessage
from agentloop.models import OpenAIChat, Retry
from agentloop.testing import Call, Wait, open_model_server

USER = {"role": "user", "content": "go"}


def agent_for(server, **options):
    return Agent(OpenAIChat("m", base_url=server.base_url, retry=Retry(attempts=1)), **options)


def body_of(*messages):
    return {"model": "m", "stream": True, "messages": messages}


async def post(server, path="/chat/completions", **options):
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        return await client.post(server.base_url + path, **options)


async def connect(server):
    return await trio.open_tcp_stream("127.0.0.1", httpx.URL(server.base_url).port)


async def test_a_tool_calling_turn_uses_one_connection():
    """Requests are decoded back to the neutral values that were sent."""

    async def double(n: int) -> int:
        return n * 2

    prompt = ["look", ImagePart(b"\x89PNG", "image/png")]
    async with open_model_server(Call("double", {"n": 4}), ["Eig", "ht."]) as server:
        result = await agent_for(server, tools=[double], instructions="Be brief.").run(prompt)
    assert (result.text, server.connections) == ("Eight.", 1)
    request = server.requests[1]
    assert (request.instructions, request.tools[0].name) == ("Be brief.", "double")
    assert request.messages[0] == UserMessage(prompt)
    assert request.messages[2] == result.messages[2]


async def test_status_and_retry_after():
    """They become the status line and headers."""
    error = ModelError("Later.", kind="server", status=503, retry_after=1.5)
    async with open_model_server(error) as server:
        response = await post(server, json=body_of(USER))
    assert (response.status_code, response.json()["error"]["message"]) == (503, "Later.")
    assert (response.headers["retry-after"], response.headers["retry-after-ms"]) == ("2", "1500")


def calling(*ids, arguments="{}"):
    calls = [{"id": id, "function": {"name": "f", "arguments": arguments}} for id in ids]
    return {"role": "assistant", "tool_calls": calls}


RESULT = {"role": "tool", "tool_call_id": "a", "content": "1"}


@pytest.mark.parametrize(
    ("messages", "flaw"),
    [
        ([USER, calling("a")], "has no result"),
        ([USER, RESULT], "answers no open call"),
        ([USER, calling("a", "a"), RESULT, RESULT], "two calls have the id"),
        ([USER, {"role": "assistant", "content": " "}, USER], "is empty"),
        ([USER, calling("a", arguments='{"x":'), RESULT], "not a JSON object"),
        ([{"role": "robot"}], "role"),
        ([], "is empty"),
    ],
)
async def test_an_ill_formed_history_gets_400(messages, flaw):
    """It uses up no reply."""
    async with open_model_server("fine") as server:
        response = await post(server, json=body_of(*messages))
        assert response.status_code == 400
        assert flaw in response.json()["error"]["message"]
        assert "fine" in (await post(server, json=body_of(USER))).text


async def test_other_bad_requests_are_answered():
    """A wrong path, bad JSON, an oversized body, bad HTTP and a spent script each get a status."""

    async def chunks():
        yield b"x" * 2000

    async with open_model_server(max_request_bytes=1000) as server:
        assert (await post(server, "/other")).status_code == 404
        assert (await post(server, content=b"{")).status_code == 400
        assert (await post(server, content=b"x" * 2**22)).status_code == 413
        assert (await post(server, content=chunks())).status_code == 413
        assert "ran out of replies" in (await post(server, json=body_of(USER))).text
        async with await connect(server) as stream:
            await stream.send_all(b"hello\r\n\r\n")
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 400")


async def test_a_client_that_leaves_during_a_wait_is_noticed():
    """The server's side of the connection ends too."""
    async with open_model_server(["a", Wait(math.inf)]) as server:
        async with agent_for(server).open_turn("go") as turn:
            async for event in turn:
                if isinstance(event, TextDelta):
                    assert server.open_connections == 1
                    break
        with trio.fail_after(10):
            await server.wait_disconnected()


@pytest.fixture
def many_files():
    resource = pytest.importorskip("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < 2500:
        resource.setrlimit(resource.RLIMIT_NOFILE, (2500, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


async def test_a_thousand_connections_at_once(many_files):
    """No reply begins until every request has arrived."""
    everyone, answered = trio.Event(), []
    body = json.dumps(body_of(USER))
    head = "POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nconnection: close\r\n"

    async def reply(request):
        if len(server.requests) == 1000:
            everyone.set()
        await everyone.wait()
        return "hi"

    async def ask():
        async with await connect(server) as stream:
            await stream.send_all(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
            answered.append(b"[DONE]" in b"".join([data async for data in stream]))

    with trio.fail_after(60):
        async with open_model_server(reply) as server, trio.open_nursery() as nursery:
            for _ in range(1000):
                nursery.start_soon(ask)
    assert (sum(answered), server.connections) == (1000, 1000)


async def test_errors_leave_the_block_bare():
    """Both the body's and a reply function's, and no connection stays open."""
    with pytest.raises(KeyError):
        async with open_model_server() as server:
            raise KeyError
    with pytest.raises(ZeroDivisionError):
        async with open_model_server(lambda request: 1 / 0) as server:
            with trio.fail_after(10):
                await agent_for(server).run("go")
    assert server.open_connections == 0
