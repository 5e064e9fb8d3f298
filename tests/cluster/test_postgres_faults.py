"""The PostgreSQL store when connections are cut, servers hang, and writers meet."""

import contextlib
import functools
import itertools
import math

import psycopg
import pytest
import trio

from agentloop import Agent, ConfigError, StoreError, TextDelta, ToolStarted, tool
from agentloop.store import _postgres, open_store
from agentloop.testing import Call, ScriptedModel
from tests.store.conformance import ECHO, HANGING, followed, run, serving, stored
from tests.support import agent_calling, read_all, read_until


class Proxy:
    """Passes traffic on, but asks `fate` what to do with each commit of a write."""

    def __init__(self, port):
        self.fate = lambda: "pass"
        self.faults = 0
        self.holding = trio.Event()
        self._port = port

    async def serve(self, client):
        async with client, await trio.open_tcp_stream("127.0.0.1", self._port) as server:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._answer, server, client, nursery.cancel_scope)
                fate, commit = await self._ask(client, server)
                nursery.cancel_scope.cancel()
            if fate == "held":  # to the server, this is a client that has frozen
                self.holding.set()
                await server.receive_some()
            if fate == "late":
                await client.aclose()
                await trio.sleep(0.2)
            if fate in ("late", "unanswered"):
                await server.send_all(commit)
                await server.receive_some()

    async def _ask(self, client, server):
        is_writer = False
        with contextlib.suppress(trio.BrokenResourceError):
            async for data in client:
                is_writer |= b"READ COMMITTED" in data
                if is_writer and data.endswith(b"COMMIT\0") and (fate := self.fate()) != "pass":
                    self.faults += 1
                    return fate, data
                await server.send_all(data)
        return "closed", b""

    async def _answer(self, server, client, scope):
        with contextlib.suppress(trio.BrokenResourceError):
            async for data in server:
                await client.send_all(data)
        scope.cancel()

    async def start(self, nursery, url):
        serve = functools.partial(trio.serve_tcp, self.serve, 0, host="127.0.0.1")
        [listener] = await nursery.start(serve)
        self.url = url.replace(f":{self._port}/", f":{listener.socket.getsockname()[1]}/")


@pytest.fixture
async def proxy(postgres, url, nursery):
    await (proxy := Proxy(postgres.port)).start(nursery, url)
    return proxy


@pytest.fixture
def postgres_again(postgres):
    yield postgres
    postgres.start()


async def until_a_store_waits_for_a_lock(url):
    sql = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
    with psycopg.connect(url, autocommit=True) as connection, trio.fail_after(10):
        while not connection.execute(sql).fetchall():  # noqa: ASYNC110
            await trio.sleep(0.01)


@pytest.mark.parametrize("fate", ["dropped", "unanswered", "late"])
async def test_a_cut_at_every_commit_loses_and_doubles_nothing(url, proxy, fate):
    """Whether the commit never arrives, arrives unanswered, or arrives after its repeat began."""
    runs = []
    agent = Agent(
        ScriptedModel(["a", Call("pay")], ["b", "c"]),
        tools=[tool(lambda: runs.append(1), name="pay")],
    )
    async with serving(proxy.url) as scheduler, open_store(url) as other:
        proxy.fate = itertools.cycle([fate, "pass"]).__next__
        async with scheduler.open_turn(agent, "go", conversation_id="c") as turn:
            events = await read_all(turn)
        assert (turn.result.status, runs) == ("completed", [1])
        assert await followed(other, turn.id) == events
        assert await stored(other, "c") == turn.result.messages
    assert proxy.faults >= 3


async def test_an_owner_silent_in_mid_transaction_loses_its_locks(url, proxy):
    """Another process can then write to its turn."""
    async with serving(proxy.url, lease=1) as owner, open_store(url) as other:
        handle = await owner.start_turn(HANGING, "go")
        proxy.fate = itertools.chain(["held"], itertools.repeat("pass")).__next__
        await proxy.holding.wait()
        assert await other.request_stop(handle.id, "from afar")
        assert (await followed(other, handle.id))[-1].stop_reason == "from afar"


async def test_a_server_that_hangs_is_given_up(proxy, monkeypatch):
    """Although its socket stays open."""
    monkeypatch.setattr(_postgres, "_RETRY_SECONDS", 0)
    options = "?options=-cstatement_timeout%3D1s%20-cidle_in_transaction_session_timeout%3D60s"
    async with open_store(proxy.url + options) as store:
        proxy.fate = lambda: "held"
        with trio.fail_after(30):
            with pytest.raises(StoreError) as caught:
                await store.prune(older_than=0)
            await trio.lowlevel.checkpoint()
    assert caught.value.code == "store_unavailable"


async def test_a_restart_fails_no_turn_and_no_follower(postgres_again, url, monkeypatch):
    """The turn writes while the server is down, and is followed through another store."""
    monkeypatch.setattr(_postgres, "_RETRY_SECONDS", 60)  # a busy machine restarts it slowly
    go_on = trio.Event()
    agent = agent_calling(tool(go_on.wait, name="wait"))
    async with serving(url) as owner, open_store(url) as other:
        handle = await owner.start_turn(agent, "go")
        async with other.follow(handle.id) as events:
            await read_until(events, ToolStarted)
            await trio.to_thread.run_sync(postgres_again.stop)
            go_on.set()
            await trio.sleep(0.5)
            await trio.to_thread.run_sync(postgres_again.start)
            with trio.fail_after(20):
                rest = await read_all(events)
        assert (await handle.wait()).status == rest[-1].status == "completed"
        assert await followed(other, handle.id, rest[0].seq - 1) == rest


async def test_a_long_outage_is_an_error_that_passes(postgres_again, url, monkeypatch):
    """The same store works again afterwards."""
    monkeypatch.setattr(_postgres, "_RETRY_SECONDS", 0.3)
    async with serving(url) as scheduler:
        await trio.to_thread.run_sync(postgres_again.stop)
        with pytest.raises(StoreError) as caught:
            await run(scheduler, ECHO)
        await trio.to_thread.run_sync(postgres_again.start)
        assert caught.value.code == "store_unavailable"
        assert (await run(scheduler, ECHO)).status == "completed"


async def test_a_stop_sent_while_nobody_listened_is_found(url):
    """On listening again, long before a lease is renewed."""
    async with serving(url, lease=3600) as owner:
        handle = await owner.start_turn(HANGING, "go")
        async with owner.follow(handle.id) as events:
            await read_until(events, TextDelta)
        await trio.sleep(0.2)
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("UPDATE agentloop_turns SET stop_request = 'unheard', stops_now = 1")
            connection.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query LIKE 'LISTEN%'"
            )
        with trio.fail_after(10):
            assert (await handle.wait()).stop_reason == "unheard"


async def test_two_inserts_of_one_turn_id_give_the_usual_error(url, nursery):
    """The second is already waiting when the first commits."""

    async def commit_late():
        await until_a_store_waits_for_a_lock(url)
        rival.commit()

    async with serving(url) as scheduler:
        with psycopg.connect(url) as rival:
            rival.execute(
                "INSERT INTO agentloop_turns (id, conversation_id, number, metadata, owner,"
                " lease_until, last_seq, progress, started_at)"
                " VALUES ('t', 'theirs', 1, '{}', 'rival', %s, 0, '{}', 0)",
                [math.inf],
            )
            nursery.start_soon(commit_late)
            with pytest.raises(ConfigError, match="already has a turn"):
                await run(scheduler, ECHO, turn_id="t", conversation_id="mine")
        assert await scheduler.store.read_conversations() == []


async def test_a_deadlock_is_tried_again(url, nursery):
    """The store is its victim, and its caller never knows."""

    async def close_the_circle():
        await until_a_store_waits_for_a_lock(url)
        await trio.to_thread.run_sync(rival.execute, "TABLE agentloop_conversations FOR UPDATE")
        rival.commit()

    async with serving(url) as scheduler:
        await run(scheduler, ECHO, conversation_id="c")
        with psycopg.connect(url) as rival:
            rival.execute("SET deadlock_timeout = '60s'; TABLE agentloop_turns FOR UPDATE")
            nursery.start_soon(close_the_circle)
            assert await scheduler.store.delete_conversation("c")
