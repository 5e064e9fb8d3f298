"""Annotations that are written as strings, resolved one at a time."""

import inspect
import sys
import types
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from typing_extensions import get_type_hints

from .._values.errors import ToolDefinitionError


def resolve_annotation(annotation: Any, names: Mapping[str, Any]) -> Any:
    if isinstance(annotation, type) and not isinstance(annotation, types.GenericAlias):
        return annotation
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        # Distinct globals and locals keep typing from reusing another scope's cached answer.
        return get_type_hints(holder, {}, dict(names), include_extras=True)["value"]
    except Exception as error:
        raise ToolDefinitionError(
            f"its annotation {annotation!r} cannot be resolved ({error}).",
            next_action="Define or import the type at module level, before the tool is made "
            "and outside `if TYPE_CHECKING:`.",
        ) from error


def names_seen_by(owner: Any) -> dict[str, Any]:
    """The names that a function's or class's annotations may use."""
    module = sys.modules.get(getattr(owner, "__module__", ""))
    module_names = getattr(owner, "__globals__", None) or (vars(module) if module else {})
    names = dict(module_names)
    qualified = getattr(owner, "__qualname__", "")
    if "." in qualified:
        # A closure does not capture names that only annotations use, but the function or
        # class body that defines them is usually still running.
        scopes = []
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            is_outer = qualified.startswith(frame.f_code.co_qualname + ".")
            if is_outer and frame.f_globals is module_names:
                scopes.append(_locals_of(frame))
        for scope in reversed(scopes):
            names.update(scope)
    if isinstance(owner, types.FunctionType):
        for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet assigned
                names[name] = cell.cell_contents
    elif isinstance(owner, type):
        names |= nested_classes(owner)
    return names | {each.__name__: each for each in getattr(owner, "__type_params__", ())}


def _locals_of(frame: types.FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    names = dict(snapshot)
    # Before 3.13 a function's frame keeps this snapshot, and with it all that its variables held.
    # A debugger writes the snapshot back, so then it must stay.
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if sys.version_info < (3, 13) and is_function and frame.f_trace is None:
        snapshot.clear()
    return names


def nested_classes(cls: type) -> dict[str, Any]:
    return {cls.__name__: cls} | {
        name: value
        for base in reversed(cls.__mro__)
        for name, value in vars(base).items()
        if isinstance(value, type) and value.__name__ == name
    }


def is_alias(value: object) -> bool:
    return type(value).__name__ == "TypeAliasType"  # typing's, or its backport
