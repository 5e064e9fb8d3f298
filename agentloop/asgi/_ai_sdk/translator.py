"""Our values as a UIMessage's parts, and a turn's events as the chunks that build those. No I/O."""

import contextlib
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping, Sequence
from typing import ClassVar
from weakref import WeakValueDictionary

import trio

from ..._threads.calls import Moment, OpenCalls
from ..._threads.errors import failure_of
from ..._threads.records import Json
from ..._values import events as ours
from ..._values import json
from ..._values.events import TurnFinished
from ..._values.history import was_denied
from ..._values.messages import Citation, Content, FilePart, TextPart, parse_arguments, text_of
from ..._values.pausing import PendingCall, is_nested, nested_id
from ..._wire.media import as_base64
from .._pages import caveat_of, flaw_of, usage_of
from .._streaming import frame

DONE = b"data: [DONE]\n\n"
_FINISH_REASONS = {"length": "length", "refusal": "content-filter"}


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


def hosted_part(key: str, name: str, arguments: object) -> Json:
    # Only the model sees the result, but a call with no output would seem to run for ever.
    done = {"state": "output-available", "output": None}
    return call_part(f"hosted-{key}", name, arguments) | done


def source_parts(citations: Sequence[Citation]) -> list[Json]:
    """One for each page, with the spans of the step's text that it backs."""
    parts: dict[str, Json] = {}
    for each in citations:
        new = {"type": "source-url", "sourceId": each.url, "url": each.url}
        part = parts.setdefault(each.url, new | {"providerMetadata": {"agentloop": {"spans": []}}})
        part["providerMetadata"]["agentloop"]["spans"].append([each.start, each.end])
        if each.title:
            part.setdefault("title", each.title)
    return list(parts.values())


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
        case "steering-message" | "source-url":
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


class _Pieces(list[str]):
    """A list to which there can be weak references."""


_texts: WeakValueDictionary[Hashable, _Pieces] = WeakValueDictionary()


class SharedText:
    """One follower's place in a text, of which those who stall then hold only one copy.

    All with the same `key` must add the same pieces.
    """

    def __init__(self, key: Hashable) -> None:
        self._pieces = _texts.setdefault(key, _Pieces())
        self._count = 0

    def add(self, piece: str) -> None:
        if self._count == len(self._pieces):  # nobody is further on
            self._pieces.append(piece)
        self._count += 1

    def __str__(self) -> str:
        return "".join(self._pieces[: self._count])


class SharedOpening:
    """The frames that come before a turn's own. The first follower to ask builds them."""

    def __init__(self) -> None:
        self.data = b""
        self._building = trio.Lock()

    async def fill(self, build: Callable[[], Awaitable[bytes]]) -> None:
        async with self._building:
            self.data = self.data or await build()


def _data(name: str, value: object) -> Json:
    # Transient, since the history does not hold it, and a reload should show the same message.
    return {"type": f"data-{name}", "data": value, "transient": True}


def opening(message_id: str, parts: Sequence[Json] = ()) -> bytes:
    """How a message begins. `parts` are its earlier turns', for a client that builds it anew."""
    chunks: list[Json] = [{"type": "start", "messageId": message_id}]
    for part in parts:
        if "toolCallId" in part:  # or the client would run its tools a second time
            part["providerExecuted"] = True
        chunks += chunks_of(part)
    return b"".join(map(frame, chunks))


class Translator:
    """Is fed a turn from its start. The client throws at a chunk for a part that it lacks."""

    headers: ClassVar[Mapping[str, str]] = {"x-vercel-ai-ui-message-stream": "v1"}

    def __init__(self, turn_key: Hashable, opening: SharedOpening, paused: Sequence[PendingCall]):
        self._turn_key = turn_key
        self._opening = opening
        self._step: list[Json] = []  # the parts since the last start-step
        self._can_redo_step = False  # whether _step has them all
        self._is_step_open = False
        self._prose: Json | None = None  # the text or reasoning part that is growing
        self._arguments: dict[str, SharedText] = {}  # of the calls that are being written
        self._finish_reason = "stop"
        self._awaits_sources = False  # whether this attempt has text, and its step has not finished
        self._earlier = {call.id: call for call in paused}  # for which the message last paused
        self._approved: set[str] = set()  # sub-agents' calls that an `ask` let through
        self._calls = OpenCalls[Json]("This call was not run.")
        for call in paused:
            self._calls.open(call.id, pending_part(call))

    def begin(self) -> bytes:
        return self._opening.data

    def feed(self, event: ours.Event) -> bytes:
        data = b"".join(map(frame, self._translate(event)))
        return data + DONE if isinstance(event, ours.TurnFinished) else data

    def _translate(self, event: ours.Event) -> Iterator[Json]:
        match event:
            case ours.TextDelta(text=text) if text:
                self._awaits_sources = True
                yield from self._write("text", text, event.seq)
            case ours.ReasoningDelta(text=text) if text:
                yield from self._write("reasoning", text, event.seq)
            case ours.ToolCallDelta(call_id=call_id):
                yield from self._announce(call_id, event.name, event.seq)
                if event.text and call_id in self._arguments:
                    self._arguments[call_id].add(event.text)
                    delta = {"toolCallId": call_id, "inputTextDelta": event.text}
                    yield {"type": "tool-input-delta", **delta}
            case ours.StepStarted():
                yield from self._cut_off("next_step")
                yield from self._close_step()
                self._step, self._can_redo_step, self._is_step_open = [], True, True
                yield {"type": "start-step"}
            case ours.StepFinished():
                self._finish_reason = event.finish_reason
                yield from self._cite(event.citations)
            case ours.HostedToolCalled():
                key = f"{event.turn_id}-{event.seq}"
                yield from self._add(hosted_part(key, event.name, event.arguments))
            case ours.Retrying():
                yield from self._void_attempt()
                why = {"attempt": event.attempt, "delay": event.delay, "code": event.error.code}
                yield _data("agentloop.retrying", why)
            case ours.ToolStarted() | ours.ToolFinished():
                if event.step and not self._calls.is_in_background(event.call_id):
                    yield from self._announce(event.call_id, event.name, event.seq)
                yield from self._progress(event.call_id, event)
            case ours.ToolBackgrounded():
                self._note_background(event.call_id)
            case ours.SubagentEvent():
                yield from self._subagent(event.call_id, event.event)
            case ours.CustomEvent():
                yield _data(event.name, event.value) | {"id": event.call_id}
            case ours.HandedOff():
                yield _data("agentloop.handed_off", {"agent": event.agent})
            case ours.MediaLeftOut():
                what = {"mediaType": event.media_type, "reason": event.reason, "name": event.name}
                yield _data("agentloop.media_left_out", what)
            case ours.Steered(source="steer"):
                said = {"id": f"steer-{event.seq}", "parts": content_parts(event.content)}
                self._step.append({"type": "steering-message", **said})
                yield self._step[-1]
            case ours.TurnFinished():
                yield from self._finish(event)

    def _cite(self, citations: Sequence[Citation]) -> Iterator[Json]:
        self._awaits_sources = False
        for part in source_parts(citations):
            yield from self._add(part)

    def _add(self, part: Json) -> Iterator[Json]:
        yield from self._close_prose()
        self._step.append(part)
        yield from chunks_of(part)

    def _write(self, kind: str, text: str, seq: int) -> Iterator[Json]:
        if self._prose is None or self._prose["type"] != kind:
            yield from self._close_prose()
            # The text is kept because a pause may have to send the whole step again.
            self._prose = {"type": kind, "text": SharedText((self._turn_key, seq))}
            self._step.append(self._prose)
            yield {"type": f"{kind}-start", "id": kind}
        self._prose["text"].add(text)
        yield {"type": f"{kind}-delta", "id": kind, "delta": text}

    def _close_prose(self) -> Iterator[Json]:
        if (part := self._prose) is not None:
            self._prose = None
            yield {"type": f"{part['type']}-end", "id": part["type"]}

    def _close_step(self) -> Iterator[Json]:
        yield from self._close_prose()
        if self._is_step_open:
            self._is_step_open = False
            yield {"type": "finish-step"}

    def _void_attempt(self) -> Iterator[Json]:
        self._step = [
            part
            for part in self._step
            if part["type"] == "steering-message" or part.get("toolCallId") in self._approved
        ]
        self._prose, self._arguments, self._awaits_sources = None, {}, False
        self._calls.close(*self._calls.lost_by("retry"))
        yield {"type": "reset-step"}
        for part in self._step:
            yield from chunks_of(part)

    def _announce(self, call_id: str, name: str, seq: int) -> Iterator[Json]:
        yield from self._close_prose()
        if call_id not in self._calls.views:
            self._calls.open(call_id, part := call_part(call_id, name, {}))
            self._step.append(part)
            self._arguments[call_id] = SharedText((self._turn_key, seq))
            yield {"type": "tool-input-start", "toolCallId": call_id, "toolName": name}

    def _close_input(self, call_id: str, arguments: object = None) -> Iterator[Json]:
        if (text := self._arguments.pop(call_id, None)) is not None:
            part = self._calls.views[call_id]
            part["input"] = arguments or parse_arguments(str(text)) or {}
            yield input_chunk(part)

    def _progress(
        self, call_id: str, event: ours.ToolStarted | ours.ToolFinished
    ) -> Iterator[Json]:
        if call_id not in self._calls.views:  # it is in the message before this turn's prompt
            return
        if isinstance(event, ours.ToolFinished):
            if event.status == "not_run" and "approval" in self._calls.views[call_id]:
                yield approval_request(call_id)  # takes back the approval that its start implied
            yield from self._result(call_id, event.status, event.content)
            return
        self._calls.states[call_id] = "running"
        yield from self._close_input(call_id, event.arguments)
        if "approval" in self._calls.views[call_id]:
            yield approval_response(call_id, approved=True)

    def _result(self, call_id: str, status: str, content: Sequence[Content]) -> Iterator[Json]:
        yield from self._close_input(call_id)
        part, fields = self._calls.views[call_id], result_fields(call_id, status, content)
        ends_step = not self._calls.is_in_background(call_id) and call_id not in self._earlier
        self._calls.close(call_id)
        self._earlier.pop(call_id, None)
        if "approval" in fields and "approval" not in part:  # only what was asked can be denied
            yield approval_request(call_id)
        part |= fields
        # Results can be large, and each stalled follower would keep them.
        if ends_step and not any(x.get("toolCallId") in self._calls.views for x in self._step):
            self._step, self._can_redo_step = [], False
        yield from result_chunks(call_id, fields)

    def _note_background(self, call_id: str) -> None:
        if self._calls.states.get(call_id) == "running":
            self._calls.states[call_id] = "background"

    def _subagent(self, call_id: str, event: ours.Event) -> Iterator[Json]:
        """Of a sub-agent's work, the client sees only the calls that needed an answer."""
        inner_id = nested_id(call_id, getattr(event, "call_id", ""))
        if isinstance(event, ours.SubagentEvent):
            yield from self._subagent(inner_id, event.event)
            return
        if (
            isinstance(event, ours.ToolStarted)
            and event.approval
            and inner_id not in self._calls.views
        ):
            self._approved.add(inner_id)
            self._calls.open(inner_id, part := call_part(inner_id, event.name, event.arguments))
            self._step.append(part)
            yield input_chunk(part)
        is_resumed = call_id in self._earlier and (
            not event.step or self._calls.states.get(inner_id) == "background"
        )
        if not (is_resumed or inner_id in self._approved):
            return
        if isinstance(event, ours.ToolStarted | ours.ToolFinished):
            yield from self._progress(inner_id, event)
        elif isinstance(event, ours.ToolBackgrounded):
            self._note_background(inner_id)

    def _cut_off(self, moment: Moment) -> Iterator[Json]:
        for result in self._calls.cut_off_by(moment):
            yield from self._result(*result)

    def _pause(self, pending: Sequence[PendingCall]) -> Iterator[Json]:
        new = [call for call in pending if call.id not in self._earlier]
        for call in pending:
            if call.kind == "approval" and self._earlier.get(call.id, call).kind != "approval":
                yield approval_request(call.id)
        in_step = {part.get("toolCallId") for part in self._step}
        # One that paused in the background stays in the step that made it.
        new = [call for call in new if call.id in in_step or call.id not in self._calls.views]
        if not self._can_redo_step:  # as when a sub-agent went on, and has paused again
            unseen = [call for call in new if call.id not in self._calls.views]
            parts = [{"type": "step-start"}, *with_pending((), unseen)] if unseen else []
        elif {"type": "step-start"} in (parts := with_pending(self._step, new)):
            yield {"type": "reset-step"}
        else:
            parts = list(map(pending_part, new))
        for part in parts:
            yield from chunks_of(part)

    def _finish(self, end: ours.TurnFinished) -> Iterator[Json]:
        yield from self._close_prose()
        if self._awaits_sources:
            yield from self._cite(end.citations)
        yield from self._pause(end.pending) if end.pending else self._cut_off("turn_end")
        yield from self._close_step()
        metadata = metadata_of(end, self._finish_reason) | {"usage": usage_of(end.usage)}
        yield {"type": "message-metadata", "messageMetadata": metadata | caveat_of(end.usage)}
        if end.status == "failed":
            yield {"type": "error", "errorText": failure_of(end.error)["message"]}
        elif end.status == "stopped":
            yield {"type": "abort"}
        else:
            why = "tool-calls" if end.pending else _FINISH_REASONS.get(self._finish_reason, "stop")
            yield {"type": "finish", "finishReason": why}
