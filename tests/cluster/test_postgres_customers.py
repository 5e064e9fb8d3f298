"""Billing, deleting, importing and guarded edits on PostgreSQL, and through Temporal."""

import functools
import sys

import psycopg
import pytest
import trio

from agentloop import ConversationBusyError, GuardError
from agentloop.store import _postgres, open_store
from tests.cluster.in_process import Rig
from tests.cluster.test_postgres_conversations import sql, url  # noqa: F401
from tests.cluster.test_postgres_opening import execute
from tests.store.conformance import ECHO, run, serving
from tests.store.conversations import texts
from tests.store.customers import *  # noqa: F403
from tests.store.customers import CHAT, GUARDED, TWO_TURNS, costs_of_each_call, crowd, say
from tests.store.released import FIXTURES

# ruff: noqa: F811

WRITER = """
import sys, trio
from agentloop import Agent, open_scheduler
from agentloop.store import open_store
from agentloop.testing import ScriptedModel

async def work(scheduler, name):
    for n in range(20):
        handle = await scheduler.start_turn(Agent(ScriptedModel("Hi.")), "go", turn_id=f"{name}{n}")
        await handle.wait()
        if n % 2:
            await scheduler.store.delete_conversation(handle.id)

async def main():
    async with open_store(sys.argv[1]) as store, open_scheduler(store=store) as scheduler:
        async with trio.open_nursery() as nursery:
            for task in "xyz":
                nursery.start_soon(work, scheduler, sys.argv[2] + task)

trio.run(main)
"""
BLOCKS = """SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class
WHERE relnamespace = 'public'::regnamespace"""


@pytest.fixture
def released(url):
    def fill(version):
        execute(url, (FIXTURES / f"store-v{version}.sql").read_text(encoding="utf-8"))
        return url

    return fill


async def test_a_slow_commit_is_not_left_behind_a_cursor(url):
    """It holds up neither other endings nor the reader."""
    async with serving(url) as scheduler:
        store, ended = (
            scheduler.store,
            "UPDATE agentloop_turns SET finished_at = {} WHERE id = 'slow'",
        )
        await run(scheduler, ECHO, turn_id="slow")
        execute(url, ended.format("NULL"))
        with psycopg.connect(url) as committing:
            committing.execute(ended.format("started_at"))
            await run(scheduler, ECHO, turn_id="quick")
            [quick] = await store.read_usage()
        [slow] = await store.read_usage(quick.cursor)
        assert (slow.turn_id, quick.turn_id) == ("slow", "quick") and slow.ended_at < quick.ended_at


async def test_readers_miss_and_double_nothing_while_processes_end_and_delete_turns(url):
    seen, written = ([], []), trio.Event()

    async def read(records):
        async with open_store(url) as store:
            while True:
                was_written = written.is_set()
                page = await store.read_usage(records[-1].cursor if records else None, 7)
                records += page
                if was_written and not page:
                    return

    async with trio.open_nursery() as readers:
        for records in seen:
            readers.start_soon(read, records)
        async with trio.open_nursery() as writers:
            for name in "abc":
                writers.start_soon(trio.run_process, [sys.executable, "-c", WRITER, url, name])
        written.set()
    expected = [f"{name}{task}{n}" for name in "abc" for task in "xyz" for n in range(20)]
    assert seen[0] == seen[1] and sorted(each.turn_id for each in seen[0]) == sorted(expected)


async def test_each_call_reads_few_blocks_among_100_000_others(url, monkeypatch):
    """With and without the planner's statistics."""
    blocks, transact = [], _postgres.PostgresConnection._transact

    def counting(work, db):
        [(before,)], value, [(after,)] = db.execute(BLOCKS), work(db), db.execute(BLOCKS)
        blocks.append((after or 0) - (before or 0))
        return value

    monkeypatch.setattr(
        _postgres.PostgresConnection,
        "_transact",
        lambda db, begin, work: transact(db, begin, functools.partial(counting, work)),
    )
    async with open_store(url):
        execute(url, ";".join(crowd(100_000)))
    for number in 101000, 101001:
        costs = await costs_of_each_call(url, lambda: sum(blocks), f"{number:016}")
        assert all(0 < each < 300 for each in costs), costs  # the smallest table has over 500
        execute(url, "ANALYZE")


async def test_edits_imports_and_usage_through_temporal(temporal, url):
    """Only the worker's agent has the guard. An edit that is stopped in the queue is undone."""
    rig = Rig(temporal, url)
    async with rig.client() as client:
        store = client.store
        async with rig.worker(GUARDED):
            await store.import_conversation("c", CHAT)
            ended = await say(client, "one", keep=0) + await say(client, "two")
            with pytest.raises(ConversationBusyError):
                await say(client, "ONE", keep=0, after_turn=ended[0].turn_id)
            ended += await say(client, "rude", keep=2, after_turn=ended[1].turn_id)
        assert (ended[2].error.code, ended[2].messages) == (GuardError.code, ended[0].messages)
        queued = await client.start_turn(ECHO, "ONE", conversation_id="c", keep=0)
        assert not await store.delete_conversations(prefix="c")
        queued.stop()
        ended.append(await queued.wait())
        assert await texts(store) == TWO_TURNS
        assert await store.delete_conversations(prefix="c") == 1
        records = await store.read_usage()
    assert [(x.turn_id, x.usage) for x in records] == [(x.turn_id, x.usage) for x in ended]
