"""A turn's journal, folded into a tree of steps and calls with their times."""

from collections.abc import Iterator

import attrs

from .._values.events import (
    Event,
    HandedOff,
    Retrying,
    StepFinished,
    StepStarted,
    SubagentEvent,
    ToolFinished,
    ToolStarted,
    TurnFinished,
)


@attrs.define
class Span:
    """A step or a call. `status` is empty until it ends."""

    label: str
    start: float
    end: float
    is_call: bool = False
    status: str = ""
    retries: int = 0
    handed_to: str = ""
    children: list["Span"] = attrs.Factory(list)


def walk(spans: list[Span], depth: int = 0) -> Iterator[tuple[int, Span]]:
    for span in spans:
        yield depth, span
        yield from walk(span.children, depth + 1)


def close(spans: list[Span], time: float, status: str) -> None:
    """End those that are still open, and whatever is open inside them."""
    for span in spans:
        if not span.status:
            span.end, span.status = time, status
            close(span.children, time, status)


class Timeline:
    """Keeps one span for each step and call, and none of the events."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.last_time = 0.0
        self._step: Span | None = None
        self._last_finished: Span | None = None
        self._calls: dict[str, Span] = {}
        self._subagents: dict[str, Timeline] = {}

    def add(self, event: Event, time: float) -> None:
        # What a crash left open was last known to be alive at `last_time`.
        match event:
            case StepStarted():
                close(self.spans, self.last_time, "interrupted")
                self._step = Span(f"step {event.step}", time, time)
                self.spans.append(self._step)
            case Retrying() if self._step:
                self._step.retries += 1
            case StepFinished() if self._step:
                close(self._step.children, self.last_time, "interrupted")
                is_usual = event.finish_reason in ("stop", "tool_calls")
                close([self._step], time, "ok" if is_usual else event.finish_reason)
            case ToolStarted():
                if earlier := self._calls.get(event.call_id):
                    close([earlier], self.last_time, "interrupted")
                call = self._calls[event.call_id] = Span(event.name, time, time, is_call=True)
                # A call that was approved runs before the turn's first step.
                (self._step.children if self._step else self.spans).append(call)
            case ToolFinished() if event.call_id in self._calls:
                call = self._last_finished = self._calls.pop(event.call_id)
                close(call.children, time, "interrupted")
                call.end, call.status = time, event.status  # even if a turn inside it paused
            case HandedOff() if self._last_finished:
                self._last_finished.handed_to = event.agent
            case SubagentEvent() if event.call_id in self._calls:
                self._add_from_subagent(self._calls[event.call_id], event.event, time)
            case TurnFinished():
                if self._step:
                    close(self._step.children, time, "interrupted")
                    close([self._step], time, event.status)
                close(self.spans, time, "interrupted")
        self.last_time = time

    def _add_from_subagent(self, call: Span, event: Event, time: float) -> None:
        # One call may run several turns at once, so each has a timeline of its own.
        if event.turn_id not in self._subagents:
            self._subagents[event.turn_id] = Timeline()
        child = self._subagents[event.turn_id]
        known = len(child.spans)
        child.add(event, time)
        call.children += child.spans[known:]
        if isinstance(event, TurnFinished) and event.status == "paused":
            call.end, call.status = time, "paused"
