"""Recovery from any commit. A crash is a copy of the store, with every lease run out.

For another kind of store, import these and give `url` and `database` fixtures of its own.
"""

import collections
import contextlib
import itertools
import math
import sqlite3
from typing import TypedDict

import pytest
import trio

from agentloop import (
    Agent,
    Approve,
    ConversationBusyError,
    CustomEvent,
    Limits,
    Steered,
    TextDelta,
    ToolContext,
    ToolFinished,
    ToolStarted,
    TurnFinished,
    Usage,
    open_scheduler,
    tool,
)
from agentloop.store import _recorder, _sqlite, open_store
from agentloop.store._store import recorder_of
from agentloop.testing import Call, ScriptedModel, Wait, check_history
from tests.store.conformance import ECHO, HANGING, followed, run, serving, stored
from tests.support import agent_calling, of_type, read_until, statuses

_copies = itertools.count()


class Count(TypedDict):
    n: int


class SQLiteFiles:
    backend = _sqlite.SQLite

    def expire_leases(self, path):
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.executescript("UPDATE agentloop_turns SET lease_until = 0")

    def crash(self, path):
        copy = path.with_name(f"{next(_copies)}.db")
        with (
            contextlib.closing(sqlite3.connect(path)) as source,
            contextlib.closing(sqlite3.connect(copy)) as target,
        ):
            source.backup(target)
        self.expire_leases(copy)
        return copy


@pytest.fixture
def url(tmp_path):
    return tmp_path / "chat.db"


@pytest.fixture
def database():
    return SQLiteFiles()


async def hang(ctx: ToolContext):
    await ctx.emit("began")
    await trio.sleep_forever()


async def crash_in_tool(url, database, agent):
    async with serving(url) as scheduler:
        await scheduler.start_turn(agent, "go", turn_id="t", conversation_id="c")
        async with scheduler.follow("t") as events:
            await read_until(events, CustomEvent)
        return database.crash(url)


async def test_a_new_turn_never_overwrites_a_turn_resumed_while_it_waited(url, database):
    """The history that it read is stale by then."""
    agent = agent_calling(hang)
    copy = await crash_in_tool(url, database, agent)

    async def ask():
        with pytest.raises(ConversationBusyError):
            async with full.open_turn(ECHO, "next", conversation_id="c") as turn:
                await turn.wait()

    async with serving(copy, max_turns=1) as full, serving(copy) as other:
        blocker = await full.start_turn(HANGING, "go")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask)
            while not full.statistics().waiting:
                await full.store.get_turn("t")
            result = await (await other.resume_turn(agent, "t")).wait()
            blocker.stop()
        assert await stored(other.store, "c") == result.messages


@pytest.mark.parametrize("how", ["stop", "second crash"])
async def test_a_begun_idempotent_call_never_turns_into_not_run(url, database, how):
    """Even if the resumed turn ends before it can repeat the call."""
    agent = agent_calling(tool(hang, idempotent=True))
    copy = await crash_in_tool(url, database, agent)
    async with serving(copy, max_turns=1) as scheduler:
        await scheduler.start_turn(HANGING, "go")
        handle = await scheduler.resume_turn(agent, "t")
        if how == "second crash":
            copy = database.crash(copy)
        handle.stop()
        result = await handle.wait()
    async with open_store(copy) as store:
        await store.request_stop("t")
        assert (await stored(store, "c"))[2].status == "interrupted"
    assert statuses(result) == ["interrupted"]


async def test_a_stop_outlasts_a_crash_while_reaping(url, database):
    """The calls that the stop prevented do not run on resume."""
    release, runs = trio.Event(), []

    async def slow(ctx: ToolContext):
        with trio.CancelScope(shield=True):
            await ctx.emit("began")
            await release.wait()

    agent = agent_calling(slow, tool(lambda: runs.append(1), name="pay", sequential=True))
    async with serving(url) as scheduler:
        await scheduler.start_turn(agent, "go", turn_id="t")
        async with scheduler.follow("t") as events:
            await read_until(events, CustomEvent)
        await scheduler.store.request_stop("t", "no!")
        copy = database.crash(url)
        release.set()
    async with serving(copy) as scheduler:
        result = await (await scheduler.resume_turn(agent, "t")).wait()
    assert (result.stop_reason, runs) == ("no!", [])


async def test_an_owner_replaced_through_its_own_store_begins_no_tool(url, database):
    """Two schedulers may share a store."""
    release, runs = trio.Event(), []

    async def wait(ctx: ToolContext):
        await ctx.emit("began")
        await release.wait()

    agent = agent_calling(wait, tool(lambda: runs.append(1), name="pay", sequential=True))
    async with serving(url) as one, open_scheduler(store=one.store) as two:
        old = await one.start_turn(agent, "go", turn_id="t")
        async with one.follow("t") as events:
            await read_until(events, CustomEvent)
        database.expire_leases(url)
        await (await two.resume_turn(agent, "t")).wait()
        release.set()
        result = await old.wait()
    assert (runs, result.status) == ([1], "failed")
    assert result.error.code == "turn_taken_over"


async def test_events_that_waited_for_a_slow_consumer_are_sent_on_resume(url, database):
    """A finished call gets its ToolFinished, and a waiting steer its Steered."""

    async def fill(ctx: ToolContext):
        await ctx.emit("unread")

    agent = agent_calling(fill, limits=Limits(event_buffer=1))
    async with (
        serving(url, lease=0.5) as scheduler,
        scheduler.open_turn(agent, "go", turn_id="t") as turn,
    ):
        await read_until(turn, ToolStarted)
        turn.steer("also")
        with trio.fail_after(5):
            seen = []
            while "ok" not in seen:  # no event tells of it, so it goes with a lease renewal
                await trio.sleep(0.01)
                seen = [getattr(each, "status", "") for each in await stored(scheduler.store, "t")]
        copy = database.crash(url)
    async with serving(copy) as scheduler:
        await (await scheduler.resume_turn(agent, "t")).wait()
        events = of_type(await followed(scheduler.store, "t"), ToolStarted, ToolFinished, Steered)
    assert [type(event) for event in events] == [ToolStarted, ToolFinished, Steered]


async def test_a_turn_resumes_from_every_commit(url, database, monkeypatch):
    """With an approval plus a prompt, a steer, a sub-agent, a barrier and a corrected output."""
    crashes, runs, handles = [], collections.Counter(), []

    async def work(ctx: ToolContext):
        runs[ctx.call_id] += 1
        if ctx.call_id == "look" and handles:
            handles.pop().steer("also")
        await ctx.emit("began")
        await trio.sleep(0.01)

    def reply(request):
        if len(request.messages) == 1:
            return [Call(name, {}, id=name) for name in ("pay", "last", "look")] + [
                Call("sub", {"prompt": "hi"}, id="sub")
            ]
        is_corrected = getattr(request.messages[-1], "source", "") == "correction"
        return '{"n": 7}' if is_corrected else "seven"

    agent = Agent(
        ScriptedModel(reply),
        output=Count,
        tools=[
            tool(work, name="pay", needs_approval=True),
            tool(work, name="last", sequential=True),
            tool(work, name="look", idempotent=True),
            ECHO.as_tool(name="sub", description="Echoes."),
        ],
    )
    answers = dict.fromkeys(("pay", "last", "look", "sub"), Approve())
    write = database.backend.write

    def write_and_crash(backend, job):
        value = write(backend, job)
        crashes.append(database.crash(url))
        return value

    with monkeypatch.context() as patch:
        patch.setattr(database.backend, "write", write_and_crash)
        patch.setattr(_recorder, "_BATCH_SECONDS", 0)
        async with serving(url) as scheduler:
            await run(scheduler, agent, conversation_id="c")
            handles.append(
                handle := await scheduler.start_turn(
                    agent, "and then", conversation_id="c", answers=answers
                )
            )
            result = await handle.wait()
    assert (statuses(result), result.output, handles) == (["ok"] * 4, {"n": 7}, [])
    resumed = 0
    for copy in crashes:
        async with serving(copy) as scheduler:
            for record in await scheduler.store.interrupted_turns():
                resumed += 1
                runs.clear()
                before = await stored(scheduler.store, "c")
                result = await (await scheduler.resume_turn(agent, record.id)).wait()
                assert result.status == ("paused", "completed")[record.number - 1]
                assert await stored(scheduler.store, "c") == result.messages
                begun = {m.call_id for m in before if hasattr(m, "call_id")}
                assert not begun & set(runs) - {"look"}
                if record.number == 2:
                    check_history(result.messages)
                    kept = [m for m in before if getattr(m, "status", "") != "interrupted"]
                    assert all(result.messages.count(m) == 1 for m in kept)
                events = await followed(scheduler.store, record.id)
                assert [event.seq for event in events] == list(range(1, len(events) + 1))
                assert of_type(events, TurnFinished) == [events[-1]]
    assert resumed >= 6


async def test_a_reply_lost_in_a_crash_costs_no_step(url, database):
    """A turn on its last step can still be finished."""
    limits = Limits(max_steps=1)
    async with serving(url) as scheduler:
        await scheduler.start_turn(HANGING.replace(limits=limits), "go", turn_id="t")
        async with scheduler.follow("t") as events:
            await read_until(events, TextDelta)
        copy = database.crash(url)
    async with serving(copy) as scheduler:
        result = await (await scheduler.resume_turn(ECHO.replace(limits=limits), "t")).wait()
    assert (result.status, result.text) == ("completed", "heard 1")


async def test_a_steer_is_written_though_nothing_else_happens(url):
    """It does not wait for the next event, nor for the lease to be renewed."""
    async with serving(url, lease=3600) as scheduler:
        handle = await scheduler.start_turn(agent_calling(hang), "go", conversation_id="c")
        async with scheduler.follow(handle.id) as events:
            await read_until(events, CustomEvent)
        await trio.sleep(0.1)
        handle.steer("and then")
        with trio.fail_after(10):
            while (await stored(scheduler.store, "c"))[-1].text != "and then":  # noqa: ASYNC110
                await trio.sleep(0.02)


async def test_invalid_answers_are_counted_across_a_crash(url, database):
    """A takeover gives the model no more tries than `max_output_retries` allows."""
    agent = Agent(
        ScriptedModel("not JSON", ["{", Wait(math.inf)]),
        output=Count,
        limits=Limits(max_output_retries=1),
    )
    async with serving(url) as scheduler:
        await scheduler.start_turn(agent, "go", turn_id="t")
        async with scheduler.follow("t") as events:
            await read_until(events, TextDelta)
            await read_until(events, TextDelta)
        copy = database.crash(url)
    async with serving(copy) as scheduler:
        agent = agent.replace(model=ScriptedModel("still not", '{"n": 1}'))
        result = await (await scheduler.resume_turn(agent, "t")).wait()
    assert result.error.code == "invalid_output"


async def test_a_request_that_a_crash_cut_is_not_free(url, database):
    """Nothing of its usage was stored, so its input is estimated."""
    async with serving(url) as scheduler:
        cut = Agent(ScriptedModel(["Once", Wait(math.inf)]))
        await scheduler.start_turn(cut, "word " * 3000, turn_id="t")
        async with scheduler.follow("t") as events:
            await read_until(events, TextDelta)
        left = database.crash(url)
    async with serving(left) as scheduler:
        agent = Agent(ScriptedModel(["Done.", Usage(input_tokens=1, output_tokens=1)]))
        usage = (await (await scheduler.resume_turn(agent, "t")).wait()).usage
        assert (await scheduler.store.get_turn("t")).outcome.usage.is_estimate
    assert (usage.requests, usage.is_estimate) == (2, True)
    assert usage.input_tokens > 3000


@pytest.mark.parametrize("is_resumed", [False, True])
async def test_a_sub_agents_request_that_a_crash_cut_is_not_billed_as_exact(
    url, database, is_resumed
):
    """A crash after that request's end leaves the usage exact."""
    exact, go_on = Usage(input_tokens=1, output_tokens=1), trio.Event()
    has_begun = trio.Event()

    async def hang() -> None:
        has_begun.set()
        await trio.sleep_forever()

    async def think(request):
        has_begun.set()
        await go_on.wait()
        return [Call("hang"), exact]

    helper = Agent(ScriptedModel(think), name="helper", description="Help.", tools=[hang])
    agent = Agent(ScriptedModel([Call("helper", {"prompt": "?"}), exact]), tools=[helper.as_tool()])
    left = {}
    async with serving(url) as scheduler:
        await scheduler.start_turn(agent, "go", turn_id="t")
        for is_estimate in True, False:
            await has_begun.wait()
            await recorder_of(scheduler.store).journals["t"].commit()
            left[is_estimate], has_begun = database.crash(url), trio.Event()
            go_on.set()
    for is_estimate, copy in left.items():
        async with serving(copy) as scheduler:
            if is_resumed:
                agent = agent.replace(model=ScriptedModel(["Done.", exact]))
                await (await scheduler.resume_turn(agent, "t")).wait()
            else:
                await scheduler.store.request_stop("t")
            [record] = await scheduler.store.read_usage()
        assert record.usage.is_estimate == is_estimate
        assert record.usage.requests == 2 + is_resumed
        assert (record.usage.input_tokens > record.usage.requests) == is_estimate
