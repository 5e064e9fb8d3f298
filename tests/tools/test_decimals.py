"""A `Decimal` has the digits that the model wrote, or the model is asked for them as a string."""

import dataclasses
from decimal import Decimal

import pydantic
import pytest

from agentloop import Agent
from agentloop.testing import ScriptedModel
from tests.tools.support import result_of, taking

LONG = ["12345678901234567.89", "-1.000000000000000001", "1234567890123456789e-2", "1e-400"]


@dataclasses.dataclass
class Line:
    amount: Decimal


class Invoice(pydantic.BaseModel):
    amount: Decimal


PLACES = [
    (Decimal, "%s"),
    (Decimal | None, "%s"),
    (set[Decimal], "[%s]"),
    (dict[str, Decimal], '{"a": %s}'),
    (list[Line], '[{"amount": %s}]'),
    (Invoice, '{"amount": %s}'),
]


@pytest.mark.parametrize("number", LONG)
@pytest.mark.parametrize(("annotation", "form"), PLACES)
async def test_a_long_number_is_refused_and_its_string_kept(annotation, form, number):
    made = taking(annotation)
    refused = await result_of(made, '{"value": %s}' % (form % number))
    assert refused.status == "error"
    assert "send it as a string" in refused.text
    kept = await result_of(made, '{"value": %s}' % (form % f'"{number}"'))
    assert kept.status == "ok"
    assert str(Decimal(number)) in kept.text


@pytest.mark.parametrize("number", ["19.99", "0.000000000000000000125", "12345678901234567890123"])
async def test_a_number_that_loses_nothing_is_taken(number):
    result = await result_of(taking(Decimal), f'{{"value": {number}}}')
    assert Decimal(result.text.strip('"')) == Decimal(number)


async def test_a_float_may_have_any_number_of_digits():
    made = taking(tuple[float, Decimal])
    result = await result_of(made, '{"value": [0.12345678901234567890, 19.99]}')
    assert result.text == '[0.12345678901234568,"19.99"]'


@pytest.mark.parametrize("number", LONG)
@pytest.mark.parametrize("output", [Line, Invoice])
async def test_an_answer_is_asked_for_again(output, number):
    model = ScriptedModel(f'{{"amount": {number}}}', f'{{"amount": "{number}"}}')
    result = await Agent(model, output=output).run("go")
    assert result.output.amount == Decimal(number)


async def test_a_number_that_a_provider_may_have_rounded_is_refused():
    result = await result_of(taking(Decimal), {"value": 12345678901234567.89})
    assert "send it as a string" in result.text


async def test_an_answer_that_a_float_holds_exactly_is_taken():
    result = await Agent(ScriptedModel('{"amount": 0.30000000000000004}'), output=Line).run("go")
    assert result.output.amount == Decimal("0.30000000000000004")
