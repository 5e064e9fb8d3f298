"""Images and files, as the formats carry them."""

import base64
import mimetypes

from .._values.messages import Content, FilePart, ImagePart
from .._values.text import decode_text

# With Chat Completions' name for each.
CHAT_AUDIO = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml")


def is_text_file(part: Content) -> bool:
    return isinstance(part, FilePart) and part.media_type.startswith(_TEXT_TYPES)


def file_as_text(part: Content) -> str | None:
    """A text file's contents. Sent as a file, anything but a PDF is usually refused."""
    if not (isinstance(part, FilePart) and is_text_file(part)):
        return None
    text = decode_text(part.data, part.charset).unicode_markup if part.data else ""
    return f"[File: {part.name or part.media_type}]\n{text}"


def is_image(part: ImagePart | FilePart) -> bool:
    return isinstance(part, ImagePart) or part.media_type.startswith("image/")


def as_base64(part: ImagePart | FilePart) -> str:
    return base64.b64encode(part.data).decode()


def data_url(part: ImagePart | FilePart) -> str:
    return f"data:{part.media_type};base64,{as_base64(part)}"


def file_name(part: ImagePart | FilePart) -> str:
    name = part.name if isinstance(part, FilePart) else None
    return name or f"document{mimetypes.guess_extension(part.media_type) or ''}"
