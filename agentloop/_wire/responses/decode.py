"""A Responses stream, written into a `ReplyBuffer`."""

from typing import Any

import msgspec

from ..._values import json
from ..._values.errors import ModelError
from ..._values.messages import FinishReason
from ..._values.usage import Usage
from .. import failures
from ..draft import DraftKind
from ..format import Decoder, token_count
from ..reply import ReplyBuffer
from ..sse import EventData
from .items import Items

_DELTAS: dict[str, DraftKind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.function_call_arguments.delta": "call",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning.delta": "reasoning",
}
_WHOLES: dict[str, tuple[DraftKind, str]] = {
    "response.output_text.done": ("text", "text"),
    "response.function_call_arguments.done": ("call", "arguments"),
}
_ENDINGS = {
    "response.completed": "completed",
    "response.done": "completed",
    "response.incomplete": "incomplete",
    "response.failed": "failed",
    "response.cancelled": "cancelled",
}
_INCOMPLETE_REASONS: dict[str, FinishReason] = {
    "max_output_tokens": "length",
    "max_tokens": "length",
    "max_messages": "length",
    "reasoning_deadline_exceeded": "length",
    "length": "length",
    "content_filter": "refusal",
}


class _Event(msgspec.Struct, gc=False):
    """What a delta needs. The fields take anything, since an unknown event may reuse a name."""

    type: str | None = None
    delta: Any = None
    item_id: Any = None
    output_index: Any = None
    summary_index: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


class ResponsesDecoder(Decoder):
    """Reads events, or one whole response."""

    def __init__(self, reply: ReplyBuffer) -> None:
        super().__init__(reply)
        self._items = Items(reply)

    def read_event(self, data: EventData) -> None:
        if self.ended:
            return
        try:
            event = _decode_event(data)
        except (msgspec.DecodeError, UnicodeError):
            if data.strip() in (b"[DONE]", b""):  # a gateway sends it after a cut stream too
                return
            event = msgspec.convert(json.loads(data), _Event)  # lone surrogates, invalid UTF-8
        kind = _DELTAS.get(event.type or "")
        if kind is None:
            self._read_other(event, data)
        elif event.delta:
            item = self._items.streaming(kind, event.item_id, event.output_index)
            if kind == "reasoning":
                section = int(event.summary_index or 0)
                if section != item.section and len(item.draft):
                    item.draft.append("\n\n")
                item.section = section
            elif event.type == "response.refusal.delta":
                self.reply.finish_reason = "refusal"
            item.draft.append(event.delta)

    def read_document(self, data: EventData) -> None:
        response = json.loads(data)
        if "output" not in response:
            self._read_usage(response.get("usage"))
            _raise_if_error(response)
            raise failures.no_reply_in(data)
        self._read_ending(response, "completed")

    def may_repeat(self, data: EventData) -> bool:
        return b'.delta"' not in data[:256] + data[-256:]  # the type is on one side of the text

    def _read_other(self, event: _Event, data: EventData) -> None:
        if event.type == "response.output_item.added":
            self._items.add(json.loads(data)["item"], event.output_index)
        elif event.type == "response.output_item.done":
            self._items.finish(json.loads(data)["item"], event.output_index)
        elif event.type in _WHOLES:
            kind, field = _WHOLES[event.type]
            item = self._items.find(kind, event.item_id, event.output_index)
            if item and not len(item.draft):
                item.draft.append(json.loads(data).get(field) or "")
        elif event.type in _ENDINGS:
            self._read_ending(json.loads(data).get("response") or {}, _ENDINGS[event.type])
        elif event.type in ("error", "response.error"):
            raise failures.from_event(json.loads(data))
        elif event.type is None:
            _raise_if_error(json.loads(data))

    def _read_ending(self, response: dict[str, Any], status: str) -> None:
        self._read_usage(response.get("usage"))
        if status == "completed":
            status = response.get("status") or status
        if status == "failed" or response.get("error"):
            raise failures.from_event(response.get("error") or "the response failed")
        reason = (response.get("incomplete_details") or {}).get("reason")
        is_cut = status != "completed" or bool(reason)
        self._items.finish_all(response.get("output") or [], is_cut=is_cut)
        if is_cut or self._items.has_incomplete:
            reason = reason or (status if is_cut else "length")
            if reason not in _INCOMPLETE_REASONS:
                raise ModelError(
                    f"The reply ended as {failures.printable(str(reason), limit=100)!r}.",
                    kind="server" if status == "cancelled" else "protocol",
                )
            if self.reply.finish_reason != "refusal":
                self.reply.finish_reason = _INCOMPLETE_REASONS[reason]
        self.complete = self.ended = True

    def _read_usage(self, usage: Any) -> None:
        prompt, output = token_count(usage, "input_tokens"), token_count(usage, "output_tokens")
        if not (prompt or output):
            return
        input_details = usage.get("input_tokens_details")
        self.reply.usage = Usage(
            input_tokens=prompt,
            output_tokens=output,
            cache_read_tokens=token_count(input_details, "cached_tokens"),
            cache_write_tokens=token_count(input_details, "cache_write_tokens"),
            reasoning_tokens=token_count(usage.get("output_tokens_details"), "reasoning_tokens"),
        )


def _raise_if_error(value: dict[str, Any]) -> None:
    """An object with no type is a ping, a gateway's error, or another format."""
    if value.get("error") or value.get("detail") or {"code", "message"} <= value.keys():
        raise failures.from_event(value)
    if "choices" in value:
        raise ModelError(
            "The server answered in the Chat Completions format.",
            kind="protocol",
            next_action='Use OpenAIChat, or model="openai-chat:NAME", with this server.',
        )
