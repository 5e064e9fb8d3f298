"""A Messages response, written into a `ReplyBuffer`."""

from typing import Any

import msgspec

from ..._values import json
from ..._values.messages import FinishReason, parse_arguments
from .. import failures
from ..blocks import STOP_REASONS, Block, BlockDecoder, began_again, not_open
from ..format import token_count
from ..reply import ReplyBuffer
from ..sse import EventData
from ..usage import read_anthropic_usage


class Delta(msgspec.Struct, gc=False):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    citation: Any = None
    stop_reason: str | None = None
    stop_details: Any = None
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


_FIELD_OVERHEAD = 256
_FINISH_REASONS: dict[str, FinishReason] = {
    **STOP_REASONS,
    "pause_turn": "continue",
    "compaction": "continue",
}
# The reply must be discarded, calls and all, but another attempt may succeed.
_SERVER_FAULTS = ("schema_enforcement_failed", "server_timeout")


class AnthropicDecoder(BlockDecoder["_Block"]):
    def __init__(self, reply: ReplyBuffer) -> None:
        super().__init__(reply)
        self._usage: dict[str, Any] = {}
        self._is_output_counted = False  # the count that a stream starts with is a placeholder
        self._container = ""
        self._stop_details: Any = None
        self._has_begun = self._has_reason = False

    def read_event(self, data: EventData) -> None:
        event = parse_event(data)
        if event.type != "content_block_delta":
            self._read_other(event, data)
            return
        delta = event.delta
        block = self.open.get(event.index) or self._start_unannounced(event)
        if delta.type == "text_delta" and block.type == "text":
            block.draft.append(delta.text or "")
        else:
            block.read(delta, data)

    def read_document(self, data: EventData) -> None:
        message = json.loads(data)
        if not isinstance(message.get("content"), list):
            if message.get("type") == "error" or message.get("error") or message.get("message"):
                raise failures.from_event(message)
            raise failures.no_reply_in(data)
        self._read_message(message)
        self.ended = True

    def settle_usage(self) -> None:
        if not self._is_output_counted and self.reply.usage.total_tokens:
            self.reply.estimate_output()

    def close(self) -> None:
        super().close()
        if self._container:
            self.reply.start("provider").keep({"container": self._container})
        if isinstance(details := self._stop_details, dict):
            # A classifier's refusal may come with no words but these.
            reason = details.get("explanation") if details.get("type") == "refusal" else None
            if isinstance(reason, str) and not self.reply.progress:
                self.reply.add_text(reason)
            self.reply.start("provider").keep({"stop_details": details})

    def _read_other(self, event: Event, data: EventData) -> None:
        if event.type == "content_block_start":
            if replaced := self.open.pop(event.index, None):
                replaced.close()
            self.open[event.index] = self._start(event.content_block)
        elif event.type == "content_block_stop":
            self.stop(self.open.pop(event.index, None))
        elif event.type == "message_start":
            if self._has_begun and self.reply.size:
                raise began_again()
            self._read_message(event.message)
        elif event.type == "message_delta":
            read_anthropic_usage(self.reply, event.usage, self._usage)
            if token_count(event.usage, "output_tokens") or not self.reply.progress:
                self._is_output_counted = True
            self._read_ending(msgspec.structs.asdict(event.delta))
        elif event.type == "message_stop":
            self.complete |= self._has_reason and not self.open
            self.ended = True
        elif event.type == "error" or (event.error and not event.type):
            raise failures.from_event(json.loads(data))

    def _start_unannounced(self, event: Event) -> "_Block":
        kind = event.delta.type.removesuffix("_delta")
        if kind not in ("text", "thinking"):
            raise not_open()
        block = self.open[event.index] = self._start({"type": kind})
        return block

    def _start(self, start: dict[str, Any]) -> "_Block":
        self.expect_block()
        if start["type"] == "fallback":  # the model declined, and the server hands over to another
            self.reply.drop_calls()
        return _Block(self.reply, start)

    def _read_message(self, message: dict[str, Any]) -> None:
        self._has_begun = True
        read_anthropic_usage(self.reply, message.get("usage"), self._usage)
        self._is_output_counted = bool(message.get("stop_reason"))
        for start in message.get("content") or ():
            self.stop(self._start(start))
        self._read_ending(message)

    def _read_ending(self, ending: dict[str, Any]) -> None:
        reason, container = ending.get("stop_reason"), ending.get("container")
        self._stop_details = ending.get("stop_details") or self._stop_details
        if isinstance(container, dict) and isinstance(container.get("id"), str):
            self._container = container["id"]
        if not reason:
            return
        if reason not in _FINISH_REASONS:
            is_passing = reason in _SERVER_FAULTS
            raise failures.bad_ending("with stop_reason", reason, is_passing=is_passing)
        self.reply.announce(_FINISH_REASONS[reason])
        self.complete = self._has_reason = True


class _Block(Block):
    def __init__(self, reply: ReplyBuffer, start: dict[str, Any]) -> None:
        self.type = start["type"]
        if not isinstance(self.type, str):
            raise TypeError("a block's type is not a string")
        super().__init__(reply)
        self._start = start
        self._streamed: dict[str, bytearray] = {}
        self._citations: list[Any] = []
        if self.type == "tool_use":
            self.draft = reply.start_call(start["name"], id=start.get("id") or "")
        elif self.type == "text":
            self.draft = reply.start("text")
            self.draft.append(start.pop("text", None) or "")
        elif self.type in ("thinking", "redacted_thinking"):
            self.draft = reply.start("reasoning")
            self.draft.append(start.pop("thinking", None) or "")
        else:
            self.draft = reply.start("provider")
        self.charge_json(start)

    def read(self, delta: Delta, data: EventData) -> None:
        if delta.type == "input_json_delta" and self.type == "tool_use":
            self.draft.append(delta.partial_json or "")
        elif delta.type == "thinking_delta" and self.type == "thinking":
            self.draft.append(delta.thinking or "")
        elif delta.type == "signature_delta":
            self._extend("signature", delta.signature or "")
        elif delta.type == "citations_delta":
            self.charge(_FIELD_OVERHEAD)
            self.charge_json(delta.citation)
            self._citations.append(delta.citation)
        elif delta.type == "input_json_delta":
            self._extend("input", delta.partial_json or "")
        elif self.draft.kind == "provider":  # such as a compaction's summary
            for name, value in json.loads(data)["delta"].items():
                if name != "type" and isinstance(value, str):
                    self._extend(name, value)

    def close(self) -> None:
        self.uncharge()
        block, draft = self._start, self.draft
        streamed = {
            name: utf8.decode("utf-8", "surrogatepass") for name, utf8 in self._streamed.items()
        }
        if self.type == "text":
            if citations := [*(block.get("citations") or ()), *self._citations]:
                draft.keep({"citations": citations})
                length = len(draft.text)  # each backs its whole block
                for each in citations:
                    if isinstance(each, dict):
                        url = each.get("url") or each.get("source")
                        draft.cite(url, each.get("title"), 0, length)
        elif self.type == "thinking":
            if signature := streamed.get("signature") or block.get("signature"):
                draft.signature = json.mend_surrogates(signature)
                self.reply.charge(len(signature))
            else:
                draft.keep({"type": "thinking"})  # whole, from a server that does not sign
        elif self.type == "tool_use":
            self._close_call()
        else:
            if text := streamed.pop("input", "").strip():
                block["input"] = parse_arguments(text)
                if block["input"] is None:  # cut off, so it never ran
                    return
            draft.keep(block | streamed)
            if self.type in ("server_tool_use", "mcp_tool_use"):
                arguments = block["input"] if isinstance(block.get("input"), dict) else {}
                self.reply.add_hosted_call(str(block.get("name") or self.type), arguments)
            if self.type == "server_tool_use" and "code_execution" in str(block.get("name")):
                self.reply.note_fee()  # for the container, which recordings never count

    def _close_call(self) -> None:
        block = self._start
        if not len(self.draft) and block.get("input"):
            self.draft.append(json.dumps(block["input"]).decode())
        if block.get("caller") == {"type": "direct"}:
            del block["caller"]
        if kept := {name: block[name] for name in ("caller", "toolset_name") if block.get(name)}:
            self.draft.keep(kept)

    def _extend(self, name: str, text: str) -> None:
        if name not in self._streamed:
            self.charge(len(name) + _FIELD_OVERHEAD)
            self._streamed[name] = bytearray()
        self.reply.add_progress(self.gather(self._streamed[name], text, is_json=name == "input"))
