"""The loop: steps, calls, limits, failures and bad input."""

import asyncio
import datetime
import weakref

import attrs
import pytest
import trio
import trio.testing

from agentloop import (
    Agent,
    AssistantMessage,
    ConfigError,
    HistoryError,
    LimitExceededError,
    Limits,
    ModelError,
    PayloadTooLargeError,
    Retrying,
    StepFinished,
    ToolCall,
    ToolContext,
    ToolError,
    ToolResultMessage,
    ToolStarted,
    TurnFinished,
    Usage,
    UserMessage,
    tool,
)
from agentloop.models import Retry
from agentloop.testing import Call, Finish, ScriptedModel, check_history
from tests.support import agent_calling, of_type, read_all, statuses, tool_results


async def nap(seconds: int):
    began = trio.current_time()
    await trio.sleep(seconds)
    return int(began)


def naps(*seconds, name="nap"):
    return [Call(name, {"seconds": length}) for length in seconds]


def start_times(result):
    return [int(message.text) for message in tool_results(result)]


async def test_calls_run_side_by_side_and_wait_in_order(autojump_clock):
    """Results are in call order, whichever finishes first."""
    model = ScriptedModel(naps(9, 2, 3, 1), "done")
    agent = Agent(model, tools=[nap], limits=Limits(max_tool_workers=2))
    assert start_times(await agent.run("go")) == [0, 0, 2, 5]


async def test_calls_start_in_call_order(autojump_clock):
    """Whatever order Trio runs their tasks in."""
    for _ in range(10):
        async with Agent(ScriptedModel(naps(4, 3, 2, 1), "done"), tools=[nap]).open_turn(
            "go"
        ) as turn:
            started = of_type(await read_all(turn), ToolStarted)
        assert [event.arguments["seconds"] for event in started] == [4, 3, 2, 1]


async def test_a_sequential_call_is_a_barrier(autojump_clock):
    """Earlier calls finish first, and later ones wait."""
    model = ScriptedModel([*naps(1, 2), *naps(3, 4, name="write"), *naps(1, 1)], "done")
    agent = Agent(model, tools=[nap, tool(nap, name="write", sequential=True)])
    assert start_times(await agent.run("go")) == [0, 0, 2, 5, 9, 9]


async def test_a_limiter_is_shared_and_waiting_for_it_is_not_running(autojump_clock):
    """The timeout starts once the call has the limiter; a call stopped before that is not run."""
    limited = tool(nap, limiter=trio.CapacityLimiter(1), timeout=5)
    with trio.move_on_after(10):
        async with Agent(ScriptedModel(naps(4, 4, 4, 4)), tools=[limited]).open_turn("go") as turn:
            await turn.wait()
    assert statuses(turn.result) == ["ok", "ok", "interrupted", "not_run"]
    assert limited.limiter.borrowed_tokens == 0


async def test_bad_calls_tell_the_model_what_to_do_and_the_rest_run(autojump_clock):
    """Unknown names, broken JSON, wrong arguments and ToolError, even from a nursery."""

    async def picky():
        async with trio.open_nursery():
            raise ToolError("Use a smaller page.")

    calls = [Call("nope"), Call("nap", '{"seconds": '), Call("nap"), Call("picky"), *naps(1)]
    result = await Agent(ScriptedModel(calls, "done"), tools=[nap, picky]).run("go")
    assert statuses(result) == ["error"] * 4 + ["ok"]
    hints = ["nap, picky", "cut off", "seconds", "Use a smaller page."]
    assert all(
        hint in answer.text for hint, answer in zip(hints, tool_results(result), strict=False)
    )


async def test_repeated_call_ids_become_unique(autojump_clock):
    """Within a step and across steps, and so do the idempotency keys."""

    async def key(ctx: ToolContext):
        return ctx.idempotency_key

    same = Call("key", id="search:0")
    result = await Agent(ScriptedModel([same, same], same, "done"), tools=[key]).run("go")
    assert len({answer.call_id for answer in tool_results(result)}) == 3
    keys = [
        call.idempotency_key
        for message in result.messages
        for call in getattr(message, "calls", ())
    ]
    assert [answer.text for answer in tool_results(result)] == keys
    assert len(set(keys)) == 3


@pytest.mark.parametrize(
    ("limits", "setting", "expected"),
    [
        (Limits(max_steps=2), "max_steps", ["ok"] * 4),
        (Limits(max_tool_calls=3), "max_tool_calls", ["ok", "ok", "not_run", "not_run"]),
        (Limits(max_total_tokens=100), "max_total_tokens", ["ok"] * 4),
    ],
)
async def test_a_limit_fails_the_turn_loudly(limits, setting, expected, autojump_clock):
    """TurnFinished comes first, then the error, which names the setting and has the result."""
    model = ScriptedModel(lambda request: [Usage(input_tokens=60), *naps(1, 1)])
    with pytest.raises(LimitExceededError, match=rf"Limits\({setting}=") as caught:
        async with Agent(model, tools=[nap], limits=limits).open_turn("go") as turn:
            last = (await read_all(turn))[-1]
    assert isinstance(last, TurnFinished)
    assert (last.status, last.error.code) == ("failed", f"{setting}_exceeded")
    assert caught.value.result is turn.result
    assert statuses(turn.result) == expected


async def test_an_oversized_reply_fails_and_keeps_its_head():
    """What is kept is small enough to send again."""
    agent = Agent(ScriptedModel(["x" * 100_000] * 3), limits=Limits(max_response_bytes=250_000))
    with pytest.raises(PayloadTooLargeError, match="max_response_bytes") as caught:
        await agent.run("go")
    assert caught.value.result.text == "x" * 65_536


async def test_a_retry_voids_the_text_but_counts_the_usage(autojump_clock):
    """Only the attempt that succeeded enters history."""
    failed = [Usage(input_tokens=5), "Hal", ModelError("cut", kind="network")]
    model = ScriptedModel(
        failed, [Usage(input_tokens=5, output_tokens=2), "Whole"], retry=Retry(attempts=2)
    )
    async with Agent(model).open_turn("go") as turn:
        events = await read_all(turn)
    [retrying], usage = of_type(events, Retrying), turn.result.usage
    assert (retrying.attempt, retrying.error.code) == (1, "model_network")
    assert [message.text for message in turn.result.messages] == ["go", "Whole"]
    assert (usage.input_tokens, usage.output_tokens, usage.requests) == (10, 2, 2)
    assert usage.by_model["scripted"].total_tokens == 12
    assert of_type(events, StepFinished)[0].usage == usage


async def test_a_foreign_error_is_raised_but_only_named_in_events():
    """Its text may hold secrets."""
    with pytest.raises(KeyError, match="hunter2"):
        async with Agent(ScriptedModel(["So far", KeyError("hunter2")])).open_turn("go") as turn:
            events = await read_all(turn)
    assert events[-1].error.message == "KeyError"
    assert turn.result.text == "So far"


async def test_a_provider_may_ask_to_be_called_again():
    """A truncated reply, though, ends the turn and says so."""
    result = await Agent(ScriptedModel(["a", Finish("continue")], ["b", Finish("length")])).run(
        "go"
    )
    assert (result.text, result.finish_reason, result.usage.requests) == ("ab", "length", 2)


async def test_instructions_follow_the_deps_and_stay_out_of_history():
    """Tools get the same deps, and a turn without them is refused."""

    async def who(ctx: ToolContext[str]):
        return ctx.deps

    agent = agent_calling(who, deps_type=str, instructions=lambda name: f"Serve {name}.")
    with pytest.raises(ConfigError, match="deps="):
        await agent.run("go")
    result = await agent.run("go", deps="acme")
    assert {request.instructions for request in agent.model.requests} == {"Serve acme."}
    assert tool_results(result)[0].text == "acme"
    assert "Serve" not in repr(result.messages)


def test_an_agent_is_a_frozen_value():
    """replace() shares the tools that were already built."""
    agent = Agent(ScriptedModel(), tools=[nap])
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        agent.instructions = "x"
    other = agent.replace(instructions="x")
    assert (agent.instructions, other.instructions) == ("", "x")
    assert other.tools[0] is agent.tools[0]


OPEN = [UserMessage("go"), AssistantMessage([ToolCall("a", "nap", {"seconds": 1})])]


async def test_open_calls_run_without_a_prompt_and_are_set_aside_by_one(autojump_clock):
    """The next move follows from the history."""
    agent = Agent(ScriptedModel(lambda request: "done"), tools=[nap])
    assert statuses(await agent.run(None, history=OPEN)) == ["ok"]
    moved_on = await agent.run("never mind", history=OPEN)
    assert statuses(moved_on) == ["not_run"]
    check_history(moved_on.messages)


@pytest.mark.parametrize(
    ("history", "cause"),
    [
        ([*OPEN, UserMessage("and?")], "'a' to 'nap' has no result"),
        ([UserMessage("go"), ToolResultMessage("z", "nap", "ok")], "answers no open call"),
        ([{"role": "user", "content": "hi"}], "a dict is not a message"),
        ('{"version": 1}', "load_messages"),
    ],
)
async def test_an_ill_formed_history_is_refused_before_anything_runs(history, cause):
    """The error names the flaw."""
    model = ScriptedModel("hi")
    with pytest.raises(HistoryError, match=cause):
        await Agent(model).run("go", history=history)
    assert model.requests == []


@pytest.mark.parametrize("prompt", [None, "", "  \n", [], 42])
async def test_a_prompt_must_say_something(prompt):
    """Or there must be something in the history to answer."""
    with pytest.raises(ConfigError, match="Pass "):
        await Agent(ScriptedModel("hi")).run(prompt)


@pytest.mark.parametrize("value", [0, -1, 1.5, "8", None, True])
def test_a_limit_must_be_a_count(value):
    """The error names the field."""
    with pytest.raises(ConfigError, match="event_buffer"):
        Limits(event_buffer=value)


def test_the_released_way_in_from_asyncio_still_works():
    """A Trio run in a thread, which programs were once told to use."""
    agent = Agent(ScriptedModel("hi"))
    assert asyncio.run(asyncio.to_thread(trio.run, agent.run, "go")).output == "hi"


async def test_waiting_calls_keep_their_order_behind_a_slow_reader():
    """No worker overtakes one that waits for room."""
    begun = []

    async def note(number: int):
        begun.append(number)

    model = ScriptedModel([Call("note", {"number": number}) for number in range(60)], "done")
    async with Agent(model, tools=[note], limits=Limits(event_buffer=2)).open_turn("go") as turn:
        async for _ in turn:
            await trio.lowlevel.checkpoint()
    assert begun == list(range(60))


@pytest.mark.parametrize("event_buffer", [3, 4, 5])
async def test_a_stalled_reader_does_not_hold_a_shared_limiter(event_buffer, autojump_clock):
    """Only a running tool does."""
    tools = [tool(nap, limiter=trio.CapacityLimiter(1))]
    stalled = Agent(
        ScriptedModel(naps(1, 1)), tools=tools, limits=Limits(event_buffer=event_buffer)
    )
    async with stalled.open_turn("go"):
        await trio.sleep(10)
        with trio.fail_after(10):
            await Agent(ScriptedModel(naps(1), "done"), tools=tools).run("go")


async def test_asyncio_cancellation_in_a_thread_is_only_that_tools_failure():
    """It is not the turn's cancellation."""

    def bridge():
        raise asyncio.CancelledError

    assert statuses(await agent_calling(bridge).run("go")) == ["error"]


async def test_a_turn_is_freed_without_the_cycle_collector(no_cycle_collector):
    """Even when a sync tool raised."""

    class Deps:
        pass

    def refuse(ctx: ToolContext):
        raise ToolError("no")

    deps = Deps()
    alive = weakref.ref(deps)
    await agent_calling(refuse).run("go", deps=deps)
    del deps
    await trio.testing.wait_all_tasks_blocked(0.01)
    assert alive() is None


async def test_ordinary_values_pass_both_ways():
    """Times without seconds come in; any collection goes out."""

    def slots(at: datetime.time):
        return {at.isoformat(): 1}.keys()

    model = ScriptedModel(Call("slots", {"at": "10:00"}), "done")
    assert tool_results(await Agent(model, tools=[slots]).run("go"))[0].text == '["10:00:00"]'


def test_slips_in_an_agents_definition_are_refused():
    """Before any turn runs."""
    with pytest.raises(ConfigError, match="Annotate it as ToolContext"):
        tool(lambda ctx: None, name="f")
    with pytest.raises(ConfigError, match="takes the deps"):
        Agent(ScriptedModel(), instructions=lambda: "Be brief.")
