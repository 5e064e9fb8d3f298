"""Our values as AG-UI's, wherever the stream and the history must agree."""

from collections.abc import Sequence

from .._values.errors import GuardError
from .._values.history import was_denied
from .._values.messages import Content, ImagePart, TextPart, text_of
from .._values.pausing import PendingCall
from .._values.results import ErrorInfo
from .._values.usage import Usage
from .._wire.media import as_base64
from ._http import Json

_APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "arguments": {"type": "object"},
        "reason": {"type": "string"},
    },
    "required": ["approved"],
    "additionalProperties": False,
}
_FAILURES = {
    "model_rate_limit": "The model is busy. Try again shortly.",
    "model_context_overflow": "The conversation is too long for the model. Start a new thread.",
}


def content_of(parts: Sequence[Content]) -> str | list[Json]:
    if all(isinstance(part, TextPart) for part in parts):
        return text_of(parts)
    return [_part(part) for part in parts]


def _part(part: Content) -> Json:
    if isinstance(part, TextPart):
        return {"type": "text", "text": part.text}
    source = {"type": "data", "value": as_base64(part)}
    if isinstance(part, ImagePart):
        return {"type": "image", "source": {**source, "mimeType": part.media_type}}
    family = part.media_type.partition("/")[0]
    charset = f"; charset={part.charset}" if part.charset else ""
    return {
        "type": family if family in ("audio", "video") else "document",
        "source": {**source, "mimeType": part.media_type + charset},
        **({"metadata": {"filename": part.name}} if part.name else {}),
    }


def result_of(call_id: str, status: str, parts: Sequence[Content]) -> Json:
    return {
        "role": "tool",
        "toolCallId": call_id,
        "content": content_of(parts),
        "metadata": {"status": status} | ({"denied": True} if was_denied(status, parts) else {}),
    }


def result_id(call_id: str) -> str:
    return f"result-{call_id}"


def flaw_of(finish_reason: str) -> Json:
    """A reply's metadata, if the model's output limit or its provider ended it."""
    return {"finishReason": finish_reason} if finish_reason in ("length", "refusal") else {}


def interrupts_of(pending: Sequence[PendingCall]) -> list[Json]:
    return [
        {
            "id": call.id,
            "reason": "tool_call",
            "message": f"Allow {call.name} to run?",
            "toolCallId": call.id,
            "responseSchema": _APPROVAL_SCHEMA,
            "metadata": {"name": call.name, "arguments": call.arguments},
        }
        for call in pending
        if call.kind == "approval"
    ]


def client_calls_of(pending: Sequence[PendingCall]) -> list[str]:
    return [call.id for call in pending if call.kind == "client"]


def usage_of(usage: Usage) -> Json:
    """One total for all models, whose names are not a client's business."""
    return {
        "inputTokens": usage.input_tokens,
        "outputTokens": usage.output_tokens,
        "totalTokens": usage.total_tokens,
        "cachedInputTokens": usage.cache_read_tokens,
        "cacheWriteInputTokens": usage.cache_write_tokens,
        "reasoningTokens": usage.reasoning_tokens,
    }


def failure_of(error: ErrorInfo | None) -> Json:
    """Only the code is passed on: the message may quote a provider, a URL or a path.

    A guard's message is the exception, as it is written for the end user.
    """
    if error and error.code == GuardError.code:
        return {"code": error.code, "message": error.message}
    code = error.code if error else "unexpected_error"
    message = _FAILURES.get(code, f"The turn failed ({code}). The server's log has the cause.")
    return {"code": code, "message": message}
