"""Whose turn it is, and what it waits for: `ctx.metadata`, `Scheduler.turns` and log records."""

import asyncio
import contextlib
import copy
import itertools
import json
import math
import pickle
import time

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from agentloop import (
    Agent,
    Approve,
    ConfigError,
    Limits,
    ModelError,
    ToolContext,
    open_scheduler,
    tool,
)
from agentloop._scheduler.scheduler import hand_over
from agentloop._values.log import logger
from agentloop.code import CodeMode
from agentloop.hooks import Guard
from agentloop.models import Retry
from agentloop.store import open_store
from agentloop.store._recorder import Recorder
from agentloop.testing import Call, ScriptedModel, Wait

ACME = {"tenant": "acme", "plan": {"seats": [1, {"n": 2}]}}
BUSY = ModelError("Slow down.", kind="rate_limit", status=429, retry_after=50)
DELEGATE = Call("child", {"prompt": "Go."})


async def hang(*_: object) -> None:
    await trio.sleep_forever()


async def stuck() -> None:
    await hang()


def scripted(*replies, **options):
    return Agent(ScriptedModel(*replies, retry=Retry()), **options)


@contextlib.asynccontextmanager
async def stored(tmp_path):
    async with open_store(tmp_path / "db") as store, open_scheduler(store=store) as scheduler:
        yield scheduler


async def test_everything_in_a_turn_knows_its_agent_and_the_outermost_metadata():
    seen = set()

    def note(where, ctx):
        assert ctx.metadata == ACME
        seen.add((where, ctx.agent))
        return True

    def noting(name, **options):
        def run(ctx: ToolContext) -> bool:
            return note(name, ctx)

        return tool(run, name=name, **options)

    handed_off = trio.Event()

    @tool(background_after=0)
    async def late(ctx: ToolContext) -> None:
        await handed_off.wait()
        note("late", ctx)

    async def check(ctx, _):
        note("guard", ctx)
        if ctx.agent == "billing":
            handed_off.set()

    child = scripted(Call("inner"), "Found.", name="child", tools=[noting("inner")])
    billing = scripted(
        [DELEGATE, Call("run_code", {"code": "await coded()"})],
        "Done.",
        "Done.",
        name="billing",
        tools=[child.as_tool(), CodeMode([noting("coded")])],
    )
    tools = [
        noting("early", read_only=True, enabled=lambda ctx: note("enabled", ctx)),
        noting("after", sequential=True),
        late,
    ]
    front = scripted(
        Call("early"),
        [Call("late"), Call("transfer_to_billing"), Call("after")],
        name="front",
        tools=tools,
        handoffs=[billing.replace(hooks=[Guard(reply=check)])],
    )
    async with open_scheduler() as scheduler:
        given = copy.deepcopy(ACME)
        handle = await scheduler.start_turn(front, "go", metadata=given)
        given["plan"].clear()
        assert (await handle.wait()).status == "completed"
    assert seen == {
        *((where, "front") for where in ("enabled", "early", "after", "late")),
        ("guard", "billing"),
        ("coded", "billing"),
        ("inner", "child"),
    }


async def test_metadata_cannot_be_changed_at_any_depth_but_can_be_passed_on():
    async with open_scheduler() as scheduler:
        with pytest.raises(ConfigError, match="metadata"):
            await scheduler.start_turn(scripted(), "go", metadata={"a": object()})
        await scheduler.start_turn(scripted(Wait(math.inf)), "go", metadata=ACME)
        metadata = scheduler.turns()[0].metadata
        seats = metadata["plan"]["seats"]
        for value in metadata, seats, seats[1]:
            plain = type(value).__base__
            reads = {"copy", "count", "index", "fromkeys", "get", "items", "keys", "values"}
            in_place = {"__setitem__", "__delitem__", "__iadd__", "__imul__", "__ior__"}
            for name in vars(plain).keys() - reads:
                if name in in_place or not name.startswith("_"):
                    with pytest.raises(TypeError, match="read-only"):
                        getattr(value, name)()
        copy.deepcopy(metadata)["plan"]["seats"].clear()
        assert json.loads(json.dumps(metadata)) == pickle.loads(pickle.dumps(metadata)) == ACME
        await scheduler.start_turn(scripted(Wait(math.inf)), "go", metadata=metadata)
        assert [each.metadata for each in scheduler.turns()] == [ACME, ACME]


async def test_a_recovered_turn_has_its_metadata(tmp_path):
    async def whose(ctx: ToolContext) -> str:
        return ctx.metadata["tenant"]

    async with stored(tmp_path) as scheduler:
        await scheduler.start_turn(scripted(Wait(math.inf)), "go", turn_id="t", metadata=ACME)
        await hand_over(scheduler)
    async with stored(tmp_path) as scheduler:
        handle = await scheduler.resume_turn(scripted(Call("whose"), "Done.", tools=[whose]), "t")
        assert (await handle.wait()).messages[2].text == "acme"


def limited(**options):
    return tool(stuck, name="limited", limiter=trio.CapacityLimiter(0), **options)


class HangsAfterwards:
    async def around_turn(self, ctx, deps, call_next):
        await call_next(deps)
        await hang()


def with_child(child, *more, **options):
    tools = [tool(child.as_tool(name="child", description="Helps."), **options), stuck]
    return scripted([DELEGATE, *more], "Waiting.", tools=tools, ask=hang)


def asking():
    return scripted(Call("stuck"), tools=[tool(stuck, needs_approval=True)])


STUCK = {
    "model": lambda: scripted(Wait(math.inf)),
    "model, beside a background call": lambda: scripted(
        Call("stuck"), Wait(math.inf), tools=[tool(stuck, background_after=0)]
    ),
    "rate_limit": lambda: scripted(BUSY),
    "rate_limit, in a child": lambda: with_child(scripted(BUSY)),
    "tools, in a child's model": lambda: with_child(scripted(Wait(math.inf))),
    "tools, beside a limited child": lambda: with_child(scripted(BUSY), Call("stuck")),
    "tools, beside a limiter": lambda: scripted(
        [Call("limited"), Call("stuck")], tools=[limited(), stuck]
    ),
    "tools, in the background": lambda: scripted(
        Call("stuck"), "Waiting.", tools=[tool(stuck, background_after=0)]
    ),
    "tools, in a hook": lambda: scripted("Hi.", hooks=[HangsAfterwards()]),
    "limiter": lambda: scripted(Call("limited"), tools=[limited()]),
    "limiter, in a child": lambda: with_child(scripted(Call("limited"), tools=[limited()])),
    "answer": lambda: asking().replace(ask=hang),
    "answer, in a child beside a tool": lambda: with_child(asking(), Call("stuck")),
    "answer, in a background child": lambda: with_child(asking(), background_after=0),
    "reader": lambda: scripted(["word "] * 50, limits=Limits(event_buffer=8)),
    "reader, in a child": lambda: with_child(scripted(["word "] * 50)).replace(
        limits=Limits(event_buffer=8)
    ),
}


@pytest.mark.parametrize("case", STUCK)
async def test_a_stuck_turn_says_why(case, mock_clock):
    async with open_scheduler() as scheduler:
        async with scheduler.open_turn(STUCK[case](), "go", turn_id="t"):
            await wait_all_tasks_blocked()
            (info,) = scheduler.turns()
            assert (info.id, info.conversation_id, info.metadata) == ("t", None, {})
            assert info.waiting_for == case.partition(",")[0]
            assert await trio.to_thread.run_sync(scheduler.turns) == [info]
        assert scheduler.turns() == []


async def test_a_turn_behind_anothers_refusal_waits_for_the_rate_limit(mock_clock):
    agent = scripted(BUSY)
    async with open_scheduler() as scheduler:
        for _ in range(2):
            await scheduler.start_turn(agent, "go")
            await wait_all_tasks_blocked()
        assert [each.waiting_for for each in scheduler.turns()] == ["rate_limit"] * 2
    assert len(agent.model.requests) == 1


async def test_each_wait_is_dated_from_its_own_start(mock_clock, monkeypatch):
    monkeypatch.setattr(time, "time", mock_clock.current_time)

    async def nap(*_: object) -> Approve:
        await trio.sleep(100)
        return Approve()

    async def work() -> None:
        await nap()

    limiter = trio.CapacityLimiter(1)
    tools = [tool(work, limiter=limiter, needs_approval=True)]
    agent = scripted(BUSY, [Wait(100), Call("work")], Wait(math.inf), tools=tools, ask=nap)
    limiter.acquire_nowait()
    seen = []
    async with open_scheduler(max_turns=1) as scheduler:
        first = await scheduler.start_turn(scripted(Wait(math.inf)), "go")
        await scheduler.start_turn(agent, "go")
        for now in range(0, 600, 20):
            if now == 100:
                first.stop()
            elif now == 400:
                limiter.release()
            await wait_all_tasks_blocked()
            seen.append(((info := scheduler.turns()[-1]).waiting_for, info.since))
            mock_clock.jump(20)
    assert [wait for wait, _ in itertools.groupby(seen)] == [
        ("slot", 0),
        ("rate_limit", 100),
        ("model", 160),
        ("answer", 260),
        ("limiter", 360),
        ("tools", 400),
        ("model", 500),
    ]


@pytest.mark.parametrize("reply", ["Hi.", Call("stuck"), ["x" * 2**19] * 4])
async def test_a_turn_that_the_store_holds_up_says_so(reply, tmp_path, monkeypatch):
    """At its end, before a tool, and with too much unwritten."""
    is_asked, may_write, write = trio.Event(), trio.Event(), Recorder._write_unwritten

    async def write_later(self):
        if is_asked.is_set():
            await may_write.wait()
        return await write(self)

    def answer(_):
        is_asked.set()
        return reply

    monkeypatch.setattr(Recorder, "_write_unwritten", write_later)
    async with stored(tmp_path) as scheduler:
        await scheduler.start_turn(scripted(answer, tools=[stuck]), "go", conversation_id="c")
        await is_asked.wait()
        await wait_all_tasks_blocked()
        listed = scheduler.turns()
        may_write.set()
    assert [(each.conversation_id, each.waiting_for) for each in listed] == [("c", "store")]


def test_turns_are_listed_on_asyncio():
    async def main():
        async def look() -> str:
            return scheduler.turns()[0].waiting_for

        def look_from_thread() -> str:
            return scheduler.turns()[0].waiting_for

        calls = Call("look"), Call("look_from_thread")
        async with open_scheduler() as scheduler:
            agent = scripted(*calls, "Done.", tools=[look, look_from_thread])
            return await (await scheduler.start_turn(agent, "go")).wait()

    assert [each.text for each in asyncio.run(main()).messages[2::2]] == ["tools", "tools"]


def turns_named(caplog):
    for record in caplog.records:
        assert record.turn_id is None or record.getMessage().count(record.turn_id) == 1
    return [(record.turn_id, record.conversation_id) for record in caplog.records]


async def test_records_from_children_threads_and_asyncio_name_the_outermost_turn(tmp_path, caplog):
    def broken() -> None:
        logger.warning("100% in a thread")
        raise RuntimeError

    @tool(runs_on="asyncio")
    async def odd() -> object:
        logger.warning("On %s", "asyncio")
        return object()

    async def spawn() -> None:
        await (await scheduler.start_turn(scripted(failure), "go", turn_id="spawned")).wait()

    failure = ModelError("No.", kind="bad_request")
    child = scripted([Call("broken"), Call("odd")], failure, name="child", tools=[broken, odd])
    agent = scripted(Call("spawn"), DELEGATE, failure, tools=[spawn, child.as_tool()])
    async with stored(tmp_path) as scheduler:
        handle = await scheduler.start_turn(agent, "go", turn_id="50%s", conversation_id="acme/1")
        await handle.wait()
    logger.warning("About no turn")
    assert turns_named(caplog) == [("spawned", "spawned"), *[("50%s", "acme/1")] * 6, (None, None)]


async def test_records_from_outside_a_turns_tasks_name_it_too(tmp_path, caplog):
    agent = Agent(ScriptedModel(lambda _: ModelError("No.", kind="bad_request")))
    async with stored(tmp_path) as scheduler:
        with pytest.raises(KeyError):
            async with scheduler.open_turn(agent, "go", turn_id="t-1", conversation_id="c") as turn:
                await turn.wait()
                raise KeyError
        with pytest.raises(ModelError) as raised:
            async with scheduler.open_turn(agent, "go", turn_id="t-2", conversation_id="c") as turn:
                await turn.wait()
    logger.error("As for a sync block that was never left", exc_info=raised.value)
    assert turns_named(caplog) == [("t-1", "c"), ("t-2", "c")]
