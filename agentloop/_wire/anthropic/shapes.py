"""The fields of a Messages event that we read."""

from typing import Any

import msgspec

from ..._values import json
from ..sse import EventData


class Delta(msgspec.Struct, gc=False):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    citation: Any = None
    stop_reason: str | None = None
    container: Any = None


class Event(msgspec.Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: Delta = msgspec.field(default_factory=Delta)
    content_block: Any = None
    message: Any = None
    usage: Any = None
    error: Any = None


_decode_event = msgspec.json.Decoder(Event).decode


def parse_event(data: EventData) -> Event:
    try:
        return _decode_event(data)
    except (msgspec.DecodeError, UnicodeError):
        if data.strip() in (b"[DONE]", b""):  # which gateways add
            return Event()
        value = json.loads(data)  # takes lone surrogates and invalid UTF-8
    if not value.get("type", "").startswith(("message_delta", "content_block_")):
        # Other events, new ones among them, may use these names for anything.
        value = {name: value[name] for name in value if name not in ("index", "delta")}
    return msgspec.convert(value, Event, strict=False)
