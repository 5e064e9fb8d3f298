"""When a connection is kept, and that it is closed otherwise. Most tests run on both transports."""

import itertools
import socket

import httpx
import pytest
import trio
import trio.testing

from agentloop import Agent, ModelError, Retrying, open_scheduler
from agentloop._http.direct import Socket, _spares
from agentloop.models import OpenAIChat, Retry
from agentloop.testing import Cassette
from tests.http.peers import CHUNKED, GOOD, OK, linked, on_httpcore, says


@pytest.mark.parametrize("then", ["close", "half-close", "reset"])
async def test_peer_leaves_as_the_connection_is_reused(then, context, either_transport):
    """The request is sent again, once."""
    gone = says(then=then)
    async with linked(says(GOOD), gone, says(GOOD), gone, gone, context=context) as link:
        assert (await link.ask())[-1] == (await link.ask())[-1] == b"good"
        assert await link.ask() in ([httpx.RemoteProtocolError], [httpx.ReadError])
        assert len(link.peers) == 3


@pytest.mark.parametrize("then", ["close", "reset"])
@pytest.mark.parametrize("start", [b"H", OK + b"Content-Ty", b"HTTP/1.1 100 Continue\r\n\r\n"])
async def test_a_begun_answer_is_not_asked_for_again(start, then, context, either_transport):
    """Any byte shows that the request arrived."""
    async with linked(says(GOOD), says(start, then=then), context=context) as link:
        await link.ask()
        assert await link.ask() in ([httpx.RemoteProtocolError], [httpx.ReadError])
        assert len(link.peers) == 1


async def test_a_late_hang_up_is_not_taken_for_a_stale_connection(either_transport, mock_clock):
    """The server had time to work on the request, and may charge for it."""

    async def think_and_leave(peer):
        await peer.read_body()
        mock_clock.jump(2)
        await peer.tcp.aclose()

    async with linked(says(GOOD), think_and_leave) as link:
        await link.ask()
        assert await link.ask() == [httpx.RemoteProtocolError]
        assert len(link.peers) == 1


async def test_dropped_request_spares_the_other_idle_connections(either_transport):
    """It goes again on a new one, or a server that drops it would get it once for each."""
    all_asked = trio.Event()

    async def answer_together(peer):
        if len(link.answers) == 4:
            all_asked.set()
        await all_asked.wait()
        reply = b'{"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}'
        await says(OK + b"Content-Length: %d\r\n\r\n%s" % (len(reply), reply))(peer)

    answers = [answer_together] * 3 + [says(then="close")] * 4
    async with linked(*answers) as link, open_scheduler() as scheduler:
        agent = Agent(OpenAIChat("m", base_url=str(link.url), retry=Retry(attempts=1)))
        for turn in [await scheduler.start_turn(agent, "Hi") for _ in range(3)]:
            assert (await turn.wait()).status == "completed"
        assert (await (await scheduler.start_turn(agent, "Hi")).wait()).status == "failed"
        assert (len(link.answers), len(link.peers)) == (2, 4)


@pytest.mark.parametrize("is_taped", [False, True])
async def test_a_resend_is_shown_and_counted(either_transport, is_taped, tmp_path):
    """The server may have read the request, so it is no secret even with one attempt."""
    reply = b'{"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}]}'
    good = says(OK + b"Content-Length: %d\r\n\r\n%s" % (len(reply), reply))
    async with linked(good, says(then="close"), good) as link, open_scheduler() as scheduler:
        model = OpenAIChat("m", base_url=str(link.url), retry=Retry(attempts=1))
        agent = Agent(Cassette(tmp_path / "tape.json", model) if is_taped else model)
        for resends in (0, 1):
            async with scheduler.open_turn(agent, "Hi") as turn:
                seen = [(x.attempt, x.error.code) async for x in turn if isinstance(x, Retrying)]
            result = turn.result
            assert seen == [(1, "model_network")] * resends
            assert (result.text, result.usage.requests) == ("Hi", 1 + resends)


async def test_mocked_network_error_is_not_taken_for_a_stale_connection(monkeypatch):
    """A mock never says that it is connecting."""
    sent = []

    async def fail(self, request):
        sent.append(request)
        assert len(sent) == 1
        raise httpx.ReadError("mocked")

    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", fail)
    agent = Agent(OpenAIChat("m", base_url="http://localhost/v1", retry=Retry(attempts=1)))
    with pytest.raises(ModelError, match="mocked"):
        await agent.run("Hi")


async def test_idle_connection_that_speaks_is_dropped(context, either_transport):
    """Some servers send a 408 before they close an idle connection."""
    async with linked(context=context) as link:
        await link.ask()
        await trio.testing.wait_all_tasks_blocked()
        await link.peers[0].send(b"HTTP/1.1 408 Timeout\r\nContent-Length: 0\r\n\r\n")
        assert (await link.ask())[-1] == b"good"
        await link.peers[0].ended.wait()


async def test_request_that_says_close_is_the_last(either_transport):
    """Even if the server does not say it back."""
    async with linked() as link:
        await link.ask(headers={"Connection": "close"})
        await link.ask()
        assert len(link.peers) == 2


async def test_idle_connection_expires(mock_clock):
    """A router may have forgotten it by then."""
    async with linked(patience=999) as link:
        for pause, connections in (0, 1), (59, 1), (59, 1), (61, 2):
            mock_clock.jump(pause)
            await link.ask()
            assert len(link.peers) == connections


async def test_refusal_during_an_upload_is_read(either_transport):
    """A server may answer and hang up without reading the body."""

    async def refuse(peer):
        await peer.send(b"HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno")
        await peer.tcp.aclose()

    async with linked(refuse) as link:
        assert (await link.ask(bytes(2**24)))[::2] == [413, b"no"]
        assert (await link.ask())[-1] == b"good"


async def test_upload_to_a_fast_reader_lets_other_tasks_run(monkeypatch):
    """Though the socket never makes it wait."""
    turns, turn_of_each_piece = [0], []

    async def count_turns():
        while True:
            turns[0] += 1
            await trio.lowlevel.checkpoint()

    def send(self, data):
        turn_of_each_piece.append(turns[0])
        return len(data)

    async with linked() as link, trio.open_nursery() as nursery:
        await link.ask()
        nursery.start_soon(count_turns)
        with monkeypatch.context() as patch, trio.CancelScope() as scope:

            async def stop(self):
                scope.cancel()
                await trio.lowlevel.checkpoint()

            patch.setattr(socket.socket, "send", send)
            patch.setattr(Socket, "receive", stop)
            await link.ask(bytes(2**23))
        nursery.cancel_scope.cancel()
    assert len(set(turn_of_each_piece)) >= 16


class CancelAtStep(trio.abc.Instrument):
    def __init__(self, steps):
        self.steps, self.scope, self.task = steps, trio.CancelScope(), trio.lowlevel.current_task()

    def after_task_step(self, task):
        if task is self.task:
            self.steps -= 1
            if self.steps == 0:
                self.scope.cancel()


@pytest.mark.parametrize("is_warm", [False, True])
async def test_cancellation_at_every_point(is_warm, context, monkeypatch):
    """The next request gets its own answer, and every socket is closed by us, not by the GC."""
    sockets, original = [], Socket.__init__

    def note(self, connected):
        sockets.append(self)
        original(self, connected)

    monkeypatch.setattr(Socket, "__init__", note)

    async def answer(peer):
        if b"X-Slow" in peer.head:
            await says(OK, CHUNKED[len(OK) :], b"4\r\nslow\r\n", b"0\r\n", b"\r\n")(peer)
        else:
            await says(GOOD)(peer)

    for steps in itertools.count(1):
        async with linked(*[answer] * 3, context=context) as link:
            if is_warm:
                await link.ask()
            trio.lowlevel.add_instrument(canceller := CancelAtStep(steps))
            with canceller.scope:
                result = await link.ask(bytes(600_000), headers={"X-Slow": "1"})
            trio.lowlevel.remove_instrument(canceller)
            assert (await link.ask())[-1] == b"good"
            assert sum(each._socket.fileno() >= 0 for each in sockets) == 1
        _spares.clear()  # a whole response leaves its TLS connection there
        assert all(each._socket.fileno() < 0 for each in sockets)
        if not canceller.scope.cancelled_caught:
            break
    assert steps > 7
    assert result[-1] == b"slow"


@pytest.mark.parametrize("said", [None, b"", OK, CHUNKED, CHUNKED + b"9\r\n: "])
async def test_stalled_peer_times_out(said, context, either_transport, mock_clock):
    """While we send, or at any point of the response. The connection is then closed."""

    async def stall(peer):
        if said is not None:
            await says(said)(peer)
        await trio.testing.wait_all_tasks_blocked(0.01)
        mock_clock.jump(8)
        await failed.wait()
        while await peer.tcp.receive_some():
            pass
        raise EOFError

    failed = trio.Event()
    async with linked(stall, context=context) as link:
        model = OpenAIChat("m", base_url=str(link.url), idle_timeout=7, retry=Retry(attempts=1))
        with pytest.raises(ModelError) as caught:
            await Agent(model).run("a" * (2**23 if said is None else 1))
        assert caught.value.details["setting"] == "idle_timeout"
        failed.set()
        await link.peers[0].ended.wait()


async def test_patch_applies_to_a_connection_that_is_already_pooled():
    """Or a mocked request would reach the real server."""
    async with linked() as link:
        await link.ask()
        with on_httpcore() as seen:
            await link.ask()
        assert seen == [str(link.url)]
        await link.peers[0].ended.wait()
