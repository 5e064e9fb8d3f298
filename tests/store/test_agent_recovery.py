"""Handoffs, guards, tool search, nested pauses and costs, across a crash.

For another kind of store, import these and give `url` and `database` fixtures of its own.
"""

import contextlib
import signal
import sys
from pathlib import Path

import pytest
import trio

from agentloop import (
    Agent,
    HandedOff,
    Limits,
    ToolContext,
    TurnFinished,
    dump_event,
    dump_messages,
    tool,
)
from agentloop.hooks import Guard
from agentloop.store import _recorder
from agentloop.testing import Call, ScriptedModel, check_history
from tests.agents import desk
from tests.store.conformance import ECHO, followed, run, serving, stored
from tests.store.test_recovery import SQLiteFiles, crash_in_tool, hang
from tests.support import of_type, statuses


@pytest.fixture
def url(tmp_path):
    return tmp_path / "chat.db"


@pytest.fixture
def database():
    return SQLiteFiles()


@contextlib.contextmanager
def crashing_at_each_commit(url, database, note=lambda: None):
    """Gives a list that gains a crashed copy of the store, and `note()`, for each commit."""
    crashes, write = [], database.backend.write

    def write_and_crash(backend, job):
        noted = note()
        value = write(backend, job)
        crashes.append((database.crash(url), noted))
        return value

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(database.backend, "write", write_and_crash)
        patch.setattr(_recorder, "_BATCH_SECONDS", 0)
        yield crashes


async def approve_to_the_end(scheduler, agent, result):
    if result.status != "paused":
        return result
    return await run(scheduler, agent, None, conversation_id="c", answers=desk.approvals(result))


async def test_the_desk_resumes_from_every_commit(url, database):
    """It reaches the same answer, with nothing repeated, no hidden tool run and nothing leaked."""
    ran, resumed = [], 0
    agent = desk.make_desk(ran.append)
    with crashing_at_each_commit(url, database, ran.copy) as crashes:
        async with serving(url) as scheduler:
            await approve_to_the_end(
                scheduler, agent, await run(scheduler, agent, conversation_id="c")
            )
    assert ran == ["look_up", "refund", "log"]
    for copy, ran[:] in crashes:
        async with serving(copy) as scheduler:
            store = scheduler.store
            for record in await store.interrupted_turns():
                resumed += 1
                result = await (await scheduler.resume_turn(agent, record.id)).wait()
                assert await stored(store, "c") == result.messages
                events = await followed(store, record.id)
                assert [event.seq for event in events] == list(range(1, len(events) + 1))
                assert of_type(events, TurnFinished) == [events[-1]]
                assert len(of_type(events, HandedOff)) == (record.number == 1)
                assert desk.CARD not in "".join(map(dump_event, events))
                usage = result.usage  # a cut request is estimated
                assert usage.requests - int(usage.cost) in (0, usage.is_estimate)

                result = await approve_to_the_end(scheduler, agent, result)
                assert (result.output, result.agent) == ({"euros": 9}, "billing")
                assert await stored(store, "c") == result.messages
                check_history(result.messages)
                assert len(ran) == len({*ran} - {"wipe"})
    assert resumed >= 10


async def test_a_sub_agents_history_goes_when_its_turn_is_ended_without_an_owner(url, database):
    """Whichever commit was the last, the call that had begun is never said to be "not run"."""
    agent, checked = desk.make_desk(lambda name: None), 0
    async with serving(url) as scheduler:
        paused = await run(scheduler, agent, conversation_id="c")
    with crashing_at_each_commit(url, database) as crashes:
        async with serving(url) as scheduler:
            await approve_to_the_end(scheduler, agent, paused)
    for copy, _ in crashes:
        async with serving(copy) as scheduler:
            for record in await scheduler.store.interrupted_turns():
                checked += 1
                await scheduler.store.request_stop(record.id)
                messages = await stored(scheduler.store, "c")
                [answer] = [x for x in messages if getattr(x, "name", "") == "clerk"]
                assert answer.status in ("interrupted", "ok")
                assert desk.CLERKS_NOTE not in dump_messages(messages)
    assert checked


async def test_a_refusal_outlasts_a_crash_at_every_commit(url, database):
    """Recovery refuses the prompt again, and never asks the model about a history without it."""

    class SlowToStop:
        async def around_model(self, ctx, request, call_next):
            try:
                return await call_next(request)
            finally:
                with trio.CancelScope(shield=True):
                    await trio.sleep(0.3)  # long enough for the lease to be renewed

    agent, resumed = ECHO.replace(hooks=[Guard(prompt=desk.no_poison)]), 0
    async with serving(url) as scheduler:
        before = (await run(scheduler, agent, conversation_id="c")).messages
    with crashing_at_each_commit(url, database) as crashes:
        async with serving(url, lease=0.3) as scheduler:
            await run(
                scheduler,
                agent.replace(hooks=[*agent.hooks, SlowToStop()]),
                "poison",
                conversation_id="c",
            )
    for copy, _ in crashes:
        async with serving(copy) as scheduler:
            for record in await scheduler.store.interrupted_turns():
                resumed += 1
                result = await (await scheduler.resume_turn(agent, record.id)).wait()
                assert (result.status, result.error.code) == ("failed", "guard_refused")
            assert await stored(scheduler.store, "c") == before
    assert resumed >= 2


async def test_a_prompt_that_an_earlier_turn_left_unchecked_leaves_the_store(url):
    """The prompt after it stays, and moves up."""
    agent = ECHO.replace(hooks=[Guard(prompt=desk.no_poison)])
    async with serving(url) as scheduler:
        async with scheduler.open_turn(agent, "poison", conversation_id="c") as turn:
            turn.stop()
        refused = await run(scheduler, agent, "go on", conversation_id="c")
        result = await run(scheduler, agent, "please", conversation_id="c")
        assert await stored(scheduler.store, "c") == result.messages
    assert refused.error.code == "guard_refused"
    assert [message.text for message in result.messages] == ["go on", "please", "heard 2"]


async def test_what_was_spent_before_a_crash_counts_toward_max_cost(url, database):
    """A takeover gives the turn no fresh budget."""
    model = ScriptedModel([desk.A_DOLLAR, Call("hang")], "Done.", price=desk.PRICE)
    agent = Agent(model, tools=[hang], limits=Limits(max_cost=1))
    async with serving(await crash_in_tool(url, database, agent)) as scheduler:
        result = await (await scheduler.resume_turn(agent, "t")).wait()
    assert (result.error.code, result.usage.cost) == ("max_cost_exceeded", 1)


async def test_kill_9_inside_a_sub_agents_approved_call(url, database):
    """The refund is not repeated, and the specialist finishes the turn in another process."""
    command = [sys.executable, "-m", "tests.agents.desk", str(url), "refund"]
    process = await trio.run_process(command, check=False, cwd=Path(__file__).parents[2])
    assert process.returncode == -signal.SIGKILL
    database.expire_leases(url)
    ran = []
    async with serving(url) as scheduler:
        [record] = await scheduler.store.interrupted_turns()
        result = await (await scheduler.resume_turn(desk.make_desk(ran.append), record.id)).wait()
        assert await stored(scheduler.store, "c") == result.messages
    assert (result.output, result.agent, ran) == ({"euros": 9}, "billing", ["log"])
    assert statuses(result).count("interrupted") == 1


async def test_a_toolset_wraps_a_recovered_turn_and_lends_to_its_tools(url, database):
    log = []

    @tool(idempotent=True)
    async def work(ctx: ToolContext):
        return ctx.deps

    class Kit:
        tools = (work,)

        async def around_turn(self, ctx, deps, call_next):
            log.append(await call_next("lent"))
            return log[-1]

    model = ScriptedModel(lambda ask: ask.messages[-1].text if ask.messages[1:] else Call("work"))
    agent, resumed = Agent(model, tools=[Kit()]), 0
    with crashing_at_each_commit(url, database) as crashes:
        async with serving(url) as scheduler:
            await run(scheduler, agent, conversation_id="c")
    for copy, _ in crashes:
        async with serving(copy) as scheduler:
            for record in await scheduler.store.interrupted_turns():
                log.clear()
                result = await (await scheduler.resume_turn(agent, record.id)).wait()
                assert (result.output, log) == ("lent", ["completed"])
                resumed += 1
    assert resumed >= 2
