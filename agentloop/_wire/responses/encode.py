"""A `Request` as a Responses body. Nothing is stored, so each item goes back whole."""

import re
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
from ..openai_rules import cache_key, fit_output
from ..request import Request, ToolSpec, encoded_tools, instructions_with_schema
from ..rules import Rules, rules_for
from ..sources import objects_in

_Json = dict[str, Any]

VALID_ID = re.compile(r".{1,64}")

# The `openai` SDK's input types. They also list an image's settings, but some servers refuse those
# (Yeachan-Heo/gajae-code#1688), and none needs them.
INPUT_FIELDS = {
    "image_generation_call": ("result",),
    "code_interpreter_call": ("code", "container_id", "outputs"),
}

# Strict mode: the `openai` SDK's types, and community.openai.com/t/1366742 for literals. The bounds
# on depth and size are well inside the provider's.
STRICT_KEYWORDS = {
    *("type", "title", "description", "enum", "const", "anyOf", "$defs", "items"),
    *("properties", "required", "additionalProperties"),
}
STRICT_REFUSED_IN_LITERALS = re.compile(r'["\\\x00-\x1f]')
STRICT_MAX_DEPTH = 5
STRICT_MAX_CHARACTERS = 5000
STRICT_MAX_LITERALS = 1000


def encode(request: Request, settings: Settings, cache: HistoryCache) -> bytes:
    rules = rules_for("responses", settings.vendor, settings.model)
    cache.prepare(request.messages, settings.origin, VALID_ID)
    text, instructions = _output_format(request, rules, cache)
    body = {
        "model": settings.model,
        "instructions": instructions if instructions.strip() else None,
        "tools": _tools(request, settings.extra_body.get("tools")) or None,
        "input": cache.items(_items, rules),
        "stream": True,
        "store": False,
        "prompt_cache_key": cache_key(request, settings.vendor, cache),
        "include": ["reasoning.encrypted_content"] if rules.can_encrypt else None,
        "tool_choice": _tool_choice(settings.tool_choice),
        "text": text,
        "reasoning": _reasoning(settings, rules),
        "max_output_tokens": settings.max_tokens,
        "temperature": settings.temperature,
    }
    return json.dumps(merge_body(body, _beside_ours(settings.extra_body, body)))


def _items(history: Iterable[Message], _is_start: bool, rules: Rules) -> list[_Json]:
    items: list[_Json] = []
    for message in history:
        if isinstance(message, AssistantMessage):
            items += _reply(message, rules)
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


def _tools(request: Request, extra: object) -> list[Any]:
    """A search that `extra_body` sets up stands for ours."""
    tools = encoded_tools(request.tools, _tool)
    given = (str(each.get("type")) for each in objects_in(extra))
    if request.web_search and not any(kind.startswith("web_search") for kind in given):
        tools.append({"type": "web_search"})
    return tools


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


def _output_format(request: Request, rules: Rules, cache: HistoryCache) -> tuple[_Json | None, str]:
    """The `text` field, and the instructions, which carry the schema where it cannot."""
    if request.output_schema is None:
        return None, request.instructions
    blocks_tools = (request.tools or request.web_search) and not rules.format_beside_tools
    if blocks_tools or rules.response_format is None:
        return None, instructions_with_schema(request)
    schema = fit_output(request.output_schema, cache)
    wanted = {"name": "output", "schema": schema, "strict": is_strict(schema)}
    return {"format": {"type": "json_schema", **wanted}}, request.instructions


def _reasoning(settings: Settings, rules: Rules) -> _Json | None:
    effort = settings.reasoning_effort
    if not rules.forces_while_thinking and settings.forces_call:
        effort = "none"
    return {"effort": rules.efforts.get(effort, effort)} if effort else None


def _content(parts: tuple[Content, ...], separator: str = "\n\n") -> str | list[_Json]:
    blocks = [_block(part) for part in parts]
    texts = [block["text"] for block in blocks if block["type"] == "input_text"]
    # A plain string where that will do, since text-only servers take nothing else.
    return separator.join(texts) if len(texts) == len(blocks) else blocks


def _block(content: Content) -> _Json:
    if isinstance(part := media.text_or_media(content), str):
        return {"type": "input_text", "text": part}
    if media.is_image(part):
        return {"type": "input_image", "image_url": media.data_url_json(part), "detail": "auto"}
    name = media.file_name(part)
    return {"type": "input_file", "filename": name, "file_data": media.data_url_json(part)}


def _result(result: ToolResultMessage) -> _Json:
    output = _content(result.content, "\n")
    if result.status != "ok":  # the format has no flag for it
        label = {"type": "input_text", "text": "Error:"}
        output = f"Error: {output}" if isinstance(output, str) else [label, *output]
    return {"type": "function_call_output", "call_id": result.call_id, "output": output}


def _reply(message: AssistantMessage, rules: Rules) -> list[_Json]:
    """OpenAI ties reasoning to the next item by their ids, and refuses either one alone."""
    items: list[_Json] = []
    after_reasoning: bool | None = None  # whether the latest reasoning, if any, was sent
    for part, can_go in zip(message.content, _sendable(message, rules), strict=True):
        if isinstance(part, ReasoningPart):
            after_reasoning = can_go
        elif isinstance(part, ProviderPart) and after_reasoning is False and rules.ties_reasoning:
            continue  # it cannot go without its id
        if can_go:
            items.append(_item(part, with_id=bool(after_reasoning)))
    if rules.wants_calls_last:
        items.sort(key=lambda item: item.get("type") == "function_call")
    return items


def _sendable(message: AssistantMessage, rules: Rules) -> list[bool]:
    """Whether each part can go back. Reasoning needs whatever came directly after it."""
    items = [part.provider_data for part in message.content if isinstance(part, ProviderPart)]
    answered = {str(x.get("call_id")) for x in items if str(x.get("type")).endswith("_output")}
    answered -= {str(item.get("call_id")) for item in items if _has_failed(item)}
    is_whole = message.finish_reason not in ("interrupted", "refusal")  # which lose their calls
    verdicts: list[bool] = []
    follower: ReplyPart | None = None
    for part in reversed(message.content):
        if isinstance(part, ReasoningPart):
            can_go = is_whole and follower is not None and _can_replay(part, follower, rules)
        else:
            can_go = not _is_left_out(part, answered)
        if can_go:
            follower = part
        elif rules.ties_reasoning:  # other servers put an empty message before a call
            follower = None
        verdicts.append(can_go)
    return verdicts[::-1]


def _has_failed(item: Mapping[str, Any]) -> bool:
    """The server would look for such an item by its id, in vain (can1357/oh-my-pi#3226)."""
    if item.get("type") == "image_generation_call":
        return not item.get("result")
    return item.get("status") == "failed"


def _is_left_out(part: ReplyPart, answered: set[str]) -> bool:
    if isinstance(part, ProviderPart):  # one that waits for an answer would be refused for ever
        item = part.provider_data
        waits = bool(item.get("call_id")) and str(item["call_id"]) not in answered
        return waits or _has_failed(item) or item.get("type") == "mcp_approval_request"
    return isinstance(part, TextPart) and not part.text.strip()


def _can_replay(part: ReasoningPart, follower: ReplyPart, rules: Rules) -> bool:
    data = part.provider_data or {}
    if rules.ties_reasoning:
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
    if fields := INPUT_FIELDS.get(str(item.get("type"))):
        return {name: item[name] for name in ("type", "id", "status", *fields) if name in item}
    item.pop("created_by", None)
    action = item.get("action")
    if isinstance(action, dict) and isinstance(sources := action.get("sources"), list):
        pages = [source for source in sources if isinstance(source, dict) and "url" in source]
        item["action"] = {**action, "sources": pages}
    return item


def is_strict(schema: Mapping[str, Any]) -> bool:
    """In doubt, false: the loop validates what comes back either way."""
    literals: list[object] = []
    return (
        schema.get("type") == "object"
        and "anyOf" not in schema
        and _fits(schema, 0, schema.get("$defs", {}), literals)
        and len(str(schema)) <= STRICT_MAX_CHARACTERS
        and len(literals) <= STRICT_MAX_LITERALS
        and all(map(_is_plain, literals))
    )


def _is_plain(literal: object) -> bool:
    if isinstance(literal, str):
        return not STRICT_REFUSED_IN_LITERALS.search(literal)
    return isinstance(literal, int | float | None)


def _fits(schema: Any, depth: int, definitions: Mapping[str, Any], literals: list[object]) -> bool:
    """Adds to `literals` the keys and values that the model would have to write exactly."""
    if not isinstance(schema, Mapping) or depth > STRICT_MAX_DEPTH:
        return False
    if schema.keys() == {"$ref"}:
        home, _, name = str(schema["$ref"]).rpartition("/")
        return home == "#/$defs" and name in definitions
    if not (schema.keys() <= STRICT_KEYWORDS and schema.keys() & {"type", "anyOf"}):
        return False
    types = schema.get("type", ())
    if not isinstance(types, str | list | tuple):
        return False
    literals += schema.get("enum", ())
    if "const" in schema:
        literals.append(schema["const"])
    children = [*schema.get("anyOf", ()), *schema.get("$defs", {}).values()]
    if "array" in types or "items" in schema:
        children.append(schema.get("items"))
    if "object" in types or "properties" in schema:
        properties = schema.get("properties")
        if properties is None or schema.get("additionalProperties") is not False:
            return False
        if sorted(map(str, schema.get("required", ()))) != sorted(properties):
            return False
        literals += properties
        children += properties.values()
    return all(_fits(child, depth + 1, definitions, literals) for child in children)
