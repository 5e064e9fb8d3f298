"""A function as `api_key=`."""

import asyncio
import contextvars
import itertools
import logging
import threading
import traceback

import httpx
import pytest
import trio

from agentloop import Agent, ConfigError, ModelError
from agentloop.models import Retry
from tests.models.servers import CALL, HELLO, SSE, mocked, noop

SECRET = "token-0123456789abcdef"


def agent_with(api_key, *bodies, **options):
    sent, bodies = [], list(bodies)

    def handler(request):
        sent.append(request.headers.get("authorization"))
        return httpx.Response(200, headers=SSE, content=bodies.pop(0) if bodies else HELLO)

    return Agent(mocked(handler, api_key=api_key, **options), tools=[noop]), sent


@pytest.mark.parametrize("kind", ["sync", "async", "gives an awaitable", "unhashable object"])
async def test_it_is_asked_for_each_request(kind):
    """Each step sends the key that the function gives then, in the turn's context."""
    tenant, numbers = contextvars.ContextVar("tenant"), itertools.count()

    def key():
        return f"{tenant.get()}{next(numbers)}\n"

    async def async_key():
        return key()

    class Provider(dict):
        async def __call__(self):
            return key()

    functions = {"sync": key, "async": async_key, "unhashable object": Provider()}
    function = functions.get(kind, lambda: async_key())
    agent, sent = agent_with(function, CALL)
    tenant.set("k")
    await agent.run("hi")
    assert sent == ["Bearer k0", "Bearer k1"]


def test_an_async_one_runs_on_the_callers_loop():
    """Under asyncio, the function may use asyncio."""

    async def key():
        await asyncio.sleep(0.001)
        return "k"

    agent, sent = agent_with(key)
    asyncio.run(agent.run("hi"))
    assert sent == ["Bearer k"]


async def test_one_that_blocks_holds_up_neither_the_loop_nor_a_stop():
    """The turn stops while the function is still blocked, and sends nothing."""
    began, release, token = trio.Event(), threading.Event(), trio.lowlevel.current_trio_token()

    def key():
        token.run_sync_soon(began.set)
        assert release.wait(10)

    agent, sent = agent_with(key)
    async with agent.open_turn("hi") as turn:
        await began.wait()
        turn.stop()
    release.set()
    assert (turn.result.status, sent) == ("stopped", [])


async def test_it_has_the_connect_timeout(autojump_clock):
    """One that hangs fails as the network does, so it is tried again."""
    agent, _ = agent_with(trio.sleep_forever, connect_timeout=7, retry=Retry(attempts=1))
    with pytest.raises(ModelError, match=r"api_key= function in 7 s") as caught:
        await agent.run("hi")
    assert caught.value.retryable


@pytest.mark.parametrize(("error", "kind"), [(ValueError, "auth"), (ConnectionError, "network")])
async def test_its_error_is_told_by_type_alone(error, kind):
    """The text of its exception, which may hold a secret, is in no traceback."""

    def key():
        raise error(SECRET)

    with pytest.raises(ModelError, match=error.__name__) as caught:
        await agent_with(key)[0].run("hi")
    assert (caught.value.kind, caught.value.__context__) == (kind, None)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


async def test_its_key_is_hidden_when_a_server_quotes_it(caplog):
    """The key is in no error, log or repr."""
    caplog.set_level(logging.DEBUG)
    refusal = httpx.Response(401, json={"error": {"message": f"bad {SECRET}"}})
    model = mocked(lambda _: refusal, api_key=lambda: SECRET)
    with pytest.raises(ModelError, match=r"bad \[hidden\]") as caught:
        await Agent(model).run("hi")
    assert SECRET not in f"{caught.value!r}{caught.value.details}{caplog.text}{model!r}"


async def test_what_it_gives_is_checked(monkeypatch):
    """`None` is no key, never the operator's, and what no header can carry is refused."""
    monkeypatch.setenv("OPENAI_API_KEY", "operator")
    agent, sent = agent_with(lambda: None)
    await agent.run("hi")
    assert sent == [None]
    for bad in ("a\r\nb: c", {"token": "t"}):
        with pytest.raises(ConfigError, match="api_key= function's result"):
            await agent_with(lambda bad=bad: bad)[0].run("hi")
