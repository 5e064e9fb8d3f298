"""A `Request` as a Responses body. Nothing is stored, so each item goes back whole."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..._values import json
from ..._values.messages import (
    AssistantMessage,
    Content,
    Message,
    ProviderPart,
    ReasoningPart,
    ReplyPart,
    TextPart,
    ToolCall,
    ToolResultMessage,
)
from .. import media
from ..format import Settings, merge_body
from ..history_cache import HistoryCache
from ..openai_rules import fit_output, holds_for
from ..request import Request, ToolSpec, encoded_tools, instructions_with_schema
from .rules import DIALECTS, NEVER_REASONS, UNKNOWN, VALID_ID, Dialect
from .strict import is_strict

_Json = dict[str, Any]


def encode(request: Request, settings: Settings, cache: HistoryCache) -> bytes:
    """The JSON body of a streaming request."""
    dialect = DIALECTS.get(settings.vendor, UNKNOWN)
    cache.prepare(request.messages, settings.origin, VALID_ID)
    can_encrypt = dialect.can_encrypt and not NEVER_REASONS.match(settings.model)
    text, instructions = _output_format(request, settings.model, dialect, cache)
    body = {
        "model": settings.model,
        "instructions": instructions if instructions.strip() else None,
        "tools": encoded_tools(request.tools, _tool) or None,
        "input": cache.items(_items, dialect),
        "stream": True,
        "store": False,
        "include": ["reasoning.encrypted_content"] if can_encrypt else None,
        "tool_choice": _tool_choice(settings.tool_choice),
        "text": text,
        "reasoning": _reasoning(settings, dialect),
        "max_output_tokens": settings.max_tokens,
        "temperature": settings.temperature,
    }
    return json.dumps(merge_body(body, _beside_ours(settings.extra_body, body)))


def _items(history: Iterable[Message], _is_start: bool, dialect: Dialect) -> list[_Json]:
    items: list[_Json] = []
    for message in history:
        if isinstance(message, AssistantMessage):
            items += _reply(message, dialect)
        elif isinstance(message, ToolResultMessage):
            items.append(_result(message))
        else:
            items.append({"type": "message", "role": "user", "content": _content(message.content)})
    return items


def _beside_ours(extra_body: Mapping[str, Any], body: _Json) -> _Json:
    """Asking for a summary, a verbosity or sources must not undo our share of the same field."""
    extra = dict(extra_body)
    for name in ("reasoning", "text"):
        if body[name] and isinstance(extra.get(name), dict):
            extra[name] = merge_body(body[name], extra[name])
    if body["include"] and isinstance(extra.get("include"), list):
        others = [name for name in extra["include"] if name not in body["include"]]
        extra["include"] = body["include"] + others
    return extra


def _tool(tool: ToolSpec) -> _Json:
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.schema,
        "strict": is_strict(tool.schema),  # left out, it would make optional arguments required
    }


def _tool_choice(choice: str | None) -> str | _Json | None:
    if choice in (None, "auto", "none", "required"):
        return choice
    return {"type": "function", "name": choice}


def _output_format(
    request: Request, model: str, dialect: Dialect, cache: HistoryCache
) -> tuple[_Json | None, str]:
    """The `text` field, and the instructions, which carry the schema where it cannot."""
    if request.output_schema is None:
        return None, request.instructions
    blocks_tools = request.tools and not holds_for(dialect.format_beside_tools, model)
    if blocks_tools or not dialect.streams_format:
        return None, instructions_with_schema(request)
    schema = fit_output(request.output_schema, cache)
    wanted = {"name": "output", "schema": schema, "strict": is_strict(schema)}
    return {"format": {"type": "json_schema", **wanted}}, request.instructions


def _reasoning(settings: Settings, dialect: Dialect) -> _Json | None:
    effort = settings.reasoning_effort
    if not dialect.forces_while_thinking and settings.forces_call:
        effort = "none"
    return {"effort": dialect.efforts.get(effort, effort)} if effort else None


def _content(parts: tuple[Content, ...], separator: str = "\n\n") -> str | list[_Json]:
    blocks = [_block(part) for part in parts]
    texts = [block["text"] for block in blocks if block["type"] == "input_text"]
    # A plain string where that will do, since text-only servers take nothing else.
    return separator.join(texts) if len(texts) == len(blocks) else blocks


def _block(part: Content) -> _Json:
    if isinstance(part, TextPart):
        return {"type": "input_text", "text": part.text}
    if (text := media.file_as_text(part)) is not None:
        return {"type": "input_text", "text": text}
    if media.is_image(part):
        return {"type": "input_image", "image_url": media.data_url(part), "detail": "auto"}
    name = media.file_name(part)
    return {"type": "input_file", "filename": name, "file_data": media.data_url(part)}


def _result(result: ToolResultMessage) -> _Json:
    output = _content(result.content, "\n")
    if result.status != "ok":  # the format has no flag for it
        label = {"type": "input_text", "text": "Error:"}
        output = f"Error: {output}" if isinstance(output, str) else [label, *output]
    return {"type": "function_call_output", "call_id": result.call_id, "output": output}


def _reply(message: AssistantMessage, dialect: Dialect) -> list[_Json]:
    """OpenAI ties reasoning to the next item by their ids, and refuses either one alone."""
    items: list[_Json] = []
    after_reasoning: bool | None = None  # whether the latest reasoning, if any, was sent
    for part, can_go in zip(message.content, _sendable(message, dialect), strict=True):
        if isinstance(part, ReasoningPart):
            after_reasoning = can_go
        elif isinstance(part, ProviderPart) and after_reasoning is False and dialect.ties_reasoning:
            continue  # it cannot go without its id
        if can_go:
            items.append(_item(part, with_id=bool(after_reasoning)))
    if dialect.wants_calls_last:
        items.sort(key=lambda item: item.get("type") == "function_call")
    return items


def _sendable(message: AssistantMessage, dialect: Dialect) -> list[bool]:
    """Whether each part can go back. Reasoning needs whatever came directly after it."""
    answered = {
        str(part.provider_data.get("call_id"))
        for part in message.content
        if isinstance(part, ProviderPart) and _is_output(part.provider_data)
    }
    is_whole = message.finish_reason not in ("interrupted", "refusal")  # which lose their calls
    verdicts: list[bool] = []
    follower: ReplyPart | None = None
    for part in reversed(message.content):
        if isinstance(part, ReasoningPart):
            can_go = is_whole and follower is not None and _can_replay(part, follower, dialect)
        else:
            can_go = not _is_left_out(part, answered)
        if can_go:
            follower = part
        elif dialect.ties_reasoning:  # other servers put an empty message before a call
            follower = None
        verdicts.append(can_go)
    return verdicts[::-1]


def _is_output(item: Mapping[str, Any]) -> bool:
    return str(item.get("type")).endswith("_output")


def _is_left_out(part: ReplyPart, answered: set[str]) -> bool:
    if isinstance(part, ProviderPart):  # one that waits for an answer would be refused for ever
        item = part.provider_data
        waits = bool(item.get("call_id")) and str(item["call_id"]) not in answered
        return waits or item.get("type") == "mcp_approval_request"
    return isinstance(part, TextPart) and not part.text.strip()


def _can_replay(part: ReasoningPart, follower: ReplyPart, dialect: Dialect) -> bool:
    data = part.provider_data or {}
    if dialect.ties_reasoning:
        return bool(part.signature and data.get("id") and (follower.provider_data or {}).get("id"))
    # With only a summary the server would look for it by id. Open models take their own words.
    return bool(part.signature or data.get("content"))


def _item(part: ReplyPart, *, with_id: bool) -> _Json:
    data = dict(part.provider_data or {})
    if isinstance(part, ProviderPart):
        return _as_input(data)
    if isinstance(part, ReasoningPart):
        signature = {"encrypted_content": part.signature} if part.signature else {}
        return {"type": "reasoning", "summary": [], **data, **signature}
    if not with_id:
        data.pop("id", None)
    if isinstance(part, ToolCall):
        call = {"call_id": part.id, "name": part.name, "arguments": part.arguments_json}
        return {"type": "function_call", **data, **call}
    message = {"type": "message", "role": "assistant", **data}
    if "id" not in data:
        return {**message, "content": part.text}
    block = {"type": "output_text", "text": part.text, "annotations": []}
    return {**message, "status": "completed", "content": [block]}


def _as_input(item: _Json) -> _Json:
    """An unmodelled item, without what the API sends but does not list as input."""
    item.pop("created_by", None)
    action = item.get("action")
    if isinstance(action, dict) and isinstance(sources := action.get("sources"), list):
        pages = [source for source in sources if isinstance(source, dict) and "url" in source]
        item["action"] = {**action, "sources": pages}
    return item
