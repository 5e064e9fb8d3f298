"""Writing what has happened in a turn, for as long as its owner still owns it."""

from collections.abc import Iterator, Sequence

import attrs

from .._values import json
from .._values.errors import StoreError
from .._values.events import TurnFinished
from .._values.messages import Message
from .._values.progress import Progress, StopRequest
from .._values.serial import dump_event, dump_messages
from . import _edits
from ._database import Connection
from ._reads import stop_request_of

_ROW_CHARACTERS = 64 * 2**10


@attrs.frozen(kw_only=True)
class Entry:
    """What one turn has to add to the store.

    Attributes:
        lines: Its events up to `last_seq` that may not be stored yet.
        messages: By position. `None` leaves a gap there.
        settled: How many messages will not change again.
        cut_after: The stored messages after this position are deleted first.
        confirms: Its edit has passed the guards, so what that cut can go for good.
        lease: Seconds from now that the owner is to be taken for alive. 0 lets the turn go.
        stop: Set once it has been asked to stop, so that a next owner stops too.
    """

    turn_id: str
    conversation_id: str
    owner: str
    lease: float
    last_seq: int
    lines: Sequence[str]
    messages: dict[int, Message | None]
    progress: Progress
    settled: int = 0
    cut_after: int | None = None
    confirms: bool = False
    stop: StopRequest | None = None
    outcome: TurnFinished | None = None


def event_line(time: float, dumped: str) -> str:
    return f"{time:.3f} {dumped}"


def storable(reason: str) -> str:
    return "".join(filter(str.isprintable, reason))


def taken_over(turn_id: str) -> StoreError:
    return StoreError(
        f"Turn {turn_id!r} was taken over while this process was silent.",
        code="turn_taken_over",
        next_action="Follow the turn for its outcome. If this process stalls for long, "
        "raise open_store(lease=...).",
    )


def record(db: Connection, entries: Sequence[Entry]) -> list[StopRequest | StoreError | None]:
    """Write the entries whose owners still own their turns, in a fixed number of statements.

    Gives for each the stop that is asked for, if any, or why it was refused.
    """
    rows = db.execute(
        "SELECT id, owner, last_seq, finished_at, stop_request, stops_now FROM agentloop_turns"
        f" WHERE id IN ({', '.join('?' * len(entries))}) ORDER BY id{db.for_update}",
        [entry.turn_id for entry in entries],
    )
    found = {(row[0], row[1]): row[2:] for row in rows}
    due: list[tuple[Entry, int]] = []
    outcomes: list[StopRequest | StoreError | None] = []
    for entry in entries:
        if (row := found.get((entry.turn_id, entry.owner))) is None:
            outcomes.append(taken_over(entry.turn_id))
            continue
        stored_seq, finished_at, *stop = row
        if finished_at is None:  # or this is a repeat, after a commit whose answer was lost
            due.append((entry, stored_seq))
        outcomes.append(stop_request_of(*stop))
    write(db, *due)
    return outcomes


def write(db: Connection, *due: tuple[Entry, int]) -> None:
    """Each entry comes with the `seq` up to which its turn's events are stored already."""
    now = db.now()
    turns, gaps, messages, events = [], [], [], []
    for entry, stored_seq in due:
        outcome, stop, ids = entry.outcome, entry.stop, (entry.conversation_id, entry.turn_id)
        progress, changed = entry.progress, entry.messages
        if entry.confirms:
            _edits.confirm(db, *ids)
        if outcome and progress.can_undo:
            length = min(progress.length, _edits.undo(db, *ids))
            progress, changed = attrs.evolve(progress, length=length), {}
        elif entry.cut_after is not None:
            _edits.cut(db, *ids, entry.cut_after, changed)
        turns.append(
            (
                entry.owner,
                now + entry.lease if entry.lease else 0,
                entry.last_seq,
                json.dumps(progress).decode(),
                now if outcome else None,
                dump_event(outcome) if outcome else None,
                stop and storable(stop.reason),
                int(stop is not None and not stop.after_step),
                entry.turn_id,
            )
        )
        for position, message in changed.items():
            place = entry.conversation_id, position
            if message is None:
                gaps.append(place)
            else:
                messages.append((*place, entry.turn_id, dump_messages([message])))
        if entry.last_seq > stored_seq:
            lines = entry.lines[stored_seq - entry.last_seq :]
            events += [(entry.turn_id, stored_seq + end, body) for end, body in _in_rows(lines)]
            db.announce(entry.turn_id)
    db.execute_many(
        "UPDATE agentloop_turns SET owner = ?, lease_until = ?, last_seq = ?, progress = ?,"
        " finished_at = ?, outcome = ?, stop_request = COALESCE(stop_request, ?),"
        " stops_now = stops_now | ? WHERE id = ?",
        turns,
    )
    db.execute_many(
        "DELETE FROM agentloop_messages WHERE conversation_id = ? AND position = ?", gaps
    )
    db.execute_many(
        "INSERT INTO agentloop_messages VALUES (?, ?, ?, ?)"
        " ON CONFLICT (conversation_id, position) DO UPDATE SET body = excluded.body",
        messages,
    )
    db.execute_many("INSERT INTO agentloop_events VALUES (?, ?, ?)", events)


def _in_rows(lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    start = size = 0
    for end, line in enumerate(lines, 1):
        size += len(line)
        if size >= _ROW_CHARACTERS or end == len(lines):
            yield end, "\n".join(lines[start:end])
            start, size = end, 0
