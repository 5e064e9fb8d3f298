"""What `Annotated` says about a value: msgspec.Meta, annotated_types, pydantic's Field, text."""

import copy
import functools
import math
import operator
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any

import attrs
import msgspec

from .._values.errors import ToolDefinitionError
from .shapes import MismatchError, Schema, Shape


def is_multiple(value: Any, step: Any) -> bool:
    if isinstance(value, Decimal) and abs(value.adjusted()) > 1000:  # too slow to expand
        return False
    from fractions import Fraction  # slow to import

    return Fraction(str(value)) % Fraction(str(step)) == 0


@functools.lru_cache(maxsize=512)
def compile_pattern(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    """With `$` as in JSON Schema. Python's also matches before a last line break."""
    given = re.compile(pattern)
    if given.flags & re.MULTILINE:
        return given
    token = r"(?s)\\.|\[\^?\]?(?:\\.|[^]\\])*\]|\$"  # an escape, a class, or the anchor
    strict = re.sub(token, lambda found: r"\Z" if found[0] == "$" else found[0], given.pattern)
    return re.compile(strict, given.flags)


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


def is_pydantic_field(value: object) -> bool:
    fields = sys.modules.get("pydantic.fields")
    return fields is not None and isinstance(value, fields.FieldInfo)


def _flatten(metadata: Iterable[Any]) -> Iterator[Any]:
    for item in metadata:
        if getattr(item, "__is_annotated_types_grouped_metadata__", False):
            yield from _flatten(item)
        else:
            yield item
            if is_pydantic_field(item):
                yield from _flatten(item.metadata)


def _package(item: object) -> str:
    return type(item).__module__.partition(".")[0]


def needs_pydantic(metadata: Iterable[Any]) -> bool:
    """Whether there is a validator or setting that only pydantic can apply."""
    return any(
        hasattr(item, "__get_pydantic_core_schema__")
        or (
            _package(item) == "pydantic"
            and not is_pydantic_field(item)
            and any(
                name not in _RULES and value is not None
                for name, value in getattr(item, "__dict__", {}).items()
            )
        )
        for item in _flatten(metadata)
    )


def is_discriminated(metadata: Iterable[Any]) -> bool:
    return any(is_pydantic_field(item) and item.discriminator for item in metadata)


def for_pydantic(metadata: Iterable[Any]) -> Iterator[Any]:
    """Without a `Field`'s alias, default and notes, which the compiler applies itself."""
    for item in metadata:
        if not is_pydantic_field(item):
            yield item
            continue
        if item.discriminator:
            yield sys.modules["pydantic.fields"].Field(discriminator=item.discriminator)
        yield from item.metadata


def aliases_in(metadata: Iterable[Any]) -> tuple[str, ...]:
    """The keys that a `Field` wants its value under, in place of its name."""
    aliases: tuple[str, ...] = ()
    for item in metadata:
        if is_pydantic_field(item) and (alias := item.validation_alias or item.alias):
            aliases = tuple(getattr(alias, "choices", [alias]))
    if not all(isinstance(each, str) for each in aliases):
        raise ToolDefinitionError(
            "an AliasPath has no JSON Schema.", next_action="Use a string as the alias."
        )
    return aliases


def described(shape: Shape, metadata: Iterable[Any]) -> Shape:
    schema: Schema = dict(shape.schema)
    for item in _flatten(metadata):
        if isinstance(item, msgspec.Meta) or is_pydantic_field(item):
            schema |= {key: v for key in ("description", "examples") if (v := getattr(item, key))}
            extra = item.json_schema_extra if is_pydantic_field(item) else item.extra_json_schema
            if callable(extra):
                extra(schema := copy.deepcopy(schema))
            else:
                schema |= extra or {}
        elif isinstance(text := getattr(item, "documentation", item), str) and text:
            schema["description"] = text
    return shape if schema == shape.schema else attrs.evolve(shape, schema=schema)


def constrained(shape: Shape, metadata: Iterable[Any]) -> Shape:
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
