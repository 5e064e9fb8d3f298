"""What a program cannot reach, use up or outlive."""

import sys
import threading
import time

import pytest
import trio

from agentloop import Agent, Limits, ToolFinished
from agentloop.code import CodeMode
from agentloop.code._program import Program
from agentloop.testing import check_cancellation
from tests.code.programs import coder, echo, outcome, price, sandboxes, writer

GATHER = "import asyncio\ns = 'a' * 50_000\nawait asyncio.gather(*[echo(s) for _ in range(900)])"


@pytest.fixture(autouse=True)
def _no_process_is_left():
    yield
    assert not sandboxes()


async def test_no_files_network_or_environment(tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("private")
    monkeypatch.setenv("WORDS", "private")
    for code in f"open({str(secret)!r}).read()", "import os\nos.environ['WORDS']", "import socket":
        assert outcome(await coder(code, echo).run("go"))[0] == "error"


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("while True: pass", "time limit"),
        ("while True: print('x' * 10**6)", "printed over 16 MiB"),
        ("kept = []\nwhile True: kept.append('a' * 10**6)", "memory"),
        ("def down(): down()\ndown()", "RecursionError"),
        ("import time\ntime.sleep(61)", "sleep for over 60 s"),
        ("['a' * 10**6] * 500", "passed on over 4 MiB"),
        ("'a' * 5 * 10**6", "passed on over 4 MiB"),
        ("[10**4000] * 10**4", "passed on over 4 MiB"),
        ("a = [1]\nfor _ in range(40): a = [a, a]\na", "passed on over 4 MiB"),
        ("await echo(['a' * 10**6] * 500)", "passed on over 4 MiB"),
        (GATHER, "passed on over 4 MiB"),
        ("10**5000", "too long a number"),
        ("while True: echo()", "calls at once"),
    ],
)
async def test_excess_gets_an_error_result(code, why):
    mode = CodeMode([echo], max_seconds=0.1 if "time" in why else 10, max_memory_bytes=2**25)
    limits = Limits(max_response_bytes=2**22, max_tool_calls=200)
    status, text = outcome(await Agent(writer(code), tools=[mode], limits=limits).run("go"))
    assert (status, why in text[-300:]) == ("error", True), text[-300:]


async def test_a_limit_may_be_huge():
    mode, limits = CodeMode([price], max_seconds=1e9), Limits(max_tool_calls=sys.maxsize)
    result = await Agent(writer("await price(1)"), tools=[mode], limits=limits).run("go")
    assert outcome(result) == ("ok", "10")


@pytest.mark.parametrize("rest", ["while True: pass", "import time\ntime.sleep(59)"])
async def test_a_stop_ends_the_process_and_the_thread(rest):
    agent = Agent(writer(f"await echo()\n{rest}"), tools=[CodeMode([echo], max_seconds=600)])
    async with agent.open_turn("go") as turn:
        async for event in turn:
            if isinstance(getattr(event, "event", None), ToolFinished):
                await trio.sleep(0.05)
                assert sandboxes() or sys.platform != "linux"
                turn.stop()
    assert (outcome(turn.result)[0], sandboxes()) == ("interrupted", set())


async def test_a_stop_waits_for_a_thread_that_has_yet_to_begin_its_work(monkeypatch):
    began, advance, ended = threading.Event(), Program._advance, []

    def late(self, messages):
        began.set()
        self._is_killed.wait()
        time.sleep(0.05)  # only so that a stop which does not wait is seen
        advance(self, messages)
        ended.append(self._pid)

    monkeypatch.setattr(Program, "_advance", late)
    async with coder("1", echo).open_turn("go") as turn:
        await trio.to_thread.run_sync(began.wait)
        turn.stop()
    assert ended == [None]


def test_a_stop_at_any_moment():
    def invariant(result, deps):
        assert not sandboxes()

    agent = coder("await price(await price(1))", price)
    check_cancellation(agent, "go", invariant=invariant, max_points=15)


async def test_twenty_programs_never_wait_for_each_other():
    arrived, everyone, results = [], trio.Event(), []

    async def meet() -> int:
        arrived.append(1)
        if len(arrived) == 20:
            everyone.set()
        await everyone.wait()
        return len(arrived)

    async def run(agent):
        results.append(outcome(await agent.run("go")))

    agent = coder("await meet()", meet)
    async with trio.open_nursery() as nursery:
        for _ in range(20):
            nursery.start_soon(run, agent)
    assert results == [("ok", "20")] * 20
