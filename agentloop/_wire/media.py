"""Images and files, as the formats carry them."""

import base64
import mimetypes

import attrs

from .._values.errors import ModelError
from .._values.messages import (
    AssistantMessage,
    Content,
    FilePart,
    ImagePart,
    Message,
    TextPart,
    UserMessage,
)
from .._values.text import decode_text

_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml")


def file_as_text(part: Content) -> str | None:
    """A text file's contents. Sent as a file, anything but a PDF is usually refused."""
    if not (isinstance(part, FilePart) and part.media_type.startswith(_TEXT_TYPES)):
        return None
    return f"[File: {part.name or part.media_type}]\n{decode_text(part.data).text}"


def is_image(part: ImagePart | FilePart) -> bool:
    return isinstance(part, ImagePart) or part.media_type.startswith("image/")


def as_base64(part: ImagePart | FilePart) -> str:
    return base64.b64encode(part.data).decode()


def data_url(part: ImagePart | FilePart) -> str:
    return f"data:{part.media_type};base64,{as_base64(part)}"


def file_name(part: ImagePart | FilePart) -> str:
    name = part.name if isinstance(part, FilePart) else None
    return name or f"document{mimetypes.guess_extension(part.media_type) or ''}"


def cannot_carry(part: ImagePart | FilePart, api: str, accepted: str) -> ModelError:
    return ModelError(
        f"{api} cannot carry {part.media_type!r}, which a prompt or tool result holds.",
        kind="bad_request",
        details={"media_type": part.media_type},
        next_action=f"Convert it to {accepted}, "
        "use a model that takes it, or go on with a new prompt.",
    )


def leave_out_earlier(messages: tuple[Message, ...], media_type: str) -> tuple[Message, ...]:
    """Put a note in place of such parts before the newest prompt, so a conversation can go on."""
    prompts = [index for index, message in enumerate(messages) if isinstance(message, UserMessage)]
    newest = prompts[-1] if prompts else 0
    note = TextPart(f"[{media_type} left out: this model cannot read it]")

    def without(message: Message) -> Message:
        if isinstance(message, AssistantMessage):
            return message
        parts = [
            part if isinstance(part, TextPart) or part.media_type != media_type else note
            for part in message.content
        ]
        return attrs.evolve(message, content=parts)

    return (*map(without, messages[:newest]), *messages[newest:])
