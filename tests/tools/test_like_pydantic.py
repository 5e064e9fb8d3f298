"""Arguments are checked as strictly as pydantic would."""

import datetime as dt
import gc
import json
import random
import re
import uuid
import weakref
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Literal, NotRequired

import attrs
import pytest
from pydantic import AfterValidator, AliasChoices, BaseModel, Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from agentloop import Agent, ToolDefinitionError, ToolError, tool
from agentloop.testing import ScriptedModel
from tests.tools.support import Colour, call, complaint, taking


class Card(BaseModel):
    method: Literal["card"] = "card"
    digits: str = ""


class Transfer(BaseModel):
    method: Literal["transfer"]
    iban: str
    bank: str


class Room(BaseModel):
    floor: int = Field(le=12)
    view: Literal["sea", "yard"]


class NothingFree(BaseModel):
    note: str = ""


class Search(BaseModel):
    found: Room | NothingFree
    more: list[Room] | list[NothingFree] | dict[str, Room] | NothingFree = []


@dataclass
class Trip:
    origin: Annotated[str, Field(alias="from", min_length=1)]


class Page(TypedDict):
    size: NotRequired[Annotated[int, Field(alias="pageSize", gt=0)]]


NUMBERS = [0, 1, -1, 2, 3, 0.1, 0.3, 2.5, 3.0, 19.99, 10**20, 1e15, float("inf")]
NUMERALS = ["0.1", "3", "19.99", " 3", "1e2", "1_0", "0x1", "NaN", "sNaN", "-Infinity", "3.0"]
TEXTS = ["", "a", "ab", "abc", "a\n", "\na", "A", "é", "a$", "a b", "red"]
DAYS = ["2025-01-31", "2025-02-30", "2024-01-01", "20250131", "2025-W05-5", "0000-01-01"]
TIMES = ["09:30", "09:30:00", "24:00:00", "09:30:60", "09:30:00Z", "09:30+01", "09:30:00+25:00"]
PATTERNS = ["^[a-z]+$", "^a$|^b$", r"a\$", "[$]", "(?m)^a$", "b", r"^\w*$"]
BOUNDS = {"gt": [0, 1], "ge": [0, 3], "lt": [3], "le": [2, 100], "multiple_of": [2]}
FRACTIONS = BOUNDS | {"ge": [0.1, 3], "le": [0.1, 0.3, 100]}
LENGTHS = {"min_length": [1, 2], "max_length": [1, 2]}
PAYMENTS = [{}, {"digits": "1"}, {"method": "card"}, {"method": "cash"}, {"method": "transfer"}]
PAYMENTS += [{"method": "transfer", "iban": "a", "bank": "b"}]
# A type, the constraints that it can have, and values near to it.
LEAVES = [
    (int, BOUNDS, [*NUMBERS, *NUMERALS, f"{2**53 + 1}.0"]),
    (float, FRACTIONS | {"multiple_of": [0.5]}, [*NUMBERS, *NUMERALS, "1e999"]),
    (Decimal, FRACTIONS | {"max_digits": [3], "decimal_places": [1]}, NUMBERS + NUMERALS),
    (str, LENGTHS | {"pattern": PATTERNS}, TEXTS),
    (bool, {"strict": [True]}, [True, False, "true", 0, 2]),
    (Literal["a", 2], {}, [*TEXTS, 2, 3]),
    (Colour, {}, TEXTS),
    (dt.date, {"gt": [dt.date(2024, 1, 1)]}, DAYS),
    (dt.time, {}, TIMES),
    (dt.datetime, {}, [f"{day}{gap}{time}" for day in DAYS for gap in "T-" for time in TIMES]),
    (dt.timedelta, {}, ["PT90M", "P1D", "-PT1S", "P", "PT", "soon"]),
    (uuid.UUID, {}, [str(uuid.UUID(int=1)), "0" * 32, "0" * 31]),
    (Annotated[Card | Transfer, Field(discriminator="method")], {}, PAYMENTS),
    (Trip, {}, [{"from": "a"}, {"from": ""}, {}]),
    (Page, {}, [{"pageSize": 1}, {"pageSize": 0}, {}]),
]


def draw_type(rng, depth):
    """A type, and a function that draws JSON which may fit it."""
    if depth == 0:
        kind, rules, values = rng.choice(LEAVES)
        chosen = {name: rng.choice(each) for name, each in rules.items() if rng.random() < 0.3}
        return Annotated[kind, Field(**chosen)] if chosen else kind, lambda: rng.choice(values)
    (one, draw), (other, draw_other) = draw_type(rng, depth - 1), draw_type(rng, 0)
    sized = Field(**{name: rng.choice(each) for name, each in LENGTHS.items()})
    return rng.choice(
        [
            (Annotated[list[one], sized], lambda: [draw() for _ in range(rng.randrange(4))]),
            (dict[str, one], lambda: {"key": draw()}),
            (tuple[one, other], lambda: [draw(), draw_other()][: rng.choice([1, 2, 2])]),
            (one | None, lambda: rng.choice([draw(), None])),
            (list[one] | other, lambda: rng.choice([[draw()], draw_other()])),
        ]
    )


REFUSED = object()


def by_pydantic(adapter, value, strict):
    try:
        read = adapter.validate_json(json.dumps(value), strict=strict)
    except (ValidationError, ArithmeticError):
        return REFUSED
    return REFUSED if re.search(r"\b(inf|nan)\b", repr(read)) else read  # we take no such float


def has_plain_reading(value):
    """False where pydantic's strict mode is more lenient than JSON Schema, or ignores keys."""
    return not any(each in json.dumps(value) for each in ("{", "_", '" ', "e+", "Infinity"))


@pytest.mark.parametrize("seed", range(4))
def test_the_tool_agrees_with_pydantic(seed):
    """It takes nothing that pydantic refuses, reads the same value, and takes what plainly fits."""
    rng, taken, refused = random.Random(seed), 0, 0
    for _ in range(120):
        annotation, draw = draw_type(rng, rng.randrange(3))
        made, adapter = taking(annotation), TypeAdapter(annotation)
        for value in [draw() for _ in range(20)]:
            try:
                ours = call(made, value=value)
            except ToolError:
                refused += 1
                if has_plain_reading(value):
                    assert by_pydantic(adapter, value, True) is REFUSED, (annotation, value)
            else:
                taken += 1
                assert ours == by_pydantic(adapter, value, None), (annotation, value)
    assert min(taken, refused) > 400


@pytest.mark.parametrize(
    ("wrong", "told"),
    [
        ({"floor": 40, "view": "sea"}, "less than or equal to 12"),
        ({"floor": 4}, "view: Field required"),
        ({"floor": 4, "view": "wall"}, "'sea' or 'yard'"),
        ({"floor": 40, "note": "a"}, "- value"),
        ({"room": {"floor": 4, "view": "sea"}}, "- value"),
    ],
)
async def test_an_invalid_record_is_not_read_as_a_member_that_needs_nothing(wrong, told):
    """Here pydantic is too lenient: as an argument, inside a model, and as an answer."""
    assert told in complaint(taking(Room | NothingFree), value=wrong)
    assert told in complaint(taking(Room | NothingFree | None), value=json.dumps(wrong))
    assert told in complaint(taking(Search), value={"found": wrong})
    assert "- value[0]" in complaint(taking(list[Room] | list[NothingFree]), value=[wrong])
    for more in [wrong], {"a": wrong}:
        assert "- value.more" in complaint(taking(Search), value={"found": {}, "more": more})
    assert call(taking(Search), value={"found": {}}).found == NothingFree()
    model = ScriptedModel(json.dumps({"value": wrong}), '{"value": {"note": "full"}}')
    assert (await Agent(model, output=Room | NothingFree).run("go")).output.note == "full"


@pytest.mark.parametrize("discriminator", ["method", None])
def test_the_member_that_was_named_is_blamed(discriminator):
    """Though the other has fewer faults."""
    made = taking(Annotated[Card | Transfer, Field(discriminator=discriminator)])
    told = complaint(made, value={"method": "transfer", "digits": "1"})
    assert "iban" in told
    assert "card" not in told
    assert "oneOf" not in json.dumps(made.schema)


def test_a_parameter_goes_by_its_alias():
    """The model sees and sends the alias, and the function gets its own name."""

    def go(
        origin: Annotated[str, AfterValidator(str.upper), Field(alias="from")],
        size: int = Field(1, validation_alias=AliasChoices("n", "count")),
        **more: int,
    ):
        return origin, size, more

    made = tool(go)
    assert (list(made.schema["properties"]), made.schema["required"]) == (["from", "n"], ["from"])
    assert call(made, **{"from": "a", "count": 2, "x": 3}) == ("A", 2, {"x": 3})
    assert "origin: unknown" in complaint(made, **{"from": "a", "origin": 1})

    def clash(a: int, b: Annotated[int, Field(alias="a")]): ...

    with pytest.raises(ToolDefinitionError, match="same alias"):
        tool(clash)


def test_extra_schema_reaches_the_model():
    """As a dict or as a function, which changes no other parameter's schema."""

    def paint(
        colour: Annotated[str, Field(json_schema_extra={"enum": ["red"]})],
        coats: int = Field(2, json_schema_extra=lambda schema: schema.pop("default")),
    ): ...

    assert tool(paint).schema["properties"] == {
        "colour": {"type": "string", "enum": ["red"]},
        "coats": {"type": "integer"},
    }


def test_a_discriminator_may_have_members_that_pydantic_cannot_read():
    """Such as attrs classes."""

    @attrs.frozen
    class Cash:
        method: Literal["cash"]

    made = taking(Annotated[Card | Cash, Field(discriminator="method")])
    assert call(made, value={"method": "cash"}) == Cash("cash")


@pytest.mark.parametrize("value", [1e30, 9007199254740993.0, -(2.0**53)])
def test_a_float_that_may_have_lost_digits_is_no_integer(value):
    """It would reach the tool as a number that the model never wrote."""
    assert "expected an integer" in complaint(taking(int), value=value)
    assert call(taking(int), value=1e15) == 10**15


def test_a_model_that_has_changed_gets_a_new_schema():
    sizes, counter = ["S"], iter(range(9))

    class Shirt(BaseModel):
        size: str = Field(json_schema_extra={"enum": sizes})

    class Cap(Shirt):
        peak: bool

    class Counted(BaseModel):
        n: int = Field(json_schema_extra=lambda schema: schema.update(maximum=next(counter)))

    class Hooked(BaseModel):
        @classmethod
        def __get_pydantic_json_schema__(cls, core, handler):
            return handler(core) | {"description": sizes[-1]}

    def shown(model):
        return taking(model).schema["properties"]["value"]

    assert shown(Hooked)["description"] == "S"
    shown(Shirt)["properties"]["size"]["enum"].clear()
    assert shown(Shirt)["properties"]["size"]["enum"] == ["S"]
    assert list(shown(Cap)["properties"]) == ["size", "peak"]
    sizes.append("M")
    assert shown(Shirt)["properties"]["size"]["enum"] == ["S", "M"]
    assert shown(Hooked)["description"] == "M"
    Shirt.__doc__ = "Cotton."
    assert shown(Shirt)["description"] == "Cotton."
    Shirt.model_fields["size"].annotation = int
    Shirt.model_rebuild(force=True)
    assert shown(Shirt)["properties"]["size"]["type"] == "integer"
    assert shown(Counted) != shown(Counted)


def test_a_model_is_described_once_and_not_kept_alive(monkeypatch):
    class Cat(BaseModel):
        name: str

    class Dog(BaseModel):
        name: str

    class Home(BaseModel):
        pet: Cat | Dog

    first = taking(Home).schema
    monkeypatch.delattr(TypeAdapter, "json_schema")
    assert taking(Home).schema == first
    assert type(call(taking(Home), value={"pet": {"type": "Dog", "name": "Rex"}}).pet) is Dog
    watched = weakref.ref(Home)
    del Home
    gc.collect()
    assert watched() is None
