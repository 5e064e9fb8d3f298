"""A `Request` as a Chat Completions body."""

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
    TextPart,
    ToolCall,
    ToolResultMessage,
)
from .. import media
from ..format import Settings, merge_body
from ..history_cache import HistoryCache
from ..openai_rules import cache_key, fit_output
from ..request import Request, ToolSpec, encoded_tools, instructions_with_schema, several_replies
from ..rules import Rules, rules_for

_Json = dict[str, Any]


# Gemini refuses a call that has no signature; this is its documented stand-in for one.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def encode(request: Request, settings: Settings, cache: HistoryCache) -> bytes:
    rules = rules_for("chat", settings.vendor, settings.model)
    cache.prepare(request.messages, settings.origin, re.compile(rules.valid_id))
    messages = cache.items(_messages, rules)
    response_format, instructions = _output_format(request, rules, cache)
    if instructions.strip():
        messages.insert(0, {"role": "system", "content": instructions})
    own: _Json = {
        "model": settings.model,
        "messages": messages,
        "tools": encoded_tools(request.tools, _tool) or None,
        "tool_choice": _tool_choice(settings.tool_choice),
        "response_format": response_format,
        "stream": True,
        "prompt_cache_key": cache_key(request, settings.vendor, cache),
        rules.max_tokens_field: settings.max_tokens,
        "temperature": settings.temperature,
        **_effort(request, settings, rules),
    }
    if settings.extra_body.get("stream", True) and rules.takes_stream_options:
        own["stream_options"] = {"include_usage": True}
    body = merge_body(own, settings.extra_body)
    if body.get("n") not in (None, 1):
        raise several_replies("n")
    return json.dumps(body)


def _effort(request: Request, settings: Settings, rules: Rules) -> Mapping[str, Any]:
    effort = settings.reasoning_effort
    if rules.thinking_off_fields and (effort == "none" or settings.forces_call):
        return rules.thinking_off_fields
    if effort is None or not rules.takes_effort:
        needs_none = request.tools and rules.tools_need_no_effort
        return {"reasoning_effort": "none" if needs_none else None}
    effort = rules.efforts.get(effort, effort)
    if rules.nests_effort:
        return {"reasoning": {"effort": effort}}
    return {"reasoning_effort": effort}


def _output_format(request: Request, rules: Rules, cache: HistoryCache) -> tuple[_Json | None, str]:
    """The `response_format`, and the instructions, which carry the schema where it cannot."""
    if request.output_schema is None:
        return None, request.instructions
    kind = rules.response_format
    if kind is None or (request.tools and not rules.format_beside_tools):
        return None, instructions_with_schema(request)
    if kind == "json_object":
        return {"type": kind}, instructions_with_schema(request)
    wanted = {"name": "output", "schema": fit_output(request.output_schema, cache)}
    words = request.instructions if rules.shows_schema else instructions_with_schema(request)
    return {"type": kind, kind: wanted}, words


def _tool_choice(choice: str | None) -> _Json | str | None:
    if choice in (None, "auto", "none", "required"):
        return choice
    return {"type": "function", "function": {"name": choice}}


def _tool(tool: ToolSpec) -> _Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    return {"type": "function", "function": function}


def _messages(history: Iterable[Message], _is_start: bool, rules: Rules) -> list[_Json]:
    messages: list[_Json] = []
    # All that the user side says before the next reply goes as one message: nothing may come
    # between a step's results, and many chat templates refuse two user messages in a row.
    said: list[Content] = []
    for message in history:
        if isinstance(message, ToolResultMessage):
            messages.append(_result(message, said))
        elif not isinstance(message, AssistantMessage):
            said += message.content
        elif reply := _reply(message, rules):
            _add_user(messages, said, rules)
            messages.append(reply)
            said = []
    _add_user(messages, said, rules)
    return messages


def _result(result: ToolResultMessage, said: list[Content]) -> _Json:
    """A tool message, which holds only text. Images and files are added to `said`."""
    lines = []
    for part in map(media.text_or_media, result.content):
        if isinstance(part, str):
            lines.append(part)
        else:
            lines.append(f"[{part.media_type}: attached to the next user message]")
            said += (TextPart(f"From the result of {result.name} ({result.call_id}):"), part)
    text = "\n".join(lines)
    content = text if result.status == "ok" else f"Error: {text}"  # the format has no flag for it
    return {"role": "tool", "tool_call_id": result.call_id, "content": content}


def _add_user(messages: list[_Json], said: list[Content], rules: Rules) -> None:
    if not said:
        return
    if not rules.takes_user_after_tool and messages and messages[-1]["role"] == "tool":
        messages.append({"role": "assistant", "content": "OK."})
    blocks = [_block(part, rules) for part in said]
    texts = [block["text"] for block in blocks if block["type"] == "text"]
    # A plain string where that will do, since text-only servers take nothing else.
    content = "\n\n".join(texts) if len(texts) == len(blocks) else blocks
    messages.append({"role": "user", "content": content})


def _block(content: Content, rules: Rules) -> _Json:
    if isinstance(part := media.text_or_media(content), str):
        return {"type": "text", "text": part}
    if audio_format := media.CHAT_AUDIO.get(part.media_type):
        audio = {"data": media.base64_json(part), "format": audio_format}
        return {"type": "input_audio", "input_audio": audio}
    url = media.data_url_json(part)
    if media.is_image(part):
        return {"type": "image_url", "image_url": {"url": url}}
    if rules.files == "document_url":
        return {"type": "document_url", "document_url": url}
    return {"type": "file", "file": {"filename": media.file_name(part), "file_data": url}}


def _reply(message: AssistantMessage, rules: Rules) -> _Json | None:
    text = reasoning = ""
    reasoning_field = "reasoning_content"
    calls: list[_Json] = []
    reply: _Json = {"role": "assistant", "content": None}
    for part in message.content:
        if isinstance(part, TextPart):
            text += part.text
        elif isinstance(part, ToolCall):
            function = {"name": part.name, "arguments": part.arguments_json}
            call = {"id": part.id, "type": "function", "function": function}
            calls.append({**call, **part.provider_data} if part.provider_data else call)
        elif isinstance(part, ReasoningPart):
            reasoning += part.text
            reasoning_field = (part.provider_data or {}).get("field", reasoning_field)
        elif isinstance(part, ProviderPart):
            reply.update(part.provider_data)
            reply.pop("audio", None)  # its transcript is the text
    if text.strip():
        reply["content"] = text
    elif not calls:
        return None
    if calls:
        reply["tool_calls"] = calls
        if rules.signs_calls:
            calls[0].setdefault("extra_content", _UNSIGNED)
    for name, value in rules.reply_fields.items():
        reply.setdefault(name, value)
    if reasoning and "reasoning_details" not in reply:
        _add_reasoning(reply, reasoning, reasoning_field)
    return reply


def _add_reasoning(reply: _Json, reasoning: str, field: str) -> None:
    """Put reasoning back where it came from: servers refuse each other's fields."""
    if field != "thinking":
        reply[field] = reasoning
        return
    blocks: list[_Json] = [{"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]}]
    if reply["content"]:
        blocks.append({"type": "text", "text": reply["content"]})
    reply["content"] = blocks
