"""What holds in both of OpenAI's formats. docs/providers.md names the source of each rule."""

import re
from collections.abc import Mapping
from typing import Any

import attrs

from .history_cache import HistoryCache
from .schemas import COMBINATORS, NOT_IN_CLAUDES_KEYS, SchemaRules, fit_schema

ANY_MODEL = re.compile("")
# Models that can call tools while an output format is set, whichever gateway serves them. Servers
# of open models, such as vLLM, apply the format from the first token, so no tool is ever called.
FORMAT_BESIDE_TOOLS = re.compile(r"(^|[/:])((chat)?gpt-\d|o\d\b|grok-)")
# From GPT-5.6 on, Chat Completions refuses tools unless reasoning is turned off.
REASONS_ONLY_WITHOUT_TOOLS = re.compile(r"gpt-(5[.-]?[6-9]|[6-9])(?!\d)", re.IGNORECASE)
THREE_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}
FOUR_EFFORTS = {"minimal": "low", "max": "xhigh"}

_TOOL_SCHEMAS = SchemaRules(
    refused_at_root=COMBINATORS | {"enum", "const", "not", "$ref"},
    needs_items=True,
    needs_properties=True,
)
_TOOL_SCHEMAS_FOR_CLAUDE = attrs.evolve(_TOOL_SCHEMAS, refused_in_keys=NOT_IN_CLAUDES_KEYS)
_OUTPUT_SCHEMAS = SchemaRules(needs_items=True)


def holds_for(models: re.Pattern[str] | None, model: str) -> bool:
    """Whether a rule that holds for `models` holds for this one."""
    return models is not None and models.search(model) is not None


def tool_schemas(model: str) -> SchemaRules:
    """Any server may be a gateway to OpenAI, or to Claude, which it passes the schemas on to."""
    return _TOOL_SCHEMAS_FOR_CLAUDE if "claude" in model else _TOOL_SCHEMAS


def fit_output(schema: Mapping[str, Any], cache: HistoryCache) -> Mapping[str, Any]:
    """An output schema as OpenAI accepts it, worked out once in a turn."""
    if cache.output_schema is None or cache.output_schema[0] is not schema:
        cache.output_schema = schema, fit_schema(schema, _OUTPUT_SCHEMAS)[0]
    return cache.output_schema[1]
