"""An approval or a client tool inside a sub-agent."""

import attrs
import pytest

from agentloop import (
    Agent,
    Approve,
    ConfigError,
    Deny,
    ModelError,
    Provide,
    SubagentEvent,
    ToolFinished,
    ToolResultMessage,
    ToolStarted,
    client_tool,
    dump_messages,
    load_messages,
    tool,
)
from agentloop.models import make_model
from agentloop.testing import Call, ScriptedModel, check_history, open_model_server
from tests.support import of_type, read_all, statuses, tool_results

ASK = Call("clerk", {"prompt": "Refund order 7."}, id="ask")


class Desk:
    """A clerk that looks an order up, asks to refund it, and then reports."""

    def __init__(self):
        self.ran = []
        self.model = ScriptedModel(
            Call("look_up"), Call("refund", {"euros": 900}), "Clerk is done."
        )
        clerk = Agent(self.model, tools=[self.look_up, tool(self.refund, needs_approval=True)])
        self.clerk = clerk.as_tool(name="clerk", description="Handles refunds.")

    async def look_up(self) -> str:
        self.ran.append("look_up")
        return "card 4242"

    async def refund(self, euros: int) -> str:
        self.ran.append(euros)
        return "refunded"


def asked(result):
    return [call for call in result.pending if call.kind != "waiting"]


async def test_the_parent_pauses_and_resumes_with_nothing_repeated():
    """A specialist's refund is approved with no second look-up, and no reply is paid twice."""
    desk, model = Desk(), ScriptedModel(ASK, "All done.")
    lead = Agent(model, tools=[desk.clerk])
    async with lead.open_turn("Refund me.") as turn:
        own_events = [
            type(event) async for event in turn if isinstance(event, ToolStarted | ToolFinished)
        ]
    paused = turn.result
    [call] = asked(paused)
    assert (paused.status, call.name, call.arguments, call.kind) == (
        "paused",
        "refund",
        {"euros": 900},
        "approval",
    )
    assert [each.id for each in paused.pending if each.kind == "waiting"] == ["ask"]
    assert (desk.ran, own_events) == (["look_up"], [ToolStarted])

    result = await lead.run(
        None, history=paused.messages, answers={call.id: Approve({"euros": 90})}
    )
    assert (result.output, desk.ran, len(desk.model.requests)) == ("All done.", ["look_up", 90], 3)
    assert model.requests[1].messages[-1].text == "Clerk is done."
    assert (paused.usage.requests, result.usage.requests) == (3, 2)
    check_history(result.messages)


async def test_children_whose_calls_share_an_id_are_answered_apart():
    """Approving one child's refund must not approve the other's, and what is left keeps its id."""
    paid = []

    @tool(needs_approval=True)
    async def refund(who: str) -> None:
        paid.append(who)

    def clerk_reply(request):
        last = request.messages[-1]
        return (
            last.status
            if isinstance(last, ToolResultMessage)
            else Call("refund", {"who": last.text}, id="same")
        )

    clerk = Agent(ScriptedModel(clerk_reply), name="clerk", description="Refunds.", tools=[refund])
    both = [Call("clerk", {"prompt": "ann"}, id="same"), Call("clerk", {"prompt": "bob"})]
    lead = Agent(ScriptedModel(both, "Done."), tools=[clerk.as_tool()])
    first = await lead.run("Refund them.")
    ids = {call.arguments["who"]: call.id for call in asked(first)}
    assert len({call.id for call in first.pending}) == len(first.pending) and len(ids) == 2

    second = await lead.run(None, history=first.messages, answers={ids["bob"]: Approve()})
    assert (second.status, [call.id for call in asked(second)], paid) == (
        "paused",
        [ids["ann"]],
        ["bob"],
    )
    third = await lead.run(None, history=second.messages, answers={ids["ann"]: Deny("No.")})
    assert [each.text for each in third.messages if isinstance(each, ToolResultMessage)] == [
        "error",
        "ok",
    ]
    assert paid == ["bob"]


async def test_a_client_tool_two_levels_down():
    """A question for the user reaches them from any depth, and the answer gets back."""
    inner_model = ScriptedModel(Call("ask_user"), "Blue it is.")
    inner = Agent(inner_model, tools=[client_tool("ask_user")]).as_tool(
        name="inner", description=""
    )
    middle = Agent(ScriptedModel(Call("inner", {"prompt": "Colour?"}), "Blue."), tools=[inner])
    lead = Agent(
        ScriptedModel(Call("middle", {"prompt": "Go."}), "Done."),
        tools=[middle.as_tool(name="middle", description="")],
    )
    paused = await lead.run("Paint it.")
    [call] = asked(paused)
    assert (call.name, call.kind) == ("ask_user", "client")

    result = await lead.run(None, history=paused.messages, answers={call.id: Provide("blue")})
    assert (result.output, inner_model.requests[1].messages[-1].text) == ("Done.", "blue")


async def test_a_bad_answer_is_refused_before_anything_runs():
    """A mistyped answer raises, as at the top level, and does not cost the user the pause."""
    desk = Desk()
    lead = Agent(ScriptedModel(ASK, "All done."), tools=[desk.clerk])
    paused = await lead.run("Refund me.")
    [call] = asked(paused)
    for answers in (
        {call.id: Provide("paid")},
        {call.id: Approve({"euros": "lots"})},
        {call.id + "x": Approve()},
    ):
        with pytest.raises(ConfigError) as raised:
            await lead.run(None, history=paused.messages, answers=answers)
        assert (raised.value.code, raised.value.result) == ("invalid_answer", None)

    everything = {each.id: Approve() for each in paused.pending}  # as the manual's example does
    assert (await lead.run(None, history=paused.messages, answers=everything)).output == "All done."
    assert desk.ran == ["look_up", 900]


async def test_a_new_prompt_cuts_the_call_short_and_the_child_stays_private():
    """The model learns that the clerk may have acted, and nothing that only the clerk saw."""
    desk = Desk()
    async with open_model_server(ASK, "Fine.") as server:
        lead = Agent(
            make_model("groq:any", base_url=server.base_url, api_key="test-key"), tools=[desk.clerk]
        )
        paused = await lead.run("Refund me.")
        result = await lead.run("Never mind.", history=paused.messages)
    [answer] = [each for each in result.messages if isinstance(each, ToolResultMessage)]
    assert (result.output, answer.call_id, answer.status) == ("Fine.", "ask", "interrupted")
    assert desk.ran == ["look_up"]
    assert "4242" not in dump_messages(server.requests[1].messages)


async def test_a_tool_hook_sees_the_call_to_its_real_end():
    """A hook that redacts is not skipped by a pause, nor handed a made-up result."""
    seen = []

    class Redact:
        async def around_tool(self, ctx, call, call_next):
            try:
                result = await call_next(call)
            except Exception as error:
                seen.append(error)
                raise
            seen.append(result.text)
            return attrs.evolve(result, content="[redacted]")

    model = ScriptedModel(ASK, "All done.")
    lead = Agent(model, tools=[Desk().clerk], hooks=[Redact()])
    paused = await lead.run("Refund me.")
    await lead.run(None, history=paused.messages, answers={asked(paused)[0].id: Approve()})
    assert (seen, model.requests[1].messages[-1].text) == (["Clerk is done."], "[redacted]")


async def test_a_hook_that_tries_again_does_not_reuse_the_approval():
    """The second try starts afresh and asks again, or one approval would pay twice."""

    class Again:
        async def around_tool(self, ctx, call, call_next):
            result = await call_next(call)
            return result if result.status == "ok" else await call_next(call)

    desk, down = Desk(), ModelError("Down.", kind="bad_request")
    refund = Call("refund", {"euros": 9})
    clerk = Agent(
        ScriptedModel(refund, down, refund),
        name="clerk",
        tools=[tool(desk.refund, needs_approval=True)],
    )
    lead = Agent(ScriptedModel(ASK, "Done."), tools=[clerk.as_tool()], hooks=[Again()])
    paused = await lead.run("Refund me.")
    again = await lead.run(None, history=paused.messages, answers={asked(paused)[0].id: Approve()})
    assert (again.status, desk.ran) == ("paused", [9])


@pytest.mark.parametrize("change", ["removed", "disabled", "no longer an agent"])
async def test_a_paused_call_whose_agent_is_gone_was_interrupted(change):
    """It had begun, and whatever has taken its name was never approved."""
    desk = Desk()
    lead = Agent(ScriptedModel(ASK, "Sorry."), tools=[desk.clerk])
    paused = await lead.run("Refund me.")
    tools = {
        "removed": [],
        "disabled": [tool(desk.clerk, enabled=lambda ctx: False)],
        "no longer an agent": [
            tool(lambda prompt: desk.ran.append(prompt), name="clerk", needs_approval=True)
        ],
    }[change]
    result = await lead.replace(tools=tools).run(
        None, history=paused.messages, answers={asked(paused)[0].id: Approve()}
    )
    assert (statuses(result), desk.ran) == (["interrupted"], ["look_up"])


async def test_a_stop_before_the_child_goes_on_leaves_its_call_interrupted():
    """Never "not run", and the child's history goes."""
    lead = Agent(ScriptedModel(ASK), tools=[Desk().clerk])
    paused = await lead.run("Refund me.")
    async with lead.open_turn(None, history=paused.messages) as turn:
        turn.stop()
    assert statuses(turn.result) == ["interrupted"]
    assert "4242" in dump_messages(paused.messages)
    assert "4242" not in dump_messages(turn.result.messages)


async def test_a_denial_is_reported_once_by_the_child():
    """However often the child pauses again for its other call."""
    refund = tool(Desk().refund, needs_approval=True)
    model = ScriptedModel(
        [Call("refund", {"euros": 1}, id="a"), Call("refund", {"euros": 2}, id="b")], "Ok."
    )
    lead = Agent(
        ScriptedModel(ASK, "Done."), tools=[Agent(model, name="clerk", tools=[refund]).as_tool()]
    )
    result, inner = await lead.run("Refund me."), []
    first, second = asked(result)
    for answers in {first.id: Deny()}, {}, {second.id: Approve()}:
        history = load_messages(dump_messages(result.messages))
        async with lead.open_turn(None, history=history, answers=answers) as turn:
            inner += [each.event for each in of_type(await read_all(turn), SubagentEvent)]
        result = turn.result
    assert [(x.call_id, x.status) for x in of_type(inner, ToolFinished)] == [
        ("a", "error"),
        ("b", "ok"),
    ]
    assert result.output == "Done."


async def test_a_child_resumes_with_its_own_handoff_search_and_final_tool():
    """All of them follow from the child's history, as they do from the parent's."""
    refund = tool(Desk().refund, needs_approval=True, deferred=True, final=True)
    model = ScriptedModel(Call("search_tools", {"query": "refund"}), Call("refund", {"euros": 1}))
    billing = Agent(model, name="billing", tools=[refund])
    clerk = Agent(ScriptedModel(Call("transfer_to_billing")), name="clerk", handoffs=[billing])
    lead = Agent(ScriptedModel(ASK), tools=[tool(clerk.as_tool(), final=True)])
    paused = await lead.run("Refund me.")
    history = load_messages(dump_messages(paused.messages))
    result = await lead.run(None, history=history, answers={asked(paused)[0].id: Approve()})
    assert (result.output, result.agent, result.usage.requests) == ("refunded", None, 0)


async def test_a_turn_that_a_tool_opens_by_hand_does_not_pause_its_parent():
    """The tool gets the paused result, and decides what to do."""

    async def by_hand() -> str:
        child = Agent(ScriptedModel(Call("ask_user")), tools=[client_tool("ask_user")])
        return (await child.run("Ask.")).status

    result = await Agent(ScriptedModel(Call("by_hand"), "Done."), tools=[by_hand]).run("Go.")
    assert (result.output, tool_results(result)[0].text) == ("Done.", "paused")


async def test_a_call_that_lost_its_tool_while_it_waited_is_reported_once():
    """A later resume does not take its result for a new answer."""
    refund = tool(Desk().refund, needs_approval=True)
    risky = tool(refund, name="risky", enabled=lambda ctx: ctx.deps == "admin")
    model = ScriptedModel([Call("risky", {"euros": 1}), Call("refund", {"euros": 2})])
    clerk = Agent(model, name="clerk", tools=[refund, risky])
    lead = Agent(ScriptedModel(ASK), tools=[clerk.as_tool()])
    history, inner = (), []
    for prompt, deps in ("Go.", "admin"), (None, "guest"), (None, "guest"):
        async with lead.open_turn(prompt, history=history, deps=deps) as turn:
            inner += [each.event for each in of_type(await read_all(turn), SubagentEvent)]
        history = turn.result.messages
    assert [event.name for event in of_type(inner, ToolFinished)] == ["risky"]
