"""Many turns on a model with a limit, in virtual time."""

import collections
import contextvars
import math
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import trio
import trio.testing

from agentloop import Agent, AssistantMessage, ModelError, TextPart
from agentloop.models import Fallback, OpenAIChat, Retry, _rate_limits, _retry
from agentloop.testing import ScriptedModel
from tests.models.servers import HELLO, SSE, mocked


@pytest.fixture(autouse=True)
def seeded_jitter(monkeypatch):
    monkeypatch.setattr(_retry, "_jitter", random.Random(0))


class Limited:
    """Takes `rate` requests a second and `at_once` together, and never the prompt "bad"."""

    name = "limited"
    retry = Retry()

    def __init__(self, rate=1e9, burst=1e9, at_once=math.inf, seconds=0, until=math.inf, **error):
        self.rate, self.burst, self.free, self.seconds = rate, burst, at_once, seconds
        self.until, self.error = until, {"kind": "rate_limit", **error}
        self.room, self.since, self.asked = burst, 0, []

    async def respond(self, request, reply):
        now, prompt = trio.current_time(), request.messages[-1].text
        self.asked.append((prompt, now))
        self.room, self.since = min(self.burst, self.room + self.rate * (now - self.since)), now
        if self.room < 1 or not self.free or now >= self.until or prompt == "bad":
            await trio.sleep(0.02)
            raise ModelError("Busy.", **self.error)
        self.room, self.free = self.room - 1, self.free - 1
        await trio.sleep(self.seconds)
        self.free += 1
        reply.add_text("done")


async def run_all(model, count):
    agent, outcomes = Agent(model), collections.Counter()

    async def run():
        try:
            outcomes[(await agent.run("go")).text] += 1
        except ModelError as error:
            outcomes[error.kind] += 1

    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(run)
    return outcomes


@pytest.mark.parametrize("error", [{}, {"retry_after": 1}, {"kind": "server", "status": 529}])
@pytest.mark.parametrize(
    ("limit", "count", "seconds"),
    [
        ({"rate": 20, "burst": 20}, 150, 30),
        ({"rate": 10, "burst": 1, "seconds": 20}, 60, 70),
        ({"rate": 0.2, "burst": 3}, 30, 300),
        ({"at_once": 5, "seconds": 1}, 60, 45),
        ({"at_once": 2, "seconds": 30}, 20, 600),
        ({"at_once": 1, "seconds": 20}, 2, 70),
    ],
)
async def test_all_finish(limit, count, seconds, error, autojump_clock):
    """Whatever the limit and however it is told, every turn is served in good time."""
    assert await run_all(Limited(**limit, **error), count) == {"done": count}
    assert trio.current_time() < seconds


async def test_no_limit_no_wait(autojump_clock):
    """Nothing is paced until something is refused."""
    model = Limited()
    await run_all(model, 30)
    assert model.asked == [("go", 0)] * 30


@pytest.mark.parametrize(("retry_after", "seconds"), [(None, 5), (10, 50)])
async def test_server_that_serves_nobody(retry_after, seconds, autojump_clock):
    """Each turn fails after its own attempts, and does not wait for the others' first."""
    model = Limited(until=0, retry_after=retry_after)
    assert await run_all(model, 50) == {"rate_limit": 50}
    assert (len(model.asked), trio.current_time() < seconds) == (150, True)


@pytest.mark.parametrize("retry_after", [None, 1])
async def test_server_that_stops_serving(retry_after, autojump_clock):
    """Those in line fail soon after `max_retry_after` has passed with no reply."""
    outcomes = await run_all(Limited(rate=5, burst=5, until=3, retry_after=retry_after), 50)
    assert outcomes["done"] + outcomes["rate_limit"] == 50 > outcomes["done"]
    assert trio.current_time() < 200


async def test_one_refused_request_uses_its_attempts(autojump_clock):
    """The others' success does not keep it going, and it does not slow them."""
    model = Limited()

    async def others():
        for _ in range(20):
            await Agent(model).run("go")
            await trio.sleep(0.25)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(others)
        with pytest.raises(ModelError):
            await Agent(model).run("bad")
    assert [prompt for prompt, _ in model.asked].count("bad") == 3
    assert trio.current_time() == 5


@pytest.mark.parametrize("retry_after", [None, 20])
@pytest.mark.parametrize("count", [2, 10])
async def test_refused_requests_do_not_excuse_each_other(count, retry_after, autojump_clock):
    """They fail after about their own attempts, and the rest stop waiting for them."""
    model = Limited(retry_after=retry_after, seconds=2)

    async def bad():
        with pytest.raises(ModelError):
            await Agent(model).run("bad")

    async with trio.open_nursery() as nursery:
        for second in range(70):
            nursery.start_soon(Agent(model).run, str(second))
            for _ in range(count * (second == 5)):
                nursery.start_soon(bad)
            await trio.sleep(1)
    assert [prompt for prompt, _ in model.asked].count("bad") <= (3 if retry_after else 5) * count
    assert [dict(model.asked)[str(second)] for second in range(55, 70)] == [*range(55, 70)]


@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_each_key_has_its_own_line(is_wrapped, autojump_clock):
    """One tenant's pause holds its own next turn, which then gets a fresh key, and no other's."""
    tenant, keys_given, sent = contextvars.ContextVar("tenant"), [], []

    async def key():
        keys_given.append((tenant.get(), trio.current_time()))
        return tenant.get()

    def serve(request):
        sent.append((request.headers["authorization"].split()[1], trio.current_time()))
        if len(sent) == 1:
            return httpx.Response(429, headers={"retry-after": "30"})
        return httpx.Response(200, headers=SSE, content=HELLO)

    model = mocked(serve, api_key=key, retry=Retry())

    class Wrapper:
        name, retry = "wrapper", Retry()

        async def respond(self, request, reply):
            await model.respond(request, reply)

    agent = Agent(Wrapper() if is_wrapped else model)
    async with trio.open_nursery() as nursery:
        for name in "ann", "ann", "bob":
            tenant.set(name)
            nursery.start_soon(agent.run, "go")
            await trio.sleep(1)
    assert sent[:3] == [("ann", 0), ("bob", 2), ("ann", 30)]
    assert set(sent) <= set(keys_given)
    assert not _rate_limits._by_model.get()


async def test_pause_is_shared_and_can_be_left(autojump_clock):
    """New turns wait out another's Retry-After, unless they stop or have no time for it."""
    model = Limited(rate=0.1, burst=1, retry_after=20)
    agent = Agent(model)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_all, model, 2)
        await trio.sleep(1)
        async with agent.open_turn("stopped") as turn:
            await trio.sleep(1)
            turn.stop()
        assert (turn.result.status, trio.current_time()) == ("stopped", 2)
        with trio.fail_after(5), pytest.raises(ModelError):
            await agent.run("hurried")
        await agent.run("late")
    asked = dict(reversed(model.asked))
    assert ("stopped" in asked, asked["hurried"], asked["late"] >= 20) == (False, 2, True)


async def test_hurried_turns_do_not_prolong_the_pause(autojump_clock):
    """Turns that keep passing the line, and being refused, would hold it for good."""
    agent = Agent(Limited(retry_after=20))

    async def hurry():
        while True:
            await trio.sleep(10)
            with trio.fail_after(5), pytest.raises(ModelError):
                await agent.run("bad")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(hurry)
        with trio.fail_after(200), pytest.raises(ModelError):
            await agent.run("bad")
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("other", ["waits", "answers"])
async def test_a_hook_is_not_taken_for_the_server(other, autojump_clock):
    """A call that is in a hook, as while a summary is written, earns others no extra attempts."""
    asked = []

    def refuse(request):
        asked.append(request)
        return httpx.Response(429)

    class Hook:
        async def around_model(self, ctx, request, call_next):
            await trio.sleep(math.inf if other == "waits" else 0.2)
            return AssistantMessage([TextPart("from a cache")])

    async def run_hooked():
        while True:
            await Agent(model, hooks=[Hook()]).run("go")

    async with httpx.AsyncClient(transport=httpx.MockTransport(refuse)) as client:
        model = OpenAIChat("m", base_url="http://127.0.0.1:1", client=client)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run_hooked)
            await trio.sleep(1)
            with trio.move_on_after(100):
                await run_all(model, 2)
            nursery.cancel_scope.cancel()
    assert len(asked) == 6


async def test_open_requests_show_that_the_server_works(autojump_clock):
    """A server that takes one request at a time, and is slow over it, still serves every turn."""
    is_busy = False

    async def serve(request):
        nonlocal is_busy
        if is_busy:
            return httpx.Response(429)
        is_busy = True
        await trio.sleep(20)
        is_busy = False
        return httpx.Response(200, json={"choices": [{"message": {"content": "done"}}]})

    async with httpx.AsyncClient(transport=httpx.MockTransport(serve)) as client:
        model = OpenAIChat("m", base_url="http://127.0.0.1:1", client=client)
        assert await run_all(model, 4) == {"done": 4}


async def test_fallback_does_not_queue(autojump_clock):
    """What the first model cannot take soon goes to the second."""
    model = Fallback(Limited(rate=0.1, burst=5), ScriptedModel(lambda _: "second"))
    assert await run_all(model, 30) == {"done": 5, "second": 25}
    assert trio.current_time() < 4


def test_one_model_in_several_threads():
    """Runs with clocks of their own each keep their own line."""
    limits = trio.lowlevel.RunVar("limit")

    class Shared:
        name, retry = "shared", Retry()

        async def respond(self, request, reply):
            await limits.get().respond(request, reply)

    async def main(model):
        limits.set(Limited(rate=2, burst=2, retry_after=1))
        return await run_all(model, 20)

    def run(model):
        return trio.run(main, model, clock=trio.testing.MockClock(autojump_threshold=0))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, [Shared()] * 4)) == [{"done": 20}] * 4
