"""Code with no event loop can run and stream turns."""

import asyncio
import atexit
import contextvars
import gc
import itertools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

from agentloop import (
    Agent,
    ConfigError,
    CustomEvent,
    Limits,
    ModelError,
    SubagentEvent,
    TextDelta,
    ToolContext,
    ToolResultMessage,
    tool,
)
from agentloop.testing import ScriptedModel
from tests.hosts.support import Job, calling, hosts, in_fresh_process, results, threads
from tests.support import statuses


def test_run_sync():
    """A script gets a result from tools of every kind, or a bare error, and keeps no thread."""

    def plain(ctx: ToolContext) -> str:
        return ctx.deps

    async def on_asyncio() -> str:
        return await asyncio.sleep(0.001, "asyncio")

    async def on_trio() -> str:
        await trio.sleep(0.001)
        return "trio"

    before = threads()
    result = calling(plain, on_asyncio, tool(on_trio, runs_on="trio"), deps_type=str).run_sync(
        "go", deps="plain"
    )
    assert [m.text for m in result.messages if isinstance(m, ToolResultMessage)] == [
        "plain",
        "asyncio",
        "trio",
    ]
    with pytest.raises(ModelError):
        Agent(ScriptedModel(ModelError("Down.", kind="server"))).run_sync(
            "more", history=result.messages
        )
    assert threads() <= before


def test_open_turn_sync_streams_and_reaps():
    """A plain for loop gets events, holds up the tool when slow, and reaps it on break."""
    sent, cleaned = 0, False

    async def count(ctx: ToolContext) -> None:
        nonlocal sent, cleaned
        try:
            for sent in range(10_000):
                await ctx.emit("n", sent)
        finally:
            await asyncio.sleep(0.01)
            cleaned = True

    with calling(count, limits=Limits(event_buffer=8)).open_turn_sync("go") as turn:
        for event in turn:
            if isinstance(event, CustomEvent):
                time.sleep(0.05)
                assert event.value == 0 and 0 < sent < 30
                break
    assert cleaned and turn.result.status == "stopped"


def press_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    cleaned = []

    async def hang() -> None:
        try:
            await asyncio.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.sleep(30)
        except asyncio.CancelledError:
            await asyncio.sleep(0.02)
            cleaned.append(True)
            raise

    with pytest.raises(KeyboardInterrupt):
        calling(hang).run_sync("go")
    assert cleaned
    assert Agent(ScriptedModel("again")).run_sync("go").text == "again"


def test_ctrl_c_reaps_the_tools():
    """Ctrl-C raises KeyboardInterrupt once the tools have cleaned up, and the next call works."""
    in_fresh_process(press_ctrl_c)


def test_many_threads_at_once():
    """Calls overlap, come and go in any order, see their own variables and leave no thread."""
    number, all_running = contextvars.ContextVar("number"), threading.Barrier(8)

    def meet() -> None:
        all_running.wait(30)

    async def tell() -> int:
        return number.get()

    def call(own):
        number.set(own)
        with calling(tell, meet).open_turn_sync("go") as turn:
            assert statuses(turn.wait()) == ["ok", "ok"]
        return {results(calling(tell).run_sync("go"))[0][1] for _ in range(5)}

    before = threads()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(8))) == [{str(own)} for own in range(8)]
    assert threads() <= before


def test_any_thread_may_stop_a_sync_turn():
    """The reader wakes, and the turn still answers once its block has ended."""

    async def hang(ctx: ToolContext) -> None:
        await ctx.emit("started")
        await asyncio.Event().wait()

    with ThreadPoolExecutor(1) as pool, calling(hang).open_turn_sync("go") as turn:
        for event in turn:
            if isinstance(event, CustomEvent):
                pool.submit(turn.stop, "enough")
    assert turn.wait().stop_reason == "enough"
    assert (list(turn), turn.steer("more"), turn.statistics().tools_running) == ([], False, 0)


@hosts
def test_inside_a_running_loop(run):
    """The call blocks that loop, even one with a turn open, and so needs nothing of it."""

    async def nap() -> str:
        return await asyncio.sleep(0.001, "rested")

    async def main():
        async with Agent(ScriptedModel("outer")).open_turn("go") as outer:
            assert results(calling(nap).run_sync("go")) == [("ok", "rested")]
            assert (await outer.wait()).text == "outer"

    run(main)


def read_to_the_end(agent):
    with agent.open_turn_sync("go") as turn:
        list(turn)


def wait_for_the_end(agent):
    with agent.open_turn_sync("go") as turn:
        turn.wait()


sync_calls = pytest.mark.parametrize(
    "call",
    [lambda agent: agent.run_sync("go"), read_to_the_end, wait_for_the_end],
    ids=["run", "for", "wait"],
)


@hosts
@sync_calls
def test_from_a_sync_tool(run, call):
    """The inner turn is a child: its events go up, and its parent's stop reaps it."""
    cleaned = []

    async def hang(ctx: ToolContext) -> None:
        try:
            await ctx.emit("started")
            await asyncio.sleep(10)
        finally:
            await asyncio.sleep(0)
            cleaned.append(ctx.stop_reason)

    def delegate() -> None:
        call(calling(hang))

    async def main():
        async with calling(delegate).open_turn("go") as turn:
            async for event in turn:
                if isinstance(event, SubagentEvent) and isinstance(event.event, CustomEvent):
                    turn.stop("enough")
        assert cleaned == ["enough"] and statuses(turn.result) == ["interrupted"]

    run(main)


@sync_calls
@pytest.mark.parametrize("runs_on", ["asyncio", "trio"])
def test_from_an_async_tool_of_a_sync_call(call, runs_on):
    """It would block the loop that it needs, so it is refused."""

    async def nest() -> str:
        with pytest.raises(ConfigError) as refused:
            call(Agent(ScriptedModel("inner")))
        return refused.value.next_action

    [(status, text)] = results(calling(tool(nest, runs_on=runs_on)).run_sync("go"))
    assert status == "ok" and "await agent.run" in text


def fork_workers():
    def fork() -> int:
        if pid := os.fork():
            return os.waitpid(pid, 0)[1]
        signal.alarm(10)
        try:
            os._exit(results(calling(Job(0).started.is_set).run_sync("go")) != [("ok", "false")])
        finally:
            os._exit(2)

    with calling(Job().work).open_turn_sync("go"):
        assert fork() == 0
    assert results(calling(fork).run_sync("go")) == [("ok", "0")]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system cannot fork.")
def test_after_a_fork():
    """A worker that is forked during a call, or by a tool, makes calls of its own."""
    in_fresh_process(fork_workers)


def suspended_stream(cleaned):
    """A generator that is inside `open_turn_sync`, with a tool at work."""

    async def hang(ctx: ToolContext) -> None:
        try:
            await ctx.emit("started")
            await asyncio.sleep(30)
        finally:
            await asyncio.sleep(0.01)
            cleaned()

    def stream():
        with calling(hang).open_turn_sync("go") as turn:
            yield from (event for event in turn if isinstance(event, CustomEvent))

    next(body := stream())
    return body


def drop_streams():
    gc.disable()
    before, lock, kept = threads(), threading.Lock(), []

    def drop(*_) -> str:
        with lock:  # which the turn's clean-up needs
            kept.clear()
            gc.collect()
        return "dropped"

    async def drop_on_a_loop() -> str:
        return drop()

    def clean_up():
        with lock:
            cleaned.set()

    agents = [
        Agent(ScriptedModel(lambda _: "Hello."), instructions=drop),
        calling(drop_on_a_loop),
        calling(tool(lambda: drop(), name="drop")),
    ]
    for agent, in_cycle in [(None, True), *itertools.product(agents, [True, False])]:
        cleaned = threading.Event()
        kept.append(holder := [suspended_stream(clean_up)])
        holder.append(holder if in_cycle else None)
        del holder
        drop() if agent is None else agent.run_sync("go")
        assert cleaned.wait(10)
        assert Agent(ScriptedModel("Again.")).run_sync("go").text == "Again."
    for thread in threads() - before:
        thread.join(10)
    assert threads() <= before


def test_a_dropped_stream_is_reaped():
    """Wherever its generator dies, other calls go on, its tool cleans up and no thread stays."""
    in_fresh_process(drop_streams)


def test_a_closed_stream_is_reaped_at_once():
    """`close()`, as a web server calls it, returns only after the clean-up."""
    cleaned = threading.Event()
    suspended_stream(cleaned.set).close()
    assert cleaned.is_set()


def exit_with_a_stream():
    cleaned = threading.Event()
    sys.kept = suspended_stream(cleaned.set)
    atexit._run_exitfuncs()
    assert cleaned.is_set()


def test_a_stream_that_is_open_at_exit():
    """Its tool cleans up, and the process ends."""
    in_fresh_process(exit_with_a_stream)


def test_a_loop_that_cannot_start(monkeypatch):
    """The caller gets the error, and a later call works."""
    agent = Agent(ScriptedModel("Hello."))
    with monkeypatch.context() as patch:
        patch.setattr(trio, "run", lambda _: {}["no selector"])
        for call in (agent.run_sync, lambda _: wait_for_the_end(agent)):
            with pytest.raises(KeyError, match="no selector"):
                call("go")
    assert agent.run_sync("go").text == "Hello."


@pytest.mark.parametrize("capacity", [1, 8, 64])
def test_readers_on_several_threads_share_the_events(capacity):
    """Each event comes once and in order, within the bound, and the partial answer is whole."""
    pieces = ["[", *(f"{n}," for n in range(400)), "400]"]
    agent = Agent(ScriptedModel(pieces), output=list[int], limits=Limits(event_buffer=capacity))

    def read(_):
        numbers = []
        for event in turn:
            numbers.append(event.seq)
            if event.seq % 50 == 0:
                assert turn.statistics().events_buffered <= capacity
        return numbers

    with agent.open_turn_sync("go") as turn, ThreadPoolExecutor(3) as pool:
        shares = list(pool.map(read, range(3)))
        assert sorted(itertools.chain(*shares)) == [*range(1, turn.statistics().events_sent + 1)]
        assert all(share == sorted(share) for share in shares)
        assert turn.partial_output() == [*range(401)]


def test_a_sync_reader_is_never_ahead_of_what_it_was_given():
    model = ScriptedModel(["[1,", *["2,"] * 200, "3]"])
    with Agent(model, output=list[int]).open_turn_sync("go") as turn:
        first = next(event for event in turn if isinstance(event, TextDelta))
        counts = turn.statistics()
        assert counts.events_buffered == counts.events_sent - first.seq
        assert len(turn.wait().output) == 202
        assert turn.partial_output() == [1]
        assert [type(event).__name__ for event in turn] == ["TurnFinished"]


def test_partial_output_on_a_tools_thread():
    def ask() -> list:
        with Agent(ScriptedModel(["[1,", "2]"]), output=list[int]).open_turn_sync("go") as turn:
            return [turn.partial_output() for event in turn if isinstance(event, TextDelta)]

    assert calling(ask).run_sync("go").messages[2].text == "[[1],[1,2]]"
