"""A ConverseStream response, written into a `ReplyBuffer`."""

import base64
import sys
from typing import Any

from ..._values import json
from ..._values.errors import ModelError
from ..._values.messages import FinishReason, parse_arguments
from .. import failures
from ..blocks import STOP_REASONS, Block, BlockDecoder, began_again, not_open
from ..format import FrameDecoder
from ..reply import ReplyBuffer
from ..sse import EventData
from ..usage import read_bedrock_usage

_Json = dict[str, Any]

_FINISH_REASONS: dict[str, FinishReason] = {
    **STOP_REASONS,
    "guardrail_intervened": "refusal",
    "content_filtered": "refusal",
}
_HOSTED_NAMES = {"nova_grounding": "web_search"}
_REJECTIONS = ("malformed_model_output", "malformed_tool_use")


class BedrockDecoder(BlockDecoder["_Block"], FrameDecoder):
    def read_frame(self, headers: dict[str, str], payload: EventData) -> None:
        if headers.get(":message-type", "event") != "event":
            code = headers.get(":exception-type") or headers.get(":error-code")
            said = headers.get(":error-message") or failures.parse_body(payload)
            raise failures.from_event({"code": code, "error": said})
        match headers.get(":event-type", ""):
            case "contentBlockDelta":
                event = json.loads(payload)
                self._read_delta(event.get("contentBlockIndex", 0), event["delta"])
            case "contentBlockStart":
                event = json.loads(payload)
                self._start(event.get("contentBlockIndex", 0), event["start"])
            case "contentBlockStop":
                self.stop(self.open.pop(json.loads(payload).get("contentBlockIndex", 0), None))
            case "messageStart" if self.reply.size:
                raise began_again()
            case "messageStop":
                self._read_ending(json.loads(payload)["stopReason"])
            case "metadata":
                read_bedrock_usage(self.reply, event := json.loads(payload))
                self._read_trace(event)
                self.ended = self.complete
            case name if name.endswith("Exception"):
                raise failures.from_event({"code": name, "error": failures.parse_body(payload)})

    def read_document(self, data: EventData) -> None:
        response = json.loads(data)
        if "stopReason" not in response:
            if response.keys() & {"message", "Message", "error"}:
                raise failures.from_event(response)
            raise failures.no_reply_in(data)
        read_bedrock_usage(self.reply, response)
        self._read_trace(response)
        for block in response["output"]["message"]["content"]:
            if use := block.get("toolUse"):
                arguments = json.dumps(use.pop("input", {})).decode()
                self._start(0, block)
                self._read_delta(0, {"toolUse": {"input": arguments}})
            elif "toolResult" in block:
                self._start(0, block)
            elif image := block.get("image"):
                self._start(0, {"image": {"format": image.get("format")}})
                self._read_delta(0, block)
            elif reasoning := block.get("reasoningContent"):
                self._read_delta(0, {"reasoningContent": reasoning.get("reasoningText", reasoning)})
            else:
                cited = block.get("citationsContent") or {}
                for each in cited.get("content") or [block]:
                    self._read_delta(0, each)
                for each in cited.get("citations") or ():
                    self._cite(0, each)
            self.stop(self.open.pop(0, None))
        self._read_ending(response["stopReason"])
        self.ended = True

    def _read_delta(self, index: int, delta: _Json) -> None:
        block = self.open.get(index)
        for kind in ("text", "reasoningContent", "toolUse", "toolResult", "image"):
            if not (value := delta.get(kind)):
                continue
            if block is None or block.kind != kind:
                if kind.startswith("tool"):
                    raise not_open()
                block = self._begin(index, kind, {})  # only the tools' blocks are announced
            block.read(value)
        if "citation" in delta:
            self._cite(index, delta["citation"])

    def _cite(self, index: int, citation: _Json) -> None:
        block = self.open.get(index)
        if block is None or block.kind != "text":
            block = self._begin(index, "text", {})
        block.cite(citation)

    def _read_trace(self, response: _Json) -> None:
        match response:
            case {"trace": {"promptRouter": {"invokedModelId": str(model)}}}:
                self.reply.response_model = failures.printable(model, limit=256)

    def _start(self, index: int, start: _Json) -> None:
        for kind in ("toolUse", "toolResult", "image"):
            if start.get(kind):
                self._begin(index, kind, start[kind])

    def _begin(self, index: int, kind: str, start: _Json) -> "_Block":
        self.stop(self.open.pop(index, None))
        self.expect_block()
        self.ended = False
        block = self.open[index] = _Block(self.reply, kind, start)
        return block

    def _read_ending(self, reason: str) -> None:
        if reason not in _FINISH_REASONS:
            message = f"The reply ended with stopReason {failures.printable(reason, limit=100)!r}."
            if reason in _REJECTIONS:
                raise ModelError(message, kind="server", details=failures.rejected_reply(""))
            raise ModelError(message, kind="protocol")
        self.reply.finish_reason = _FINISH_REASONS[reason]
        self.complete = True


class _Block(Block):
    def __init__(self, reply: ReplyBuffer, kind: str, start: _Json) -> None:
        self.kind = kind
        super().__init__(reply)
        self._fields = start
        self._streamed = bytearray()  # a signature, or the input of a tool that Bedrock runs
        self._binary = bytearray()  # redacted reasoning, or an image
        self._characters = 0
        self._span = (0, 0)  # of the last citation
        if kind == "toolUse" and start.get("type") != "server_tool_use":
            self.draft = reply.start_call(start["name"], id=start.get("toolUseId") or "")
        elif kind in ("toolUse", "toolResult", "image"):
            self.draft = reply.start("provider")
            self.charge_json(start)
        else:
            self.draft = reply.start("text" if kind == "text" else "reasoning")

    def read(self, value: Any) -> None:
        if self.kind == "text":
            self.draft.append(value)
            self._characters += len(value)
        elif self.draft.kind == "call":
            self.draft.append(value.get("input") or "")
        elif self.kind == "toolResult":
            self.charge_json(value)
            self._fields.setdefault("content", []).extend(value)
        elif self.kind == "toolUse":
            self.gather(self._streamed, value.get("input") or "", is_json=True)
        elif self.kind == "image":
            if error := value.get("error"):
                raise failures.from_event({"error": error})
            self._gather_binary(value["source"].get("bytes"))
        else:
            self.draft.append(value.get("text") or "")
            self.gather(self._streamed, value.get("signature") or "", is_json=False)
            self._gather_binary(value.get("redactedContent"))

    def _gather_binary(self, piece: str | None) -> None:
        # Each piece is base64 by itself, so the pieces cannot be joined as text.
        data = base64.b64decode(piece or "", validate=True)
        self.charge(len(data))
        self._binary += data

    def cite(self, citation: _Json) -> None:
        """It backs the text since the last one or, if it comes first, the whole block."""
        if self._characters > self._span[1]:
            self._span = self._span[1], self._characters
        web = (citation.get("location") or {}).get("web") or {}
        if web:
            self.reply.note_fee()
        url = web.get("url") or citation.get("source")
        self.draft.cite(url, citation.get("title"), self._span[0], self._span[1] or sys.maxsize)

    def close(self) -> None:
        self.uncharge()
        draft, streamed = self.draft, self._streamed.decode("utf-8", "replace")
        binary = base64.b64encode(self._binary).decode()
        if self.kind == "image":
            draft.keep({"image": {**self._fields, "source": {"bytes": binary}}})
        elif binary:
            draft.keep({"redactedContent": binary})
        elif draft.kind == "reasoning":
            self.reply.charge(len(streamed))
            draft.signature = streamed or None
        elif self.kind == "toolResult":
            draft.keep({"toolResult": {"content": [], **self._fields}})
        elif draft.kind == "provider":
            arguments = parse_arguments(streamed or "{}")
            if arguments is not None:  # otherwise it was cut off, and never ran
                draft.keep({"toolUse": {**self._fields, "input": arguments}})
                name: str = self._fields["name"]
                self.reply.note_fee()
                self.reply.add_hosted_call(_HOSTED_NAMES.get(name, name), arguments)

    def charge(self, size: int, values: int = 0) -> None:
        super().charge(size, values)
        self.reply.add_progress(max(size, 0))
