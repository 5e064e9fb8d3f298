"""The little that is taken from a client's RunAgentInput. The rest of it is never believed."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from .._values import json
from .._values.errors import ToolError
from .._values.messages import Content, FilePart, ImagePart, TextPart, text_of
from .._values.pausing import Answer, Approve, Deny, PendingCall, Provide
from ._callers import check_id, check_thread_id
from ._http import Json, Refusal

T = TypeVar("T")
_MAX_TOOLS_BYTES = 256 * 1024  # they are stored with each turn


class ClientMessage(msgspec.Struct, rename="camel"):
    role: str
    id: str = ""
    content: Any = None
    tool_call_id: str | None = None
    error: str | None = None


class ClientTool(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class Resume(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class RunInput(msgspec.Struct, rename="camel"):
    thread_id: str
    run_id: str
    messages: list[ClientMessage] = []
    tools: Annotated[list[ClientTool], msgspec.Meta(max_length=128)] | None = None
    resume: list[Resume] | None = None

    @property
    def last_message(self) -> ClientMessage | None:
        spoken = (m for m in reversed(self.messages) if m.role in ("user", "assistant", "tool"))
        return next(spoken, None)


class _Approval(msgspec.Struct, forbid_unknown_fields=True):
    # Strict, since an edit under a misspelt name would run the call unedited.
    approved: bool
    arguments: Json | None = None
    reason: str = ""


class _Source(msgspec.Struct, rename="camel"):
    type: str
    value: str
    mime_type: str = ""


class _Part(msgspec.Struct):
    type: Literal["text", "image", "document"]
    text: str = ""
    source: _Source | None = None


def _convert(value: object, kind: type[T], what: str, remedy: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        message = f"{what} is not valid: {str(error)[:300]}."
        raise Refusal(400, "invalid_request", message, remedy) from None


def read_input(body: object) -> RunInput:
    remedy = "Send an AG-UI RunAgentInput, with threadId, runId and messages."
    run = _convert(body, RunInput, "The body", remedy)
    check_thread_id(run.thread_id)
    check_id("runId", run.run_id)
    if len(json.dumps(run.tools)) > _MAX_TOOLS_BYTES:
        raise Refusal(
            413,
            "tools_too_large",
            f"The tools are over {_MAX_TOOLS_BYTES:,} bytes.",
            "Send fewer tools, or shorter schemas.",
        )
    return run


def read_content(message: ClientMessage) -> list[Content]:
    if isinstance(message.content, str):
        return [TextPart(message.content)]
    remedy = "Set content to a string, or a list of text, image and document parts."
    parts = _convert(message.content, list[_Part], "A message's content", remedy)
    return [TextPart(part.text) if part.type == "text" else _read_media(part) for part in parts]


def _read_media(part: _Part) -> Content:
    kind = ImagePart if part.type == "image" else FilePart
    try:
        if part.source is not None and part.source.type == "data":
            data = base64.b64decode("".join(part.source.value.split()), validate=True)
            if data:
                return kind(data, part.source.mime_type)
    except ValueError:
        pass
    raise Refusal(
        400,
        "invalid_request",
        f"The {part.type} is not base64 data with a media type. URLs are never fetched.",
        'Set its source to {"type": "data", "value": BASE64, "mimeType": "image/png"} or the like.',
    )


def read_answers(run: RunInput, pending: Sequence[PendingCall]) -> dict[str, Answer]:
    """The answers to what the store says is pending."""
    kinds = {call.id: call.kind for call in pending}
    answers: dict[str, Answer] = {}
    for message in run.messages:
        if message.role == "tool" and kinds.get(call_id := message.tool_call_id or "") == "client":
            content = [] if message.content is None else read_content(message)
            failure = None if message.error is None else message.error or text_of(content)
            answers[call_id] = Provide((content or "") if failure is None else ToolError(failure))
    for entry in run.resume or ():
        if kinds.pop(entry.interrupt_id, None) != "approval":
            raise Refusal(
                409,
                "unknown_interrupt",
                f"Interrupt {entry.interrupt_id[:100]!r} is not open, or is answered twice.",
                "Load the thread's messages, and answer each of turn.interrupts once.",
            )
        answers[entry.interrupt_id] = _read_approval(entry)
    return answers


def _read_approval(entry: Resume) -> Answer:
    if entry.status == "cancelled":
        return Deny()
    remedy = 'Set payload to {"approved": true} or {"approved": false}; "arguments" is optional.'
    approval = _convert(entry.payload, _Approval, "The approval", remedy)
    return Approve(approval.arguments) if approval.approved else Deny(approval.reason)
