"""`agentloop show`: a turn's journal, drawn as a timeline of its steps and calls."""

import argparse
import shutil
import sys
import time
import unicodedata
from collections.abc import Iterator

import attrs
import trio

from .._values.errors import GuardError, StoreError
from .._values.events import (
    Event,
    HandedOff,
    HostedToolCalled,
    Retrying,
    StepFinished,
    StepStarted,
    SubagentEvent,
    ToolBackgrounded,
    ToolFinished,
    ToolStarted,
    TurnFinished,
)
from ..store import TurnRecord, open_store
from ._narration import as_json, dollars, if_estimated, path_of, sources_in
from ._terminal import printable

_GLYPHS = ("░", "█", "·", "…")  # a step, a call, neither, a cut label
_ASCII_GLYPHS = ("=", "#", ".", "~")
_MIN_BAR = 8


@attrs.define
class Span:
    """A step or a call. `status` is empty until it ends."""

    label: str
    start: float
    end: float
    is_call: bool = False
    is_background: bool = False
    status: str = ""
    retries: int = 0
    handed_to: str = ""
    footnotes: list[str] = attrs.Factory(list)  # a hosted call has no known length to draw
    children: list["Span"] = attrs.Factory(list)


def walk(spans: list[Span], depth: int = 0) -> Iterator[tuple[int, Span]]:
    for span in spans:
        yield depth, span
        yield from walk(span.children, depth + 1)


def close(spans: list[Span], time: float, status: str) -> None:
    """End those that are still open, and whatever is open inside them, but for the background."""
    for span in spans:
        if not (span.status or span.is_background):
            span.end, span.status = time, status
            close(span.children, time, status)


def close_all(spans: list[Span], time: float, status: str) -> None:
    for _, span in walk(spans):
        if not span.status:
            span.end, span.status = time, status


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
            case HostedToolCalled() if self._step:
                self._step.footnotes.append(f"{event.name} {as_json(event.arguments)}")
            case StepFinished() if self._step:
                self._step.footnotes += [f"cites {x}" for x in sources_in(event.citations).values()]
                close(self._step.children, self.last_time, "interrupted")
                is_usual = event.finish_reason in ("stop", "tool_calls")
                close([self._step], time, "ok" if is_usual else event.finish_reason)
            case ToolStarted():
                if earlier := self._calls.get(event.call_id):
                    close_all([earlier], self.last_time, "interrupted")
                call = self._calls[event.call_id] = Span(event.name, time, time, is_call=True)
                # A call that was approved runs before the turn's first step.
                (self._step.children if self._step else self.spans).append(call)
            case ToolBackgrounded() if event.call_id in self._calls:
                self._calls[event.call_id].is_background = True
            case ToolFinished() if event.call_id in self._calls:
                call = self._calls.pop(event.call_id)
                if not call.is_background:
                    self._last_finished = call
                elif event.status == "interrupted":  # after a crash, this comes only on recovery
                    time = self.last_time
                close_all(call.children, time, "interrupted")
                call.end, call.status = time, event.status  # even if a turn inside it paused
            case HandedOff() if self._last_finished:
                self._last_finished.handed_to = event.agent
            case SubagentEvent() if event.call_id in self._calls:
                self._add_from_subagent(self._calls[event.call_id], event.event, time)
            case TurnFinished():
                if self._step:
                    close(self._step.children, time, "interrupted")
                    close([self._step], time, event.status)
                close_all(self.spans, time, "interrupted")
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


def run(options: argparse.Namespace) -> int:
    record, timeline = trio.run(_read_turn, options.store, options.turn)
    end = (
        time.time()
        if record.status in ("queued", "running")
        else record.finished_at or timeline.last_time
    )
    end = max(end, record.started_at, timeline.last_time)
    if record.status == "running":
        close_all(timeline.spans, end, "running")
    else:  # nothing runs while a turn waits for its next worker
        close_all(timeline.spans, timeline.last_time, "interrupted")
    width = max(shutil.get_terminal_size().columns, 2)
    lines = [*_summary(record, end), "", *_chart(timeline.spans, record.started_at, end, width)]
    for line in lines:
        print("\n".join(_chop(printable(line), width)))
    for depth, span in walk(timeline.spans):
        for footnote in span.footnotes:  # not chopped, so that an address can be copied
            print(printable(f"{'  ' * depth}{span.label}: {footnote}"))
    sys.stdout.flush()
    return 0


async def _read_turn(url: str, turn_id: str) -> tuple[TurnRecord, Timeline]:
    async with open_store(url, create=False) as store:
        record = await store.get_turn(turn_id)
        if record is None:
            raise StoreError(
                f"The store has no turn {turn_id!r}.",
                code="unknown_turn",
                next_action="Take its id from the second column of agentloop history CONVERSATION.",
            )
        timeline, seq = Timeline(), 0
        # No further than the record, so that the chart of a live turn agrees with its status.
        while seq < record.last_seq and (page := await store.read_events(turn_id, after=seq)):
            for stored in page[: record.last_seq - seq]:
                timeline.add(stored.event, stored.time)
            seq = page[-1].event.seq
    return record, timeline


def _summary(record: TurnRecord, end: float) -> Iterator[str]:
    yield f"turn {record.id} of conversation {record.conversation_id}"
    began = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(record.started_at))
    yield f"{record.status}, {_duration(end - record.started_at)} from {began}"
    if record.status == "queued":
        yield "It waits for a Temporal worker."
    if outcome := record.outcome:
        usage, mark = outcome.usage, if_estimated(outcome.usage)
        yield f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out{mark}"
        if usage.cost is not None:
            yield f"cost: {dollars(usage.cost)}{mark}"
        if outcome.stop_reason:
            yield f"reason: {outcome.stop_reason}"
        if outcome.error and outcome.error.code == GuardError.code:
            yield f"refused: {outcome.error.message}"
        elif outcome.error:
            yield f"error: {outcome.error.message} {outcome.error.next_action}".strip()
        for call in outcome.pending:
            yield f"pending: {path_of(call, outcome.pending)} ({call.kind})"


def _chart(spans: list[Span], start: float, end: float, width: int) -> Iterator[str]:
    rows = [("  " * depth + printable(span.label), span) for depth, span in walk(spans)]
    if not rows:
        yield "No step has begun."
        return
    step, call, idle, cut = _glyphs()
    time_width = max(len(_duration(span.end - span.start)) for _, span in rows)
    room = width - time_width - max(len(_note(span)) for _, span in rows) - 3
    label_width = min(max(_cells(label) for label, _ in rows), max(room // 2, _MIN_BAR))
    cells = max(room - label_width, _MIN_BAR)
    scale = cells / max(end - start, 1e-6)
    total = _duration(end - start)
    yield f"{'':{label_width}} 0{total:>{cells - 1}}"
    for label, span in rows:
        if _cells(label) > label_width:
            label = _chop(label, label_width - 1)[0] + cut
        # Both ends round alike, so that calls in a row do not seem to overlap.
        first = min(max(round((span.start - start) * scale), 0), cells - 1)
        last = min(max(round((span.end - start) * scale), first + 1), cells)
        bar = idle * first + (call if span.is_call else step) * (last - first)
        took = _duration(span.end - span.start).rjust(time_width)
        label += " " * (label_width - _cells(label))
        yield f"{label} {bar.ljust(cells, idle)} {took} {_note(span)}".rstrip()


def _cells(text: str) -> int:
    """Its width on a terminal."""
    drawn = (each for each in text if unicodedata.category(each) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(each) in ("W", "F") else 1 for each in drawn)


def _chop(text: str, width: int) -> list[str]:
    lines, used = [""], 0
    for each in text:
        if (used := used + _cells(each)) > width:
            lines.append("")
            used = _cells(each)
        lines[-1] += each
    return lines


def _note(span: Span) -> str:
    notes = ["background"] if span.is_background else []
    if span.status != "ok":
        notes.append(span.status)
    if span.handed_to:
        notes.append(f"to {span.handed_to}")
    if span.retries:
        notes.append("1 retry" if span.retries == 1 else f"{span.retries} retries")
    return ", ".join(notes)


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min"


def _glyphs() -> tuple[str, ...]:
    try:
        "".join(_GLYPHS).encode(sys.stdout.encoding or "ascii")
    except UnicodeEncodeError:
        return _ASCII_GLYPHS
    return _GLYPHS
