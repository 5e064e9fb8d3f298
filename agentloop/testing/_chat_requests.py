"""The server's reading of a Chat Completions request. It shares no code with the client's."""

import base64
from typing import Any, Literal

import msgspec

from .._values import json
from .._values.errors import HistoryError, ModelError
from .._values.messages import (
    AssistantMessage,
    Content,
    FilePart,
    ImagePart,
    Message,
    ReasoningPart,
    ReplyPart,
    TextPart,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    parse_arguments,
    text_of,
)
from .._wire.request import Request, ToolSpec
from ._history import flaw_at


class _Image(msgspec.Struct):
    url: str


class _File(msgspec.Struct):
    file_data: str
    filename: str | None = None


class _Part(msgspec.Struct):
    type: str
    text: str | None = None
    image_url: _Image | None = None
    file: _File | None = None


class _Invocation(msgspec.Struct):
    name: str
    arguments: str


class _Call(msgspec.Struct):
    id: str
    function: _Invocation


class _Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str = ""


class _Function(msgspec.Struct):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}


class _Tool(msgspec.Struct):
    function: _Function


class _Body(msgspec.Struct):
    model: str
    messages: list[_Message]
    tools: list[_Tool] | None = None
    stream: bool = False


def decode_request(data: bytes | bytearray) -> tuple[str, Request]:
    """The model's name and the request, or a `ModelError` where a provider would answer 400."""
    try:
        body = msgspec.convert(json.loads(data), _Body)
        if not body.stream:
            raise ValueError('this server only streams, so set "stream" to true')
        if not body.messages:
            raise ValueError('"messages" is empty')
        return body.model, _to_request(body)
    except HistoryError as error:
        problem = error.message
    except (ValueError, msgspec.ValidationError) as error:
        problem = f"The request cannot be read: {error}."
    raise ModelError(problem, kind="bad_request")


def _to_request(body: _Body) -> Request:
    instructions: list[str] = []
    messages: list[Message] = []
    names: dict[str, str] = {}
    for message in body.messages:
        content = _content(message)
        if message.role in ("system", "developer"):
            instructions.append(text_of(content))
        elif message.role == "user":
            messages.append(UserMessage(content))
        elif message.role == "tool":
            call_id = message.tool_call_id
            messages.append(ToolResultMessage(call_id, names.get(call_id, ""), content))
        else:
            reply = _assistant(len(messages), message, text_of(content, ""))
            names = {call.id: call.name for call in reply.calls}
            messages.append(reply)
    functions = [tool.function for tool in body.tools or ()]
    tools = [
        ToolSpec(name=f.name, description=f.description, schema=f.parameters) for f in functions
    ]
    return Request(messages=messages, instructions="\n\n".join(instructions), tools=tools)


def _assistant(index: int, message: _Message, text: str) -> AssistantMessage:
    calls = message.tool_calls or ()
    if not (text.strip() or calls):
        raise flaw_at(index, "the assistant message is empty", "Leave it out.")
    parts: list[ReplyPart] = []
    if message.reasoning_content:
        parts.append(ReasoningPart(message.reasoning_content))
    if text:
        parts.append(TextPart(text))
    for call in calls:
        if parse_arguments(call.function.arguments) is None:
            problem = f"the arguments of call {call.id!r} are not a JSON object"
            raise flaw_at(index, problem, "Send valid JSON.")
        parts.append(ToolCall(call.id, call.function.name, call.function.arguments))
    return AssistantMessage(parts, finish_reason="tool_calls" if calls else "stop")


def _content(message: _Message) -> list[Content]:
    if message.content is None:
        if message.role != "assistant":
            raise ValueError(f"a {message.role} message has no content")
        return []
    if isinstance(message.content, str):
        return [TextPart(message.content)]
    return [_part(part, message.role) for part in message.content]


def _part(part: _Part, role: str) -> Content:
    if part.type == "text" and part.text is not None:
        return TextPart(part.text)
    if role == "user" and part.type == "image_url" and part.image_url:
        return ImagePart(*_read_data_url(part.image_url.url))
    if role == "user" and part.type == "file" and part.file:
        return FilePart(*_read_data_url(part.file.file_data), name=part.file.filename)
    raise ValueError(f"a {role} message cannot hold this {part.type[:40]!r} part")


def _read_data_url(url: str) -> tuple[bytes, str]:
    head, found, data = url.partition(";base64,")
    if not (found and head.startswith("data:")):
        raise ValueError("images and files must be base64 data URLs")
    return base64.b64decode(data, validate=True), head.removeprefix("data:")
