"""A client's content as our parts. What cannot be used becomes a note, and no URL is fetched."""

import base64
import re
from typing import Any, TypeVar

import msgspec

from .._values.errors import ConfigError
from .._values.messages import Content, FilePart, ImagePart, TextPart
from ._body import DROPPED
from ._http import Refusal, body_too_large

T = TypeVar("T")
_MAX_PARTS = 1000
_DATA_URL = re.compile(r"data:([^,]{0,256});base64,", re.IGNORECASE)
_MEDIA = ("image", "audio", "video", "document")


class _Kind(msgspec.Struct):
    type: str


class _Text(msgspec.Struct):
    text: str = ""


class _Source(msgspec.Struct, rename="camel"):
    type: str
    value: str = ""
    mime_type: str | None = None


class _Media(msgspec.Struct):
    source: _Source
    metadata: Any = None


class _Binary(msgspec.Struct, rename="camel"):
    """How clients sent every attachment before AG-UI 1.0."""

    mime_type: str
    data: str | None = None
    url: str | None = None
    filename: str | None = None


def convert(value: object, kind: type[T], what: str, remedy: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        message = f"{what} is not valid: {str(error)[:300]}."
        raise Refusal(400, "invalid_request", message, remedy) from None


def require_whole(text: str) -> None:
    if DROPPED in text:
        raise body_too_large("What is new in the body is over the server's max_body_bytes.")


def read_parts(content: object) -> list[Content]:
    if isinstance(content, str):
        require_whole(content)  # it may be a result's JSON, with a picture in it
        return [TextPart(content)]
    parts = _as(content, list[object])
    if len(parts) > _MAX_PARTS:
        problem = f"A message has over {_MAX_PARTS:,} parts."
        raise Refusal(413, "too_many_parts", problem, "Join them, or send several messages.")
    return [_read_part(part) for part in parts]


def _as(value: object, kind: type[T]) -> T:
    remedy = "Set content to a string, or a list of text, image, audio, video and document parts."
    return convert(value, kind, "A message's content", remedy)


def _read_part(part: object) -> Content:
    kind = _as(part, _Kind).type
    if kind == "text":
        return TextPart(_as(part, _Text).text)
    if kind == "binary":
        old = _as(part, _Binary)
        kind = "image" if old.mime_type.startswith("image/") else "document"
        where = "data" if old.data else "url" if old.url else "file"
        source = _Source(where, old.data or old.url or "", old.mime_type)
        return _read_media(kind, source, old.filename)
    if kind not in _MEDIA:
        return TextPart("[attachment left out: the server does not know its type]")
    media = _as(part, _Media)
    name = media.metadata.get("filename") if isinstance(media.metadata, dict) else None
    return _read_media(kind, media.source, name if isinstance(name, str) else None)


def _read_media(kind: str, source: _Source, name: str | None) -> Content:
    require_whole(source.value)
    value, media_type = source.value, source.mime_type or ""
    if source.type == "url" and (inline := _DATA_URL.match(value)):
        value, media_type = value[inline.end() :], inline[1] or media_type
    elif source.type != "data":
        return TextPart(f"[{kind} left out: the server does not fetch URLs or file handles]")
    try:
        data = base64.b64decode(value.encode().translate(None, b" \t\r\n"), validate=True)
        if not data:
            return TextPart(f"[{kind} left out: it is empty]")
        if kind == "image":
            return ImagePart(data, media_type[:256])
        return FilePart(data, media_type[:256], name=name and name[:256])
    except (ValueError, ConfigError):
        raise Refusal(
            400,
            "invalid_request",
            f"The {kind} is not base64 data with a media type.",
            'Give it a source such as {"type": "data", "value": BASE64, "mimeType": "image/png"}.',
        ) from None
