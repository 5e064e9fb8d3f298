"""Comparing Python values with types and with each other, where their JSON would not tell."""

import dataclasses
import enum
import math
import types
import typing
from collections import deque
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

import attrs
import msgspec
import typing_extensions

from .records import is_alias, is_record, members_of, names_seen_by, resolve_annotation

_WRAPPERS = (typing.Required, typing.NotRequired, typing.Final, typing_extensions.ReadOnly)


def is_plain(value: Any) -> bool:
    """Whether it is made of JSON's own types."""
    if type(value) is dict:
        return all(type(key) is str and is_plain(each) for key, each in value.items())
    if type(value) is list:
        return all(map(is_plain, value))
    if type(value) is float:
        return math.isfinite(value)
    return type(value) in (str, int, bool, types.NoneType)


def is_instance(value: Any, annotation: Any, *, meets_constraints: bool) -> bool:
    """Whether it needs no conversion. As in pydantic, a record's fields are its class's affair."""

    def fits(value: Any, annotation: Any) -> bool:
        kind, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if kind is Annotated:
            return (meets_constraints or _is_record(value)) and fits(value, arguments[0])
        if kind in (typing.Union, types.UnionType, *_WRAPPERS):
            return any(fits(value, each) for each in arguments)
        if kind in (Literal, typing_extensions.Literal):
            return any(type(each) is type(value) and each == value for each in arguments)
        if isinstance(kind, typing.NewType):
            return fits(value, kind.__supertype__)
        if is_alias(kind):
            names = names_seen_by(kind) | {kind.__name__: kind}
            target = resolve_annotation(kind.__value__, names)
            return fits(value, target[arguments] if arguments and get_origin(target) else target)
        if kind is Any or not isinstance(kind, type):
            return kind is Any or (kind is None and value is None)
        if typing_extensions.is_typeddict(kind):
            members = {each.key: each for each in members_of(kind)}
            return (
                isinstance(value, dict)
                and all(key in value for key, each in members.items() if each.required)
                and all(k in members and fits(v, members[k].annotation) for k, v in value.items())
            )
        if kind in (str, int, float):  # not a bool for an int, nor an enum for its value
            return type(value) is kind
        if not isinstance(value, kind):
            return False
        if not arguments or _is_record(value) or not isinstance(value, Collection):
            return True
        if isinstance(value, Mapping) and len(arguments) == 2:
            return all(fits(k, arguments[0]) and fits(v, arguments[1]) for k, v in value.items())
        if kind is tuple and ... not in arguments:
            return len(value) == len(arguments) and all(map(fits, value, arguments))
        return not isinstance(value, str) and all(fits(each, arguments[0]) for each in value)

    return fits(value, annotation)


def _is_record(value: object) -> bool:
    return is_record(type(value)) or hasattr(value, "__pydantic_fields_set__")


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """What it holds, with the fields that its `==` or its JSON may leave out."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if hasattr(value, "__pydantic_fields_set__"):
        names, more = type(value).model_fields, value.__pydantic_extra__ or {}
        more = more | (value.__pydantic_private__ or {})
        return {name: getattr(value, name, None) for name in names} | more
    if attrs.has(type(value)):
        names = [each.name for each in attrs.fields(type(value))]
    elif dataclasses.is_dataclass(value):
        names = [each.name for each in dataclasses.fields(value)]
    elif isinstance(value, msgspec.Struct):
        names = value.__struct_fields__
    else:
        return None
    return {name: getattr(value, name, None) for name in names}


def is_same(one: Any, other: Any) -> bool:
    """Equal, and of the same classes throughout."""
    # To pydantic, `Page[int]` is another class than the `Page` that a tool is apt to build.
    origin = getattr(type(other), "__pydantic_generic_metadata__", {}).get("origin")
    are_alike = type(one) in (type(other), origin) or {type(one), type(other)} == {int, float}
    if not are_alike and not (isinstance(one, dict) and isinstance(other, dict)):
        return False
    ours, theirs = _parts(one), _parts(other)
    if ours is None or theirs is None:
        return (one == other) is True
    return ours.keys() == theirs.keys() and all(is_same(ours[key], theirs[key]) for key in ours)


def is_altered(given: Any, converted: Any) -> bool:
    """Whether converting `given` changed a record, enum or secret inside it."""
    if hasattr(given, "get_secret_value") or any(
        test(given) and test(converted) for test in (_is_record, lambda x: isinstance(x, enum.Enum))
    ):
        return not is_same(given, converted)
    if isinstance(given, float) and not math.isfinite(given):  # its JSON is null
        return True
    ours, theirs = _parts(given) or {}, _parts(converted) or {}
    if isinstance(given, set | frozenset):
        ours = dict(enumerate(given))  # the order in which its JSON has them
    return any(is_altered(each, theirs.get(key)) for key, each in ours.items())
