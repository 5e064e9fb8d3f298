"""A JSON Schema, reduced to what Anthropic's structured output accepts.

A dropped constraint moves to the description. The turn checks the answer against the original.
"""

from collections.abc import Mapping
from typing import Any

from ..._values import json

_KEPT = ("type", "title", "description", "required", "enum", "const")
_FORMATS = "date date-time duration email hostname ipv4 ipv6 time uri uuid".split()  # noqa: SIM905
_UNSAID = ("$defs", "$schema", "$id", "additionalProperties", "discriminator")


class _InexpressibleError(Exception):
    pass


def reduce_schema(schema: Mapping[str, Any]) -> dict[str, Any] | None:
    """`None` if it would shut out good answers: free keys, any value, a tuple or recursion."""
    reducer = _Reducer(schema.get("$defs", {}))
    try:
        reduced = reducer.reduce(schema)
    except _InexpressibleError:
        return None
    if "$ref" in reduced:
        reduced = reducer.reduced.pop(reduced["$ref"].removeprefix("#/$defs/"))
    return {**reduced, "$defs": reducer.reduced} if reducer.reduced else reduced


class _Reducer:
    def __init__(self, definitions: Mapping[str, Any]) -> None:
        self._unvisited = dict(definitions)
        self.reduced: dict[str, dict[str, Any]] = {}

    def reduce(self, schema: object) -> dict[str, Any]:
        if not isinstance(schema, Mapping) or not _is_closed(schema):
            raise _InexpressibleError
        if "$ref" in schema:
            self._visit(schema["$ref"].removeprefix("#/$defs/"))
            return {name: schema[name] for name in ("$ref", "description") if name in schema}
        kept: dict[str, Any] = {}
        dropped = {}
        for name, value in schema.items():
            if name == "properties":
                kept[name] = {key: self.reduce(inner) for key, inner in value.items()}
                kept["additionalProperties"] = False
            elif name == "items":
                kept[name] = self.reduce(value)
            elif name in ("anyOf", "oneOf", "allOf"):
                kept[name.replace("one", "any")] = [self.reduce(inner) for inner in value]
            elif (
                name in _KEPT
                or (name == "format" and value in _FORMATS)
                or (name == "minItems" and value in (0, 1))
            ):
                kept[name] = value
            elif name not in _UNSAID:
                dropped[name] = value
        if dropped:
            note = json.dumps(dropped).decode()
            kept["description"] = f"{kept.get('description', '')}\n\n{note}".lstrip()
        return kept

    def _visit(self, name: str) -> None:
        if name not in self.reduced:
            # One that is still being reduced is in neither place, and so is refused.
            self.reduced[name] = self.reduce(self._unvisited.pop(name, None))


def _is_closed(schema: Mapping[str, Any]) -> bool:
    kinds = schema.get("type", ())
    if schema.get("additionalProperties") or schema.keys() & {"prefixItems", "patternProperties"}:
        return False
    if "object" in kinds:
        return "properties" in schema
    if "array" in kinds:
        return "items" in schema
    return bool(kinds or schema.keys() & {"$ref", "anyOf", "oneOf", "allOf", "enum", "const"})
