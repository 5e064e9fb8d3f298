"""Amazon Bedrock's ConverseStream."""

import struct
import zlib
from typing import Any, ClassVar

from ..._values import json
from ..._values.errors import ModelError
from ..._values.messages import ReasoningPart, TextPart, ToolCall
from ..._wire.media_rules import BEDROCK_DOCUMENTS
from ..._wire.readers import Block, Json, attachment, result, unknown
from ..._wire.request import Request
from .._script import Call
from .reading import history, tool_spec
from .writing import SIGNATURE, ErrorTable, Writer, uncached_tokens

_REASONS = {"tool_calls": "tool_use", "length": "max_tokens", "refusal": "content_filtered"}
_MEDIA_TYPES = {format: media_type for media_type, format in BEDROCK_DOCUMENTS.items()}


def read(body: Json) -> Request:
    config = body.get("toolConfig") or {}
    specs = [tool["toolSpec"] for tool in config.get("tools", ()) if "toolSpec" in tool]
    ((choice, named),) = (config.get("toolChoice") or {None: {}}).items()
    output = (body.get("outputConfig") or {}).get("textFormat")
    return Request(
        messages=history((each["role"], _blocks(each["content"])) for each in body["messages"]),
        instructions="\n\n".join(x["text"] for x in body.get("system") or () if "text" in x),
        tools=[tool_spec(spec, spec["inputSchema"]["json"]) for spec in specs],
        tool_choice="required" if choice == "any" else named.get("name", choice),
        output_schema=output and json.loads(output["structure"]["jsonSchema"]["schema"]),
    )


def _blocks(content: list[Json]) -> list[Block]:
    return [_block(block) for block in content if "cachePoint" not in block]


def _block(block: Json) -> Block:
    match block:
        case {"text": text}:
            return TextPart(text)
        case {"json": value}:
            return TextPart(json.dumps(value).decode())
        case {"image": {"format": format, "source": {"bytes": data}}}:
            return attachment(data, f"image/{format}")
        case {"document": {"format": format, "name": name, "source": {"bytes": data}}}:
            return attachment(data, _MEDIA_TYPES.get(format, "text/plain"), name)
        case {"reasoningContent": {"reasoningText": thought}}:
            return ReasoningPart(thought["text"], signature=thought.get("signature"))
        case {"toolUse": {"toolUseId": id, "name": name, "input": arguments}}:
            return ToolCall(id, name, arguments)
        case {"toolResult": {"toolUseId": id, "content": content} as fields}:
            return result(id, _blocks(content), is_error=fields.get("status") == "error")
    raise unknown(block)


class BedrockWriter(Writer):
    content_type = "application/vnd.amazon.eventstream"
    errors: ClassVar[ErrorTable] = {
        "auth": (403, "AccessDeniedException", ""),
        "rate_limit": (429, "ThrottlingException", ""),
        "quota": (400, "ServiceQuotaExceededException", ""),
        "context_overflow": (400, "ValidationException", "Input is too long for requested model."),
        "not_found": (404, "ResourceNotFoundException", ""),
        "bad_request": (400, "ValidationException", ""),
        "server": (500, "InternalServerException", ""),
    }

    def begin(self) -> bytes:
        return _event("messageStart", role="assistant")

    def text(self, text: str) -> bytes:
        return self._delta(text=text)

    def end_text(self, whole: str) -> bytes:
        return self._stop()

    def reasoning(self, part: ReasoningPart) -> bytes:
        return (
            self._delta(reasoningContent={"text": part.text})
            + self._delta(reasoningContent={"signature": part.signature or SIGNATURE})
            + self._stop()
        )

    def call(self, call_id: str, call: Call) -> bytes:
        start = {"toolUse": {"toolUseId": call_id, "name": call.name}}
        return (
            _event("contentBlockStart", contentBlockIndex=self.index, start=start)
            + self._delta(toolUse={"input": call.arguments_json})
            + self._stop()
        )

    def ending(self) -> bytes:
        counts = {
            "inputTokens": uncached_tokens(self.usage),
            "outputTokens": self.usage.output_tokens,
            "totalTokens": self.usage.total_tokens,
            "cacheReadInputTokens": self.usage.cache_read_tokens,
            "cacheWriteInputTokens": self.usage.cache_write_tokens,
        }
        stop = _event("messageStop", stopReason=_REASONS.get(self.reason, "end_turn"))
        return stop + _event("metadata", usage=counts, metrics={"latencyMs": 0})

    @classmethod
    def error_body(cls, error: ModelError) -> Json:
        return {"message": cls.describe(error)[2]}

    @classmethod
    def error_headers(cls, error: ModelError) -> list[tuple[str, str]]:
        return [*super().error_headers(error), ("x-amzn-errortype", cls.describe(error)[1])]

    def error_event(self, error: ModelError) -> bytes:
        code = self.describe(error)[1]
        return _frame("exception", code[0].lower() + code[1:], json.dumps(self.error_body(error)))

    def garbled_event(self) -> bytes:
        return _frame("event", "contentBlockDelta", b"<this is not JSON>")

    def _delta(self, **delta: Any) -> bytes:
        return _event("contentBlockDelta", contentBlockIndex=self.index, delta=delta)

    def _stop(self) -> bytes:
        return _event("contentBlockStop", contentBlockIndex=self.index)


def _event(name: str, **fields: Any) -> bytes:
    return _frame("event", name, json.dumps(fields))


def _frame(kind: str, name: str, payload: bytes) -> bytes:
    """Two lengths and their checksum, the headers, the payload, and a checksum of it all."""
    headers = {":message-type": kind, f":{kind}-type": name, ":content-type": "application/json"}
    head = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for key, value in headers.items()  # type 7 is a string
    )
    lengths = struct.pack(">II", 16 + len(head) + len(payload), len(head))
    data = lengths + struct.pack(">I", zlib.crc32(lengths)) + head + payload
    return data + struct.pack(">I", zlib.crc32(data))
