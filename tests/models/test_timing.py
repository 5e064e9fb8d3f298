"""Timeouts and retries, in virtual time."""

import math
import weakref

import httpx
import pytest
import trio

from agentloop import Agent, Limits, ModelError, Retrying, TextDelta
from agentloop.models import Retry
from tests.models.servers import DONE, FINISH, HELLO, PING, USAGE, mocked, playing, text

TIMEOUTS = {"idle_timeout": 10, "progress_timeout": 30}


def in_turn(*handlers):
    waiting = iter(handlers)
    return lambda request: next(waiting)(request)


async def never_answer(_):
    await trio.sleep_forever()


@pytest.mark.parametrize(
    ("handler", "setting", "seconds"),
    [
        (never_answer, "idle_timeout", 10),
        (playing(4, text("a"), math.inf), "idle_timeout", 14),
        (playing(4, text("a"), *[7, PING] * 99), "progress_timeout", 34),
    ],
)
async def test_timeouts(handler, setting, seconds, autojump_clock):
    """Bytes reset the idle timeout; only content resets the progress timeout."""
    with pytest.raises(ModelError, match=f"{setting}=") as caught:
        await Agent(mocked(handler, **TIMEOUTS)).run("go")
    assert trio.current_time() == seconds
    assert caught.value.retryable


async def test_slow_but_steady_reply_has_no_limit(autojump_clock):
    """Neither timeout bounds the whole reply."""
    result = await Agent(mocked(playing(*[9, text("a")] * 20, DONE), **TIMEOUTS)).run("go")
    assert result.text == "a" * 20


async def test_slow_consumer_counts_toward_no_timeout(autojump_clock):
    """An hour over each event fails nothing, and does not use up the wait for usage."""
    handler = playing(text("a") * 5, 9, PING, 9, text("b") * 5 + FINISH, 1, USAGE, DONE)
    agent = Agent(mocked(handler, **TIMEOUTS), limits=Limits(event_buffer=1))
    async with agent.open_turn("go") as turn:
        async for _ in turn:
            await trio.sleep(3600)
    assert (turn.result.text, turn.result.usage.input_tokens) == ("aaaaabbbbb", 7)


@pytest.mark.parametrize(
    ("tail", "seconds", "tokens"),
    [
        ([math.inf], 2, 5),
        ([0.75, PING] * 99, 2, 5),
        ([1, USAGE, DONE, math.inf], 1.25, 7),
        ([httpx.ReadError("reset")], 0, 5),
        ([USAGE[:20], httpx.RemoteProtocolError("cut")], 0, 5),
    ],
)
async def test_whole_reply_survives_a_bad_ending(tail, seconds, tokens, autojump_clock):
    """After the finish reason, silence or a cut is a success."""
    result = await Agent(mocked(playing(text("a"), FINISH, *tail))).run("go")
    assert (result.text, result.usage.input_tokens) == ("a", tokens)
    assert result.usage.is_estimate == (USAGE not in tail)
    assert trio.current_time() == seconds


@pytest.mark.parametrize("tail", [math.inf, httpx.ReadError("reset")])
async def test_error_survives_a_bad_body(tail, autojump_clock):
    """The status is reported though its body stalls or is cut."""
    with pytest.raises(ModelError, match="no entry") as caught:
        await Agent(mocked(playing(b"no entry", tail, status=401))).run("go")
    assert caught.value.kind == "auth"
    assert trio.current_time() <= 5


async def test_retries_back_off(autojump_clock):
    """A cut stream and a 503 are tried again, and only the last attempt's text is kept."""
    handler = in_turn(playing(text("void")), playing(status=503), playing(HELLO))
    async with Agent(mocked(handler, retry=Retry())).open_turn("go") as turn:
        events = [event async for event in turn if isinstance(event, Retrying | TextDelta)]
    _, first, second, _ = events
    assert (first.attempt, second.attempt) == (1, 2)
    assert 0.5 <= first.delay <= 1 <= second.delay <= 2
    assert trio.current_time() == pytest.approx(first.delay + second.delay)
    assert turn.result.text == "hello"


@pytest.mark.parametrize(("status", "requests"), [(500, 4), (400, 1), (401, 1)])
async def test_attempts_include_the_first(status, requests, autojump_clock):
    """Only retryable errors use them."""
    seen = []
    model = mocked(lambda r: seen.append(r) or httpx.Response(status), retry=Retry(attempts=4))
    with pytest.raises(ModelError):
        await Agent(model).run("go")
    assert len(seen) == requests


async def test_retry_after_is_waited_for(autojump_clock):
    """The wait is never shorter than asked."""
    handler = in_turn(playing(status=429, headers={"retry-after": "20"}), playing(HELLO))
    await Agent(mocked(handler, retry=Retry())).run("go")
    assert 20 <= trio.current_time() <= 21


@pytest.mark.parametrize(("asked", "deadline"), [(61, math.inf), (20, 15)])
async def test_hopeless_wait_is_not_begun(asked, deadline, autojump_clock):
    """Past the cap or the caller's deadline, the error is raised at once."""
    model = mocked(playing(status=429, headers={"retry-after": str(asked)}), retry=Retry())
    with trio.move_on_after(deadline), pytest.raises(ModelError) as caught:
        await Agent(model).run("go")
    assert (caught.value.retry_after, trio.current_time()) == (asked, 0)


async def test_failed_attempt_is_freed_during_the_wait(autojump_clock):
    """A user's model is retried too, and its frames are not held meanwhile."""
    held = weakref.WeakSet()

    class Flaky:
        name = "flaky"
        retry = Retry(initial_delay=50)

        async def respond(self, request, reply):
            local = Flaky()
            held.add(local)
            raise ModelError("Down.", kind="server")

    async with Agent(Flaky()).open_turn("go") as turn:
        await trio.sleep(1)
        assert not held
        turn.stop()
        assert any([isinstance(event, Retrying) async for event in turn])
