"""A final tool's answer is the value that it gave, or an error."""

import enum
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Generic, Literal, TypeVar
from zoneinfo import ZoneInfo

import attrs
import pytest
import trio
from pydantic import BaseModel, Field, SecretStr, field_validator
from typing_extensions import TypedDict

from agentloop import (
    Agent,
    Approve,
    Limits,
    OutputError,
    Provide,
    client_tool,
    dump_messages,
    load_messages,
    tool,
)
from agentloop.testing import Call, ScriptedModel


@dataclass
class Granted:
    note: str


@dataclass
class Declined:
    note: str


class Charge(BaseModel):
    amount: int = Field(le=1000)

    @field_validator("amount")
    @classmethod
    def in_cents(cls, euros):
        return euros * 100


class Login(BaseModel):
    user: str
    password: SecretStr


class Bill(TypedDict):
    charges: list[Charge]


class Fate(enum.Enum):
    SENT = "sent"


LOGIN = Login(user="ann", password="hunter2")
LONG = "line of the report\n" * 100
REBUILT = [
    (Granted | Declined, Declined("No.")),
    (list[Granted | Declined], [Declined("No."), Granted("Yes.")]),
    (Literal["sent", "held"], "sent"),
    (Fate, Fate.SENT),
    (datetime, datetime(2027, 3, 27, tzinfo=UTC)),
    (float, 1.0),
    (int | str, "123"),
    (int | str, 123),
    (str | None, "null"),
    (str | None, ""),
    (str | None, None),
    (dict[str, int] | int, {"value": 1}),
    (str, LONG),
    (Granted, Granted(LONG)),
]
LOST = [
    (Charge, Charge(amount=3)),
    (Charge, Charge(amount=30)),
    (Bill, {"charges": [Charge(amount=3)]}),
    (Annotated[Login | Charge, "Either."], LOGIN),
    (dict[str, SecretStr], {"key": SecretStr("hunter2")}),
    (SecretStr, SecretStr("hunter2")),
    (float | None, float("inf")),
    (datetime, datetime(2027, 3, 27, tzinfo=ZoneInfo("Europe/Paris"))),
    (Granted | dict[str, str], {"note": "Yes."}),
]


def giving(output, value, *others, **options):
    tools = [tool(lambda: value, name="give", final=True), *others]
    model = ScriptedModel([Call(each.name) for each in tools])
    limits = Limits(max_tool_result_bytes=500, max_output_retries=0)
    return Agent(model, tools=tools, output=output, limits=limits, **options)


async def across_a_pause(output, value):
    agent = giving(output, value, tool(lambda: "", name="mail", needs_approval=True))
    paused = await agent.run("Go.")
    dump = dump_messages(paused.messages)
    assert "hunter2" not in dump
    answers = {paused.pending[0].id: Approve()}
    return await agent.run(None, history=load_messages(dump), answers=answers)


class Replacing:
    def __init__(self, old, new):
        self.old, self.new = old, new

    async def around_tool(self, ctx, call, call_next):
        result = await call_next(call)
        return attrs.evolve(result, content=result.text.replace(self.old, self.new))


@pytest.mark.parametrize("hooks", [[], [Replacing("absent", "")]])
@pytest.mark.parametrize(("output", "value"), REBUILT + LOST)
async def test_the_answer_is_the_value(output, value, hooks):
    """While the model's copy keeps to its cap."""
    result = await giving(output, value, hooks=hooks).run("Go.")
    assert (type(result.output), result.output) == (type(value), value)
    assert len(result.messages[-1].text) <= 500


@pytest.mark.parametrize(("output", "value"), REBUILT + LOST)
async def test_a_provided_value_is_the_answer(output, value):
    """A client tool may be final too."""
    ask = tool(client_tool("ask"), final=True)
    limits = Limits(max_tool_result_bytes=500)
    agent = Agent(ScriptedModel(Call("ask")), tools=[ask], output=output, limits=limits)
    paused = await agent.run("Go.")
    answers = {paused.pending[0].id: Provide(value)}
    result = await agent.run(None, history=paused.messages, answers=answers)
    assert (type(result.output), result.output) == (type(value), value)


@pytest.mark.parametrize(
    ("output", "value"),
    [*REBUILT, *LOST, (list[Granted | Declined | Login], [Declined("No."), LOGIN])],
)
async def test_a_final_sub_agent_passes_its_value_on(output, value):
    """It does not go through text on the way."""
    clerk = tool(giving(output, value, name="clerk").as_tool(), final=True)
    lead = Agent(ScriptedModel(Call("clerk", {"prompt": "Go."})), tools=[clerk], output=output)
    result = await lead.run("Go.")
    assert (type(result.output), result.output) == (type(value), value)


@pytest.mark.parametrize(("output", "value"), REBUILT)
async def test_a_history_gives_the_same_value(output, value):
    """It has been dumped and loaded."""
    result = await across_a_pause(output, value)
    assert (type(result.output), result.output) == (type(value), value)


@pytest.mark.parametrize(("output", "value"), LOST)
async def test_a_history_never_gives_another_value(output, value):
    """Nor is the model asked to run the tool again."""
    with pytest.raises(OutputError) as caught:
        await across_a_pause(output, value)
    assert caught.value.code == "output_lost"


@pytest.mark.parametrize(
    ("output", "value", "answer"),
    [
        (Charge, {"amount": 3}, Charge(amount=3)),
        (Charge, '{"amount": 3}', Charge(amount=3)),
        (Fate, "sent", Fate.SENT),
        (list[Granted], (Granted("Yes."),), [Granted("Yes.")]),
    ],
)
async def test_plain_data_is_converted_once(output, value, answer):
    """Also from a history."""
    assert (await giving(output, value).run("Go.")).output == answer
    assert (await across_a_pause(output, value)).output == answer


@pytest.mark.parametrize(
    ("output", "value"),
    [
        (Granted, Declined("No.")),
        (list[Granted], [Declined("No.")]),
        (Granted | Declined, {"note": "Which?"}),
        (list[Granted | Declined], [{"note": "Which?"}]),
        (dict[str, str], LOGIN),
        (Annotated[int, Field(gt=0)], -1),
    ],
)
async def test_a_value_of_another_type_is_refused(output, value):
    """Even if its JSON would fit."""
    with pytest.raises(OutputError) as caught:
        await giving(output, value).run("Go.")
    assert caught.value.code == "invalid_output"


@pytest.mark.parametrize(
    ("output", "value", "answer"),
    [
        (Granted | Declined, Declined("card 4111"), Declined("card 0")),
        (str, f"{LONG}4111{LONG}", f"{LONG}0{LONG}"),
        (int | str, "4111", "0"),
    ],
)
async def test_a_hook_s_result_counts(output, value, answer):
    """It keeps its member, and the hook sees the middle of a long one."""
    result = await giving(output, value, hooks=[Replacing("4111", "0")]).run("Go.")
    assert result.output == answer
    assert "4111" not in dump_messages(result.messages)


async def test_a_hook_that_leaves_out_the_tag_does_not_change_the_member():
    """Read afresh, its text would be the union's first."""
    hooks = [Replacing('"type":"Declined",', "")]
    result = await giving(Granted | Declined, Declined("No."), hooks=hooks).run("Go.")
    assert (result.output, result.messages[-1].text) == (Declined("No."), '{"note":"No."}')


async def test_a_hook_s_text_does_not_turn_a_secret_into_stars():
    """The text holds only the secret's mask."""
    with pytest.raises(OutputError) as caught:
        await giving(Login, LOGIN, hooks=[Replacing("ann", "x")]).run("Go.")
    assert caught.value.code == "output_lost"


@pytest.mark.parametrize("final", [False, True])
async def test_a_stop_during_a_hook_withholds_the_result(final):
    """The hook may have been about to redact it."""

    class Redact:
        async def around_tool(self, ctx, call, call_next):
            await call_next(call)
            turn.stop()
            await trio.sleep_forever()

    look = tool(lambda: "card 4111-1111", name="look", final=final)
    agent = Agent(ScriptedModel(Call("look")), tools=[look], hooks=[Redact()])
    async with agent.open_turn("Go.") as turn:
        result = await turn.wait()
    assert result.messages[-1].status == "interrupted"
    assert "4111-1111" not in dump_messages(result.messages)


T = TypeVar("T")


class Page(BaseModel, Generic[T]):
    rows: list[T]


async def test_a_generic_model_may_be_built_without_its_parameter():
    """As pydantic allows, and its fields must still fit."""
    page = Page(rows=[Declined("No.")])
    for result in (
        await giving(Page[Declined], page).run("Go."),
        await across_a_pause(Page[Declined], page),
    ):
        assert result.output.rows == [Declined("No.")]
    with pytest.raises(OutputError):
        await giving(Page[Granted], page).run("Go.")
