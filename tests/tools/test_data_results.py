"""Tables, arrays, rows and aliased records reach the model as their data."""

import collections
import contextlib
import email
import json
import sqlite3

import attrs
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, Field
from pydantic.alias_generators import to_camel

from agentloop import Agent, CustomEvent, ToolContext
from agentloop.testing import Call, ScriptedModel
from tests.tools.support import Point, call, result_of, taking

SALES = {"city": ["Oslo", "Lima"], "sold": [417, 923]}
TABLE = {"columns": ["city", "sold"], "rows": [["Oslo", 417], ["Lima", 923]]}
DAYS = np.array(["2025-01-31", "NaT"], "datetime64[ns]")


async def returning(value, **limits):
    async def give():
        return value

    return await result_of(give, **limits)


def row(query):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute(query).fetchone()


class Bag:
    def __init__(self, items):
        self.inner = items

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)

    def __contains__(self, item):
        return item in self.inner

    def __getitem__(self, key):
        return self.inner[key]


FORMS = [
    (pd.DataFrame(SALES), TABLE),
    (pd.DataFrame(SALES).set_index("city"), TABLE),
    (pd.DataFrame(SALES).set_index("city")["sold"], TABLE),
    (pl.DataFrame(SALES), TABLE),
    (pa.table(SALES), TABLE),
    (pd.DataFrame([[1, 2.5]], columns=["a", "a"]), {"columns": ["a", "a"], "rows": [[1, 2.5]]}),
    (pd.Series([1, None], dtype="Int64"), [1, None]),
    (pd.Series([0.1], dtype="float32"), [0.1]),
    (
        pd.DataFrame({"a": [1.5]}).dtypes,
        {"columns": ["index", "value"], "rows": [["a", "float64"]]},
    ),
    (pd.Series(DAYS), ["2025-01-31T00:00:00", None]),
    (
        [pd.NA, pd.NaT, pd.Timedelta(seconds=5), pd.Period("2025-01")],
        [None, None, "PT5S", "2025-01"],
    ),
    ([pl.Series([1]), pa.array([2]), pa.scalar(3)], [[1], [2], 3]),
    ([np.int64(1), np.True_, np.float32(0.1), np.array(2), np.nan], [1, True, 0.1, 2, None]),
    ({np.int64(1): np.eye(2)}, {"1": [[1, 0], [0, 1]]}),
    (DAYS, ["2025-01-31T00:00:00.000000000", None]),
    (np.array([(1, "x")], [("a", "i4"), ("b", "U1")]), [{"a": 1, "b": "x"}]),
    (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
    (np.arange(5000), list(range(5000))),
    (["\ud800", np.float32("nan")], ["\ufffd", None]),
    (row("select 1 a, 2 b"), {"a": 1, "b": 2}),
    (row("select 1 a, 2 a"), {"columns": ["a", "a"], "rows": [[1, 2]]}),
    (collections.UserString("ab"), "ab"),
    (Bag({"a": 1}), {"a": 1}),
    (Bag([1, 0]), [1, 0]),
    (Bag(["a"]), ["a"]),
]


@pytest.mark.parametrize(("value", "form"), FORMS)
async def test_the_model_gets_the_data(value, form):
    """Names, labels, times and gaps all arrive, also from inside another value."""
    assert json.loads((await returning({"in": value})).text) == {"in": form}


@pytest.mark.parametrize(
    "value", [pl.LazyFrame(SALES), np.array([1j]), email.message_from_string("A: b\n\nHi")]
)
async def test_what_cannot_be_sent_whole_is_an_error(value):
    """No part of it passes for the whole."""
    assert (await returning(value)).status == "error"


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
async def test_a_huge_table_keeps_its_ends(make):
    """It stays JSON, and counts the rows that are missing."""
    result = await returning(make({"n": np.arange(10**6)}), max_tool_result_bytes=2000)
    rows = json.loads(result.text)["rows"]
    assert (rows[0], rows[-1]) == ([0], [999_999])
    assert f"{10**6 - len(rows) + 1:,} of 1,000,000 rows left out" in result.text


async def test_a_table_that_just_fits_is_whole():
    """The marker is longer than the few rows it would stand for."""
    frame = pd.DataFrame({"n": range(35)})
    whole = (await returning(frame)).text
    assert (await returning(frame, max_tool_result_bytes=len(whole))).text == whole


async def test_an_event_holds_the_data_too():
    """`emit` takes what a tool may return."""

    async def report(ctx: ToolContext) -> None:
        await ctx.emit("sales", pd.DataFrame(SALES))

    async with Agent(ScriptedModel(Call("report"), "done"), tools=[report]).open_turn("go") as turn:
        assert [each.value async for each in turn if isinstance(each, CustomEvent)] == [TABLE]


class Aliased(pydantic.BaseModel):
    both: int = Field(0, alias="Both")
    read: int = Field(0, validation_alias="Read")
    written: int = Field(0, serialization_alias="Written")
    choice: int = Field(0, validation_alias=AliasChoices("c1", "c2"))


class Camel(pydantic.BaseModel, alias_generator=to_camel):
    line_items: dict[str, list[Aliased]] = {}


class Deep(pydantic.BaseModel):
    first: int = Field(0, validation_alias=AliasPath("all", 0))


@pydantic.dataclasses.dataclass
class Line:
    line_id: int = Field(0, alias="lineId")


@attrs.frozen
class Renamed:
    size: int = attrs.field(alias="length")


KEYS = {"Both": 1, "Read": 2, "written": 3, "c1": 4}
CAMEL = Camel(lineItems={"both": [Aliased(**KEYS)]})


@pytest.mark.parametrize("value", [CAMEL, Deep(all=[1]), Line(lineId=1), Renamed(1), Point(1, 2)])
async def test_a_result_can_be_the_next_argument(value):
    """No field falls back to its default on the way."""
    assert call(taking(type(value)), value=json.loads((await returning(value)).text)) == value


async def test_results_use_the_keys_of_the_schema():
    """The model sees one name for each field."""
    assert json.loads((await returning(CAMEL)).text) == {"lineItems": {"both": [KEYS]}}


async def test_tables_and_arrays_inside_a_pydantic_model():
    """They have the form that they have anywhere else, and an unknown type is still an error."""

    class Report(pydantic.BaseModel, arbitrary_types_allowed=True):
        sales: pd.DataFrame
        by_day: dict = Field(alias="byDay")

    report = Report(sales=pd.DataFrame(SALES), byDay={"n": np.int64(3), "all": np.arange(2)})
    sent = json.loads((await returning(report)).text)
    assert sent == {"sales": TABLE, "byDay": {"n": 3, "all": [0, 1]}}
    report.by_day["n"] = object()
    assert (await returning(report)).status == "error"
