"""The fields of a Gemini chunk that we read. Any of them may be missing or null."""

from typing import Any

import msgspec

from ..._values import json
from ..sse import EventData


class Content(msgspec.Struct, gc=False):
    parts: list[dict[str, Any]] | None = None  # whole, since any field may have to go back


class Candidate(msgspec.Struct, gc=False, rename="camel"):
    content: Content | None = None
    finish_reason: str | None = None
    finish_message: Any = None


class Chunk(msgspec.Struct, gc=False, rename="camel"):
    candidates: list[Candidate] | None = None
    usage_metadata: msgspec.Raw = msgspec.Raw()  # in every chunk, and seldom worth decoding
    prompt_feedback: dict[str, Any] | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(Chunk).decode


def parse_chunk(data: EventData) -> Chunk:
    try:
        return _decode_chunk(data)
    except (msgspec.DecodeError, UnicodeError):
        return as_chunk(json.loads(data))  # lone surrogates, or invalid UTF-8


def as_chunk(event: dict[str, Any]) -> Chunk:
    usage = event.pop("usageMetadata", None)
    chunk = msgspec.convert(event, Chunk)
    if usage:
        chunk.usage_metadata = msgspec.Raw(json.dumps(usage))
    return chunk
