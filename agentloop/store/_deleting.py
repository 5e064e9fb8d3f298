"""Deleting conversations and old journals."""

import hashlib
import math
from collections.abc import Iterable
from typing import Any

from .._values.errors import ConversationBusyError, conversation_busy
from ._database import Connection, delete
from ._listing import LAST_CHARACTER
from ._reads import latest_turn, revision_of
from ._usage import copy_from_turns

BATCH = 100
_CONVERSATIONS_AT_ONCE = 20  # every writer to a SQLite file waits while they are erased


def prune_some(db: Connection, older_than: float) -> int:
    rows = db.execute(
        "SELECT id FROM agentloop_turns WHERE finished_at IS NOT NULL AND pruned = 0"
        f" AND finished_at <= ? ORDER BY finished_at LIMIT ?{db.for_update}",
        [db.now() - older_than, BATCH],
    )
    db.execute_many("UPDATE agentloop_turns SET pruned = 1 WHERE id = ?", rows)
    _delete_journals(db, rows)
    return len(rows)


def _delete_journals(db: Connection, turns: list[Any]) -> None:
    # One by one: without fresh statistics, PostgreSQL would read the whole table for a join.
    for (turn_id,) in turns:
        delete(db, "agentloop_events", "turn_id = ?", turn_id)


def delete_conversation(
    db: Connection, conversation_id: str, until: float = math.inf
) -> str | None:
    """Returns the id of its last turn; `None` if it has none, or that began after `until`."""
    if not revision_of(db, conversation_id, lock=True):
        return None
    turn = latest_turn(db, conversation_id, lock=True)
    if turn is None or turn.record.started_at > until:
        return None
    if turn.is_running_or_queued:
        raise conversation_busy(conversation_id, turn.record.id)
    copy_from_turns(db, f"conversation_id = ?{db.for_update}", conversation_id)
    db.erase("agentloop_listing", "id = ?", [conversation_id])  # a trigger deletes it
    turns = "SELECT id FROM agentloop_turns WHERE conversation_id = ?"
    _delete_journals(db, db.execute(turns, [conversation_id]))
    for table in "messages", "undo", "turns":
        delete(db, f"agentloop_{table}", "conversation_id = ?", conversation_id)
    # Not erased: these rows are the most to a page, and hold only what their index does too.
    db.execute("DELETE FROM agentloop_conversations WHERE id = ?", [conversation_id])
    remember = "INSERT INTO agentloop_deleted VALUES (?) ON CONFLICT DO NOTHING"
    db.execute(remember, [_digest(conversation_id)])
    db.announce(turn.record.id)
    return turn.record.id


def find_some(db: Connection, prefix: str, until: float, after: Any) -> list[Any]:
    """The next `(updated_at, id)` after that one, from the index that holds no one else's."""
    if prefix:  # all of them, so that the batch bounds the scan
        where = f"id {'>' if after else '>='} ? AND id < ? ORDER BY id"
        parameters = [after[1] if after else prefix, prefix + LAST_CHARACTER]
    else:
        where = "(updated_at, id) > (?, ?) AND updated_at <= ? ORDER BY updated_at, id"
        parameters = [*(after or (-1, "")), until]
    sql = f"SELECT updated_at, id FROM agentloop_listing WHERE {where} LIMIT ?"
    return db.execute(sql, [*parameters, _CONVERSATIONS_AT_ONCE])


def delete_idle(db: Connection, ids: Iterable[str], until: float) -> dict[str, str]:
    """Gives the last turn of each that it deleted."""
    deleted = {}
    for id in sorted(ids):  # so that two processes lock them in one order
        try:
            if last := delete_conversation(db, id, until):
                deleted[id] = last
        except ConversationBusyError:
            continue
    return deleted


def was_deleted(db: Connection, conversation_id: str) -> bool:
    sql = "SELECT 1 FROM agentloop_deleted WHERE digest = ?"
    return bool(db.execute(sql, [_digest(conversation_id)]))


def _digest(conversation_id: str) -> str:
    return hashlib.sha256(conversation_id.encode()).hexdigest()
