"""The members of attrs classes, dataclasses, TypedDicts, named tuples and msgspec Structs."""

import dataclasses
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, NotRequired, Required, get_origin

import attrs
import msgspec
from typing_extensions import is_typeddict

from .hints import names_seen_by, resolve_annotation
from .shapes import Field, Shape

NO_DEFAULT: Any = inspect.Parameter.empty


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
