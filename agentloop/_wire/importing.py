"""Other libraries' saved messages as a valid history. It is loaded only when it is used."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from json import loads
from typing import Any, Literal

import attrs

from .._values import json
from .._values.checks import require
from .._values.errors import HistoryError
from .._values.history import DENIED, interrupted
from .._values.messages import (
    AssistantMessage,
    Content,
    FinishReason,
    Message,
    ProviderPart,
    ResultStatus,
    TextPart,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from . import readers
from .readers import Json, Turn, as_text, result, unknown
from .responses.decode import hosted_call

_ENDINGS: dict[object, FinishReason] = {"length": "length", "content_filter": "refusal"}
_ENDINGS |= dict.fromkeys(["error", "interrupted", "incomplete"], "interrupted")
_STATUSES: dict[str, ResultStatus] = {"success": "ok", "interrupted": "interrupted"}
_STATUSES["skipped"] = "not_run"


def import_messages(
    data: str | bytes | Iterable[Any],
    format: Literal["openai-chat", "openai", "anthropic", "pydantic-ai"],
) -> tuple[Message, ...]:
    """Read another library's messages as a history, for `history=` or `import_conversation`.

    Each result is put after its call, one with no call is dropped, and a call with none is closed
    as `"interrupted"`. A call's id that is empty or used twice gets a suffix. System messages,
    settings, empty replies and metadata are left out: times, usage, authors' names, and citations
    of anything but a web page.

    Nothing is fetched: an image or file that is only a URL or an id becomes text, as in
    `[image: URL]`. Reasoning, and `ProviderPart`s for hosted tools' items, generated media and
    encrypted summaries, are kept, but no model is sent them.

    Args:
        data: A list of dicts or of that library's objects, or its JSON.
        format: `"openai-chat"` is Chat Completions' messages, and `"openai"` is Responses' items.

    Raises:
        HistoryError: It cannot be read. `details["index"]` is the message's, counted from 0.
    """
    require(format in [*_READERS], "format", format, f"one of {', '.join(map(repr, _READERS))}")
    messages: list[Message] = []
    for index, item in enumerate(_listed(data, format)):
        try:
            item = json.plain_copy(item)
            if not isinstance(item, dict):
                raise TypeError(f"it is a {type(item).__name__}, not an object")
            if json.is_deeper_than(item, json.MAX_KEPT_DEPTH):
                raise ValueError("it is nested too deeply")
            messages += _messages(_READERS[format](item))
        except readers.UNREADABLE as error:
            problem = readers.problem_in(error)
            raise _unreadable(f"Message {index}", format, problem, index=index) from None
    return tuple(_in_order(_joined(messages) if format == "openai" else messages))


def _listed(data: Any, format: str) -> Iterable[Any]:
    if isinstance(data, str | bytes | bytearray):
        try:  # a shell may have saved it as UTF-16, which only the standard library reads
            data = json.loads(data) if isinstance(data, str) else loads(data)
        except (ValueError, RecursionError) as error:
            raise _unreadable("This", format, f"it is not JSON ({error})") from None
    if isinstance(data, str | Mapping) or not isinstance(data, Iterable):
        raise _unreadable("This", format, f"it is a {type(data).__name__}, not a list of messages")
    return data


def _unreadable(what: str, format: str, problem: str, **details: int) -> HistoryError:
    return HistoryError(
        f"{what} cannot be read as {format!r}: {problem}.",
        details=details,
        next_action="Pass the list of messages as that library wrote it, with its format: "
        f"{', '.join(map(repr, _READERS))}.",
    )


def _messages(turn: Turn) -> Iterator[Message]:
    if turn.role == "assistant":
        held = (_hosted(x.provider_data) for x in turn.blocks if isinstance(x, ProviderPart))
        reply = AssistantMessage(
            [x for x in turn.blocks if x != TextPart("")],
            model=TextPart(turn.model).text,
            hosted_calls=tuple(readers.call("", *each) for each in held if each),
        )
        if reply.content or turn.ending:
            reason = turn.ending or ("tool_calls" if reply.calls else "stop")
            yield attrs.evolve(reply, finish_reason=reason)
    elif turn.role == "user":
        for is_whole, run in itertools.groupby(turn.blocks, lambda x: isinstance(x, Message)):
            blocks = list(run)
            yield from blocks if is_whole else [UserMessage(blocks)]
    elif turn.role not in readers.SYSTEM_ROLES:
        raise ValueError(f"the role {turn.role!r:.40} is unknown")


def _hosted(data: Mapping[str, Any]) -> tuple[str, Any] | None:
    match data:
        case {"type": "server_tool_use" | "mcp_tool_use", "name": name, "input": arguments}:
            return name, arguments
        case {"part_kind": "builtin-tool-call", "tool_name": name}:
            return name, data.get("args") or {}
    return hosted_call(dict(data))


def _joined(messages: list[Message]) -> Iterator[Message]:
    """Responses has an item for each part of a reply. A second text begins another reply."""
    run: list[AssistantMessage] = []
    has_text = has_calls = False
    for each in [*messages, None]:
        is_reply = isinstance(each, AssistantMessage)
        if run and not (each and is_reply and (has_calls or not (has_text and each.text))):
            flaws = (x.finish_reason for x in run if x.finish_reason not in ("stop", "tool_calls"))
            yield AssistantMessage(
                [part for x in run for part in x.content],
                finish_reason=next(flaws, "tool_calls" if has_calls else "stop"),
                hosted_calls=tuple(call for x in run for call in x.hosted_calls),
            )
            run, has_text, has_calls = [], False, False
        if isinstance(each, AssistantMessage):
            run.append(each)
            has_text, has_calls = has_text or bool(each.text), has_calls or bool(each.calls)
        elif each:
            yield each


def _in_order(messages: Iterable[Message]) -> list[Message]:
    """A result answers the latest reply that has its id, since some servers use ids again."""
    history: list[Message] = []
    open_at: dict[str, list[tuple[int, ToolCall]]] = {}
    taken, suffixes = {""}, itertools.count(2)

    def unique(call: ToolCall) -> ToolCall:
        given = call.id
        while call.id in taken:
            call = attrs.evolve(call, id=f"{given}_{next(suffixes)}", arguments=call.arguments_json)
        taken.add(call.id)
        return call

    for message in messages:
        if isinstance(message, ToolResultMessage):
            if waiting := open_at.get(message.call_id):
                at, call = waiting.pop()
                history[at] = attrs.evolve(message, call_id=call.id, name=call.name)
        elif isinstance(message, AssistantMessage) and (calls := message.calls):
            parts = [unique(x) if isinstance(x, ToolCall) else x for x in message.content]
            history.append(reply := attrs.evolve(message, content=parts))
            places = [*zip(calls, enumerate(reply.calls, len(history)), strict=True)]
            open_at |= {old.id: [] for old in calls}
            for old, place in reversed(places):
                open_at[old.id].append(place)
            history += map(interrupted, reply.calls)
        else:
            history.append(message)
    return history


def _read_pydantic_ai(message: Json) -> Turn:
    match message:
        case {"kind": "request", "parts": list(parts)}:
            return Turn("user", [*filter(None, map(_request_part, parts))])
        case {"kind": "response", "parts": list(parts)}:
            ending = _ENDINGS.get(message.get("finish_reason"), _ENDINGS.get(message.get("state")))
            blocks = [*map(_response_part, parts)]
            if not blocks and (refusal := (message.get("provider_details") or {}).get("refusal")):
                blocks = [as_text(refusal)]
            return Turn("assistant", blocks, ending, message.get("model_name") or "")
    raise unknown(message)


def _request_part(part: Json) -> Message | None:
    kind, content = part["part_kind"], part.get("content")
    if kind == "tool-return":
        outcome = part.get("outcome") or "success"
        parts = [TextPart(DENIED)] * (outcome == "denied") + _returned(content)
        return attrs.evolve(
            result(part["tool_call_id"], parts), status=_STATUSES.get(outcome, "error")
        )
    if kind in ("retry-prompt", "retry-feedback"):
        if part.get("tool_name"):
            return result(part["tool_call_id"], as_text(content), is_error=True)
        return UserMessage(as_text(content), source="correction")
    if kind == "user-prompt":
        return UserMessage(_prompt(part["content"]))
    if kind == "speech":
        audio = [_item(part["audio"])] if part.get("audio") else []
        return UserMessage([*filter(None, [part.get("transcript")]), *audio])
    if kind == "compaction":
        return UserMessage(content or "[an encrypted summary]", source="context")
    if kind == "capability":  # with the other voice, it is a system message
        is_data = (part.get("rendering") or {}).get("voice", "data") == "data"
        return UserMessage(_returned(content), source="context") if is_data else None
    if kind == "system-prompt" or kind.startswith("instruction") or kind.endswith("-delta"):
        return None
    raise unknown(part)


def _response_part(part: Json) -> object:
    match part:
        case {"part_kind": "text", "content": text}:
            pages = [
                {**source, "start_index": span.get("start"), "end_index": span.get("end")}
                for each in part.get("citations") or ()
                for span in [each.get("anchor") or {}]
                for source in each["sources"]
            ]
            return readers.cited(text, pages)
        case {"part_kind": "thinking", "content": text}:
            return readers.reasoning(text, part.get("signature"))
        case {"part_kind": "tool-call", "tool_call_id": id, "tool_name": name}:
            return readers.call(id, name, part.get("args") or {})
        case {"part_kind": "speech", "transcript": str(text)}:
            return TextPart(text, provider_data=part)  # which has the audio
        case {"part_kind": "compaction", "content": str(summary)}:
            return TextPart(f"{summary}\n\n")
        case {"part_kind": str(kind)} if kind.startswith(("builtin-tool-", "file", "speech")):
            return ProviderPart(part)
        case {"part_kind": "compaction"}:
            return ProviderPart(part)
    raise unknown(part)


def _prompt(content: Any) -> list[Content]:
    items = content if isinstance(content, list) else [content]
    return [_item(x) for x in items if isinstance(x, str) or x["kind"] != "cache-point"]


def _item(item: Any) -> Content:
    match item:
        case str(text) | {"kind": "text-content" | "structured-content", "content": str(text)}:
            return TextPart(text)
        case {"kind": "binary", "data": str(data), "media_type": str(media_type)}:
            return readers.attachment(data, media_type)
        case {"kind": "image-url" | "audio-url" | "video-url" | "document-url", "url": str(url)}:
            return readers.from_url(item["kind"].removesuffix("-url"), url)
        case {"kind": "uploaded-file", "file_id": str(id)}:
            return readers.note("file", id)
    raise unknown(item)


def _returned(content: Any) -> list[Content]:
    """A tool's value as text, and then the files in it. Data may only look like a file."""
    data, files = [], []
    for each in content if isinstance(content, list) else [content]:
        try:
            part = _item(each)
        except readers.UNREADABLE:
            part = None
        if part is None or isinstance(part, TextPart):
            data.append(each)
        else:
            files.append(part)
    if not files:
        return [as_text("" if content is None else content)]
    return [*([as_text(data[0] if len(data) == 1 else data)] if data else []), *files]


_READERS = {
    "openai-chat": readers.read_chat,
    "openai": readers.read_responses,
    "anthropic": readers.read_anthropic,
    "pydantic-ai": _read_pydantic_ai,
}
