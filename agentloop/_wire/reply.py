"""A reply while it is being written.

The turn owns the `ReplyBuffer` and the model writes into it, so whatever arrived before a stop or a
failure is still there. Nothing here waits: the deltas queue in `unsent`.
"""

import bisect
import operator
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, Literal

import attrs

from .._values import json
from .._values.errors import ConfigError, ModelError
from .._values.events import Event, HostedToolCalled, ReasoningDelta, TextDelta, ToolCallDelta
from .._values.limits import reply_too_large
from .._values.messages import (
    AssistantMessage,
    Citation,
    FinishReason,
    ProviderData,
    ProviderPart,
    ReasoningPart,
    ReplyPart,
    TextPart,
    ToolCall,
    is_web_url,
    moved,
)
from .._values.usage import Bill, Usage
from .density import ValueCounter, check_values, count_values
from .failures import rejected_reply
from .fitting import KeyRenamer, KeysByTool
from .found_tools import CALL, unwrap
from .think_tags import TagSplitter, tool_name
from .tokens import tokens_in_bytes

DraftKind = Literal["text", "reasoning", "call", "provider"]

_FEW_IDS = 32
_UNCOUNTED_BYTES = 4096  # a reply's first, which cannot hold enough JSON values to matter
_SLICE = 64 * 2**10
_new = object.__new__
_set_text = vars(TextDelta)["text"].__set__  # the slot's own setter, as events are frozen
_set_phase = vars(TextDelta)["phase"].__set__
_set_call_id, _set_name, _set_arguments = (
    vars(ToolCallDelta)[name].__set__ for name in ("call_id", "name", "text")
)


def unstamped_text(text: str) -> TextDelta:
    """The commonest event, without the three fields that its sink is about to set."""
    event = _new(TextDelta)
    _set_text(event, text)
    _set_phase(event, None)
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
        self.size = self.progress = self.last_block = self.values = 0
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


@attrs.define(eq=False, repr=False, weakref_slot=False)
class Draft:
    """One part of a reply, still growing.

    Attributes:
        is_finished: For a call, that it was seen to end, so the output limit did not cut it.
    """

    kind: DraftKind
    _meter: Meter
    call_id: str = ""
    name: str = ""
    is_finished: bool = False
    is_commentary: bool = False
    signature: str | None = None
    provider_data: ProviderData | None = None
    renamer: KeyRenamer | None = None
    may_wrap: bool = False  # if it is named `CALL`, it stands for a call to a found tool
    _utf8: bytearray = attrs.Factory(bytearray)  # tiny strings would take many times their size
    _counter: ValueCounter | None = None  # of a call's arguments, which are decoded later
    _half: str = ""
    _is_answer: bool = False  # known to be visible text from here on
    _data_size: int = 0
    _data_values: int = 0
    _citations: dict[Citation, None] | None = None

    def __len__(self) -> int:
        return len(self._utf8)

    @property
    def text(self) -> str:
        return self._utf8.decode("utf-8", "ignore")

    @property
    def is_blank(self) -> bool:
        return not self._utf8 or self._utf8.isspace()

    @property
    def ends_an_object(self) -> bool:
        """Whether a call's arguments may be whole."""
        return self._utf8[-16:].rstrip().endswith(b"}")

    def head(self, size: int) -> str:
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
            meter, size = self._meter, len(data)
            if self._is_answer and meter.size + size <= meter.max_bytes:
                meter.size += size  # the commonest delta is spared two calls
                meter.progress += size
                self._utf8 += data
                event = _new(TextDelta)
                _set_text(event, text)
                _set_phase(event, None)
                meter.unsent.append(event)
                return
            self._store(data)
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
        if self.kind == "call" and meter.progress + size > _UNCOUNTED_BYTES:
            if self._counter is None:
                self._counter = ValueCounter()
                meter.charge_values(self._counter.feed(self._utf8))
            if count := self._counter.feed(data):
                meter.charge_values(count)
        self._utf8 += data
        meter.progress += size

    def _announce(self, text: str) -> None:
        unsent, tags = self._meter.unsent, self._meter.tags
        if self.kind == "reasoning":
            unsent.append(ReasoningDelta(text=text))
        elif self.kind == "call":
            # A wrapped call is announced by `close`, once its own name is known.
            if not (self.may_wrap and self.name == CALL):
                event = _new(ToolCallDelta)  # unstamped, as a text's is
                _set_call_id(event, self.call_id)
                _set_name(event, self.name)
                _set_arguments(event, text)
                unsent.append(event)
        elif self.kind == "text" and tags is not None and tags.answer_start is None:
            count = len(unsent)
            tags.feed(text)
            if tags.answer_start == 0:
                self._meter.tags = None  # there were none, and it takes 700 bytes
            for each in unsent[count:] if self.is_commentary else ():
                if isinstance(each, TextDelta):
                    _set_phase(each, "commentary")
        elif self.kind == "text" and self.is_commentary:
            unsent.append(TextDelta(text=text, phase="commentary"))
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

    def cite(self, url: object, title: object = "", start: object = 0, end: object = 0) -> None:
        """Note a source of this text, as the server sent it, with offsets in characters.

        It may come before its text, or again. One that is not http or https is dropped.
        """
        if not (isinstance(url, str) and is_web_url(url)):
            return
        span = (start, end) if type(start) is int and type(end) is int else (0, 0)
        last = max(span[1], 0)
        title = title if isinstance(title, str) else ""
        citation = Citation(url, title, min(max(span[0], 0), last), last)
        self._citations = self._citations or {}
        if citation not in self._citations:
            self._meter.charge(_CITATION_OVERHEAD + len(url) + len(title))
            self._citations[citation] = None

    def citations_in(self, text: str) -> tuple[Citation, ...]:
        """Its sources, fitted to `text`, which is all of its text or the head."""
        return (*dict.fromkeys(moved(self._citations, 0, len(text))),) if self._citations else ()

    def close(self) -> None:
        """Write out what was held back: a half character, or a wrapped call."""
        if self._half:
            self._half = ""
            self.append("\ufffd")
        if self.may_wrap and self.name == CALL:
            self.name, text = unwrap(self.text)
            self.may_wrap, self._utf8 = False, bytearray(text.encode())
            self._announce(text)


# Charged for each part, so that a stream of endless empty parts also reaches the cap.
_PART_OVERHEAD = 512
_CITATION_OVERHEAD = 128
_FREE_PARTS = 8
# Of a reply that passed the cap only this much is kept: all of it could not be sent again.
_OVERSIZED_HEAD = 64 * 2**10
_NO_USAGE = Usage()
_counts = operator.attrgetter(
    "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "reasoning_tokens"
)


class ReplyBuffer:
    """Where a model writes its answer.

    Writing past `max_bytes` raises `PayloadTooLargeError`.

    Attributes:
        origin: Names whoever may be sent this reply's signatures and provider data.
        original_keys: By tool, what the keys that were renamed for the provider stand for.
        has_search: The request offered `found_tools.CALL`.
        response_id, response_model: What the server called this reply, and the model behind it.
        is_sent: Whether the server may have the request; `None` if the model does not say.
        is_usage_given: `usage` is to be taken as it is, zeros and all.
        unsent: The delta events since the last time that all had been taken.
    """

    is_sent: bool | None = None
    is_usage_given = has_search = False
    hosted_calls: list[ToolCall] | None = None
    _progress_at_usage = 0
    _has_fee = _expects_tags = False

    def __init__(self, *, max_bytes: int, taken_ids: Container[str] = ()) -> None:
        self._usage = _NO_USAGE
        self.finish_reason: FinishReason = "stop"
        self.origin = ""
        self.original_keys: KeysByTool = {}
        self.response_id: str | None = None
        self.response_model: str | None = None
        self._meter = Meter(max_bytes)
        self.unsent = self._meter.unsent
        self._taken_ids = taken_ids
        self.call_ids: dict[str, bool] = {}  # all that it has claimed, and whether each stands
        self.drafts: list[Draft] = []

    @property
    def usage(self) -> Usage:
        if self._has_fee and self._usage.total_tokens:
            bill = self._usage.bill or Bill()
            bill = attrs.evolve(bill, units=bill.units | {"other_fees": 1})
            return attrs.evolve(self._usage, bill=bill)
        return self._usage

    @usage.setter
    def usage(self, usage: Usage) -> None:
        if not isinstance(usage, Usage) or {*map(type, _counts(usage))} != {int}:
            raise ConfigError(
                f"reply.usage cannot be {usage!r}.",
                next_action="Set it to a Usage(...) whose counts are all whole numbers.",
            )
        self._usage, self._progress_at_usage = usage, self._meter.progress

    @property
    def has_outrun_usage(self) -> bool:
        """Whether content has come since `usage` was set."""
        return self._meter.progress > self._progress_at_usage

    def estimate_output(self) -> None:
        """Take the output count as a mere floor, and raise it to what has been written."""
        written = tokens_in_bytes(self.progress + sum(len(draft.name) for draft in self.drafts))
        output = max(self._usage.output_tokens, written)
        self.usage = attrs.evolve(self._usage, output_tokens=output, is_estimate=True)

    def announce(self, reason: FinishReason) -> None:
        """Take a server's finish reason. A later one does not undo a cut, a refusal or a call."""
        if reason != "stop" and self.finish_reason in ("stop", "tool_calls"):
            self.finish_reason = reason

    @property
    def size(self) -> int:
        """Bytes counted toward the cap so far."""
        return self._meter.size

    @property
    def progress(self) -> int:
        """Bytes of content so far. Empty parts add none."""
        return self._meter.progress

    @property
    def open_text(self) -> Draft | None:
        """The part that `add_text` would add to, unless it would start one."""
        return self.drafts[-1] if self.drafts and self.drafts[-1].kind == "text" else None

    @property
    def text_drafts(self) -> list[Draft]:
        return [draft for draft in self.drafts if draft.kind == "text" and len(draft)]

    def add_progress(self, size: int) -> None:
        """Count content that is held outside the drafts for now."""
        self._meter.progress += size

    def expect_think_tags(self) -> None:
        """Take text between tags at the start as reasoning. Drafts still hold it as it came."""
        self._expects_tags = not (self.drafts and any(x.kind == "text" for x in self.drafts))

    def has_content(self, *, besides: frozenset[str]) -> bool:
        """Whether there is an answer, a call, or a provider's block with other fields."""
        tags = self._meter.tags
        may_have_answer = tags is None or tags.answer_start is not None
        return any(
            draft.kind == "call"
            or (draft.kind == "text" and may_have_answer and not draft.is_blank)
            or (draft.kind == "provider" and not besides.issuperset(draft.provider_data or ()))
            for draft in self.drafts
        )

    def add_text(self, text: str) -> None:
        """Add visible text."""
        if text:
            self._continue("text").append(text)

    def add_text_part(self, part: TextPart) -> None:
        """Add a whole part, with its citations and provider data."""
        draft = self.start("text")
        draft.append(part.text)
        for each in part.citations:
            draft.cite(each.url, each.title, each.start, each.end)
        if part.provider_data is not None:
            draft.keep(part.provider_data)

    def add_reasoning(self, text: str) -> None:
        """Add reasoning."""
        if text:
            self._continue("reasoning").append(text)

    def add_call(self, name: str, arguments: Mapping[str, Any] | str, *, id: str = "") -> None:
        """Add a whole tool call. An id that is missing or already used gets a new one."""
        text = arguments if isinstance(arguments, str) else json.dumps(arguments).decode()
        self.start_call(name, id=id).append(text)

    def drop_calls(self) -> None:
        """Forget the calls so far, which the provider has taken back."""
        self.drafts = [draft for draft in self.drafts if draft.kind != "call"]
        self.call_ids.update(dict.fromkeys(self.call_ids, False))  # the consumer has seen them

    def note_fee(self) -> None:
        """A hosted tool ran that the usage does not count, so a price gives only an estimate."""
        self._has_fee = True

    def add_hosted_call(self, name: str, arguments: Mapping[str, Any]) -> None:
        """Tell of a call that the provider runs itself. Call it once for each."""
        if json.is_deeper_than(arguments, json.MAX_KEPT_DEPTH):
            raise ModelError("The reply holds JSON that is nested too deeply.", kind="protocol")
        encoded = json.dumps(arguments)
        self.charge(_PART_OVERHEAD + len(name) + len(encoded), values=count_values(encoded))
        call = ToolCall("", json.mend_surrogates(name), encoded.decode())
        self.hosted_calls = self.hosted_calls or []
        self.hosted_calls.append(call)
        self.unsent.append(HostedToolCalled(name=call.name, arguments=call.arguments))

    def start(self, kind: Literal["text", "reasoning", "call", "provider"]) -> Draft:
        """Begin a new part, to stream into. One of kind `"provider"` sends no deltas."""
        self._meter.charge(_PART_OVERHEAD if len(self.drafts) >= _FREE_PARTS else 1)
        if kind == "text" and self._expects_tags:
            self._expects_tags, self._meter.tags = False, _splitter(self.unsent.append)
        self.drafts.append(draft := Draft(kind, self._meter))
        return draft

    def start_call(self, name: str, *, id: str = "") -> Draft:
        """Begin a tool call, to stream its JSON arguments into."""
        if (tags := self._meter.tags) and not tags.tag:
            tags.release()  # so that its text comes before the call
        draft = self.start("call")
        draft.renamer = KeyRenamer(self.original_keys) if self.original_keys else None
        draft.may_wrap = self.has_search
        self._meter.charge(len(name) + len(id))
        draft.name = tool_name(name)
        draft.call_id = self.unique_id(json.mend_surrogates(id))
        return draft

    def charge(self, size: int, *, values: int = 0) -> None:
        """Count toward the cap what is held outside the drafts: bytes, and decoded JSON values."""
        self._meter.charge(size)
        self._meter.charge_values(values)

    def require_room(self, size: int) -> None:
        """Fail now, if this many more bytes would pass the cap."""
        self._meter.require_room(size)

    def close(self) -> None:
        """Write out any half character or tag held back, so the deltas add up to the text."""
        for draft in self.drafts:
            draft.close()
        if self._meter.tags:
            self._meter.tags.release()

    def _continue(self, kind: DraftKind) -> Draft:
        drafts = self.drafts
        return drafts[-1] if drafts and drafts[-1].kind == kind else self.start(kind)

    def unique_id(self, wanted: str) -> str:
        """Claim this call id, or one like it if it is empty or taken."""
        if wanted and wanted not in self.call_ids and wanted not in self._taken_ids:
            self.call_ids[wanted] = True
            return wanted

        def is_free(name: str) -> bool:
            return name not in self.call_ids and name not in self._taken_ids

        candidate, stem, number = "", wanted or "call", len(self.call_ids)
        while not (candidate and is_free(candidate)):
            number += 1
            if number > _FEW_IDS:  # some models want the same id at each of thousands of steps
                number = bisect.bisect(
                    range(1 << 30), False, lo=number, key=lambda n: is_free(f"{stem}_{n}")
                )
            candidate = f"{stem}_{number}"
        self.call_ids[candidate] = True
        return candidate

    def to_message(self, model: str = "", *, key_prefix: str = "") -> AssistantMessage:
        """The finished reply. One that announces a call and has none raises a retryable error."""
        if self.finish_reason == "tool_calls" and not any(self.call_ids.values()):
            raise ModelError(
                "The model's reply announces a tool call, but holds none.",
                kind="server",
                details=rejected_reply(""),
                next_action="Try again, or use another model. On a server of your own, check "
                "that its tool-call parser suits the model.",
            )
        self.close()
        parts: list[ReplyPart] = []
        for index, draft in enumerate(self.drafts):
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
            reason = "tool_calls" if any(self.call_ids.values()) else "stop"
        return self._message(parts, reason, model)

    def to_partial_message(self, model: str) -> AssistantMessage | None:
        """The text and reasoning so far. Calls and provider blocks may be incomplete, so go."""
        parts: list[ReplyPart] = []
        room = _OVERSIZED_HEAD if self.size > self._meter.max_bytes else self.size
        for draft in self.drafts:
            if draft.kind == "text" and len(draft) and room > 0:
                text = draft.head(room)
                cited = () if self.size > self._meter.max_bytes else draft.citations_in(text)
                parts.append(TextPart(text, citations=cited))
                room -= len(draft)
            elif draft.kind == "reasoning" and len(draft) <= room:
                parts += _as_part(draft)
                room -= len(draft)
        message = self._message(parts, "interrupted", model)
        return message if message.content else None

    def _message(self, parts: list[ReplyPart], why: FinishReason, model: str) -> AssistantMessage:
        parts = self._meter.tags.split(parts) if self._meter.tags else parts
        is_kept = self.hosted_calls and self.size <= self._meter.max_bytes
        hosted = tuple(self.hosted_calls or ()) if is_kept else ()
        return AssistantMessage(
            parts, finish_reason=why, model=model, origin=self.origin, hosted_calls=hosted
        )


def _splitter(send: Callable[[Event], None]) -> TagSplitter:
    return TagSplitter(lambda x: send(ReasoningDelta(text=x)), lambda x: send(unstamped_text(x)))


def _as_part(draft: Draft) -> list[ReplyPart]:
    data = draft.provider_data
    if draft.kind == "provider":
        return [ProviderPart(data)] if data else []
    text = draft.text
    citations = draft.citations_in(text)
    if not (text or draft.signature or data or citations):
        return []
    if draft.kind == "text":
        return [TextPart(text, provider_data=data, citations=citations)]
    signature = draft.signature and json.mend_surrogates(draft.signature)
    return [ReasoningPart(text, signature=signature, provider_data=data)]
