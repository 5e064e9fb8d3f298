"""Shapes: a JSON Schema together with the converter that enforces it.

A converter takes decoded JSON and `coerce`. Without `coerce` it accepts what the schema does;
with it, also a value of another JSON type that has one reading, such as "3" for an integer.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime, time
from decimal import Decimal
from typing import Any, Self, TypeAlias

import attrs
import msgspec

from .._values import json
from .._values.errors import ToolDefinitionError

Schema: TypeAlias = dict[str, Any]
Path: TypeAlias = tuple[str | int, ...]

MAX_PROBLEMS = 8
_INTEGER = re.compile(r"\s*(-?\d+)(?:\.0+)?\s*")
_MINUTES = re.compile(r"(?:^|[Tt ])\d\d:\d\d(?!:)")


def clip(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def show(value: object, length: int = 60) -> str:
    return clip(json.dumps(value).decode(), length)


class MismatchError(ValueError):
    """A value does not fit its type. The text is for the model, and is bounded in length."""

    def __init__(self, problems: Sequence[tuple[Path, str]]) -> None:
        self.problems = problems[:MAX_PROBLEMS]

    @classmethod
    def saying(cls, problem: str) -> Self:
        return cls([((), problem)])

    @classmethod
    def expected(cls, what: str, value: object) -> Self:
        return cls.saying(f"expected {what}, got {show(value)}")

    def under(self, key: str | int) -> list[tuple[Path, str]]:
        return [((key, *path), problem) for path, problem in self.problems]

    def __str__(self) -> str:
        return "\n".join(
            f"- {_format_path(path)}: {clip(problem, 400)}" for path, problem in self.problems
        )


def _format_path(path: Path) -> str:
    steps = [f"[{key}]" if isinstance(key, int) else f".{clip(key, 60)}" for key in path]
    return clip("".join(steps).removeprefix("."), 150) or "value"


@attrs.frozen
class Shape:
    """One type's JSON Schema, and the converter that enforces it.

    Attributes:
        expects: Finishes the sentence "expected ...".
        source: The class that it was made from, as a member of a union.
        held: The class of its items or values, if that member is a container.
        options: A union's members.
    """

    schema: Schema
    convert: Callable[[Any, bool], Any]
    expects: str
    source: Any = None
    held: Any = None
    options: "tuple[Shape, ...]" = ()


ANY = Shape({}, lambda value, coerce: value, "any JSON value")


def reread(value: object) -> Any:
    """The value that a string spells as JSON; anything else as it is."""
    # Only a short string. The cap on a reply counts its JSON values, but not those inside strings.
    if isinstance(value, str) and len(value) <= 256 * 2**10:
        with suppress(ValueError, TypeError):
            decoded = json.plain_copy(json.loads(value))  # mends escaped surrogates
            spells_null = decoded is not None or value.strip() == "null"  # not an overflow
            if spells_null and not json.is_deeper_than(decoded, json.MAX_KEPT_DEPTH):
                return decoded
    return value


def encoded(value: object) -> bytes:
    """Decoded JSON as text again. A number such as 1e999 is refused, as it would become null."""
    data = json.dumps(value)
    if b"null" in data and json.loads(data) != value:
        raise MismatchError.saying("holds a number that is too large")
    return data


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


def _require(kind: type, expects: str, value: Any, coerce: bool) -> Any:
    if isinstance(value, kind):
        return value
    if coerce and isinstance(decoded := reread(value), kind):
        return decoded
    raise MismatchError.expected(expects, value)


def _whole(value: Any) -> Any:
    # JSON Schema counts 3.0 as an integer. A larger float may have lost digits.
    is_whole = type(value) is float and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def scalar(kind: type, schema: Schema, expects: str) -> Shape:
    def convert(value: Any, coerce: bool) -> Any:
        if type(value) is kind:
            return value
        candidate = value
        if coerce and kind is str and type(value) is int:  # not floats: 1.10 has lost its zero
            return str(value)
        if coerce and kind is int and isinstance(value, str):
            whole = _INTEGER.fullmatch(value)  # by way of a float, a long one would lose digits
            candidate = reread(whole[1]) if whole else value
        elif coerce and kind in (float, bool, type(None)):
            candidate = reread(value.lower()) if isinstance(value, str) else value
        try:
            return msgspec.convert(_whole(candidate) if kind is int else candidate, kind)
        except (ValueError, OverflowError, msgspec.ValidationError):
            if coerce and kind in (time, datetime) and isinstance(value, str):
                with suppress(ValueError, msgspec.ValidationError):  # models leave out the seconds
                    return msgspec.convert(_MINUTES.sub(r"\g<0>:00", value, count=1), kind)
            raise MismatchError.expected(expects, value) from None

    def convert_finite(value: Any, coerce: bool) -> Any:
        number = convert(value, coerce)
        if number.is_finite() if kind is Decimal else math.isfinite(number):
            return number
        raise MismatchError.saying(f"expected {expects}, which must be finite")

    return Shape(schema, convert_finite if kind in (float, Decimal) else convert, expects)


_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def choice(options: Sequence[tuple[Any, Any]]) -> Shape:
    """One of several JSON scalars, each paired with what it stands for."""
    values = [value for value, _ in options]
    kinds = {_JSON_TYPES[type(value)] for value in values}
    expects = f"one of {show(values, 300)}"
    meanings = {(type(_whole(value)), value): meaning for value, meaning in options}

    def convert(value: Any, coerce: bool) -> Any:
        readings = [value]
        if coerce:
            readings.append(str(value) if type(value) is int else reread(value))
        for reading in readings:
            with suppress(KeyError, TypeError):
                return meanings[type(_whole(reading)), reading]
        raise MismatchError.expected(expects, value)

    typed = {"type": kinds.pop()} if len(kinds) == 1 else {}
    return Shape({**typed, "enum": values}, convert, expects)


def free_name(name: str, definitions: dict[str, Schema]) -> str:
    """Reserve a key in `definitions`; two classes may share a name."""
    while name in definitions:
        name += "_"
    definitions[name] = {}
    return name


_outcomes: ContextVar[dict[object, tuple[object, Any]]] = ContextVar("agentloop.outcomes")


def reference(key: str, target: Callable[[], Shape]) -> Shape:
    """A recursive type, met again inside itself."""

    def convert(value: Any, coerce: bool) -> Any:
        # Each member of a union tries the same subtree, which would take exponential time.
        outcomes = _outcomes.get({})
        token = _outcomes.set(outcomes)
        seen = (key, id(value), coerce)
        try:
            if seen not in outcomes:  # the entry keeps `value`, so that its id is not reused
                outcomes[seen] = value, target().convert(value, coerce)
        except MismatchError as error:
            outcomes[seen] = value, MismatchError(error.problems)
        finally:
            _outcomes.reset(token)
        if isinstance(outcome := outcomes[seen][1], MismatchError):
            raise MismatchError(outcome.problems)
        return outcome

    return Shape({"$ref": f"#/$defs/{key}"}, convert, f"a {key}")


def _convert_at(key: str | int, shape: Shape, value: Any, coerce: bool) -> Any:
    try:
        return shape.convert(value, coerce)
    except MismatchError as error:
        raise MismatchError(error.under(key)) from None


def array(item: Shape, build: Callable[[list[Any]], Any], *, unique: bool = False) -> Shape:
    def convert(value: Any, coerce: bool) -> Any:
        values = _require(list, "an array", value, coerce)
        items = [_convert_at(index, item, each, coerce) for index, each in enumerate(values)]
        try:
            return build(items)
        except TypeError:  # a set of unhashable items
            raise MismatchError.expected("an array of strings or numbers", value) from None

    schema = {"type": "array", "items": item.schema, **({"uniqueItems": True} if unique else {})}
    return Shape(schema, convert, "an array")


def fixed_tuple(items: Sequence[Shape]) -> Shape:
    expects = f"an array of {len(items)} items"

    def convert(value: Any, coerce: bool) -> Any:
        values = _require(list, expects, value, coerce)
        if len(values) != len(items):
            raise MismatchError.expected(expects, value)
        return tuple([_convert_at(i, item, values[i], coerce) for i, item in enumerate(items)])

    schemas = [item.schema for item in items]
    # Providers refuse an array without "items", even beside "prefixItems".
    schema: Schema = {"type": "array", "minItems": len(items), "maxItems": len(items)}
    if all(each == schemas[0] for each in schemas):
        schema["items"] = schemas[0] if schemas else {}
    else:
        schema |= {"prefixItems": schemas, "items": {"anyOf": schemas}}
    return Shape(schema, convert, expects)


def mapping(key: Shape, item: Shape, build: Callable[[dict[Any, Any]], Any]) -> Shape:
    def convert(value: Any, coerce: bool) -> Any:
        return build(
            {
                _convert_at(name, key, name, True): _convert_at(name, item, each, coerce)
                for name, each in _require(dict, "an object", value, coerce).items()
            }
        )

    schema: Schema = {"type": "object", "additionalProperties": item.schema or True}
    if key.schema.get("type") == "integer":
        names = [str(number) for number in key.schema.get("enum", ())]
        schema["propertyNames"] = {"enum": names} if names else {"pattern": "^(0|-?[1-9][0-9]*)$"}
    elif key.schema not in ({}, {"type": "string"}):
        schema["propertyNames"] = key.schema
    return Shape(schema, convert, "an object")


@attrs.frozen
class Field:
    """A member of a record.

    Attributes:
        fill: Makes its default, when the record's owner would not.
        aliases: Its keys in JSON, if not its name. The schema shows the first.
    """

    shape: Shape
    required: bool
    fill: Callable[[], Any] | None = None
    aliases: tuple[str, ...] = ()


def record(
    fields: Mapping[str, Field],
    build: Callable[[dict[str, Any]], Any] | None = None,
    *,
    extra: Shape | None = None,
) -> Shape:
    """An object with named members. Other names are refused, unless `extra` gives their shape."""
    shown = {(field.aliases or [name])[0]: field for name, field in fields.items()}
    if len(shown) < len(fields):
        raise ToolDefinitionError(
            "two fields have the same alias or name.", next_action="Give each a key of its own."
        )
    keys = {key for name, field in fields.items() for key in field.aliases or [name]}

    def convert(value: Any, coerce: bool) -> Any:
        given = _require(dict, "an object", value, coerce)
        members: dict[str, Any] = {}
        problems: list[tuple[Path, str]] = []
        for name, field in fields.items():
            key = name
            if field.aliases:
                key = next((each for each in field.aliases if each in given), field.aliases[0])
            if key in given:
                try:
                    members[name] = field.shape.convert(given[key], coerce)
                    continue
                except MismatchError as error:
                    # Models often send null to mean "left out".
                    if field.required or not coerce or given[key] is not None:
                        problems += error.under(key)
            elif field.required:
                problems.append(((key,), f"missing; send {field.shape.expects}"))
            if field.fill:
                members[name] = field.fill()
        for name in given:
            if name in keys or len(problems) >= MAX_PROBLEMS:
                continue
            if extra is None or name in fields:
                known = f"the names are {', '.join(shown)}" if fields else "none is taken"
                problems.append(((name,), f"unknown, so leave it out; {known}"))
                continue
            try:
                members[name] = extra.convert(given[name], coerce)
            except MismatchError as error:
                problems += error.under(name)
        if problems:
            raise MismatchError(problems)
        try:
            return build(members) if build else members
        except (ValueError, TypeError) as error:  # the class's own validators
            raise MismatchError.saying(str(error.args[0] if error.args else "invalid")) from None

    schema: Schema = {
        "type": "object",
        "properties": {name: field.shape.schema for name, field in shown.items()},
    }
    if required := [name for name, field in shown.items() if field.required]:
        schema["required"] = required
    schema["additionalProperties"] = False if extra is None else extra.schema or True
    return Shape(schema, convert, "an object")
