"""The transactions that delete."""

import hashlib

from .._values.errors import conversation_busy
from ._database import Connection
from ._reads import latest_turn, revision_of


def prune_some(db: Connection, older_than: float, limit: int) -> int:
    rows = db.execute(
        "SELECT id FROM agentloop_turns WHERE finished_at IS NOT NULL AND pruned = 0"
        f" AND finished_at <= ? ORDER BY finished_at LIMIT ?{db.for_update}",
        [db.now() - older_than, limit],
    )
    db.execute_many("UPDATE agentloop_turns SET pruned = 1 WHERE id = ?", rows)
    db.execute_many("DELETE FROM agentloop_events WHERE turn_id = ?", rows)
    if rows:
        db.erase()
    return len(rows)


def delete_conversation(db: Connection, conversation_id: str) -> str | None:
    """Returns the id of its last turn; `None` if there is no such conversation."""
    revision_of(db, conversation_id, lock=True)
    if (turn := latest_turn(db, conversation_id, lock=True)) is None:
        return None
    if turn.is_running_or_queued:
        raise conversation_busy(conversation_id, turn.record.id)
    for sql in (
        "agentloop_events WHERE turn_id IN"
        " (SELECT id FROM agentloop_turns WHERE conversation_id = ?)",
        "agentloop_messages WHERE conversation_id = ?",
        "agentloop_turns WHERE conversation_id = ?",
        "agentloop_conversations WHERE id = ?",
    ):
        db.execute(f"DELETE FROM {sql}", [conversation_id])
    remember = "INSERT INTO agentloop_deleted VALUES (?) ON CONFLICT DO NOTHING"
    db.execute(remember, [_digest(conversation_id)])
    db.erase()
    db.announce(turn.record.id)
    return turn.record.id


def was_deleted(db: Connection, conversation_id: str) -> bool:
    sql = "SELECT 1 FROM agentloop_deleted WHERE digest = ?"
    return bool(db.execute(sql, [_digest(conversation_id)]))


def _digest(conversation_id: str) -> str:
    return hashlib.sha256(conversation_id.encode()).hexdigest()
