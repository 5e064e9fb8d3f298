"""Events arrive in order, while tools run, through a bounded buffer."""

import threading
import tracemalloc

import pytest
import trio
import trio.testing

from agentloop import (
    Agent,
    AgentloopError,
    CustomEvent,
    Limits,
    PayloadTooLargeError,
    ReasoningPart,
    TextDelta,
    ToolContext,
    ToolFinished,
    ToolStarted,
    TurnFinished,
    tool,
)
from agentloop.testing import Call, ScriptedModel
from tests.support import StepCounter, agent_calling, of_type, read_all, read_until, statuses


async def test_a_turn_tells_its_story_in_order():
    """Every event has the turn's id, its step and the next seq."""

    async def look(ctx: ToolContext):
        await ctx.emit("progress", 1)
        return "seen"

    model = ScriptedModel([ReasoningPart("hm"), "Looking.", Call("look")], ["All ", "good."])
    async with Agent(model, tools=[look]).open_turn("go", turn_id="t1") as turn:
        events = await read_all(turn)
    assert [(type(event).__name__, event.step) for event in events] == [
        ("TurnStarted", 0), ("StepStarted", 1), ("ReasoningDelta", 1), ("TextDelta", 1),
        ("ToolCallDelta", 1), ("ToolStarted", 1), ("CustomEvent", 1), ("ToolFinished", 1),
        ("StepFinished", 1), ("StepStarted", 2), ("TextDelta", 2), ("TextDelta", 2),
        ("StepFinished", 2), ("TurnFinished", 2),
    ]  # fmt: skip
    assert [event.seq for event in events] == list(range(1, 15))
    assert {event.turn_id for event in events} == {"t1"}
    assert turn.result.output == "All good."


async def test_an_event_arrives_before_its_tools_error(caplog):
    """The model and the events get the exception's class; only the log gets its text."""

    async def fail(ctx: ToolContext):
        await ctx.emit("progress", 1)
        raise OSError("password=hunter2")

    async with agent_calling(fail).open_turn("go") as turn:
        events = await read_all(turn)
    custom, finished = of_type(events, CustomEvent, ToolFinished)
    assert (custom.value, finished.status) == (1, "error")
    assert "OSError" in finished.text
    assert "hunter2" not in repr((events, turn.result.messages))
    assert "hunter2" in caplog.text


async def test_an_hour_of_waiting_costs_nothing(autojump_clock):
    """A pending tool wakes no task and allocates nothing."""

    async def pend():
        await trio.sleep_forever()

    async with agent_calling(pend).open_turn("go") as turn, trio.open_nursery() as nursery:
        nursery.start_soon(read_all, turn)
        await trio.sleep(1)
        counter = StepCounter()
        trio.lowlevel.add_instrument(counter)
        tracemalloc.start()
        await trio.sleep(3600)
        grown, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert counter.steps == 1  # this test's own wake-up
        assert grown < 16 * 2**10  # the clock's own bookkeeping
        turn.stop()


async def test_a_flood_blocks_at_a_stalled_reader(autojump_clock):
    """200,000 events wait their turn in flat memory, and none is lost."""
    emitted = 0

    async def flood(ctx: ToolContext):
        nonlocal emitted
        for emitted in range(200_000):
            await ctx.emit("n", emitted)

    tracemalloc.start()
    async with agent_calling(flood).open_turn("go") as turn:
        await trio.sleep(3600)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 5 * 2**20
        assert emitted < 64
        assert (turn.statistics().events_buffered, turn.statistics().senders_waiting) == (64, 1)
        expected = 0
        async for event in turn:
            if isinstance(event, CustomEvent):
                assert event.value == expected
                expected += 1
    assert expected == 200_000
    assert turn.statistics().events_dropped == 0


async def test_flooding_tools_share_a_slow_reader(autojump_clock):
    """Blocked senders are served in turn."""

    async def flood(ctx: ToolContext):
        while True:
            await ctx.emit("n")

    model = ScriptedModel([Call("flood", id=name) for name in "abc"])
    async with Agent(model, tools=[flood], limits=Limits(event_buffer=1)).open_turn("go") as turn:
        await read_until(turn, ToolStarted, 3)
        senders = []
        for _ in range(30):
            await trio.sleep(1)
            senders.append((await anext(turn)).call_id)
    assert all(9 <= senders.count(name) <= 11 for name in "abc")


async def test_emit_takes_a_snapshot_or_raises():
    """Later changes do not reach the event; what is not JSON, or is too large, is refused."""
    kept = []

    async def report(ctx: ToolContext):
        kept.append(ctx)
        value = {"items": [1]}
        with trio.testing.assert_checkpoints():
            await ctx.emit("state", value)
        value["items"].append(2)
        with pytest.raises(TypeError, match="object"):
            await ctx.emit("state", object())
        with pytest.raises(PayloadTooLargeError, match="max_event_bytes"):
            await ctx.emit("state", "x" * 100)
        with pytest.raises(AgentloopError, match=r"await ctx\.emit"):
            ctx.emit_from_thread("state", 1)

    async with agent_calling(report, limits=Limits(max_event_bytes=100)).open_turn("go") as turn:
        events = await read_all(turn)
    assert statuses(turn.result) == ["ok"]
    assert [event.value for event in of_type(events, CustomEvent)] == [{"items": [1]}]
    with pytest.raises(AgentloopError, match="has returned"):
        await kept[0].emit("late")


async def test_a_task_that_outlives_its_tool_cannot_emit_after_the_result(autojump_clock, nursery):
    """Even an emit that was already waiting for room raises."""
    refused = trio.Event()

    async def straggle(ctx):
        with pytest.raises(AgentloopError, match="has returned"):
            while True:
                await ctx.emit("late")
        refused.set()

    async def leak(ctx: ToolContext):
        nursery.start_soon(straggle, ctx)
        await trio.sleep(1)

    async with agent_calling(leak, limits=Limits(event_buffer=8)).open_turn("go") as turn:
        await trio.sleep(2)
        events = await read_all(turn)
    await refused.wait()
    assert isinstance(of_type(events, CustomEvent, ToolFinished)[-1], ToolFinished)


async def test_threads_emit_in_order():
    """A sync tool emits from its own thread, and from one that it started."""

    def work(ctx: ToolContext):
        ctx.emit_from_thread("n", 1)
        helper = threading.Thread(target=ctx.emit_from_thread, args=("n", 2))
        helper.start()
        helper.join()

    async with agent_calling(work, limits=Limits(event_buffer=1)).open_turn("go") as turn:
        events = await read_all(turn)
    assert [event.value for event in of_type(events, CustomEvent)] == [1, 2]


async def test_a_timeout_in_a_blocked_emit_leaves_no_gap(autojump_clock):
    """Time blocked in emit counts, and the event that never entered takes no seq."""

    @tool(timeout=5)
    async def flood(ctx: ToolContext):
        while True:
            await ctx.emit("n")

    async with agent_calling(flood).open_turn("go") as turn:
        await trio.sleep(10)
        events = await read_all(turn)
    assert "timed out after 5 s" in of_type(events, ToolFinished)[0].text
    assert [event.seq for event in events] == list(range(1, len(events) + 1))


async def test_iteration_checks_for_cancellation_with_events_waiting(autojump_clock):
    """A cancelled read takes no event."""
    async with Agent(ScriptedModel(["a", "b"])).open_turn("go") as turn:
        await trio.sleep(1)
        with trio.CancelScope() as scope:
            scope.cancel()
            await anext(turn)
        assert scope.cancelled_caught
        assert (await anext(turn)).seq == 1


async def test_a_fast_reader_lets_other_tasks_run(nursery):
    """Never more than one buffer of events is read without yielding."""
    read, gaps = 0, []

    async def bystander():
        while True:
            before = read
            await trio.lowlevel.checkpoint()
            gaps.append(read - before)

    class Burst:
        name = "burst"

        async def respond(self, request, reply):
            for _ in range(1000):
                reply.add_text("x")

    nursery.start_soon(bystander)
    async with Agent(Burst(), limits=Limits(event_buffer=8)).open_turn("go") as turn:
        async for _ in turn:
            read += 1
    assert 0 < max(gaps) <= 16  # two of the reader's turns can fall between the bystander's


async def test_wait_discards_only_while_it_waits(autojump_clock):
    """After a cancelled wait the turn runs on and is heard again; TurnFinished is always kept."""

    async def slow():
        await trio.sleep(10)

    async with agent_calling(slow).open_turn("go") as turn:
        with trio.move_on_after(5):
            await turn.wait()
        assert isinstance(await anext(turn), ToolFinished)
        result = await turn.wait()
        rest = await read_all(turn)
    assert result.status == "completed"
    assert [type(event) for event in rest] == [TurnFinished]
    assert not of_type(rest, TextDelta)


@pytest.mark.parametrize("unknown_calls", [0, 3])
async def test_wait_frees_every_sender_while_a_reader_takes_its_last_event(
    autojump_clock, unknown_calls
):
    """The event that is on its way to the reader still holds its room when `wait` begins."""

    async def chat(ctx: ToolContext):
        await trio.sleep(1)
        for number in range(4):
            await ctx.emit("n", number)

    async def read_one(turn):
        await anext(turn)

    for reads in list(range(16)) * 2:
        model = ScriptedModel([Call("unknown")] * unknown_calls + [Call("chat")] * 3, "Done.")
        agent = Agent(model, tools=[chat], limits=Limits(event_buffer=1))
        with trio.fail_after(100):
            async with agent.open_turn("go") as turn, trio.open_nursery() as nursery:
                for _ in range(reads):
                    await trio.sleep(2)
                    await anext(turn)
                await trio.sleep(2)
                nursery.start_soon(read_one, turn)
                await trio.lowlevel.checkpoint()
                assert (await turn.wait()).output == "Done."
