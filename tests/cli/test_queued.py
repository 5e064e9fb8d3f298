"""A turn that waits for its next Temporal worker, as each reader of the store sees it."""

import contextlib
import sqlite3
import time

import pytest
import trio

from agentloop import Agent
from agentloop.cli import main
from agentloop.testing import Call, ScriptedModel
from tests.asgi.support import events_of, history, leave_at, refusal, say, serving


async def hang() -> None:
    await trio.sleep_forever()


@pytest.fixture
def folder(tmp_path):
    """Its store has a turn whose call was cut off."""

    async def fill():
        agent = Agent(ScriptedModel(Call("hang")), tools=[hang])
        async with serving(agent, tmp_path) as client:
            await leave_at(client, say(), "tool_started")
            with (
                contextlib.closing(sqlite3.connect(tmp_path / "chat.db")) as live,
                contextlib.closing(sqlite3.connect(tmp_path / "queued/chat.db")) as copy,
                copy,
            ):
                live.backup(copy)
                copy.execute("UPDATE agentloop_turns SET lease_until = 0, queued_until = 1e12")

    (tmp_path / "queued").mkdir()
    trio.run(fill)
    return tmp_path / "queued"


def test_history_and_show(folder, capsys, monkeypatch):
    """The wait is not counted as time that the call ran."""
    store = ["--store", str(folder / "chat.db")]
    assert main(["history", "anonymous/t", *store]) == 0
    _, turn_id, role, text = capsys.readouterr().out.splitlines()[0].split()
    assert (role, text) == ("user", "Hi")
    later = time.time() + 600
    monkeypatch.setattr(time, "time", lambda: later)
    assert main(["show", turn_id, *store]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].startswith("queued, 10 min")
    assert lines[2] == "It waits for a Temporal worker."
    assert lines[-1].endswith(" 0 ms interrupted")


def test_the_app_once_no_queue_has_it(folder):
    """The turn shows as resuming and takes no slot, and its cut-off call may have gone through."""
    with contextlib.closing(sqlite3.connect(folder / "chat.db")) as db, db:
        db.execute("UPDATE agentloop_turns SET queued_until = 0")

    async def visit():
        async with serving(Agent(ScriptedModel("Done."), tools=[hang]), folder) as client:
            assert (await history(client))["turn"]["isResuming"]
            assert await client.store.count_live_turns() == 0
            events_of(await client.get("/threads/t/events"))
            page = await history(client)
            assert page["messages"][2]["metadata"] == {"status": "interrupted"}
            assert not page["turn"]["isResuming"]

    trio.run(visit)


def test_the_app(folder):
    """The thread is busy, and its turn can be stopped and rejoined."""

    async def visit():
        async with serving(Agent(ScriptedModel()), folder) as client:
            turn = (await history(client))["turn"]
            assert (turn["status"], turn["lastEventId"]) == ("queued", "1.0.0")
            assert turn["isResuming"]
            assert await client.store.count_live_turns(prefix="anonymous/") == 1
            assert refusal(await client.post("/", json=say(message="m2"))) == (409, "thread_busy")
            assert (await client.post("/threads/t/stop")).json() == {"stopped": True}
            events = events_of(await client.get("/threads/t/events"))
            assert events[-1]["outcome"] == {"type": "cancelled"}

    trio.run(visit)
