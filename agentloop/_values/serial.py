"""The stored form of messages and events: versioned JSON objects, tagged by `type`.

Tags and field names are a released format. Add to them; never rename or remove one.
A reader ignores fields that it does not know.
"""

import functools
import typing
from collections.abc import Iterable, Mapping
from json import loads
from typing import Any

import attrs
import msgspec

from . import events, json, messages
from .errors import HistoryError
from .events import Event
from .history import require_messages
from .messages import Message
from .usage import Usage

FORMAT_VERSION = 1

_PARTS: dict[str, type] = {
    "text": messages.TextPart,
    "image": messages.ImagePart,
    "file": messages.FilePart,
    "reasoning": messages.ReasoningPart,
    "tool_call": messages.ToolCall,
    "provider": messages.ProviderPart,
}
_MESSAGES: dict[str, type] = {
    "user": messages.UserMessage,
    "assistant": messages.AssistantMessage,
    "tool_result": messages.ToolResultMessage,
}
_EVENTS: dict[str, type] = {
    "turn_started": events.TurnStarted,
    "step_started": events.StepStarted,
    "text_delta": events.TextDelta,
    "reasoning_delta": events.ReasoningDelta,
    "tool_call_delta": events.ToolCallDelta,
    "hosted_tool_called": events.HostedToolCalled,
    "retrying": events.Retrying,
    "media_left_out": events.MediaLeftOut,
    "compacted": events.Compacted,
    "step_finished": events.StepFinished,
    "tool_started": events.ToolStarted,
    "tool_backgrounded": events.ToolBackgrounded,
    "custom": events.CustomEvent,
    "tool_finished": events.ToolFinished,
    "steered": events.Steered,
    "handed_off": events.HandedOff,
    "subagent": events.SubagentEvent,
    "turn_finished": events.TurnFinished,
}
_SEQUENCES: dict[str, Mapping[str, type]] = {
    "content": _PARTS,
    "hosted_calls": {"tool_call": messages.ToolCall},
    "subagent_history": _MESSAGES,
    "subagent_calls": _MESSAGES,
}
_TAGS = {cls: tag for table in (_PARTS, _MESSAGES, _EVENTS) for tag, cls in table.items()}
_FIELDS = {
    cls: [(field.name, field.alias, field.default is None) for field in attrs.fields(cls)]
    for cls in _TAGS
}


def _to_plain(value: Any, allowed: Mapping[str, type]) -> dict[str, Any]:
    tag = _TAGS.get(type(value))
    if tag not in allowed:
        names = ", ".join(cls.__name__ for cls in allowed.values())
        raise TypeError(f"Cannot dump a {type(value).__name__}. Pass one of {names}.")
    plain: dict[str, Any] = {"type": tag}
    for name, alias, is_optional in _FIELDS[type(value)]:
        item = getattr(value, name)
        if name in ("citations", "hosted_calls") and not item:
            continue
        if name in _SEQUENCES and item is not None:
            item = [_to_plain(each, _SEQUENCES[name]) for each in item]
        elif name == "event":
            item = _to_plain(item, _EVENTS)
        elif name == "usage":
            item = _plain_usage(item)
        if item is not None or not is_optional:
            plain[alias] = item
    return plain


def _plain_usage(usage: Usage) -> dict[str, Any]:
    plain = attrs.asdict(usage, recurse=False, filter=lambda _, x: x is not None and x is not False)
    plain["by_model"] = {name: _plain_usage(each) for name, each in usage.by_model.items()}
    return dict(sorted(plain.items()))  # sorted, as the released format has them


@functools.cache
def _field_types(cls: type) -> dict[str, Any]:
    hints = typing.get_type_hints(cls)
    return {field.alias: hints[field.name] for field in attrs.fields(cls)}


def _from_plain(plain: Any, allowed: Mapping[str, type]) -> Any:
    tag = plain.get("type") if isinstance(plain, dict) else None
    if not isinstance(tag, str) or tag not in allowed:
        raise ValueError(f"{str(tag)[:40]!r} is not one of the types {', '.join(allowed)}")
    values = {}
    for name, hint in _field_types(allowed[tag]).items():
        if name not in plain:
            continue
        try:
            if table := _SEQUENCES.get(name):
                items = msgspec.convert(plain[name], list)
                values[name] = tuple(_from_plain(each, table) for each in items)
            elif name == "event":
                values[name] = _from_plain(plain[name], _EVENTS)
            else:
                values[name] = msgspec.convert(plain[name], hint)
        except msgspec.ValidationError as error:
            raise ValueError(f"{tag}.{name}: {error}") from None
    return allowed[tag](**values)


def _unreadable(writer: str, problem: object) -> HistoryError:
    return HistoryError(
        f"This is not what {writer} writes: {problem}.",
        code="unreadable_dump",
        next_action=f"Pass the whole text that {writer} returned.",
    )


def _open_document(data: str | bytes, writer: str) -> dict[str, Any]:
    if not isinstance(data, str | bytes | bytearray):
        raise _unreadable(writer, f"it is a {type(data).__name__}, not JSON text")
    try:
        # A shell may have saved it as UTF-16, which only the standard library reads.
        document = json.loads(data) if isinstance(data, str) else loads(data)
    except (ValueError, RecursionError) as error:
        raise _unreadable(writer, error) from None
    version = document.get("version") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise _unreadable(writer, 'it is not an object with a "version"')
    if version > FORMAT_VERSION:
        raise HistoryError(
            f"This dump has format version {version}; this release reads {FORMAT_VERSION}.",
            code="newer_format",
            details={"version": version},
            next_action="Upgrade agentloop.",
        )
    return typing.cast("dict[str, Any]", document)


def dump_messages(messages: Iterable[Message]) -> str:
    """Write messages as one line of versioned JSON, provider signatures included."""
    require_messages("The argument", messages)
    plain = [_to_plain(message, _MESSAGES) for message in messages]
    return json.dumps({"version": FORMAT_VERSION, "messages": plain}).decode()


def load_messages(data: str | bytes) -> tuple[Message, ...]:
    """Read what `dump_messages` wrote, in this or any earlier release, or raise `HistoryError`."""
    items = _open_document(data, "dump_messages").get("messages")
    if not isinstance(items, list):
        raise _unreadable("dump_messages", 'it has no "messages" list')
    loaded: list[Message] = []
    for index, item in enumerate(items):
        try:
            loaded.append(_from_plain(item, _MESSAGES))
        except (ValueError, TypeError, RecursionError) as error:
            raise _unreadable("dump_messages", f"in message {index}, {error}") from None
    return tuple(loaded)


def dump_event(event: Event) -> str:
    """Write an event as one line of versioned JSON."""
    return json.dumps({"version": FORMAT_VERSION, **_to_plain(event, _EVENTS)}).decode()


def load_event(data: str | bytes) -> Event:
    """Read what `dump_event` wrote, in this or any earlier release, or raise `HistoryError`."""
    document = _open_document(data, "dump_event")
    try:
        return typing.cast("Event", _from_plain(document, _EVENTS))
    except (ValueError, TypeError, RecursionError) as error:
        raise _unreadable("dump_event", error) from None
