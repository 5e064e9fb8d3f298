"""What OpenAI's two formats share: their schemas, and the prompt cache's key."""

import zlib
from collections.abc import Mapping
from typing import Any

import attrs

from .history_cache import HistoryCache
from .request import Request
from .schemas import COMBINATORS, NOT_IN_CLAUDES_KEYS, SchemaRules, fit_schema

# The APIs' errors, as users report them: nspady/google-calendar-mcp#39, for one.
_TOOL_SCHEMAS = SchemaRules(
    refused_at_root=COMBINATORS | {"enum", "const", "not", "$ref"},
    needs_items=True,
    needs_properties=True,
)
_TOOL_SCHEMAS_FOR_CLAUDE = attrs.evolve(_TOOL_SCHEMAS, refused_in_keys=NOT_IN_CLAUDES_KEYS)
_OUTPUT_SCHEMAS = SchemaRules(needs_items=True)
_CACHE_KEYS = 32


def tool_schemas(model: str) -> SchemaRules:
    """Any server may be a gateway to OpenAI, or to Claude, which it passes the schemas on to."""
    return _TOOL_SCHEMAS_FOR_CLAUDE if "claude" in model else _TOOL_SCHEMAS


def cache_key(request: Request, vendor: str, cache: HistoryCache) -> str | None:
    """OpenAI routes by this and the prompt's start, and a busy route overflows to cold machines.

    So conversations are spread over a few keys, by how they open. A key for each would have none
    share the cached instructions, and would tell users apart.
    """
    if vendor != "openai" or not request.messages:
        return None
    if not cache.key:
        opening = (cache.untrimmed() or request.messages)[0].text[:1000].encode(errors="replace")
        cache.key = f"agentloop-{zlib.crc32(opening) % _CACHE_KEYS}"
    return cache.key


def fit_output(schema: Mapping[str, Any], cache: HistoryCache) -> Mapping[str, Any]:
    """An output schema as OpenAI accepts it, worked out once in a turn."""
    if cache.output_schema is None or cache.output_schema[0] is not schema:
        cache.output_schema = schema, fit_schema(schema, _OUTPUT_SCHEMAS)[0]
    return cache.output_schema[1]
