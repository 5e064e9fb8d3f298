"""Checks a request body against a vendor SDK's TypedDict, more strictly than pydantic would.

Unknown fields fail at any depth, `Iterable[...]` is read to its end, and nothing is coerced.
"""

import functools
import types
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict


def validate(sdk_type, body):
    """Raise `AssertionError`, naming the field, unless the decoded JSON `body` is an `sdk_type`."""
    problems = _problems(sdk_type, body, "body")
    assert not problems, "\n".join(problems)


@functools.cache
def _fields(typed_dict):
    hints = get_type_hints(typed_dict, include_extras=True)
    # With postponed annotations, `__required_keys__` does not see `Required[...]`.
    required = {
        name
        for name, hint in hints.items()
        if _is_marked(hint, Required)
        or (name in typed_dict.__required_keys__ and not _is_marked(hint, NotRequired))
    }
    return hints, required


def _is_marked(hint, mark):
    return get_origin(get_args(hint)[0] if get_origin(hint) is Annotated else hint) is mark


def _problems(hint, value, path):
    origin, args = get_origin(hint), get_args(hint)
    wrong = [f"{path}: {value!r:.80} is not {hint!r:.120}"]
    if hint in (Any, object):
        return []
    if origin in (Annotated, Required, NotRequired):
        return _problems(args[0], value, path)
    if hasattr(hint, "__value__"):  # a TypeAliasType
        return _problems(hint.__value__, value, path)
    if origin in (Union, types.UnionType):
        found = [_problems(option, value, path) for option in args]
        return min(found, key=lambda problems: _distance(problems, path))
    if origin is Literal:
        return [] if any(type(value) is type(arg) and value == arg for arg in args) else wrong
    if is_typeddict(hint):
        return _dict_problems(hint, value, path) if isinstance(value, dict) else wrong
    if origin is None:
        return [] if type(value) is hint or (hint is float and type(value) is int) else wrong
    if origin in (dict, Mapping) and isinstance(value, dict):
        return [p for key, item in value.items() for p in _problems(args[1], item, f"{path}.{key}")]
    is_list = origin in (list, Iterable) or "Sequence" in origin.__name__
    if is_list and isinstance(value, list):
        return [p for i, item in enumerate(value) for p in _problems(args[0], item, f"{path}[{i}]")]
    return wrong


def _distance(problems, path):
    """Ranks a union's options, so that the report is about the one that was meant."""
    return any(p.startswith((f"{path}:", f"{path}.type:")) for p in problems), len(problems)


def _dict_problems(typed_dict, value, path):
    hints, required = _fields(typed_dict)
    is_tagged = "type" in value and "type" in hints
    if is_tagged and (problems := _problems(hints["type"], value["type"], f"{path}.type")):
        return problems  # another option of a union
    problems = [f"{path}.{name}: missing" for name in sorted(required - value.keys())]
    for name, item in value.items():
        if name in hints:
            problems += _problems(hints[name], item, f"{path}.{name}")
        else:
            problems.append(f"{path}.{name}: unknown to {typed_dict.__name__}")
    return problems
