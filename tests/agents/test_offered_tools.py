"""`enabled=`, `deferred=`, `final=` and `on_tool_error=`."""

from dataclasses import dataclass

import pytest
import trio

from agentloop import (
    Agent,
    Approve,
    LimitExceededError,
    Limits,
    ToolError,
    ToolResultMessage,
    dump_messages,
    load_messages,
    tool,
)
from agentloop.testing import Call, ScriptedModel, check_history
from tests.support import offered, statuses, tool_results


def noting(ran, name, **options):
    async def note() -> str:
        ran.append(name)
        return "done"

    return tool(note, name=name, **options)


@dataclass
class Order:
    item: str
    count: int


async def test_enabled_is_asked_before_each_step():
    """Called before the history allows it, a tool neither runs nor asks for approval."""

    def has_signed_in(ctx):
        return any(
            isinstance(each, ToolResultMessage) and each.name == "sign_in" for each in ctx.messages
        )

    ran, model = [], ScriptedModel([Call("pay"), Call("nonsense")], Call("sign_in"), "Ready.")
    tools = [noting(ran, "sign_in"), noting(ran, "pay", enabled=has_signed_in, needs_approval=True)]
    result = await Agent(model, tools=tools).run("Pay.")
    assert (result.status, ran) == ("completed", ["sign_in"])
    assert [offered(request) for request in model.requests] == [
        {"sign_in"},
        {"sign_in"},
        {"sign_in", "pay"},
    ]
    early, unknown, _ = tool_results(result)
    assert early.status == "error" and "pay" not in unknown.text


async def test_an_approved_call_does_not_run_once_its_tool_is_disabled():
    """A right that was withdrawn while the call waited is not used."""
    ran = []
    pay = noting(ran, "pay", needs_approval=True, enabled=lambda ctx: ctx.deps == "admin")
    agent = Agent(ScriptedModel(Call("pay"), "I cannot."), tools=[pay], deps_type=str)
    paused = await agent.run("Pay.", deps="admin")
    result = await agent.run(
        None, deps="guest", history=paused.messages, answers={paused.pending[0].id: Approve()}
    )
    assert (ran, result.output, tool_results(result)[0].status) == ([], "I cannot.", "error")


async def test_a_tool_that_a_hook_removed_does_not_run():
    """A read-only hook protects nothing if the model can call the tool anyway."""

    class ReadOnly:
        async def around_model(self, ctx, request, call_next):
            return await call_next(
                request.replace(tools=[spec for spec in request.tools if spec.name == "read"])
            )

    ran = []
    model = ScriptedModel([Call("wipe"), Call("nonsense"), Call("read")], "Done.")
    result = await Agent(
        model, tools=[noting(ran, "read"), noting(ran, "wipe")], hooks=[ReadOnly()]
    ).run("Tidy up.")
    assert ran == ["read"]
    assert [each.status for each in tool_results(result)] == ["error", "error", "ok"]
    assert "wipe" not in tool_results(result)[1].text


async def test_a_deferred_tool_is_offered_once_found_and_stays_so():
    """Hundreds of tools cost one schema, and a saved chat keeps what it found."""
    ran = []
    tools = [
        noting(ran, f"report_{n}", description=f"Print sales report {n}.", deferred=True)
        for n in range(200)
    ]
    tools += [
        noting(
            ran, "tides", description="Give the times of high water in a harbour.", deferred=True
        ),
        noting(ran, "clock"),
    ]
    model = ScriptedModel(
        Call("search_tools", {"query": "high water"}), Call("tides"), "At noon.", "Bye."
    )
    agent = Agent(model, tools=tools)
    first = await agent.run("When is high tide?")
    await agent.run("Thanks.", history=load_messages(dump_messages(first.messages)))

    before, found, _, later = map(offered, model.requests)
    assert before == {"clock", "search_tools"}
    assert before | {"tides"} <= found and len(found) < 25 and later == found
    assert ran == ["tides"]


async def test_search_finds_nothing_disabled_and_nothing_runs_unfound():
    """Neither a search nor a lucky guess gives the model a tool that it was not offered."""
    ran = []
    tools = [
        noting(
            ran,
            "drop_table",
            description="Delete a table.",
            deferred=True,
            enabled=lambda ctx: False,
        ),
        noting(ran, "tides", description="Give the times of high water.", deferred=True),
    ]
    model = ScriptedModel(
        Call("tides"), Call("search_tools", {"query": "delete a table"}), "I cannot."
    )
    result = await Agent(model, tools=tools).run("Delete it.")
    guess, search = tool_results(result)
    assert (ran, guess.status) == ([], "error")
    assert "drop_table" not in search.text and "drop_table" not in offered(model.requests[2])


async def test_a_final_tool_ends_the_turn_with_its_result():
    """A failed try goes back to the model, and the step's other calls finish."""
    ran = []

    @tool(final=True)
    async def place(count: int) -> Order:
        if count < 1:
            raise ToolError("Order at least one.")
        return Order("tea", count)

    async def log() -> None:
        await trio.sleep(0.05)
        ran.append("log")

    model = ScriptedModel(
        Call("place", {"count": 0}),
        [Call("place", {"count": 2}), Call("log")],
        '{"item": "jam", "count": 1}',
    )
    agent = Agent(model, tools=[place, log], output=Order)
    result = await agent.run("Tea, please.")
    assert (result.output, ran, len(model.requests)) == (Order("tea", 2), ["log"], 2)
    check_history(result.messages)
    assert (await agent.run("And jam.", history=result.messages)).output == Order("jam", 1)


async def test_a_final_result_outlasts_a_pause():
    """An approval beside the final call does not lose its result, or cost another model call."""
    ran = []
    tools = [noting(ran, "finish", final=True), noting(ran, "mail", needs_approval=True)]
    agent = Agent(ScriptedModel([Call("finish"), Call("mail")]), tools=tools)
    paused = await agent.run("Go.")
    assert paused.status == "paused"
    result = await agent.run(
        None, history=paused.messages, answers={paused.pending[0].id: Approve()}
    )
    assert (result.output, ran) == ("done", ["finish", "mail"])


async def test_on_tool_error_raise_fails_the_turn_with_a_bug_but_not_a_tool_error():
    """The bug arrives as itself, with its siblings reaped and the history whole."""
    bug, reaped = KeyError("price"), []

    async def polite() -> None:
        raise ToolError("Try again.")

    async def slow() -> None:
        try:
            await trio.sleep_forever()
        finally:
            reaped.append(True)

    async def buggy() -> None:
        await trio.sleep(0.01)
        raise bug

    model = ScriptedModel([Call("polite"), Call("buggy", "{broken")], [Call("slow"), Call("buggy")])
    agent = Agent(model, tools=[polite, slow, buggy], on_tool_error="raise")
    with pytest.raises(KeyError) as raised:
        async with agent.open_turn("Go.") as turn:
            await turn.wait()
    assert (raised.value, turn.result.status, reaped, len(model.requests)) == (
        bug,
        "failed",
        [True],
        2,
    )
    check_history(turn.result.messages)


async def test_calls_that_were_not_offered_count_toward_the_limit():
    """As calls to an unknown tool do, so a model cannot make them without end."""
    model = ScriptedModel(lambda request: [Call("pay")] * 2)
    pay = noting([], "pay", enabled=lambda ctx: False)
    with pytest.raises(LimitExceededError, match="max_tool_calls"):
        await Agent(model, tools=[pay], limits=Limits(max_tool_calls=3)).run("Pay.")
    assert len(model.requests) == 2


async def test_a_guess_beside_a_search_and_a_pause_never_runs():
    """Its step had not offered the tool, though the history has found it by the resume."""
    ran = []
    tools = [
        noting(ran, "mail", needs_approval=True, sequential=True),
        noting(ran, "tides", deferred=True),
    ]
    model = ScriptedModel(
        [Call("search_tools", {"query": "tides"}), Call("mail"), Call("tides")], "Done."
    )
    agent = Agent(model, tools=tools)
    paused = await agent.run("Go.")
    [call] = paused.pending
    result = await agent.run(None, history=paused.messages, answers={call.id: Approve()})
    assert (ran, statuses(result)) == (["mail"], ["ok", "ok", "error"])


async def test_a_steer_beside_a_final_result_is_answered():
    """The user's message must not be left without a reply."""

    @tool(final=True)
    async def finish() -> str:
        turn.steer("One more thing.")
        return "done"

    agent = Agent(ScriptedModel(Call("finish"), "That too."), tools=[finish])
    async with agent.open_turn("Go.") as turn:
        assert (await turn.wait()).output == "That too."


async def test_a_timeout_stays_a_result_when_errors_raise(autojump_clock):
    """A slow service is no bug."""

    @tool(timeout=1)
    async def slow() -> None:
        await trio.sleep_forever()

    agent = Agent(ScriptedModel(Call("slow"), "Later."), tools=[slow], on_tool_error="raise")
    assert statuses(await agent.run("Go.")) == ["error"]
