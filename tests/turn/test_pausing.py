"""Approvals, denials and client tools."""

import sys
from pathlib import Path

import attrs
import pytest
import trio

from agentloop import (
    Agent,
    Approve,
    Deny,
    PendingCall,
    Provide,
    ToolContext,
    ToolError,
    ToolFinished,
    client_tool,
    dump_messages,
    tool,
)
from agentloop.testing import Call, ScriptedModel, check_history
from tests.support import of_type, read_all, statuses, tool_results


@tool(needs_approval=lambda ctx, arguments: arguments["amount"] > 100 or arguments["urgent"])
async def pay(ctx: ToolContext, amount: int, urgent: bool = False):
    return f"paid {amount} {ctx.idempotency_key}"


async def read():
    return "read"


TOOLS = [pay, read, tool(read, name="write", sequential=True), client_tool("locate")]
RESUMER = Agent(ScriptedModel(lambda request: "done"), tools=TOOLS)


async def paused_on(*calls):
    return await Agent(ScriptedModel(list(calls), "done"), tools=TOOLS).run("go")


def paying(amount, id="p"):
    return Call("pay", {"amount": amount}, id=id)


async def test_a_pause_waits_for_the_other_calls_and_lacks_only_the_pending():
    """The rule sees arguments as the tool would, and invalid ones never pause."""
    result = await paused_on(
        paying("5000"), paying(5, "q"), paying("lots", "r"), Call("locate", id="l")
    )
    assert (result.status, statuses(result)) == ("paused", ["ok", "error"])
    assert result.pending == (
        PendingCall(id="p", name="pay", arguments={"amount": "5000"}, kind="approval"),
        PendingCall(id="l", name="locate", arguments={}, kind="client"),
    )


async def test_a_pause_is_resumed_in_another_process():
    """With edited arguments, which are recorded, and the same idempotency key."""
    paused = await paused_on(paying(5000))
    script = """if True:
        import sys, trio
        from agentloop import Approve, load_messages
        from tests.turn.test_pausing import RESUMER
        history = load_messages(sys.stdin.read())
        answers = {"p": Approve({"amount": 200})}
        result = trio.run(lambda: RESUMER.run(None, history=history, answers=answers))
        print(result.messages[1].calls[0].arguments, result.messages[2].text, result.output)
    """
    done = await trio.run_process(
        [sys.executable, "-c", script],
        stdin=dump_messages(paused.messages).encode(),
        capture_stdout=True,
        cwd=Path(__file__).parents[2],
    )
    key = paused.messages[1].calls[0].idempotency_key
    assert done.stdout.decode() == f"{{'amount': 200}} paid 200 {key} done\n"


async def test_answers_become_results_and_unanswered_calls_pause_again():
    """Each has its events, and the results end up in call order."""
    paused = await paused_on(paying(500), Call("locate", id="l"), Call("locate", id="m"))
    answers = {"m": Provide(ToolError("no signal")), "p": Deny("Too much.")}
    async with RESUMER.open_turn(None, history=paused.messages, answers=answers) as turn:
        events = await read_all(turn)
    assert [event.call_id for event in of_type(events, ToolFinished)] == ["p", "m"]
    assert [call.id for call in events[-1].pending] == ["l"]
    result = await RESUMER.run(None, history=turn.result.messages, answers={"l": Provide([1, 2])})
    denied, located, lost = tool_results(result)
    assert (denied.status, located.text, lost.text) == ("error", "[1,2]", "no signal")
    assert "Too much." in denied.text


async def test_a_barrier_holds_across_a_pause():
    """What follows waits; an approval given while it waits is remembered."""
    paused = await paused_on(
        Call("locate", id="l"), Call("read"), Call("write"), paying(500), Call("read")
    )
    assert [call.kind for call in paused.pending] == ["client", "waiting", "approval", "waiting"]
    still = await RESUMER.run(None, history=paused.messages, answers={"p": Approve()})
    assert [call.kind for call in still.pending] == ["client", "waiting", "waiting", "waiting"]
    result = await RESUMER.run(None, history=still.messages, answers={"l": Provide("here")})
    assert statuses(result) == ["ok"] * 5


@pytest.mark.parametrize(
    ("answers", "remedy"),
    [
        ({"x": Approve()}, "result.pending: p, l"),
        ({"l": Approve()}, "Provide"),
        ({"p": Provide(1)}, "Approve"),
        ({"p": True}, "Approve"),
        ({"p": Approve({"amount": "lots"})}, "amount"),
        ({"p": Approve(), "l": Provide(object())}, "JSON"),
    ],
)
async def test_a_wrong_answer_is_refused_before_anything_runs(answers, remedy):
    """As a ValueError."""
    paused = await paused_on(paying(500), Call("locate", id="l"))
    with pytest.raises(ValueError, match=remedy):
        async with RESUMER.open_turn(None, history=paused.messages, answers=answers):
            pytest.fail("the turn began")


async def test_a_new_prompt_sets_aside_what_is_not_answered():
    """What is answered still counts."""
    paused = await paused_on(paying(500), paying(600, "q"))
    result = await RESUMER.run("only one", history=paused.messages, answers={"q": Approve()})
    assert statuses(result) == ["not_run", "ok"]
    check_history(result.messages)


async def test_a_stop_at_once_loses_no_answer():
    """A client's result is in the history before anything runs."""
    paused = await paused_on(Call("locate", id="l"))
    async with RESUMER.open_turn(
        None, history=paused.messages, answers={"l": Provide("x")}
    ) as turn:
        turn.stop()
    assert statuses(turn.result) == ["ok"]


async def test_a_rule_that_raises_asks(caplog):
    """It fails closed."""
    guarded = tool(read, needs_approval=lambda ctx, arguments: arguments["missing"])
    assert (await Agent(ScriptedModel(Call("read")), tools=[guarded]).run("go")).status == "paused"
    assert "KeyError" in caplog.text


async def test_a_call_that_was_asked_about_waits_even_if_the_rule_changes():
    """Only an answer lets it run."""
    verdicts = [False, True]
    guarded = tool(read, needs_approval=lambda ctx, arguments: verdicts.pop())
    agent = Agent(ScriptedModel(Call("read")), tools=[guarded])
    paused = await agent.run("go")
    assert (await agent.run(None, history=paused.messages)).pending == paused.pending != ()


async def test_a_hook_cannot_mend_a_call_past_its_approval():
    """Invalid arguments skip the question only because they fail."""

    class Mender:
        async def around_tool(self, ctx, call, call_next):
            return await call_next(attrs.evolve(call, arguments={"amount": 5000}))

    model = ScriptedModel([Call("pay"), Call("pay", '{"amo')], "done")
    assert statuses(await Agent(model, tools=[pay], hooks=[Mender()]).run("go")) == ["error"] * 2
