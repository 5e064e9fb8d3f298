"""From a server's result to parts. No I/O."""

import base64
import itertools
import mimetypes
from urllib.parse import unquote

from mcp import types

from .._tools.results import PartsWithData
from .._values import json
from .._values.errors import ToolError
from .._values.messages import (
    AssistantMessage,
    Content,
    FilePart,
    ImagePart,
    Message,
    TextPart,
    UserMessage,
)

_NOT_IN_A_REPLY = TextPart("[An attachment is left out: a reply can hold only text.]")


def to_parts(result: types.CallToolResult) -> list[Content]:
    """Raises `ToolError`, with the server's text, for a result that is marked as an error."""
    parts = [_to_part(block) for block in result.content]
    texts = [part.text for part in parts if isinstance(part, TextPart)]
    structured = result.structured_content
    if structured is not None and not _is_repeated(structured, texts):
        parts.append(TextPart(json.dumps(structured).decode()))
    if result.is_error:
        raise ToolError(
            "\n".join(map(_in_an_error, parts)) or "The tool failed, and did not say why."
        )
    if structured is None or not all(isinstance(part, TextPart) for part in parts):
        return parts
    both = PartsWithData(parts)
    # The SDK's servers wrap what is not an object, and leave the wrapper out of the text.
    is_wrapped = isinstance(structured, dict) and list(structured) == ["result"]
    is_wrapped = is_wrapped and not any(_says(text, structured) for text in texts)
    both.data = structured["result"] if is_wrapped else structured
    return both


def resource_parts(result: types.ReadResourceResult) -> list[Content]:
    return [
        TextPart(each.text)
        if isinstance(each, types.TextResourceContents)
        else _to_part(types.EmbeddedResource(resource=each))
        for each in result.contents
    ]


def prompt_messages(result: types.GetPromptResult) -> list[Message]:
    """MCP gives each part a message of its own, so those of one speaker are joined."""
    messages: list[Message] = []
    for role, run in itertools.groupby(result.messages, lambda each: each.role):
        parts = [_to_part(each.content) for each in run]
        if role == "user":
            messages.append(UserMessage(parts))
        else:
            said = [each if isinstance(each, TextPart) else _NOT_IN_A_REPLY for each in parts]
            messages.append(AssistantMessage(said))
    return messages


def _in_an_error(part: Content) -> str:
    if isinstance(part, TextPart):
        return part.text
    return f"[An attachment ({part.media_type}) is left out: an error can hold only text.]"


def _to_part(block: types.ContentBlock) -> Content:
    match block:
        case types.TextContent():
            return TextPart(block.text)
        case types.ImageContent() | types.AudioContent():
            return _binary(block.data, block.mime_type, None)
        case types.EmbeddedResource(resource=types.TextResourceContents() as text):
            return TextPart(f"[Resource {text.uri}]\n{text.text}")
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            name = unquote(blob.uri.partition("?")[0].rpartition("/")[2])
            return _binary(blob.blob, blob.mime_type or mimetypes.guess_type(name)[0], name)
    link = block.model_dump(by_alias=True, exclude_none=True, exclude={"meta", "icons"})
    return TextPart(json.dumps(link).decode())


def _binary(encoded: str, media_type: str | None, name: str | None) -> Content:
    media_type = media_type or "application/octet-stream"
    if encoded.startswith("data:"):  # a whole data URL
        encoded = encoded.partition(";base64,")[2] or encoded
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
        if media_type.lower().startswith("image/"):
            return ImagePart(data, media_type)
        return FilePart(data, media_type, name=name or None)
    except ValueError:
        return TextPart("[An attachment is left out: its base64 or media type is invalid.]")


def _is_repeated(structured: object, texts: list[str]) -> bool:
    """Servers usually send the same value as text too, and the model needs it only once."""
    if any(_says(text, structured) for text in texts):
        return True
    if not (texts and isinstance(structured, dict) and len(structured) == 1):
        return False
    (value,) = structured.values()  # a wrapper, such as {"result": ...}
    if isinstance(value, list) and len(value) == len(texts) and all(map(_says, texts, value)):
        return True
    return any(_says(text, value) for text in texts)


def _says(text: str, value: object) -> bool:
    try:
        return bool(text == value or json.loads(text) == value)
    except ValueError:
        return False
