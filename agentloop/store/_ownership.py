"""The transactions that give a turn its first owner or another, or end it without one.

Locks are taken in one order: a conversation's row, then its turn's.
"""

from collections.abc import Sequence

import attrs

from .._values.errors import ConfigError, conversation_busy
from .._values.events import TurnFinished
from .._values.history import paused_in_background, unfinished, without_subagents
from .._values.messages import AssistantMessage, Message
from .._values.notices import outcome_notice
from .._values.progress import StopRequest
from .._values.results import ErrorInfo, TurnStatus
from .._values.serial import dump_event
from .._values.usage import Usage
from . import _edits
from ._database import Connection
from ._listing import set_title
from ._reads import (
    StoredMessage,
    TurnRow,
    find_turn,
    latest_turn,
    messages_after,
    require_turn,
    revision_of,
)
from ._writes import Entry, event_line, storable, write

FOR_GOOD = 1e18


def begin(
    db: Connection,
    entry: Entry,
    revision: str,
    seen: TurnRow | None,
    metadata: str,
    title: str | None,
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
    if not revision:  # if another has just inserted the row, the empty update locks it
        db.execute(
            "INSERT INTO agentloop_conversations VALUES (?, '')"
            " ON CONFLICT (id) DO UPDATE SET revision = agentloop_conversations.revision",
            [conversation_id],
        )
    has_moved = revision_of(db, conversation_id, lock=True) != revision
    previous = latest_turn(db, conversation_id, lock=True)
    # An interrupted turn may have gone on since it was read, which leaves the revision as it was.
    if has_moved or (previous and (previous.is_running_or_queued or _has_gone_on(previous, seen))):
        raise conversation_busy(conversation_id, previous.record.id if previous else None)
    abandoned = previous if previous and previous.record.outcome is None else None
    if abandoned:
        abandon(db, abandoned, "interrupted")
    if entry.cut_after is not None:
        _edits.prepare(
            db, conversation_id, entry.cut_after, entry.messages, entry.progress.can_undo
        )
    number = previous.record.number + 1 if previous else 1
    db.execute(
        "UPDATE agentloop_conversations SET revision = ? WHERE id = ?",
        [entry.owner, conversation_id],
    )
    db.execute(
        "INSERT INTO agentloop_turns (id, conversation_id, number, metadata, owner, lease_until,"
        " last_seq, progress, started_at) VALUES (?, ?, ?, ?, '', 0, 0, '{}', ?)",
        [entry.turn_id, conversation_id, number, metadata, db.now()],
    )
    write(db, (entry, 0))
    if title is not None:
        set_title(db, conversation_id, title)
    return abandoned.record.id if abandoned else None


def _has_gone_on(turn: TurnRow, seen: TurnRow | None) -> bool:
    return seen is None or (turn.owner, turn.lease_until) != (seen.owner, seen.lease_until)


def take_over(db: Connection, entry: Entry, seen: TurnRow, is_queued: bool) -> StopRequest | None:
    """Make the entry's owner the turn's, if nobody has written since `seen` was read."""
    turn = require_turn(db, entry.turn_id, lock=True)
    if turn.owner != entry.owner:
        if _has_gone_on(turn, seen):
            raise conversation_busy(entry.conversation_id, entry.turn_id)
        write(db, (entry, turn.record.last_seq))
        queue_until(db, entry.turn_id, FOR_GOOD if is_queued else 0)
    return turn.stop_request


def queue_until(db: Connection, turn_id: str, until: float) -> None:
    db.execute("UPDATE agentloop_turns SET queued_until = ? WHERE id = ?", [until, turn_id])


def cut_off_paused(history: Sequence[Message]) -> list[Message]:
    """An end for each sub-agent that is paused in the background, so that none can go on."""
    return [outcome_notice(unfinished(call)) for call in paused_in_background(history)]


def missing_results(history: Sequence[StoredMessage]) -> dict[int, Message | None]:
    """By position, a "not run" for each call of the last reply that has no result.

    If a sub-agent was paused in one, that is "interrupted", and the reply changes too.
    """
    for index in reversed(range(len(history))):
        if isinstance(reply := history[index].message, AssistantMessage):
            taken = {row.position for row in history[index:]}
            places = enumerate(reply.calls, history[index].position + 1)
            changes: dict[int, Message | None] = {
                position: unfinished(call) for position, call in places if position not in taken
            }
            if (closed := without_subagents(reply)) != reply:
                changes[history[index].position] = closed
            end = max([history[-1].position, *changes])
            notices = cut_off_paused([row.message for row in history])
            return changes | dict(enumerate(notices, end + 1))
    return {}


def abandon(
    db: Connection, turn: TurnRow, cause: str | ErrorInfo, usage: Usage | None = None
) -> None:
    """End a turn that has no owner, as stopped or failed. Its old owner is shut out."""
    record, progress = turn.record, turn.progress
    outcome = TurnFinished(
        turn_id=record.id,
        step=progress.step,
        seq=record.last_seq + 1,
        status="stopped" if isinstance(cause, str) else "failed",
        stop_reason=cause if isinstance(cause, str) else None,
        error=None if isinstance(cause, str) else cause,
        usage=usage or progress.usage_if_abandoned(),
    )
    missing = missing_results(messages_after(db, record.conversation_id, 0))
    entry = Entry(
        turn_id=record.id,
        conversation_id=record.conversation_id,
        owner="",
        lease=0,
        last_seq=outcome.seq,
        lines=[event_line(db.now(), dump_event(outcome))],
        messages=missing,
        progress=attrs.evolve(progress, length=max([progress.length, *missing])),
        outcome=outcome,
    )
    write(db, (entry, record.last_seq))


def fail_own(
    turn_id: str, error: ErrorInfo, usage: Usage | None, owner: str, db: Connection
) -> TurnStatus | None:
    """End this owner's turn as failed, unless it has ended. Its status; `None` if another's."""
    if (turn := find_turn(db, turn_id, lock=True)) is None:
        return None
    outcome = turn.record.outcome
    if turn.owner != owner:  # also on a repeat, since `abandon` leaves no owner
        return "failed" if outcome and outcome.error == error else None
    if outcome is None:
        abandon(db, turn, error, usage)  # its stored progress may be many requests behind
    return outcome.status if outcome else "failed"


def request_stop(db: Connection, turn_id: str, stop: StopRequest) -> bool:
    turn = find_turn(db, turn_id, lock=True)
    if turn is None or turn.record.outcome is not None:
        return False
    reason = storable(stop.following(turn.stop_request).reason)
    if turn.record.status != "running":
        abandon(db, turn, reason)
    else:
        db.execute(
            "UPDATE agentloop_turns SET stop_request = ?, stops_now = stops_now | ? WHERE id = ?",
            [reason, int(not stop.after_step), turn_id],
        )
        db.announce(turn_id, is_stop=True)
    return True
