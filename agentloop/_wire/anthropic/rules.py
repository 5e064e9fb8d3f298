"""What Anthropic's API and its models accept. docs/providers.md names the source of each rule."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import attrs

from ..._values import json
from ..schemas import COMBINATORS, NOT_IN_CLAUDES_KEYS, SchemaRules

TOOL_SCHEMAS = SchemaRules(refused_at_root=COMBINATORS, refused_in_keys=NOT_IN_CLAUDES_KEYS)

# A native output schema.
OUTPUT_KEYWORDS = ("type", "title", "description", "required", "enum", "const")
OUTPUT_FORMATS = "date date-time duration email hostname ipv4 ipv6 time uri uuid".split()  # noqa: SIM905
MAX_UNIONS = 16
MAX_OPTIONAL = 24

MAX_TOKENS = 32_000  # the API wants a limit, and every model since Claude 3.7 allows this one
MIN_BUDGET = 1024
BUDGETS = {"minimal": MIN_BUDGET, "low": 2048, "medium": 8192, "high": 16_000}


@attrs.frozen(kw_only=True)
class ModelRules:
    """What differs from model to model.

    Attributes:
        thinking_off: The type of `thinking` that turns it off; `None` if the model always thinks.
        takes_budget: Thinking takes a budget of tokens instead of an effort.
        efforts: The nearest effort to each that the model lacks.
        binds_thinking: It refuses its own thinking once anything before that has changed.
        format_beside_tools: It can call tools while an output format is set.
    """

    thinking_off: str | None = "disabled"
    takes_budget: bool = False
    efforts: Mapping[str, str] = {"none": "low", "minimal": "low"}
    binds_thinking: bool = False
    format_beside_tools: bool = True


_NO_XHIGH = {**ModelRules().efforts, "xhigh": "high"}
_GENERATION = re.compile(r"claude-(?:([a-z]+)-)?(\d+)(?:[-.](\d{1,2})\b)?")
# Families (empty for all), the generation from which the row holds, and its rules. First fit wins.
_CLAUDE: list[tuple[tuple[str, ...], tuple[int, int], ModelRules]] = [
    (("fable", "mythos"), (5, 1), ModelRules(thinking_off=None, binds_thinking=True)),
    (("fable", "mythos"), (0, 0), ModelRules(thinking_off=None)),
    (("opus",), (5, 5), ModelRules(thinking_off=None, binds_thinking=True)),
    (("sonnet",), (5, 5), ModelRules(thinking_off="between_tools", binds_thinking=True)),
    ((), (5, 5), ModelRules(binds_thinking=True)),
    ((), (4, 7), ModelRules()),
    ((), (4, 6), ModelRules(efforts=_NO_XHIGH)),
    ((), (0, 0), ModelRules(takes_budget=True)),
]


def generation_of(model: str) -> tuple[int, int]:
    """Such as (4, 5), from the name of a Claude model; (0, 0) from any other."""
    found = _GENERATION.search(model)
    return (int(found[2]), int(found[3] or 0)) if found else (0, 0)


@functools.lru_cache(maxsize=256)
def rules_for(model: str, vendor: str) -> ModelRules:
    """The rules of a model, by its name. A gateway may put a prefix before that."""
    if found := _GENERATION.search(model):
        generation = generation_of(model)
        for families, since, rules in _CLAUDE:
            if generation >= since and (not families or found[1] in families):
                return rules
    # Servers of open models apply a format from the first token, so no tool is ever called.
    return ModelRules(format_beside_tools=vendor == "anthropic" or "claude" in model)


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
