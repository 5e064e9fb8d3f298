"""A SQLite store whose files were read-only for a while."""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from agentloop import Agent, StoreError, open_scheduler
from agentloop.store import open_store
from agentloop.testing import ScriptedModel

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes")
NOBODY = 65534


async def say(store, prompt):
    async with open_scheduler(store=store) as scheduler:
        turn = await scheduler.start_turn(Agent(ScriptedModel("ok")), prompt, conversation_id="c")
        return [message.text for message in (await turn.wait()).messages]


@pytest.fixture
async def folder(tmp_path):
    """A folder of an ordinary user, whom the test runs as, since root ignores modes."""
    async with open_store(tmp_path / "s.db") as store:
        await say(store, "Import everything now: that user may be unable to read Python's files.")
    with contextlib.ExitStack() as stack:
        if os.getuid() == 0:
            os.setresuid(NOBODY, NOBODY, 0)
            stack.callback(os.setresuid, 0, 0, 0)
        yield Path(stack.enter_context(tempfile.TemporaryDirectory()))


@pytest.mark.parametrize("name", ["s.db", "link.db"])
async def test_mending_the_main_file_is_enough(folder, name):
    """Opening a read-only store leaves read-only files beside it, which the next open mends."""
    path = folder / "s.db"
    (folder / "link.db").symlink_to(path)
    async with open_store(path) as store:
        await say(store, "one")
    path.chmod(0o400)
    with contextlib.suppress(StoreError):
        async with open_store(path):
            pass
    assert not os.access(folder / "s.db-shm", os.W_OK)
    path.chmod(0o600)
    async with open_store(folder / name) as store:
        assert await say(store, "two") == ["one", "ok", "two", "ok"]


@pytest.mark.parametrize("mode", [0o400, 0o200, 0])
async def test_commits_in_a_read_only_log_are_kept(folder, mode):
    """A copy of an open store is what a crash leaves: the newest turn is only in the log."""
    async with open_store(folder / "live.db") as store:
        await say(store, "one")
        for suffix in "", "-wal", "-shm":
            shutil.copy(folder / f"live.db{suffix}", folder / f"s.db{suffix}")
    for suffix in "-wal", "-shm":
        (folder / f"s.db{suffix}").chmod(mode)
    async with open_store(folder / "s.db") as store:
        assert await say(store, "two") == ["one", "ok", "two", "ok"]
        assert (folder / "s.db-wal").stat().st_mode & 0o777 == 0o600


async def test_a_log_that_cannot_be_mended_is_named(folder, monkeypatch):
    """Only its owner may change a file's mode, so the error says which file needs that."""

    def refuse(*args, **kwargs):
        raise PermissionError(1, "Operation not permitted")

    async with open_store(folder / "s.db"):
        pass
    (folder / "s.db-wal").touch(0o400)
    monkeypatch.setattr(os, "chmod", refuse)
    with pytest.raises(StoreError, match=r"s\.db-wal is not writable"):
        async with open_store(folder / "s.db"):
            pass
    assert (folder / "s.db-wal").exists()
