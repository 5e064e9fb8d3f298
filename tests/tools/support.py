"""Sample types, and short ways to call a tool."""

import dataclasses
import enum
from pathlib import Path
from typing import Annotated, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar

import attrs
import msgspec
import pydantic
import pytest

from agentloop import Agent, Limits, ToolError, ToolResultMessage, tool
from agentloop._tools.tools import bind
from agentloop.testing import Call, ScriptedModel

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Item(pydantic.BaseModel):
    title: str
    count: int = pydantic.Field(1, ge=1)


@dataclasses.dataclass
class Order:
    items: list[Item]
    colour: Colour = Colour.RED
    tags: list[str] = dataclasses.field(default_factory=list)


@attrs.frozen
class Place:
    _file: Path
    line: int = attrs.field(default=1, validator=attrs.validators.gt(0))


class Query(TypedDict):
    text: "Annotated[str, msgspec.Meta(min_length=1)]"
    page: "NotRequired[int]"


class Point(NamedTuple):
    x: float
    y: float = 0


class Move(msgspec.Struct, tag=True, rename="camel"):
    step_size: int


@dataclasses.dataclass
class Box(Generic[T]):
    contents: list[T]


@dataclasses.dataclass
class Add:
    operand: "Add | Negate | int"
    kind: Literal["add"]


@dataclasses.dataclass
class Negate:
    operand: "Add | Negate | int"
    kind: Literal["negate"]


class Tree(pydantic.BaseModel):
    children: "list[Tree]" = []


def taking(annotation):
    def echo(value):
        return value

    echo.__annotations__["value"] = annotation
    return tool(echo)


def call(made, /, **arguments):
    return bind(made, "the context", arguments)()


def complaint(made, /, **arguments):
    with pytest.raises(ToolError) as caught:
        bind(made, "the context", arguments)
    return str(caught.value)


async def result_of(function, arguments=None, **limits):
    model = ScriptedModel(Call(tool(function).name, arguments or {}), "done")
    result = await Agent(model, tools=[function], limits=Limits(**limits)).run("go")
    (message,) = [each for each in result.messages if isinstance(each, ToolResultMessage)]
    return message
