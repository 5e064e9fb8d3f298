"""Listing, cutting and paging conversations, and the migration to it, on every kind of store.

Import these where fixtures give `url` (empty), `released_url` (version 1) and `sql` (runs some).
"""

import asyncio
import signal
import sys
from pathlib import Path

import pytest
import trio

from agentloop import (
    Agent,
    Approve,
    AssistantMessage,
    ConfigError,
    ConversationBusyError,
    GuardError,
    HistoryError,
    ImagePart,
    StoreError,
    ToolStarted,
    UserMessage,
    dump_messages,
    tool,
)
from agentloop.hooks import Guard
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel
from tests.store.conformance import ECHO, HANGING, followed, frozen_owner, run, serving, stored
from tests.store.released import check_released_store
from tests.turn.test_dumps import MESSAGES

RELEASED_TITLES = [("crashed", "go"), ("paused", "go"), ("rich", MESSAGES[0].text)]
KILLED_MIGRATING = """
import os, signal, sys, trio
from agentloop.store import _schema, open_store

class Kill(dict):
    def __missing__(self, dialect):
        os.kill(os.getpid(), signal.SIGKILL)

async def main():
    async with open_store(sys.argv[1]):
        pass

_schema.MIGRATIONS[-1].insert(-1, Kill())
trio.run(main)
"""
# Others' ids sort on both sides of "me/", and their turns both before and after its own.
CROWD = """
WITH RECURSIVE each (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM each WHERE n < {count})
INSERT INTO agentloop_listing SELECT {id} || n, {time}, '"title"' FROM each
"""
MINE = CROWD.format(count=60, id="'me/'", time="n")
OTHERS = CROWD.format(count=100_000, id="substr('az', n % 2 + 1, 1)", time="n - 50000")
PAGES = [("", None), ("", (30.0, "me/30")), ("me/", None), ("me/", (30.0, "me/30"))]


async def run_until_killed(script, url):
    command = [sys.executable, "-c", script, url]
    killed = await trio.run_process(command, check=False, cwd=Path(__file__).parents[2])
    assert killed.returncode == -signal.SIGKILL


async def titles(store, **options):
    return [(each.id, each.title) for each in await store.list_conversations(**options)]


async def texts(store):
    return [message.text for message in await stored(store, "c")]


async def test_pages_of_a_literal_prefix_come_newest_first(url, sql):
    """No character is a wildcard, case counts, and equal times lose or repeat nothing."""
    async with serving(url) as scheduler:
        store = scheduler.store
        for id in "a_%/1", "ab%/1", "a_%/\U0001f680", "A_%/1", "a_%/Z", "a_%1", "a_%/1":
            await run(scheduler, ECHO, id, conversation_id=id)
        mine = await store.list_conversations(prefix="a_%/")
        assert [each.id for each in mine] == ["a_%/1", "a_%/Z", "a_%/\U0001f680"]
        assert mine[0].updated_at == (await store.latest_turn("a_%/1")).started_at
        assert await store.list_conversations("a_%/", mine[0].cursor, 1) == mine[1:2]

        sql(url, "UPDATE agentloop_listing SET updated_at = 0.1")
        for prefix, count in ("", 6), ("a_%/", 3):
            seen, cursor = [], None
            while page := await store.list_conversations(prefix, cursor, 2):
                seen, cursor = seen + page, page[-1].cursor
            assert len(seen) == len({each.id for each in seen}) == count
        await store.delete_conversation("a_%/Z")
        assert len(await store.list_conversations("a_%/")) == 2
        for bad in (
            {"before": "é"},
            {"before": "abcd"},
            {"before": 1},
            {"prefix": None},
            {"limit": 0},
        ):
            with pytest.raises(ConfigError):
                await store.list_conversations(**bad)
        with pytest.raises(ConfigError, match=r"prefix=None cannot"):
            await store.count_live_turns(prefix=None)


async def test_the_title_is_the_first_prompt_still_held(url):
    """Be it seeded, without text, with a NUL, refused by a guard or cut."""

    async def refuse(ctx, message):
        raise GuardError("No.")

    guarded = Agent(ECHO.model, hooks=[Guard(prompt=refuse)])
    async with serving(url) as scheduler:
        seed = [AssistantMessage("Welcome."), UserMessage("seed"), AssistantMessage("Yes?")]
        await run(scheduler, ECHO, "later", conversation_id="seeded", history=seed)
        await run(scheduler, ECHO, [ImagePart(b"png", "image/png")], conversation_id="picture")
        await run(scheduler, ECHO, "\0\U0001f680" * 60, conversation_id="nul")
        await run(scheduler, guarded, "secret", conversation_id="c")
        assert await titles(scheduler.store) == [
            ("c", ""),
            ("nul", "\0\U0001f680" * 50),
            ("picture", ""),
            ("seeded", "seed"),
        ]
        for agent, prompt, keep, title in [
            (ECHO, "first", None, "first"),
            (guarded, "secret", None, "first"),
            (ECHO, "anew", 0, "anew"),
            (guarded, "secret", 0, "anew"),
        ]:
            await run(scheduler, agent, prompt, conversation_id="c", keep=keep)
            assert await titles(scheduler.store, limit=1) == [("c", title)]


def test_editing_and_regenerating_from_asyncio(url):
    """The dropped branch is gone with its journals, while its turns' records stay."""

    async def main():
        async with serving(url) as scheduler:
            store = scheduler.store
            for prompt in "one", "two", "three":
                last = await run(scheduler, ECHO, prompt, conversation_id="c")
            edit = await run(scheduler, ECHO, "TWO", conversation_id="c", keep=2)
            assert await texts(store) == ["one", "heard 1", "TWO", "heard 3"]
            assert (await store.read_messages("c"))[2].turn_id == edit.turn_id
            async with scheduler.open_turn(ECHO, None, conversation_id="c", keep=1) as turn:
                await turn.wait()
            assert await texts(store) == ["one", "heard 1"]
            assert (await store.get_turn(last.turn_id)).status == "completed"
            with pytest.raises(StoreError, match="pruned"):
                await followed(store, last.turn_id)
            assert await titles(store) == [("c", "one")]

    asyncio.run(main())


async def test_cutting_a_paused_conversation(url):
    """A bad cut changes nothing, and a call that was dropped can no longer be approved."""
    paid = []
    pay = tool(lambda: paid.append(True), name="pay", needs_approval=True)
    model = ScriptedModel([Call("pay", id="p"), Call("look")])
    agent = Agent(model, tools=[pay, tool(lambda: "seen", name="look")])
    async with serving(url) as scheduler:
        paused = await run(scheduler, agent, conversation_id="c")
        approval = {"answers": {"p": Approve()}}
        for error, options in [
            (HistoryError, {"keep": 2}),
            (HistoryError, {"keep": 4}),
            (ConfigError, {"keep": -1}),
            (ConfigError, {"keep": 0}),  # which leaves nothing to answer
            ((ConfigError, HistoryError), {"keep": 1, **approval}),
        ]:
            with pytest.raises(error):
                await run(scheduler, agent, None, conversation_id="c", **options)
        with pytest.raises(ConfigError, match="names none"):
            await run(scheduler, agent, keep=0)
        assert await stored(scheduler.store, "c") == paused.messages

        await run(scheduler, ECHO, None, conversation_id="c", keep=1)
        with pytest.raises((ConfigError, HistoryError)):
            await run(scheduler, agent, None, conversation_id="c", **approval)
        assert (await texts(scheduler.store), paid) == (["go", "heard 1"], [])


async def test_cutting_an_interrupted_conversation(url):
    """The turn is ended, and neither its "not run" results nor its old owner write past the cut."""
    tools = [tool(trio.sleep_forever, name="hang", sequential=True)]
    agent = Agent(ScriptedModel([Call("hang"), Call("hang"), Call("hang")]), tools=tools)
    async with serving(url) as scheduler:
        async with frozen_owner(url, agent, [ToolStarted]):
            with pytest.raises(HistoryError):
                await run(scheduler, ECHO, conversation_id="c", keep=2)
            assert (await scheduler.store.get_turn("t")).status == "interrupted"
            await run(scheduler, ECHO, "anew", conversation_id="c", keep=0)
        assert await texts(scheduler.store) == ["anew", "heard 1"]
        assert (await scheduler.store.get_turn("t")).status == "stopped"


async def test_a_cut_from_a_stale_read_drops_nothing(url):
    """The conversation goes on elsewhere while the edit waits for a slot."""
    async with serving(url, max_turns=1) as scheduler, serving(url) as other:
        await run(other, ECHO, "one", conversation_id="c")
        blocker = await scheduler.start_turn(HANGING, "go")

        async def edit():
            with pytest.raises(ConversationBusyError):
                async with scheduler.open_turn(ECHO, "ONE", conversation_id="c", keep=0):
                    pass

        async with trio.open_nursery() as nursery:
            nursery.start_soon(edit)
            while not scheduler.statistics().waiting:  # noqa: ASYNC110
                await trio.sleep(0.01)
            await run(other, ECHO, "two", conversation_id="c")
            blocker.stop()
        assert await texts(other.store) == ["one", "heard 1", "two", "heard 3"]


async def test_a_page_of_messages_is_bounded_in_bytes(url):
    """Bytes count, not characters. A larger message comes alone, and none is skipped."""
    history = [UserMessage("é" * size) for size in (500, 500, 500, 5000, 1)]
    size = 2 * len(dump_messages(history[:1]).encode())
    async with serving(url) as scheduler:
        await run(scheduler, ECHO, conversation_id="c", history=history)
        read, pages, after = scheduler.store.read_messages, [], 0
        while page := await read("c", after=after, max_bytes=size):
            pages.append([row.position for row in page])
            after = page[-1].position
        assert pages == [[1, 2], [3], [4], [5, 6, 7]]
        assert len(await read("c", max_bytes=size - 1)) == 1
        assert await read("c", limit=3, max_bytes=2**70) == (await read("c"))[:3]


async def test_a_follower_reads_little_ahead(url):
    """Once the journal is gone, a follower gives only what it held: one large event at most."""
    agent = Agent(ScriptedModel(["x" * 200_000] * 8, record=False))
    async with serving(url) as scheduler:
        await run(scheduler, agent, turn_id="t")
        held = 0
        async with scheduler.follow("t") as events:
            await scheduler.store.prune(older_than=0)
            with pytest.raises(StoreError, match="pruned"):
                async for event in events:
                    held += len(getattr(event, "text", ""))
        assert held <= 200_000


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
async def test_a_migration_that_is_killed_leaves_the_released_store_whole(released_url, sql):
    """The next opening migrates it, with every title and time. Titles are parsed only once."""
    await run_until_killed(KILLED_MIGRATING, released_url)
    async with open_store(released_url) as store:
        assert await titles(store) == await titles(store) == RELEASED_TITLES
        for each in await store.list_conversations():
            assert each.updated_at == (await store.latest_turn(each.id)).started_at
    unsaved = sql(released_url, "SELECT id FROM agentloop_listing WHERE title IS NULL")
    assert unsaved == [("crashed",)]  # whose turn has not ended
    await check_released_store(released_url)


async def test_the_list_follows_what_version_1_writes(released_url, sql):
    """These are the statements of a process that was running before the migration."""

    def add_turn(id, number, time):
        sql(
            released_url,
            "INSERT INTO agentloop_turns (id, conversation_id, number, metadata, owner,"
            " lease_until, last_seq, progress, started_at)"
            f" VALUES ('{id}{number}', '{id}', {number}, '{{}}', '', 0, 0, '{{}}', {time})",
        )

    add_turn("rich", 2, 4e9)
    async with open_store(released_url) as store:
        assert await titles(store, limit=1) == RELEASED_TITLES[2:]
        body = dump_messages([UserMessage("late")])
        sql(released_url, "INSERT INTO agentloop_conversations VALUES ('new', '')")
        add_turn("new", 1, 5e9)
        sql(released_url, f"INSERT INTO agentloop_messages VALUES ('new', 1, 'new1', '{body}')")
        add_turn("paused", 2, 6e9)
        sql(released_url, "DELETE FROM agentloop_conversations WHERE id = 'crashed'")
        assert await titles(store) == [("paused", "go"), ("new", "late"), RELEASED_TITLES[2]]


@pytest.mark.parametrize("change", ["edit", "delete", "recreate", "later edit", "new turn"])
async def test_a_reader_gets_one_version_or_an_error(url, change):
    """Even if the new version has the same messages where the reader stands."""
    async with serving(url) as scheduler:
        store = scheduler.store

        async def say(*prompts, **options):
            for prompt in prompts:
                await run(scheduler, ECHO, prompt, conversation_id="c", **options)

        await say("a", "b", "c")
        messages = store.iter_messages("c", page_size=2)
        read = [await anext(messages) for _ in range(4)]
        if change in ("delete", "recreate"):
            await store.delete_conversation("c")
        if change != "delete":
            await say("x", keep={"edit": 0, "later edit": 4}.get(change))
            await say("b", "y")
        if change in ("later edit", "new turn"):
            assert read + [each async for each in messages] == list(await stored(store, "c"))
        else:
            with pytest.raises(StoreError) as caught:
                await anext(messages)
            assert caught.value.code == "conversation_changed"


@pytest.mark.parametrize("page_size", [1, 100])
async def test_a_reader_does_not_join_a_pause_to_what_followed(url, page_size):
    """The call that was pending would be there with no approval, or with no result."""
    pay = tool(lambda: "paid", name="pay", needs_approval=True)
    agent = Agent(ScriptedModel([Call("pay", id="a"), Call("pay", id="b")], "Done."), tools=[pay])
    async with serving(url) as scheduler:
        await run(scheduler, agent, conversation_id="c")
        paused = await run(scheduler, agent, None, conversation_id="c", answers={"b": Approve()})
        messages = scheduler.store.iter_messages("c", page_size=page_size)
        read = [await anext(messages) for _ in range(2)]
        await run(scheduler, agent, None, conversation_id="c", answers={"a": Approve()})
        if page_size == 1:
            with pytest.raises(StoreError, match="changed"):
                await anext(messages)
        else:
            assert read + [each async for each in messages] == list(paused.messages)
