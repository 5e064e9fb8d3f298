"""Checks arguments against a raw JSON Schema. Imports jsonschema, so it is loaded on first use."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from itertools import islice
from typing import Any

import attrs
import jsonschema
import referencing.jsonschema
from jsonschema.exceptions import ValidationError, best_match
from referencing.exceptions import Unresolvable

from .._values import json
from .._values.errors import ToolDefinitionError
from .._wire.schemas import respell
from .shapes import (
    MAX_PROBLEMS,
    MismatchError,
    Path,
    clip,
    compile_pattern,
    encoded,
    is_multiple,
    show,
)

_Errors = Iterator[ValidationError]
_NOTHING_REMOTE: Any = referencing.Registry()  # jsonschema's default fetches a `$ref`
_DIALECT = referencing.jsonschema.DRAFT202012


def checker_of(schema: Mapping[str, Any], *, is_trusted: bool) -> Callable[[dict[str, Any]], None]:
    """A function that raises `MismatchError` for arguments that do not fit.

    The schema is mended as it is for a provider, so its slips refuse nothing.
    An untrusted schema's patterns are never run, and a check against it has a bounded cost.
    """
    try:
        schema = _mended(json.plain_copy(schema), is_trusted)
    except RecursionError:
        raise _invalid("it is nested too deeply") from None
    validator = _extended(is_trusted)(schema, registry=_NOTHING_REMOTE)
    has_key_patterns = b'"patternProperties"' in json.dumps(schema)

    def check(arguments: dict[str, Any]) -> None:
        token = _run.set(_Run(5000 + 5 * len(encoded(arguments)), has_key_patterns))
        try:
            errors = list(islice(validator.iter_errors(arguments), MAX_PROBLEMS))
        except RecursionError:
            raise MismatchError.saying("nested too deeply to check") from None
        finally:
            _run.reset(token)
        if errors:
            raise MismatchError([_problem(best_match([error])) for error in errors])

    return check


def _problem(error: Any) -> tuple[Path, str]:
    # The message starts with the whole value, which could crowd out the reason.
    text = error.message.replace(repr(error.instance), show(error.instance), 1)
    return tuple(error.absolute_path), text


def _invalid(problem: str, remedy: str = "Correct the schema.") -> ToolDefinitionError:
    return ToolDefinitionError(f"its JSON Schema cannot work: {problem}.", next_action=remedy)


def _mend(part: Any, is_trusted: bool, done: dict[int, Any]) -> None:
    """Respell it and all inside it as draft 2020-12, in place."""
    if not isinstance(part, dict) or id(part) in done:
        return
    done[id(part)] = part
    part.pop("$schema", None)
    for key in ("id", "$id"):
        if str(part.get(key)).startswith("#"):
            part.setdefault("$anchor", part.pop(key)[1:])
    respell(part)
    if part.get("nullable") is True and (kind := part.get("type")):  # OpenAPI's spelling
        part["type"] = [*kind, "null"] if isinstance(kind, list) else [kind, "null"]
    for name in ("dependencies", "dependentRequired"):
        if isinstance(rules := part.pop(name, None), dict):
            part.setdefault("allOf", []).extend(
                {"dependentSchemas": {key: {"required": rule} if isinstance(rule, list) else rule}}
                for key, rule in rules.items()
            )
    for pattern in [part.get("pattern", ""), *part.get("patternProperties", ())]:
        try:
            compile_pattern(pattern if is_trusted else "")
        except re.error as error:
            problem = f"Python cannot read the pattern {show(pattern)} ({error})"
            raise _invalid(problem, "Write it as the re module would take it.") from None
    for each in _DIALECT.subresources_of(part):
        _mend(each, is_trusted, done)


def _mended(schema: dict[str, Any], is_trusted: bool) -> dict[str, Any]:
    """Mend it in place, and find the references that would fail in the middle of a call."""
    done: dict[int, Any] = {}
    seen: set[int] = set()
    references: list[tuple[dict[str, Any], str, Any]] = []

    def visit(part: Any, resolver: Any) -> None:
        if not isinstance(part, dict) or id(part) in seen:
            return
        seen.add(id(part))
        resolver = resolver.in_subresource(_DIALECT.create_resource(part))
        references.extend((part, key, resolver) for key in ("$ref", "$dynamicRef") if key in part)
        for each in _DIALECT.subresources_of(part):
            visit(each, resolver)

    def follow(part: dict[str, Any], key: str, resolver: Any) -> None:
        try:
            target = resolver.lookup(part[key])
        except (Unresolvable, ValueError, TypeError):
            if not part[key].startswith("#/"):
                raise
            target = None
        if target is None or not isinstance(target.contents, dict | bool):
            del part[key]
        elif isinstance(target.contents, dict) and id(target.contents) not in seen:
            _mend(target.contents, is_trusted, done)  # it is not in a place for schemas
            visit(target.contents, target.resolver)

    try:
        _mend(schema, is_trusted, done)
        root = _DIALECT.create_resource(schema)
        base = root.id() or ""
        visit(schema, _NOTHING_REMOTE.with_resource(base, root).crawl().resolver(base))
        for reference in references:  # which grows meanwhile
            follow(*reference)
    except (Unresolvable, ValueError, TypeError, AttributeError) as error:
        raise _invalid(
            f"a $ref leads to no part of it ({clip(str(getattr(error, 'ref', error)), 100)})",
            'Nothing is fetched: put the target in "$defs", and refer to it as "#/$defs/NAME".',
        ) from None
    return schema


@attrs.define
class _Run:
    """One check against an untrusted schema."""

    steps_left: int
    has_key_patterns: bool
    patterns_skipped: int = 0


_run: ContextVar[_Run] = ContextVar("agentloop.schema_check")


@functools.cache
def _extended(is_trusted: bool) -> Any:
    draft = jsonschema.Draft202012Validator
    keywords = {"multipleOf": _multiple_of, "uniqueItems": _unique_items, "pattern": _pattern}
    keywords |= (_with_strict_keys if is_trusted else _without_patterns)(draft.VALIDATORS)
    cls = jsonschema.validators.extend(draft, keywords)

    def evolve(self: Any, **changes: Any) -> Any:
        # Called for each subschema.
        run = _run.get()
        run.steps_left -= 1
        if run.steps_left < 0 and not is_trusted:  # a few `$ref`s can ask for 2**100 steps
            raise MismatchError.saying("too costly to check against this tool's schema")
        return attrs.evolve(self, **changes)

    cls.evolve = evolve
    return cls


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> _Errors:
    if isinstance(value, str) and not compile_pattern(pattern).search(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Any, step: Any, value: Any, schema: Any) -> _Errors:
    # jsonschema divides floats, and finds that 19.99 is no multiple of 0.01.
    if validator.is_type(value, "number") and not is_multiple(value, step):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _unique_items(validator: Any, wanted: Any, value: Any, schema: Any) -> _Errors:
    # jsonschema compares each pair of objects.
    if wanted and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError(f"{value!r} has an item twice")


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset((key, _hashable(each)) for key, each in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value


def _with_strict_keys(usual: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords that read the `$` in a key's pattern as `_pattern` does."""

    def apply(name: str, validator: Any, rule: Any, value: Any, schema: Any) -> Any:
        if patterns := schema.get("patternProperties"):
            strict = {compile_pattern(key).pattern: each for key, each in patterns.items()}
            schema = schema | {"patternProperties": strict}
        return usual[name](validator, schema[name], value, schema)

    names = ("patternProperties", "additionalProperties")
    return {name: functools.partial(apply, name) for name in names}


def _without_patterns(usual: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords that run no pattern, and refuse nothing which a pattern might have allowed."""

    def apply(name: str, validator: Any, rule: Any, value: Any, schema: Any) -> list[Any]:
        run = _run.get()
        if (
            name in ("pattern", "patternProperties")
            or (name == "additionalProperties" and "patternProperties" in schema)
            or (name == "unevaluatedProperties" and run.has_key_patterns)
        ):
            run.patterns_skipped += 1
            return []
        before = run.patterns_skipped
        errors = list(usual[name](validator, rule, value, schema))
        if run.patterns_skipped == before or name not in ("not", "oneOf", "if", "contains"):
            return errors
        # These can fail because a subschema passed. An error with a context says that none did.
        return [error for error in errors if name == "oneOf" and error.context]

    names = {"pattern", "patternProperties", "additionalProperties", "unevaluatedProperties"}
    names |= {"not", "oneOf", "if", "contains"}
    return {name: functools.partial(apply, name) for name in names}
