"""A turn's events as AG-UI events. No I/O, and the same journal always gives the same stream."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any

from ..._threads.calls import Moment, OpenCalls, is_within
from ..._threads.errors import failure_of
from ..._threads.records import Json, as_shown, result_id
from ..._values import events as ours
from ..._values import json
from ..._values.history import was_denied
from ..._values.messages import Citation, Content, ImagePart, TextPart, text_of
from ..._values.pausing import nested_id
from ..._wire.media import as_base64
from .._pages import caveat_of, client_calls_of, flaw_of, interrupts_of, usage_of

_OfCall = (
    ours.ToolStarted
    | ours.ToolBackgrounded
    | ours.CustomEvent
    | ours.ToolFinished
    | ours.SubagentEvent
)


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


def citations_of(citations: Sequence[Citation]) -> list[Json]:
    return [{"url": x.url, "title": x.title, "start": x.start, "end": x.end} for x in citations]


def snapshot_of(state: object) -> Json:
    return {"type": "STATE_SNAPSHOT", "snapshot": state}


def _custom(name: str, /, **value: object) -> Json:
    return {"type": "CUSTOM", "name": f"agentloop.{name}", "value": value}


class Translator:
    """Follows one turn, or one sub-agent's, and closes whatever it opens.

    A paused sub-agent's calls are shown as the top turn's own, under their ids in its `pending`.
    When the sub-agent goes on, they are its step 0, and their results go to those ids.

    Args:
        branch: What goes before the ids of the top turn's calls.
        resumed_in: For such a sub-agent, the id under which the client knows the call that runs it.
    """

    def __init__(
        self,
        turn_id: str,
        branch: str = "",
        *,
        is_subagent: bool = False,
        resumed_in: str | None = None,
    ) -> None:
        self._turn_id = turn_id
        self._is_subagent = is_subagent
        self._resumed_in = resumed_in
        # A sub-agent's model may pick the same call ids as its parent's.
        self._call_prefix = f"{turn_id}-" if is_subagent else branch
        self._message_id = f"{turn_id}-0"
        self._message_ids: list[str] = []  # of this attempt, as are the calls
        self._call_ids: dict[str, None] = {}
        self._being_written: list[str] = []
        self._open_reasoning: str | None = None
        self._is_text_open = False
        self._awaits_sources = False  # whether this attempt has text, and its step has not finished
        self._calls = OpenCalls[str]("Not run: the reply that made this call was cut short.")
        self._children: dict[str, tuple[str, Translator]] = {}  # each with the call that runs it
        self._earlier: set[str] = set()  # the calls of step 0, which may go on in the background
        self.newly_pending: set[str] = set()  # pending calls that no earlier run has shown
        self.shown_by_top: set[str] = set()  # calls whose results belong to no sub-agent

    def translate(self, event: ours.Event) -> Iterator[Json]:
        match event:
            case ours.TextDelta(text=text) if text:
                yield from self._text(text)
            case ours.ReasoningDelta(text=text) if text:
                yield from self._reasoning(text, event.seq)
            case ours.ToolCallDelta():
                yield from self._call(event.call_id, event.name, event.text)
            case ours.HostedToolCalled():  # not as a tool call, which a client would want to run
                call = {"name": event.name, "arguments": event.arguments}
                yield _custom("hosted_tool_called", messageId=self._message_id, **call)
            case ours.StepStarted():
                yield from self.close_step("next_step")
                self._begin_reply(event.seq)
            case ours.StepFinished():  # Its calls stay known: a pause lists them again.
                yield from self.close_step("step_end")
                yield from self._cite(event.citations)
                if flaw := flaw_of(event.finish_reason):
                    yield _custom("cut_off", messageId=self._message_id, **flaw)
            case ours.Retrying():
                yield from self._close_reply()
                void_ids = [result_id(call_id) for call_id in self._calls.lost_by("retry")]
                yield from starmap(self._result, self._calls.cut_off_by("retry"))
                yield _custom(
                    "retrying",
                    messageIds=[self._message_id, *self._message_ids, *void_ids],
                    toolCallIds=list(self._call_ids),
                    attempt=event.attempt,
                    delay=event.delay,
                    code=event.error.code,
                )
                self._begin_reply(event.seq)
            case ours.ToolStarted():
                if event.step:  # the calls of step 0 were shown by an earlier run
                    self._earlier.discard(event.call_id)
                    yield from self._announce(event.call_id, event.name, event.arguments)
                else:
                    self._earlier.add(event.call_id)
                yield from self._close_reply()
                call_id = self._id_of(event)
                self._calls.open(call_id, event.name, "running")
                if self._resumed_in and not event.step:
                    self.shown_by_top.add(call_id)
                yield _custom(
                    "tool_started", toolCallId=call_id, name=event.name, arguments=event.arguments
                )
            case ours.ToolBackgrounded():
                self._calls.open(call_id := self._id_of(event), event.name, "background")
                yield _custom("tool_backgrounded", toolCallId=call_id)
            case ours.CustomEvent(name="agentloop.state"):
                yield snapshot_of(event.value)
            case ours.CustomEvent(name=name, value=value):
                metadata = {"toolCallId": self._id_of(event)}
                yield {"type": "CUSTOM", "name": name, "value": value, "metadata": metadata}
            case ours.ToolFinished():
                yield self._result(self._id_of(event), event.status, event.content)
            case ours.HandedOff():
                yield _custom("handed_off", agent=event.agent)
            case ours.Steered(source="steer"):
                yield _custom("steered", content=content_of(event.content))
            case ours.MediaLeftOut():
                yield _custom(
                    "media_left_out",
                    mediaType=event.media_type,
                    reason=event.reason,
                    name=event.name,
                    toolCallId=event.call_id and self._call_prefix + event.call_id,
                )
            case ours.SubagentEvent():
                yield from self._subagent(event)
            case ours.TurnFinished():
                yield from self._finish(event)

    def _is_earlier(self, event: _OfCall) -> bool:
        return not event.step or event.call_id in self._earlier

    def _id_of(self, event: _OfCall) -> str:
        if self._resumed_in and self._is_earlier(event):
            return nested_id(self._resumed_in, event.call_id)
        return self._call_prefix + event.call_id

    def _finish(self, end: ours.TurnFinished) -> Iterator[Json]:
        if end.step:
            self.newly_pending |= {
                call.id
                for call in end.pending
                if not any(is_within(call.id, x) for x in self._earlier)
            }
        for call in end.pending:
            is_open = self._call_prefix + call.id in self._calls.views
            if call.id in self.newly_pending and not (self._is_subagent or is_open):
                yield from self._announce(call.id, call.name, call.arguments)
        if end.status == "paused":
            self._calls.close(*self._calls.having("paused", "background", "shown"))
        yield from self.close_step("turn_end")
        if self._awaits_sources:
            yield from self._cite(end.citations)

    def _cite(self, citations: Sequence[Citation]) -> Iterator[Json]:
        self._awaits_sources = False
        if cited := citations_of(citations):
            yield _custom("citations", messageId=self._message_id, citations=cited)

    def _begin_reply(self, seq: int) -> None:
        self._awaits_sources = False
        self._message_id = f"{self._turn_id}-{seq}"
        self._message_ids, self._call_ids = [], {}

    def _text(self, text: str) -> Iterator[Json]:
        yield from self._close_reasoning()
        if not self._is_text_open:
            self._is_text_open = self._awaits_sources = True
            yield {"type": "TEXT_MESSAGE_START", "messageId": self._message_id, "role": "assistant"}
        yield {"type": "TEXT_MESSAGE_CONTENT", "messageId": self._message_id, "delta": text}

    def _reasoning(self, text: str, seq: int) -> Iterator[Json]:
        if self._open_reasoning is None:
            self._open_reasoning = opened = f"{self._turn_id}-{seq}"
            self._message_ids.append(opened)
            yield {"type": "REASONING_START", "messageId": opened}
            yield {"type": "REASONING_MESSAGE_START", "messageId": opened, "role": "reasoning"}
        yield {
            "type": "REASONING_MESSAGE_CONTENT",
            "messageId": self._open_reasoning,
            "delta": text,
        }

    def _call(self, call_id: str, name: str, text: str) -> Iterator[Json]:
        call_id = self._call_prefix + call_id
        yield from self._close_reasoning()
        if call_id not in self._call_ids:
            self._call_ids[call_id] = None
            self._calls.open(call_id, name)
            self._being_written.append(call_id)
            yield {
                "type": "TOOL_CALL_START",
                "toolCallId": call_id,
                "toolCallName": name,
                "parentMessageId": self._message_id,
            }
        if text:
            yield {"type": "TOOL_CALL_ARGS", "toolCallId": call_id, "delta": text}

    def _announce(self, call_id: str, name: str, arguments: Mapping[str, Any]) -> Iterator[Json]:
        """Show a call that came with no deltas."""
        if self._call_prefix + call_id not in self._call_ids:
            yield from self._call(call_id, name, json.dumps(arguments).decode())

    def _result(self, call_id: str, status: str, content: Sequence[Content]) -> Json:
        self._calls.close(call_id)
        result = result_of(call_id, status, content)
        return {"type": "TOOL_CALL_RESULT", "messageId": result_id(call_id), **result}

    def _subagent(self, outer: ours.SubagentEvent) -> Iterator[Json]:
        call_id, event, run_id = self._id_of(outer), outer.event, outer.event.turn_id
        if run_id not in self._children:
            resumed_in = call_id if self._is_earlier(outer) else None
            child = Translator(run_id, is_subagent=True, resumed_in=resumed_in)
            child.shown_by_top = self.shown_by_top
            self._children[run_id] = call_id, child
            yield {
                "type": "SUBAGENT_STARTED",
                "subagentRunId": run_id,
                "name": self._calls.views.get(call_id, "subagent"),
                "parentToolCallId": call_id,
            }
        _, child = self._children[run_id]
        yield from self._attributed(run_id, child.translate(event))
        if isinstance(event, ours.TurnFinished):
            state = self._calls.states.get(call_id)
            if event.status == "paused" and state in ("running", "background"):
                self._calls.states[call_id] = "paused" if state == "running" else state
                self.newly_pending |= {nested_id(outer.call_id, x) for x in child.newly_pending}
            yield from self._close_child(run_id, event)

    def _close_child(self, run_id: str, end: ours.TurnFinished | None) -> Iterator[Json]:
        _, child = self._children.pop(run_id)
        yield from self._attributed(run_id, child.close_step("turn_end"))
        if end and end.status == "completed":
            yield {"type": "SUBAGENT_FINISHED", "subagentRunId": run_id}
        elif end and end.status == "paused":
            outcome = {"type": "suspended"}
            yield {"type": "SUBAGENT_FINISHED", "subagentRunId": run_id, "outcome": outcome}
        else:
            stopped = {"code": "stopped", "message": "The sub-agent was stopped."}
            why = failure_of(end.error) if end and end.error else stopped
            yield {"type": "SUBAGENT_ERROR", "subagentRunId": run_id, **why}

    def _close_reasoning(self) -> Iterator[Json]:
        if self._open_reasoning is not None:
            yield {"type": "REASONING_MESSAGE_END", "messageId": self._open_reasoning}
            yield {"type": "REASONING_END", "messageId": self._open_reasoning}
            self._open_reasoning = None

    def _close_reply(self) -> Iterator[Json]:
        yield from self._close_reasoning()
        if self._is_text_open:
            yield {"type": "TEXT_MESSAGE_END", "messageId": self._message_id}
        for call_id in self._being_written:
            yield {"type": "TOOL_CALL_END", "toolCallId": call_id}
        self._is_text_open, self._being_written = False, []

    def close_step(self, moment: Moment) -> Iterator[Json]:
        yield from self._close_reply()
        for run_id, (call_id, _) in list(self._children.items()):
            if moment == "turn_end" or not self._calls.is_in_background(call_id):
                yield from self._close_child(run_id, None)
        yield from starmap(self._result, self._calls.cut_off_by(moment))

    def _attributed(self, run_id: str, events: Iterator[Json]) -> Iterator[Json]:
        for event in events:
            if event["type"] == "SUBAGENT_STARTED":
                event.setdefault("parentSubagentRunId", run_id)
            if event.get("toolCallId") not in self.shown_by_top:
                event.setdefault("subagentRunId", run_id)
            yield event


def last_event(end: ours.TurnFinished, run: Json, branch: str) -> Json:
    usage: Json = {"usage": [usage_of(end.usage)]}
    if caveat := caveat_of(end.usage):
        usage["metadata"] = caveat
    pending = as_shown(end.pending, branch)
    if end.status == "failed":
        return {"type": "RUN_ERROR", **failure_of(end.error), **usage}
    outcome: Json = {"type": "cancelled" if end.status == "stopped" else "success"}
    if interrupts := interrupts_of(pending):
        outcome = {"type": "interrupt", "interrupts": interrupts}
    elif calls := client_calls_of(pending):
        outcome["pendingToolCallIds"] = calls
    return {"type": "RUN_FINISHED", **run, "outcome": outcome, **usage}
