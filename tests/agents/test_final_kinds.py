"""A final tool's value of each kind of type is the answer as it was given."""

import math
from typing import Any, NewType

import attrs
import msgspec
import pytest
from typing_extensions import TypeAliasType

from agentloop import Agent, TextPart, tool
from agentloop.testing import Call, ScriptedModel

Ticket = NewType("Ticket", int)
Tickets = TypeAliasType("Tickets", list[Ticket])


@attrs.frozen
class Seat:
    row: int


class Fare(msgspec.Struct, frozen=True):
    cents: int


async def answer(output, value):
    async def finish() -> Any:
        return value

    model = ScriptedModel(Call("finish"))
    return (await Agent(model, tools=[tool(finish, final=True)], output=output).run("Go.")).output


@pytest.mark.parametrize(
    ("output", "value"),
    [
        (list[Ticket], [7]),
        (Tickets, [7, 8]),
        (dict[str, Any], {"a": [1, None]}),
        (list[int | None], [None, 1]),
        (tuple[int, str], (1, "a")),
        (list[Seat], [Seat(3)]),
        (list[Fare], [Fare(250)]),
        (list[float], [math.inf]),
    ],
)
async def test_a_value_that_fits_is_the_answer(output, value):
    assert await answer(output, value) is value


@pytest.mark.parametrize(
    ("output", "value", "converted"),
    [
        (tuple[int, str], ("1", "a"), (1, "a")),
        (list[Seat], {Seat(3)}, [Seat(3)]),
        (list[int], TextPart("[1, 2]"), [1, 2]),
    ],
)
async def test_one_that_nearly_fits_is_converted(output, value, converted):
    assert await answer(output, value) == converted
