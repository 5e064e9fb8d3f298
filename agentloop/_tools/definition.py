"""The ways to make a `Tool` from a function."""

import functools
import inspect
import re
import types
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack, overload

import attrs
import trio
from typing_extensions import ParamSpec, TypeVar

from .._hosts.crossings import LoopName
from .._values import json
from .._values.checks import require
from .._values.errors import ToolDefinitionError, ToolError
from .._wire.request import ToolSpec
from .schema import located
from .signature import layers_of, read_function
from .tools import ApprovalRule, Tool, binder_of, spec_of

Q = ParamSpec("Q")
T = TypeVar("T")

# What OpenAI, Anthropic and Gemini all accept.
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class _Options(TypedDict, total=False):
    name: str | None
    description: str | None
    schema: Mapping[str, Any] | None
    timeout: float | None
    limiter: trio.CapacityLimiter | None
    sequential: bool
    interruptible: bool
    needs_approval: ApprovalRule
    idempotent: bool
    enabled: Callable[[Any], bool] | None
    deferred: bool
    final: bool
    read_only: bool
    background_after: float | None
    runs_on: LoopName | None


@overload
def tool(fn: Callable[Q, T], **options: Unpack[_Options]) -> Tool[Q, T]: ...
@overload
def tool(**options: Unpack[_Options]) -> Callable[[Callable[Q, T]], Tool[Q, T]]: ...
def tool(fn: Any = None, **options: Any) -> Any:
    """Make a tool from a function, or a copy of a tool with other options. Also a decorator.

    Args:
        fn: An async or sync function, method, partial or callable object.
        name: What the model calls it. By default the function's name.
        description: What the model is told. By default the docstring.
        schema: A raw JSON Schema. The call is then `fn(**arguments)`, if the arguments fit it.
        timeout: Seconds of running. It cannot interrupt a thread.
        limiter: A `trio.CapacityLimiter` to share between turns.
        sequential: Earlier calls finish before it starts, and later ones wait for it.
        interruptible: If false, a begun call finishes despite a stop. Needs `timeout`.
        needs_approval: Pause the turn before it runs: a bool, or a sync or async function of
            `(ctx, arguments)`, which gets the arguments as the tool would. It may return `Deny`.
        idempotent: Recovery after a crash may run it again.
        enabled: A sync function of the `ModelContext`. A step has the tool only if it says so.
        deferred: It is not offered until the model has found it with `search_tools`.
        final: An `"ok"` result is the turn's answer, with no further model call.
        read_only: It changes nothing, so it is `idempotent`, and may start while the reply still
            streams.
        background_after: Seconds after which the model goes on, and gets the result as a notice.
        runs_on: The loop that its async code needs, `"asyncio"` or `"trio"`. By default, that of
            the turn's caller.

    Raises:
        ToolDefinitionError: The function, or one of its parameters, cannot work as a tool.
        ConfigError: An option cannot work.
    """
    if unknown := options.keys() - _Options.__optional_keys__:
        raise ToolDefinitionError(
            f"tool() has no option {min(unknown)!r}.",
            next_action=f"Use one of {', '.join(_Options.__annotations__)}.",
        )
    if fn is None:
        return functools.partial(tool, **options)
    if inspect.ismethod(fn) and isinstance(fn.__func__, Tool):  # @classmethod above @tool
        fn = fn.__func__.__get__(fn.__self__)
    name, description, schema = (options.pop(k, None) for k in ("name", "description", "schema"))
    if isinstance(fn, Tool):
        base = fn
        if schema is not None:
            options["binder"] = binder_of(_define(fn.function, fn.name, validate=False))
    else:
        base = _define(fn, name, validate=schema is None)
    require(isinstance(description, str | None), "description", description, "a string")
    spec = ToolSpec(
        name=base.name if name is None else _checked_name(name),
        description=base.description if description is None else description,
        schema=base.schema if schema is None else _checked_schema(schema, base.name),
    )
    made = attrs.evolve(base, spec=spec, **options)
    return made if schema is None else _checking(made, is_trusted=True)


def with_unchecked_schema(made: Tool, schema: Mapping[str, Any]) -> Tool:
    """A copy that shows the model `schema`, for a tool whose server checks its own calls."""
    spec = attrs.evolve(spec_of(made), schema=_checked_schema(schema, made.name))
    return attrs.evolve(made, spec=spec)


def _checking(made: Tool, *, is_trusted: bool) -> Tool:
    if made.schema in ({"type": "object"}, {"type": "object", "properties": {}}):
        return made
    from .raw_schemas import checker_of  # slow to import

    try:
        check = checker_of(made.schema, is_trusted=is_trusted)
    except ToolDefinitionError as error:
        raise located(f"Tool {made.name!r}", error) from None
    return attrs.evolve(made, binder=attrs.evolve(binder_of(made), check=check))


def client_tool(
    name: str, *, description: str = "", schema: Mapping[str, Any] | None = None
) -> Tool:
    """A tool that the caller runs. A call to it pauses the turn until `Provide` gives its result.

    Args:
        name: What the model calls it.
        description: What the model is told.
        schema: The JSON Schema of its arguments, which a call must fit. By default, none.
    """
    schema = {"type": "object", "properties": {}} if schema is None else schema
    made = tool(_run_by_client, name=name, description=description, schema=schema)
    return attrs.evolve(made, runs_on_client=True)


def untrusted_client_tool(
    name: str, *, description: str = "", schema: Mapping[str, Any] | None = None
) -> Tool:
    """A `client_tool` that a web client declared, whose schema must not hold up the server."""
    made = client_tool(name, description=description)
    if schema is None:
        return made
    return _checking(with_unchecked_schema(made, schema), is_trusted=False)


async def _run_by_client(**arguments: Any) -> None:
    raise ToolError("Only the client can run this tool.")


def _define(function: Any, name: str | None, *, validate: bool) -> Tool:
    if isinstance(function, staticmethod):
        function = function.__func__
    target = function.__func__ if isinstance(function, classmethod) else function
    if not callable(target):
        remedy = "Pass the function itself, without calling it. Give options by keyword."
        if hasattr(target, "as_tool"):
            remedy = "Pass agent.as_tool(name=..., description=...)."
        elif isinstance(target, list | tuple):
            remedy = "Unpack it, as in tools=[*these, another]."
        raise ToolDefinitionError(
            f"A value of type {type(function).__name__} cannot be a tool.", next_action=remedy
        )
    layers = layers_of(target)
    name = _checked_name(_default_name(layers) if name is None else name)
    # The outermost function decides: a sync wrapper may run an async function to its end.
    entry = next((layer for layer in layers if inspect.isfunction(layer)), layers[-1])
    if inspect.isgeneratorfunction(entry) or inspect.isasyncgenfunction(entry):
        raise ToolDefinitionError(
            f"Tool {name!r} is a generator, but a tool gives one result.",
            next_action="Return the result, and report progress with ToolContext.emit.",
        )
    inherited = next((layer for layer in layers if isinstance(layer, Tool)), None)
    if inherited and validate and not binder_of(inherited).validates:
        raise ToolDefinitionError(
            f"Tool {name!r} wraps a tool whose raw schema may no longer fit.",
            next_action="Pass schema= again, without what the wrapper supplies.",
        )
    needs_instance = isinstance(function, classmethod) or _is_unbound_method(layers)
    try:
        description, binder = read_function(
            types.MethodType(target, object()) if needs_instance else target, validate=validate
        )
    except ToolDefinitionError as error:
        raise located(f"Tool {name!r}", error) from error.__cause__
    spec = ToolSpec(name=name, description=description, schema=binder.arguments.schema)
    fields: dict[str, Any] = {
        "function": function,
        "is_async": any(map(inspect.iscoroutinefunction, layers[: layers.index(entry) + 1])),
        "binder": binder,
        "needs_instance": needs_instance,
    }
    if inherited:  # a partial of a tool must not lose its timeout or limiter
        spec = attrs.evolve(spec, description=inherited.description)
        return attrs.evolve(inherited, spec=spec, subagent=None, **fields)
    return Tool(spec=spec, **fields)


def _is_unbound_method(layers: list[Any]) -> bool:
    if any(isinstance(layer, types.MethodType | functools.partial) for layer in layers):
        return False
    if not inspect.isfunction(written := layers[-1]):
        return False
    if len(layers) > 1 and type(layers[-2]).__call__ is written:
        return False
    scope = written.__qualname__.rpartition(".")[0]
    first = written.__code__.co_varnames[: min(1, written.__code__.co_argcount)]
    return bool(scope) and not scope.endswith("<locals>") and first in (("self",), ("cls",))


def _default_name(layers: list[Any]) -> str:
    for layer in layers:
        if isinstance(name := getattr(layer, "__name__", None), str):
            return name
        if not isinstance(layer, functools.partial) and not hasattr(layer, "__wrapped__"):
            break
    return type(layer).__name__


def _checked_name(name: object) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ToolDefinitionError(
            f"Providers would refuse the tool name {name!r}.",
            next_action="Use tool(fn, name=...) with 1 to 64 ASCII letters, digits, _ or -, "
            "starting with a letter or _.",
        )
    return name


def _checked_schema(schema: object, name: str) -> dict[str, Any]:
    try:
        copy = json.plain_copy(schema)
    except TypeError:
        copy = None
    if not isinstance(copy, dict) or copy.setdefault("type", "object") != "object":
        raise ToolDefinitionError(
            f"Tool {name!r} has a schema that does not describe an object in JSON.",
            next_action='Set schema to a dict such as {"type": "object", "properties": {...}}.',
        )
    return copy
