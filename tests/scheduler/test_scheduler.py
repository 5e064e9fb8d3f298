"""Admission, background turns, warm connections and shutdown."""

import math
import sys

import pytest
import trio
import trio.testing

from agentloop import (
    Agent,
    ConfigError,
    ModelError,
    SchedulerBusyError,
    SchedulerClosedError,
    ToolContext,
    ToolStarted,
    open_scheduler,
)
from agentloop.models import OpenAIChat
from agentloop.testing import ScriptedModel, Wait, open_model_server
from tests.support import StepCounter, agent_calling, read_until


def taking(seconds):
    return Agent(ScriptedModel(lambda request: [Wait(seconds), f"{trio.current_time():g}"]))


async def test_turns_are_admitted_in_order_and_the_rest_refused(autojump_clock):
    """Attached and background turns stand in one line."""
    began = []

    async def attached():
        async with scheduler.open_turn(taking(1), "go") as turn:
            began.append((await turn.wait()).text)

    async with (
        open_scheduler(max_turns=1, max_waiting=2) as scheduler,
        trio.open_nursery() as nursery,
    ):
        first = await scheduler.start_turn(taking(1), "go")
        nursery.start_soon(attached)
        await trio.testing.wait_all_tasks_blocked()
        third = await scheduler.start_turn(taking(1), "go")
        with pytest.raises(SchedulerBusyError, match=r"open_scheduler\(max_waiting=") as caught:
            await scheduler.start_turn(taking(1), "go")
        assert caught.value.details == {"max_turns": 1, "max_waiting": 2}
        assert [(await first.wait()).text, (await third.wait()).text, *began] == ["0", "2", "1"]
        statistics = scheduler.statistics()
    assert (statistics.running, statistics.refused, statistics.ended) == (0, 1, {"completed": 3})


async def test_a_slot_is_freed_while_the_block_is_still_open(autojump_clock):
    """It belongs to the work, not to the reader."""
    async with (
        open_scheduler(max_turns=1, max_waiting=0) as scheduler,
        scheduler.open_turn(taking(1), "go"),
    ):
        await trio.sleep(2)
        assert (await (await scheduler.start_turn(taking(1), "go")).wait()).status == "completed"


async def test_a_waiting_turn_is_stopped_by_id_without_asking_the_model(autojump_clock):
    """Its prompt is kept, its id is free again, and the running turn is untouched."""
    agent = taking(10)
    async with open_scheduler(max_turns=1) as scheduler:
        running = await scheduler.start_turn(taking(10), "go")
        waiting = await scheduler.start_turn(agent, "later", turn_id="t")
        with pytest.raises(ConfigError, match="turn_id"):
            await scheduler.start_turn(agent, "again", turn_id="t")
        assert scheduler.stop("t", "user")
        result = await waiting.wait()
        assert (result.stop_reason, result.messages[0].text, trio.current_time()) == (
            "user",
            "later",
            0,
        )
        assert agent.model.requests == []
        assert not scheduler.stop("t")
        again = await scheduler.start_turn(agent, "again", turn_id="t")
        waiting.stop()  # an old handle does not reach the id's new owner
        assert [(await handle.wait()).status for handle in (running, again)] == ["completed"] * 2


async def test_shutdown_drains_stops_refuses_and_ignores_a_stalled_reader(autojump_clock, nursery):
    """The short turn finishes; the long one's tool sees the reason."""
    reasons, refused = [], []

    async def flood(ctx: ToolContext):
        try:
            while True:
                await ctx.emit("n")
        finally:
            reasons.append(ctx.stop_reason)

    async def stall(task_status):
        async with scheduler.open_turn(agent_calling(flood), "go") as turn:
            task_status.started(turn)
            await trio.sleep_forever()

    async def queue():
        with pytest.raises(SchedulerClosedError, match="deploy"):
            async with scheduler.open_turn(taking(1), "go"):
                pytest.fail("a refused turn's block must not run")
        refused.append(trio.current_time())

    async with open_scheduler(max_turns=2) as scheduler:
        short = await scheduler.start_turn(taking(5), "go")
        stalled = await nursery.start(stall)
        waiting = await scheduler.start_turn(taking(1), "go")
        nursery.start_soon(queue)
        await trio.testing.wait_all_tasks_blocked()
        await scheduler.shutdown(grace=30, reason="deploy")
        assert (trio.current_time(), reasons, refused) == (30, ["deploy"], [0])
        with pytest.raises(SchedulerClosedError):
            await scheduler.start_turn(taking(1), "go")
    assert (await short.wait()).status == "completed"
    assert stalled.result.stop_reason == "deploy"
    assert isinstance((await waiting.wait()).error, SchedulerClosedError)


async def test_shutdown_returns_early_and_a_cancelled_one_still_stops(autojump_clock):
    """The grace is an upper bound."""
    async with open_scheduler() as scheduler:
        await scheduler.start_turn(taking(5), "go")
        await scheduler.shutdown(grace=30)
        assert trio.current_time() == 5
    async with open_scheduler() as scheduler:
        handle = await scheduler.start_turn(taking(math.inf), "go")
        with trio.move_on_after(1):
            await scheduler.shutdown(grace=30, reason="deploy")
        assert (await handle.wait()).stop_reason == "deploy"
        assert trio.current_time() == 35


async def test_a_cancelled_scheduler_waits_for_attached_turns_elsewhere(autojump_clock, nursery):
    """So that what is closed after it is no longer in use."""

    async def tidy():
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(2)

    async def handler():
        async with scheduler.open_turn(agent_calling(tidy), "go") as turn:
            await turn.wait()

    with trio.move_on_after(1):
        async with open_scheduler() as scheduler:
            nursery.start_soon(handler)
            await trio.sleep_forever()
    assert (trio.current_time(), scheduler.statistics().running) == (3, 0)


async def test_slips_in_a_call_are_named():
    """And any reason closes the scheduler."""
    async with open_scheduler() as scheduler:
        with pytest.raises(ConfigError, match="agent first"):
            await scheduler.start_turn("go", taking(1))
        handle = await scheduler.start_turn(taking(math.inf), "go")
        with pytest.raises(ConfigError, match=r"\.id"):
            scheduler.stop(handle)
        await scheduler.shutdown(reason=None)
        assert scheduler.statistics().closed


@pytest.mark.parametrize("how", ["return", "raise", "cancel"])
async def test_leaving_the_block_reaps_every_background_turn(how, autojump_clock):
    """Running or waiting, each has its result. The body's error arrives bare."""
    try:
        with trio.move_on_after(5):
            async with open_scheduler(max_turns=1) as scheduler:
                handles = [await scheduler.start_turn(taking(math.inf), "go") for _ in range(2)]
                await trio.sleep(10 if how == "cancel" else 1)
                if how == "raise":
                    raise KeyError
    except KeyError:
        assert how == "raise"
    running, waiting = [await handle.wait() for handle in handles]
    assert running.stop_reason == ("cancelled" if how == "cancel" else "shutdown")
    assert (waiting.status, waiting.usage.requests) == (
        "stopped" if how == "cancel" else "failed",
        0,
    )
    assert scheduler.statistics().running == 0


async def test_a_background_turn_outlives_its_starter_and_fails_alone(autojump_clock, caplog):
    """Neither an error nor a tool's sys.exit() reaches the scheduler."""

    def leave():
        sys.exit(2)

    async with open_scheduler() as scheduler:
        with trio.move_on_after(1):
            healthy = await scheduler.start_turn(taking(5), "go")
            await healthy.wait()
        failing = await scheduler.start_turn(
            Agent(ScriptedModel(ModelError("no", kind="auth"))), "go"
        )
        exiting = await scheduler.start_turn(agent_calling(leave), "go")
        results = [await handle.wait() for handle in (exiting, failing, healthy)]
    assert [result.status for result in results] == ["stopped", "failed", "completed"]
    assert f"Background turn {failing.id} failed" in caplog.text
    assert "SystemExit" in caplog.text


async def test_an_attached_turn_obeys_its_callers_deadline(autojump_clock):
    """And gives its slot back."""
    async with open_scheduler(max_turns=1, max_waiting=0) as scheduler:
        with trio.move_on_after(1):
            async with scheduler.open_turn(agent_calling(trio.sleep_forever), "go") as turn:
                await read_until(turn, ToolStarted)
                await turn.wait()
        assert (turn.result.stop_reason, scheduler.statistics().running) == ("cancelled", 0)


async def test_connections_stay_warm_for_a_minute_without_polling(mock_clock):
    """Turns share one; it closes when it has been idle for 60 s, or with the scheduler."""
    async with open_model_server(lambda request: "hi") as server:
        agent = Agent(OpenAIChat("m", base_url=server.base_url))
        async with open_scheduler() as scheduler:
            for _ in range(3):
                await (await scheduler.start_turn(agent, "go")).wait()
            assert (server.connections, scheduler.statistics().idle_connections) == (1, 1)
            await trio.testing.wait_all_tasks_blocked(0.01)
            trio.lowlevel.add_instrument(counter := StepCounter())
            mock_clock.jump(59)
            await trio.testing.wait_all_tasks_blocked()
            assert (counter.steps, server.open_connections) == (1, 1)
            mock_clock.jump(1)
            await server.wait_disconnected()
            await (await scheduler.start_turn(agent, "go")).wait()
            assert server.connections == 2
        await server.wait_disconnected()


@pytest.mark.parametrize("options", [{"max_turns": 0}, {"max_waiting": -1}, {"max_turns": None}])
async def test_a_bad_setting_is_named(options):
    """Before the block runs."""
    with pytest.raises(ConfigError, match=next(iter(options))):
        async with open_scheduler(**options):
            pass
