"""Reading annotations: the names that they use, and the members of a record.

A record is an attrs class, a dataclass, a TypedDict, a named tuple or a msgspec Struct.
"""

import dataclasses
import inspect
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Final, Literal, NamedTuple, NotRequired, Required, get_origin

import attrs
import msgspec
from typing_extensions import ReadOnly, get_type_hints, is_typeddict

from .._values.errors import ToolDefinitionError
from .shapes import Field, Shape

NO_DEFAULT: Any = inspect.Parameter.empty
QUALIFIERS = (Required, NotRequired, Final, ReadOnly)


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


def target_of(alias: Any) -> Any:
    return resolve_annotation(alias.__value__, names_seen_by(alias) | {alias.__name__: alias})


class Member(NamedTuple):
    """`key` is its name in JSON; `keyword` is its name in the constructor, if it has one."""

    key: str
    keyword: str | None
    annotation: Any
    required: bool
    default: Any = NO_DEFAULT


def is_record(cls: type) -> bool:
    return (
        attrs.has(cls)
        or dataclasses.is_dataclass(cls)
        or is_typeddict(cls)
        or issubclass(cls, msgspec.Struct)
        or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    )


def parts_of(value: Any) -> Mapping[Any, Any] | None:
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


def taking_own_json(cls: Any, shape: Shape, members: Mapping[str, Field]) -> Shape:
    """Also takes what msgspec writes in a result: named tuples as arrays, and no aliases."""
    keys = list(shape.schema["properties"])
    fields = attrs.fields(cls) if attrs.has(cls) else ()
    aliases = {f.name: f.alias for f in fields if f.name not in keys and f.alias in keys}
    aliases |= {name: f.aliases[0] for name, f in members.items() if name not in keys}
    is_tuple = issubclass(cls, tuple)

    def convert(value: Any, coerce: bool) -> Any:
        if coerce and is_tuple and isinstance(value, list) and len(value) == len(keys):
            value = dict(zip(keys, value, strict=True))
        elif coerce and isinstance(value, dict):
            renamed = {aliases.get(key, key): each for key, each in value.items()}
            value = renamed if len(renamed) == len(value) else value
        return shape.convert(value, coerce)

    return attrs.evolve(shape, convert=convert) if aliases or is_tuple else shape


def _annotation(cls: type, name: str, fallback: Any = None) -> Any:
    for base in cls.__mro__:
        if name in (annotations := inspect.get_annotations(base)):
            annotation = annotations[name]
            # A TypedDict copies the annotations of its bases, which may be in other modules.
            module = sys.modules.get(getattr(annotation, "__forward_module__", None) or "")
            names = (vars(module) if module else {}) | names_seen_by(base)
            annotation = resolve_annotation(
                getattr(annotation, "__forward_arg__", annotation), names
            )
            return annotation.type if isinstance(annotation, dataclasses.InitVar) else annotation
    return fallback or Any


def members_of(cls: Any) -> Iterator[Member]:
    if is_typeddict(cls):
        for name in cls.__annotations__:
            annotation = _annotation(cls, name)
            # __required_keys__ cannot see these markers in postponed annotations.
            marker: object = get_origin(annotation)
            by_class = marker is not NotRequired and name in cls.__required_keys__
            yield Member(name, name, annotation, marker is Required or by_class)
    elif issubclass(cls, msgspec.Struct):
        config = cls.__struct_config__
        if config.tag_field:
            yield Member(config.tag_field, None, Literal[config.tag], True)
        for field in msgspec.structs.fields(cls):
            default = NO_DEFAULT if field.default is msgspec.NODEFAULT else field.default
            yield Member(field.encode_name, field.name, field.type, field.required, default)
    else:
        aliased = {field.alias: field for field in attrs.fields(cls)} if attrs.has(cls) else {}
        for name, parameter in inspect.signature(cls).parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            source = aliased.get(name)
            annotation = _annotation(cls, *((source.name, source.type) if source else (name,)))
            default = NO_DEFAULT if parameter.default is attrs.NOTHING else parameter.default
            yield Member(name, name, annotation, parameter.default is NO_DEFAULT, default)
