"""A `Request` as a Chat Completions body."""

import re
from collections.abc import Iterable
from typing import Any

from ..._values import json
from ..._values.errors import ConfigError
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
from ..history_cache import ANY_ID, HistoryCache
from ..request import (
    Request,
    ToolSpec,
    instructions_with_schema,
)

_Json = dict[str, Any]

_OPENAI = ("openai", "azure")
_VALID_IDS = {"mistral": re.compile(r"[A-Za-z0-9]{9}")} | dict.fromkeys(
    _OPENAI, re.compile(r".{1,40}")
)
# These refuse a response_format beside tools, or then never call one.
_FORMAT_EXCLUDES_TOOLS = ("deepseek", "google", "groq", "mistral", "ollama")
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}
# Gemini refuses a call that has no signature; this is its documented stand-in for one.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def encode(request: Request, settings: Settings, cache: HistoryCache) -> bytes:
    """The JSON body of a streaming request."""
    vendor = settings.vendor
    history = cache.prepare(request.messages, settings.origin, _VALID_IDS.get(vendor, ANY_ID))
    messages = _messages(history, vendor, cache.encoded(vendor))
    response_format, instructions = _output_format(request, vendor)
    if instructions.strip():
        messages.insert(0, {"role": "system", "content": instructions})
    effort = settings.reasoning_effort
    own: _Json = {
        "model": settings.model,
        "messages": messages,
        "tools": [_tool(tool) for tool in request.tools] or None,
        "tool_choice": _tool_choice(settings.tool_choice),
        "response_format": response_format,
        "stream": True,
        "max_completion_tokens" if vendor in _OPENAI else "max_tokens": settings.max_tokens,
        "temperature": settings.temperature,
    }
    if effort and vendor == "openrouter":
        own["reasoning"] = {"effort": effort}
    else:
        own["reasoning_effort"] = effort
    # Mistral refuses the option, and sends usage unasked.
    if settings.extra_body.get("stream", True) and vendor != "mistral":
        own["stream_options"] = {"include_usage": True}
    body = merge_body(own, settings.extra_body)
    if body.get("n") not in (None, 1):
        raise ConfigError(
            "A turn can follow only one reply at a time.",
            next_action='Remove "n" from extra_body=, and run several turns instead.',
        )
    return json.dumps(body)


def _output_format(request: Request, vendor: str) -> tuple[_Json | None, str]:
    """The `response_format`, and the instructions, which carry the schema where it cannot."""
    schema = request.output_schema
    if schema is None:
        return None, request.instructions
    if request.tools and vendor in _FORMAT_EXCLUDES_TOOLS:
        return None, instructions_with_schema(request)
    if vendor == "deepseek":
        return {"type": "json_object"}, instructions_with_schema(request)
    # OpenAI shows the model the schema; other servers may only constrain it, or do nothing.
    instructions = request.instructions if vendor in _OPENAI else instructions_with_schema(request)
    return {
        "type": "json_schema",
        "json_schema": {"name": "output", "schema": schema},
    }, instructions


def _tool_choice(choice: str | None) -> _Json | str | None:
    if choice in (None, "auto", "none", "required"):
        return choice
    return {"type": "function", "function": {"name": choice}}


def _tool(tool: ToolSpec) -> _Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    return {"type": "function", "function": function}


def _messages(history: Iterable[Message], vendor: str, encoded: dict[int, _Json]) -> list[_Json]:
    messages: list[_Json] = []
    # All that the user side says before the next reply goes as one message: nothing may come
    # between a step's results, and many chat templates refuse two user messages in a row.
    said: list[Content] = []
    for message in history:
        if not said and (known := encoded.get(id(message))):
            messages.append(known)
        elif isinstance(message, ToolResultMessage):
            messages.append(_result(message, said))
            if not said:
                encoded[id(message)] = messages[-1]
        elif not isinstance(message, AssistantMessage):
            said += message.content
        elif reply := _reply(message, vendor):
            encoded[id(message)] = reply
            if said:
                _add_user(messages, said, vendor)
                said = []
            messages.append(reply)
    if said:
        _add_user(messages, said, vendor)
    return messages


def _result(result: ToolResultMessage, said: list[Content]) -> _Json:
    """A tool message, which holds only text. Images and files are added to `said`."""
    lines = []
    for part in result.content:
        if isinstance(part, TextPart):
            lines.append(part.text)
        elif (text := media.file_as_text(part)) is not None:
            lines.append(text)
        else:
            lines.append(f"[{part.media_type}: attached to the next user message]")
            said += (TextPart(f"From the result of {result.name} ({result.call_id}):"), part)
    text = "\n".join(lines)
    content = text if result.status == "ok" else f"Error: {text}"  # the format has no flag for it
    return {"role": "tool", "tool_call_id": result.call_id, "content": content}


def _add_user(messages: list[_Json], said: list[Content], vendor: str) -> None:
    if vendor == "mistral" and messages and messages[-1]["role"] == "tool":
        messages.append({"role": "assistant", "content": "OK."})  # it refuses user after tool
    blocks = [_block(part, vendor) for part in said]
    texts = [block["text"] for block in blocks if block["type"] == "text"]
    # A plain string where that will do, since text-only servers take nothing else.
    content = "\n\n".join(texts) if len(texts) == len(blocks) else blocks
    messages.append({"role": "user", "content": content})


def _block(part: Content, vendor: str) -> _Json:
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    if (text := media.file_as_text(part)) is not None:
        return {"type": "text", "text": text}
    if audio_format := _AUDIO_FORMATS.get(part.media_type):
        return {
            "type": "input_audio",
            "input_audio": {"data": media.as_base64(part), "format": audio_format},
        }
    url = media.data_url(part)
    if media.is_image(part):
        return {"type": "image_url", "image_url": {"url": url}}
    if vendor == "mistral":
        return {"type": "document_url", "document_url": url}
    if part.media_type != "application/pdf" and vendor in _OPENAI:
        raise media.cannot_carry(part, "Chat Completions", "text, an image, a PDF, WAV or MP3")
    return {"type": "file", "file": {"filename": media.file_name(part), "file_data": url}}


def _reply(message: AssistantMessage, vendor: str) -> _Json | None:
    text = reasoning = ""
    reasoning_field = "reasoning_content"
    calls: list[_Json] = []
    reply: _Json = {"role": "assistant", "content": None}
    for part in message.content:
        if isinstance(part, TextPart):
            text += part.text
        elif isinstance(part, ToolCall):
            calls.append(_call(part))
        elif isinstance(part, ReasoningPart):
            reasoning += part.text
            reasoning_field = (part.provider_data or {}).get("field", reasoning_field)
        elif isinstance(part, ProviderPart):
            reply.update(part.provider_data)
    if text.strip():
        reply["content"] = text
    elif not calls:
        return None
    if calls:
        reply["tool_calls"] = calls
        if vendor == "deepseek":  # which wants the field even when someone else made the call
            reply["reasoning_content"] = ""
        elif vendor in ("gemini", "google"):
            calls[0].setdefault("extra_content", _UNSIGNED)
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


def _call(call: ToolCall) -> _Json:
    function = {"name": call.name, "arguments": call.arguments_json}
    return {"id": call.id, "type": "function", "function": function, **(call.provider_data or {})}
