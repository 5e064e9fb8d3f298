"""The server's writing of a streamed Chat Completions reply. No I/O."""

import math
from typing import Any

from .._values import json
from .._values.errors import ModelError, ModelErrorKind
from .._values.messages import ReasoningPart
from .._values.usage import Usage
from ._script import Call, Finish, estimate_tokens

# The usual status, and the body's type and code.
_ERRORS: dict[ModelErrorKind, tuple[int, str, str | None]] = {
    "auth": (401, "authentication_error", "invalid_api_key"),
    "rate_limit": (429, "rate_limit_error", "rate_limit_exceeded"),
    "quota": (429, "insufficient_quota", "insufficient_quota"),
    "context_overflow": (400, "invalid_request_error", "context_length_exceeded"),
    "not_found": (404, "invalid_request_error", "model_not_found"),
    "bad_request": (400, "invalid_request_error", None),
    "server": (500, "server_error", None),
    "network": (502, "server_error", None),
    "protocol": (502, "server_error", None),
}
_FINISH_REASONS = {"refusal": "content_filter", "continue": "stop"}


def error_status(error: ModelError) -> int:
    return error.status or _ERRORS[error.kind][0]


def error_headers(error: ModelError) -> list[tuple[str, str]]:
    seconds = error.retry_after
    if seconds is None or not math.isfinite(seconds):
        return []
    headers = [("retry-after", str(math.ceil(seconds)))]
    if seconds % 1:
        headers.append(("retry-after-ms", str(round(seconds * 1000))))
    return headers


def error_body(error: ModelError) -> bytes:
    _, error_type, code = _ERRORS[error.kind]
    fields = {"message": error.message, "type": error_type, "param": None, "code": code}
    return json.dumps({"error": fields})


def error_event(error: ModelError) -> bytes:
    if error.kind == "protocol":
        return _event(b"<this is not JSON>")
    return _event(error_body(error))


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


class ChunkWriter:
    """Turns the items of one reply into server-sent events."""

    def __init__(self, model: str, *, number: int, input_tokens: int) -> None:
        self._model = model
        self._number = number
        self._input_tokens = input_tokens
        self._output_tokens = 0
        self._calls = 0
        self._reason = "stop"
        self._usage: Usage | None = None

    def begin(self) -> bytes:
        return self._delta({"role": "assistant", "content": ""})

    def write(self, item: str | ReasoningPart | Call | Finish | Usage) -> bytes:
        self._output_tokens += estimate_tokens(item)
        match item:
            case str():
                return self._delta({"content": item})
            case ReasoningPart():
                return self._delta({"reasoning_content": item.text})
            case Call():
                return self._call(item)
            case Finish():
                self._reason = _FINISH_REASONS.get(item.reason, item.reason)
                return b""
            case Usage():
                self._usage = item
                return self._report(item)  # at once, so that it counts if the reply is cut

    def end(self) -> bytes:
        reason = "tool_calls" if self._calls and self._reason == "stop" else self._reason
        estimate = Usage(input_tokens=self._input_tokens, output_tokens=self._output_tokens)
        return self._delta({}, reason) + self._report(self._usage or estimate) + _event(b"[DONE]")

    def _call(self, call: Call) -> bytes:
        index = self._calls
        self._calls += 1
        head = {
            "index": index,
            "id": f"call_{self._number}_{index}" if call.id is None else call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": ""},
        }
        rest = {"index": index, "function": {"arguments": call.arguments_json}}
        return self._delta({"tool_calls": [head]}) + self._delta({"tool_calls": [rest]})

    def _report(self, usage: Usage) -> bytes:
        counts = {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {
                "cached_tokens": usage.cache_read_tokens,
                "cache_write_tokens": usage.cache_write_tokens,
            },
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        return self._chunk(choices=[], usage=counts)

    def _delta(self, delta: dict[str, Any], reason: str | None = None) -> bytes:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": reason}])

    def _chunk(self, **fields: Any) -> bytes:
        head = {"id": f"chatcmpl-{self._number}", "object": "chat.completion.chunk", "created": 0}
        return _event(json.dumps({**head, "model": self._model, **fields}))
