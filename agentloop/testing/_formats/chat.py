"""OpenAI's Chat Completions."""

from typing import Any, ClassVar

from ..._values.errors import ModelError
from ..._values.messages import Citation, ReasoningPart, TextPart, moved, text_of
from ..._values.usage import Usage
from ..._wire.readers import SYSTEM_ROLES, Json, read_chat
from ..._wire.request import Request
from .._script import Call
from .reading import history, tool_spec
from .writing import ErrorTable, Writer, event

_REASONS = {"refusal": "content_filter", "continue": "stop"}
_ERROR_TYPES = {
    "auth": "authentication_error",
    "rate_limit": "rate_limit_error",
    "quota": "insufficient_quota",
    "server": "server_error",
}


def read(body: Json) -> Request:
    turns = list(map(read_chat, body["messages"]))
    system = [turn.blocks for turn in turns if turn.role in SYSTEM_ROLES]
    functions = [tool["function"] for tool in body.get("tools") or ()]
    choice = body.get("tool_choice")
    return Request(
        messages=history(turn for turn in turns if turn.role not in SYSTEM_ROLES),
        instructions="\n\n".join(map(text_of, system)),
        tools=[tool_spec(each, each.get("parameters")) for each in functions],
        tool_choice=choice["function"]["name"] if isinstance(choice, dict) else choice,
        output_schema=(body.get("response_format") or {}).get("json_schema", {}).get("schema"),
    )


def openai_usage(usage: Usage, sent: str, received: str) -> Json:
    """OpenAI's two formats differ only in their words for the two directions."""
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    return {
        f"{sent}_tokens": usage.input_tokens,
        f"{received}_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        f"{sent}_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
        f"{received}_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def url_citation(x: Citation) -> Json:
    return {"url": x.url, "title": x.title, "start_index": x.start, "end_index": x.end}


class ChatWriter(Writer):
    errors: ClassVar[ErrorTable] = {
        "auth": (401, "invalid_api_key", ""),
        "rate_limit": (429, "rate_limit_exceeded", ""),
        "quota": (429, "insufficient_quota", ""),
        "context_overflow": (400, "context_length_exceeded", ""),
        "not_found": (404, "model_not_found", ""),
        "bad_request": (400, "", ""),
        "server": (500, "", ""),
    }
    _length = 0  # of the text so far, in which sources are placed

    def begin(self) -> bytes:
        return self._delta({"role": "assistant", "content": ""})

    def cited_text(self, part: TextPart) -> bytes:
        cited = moved(part.citations, self._length, self._length + len(part.text))
        notes = [{"type": "url_citation", "url_citation": url_citation(x)} for x in cited]
        return self.text(part.text) + self._delta({"annotations": notes})

    def text(self, text: str) -> bytes:
        self._length += len(text)
        return self._delta({"content": text})

    def reasoning(self, part: ReasoningPart) -> bytes:
        return self._delta({"reasoning_content": part.text})

    def call(self, call_id: str, call: Call) -> bytes:
        index, named = self.calls - 1, {"name": call.name, "arguments": ""}
        head = {"index": index, "id": call_id, "type": "function", "function": named}
        rest = {"index": index, "function": {"arguments": call.arguments_json}}
        return self._delta({"tool_calls": [head]}) + self._delta({"tool_calls": [rest]})

    def report_usage(self) -> bytes:
        return self._chunk(choices=[], usage=openai_usage(self.usage, "prompt", "completion"))

    def ending(self) -> bytes:
        last = self._delta({}, _REASONS.get(self.reason, self.reason))
        return last + self.report_usage() + b"data: [DONE]\n\n"

    @classmethod
    def error_body(cls, error: ModelError) -> Json:
        _, code, message = cls.describe(error)
        kind = error.kind if error.kind in cls.errors else "server"
        error_type = _ERROR_TYPES.get(kind, "invalid_request_error")
        return {
            "error": {"message": message, "type": error_type, "param": None, "code": code or None}
        }

    def _delta(self, delta: Json, reason: str | None = None) -> bytes:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": reason}])

    def _chunk(self, **fields: Any) -> bytes:
        head = {"id": f"chatcmpl-{self.number}", "object": "chat.completion.chunk", "created": 0}
        return event({**head, "model": self.model, **fields})
