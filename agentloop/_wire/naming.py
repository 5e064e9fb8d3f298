"""The id and the model that a response gives for itself, in any wire format.

Many servers repeat them in every event, so they are read apart from the deltas, and only at first.
"""

from typing import Any

import msgspec

from .failures import printable
from .reply import ReplyBuffer
from .sse import EventData

_MAX_NAME = 256


class _Names(msgspec.Struct, gc=False, rename="camel"):
    id: Any = None
    model: Any = None
    response_id: Any = None  # Gemini's
    model_version: Any = None
    message: "_Names | str | None" = None  # Anthropic's first event
    response: "_Names | str | None" = None  # that of Responses


_decode = msgspec.json.Decoder(_Names | list[_Names]).decode


def read_names(reply: ReplyBuffer, data: EventData) -> bool:
    """Note the names in this event or body, and say whether both are now known."""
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
    return printable(value, limit=_MAX_NAME) if isinstance(value, str) else None
