"""An asyncio program uses the same calls as a Trio one."""

import asyncio
import contextvars
import gc
import os
import sys
import weakref

import pytest
import trio

from agentloop import (
    Agent,
    CustomEvent,
    Limits,
    SubagentEvent,
    ToolContext,
    ToolFinished,
    TurnFinished,
    open_scheduler,
    tool,
)
from agentloop.mcp import open_mcp
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel
from agentloop.toolkit import run_command
from tests.hosts.support import Job, calling, results, threads, ticks
from tests.support import statuses


def test_a_slow_reader_holds_up_emit_and_loses_nothing():
    """Events do not pile up between the loops, and a read that is cancelled drops none."""
    sent = 0

    async def count(ctx: ToolContext) -> None:
        nonlocal sent
        for sent in range(100):
            await ctx.emit("n", sent)

    async def main():
        events = []
        async with calling(count, limits=Limits(event_buffer=8)).open_turn("go") as turn:
            await ticks(500)
            assert sent < 30
            while not (events and isinstance(events[-1], TurnFinished)):
                for delay in range(1, 200):  # cancel the read at each point in turn
                    read = asyncio.ensure_future(anext(turn))
                    for _ in range(delay):
                        await asyncio.sleep(0)
                    read.cancel()
                    await asyncio.wait([read])
                    if not read.cancelled():
                        events.append(read.result())
                        break
        assert [event.value for event in events if isinstance(event, CustomEvent)] == list(
            range(100)
        )

    asyncio.run(main())


def test_each_turn_sees_its_callers_context_and_forgets_it():
    """A request's variables reach its own tools, and do not live on with others' turns."""
    user = contextvars.ContextVar("user")

    class User:
        def __init__(self, name):
            self.name = name

    async def on_loop() -> str:
        return user.get().name

    def in_thread() -> str:
        return user.get().name

    async def request(name, *more):
        user.set(User(name))
        return weakref.ref(user.get()), results(await calling(on_loop, in_thread, *more).run("go"))[
            :2
        ]

    async def main():
        first, second = Job(), Job()
        ann = await first.begin(request("ann", first.work))
        bob = await second.begin(request("bob", second.work))
        first.release.set()
        kept, seen = await ann
        del ann
        await asyncio.sleep(0.01)
        gc.collect()
        is_kept = kept() is not None
        second.release.set()
        assert (seen, (await bob)[1]) == ([("ok", "ann")] * 2, [("ok", "bob")] * 2)
        assert not is_kept

    asyncio.run(main())


def test_every_async_callback_runs_on_the_callers_loop():
    """Instructions, hooks, approval rules and a model of one's own can all await asyncio."""
    seen = set()

    async def note(name):
        async with asyncio.timeout(5):  # which needs an asyncio task
            await asyncio.sleep(0.001)
        seen.add((name, asyncio.get_running_loop()))

    async def instructions(deps):
        await note("instructions")
        return "Be brief."

    async def rule(ctx, arguments):
        await note("rule")
        return False

    class Hook:
        async def around_model(self, ctx, request, call_next):
            await note("around_model")
            return await call_next(request)

        async def around_tool(self, ctx, call, call_next):
            await note("around_tool")
            return await call_next(call)

    class Wrapper:
        name, inner = "wrapper", ScriptedModel(Call("pay"), "done")

        async def respond(self, request, reply):
            await note("respond")
            await self.inner.respond(request, reply)
            await reply.flush()

    async def main():
        pay = tool(lambda: "paid", name="pay", needs_approval=rule)
        result = await Agent(Wrapper(), tools=[pay], instructions=instructions, hooks=[Hook()]).run(
            "go"
        )
        assert (result.text, results(result)) == ("done", [("ok", "paid")])
        names = "instructions", "rule", "around_model", "around_tool", "respond"
        assert seen == {(name, asyncio.get_running_loop()) for name in names}

    asyncio.run(main())


def test_sub_agents_are_children_and_stay_on_asyncio():
    """A sub-agent's tools can await asyncio, and its events and usage reach its parent."""

    async def nap() -> str:
        await asyncio.sleep(0.001)
        return "rested"

    async def by_hand() -> str:
        return (await calling(nap).run("go")).text

    async def main():
        child = calling(nap).as_tool(name="child", description="Helps.")
        model = ScriptedModel([Call("child", {"prompt": "go"}), Call("by_hand")], "done")
        async with Agent(model, tools=[child, by_hand]).open_turn("go") as turn:
            inner = [event.event async for event in turn if isinstance(event, SubagentEvent)]
        assert [event.status for event in inner if isinstance(event, ToolFinished)] == ["ok"] * 2
        assert turn.result.usage.requests == 6

    asyncio.run(main())


def test_scheduler_with_a_store(tmp_path):
    """Background turns are stored and followed, and leaving the scheduler reaps the rest."""

    async def main():
        ended, cut = Job(), Job()
        async with open_store(tmp_path / "chat.db") as store:
            async with open_scheduler(store=store) as scheduler:
                handle = await scheduler.start_turn(calling(ended.work), "go", conversation_id="a")
                await scheduler.start_turn(calling(cut.work), "go", conversation_id="b")
                ended.release.set()
                async with scheduler.follow(handle.id) as events:
                    assert [event async for event in events][-1].status == "completed"
                assert results(await handle.wait()) == [("ok", "worked")]
                await cut.started.wait()
            assert cut.cleaned and (await store.latest_turn("b")).status == "stopped"
            assert [message async for message in store.iter_messages("a")][-1].text == "done"

    asyncio.run(main())


MCP_SERVER = """
import json, sys
for line in sys.stdin:
    asked = json.loads(line)
    answers = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "s", "version": "1"}},
        "tools/list": {"tools": [{"name": "ping", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": "pong"}]},
    }
    if "id" in asked:
        found = answers.get(asked["method"])
        body = {"result": found} if found else {"error": {"code": -32601, "message": "Unknown."}}
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **body}), flush=True)
"""


def test_mcp_tools_and_run_command():
    """The shipped tools, which are written for Trio, work for an asyncio caller."""

    async def echo(ctx: ToolContext) -> str:
        await asyncio.sleep(0)
        return (await run_command(["echo", "hi"], ctx=ctx)).stdout

    async def main():
        async with open_mcp(command=[sys.executable, "-c", MCP_SERVER]) as tools:
            assert results(await calling(*tools, echo).run("go")) == [
                ("ok", "pong"),
                ("ok", "hi\n"),
            ]

    asyncio.run(main())


def test_nothing_is_left_behind():
    """Turns that overlap in every way leave no task, thread, file or Trio run."""

    def in_use():
        gc.collect()
        return threads(), len(os.listdir("/dev/fd"))

    async def nap() -> None:
        await asyncio.sleep(0)

    async def after(delay):
        for _ in range(delay):
            await asyncio.sleep(0)
        assert (await calling(nap).run("go")).text == "done"

    async def main():
        for delay in range(0, 120, 5):
            await asyncio.gather(after(0), after(delay))
            assert asyncio.all_tasks() == {asyncio.current_task()}

    before, files = in_use()
    asyncio.run(main())
    threads_now, files_now = in_use()
    assert threads_now <= before and files_now <= files
    trio.run(trio.sleep, 0)


def test_beside_another_guest_run():
    """A program that has its own guest run of Trio can still run turns, and stop them."""

    async def main():
        loop, job, leave = asyncio.get_running_loop(), Job(), trio.Event()
        ended = loop.create_future()
        trio.lowlevel.start_guest_run(
            leave.wait,
            run_sync_soon_threadsafe=loop.call_soon_threadsafe,
            done_callback=ended.set_result,
            host_uses_signal_set_wakeup_fd=True,
        )
        try:
            async with calling(job.work).open_turn("go") as turn:
                await job.started.wait()
                turn.stop()
                assert (await turn.wait()).status == "stopped" and job.cleaned
        finally:
            leave.set()
            (await ended).unwrap()

    asyncio.run(main())


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Eager tasks are new in Python 3.12.")
def test_an_eager_task_factory():
    """Tasks that begin inside create_task still count as asyncio code, and are still reaped."""

    class Hook:
        async def around_tool(self, ctx, call, call_next):
            return await call_next(call)

    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        assert (
            await Agent(ScriptedModel(lambda _: asyncio.sleep(0.001, "hi"))).run("go")
        ).text == "hi"
        job = Job()
        task = await job.begin(calling(job.work, hooks=[Hook()]).run("go"))
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and job.cleaned

        async def stop_at_once() -> None:
            turn.stop()
            await asyncio.Event().wait()

        async with calling(stop_at_once).open_turn("go") as turn:
            assert statuses(await turn.wait()) == ["interrupted"]

    asyncio.run(main())


class Bursting:
    name = "bursting"

    async def respond(self, request, reply):
        for _ in range(6400):
            reply.add_text("word ")


@pytest.mark.parametrize(
    "make_model",
    [lambda: ScriptedModel(*[Call("quick")] * 100, "done"), Bursting],
    ids=["quick tools", "a burst of deltas"],
)
def test_trio_does_not_sleep_on_a_thread_while_asyncio_is_about_to_answer(make_model):
    """Each wake-up from a thread costs more than a quick tool, or a bufferful of events."""

    class Counting(asyncio.SelectorEventLoop):
        wakings = 0

        def call_soon_threadsafe(self, *args, **options):
            Counting.wakings += 1
            return super().call_soon_threadsafe(*args, **options)

    async def quick() -> str:
        return "ok"

    async def main():
        agent = Agent(make_model(), tools=[quick], limits=Limits(max_steps=101))
        async with agent.open_turn("go") as turn:
            assert len([event async for event in turn]) > 400
        assert turn.result.status == "completed"

    with asyncio.Runner(loop_factory=Counting) as runner:
        runner.run(main())
    assert Counting.wakings < 25
