"""A `Request` as a Messages body."""

from typing import Any

from ..._values import json
from ..._values.errors import ConfigError
from ..format import Settings, merge_body
from ..history_cache import HistoryCache
from ..request import Request, ToolSpec, encoded_tools, instructions_with_schema
from .history import encode_history
from .rules import BUDGETS, MAX_TOKENS, MIN_BUDGET, ModelRules, rules_for
from .schema import reduce_schema

_Json = dict[str, Any]

_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_VERTEX_VERSION = "vertex-2023-10-16"
BINDING_BETA = "thinking-binding-controls-2026-08-01"


def encode(
    request: Request, settings: Settings, history: HistoryCache, *, cache_ttl: str | None = None
) -> bytes:
    """The JSON body of a streaming request."""
    messages, container = encode_history(request, settings, history)
    max_tokens = settings.max_tokens or MAX_TOKENS
    rules = rules_for(settings.model, settings.vendor)
    thinking, output_config = thinking_for(settings, rules, max_tokens)
    system = [request.instructions] if request.instructions.strip() else []
    if request.output_schema is not None:
        can_be_native = rules.format_beside_tools or not request.tools
        if can_be_native and (schema := reduce_schema(request.output_schema)):
            output_config["format"] = {"type": "json_schema", "schema": schema}
        else:
            system = [instructions_with_schema(request)]
    system_blocks: list[_Json] = [{"type": "text", "text": text} for text in system]
    tools = encoded_tools(request.tools, _tool)
    cache = {"type": "ephemeral", "ttl": cache_ttl} if cache_ttl else None
    # The mark goes after what other conversations can reuse.
    if cache and system_blocks:
        system_blocks[-1]["cache_control"] = cache
    elif cache and tools:
        tools[-1] = {**_tool(request.tools[-1]), "cache_control": cache}
    body = {
        "model": settings.model,
        "max_tokens": max_tokens,
        "stream": True,
        "tools": tools or None,
        "system": system_blocks or None,
        "messages": messages,
        "tool_choice": _tool_choice(settings.tool_choice),
        "thinking": thinking,
        "output_config": output_config or None,
        "temperature": settings.temperature,
        "cache_control": cache,  # the server moves this mark, so no message changes
        "container": container,
    }
    if settings.vendor == "vertex":
        body.update(model=None, anthropic_version=_VERTEX_VERSION, cache_control=None)
        if cache:  # Vertex AI does not place the mark itself
            messages[-1]["content"][-1]["cache_control"] = cache
    extra = dict(settings.extra_body)
    if isinstance(extra.get("output_config"), dict):  # an effort must not displace the schema
        extra["output_config"] = merge_body(output_config, extra["output_config"])
    body = merge_body(body, extra)
    if binds_thinking(settings.model, settings.vendor) and extra.get("thinking", {}) is not None:
        body["thinking"] = _forgiving(body.get("thinking", {"type": "adaptive"}))
    return json.dumps(body)


def binds_thinking(model: str, vendor: str) -> bool:
    """Whether the model refuses its own thinking once anything before that has changed.

    Only on Anthropic's host: a gateway may drop `BINDING_BETA`, which the remedy needs.
    """
    return vendor == "anthropic" and rules_for(model, vendor).binds_thinking


def _forgiving(thinking: Any) -> Any:
    """Have stale thinking dropped, so that trimming or new instructions do not fail the turn."""
    if not isinstance(thinking, dict) or thinking.get("type") != "adaptive":
        return thinking
    return {"block_binding": {"prefix_mismatch_behavior": "drop_block"}, **thinking}


def _tool(tool: ToolSpec) -> _Json:
    description = {"description": tool.description} if tool.description else {}
    return {"name": tool.name, **description, "input_schema": {"type": "object", **tool.schema}}


def _tool_choice(choice: str | None) -> _Json | None:
    if choice is None:
        return None
    return {"type": _CHOICES[choice]} if choice in _CHOICES else {"type": "tool", "name": choice}


def thinking_for(
    settings: Settings, rules: ModelRules, max_tokens: int
) -> tuple[_Json | None, _Json]:
    """The `thinking` field, and what the effort adds to `output_config`."""
    effort = settings.reasoning_effort
    if effort is None:
        return None, {}
    if effort == "none" and rules.thinking_off:
        return {"type": rules.thinking_off}, {}
    thinking: _Json = {"type": "adaptive"}
    config = {"effort": rules.efforts.get(effort, effort)}
    if rules.takes_budget:
        if max_tokens <= MIN_BUDGET:
            raise ConfigError(
                f"This model's thinking needs more than {MIN_BUDGET:,} output tokens.",
                next_action="Raise max_tokens=, or leave reasoning_effort= out.",
            )
        budget = min(BUDGETS.get(effort, max_tokens), max_tokens * 3 // 4)
        thinking, config = {"type": "enabled", "budget_tokens": max(budget, MIN_BUDGET)}, {}
    # The API refuses thinking beside a forced call.
    return None if settings.forces_call else thinking, config
