"""A Chat Completions response, written into a `ReplyBuffer`. Any field may be missing or null."""

from typing import Any

import attrs
import msgspec

from ..._values import json
from ..._values.errors import ModelError
from ..._values.messages import FinishReason, parse_arguments
from .. import failures
from ..blocks import Holder
from ..format import Decoder, arguments_text
from ..reply import Draft, ReplyBuffer, utf8_slices
from ..sources import Source, cite_all, objects_in, sources_in
from ..sse import EventData
from ..think_tags import tool_name
from ..usage import read_chat_usage


class Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class CallFragment(msgspec.Struct, gc=False):
    index: int | None = None
    id: str | int | None = None
    function: Function | None = None
    extra_content: Any = None


class Delta(msgspec.Struct, gc=False):
    content: str | list[Any] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    reasoning_details: list[dict[str, Any]] | None = None
    tool_calls: list[CallFragment] | None = None
    function_call: Function | None = None
    annotations: Any = None
    executed_tools: Any = None  # Groq's
    images: Any = None  # OpenRouter's
    audio: Any = None
    extra_content: Any = None


class Choice(msgspec.Struct, gc=False):
    delta: Delta | None = None
    message: Delta | None = None
    finish_reason: str | None = None
    native_finish_reason: Any = None  # OpenRouter's
    usage: Any = None
    error: Any = None


class Chunk(msgspec.Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Any = None
    x_groq: Any = None
    citations: Any = None  # Perplexity's and xAI's
    search_results: Any = None  # Perplexity's
    web_search: Any = None  # Z.ai's
    error: Any = None


def _with_only(shape: type[msgspec.Struct], field: str, kind: Any) -> Any:
    """`shape`, but it must have this field, and its others must be missing or null."""
    others = [(name, None, None) for name in shape.__struct_fields__ if name != field]
    return msgspec.defstruct(f"Plain{shape.__name__}", [(field, kind), *others], gc=False)


def _plain_decoder(field: str, kind: Any) -> Any:
    """Refuses a chunk that has anything for us but this field of `choices[0].delta`."""
    choice: Any = _with_only(Choice, "delta", _with_only(Delta, field, kind))
    return msgspec.json.Decoder(_with_only(Chunk, "choices", tuple[choice])).decode


decode_plain_text = _plain_decoder("content", str)
_decode_plain_call = _plain_decoder("tool_calls", tuple[CallFragment])
_decode_chunk = msgspec.json.Decoder(Chunk).decode


def parse_chunk(data: EventData) -> Chunk:
    try:
        return _decode_chunk(data)
    except (msgspec.DecodeError, UnicodeError):
        # Lone surrogates, invalid UTF-8, or an index written as a string.
        return msgspec.convert(json.loads(data), Chunk, strict=False)


# Asking whether a call's arguments are whole parses them; a bound keeps the stream linear.
_MAX_PROBES = 16
_MAX_NAME = 1024


@attrs.define(eq=False, repr=False)
class _Call:
    draft: Draft
    given_id: str
    name: str  # as it was sent
    probes: int = 0

    def is_whole(self) -> bool:
        self.probes += 1
        return self.probes <= _MAX_PROBES and parse_arguments(self.draft.text) is not None


class CallAssembler:
    """Finds the call that each fragment continues, though servers are careless of index and id."""

    def __init__(self, reply: ReplyBuffer) -> None:
        self._reply = reply
        self._by_id: dict[tuple[int | None, str], _Call] = {}
        self._by_index: dict[int | None, _Call] = {}  # under None is the latest of all

    def read(self, fragment: CallFragment, *, is_whole: bool = False) -> None:
        function = fragment.function or Function()
        index, given_id, name = fragment.index, str(fragment.id or ""), function.name or ""
        arguments = arguments_text(function.arguments)

        call = self._by_id.get((index, given_id)) or self._by_index.get(index)
        if call is None or is_whole or (name and _starts_another(call, given_id, name, arguments)):
            if not (given_id or name or arguments or fragment.extra_content):
                return
            call = self._start(index, given_id, name)
        elif name and name != call.name:
            self._reply.charge(len(name))
            call.name = (name if name.startswith(call.name) else call.name + name)[:_MAX_NAME]
            call.draft.name = tool_name(call.name)
        elif name and len(arguments) > 1 and _is_resent(call, arguments):
            arguments = ""
        if fragment.extra_content:  # Gemini's thought signature
            call.draft.keep({"extra_content": fragment.extra_content})
        if arguments:
            call.draft.append(arguments)

    def _start(self, index: int | None, given_id: str, name: str) -> _Call:
        call = _Call(self._reply.start_call(name, id=given_id), given_id, name)
        self._by_index[index] = self._by_index[None] = call
        if given_id:
            self._by_id[index, given_id] = self._by_id[None, given_id] = call
        return call


def _is_resent(call: _Call, arguments: str) -> bool:
    """Whether this is the finished call over again, as some servers send it last."""
    same_size = len(call.draft) == sum(map(len, utf8_slices(arguments)))
    return same_size and arguments == call.draft.text and call.is_whole()


def _starts_another(call: _Call, given_id: str, name: str, arguments: str) -> bool:
    if not call.name:
        return False
    opens_object = arguments.lstrip().startswith("{")
    is_renamed = name != call.name and tool_name(name) != call.draft.name
    if given_id and call.given_id and given_id != call.given_id:
        return is_renamed or opens_object or not arguments
    if given_id and not is_renamed and _is_resent(call, arguments):
        return False
    return (is_renamed or opens_object) and len(call.draft) > 0 and call.is_whole()


_ENDINGS: dict[FinishReason, str] = {
    "stop": "stop end_turn stop_sequence eos eos_token",
    "tool_calls": "tool_calls function_call tool_use",
    "length": "length max_tokens model_length model_context_window_exceeded",
    "refusal": "content_filter refusal safety sensitive",
}
_FINISH_REASONS = {name: reason for reason, names in _ENDINGS.items() for name in names.split()}
_SERVER_FAULTS = ("error", "abort", "network_error", "insufficient_system_resource")
_DETAIL_OVERHEAD = 256
# A chunk that was taken for plain text and is not is parsed twice. Some servers send only such.
_MAX_MISSES = 4
_FEW_FRAGMENTS = 3


class ChatDecoder(Decoder):
    def __init__(self, reply: ReplyBuffer) -> None:
        super().__init__(reply)
        self._calls = CallAssembler(reply)
        self._details: _ReasoningDetails | None = None  # few replies need either
        self._held_extras: _Extras | None = None
        self._extra_content: Any = None
        self._has_reasoning = self._has_deltas = self._has_other_events = False
        self._plain_text: Draft | None = None  # set while the next chunk is likely just more text
        self._fragments = 0  # of calls, in a row; a few make it likely that another follows
        self._misses_left = _MAX_MISSES

    @property
    def _extras(self) -> "_Extras":
        self._held_extras = self._held_extras or _Extras(self.reply)
        return self._held_extras

    def read_event(self, data: EventData) -> None:
        if self._plain_text is not None:
            try:
                text = decode_plain_text(data).choices[0].delta.content
            except (msgspec.DecodeError, UnicodeError):
                self._plain_text = None
                self._misses_left -= 1
            else:
                self._plain_text.append(text)
                return
        elif self._fragments > _FEW_FRAGMENTS and self._misses_left and not self.complete:
            try:
                (fragment,) = _decode_plain_call(data).choices[0].delta.tool_calls
            except (msgspec.DecodeError, UnicodeError):
                self._fragments = 0
                self._misses_left -= 1
            else:
                self._calls.read(fragment)
                return
        if len(data) < 16 and (word := data.strip()) in (b"[DONE]", b""):
            if word:
                self.complete = self.ended = True
        elif not self.ended:
            self._read_chunk(parse_chunk(data), data)
            if self._has_deltas and self._misses_left and not self.complete:
                self._plain_text = self.reply.open_text
        elif data.startswith(b"{"):  # only usage or an error can still matter
            chunk = parse_chunk(data)
            chunk.choices = []
            self._read_chunk(chunk, data)

    def read_document(self, data: EventData) -> None:
        chunk = parse_chunk(data)
        self._read_chunk(chunk, data)
        if not any(choice.message or choice.delta for choice in chunk.choices or ()):
            raise failures.no_reply_in(data)
        self.complete = self.ended = True

    def close(self) -> None:
        if self._has_other_events and not (self._has_deltas or self.reply.size):
            raise ModelError("The stream has events, but no chat chunks.", kind="protocol")
        if self._held_extras:
            self._held_extras.close()
        details = self._details and self._details.take()
        kept = {"reasoning_details": details, "extra_content": self._extra_content}
        if kept := {field: value for field, value in kept.items() if value}:
            self.reply.start("provider").keep(kept)

    def _read_chunk(self, chunk: Chunk, data: EventData) -> None:
        if chunk.usage:
            read_chat_usage(self.reply, chunk.usage, data)
        if isinstance(chunk.x_groq, dict):
            read_chat_usage(self.reply, chunk.x_groq.get("usage"), data)
            chunk.error = chunk.error or chunk.x_groq.get("error")
        if chunk.citations or chunk.search_results or chunk.web_search:
            self._extras.read_lists([chunk.citations, chunk.search_results, chunk.web_search])
        if chunk.choices is None:
            event = json.loads(data)  # usage, a ping or an error
            if "error" in (event.get("object"), event.get("type")):
                raise failures.from_event(event)
            failures.raise_if_error(event)
            self._has_other_events |= not chunk.usage
            return
        for choice in chunk.choices:
            if choice.delta is not None:
                self._has_deltas = True
                self._read_delta(choice.delta, False)
            elif choice.message is not None and not self._has_deltas:
                self._read_delta(choice.message, True)
            if choice.finish_reason or choice.usage or choice.error:
                if choice.usage:
                    read_chat_usage(self.reply, choice.usage, data)
                self._read_ending(choice, chunk)
        if chunk.error:
            raise failures.from_event(chunk.error)

    def _read_delta(self, delta: Delta, is_whole: bool) -> None:
        if delta.reasoning_content:  # some send the same text in both fields
            self._add_reasoning(delta.reasoning_content, "reasoning_content")
        elif delta.reasoning and isinstance(delta.reasoning, str):
            self._add_reasoning(delta.reasoning, "reasoning")
        for detail in delta.reasoning_details or ():
            self._details = self._details or _ReasoningDetails(self.reply)
            text = self._details.read(detail)
            if not (delta.reasoning or delta.reasoning_content):
                self._add_reasoning(text, "reasoning")
        if isinstance(delta.content, str):
            self.reply.add_text(delta.content)
        elif delta.content:
            self._read_blocks(delta.content)
        if delta.refusal:
            self.reply.finish_reason = "refusal"
            self.reply.add_text(delta.refusal)
        if delta.annotations or delta.executed_tools or delta.images or delta.audio:
            self._extras.read(delta)
        if delta.tool_calls:
            self._fragments += not is_whole
            for fragment in delta.tool_calls:
                self._calls.read(fragment, is_whole=is_whole)
        elif delta.function_call:
            self._calls.read(CallFragment(function=delta.function_call))
        if delta.extra_content:
            self._extra_content = delta.extra_content

    def _read_blocks(self, blocks: list[Any]) -> None:
        for block in blocks:
            kind = "text" if isinstance(block, str) else block.get("type", "text")
            if kind == "text":
                self.reply.add_text(_text_in(block))
            elif kind == "thinking":
                self._add_reasoning(_text_in(block.get("thinking")), "thinking")
            elif kind == "refusal":
                self.reply.finish_reason = "refusal"
                self.reply.add_text(_text_in(block.get("refusal")))
            elif kind == "image_url":
                self._extras.read(Delta(images=[block]))
            elif kind == "tool_reference":  # Mistral's source
                self._extras.read(Delta(annotations=[block]))

    def _add_reasoning(self, text: str, field: str) -> None:
        if text and not self._has_reasoning:
            self._has_reasoning = True
            if field != "reasoning_content":  # which the encoder assumes
                self.reply.start("reasoning").keep({"field": field})
        self.reply.add_reasoning(text)

    def _read_ending(self, choice: Choice, chunk: Chunk) -> None:
        if error := choice.error or chunk.error:
            raise failures.from_event(error)
        if not choice.finish_reason:
            return
        given = choice.finish_reason.lower()
        if "malformed_function_call" in f"{given} {choice.native_finish_reason}".lower():  # Gemini
            raise ModelError(
                "The model wrote a malformed function call.",
                kind="server",
                details=failures.rejected_reply(""),
            )
        if given not in _FINISH_REASONS:
            is_passing = given in _SERVER_FAULTS
            raise failures.bad_ending("with finish_reason", given, is_passing=is_passing)
        self.reply.announce(_FINISH_REASONS[given])
        self.complete = True


class _Extras(Holder):
    """Sources, the server's own calls, images and speech."""

    def __init__(self, reply: ReplyBuffer) -> None:
        super().__init__(reply)
        self._sources: list[Source] = []
        self._lists: list[Any] = []
        self._calls: set[str] = set()
        self._media: dict[str, list[Any]] = {}

    def read_lists(self, lists: list[Any]) -> None:
        if lists != self._lists:  # Perplexity repeats them in every chunk
            self._lists = lists
            for each in lists:
                self._add_sources(each)

    def read(self, delta: Delta) -> None:
        self._add_sources(delta.annotations)
        for call in objects_in(delta.executed_tools):
            name, arguments = str(call.get("type")), arguments_text(call.get("arguments"))
            if (key := str(call.get("index", arguments))) not in self._calls:
                self._calls.add(key)  # it comes again with its output
                name = "web_search" if name.endswith("search") else name
                self.reply.note_fee()
                self.reply.add_hosted_call(name, parse_arguments(arguments) or {})
            if isinstance(found := call.get("search_results"), dict):
                self._add_sources(found.get("results"))
        if isinstance(delta.audio, dict) and not delta.content:
            self.reply.add_text(_text_in(delta.audio.get("transcript")))
        for field, items in ("images", delta.images), ("audio", [delta.audio]):
            for item in objects_in(items):
                self.charge_json(item)
                self.reply.add_progress(1)
                self._media.setdefault(field, []).append(item)

    def close(self) -> None:
        self.uncharge()
        cite_all(self.reply, self._sources)
        if self._media:
            self.reply.start("provider").keep(self._media)

    def _add_sources(self, value: Any) -> None:
        for source in sources_in(value):
            self.charge_json({"source": list(source)})
            self._sources.append(source)
            self.reply.note_fee()


class _ReasoningDetails(Holder):
    """OpenRouter's signed reasoning, which streams in fragments but must go back as blocks."""

    def __init__(self, reply: ReplyBuffer) -> None:
        super().__init__(reply)
        self._blocks: list[tuple[dict[str, Any], bytearray]] = []

    def read(self, detail: dict[str, Any]) -> str:
        """Take one fragment, and return its readable text."""
        field = _text_field(detail)
        text = _text_in(detail.get(field))
        if not self._continues(detail):
            self.charge(_DETAIL_OVERHEAD)
            self._blocks.append(({}, bytearray()))
        block, utf8 = self._blocks[-1]
        for name, value in detail.items():
            value = "" if name == field else value
            if name not in block or (value and value != block[name]):
                self.charge_json({name: value})
                block[name] = value
        piece = text.encode("utf-8", "surrogatepass")
        self.charge(len(piece))
        self.reply.add_progress(len(piece))
        utf8 += piece
        return text

    def take(self) -> list[dict[str, Any]]:
        """The whole blocks, which no longer count toward the cap here."""
        self.uncharge()
        return [
            {**block, _text_field(block): utf8.decode("utf-8", "surrogatepass")} if utf8 else block
            for block, utf8 in self._blocks
        ]

    def _continues(self, detail: dict[str, Any]) -> bool:
        if not self._blocks or "data" in detail:  # an encrypted block comes whole
            return False
        last = self._blocks[-1][0]
        if last.get("signature") and detail.get("text"):  # a signature closes its block
            return False
        return all(last.get(name) == detail.get(name) for name in ("type", "index"))


def _text_field(detail: dict[str, Any]) -> str:
    return "summary" if detail.get("type") == "reasoning.summary" else "text"


def _text_in(value: Any) -> str:
    """The text of a string, a text block or a list of them."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list):
        return "".join([_text_in(item) for item in value])
    return _text_in(value.get("text"))
