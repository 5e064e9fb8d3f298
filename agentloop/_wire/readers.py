"""Messages as OpenAI's and Anthropic's SDKs write them, for `import_messages` and the test server.

Each reader turns one message into a role and its blocks, or raises one of `UNREADABLE`.
"""

import base64
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._values import json
from .._values.errors import ConfigError
from .._values.messages import (
    Citation,
    Content,
    FilePart,
    FinishReason,
    ImagePart,
    ProviderPart,
    ReasoningPart,
    ReplyPart,
    TextPart,
    ToolCall,
    ToolResultMessage,
)
from .sources import sources_in

Json: TypeAlias = dict[str, Any]
Block: TypeAlias = Content | ReplyPart | ToolResultMessage

UNREADABLE = (KeyError, ValueError, TypeError, AttributeError, ConfigError)
SYSTEM_ROLES = ("system", "developer")
# The items of Responses that are no call, and that only OpenAI can make use of.
_OPENAI_ITEMS = {"compaction", "program", "program_output", "tool_search_output"}
_OPENAI_ITEMS |= {"mcp_list_tools", "mcp_approval_request", "mcp_approval_response"}
_OPENAI_SETTINGS = {"additional_tools", "compaction_trigger", "configuration_update"}
_OPENAI_SETTINGS |= {"current_time_reminder", "reasoning_deadline"}
_ANTHROPIC_BLOCKS = ("redacted_thinking", "compaction", "fallback", "mcp_tool_listing")
_ANTHROPIC_ENDINGS: dict[object, FinishReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}


class Turn(NamedTuple):
    """`ending` is that of a reply which is not whole. A user's blocks may hold results."""

    role: str
    blocks: Sequence[Any]
    ending: FinishReason | None = None
    model: str = ""


def read_chat(message: Json) -> Turn:
    role, content = message["role"], message.get("content")
    if role != "assistant":
        if content is None and role != "function":
            raise ValueError(f"a message with the role {role!r:.40} has no content")
        parts = _parts(content, _chat_part)
        if role != "user" and not all(isinstance(each, TextPart) for each in parts):
            raise ValueError(f"a message with the role {role!r:.40} can hold only text")
        if role in ("tool", "function"):  # the older kind of call has a name, and no id
            parts = [result(message["tool_call_id" if role == "tool" else "name"], parts)]
            role = "user"
        return Turn(role, parts)
    thought = message.get("reasoning_content") or message.get("reasoning")
    parts = [ReasoningPart(thought)] if thought else []
    said = "".join(each.text for each in _parts(content, _chat_part))
    said += message.get("refusal") or ""
    if audio := message.get("audio"):
        said = said or audio.get("transcript") or note("audio", audio["id"]).text
    if said:
        parts.append(cited(said, message.get("annotations")))
    parts += [ProviderPart(each) for each in (audio, *(message.get("images") or ())) if each]
    if old := message.get("function_call"):
        parts.append(call(old["name"], old["name"], old["arguments"]))
    for each in message.get("tool_calls") or ():
        match each:
            case {"function": {"name": name, "arguments": arguments}}:
                parts.append(call(each["id"], name, arguments))
            case {"custom": {"name": name, "input": text}}:
                parts.append(call(each["id"], name, {"input": text}))
            case _:
                raise unknown(each)
    return Turn(role, parts, "refusal" if message.get("refusal") or _refuses(content) else None)


def _chat_part(part: Json) -> Content:
    match part:
        case {"type": "text", "text": text} | {"type": "refusal", "refusal": text}:
            return TextPart(text)
        case {"type": "image_url", "image_url": {"url": url} | str(url)}:
            return from_url("image", url)
        case {"type": "input_audio", "input_audio": {"data": data, "format": str(format)}}:
            return attachment(data, "audio/mpeg" if format == "mp3" else f"audio/{format}")
        case {"type": "file", "file": file}:
            return _openai_file("file", file)
    raise unknown(part)


def read_responses(item: Json) -> Turn:
    kind: str = item.get("type") or "message"
    ending: FinishReason | None = "length" if item.get("status") == "incomplete" else None
    part: Block
    if kind == "message":
        content = _content_of(item)
        ending = "interrupted" if item.get("status") == "in_progress" else ending
        ending = "refusal" if _refuses(content) else ending
        return Turn(item["role"], _parts(content, _responses_part), ending)
    if kind in _OPENAI_SETTINGS:
        return Turn("system", [])
    if kind.endswith("_call_output"):
        content = _output(item["output"] if kind == "function_call_output" else item.get("output"))
        call_id, has_failed = item.get("call_id") or item["id"], item.get("status") == "failed"
        return Turn("user", [result(call_id, content, is_error=has_failed)])
    if kind == "reasoning":
        texts = (each["text"] for each in [*item["summary"], *(item.get("content") or ())])
        part = reasoning("\n\n".join(texts), item.get("encrypted_content"))
    elif kind == "function_call":
        part = call(item["call_id"], item["name"], item["arguments"])
    elif kind.endswith("_call") and item.get("call_id") and kind != "tool_search_call":
        fields = ("input", "action", "actions", "operation", "arguments")
        arguments = {name: item[name] for name in fields if item.get(name) is not None}
        part = call(item["call_id"], item.get("name") or kind.removesuffix("_call"), arguments)
    elif kind.endswith("_call") or kind in _OPENAI_ITEMS:
        part, ending = ProviderPart(item), None
    else:
        raise unknown(item)
    return Turn("assistant", [part], ending)


def _output(output: Any) -> list[Any]:
    """Text or parts; or else data, as a shell's is."""
    items = [output] if isinstance(output, dict) else output
    if isinstance(items, list) and not all(isinstance(x, dict) and "type" in x for x in items):
        return [as_text(output)]
    return _parts(items, _responses_part)


def _responses_part(part: Json) -> Content:
    match part:
        case {"type": "input_text" | "output_text", "text": text}:
            return cited(text, part.get("annotations"))
        case {"type": "input_image" | "computer_screenshot"}:
            return _openai_file("image", part)
        case {"type": "input_file"}:
            return _openai_file("file", part)
        case {"type": "refusal" | "input_audio"}:
            return _chat_part(part)
    raise unknown(part)


def _openai_file(kind: str, part: Json) -> Content:
    where = part.get("file_data") or part.get("image_url") or part.get("file_url")
    if part.get("file_data") and not part["file_data"].startswith("data:"):
        raise ValueError("a file's data must be a base64 data URL")
    return from_url(kind, where or part["file_id"], part.get("filename"))


def _refuses(content: Any) -> bool:
    return isinstance(content, list) and any(each["type"] == "refusal" for each in content)


def read_anthropic(message: Json) -> Turn:
    if message["role"] == "system":  # which has blocks of its own
        return Turn("system", [])
    blocks = anthropic_blocks(_content_of(message))
    ending = _ANTHROPIC_ENDINGS.get(message.get("stop_reason"))
    return Turn(message["role"], blocks, ending, message.get("model") or "")


def anthropic_blocks(content: Any) -> list[Any]:
    found = _parts(content, _anthropic_block)
    return found if isinstance(content, str) else [each for blocks in found for each in blocks]


def _anthropic_block(block: Json) -> Iterable[Block]:
    match block:
        case {"type": "text", "text": str(text)}:
            span = {"start_index": 0, "end_index": len(text)}  # Claude cites whole blocks
            yield cited(text, [each | span for each in block.get("citations") or ()])
        case {"type": "image" | "document" as kind, "source": source}:
            title = block.get("title")
            if block.get("context"):
                yield TextPart(block["context"])
            match source["type"]:
                case "base64":
                    yield attachment(source["data"], source["media_type"], title)
                case "text":
                    yield FilePart(TextPart(source["data"]).text.encode(), "text/plain", name=title)
                case "content":
                    yield from [note(kind, title)] if title else ()
                    yield from anthropic_blocks(source["content"])
                case _:
                    yield from_url(kind, source.get("url") or source["file_id"], title)
        case {"type": "search_result", "source": source, "content": content}:
            yield note("search result", source, block.get("title"))
            yield from anthropic_blocks(content)
        case {"type": "container_upload", "file_id": id}:
            yield note("file", id)
        case {"type": "tool_reference" | "browser_state"}:
            yield as_text({name: value for name, value in block.items() if value is not None})
        case {"type": "thinking", "thinking": text, "signature": signature}:
            yield reasoning(text, signature)
        case {"type": "compaction", "content": str(summary)}:
            yield TextPart(f"{summary}\n\n")
        case {"type": "tool_use", "id": id, "name": name, "input": arguments}:
            yield call(id, name, arguments)
        case {"type": "tool_result", "tool_use_id": id}:
            is_error = bool(block.get("is_error"))
            yield result(id, anthropic_blocks(block.get("content")), is_error=is_error)
        case {"type": str(kind)} if kind.endswith(("_tool_use", "_tool_result")):
            yield ProviderPart(block)
        case {"type": kind} if kind in _ANTHROPIC_BLOCKS:
            yield ProviderPart(block)
        case _:
            raise unknown(block)


def _content_of(message: Json) -> Any:
    if message.get("tool_calls") or message.get("function_call"):  # which would be lost
        raise ValueError('it has "tool_calls" or "function_call", as only Chat Completions does')
    if (content := message["content"]) is None:
        raise ValueError("its content is null")
    return content


def _parts(content: Any, read: Callable[[Json], Any]) -> list[Any]:
    if not isinstance(content, str | list | None):
        raise TypeError(f"its content is a {type(content).__name__}, not text or a list")
    return [TextPart(content)] if isinstance(content, str) else list(map(read, content or ()))


def call(call_id: object, name: object, arguments: object) -> ToolCall:
    if not (isinstance(call_id, str) and isinstance(name, str) and name):
        raise TypeError("a call's id or name is not text")
    return ToolCall(call_id, name, arguments)  # type: ignore[arg-type]


def result(call_id: object, content: Any, *, is_error: bool = False) -> ToolResultMessage:
    if not isinstance(call_id, str):
        raise TypeError("a result's id is not text")
    return ToolResultMessage(call_id, "", content, status="error" if is_error else "ok")


def reasoning(text: str, signature: object) -> ReasoningPart:
    if not isinstance(signature, str | None):
        raise TypeError("a signature is not text")
    return ReasoningPart(text, signature=signature)


def cited(text: str, annotations: object) -> TextPart:
    pages = [
        Citation(url, str(title or ""), min(start, len(text)), min(end, len(text)))
        for url, title, start, end in sources_in(annotations)
        if isinstance(url, str)
    ]
    return TextPart(text, citations=pages)


def as_text(value: object) -> TextPart:
    return TextPart(value if isinstance(value, str) else json.dumps(value).decode())


def note(kind: str, where: str, name: str | None = None) -> TextPart:
    """Stands for what the message only points to, since nothing is fetched."""
    return TextPart(f"[{kind}: {name + ', ' if name else ''}" + where + "]")


def from_url(kind: str, url: str, name: str | None = None) -> Content:
    if not url.startswith("data:"):
        return note(kind, url, name)
    head, found, data = url.partition(";base64,")
    if not found:
        raise ValueError("a data URL is not in base64")
    return attachment(data, head.removeprefix("data:"), name)


def attachment(data: str, media_type: str, name: str | None = None) -> ImagePart | FilePart:
    # Google's SDK and pydantic write "-" and "_", and base64.encodebytes writes lines.
    raw = base64.b64decode("".join(data.split()), altchars="-_", validate=True)
    if media_type.startswith("image/"):
        return ImagePart(raw, media_type)
    return FilePart(raw, media_type, name=name and TextPart(name).text)


def unknown(value: object) -> ValueError:
    return ValueError(f"{value!r:.100} is of an unknown kind, or lacks a field")


def problem_in(error: Exception) -> str:
    """One of `UNREADABLE`, in words that can end a sentence."""
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    return str(getattr(error, "message", error)).rstrip(".")
