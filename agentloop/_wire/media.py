"""Images and files, as the formats carry them."""

import base64
import mimetypes
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from .._values import json
from .._values.log import logger
from .._values.messages import Content, FilePart, ImagePart, TextPart
from .._values.text import decode_text

# With Chat Completions' name for each.
CHAT_AUDIO = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}
_TEXT_TYPES = ("text/", "application/json", "application/xml", "application/yaml")

_T = TypeVar("_T")
_Media = ImagePart | FilePart
# By identity, since hashing a part reads all its bytes.
_known: dict[tuple[int, object], tuple[object, Any]] = {}


def once_per_part(work: Callable[[_Media], _T]) -> Callable[[_Media], _T]:
    """Keep `work`'s result, which must not refer to the part, for as long as the part lives."""

    def recall(part: _Media) -> _T:
        key, forget = (id(part), work), _known.pop
        if (entry := _known.get(key)) is None:
            entry = _known[key] = weakref.ref(part, lambda _: forget(key, None)), work(part)
        result: _T = entry[1]
        return result

    return recall


def is_text_file(part: Content) -> bool:
    return isinstance(part, FilePart) and part.media_type.startswith(_TEXT_TYPES)


def file_as_text(part: Content) -> str | None:
    """A text file's contents. Sent as a file, anything but a PDF is usually refused."""
    if not (isinstance(part, FilePart) and is_text_file(part)):
        return None
    name, read = part.name or part.media_type, decode_text(part.data, part.charset)
    remedy = "Save it as UTF-8, or give its FilePart the right charset=."
    if read.encoding is None or "\0" in read.text:
        logger.warning("The file %r is not text in a known encoding. %s", name, remedy)
        return f"[File: {name}. Its encoding is unknown, so this text is damaged.]\n{read.text}"
    if read.encoding == "cp1252" and "1252" not in (part.charset or ""):
        logger.warning("The file %r is not UTF-8, so it was read as Windows-1252. %s", name, remedy)
    return f"[File: {name}]\n{read.text}"


def text_or_media(part: Content) -> str | ImagePart | FilePart:
    """The text to send for a part, or the part itself if it cannot go as text."""
    return part.text if isinstance(part, TextPart) else file_as_text(part) or part


def is_image(part: ImagePart | FilePart) -> bool:
    return isinstance(part, ImagePart) or part.media_type.startswith("image/")


def as_base64(part: ImagePart | FilePart) -> str:
    return base64.b64encode(part.data).decode()


@once_per_part
def base64_json(part: ImagePart | FilePart) -> msgspec.Raw:
    return json.encoded(part.data)  # msgspec writes bytes as base64


@once_per_part
def data_url_json(part: ImagePart | FilePart) -> msgspec.Raw:
    head = json.dumps(f"data:{part.media_type};base64,")
    return msgspec.Raw(head[:-1] + memoryview(json.dumps(part.data))[1:])  # two strings as one


def file_name(part: ImagePart | FilePart) -> str:
    name = part.name if isinstance(part, FilePart) else None
    return name or f"document{mimetypes.guess_extension(part.media_type) or ''}"
