"""OpenAI's Responses."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ..._values.errors import ModelError
from ..._values.messages import (
    ReasoningPart,
    TextPart,
    parse_arguments,
    text_of,
)
from ..._wire.readers import SYSTEM_ROLES, Json, read_responses
from ..._wire.request import Request
from .._script import Call
from .chat import ChatWriter, openai_usage, url_citation
from .reading import history, joined, tool_spec
from .writing import SIGNATURE, Writer, event

_CUTS = {"length": "max_output_tokens", "refusal": "content_filter"}


def read(body: Json) -> Request:
    items = body["input"]
    turns = list(
        map(
            read_responses,
            [{"role": "user", "content": items}] if isinstance(items, str) else items,
        )
    )
    system = [text_of(turn.blocks) for turn in turns if turn.role in SYSTEM_ROLES]
    functions = [tool for tool in body.get("tools") or () if tool["type"] == "function"]
    choice = body.get("tool_choice")
    return Request(
        messages=history(joined([turn for turn in turns if turn[0] not in SYSTEM_ROLES])),
        instructions="\n\n".join(filter(None, [body.get("instructions"), *system])),
        tools=[tool_spec(each, each.get("parameters")) for each in functions],
        web_search=any(x["type"].startswith("web_search") for x in body.get("tools") or ()),
        tool_choice=choice["name"] if isinstance(choice, dict) else choice,
        output_schema=(body.get("text") or {}).get("format", {}).get("schema"),
    )


class ResponsesWriter(Writer):
    errors = ChatWriter.errors

    @functools.cached_property
    def _output(self) -> list[Json]:
        return []

    @functools.cached_property
    def _sequence(self) -> Iterator[int]:
        return itertools.count()

    def begin(self) -> bytes:
        return self._event("response.created", response=self._response("in_progress"))

    def begin_text(self) -> bytes:
        item = self._added(type="message", role="assistant", content=[])
        return item + self._about("content_part.added", content_index=0, part=_text_part(""))

    def text(self, text: str) -> bytes:
        return self._about("output_text.delta", content_index=0, delta=text, logprobs=[])

    def end_text(self, whole: str, notes: Sequence[Json] = ()) -> bytes:
        part = {**_text_part(whole), "annotations": notes}
        return (
            self._about("output_text.done", content_index=0, text=whole, logprobs=[])
            + self._about("content_part.done", content_index=0, part=part)
            + self._done(content=[part])
        )

    def cited_text(self, part: TextPart) -> bytes:
        notes = [{"type": "url_citation", **url_citation(x)} for x in part.citations]
        data = self.begin_text() + self.text(part.text)
        added = functools.partial(self._about, "output_text.annotation.added", content_index=0)
        data += b"".join(added(annotation_index=at, annotation=x) for at, x in enumerate(notes))
        return data + self.end_text(part.text, notes)

    def search(self, arguments: Json) -> bytes:
        data = self._added(type="web_search_call")
        return data + self._done(action={"type": "search", **arguments})

    def reasoning(self, part: ReasoningPart) -> bytes:
        summary = {"type": "summary_text", "text": part.text}
        about = functools.partial(self._about, summary_index=0)
        return (
            self._added(type="reasoning", summary=[])
            + about("reasoning_summary_part.added", part={**summary, "text": ""})
            + about("reasoning_summary_text.delta", delta=part.text)
            + about("reasoning_summary_text.done", text=part.text)
            + about("reasoning_summary_part.done", part=summary)
            + self._done(summary=[summary], encrypted_content=part.signature or SIGNATURE)
        )

    def call(self, call_id: str, call: Call) -> bytes:
        text = call.arguments_json
        is_cut = self.reason == "length" and parse_arguments(text) is None
        return (
            self._added(type="function_call", call_id=call_id, name=call.name, arguments="")
            + self._about("function_call_arguments.delta", delta=text)
            + self._about("function_call_arguments.done", name=call.name, arguments=text)
            + self._done(arguments=text, status="incomplete" if is_cut else "completed")
        )

    def ending(self) -> bytes:
        cut = _CUTS.get(self.reason)
        response = self._response("incomplete" if cut else "completed")
        response["incomplete_details"] = cut and {"reason": cut}
        response["usage"] = openai_usage(self.usage, "input", "output")
        return self._event(f"response.{response['status']}", response=response)

    @classmethod
    def error_body(cls, error: ModelError) -> Json:
        return ChatWriter.error_body(error)

    def error_event(self, error: ModelError) -> bytes:
        # The documented event is flat, but OpenAI's SDK raises only for a nested error.
        nested = self.error_body(error)["error"]
        return self._event("error", error=nested, code=nested["code"], message=nested["message"])

    def _response(self, status: str) -> Json:
        head = {"id": f"resp_{self.number}", "object": "response", "created_at": 0}
        tools = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        return {**head, **tools, "model": self.model, "status": status, "output": self._output}

    def _added(self, **fields: Any) -> bytes:
        item = {"id": f"item_{self.number}_{self.index}", "status": "in_progress", **fields}
        self._output.append(item)
        return self._event("response.output_item.added", output_index=self.index, item=item)

    def _done(self, **fields: Any) -> bytes:
        item = self._output[-1]
        item.update({"status": "completed", **fields})
        return self._event("response.output_item.done", output_index=self.index, item=item)

    def _about(self, kind: str, **fields: Any) -> bytes:
        place = {"item_id": self._output[-1]["id"], "output_index": self.index}
        return self._event(f"response.{kind}", **place, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        data = {"type": kind, "sequence_number": next(self._sequence), **fields}
        return event(data, is_named=True)


def _text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}
