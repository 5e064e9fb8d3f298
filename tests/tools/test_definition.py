"""Functions of every kind as tools, under postponed annotations."""

from __future__ import annotations

import dataclasses
import functools
import subprocess
import sys
from typing import TYPE_CHECKING, Unpack

import pydantic
import pytest

from agentloop import Agent, ConfigError, ToolContext, ToolDefinitionError, tool
from agentloop.testing import ScriptedModel
from tests.tools.support import Query, call, complaint, result_of

if TYPE_CHECKING:
    from sqlite3 import Connection


def add(a: int, b: int = 1) -> int:
    """Add."""
    return a + b


async def double(a: int) -> int:
    return 2 * a


@functools.wraps(double)
def passes_through(*args, **kwargs):
    return double(*args, **kwargs)


@functools.wraps(add)
async def made_async(*args, **kwargs):
    return add(*args, **kwargs)


class Counter:
    """Count up."""

    start = 10

    async def __call__(self, a: int):
        return self.start + a

    def plain(self, a: int):
        return self.start + a

    @tool(timeout=5)
    async def decorated(self, ctx: ToolContext, a: int):
        return self.start + a

    @tool
    @classmethod
    def inner(cls, a: int):
        return cls.start + a

    @classmethod
    @tool
    def outer(cls, a: int):
        return cls.start + a

    @tool
    @staticmethod
    def static(a: int):
        return a


@pytest.mark.parametrize(
    ("function", "name", "is_async", "text"),
    [
        (add, "add", False, "3"),
        (double, "double", True, "4"),
        (passes_through, "double", False, "4"),
        (made_async, "add", True, "3"),
        (functools.partial(add, b=5), "add", False, "7"),
        (functools.partial(tool(double)), "double", True, "4"),
        (functools.cache(add), "add", False, "3"),
        (Counter(), "Counter", True, "12"),
        (functools.partial(Counter()), "Counter", True, "12"),
        (Counter().plain, "plain", False, "12"),
        (Counter().decorated, "decorated", True, "12"),
        (Counter.inner, "inner", False, "12"),
        (Counter.outer, "outer", False, "12"),
        (Counter().static, "static", False, "2"),
    ],
)
async def test_every_kind_of_callable_runs(function, name, is_async, text):
    """Each gets its name and kind, and runs in a turn."""
    made = tool(function)
    assert (made.name, made._is_async, made.schema["required"]) == (name, is_async, ["a"])
    assert (await result_of(function, {"a": 2})).text == text


def test_options_change_on_a_copy():
    """A tool stays callable, and a copy or a partial keeps its other options."""
    first = tool(timeout=3, description="Sum.")(add)
    for copy in (tool(first, name="plus"), tool(functools.partial(first, b=1), name="plus")):
        assert (copy.name, copy.description, copy.timeout, copy(2)) == ("plus", "Sum.", 3, 3)
    assert first.name == "add"


def test_local_and_type_checking_only_names():
    """Local classes resolve, and deps and return types need not exist at run time."""

    @dataclasses.dataclass
    class Local:
        child: Local | None = None

    def find(ctx: ToolContext[Connection], where: Local, /, limit: int = 2) -> Connection:
        return ctx, where, limit

    assert call(tool(find), where={"child": {}}) == ("the context", Local(Local()), 2)


@pytest.mark.parametrize("schema", [None, {"type": "object"}])
@pytest.mark.parametrize("name", ["tenant", "ctx", "self"])
def test_the_model_cannot_replace_what_is_bound(schema, name):
    """Not even through **kwargs or a raw schema."""

    class Service:
        def query(self, ctx: ToolContext, tenant: str, **filters: int):
            return tenant, filters

    made = tool(functools.partial(Service().query, tenant="ours"), schema=schema)
    assert name not in str(made.schema)
    assert call(made, year=1) == ("ours", {"year": 1})
    assert f"{name}: unknown" in complaint(made, **{name: 1})


def test_defaults():
    """Defaults are the function's own, null means left out, and Field gives its default."""
    shared = []

    def keep(anything, into: list[int] = shared, size: int = pydantic.Field(5, le=9)):
        return anything, into is shared, size

    assert call(tool(keep), anything={"a": 1}, into=None) == ({"a": 1}, True, 5)
    assert "at most 9" in complaint(tool(keep), anything=1, size=10)


def test_unpacked_keywords():
    """A TypedDict's keys become the parameters."""

    def search(**query: Unpack[Query]):
        return query

    assert call(tool(search), text="a", page="2") == {"text": "a", "page": 2}


def test_raw_schema_passes_values_unchanged():
    """The schema is sent as given; only the names must suit the function."""
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    made = tool(add, schema=schema)
    assert (made.schema, call(made, a="x", b="y")) == (schema, "xy")
    assert "a: missing" in complaint(made)


async def test_bad_arguments_tell_the_model_what_to_send():
    """Every fault is listed at once, in bounded length."""
    result = await result_of(add, {"b": "x", "c": 1})
    assert result.status == "error"
    assert result.text.splitlines()[1:4] == [
        "- a: missing; send an integer",
        '- b: expected an integer, got "x"',
        "- c: unknown, so leave it out; the names are a, b",
    ]
    flood = {f"{number}" * 1000: 1 for number in range(500)}
    assert len(complaint(tool(add), a="x" * 10**6, **flood)) < 1500


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    a (int): The first\n        number.",
        "Parameters\n----------\na : int\n    The first number.",
        ":param a: The first\n    number.\n:type a: int",
    ],
)
@pytest.mark.parametrize("intro", ["Add.\n\nNote: exactly.", ""])
def test_docstring_styles(section, intro):
    """Parameter text moves into the schema, and the rest stays."""
    function = functools.partial(add)
    ending = "Returns\n-------\nThe sum." if "---" in section else "Prefer small numbers."
    function.__doc__ = f"{intro}\n\n{section}\n\n{ending}"
    made = tool(function)
    assert made.description == f"{intro}\n\n{ending}".strip()
    assert made.schema["properties"]["a"]["description"] == "The first number."


def test_descriptions_of_other_callables():
    """A partial does not show its class's docstring; an object shows its own."""
    made = [tool(each) for each in (functools.partial(add), Counter(), functools.partial(double))]
    assert [each.description for each in made] == ["Add.", "Count up.", ""]


def generator():
    yield


async def async_generator():
    yield


def starred(*words: str): ...


def late(a: int, ctx: ToolContext): ...


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([generator], "generator"),
        ([async_generator], "generator"),
        ([starred], "parameter 'words'"),
        ([late], "Move it first"),
        ([lambda: 1], "name="),
        ([Counter.plain], "instance.plain"),
        ([Counter.decorated], "instance.decorated"),
        (["add"], "cannot be a tool"),
        ([None], "cannot be a tool"),
        ([add, made_async], "Two tools are named 'add'"),
        (add, "to a list"),
    ],
)
def test_bad_tools_fail_when_the_agent_is_built(tools, message):
    """Each says what to change."""
    with pytest.raises(ConfigError, match=message):
        Agent(ScriptedModel(), tools=tools)


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        ({"name": "a.b"}, "name"),
        ({"name": "a" * 65}, "name"),
        ({"timeout": 0}, "timeout"),
        ({"limiter": 3}, "limiter"),
        ({"interruptible": False}, "timeout"),
        ({"interruptible": False, "timeout": float("inf")}, "timeout"),
        ({"schema": {"type": "array"}}, "schema"),
        ({"timout": 1}, "timeout"),
    ],
)
def test_bad_options_name_the_setting(options, setting):
    """The remedy names what to set."""
    with pytest.raises((ConfigError, ToolDefinitionError)) as caught:
        tool(add, **options)
    assert setting in caught.value.next_action


def test_slow_packages_stay_unloaded():
    """A plain tool needs neither pydantic nor the docstring parser."""
    code = (
        "import sys, agentloop\n"
        "def f(a: list[int]): 'Doc.'\n"
        "agentloop.tool(f)\n"
        "assert not {'pydantic', 'docstring_parser'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
