"""The transactions that begin, record, take over and end a turn.

Locks are taken in one order: a conversation's row, then its turn's.
"""

from collections.abc import Iterator, Sequence

import attrs
import msgspec

from .._values import json
from .._values.errors import ConfigError, ConversationBusyError, StoreError
from .._values.events import TurnFinished
from .._values.history import not_run
from .._values.messages import AssistantMessage, Message
from .._values.serial import dump_event, dump_messages
from .._values.usage import Usage
from ._database import Connection
from ._reads import TurnRow, find_turn, latest_turn, messages_after, require_turn, revision_of
from ._records import StoredMessage

_ROW_CHARACTERS = 64 * 2**10


@attrs.frozen(kw_only=True)
class Progress:
    """What a turn needs, besides its history, to go on in another process.

    Attributes:
        unreported: The ids of this step's calls that have a `ToolStarted` and no `ToolFinished`.
        steers: How many of its last messages are steers that still wait.
    """

    step: int = 0
    is_asking: bool = False
    cut_steps: int = 0
    calls_made: int = 0
    unreported: tuple[str, ...] = ()
    steers: int = 0
    usage: Usage = attrs.field(factory=Usage)

    @staticmethod
    def of(turn: TurnRow) -> "Progress":
        return msgspec.json.decode(turn.progress, type=Progress)


@attrs.frozen(kw_only=True)
class Entry:
    """What one turn has to add to the store.

    Attributes:
        lines: Its events up to `last_seq` that may not be stored yet.
        messages: By position. `None` leaves a gap there.
        settled: How many messages will not change again.
        lease: Seconds from now that the owner is to be taken for alive.
        stop_reason: Set while it is stopping, so that a next owner stops too.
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
    stop_reason: str | None = None
    outcome: TurnFinished | None = None


def event_line(time: float, dumped: str) -> str:
    return f"{time:.3f} {dumped}"


def taken_over(turn_id: str) -> StoreError:
    return StoreError(
        f"Turn {turn_id!r} was taken over while this process was silent.",
        code="turn_taken_over",
        next_action="Follow the turn for its outcome. If this process stalls for long, "
        "raise open_store(lease=...).",
    )


def record(db: Connection, entries: Sequence[Entry]) -> list[str | StoreError | None]:
    """Write the entries whose owners still own their turns, in a fixed number of statements.

    Gives for each the stop that is asked for, if any, or why it was refused.
    """
    rows = db.execute(
        "SELECT id, owner, last_seq, finished_at, stop_request FROM agentloop_turns"
        f" WHERE id IN ({', '.join('?' * len(entries))}) ORDER BY id{db.for_update}",
        [entry.turn_id for entry in entries],
    )
    found = {(row[0], row[1]): row[2:] for row in rows}
    due: list[tuple[Entry, int]] = []
    outcomes: list[str | StoreError | None] = []
    for entry in entries:
        if (row := found.get((entry.turn_id, entry.owner))) is None:
            outcomes.append(taken_over(entry.turn_id))
            continue
        stored_seq, finished_at, stop_request = row
        if finished_at is None:  # or this is a repeat, after a commit whose answer was lost
            due.append((entry, stored_seq))
        outcomes.append(stop_request)
    _write(db, *due)
    return outcomes


def _write(db: Connection, *due: tuple[Entry, int]) -> None:
    """Each entry comes with the `seq` up to which its turn's events are stored already."""
    now = db.now()
    turns, gaps, messages, events = [], [], [], []
    for entry, stored_seq in due:
        outcome = entry.outcome
        turns.append(
            (
                entry.owner,
                now + entry.lease,
                entry.last_seq,
                json.dumps(entry.progress).decode(),
                now if outcome else None,
                dump_event(outcome) if outcome else None,
                entry.stop_reason,
                entry.turn_id,
            )
        )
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
        " finished_at = ?, outcome = ?, stop_request = COALESCE(stop_request, ?) WHERE id = ?",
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


def begin(
    db: Connection, entry: Entry, revision: str, seen: TurnRow | None, metadata: str
) -> str | None:
    """Add the turn, if its conversation is still as it was read. Returns whose turn it ended."""
    conversation_id = entry.conversation_id
    if existing := find_turn(db, entry.turn_id):
        if existing.owner == entry.owner:
            return None
        raise ConfigError(
            f"The store already has a turn with the id {entry.turn_id!r}.",
            code="duplicate_turn_id",
            next_action="Pass another turn_id=, or leave it out.",
        )
    if not revision:
        db.execute(
            "INSERT INTO agentloop_conversations VALUES (?, '', 0) ON CONFLICT DO NOTHING",
            [conversation_id],
        )
    has_moved = revision_of(db, conversation_id, lock=True) != revision
    previous = latest_turn(db, conversation_id, lock=True)
    # An interrupted turn may have gone on since it was read, which leaves the revision as it was.
    if has_moved or (previous and _has_gone_on(previous, seen)):
        raise ConversationBusyError.of(conversation_id, previous.record.id if previous else None)
    abandoned = previous if previous and previous.record.outcome is None else None
    if abandoned:
        abandon(db, abandoned, "interrupted")
    number = previous.record.number + 1 if previous else 1
    db.execute(
        "UPDATE agentloop_conversations SET revision = ?, turns = ? WHERE id = ?",
        [entry.owner, number, conversation_id],
    )
    db.execute(
        "INSERT INTO agentloop_turns (id, conversation_id, number, metadata, owner, lease_until,"
        " last_seq, progress, started_at) VALUES (?, ?, ?, ?, '', 0, 0, '{}', ?)",
        [entry.turn_id, conversation_id, number, metadata, db.now()],
    )
    _write(db, (entry, 0))
    return abandoned.record.id if abandoned else None


def _has_gone_on(turn: TurnRow, seen: TurnRow | None) -> bool:
    return seen is None or (turn.owner, turn.lease_until) != (seen.owner, seen.lease_until)


def take_over(db: Connection, entry: Entry, seen: TurnRow) -> str | None:
    """Make the entry's owner the turn's, if nobody has written since `seen` was read."""
    turn = require_turn(db, entry.turn_id, lock=True)
    if turn.owner != entry.owner:
        if _has_gone_on(turn, seen):
            raise ConversationBusyError.of(entry.conversation_id, entry.turn_id)
        _write(db, (entry, turn.record.last_seq))
    return turn.stop_request


def missing_results(history: Sequence[StoredMessage]) -> dict[int, Message | None]:
    """By position, a "not run" for each call of the last reply that has no result."""
    for index in reversed(range(len(history))):
        if isinstance(reply := history[index].message, AssistantMessage):
            taken = {row.position for row in history[index:]}
            places = enumerate(reply.calls, history[index].position + 1)
            return {position: not_run(call) for position, call in places if position not in taken}
    return {}


def abandon(db: Connection, turn: TurnRow, reason: str) -> None:
    """End a turn that has no owner, as stopped. Its old owner, should it wake, is shut out."""
    record, progress = turn.record, Progress.of(turn)
    outcome = TurnFinished(
        turn_id=record.id,
        step=progress.step,
        seq=record.last_seq + 1,
        status="stopped",
        stop_reason=reason,
        usage=progress.usage,
    )
    entry = Entry(
        turn_id=record.id,
        conversation_id=record.conversation_id,
        owner="",
        lease=0,
        last_seq=outcome.seq,
        lines=[event_line(db.now(), dump_event(outcome))],
        messages=missing_results(messages_after(db, record.conversation_id, 0)),
        progress=progress,
        outcome=outcome,
    )
    _write(db, (entry, record.last_seq))


def request_stop(db: Connection, turn_id: str, reason: str) -> bool:
    turn = find_turn(db, turn_id, lock=True)
    if turn is None or turn.record.outcome is not None:
        return False
    if turn.record.status == "interrupted":
        abandon(db, turn, turn.stop_request or reason)
    elif turn.stop_request is None:
        db.execute("UPDATE agentloop_turns SET stop_request = ? WHERE id = ?", [reason, turn_id])
        db.announce(turn_id, is_stop=True)
    return True


def prune_some(db: Connection, older_than: float, limit: int) -> int:
    rows = db.execute(
        "SELECT id FROM agentloop_turns WHERE finished_at IS NOT NULL AND pruned = 0"
        " AND finished_at <= ? LIMIT ?",
        [db.now() - older_than, limit],
    )
    db.execute_many("UPDATE agentloop_turns SET pruned = 1 WHERE id = ?", rows)
    db.execute_many("DELETE FROM agentloop_events WHERE turn_id = ?", rows)
    return len(rows)


def delete_conversation(db: Connection, conversation_id: str) -> str | None:
    """Returns the id of its last turn; `None` if there is no such conversation."""
    revision_of(db, conversation_id, lock=True)
    if (turn := latest_turn(db, conversation_id, lock=True)) is None:
        return None
    if turn.record.status == "running":
        raise ConversationBusyError.of(conversation_id, turn.record.id)
    for sql in (
        "agentloop_events WHERE turn_id IN"
        " (SELECT id FROM agentloop_turns WHERE conversation_id = ?)",
        "agentloop_messages WHERE conversation_id = ?",
        "agentloop_turns WHERE conversation_id = ?",
        "agentloop_conversations WHERE id = ?",
    ):
        db.execute(f"DELETE FROM {sql}", [conversation_id])
    db.announce(turn.record.id)
    return turn.record.id
