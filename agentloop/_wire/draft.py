"""One part of a reply while it grows, and the count of all parts against the cap."""

from collections.abc import Iterator
from typing import Literal

from .._values import json
from .._values.errors import ModelError
from .._values.events import Event, ReasoningDelta, TextDelta, ToolCallDelta
from .._values.limits import reply_too_large
from .._values.messages import (
    ProviderData,
)
from .density import ValueCounter, check_values, count_values
from .fitting import KeyRenamer
from .think_tags import TagSplitter

DraftKind = Literal["text", "reasoning", "call", "provider"]

_SLICE = 64 * 2**10
_new = object.__new__
_set_text = vars(TextDelta)["text"].__set__  # the slot's own setter, as events are frozen


def unstamped_text(text: str) -> TextDelta:
    """The commonest event, without the three fields that its sink is about to set."""
    event = _new(TextDelta)
    _set_text(event, text)
    return event


def utf8_slices(text: str) -> Iterator[bytes]:
    """The text, encoded a little at a time: a whole copy of a huge delta would double it."""
    for start in range(0, len(text), _SLICE):
        yield text[start : start + _SLICE].encode("utf-8", "surrogatepass")


class Meter:
    """What a reply and its drafts share. Apart from `ReplyBuffer`, so that they form no cycle."""

    __slots__ = ("last_block", "max_bytes", "progress", "size", "tags", "unsent", "values")

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.size = self.progress = self.last_block = 0
        self.values = 0
        self.unsent: list[Event] = []  # an empty deque would cost each live turn 700 bytes
        self.tags: TagSplitter | None = None

    def charge(self, size: int) -> None:
        self.size += size
        if self.size > self.max_bytes:
            raise reply_too_large(self.max_bytes, self.size)

    def require_room(self, size: int) -> None:
        if self.size + size > self.max_bytes:
            self.charge(size)

    def charge_values(self, count: int) -> None:
        self.values += count
        check_values(self.values, self.max_bytes)


class Draft:
    """One part of a reply, still growing.

    Attributes:
        is_finished: For a call, that it was seen to end, so the output limit did not cut it.
        name: For a call, the tool's name.
        signature: For reasoning, its signature.
    """

    __slots__ = (
        "_counter",
        "_data_size",
        "_data_values",
        "_half",
        "_is_answer",
        "_meter",
        "_utf8",
        "call_id",
        "is_finished",
        "kind",
        "name",
        "provider_data",
        "renamer",
        "signature",
    )

    def __init__(self, kind: DraftKind, meter: Meter) -> None:
        self.kind = kind
        self.call_id = ""
        self.name = ""
        self.is_finished = False
        self.signature: str | None = None
        self.provider_data: ProviderData | None = None
        self.renamer: KeyRenamer | None = None
        self._meter = meter
        self._utf8 = bytearray()  # a list of tiny strings would take many times their size
        self._half = ""
        self._is_answer = False  # known to be visible text from here on
        self._data_size = self._data_values = 0
        self._counter = ValueCounter() if kind == "call" else None

    def __len__(self) -> int:
        return len(self._utf8)

    @property
    def text(self) -> str:
        """All that was appended."""
        return self._utf8.decode("utf-8", "ignore")

    @property
    def is_blank(self) -> bool:
        return not self._utf8 or self._utf8.isspace()

    def head(self, size: int) -> str:
        """The text in the first `size` bytes."""
        return self._utf8[:size].decode("utf-8", "ignore")

    def append(self, text: str) -> None:
        """Add to the text, or to a call's JSON arguments, and queue the delta event."""
        if self.renamer is not None:
            text = self.renamer.feed(self.name, text)
        if len(text) > _SLICE:
            text = self._whole_characters(text)
            self._meter.require_room(sum(map(len, utf8_slices(text))))
            for data in utf8_slices(text):
                self._store(data)
        else:
            try:
                data = (self._half + text).encode()
            except UnicodeEncodeError:
                text = self._whole_characters(text)
                data = text.encode()
            if not data:
                return
            self._store(data)
        if self._is_answer:
            self._meter.unsent.append(unstamped_text(text))
        else:
            self._announce(text)

    def _whole_characters(self, text: str) -> str:
        """The halves of one character may come in two deltas: hold back a leading half."""
        text, self._half = self._half + text, ""
        if "\ud800" <= text[-1] <= "\udbff":
            text, self._half = text[:-1], text[-1]
        return json.mend_surrogates(text)

    def _store(self, data: bytes) -> None:
        meter, size = self._meter, len(data)
        meter.size += size  # as `charge` does, without a call for each delta
        if meter.size > meter.max_bytes:
            raise reply_too_large(meter.max_bytes, meter.size)
        if self._counter is not None:  # arguments are decoded later
            meter.charge_values(self._counter.feed(data))
        self._utf8 += data
        meter.progress += size

    def _announce(self, text: str) -> None:
        unsent, tags = self._meter.unsent, self._meter.tags
        if self.kind == "reasoning":
            unsent.append(ReasoningDelta(text=text))
        elif self.kind == "call":
            unsent.append(ToolCallDelta(call_id=self.call_id, name=self.name, text=text))
        elif self.kind == "text" and tags is not None and tags.answer_start is None:
            tags.feed(text)
        elif self.kind == "text":
            self._is_answer = True
            unsent.append(unstamped_text(text))

    def keep(self, provider_data: ProviderData) -> None:
        """Set what must go back to the provider with this part, counting it toward the cap."""
        if json.is_deeper_than(provider_data, json.MAX_KEPT_DEPTH):
            raise ModelError("The reply holds JSON that is nested too deeply.", kind="protocol")
        encoded = json.dumps(provider_data)
        self._meter.charge(len(encoded) - self._data_size)
        values = count_values(encoded)
        self._meter.charge_values(values - self._data_values)
        self._data_size, self._data_values = len(encoded), values
        self.provider_data = json.loads(encoded)
        if self.kind == "provider" and provider_data and hash(encoded) != self._meter.last_block:
            self._meter.last_block = hash(encoded)  # a server tool's work, unless merely repeated
            self._meter.progress += len(encoded)

    def close(self) -> None:
        """Write out a half character that was held back."""
        if self._half:
            self._half = ""
            self.append("\ufffd")
