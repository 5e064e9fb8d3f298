"""A history as the `messages` of a Messages request."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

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
from ..format import Settings, add_blocks
from ..history_cache import HistoryCache
from ..request import Request

_Json = dict[str, Any]

_VALID_ID = re.compile(r"[A-Za-z0-9_-]+")
_THINKING = ("thinking", "redacted_thinking")


def encode_history(
    request: Request, settings: Settings, cache: HistoryCache
) -> tuple[list[_Json], str | None]:
    """Messages whose roles alternate from a user's, and the container of any unfinished work."""
    history = cache.prepare(request.messages, settings.origin, _VALID_ID)
    # Without server tools, nothing that is sent for a reply depends on the messages after it.
    resumed = _resumed_reply(history, settings.origin) if cache.provider_data else []
    unfinished = list(_provider_data(resumed))
    uses, results = (_server_ids(cache.provider_data, field) for field in ("id", "tool_use_id"))
    live = (uses & results) | _server_ids(unfinished, "id")
    messages = cache.items(_messages, live, settings.vendor)
    if messages[-1]["role"] == "assistant":
        last = messages[-1]["content"][-1]
        if not _resumed_reply(history, settings.origin):
            # It would be taken as a prefill, which newer models refuse.
            messages.append({"role": "user", "content": [_text("Continue.")]})
        elif last["type"] == "text":
            last["text"] = last["text"].rstrip()  # trailing space is refused here
    containers = [data["container"] for data in unfinished if "type" not in data]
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


def _provider_data(history: Iterable[Message]) -> Iterator[Mapping[str, Any]]:
    for message in history:
        for part in message.content:
            if isinstance(part, ProviderPart):
                yield part.provider_data


def _server_ids(blocks: Iterable[Mapping[str, Any]], field: str) -> set[str]:
    return {str(data[field]) for data in blocks if field in data}


def _reply(message: AssistantMessage, live: set[str], vendor: str) -> list[_Json]:
    """`live` holds the ids of server tool uses to send: half of a pair is refused."""
    takes_unsigned = vendor not in ("anthropic", "vertex") and message.finish_reason != "length"
    blocks: list[_Json] = []
    for part in message.content:
        data = dict(part.provider_data or {})
        caller = data.get("caller")
        if isinstance(caller, dict) and "tool_id" in caller and str(caller["tool_id"]) not in live:
            del data["caller"]
        if isinstance(part, TextPart):
            if part.text.strip():
                blocks.append(_cited(part.text, data.get("citations")))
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
            use_id = data.get("id" if data["type"].endswith("tool_use") else "tool_use_id")
            if use_id is None or str(use_id) in live:
                blocks.append(data)
    while blocks and blocks[-1]["type"] in _THINKING:  # a message may not end with one
        blocks.pop()
    return blocks


def _text(text: str) -> _Json:
    return {"type": "text", "text": text}


def _cited(text: str, citations: Iterable[Any] | None) -> _Json:
    # Replies name a cited document's file, but requests may not.
    sent = [
        {name: value for name, value in citation.items() if name != "file_id"}
        for citation in citations or ()
        if isinstance(citation, Mapping)
    ]
    return {**_text(text), "citations": sent} if sent else _text(text)


def _result(result: ToolResultMessage) -> _Json:
    content = [_block(part) for part in result.content]
    block = {"type": "tool_result", "tool_use_id": result.call_id, "content": content}
    return block if result.status == "ok" else {**block, "is_error": True}


def _block(part: Content) -> _Json:
    if isinstance(part, TextPart):
        return _text(part.text)
    if (text := media.file_as_text(part)) is not None:
        return _text(text)
    media_type = part.media_type
    source = {"type": "base64", "media_type": media_type, "data": media.as_base64(part)}
    if media_type.startswith("image/"):
        return {"type": "image", "source": source}
    title = {"title": part.name} if isinstance(part, FilePart) and part.name else {}
    return {"type": "document", "source": source, **title}
