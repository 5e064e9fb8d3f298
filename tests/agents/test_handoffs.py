"""Handoffs between named agents."""

import pytest

from agentloop import (
    Agent,
    Approve,
    ConfigError,
    HandedOff,
    LimitExceededError,
    Limits,
    OutputError,
    ToolError,
    ToolFinished,
    client_tool,
    dump_event,
    dump_messages,
    load_event,
    load_messages,
    tool,
)
from agentloop.testing import Call, ScriptedModel, check_history
from tests.support import offered, statuses

TO_BILLING = Call("transfer_to_billing")


async def refund() -> str:
    return "refunded"


async def look_up() -> str:
    return "order 7"


async def test_the_target_answers_with_its_own_model_instructions_and_tools():
    """The specialist takes over within the turn, and the consumer is told who is speaking."""
    front, back = ScriptedModel(TO_BILLING), ScriptedModel("Refunded.")
    billing = Agent(
        back,
        name="billing",
        description="Refunds and invoices.",
        instructions="Bill.",
        tools=[refund],
    )
    triage = Agent(front, name="triage", instructions="Sort.", tools=[look_up], handoffs=[billing])
    async with triage.open_turn("I was charged twice.") as turn:
        events = [event async for event in turn]

    assert (turn.result.output, turn.result.agent) == ("Refunded.", "billing")
    specs = {spec.name: spec for spec in front.requests[0].tools}
    assert specs.keys() == {"look_up", "transfer_to_billing"}
    assert "Refunds and invoices." in specs["transfer_to_billing"].description
    assert (back.requests[0].instructions, offered(back.requests[0])) == ("Bill.", {"refund"})
    assert back.requests[0].messages[0].text == "I was charged twice."
    finished, handed = [event for event in events if isinstance(event, ToolFinished | HandedOff)]
    assert (finished.name, handed.agent) == ("transfer_to_billing", "billing")
    assert load_event(dump_event(handed)) == handed


async def test_the_next_turn_goes_to_the_active_agent_or_else_the_root():
    """A saved chat goes on with its specialist, and still works once that is removed."""
    billing = Agent(ScriptedModel("Refunded.", "That too."), name="billing")
    triage = Agent(ScriptedModel(TO_BILLING, "Triage here."), name="triage", handoffs=[billing])
    saved = dump_messages((await triage.run("I was charged twice.")).messages)

    second = await triage.run("And last month?", history=load_messages(saved))
    assert (second.output, second.agent) == ("That too.", "billing")
    third = await triage.replace(handoffs=[]).run("And last month?", history=load_messages(saved))
    assert (third.output, third.agent) == ("Triage here.", "triage")
    assert (await Agent(ScriptedModel("Hi.")).run("Hi.")).agent is None


async def test_a_cycle_leads_back_to_the_agent_that_was_run():
    """A copy with a tenant's model must not turn into the original after a round trip."""
    billing = Agent(
        ScriptedModel(Call("transfer_to_triage")), name="billing", handoffs=lambda: [triage]
    )
    triage = Agent(ScriptedModel("The original."), name="triage", handoffs=[billing])
    result = await triage.replace(model=ScriptedModel(TO_BILLING, "The copy.")).run("Hello.")
    assert (result.output, result.agent) == ("The copy.", "triage")


async def test_of_two_handoffs_the_first_wins():
    """A model that asks for two specialists gets one, and the next turn agrees on which."""
    billing = Agent(ScriptedModel("Billing.", "Billing again."), name="billing")
    sales = Agent(ScriptedModel(), name="sales")
    triage = Agent(
        ScriptedModel([TO_BILLING, Call("transfer_to_sales")]),
        name="triage",
        handoffs=[sales, billing],
    )
    first = await triage.run("Hello.")
    assert (first.agent, statuses(first)) == ("billing", ["ok", "error"])
    assert (await triage.run("More.", history=first.messages)).output == "Billing again."


async def test_a_call_beside_a_handoff_resumes_with_the_agent_that_made_it():
    """An approval must run the tool that was approved, not the target's tool of the same name."""
    ran = []

    def closer(owner):
        async def close() -> None:
            ran.append(owner)

        return tool(close, needs_approval=True)

    billing = Agent(ScriptedModel("Done."), name="billing", tools=[closer("billing")])
    front = ScriptedModel([TO_BILLING, Call("close")])
    triage = Agent(front, name="triage", tools=[closer("triage")], handoffs=[billing])
    paused = await triage.run("Close my ticket.")
    assert (paused.status, paused.agent) == ("paused", "billing")

    result = await triage.run(
        None, history=paused.messages, answers={paused.pending[0].id: Approve()}
    )
    assert (ran, result.output) == (["triage"], "Done.")
    check_history(result.messages)


async def test_the_root_gives_deps_output_client_tools_and_the_outer_hooks():
    """What the caller set up on the agent that it runs still holds after a handoff."""
    seen = []

    class Note:
        def __init__(self, name):
            self.name = name

        async def around_model(self, ctx, request, call_next):
            seen.append(self.name)
            return await call_next(request)

    shared, back = Note("shared"), ScriptedModel("[1, 2]")
    billing = Agent(
        back,
        name="billing",
        instructions=lambda deps: f"Serve {deps}.",
        hooks=[Note("own"), shared],
    )
    triage = Agent(
        ScriptedModel(TO_BILLING),
        name="triage",
        deps_type=str,
        output=list[int],
        tools=[look_up, client_tool("show_map")],
        hooks=[Note("root"), shared],
        handoffs=[billing],
    )
    assert (await triage.run("Hello.", deps="Ann")).output == [1, 2]
    assert (back.requests[0].instructions, offered(back.requests[0])) == (
        "Serve Ann.",
        {"show_map"},
    )
    assert seen == ["root", "shared", "root", "shared", "own"]


async def test_a_handoff_that_a_hook_refuses_does_not_happen():
    """A permission check on a handoff holds, in this turn and the next."""

    class PayingOnly:
        async def around_tool(self, ctx, call, call_next):
            raise ToolError("Only for paying customers.")

    billing = Agent(ScriptedModel(), name="billing")
    triage = Agent(
        ScriptedModel(TO_BILLING, "Sorry.", "Still me."),
        name="triage",
        handoffs=[billing],
        hooks=[PayingOnly()],
    )
    first = await triage.run("Hello.")
    second = await triage.run("Please?", history=first.messages)
    assert (first.agent, second.agent, second.output) == ("triage", "triage", "Still me.")


@pytest.mark.parametrize(
    "mistake", ["unnamed target", "two of one name", "tool with a handoff's name"]
)
async def test_a_mistake_two_handoffs_away_is_found_before_any_model_is_called(mistake):
    """It shows in the developer's first run, not when a customer first reaches that agent."""
    model = ScriptedModel("Hello.")
    with pytest.raises(ConfigError):
        name = {"unnamed target": None, "two of one name": "billing"}.get(mistake, "legal")
        far = Agent(model, name=name)
        billing = Agent(model, name="billing", handoffs=lambda: [far])
        tools = [tool(look_up, name="transfer_to_legal")] if mistake.startswith("tool") else []
        await Agent(model, name="triage", tools=tools, handoffs=[billing]).run("Hello.")
    assert not model.requests


async def test_the_root_gives_the_limits_validate_and_on_tool_error():
    """The target's own are for when it is run by itself."""

    def never(ctx, output):
        raise OutputError("No.")

    async def buggy() -> None:
        raise KeyError

    def triage(reply, **options):
        billing = Agent(
            ScriptedModel(reply, "Hi."),
            name="billing",
            tools=[buggy],
            validate=never,
            limits=Limits(max_steps=1),
        )
        return Agent(ScriptedModel(TO_BILLING), handoffs=[billing]).replace(**options)

    assert (await triage(Call("buggy")).run("Hi.")).output == "Hi."
    with pytest.raises(KeyError):
        await triage(Call("buggy"), on_tool_error="raise").run("Hi.")
    with pytest.raises(LimitExceededError):
        await triage(Call("buggy"), limits=Limits(max_steps=2)).run("Hi.")
    with pytest.raises(OutputError):
        await triage("Hi.", validate=never, limits=Limits(max_output_retries=0)).run("Hi.")


async def test_an_ordinary_tool_may_start_like_a_handoff():
    """A bank's transfer_to_savings does not send the conversation back to the root."""
    savings = tool(refund, name="transfer_to_savings")
    billing = Agent(ScriptedModel(Call(savings.name), "Moved."), name="billing", tools=[savings])
    result = await Agent(ScriptedModel(TO_BILLING), handoffs=[billing]).run("Save.")
    assert (result.output, result.agent) == ("Moved.", "billing")


async def test_a_client_tool_may_not_have_a_handoffs_name():
    """Its caller could otherwise choose the active agent by answering it."""
    billing = Agent(ScriptedModel(), name="billing")
    triage = Agent(ScriptedModel(), tools=[client_tool("transfer_to_billing")], handoffs=[billing])
    with pytest.raises(ConfigError, match="name of a handoff"):
        await triage.run("Hi.")
