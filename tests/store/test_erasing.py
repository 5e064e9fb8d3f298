"""What is dropped from a SQLite store leaves its files, while it stays open."""

import contextlib
import functools
import re
import shutil
import sqlite3
import subprocess
import sys
from random import Random

import pytest
import trio

from agentloop import Agent, AssistantMessage, StoreError, tool
from agentloop.store import _sqlite, open_store
from agentloop.store._deleting import delete_conversation
from agentloop.testing import Call, ScriptedModel
from tests.store.conformance import ECHO, run, serving
from tests.store.conversations import run_until_killed
from tests.store.customers import GUARDED, needs_sigkill
from tests.store.released import FIXTURES

TELLER = Agent(ScriptedModel(lambda _: "zebra fever"))
ADD_TURN = """INSERT INTO agentloop_turns (id, conversation_id, number, metadata, owner,
lease_until, last_seq, progress, started_at) VALUES (?, ?, 1, '{}', '', 0, 0, '{}', 0)"""
CHANGE_TURN = "UPDATE agentloop_turns SET metadata = ? WHERE id = ?"
ADD_MESSAGE = "INSERT INTO agentloop_messages VALUES (?, ?, ?, ?)"
SEARCH = """
import pathlib, sys
print(sum(x.read_bytes().count(b"zebra") for x in pathlib.Path(sys.argv[1]).iterdir()))
"""
KILLED_REWRITING = """
import os, signal, sys, trio
from agentloop.store import _sqlite, open_store

def die_with_neighbours_out(db, dropped, rewrite=_sqlite.rewrite_around):
    def note(sql):
        if last[0].startswith("DELETE FROM agentloop_messages WHERE rowid >"):
            os.kill(os.getpid(), signal.SIGKILL)
        last[0] = sql

    last = [""]
    db.execute("PRAGMA cache_size = 1")  # so that the half-done work is in the log
    db.set_trace_callback(note)
    rewrite(db, dropped)

async def main():
    async with open_store(sys.argv[1]) as store:
        await store.delete_conversation("c")

_sqlite._MAX_REBUILT_BYTES, _sqlite.rewrite_around = 0, die_with_neighbours_out
trio.run(main)
"""


def copies_in(folder):
    # In another process, since closing a file here would drop SQLite's locks on it.
    return int(subprocess.check_output([sys.executable, "-S", "-c", SEARCH, folder]))


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("way", ["delete", "delete many", "edit", "guarded edit"])
async def test_what_is_dropped_is_in_no_file(tmp_path, monkeypatch, way, is_large):
    """With a second store open on the same file."""
    if is_large:
        monkeypatch.setattr(_sqlite, "_MAX_REBUILT_BYTES", 0)
    async with (
        serving(tmp_path / "chat.db") as scheduler,
        open_store(tmp_path / "chat.db") as other,
    ):
        await run(scheduler, ECHO, conversation_id="other")
        await run(scheduler, TELLER, "I have zebra fever. " * 500, conversation_id="c")
        assert await other.read_messages("c") and copies_in(tmp_path)
        if way == "delete":
            await scheduler.store.delete_conversation("c")
        elif way == "delete many":
            await scheduler.store.delete_conversations(prefix="c")
        else:
            await run(scheduler, ECHO if way == "edit" else GUARDED, conversation_id="c", keep=0)
        assert not copies_in(tmp_path)


async def test_metadata_goes_with_its_usage_record(tmp_path, monkeypatch):
    """The web app's notes go with the conversation."""
    monkeypatch.setattr(_sqlite, "_MAX_REBUILT_BYTES", 0)
    async with serving(tmp_path / "chat.db") as scheduler:
        store = scheduler.store
        for key in "ag_ui", "tenant", "other":
            await run(scheduler, ECHO, turn_id=key, metadata={key: "zebra" * (key != "other")})
            records = await store.read_usage()
            await store.delete_conversation(key)
            assert bool(copies_in(tmp_path)) == (key != "ag_ui")
        await store.prune(usage_through=records[1].cursor)
        assert not copies_in(tmp_path) and await store.read_usage() == records[2:]


async def test_a_copy_in_unused_space_goes_too(tmp_path):
    """SQLite leaves such copies as rows move, and an older release may have as it changed them."""
    async with serving(tmp_path / "chat.db") as scheduler:
        await run(scheduler, TELLER, "zebra " * 9000, conversation_id="c")
        with contextlib.closing(sqlite3.connect(tmp_path / "chat.db")) as older, older:
            older.execute("PRAGMA secure_delete = OFF")
            older.execute("DELETE FROM agentloop_messages")
        await scheduler.store.delete_conversation("c")
        assert not copies_in(tmp_path)


async def test_a_long_read_only_delays_it(tmp_path, caplog):
    """Turns run meanwhile, and no later write is needed."""
    async with serving(tmp_path / "chat.db") as scheduler:
        await run(scheduler, TELLER, conversation_id="c")
        with contextlib.closing(sqlite3.connect(tmp_path / "chat.db")) as backup:
            backup.execute("BEGIN")
            backup.execute("SELECT * FROM agentloop_messages").fetchall()
            assert await scheduler.store.delete_conversation("c")
            assert (await run(scheduler, ECHO)).status == "completed"
            assert copies_in(tmp_path) and caplog.text.count("Deleted data is still") == 1
        with trio.fail_after(30):
            while copies_in(tmp_path):  # noqa: ASYNC110
                await trio.sleep(0.1)


def test_a_large_store_keeps_no_copy_of_rows_that_moved(tmp_path, monkeypatch):
    """Rows move between pages as others grow and go, and `secure_delete` misses what they leave."""
    monkeypatch.setattr(_sqlite, "_MAX_REBUILT_BYTES", 0)
    random, path = Random(1), tmp_path / "chat.db"
    names = [f"c{n}" for n in range(30)]

    def fill(db):
        for name in names:
            db.execute("INSERT INTO agentloop_conversations VALUES (?, 'r')", [name])
            db.execute(ADD_TURN, [name, name])
        for position in range(700):
            name = random.choice(names)
            text = f"<{name}>" * random.choice([10, 20, 40, 100, 300, 1200])
            db.execute(ADD_MESSAGE, [name, position, name, text])
            db.execute("INSERT INTO agentloop_events VALUES (?, ?, ?)", [name, position, text])
            db.execute(CHANGE_TURN, [f'{{"ag_ui": "{text[:900]}"}}', name])

    with contextlib.closing(_sqlite.SQLite(path, create=True)) as store:
        store._writer.execute("PRAGMA synchronous = OFF")
        store.write(fill)
        random.shuffle(names)
        for name in names[:15]:
            store.write(functools.partial(delete_conversation, conversation_id=name))
        kept = store.read(lambda db: db.execute("SELECT id FROM agentloop_listing"))
        assert store.read(lambda db: db.execute("PRAGMA integrity_check")) == [("ok",)]
    found = set(re.findall(r"<(c\d+)>", path.read_bytes().decode("latin-1")))
    assert found == set(names[15:]) == {name for (name,) in kept}


@needs_sigkill
async def test_rewriting_changes_no_neighbour_even_if_killed(tmp_path, monkeypatch):
    """Nor a trigger. Another store has the file open throughout."""
    monkeypatch.setattr(_sqlite, "_MAX_REBUILT_BYTES", 0)
    path = tmp_path / "chat.db"

    def dump():
        with contextlib.closing(sqlite3.connect(path)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            return set(db.iterdump())

    async with serving(path) as scheduler:
        for id in "abcde":
            await run(scheduler, ECHO, "\0é" * 500, conversation_id=id, turn_id=id)
        await scheduler.store.read_usage()
        before = dump()
        await run_until_killed(KILLED_REWRITING, path)
        assert dump() == before
        await scheduler.store.delete_conversation("c")
        kept = {x for x in before if "'c'" not in x or "agentloop_usage" in x}
        assert {x for x in dump() if 'INTO "agentloop_deleted"' not in x} == kept


async def test_few_long_neighbours_are_rewritten(tmp_path, monkeypatch):
    """Or a deletion would cost as much as a hundred of others' attachments."""
    monkeypatch.setattr(_sqlite, "_MAX_REBUILT_BYTES", 0)
    async with open_store(tmp_path / "chat.db") as store:
        messages = [AssistantMessage("x" * (9000 + 397 * n)) for n in range(60)]
        for id, history in ("a", messages), ("c", messages[:1]), ("z", messages):
            await store.import_conversation(id, history)
        db = store._database.backend._writer.raw
        before = db.total_changes
        await store.delete_conversation("c")
        assert db.total_changes - before < 2 * 40


async def test_a_large_store_of_an_older_release_is_rebuilt_once(tmp_path, monkeypatch):
    """What it pruned may be anywhere in the file."""
    monkeypatch.setattr(_sqlite, "_MAX_REBUILT_BYTES", 0)
    path = shutil.copy(FIXTURES / "store-v2.db", tmp_path)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as older:
        older.execute("PRAGMA secure_delete = OFF")
        older.execute("INSERT INTO agentloop_events VALUES ('finished', 99, ?)", ["zebra" * 99999])
        older.execute("DELETE FROM agentloop_events WHERE last_seq = 99")
    async with serving(path) as scheduler:
        await scheduler.store.delete_conversation("rich")
        assert not copies_in(tmp_path)
        await run(scheduler, TELLER, "zebra" * 99999, conversation_id="c")
        await scheduler.store.delete_conversation("c")
        assert not copies_in(tmp_path)
    assert (tmp_path / "store-v2.db").stat().st_size > 400_000  # so not rebuilt again


async def test_an_edit_drops_a_pending_call_from_its_turns_record(tmp_path):
    """Earlier turns keep their journals."""
    pay = tool(lambda note: "paid", name="pay", needs_approval=True, schema={"type": "object"})
    agent = Agent(ScriptedModel(Call("pay", {"note": "zebra"})), tools=[pay])
    async with serving(tmp_path / "chat.db") as scheduler:
        first = await run(scheduler, ECHO, conversation_id="c")
        paused = await run(scheduler, agent, conversation_id="c")
        await run(scheduler, ECHO, conversation_id="c", keep=2)
        assert paused.pending and not copies_in(tmp_path)
        assert await scheduler.store.read_events(first.turn_id)
        with pytest.raises(StoreError, match="pruned"):
            await scheduler.store.read_events(paused.turn_id)
