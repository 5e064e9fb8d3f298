"""A Responses stream, written into a `ReplyBuffer`.

An output item is told up to three times: in deltas, when it is done, and in the final response.
Servers leave out any of these, and leave out, repeat or change its id and its index.
"""

from collections import defaultdict, deque
from typing import Any

import attrs
import msgspec

from ..._values import json
from ..._values.errors import ModelError
from ..._values.messages import FinishReason, parse_arguments
from .. import failures
from ..format import Decoder, arguments_text
from ..reply import Draft, DraftKind, ReplyBuffer
from ..sources import cite_all, objects_in, sources_in
from ..sse import EventData
from ..think_tags import tool_name
from ..usage import read_responses_usage

_Json = dict[str, Any]
_KINDS: dict[str, DraftKind] = {
    "message": "text",
    "reasoning": "reasoning",
    "function_call": "call",
}
_KEPT_FIELDS = {
    "text": ("id", "phase"),
    "reasoning": ("id", "summary", "content"),
    "call": ("id", "namespace", "caller"),
}
_KEY_OVERHEAD = 128
_CLIENT_TOOLS = ("computer", "local_shell", "apply_patch", "custom_tool")
_SEARCHES = ("web_search", "x_search", "search_results")  # OpenAI's, xAI's and Perplexity's
_ARGUMENTS = ("query", "queries", "code", "revised_prompt", "url")


@attrs.define(eq=False)
class Item:
    draft: Draft
    index: object
    is_done: bool = False
    section: object = None  # which paragraph of reasoning is streaming
    first_arguments: str = ""  # a placeholder, unless no others come


class Items:
    """Finds the item that each event is about, or starts one."""

    def __init__(self, reply: ReplyBuffer) -> None:
        self._reply = reply
        self.has_incomplete = False
        self._all: list[Item] = []
        # By kind, id and index, where None stands for any: the latest such item.
        self._by_key: dict[tuple[DraftKind, object, object], Item] = {}

    def streaming(self, kind: DraftKind, item_id: object, index: object) -> Item:
        item = self.find(kind, item_id, index)
        return item if item and not item.is_done else self._start(kind, {"id": item_id}, index)

    def find(self, kind: DraftKind, item_id: object, index: object) -> Item | None:
        get = self._by_key.get
        if item_id and (item := get((kind, item_id, index)) or get((kind, item_id, None))):
            return item
        item = get((kind, None, index)) or get((kind, None, None))
        if item is None or item.is_done:
            return None
        return item if index is None or item.index in (None, index) else None

    def add(self, data: _Json, index: object) -> None:
        if item := self._announced(data, index):
            self._reply.charge(len(json.dumps(data)))  # so that endless repeats reach the cap
        else:
            item = self._start(_kind_of(data), data, index)
        if item.draft.kind == "call" and not item.first_arguments:
            item.first_arguments = arguments_text(data.get("arguments"))
            self._reply.charge(len(item.first_arguments))

    def finish(self, data: _Json, index: object) -> None:
        kind = _kind_of(data)
        item = self.find(kind, data.get("id") or data.get("call_id"), index)
        if item is None or (item.is_done and data.get("call_id") and self._known(data) is None):
            item = self._start(kind, data, index)
        self._fill(item, data)

    def finish_all(self, output: list[_Json], *, is_cut: bool) -> None:
        """Take from the final response whatever the stream left out."""
        known = [self._known(data) for data in output]
        matched = set(known)
        others: defaultdict[str, deque[Item]] = defaultdict(deque)
        for item in self._all:
            if item not in matched:
                others[item.draft.kind].append(item)
        for data, found in zip(output, known, strict=True):
            kind = _kind_of(data)
            if found is None and others[kind]:
                found = others[kind].popleft()
            self._fill(found or self._start(kind, data, None), data, is_cut=is_cut)
        if is_cut or self.has_incomplete:
            return
        for item in self._all:
            if not len(item.draft):
                item.draft.append(item.first_arguments)

    def _announced(self, data: _Json, index: object) -> Item | None:
        """The item that this announces over again. Distinct ones may share an id or an index."""
        kind, item_id = _kind_of(data), data.get("call_id") or data.get("id")
        item = self._by_key.get((kind, item_id, index))
        if item is None or (not item_id and (index is None or item.is_done or len(item.draft))):
            return None
        if kind == "call":
            name = tool_name(data.get("name") or item.draft.name)
            return item if item.draft.name in ("", name) else None
        return None if item.is_done else item

    def _known(self, data: _Json) -> Item | None:
        item_id = data.get("call_id") or data.get("id")
        return self._by_key.get((_kind_of(data), item_id, None)) if item_id else None

    def _start(self, kind: DraftKind, data: _Json, index: object) -> Item:
        if kind == "call":
            call_id = str(data.get("call_id") or data.get("id") or "")
            item = Item(self._reply.start_call(data.get("name") or "", id=call_id), index)
        else:
            item = Item(self._reply.start(kind), index)
            item.draft.is_commentary = data.get("phase") == "commentary"
        self._all.append(item)
        self._reply.charge(len(str(index)))
        for item_id in (None, data.get("id"), data.get("call_id")):
            if item_id:
                self._reply.charge(_KEY_OVERHEAD + len(str(item_id)))
            self._by_key[kind, item_id, index] = self._by_key[kind, item_id, None] = item
        return item

    def _fill(self, item: Item, data: _Json, *, is_cut: bool = False) -> None:
        draft, status = item.draft, data.get("status")
        if status == "incomplete" and draft.kind != "provider":
            self.has_incomplete = is_cut = True
        if draft.kind == "reasoning" and not draft.signature:
            # Not from `add`, where it may be only the beginning.
            signature = json.mend_surrogates(data.get("encrypted_content") or "")
            self._reply.charge(len(signature))
            draft.signature = signature or None
        if draft.kind == "text":
            _cite(draft, data.get("content"))
        if item.is_done:
            return
        item.is_done = True
        if draft.kind == "provider":
            draft.keep(data)
            if call := hosted_call(data):
                self._reply.add_hosted_call(*call)
            return
        if draft.kind == "text":
            _append_rest(draft, self._message_text(data.get("content") or []))
        elif draft.kind == "call":
            if not draft.name:
                draft.name = tool_name(data.get("name") or "")
                self._reply.charge(len(draft.name))
            draft.is_finished = status == "completed"
            arguments = arguments_text(data.get("arguments"))
            if draft.is_finished or not is_cut or arguments.strip() != "{}":  # a placeholder
                _append_rest(draft, arguments)
        elif not len(draft):
            blocks = data.get("summary") or data.get("content") or []
            draft.append("\n\n".join([block.get("text") or "" for block in blocks]))
        if kept := {name: data[name] for name in _KEPT_FIELDS[draft.kind] if data.get(name)}:
            draft.keep(kept)

    def _message_text(self, content: str | list[_Json]) -> str:
        if isinstance(content, str):
            return content
        if any(block.get("refusal") for block in content):
            self._reply.finish_reason = "refusal"
        return "".join([block.get("text") or block.get("refusal") or "" for block in content])


def _kind_of(data: _Json) -> DraftKind:
    return _KINDS.get(data.get("type", "message"), "provider")


def _cite(draft: Draft, content: object) -> None:
    offset = 0  # each block counts from its own start
    for block in objects_in(content):
        for url, title, start, end in sources_in(block.get("annotations")):
            draft.cite(url, title, offset + start, offset + end)
        offset += len(block.get("text") or block.get("refusal") or "")


def hosted_call(item: _Json) -> tuple[str, _Json] | None:
    """The name and arguments of an item that is a call which the provider ran."""
    kind = str(item.get("type"))
    name = kind.removesuffix("_call").rpartition(":")[2]  # as in "openrouter:web_search"
    if name == kind and kind not in ("program", "search_results"):
        return None
    is_local = name == "shell" and (item.get("environment") or {}).get("type") in (None, "local")
    if name in _CLIENT_TOOLS or is_local or item.get("execution") == "client":
        return None
    given = item.get("action") if isinstance(item.get("action"), dict) else item.get("arguments")
    arguments = parse_arguments(arguments_text(given)) or {
        field: item[field] for field in _ARGUMENTS if item.get(field)
    }
    if name in _SEARCHES:
        arguments.pop("sources", None)  # what it found
        return "web_search", arguments
    return str(item.get("name") or name), arguments


def _append_rest(draft: Draft, whole: str) -> None:
    so_far = draft.text
    if len(whole) > len(so_far) and whole.startswith(so_far):
        draft.append(whole[len(so_far) :])


_DELTAS: dict[str, DraftKind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.function_call_arguments.delta": "call",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning.delta": "reasoning",
}
_WHOLES: dict[str, tuple[DraftKind, str]] = {
    "response.output_text.done": ("text", "text"),
    "response.function_call_arguments.done": ("call", "arguments"),
}
_ENDINGS = {
    "response.completed": "completed",
    "response.done": "completed",
    "response.incomplete": "incomplete",
    "response.failed": "failed",
    "response.cancelled": "cancelled",
}
_INCOMPLETE_REASONS: dict[str, FinishReason] = {
    "max_output_tokens": "length",
    "max_tokens": "length",
    "max_messages": "length",
    "reasoning_deadline_exceeded": "length",
    "length": "length",
    "content_filter": "refusal",
}


class _Event(msgspec.Struct, gc=False):
    """What a delta needs. The fields take anything, since an unknown event may reuse a name."""

    type: str | None = None
    delta: Any = None
    item_id: Any = None
    output_index: Any = None
    summary_index: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


class ResponsesDecoder(Decoder):
    def __init__(self, reply: ReplyBuffer) -> None:
        super().__init__(reply)
        self._items = Items(reply)

    def read_event(self, data: EventData) -> None:
        if self.ended:
            return
        try:
            event = _decode_event(data)
        except (msgspec.DecodeError, UnicodeError):
            if data.strip() in (b"[DONE]", b""):  # a gateway sends it after a cut stream too
                return
            event = msgspec.convert(json.loads(data), _Event)  # lone surrogates, invalid UTF-8
        kind = _DELTAS.get(event.type or "")
        if kind is None:
            self._read_other(event, data)
        elif event.delta:
            item = self._items.streaming(kind, event.item_id, event.output_index)
            if kind == "reasoning":
                section = int(event.summary_index or 0)
                if section != item.section and len(item.draft):
                    item.draft.append("\n\n")
                item.section = section
            elif event.type == "response.refusal.delta":
                self.reply.finish_reason = "refusal"
            item.draft.append(event.delta)

    def read_document(self, data: EventData) -> None:
        response = json.loads(data)
        if "output" not in response:
            read_responses_usage(self.reply, response)
            _raise_if_error(response)
            raise failures.no_reply_in(data)
        self._read_ending(response, "completed")

    def may_repeat(self, data: EventData) -> bool:
        return b'.delta"' not in data[:256] + data[-256:]  # the type is on one side of the text

    def _read_other(self, event: _Event, data: EventData) -> None:
        if event.type == "response.output_item.added":
            self._items.add(json.loads(data)["item"], event.output_index)
        elif event.type == "response.output_item.done":
            self._items.finish(json.loads(data)["item"], event.output_index)
        elif event.type == "response.output_text.annotation.added":
            item = self._items.find("text", event.item_id, event.output_index)
            note = json.loads(data)
            if item and not note.get("content_index"):  # a later block's are placed when it is done
                _cite(item.draft, [{"annotations": [note.get("annotation")]}])
        elif event.type in _WHOLES:
            kind, field = _WHOLES[event.type]
            item = self._items.find(kind, event.item_id, event.output_index)
            if item and not len(item.draft):
                item.draft.append(json.loads(data).get(field) or "")
        elif event.type in _ENDINGS:
            self._read_ending(json.loads(data).get("response") or {}, _ENDINGS[event.type])
        elif event.type in ("error", "response.error"):
            raise failures.from_event(json.loads(data))
        elif event.type is None:
            _raise_if_error(json.loads(data))

    def _read_ending(self, response: dict[str, Any], status: str) -> None:
        read_responses_usage(self.reply, response)
        if status == "completed":
            status = response.get("status") or status
        if status == "failed" or response.get("error"):
            raise failures.from_event(response.get("error") or "the response failed")
        reason = (response.get("incomplete_details") or {}).get("reason")
        is_cut = status != "completed" or bool(reason)
        self._items.finish_all(response.get("output") or [], is_cut=is_cut)
        lists = [response.get("citations")]  # xAI's, and then Perplexity's
        for item in response.get("output") or ():
            lists += [item.get("results")] if item.get("type") == "search_results" else []
        cite_all(self.reply, [source for each in lists for source in sources_in(each)])
        if is_cut or self._items.has_incomplete:
            reason = reason or (status if is_cut else "length")
            if reason not in _INCOMPLETE_REASONS:
                raise failures.bad_ending("as", reason, is_passing=status == "cancelled")
            if self.reply.finish_reason != "refusal":
                self.reply.finish_reason = _INCOMPLETE_REASONS[reason]
        self.complete = self.ended = True


def _raise_if_error(value: dict[str, Any]) -> None:
    """An object with no type is a ping, a gateway's error, or another format."""
    failures.raise_if_error(value)
    if "choices" in value:
        raise ModelError(
            "The server answered in the Chat Completions format.",
            kind="protocol",
            next_action='Use OpenAIChat, or model="openai-chat:NAME", with this server.',
        )
