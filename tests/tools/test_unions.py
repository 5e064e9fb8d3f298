"""A model can choose any member of a union."""

import datetime
import json
from dataclasses import dataclass
from typing import Literal

import attrs
import pydantic
import pytest
from jsonschema import validate
from typing_extensions import TypeAliasType

from agentloop import Agent
from agentloop.testing import ScriptedModel
from tests.tools.support import Add, Negate, call, complaint, result_of, taking


@dataclass
class Accept:
    reason: str


@attrs.frozen
class Defer:
    reason: str
    days: int = 1


class Reject(pydantic.BaseModel):
    reason: str


class Appeal(Reject):
    court: int


class Review(pydantic.BaseModel):
    verdict: Accept | Reject | None


class Reviews(pydantic.BaseModel):
    reviews: list[Review]


@dataclass
class All:
    of: "list[All | Some]"


@dataclass
class Some:
    of: "list[All | Some]"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Start(pydantic.BaseModel, strict=True, extra="forbid"):
    day: datetime.date


class End(Start):
    pass


class Change(pydantic.BaseModel):
    to: Start | End


def said(tag):
    return {"type": tag, "reason": "r"}


REJECT = Reject(reason="r")
Early = TypeAliasType("Early", Accept | Defer)


@pytest.mark.parametrize(
    ("annotation", "sent", "expected"),
    [
        (Accept | Defer | Reject, said("Accept"), Accept("r")),
        (Accept | Defer | Reject, said("Defer"), Defer("r")),
        (Early | Reject, said("Reject"), REJECT),
        (
            Change,
            {"to": {"type": "End", "day": "0001-01-01"}},
            Change(to=End(day=datetime.date.min)),
        ),
        (Early | Reject, said("Defer"), Defer("r")),
        (list[Accept] | list[Reject], [said("Reject")] * 2, [REJECT, REJECT]),
        (list[Accept] | tuple[Defer, ...] | None, [said("Defer")], (Defer("r"),)),
        (dict[str, Accept] | dict[str, Reject], {"type": said("Reject")}, {"type": REJECT}),
        (list[All] | list[Some], [{"type": "Some", "of": []}], [Some([])]),
        (Reject | Appeal, {"reason": "r", "court": 1}, Appeal(reason="r", court=1)),
        (
            Reviews,
            {"reviews": [{"verdict": said("Reject")}]},
            Reviews(reviews=[Review(verdict=REJECT)]),
        ),
        (Review, {"verdict": said("Accept")}, Review(verdict=Accept("r"))),
        (
            All | Some,
            {"type": "Some", "of": [{"type": "Some", "of": []}, {"type": "All", "of": []}]},
            Some([Some([]), All([])]),
        ),
    ],
)
def test_the_tool_gets_the_member_that_was_meant(annotation, sent, expected):
    """The schema offers a way to say it, and the tool obeys it."""
    made = taking(annotation)
    validate({"value": sent}, made.schema)
    assert call(made, value=sent) == expected
    assert "x-union" not in json.dumps(made.schema)


def test_no_tag_is_the_first_member_and_a_wrong_one_is_refused():
    """A model that ignores unknown keys does not swallow a slip."""
    assert call(taking(Accept | Reject), value={"reason": "r"}) == Accept("r")
    assert call(taking(Review), value={"verdict": {"reason": "r"}}).verdict.reason == "r"
    assert '"Accept","Reject"' in complaint(taking(Accept | Reject), value=said("No"))
    assert "Reject" in complaint(taking(Review), value={"verdict": said("No")})
    assert "court" in complaint(taking(Reject | Appeal), value={"reason": "r", "court": "x"})


@pytest.mark.parametrize("annotation", [Cat | Dog, Add | Negate, Reject | Appeal])
def test_members_that_differ_get_no_tag(annotation):
    """Their own fields already say which is meant."""
    assert '"type": {' not in json.dumps(taking(annotation).schema)


async def test_a_typed_answer_keeps_its_member():
    """The program gets the class, and a parent agent its name."""
    text = json.dumps([said("Reject")])
    agent = Agent(ScriptedModel(lambda request: text), output=list[Accept | Reject])
    assert (await agent.run("go")).output == [REJECT]
    result = await result_of(agent.as_tool(name="judge", description="Judges."), {"prompt": "go"})
    assert json.loads(result.text) == [said("Reject")]


def test_a_list_of_one_member_cannot_hold_another():
    """Reading them all as the first would be a silent misread."""
    told = complaint(taking(list[Accept] | list[Reject]), value=[said("Accept"), said("Reject")])
    assert '[1].type: expected "Accept" like the others' in told
