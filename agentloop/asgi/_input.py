"""Reading what any web client sends, within bounds. No I/O, so no URL is fetched."""

import base64
import os
import re
from collections.abc import Callable, Sequence
from typing import Annotated, TypeVar

import msgspec

from .._threads.callers import check_id
from .._threads.errors import Refusal, TooLarge, invalid_request
from .._threads.records import Json
from .._threads.request import ClientTool
from .._values import json
from .._values.errors import ConfigError
from .._values.messages import Content, FilePart, ImagePart, TextPart
from .._values.pausing import Answer, Approve, Deny
from .._wire.density import ValueCounter

T = TypeVar("T")
_MAX_PARTS = 1000
_MAX_MESSAGES = 20_000
_DATA_URL = re.compile(r"data:([^,]{0,256});base64,", re.IGNORECASE)
_MAX_ITEMS = 500_000  # parsed, each may take 100 bytes for the 2 that it took to send
_RESENT_FACTOR = 16
# Inside a string every quote has a backslash, so this matches only a real key and its value.
_ATTACHMENT = re.compile(
    rb'"(?:value|data|url)"\s*:\s*"(?:data:[^",]{0,256},)?([A-Za-z0-9+/=\\]{4096,}+)(?<!\\)"'
)

_DROPPED = f"dropped-{os.urandom(8).hex()}"
"""Stands for an attachment that did not fit. Whoever needs its bytes must refuse the request."""

UNKNOWN_PART = TextPart("[attachment left out: the server does not know its type]")
Tools = Annotated[list[ClientTool], msgspec.Meta(max_length=128)]


class Body:
    """Clients send a whole thread each time, though the store already has its attachments.

    So a body that passes `max_bytes` loses its oldest attachments, for as long as it has any.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._thinned = bytearray()
        self._rest = bytearray()
        self._received = 0
        self._items = 0
        self._counter = ValueCounter()

    def add(self, chunk: bytes) -> None:
        self._received += len(chunk)
        if self._received > (most := self._max_bytes * _RESENT_FACTOR):
            raise _too_large(f"The body, with its earlier attachments, is over {most:,} bytes.")
        self._items += self._counter.feed(chunk)
        if self._items > _MAX_ITEMS:
            raise _too_large(f"The body has over {_MAX_ITEMS:,} JSON keys, values and brackets.")
        self._rest += chunk
        while len(self._thinned) + len(self._rest) > self._max_bytes:
            if not (oldest := _ATTACHMENT.search(self._rest)):
                raise _too_large(f"The body is over {self._max_bytes:,} bytes.")
            self._thinned += self._rest[: oldest.start(1)] + _DROPPED.encode()
            del self._rest[: oldest.end(1)]

    def take(self) -> bytearray:
        whole, self._rest = self._rest, bytearray()
        whole[:0] = self._thinned
        self._thinned.clear()
        return whole


def _too_large(problem: str) -> Refusal:
    remedy = "Send only the new message, with less in it. The server has the rest of the thread."
    return TooLarge("body_too_large", problem, remedy)


def convert(value: object, kind: type[T], what: str, remedy: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        message = f"{what} is not valid: {str(error)[:300]}."
        raise invalid_request(message, remedy) from None


def require_few_messages(body: object) -> None:
    """Before any is read, since that holds up the event loop."""
    messages = body.get("messages") if isinstance(body, dict) else None
    if isinstance(messages, list) and len(messages) > _MAX_MESSAGES:
        problem = f"The body has over {_MAX_MESSAGES:,} messages."
        remedy = "Send only the new message. The server has the rest of the thread."
        raise TooLarge("too_many_messages", problem, remedy)


def require_whole(value: object) -> None:
    if _DROPPED in (value if isinstance(value, str) else json.dumps(value).decode()):
        raise _too_large("What is new in the body is over the server's max_body_bytes.")


def check_thread_id(value: str) -> str:
    if value in (".", ".."):  # Clients resolve these as path segments, even percent-encoded.
        problem = f"threadId {value!r} cannot stand in a URL."
        raise invalid_request(problem, "Choose another threadId, such as a UUID.")
    return check_id("threadId", value)


def read_text(text: str) -> list[Content]:
    require_whole(text)  # it may be a result's JSON, with a picture in it
    return [TextPart(text)]


def read_each(parts: Sequence[T], read: Callable[[T], Content]) -> list[Content]:
    if len(parts) > _MAX_PARTS:
        problem = f"A message has over {_MAX_PARTS:,} parts."
        raise TooLarge("too_many_parts", problem, "Join them, or send several messages.")
    return [read(part) for part in parts]


def read_media(kind: str, source: str, value: str, media_type: str, name: str | None) -> Content:
    """`source` says whether `value` is "data", in base64, or a "url"."""
    require_whole(value)
    if source == "url" and (inline := _DATA_URL.match(value)):
        value, media_type = value[inline.end() :], inline[1] or media_type
    elif source != "data":
        return TextPart(f"[{kind} left out: the server does not fetch URLs or file handles]")
    try:
        data = base64.b64decode(value.encode().translate(None, b" \t\r\n"), validate=True)
        if not data:
            return TextPart(f"[{kind} left out: it is empty]")
        if kind == "image":
            return ImagePart(data, media_type[:256])
        return FilePart(data, media_type[:256], name=name and name[:256])
    except (ValueError, ConfigError):
        raise invalid_request(
            f"The {kind} is not base64 data with a media type.",
            'Give it a source such as {"type": "data", "value": BASE64, "mimeType": "image/png"}.',
        ) from None


class _Approval(msgspec.Struct, forbid_unknown_fields=True):
    # Strict, since an edit under a misspelt name would run the call unedited.
    approved: bool
    arguments: Json | None = None
    reason: str = ""


def read_approval(payload: object) -> Answer:
    remedy = 'Set payload to {"approved": true} or {"approved": false}; "arguments" is optional.'
    approval = convert(payload, _Approval, "The approval", remedy)
    require_whole(approval)
    return Approve(approval.arguments) if approval.approved else Deny(approval.reason)
