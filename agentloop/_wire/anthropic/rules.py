"""The schemas and limits that Anthropic's API accepts from every model."""

from collections.abc import Mapping
from typing import Any

from ..._values import json
from ..schemas import COMBINATORS, NOT_IN_CLAUDES_KEYS, SchemaRules

# The API's errors, as users report them: nspady/google-calendar-mcp#39, for one.
TOOL_SCHEMAS = SchemaRules(refused_at_root=COMBINATORS, refused_in_keys=NOT_IN_CLAUDES_KEYS)

# platform.claude.com/docs/en/build-with-claude/structured-outputs/schema-rules
OUTPUT_KEYWORDS = ("type", "title", "description", "required", "enum", "const")
OUTPUT_FORMATS = "date date-time duration email hostname ipv4 ipv6 time uri uuid".split()  # noqa: SIM905
MAX_UNIONS = 16
MAX_OPTIONAL = 24

MAX_TOKENS = 32_000  # the API wants a limit, and every model since Claude 3.7 allows this one
MIN_BUDGET = 1024
BUDGETS = {"minimal": MIN_BUDGET, "low": 2048, "medium": 8192, "high": 16_000}


_UNSAID = ("$defs", "$schema", "$id", "additionalProperties", "discriminator")


class _InexpressibleError(Exception):
    pass


def reduce_schema(schema: Mapping[str, Any]) -> dict[str, Any] | None:
    """An output schema as Anthropic accepts it. A dropped constraint moves to the description.

    `None` if it is too complex, or would shut out good answers, such as ones with free keys.
    """
    reducer = _Reducer(schema.get("$defs", {}))
    try:
        reduced = reducer.reduce(schema)
    except _InexpressibleError:
        return None
    if reducer.unions > MAX_UNIONS or reducer.optional > MAX_OPTIONAL:
        return None
    if "$ref" in reduced:
        reduced = reducer.reduced.pop(reduced["$ref"].removeprefix("#/$defs/"))
    return {**reduced, "$defs": reducer.reduced} if reducer.reduced else reduced


class _Reducer:
    def __init__(self, definitions: Mapping[str, Any]) -> None:
        self._unvisited = dict(definitions)
        self.reduced: dict[str, dict[str, Any]] = {}
        self.unions = self.optional = 0
        self._counts: dict[str, tuple[int, int]] = {}  # what each use of a definition adds to those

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
                self.optional += len(value.keys() - schema.get("required", ()))
            elif name == "items":
                kept[name] = self.reduce(value)
            elif name in ("anyOf", "oneOf", "allOf"):
                kept[name.replace("one", "any")] = [self.reduce(inner) for inner in value]
            elif (
                name in OUTPUT_KEYWORDS
                or (name == "format" and value in OUTPUT_FORMATS)
                or (name == "minItems" and value in (0, 1))
            ):
                kept[name] = value
            elif name not in _UNSAID:
                dropped[name] = value
        if not _is_accepted(kept):
            raise _InexpressibleError
        self.unions += "anyOf" in kept or isinstance(kept.get("type"), list)
        if dropped:
            note = json.dumps(dropped).decode()
            kept["description"] = f"{kept.get('description', '')}\n\n{note}".lstrip()
        return kept

    def _visit(self, name: str) -> None:
        unions, optional = self.unions, self.optional
        if name not in self.reduced:
            # One that is still being reduced is in neither place, and so is refused.
            self.reduced[name] = self.reduce(self._unvisited.pop(name, None))
            self._counts[name] = self.unions - unions, self.optional - optional
        self.unions = unions + self._counts[name][0]
        self.optional = optional + self._counts[name][1]


def _is_accepted(schema: Mapping[str, Any]) -> bool:
    if "anyOf" in schema and schema.keys() - {"anyOf", "title", "description"}:
        return False
    parts = schema.get("allOf", ())
    if len(parts) > 1 and any(part.keys() & {"$ref", "anyOf", "allOf"} for part in parts):
        return False
    literals = (*schema.get("enum", ()), schema.get("const"))
    return all(isinstance(literal, str | int | float | None) for literal in literals)


def _is_closed(schema: Mapping[str, Any]) -> bool:
    kinds = schema.get("type", ())
    if schema.get("additionalProperties") or schema.keys() & {"prefixItems", "patternProperties"}:
        return False
    if "object" in kinds:
        return "properties" in schema
    if "array" in kinds:
        return "items" in schema
    return bool(kinds or schema.keys() & {"$ref", "anyOf", "oneOf", "allOf", "enum", "const"})
