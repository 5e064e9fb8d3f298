"""Gemini's `streamGenerateContent`, also as Vertex AI serves it."""

import collections
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, ClassVar

from ..._values import json
from ..._values.errors import ModelError
from ..._values.messages import ReasoningPart, TextPart, ToolCall, parse_arguments
from ..._wire.readers import Block, Json, attachment, result, unknown
from ..._wire.request import Request
from .._script import Call
from .reading import Turn, history, joined, tool_spec
from .writing import ErrorTable, Writer, event

_REASONS = {"length": "MAX_TOKENS", "refusal": "SAFETY"}
_CHOICES = {"AUTO": "auto", "NONE": "none", "ANY": "required"}


def read(body: Json) -> Request:
    declared = (_camel(tool).get("functionDeclarations", ()) for tool in body.get("tools") or ())
    functions = map(_camel, itertools.chain.from_iterable(declared))
    calling = _camel((body.get("toolConfig") or {}).get("functionCallingConfig", {}))
    allowed = calling.get("allowedFunctionNames", ())
    system = body.get("systemInstruction") or {"parts": []}
    return Request(
        messages=history(joined(_turns(body["contents"]))),
        instructions="\n\n".join(part["text"] for part in system["parts"]),
        tools=[tool_spec(x, x.get("parametersJsonSchema", x.get("parameters"))) for x in functions],
        web_search=any("googleSearch" in _camel(tool) for tool in body.get("tools") or ()),
        tool_choice=allowed[0] if len(allowed) == 1 else _CHOICES.get(calling.get("mode", "")),
        output_schema=(body.get("generationConfig") or {}).get("responseJsonSchema"),
    )


def _camel(fields: Json) -> Json:
    """Gemini takes either spelling of a field, and Google's SDK sends some of each."""
    return {re.sub("_(.)", lambda found: found[1].upper(), k): v for k, v in fields.items()}


def _turns(contents: list[Json]) -> Iterator[Turn]:
    numbers = itertools.count(1)
    open_ids = collections.deque[str]()  # a call needs no id: responses then go by their order

    def block(part: Json) -> Block:
        match _camel(part):
            case {"text": text, "thought": True} as thought:
                return ReasoningPart(text, signature=thought.get("thoughtSignature"))
            case {"text": text}:
                return TextPart(text)
            case {"inlineData": inline}:
                return attachment(inline["data"], _camel(inline)["mimeType"])
            case {"functionCall": call}:
                open_ids.append(call.get("id") or f"call_{next(numbers)}")
                return ToolCall(open_ids[-1], call["name"], call.get("args", {}))
            case {"functionResponse": {"response": response} as fields}:
                due = open_ids.popleft() if open_ids else ""
                said = response.get("output", response.get("error", response))
                text = said if isinstance(said, str) else json.dumps(said).decode()
                content = [TextPart(text), *map(block, fields.get("parts", ()))]
                return result(fields.get("id", due), content, is_error="error" in response)
        raise unknown(part)

    for content in contents:
        role = content.get("role", "user")
        yield "assistant" if role == "model" else role, list(map(block, content["parts"]))


class GeminiWriter(Writer):
    errors: ClassVar[ErrorTable] = {
        "auth": (401, "UNAUTHENTICATED", ""),
        "rate_limit": (429, "RESOURCE_EXHAUSTED", ""),
        "quota": (402, "RESOURCE_EXHAUSTED", ""),
        "context_overflow": (
            400,
            "INVALID_ARGUMENT",
            "The input exceeds the maximum number of tokens.",
        ),
        "not_found": (404, "NOT_FOUND", ""),
        "bad_request": (400, "INVALID_ARGUMENT", ""),
        "server": (500, "INTERNAL", ""),
    }
    _has_broken_call = False
    _bytes_written = 0

    @functools.cached_property
    def _grounding(self) -> dict[str, list[Any]]:
        """Searches and sources are told last, with offsets in bytes of all the text."""
        return collections.defaultdict(list)

    def text(self, text: str) -> bytes:
        self._bytes_written += len(json.mend_surrogates(text).encode())
        return self._chunk({"text": text})

    def cited_text(self, part: TextPart) -> bytes:
        chunks = self._grounding["groundingChunks"]
        for x in part.citations:
            if text := part.text[x.start : x.end]:
                start = self._bytes_written + len(part.text[: x.start].encode())
                span = {"startIndex": start, "endIndex": start + len(text.encode()), "text": text}
                support = {"segment": span, "groundingChunkIndices": [len(chunks)]}
                self._grounding["groundingSupports"].append(support)
            chunks.append({"web": {"uri": x.url, "title": x.title}})
        return self.text(part.text)

    def search(self, arguments: Json) -> bytes:
        queries = arguments.get("queries") or [arguments.get("query", "")]
        self._grounding["webSearchQueries"] += queries
        return b""

    def reasoning(self, part: ReasoningPart) -> bytes:
        signed = {"thoughtSignature": part.signature} if part.signature else {}
        return self._chunk({"text": part.text, "thought": True, **signed})

    def call(self, call_id: str, call: Call) -> bytes:
        if (arguments := parse_arguments(call.arguments_json or "{}")) is None:
            self._has_broken_call = True  # Gemini sends only arguments that it could parse
            return b""
        return self._chunk({"functionCall": {"id": call_id, "name": call.name, "args": arguments}})

    def report_usage(self) -> bytes:
        return self._chunk({"text": ""}, usageMetadata=self._counts())

    def ending(self) -> bytes:
        usual = "MALFORMED_FUNCTION_CALL" if self._has_broken_call else "STOP"
        ending: Json = {"finishReason": _REASONS.get(self.reason, usual)}
        if self._grounding:
            ending["groundingMetadata"] = dict(self._grounding)
        return self._chunk({"text": ""}, ending, usageMetadata=self._counts())

    @classmethod
    def error_body(cls, error: ModelError) -> Json:
        status, code, message = cls.describe(error)
        return {"error": {"code": status, "message": message, "status": code}}

    def _counts(self) -> Json:
        usage = self.usage
        return {
            "promptTokenCount": usage.input_tokens,
            "candidatesTokenCount": usage.output_tokens - usage.reasoning_tokens,
            "thoughtsTokenCount": usage.reasoning_tokens,
            "cachedContentTokenCount": usage.cache_read_tokens,
            "totalTokenCount": usage.total_tokens,
        }

    def _chunk(self, part: Json, ending: Json | None = None, **fields: Any) -> bytes:
        """Each chunk has a part, or Google's SDK leaves the whole reply out of its history."""
        candidate = {"index": 0, "content": {"role": "model", "parts": [part]}, **(ending or {})}
        names = {"modelVersion": self.model, "responseId": f"reply-{self.number}"}
        return event({"candidates": [candidate], **fields, **names})
