"""A turn's events as the chunks of one assistant message. No I/O."""

from collections.abc import Hashable, Iterator, Sequence

from ..._values import events as ours
from ..._values.history import interrupted
from ..._values.messages import Content, TextPart, ToolCall, parse_arguments, text_of
from ..._values.pausing import PendingCall, nested_id
from .._frames import frame
from .._http import Json
from .._shapes import failure_of, usage_of
from .parts import (
    approval_request,
    approval_response,
    call_part,
    chunks_of,
    content_parts,
    input_chunk,
    metadata_of,
    pending_part,
    result_chunks,
    result_fields,
    with_pending,
)
from .sharing import SharedOpening, SharedText

DONE = b"data: [DONE]\n\n"
_NOT_RUN = (TextPart("This call was not run."),)
_FINISH_REASONS = {"length": "length", "refusal": "content-filter"}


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

    def __init__(self, turn_key: Hashable, opening: SharedOpening) -> None:
        self._turn_key = turn_key
        self._opening = opening
        self._step: list[Json] = []  # the parts since the last start-step
        self._can_redo_step = False  # whether _step has them all
        self._is_step_open = False
        self._prose: Json | None = None  # the text or reasoning part that is growing
        self._arguments: dict[str, SharedText] = {}  # of the calls that are being written
        self._open_calls: dict[str, Json] = {}  # those that have no result
        self._started: set[str] = set()
        self._earlier: dict[str, PendingCall] = {}
        self._finish_reason = "stop"

    def expect(self, pending: Sequence[PendingCall]) -> None:
        """Go on with a message that paused for these calls."""
        self._earlier = {call.id: call for call in pending}
        self._open_calls = {call.id: pending_part(call) for call in pending}

    def begin(self) -> bytes:
        return self._opening.data

    def feed(self, event: ours.Event) -> bytes:
        data = b"".join(map(frame, self._translate(event)))
        return data + DONE if isinstance(event, ours.TurnFinished) else data

    def _translate(self, event: ours.Event) -> Iterator[Json]:
        match event:
            case ours.TextDelta(text=text) if text:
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
                yield from self._abandon_calls()
                yield from self._close_step()
                self._step, self._can_redo_step, self._is_step_open = [], True, True
                yield {"type": "start-step"}
            case ours.StepFinished():
                self._finish_reason = event.finish_reason
            case ours.Retrying():
                yield from self._void_attempt()
                why = {"attempt": event.attempt, "delay": event.delay, "code": event.error.code}
                yield _data("agentloop.retrying", why)
            case ours.ToolStarted() | ours.ToolFinished():
                if event.step:
                    yield from self._announce(event.call_id, event.name, event.seq)
                yield from self._progress(event.call_id, event)
            case ours.SubagentEvent():
                yield from self._subagent(event.call_id, event.event, is_resumed=not event.step)
            case ours.CustomEvent():
                yield _data(event.name, event.value) | {"id": event.call_id}
            case ours.HandedOff():
                yield _data("agentloop.handed_off", {"agent": event.agent})
            case ours.MediaLeftOut():
                what = {"mediaType": event.media_type, "reason": event.reason, "name": event.name}
                yield _data("agentloop.media_left_out", what)
            case ours.Steered():
                said = {"id": f"steer-{event.seq}", "parts": content_parts(event.content)}
                self._step.append({"type": "steering-message", **said})
                yield self._step[-1]
            case ours.TurnFinished():
                yield from self._finish(event)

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
        self._step = [part for part in self._step if part["type"] == "steering-message"]
        self._prose, self._arguments, self._open_calls = None, {}, {}
        yield {"type": "reset-step"}
        yield from self._step

    def _announce(self, call_id: str, name: str, seq: int) -> Iterator[Json]:
        yield from self._close_prose()
        if call_id not in self._open_calls:
            self._open_calls[call_id] = part = call_part(call_id, name, {})
            self._step.append(part)
            self._arguments[call_id] = SharedText((self._turn_key, seq))
            yield {"type": "tool-input-start", "toolCallId": call_id, "toolName": name}

    def _close_input(self, call_id: str, arguments: object = None) -> Iterator[Json]:
        if (text := self._arguments.pop(call_id, None)) is not None:
            part = self._open_calls[call_id]
            part["input"] = arguments or parse_arguments(str(text)) or {}
            yield input_chunk(part)

    def _progress(
        self, call_id: str, event: ours.ToolStarted | ours.ToolFinished
    ) -> Iterator[Json]:
        if call_id not in self._open_calls:  # it is in the message before this turn's prompt
            return
        if isinstance(event, ours.ToolFinished):
            if event.status == "not_run" and "approval" in self._open_calls[call_id]:
                yield approval_request(call_id)  # takes back the approval that its start implied
            yield from self._result(call_id, event.status, event.content)
            return
        self._started.add(call_id)
        yield from self._close_input(call_id, event.arguments)
        if "approval" in self._open_calls[call_id]:
            yield approval_response(call_id, approved=True)

    def _result(self, call_id: str, status: str, content: Sequence[Content]) -> Iterator[Json]:
        yield from self._close_input(call_id)
        part, fields = self._open_calls.pop(call_id), result_fields(call_id, status, content)
        self._started.discard(call_id)
        self._earlier.pop(call_id, None)
        if "approval" in fields and "approval" not in part:  # only what was asked can be denied
            fields = {"state": "output-error", "errorText": text_of(content)}
        part |= fields
        if not self._open_calls:  # results can be large, and each stalled follower would keep them
            self._step, self._can_redo_step = [], False
        yield from result_chunks(call_id, fields)

    def _subagent(self, call_id: str, event: ours.Event, *, is_resumed: bool) -> Iterator[Json]:
        """Of a sub-agent's work, the client sees only the calls for which it paused: its step 0."""
        if is_resumed and not event.step:
            if isinstance(event, ours.ToolStarted | ours.ToolFinished):
                yield from self._progress(nested_id(call_id, event.call_id), event)
            elif isinstance(event, ours.SubagentEvent):
                inner_id = nested_id(call_id, event.call_id)
                yield from self._subagent(inner_id, event.event, is_resumed=True)

    def _abandon_calls(self) -> Iterator[Json]:
        """A stop, a failure or a crash cut these off. With no result they would look pending."""
        for call_id in list(self._open_calls):
            if call_id in self._started:
                content = interrupted(ToolCall(call_id, "")).content
                yield from self._result(call_id, "interrupted", content)
            else:
                yield from self._result(call_id, "not_run", _NOT_RUN)

    def _pause(self, pending: Sequence[PendingCall]) -> Iterator[Json]:
        new = [call for call in pending if call.id not in self._earlier]
        for call in pending:
            if call.kind == "approval" and self._earlier.get(call.id, call).kind != "approval":
                yield approval_request(call.id)
        if not self._can_redo_step:  # as when a sub-agent went on, and has paused again
            unseen = [call for call in new if call.id not in self._open_calls]
            parts = [{"type": "step-start"}, *with_pending((), unseen)] if unseen else []
        elif {"type": "step-start"} in (parts := with_pending(self._step, new)):
            yield {"type": "reset-step"}
        else:
            parts = list(map(pending_part, new))
        for part in parts:
            yield from chunks_of(part)

    def _finish(self, end: ours.TurnFinished) -> Iterator[Json]:
        yield from self._close_prose()
        yield from self._pause(end.pending) if end.pending else self._abandon_calls()
        yield from self._close_step()
        metadata = metadata_of(end, self._finish_reason) | {"usage": usage_of(end.usage)}
        yield {"type": "message-metadata", "messageMetadata": metadata}
        if end.status == "failed":
            yield {"type": "error", "errorText": failure_of(end.error)["message"]}
        elif end.status == "stopped":
            yield {"type": "abort"}
        else:
            why = "tool-calls" if end.pending else _FINISH_REASONS.get(self._finish_reason, "stop")
            yield {"type": "finish", "finishReason": why}
