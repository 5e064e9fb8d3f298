"""The body of a successful response, turned into calls on a format's `Decoder`."""

import functools
from typing import Any, NoReturn

import msgspec

from .._values.errors import ModelError
from .._values.limits import reply_too_large
from . import failures
from .density import check_density
from .format import Decoder, FrameDecoder
from .frames import FrameParser
from .reply import ReplyBuffer
from .sse import EventData, SSEParser

# What reading JSON of the wrong shape raises, so that decoders need not check each field.
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    msgspec.DecodeError,
)
_MAX_ENVELOPE = 64 * 2**10  # what an event may hold besides its content
_PADDING = b"\xef\xbb\xbf \t\r\n"  # a byte order mark, or blank lines sent to keep a request alive


class ResponseReader:
    """Reads an event stream or one JSON document, however its bytes are split.

    The first byte decides which it is, since servers mislabel both. The only exceptions that
    leave here are `ModelError` and `PayloadTooLargeError`.
    """

    def __init__(self, decoder: Decoder, *, content_type: str, max_bytes: int) -> None:
        self._decoder = decoder
        decoder.reply.is_sent = True
        self._content_type = content_type
        self._max_bytes = max_bytes
        self._events: SSEParser | FrameParser | None = None
        self._document = bytearray()

    def feed(self, data: bytes) -> None:
        """Take the next bytes of the body, already decompressed."""
        try:
            if self._events is not None:
                self._events.feed(data)
            elif self._document:
                self._extend_document(data)
            else:
                self._begin(data.lstrip(_PADDING))
        except _MALFORMED as error:
            raise _malformed(error) from None

    def finish(self) -> None:
        """Take the end of the body. A reply that is not whole raises a retryable error."""
        try:
            if isinstance(self._events, FrameParser):
                self._events.finish()
            elif self._events is not None:
                self._finish_events(self._events)
            elif self._document:
                self._finish_document()
            if not self._decoder.complete:
                raise ModelError("The response ended before the reply was whole.", kind="network")
            self._decoder.close()
            self._decoder.reply.close()
        except _MALFORMED as error:
            raise _malformed(error) from None

    def settle_usage(self) -> None:
        """Count all usage that has arrived, whether or not the reply is whole. Never raises."""
        try:
            self._decoder.settle_usage()
        except _MALFORMED:
            return

    def _begin(self, data: bytes) -> None:
        if data.startswith((b"{", b"[")):
            self._extend_document(data)
        elif data.startswith(b"<"):
            raise ModelError("The server sent a web page, not a model's reply.", kind="protocol")
        elif data and isinstance(self._decoder, FrameDecoder):
            on_frame = functools.partial(_read_frame, self._decoder, self._max_bytes)
            self._events = FrameParser(on_frame, max_bytes=self._max_bytes)
        elif data:
            self._events = SSEParser(
                self._decoder.read_event,
                _fail,
                max_bytes=self._max_bytes,
                on_early=functools.partial(_read_names, self._decoder.reply),
                on_large=functools.partial(_refuse_early, self._decoder, self._max_bytes),
            )
        if self._events is not None:
            self._events.feed(data)

    def _extend_document(self, data: bytes) -> None:
        size = len(self._document) + len(data)
        if size > self._max_bytes:
            self._document = bytearray()
            raise reply_too_large(self._max_bytes, size)
        self._document += data

    def _finish_events(self, events: SSEParser) -> None:
        try:
            events.finish()
        except _MALFORMED:
            return  # Cut inside an event: what came before decides whether the reply is whole.
        if not events.saw_field and "event-stream" not in self._content_type.lower():
            label = failures.printable(self._content_type, limit=100) or "unlabelled data"
            raise ModelError(
                f"The server sent {label} that is neither an event stream nor JSON.",
                kind="protocol",
            )

    def _finish_document(self) -> None:
        document, self._document = self._document, bytearray()
        check_density(document, self._max_bytes)
        _read_names(self._decoder.reply, document)
        try:
            self._decoder.read_document(document)
        except _MALFORMED:
            if not _is_cut_json(document):
                raise


def _read_frame(
    decoder: FrameDecoder, max_bytes: int, headers: dict[str, str], payload: EventData
) -> None:
    if len(payload) > _MAX_ENVELOPE:
        _refuse_early(decoder, max_bytes, payload)
    decoder.read_frame(headers, payload)


def _refuse_early(decoder: Decoder, max_bytes: int, data: EventData) -> None:
    """Fail before decoding an event that cannot fit, if decoding would take three times the cap."""
    # While it is decoded, an event is in memory three times, and what is kept may be twice.
    if 2 * decoder.reply.size + 3 * len(data) > 3 * max_bytes and not decoder.may_repeat(data):
        # An escape is at most five bytes longer than its character.
        decoder.reply.require_room(len(data) - 5 * data.count(b"\\") - _MAX_ENVELOPE)


def _is_cut_json(document: bytearray) -> bool:
    try:
        msgspec.json.decode(document, type=msgspec.Raw)
    except msgspec.DecodeError as error:
        return "truncated" in str(error) or document.endswith((b"-", b".", b"e", b"E", b"+"))
    return False


def _fail(data: EventData) -> NoReturn:
    raise failures.from_event(failures.parse_body(data))


def _malformed(error: Exception) -> ModelError:
    problem = failures.printable(f"{type(error).__name__}: {error}", limit=200)
    return ModelError(f"The reply is not in the expected format ({problem}).", kind="protocol")


_MAX_NAME = 256


class _Names(msgspec.Struct, gc=False, rename="camel"):
    id: Any = None
    model: Any = None
    response_id: Any = None  # Gemini's
    model_version: Any = None
    message: "_Names | str | None" = None  # Anthropic's first event
    response: "_Names | str | None" = None  # that of Responses


_decode = msgspec.json.Decoder(_Names | list[_Names]).decode


def _read_names(reply: ReplyBuffer, data: EventData) -> bool:
    """Note the response's id and model, in any format, and say whether both are now known."""
    try:
        found = _decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return False  # whether that matters is for the format's decoder to say
    for outer in found[:1] if isinstance(found, list) else [found]:
        inner = outer.message or outer.response
        names = inner if isinstance(inner, _Names) else outer
        reply.response_id = _name(names.id or names.response_id) or reply.response_id
        reply.response_model = _name(names.model or names.model_version) or reply.response_model
    return bool(reply.response_id and reply.response_model)


def _name(value: object) -> str | None:
    return failures.printable(value, limit=_MAX_NAME) if isinstance(value, str) else None
