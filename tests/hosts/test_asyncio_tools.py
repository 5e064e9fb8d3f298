"""Tools can use asyncio libraries, whichever loop the program runs on."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading

import anyio
import pytest
import sniffio
import trio

from agentloop import (
    ConfigError,
    CustomEvent,
    SubagentEvent,
    ToolContext,
    TurnFinished,
    open_asyncio,
    tool,
)
from tests.hosts.support import Job, calling, hosts, results, threads


@hosts
def test_a_stop_cancels_an_asyncio_tool_once_and_waits(run):
    """An asyncio tool's finally can await, knows why it runs, and ends before the turn."""
    cleaned = []

    async def hang(ctx: ToolContext) -> None:
        try:
            await ctx.emit("started")
            await asyncio.Event().wait()
        finally:
            for _ in range(5):
                await asyncio.sleep(0.002)
            cleaned.append(ctx.stop_reason)

    async def main():
        async with calling(tool(hang, runs_on="asyncio")).open_turn("go") as turn:
            async for event in turn:
                if isinstance(event, CustomEvent):
                    turn.stop("enough")
            assert cleaned == ["enough"]
        assert [status for status, _ in results(turn.result)] == ["interrupted"]

    before = threads()
    run(main)
    assert threads() <= before


@hosts
def test_tools_of_both_loops_share_a_step(run, caplog):
    """Each tool gets its loop. One on the wrong loop, or cancelled by itself, fails alone."""

    async def needs_trio() -> str:
        await trio.sleep(0.01)
        return "trio"

    async def needs_asyncio() -> str:
        await asyncio.sleep(0.01)
        return "asyncio"

    async def cancels_itself() -> None:
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    async def main():
        misplaced = tool(needs_asyncio if run is trio.run else needs_trio, name="misplaced")
        named = [tool(needs_trio, runs_on="trio"), tool(needs_asyncio, runs_on="asyncio")]
        result = await calling(*named, tool(cancels_itself, runs_on="asyncio"), misplaced).run("go")
        assert result.status == "completed" and results(result)[:2] == [
            ("ok", "trio"),
            ("ok", "asyncio"),
        ]
        assert [status for status, _ in results(result)[2:]] == ["error", "error"]
        assert any("runs_on" in record.getMessage() for record in caplog.records)

    run(main)


@hosts
def test_a_cancelled_open_asyncio_closes_its_clients(run):
    """Clients are closed last first, each in the task that opened it, even when cancelled."""
    closed = []

    @contextlib.asynccontextmanager
    async def client(name):
        opener = asyncio.current_task()
        try:
            yield name
        finally:
            await asyncio.sleep(0.005)
            closed.append((name, asyncio.current_task() is opener))

    async def main():
        before = threads()
        with anyio.CancelScope() as scope:
            async with open_asyncio() as aio:
                assert [await aio.enter(client(name)) for name in ("pool", "cache")] == [
                    "pool",
                    "cache",
                ]
                scope.cancel()
                await aio.run(asyncio.sleep, 30)
        assert scope.cancelled_caught and closed == [("cache", True), ("pool", True)]
        assert threads() <= before

    run(main)


@hosts
def test_a_client_serves_many_turns(run):
    """Tools run on the loop that `open_asyncio` keeps, so they can share what belongs to it."""

    async def loop_id() -> int:
        return id(asyncio.get_running_loop())

    async def main():
        async with open_asyncio() as aio:
            expected = [("ok", str(await aio.run(loop_id)))]
            for _ in range(2):
                assert (
                    results(await calling(tool(loop_id, runs_on="asyncio")).run("go")) == expected
                )
        with pytest.raises(ConfigError, match="has ended"):
            await aio.run(loop_id)

    run(main)


@hosts
def test_a_timeout_cancels_an_asyncio_tool_once_and_waits(run):
    """The call fails once its clean-up has awaited, and the turn goes on."""
    cancellations = []

    async def hang() -> None:
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            cancellations.append(asyncio.current_task().cancelling())

    async def main():
        result = await calling(tool(hang, runs_on="asyncio", timeout=0.2)).run("go")
        [(status, text)] = results(result)
        assert (status, result.text, cancellations) == ("error", "done", [1])
        assert "timed out" in text

    run(main)


@hosts
def test_a_stop_spares_an_uninterruptible_asyncio_tool(run):
    """It is not cancelled, and its result is kept."""
    stopped = threading.Event()

    async def pay(ctx: ToolContext) -> str:
        await ctx.emit("started")
        await asyncio.to_thread(stopped.wait, 30)
        await asyncio.sleep(0.01)
        return "paid"

    async def main():
        agent = calling(tool(pay, runs_on="asyncio", interruptible=False, timeout=30))
        async with agent.open_turn("go") as turn:
            async for event in turn:
                if isinstance(event, CustomEvent):
                    turn.stop()
                    stopped.set()
        assert (turn.result.status, results(turn.result)) == ("stopped", [("ok", "paid")])

    run(main)


def test_no_asyncio_tool_begins_after_a_stop():
    """A tool whose task was about to start when its sibling stopped the turn has no effects."""
    begun = []

    async def main():
        async def work(ctx: ToolContext) -> None:
            begun.append(ctx.stop_reason)
            turn.stop()

        tools = [tool(work, name=f"work{number}") for number in range(5)]
        async with calling(*tools).open_turn("go") as turn:
            await turn.wait()

    asyncio.run(main())
    assert begun == [None]


async def test_nested_turns_from_the_second_thread():
    """A turn that an asyncio tool opens under Trio is a child, which its parent's stop reaps."""
    job, loops = Job(), set()

    async def note_loop() -> None:
        loops.add(asyncio.get_running_loop())

    async def delegate(ctx: ToolContext) -> None:
        await note_loop()
        await calling(note_loop).run("go")
        async with calling(job.work).open_turn("go") as child:
            await job.started.wait()
            await ctx.emit("ready", child.statistics().tools_running)
            await child.wait()

    async with calling(tool(delegate, runs_on="asyncio")).open_turn("go") as turn:
        endings = []
        async for event in turn:
            if isinstance(event, CustomEvent):
                turn.stop("enough")
            elif isinstance(event, SubagentEvent) and isinstance(event.event, TurnFinished):
                endings.append(event.event.stop_reason)
    assert endings == [None, "enough"]
    assert job.cleaned and len(loops) == 1


def test_libraries_detect_asyncio_under_anyio_run():
    """httpx and AnyIO ask sniffio, which must not repeat the host's answer to an asyncio tool."""

    async def detect() -> str:
        return sniffio.current_async_library()

    result = anyio.run(calling(tool(detect, runs_on="asyncio")).run, "go", backend="trio")
    assert results(result) == [("ok", "asyncio")]


async def test_an_exit_in_a_stray_task_spares_the_shared_loop():
    """Other tools still need that loop, and would wait for it for ever."""

    async def exit_later():
        asyncio.get_running_loop().call_soon(sys.exit)

    async with open_asyncio() as aio:
        await aio.run(exit_later)
        assert await aio.run(asyncio.sleep, 0.01, "alive") == "alive"


def test_a_trio_program_pays_nothing():
    """It starts no thread, and does not import asyncio."""
    program = """
import sys, threading, trio
from agentloop import Agent
from agentloop.testing import Call, ScriptedModel

async def count() -> int:
    return threading.active_count()

result = trio.run(Agent(ScriptedModel(Call("count"), "done"), tools=[count]).run, "go")
print(result.messages[2].text, "asyncio" in sys.modules)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.stdout == "1 False\n", ended.stderr


def test_ctrl_c_under_trio_waits_for_asyncio_code():
    """It cancels the function, and is raised bare once that has cleaned up."""
    job = Job()

    async def interrupt():
        asyncio.get_running_loop().call_later(0.01, os.kill, os.getpid(), signal.SIGINT)
        await job.work()

    async def main():
        async with open_asyncio() as aio:
            await aio.run(interrupt)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trio.run(main)
    finally:
        signal.signal(signal.SIGINT, before)
    assert job.cleaned
