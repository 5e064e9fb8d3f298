"""Writing what has happened in a turn, for as long as its owner still owns it, and deleting."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import cast

import attrs

from .._values import json
from .._values.errors import StoreError, conversation_busy
from .._values.events import TurnFinished
from .._values.messages import Message
from .._values.progress import Progress, StopRequest
from .._values.serial import dump_event, dump_messages, load_event
from ._database import Connection
from ._reads import latest_turn, revision_of, stop_request_of

_ROW_CHARACTERS = 64 * 2**10


@attrs.frozen(kw_only=True)
class Entry:
    """What one turn has to add to the store.

    Attributes:
        lines: Its events up to `last_seq` that may not be stored yet.
        messages: By position. `None` leaves a gap there.
        settled: How many messages will not change again.
        cut_after: The stored messages after this position are deleted first.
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
        outcome, stop = entry.outcome, entry.stop
        turns.append(
            (
                entry.owner,
                now + entry.lease if entry.lease else 0,
                entry.last_seq,
                json.dumps(entry.progress).decode(),
                now if outcome else None,
                dump_event(outcome) if outcome else None,
                stop and storable(stop.reason),
                int(stop is not None and not stop.after_step),
                entry.turn_id,
            )
        )
        if entry.cut_after is not None:
            _cut(db, entry)
        for position, message in entry.messages.items():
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


def _delete(db: Connection, table: str, where: str, *parameters: object) -> None:
    db.erase(table, where, parameters)
    db.execute(f"DELETE FROM {table} WHERE {where}", parameters)


def forget_turns_after(db: Connection, conversation_id: str, position: int) -> None:
    """Before an edit: the journals and outcomes of the turns that it cuts repeat what it drops."""
    rows = db.execute(
        "SELECT id, outcome FROM agentloop_turns WHERE conversation_id = ? AND number >= ("
        " SELECT MIN(number) FROM agentloop_turns WHERE id IN ("
        " SELECT turn_id FROM agentloop_messages WHERE conversation_id = ? AND position > ?))",
        [conversation_id, conversation_id, position],
    )
    for turn_id, dumped in rows:
        outcome = attrs.evolve(cast("TurnFinished", load_event(dumped)), pending=(), citations=())
        _delete(db, "agentloop_events", "turn_id = ?", turn_id)
        db.erase("agentloop_turns", "id = ?", [turn_id])
        sql = "UPDATE agentloop_turns SET pruned = 1, outcome = ? WHERE id = ?"
        db.execute(sql, [dump_event(outcome), turn_id])


def _cut(db: Connection, entry: Entry) -> None:
    where = "conversation_id = ? AND position > ?"
    _delete(db, "agentloop_messages", where, entry.conversation_id, entry.cut_after)
    for position in entry.messages:  # it may replace some that it keeps
        place = [entry.conversation_id, position]
        db.erase("agentloop_messages", "conversation_id = ? AND position = ?", place)
    # So that nobody takes what replaces those messages for an earlier turn's result.
    db.execute(
        "UPDATE agentloop_turns SET cut_after = ?"
        " WHERE id = ? AND (cut_after IS NULL OR cut_after > ?)",
        [entry.cut_after, entry.turn_id, entry.cut_after],
    )
    # The first prompt may be among them.
    db.erase("agentloop_listing", "id = ?", [entry.conversation_id])
    db.execute("UPDATE agentloop_listing SET title = NULL WHERE id = ?", [entry.conversation_id])


def _in_rows(lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    start = size = 0
    for end, line in enumerate(lines, 1):
        size += len(line)
        if size >= _ROW_CHARACTERS or end == len(lines):
            yield end, "\n".join(lines[start:end])
            start, size = end, 0


def prune_some(db: Connection, older_than: float, limit: int) -> int:
    rows = db.execute(
        "SELECT id FROM agentloop_turns WHERE finished_at IS NOT NULL AND pruned = 0"
        f" AND finished_at <= ? ORDER BY finished_at LIMIT ?{db.for_update}",
        [db.now() - older_than, limit],
    )
    db.execute_many("UPDATE agentloop_turns SET pruned = 1 WHERE id = ?", rows)
    if rows:
        where = f"turn_id IN ({', '.join('?' * len(rows))})"
        _delete(db, "agentloop_events", where, *(row[0] for row in rows))
    return len(rows)


def delete_conversation(db: Connection, conversation_id: str) -> str | None:
    """Returns the id of its last turn; `None` if there is no such conversation."""
    revision_of(db, conversation_id, lock=True)
    if (turn := latest_turn(db, conversation_id, lock=True)) is None:
        return None
    if turn.is_running_or_queued:
        raise conversation_busy(conversation_id, turn.record.id)
    db.erase("agentloop_listing", "id = ?", [conversation_id])  # a trigger deletes it
    for table, where in (
        ("events", "turn_id IN (SELECT id FROM agentloop_turns WHERE conversation_id = ?)"),
        ("messages", "conversation_id = ?"),
        ("turns", "conversation_id = ?"),
        ("conversations", "id = ?"),
    ):
        _delete(db, f"agentloop_{table}", where, conversation_id)
    remember = "INSERT INTO agentloop_deleted VALUES (?) ON CONFLICT DO NOTHING"
    db.execute(remember, [_digest(conversation_id)])
    db.announce(turn.record.id)
    return turn.record.id


def was_deleted(db: Connection, conversation_id: str) -> bool:
    sql = "SELECT 1 FROM agentloop_deleted WHERE digest = ?"
    return bool(db.execute(sql, [_digest(conversation_id)]))


def _digest(conversation_id: str) -> str:
    return hashlib.sha256(conversation_id.encode()).hexdigest()
