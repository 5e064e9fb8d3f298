"""Queries that change nothing, and the records that they give."""

from collections.abc import Container, Mapping
from typing import Any, Literal, NamedTuple, cast

import attrs
import msgspec

from .._values import json
from .._values.errors import StoreError
from .._values.events import Event, TurnFinished
from .._values.messages import Message
from .._values.progress import Progress, StopRequest
from .._values.results import TurnStatus
from .._values.serial import load_event, load_messages
from ._database import Connection


@attrs.frozen(kw_only=True)
class ConversationRecord:
    """A conversation, as `Store.list_conversations` gives it.

    Attributes:
        id: The conversation's id.
        title: The first 100 characters of the first prompt that it still holds. It may be empty.
        updated_at: When its latest turn started, in Unix seconds.
        cursor: As `before=`, it gives the conversations after this one. It is safe in a URL.
    """

    id: str
    title: str
    updated_at: float
    cursor: str


@attrs.frozen(kw_only=True)
class TurnRecord:
    """A turn as the store has it. Times are Unix seconds.

    Attributes:
        id: The turn's id.
        conversation_id: The one it was given, or else its own id.
        number: Its place in its conversation, from 1.
        metadata: What it was started with.
        status: `"interrupted"` is a turn that has not ended, and whose owner has gone silent.
            `"queued"` is one that waits for a Temporal worker.
        started_at: When it was first stored.
        finished_at: When it ended, if it has.
        last_seq: The `seq` of its newest stored event.
        outcome: Its last event, once it has ended. It outlasts pruning.
        is_stopping: A stop has been asked for, and it has not ended yet.
        is_undone: It was an edit, and ended before its guards had passed it. So it has dropped no
            message, and left none.
    """

    id: str
    conversation_id: str
    number: int
    metadata: Mapping[str, Any] = attrs.field(hash=False)
    status: TurnStatus | Literal["queued", "running", "interrupted"]
    started_at: float
    finished_at: float | None
    last_seq: int
    outcome: TurnFinished | None
    is_stopping: bool = False
    is_undone: bool = False


@attrs.frozen(kw_only=True)
class StoredMessage:
    """A message as the store has it.

    Attributes:
        position: Its place in the conversation, from 1. A pending call's result leaves a gap.
        turn_id: The turn that first wrote it.
        message: The message itself.
    """

    position: int
    turn_id: str
    message: Message


@attrs.frozen(kw_only=True)
class StoredEvent:
    """An event as the store has it.

    Attributes:
        time: When it happened, in Unix seconds.
        event: The event itself.
    """

    time: float
    event: Event


_EVENT_ROWS = 16


class _Source(NamedTuple):
    """A table that is read in pages. Its primary key is `(owner, order)`."""

    table: str
    owner: str
    order: str
    columns: str


_MESSAGES = _Source("agentloop_messages", "conversation_id", "position", "position, turn_id, body")
_EVENTS = _Source("agentloop_events", "turn_id", "last_seq", "last_seq, body")


def stop_request_of(reason: str | None, stops_now: int) -> StopRequest | None:
    return None if reason is None else StopRequest(reason, not stops_now)


@attrs.frozen(kw_only=True)
class TurnRow:
    """A turn's record, and what only owners need."""

    record: TurnRecord
    owner: str
    lease_until: float
    stop_request: StopRequest | None
    _progress: str
    pruned: bool

    @property
    def progress(self) -> Progress:
        return msgspec.json.decode(self._progress, type=Progress)

    @property
    def is_running_or_queued(self) -> bool:
        """Whether it has an owner, or a task queue that will find it one."""
        return self.record.status in ("queued", "running")


def _select_turns(db: Connection, clause: str, *parameters: object) -> list[TurnRow]:
    rows = db.execute(
        "SELECT id, conversation_id, number, metadata, owner, lease_until, stop_request, last_seq,"
        " progress, started_at, finished_at, outcome, pruned, queued_until, stops_now"
        f" FROM agentloop_turns WHERE {clause}",
        parameters,
    )
    now = db.now() if rows else 0
    return [_turn_row(row, now, db.live_owners) for row in rows]


def _turn_row(row: Any, now: float, live_owners: Container[str]) -> TurnRow:
    id, conversation_id, number, metadata, owner, lease_until, stop_request, last_seq = row[:8]
    progress, started_at, finished_at, dumped, pruned, queued_until, stops_now = row[8:]
    outcome = cast("TurnFinished", load_event(dumped)) if dumped else None
    ownerless: Literal["queued", "interrupted"] = "queued" if queued_until > now else "interrupted"
    is_owned = _is_owned(owner, lease_until, now, live_owners)
    is_cut_short = outcome is not None and outcome.status in ("failed", "stopped")
    record = TurnRecord(
        id=id,
        conversation_id=conversation_id,
        number=number,
        metadata=json.loads(metadata),
        status=outcome.status if outcome else "running" if is_owned else ownerless,
        started_at=started_at,
        finished_at=finished_at,
        last_seq=last_seq,
        outcome=outcome,
        is_stopping=outcome is None and stop_request is not None,
        is_undone=is_cut_short and msgspec.json.decode(progress, type=Progress).can_undo,
    )
    return TurnRow(
        record=record,
        owner=owner,
        lease_until=lease_until,
        stop_request=stop_request_of(stop_request, stops_now),
        progress=progress,
        pruned=bool(pruned),
    )


def _is_owned(owner: str, lease_until: float, now: float, live_owners: Container[str]) -> bool:
    # We know that our own turns are alive, even after a clock step or a blocked event loop.
    return lease_until > now or (lease_until > 0 and owner in live_owners)


def count_live_turns(db: Connection, prefix: str) -> int:
    rows = db.execute(
        "SELECT owner, lease_until, queued_until FROM agentloop_turns WHERE finished_at IS NULL"
        " AND substr(conversation_id, 1, CAST(? AS INTEGER)) = ?"
        " ORDER BY started_at",  # which has SQLite use the index of unfinished turns
        [len(prefix), prefix],
    )
    now = db.now()
    return sum(
        queued_until > now or _is_owned(owner, lease_until, now, db.live_owners)
        for owner, lease_until, queued_until in rows
    )


def find_turn(db: Connection, turn_id: str, *, lock: bool = False) -> TurnRow | None:
    return next(iter(_select_turns(db, "id = ?" + db.for_update * lock, turn_id)), None)


def require_turn(db: Connection, turn_id: str, *, lock: bool = False) -> TurnRow:
    if (row := find_turn(db, turn_id, lock=lock)) is None:
        raise StoreError(
            f"The store has no turn {turn_id!r}.",
            code="unknown_turn",
            next_action="Check the turn's id, and that this is the store it ran with.",
        )
    return row


def latest_turn(db: Connection, conversation_id: str, *, lock: bool = False) -> TurnRow | None:
    clause = "conversation_id = ? ORDER BY number DESC LIMIT 1" + db.for_update * lock
    return next(iter(_select_turns(db, clause, conversation_id)), None)


def turns_after(db: Connection, conversation_id: str, after: int, limit: int) -> list[TurnRecord]:
    clause = "conversation_id = ? AND number > ? ORDER BY number LIMIT ?"
    return [row.record for row in _select_turns(db, clause, conversation_id, after, limit)]


def interrupted_turns(db: Connection, limit: int) -> list[TurnRecord]:
    clause = (
        "finished_at IS NULL AND lease_until <= ? AND queued_until <= ? ORDER BY started_at LIMIT ?"
    )
    # This process's own turns are alive even if their leases have run out, so allow for those.
    rows = _select_turns(db, clause, db.now(), db.now(), limit + len(db.live_owners))
    return [row.record for row in rows if row.record.status == "interrupted"][:limit]


def conversation_ids(db: Connection, after: str, limit: int) -> list[str]:
    sql = "SELECT id FROM agentloop_conversations WHERE id > ? ORDER BY id LIMIT ?"
    return [row[0] for row in db.execute(sql, [after, limit])]


def revision_of(db: Connection, conversation_id: str, *, lock: bool = False) -> str:
    sql = "SELECT revision FROM agentloop_conversations WHERE id = ?" + db.for_update * lock
    return next((row[0] for row in db.execute(sql, [conversation_id])), "")


def messages_after(
    db: Connection, conversation_id: str, after: int, limit: int = 2**62
) -> list[StoredMessage]:
    return decode_rows(message_rows(db, conversation_id, after, limit))


def message_rows(db: Connection, conversation_id: str, after: int, limit: int = 2**62) -> list[Any]:
    return db.execute(
        "SELECT position, turn_id, body FROM agentloop_messages"
        " WHERE conversation_id = ? AND position > ? ORDER BY position LIMIT ?",
        [conversation_id, after, limit],
    )


def messages_within(
    db: Connection, conversation_id: str, after: int, limit: int, max_bytes: int
) -> list[StoredMessage]:
    return decode_rows(_page(db, _MESSAGES, conversation_id, after, limit, max_bytes))


def _page(
    db: Connection, source: _Source, id: str, after: int, limit: int, max_bytes: int
) -> list[Any]:
    """The next rows whose bodies fit in `max_bytes`, or the next one alone if it does not.

    The database adds up the sizes row by row, so it neither sends nor measures the whole rest.
    """
    table, owner, order, columns = source
    return db.execute(
        f"""WITH RECURSIVE walk (place, taken, bytes) AS (
            SELECT CAST(? AS BIGINT), 0, CAST(0 AS BIGINT)
            UNION ALL
            SELECT {order}, taken + 1, bytes + {db.size_of_body} FROM walk CROSS JOIN {table}
            WHERE taken < ? AND bytes < ? AND {owner} = ? AND {order} = (
                SELECT {order} FROM {table} WHERE {owner} = ? AND {order} > place
                ORDER BY {order} LIMIT 1
            )
        )
        SELECT {columns} FROM {table} WHERE {owner} = ? AND {order} > ?
        AND {order} <= (SELECT MAX(place) FROM walk WHERE taken = 1 OR bytes <= ?)
        ORDER BY {order}""",
        [after, limit, max_bytes, id, id, id, after, max_bytes],
    )


def decode_rows(rows: list[Any]) -> list[StoredMessage]:
    return [
        StoredMessage(position=position, turn_id=turn_id, message=load_messages(body)[0])
        for position, turn_id, body in rows
    ]


def events_after(
    db: Connection, turn_id: str, after: int, max_bytes: int
) -> tuple[list[StoredEvent], bool]:
    """One page of the journal, and whether the turn had ended before it was read."""
    turn = require_turn(db, turn_id)
    if turn.pruned:
        raise StoreError(
            f"The events of turn {turn_id!r} have been pruned, or dropped by an edit.",
            code="journal_pruned",
            next_action="Read the conversation's messages, or raise prune(older_than=...).",
        )
    page: list[StoredEvent] = []
    for last_seq, body in _page(db, _EVENTS, turn_id, after, _EVENT_ROWS, max_bytes):
        for line in body.split("\n")[after - last_seq :]:
            time, _, dumped = line.partition(" ")
            page.append(StoredEvent(time=float(time), event=load_event(dumped)))
    return page, turn.record.outcome is not None
