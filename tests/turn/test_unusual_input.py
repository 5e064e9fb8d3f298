"""Rare settings, answers and hooks, each with the outcome that its user should get."""

import dataclasses

import pydantic
import pytest
import trio

from agentloop import (
    Agent,
    Approve,
    AssistantMessage,
    ConfigError,
    Limits,
    OutputError,
    ReasoningDelta,
    ReasoningPart,
    TextPart,
    tool,
)
from agentloop.testing import Call, ScriptedModel, Wait
from tests.support import agent_calling, of_type, read_all, statuses


@tool(needs_approval=True)
async def pay(amount: int = 1):
    return amount


@pytest.mark.parametrize("setting", [{"limits": {"max_steps": 1}}, {"hooks": object()}])
def test_a_setting_of_the_wrong_type_is_named(setting):
    """When the agent is built, not in its first turn."""
    with pytest.raises(ConfigError, match=f"{min(setting)}="):
        Agent(ScriptedModel("hi"), **setting)


@pytest.mark.parametrize("turn_id", ["", 7])
async def test_a_turn_id_is_a_string_that_is_not_empty(turn_id):
    """Neither is quietly replaced by a random one."""
    with pytest.raises(ConfigError, match="turn_id="):
        await Agent(ScriptedModel("hi")).run("go", turn_id=turn_id)


async def test_instructions_that_are_not_text_fail_the_turn():
    """A forgotten return never reaches the model."""
    with pytest.raises(ConfigError, match="returned a NoneType"):
        await Agent(ScriptedModel("hi"), instructions=lambda deps: None).run("go")


async def test_answers_of_the_wrong_shape_are_refused_and_lose_nothing():
    """The same history can still be approved afterwards."""
    agent = agent_calling(pay)
    paused = await agent.run("go")
    history, (call,) = paused.messages, paused.pending
    with pytest.raises(ConfigError, match="not a mapping"):
        await agent.run(None, history=history, answers=[Approve()])
    with pytest.raises(ConfigError, match="not a JSON object"):
        await agent.run(None, history=history, answers={call.id: Approve(arguments="[1]")})
    assert statuses(await agent.run(None, history=history, answers={call.id: Approve()})) == ["ok"]


async def test_a_validator_that_crashes_cannot_skip_approval(caplog):
    """The call is asked about, and the crash is logged."""

    class Payment(pydantic.BaseModel):
        @pydantic.model_validator(mode="after")
        def look_up(self):
            raise KeyError("account")

    async def send(payment: Payment): ...

    model = ScriptedModel(Call("send", {"payment": {}}))
    result = await Agent(model, tools=[tool(send, needs_approval=True)]).run("go")
    assert [call.kind for call in result.pending] == ["approval"]
    assert "Checking the arguments of tool 'send' failed" in caplog.text


async def test_a_call_to_an_agent_without_tools_is_told_so():
    """There are no names to offer instead."""
    result = await Agent(ScriptedModel(Call("search"), "done")).run("go")
    assert "nor any other" in result.messages[2].text
    assert result.text == "done"


async def test_a_hook_must_pass_a_request_on():
    """Its messages alone are refused."""

    class Careless:
        async def around_model(self, ctx, request, call_next):
            return await call_next(request.messages)

    with pytest.raises(ConfigError, match="takes a Request"):
        await Agent(ScriptedModel("hi"), hooks=[Careless()]).run("go")


async def test_reasoning_in_a_hooks_own_reply_is_streamed():
    """As a model's would be."""

    class Cache:
        async def around_model(self, ctx, request, call_next):
            return AssistantMessage([ReasoningPart("hm"), TextPart(ctx.deps)])

    async with Agent(ScriptedModel(), hooks=[Cache()]).open_turn("go", deps="kept") as turn:
        events = await read_all(turn)
    assert [each.text for each in of_type(events, ReasoningDelta)] == ["hm"]
    assert turn.result.text == "kept"


async def test_a_child_that_outlives_its_call_goes_on_alone(autojump_clock):
    """It can still be stopped, and its parent hears no more of it."""
    children = []

    async def child(task_status):
        async with Agent(ScriptedModel([Wait(5), "late", Wait(5)])).open_turn("go") as turn:
            children.append(turn)
            task_status.started()
            await turn.wait()

    async def spawn():
        await nursery.start(child)

    async with trio.open_nursery() as nursery:
        async with agent_calling(spawn).open_turn("go") as parent:
            await read_all(parent)
        sent = parent.statistics().events_sent
        await trio.sleep(6)
        children[0].stop()
    assert (children[0].result.status, children[0].result.text) == ("stopped", "late")
    assert parent.statistics().events_sent == sent


@dataclasses.dataclass
class Reading:
    value: int


async def test_an_answer_may_have_a_field_called_value():
    """It is not mistaken for the wrapper that a union is sent in."""
    agent = Agent(ScriptedModel('{"value": 3}'), output=Reading | None)
    assert (await agent.run("go")).output == Reading(3)


@pytest.mark.parametrize(
    ("answer", "problem"),
    [('{"value": "many"}', "expected an array"), ("[" * 300 + "]" * 300, "nested too deeply")],
    ids=["wrong type", "too deep"],
)
async def test_a_wrapped_answer_that_does_not_fit_says_why(answer, problem):
    """The error is about the answer, not the wrapper."""
    agent = Agent(ScriptedModel(answer), output=list, limits=Limits(max_output_retries=0))
    with pytest.raises(OutputError, match=problem):
        await agent.run("go")
