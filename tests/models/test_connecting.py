"""Connections that stall or cannot be made, and what is logged of those that can."""

import contextlib
import contextvars
import gc
import logging
import subprocess
import sys
import weakref

import httpx
import pytest
import trio

from agentloop import Agent, ModelError
from agentloop.models import OpenAIChat
from tests.models.servers import HELLO, agent_at, serving, whole

KEY = "test-key-0123456789"


@pytest.mark.parametrize("own_client", [False, True])
@pytest.mark.parametrize("stalls", ["lookup", "tls", "proxy"])
async def test_connecting_has_a_limit(stalls, own_client, mock_clock, monkeypatch):
    """Wherever it stalls, the error names the setting, and the socket is closed."""

    async def stall(stream):
        await stream.receive_some()
        mock_clock.jump(31)
        async for _ in stream:
            pass

    class Resolver:
        async def getaddrinfo(self, *_):
            mock_clock.jump(31)
            await trio.sleep_forever()

    async with serving(converse=stall) as server, contextlib.AsyncExitStack() as stack:
        if stalls == "proxy":
            monkeypatch.setenv("https_proxy", f"http://{server.address}")
            monkeypatch.setenv("no_proxy", "")
        elif stalls == "lookup":
            trio.socket.set_custom_hostname_resolver(Resolver())
        client = await stack.enter_async_context(httpx.AsyncClient()) if own_client else None
        with pytest.raises(ModelError, match="connect_timeout=") as caught:
            await agent_at(f"https://{server.address}/v1", client=client).run("go")
        assert caught.value.retryable
        await server.all_closed()


async def test_slow_reply_is_not_slow_connecting(mock_clock):
    """The limit ends when the request is sent."""

    async def think(stream):
        mock_clock.jump(250)
        await stream.send_all(whole(HELLO))

    async with serving(think) as server:
        assert (await agent_at(server.url).run("go")).text == "hello"


@pytest.mark.parametrize("own_client", [False, True])
async def test_no_key_in_any_log(own_client, caplog):
    """Not from the URL, nor echoed in a header. The client's other requests are left alone."""
    echo = f"\r\nx-echo: q{KEY} p{KEY} h{KEY} a{KEY}\r\n".encode()
    replies = whole(HELLO).replace(b"\r\n", echo, 1), whole(HELLO)
    async with serving(*replies) as server, httpx.AsyncClient() as client:
        agent = agent_at(
            f"http://user:p{KEY}@{server.address}/v1?key=q{KEY}",
            api_key=f"a{KEY}",
            extra_headers={"x-key": f"h{KEY}"},
            client=client if own_client else None,
        )
        with caplog.at_level(logging.DEBUG):
            await agent.run("go")
            await client.get(f"{server.url}?page=2")
    assert KEY.encode() in server.requests[0].target
    assert KEY not in caplog.text
    assert ("x-echo" in caplog.text) == own_client  # our own transport logs nothing
    assert "?page=2" in caplog.text


async def test_a_copied_context_keeps_no_key():
    """A task that the caller's client starts during a request may live on, with a copy of ours."""
    contexts = []

    def respond(request):
        contexts.append(contextvars.copy_context())
        return httpx.Response(200, json={"choices": [{"message": {"content": "done"}}]})

    async with httpx.AsyncClient(transport=httpx.MockTransport(respond)) as client:
        model = OpenAIChat("m", base_url="http://127.0.0.1:1", api_key=KEY, client=client)
        await Agent(model).run("go")
    kept = weakref.ref(model)
    del model
    gc.collect()
    assert (len(contexts), kept()) == (1, None)


NO_DESCRIPTORS = """
import resource, socket, trio
from agentloop import Agent, ModelError
from agentloop.models import OpenAIChat, Retry

async def fail(scheme, descriptors):
    url = f"{scheme}://127.0.0.1:{closed.getsockname()[1]}"
    agent = Agent(OpenAIChat("m", base_url=url, retry=Retry(attempts=1)))
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, most))
    try:
        await agent.run("go")
    except ModelError as error:
        print("ulimit" in error.next_action)

async def main():
    for step in [("http", 0), ("http", usual), ("http", 0), ("https", 0), ("https", usual)]:
        await fail(*step)

usual, most = resource.getrlimit(resource.RLIMIT_NOFILE)
with socket.socket() as closed:
    closed.bind(("127.0.0.1", 0))
    trio.run(main)
"""


def test_no_descriptors():
    """Importing, connecting and loading certificates all say so, and work once some are free."""
    done = subprocess.run(
        [sys.executable, "-c", NO_DESCRIPTORS], capture_output=True, text=True, check=False
    )
    assert done.stdout.split() == ["True", "False", "True", "True", "False"], done.stderr
