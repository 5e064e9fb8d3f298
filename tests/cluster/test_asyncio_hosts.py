"""Temporal from an asyncio host, and asyncpg from a Trio host, with real servers."""

import asyncio
import contextlib
import threading

import asyncpg
import pytest
import trio

from agentloop import Agent, AgentloopError, ToolContext, open_asyncio, tool
from agentloop.temporal import _client, _connecting, _worker
from agentloop.testing import Call, ScriptedModel, check_history
from tests.cluster.in_process import Proxy, Rig, scripted
from tests.support import statuses


@pytest.fixture
def rig(temporal, tmp_path):
    return Rig(temporal, tmp_path / "chat.db")


def host(main):
    """Run it on asyncio, where it must leave no task."""

    async def checked():
        async with asyncio.timeout(40):
            await main()
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(checked())


def test_callbacks_and_tools_run_on_the_openers_loop_and_any_thread_may_stop(rig):
    """One turn completes, and another is stopped in its tool."""
    loops, entered, exits = [], asyncio.Event(), []

    async def note():
        await asyncio.sleep(0.001)
        loops.append(asyncio.current_task().get_loop())

    async def work(ctx: ToolContext):
        await note()
        if ctx.deps["hangs"]:
            entered.set()
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.001)
                exits.append(ctx.stop_reason)

    agent = scripted(Call("work"), "done", tools=[work])

    async def make_agent(metadata):
        await note()
        return agent

    async def make_deps(metadata):
        await note()
        return metadata

    async def main():
        async with rig.client() as client, rig.worker(make_agent, deps=make_deps) as worker:
            assert "agentloop asyncio" not in {each.name for each in threading.enumerate()}
            handle = await client.start_turn(agent, "go", metadata={"hangs": False})
            assert (await handle.wait()).text == "done"
            async with client.follow(handle.id) as events:
                assert [event async for event in events][-1].status == "completed"
            handle = await client.start_turn(agent, "go", metadata={"hangs": True})
            await entered.wait()
            assert worker.statistics().running == 1
            await asyncio.to_thread(handle.stop, "enough")
            assert (await handle.wait()).stop_reason == "enough"
            await worker.shutdown()
            await client.shutdown()
        assert (loops, exits) == ([asyncio.get_running_loop()] * 6, ["enough"])

    host(main)


def test_a_cancelled_start_leaves_no_turn_running(rig):
    """Whenever the cancellation comes, the turn was never stored or has been stopped."""
    agent = scripted("done")

    async def main():
        outcomes = set()
        async with rig.client() as client:
            for ticks in (2**power for power in range(20)):
                starting = asyncio.create_task(client.start_turn(agent, "go", turn_id=f"t{ticks}"))
                for _ in range(ticks):
                    await asyncio.sleep(0)
                if not starting.cancel():
                    break
                with pytest.raises(asyncio.CancelledError):
                    await starting
                turn = await client.store.get_turn(f"t{ticks}")
                outcomes.add(turn and turn.status)
        assert outcomes == {None, "stopped"}

    host(main)


async def test_losing_temporal_holds_up_neither_a_start_nor_leaving(rig, nursery, monkeypatch):
    """The worker has a turn then, and none of the SDK's tasks is left on the host's loop."""
    proxy, token = await nursery.start(Proxy(rig.address).serve), trio.lowlevel.current_trio_token()
    entered = asyncio.Event()

    async def hang():
        entered.set()
        await asyncio.Event().wait()

    agent = scripted(Call("hang"), "done", tools=[hang])

    async def main():
        async with asyncio.timeout(None) as leaving:
            async with rig.client(proxy.address) as client, rig.worker(agent, proxy.address):
                await client.start_turn(agent, "go")
                await entered.wait()
                for module in (_client, _connecting, _worker):
                    monkeypatch.setattr(module, "RPC_SECONDS", 0.5)
                token.run_sync_soon(proxy.cut)
                await asyncio.sleep(0.2)
                leaving.reschedule(asyncio.get_running_loop().time() + 8)
                with pytest.raises(AgentloopError, match="Temporal"):
                    await client.start_turn(agent, "go")
            with pytest.raises(AgentloopError, match=proxy.address):
                async with rig.client(proxy.address):
                    pass

    await trio.to_thread.run_sync(host, main)


async def test_an_asyncpg_pool_outlives_turns_and_a_stop_cancels_its_query(url):
    """The tool is cancelled once and waited for, so it rolls back and gives its connection back."""
    seen = []

    async def write(ctx: ToolContext, seconds: float):
        async with ctx.deps.acquire() as connection:
            try:
                async with connection.transaction():
                    await connection.execute("INSERT INTO notes VALUES ($1)", seconds)
                    await connection.execute("SELECT pg_sleep($1)", seconds)
            finally:
                backend = await connection.fetchval("SELECT pg_backend_pid() FROM pg_sleep(0.1)")
                seen.append((backend, asyncio.current_task().cancelling()))

    def agent(seconds):
        model = ScriptedModel(Call("write", {"seconds": seconds}), "done")
        return Agent(model, tools=[tool(write, runs_on="asyncio")])

    async def is_asleep():
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback((observer := await asyncpg.connect(url)).close)
            return await observer.fetchval(
                "SELECT count(*) FROM pg_stat_activity "
                "WHERE wait_event = 'PgSleep' AND datname = current_database()"
            )

    with trio.fail_after(25):
        async with open_asyncio() as aio:
            pool = await aio.enter(lambda: asyncpg.create_pool(url, min_size=1, max_size=1))
            await aio.run(pool.execute, "CREATE TABLE notes (seconds float)")
            assert statuses(await agent(0).run("go", deps=pool)) == ["ok"]
            async with agent(600).open_turn("go", deps=pool) as turn:
                while not await aio.run(is_asleep):  # noqa: ASYNC110
                    await trio.sleep(0.01)
                turn.stop()
                result = await turn.wait()
                assert (result.status, len(seen), pool.get_idle_size()) == ("stopped", 2, 1)
            check_history(result.messages)
            assert not await aio.run(is_asleep)
            assert statuses(await agent(0).run("go", deps=pool)) == ["ok"]
            assert await aio.run(pool.fetchval, "SELECT array_agg(seconds) FROM notes") == [0, 0]
    assert seen == [(seen[0][0], cancellations) for cancellations in (0, 1, 0)]
    assert pool.is_closing()


def test_a_worker_left_running_when_the_loop_ends_hands_its_turn_over(rig):
    entered, exits, tasks = asyncio.Event(), [], []

    async def hang(ctx: ToolContext):
        entered.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            exits.append(ctx.stop_reason)

    agent = scripted(Call("hang"), "done", tools=[hang])

    async def work():
        async with rig.worker(agent):
            await asyncio.Event().wait()

    async def leave_running():
        tasks.append(asyncio.create_task(work()))
        async with asyncio.timeout(40), rig.client() as client:
            await client.start_turn(agent, "go", turn_id="t")
            await entered.wait()

    async def look():
        async with rig.client() as client:
            assert (await client.store.get_turn("t")).outcome is None

    asyncio.run(leave_running())
    assert exits == ["handover"]
    host(look)
