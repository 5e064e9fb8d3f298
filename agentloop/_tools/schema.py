"""From a type to its JSON Schema, and from decoded JSON to a value of that type."""

import collections
import copy
import datetime
import enum
import inspect
import math
import operator
import pathlib
import re
import sys
import types
import typing
import uuid
from collections import abc
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any, Literal, get_args, get_origin

import attrs
import msgspec
import typing_extensions

from .._values import json
from .._values.errors import ToolDefinitionError
from . import shapes
from .records import (
    NO_DEFAULT,
    QUALIFIERS,
    is_alias,
    is_record,
    members_of,
    parts_of,
    taking_own_json,
    target_of,
)
from .shapes import Field, MismatchError, Schema, Shape, compile_pattern, is_multiple
from .unions import Union


def _formatted(kind: type, name: str, expects: str) -> Shape:
    return shapes.scalar(kind, {"type": "string", "format": name}, expects)


_SCALARS: dict[Any, Shape] = {
    Any: shapes.ANY,
    object: shapes.ANY,
    type(None): shapes.scalar(type(None), {"type": "null"}, "null"),
    str: shapes.scalar(str, {"type": "string"}, "a string"),
    int: shapes.scalar(int, {"type": "integer"}, "an integer"),
    float: shapes.scalar(float, {"type": "number"}, "a number"),
    bool: shapes.scalar(bool, {"type": "boolean"}, "true or false"),
    bytes: shapes.scalar(bytes, {"type": "string", "contentEncoding": "base64"}, "base64 text"),
    datetime.date: _formatted(datetime.date, "date", 'a date such as "2025-01-31"'),
    datetime.time: _formatted(datetime.time, "time", 'a time such as "09:30:00"'),
    datetime.datetime: _formatted(
        datetime.datetime, "date-time", 'a date and time such as "2025-01-31T09:30:00Z"'
    ),
    datetime.timedelta: _formatted(datetime.timedelta, "duration", 'a duration such as "PT90M"'),
    uuid.UUID: _formatted(uuid.UUID, "uuid", "a UUID"),
    Decimal: _formatted(Decimal, "decimal", 'a decimal number such as "19.99"'),
}
# A number with a point or an exponent, unless it starts a string.
_FRACTION = re.compile(r'(?<![\w."-])(-?(\d+\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d+)?)', re.ASCII)
_AS_ZEROS = bytes.maketrans(b"123456789.E", b"0000000000e")
_TRIO_PATH = ("trio", "Path")
_ARRAYS: dict[Any, Any] = {
    **dict.fromkeys([list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable], list),
    **dict.fromkeys([set, abc.Set, abc.MutableSet], set),
    **{kind: kind for kind in (frozenset, tuple, collections.deque)},
}
_MAPPINGS: dict[Any, Any] = {
    **dict.fromkeys([dict, abc.Mapping, abc.MutableMapping], dict),
    collections.OrderedDict: collections.OrderedDict,
}


def _unsupported(annotation: object, why: str = "has no JSON form") -> ToolDefinitionError:
    return ToolDefinitionError(
        f"{inspect.formatannotation(annotation)} {why}.",
        next_action="Use a scalar, container, enum, dataclass, attrs class, TypedDict or "
        "pydantic model. Pass what the model should not choose through ToolContext.deps "
        "or functools.partial.",
    )


def located(where: str, error: ToolDefinitionError) -> ToolDefinitionError:
    return ToolDefinitionError(f"{where}: {error.message}", next_action=error.next_action)


def _substitute(annotation: Any, bound: dict[Any, Any]) -> Any:
    if isinstance(annotation, typing.TypeVar):
        return bound.get(annotation, annotation)
    if bound and get_origin(annotation) and (free := getattr(annotation, "__parameters__", ())):
        return annotation[tuple(bound.get(each, each) for each in free)]
    return annotation


class Compiler:
    """Makes shapes that share one `$defs`, which holds only the recursive types."""

    def __init__(self) -> None:
        self._definitions: dict[str, Schema] = {}
        self._open: list[Any] = []
        self._keys: dict[Any, str] = {}
        self._recursive: dict[Any, Shape] = {}
        self._unions: list[Union] = []
        self.tags: dict[Any, dict[str, str]] = {}

    def root_schema(self, shape: Shape) -> Schema:
        """The self-contained schema, sharing nothing with any other."""
        while self._unions:
            self.tags |= self._unions.pop().add_tags(self._definitions)
        definitions = {"$defs": self._definitions} if self._definitions else {}
        schema: Schema = json.plain_copy(shape.schema | definitions)
        return schema

    def field(self, annotation: Any, required: bool, default: Any, description: str = "") -> Field:
        """A parameter or member. A description in the annotation wins over `description`."""
        metadata, fill = [description], None
        while get_origin(annotation) in (Annotated, *QUALIFIERS):
            annotation, *inner = get_args(annotation)
            metadata[1:1] = inner
        if _is_pydantic_field(default):
            metadata.append(default)
            required, default = True, NO_DEFAULT
        for info in metadata:
            if required and _is_pydantic_field(info):
                required, default, fill = _pydantic_default(info)
        shape = self._constrained(annotation, tuple(metadata))
        if default is not NO_DEFAULT and default is not None:
            with suppress(TypeError):  # a sentinel is not the model's business
                plain = json.plain_copy(default)
                if isinstance(plain, str | int | float | list):
                    shape = attrs.evolve(shape, schema=shape.schema | {"default": plain})
        return Field(_described(shape, metadata), required, fill, _aliases_in(metadata))

    def shape(self, annotation: Any, metadata: tuple[Any, ...] = ()) -> Shape:
        return _described(self._constrained(annotation, metadata), metadata)

    def _constrained(self, annotation: Any, metadata: tuple[Any, ...]) -> Shape:
        origin: Any = get_origin(annotation)
        arguments = get_args(annotation)
        if origin is Annotated:
            return _described(
                self._constrained(arguments[0], arguments[1:] + metadata), arguments[1:]
            )
        if origin in QUALIFIERS:
            return self._constrained(arguments[0], metadata)
        if isinstance(annotation, typing.NewType):
            return self._constrained(annotation.__supertype__, metadata)
        if (is_needed := _needs_pydantic(metadata)) or _is_discriminated(metadata):
            whole: Any = Annotated[annotation, *_for_pydantic(metadata)]
            try:
                return self._by_pydantic(whole)
            except ToolDefinitionError:
                if is_needed:  # or else it is a union of records that only we can read
                    raise
        if origin in (typing.Union, types.UnionType):
            self._unions.append(union := Union([self._member(a, metadata) for a in arguments]))
            return union.shape
        return _with_rules(self._bare(annotation, origin or annotation, arguments), metadata)

    def _member(self, annotation: Any, metadata: tuple[Any, ...]) -> Shape:
        shape = self._constrained(annotation, () if annotation is type(None) else metadata)
        bare = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
        held = next((each for each in reversed(get_args(bare)) if each is not ...), None)
        held = get_args(held)[0] if get_origin(held) is Annotated else held
        return attrs.evolve(shape, source=get_origin(bare) or bare, held=get_origin(held) or held)

    def _bare(self, annotation: Any, kind: Any, arguments: tuple[Any, ...]) -> Shape:
        if kind is None or kind is typing.LiteralString:
            return _SCALARS[str if kind else type(None)]
        if isinstance(kind, typing.TypeVar):
            options = kind.__constraints__ or (kind.__bound__ or Any,)
            return self.shape(typing.Union[options])  # noqa: UP007
        if kind is Literal or kind is typing_extensions.Literal:
            return _choice(annotation, arguments)
        if is_alias(kind):
            bound = dict(zip(kind.__type_params__, arguments, strict=False))
            target = target_of(kind)
            return self._named(annotation, lambda: self.shape(_substitute(target, bound)))
        if not isinstance(kind, type):
            raise _unsupported(annotation)
        if kind in _SCALARS:
            return _SCALARS[kind]
        if kind is tuple and hasattr(annotation, "__args__") and ... not in arguments:
            return shapes.fixed_tuple([self.shape(each) for each in arguments])
        if build := _ARRAYS.get(kind):
            item = self.shape(arguments[0] if arguments else Any)
            unique = build in (set, frozenset)
            if unique and arguments and (get_origin(arguments[0]) or arguments[0]).__hash__ is None:
                raise _unsupported(annotation, "has items that cannot be hashed")
            return shapes.array(item, build, unique=unique)
        if build := _MAPPINGS.get(kind):
            key, item = [self.shape(each) for each in arguments or (Any, Any)]
            for option in key.schema.get("anyOf", [key.schema]):
                if option.get("type", "string") not in ("string", "integer"):
                    raise _unsupported(annotation, "has keys that are not strings or integers")
            return shapes.mapping(key, item, build)
        if issubclass(kind, enum.Enum):
            return _choice(annotation, tuple(kind))
        if issubclass(kind, pathlib.PurePath) or (kind.__module__, kind.__name__) == _TRIO_PATH:
            return _path(kind)
        if hasattr(kind, "__get_pydantic_core_schema__") or hasattr(kind, "__pydantic_validator__"):
            return self._by_pydantic(annotation)
        if is_record(kind) and kind.__module__.partition(".")[0] != "trio":  # a lock is not data
            return self._named(annotation, lambda: self._record(kind, arguments))
        raise _unsupported(annotation)

    def _by_pydantic(self, annotation: Any) -> Shape:
        from .pydantic_types import pydantic_shape  # its user has imported pydantic by now

        return pydantic_shape(annotation, self._definitions, self.tags)

    def _named(self, annotation: Any, make: Callable[[], Shape]) -> Shape:
        recursive = self._recursive
        if annotation in self._open or annotation in recursive:
            if annotation not in self._keys:
                self._keys[annotation] = shapes.free_name(annotation.__name__, self._definitions)
            return shapes.reference(self._keys[annotation], lambda: recursive[annotation])
        self._open.append(annotation)
        shape = make()
        self._open.pop()
        if annotation in self._keys:
            recursive[annotation] = shape
            self._definitions[self._keys[annotation]] = shape.schema
        return shape

    def _record(self, cls: Any, arguments: tuple[Any, ...]) -> Shape:
        bound = dict(zip(getattr(cls, "__parameters__", ()), arguments, strict=False))
        fields, keywords, where = {}, {}, cls.__name__
        try:
            for member in members_of(cls):
                where = f"{cls.__name__}.{member.key}"
                annotation = _substitute(member.annotation, bound)
                fields[member.key] = self.field(annotation, member.required, member.default)
                keywords[member.key], where = member.keyword, cls.__name__
        except ToolDefinitionError as error:
            raise located(where, error) from None

        def build(members: dict[str, Any]) -> Any:
            return cls(**{name: v for key, v in members.items() if (name := keywords[key])})

        shape = taking_own_json(cls, shapes.record(fields, build), fields)
        doc = inspect.cleandoc(vars(cls).get("__doc__") or "")
        is_generated = doc.startswith(f"{cls.__name__}(") or doc == cls.__name__
        return shape if is_generated else _described(shape, [doc])


def _pydantic_default(info: Any) -> tuple[bool, Any, Callable[[], Any] | None]:
    if info.is_required():
        return True, NO_DEFAULT, None
    shown = NO_DEFAULT if info.default_factory else info.default
    return False, shown, lambda: info.get_default(call_default_factory=True)


def _choice(annotation: Any, options: tuple[Any, ...]) -> Shape:
    pairs = [(each.value if isinstance(each, enum.Enum) else each, each) for each in options]
    if not pairs or any(type(v) not in (str, int, float, bool, type(None)) for v, _ in pairs):
        raise _unsupported(annotation, "needs values that are strings, numbers or booleans")
    return shapes.choice(pairs)


def _path(kind: type) -> Shape:
    text = _SCALARS[str]
    return Shape(text.schema, lambda value, coerce: kind(text.convert(value, coerce)), "a path")


@attrs.frozen(eq=False)
class TypeSchema:
    """A type's self-contained JSON Schema, and the way from JSON that fits it to a value."""

    schema: Schema
    _shape: Shape
    tags: abc.Mapping[Any, dict[str, str]] = attrs.field(factory=dict)

    def convert(self, value: object, text: str = "", *, is_verbatim: bool = True) -> Any:
        """Validate and convert JSON that was decoded from `text`, or raise `MismatchError`.

        Unless `is_verbatim`, a provider may have made floats of the numbers in `text` already.
        """
        try:
            converted = self._shape.convert(value, True)
            if rounded := _rounded_numbers(text, is_verbatim):
                _refuse_rounded(converted, rounded, ())
        except RecursionError:
            raise MismatchError.saying("nested too deeply; send something flatter") from None
        return converted


def _rounded_numbers(text: str, is_verbatim: bool) -> set[Decimal]:
    """What a float makes of each number in `text` that it is too short for."""
    outline = text.encode(errors="ignore").translate(_AS_ZEROS)  # far quicker than the pattern
    if outline.find(b"0" * 16) < 0 and outline.find(b"0e-000") < 0:  # `in` is slow on bytes
        return set()
    rounded = set()
    for number, digits in _FRACTION.findall(text):
        kept, count = Decimal(repr(float(number))), len(digits.replace(".", "").strip("0"))
        is_exact = kept == Decimal(number) if kept.is_finite() and kept else not count
        if not is_exact or (count > sys.float_info.dig and not is_verbatim):
            rounded.add(kept)
    return rounded


def _refuse_rounded(value: Any, rounded: set[Decimal], path: shapes.Path) -> None:
    if isinstance(value, Decimal) and value.is_finite() and value in rounded:
        raise MismatchError([(path, "has too many digits for a JSON number; send it as a string")])
    for key, each in (parts_of(list(value) if isinstance(value, abc.Set) else value) or {}).items():
        _refuse_rounded(each, rounded, (*path, key if isinstance(key, int) else str(key)))


def schema_for(annotation: Any) -> TypeSchema:
    """Raises `ToolDefinitionError` for a type that has no JSON form."""
    compiler = Compiler()
    shape = compiler.shape(annotation)
    return TypeSchema(compiler.root_schema(shape), shape, compiler.tags)


# What `Annotated` says of a value: msgspec.Meta, annotated_types, pydantic's Field, or text.
_BOUNDS: dict[str, tuple[str, str, Callable[[Any, Any], Any]]] = {
    "gt": ("exclusiveMinimum", "above", operator.gt),
    "ge": ("minimum", "at least", operator.ge),
    "lt": ("exclusiveMaximum", "below", operator.lt),
    "le": ("maximum", "at most", operator.le),
    "multiple_of": ("multipleOf", "a multiple of", is_multiple),
}
_RULES = {
    **_BOUNDS,
    "min_length": ("min", "of length at least", lambda value, size: len(value) >= size),
    "max_length": ("max", "of length at most", lambda value, size: len(value) <= size),
    "pattern": ("pattern", "matching", lambda value, pattern: pattern.search(str(value))),
    "tz": ("", "with a time zone:", lambda value, wanted: (value.tzinfo is not None) == wanted),
    "func": ("", "passing", lambda value, predicate: predicate(value)),
}
_SIZED = {"string": "Length", "array": "Items", "object": "Properties"}


def _is_pydantic_field(value: object) -> bool:
    fields = sys.modules.get("pydantic.fields")
    return fields is not None and isinstance(value, fields.FieldInfo)


def _flatten(metadata: Iterable[Any]) -> Iterator[Any]:
    for item in metadata:
        if getattr(item, "__is_annotated_types_grouped_metadata__", False):
            yield from _flatten(item)
        else:
            yield item
            if _is_pydantic_field(item):
                yield from _flatten(item.metadata)


def _package(item: object) -> str:
    return type(item).__module__.partition(".")[0]


def _needs_pydantic(metadata: Iterable[Any]) -> bool:
    """Whether there is a validator or setting that only pydantic can apply."""
    return any(
        hasattr(item, "__get_pydantic_core_schema__")
        or (
            _package(item) == "pydantic"
            and not _is_pydantic_field(item)
            and any(
                name not in _RULES and value is not None
                for name, value in getattr(item, "__dict__", {}).items()
            )
        )
        for item in _flatten(metadata)
    )


def _is_discriminated(metadata: Iterable[Any]) -> bool:
    return any(_is_pydantic_field(item) and item.discriminator for item in metadata)


def _for_pydantic(metadata: Iterable[Any]) -> Iterator[Any]:
    """Without a `Field`'s alias, default and notes, which the compiler applies itself."""
    for item in metadata:
        if not _is_pydantic_field(item):
            yield item
            continue
        if item.discriminator:
            yield sys.modules["pydantic.fields"].Field(discriminator=item.discriminator)
        yield from item.metadata


def _aliases_in(metadata: Iterable[Any]) -> tuple[str, ...]:
    """The keys that a `Field` wants its value under, in place of its name."""
    aliases: tuple[str, ...] = ()
    for item in metadata:
        if _is_pydantic_field(item) and (alias := item.validation_alias or item.alias):
            aliases = tuple(getattr(alias, "choices", [alias]))
    if not all(isinstance(each, str) for each in aliases):
        raise ToolDefinitionError(
            "an AliasPath has no JSON Schema.", next_action="Use a string as the alias."
        )
    return aliases


def _described(shape: Shape, metadata: Iterable[Any]) -> Shape:
    schema: Schema = dict(shape.schema)
    for item in _flatten(metadata):
        if isinstance(item, msgspec.Meta) or _is_pydantic_field(item):
            schema |= {key: v for key in ("description", "examples") if (v := getattr(item, key))}
            extra = item.json_schema_extra if _is_pydantic_field(item) else item.extra_json_schema
            if callable(extra):
                extra(schema := copy.deepcopy(schema))
            else:
                schema |= extra or {}
        elif isinstance(text := getattr(item, "documentation", item), str) and text:
            schema["description"] = text
    return shape if schema == shape.schema else attrs.evolve(shape, schema=schema)


def _with_rules(shape: Shape, metadata: Iterable[Any]) -> Shape:
    for item in _flatten(metadata):
        if _package(item) in ("msgspec", "annotated_types", "pydantic"):
            for name in _RULES:
                if (bound := getattr(item, name, None)) is not None:
                    shape = _with_rule(shape, name, bound)
    return shape


def _with_rule(shape: Shape, name: str, bound: Any) -> Shape:
    keyword, words, holds = _RULES[name]
    kind, is_formatted = shape.schema.get("type"), "format" in shape.schema
    if name == "tz":
        bound = bool(bound)
    stated = getattr(bound, "pattern", None) or getattr(bound, "__name__", bound)
    if name in _BOUNDS:
        fits = kind in ("integer", "number") or is_formatted
        keyword = "" if is_formatted else keyword  # JSON Schema cannot bound a date
        stated = float(stated) if isinstance(stated, Decimal) else stated
        if isinstance(bound, float | Decimal):  # or Decimal("0.1") would be below 0.1
            bound = float(bound) if kind == "number" else Decimal(str(bound))
    elif name.endswith("_length"):
        fits = kind in _SIZED and not is_formatted
        keyword += _SIZED.get(str(kind), "")
    else:
        fits = kind == "string" or name == "func"
    if not fits:
        raise ToolDefinitionError(
            f"the constraint {name} does not apply to {shape.expects}.",
            next_action="Remove the constraint, or change the type.",
        )
    if name == "pattern":
        try:
            bound = compile_pattern(bound)
        except re.error as error:
            raise ToolDefinitionError(
                f"its pattern is not valid ({error}).", next_action="Correct the pattern."
            ) from None
    expects = f"{shape.expects}, {words} {stated}"

    def convert(value: Any, coerce: bool) -> Any:
        converted = shape.convert(value, coerce)
        try:
            if holds(converted, bound):
                return converted
        except (TypeError, ValueError, ArithmeticError):  # a naive time against an aware bound
            pass
        raise MismatchError.expected(expects, value)

    schema = shape.schema
    if keyword in schema and schema[keyword] != stated:
        schema = schema | {"allOf": [*schema.get("allOf", ()), {keyword: stated}]}
    elif keyword and stated not in (math.inf, -math.inf):
        schema = schema | {keyword: stated}
    return Shape(schema, convert, expects)
