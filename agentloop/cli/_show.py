"""`agentloop show`: a timeline of one turn's steps and calls."""

import argparse
import shutil
import sys
import time
from collections.abc import Iterator

import trio
from rich.cells import cell_len, chop_cells, set_cell_size

from .._values.errors import GuardError, StoreError
from ..store import TurnRecord, open_store
from ._narration import dollars, if_estimated, path_of
from ._show_spans import Span, Timeline, close, walk
from ._text import printable

_GLYPHS = ("░", "█", "·", "…")  # a step, a call, neither, a cut label
_ASCII_GLYPHS = ("=", "#", ".", "~")
_MIN_BAR = 8


def run(options: argparse.Namespace) -> int:
    record, timeline = trio.run(_read_turn, options.store, options.turn)
    end = (
        time.time()
        if record.status in ("queued", "running")
        else record.finished_at or timeline.last_time
    )
    end = max(end, record.started_at, timeline.last_time)
    if record.status == "running":
        close(timeline.spans, end, "running")
    else:  # nothing runs while a turn waits for its next worker
        close(timeline.spans, timeline.last_time, "interrupted")
    width = max(shutil.get_terminal_size().columns, 2)
    lines = [*_summary(record, end), "", *_chart(timeline.spans, record.started_at, end, width)]
    for line in lines:
        print("\n".join(chop_cells(printable(line), width)))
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
    label_width = min(max(cell_len(label) for label, _ in rows), max(room // 2, _MIN_BAR))
    cells = max(room - label_width, _MIN_BAR)
    scale = cells / max(end - start, 1e-6)
    total = _duration(end - start)
    yield f"{'':{label_width}} 0{total:>{cells - 1}}"
    for label, span in rows:
        if cell_len(label) > label_width:
            label = set_cell_size(label, label_width - 1) + cut
        # Both ends round alike, so that calls in a row do not seem to overlap.
        first = min(max(round((span.start - start) * scale), 0), cells - 1)
        last = min(max(round((span.end - start) * scale), first + 1), cells)
        bar = idle * first + (call if span.is_call else step) * (last - first)
        took = _duration(span.end - span.start).rjust(time_width)
        label = set_cell_size(label, label_width)
        yield f"{label} {bar.ljust(cells, idle)} {took} {_note(span)}".rstrip()


def _note(span: Span) -> str:
    notes = [] if span.status == "ok" else [span.status]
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
