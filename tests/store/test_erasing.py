"""What is dropped from a SQLite store leaves its files, while it stays open."""

import contextlib
import sqlite3
import subprocess
import sys

import pytest
import trio

from agentloop import Agent
from agentloop.store import open_store
from agentloop.testing import ScriptedModel
from tests.store.conformance import ECHO, run, serving

TELLER = Agent(ScriptedModel(lambda _: "zebra fever"))
SEARCH = """
import pathlib, sys
print(sum(x.read_bytes().count(b"zebra") for x in pathlib.Path(sys.argv[1]).iterdir()))
"""


def copies_in(folder):
    # In another process, since closing a file here would drop SQLite's locks on it.
    return int(subprocess.check_output([sys.executable, "-S", "-c", SEARCH, folder]))


@pytest.mark.parametrize("way", ["delete", "edit", "edit and prune"])
async def test_what_is_dropped_is_in_no_file(tmp_path, way):
    """With a second store open on the same file."""
    async with (
        serving(tmp_path / "chat.db") as scheduler,
        open_store(tmp_path / "chat.db") as other,
    ):
        await run(scheduler, ECHO, conversation_id="other")
        agent = ECHO if way == "edit" else TELLER  # an answer is in its turn's journal too
        await run(scheduler, agent, "I have zebra fever. " * 500, conversation_id="c")
        assert await other.read_messages("c") and copies_in(tmp_path)
        if way == "delete":
            await scheduler.store.delete_conversation("c")
        else:
            await run(scheduler, ECHO, conversation_id="c", keep=0)
        if way == "edit and prune":
            await other.prune(older_than=0)
        assert not copies_in(tmp_path)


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
