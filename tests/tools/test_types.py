"""Schemas and conversion, for each kind of type."""

import datetime as dt
import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NewType

import annotated_types as at
import pydantic
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from msgspec import Meta
from typing_extensions import TypeAliasType

from agentloop import ToolDefinitionError, ToolError
from tests.tools.support import (
    Add,
    Box,
    Colour,
    Item,
    Move,
    Negate,
    Order,
    Place,
    Point,
    Query,
    Tree,
    call,
    complaint,
    taking,
)

Nested = TypeAliasType("Nested", "int | list[Nested]")

# The type, JSON that fits, what the tool gets, and JSON that does not fit.
CASES = [
    (int, 3.0, 3, True),
    (float, 2, 2.0, "NaN"),
    (bool, True, True, 2),
    (str, "[1]", "[1]", 1.5),
    (float | int, 3, 3, None),
    (int | str, "3", "3", []),
    (str | None, "null", "null", {}),
    (Literal["a", 1], 1, 1, True),
    (Colour, "red", Colour.RED, "green"),
    (dt.date, "2025-01-31", dt.date(2025, 1, 31), 20250131),
    (dt.datetime, "2025-01-31T09:00:00Z", dt.datetime(2025, 1, 31, 9, tzinfo=dt.UTC), 1),
    (dt.timedelta, "PT90M", dt.timedelta(minutes=90), []),
    (uuid.UUID, str(uuid.UUID(int=1)), uuid.UUID(int=1), 1),
    (Decimal, "19.99", Decimal("19.99"), []),
    (Path, "a/b", Path("a/b"), None),
    (trio.Path, "a/b", trio.Path("a/b"), None),
    (NewType("UserId", int), 1, 1, "x"),
    (Sequence[Colour], ["blue"], [Colour.BLUE], "blue"),
    (set[int], [1, 2], {1, 2}, [[1]]),
    (tuple[int, ...], [1], (1,), ["x"]),
    (tuple[int, str], [1, "a"], (1, "a"), [1]),
    (Mapping[int, bool], {"1": True}, {1: True}, {"a": True}),
    (dict[Colour, Any], {"red": [1]}, {Colour.RED: [1]}, {"a": 1}),
    (Order, {"items": [{"title": "a"}]}, Order([Item(title="a")]), {"items": [{}]}),
    (Place, {"file": "a"}, Place(Path("a")), {"file": "a", "x": 1}),
    (Query, {"text": "a"}, {"text": "a"}, {"text": ""}),
    (Point, {"x": 1}, Point(1.0), {}),
    (Move, {"type": "Move", "stepSize": 1}, Move(1), {"type": "Move"}),
    (Box[Colour], {"contents": ["red"]}, Box([Colour.RED]), {"contents": [1]}),
    (Tree, {"children": [{}]}, Tree(children=[Tree()]), {"children": [1]}),
    (Nested, [1, [2]], [1, [2]], [["x"]]),
    (Add | Negate, {"kind": "negate", "operand": 1}, Negate(1, "negate"), {"kind": "add"}),
    (Annotated[int, Meta(ge=1), at.Lt(3)], 2, 2, 3),
    (Annotated[int | None, pydantic.Field(gt=0)], None, None, 0),
    (Annotated[list[int], at.Len(1, 2)], [1], [1], []),
    (Annotated[str, pydantic.Field(pattern="^a")], "ab", "ab", "b"),
    (Annotated[str, pydantic.AfterValidator(str.upper)], "a", "A", []),
    (Annotated[str, pydantic.StringConstraints(to_lower=True)], "A", "a", []),
    (pydantic.PositiveInt, 1, 1, 0),
    (pydantic.HttpUrl, "http://localhost/", pydantic.HttpUrl("http://localhost/"), ""),
]


@pytest.mark.parametrize(("annotation", "good", "expected", "bad"), CASES)
def test_schema_and_conversion_agree(annotation, good, expected, bad):
    """Each type has a valid schema, and both it and the tool tell good from bad."""
    made = taking(annotation)
    Draft202012Validator.check_schema(made.schema)
    validator = Draft202012Validator(made.schema)
    assert validator.is_valid({"value": good})
    assert not validator.is_valid({"value": bad})
    received = call(made, value=good)
    assert (received, type(received)) == (expected, type(expected))
    assert "- value" in complaint(made, value=bad)


JSON = st.recursive(
    st.sampled_from([None, True, 0, 1, 2, 3.0, -1.5, 10**30, "", "a", "1", "[1]", "red", "add"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["1", "red", "text", "x", "children", "contents"]), inner)
    ),
    max_leaves=5,
)
TOOLS = [taking(case[0]) for case in CASES]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(JSON)
def test_what_the_schema_accepts_the_tool_accepts(value):
    """Any JSON binds or gives a ToolError, and the latter only if the schema refuses it too."""
    for made in TOOLS:
        try:
            call(made, value=value)
        except ToolError:
            # "format" is only a note to a validator, so a bad date passes it.
            if "format" not in made.schema["properties"]["value"]:
                assert not Draft202012Validator(made.schema).is_valid({"value": value})


@pytest.mark.parametrize(
    ("annotation", "sent", "expected"),
    [
        (int, "3", 3),
        (int | None, "3", 3),
        (str, 123, "123"),
        (bool, "True", True),
        (list[int], '[1, "2"]', [1, 2]),
        (Literal["1", "2"], 1, "1"),
        (Item, '{"title": "a"}', Item(title="a")),
        (list[int] | str, "[1]", "[1]"),
    ],
)
def test_a_value_with_one_reading_is_coerced(annotation, sent, expected):
    """A model's common slips are read as the declared type."""
    assert call(taking(annotation), value=sent) == expected


def test_a_value_with_two_readings_is_refused():
    """Coercion does not guess."""
    assert "expected" in complaint(taking(list[int] | list[str]), value=[1, "2"])


def test_schema_is_plain():
    """Only recursive types use $ref, and a property named title outlives the titles."""
    schema = taking(Annotated[Order, "What to buy."]).schema
    order = schema["properties"]["value"]
    assert "$" not in json.dumps(schema)
    assert order["description"] == "What to buy."
    assert order["properties"]["colour"]["default"] == "red"
    assert order["properties"]["items"]["items"] == {
        "type": "object",
        "properties": {
            "title": {"type": "string"},
            "count": {"type": "integer", "minimum": 1, "default": 1},
        },
        "required": ["title"],
    }


def test_complaints_give_the_path():
    """The model learns where the fault is, also from a class's own validator."""
    order = {"items": [{"title": "a", "count": 0}]}
    assert "value.items[0].count: Input should be greater" in complaint(taking(Order), value=order)
    assert "'line' must be > 0" in complaint(taking(Place), value={"file": "a", "line": 0})


def test_deep_recursive_unions_finish():
    """Forty levels would take 2**40 tries if each member read the subtree afresh."""
    made, good, bad = taking(Add | Negate), "1", "x"
    for _ in range(40):
        good, bad = ({"operand": each, "kind": "negate"} for each in (good, bad))
    assert isinstance(call(made, value=good).operand, Negate)
    assert "value.operand.operand" in complaint(made, value=bad)


@pytest.mark.parametrize(
    "annotation",
    [
        Callable[[], int],
        list[trio.Event],
        Box[complex],
        dict[Point, int],
        set[list[int]],
        Annotated[str, Meta(ge=1)],
        Annotated[str, pydantic.Field(pattern="(")],
        "Missing",
    ],
)
def test_a_type_that_cannot_work_names_the_parameter(annotation):
    """The error comes at definition, with a remedy."""
    with pytest.raises(ToolDefinitionError, match="Tool 'echo': parameter 'value'") as caught:
        taking(annotation)
    assert caught.value.next_action


def test_invalid_arguments_carry_the_bare_problem():
    with pytest.raises(ToolError) as caught:
        call(taking(int), value="many")
    assert caught.value.details == {"problem": '- value: expected an integer, got "many"'}
