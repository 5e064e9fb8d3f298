"""Billing, deleting, importing and guarded edits, on every kind of store.

Import these where fixtures give `url` (empty), `released` (fills it from a fixture) and `sql`.
"""

import asyncio
import contextlib
import math
import sys
import time
from random import Random

import pytest
import trio
import trio.testing

from agentloop import (
    Agent,
    Approve,
    AssistantMessage,
    ConfigError,
    ConversationBusyError,
    GuardError,
    HistoryError,
    StoreError,
    TextDelta,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
    tool,
)
from agentloop.hooks import Guard
from agentloop.store import _deleting, _usage, open_store
from agentloop.testing import Call, ScriptedModel, Wait
from tests.store.conformance import ECHO, HANGING, followed, frozen_owner, run, serving, stored
from tests.store.conversations import KILLED_MIGRATING, run_until_killed, texts, titles
from tests.store.released import check_released_store
from tests.support import statuses

DAY = 86400
CHAT = (UserMessage("Tea?"), AssistantMessage("Yes."))
TWO_TURNS = ["one", "heard 1", "two", "heard 3"]
# Half sort before "me/", and half after. Each has a turn, a message, an event and a usage record.
_CROWD = [
    """WITH RECURSIVE each (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM each WHERE n < {size})
    INSERT INTO agentloop_conversations SELECT substr('az', n % 2 + 1, 1) || n, 'r' FROM each""",
    """INSERT INTO agentloop_turns (id, conversation_id, number, metadata, owner, lease_until,
    last_seq, progress, started_at, finished_at, has_usage_record)
    SELECT id, id, 1, '{}', '', 0, 0, '{}', 4e9, 4e9, 1 FROM agentloop_conversations""",
    "INSERT INTO agentloop_messages SELECT id, 1, id, '' FROM agentloop_conversations",
    "INSERT INTO agentloop_events SELECT id, 1, '' FROM agentloop_conversations",
    """INSERT INTO agentloop_usage SELECT id, '', 0, row_number() OVER () + 1000
    FROM agentloop_conversations""",
    "UPDATE agentloop_usage_counter SET number = 101000",
]
KILLED_IN_GUARD = """
import os, signal, sys, trio
from agentloop import Agent, open_scheduler
from agentloop.hooks import Guard
from agentloop.store import open_store
from agentloop.testing import ScriptedModel

async def die(ctx, message):
    os.kill(os.getpid(), signal.SIGKILL)

async def main():
    agent = Agent(ScriptedModel("Hi."), hooks=[Guard(prompt=die)])
    async with open_store(sys.argv[1]) as store, open_scheduler(store=store) as scheduler:
        await scheduler.start_turn(agent, "rude", conversation_id="c", turn_id="edit", keep=2)
        await trio.sleep_forever()

trio.run(main)
"""
needs_sigkill = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")


async def refuse_rudeness(ctx, message):
    if message.text == "rude":
        raise GuardError("No.")


GUARDED = Agent(ECHO.model, hooks=[Guard(prompt=refuse_rudeness)])


def crowd(size):
    return [sql.replace("{size}", str(size)) for sql in _CROWD]


async def say(scheduler, *prompts, agent=ECHO, **options):
    return [await run(scheduler, agent, x, conversation_id="c", **options) for x in prompts]


async def costs_of_each_call(url, count, after=None):
    """`count` gives the database's work so far."""
    costs = []
    async with serving(url) as scheduler:
        store = scheduler.store
        await run(scheduler, ECHO, conversation_id="me/run")
        for call, expected in [
            (lambda: store.import_conversation("me/old", CHAT, updated_at=1), None),
            (lambda: store.import_conversation("me/new", CHAT), None),
            (lambda: store.read_usage(after), 1),
            (lambda: store.delete_conversations(older_than=DAY), 1),
            (lambda: store.delete_conversation("me/run"), True),
            (lambda: store.delete_conversations(prefix="me/", older_than=0), 1),
        ]:
            before, result = count(), await call()
            costs.append(count() - before)
            assert (len(result) if isinstance(result, list) else result) == expected
    return costs


async def test_an_edit_after_another_turn_is_refused(url):
    """Even if `keep` is now past the end, or the conversation is gone."""
    async with serving(url) as scheduler:
        seen, unseen = await say(scheduler, "one", "two")
        for keep in 0, 9, None:
            with pytest.raises(ConversationBusyError):
                await say(scheduler, "ONE", keep=keep, after_turn=seen.turn_id)
        assert await texts(scheduler.store) == TWO_TURNS
        [edit] = await say(scheduler, "ONE", keep=0, after_turn=unseen.turn_id)
        assert await texts(scheduler.store) == ["ONE", "heard 1"]
        await scheduler.store.delete_conversation("c")
        with pytest.raises(ConversationBusyError):
            await say(scheduler, "ONE", keep=0, after_turn=edit.turn_id)
        with pytest.raises(ConfigError, match="names none"):
            await run(scheduler, ECHO, after_turn=edit.turn_id)


@pytest.mark.parametrize(("prompt", "keep"), [("rude", 0), ("rude", 2), (None, 3)])
async def test_a_refused_edit_drops_nothing(url, sql, prompt, keep):
    """Rows, journals and a pause are as they were, until an edit passes."""
    pay = tool(lambda: "paid", name="pay", needs_approval=True)
    payer = Agent(ScriptedModel(Call("pay", id="p"), "Done."), tools=[pay])
    async with serving(url) as scheduler:
        store = scheduler.store
        await say(scheduler, "one")
        [paused] = await say(scheduler, "rude", agent=payer)
        rows = await store.read_messages("c")
        [refused] = await say(scheduler, prompt, agent=GUARDED, keep=keep)
        assert isinstance(refused.error, GuardError) and (await store.latest_turn("c")).is_undone
        assert (await store.read_messages("c"), await titles(store)) == (rows, [("c", "one")])
        assert (await followed(store, paused.turn_id))[-1].pending == paused.pending
        [paid] = await say(scheduler, None, agent=payer, answers={"p": Approve()})
        assert statuses(paid) == ["ok"]

        await say(scheduler, "two", agent=GUARDED, keep=2)
        assert await texts(store) == TWO_TURNS and not (await store.latest_turn("c")).is_undone
        with pytest.raises(StoreError, match="pruned"):
            await followed(store, paused.turn_id)
    assert not sql(url, "SELECT 1 FROM agentloop_undo")


@pytest.mark.parametrize("passes", [False, True])
async def test_a_stopped_edit_stands_only_if_its_guard_has_passed_it(url, passes):
    reached = trio.Event()

    async def check(ctx, message):
        reached.set()
        if not passes:
            await trio.sleep_forever()

    async with serving(url) as scheduler:
        await say(scheduler, "one", "two")
        agent = Agent(ScriptedModel(Wait(math.inf)), hooks=[Guard(prompt=check)])
        edit = await scheduler.start_turn(agent, "ONE", conversation_id="c", keep=0)
        await reached.wait()
        await trio.testing.wait_all_tasks_blocked()
        edit.stop()
        await edit.wait()
        assert await texts(scheduler.store) == (["ONE"] if passes else TWO_TURNS)


@needs_sigkill
@pytest.mark.parametrize("then", ["refuse", "pass", "stop", "go on", "edit"])
async def test_a_crash_while_the_guard_runs_loses_nothing(url, sql, then):
    async with serving(url) as scheduler:
        store, expected = scheduler.store, TWO_TURNS
        await say(scheduler, "one", "two")
        await run_until_killed(KILLED_IN_GUARD, url)
        sql(url, "UPDATE agentloop_turns SET lease_until = 1 WHERE id = 'edit'")
        if then == "refuse":
            await (await scheduler.resume_turn(GUARDED, "edit")).wait()
        elif then == "pass":
            await (await scheduler.resume_turn(ECHO, "edit")).wait()
            expected = ["one", "heard 1", "rude", "heard 3"]
        elif then == "stop":
            await store.request_stop("edit")
        elif then == "go on":
            await say(scheduler, "three", agent=GUARDED)
            expected = [*TWO_TURNS, "three", "heard 5"]
        else:
            with pytest.raises(ConversationBusyError):  # or "two" would be answered in its place
                await say(scheduler, None, keep=3)
            await say(scheduler, "rude", agent=GUARDED, keep=0)
        assert await texts(store) == expected
    assert not sql(url, "SELECT 1 FROM agentloop_undo")


async def test_turns_edits_imports_and_deletions_race_and_each_turn_is_billed_once(url):
    """From three stores. Some of the calls are cancelled before they begin, or soon after."""
    ended = []

    async def act(random):
        async with serving(url) as scheduler:
            store = scheduler.store
            calls = [
                lambda: store.import_conversation("c", CHAT * 2),
                lambda: store.delete_conversation("c"),
                lambda: store.delete_conversations(older_than=0),
                store.read_usage,
            ]
            for _ in range(8):
                prompt, keep = random.choice([("one", None), ("two", 0), ("rude", 2)])
                with contextlib.suppress(ConversationBusyError, HistoryError):
                    ended.extend(await say(scheduler, prompt, agent=GUARDED, keep=keep))
                try:
                    with trio.move_on_after(random.choice([0, 0.001, math.inf])):
                        await random.choice(calls)()
                except (ConversationBusyError, StoreError) as error:
                    assert error.code in (ConversationBusyError.code, "conversation_exists")

    async with open_store(url) as store:
        async with trio.open_nursery() as nursery:
            for seed in range(3):
                nursery.start_soon(act, Random(seed))
        bills = [(x.turn_id, x.status, x.usage) for x in await store.read_usage()]
        assert sorted(bills) == sorted((x.turn_id, x.status, x.usage) for x in ended)
        assert [id for id, _ in await titles(store)] == await store.read_conversations()
    assert all(x.error is None or isinstance(x.error, GuardError) for x in ended)


async def test_a_long_import_is_whole(url):
    async with open_store(url) as store:
        await store.import_conversation("c", CHAT * 700)
        assert await stored(store, "c", page_size=2000) == CHAT * 700


async def test_an_import_is_a_conversation_like_any_other(url):
    """Open calls are closed in their places, and each prompt has a turn, which is not billed."""
    calls = [ToolCall("a", "pay"), ToolCall("b", "pay"), ToolCall("c", "pay", approval="asked")]
    last = [UserMessage("Pay."), AssistantMessage(calls), ToolResultMessage("b", "pay", "paid")]
    async with serving(url) as scheduler:
        store = scheduler.store
        await store.import_conversation("c", iter([*CHAT, *last]), updated_at=1000)
        [listed] = await store.list_conversations()
        assert (listed.title, listed.updated_at) == ("Tea?", 1000)
        history, turns = await stored(store, "c"), await store.read_turns("c")
        assert [each.status for each in history[4:]] == ["interrupted", "ok", "not_run"]
        authors = [row.turn_id for row in await store.read_messages("c")]
        assert authors == [turns[0].id] * 2 + [turns[1].id] * 5
        for error, id, messages, when in [
            (StoreError, "c", CHAT, None),
            (HistoryError, "d", [*last, *CHAT], None),
            (HistoryError, "d", "Tea?", None),
            (HistoryError, "d", [{"role": "user"}], None),
            (ConfigError, "d", CHAT, time.time() * 1000),
            (ConfigError, "d", CHAT, float("nan")),
            (ConfigError, "d", CHAT, True),
        ]:
            with pytest.raises(error):
                await store.import_conversation(id, messages, updated_at=when)
        assert (await store.read_conversations(), await stored(store, "c")) == (["c"], history)
        [edit] = await say(scheduler, "Milk?", keep=2, after_turn=turns[1].id)
        assert await texts(store) == ["Tea?", "Yes.", "Milk?", "heard 3"]
        assert await store.delete_conversation("c")
        assert [each.turn_id for each in await store.read_usage()] == [edit.turn_id]


def test_usage_outlives_deletion_in_order_and_counts_a_subagent_once(url, monkeypatch):
    """From asyncio. A turn's id may recur, and a cursor outlasts every record."""
    monkeypatch.setattr(_usage, "BATCH", 2)
    spent = Usage(input_tokens=10, output_tokens=1, cost=0.25)
    pay = tool(lambda: "paid", name="pay", needs_approval=True)
    child = Agent(ScriptedModel([spent, Call("pay")], [spent, "Paid."]), tools=[pay], name="child")
    model = ScriptedModel([spent, Call("child", {"prompt": "Pay."})], [spent, "Done."])
    parent = Agent(model, tools=[child.as_tool(description="Pays.")])

    async def main():
        async with serving(url) as scheduler:
            store, metadata = scheduler.store, {"plan": "\0", "ag_ui": {"text": "private"}}
            ended = await say(scheduler, "go", agent=parent, metadata=metadata)
            answers = {ended[0].pending[-1].id: Approve()}
            ended += await say(scheduler, None, agent=parent, answers=answers)
            for _ in range(3):
                ended.append(await run(scheduler, ECHO, turn_id="again"))
                await store.delete_conversation("again")
            first = await store.read_usage(limit=3)
            await store.delete_conversation("c")
            records = first + await store.read_usage(first[-1].cursor)
            assert [(x.turn_id, x.status, x.usage, x.usage.cost) for x in records] == [
                (x.turn_id, x.status, x.usage, x.usage.cost) for x in ended
            ]
            assert sum(each.usage.input_tokens for each in records[:2]) == 40
            assert records[0].metadata == {"plan": "\0"}

            await store.prune(usage_through=records[2].cursor)
            assert await store.read_usage() == records[3:]
            await store.prune(older_than=0, usage_through=records[-1].cursor)
            [later] = await say(scheduler, "one")
            for after in None, records[-1].cursor:
                assert [x.turn_id for x in await store.read_usage(after, 1)] == [later.turn_id]
            for cursor in "9" * 16, "again", 1:
                with pytest.raises(ConfigError, match="cursor"):
                    await store.read_usage(cursor)
                with pytest.raises(ConfigError, match="cursor"):
                    await store.prune(usage_through=cursor)

    asyncio.run(main())


@pytest.mark.parametrize("is_deleted", [False, True])
async def test_a_turn_given_up_in_mid_request_is_billed_as_an_estimate(url, is_deleted):
    """Its owner, on waking, adds no second record."""
    async with open_store(url) as store:
        async with frozen_owner(url, HANGING, [TextDelta]):
            assert await (store.delete_conversation("c") if is_deleted else store.request_stop("t"))
        [record] = await store.read_usage()
    assert (record.turn_id, record.status, record.usage.is_estimate) == ("t", "stopped", True)
    assert record.usage.requests == 1 and record.usage.input_tokens > 0


async def test_deleting_many_goes_by_prefix_and_age_and_skips_the_live(url, monkeypatch):
    """A batch that deletes nothing is not the end."""
    monkeypatch.setattr(_deleting, "_CONVERSATIONS_AT_ONCE", 2)
    async with serving(url) as scheduler:
        store = scheduler.store
        for id in "a_/", "a_/3", "a_/4", "a_/5", "ab/1", "A_/1", "b/1":
            await store.import_conversation(id, CHAT, updated_at=1000)
        await run(scheduler, ECHO, conversation_id="a_/3")
        for id in "a_/1", "a_/2":
            await scheduler.start_turn(HANGING, "go", conversation_id=id)
        for careless in {}, {"prefix": ""}, {"prefix": 0, "older_than": 1}, {"older_than": -1}:
            with pytest.raises(ConfigError):
                await store.delete_conversations(**careless)
        assert await store.delete_conversations(prefix="a_/", older_than=DAY) == 3
        assert await store.delete_conversations(prefix="a_/") == 1
        assert await store.delete_conversations(older_than=0) == 3
        assert await store.read_conversations() == ["a_/1", "a_/2"]
        assert await store.was_deleted("b/1") and len(await store.read_usage()) == 1


@needs_sigkill
@pytest.mark.parametrize("version", [1, 2])
async def test_a_released_stores_turns_are_billed_after_a_killed_migration(released, sql, version):
    """So is one that an old process ends later, and one that is deleted while interrupted."""
    await run_until_killed(KILLED_MIGRATING, url := released(version))
    async with open_store(url) as store:
        ended = [await store.get_turn("finished"), await store.latest_turn("paused")]
        assert [(x.turn_id, x.status, x.usage) for x in await store.read_usage()] == [
            (x.id, x.status, x.outcome.usage) for x in ended
        ]
        same = "number, metadata, owner, lease_until, last_seq, progress, started_at"
        for id, end, source in (
            ("late", "finished_at, outcome", "rich"),
            ("cut", "NULL, NULL", "paused"),
        ):
            sql(url, f"INSERT INTO agentloop_conversations VALUES ('{id}', 'r')")
            sql(
                url,
                f"INSERT INTO agentloop_turns (id, conversation_id, {same}, finished_at, outcome)"
                f" SELECT '{id}', '{id}', {same}, {end} FROM agentloop_turns"
                f" WHERE conversation_id = '{source}'",
            )
        await store.delete_conversation("cut")
        assert [(x.turn_id, x.status, x.usage) for x in await store.read_usage()][2:] == [
            ("late", "completed", ended[0].outcome.usage),
            ("cut", "stopped", ended[1].outcome.usage),
        ]
    await check_released_store(url)
