"""A Gemini response, written into a `ReplyBuffer`.

A signature must go back on the part that carried it, so a signed part is never joined to another.
"""

from typing import Any

import msgspec

from ..._values import json
from ..._values.errors import ModelError, ModelErrorKind
from ..._values.messages import FinishReason
from .. import failures
from ..format import Decoder
from ..reply import Draft, DraftKind, ReplyBuffer
from ..sse import EventData
from ..usage import GeminiUsage
from .grounding import Grounding, keep_remark


class Content(msgspec.Struct, gc=False):
    parts: list[dict[str, Any]] | None = None  # whole, since any field may have to go back


class Candidate(msgspec.Struct, gc=False, rename="camel"):
    content: Content | None = None
    finish_reason: str | None = None
    finish_message: Any = None
    grounding_metadata: Any = None
    citation_metadata: Any = None
    url_context_metadata: Any = None


class Chunk(msgspec.Struct, gc=False, rename="camel"):
    candidates: list[Candidate] | None = None
    usage_metadata: msgspec.Raw = msgspec.Raw()  # in every chunk, and seldom worth decoding
    prompt_feedback: dict[str, Any] | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(Chunk).decode


def _as_chunk(event: dict[str, Any]) -> Chunk:
    usage = event.pop("usageMetadata", None)
    chunk = msgspec.convert(event, Chunk)
    if usage:
        chunk.usage_metadata = msgspec.Raw(json.dumps(usage))
    return chunk


_ENDINGS: dict[FinishReason, str] = {
    "stop": "STOP",
    "tool_calls": "FUNCTION_CALL",
    "length": "MAX_TOKENS CONTINUATION",
    "refusal": "SAFETY RECITATION LANGUAGE BLOCKLIST PROHIBITED_CONTENT SPII MODEL_ARMOR "
    "IMAGE_SAFETY IMAGE_PROHIBITED_CONTENT IMAGE_RECITATION ESCALATION",
}
_FINISH_REASONS = {name: reason for reason, names in _ENDINGS.items() for name in names.split()}
_FAILURES: dict[ModelErrorKind, str] = {
    # The model's own slips, which another attempt may not repeat.
    "server": "MALFORMED_FUNCTION_CALL MALFORMED_RESPONSE UNEXPECTED_TOOL_CALL "
    "TOO_MANY_TOOL_CALLS NO_IMAGE IMAGE_OTHER OTHER",
    "bad_request": "MISSING_THOUGHT_SIGNATURE",
    "auth": "PUP_LIMITED_DISABLED",
}
_ERROR_KINDS = {name: kind for kind, names in _FAILURES.items() for name in names.split()}
_BAD_CALLS = ("MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL")
_TEXT_FIELDS = frozenset(("text", "thought", "thoughtSignature"))


class GeminiDecoder(Decoder):
    """Reads chunks, one whole response, or an array of chunks."""

    def __init__(self, reply: ReplyBuffer) -> None:
        super().__init__(reply)
        self._unsigned: Draft | None = None  # the last part, if more text may join it
        self._unread_usage = self._usage_shape = b""
        self._usage = GeminiUsage()
        self._has_ending = False
        self._grounding = Grounding(reply)

    def read_event(self, data: EventData) -> None:
        if len(data) < 16 and data.strip() in (b"[DONE]", b""):  # which some gateways add
            return
        try:
            chunk = _decode_chunk(data)
        except (msgspec.DecodeError, UnicodeError):
            chunk = _as_chunk(json.loads(data))  # lone surrogates, or invalid UTF-8
        self._read_chunk(chunk)

    def read_document(self, data: EventData) -> None:
        document = json.loads(data)
        has_reply = False
        for event in document if isinstance(document, list) else [document]:
            chunk = _as_chunk(event)
            self._read_chunk(chunk)
            has_reply |= any(candidate.content for candidate in chunk.candidates or ())
        if not (has_reply or self.complete):
            raise failures.no_reply_in(data)
        self.ended = True

    def close(self) -> None:
        self._grounding.close()
        self.settle_usage()

    def _read_chunk(self, chunk: Chunk) -> None:
        if chunk.usage_metadata:
            # Decoding the running counts costs more than the delta beside them, so it is put
            # off for as long as each has the same fields as the last, and so replaces it.
            usage = bytes(chunk.usage_metadata)
            shape = usage.translate(None, b"0123456789")
            if shape != self._usage_shape:
                self.settle_usage()
            self._unread_usage, self._usage_shape = usage, shape
        if chunk.candidates:
            candidate = chunk.candidates[0]
            if candidate.url_context_metadata:  # what led to the text beside it
                self._grounding.read_pages(candidate.url_context_metadata)
            if candidate.content is not None:
                for part in candidate.content.parts or ():
                    draft = self._unsigned
                    if len(part) == 1 and draft is not None and draft.kind == "text":  # noqa: SIM102
                        if text := part.get("text"):
                            draft.append(text)
                            continue
                    self._read_part(part)
            if candidate.grounding_metadata:
                self._usage.read_grounding(candidate.grounding_metadata)
                self._grounding.read(candidate.grounding_metadata)
            if candidate.citation_metadata:
                self._grounding.read_recited(candidate.citation_metadata)
            if candidate.finish_reason and not chunk.error:
                self._read_ending(candidate, candidate.finish_reason.upper())
        if chunk.error:
            self.settle_usage()
            raise failures.from_event(chunk.error)
        if (feedback := chunk.prompt_feedback) and feedback.get("blockReason"):
            reason = feedback.get("blockReasonMessage")
            text = reason if isinstance(reason, str) and not self.reply.progress else ""
            keep_remark(self.reply, {"promptFeedback": feedback}, text)
            self.reply.finish_reason = "refusal"
            self.complete = True

    def _read_part(self, part: dict[str, Any]) -> None:
        part = {name: value for name, value in part.items() if value is not None}
        if "functionCall" in part:
            self._unsigned = None
            self._read_call(part)
        elif "text" in part or part.keys() <= _TEXT_FIELDS:
            self._read_text(part)
        else:
            self._unsigned = None
            self.reply.start("provider").keep(part)
            self._grounding.read_part(part)

    def _read_text(self, part: dict[str, Any]) -> None:
        text = part.pop("text", "")
        kind: DraftKind = "reasoning" if part.pop("thought", False) else "text"
        if not (signature := part.get("thoughtSignature")):
            if text:
                if self._unsigned is None or self._unsigned.kind != kind:
                    self._unsigned = self.reply.start(kind)
                self._unsigned.append(text)
            return
        if not isinstance(signature, str):
            raise TypeError("thoughtSignature is not a string")
        self._unsigned = None
        draft = self.reply.start(kind)
        if kind == "text":
            draft.keep(part)
        else:
            self.reply.charge(len(signature.encode("utf-8", "replace")))
            draft.signature = signature
        draft.append(text)

    def _read_call(self, part: dict[str, Any]) -> None:
        call = part.pop("functionCall")
        if call.get("willContinue") or call.get("partialArgs"):
            raise ModelError(
                "The server sent a call's arguments in pieces, which cannot be read.",
                kind="protocol",
                next_action='Remove "streamFunctionCallArguments" from extra_body=.',
            )
        given_id, arguments = str(call.get("id") or ""), call.pop("args", None)
        draft = self.reply.start_call(call.get("name") or "", id=given_id)
        if given_id:  # ours may differ, and an id that Gemini did not give is not sent
            part["id"] = given_id
        if part:
            draft.keep(part)
        if not isinstance(arguments, str | None):
            arguments = json.dumps(arguments)  # in two steps, so that each frees the form before
            arguments = arguments.decode()
        draft.append(arguments or "")

    def _read_ending(self, candidate: Candidate, given: str) -> None:
        if given == "FINISH_REASON_UNSPECIFIED":  # the enum's zero: it has not finished
            return
        self._has_ending = True
        self.settle_usage()
        if given not in _FINISH_REASONS:
            said = failures.printable(str(candidate.finish_message or ""), limit=400)
            named = failures.printable(given, limit=100)
            raise ModelError(
                f"The reply ended with finishReason {named!r}. {said}".rstrip(),
                kind=_ERROR_KINDS.get(given, "protocol"),
                details=failures.rejected_reply("") if given in _BAD_CALLS else None,
            )
        if _FINISH_REASONS[given] == "refusal":
            why = {"finishReason": given, "finishMessage": candidate.finish_message}
            keep_remark(self.reply, why)
        self.reply.announce(_FINISH_REASONS[given])
        self.complete = True

    def settle_usage(self) -> None:
        unread, self._unread_usage = self._unread_usage, b""
        if (usage := self._usage.read(json.loads(unread) if unread else None)) is None:
            return
        self.reply.usage = usage
        if not (self._has_ending or self.complete):
            self.reply.estimate_output()
