"""A `Request` as a ConverseStream body."""

from typing import Any

from ..._values import json
from ..anthropic.encode import thinking_for
from ..anthropic.rules import MAX_TOKENS
from ..anthropic.rules import rules_for as claude_rules_for
from ..anthropic.schema import reduce_schema
from ..format import Settings, merge_body
from ..history_cache import HistoryCache
from ..request import Request, ToolSpec, instructions_with_schema
from .history import encode_history
from .rules import NOVA_EFFORTS, VALID_ID, maker_of, rules_for

_Json = dict[str, Any]

_MERGED_BY_FIELD = ("inferenceConfig", "outputConfig", "toolConfig", "additionalModelRequestFields")


def encode(
    request: Request, settings: Settings, history: HistoryCache, *, cache_ttl: str | None = None
) -> bytes:
    """The JSON body of a request. The model's name goes in the URL."""
    rules = rules_for(settings.model)
    max_tokens = settings.max_tokens or rules.max_tokens
    model_fields, output_config = _reasoning(settings, max_tokens or MAX_TOKENS)
    instructions = request.instructions
    if request.output_schema is not None:
        if rules.takes_format and (schema := reduce_schema(request.output_schema)):
            structure = {"jsonSchema": {"name": "output", "schema": json.dumps(schema).decode()}}
            output_config["textFormat"] = {"type": "json_schema", "structure": structure}
        else:
            instructions = instructions_with_schema(request)
    system: list[_Json] = [{"text": instructions}] if instructions.strip() else []
    # Converse has no choice of "none", so the tools are withheld.
    tools = [] if settings.tool_choice == "none" else [_tool(tool) for tool in request.tools]
    if cache_ttl and (system or (tools and rules.caches_tools)):
        (system or tools).append(_cache_point(cache_ttl))  # what other conversations can reuse
    body: _Json = {
        "system": system or None,
        "inferenceConfig": {"maxTokens": max_tokens, "temperature": settings.temperature},
        "outputConfig": output_config,
        "toolConfig": {"tools": tools or None, "toolChoice": _tool_choice(settings.tool_choice)},
        "additionalModelRequestFields": model_fields,
    }
    extra = dict(settings.extra_body)
    for name in _MERGED_BY_FIELD:
        if isinstance(given := extra.get(name, {}), dict):
            extra[name] = merge_body(body[name], given) or None  # an empty one is refused
    prepared = history.prepare(request.messages, settings.origin, VALID_ID)
    body["messages"] = encode_history(prepared, rules, has_tools=bool(extra["toolConfig"]))
    if cache_ttl:
        _mark_end(body["messages"][-1]["content"], cache_ttl)
    return json.dumps(merge_body(body, extra))


def _cache_point(ttl: str) -> _Json:
    # Some models take no `ttl` at all, and five minutes is the default.
    return {"cachePoint": {"type": "default", **({} if ttl == "5m" else {"ttl": ttl})}}


def _mark_end(blocks: list[_Json], ttl: str) -> None:
    end = len(blocks)
    while "document" in blocks[end - 1]:  # a cache point after one is refused
        end -= 1
    blocks.insert(end, _cache_point(ttl))


def _tool(tool: ToolSpec) -> _Json:
    description = {"description": tool.description} if tool.description else {}
    schema = {"json": {"type": "object", **tool.schema}}
    return {"toolSpec": {"name": tool.name, **description, "inputSchema": schema}}


def _tool_choice(choice: str | None) -> _Json | None:
    if choice in (None, "auto", "none"):  # "auto" is the default, and some models refuse the field
        return None
    return {"any": {}} if choice == "required" else {"tool": {"name": choice}}


def _reasoning(settings: Settings, max_tokens: int) -> tuple[_Json, _Json]:
    """The effort as the model's own fields, and what it adds to `outputConfig`."""
    model, effort = settings.model, settings.reasoning_effort
    if effort is None:
        return {}, {}
    maker = maker_of(model)
    if maker == "anthropic":
        thinking, config = thinking_for(settings, claude_rules_for(model, ""), max_tokens)
        return {"thinking": thinking}, config
    if maker == "amazon":
        enabled = {"type": "enabled", "maxReasoningEffort": NOVA_EFFORTS.get(effort, effort)}
        return {"reasoningConfig": None if effort == "none" else enabled}, {}
    if maker in ("openai", "xai") and "gpt-oss" not in model:
        return {"reasoning": {"effort": effort}}, {}
    return {"reasoning_config" if maker == "qwen" else "reasoning_effort": effort}, {}
