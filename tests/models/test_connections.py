"""Real sockets: reuse, closing, backpressure, TLS and proxies."""

import asyncio
import base64
import contextlib
import gc
import socket
import ssl
import subprocess
import sys
import time
import tracemalloc

import httpx
import pytest
import trio
import trio.testing
import trustme

from agentloop import ConfigError, ModelError, TextDelta, UserMessage
from agentloop._http.connections import Connections
from agentloop.models import Request
from agentloop.models._protocol import Reply
from tests.models.servers import (
    CALL,
    END,
    HEAD,
    HELLO,
    agent_at,
    chunked,
    receive_request,
    serving,
    text,
    whole,
)


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def untrusted_tls(authority):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context


@pytest.fixture
def tls(authority, untrusted_tls, tmp_path, monkeypatch):
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return untrusted_tls


@pytest.fixture
def refusing_address():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


async def collect_garbage():
    """Anything left open warns here, which fails the test."""
    gc.collect()
    await trio.testing.wait_all_tasks_blocked()


@pytest.mark.parametrize("secure", [False, True])
async def test_steps_share_a_connection(secure, tls):
    """Three steps use one connection, send back no cookie, and close it unless it has TLS."""
    with_cookie = whole(CALL).replace(b"OK\r\n", b"OK\r\nset-cookie: a=b\r\n")
    replies = with_cookie, whole(CALL), whole(HELLO)
    async with serving(*replies, tls=tls if secure else None) as server:
        assert (await agent_at(server.url).run("go")).text == "hello"
        if not secure:
            await server.all_closed()
    assert server.connections == 1
    assert [request.target for request in server.requests] == [b"/v1/chat/completions"] * 3
    assert not {b"cookie", b"authorization"} & dict(server.requests[1].headers).keys()


async def test_dropped_reused_connection_is_retried_silently():
    """With retries off, a hang-up on a reused connection still costs nothing."""
    async with serving(whole(CALL), None, whole(HELLO)) as server:
        assert (await agent_at(server.url).run("go")).text == "hello"
    assert server.connections == 2


async def test_dropped_new_connection_is_an_error():
    """The silent retry happens once: a hang-up on the new connection is reported."""
    async with serving(whole(CALL), None, None) as server:
        with pytest.raises(ModelError) as caught:
            await agent_at(server.url).run("go")
    assert (caught.value.kind, caught.value.retryable) == ("network", True)
    assert len(server.requests) == 3


async def test_only_a_request_that_arrived_is_counted(refusing_address):
    """A server that hangs up may have read the prompt, and one that was never reached has not."""
    async with serving(None) as server:
        for url, is_counted in (server.url, True), (f"http://{refusing_address}", False):
            with pytest.raises(ModelError) as caught:
                await agent_at(url).run("go")
            assert bool(caught.value.result.usage.input_tokens) == is_counted


@pytest.mark.parametrize("own_client", [False, True])
@pytest.mark.parametrize("deltas", [1, 3000])
async def test_stop_in_mid_reply_closes_the_socket(deltas, own_client):
    """Whether it waits on the server or on the consumer, a stop closes and nothing warns."""
    async with (
        serving(HEAD + chunked(*[text("a")] * deltas)) as server,
        httpx.AsyncClient() as client,
    ):
        agent = agent_at(server.url, client=client if own_client else None)
        async with agent.open_turn("go") as turn:
            async for event in turn:
                if isinstance(event, TextDelta):
                    await trio.testing.wait_all_tasks_blocked()
                    break
        await server.all_closed()
        await collect_garbage()
        assert not client.is_closed
    assert turn.result.status == "stopped"
    assert turn.result.text.startswith("a")


@pytest.mark.parametrize(("scheme", "prompt_size"), [("https", 1), ("http", 16 * 2**20)])
async def test_stop_before_any_response_closes_the_socket(scheme, prompt_size, tls):
    """A stop in the TLS handshake, or in the upload, leaves nothing open."""
    began, stopped = trio.Event(), trio.Event()

    async def stall(stream):
        await stream.receive_some()
        began.set()
        await stopped.wait()
        async for _ in stream:
            pass

    async with serving(converse=stall) as server:
        async with agent_at(f"{scheme}://{server.address}").open_turn("x" * prompt_size):
            await began.wait()
            await trio.testing.wait_all_tasks_blocked()
        stopped.set()
        await server.all_closed()
        await collect_garbage()
    assert server.connections == 1


REQUEST = Request(messages=[UserMessage("go")])


async def test_connections_survive_a_cancellation_at_any_point():
    """However many scheduler ticks a request ran for, the next one of its turn works."""

    async def ask(reply):
        await model.respond(REQUEST, reply)

    async with serving(*[whole(HELLO)] * 200) as server:
        model, connections = agent_at(server.url).model, Connections()
        for ticks in range(40):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ask, Reply(connections=connections))
                for _ in range(ticks):
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
            await ask(reply := Reply(connections=connections))
            assert reply.to_message().text == "hello"
        with trio.CancelScope() as scope:
            scope.cancel()
            await connections.aclose()
        assert not scope.cancelled_caught
        await server.all_closed()
        await collect_garbage()


async def test_respond_without_a_turn_closes_its_connection():
    """A request that belongs to no turn leaves no connection open."""
    async with serving(whole(HELLO)) as server:
        reply = Reply()
        await agent_at(server.url).model.respond(Request(messages=[UserMessage("go")]), reply)
        await server.all_closed()
    assert (reply.to_message().text, reply.origin) == ("hello", "openai-chat:127.0.0.1")


async def test_slow_consumer_blocks_the_server():
    """The socket is not read while the consumer stalls, and nothing is lost afterwards."""
    total, sent = 1500, 0

    async def flood(stream):
        nonlocal sent
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
        await stream.send_all(HEAD)
        for _ in range(total):
            await stream.send_all(chunked(text("a" * 10_000)))
            sent += 1
        await stream.send_all(chunked(HELLO) + END)

    async with serving(flood) as server, agent_at(server.url).open_turn("go") as turn:
        await trio.testing.wait_all_tasks_blocked(0.1)
        assert 0 < sent < total * 0.75
        received = sum([isinstance(event, TextDelta) async for event in turn])
    assert received == total + 1


async def test_request_body_is_dropped_once_sent():
    """While a reply streams, the encoded request is no longer in memory."""
    prompt = "x" * 8 * 2**20
    async with serving(whole(HELLO), HEAD + chunked(text("a"))) as server:
        agent = agent_at(server.url)
        await agent.run("so that imports are not counted")
        tracemalloc.start()
        try:
            async with agent.open_turn(prompt) as turn:
                async for event in turn:
                    if isinstance(event, TextDelta):
                        held, _ = tracemalloc.get_traced_memory()
                        break
        finally:
            tracemalloc.stop()
    assert held < 2 * 2**20


async def test_refused_connection_says_what_to_do(refusing_address):
    """The error names the address and the setting."""
    with pytest.raises(ModelError, match=f"Could not connect to http://{refusing_address}") as got:
        await agent_at(f"http://{refusing_address}").run("go")
    assert "refused" in got.value.message
    assert "base_url=" in got.value.next_action


async def test_untrusted_certificate_is_not_retried(untrusted_tls):
    """No request is sent, and the error says how to trust the authority."""
    async with serving(tls=untrusted_tls) as server:
        with pytest.raises(ModelError, match=r"certificate.*SSL_CERT_FILE") as caught:
            await agent_at(server.url).run("go")
    assert not caught.value.retryable
    assert not server.requests


async def test_https_to_a_plain_server_suggests_http(tls):
    """The commonest slip with a local server gets its own remedy."""

    async def refuse(stream):
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    async with serving(converse=refuse) as server:
        with pytest.raises(ModelError, match="begin base_url= with http://"):
            await agent_at(f"https://{server.address}").run("go")


async def test_missing_certificate_file_names_the_variable(monkeypatch, tmp_path):
    """It matters only to https: plain HTTP loads no certificates."""
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    async with serving(whole(HELLO)) as server:
        assert (await agent_at(server.url).run("go")).text == "hello"
        with pytest.raises(ConfigError, match="SSL_CERT_FILE"):
            await agent_at(f"https://{server.address}").run("go")


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
async def test_http_goes_through_the_proxy(variable, monkeypatch, refusing_address):
    """The proxy gets the whole URL, and its own credentials."""
    async with serving(whole(HELLO)) as proxy:
        monkeypatch.setenv(variable, f"me:secret@{proxy.address}")
        assert (await agent_at(f"http://{refusing_address}").run("go")).text == "hello"
    (request,) = proxy.requests
    assert request.target.decode() == f"http://{refusing_address}/chat/completions"
    token = base64.b64encode(b"me:secret")
    assert dict(request.headers)[b"proxy-authorization"] == b"Basic " + token


async def test_https_is_tunnelled_once(monkeypatch, tls):
    """Two steps share one CONNECT."""
    tunnels = []

    async def pump(source, sink, scope):
        with contextlib.suppress(trio.BrokenResourceError):
            async for data in source:
                await sink.send_all(data)
        scope.cancel()

    async def tunnel(stream):
        tunnels.append((await receive_request(stream)).target.decode())
        port = int(server.address.partition(":")[2])
        async with await trio.open_tcp_stream("127.0.0.1", port) as far, trio.open_nursery() as n:
            await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
            n.start_soon(pump, stream, far, n.cancel_scope)
            n.start_soon(pump, far, stream, n.cancel_scope)

    async with (
        serving(whole(CALL), whole(HELLO), tls=tls) as server,
        serving(converse=tunnel) as proxy,
    ):
        monkeypatch.setenv("HTTPS_PROXY", f"http://{proxy.address}")
        assert (await agent_at(server.url).run("go")).text == "hello"
        await proxy.all_closed()
    assert tunnels == [server.address]


@pytest.mark.parametrize("exempt", ["*", "a.test, 127.0.0.1", "127.0.0.0/8", "{address}"])
async def test_no_proxy_is_honoured(exempt, monkeypatch, refusing_address):
    """A wildcard, a list, a network and a host with its port all go direct."""
    monkeypatch.setenv("HTTP_PROXY", f"http://{refusing_address}")
    async with serving(whole(HELLO)) as server:
        with pytest.raises(ModelError, match=r"through the proxy.*NO_PROXY"):
            await agent_at(server.url).run("go")
        monkeypatch.setenv("NO_PROXY", exempt.format(address=server.address))
        assert (await agent_at(server.url).run("go")).text == "hello"


async def test_invalid_proxy_is_not_quoted(monkeypatch, refusing_address):
    """The error names the variable, not its password."""
    monkeypatch.setenv("HTTP_PROXY", f"ftp://me:hunter2@{refusing_address}")
    with pytest.raises(ConfigError, match="HTTP_PROXY") as caught:
        await agent_at(f"http://{refusing_address}").run("go")
    assert "hunter2" not in str(caught.value)


async def test_error_is_about_the_proxy_that_was_used(monkeypatch, refusing_address):
    """A turn keeps its proxy when the variable changes, and so must the error's advice."""
    monkeypatch.setenv("HTTP_PROXY", f"http://{refusing_address}")
    model = agent_at(f"http://{refusing_address}").model
    connections = Connections()
    for _ in range(2):
        with pytest.raises(ModelError, match="through the proxy"):
            await model.respond(REQUEST, Reply(max_bytes=1000, connections=connections))
        monkeypatch.delenv("HTTP_PROXY", raising=False)


async def test_a_spare_connection_serves_every_host(tls):
    async with serving(*[whole(HELLO)] * 5, tls=tls) as server:
        agent = agent_at(server.url)
        await agent.run("go")
        await trio.to_thread.run_sync(lambda: asyncio.run(agent.run("go")))
        await trio.to_thread.run_sync(agent.run_sync, "go")
        await trio.to_thread.run_sync(trio.run, agent.run, "go")
        assert (await agent_at(server.url).run("go")).text == "hello"
    assert (server.connections, len(server.requests)) == (1, 5)


@pytest.mark.parametrize("fault", ["old", "dirty", "closed"])
async def test_an_unfit_spare_is_not_used(fault, tls, monkeypatch):
    streams = []

    async def answer(stream):
        streams.append(stream)
        await stream.send_all(whole(HELLO))

    async with serving(answer, answer, tls=tls) as server:
        await agent_at(server.url).run("go")
        if fault == "old":
            monkeypatch.setattr(time, "time", lambda now=time.time: now() + 61)
        elif fault == "dirty":
            await streams[0].send_all(whole(text("stale"), HELLO))
        else:
            await streams[0].transport_stream.send_eof()
        result = await agent_at(server.url).run("go")
    assert (result.text, result.usage.requests, server.connections) == ("hello", 1, 2)


async def test_a_spare_does_not_outlast_trust(tls, monkeypatch):
    async with serving(whole(HELLO), whole(HELLO), tls=tls) as server:
        await agent_at(server.url).run("go")
        monkeypatch.delenv("SSL_CERT_FILE")
        with pytest.raises(ModelError, match="certificate"):
            await agent_at(server.url).run("go")


async def test_few_spares_are_kept(tls):
    waiting, all_here = [], trio.Event()

    async def answer(stream):
        waiting.append(stream)
        if len(waiting) % 12 == 0:
            all_here.set()
        await all_here.wait()
        await stream.send_all(whole(HELLO))

    async with serving(*[answer] * 24, tls=tls) as server:
        for _ in range(2):
            all_here = trio.Event()
            async with trio.open_nursery() as nursery:
                for _ in range(12):
                    nursery.start_soon(agent_at(server.url).run, "go")
    assert server.connections == 12 + 4


FORKING = """
import os, sys, warnings
from agentloop import Agent
from agentloop.models import OpenAIChat

warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
agent = Agent(OpenAIChat("m", base_url=sys.argv[1]))
agent.run_sync("go")
if child := os.fork():
    os.waitpid(child, 0)
print(agent.run_sync("go").text)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
async def test_spares_cross_no_fork_and_leave_quietly(tls):
    streams = []

    async def answer(stream):
        streams.append(stream)
        await stream.send_all(whole(HELLO))

    async with serving(*[answer] * 3, tls=tls) as server:
        command = [sys.executable, "-X", "dev", "-c", FORKING, server.url]
        done = await trio.run_process(command, capture_stdout=True, stderr=subprocess.STDOUT)
    assert done.stdout.split() == [b"hello", b"hello"]
    assert streams[0] is streams[2] is not streams[1]
