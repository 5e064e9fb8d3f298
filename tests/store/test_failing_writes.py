"""What a caller is told of a stored turn stays true, and a live turn keeps its conversation."""

import contextlib
import gc
import sqlite3
import time
import weakref

import pytest
import trio

from agentloop import Agent, ConversationBusyError, ModelError, StoreError, ToolResultMessage
from agentloop.store import _recorder, _sqlite, open_store
from agentloop.testing import Call, ScriptedModel
from tests.store.conformance import ECHO, serving
from tests.store.test_recovery import SQLiteFiles


class Shop:
    """Its model waits for `go_on`, and then calls `pay`."""

    def __init__(self, reply=None):
        self.asked, self.go_on, self.payments = trio.Event(), trio.Event(), 0
        self.agent = Agent(ScriptedModel(self.answer), tools=[self.pay])
        self.reply = reply or Call("pay")

    async def answer(self, request):
        if isinstance(request.messages[-1], ToolResultMessage):
            return "done"
        self.asked.set()
        await self.go_on.wait()
        return self.reply

    async def pay(self):
        self.payments += 1

    async def start(self, scheduler):
        handle = await scheduler.start_turn(self.agent, "go", turn_id="t", conversation_id="c")
        await self.asked.wait()
        return handle


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.db"


def execute(path, sql):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(sql)


@contextlib.contextmanager
def full_disk(path, table="turns", verb="UPDATE"):
    fault = "BEGIN SELECT RAISE(ABORT, 'disk is full'); END"
    execute(path, f"CREATE TRIGGER fault BEFORE {verb} ON agentloop_{table} {fault}")
    yield
    execute(path, "DROP TRIGGER fault")


async def last_event(store):
    with trio.fail_after(10):
        async with store.follow("t") as events:
            return [event async for event in events][-1]


async def test_a_stop_that_cannot_be_stored_raises(path):
    """The turn stops all the same, and the store says so once it can."""
    async with serving(path) as scheduler:
        handle = await Shop().start(scheduler)
        with full_disk(path), pytest.raises(StoreError, match="disk is full"):
            await scheduler.store.request_stop("t")
        assert (await handle.wait()).status == "stopped"
        assert (await last_event(scheduler.store)).status == "stopped"


async def test_a_stop_sent_through_a_replaced_owner_reaches_the_new_one(path):
    """The old owner has not heard yet that it was replaced."""
    shop = Shop()
    async with serving(path, lease=600) as old, serving(path, lease=0.5) as new:
        await shop.start(old)
        await trio.sleep(0.1)
        SQLiteFiles().expire_leases(path)
        handle = await new.resume_turn(shop.agent, "t")
        assert await old.store.request_stop("t", "enough")
        with trio.fail_after(10):
            assert (await handle.wait()).stop_reason == "enough"


@pytest.mark.parametrize(
    ("reply", "status"),
    [(Call("pay"), "failed"), ("done", "completed"), (ModelError("No.", kind="auth"), "failed")],
)
async def test_an_ending_waits_for_writes_to_work_again(path, reply, status):
    """So the caller hears only what the store says too."""
    shop = Shop(reply)
    async with serving(path) as scheduler:
        handle = await shop.start(scheduler)
        with full_disk(path):
            shop.go_on.set()
            with trio.move_on_after(0.3) as waiting:
                await handle.wait()
        assert waiting.cancelled_caught
        assert (await handle.wait()).status == status
        assert (await scheduler.store.get_turn("t")).status == status
    assert shop.payments == 0


async def test_a_turn_whose_events_cannot_be_stored_still_ends_in_the_store(path):
    """A smaller write says that it failed, and what it used."""
    shop = Shop("poison")
    async with serving(path, lease=0.3) as scheduler:
        handle = await shop.start(scheduler)
        execute(
            path,
            "CREATE TRIGGER fault BEFORE INSERT ON agentloop_events WHEN NEW.body LIKE '%poison%'"
            " BEGIN SELECT RAISE(ABORT, 'too big'); END",
        )
        shop.go_on.set()
        result = await handle.wait()
        assert "may_resume" not in result.error.details
        assert (await scheduler.store.get_turn("t")).outcome.error.message == result.error.message
        [bill] = await scheduler.store.read_usage()
        assert bill.usage == result.usage and bill.usage.requests == 1


async def test_an_outage_longer_than_the_lease_is_owned_up_to_and_then_settled(path):
    """The error says that the end is not stored, and this process goes on trying to store it."""
    shop = Shop()
    async with serving(path, lease=0.3) as scheduler:
        handle = await shop.start(scheduler)
        with full_disk(path):
            error = (await handle.wait()).error
            assert (error.details["may_resume"], "request_stop" in str(error)) == (True, True)
            assert await scheduler.store.interrupted_turns() == []
        assert (await last_event(scheduler.store)).status == "failed"


@pytest.mark.parametrize(("is_committed", "status"), [(True, "completed"), (False, "failed")])
async def test_an_outage_that_ends_as_the_turn_gives_up(path, monkeypatch, is_committed, status):
    """Its last write was committed unconfirmed, or would be next. Caller and store still agree."""
    write, fail_own, shop, given_up = _sqlite.SQLite.write, _recorder.fail_own, Shop("done"), []

    def note_giving_up(*arguments):
        given_up.append(True)
        return fail_own(*arguments)

    def write_in_an_outage(self, work):
        def roll_back(db):
            work(db)
            time.sleep(0.15)  # long enough for a renewal of the lease to line up behind it
            raise StoreError("Gone.", code="store_unavailable")

        if given_up or not shop.go_on.is_set():
            write(self, work)
            return
        write(self, work if is_committed else roll_back)
        if not given_up:
            raise StoreError("Gone.", code="store_unavailable")

    monkeypatch.setattr(_recorder, "fail_own", note_giving_up)
    monkeypatch.setattr(_sqlite.SQLite, "write", write_in_an_outage)
    async with serving(path, lease=0.3) as scheduler:
        handle = await shop.start(scheduler)
        shop.go_on.set()
        told = await handle.wait()
        assert (told.status, (await last_event(scheduler.store)).status) == (status, status)


async def test_a_start_whose_commit_was_not_confirmed_is_never_recovered(path, monkeypatch):
    """Its caller got an error, and may try again."""
    write, errors = _sqlite.SQLite.write, [StoreError("Gone.", code="store_unavailable")]

    def lose_the_answer(self, work):
        write(self, work)
        if errors:
            raise errors.pop()

    monkeypatch.setattr(_sqlite.SQLite, "write", lose_the_answer)
    async with serving(path) as scheduler:
        with pytest.raises(StoreError, match="Gone"):
            await scheduler.start_turn(ECHO, "go", turn_id="t")
        assert (await last_event(scheduler.store)).status == "failed"


@pytest.mark.parametrize("is_at_a_tool", [False, True])
async def test_a_turn_outlasts_a_write_lock_shorter_than_its_lease(path, monkeypatch, is_at_a_tool):
    """No tool begins meanwhile."""
    monkeypatch.setattr(_sqlite, "_BUSY_SECONDS", 0.05)
    shop = Shop()
    async with serving(path, lease=3) as scheduler:
        handle = await shop.start(scheduler)
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
            db.execute("BEGIN IMMEDIATE")
            if is_at_a_tool:
                shop.go_on.set()
            await trio.sleep(0.8)
            assert shop.payments == 0
        shop.go_on.set()
        assert ((await handle.wait()).status, shop.payments) == ("completed", 1)


async def test_renewing_a_lease_does_not_keep_the_turn(path):
    """The task that renews leases outlives every turn."""
    shop = Shop("done")
    async with serving(path, lease=0.3) as scheduler:
        handle = await shop.start(scheduler)
        await trio.sleep(0.15)
        shop.go_on.set()
        result = weakref.ref(await handle.wait())
        del handle
        await trio.sleep(0.1)
        gc.collect()
        assert result() is None


async def test_a_store_never_takes_its_own_live_turn_for_interrupted(path, monkeypatch):
    """Though the clock has stepped past its lease, as it seems to after a blocked loop."""
    shop, now = Shop(), time.time
    async with serving(path, lease=600) as scheduler, open_store(path) as other:
        handle, store = await shop.start(scheduler), scheduler.store
        await trio.sleep(0.1)
        monkeypatch.setattr(time, "time", lambda: now() + 3600)
        assert (len(await other.interrupted_turns()), await store.interrupted_turns()) == (1, [])
        with pytest.raises(ConversationBusyError):
            await scheduler.start_turn(ECHO, "hello?", conversation_id="c")
        with pytest.raises(ConversationBusyError):
            await scheduler.resume_turn(shop.agent, "t")
        with pytest.raises(ConversationBusyError):
            await store.delete_conversation("c")
        shop.go_on.set()
        assert (await handle.wait()).status == "completed"
