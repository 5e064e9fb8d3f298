"""Turns inside turns."""

import math

import pytest
import trio

from agentloop import (
    Agent,
    LimitExceededError,
    Limits,
    ModelError,
    SubagentEvent,
    ToolContext,
    ToolFinished,
    TurnFinished,
    Usage,
    open_scheduler,
    tool,
)
from agentloop.testing import Call, Finish, ScriptedModel, Wait
from tests.support import agent_calling, of_type, read_all, statuses, tool_results


def delegating(child, **options):
    model = ScriptedModel(
        [Usage(input_tokens=1), Call("ask", {"prompt": "help"}, id="c")],
        [Usage(input_tokens=1), "done"],
    )
    return Agent(model, tools=[child.as_tool(name="ask", description="Ask.")], **options)


async def who(ctx: ToolContext):
    return ctx.deps


async def test_a_childs_events_usage_and_output_go_up_and_the_deps_go_down():
    """Its events keep their own turn id and seq."""
    model = ScriptedModel(
        [Usage(input_tokens=10), Call("who")], [Usage(input_tokens=10), "[1]"], name="small"
    )
    async with delegating(Agent(model, tools=[who], output=list[int])).open_turn(
        "go", deps="acme"
    ) as turn:
        wrapped = of_type(await read_all(turn), SubagentEvent)
    inner = [event.event for event in wrapped]
    assert {event.call_id for event in wrapped} == {"c"}
    assert [event.seq for event in inner] == list(range(1, len(inner) + 1))
    assert of_type(inner, ToolFinished)[0].text == "acme"
    assert tool_results(turn.result)[0].text == "[1]"
    assert (turn.result.usage.input_tokens, turn.result.usage.by_model["small"].requests) == (22, 2)


async def test_a_stalled_reader_holds_the_child_up_and_its_stop_reason_is_the_parents(
    autojump_clock,
):
    """One buffer bounds the whole family."""
    seen = []

    async def flood(ctx: ToolContext):
        try:
            while True:
                await ctx.emit("n")
        finally:
            seen.append(ctx.stop_reason)

    async with delegating(delegating(agent_calling(flood))).open_turn("go") as turn:
        await trio.sleep(1)
        assert turn.statistics().events_buffered == 64
        turn.stop("user")
        events = await read_all(turn)
    child_end = of_type(events, SubagentEvent)[-1].event
    assert (seen, type(child_end), child_end.stop_reason) == (["user"], TurnFinished, "user")


async def test_a_childs_failure_or_timeout_is_only_an_error_result(autojump_clock):
    """The parent goes on."""
    failing = Agent(ScriptedModel(ModelError("It is down.", kind="server")))
    [answer] = tool_results(await delegating(failing).run("go"))
    assert answer.text == "The sub-agent failed with model_server."
    parent = delegating(Agent(ScriptedModel(Wait(math.inf))))
    result = await parent.replace(tools=[tool(parent.tools[0], timeout=5)]).run("go")
    assert (result.status, statuses(result)) == ("completed", ["error"])


@pytest.mark.parametrize(
    "limit", [{"max_tool_calls": 3}, {"max_total_tokens": 25}, {"max_depth": 0}]
)
async def test_a_child_that_passes_its_parents_limit_fails_the_parent(limit):
    """The child's own limits are the defaults."""
    endless = Agent(
        ScriptedModel(lambda request: [Usage(input_tokens=10), Call("who")]), tools=[who]
    )
    with pytest.raises(LimitExceededError) as caught:
        await delegating(endless, limits=Limits(**limit)).run("go")
    assert caught.value.details["setting"] in limit
    assert len(endless.model.requests) <= 3


async def test_recursion_ends_at_max_depth():
    """Any turn opened inside a tool is a child."""

    async def again():
        await agent.run("again")

    agent = Agent(ScriptedModel(lambda request: Call("again")), tools=[again])
    with pytest.raises(LimitExceededError, match="max_depth=4"):
        await agent.run("go")
    assert len(agent.model.requests) == 5


async def test_a_child_takes_no_slot(autojump_clock):
    """Through as_tool or the scheduler itself, even during a shutdown's grace."""
    child = Agent(ScriptedModel(lambda request: "hi"))

    async def nested():
        await trio.sleep(1)
        async with scheduler.open_turn(delegating(child), "go") as turn:
            return (await turn.wait()).status

    async with open_scheduler(max_turns=1, max_waiting=0) as scheduler:
        handle = await scheduler.start_turn(agent_calling(nested), "go")
        await scheduler.shutdown(grace=30)
    assert tool_results(await handle.wait())[0].text == "completed"


async def test_a_turn_in_a_threads_own_trio_run_is_a_child():
    """Its requests count toward ours."""

    def detached():
        return trio.run(Agent(ScriptedModel("hi")).run, "go").output

    result = await agent_calling(detached).run("go")
    assert (tool_results(result)[0].text, result.usage.requests) == ("hi", 3)


async def test_a_child_that_pauses_pauses_its_parent():
    """The caller is asked about the child's call."""
    child = Agent(ScriptedModel(Call("who")), tools=[tool(who, needs_approval=True)])
    result = await delegating(child).run("go")
    assert [(call.name == "who", call.kind) for call in result.pending] == [
        (False, "waiting"),
        (True, "approval"),
    ]


async def test_a_cut_answer_is_not_passed_off_as_whole():
    """The parent's model cannot see a finish reason."""
    result = await delegating(Agent(ScriptedModel(["half", Finish("length")]))).run("go")
    assert tool_results(result)[0].text == "The sub-agent's answer was cut off:\nhalf"


async def test_an_uninterruptible_child_keeps_its_stopped_parents_tail_short(autojump_clock):
    """What was not seen to start is not forced in at its end."""
    parent = delegating(
        Agent(ScriptedModel([Call("who")] * 200, "done"), tools=[who]),
        limits=Limits(event_buffer=8),
    )
    parent = parent.replace(tools=[tool(parent.tools[0], interruptible=False, timeout=60)])
    async with parent.open_turn("go") as turn:
        await trio.sleep(1)
    assert statuses(turn.result) == ["ok"]
    assert turn.statistics().events_buffered < 16
