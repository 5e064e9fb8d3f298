"""A program pauses, and goes on later with no finished call run again."""

import sys
from pathlib import Path

import attrs
import pytest
import trio

from agentloop import (
    Approve,
    ConfigError,
    Deny,
    Limits,
    Provide,
    client_tool,
    dump_messages,
    load_messages,
    open_scheduler,
    tool,
)
from agentloop.hooks import Guard
from agentloop.store import open_store
from tests.asgi.support import of_type, post, resume, say, serving
from tests.code.programs import asked, coder, outcome, sandboxes

TWICE = """
    import asyncio
    print("start")
    first = await asyncio.gather(slow(1), pay(10), slow(2))
    try:
        second = await pay(20)
    except RuntimeError as error:
        second = "too dear" in str(error)
    [first, second]
"""


def shop(ran, code=TWICE, **options):
    async def slow(item: int) -> int:
        await trio.sleep(0.01 * item)
        ran.append(item)
        return item

    @tool(needs_approval=True)
    async def pay(cents: float) -> float:
        ran.append(cents)
        return cents

    return coder(code, slow, pay, client_tool("pick"), **options)


async def answer(agent, paused, given):
    (call,) = asked(paused)
    assert not sandboxes()
    history = load_messages(dump_messages(paused.messages))
    return await agent.run(None, history=history, answers={call.id: given})


async def test_two_pauses_with_calls_in_flight_an_edit_and_a_denial():
    result = await shop(ran := []).run("go")
    assert sorted(ran) == [1, 2]
    result = await answer(shop(ran), result, Approve(arguments={"cents": 5.5}))
    result = await answer(shop(ran), result, Deny("too dear"))
    assert (outcome(result), sorted(ran)) == (("ok", "start\n[[1,5.5,2],true]"), [1, 2, 5.5])


async def test_ask_answers_with_no_pause():
    async def ask(ctx, pending):
        return Provide({"a": 1}) if pending.kind == "client" else Approve()

    result = await shop([], "await pay((await pick())['a'] + 0.5)", ask=ask).run("go")
    assert outcome(result) == ("ok", "1.5")


@pytest.mark.parametrize(
    ("value", "text"),
    [("1", "'1'"), ({"a": 1}, "{'a': 1}"), ("a" * 300_000, "Ask for less")],
    ids=["text", "data", "cut"],
)
async def test_a_client_tool(value, text):
    agent = shop([], "repr(await pick())")
    assert text in outcome(await answer(agent, await agent.run("go"), Provide(value)))[1]


DRAW = """
    import datetime, random, time
    drawn = random.random() + time.time() % 1 + datetime.datetime.now().microsecond
    drawn += hash("a") % 7 + len(str(datetime.date.today()))
    drawn == await pay(drawn)
"""


@pytest.mark.parametrize("before", ["", "    await slow(0)\n    await slow(0)"])
async def test_the_clock_and_randomness_repeat(before):
    agent = shop([], before + DRAW)
    assert outcome(await answer(agent, await agent.run("go"), Approve())) == ("ok", "true")


async def test_a_guard_that_keeps_only_the_calls_cannot_change_a_replay():
    async def only_calls(ctx, message):
        return attrs.evolve(message, content=message.calls) if message.calls else None

    outcomes = []
    for code in "import random\nx = random.random()\nx == await pay(x)", DRAW:
        agent = shop([], code, hooks=[Guard(reply=only_calls)])
        outcomes.append(outcome(await answer(agent, await agent.run("go"), Approve())))
    assert outcomes[0] == ("ok", "true")
    assert (outcomes[1][0], "same path" in outcomes[1][1]) == ("error", True)


@pytest.fixture
def url(tmp_path):
    """tests/cluster runs the same tests on PostgreSQL."""
    return str(tmp_path / "chat.db")


async def test_a_stored_program_goes_on(url):
    ran, prompt, answers = [], "go", None
    async with open_store(url) as store:
        for _ in range(3):
            async with (
                open_scheduler(store=store) as scheduler,
                scheduler.open_turn(
                    shop(ran), prompt, conversation_id="c", answers=answers
                ) as turn,
            ):
                result = await turn.wait()
            prompt, answers = None, {call.id: Approve() for call in asked(result)}
    assert (outcome(result)[1], sorted(ran)) == ("start\n[[1,10.0,2],20.0]", [1, 2, 10, 20])


async def test_the_web_app_asks_and_goes_on(tmp_path):
    async with serving(shop(ran := []), tmp_path) as client:
        events = await post(client, say())
        for run in "r2", "r3":
            (waiting,) = events[-1]["outcome"]["interrupts"]
            events = await post(client, resume(waiting["id"], {"approved": True}, run=run))
    assert of_type(events, "TOOL_CALL_RESULT")[-1]["content"] == "start\n[[1,10.0,2],20.0]"
    assert sorted(ran) == [1, 2, 10, 20]


DIES = """
import os, sys, trio
from agentloop import ToolContext, open_scheduler
from agentloop.store import open_store
from tests.code.programs import coder

async def charge(ctx: ToolContext) -> None:
    os.kill(os.getpid(), 9)

async def main():
    async with open_store(sys.argv[1], lease=0.5) as store, open_scheduler(store=store) as turns:
        async with turns.open_turn(coder("await charge()", charge), "go", turn_id="t") as turn:
            await turn.wait()

trio.run(main)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
async def test_after_a_crash_it_is_interrupted_and_never_run_afresh(url):
    ran, command = [], [sys.executable, "-c", DIES, url]
    died = await trio.run_process(command, cwd=Path(__file__).parents[2], check=False)
    assert died.returncode == -9
    await trio.sleep(0.6)  # its lease

    @tool(idempotent=True)
    async def charge() -> None:
        ran.append("charge")

    async with open_store(url) as store, open_scheduler(store=store) as scheduler:
        turn = await scheduler.resume_turn(coder("await charge()", charge), "t")
        result = await turn.wait()
    assert (outcome(result)[0], result.output, ran) == ("interrupted", "done", [])


async def test_a_provided_value_is_under_the_agents_limits():
    limits = Limits(max_tool_result_bytes=1000)
    agent = shop([], "len(await pick())", limits=limits)
    result = await answer(agent, await agent.run("go"), Provide("x" * 2000))
    assert outcome(result)[0] == "error"
    size = Limits().max_tool_result_bytes + 1000
    agent = shop([], "len(await pick())", limits=Limits(max_tool_result_bytes=2 * size))
    result = await answer(agent, await agent.run("go"), Provide("x" * size))
    assert outcome(result) == ("ok", str(size))


async def test_forgotten_deps_that_the_agents_hook_may_need_use_up_no_approval():
    class Audit:
        async def around_tool(self, ctx, call, call_next):
            ctx.deps.append(call.name)
            return await call_next(call)

    agent = shop(ran := [], "await pay(1)", hooks=[Audit()])
    paused = await agent.run("go", deps=[])
    with pytest.raises(ConfigError, match="had deps"):
        await answer(agent, paused, Approve())
    assert not ran
