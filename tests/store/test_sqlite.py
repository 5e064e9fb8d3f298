"""The conformance suite on SQLite, and what is particular to a file."""

import contextlib
import shutil
import sqlite3

import pytest
import trio

from agentloop import (
    Agent,
    ConfigError,
    StoreError,
    load_event,
    load_messages,
    tool,
)
from agentloop.store import _schema, open_store
from agentloop.testing import Call, ScriptedModel
from tests.store.conformance import *  # noqa: F403
from tests.store.conformance import ECHO, run, serving, stored
from tests.store.released import FIXTURES, check_released_store
from tests.support import read_all, statuses
from tests.turn.test_dumps import EVENTS, MESSAGES


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat ?#%.db"


@pytest.fixture
def url(path):
    return f"sqlite:///{path}"


def execute(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


@pytest.mark.parametrize("kind", ["text", "other database", "other database in WAL", "newer"])
async def test_a_foreign_or_newer_file_is_refused_untouched(kind, path):
    """Not a byte changes, and nothing appears beside it."""
    if kind == "text":
        path.write_text("Dear diary, " * 100)
    elif kind == "newer":
        async with open_store(path):
            pass
        execute(path, "PRAGMA user_version = 99")
    else:
        execute(path, "PRAGMA journal_mode = WAL;" * ("WAL" in kind) + "CREATE TABLE notes (x)")
    before = path.read_bytes()
    with pytest.raises(StoreError, match="untouched") as caught:
        async with open_store(path):
            pass
    assert caught.value.code == ("newer_store" if kind == "newer" else "foreign_store")
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


async def test_a_new_file_is_private_in_wal_and_may_be_created_by_many_at_once(path):
    """As by the workers of one service."""

    async def use():
        async with serving(path) as scheduler:
            await run(scheduler, ECHO)

    async with trio.open_nursery() as nursery:
        for _ in range(6):
            nursery.start_soon(use)
    assert (path.stat().st_mode & 0o777, path.read_bytes()[18]) == (0o600, 2)


@pytest.mark.parametrize(
    "wrong", ["mysql://user:hunter2@db/x", "sqlite://chat.db", "sqlite:///:memory:", "", None]
)
async def test_a_bad_url_says_what_works(wrong):
    """Without quoting it."""
    with pytest.raises(ConfigError, match=r"sqlite:///relative\.db") as caught:
        async with open_store(wrong):
            pass
    assert "hunter2" not in str(caught.value)


async def test_a_missing_folder_or_file_is_named(path):
    """With create=False nothing is made."""
    for place, options, cause in [
        (path / "x.db", {}, "folder"),
        (path, {"create": False}, "no store"),
    ]:
        with pytest.raises(StoreError, match=cause):
            async with open_store(place, **options):
                pass
    assert not path.exists()


@pytest.mark.parametrize("failing", ["%tool_started%", "%turn_finished%"])
async def test_a_failed_write_fails_that_turn_alone_before_its_tool_runs(failing, path):
    """A turn whose outcome cannot be stored does not claim to have completed."""
    ran = []
    agent = Agent(
        ScriptedModel(Call("pay"), "done"), tools=[tool(lambda: ran.append(1), name="pay")]
    )
    async with serving(path, lease=0.5) as scheduler:
        execute(
            path,
            f"""CREATE TRIGGER full BEFORE INSERT ON agentloop_events
            WHEN NEW.turn_id = 'doomed' AND NEW.body LIKE '{failing}'
            BEGIN SELECT RAISE(ABORT, 'disk is full'); END""",
        )
        with pytest.raises(StoreError, match="disk is full"):
            async with scheduler.open_turn(agent, "go", turn_id="doomed") as turn:
                sibling = await scheduler.start_turn(ECHO, "go")
                last = (await read_all(turn))[-1]
        assert (last.status, (await sibling.wait()).status) == ("failed", "completed")
    assert (ran, statuses(turn.result)) == (
        ([], ["not_run"]) if "tool" in failing else ([1], ["ok"])
    )


async def test_a_migration_is_all_or_nothing(path):
    """A failed one leaves the old version; a good one keeps the data."""
    shutil.copy(FIXTURES / "store-v1.db", path)
    released, change = _schema.MIGRATIONS[:], "ALTER TABLE agentloop_turns ADD COLUMN extra TEXT"
    try:
        _schema.MIGRATIONS.append([change, "not SQL"])
        with pytest.raises(StoreError):
            async with open_store(path):
                pass
        _schema.MIGRATIONS[-1] = [change]
        async with open_store(path) as store:
            assert (await stored(store, "rich"))[:4] == MESSAGES
    finally:
        _schema.MIGRATIONS[:] = released


def test_released_dumps_still_load():
    """Never regenerate these files: add new ones beside them."""
    assert load_messages((FIXTURES / "messages-v1.json").read_bytes()) == MESSAGES
    lines = (FIXTURES / "events-v1.jsonl").read_bytes().splitlines()
    loaded = [load_event(line) for line in lines]
    released = [event for event in EVENTS if type(event) in map(type, loaded)]
    assert loaded == released[: len(lines)]


async def test_a_released_store_still_opens_whole(path):
    """Its history and journal read, its pause is answered and its interrupted turn resumed."""
    shutil.copy(FIXTURES / "store-v1.db", path)
    await check_released_store(path)


async def test_too_old_an_sqlite_is_refused(path, monkeypatch):
    """At opening, and not with a syntax error in the first turn."""
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 23, 1))
    with pytest.raises(StoreError, match=r"older than 3\.24"):
        async with open_store(path):
            pass
    assert not path.exists()
