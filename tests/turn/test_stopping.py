"""However a turn is stopped, its work is reaped and nothing else is touched."""

import math
import threading

import pytest
import trio
import trio.testing

from agentloop import (
    Agent,
    AgentloopError,
    CustomEvent,
    Limits,
    ModelError,
    ReasoningPart,
    TextDelta,
    ToolCallDelta,
    ToolContext,
    ToolFinished,
    ToolStarted,
    TurnFinished,
    Usage,
    tool,
)
from agentloop.testing import Call, ScriptedModel, Wait, check_history
from tests.support import (
    agent_calling,
    live_tasks,
    of_type,
    read_all,
    read_until,
    statuses,
    tool_results,
)


async def quick():
    await trio.sleep(1)
    return "quick"


async def hang():
    await trio.sleep_forever()


class BodyError(Exception):
    pass


@pytest.mark.parametrize("how", ["stop", "cancel", "break", "raise"])
async def test_every_way_out_reaps_both_tools_and_spares_a_sibling(how, autojump_clock, nursery):
    """Both clean-ups have run on return, with the reason, and neither call reports a result."""
    cleaned, events, sibling_done = [], [], trio.Event()

    async def sleeper(ctx: ToolContext):
        try:
            await trio.sleep(1000)
        finally:
            reason = ctx.stop_reason
            with trio.CancelScope(shield=True):
                await trio.sleep(2)
            cleaned.append(reason)

    async def sibling():
        assert (await Agent(ScriptedModel([Wait(100), "fine"])).run("go")).output == "fine"
        sibling_done.set()

    nursery.start_soon(sibling)
    await trio.testing.wait_all_tasks_blocked()
    before = live_tasks()
    model = ScriptedModel([Call("sleeper"), Call("sleeper"), Call("quick")])
    try:
        with trio.CancelScope() as host:
            async with Agent(model, tools=[sleeper, quick]).open_turn("go") as turn:
                async for event in turn:
                    events.append(event)
                    if isinstance(event, ToolFinished):
                        if how == "break":
                            break
                        if how == "raise":
                            raise BodyError
                        turn.stop("user") if how == "stop" else host.cancel()
    except BodyError:
        assert how == "raise"
    reason = {"stop": "user", "cancel": "cancelled"}.get(how, "stopped")
    assert cleaned == [reason, reason]
    assert trio.current_time() == 3
    assert live_tasks() == before
    assert host.cancelled_caught == (how == "cancel")
    events += await read_all(turn)
    assert [event.name for event in of_type(events, ToolFinished)] == ["quick"]
    assert (turn.result.status, turn.result.stop_reason) == ("stopped", reason)
    assert statuses(turn.result) == ["interrupted", "interrupted", "ok"]
    assert "may have had effects" in tool_results(turn.result)[0].text
    await sibling_done.wait()


async def test_a_stop_before_anything_starts_starts_nothing():
    """The model is never asked, and the prompt is kept."""
    agent = agent_calling(hang)
    async with agent.open_turn("go") as turn:
        turn.stop()
        events = await read_all(turn)
    assert [type(event).__name__ for event in events] == ["TurnStarted", "TurnFinished"]
    assert agent.model.requests == []
    assert [message.text for message in turn.result.messages] == ["go"]


async def test_a_stop_between_the_reply_and_the_first_worker_runs_no_tool(autojump_clock):
    """The calls are answered "not run"."""
    ran = []

    class StopsAsItEnds:
        name = "m"

        async def respond(self, request, reply):
            reply.add_call("work", {})
            turn.stop()

    async def work():
        ran.append(True)

    async with Agent(StopsAsItEnds(), tools=[work]).open_turn("go") as turn:
        events = await read_all(turn)
    assert not ran
    assert not of_type(events, ToolStarted)
    assert statuses(turn.result) == ["not_run"]
    assert "not run" in tool_results(turn.result)[0].text


async def test_the_first_reason_wins_and_the_block_runs_on(autojump_clock):
    """stop() is idempotent and never cancels the caller's code."""
    async with agent_calling(hang).open_turn("go") as turn:
        await read_until(turn, ToolStarted)
        with pytest.raises(AgentloopError, match="still running"):
            _ = turn.result
        turn.stop("first")
        turn.stop("second")
        await trio.sleep(10)
    assert trio.current_time() == 10
    assert turn.result.stop_reason == "first"
    with pytest.raises(AgentloopError, match="it is stopped"):
        _ = turn.result.output


async def test_a_stop_after_the_end_changes_nothing():
    """A completed turn stays completed."""
    async with Agent(ScriptedModel("hi")).open_turn("go") as turn:
        await turn.wait()
        turn.stop()
    assert (turn.result.status, turn.result.stop_reason) == ("completed", None)


async def test_a_stop_in_mid_reply_keeps_its_text_and_usage(autojump_clock):
    """The half-written call is left out, and the history goes on."""
    reply = [Usage(input_tokens=7), ReasoningPart("hm"), "So far", Call("hang"), Wait(math.inf)]
    agent = Agent(ScriptedModel(reply, "again"), tools=[hang])
    async with agent.open_turn("go") as turn:
        await read_until(turn, ToolCallDelta)
    stopped = turn.result
    assert (stopped.text, stopped.finish_reason) == ("So far", "interrupted")
    assert stopped.usage.input_tokens == 7
    assert stopped.messages[-1].calls == ()
    resumed = await agent.run(None, history=stopped.messages)
    assert resumed.output == "again"
    assert agent.model.requests[1].messages == stopped.messages[:1]


@pytest.mark.parametrize("how", ["stop", "cancel"])
async def test_reaping_never_waits_for_the_consumer(how, autojump_clock):
    """Even shielded emits return at once; a finished call's event waits in the tail."""
    reaped = trio.Event()

    async def chatty(ctx: ToolContext):
        try:
            while True:
                await ctx.emit("n")
        finally:
            with trio.CancelScope(shield=True):
                for _ in range(5):
                    await ctx.emit("bye")
            reaped.set()

    with trio.CancelScope() as host:
        async with agent_calling(quick, chatty, limits=Limits(event_buffer=8)).open_turn(
            "go"
        ) as turn:
            await trio.sleep(2)
            turn.stop() if how == "stop" else host.cancel()
            with trio.fail_after(1, shield=True):
                await reaped.wait()
    events = await read_all(turn)
    assert turn.statistics().events_dropped == 5
    assert [type(event) for event in events[-3:]] == [CustomEvent, ToolFinished, TurnFinished]


async def test_a_tool_that_returns_despite_the_stop_keeps_its_result(autojump_clock):
    """The turn stops all the same."""

    async def stubborn():
        with trio.CancelScope(shield=True):
            await trio.sleep(3)
        return "made it"

    async with agent_calling(stubborn).open_turn("go") as turn:
        await read_until(turn, ToolStarted)
        turn.stop()
        events = await read_all(turn)
    assert of_type(events, ToolFinished)[0].text == "made it"
    assert (turn.result.status, statuses(turn.result)) == ("stopped", ["ok"])
    assert not of_type(events, TextDelta)


async def test_an_error_during_clean_up_is_logged_and_the_call_stays_interrupted(caplog):
    """It neither fails the turn nor swallows the host's cancellation."""

    async def messy():
        try:
            await trio.sleep_forever()
        finally:
            raise OSError("disk gone")

    with trio.CancelScope() as host:
        async with agent_calling(messy).open_turn("go") as turn:
            await read_until(turn, ToolStarted)
            host.cancel()
    assert host.cancelled_caught
    assert statuses(turn.result) == ["interrupted"]
    assert "disk gone" in caplog.text


async def test_an_uninterruptible_tool_finishes_within_its_timeout(autojump_clock, caplog):
    """A wait of over five seconds names the tools."""

    @tool(interruptible=False, timeout=30)
    async def pay():
        await trio.sleep(10)
        return "paid"

    stuck = tool(hang, interruptible=False, timeout=20)
    with trio.move_on_after(1):
        async with agent_calling(pay, stuck).open_turn("go") as turn:
            await turn.wait()
    assert trio.current_time() == 20
    assert statuses(turn.result) == ["ok", "error"]
    assert "tool 'pay', tool 'hang'" in caplog.text


async def test_a_thread_is_waited_for_and_sees_the_reason():
    """emit_from_thread is where a sync tool notices the stop."""
    seen = []

    def crunch(ctx: ToolContext):
        try:
            while True:
                ctx.emit_from_thread("n")
        finally:
            seen.append(ctx.stop_reason)

    async with agent_calling(crunch).open_turn("go") as turn:
        await read_until(turn, CustomEvent)
        turn.stop("user")
    assert seen == ["user"]
    assert statuses(turn.result) == ["interrupted"]


async def test_sync_tools_do_not_queue_on_the_shared_thread_limiter():
    """Another turn's, or the host's, threads cannot hold a tool up."""
    shared = trio.to_thread.current_default_thread_limiter()
    shared.total_tokens = 1

    def where():
        return threading.current_thread() is threading.main_thread()

    async with shared:
        with trio.fail_after(30):
            result = await agent_calling(where).run("go")
    assert tool_results(result)[0].text == "false"


async def test_the_bodys_exception_arrives_bare_with_its_context():
    """Its own group, if it raised one, stays a group."""
    with pytest.raises(BodyError) as caught:
        async with agent_calling(hang).open_turn("go"):
            try:
                raise KeyError
            except KeyError:
                raise BodyError  # noqa: B904
    assert isinstance(caught.value.__context__, KeyError)
    with pytest.raises(ExceptionGroup, match="mine") as caught:
        async with agent_calling(hang).open_turn("go"):
            raise ExceptionGroup("mine", [BodyError()])
    assert isinstance(caught.value.exceptions[0], BodyError)


async def test_the_bodys_exception_wins_over_a_racing_cancellation():
    """It still arrives bare."""
    with pytest.raises(BodyError), trio.CancelScope() as host:
        async with agent_calling(hang).open_turn("go") as turn:
            await read_until(turn, ToolStarted)
            host.cancel()
            raise BodyError


@pytest.mark.parametrize("how", ["raise", "cancel"])
async def test_the_block_wins_over_the_turns_error_which_is_logged(how, caplog):
    """The error stays in the result."""
    agent = Agent(ScriptedModel(ModelError("no way", kind="auth")))
    try:
        with trio.CancelScope() as host:
            async with agent.open_turn("go") as turn:
                await turn.wait()
                if how == "raise":
                    raise BodyError
                host.cancel()
        assert host.cancelled_caught
    except BodyError:
        pass
    assert turn.result.error.kind == "auth"
    assert "no way" in caplog.text


@pytest.mark.parametrize("exit", [KeyboardInterrupt, SystemExit])
async def test_an_exit_from_a_tool_arrives_bare(exit, autojump_clock):
    """The other tools are reaped and the history is whole."""

    async def leave():
        await trio.sleep(1)
        raise exit

    with pytest.raises(exit):
        async with agent_calling(hang, leave).open_turn("go") as turn:
            await turn.wait()
    check_history(turn.result.messages)
    assert turn.result.status == "stopped"
