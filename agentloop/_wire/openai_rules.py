"""Schemas as both of OpenAI's formats take them."""

from collections.abc import Mapping
from typing import Any

import attrs

from .history_cache import HistoryCache
from .schemas import COMBINATORS, NOT_IN_CLAUDES_KEYS, SchemaRules, fit_schema

# The APIs' errors, as users report them: nspady/google-calendar-mcp#39, for one.
_TOOL_SCHEMAS = SchemaRules(
    refused_at_root=COMBINATORS | {"enum", "const", "not", "$ref"},
    needs_items=True,
    needs_properties=True,
)
_TOOL_SCHEMAS_FOR_CLAUDE = attrs.evolve(_TOOL_SCHEMAS, refused_in_keys=NOT_IN_CLAUDES_KEYS)
_OUTPUT_SCHEMAS = SchemaRules(needs_items=True)


def tool_schemas(model: str) -> SchemaRules:
    """Any server may be a gateway to OpenAI, or to Claude, which it passes the schemas on to."""
    return _TOOL_SCHEMAS_FOR_CLAUDE if "claude" in model else _TOOL_SCHEMAS


def fit_output(schema: Mapping[str, Any], cache: HistoryCache) -> Mapping[str, Any]:
    """An output schema as OpenAI accepts it, worked out once in a turn."""
    if cache.output_schema is None or cache.output_schema[0] is not schema:
        cache.output_schema = schema, fit_schema(schema, _OUTPUT_SCHEMAS)[0]
    return cache.output_schema[1]
