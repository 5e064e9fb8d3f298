"""A `Request` as a Messages body."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..._values import json
from ..._values.errors import ConfigError
from ..._values.messages import (
    AssistantMessage,
    Content,
    FilePart,
    Message,
    ProviderPart,
    ReasoningPart,
    TextPart,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    parse_arguments,
)
from .. import media
from ..format import Settings, add_blocks, merge_body, out_of_reach
from ..history_cache import HistoryCache
from ..request import Request, ToolSpec, encoded_tools, instructions_with_schema
from ..rules import Rules, rules_for
from .rules import BUDGETS, MAX_TOKENS, MIN_BUDGET, reduce_schema

_Json = dict[str, Any]

_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_VERTEX_VERSION = "vertex-2023-10-16"  # build-with-claude/claude-on-vertex-ai, not the SDK's
BINDING_BETA = "thinking-binding-controls-2026-08-01"


def encode(request: Request, settings: Settings, history: HistoryCache) -> bytes:
    messages, container = _encode_history(request, settings, history)
    max_tokens = settings.max_tokens or MAX_TOKENS
    rules = rules_for("anthropic", settings.vendor, settings.model)
    thinking, output_config = thinking_for(settings, rules, max_tokens)
    instructions = request.instructions
    if request.output_schema is not None:
        can_be_native = rules.response_format and (rules.format_beside_tools or not request.tools)
        # A search always cites, and citations exclude a format (build-with-claude/citations).
        if (
            can_be_native
            and not request.web_search
            and (schema := reduce_schema(request.output_schema))
        ):
            output_config["format"] = {"type": "json_schema", "schema": schema}
        else:
            instructions = instructions_with_schema(request)
    system = [_text(instructions)] if instructions.strip() else []
    tools = encoded_tools(request.tools, _tool)
    cache = {"type": "ephemeral", "ttl": settings.cache_ttl} if settings.cache_ttl else None
    # The mark goes after what other conversations can reuse.
    if cache and system:
        system[-1]["cache_control"] = cache
    elif cache and tools:
        tools[-1] = {**_tool(request.tools[-1]), "cache_control": cache}
    if cache and (index := out_of_reach(messages)) is not None:
        if not isinstance(marked := messages[index], dict):  # it is encoded already
            marked = json.loads(json.dumps(marked))
        *before, last = marked["content"]  # copied, since later requests share the original
        messages[index] = {**marked, "content": [*before, {**last, "cache_control": cache}]}
    body: _Json = {
        "model": settings.model,
        "max_tokens": max_tokens,
        "stream": True,
        "tools": tools or None,
        "system": system or None,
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
        if cache:  # Vertex AI does not place the mark itself, as dust-tt/dust#27109 reports
            messages[-1]["content"][-1]["cache_control"] = cache
    extra = dict(settings.extra_body)
    if isinstance(extra.get("output_config"), dict):  # an effort must not displace the schema
        extra["output_config"] = merge_body(output_config, extra["output_config"])
    if container and isinstance(extra.get("container"), dict):  # its skills, say
        extra["container"] = {**extra["container"], "id": container}
    body = merge_body(body, extra)
    if request.web_search:
        body["tools"] = [*body.get("tools", ()), *_search_tool(request, extra)]
    if binds_thinking(settings.model, settings.vendor) and extra.get("thinking", {}) is not None:
        body["thinking"] = forgiving(body.get("thinking", {"type": "adaptive"}))
    for name in refused_sampling(body, rules):
        body.pop(name, None)
    return json.dumps(body)


def refused_sampling(fields: Mapping[str, Any], rules: Rules) -> set[str]:
    """The sampling options that would fail a request with this `thinking` and `top_p`."""
    thinking, top_p = fields.get("thinking"), fields.get("top_p")
    thinks = isinstance(thinking, Mapping) and thinking.get("type") != "disabled"
    if rules.samples == "always" or (rules.samples == "unless_thinking" and not thinks):
        return set()
    takes_top_p = rules.samples != "never" and isinstance(top_p, int | float) and top_p >= 0.95
    return {"temperature", "top_k"} if takes_top_p else {"temperature", "top_k", "top_p"}


def binds_thinking(model: str, vendor: str) -> bool:
    """Whether the model refuses its own thinking once anything before that has changed.

    Only on Anthropic's host: a gateway may drop `BINDING_BETA`, which the remedy needs.
    """
    return vendor == "anthropic" and rules_for("anthropic", vendor, model).binds_thinking


def forgiving(thinking: Any) -> Any:
    """Have stale thinking dropped, so that trimming or new instructions do not fail the turn."""
    if not isinstance(thinking, dict) or thinking.get("type") != "adaptive":
        return thinking
    return {"block_binding": {"prefix_mismatch_behavior": "drop_block"}, **thinking}


def _tool(tool: ToolSpec) -> _Json:
    description = {"description": tool.description} if tool.description else {}
    return {"name": tool.name, **description, "input_schema": {"type": "object", **tool.schema}}


def _search_tool(request: Request, extra_body: Mapping[str, Any]) -> list[_Json]:
    """The first version, which every model and host has. One in `extra_body` stands in for it."""
    if any(tool.name == "web_search" for tool in request.tools):
        raise ConfigError(
            "Anthropic's search is named \"web_search\", and so is one of the agent's tools.",
            next_action="Rename that tool, or remove WebSearch() from tools=.",
        )
    if any(tool.get("name") == "web_search" for tool in extra_body.get("tools") or ()):
        return []
    return [{"type": "web_search_20250305", "name": "web_search"}]


def _tool_choice(choice: str | None) -> _Json | None:
    if choice is None:
        return None
    return {"type": _CHOICES[choice]} if choice in _CHOICES else {"type": "tool", "name": choice}


def thinking_for(settings: Settings, rules: Rules, max_tokens: int) -> tuple[_Json | None, _Json]:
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
    return None if settings.forces_call and not rules.forces_while_thinking else thinking, config


_VALID_ID = re.compile(r"[A-Za-z0-9_-]+")
_THINKING = ("thinking", "redacted_thinking")


def _encode_history(
    request: Request, settings: Settings, cache: HistoryCache
) -> tuple[list[_Json], str | None]:
    """Messages whose roles alternate from a user's, and the container of any unfinished work."""
    history = cache.prepare(request.messages, settings.origin, _VALID_ID)
    # Without server tools, nothing that is sent for a reply depends on the messages after it.
    resumed = _resumed_reply(history, settings.origin) if cache.provider_data else []
    parts = (part for reply in resumed for part in reply.content)
    unfinished = [part.provider_data for part in parts if isinstance(part, ProviderPart)]
    uses, results = (_server_ids(cache.provider_data, field) for field in ("id", "tool_use_id"))
    live = (uses & results) | _server_ids(unfinished, "id")
    live |= _found_urls(cache.provider_data, live)
    messages = cache.items(_messages, live, settings.vendor)
    if messages[-1]["role"] == "assistant":
        last = messages[-1]["content"][-1]
        if not _resumed_reply(history, settings.origin):
            # It would be taken as a prefill, which newer models refuse.
            messages.append({"role": "user", "content": [_text("Continue.")]})
        elif last["type"] == "text":
            last["text"] = last["text"].rstrip()  # trailing space is refused here
    containers = [data["container"] for data in unfinished if data.keys() == {"container"}]
    return messages, containers[-1] if containers else None


def _messages(
    history: Iterable[Message], is_start: bool, live: set[str], vendor: str
) -> list[_Json]:
    messages: list[_Json] = []
    for message in history:
        if isinstance(message, AssistantMessage):
            add_blocks(messages, "assistant", _reply(message, live, vendor))
        elif isinstance(message, ToolResultMessage):
            add_blocks(messages, "user", [_result(message)])
        else:
            add_blocks(messages, "user", [_block(part) for part in message.content])
    if is_start and (not messages or messages[0]["role"] != "user"):
        messages.insert(0, {"role": "user", "content": [_text("(start of the conversation)")]})
    return messages


def _resumed_reply(history: Sequence[Message], origin: str) -> list[AssistantMessage]:
    """The replies that this request carries on from, whose server tools may yet finish."""
    replies: list[AssistantMessage] = []
    for message in reversed(history):
        if isinstance(message, UserMessage):
            break
        if isinstance(message, AssistantMessage):
            goes_on = message.calls or message.finish_reason == "continue"
            if message.origin != origin or not goes_on:
                break
            replies.append(message)
    return replies[::-1]


def _server_ids(blocks: Iterable[Mapping[str, Any]], field: str) -> set[str]:
    return {str(data[field]) for data in blocks if field in data}


def _found_urls(blocks: Iterable[Mapping[str, Any]], live: set[str]) -> set[str]:
    return {
        str(page.get("url"))
        for data in blocks
        if str(data.get("tool_use_id")) in live and isinstance(data.get("content"), list)
        for page in data["content"]
        if isinstance(page, Mapping)
    }


def _reply(message: AssistantMessage, live: set[str], vendor: str) -> list[_Json]:
    """`live` holds the ids of the server tool uses to send, and the URLs that they found.

    Half of a pair is refused, and so is a citation whose search has been trimmed away.
    """
    takes_unsigned = vendor not in ("anthropic", "vertex") and message.finish_reason != "length"
    blocks: list[_Json] = []
    for part in message.content:
        data = dict(part.provider_data or {})
        caller = data.get("caller")
        if isinstance(caller, dict) and "tool_id" in caller and str(caller["tool_id"]) not in live:
            del data["caller"]
        if isinstance(part, TextPart):
            if part.text.strip():
                blocks.append(_cited(part.text, data.get("citations"), live))
        elif isinstance(part, ToolCall):
            call = {"id": part.id, "name": part.name, "input": parse_arguments(part.arguments_json)}
            blocks.append({"type": "tool_use", **call, **data})
        elif isinstance(part, ReasoningPart):
            if data.get("type") == "redacted_thinking":
                blocks.append(data)
            elif part.signature or (data and part.text and takes_unsigned):
                signature = part.signature or ""
                blocks.append({"type": "thinking", "thinking": part.text, "signature": signature})
        elif "type" in data:
            if data["type"] == "fallback":  # see build-with-claude/refusals-and-fallback
                blocks = [x for x in blocks if x["type"] not in (*_THINKING, "connector_text")]
            use_id = data.get("id" if data["type"].endswith("tool_use") else "tool_use_id")
            if use_id is None or str(use_id) in live:
                blocks.append(data)
    while blocks and blocks[-1]["type"] in _THINKING:  # a message may not end with one
        blocks.pop()
    return blocks


def _text(text: str) -> _Json:
    return {"type": "text", "text": text}


def _cited(text: str, citations: Iterable[Any] | None, live: set[str]) -> _Json:
    # Replies name a cited document's file, but requests may not.
    sent = [
        {name: value for name, value in citation.items() if name != "file_id"}
        for citation in citations or ()
        if isinstance(citation, Mapping)
        and (
            citation.get("type") != "web_search_result_location" or str(citation.get("url")) in live
        )
    ]
    return {**_text(text), "citations": sent} if sent else _text(text)


def _result(result: ToolResultMessage) -> _Json:
    content = [_block(part) for part in result.content]
    block = {"type": "tool_result", "tool_use_id": result.call_id, "content": content}
    return block if result.status == "ok" else {**block, "is_error": True}


def _block(content: Content) -> _Json:
    if isinstance(part := media.text_or_media(content), str):
        return _text(part)
    media_type = part.media_type
    source = {"type": "base64", "media_type": media_type, "data": media.base64_json(part)}
    if media_type.startswith("image/"):
        return {"type": "image", "source": source}
    title = {"title": part.name} if isinstance(part, FilePart) and part.name else {}
    return {"type": "document", "source": source, **title}
