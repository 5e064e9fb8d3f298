"""Anthropic's Messages, also as Vertex AI serves them."""

import itertools
from typing import Any, ClassVar

from ..._values import json
from ..._values.errors import ModelError
from ..._values.messages import ReasoningPart, TextPart, text_of
from ..._wire.readers import Json, anthropic_blocks, read_anthropic
from ..._wire.request import Request
from .._script import Call
from .reading import history, tool_spec
from .writing import SIGNATURE, ErrorTable, Writer, event, uncached_tokens

_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "refusal": "refusal",
    "continue": "pause_turn",
}


def read(body: Json) -> Request:
    choice = body.get("tool_choice") or {"type": None}
    tools = [tool for tool in body.get("tools") or () if "input_schema" in tool]
    return Request(
        messages=history(map(read_anthropic, body["messages"])),
        instructions=text_of(anthropic_blocks(body.get("system") or []), "\n\n"),
        tools=[tool_spec(tool, tool["input_schema"]) for tool in tools],
        web_search=any(x.get("type", "").startswith("web_search") for x in body.get("tools") or ()),
        tool_choice="required" if choice["type"] == "any" else choice.get("name", choice["type"]),
        output_schema=(body.get("output_config") or {}).get("format", {}).get("schema"),
    )


class AnthropicWriter(Writer):
    errors: ClassVar[ErrorTable] = {
        "auth": (401, "authentication_error", ""),
        "rate_limit": (429, "rate_limit_error", ""),
        "quota": (402, "billing_error", ""),
        "context_overflow": (400, "invalid_request_error", "prompt is too long:"),
        "not_found": (404, "not_found_error", ""),
        "bad_request": (400, "invalid_request_error", ""),
        "server": (500, "api_error", ""),
    }

    def begin(self) -> bytes:
        usage = {**self._counts(), "output_tokens": 0, "output_tokens_details": None}
        head = {"id": f"msg_{self.number}", "type": "message", "role": "assistant"}
        rest: Json = {"model": self.model, "content": [], "stop_reason": None, "usage": usage}
        return _event("message_start", message={**head, **rest})

    def begin_text(self) -> bytes:
        return self._start(type="text", text="")

    def text(self, text: str) -> bytes:
        return self._delta(type="text_delta", text=text)

    def end_text(self, whole: str) -> bytes:
        return self._stop()

    def reasoning(self, part: ReasoningPart) -> bytes:
        return (
            self._start(type="thinking", thinking="", signature="")
            + self._delta(type="thinking_delta", thinking=part.text)
            + self._delta(type="signature_delta", signature=part.signature or SIGNATURE)
            + self._stop()
        )

    def call(self, call_id: str, call: Call) -> bytes:
        return (
            self._start(type="tool_use", id=call_id, name=call.name, input={})
            + self._delta(type="input_json_delta", partial_json=call.arguments_json)
            + self._stop()
        )

    def cited_text(self, part: TextPart) -> bytes:
        """Claude cites whole blocks, so each span is one. A source with none goes on the last."""
        size, data = len(part.text), b""
        cuts = {min(at, size) for x in part.citations if x.start < x.end for at in (x.start, x.end)}
        for start, end in itertools.pairwise([0, *sorted(cuts - {0, size}), size]):
            self.index += bool(start)
            data += self._start(type="text", text="", citations=[])
            for x in part.citations:
                if x.start <= start < x.end or (x.start == x.end and end == size):
                    source = {"url": x.url, "title": x.title, "encrypted_index": SIGNATURE}
                    citation = {"type": "web_search_result_location", "cited_text": "", **source}
                    data += self._delta(type="citations_delta", citation=citation)
            data += self.text(part.text[start:end]) + self._stop()
        return data

    def search(self, arguments: Json) -> bytes:
        call_id = f"srvtoolu_{self.number}_{self.index}"
        data = self._start(type="server_tool_use", id=call_id, name="web_search", input={})
        data += self._delta(type="input_json_delta", partial_json=json.dumps(arguments).decode())
        data += self._stop()
        self.index += 1
        data += self._start(type="web_search_tool_result", tool_use_id=call_id, content=[])
        return data + self._stop()

    def report_usage(self, reason: str | None = None) -> bytes:
        delta = {"stop_reason": reason, "stop_sequence": None}
        return _event("message_delta", delta=delta, usage=self._counts())

    def ending(self) -> bytes:
        return self.report_usage(_REASONS[self.reason]) + _event("message_stop")

    @classmethod
    def error_body(cls, error: ModelError) -> Json:
        _, code, message = cls.describe(error)
        return {"type": "error", "error": {"type": code, "message": message}}

    def error_event(self, error: ModelError) -> bytes:
        return event(self.error_body(error), is_named=True)

    def garbled_event(self) -> bytes:
        return b"event: content_block_delta\n" + super().garbled_event()

    def _counts(self) -> Json:
        return {
            "input_tokens": uncached_tokens(self.usage),
            "output_tokens": self.usage.output_tokens,
            "cache_read_input_tokens": self.usage.cache_read_tokens,
            "cache_creation_input_tokens": self.usage.cache_write_tokens,
            "output_tokens_details": {"thinking_tokens": self.usage.reasoning_tokens},
        }

    def _start(self, **block: Any) -> bytes:
        return _event("content_block_start", index=self.index, content_block=block)

    def _delta(self, **delta: Any) -> bytes:
        return _event("content_block_delta", index=self.index, delta=delta)

    def _stop(self) -> bytes:
        return _event("content_block_stop", index=self.index)


def _event(kind: str, **fields: Any) -> bytes:
    return event({"type": kind, **fields}, is_named=True)
