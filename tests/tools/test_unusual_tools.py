"""Rare functions, types and constraints, as an agent's model meets them."""

import collections
import dataclasses
import datetime
import functools
from decimal import Decimal
from typing import Annotated, Generic, Literal, LiteralString, TypedDict, TypeVar, Unpack

import msgspec
import pydantic
import pytest

from agentloop import Agent, ConfigError, ToolContext, ToolDefinitionError, tool
from agentloop.testing import ScriptedModel
from tests.tools.support import result_of, taking

T = TypeVar("T")
Number = TypeVar("Number", bound=int)
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Cell(Generic[T]):
    content: T


@dataclasses.dataclass(init=False)
class Lenient:
    size: int

    def __init__(self, size, **ignored):
        self.size = size


class Plain(msgspec.Struct):
    size: int


class Fork(pydantic.BaseModel):
    left: "Fork | None" = None
    right: "Fork | None" = None


def meta(kind, **rules):
    return Annotated[kind, msgspec.Meta(**rules)]


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (Cell[int], {"content": 1}, {"content": "x"}),
        (Number, 1, "x"),
        (LiteralString, "x", []),
        (Pair, {"left": 1, "right": "x"}, {"left": 1}),
        (Lenient, {"size": 1}, {"size": 1, "ignored": 2}),
        (Plain, {"size": 1}, {"size": "x"}),
        (Fork, {"left": {"right": {}}}, {"left": {"right": 1}}),
        (set, [1], [[1]]),
        (list[meta(int, gt=0)], [1], [0]),
        (meta(float, multiple_of=0.1), 0.3, 0.35),
        (Annotated[Decimal, pydantic.Field(multiple_of=2)], "4", "2e5000"),
        (meta(datetime.datetime, tz=True), "2020-01-01T00:00:00Z", "2020-01-01T00:00:00"),
        (Annotated[meta(int, ge=5), msgspec.Meta(ge=1)], 5, 3),
        (Annotated[float, pydantic.Field(gt=0, lt=float("inf"))], 1.5, 0),
        (int | None, "null", "1e999"),
        (list, "[[]]", "[" * 300 + "]" * 300),
    ],
    ids=lambda value: str(value)[:24],
)
async def test_a_type_takes_what_fits_and_refuses_the_rest(annotation, good, bad):
    """The refusal names the argument."""
    echo = taking(annotation)
    assert (await result_of(echo, {"value": good})).status == "ok"
    refused = await result_of(echo, {"value": bad})
    assert refused.status == "error"
    assert "value" in refused.text


@pytest.mark.parametrize("annotation", [Literal[b"x"], 3])
def test_a_type_without_a_json_form_is_refused(annotation):
    """When the tool is defined."""
    with pytest.raises(ToolDefinitionError, match="parameter 'value'"):
        taking(annotation)


def test_a_tuple_of_one_type_has_plain_items():
    """Items that are all alike need no prefixItems."""
    assert taking(tuple[int, int]).schema["properties"]["value"] == {
        "type": "array",
        "minItems": 2,
        "maxItems": 2,
        "items": {"type": "integer"},
    }


def test_recursive_models_of_one_name_keep_their_own_definitions():
    """Neither overwrites the other."""
    other = pydantic.create_model("Fork", tine=("Fork | None", None), __module__="elsewhere")

    def compare(first: Fork, second: other): ...

    definitions = tool(compare).schema["$defs"].values()
    assert [list(each["properties"]) for each in definitions] == [["left", "right"], ["tine"]]


def test_a_default_that_is_an_object_is_not_shown():
    """Only scalars and lists are."""

    def draw(size: Plain = Plain(1)): ...  # noqa: B008

    assert "default" not in tool(draw).schema["properties"]["size"]


def double(number: int):
    return number * 2


@pytest.mark.parametrize("option", [{"description": 1}, {"needs_approval": "yes"}])
def test_an_option_of_the_wrong_type_is_named(option):
    """It is not taken for its truth or its text."""
    with pytest.raises(ConfigError, match=f"{min(option)}="):
        tool(double, **option)


@pytest.mark.parametrize(
    ("value", "remedy"), [(Agent(ScriptedModel()), "as_tool"), ([double], "Unpack it")]
)
def test_an_agent_or_a_list_among_the_tools_gets_its_own_remedy(value, remedy):
    """Both are near misses."""
    with pytest.raises(ToolDefinitionError, match=remedy):
        Agent(ScriptedModel(), tools=[value])


async def test_a_raw_schema_on_a_tool_turns_its_validation_off():
    """A wrapper of it must then give a schema of its own."""
    raw = tool(tool(double), schema={"properties": {"number": {"type": "string"}}})
    assert (await result_of(raw, {"number": "ab"})).text == "abab"
    with pytest.raises(ToolDefinitionError, match="raw schema"):
        tool(functools.partial(raw, number=1))


async def test_a_callable_without_a_signature_needs_a_schema():
    """With one, it gets the arguments as keywords."""
    with pytest.raises(ToolDefinitionError, match="signature cannot be read"):
        tool(dict)
    assert (await result_of(tool(dict, schema={}), {"a": 1})).text == '{"a":1}'


async def test_extra_keywords_are_checked_and_a_context_may_be_a_keyword():
    """Neither has a name in the schema."""

    def add(**numbers: int):
        return sum(numbers.values())

    def name(*, ctx: ToolContext):
        return ctx.turn_id

    assert (await result_of(add, {"a": 1, "b": 2})).text == "3"
    assert "b: expected an integer" in (await result_of(add, {"b": "x"})).text
    assert (await result_of(name)).text.startswith("turn_")


def test_a_partial_hides_a_key_of_unpacked_keywords():
    """The model cannot choose what is already bound."""

    class Options(TypedDict):
        user: str
        text: str

    def post(**options: Unpack[Options]): ...

    assert list(tool(functools.partial(post, user="me")).schema["properties"]) == ["text"]


@pytest.mark.parametrize("text", ["Add.\n\nArgs:\n    whatever you like", "Add.\n\nArgs:"])
def test_a_docstring_without_readable_parameters_is_kept_whole(text):
    """Nothing that its author wrote is lost."""

    def add(): ...

    add.__doc__ = text
    assert tool(add).description == text


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ({"done": 1}, None, "name is a str"),
        ("deep", functools.reduce(lambda inner, _: [inner], range(220), []), "levels deep"),
    ],
    ids=["no name", "too deep"],
)
async def test_an_event_that_cannot_be_kept_raises_in_the_tool(name, value, problem):
    """The tool may catch it and go on."""

    async def report(ctx: ToolContext):
        with pytest.raises(TypeError, match=problem):
            await ctx.emit(name, value)

    assert (await result_of(report)).status == "ok"
