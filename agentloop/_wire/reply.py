"""A reply while it is being written.

The turn owns the `ReplyBuffer` and the model writes into it, so whatever arrived before a stop or a
failure is still there. Nothing here waits: the deltas queue in `unsent`.
"""

import operator
from collections import deque
from collections.abc import Container, Mapping
from typing import Any, Literal

from .._values import json
from .._values.errors import ConfigError, ModelError
from .._values.events import Event, ReasoningDelta, TextDelta, ToolCallDelta
from .._values.limits import reply_too_large
from .._values.messages import (
    AssistantMessage,
    FinishReason,
    ProviderData,
    ProviderPart,
    ReasoningPart,
    ReplyPart,
    TextPart,
    ToolCall,
)
from .._values.usage import Usage
from .density import ValueCounter, check_values, count_values
from .fitting import KeyRenamer, KeysByTool

DraftKind = Literal["text", "reasoning", "call", "provider"]

# Charged for each part, so that a stream of endless empty parts also reaches the cap.
_PART_OVERHEAD = 512
_FREE_PARTS = 8
# Of a reply that passed the cap only this much is kept: all of it could not be sent again.
_OVERSIZED_HEAD = 64 * 2**10
_NO_USAGE = Usage()
_counts = operator.attrgetter(
    "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "reasoning_tokens"
)


def _unstamped_text(text: str) -> TextDelta:
    """The commonest event, without the three fields that its sink is about to set."""
    event = object.__new__(TextDelta)
    object.__setattr__(event, "text", text)
    return event


class _Meter:
    """What a reply and its drafts share. Apart from `ReplyBuffer`, so that they form no cycle."""

    __slots__ = ("last_block", "max_bytes", "progress", "size", "unsent", "values")

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.size = self.progress = self.last_block = 0
        self.values = 0
        self.unsent: deque[Event] = deque()

    def charge(self, size: int) -> None:
        self.size += size
        if self.size > self.max_bytes:
            raise reply_too_large(self.max_bytes, self.size)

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

    def __init__(self, kind: DraftKind, meter: _Meter) -> None:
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
        self._data_size = self._data_values = 0
        self._counter = ValueCounter() if kind == "call" else None

    def __len__(self) -> int:
        return len(self._utf8)

    @property
    def text(self) -> str:
        """All that was appended."""
        return self._utf8.decode("utf-8", "ignore")

    def append(self, text: str) -> None:
        """Add to the text, or to a call's JSON arguments, and queue the delta event."""
        if self.renamer is not None:
            text = self.renamer.feed(self.name, text)
        try:
            data = (self._half + text).encode()
        except UnicodeEncodeError:
            # The halves of one character may come in two deltas: hold back a leading half.
            text, self._half = self._half + text, ""
            if "\ud800" <= text[-1] <= "\udbff":
                text, self._half = text[:-1], text[-1]
            text = json.mend_surrogates(text)
            data = text.encode()
        if not data:
            return
        meter, size = self._meter, len(data)
        meter.charge(size)
        if self._counter is not None:  # arguments are decoded later
            meter.charge_values(self._counter.feed(data))
        self._utf8 += data
        meter.progress += size
        if self.kind == "text":
            meter.unsent.append(_unstamped_text(text))
        elif self.kind == "reasoning":
            meter.unsent.append(ReasoningDelta(text=text))
        elif self.kind == "call":
            meter.unsent.append(ToolCallDelta(call_id=self.call_id, name=self.name, text=text))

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

    def _close(self) -> None:
        if self._half:
            self._half = ""
            self.append("\ufffd")


class ReplyBuffer:
    """Where a model writes its answer.

    Writing past `max_bytes` raises `PayloadTooLargeError`.

    Attributes:
        usage: Set it as soon as it is known, so that a stopped or failed attempt is counted.
        finish_reason: Set it if the reply was cut by `"length"`, or is a `"refusal"`.
        origin: Names whoever may be sent this reply's signatures and provider data.
        original_keys: By tool, what the keys that were renamed for the provider stand for.
        unsent: The delta events that nobody has taken yet.
    """

    def __init__(self, *, max_bytes: int, taken_ids: Container[str] = ()) -> None:
        self._usage = _NO_USAGE
        self.finish_reason: FinishReason = "stop"
        self.origin = ""
        self.original_keys: KeysByTool = {}
        self._meter = _Meter(max_bytes)
        self.unsent = self._meter.unsent
        self._taken_ids = taken_ids
        self._own_ids: set[str] = set()
        self._drafts: list[Draft] = []

    @property
    def usage(self) -> Usage:
        return self._usage

    @usage.setter
    def usage(self, usage: Usage) -> None:
        if not isinstance(usage, Usage) or {*map(type, _counts(usage))} != {int}:
            raise ConfigError(
                f"reply.usage cannot be {usage!r}.",
                next_action="Set it to a Usage(...) whose counts are all whole numbers.",
            )
        self._usage = usage

    @property
    def size(self) -> int:
        """Bytes counted toward the cap so far."""
        return self._meter.size

    @property
    def progress(self) -> int:
        """Bytes of content so far. Empty parts add none."""
        return self._meter.progress

    def add_progress(self, size: int) -> None:
        """Count content that is held outside the drafts for now."""
        self._meter.progress += size

    def add_text(self, text: str) -> None:
        """Add visible text."""
        if text:
            self._continue("text").append(text)

    def add_reasoning(self, text: str) -> None:
        """Add reasoning."""
        if text:
            self._continue("reasoning").append(text)

    def add_call(self, name: str, arguments: Mapping[str, Any] | str, *, id: str = "") -> None:
        """Add a whole tool call. An id that is missing or already used gets a new one."""
        text = arguments if isinstance(arguments, str) else json.dumps(arguments).decode()
        self.start_call(name, id=id).append(text)

    def start(self, kind: DraftKind) -> Draft:
        """Begin a new part, to stream into. One of kind `"provider"` sends no deltas."""
        self._meter.charge(_PART_OVERHEAD if len(self._drafts) >= _FREE_PARTS else 1)
        self._drafts.append(Draft(kind, self._meter))
        return self._drafts[-1]

    def start_call(self, name: str, *, id: str = "") -> Draft:
        """Begin a tool call, to stream its JSON arguments into."""
        draft = self.start("call")
        draft.renamer = KeyRenamer(self.original_keys) if self.original_keys else None
        self.charge(len(name) + len(id))
        draft.name = json.mend_surrogates(name)
        draft.call_id = self.unique_id(json.mend_surrogates(id))
        return draft

    def charge(self, size: int, *, values: int = 0) -> None:
        """Count toward the cap what is held outside the drafts: bytes, and decoded JSON values."""
        self._meter.charge(size)
        self._meter.charge_values(values)

    def close(self) -> None:
        """Write out any half character that was held back, so the deltas add up to the text."""
        for draft in self._drafts:
            draft._close()  # noqa: SLF001

    def _continue(self, kind: DraftKind) -> Draft:
        if self._drafts and self._drafts[-1].kind == kind:
            return self._drafts[-1]
        return self.start(kind)

    def unique_id(self, wanted: str) -> str:
        """Claim this call id, or one like it if it is empty or taken."""
        candidate, number = wanted, len(self._own_ids)
        while not candidate or candidate in self._own_ids or candidate in self._taken_ids:
            number += 1
            candidate = f"{wanted or 'call'}_{number}"
        self._own_ids.add(candidate)
        return candidate

    def to_message(self, model: str = "", *, key_prefix: str = "") -> AssistantMessage:
        """The finished reply."""
        self.close()
        parts: list[ReplyPart] = []
        for index, draft in enumerate(self._drafts):
            if draft.kind != "call":
                parts += _as_part(draft)
            elif self.finish_reason != "refusal":
                # No arguments at all means none are needed, unless the limit cut them off.
                was_cut = self.finish_reason == "length" and not draft.is_finished
                text = draft.text
                call = ToolCall(
                    draft.call_id,
                    json.mend_surrogates(draft.name),
                    text if text.strip() or was_cut else "{}",
                    idempotency_key=f"{key_prefix}-{index}" if key_prefix else "",
                    provider_data=draft.provider_data,
                )
                parts.append(call)
        reason = self.finish_reason
        if reason in ("stop", "tool_calls"):
            reason = "tool_calls" if self._own_ids else "stop"
        return AssistantMessage(parts, finish_reason=reason, model=model, origin=self.origin)

    def to_partial_message(self, model: str) -> AssistantMessage | None:
        """The text and reasoning so far. Calls and provider blocks may be incomplete, so go."""
        parts: list[ReplyPart] = []
        room = _OVERSIZED_HEAD if self.size > self._meter.max_bytes else self.size
        for draft in self._drafts:
            if draft.kind == "text" and len(draft) and room > 0:
                parts.append(TextPart(draft._utf8[:room].decode("utf-8", "ignore")))  # noqa: SLF001
                room -= len(draft)
            elif draft.kind == "reasoning" and len(draft) <= room:
                parts += _as_part(draft)
                room -= len(draft)
        if not parts:
            return None
        return AssistantMessage(parts, finish_reason="interrupted", model=model, origin=self.origin)


def _as_part(draft: Draft) -> list[ReplyPart]:
    data = draft.provider_data
    if draft.kind == "provider":
        return [ProviderPart(data)] if data else []
    if not (len(draft) or draft.signature or data):
        return []
    if draft.kind == "text":
        return [TextPart(draft.text, provider_data=data)]
    signature = draft.signature and json.mend_surrogates(draft.signature)
    return [ReasoningPart(draft.text, signature=signature, provider_data=data)]
