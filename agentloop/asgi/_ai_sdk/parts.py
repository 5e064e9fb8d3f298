"""Our values as a UIMessage's parts, and a part as the chunks that build it."""

import contextlib
from collections.abc import Iterator, Sequence

from ..._values import json
from ..._values.events import TurnFinished
from ..._values.history import was_denied
from ..._values.messages import Content, FilePart, TextPart, text_of
from ..._values.pausing import PendingCall, is_nested
from ..._wire.media import as_base64
from .._http import Json
from .._shapes import failure_of, flaw_of


def content_parts(content: Sequence[Content]) -> list[Json]:
    return [_content_part(part) for part in content]


def _content_part(part: Content) -> Json:
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    name, charset = (part.name, part.charset) if isinstance(part, FilePart) else (None, None)
    declared = part.media_type + (f";charset={charset}" if charset else "")
    url = f"data:{declared};base64,{as_base64(part)}"
    named = {"filename": name} if name else {}
    return {"type": "file", "mediaType": part.media_type, "url": url, **named}


def call_part(call_id: str, name: str, arguments: object) -> Json:
    # Without providerExecuted the client would run the tool itself, and post its result.
    return {
        "type": f"tool-{name}",
        "toolCallId": call_id,
        "state": "input-available",
        "input": arguments,
        "providerExecuted": True,
    }


def pending_part(call: PendingCall) -> Json:
    part = call_part(call.id, call.name, call.arguments)
    if call.kind == "approval":
        part |= {"state": "approval-requested", "approval": {"id": call.id}}
    return part | {"providerExecuted": call.kind != "client"}


def result_fields(call_id: str, status: str, content: Sequence[Content]) -> Json:
    if was_denied(status, content):
        return {"state": "output-denied", "approval": {"id": call_id, "approved": False}}
    if status != "ok":
        return {"state": "output-error", "errorText": text_of(content)}
    return {"state": "output-available", "output": _output(content)}


def _output(content: Sequence[Content]) -> object:
    if not all(isinstance(part, TextPart) for part in content):
        return content_parts(content)
    text = text_of(content)
    if text.startswith(("{", "[")):  # what a tool's dict or list became, for the model
        with contextlib.suppress(ValueError):
            if not json.is_deeper_than(value := json.loads(text), json.MAX_KEPT_DEPTH):
                return value
    return text


def with_pending(step: Sequence[Json], pending: Sequence[PendingCall]) -> list[Json]:
    """The parts of a step that paused.

    The client posts answers by itself only once every call in its last step has one. So if some
    call merely waits, those that take an answer get a step of their own.
    """
    open_parts = {call.id: pending_part(call) for call in pending}
    parts = [open_parts.pop(part.get("toolCallId", ""), part) for part in step]
    shown = [part.get("toolCallId", "") for part in parts]
    for call_id, part in open_parts.items():  # each before those that were approved inside it
        index = next((i for i, x in enumerate(shown) if is_nested(x, call_id)), len(shown))
        parts.insert(index, part)
        shown.insert(index, call_id)
    asking = {call.id for call in pending if call.kind != "waiting"}
    if len(asking) in (0, len(pending)):
        return parts
    return [
        *(part for part in parts if part.get("toolCallId") not in asking),
        {"type": "step-start"},
        *(part for part in parts if part.get("toolCallId") in asking),
    ]


def metadata_of(end: TurnFinished, finish_reason: str) -> Json:
    """`finish_reason` is the last reply's."""
    if end.status == "completed":
        return {"status": end.status} | flaw_of(finish_reason)
    return {"status": end.status} | ({"error": failure_of(end.error)} if end.error else {})


def chunks_of(part: Json) -> Iterator[Json]:
    match kind := part["type"]:
        case "step-start":
            yield {"type": "start-step"}
        case "text" | "reasoning":
            yield {"type": f"{kind}-start", "id": kind}
            yield {"type": f"{kind}-delta", "id": kind, "delta": str(part["text"])}
            yield {"type": f"{kind}-end", "id": kind}
        case "steering-message":
            yield part
        case _:
            yield input_chunk(part)
            if "approval" in part:
                yield approval_request(part["toolCallId"])
            yield from result_chunks(part["toolCallId"], part)


def input_chunk(part: Json) -> Json:
    kept = {name: part[name] for name in ("toolCallId", "input", "providerExecuted")}
    return {"type": "tool-input-available", "toolName": part["type"].removeprefix("tool-"), **kept}


def approval_request(call_id: str) -> Json:
    return {"type": "tool-approval-request", "approvalId": call_id, "toolCallId": call_id}


def approval_response(call_id: str, *, approved: bool) -> Json:
    return {"type": "tool-approval-response", "approvalId": call_id, "approved": approved}


def result_chunks(call_id: str, fields: Json) -> Iterator[Json]:
    # A client tool's result is marked too, or the client would take it as still to be posted.
    call = {"toolCallId": call_id, "providerExecuted": True}
    match fields["state"]:
        case "output-available":
            yield {"type": "tool-output-available", **call, "output": fields["output"]}
        case "output-error":
            yield {"type": "tool-output-error", **call, "errorText": fields["errorText"]}
        case "output-denied":
            yield approval_response(call_id, approved=False)
            yield {"type": "tool-output-denied", "toolCallId": call_id}
