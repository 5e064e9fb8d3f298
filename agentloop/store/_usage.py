"""A record of what each ended turn used, which outlives its conversation.

A turn's ending writes nothing here and takes no shared lock. Its record is copied from its row
later, by a reader or a deletion, so it does not matter which release ended it. Only readers give
records their numbers, one reader at a time and only to what is committed. So numbers are committed
in order, however the endings were, and no record can turn up behind a cursor.
"""

from collections.abc import Mapping
from typing import Any, cast

import attrs
import msgspec

from .._values import json
from .._values.errors import ConfigError
from .._values.events import TurnFinished
from .._values.progress import Progress
from .._values.results import TurnStatus
from .._values.serial import load_event
from .._values.usage import Usage
from ._database import Connection, delete

BATCH = 500


@attrs.frozen(kw_only=True)
class UsageRecord:
    """What an ended turn used, as `Store.read_usage` gives it.

    Attributes:
        cursor: As `after=`, it gives the records after this one. No other record ever has it.
        turn_id: The turn's id, which may be used again once its conversation is deleted.
        metadata: What the turn was started with, less the web app's `ag_ui`.
        status: How it ended. One that was deleted while interrupted is `"stopped"`.
        usage: With that of its sub-agents, which have no records of their own.
        ended_at: In Unix seconds.
    """

    cursor: str
    turn_id: str
    metadata: Mapping[str, Any] = attrs.field(hash=False)
    status: TurnStatus
    usage: Usage
    ended_at: float


def parse_cursor(cursor: str) -> int:
    if not (isinstance(cursor, str) and len(cursor) == 16 and cursor.isdecimal()):
        raise _invalid_cursor()
    return int(cursor)


def _invalid_cursor() -> ConfigError:
    return ConfigError(
        "This is not the cursor of one of this store's usage records.",
        code="invalid_cursor",
        next_action="Pass the .cursor of a record that read_usage gave.",
    )


def _last_number(db: Connection, at_least: int) -> int:
    """Also takes the readers' lock."""
    [(last,)] = db.execute(f"SELECT number FROM agentloop_usage_counter{db.for_update}")
    if last < at_least:  # it would skip records that are yet to come
        raise _invalid_cursor()
    return int(last)


def copy_from_turns(db: Connection, clause: str, *parameters: object) -> None:
    """The clause must lock its rows, so that only one process copies each."""
    rows = db.execute(
        "SELECT id, metadata, outcome, progress, finished_at FROM agentloop_turns"
        f" WHERE has_usage_record = 0 AND {clause}",
        parameters,
    )
    records = []
    for turn_id, metadata, outcome, progress, finished_at in rows:
        kept = {key: value for key, value in json.loads(metadata).items() if key != "ag_ui"}
        if outcome:
            end = cast("TurnFinished", load_event(outcome))
        else:
            usage = msgspec.json.decode(progress, type=Progress).usage_if_abandoned()
            end = TurnFinished(status="stopped", usage=usage)
        body = json.dumps([kept, end.status, end.usage]).decode()
        records.append((turn_id, body, finished_at or db.now()))
    db.execute_many("INSERT INTO agentloop_usage VALUES (?, ?, ?, NULL)", records)
    mark = "UPDATE agentloop_turns SET has_usage_record = 1 WHERE id = ?"
    db.execute_many(mark, [row[:1] for row in rows])


def number_some(db: Connection, after: int, limit: int) -> int:
    """Give numbers to the records of the turns that ended first, and count them."""
    last = _last_number(db, after)
    # A turn that another has locked is left for the next read: a deletion may be copying it.
    lock = db.for_update and f"{db.for_update} SKIP LOCKED"
    copy_from_turns(db, f"finished_at IS NOT NULL ORDER BY finished_at LIMIT ?{lock}", limit)
    rows = db.execute(
        f"SELECT {db.row_id} FROM agentloop_usage WHERE number IS NULL ORDER BY ended_at LIMIT ?",
        [limit],
    )
    if rows:
        db.execute_many(
            f"UPDATE agentloop_usage SET number = ? WHERE {db.row_id} = ?",
            [(number, row) for number, (row,) in enumerate(rows, last + 1)],
        )
        db.execute("UPDATE agentloop_usage_counter SET number = ?", [last + len(rows)])
    return len(rows)


def read_page(db: Connection, after: int, limit: int) -> list[UsageRecord]:
    page = []
    for number, turn_id, body, ended_at in db.execute(
        "SELECT number, turn_id, body, ended_at FROM agentloop_usage"
        " WHERE number > ? ORDER BY number LIMIT ?",
        [after, limit],
    ):
        metadata, status, usage = json.loads(body)
        page.append(
            UsageRecord(
                cursor=f"{number:016}",
                turn_id=turn_id,
                metadata=metadata,
                status=status,
                usage=msgspec.convert(usage, Usage),
                ended_at=ended_at,
            )
        )
    return page


def prune_some(db: Connection, through: int) -> bool:
    """Whether there may be more."""
    _last_number(db, through)
    [(first,)] = db.execute("SELECT MIN(number) FROM agentloop_usage WHERE number > 0")
    end = min(through, first + BATCH - 1) if first else through
    delete(db, "agentloop_usage", "number <= ?", end)
    return bool(end < through)
