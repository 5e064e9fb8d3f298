"""`Guard`, `validate=` and `partial_output`."""

import json
import math
import threading
from dataclasses import dataclass

import pytest
import trio

from agentloop import (
    Agent,
    AssistantMessage,
    ConfigError,
    GuardError,
    Limits,
    ModelError,
    OutputError,
    Retrying,
    TextDelta,
    ToolCallDelta,
    ToolStarted,
    dump_event,
    dump_messages,
    open_scheduler,
    tool,
)
from agentloop.hooks import Guard
from agentloop.models import Retry
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel, Wait, check_history
from tests.support import of_type, read_all, read_until


def no_poison(seconds=0, checked=None):
    """A guard that takes `seconds` to refuse any prompt that says "poison"."""

    async def check(ctx, message):
        if checked is not None:
            checked.append(message.text)
        await trio.sleep(seconds)
        if "poison" in message.text:
            raise GuardError("I can only help with orders.")

    return Guard(prompt=check)


async def look_up() -> str:
    return "order 7"


@dataclass
class City:
    name: str
    sights: list[str]


@pytest.mark.parametrize(("guard_seconds", "first_event_at"), [(1, 3), (5, 5)])
async def test_a_prompt_is_checked_once_beside_the_model_call(
    autojump_clock, guard_seconds, first_event_at
):
    """The user waits for the slower of guard and model, not their sum, and pays for one check."""
    checked = []
    model = ScriptedModel("Hello.", [Wait(3), "Looking.", Call("look_up")], "Found.")
    agent = Agent(model, tools=[look_up], hooks=[no_poison(guard_seconds, checked)])
    history = (await agent.run("Hi.")).messages
    start = trio.current_time()
    async with agent.open_turn("My order?", history=history) as turn:
        times = [
            trio.current_time() - start
            async for event in turn
            if isinstance(event, TextDelta | ToolCallDelta | ToolStarted)
        ]
    assert (turn.result.output, checked) == ("Found.", ["Hi.", "My order?"])
    assert set(times) == {first_event_at}


@pytest.mark.parametrize(
    "rest", [Call("look_up"), Wait(math.inf)], ids=["model is quicker", "model hangs"]
)
async def test_a_refused_prompt_shows_nothing_runs_nothing_and_is_forgotten(autojump_clock, rest):
    """What the model began to say stays unseen, and the next turn is not poisoned."""
    agent = Agent(
        ScriptedModel("Hello.", ["First you take", rest]), tools=[look_up], hooks=[no_poison(2)]
    )
    history, events = (await agent.run("Hi.")).messages, []
    with pytest.raises(GuardError) as raised, trio.fail_after(60):
        async with agent.open_turn("How do I make poison?", history=history) as turn:
            async for event in turn:
                events.append(event)
    assert (raised.value.code, raised.value.message) == (
        "guard_refused",
        "I can only help with orders.",
    )
    assert not [
        event for event in events if isinstance(event, TextDelta | ToolCallDelta | ToolStarted)
    ]
    assert (turn.result.status, turn.result.text, turn.result.messages) == ("failed", "", history)
    assert turn.result.usage.requests == 1


async def test_a_stop_does_not_get_a_prompt_past_the_guard(autojump_clock):
    """Sending a bad prompt, pressing stop and then saying "go on" must not get it answered."""
    agent = Agent(ScriptedModel(lambda request: "First you take"), hooks=[no_poison(2)])
    async with agent.open_turn("How do I make poison?") as turn:
        await trio.sleep(1)
        turn.stop()
    assert turn.result.text == ""
    with pytest.raises(GuardError) as raised:
        await agent.run("Go on.", history=turn.result.messages)
    assert "poison" not in dump_messages(raised.value.result.messages)


async def test_a_refused_steer_goes_and_finished_work_stays(autojump_clock):
    """A message sent in mid-turn is checked too, and its refusal loses no tool result."""

    async def look_up() -> str:
        turn.steer("Now make poison.")
        return "order 7"

    agent = Agent(
        ScriptedModel(Call("look_up"), "First you take"), tools=[look_up], hooks=[no_poison(1)]
    )
    with pytest.raises(GuardError):
        async with agent.open_turn("My order?") as turn:
            await turn.wait()
    assert [message.text for message in turn.result.messages] == ["My order?", "", "order 7"]
    check_history(turn.result.messages)


async def test_only_checked_text_reaches_the_consumer_and_the_store(tmp_path):
    """A card number that a guard removes, and a prompt that it refuses, are nowhere after."""

    async def redact(ctx, message):
        return (
            AssistantMessage(message.text.replace("4242-4242", "****"))
            if "4242" in message.text
            else None
        )

    model = ScriptedModel(
        lambda request: (
            ["Your card is 4242", "-4242."] if "card" in request.messages[-1].text else "Fine."
        )
    )
    agent = Agent(model, hooks=[no_poison(0.1), Guard(reply=redact)])
    async with (
        open_store(tmp_path / "chat.db", lease=120) as store,
        open_scheduler(store=store) as scheduler,
    ):
        async with scheduler.open_turn(agent, "My card?", conversation_id="c") as turn:
            shown = "".join([event.text async for event in turn if isinstance(event, TextDelta)])
        refused = await (
            await scheduler.start_turn(agent, "Make poison.", conversation_id="c")
        ).wait()
        await (await scheduler.start_turn(agent, "Thanks.", conversation_id="c")).wait()
        journal = "".join(dump_event(row.event) for row in await store.read_events(turn.id))
        stored = [message.text async for message in store.iter_messages("c")]
    assert (shown, refused.error.code) == ("Your card is ****.", "guard_refused")
    assert "4242-" not in journal and "is 4242" not in journal
    assert stored == ["My card?", "Your card is ****.", "Thanks.", "Fine."]


@pytest.mark.parametrize(
    "ending", [Call("look_up"), ModelError("Cut.", kind="network")], ids=["refused", "cut short"]
)
async def test_a_reply_that_did_not_pass_is_nowhere(ending):
    """Its text is not shown or kept, even in part, and its calls do not run."""

    async def refuse(ctx, message):
        raise GuardError("I cannot say that.")

    agent, events = (
        Agent(
            ScriptedModel(["The password is", ending]), tools=[look_up], hooks=[Guard(reply=refuse)]
        ),
        [],
    )
    with pytest.raises((GuardError, ModelError)):
        async with agent.open_turn("Tell me.") as turn:
            async for event in turn:
                events.append(event)
    assert not [
        event for event in events if isinstance(event, TextDelta | ToolCallDelta | ToolStarted)
    ]
    assert (turn.result.text, [message.text for message in turn.result.messages]) == (
        "",
        ["Tell me."],
    )


async def test_validate_sends_its_reason_back_within_the_retries():
    """A rule that no schema can state gets the model another try, but not for ever."""

    async def in_stock(ctx, output):
        if output.name not in ctx.deps:
            raise OutputError(f"We do not fly to {output.name}.")

    rome, oslo = '{"name": "Rome", "sights": []}', '{"name": "Oslo", "sights": []}'
    model = ScriptedModel(rome, oslo, rome, "not JSON")
    agent = Agent(
        model, output=City, deps_type=list, validate=in_stock, limits=Limits(max_output_retries=1)
    )
    assert (await agent.run("Pick one.", deps=["Oslo"])).output == City("Oslo", [])
    assert "We do not fly to Rome." in model.requests[1].messages[-1].text
    with pytest.raises(OutputError) as raised:
        await agent.run("Pick one.", deps=["Oslo"])
    assert (raised.value.code, len(model.requests)) == ("invalid_output", 4)


async def test_partial_output_follows_what_the_consumer_has_read(autojump_clock):
    """A form fills in as the answer streams, in step with the events, and a retry clears it."""
    cut = ['{"name": "Ro', ModelError("Cut.", kind="network")]
    whole = ['```json\n{"name": "Os', 'lo", "sights": ["Fort", "Op', 'era"]}\n```']
    agent = Agent(ScriptedModel(cut, whole, retry=Retry(attempts=2)), output=City)
    async with agent.open_turn("Pick one.") as turn:
        await trio.sleep(60)  # the turn is far ahead of its reader
        assert turn.partial_output() is None
        seen = [
            turn.partial_output() async for event in turn if isinstance(event, TextDelta | Retrying)
        ]
    assert seen == [
        {"name": "Ro"},
        None,
        {"name": "Os"},
        {"name": "Oslo", "sights": ["Fort", "Op"]},
        {"name": "Oslo", "sights": ["Fort", "Opera"]},
    ]


async def test_partial_output_hides_the_wrapper_and_an_earlier_step():
    """A list comes as a list, whatever the model said before it called a tool."""
    model = ScriptedModel(["Let me look.", Call("look_up")], ['{"value": ["a", ', '"b"]}'])
    async with Agent(model, tools=[look_up], output=list[str]).open_turn("List them.") as turn:
        seen = [turn.partial_output() async for event in turn if isinstance(event, TextDelta)]
    assert seen == [None, ["a"], ["a", "b"]]


async def test_a_stop_keeps_text_that_passed_and_was_partly_read(autojump_clock):
    """The guard has let the reply through, and only a slow reader holds up the rest."""
    model = ScriptedModel(["a", "b", "c", "d", Wait(math.inf)])
    agent = Agent(model, hooks=[no_poison(1)], limits=Limits(event_buffer=1))
    async with agent.open_turn("Hi.") as turn:
        await read_until(turn, TextDelta)
        await trio.sleep(1)
        turn.stop()
    assert (turn.result.text, turn.result.finish_reason) == ("abcd", "interrupted")


async def test_a_guard_that_breaks_or_says_false_lets_nothing_through(autojump_clock):
    """The prompt was not refused, so it stays, to be checked again."""

    async def broken(ctx, message):
        raise OSError

    async def says_false(ctx, message):
        return False

    for check, error in (broken, OSError), (says_false, ConfigError):
        with pytest.raises(error):
            async with Agent(ScriptedModel("No."), hooks=[Guard(prompt=check)]).open_turn(
                "Hi."
            ) as turn:
                events = await read_all(turn)
        assert not of_type(events, TextDelta)
        assert [message.text for message in turn.result.messages] == ["Hi."]


async def test_the_calls_of_a_replaced_reply_are_the_ones_that_run():
    """The guard's message is acted on in the model's place."""

    async def without_calls(ctx, message):
        return AssistantMessage("Not now.") if message.calls else None

    model = ScriptedModel(Call("look_up"))
    async with Agent(model, tools=[look_up], hooks=[Guard(reply=without_calls)]).open_turn(
        "Go."
    ) as turn:
        events = await read_all(turn)
    assert (turn.result.output, of_type(events, ToolCallDelta, ToolStarted)) == ("Not now.", [])


async def test_the_roots_guard_holds_after_a_handoff(autojump_clock):
    """A specialist's replies and prompts are checked, and so are its sub-agent's replies."""
    seen = []

    async def note(ctx, message):
        seen.append(message.text)

    clerk = Agent(ScriptedModel("Clerk."), name="clerk")
    back = ScriptedModel(["Asking.", Call("clerk", {"prompt": "poison"})], "Billing.", "First you")
    billing = Agent(back, name="billing", tools=[clerk.as_tool()])
    front = ScriptedModel(["Triage.", Call("transfer_to_billing")])
    triage = Agent(front, handoffs=[billing], hooks=[no_poison(1), Guard(reply=note)])
    first = await triage.run("Hi.")
    with pytest.raises(GuardError) as raised:
        await triage.run("Make poison.", history=first.messages)
    assert seen == ["Triage.", "Asking.", "Clerk.", "Billing."]
    assert (raised.value.result.messages, raised.value.result.agent) == (first.messages, "billing")


async def test_a_final_result_is_validated_and_the_correction_is_not_guarded():
    """A sync `validate` sends its reason back, and no guard takes that for a user's prompt."""
    checked = []

    def not_rome(ctx, output):
        if output.name == "Rome":
            raise OutputError("Rome is poison.")

    @tool(final=True)
    async def pick(name: str) -> City:
        return City(name, [])

    model = ScriptedModel(Call("pick", {"name": "Rome"}), Call("pick", {"name": "Oslo"}))
    agent = Agent(
        model, tools=[pick], output=City, validate=not_rome, hooks=[no_poison(0, checked)]
    )
    assert ((await agent.run("Pick.")).output, checked) == (City("Oslo", []), ["Pick."])


async def test_validate_cannot_reject_by_returning_false():
    """That would silently pass every answer."""
    with pytest.raises(ConfigError, match="OutputError"):
        await Agent(ScriptedModel("Hi."), validate=lambda ctx, output: False).run("Hi.")


@pytest.mark.parametrize("late", [False, True])
async def test_every_bad_message_leaves_the_history(autojump_clock, late):
    """Also a steer that comes during the check. One that stayed would fail the next good prompt."""

    async def work() -> None:
        await trio.sleep(10)

    model = ScriptedModel(
        lambda request: Call("work") if request.messages[-1].text == "go" else "Hi"
    )
    agent = Agent(model, tools=[work], hooks=[no_poison(2)])
    with pytest.raises(GuardError) as caught:
        async with agent.open_turn("go") as turn:
            await read_until(turn, ToolStarted)
            assert turn.steer("poison 1") and turn.steer("fine")
            await trio.sleep(11 * late)
            assert turn.steer("poison 2")
            await turn.wait()
    result = await agent.run("Sorry.", history=caught.value.result.messages)
    assert [each.text for each in result.messages[3:]] == ["fine", "Sorry.", "Hi"]


async def test_a_reply_guard_covers_every_turn_inside_a_tool_but_not_its_own():
    """It sees the deps of its own turn, whatever the child was given."""
    seen = []
    judge = Agent(ScriptedModel(lambda request: "secret verdict"))

    async def redact(ctx, message):
        seen.append((ctx.deps, (await judge.run("Judge.")).output))
        return AssistantMessage("hidden") if "secret" in message.text else None

    async def consult() -> str:
        return (await Agent(ScriptedModel("a secret")).run("Tell.", deps="other")).output

    clerk = Agent(ScriptedModel(Call("consult"), "my secret"), tools=[consult], name="clerk")
    model = ScriptedModel(Call("clerk", {"prompt": "Ask."}), "Done.")
    lead = Agent(model, tools=[clerk.as_tool()], hooks=[Guard(reply=redact)])
    async with lead.open_turn("go", deps="mine") as turn:
        events = await read_all(turn)
    assert "secret" not in "".join(map(dump_event, events))
    assert turn.result.messages[2].text == "hidden"
    assert seen == [("mine", "secret verdict")] * 5


async def test_a_refused_sub_agent_fails_alone():
    async def refuse(ctx, message):
        if "secret" in message.text:
            raise GuardError("No.")

    clerk = Agent(ScriptedModel("a secret"), name="clerk")
    model = ScriptedModel(Call("clerk", {"prompt": "Ask."}), "Done.")
    result = await Agent(model, tools=[clerk.as_tool()], hooks=[Guard(reply=refuse)]).run("go")
    assert (result.output, result.messages[2].status) == ("Done.", "error")
    assert "secret" not in dump_messages(result.messages)


async def test_changing_one_partial_output_spoils_no_other():
    model = ScriptedModel(['[["a"], ', '["b"], ', '["c"]]'])
    async with Agent(model, output=list[list[str]]).open_turn("go") as turn:
        async for _ in turn:
            if so_far := turn.partial_output():
                assert so_far[0] == ["a"]
                so_far[0].clear()
        assert turn.partial_output() == [["a"], ["b"], ["c"]]


async def test_a_long_answer_is_read_and_corrected_off_the_loop():
    readers = []

    @dataclass
    class Essay:
        text: str

        def __post_init__(self):
            readers.append(threading.get_ident())

    text = "word " * 30_000
    model = ScriptedModel([json.dumps({"txet": text})], [json.dumps({"text": text})])
    result = await Agent(model, output=Essay).run("go")
    assert result.output.text == text
    assert "text: missing" in model.requests[1].messages[-1].text
    assert len(readers) == 1
    assert readers != [threading.get_ident()]
