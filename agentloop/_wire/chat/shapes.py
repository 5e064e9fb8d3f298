"""The fields of a Chat Completions chunk that we read. Any of them may be missing or null."""

from typing import Any

import msgspec

from ..._values import json
from ..sse import EventData


class Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class CallFragment(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    function: Function | None = None
    extra_content: Any = None


class Delta(msgspec.Struct, gc=False):
    content: str | list[Any] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[CallFragment] | None = None
    function_call: Function | None = None
    extra_content: Any = None


class Choice(msgspec.Struct, gc=False):
    delta: Delta | None = None
    message: Delta | None = None
    finish_reason: str | None = None
    native_finish_reason: Any = None  # OpenRouter's
    usage: Any = None
    error: Any = None


class Chunk(msgspec.Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Any = None
    x_groq: Any = None
    error: Any = None


def _with_only(shape: type[msgspec.Struct], field: str, kind: Any) -> Any:
    """`shape`, but it must have this field, and its others must be missing or null."""
    others = [(name, None, None) for name in shape.__struct_fields__ if name != field]
    return msgspec.defstruct(f"Plain{shape.__name__}", [(field, kind), *others], gc=False)


_PlainChoice: Any = _with_only(Choice, "delta", _with_only(Delta, "content", str))
# Refuses a chunk that has anything for us but `choices[0].delta.content`.
decode_plain_text = msgspec.json.Decoder(_with_only(Chunk, "choices", tuple[_PlainChoice])).decode
_decode_chunk = msgspec.json.Decoder(Chunk).decode


def parse_chunk(data: EventData) -> Chunk:
    try:
        return _decode_chunk(data)
    except (msgspec.DecodeError, UnicodeError):
        # Lone surrogates, invalid UTF-8, or an index written as a string.
        return msgspec.convert(json.loads(data), Chunk, strict=False)
