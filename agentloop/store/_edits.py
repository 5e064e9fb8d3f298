"""Dropping a conversation's later messages, in a way that can be undone until guards have passed.

An edit cuts at once, so that readers and next owners see the history that its turn has. Until its
prompt has passed, what it cut is kept in `agentloop_undo`, and `Progress.can_undo` is set.
"""

from collections.abc import Iterable
from typing import cast

import attrs

from .._values import json
from .._values.events import TurnFinished
from .._values.serial import dump_event, load_event
from ._database import Connection, delete
from ._reads import StoredMessage, decode_rows

_AFTER = "conversation_id = ? AND position > ?"


def prepare(db: Connection, id: str, after: int, replaced: Iterable[int], can_undo: bool) -> None:
    """Before an edit's cut. It also replaces the messages at some positions."""
    delete(db, "agentloop_undo", "conversation_id = ?", id)  # an older release's worker leaves them
    if not can_undo:
        _forget_turns(db, "agentloop_messages", id, after)
        return
    copy = "INSERT INTO agentloop_undo SELECT * FROM agentloop_messages WHERE"
    db.execute(f"{copy} {_AFTER}", [id, after])
    earlier = [(id, position) for position in replaced if position <= after]
    db.execute_many(f"{copy} conversation_id = ? AND position = ?", earlier)


def cut(db: Connection, id: str, turn_id: str, after: int, replaced: Iterable[int]) -> None:
    _drop_after(db, id, after)
    for position in replaced:
        db.erase("agentloop_messages", "conversation_id = ? AND position = ?", [id, position])
    # So that nobody takes what replaces those messages for an earlier turn's result.
    db.execute(
        "UPDATE agentloop_turns SET cut_after = ?"
        " WHERE id = ? AND (cut_after IS NULL OR cut_after > ?)",
        [after, turn_id, after],
    )


def confirm(db: Connection, id: str, turn_id: str) -> None:
    _forget_turns(db, "agentloop_undo", id, cut_of(db, turn_id))
    delete(db, "agentloop_undo", "conversation_id = ?", id)


def undo(db: Connection, id: str, turn_id: str) -> int:
    """Returns the position after which the turn had cut."""
    _drop_after(db, id, after := cut_of(db, turn_id))
    db.execute(
        "INSERT INTO agentloop_messages SELECT * FROM agentloop_undo WHERE conversation_id = ?"
        " ON CONFLICT (conversation_id, position) DO UPDATE SET body = excluded.body",
        [id],
    )
    delete(db, "agentloop_undo", "conversation_id = ?", id)
    db.execute("UPDATE agentloop_turns SET cut_after = NULL WHERE id = ?", [turn_id])
    return after


def if_undone(db: Connection, id: str, kept: Iterable[StoredMessage]) -> list[StoredMessage]:
    sql = "SELECT position, turn_id, body FROM agentloop_undo WHERE conversation_id = ?"
    rows = {row.position: row for row in [*kept, *decode_rows(db.execute(sql, [id]))]}
    return [rows[position] for position in sorted(rows)]


def cut_of(db: Connection, turn_id: str) -> int:
    [(after,)] = db.execute("SELECT cut_after FROM agentloop_turns WHERE id = ?", [turn_id])
    return after or 0


def _drop_after(db: Connection, id: str, after: int) -> None:
    delete(db, "agentloop_messages", _AFTER, id, after)
    db.erase("agentloop_listing", "id = ?", [id])  # the first prompt may be among them
    db.execute("UPDATE agentloop_listing SET title = NULL WHERE id = ?", [id])


def _forget_turns(db: Connection, messages: str, id: str, after: int) -> None:
    """The journals, outcomes and pages' states of the turns that it cuts repeat what it drops."""
    rows = db.execute(
        "SELECT id, outcome, metadata FROM agentloop_turns"
        " WHERE conversation_id = ? AND outcome IS NOT NULL"
        " AND number >= (SELECT MIN(number) FROM agentloop_turns WHERE id IN ("
        f" SELECT turn_id FROM {messages} WHERE {_AFTER}))",
        [id, id, after],
    )
    for turn_id, dumped, metadata in rows:
        if isinstance(notes := (kept := json.loads(metadata)).get("ag_ui"), dict):
            notes.pop("state", None)
        outcome = attrs.evolve(cast("TurnFinished", load_event(dumped)), pending=(), citations=())
        delete(db, "agentloop_events", "turn_id = ?", turn_id)
        db.erase("agentloop_turns", "id = ?", [turn_id])
        sql = "UPDATE agentloop_turns SET pruned = 1, outcome = ?, metadata = ? WHERE id = ?"
        db.execute(sql, [dump_event(outcome), json.dumps(kept).decode(), turn_id])
