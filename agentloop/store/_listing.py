"""Conversations by their latest turn, under their titles.

Triggers keep the rows of `agentloop_listing` (see `_schema`). A title there is a JSON string, since
PostgreSQL's text cannot hold a NUL. NULL means that it has to be read from the messages.
"""

import base64
from collections.abc import Iterable, Sequence

import msgspec

from .._values import json
from .._values.errors import ConfigError
from .._values.messages import Message, UserMessage
from ._database import Connection
from ._reads import ConversationRecord, latest_turn, messages_within

_TITLE_CHARACTERS = 100
_SEARCH_BYTES = 64 * 2**10
# It sorts after every other character, and no id holds it, as it is not printable.
LAST_CHARACTER = "\U0010ffff"


def title_among(messages: Iterable[Message | None]) -> str | None:
    """How the first prompt begins; `None` if there is no prompt."""
    for message in messages:
        if isinstance(message, UserMessage) and message.source == "prompt":
            return message.text[:_TITLE_CHARACTERS]
    return None


def set_title(db: Connection, conversation_id: str, title: str) -> None:
    db.execute(
        "UPDATE agentloop_listing SET title = ? WHERE id = ?",
        [json.dumps(title).decode(), conversation_id],
    )


def save_titles(db: Connection, records: Sequence[ConversationRecord]) -> None:
    """Store the titles that `read_page` found, except where a turn has started since."""
    db.execute_many(
        "UPDATE agentloop_listing SET title = ? WHERE id = ? AND updated_at = ?",
        [(json.dumps(each.title).decode(), each.id, each.updated_at) for each in records],
    )


def parse_cursor(cursor: str) -> tuple[float, str]:
    try:
        time, id = msgspec.json.decode(
            base64.urlsafe_b64decode(cursor + "=="), type=tuple[float, str]
        )
        if id.isprintable():
            return time, id
    except (TypeError, ValueError, msgspec.DecodeError):
        pass
    raise ConfigError(
        "before= is not a cursor.",
        code="invalid_cursor",
        next_action="Pass the .cursor of the last record of a page, or None for the first page.",
    )


def _cursor(updated_at: float, id: str) -> str:
    return base64.urlsafe_b64encode(json.dumps([updated_at, id])).decode().rstrip("=")


def read_page(
    db: Connection, prefix: str, before: tuple[float, str] | None, limit: int
) -> tuple[list[ConversationRecord], list[ConversationRecord]]:
    """A page, and those of its records whose titles are worth saving."""
    # With a prefix, "+ 0" keeps the planner off the index by time, which holds everyone's rows.
    time = "updated_at + 0" if prefix else "updated_at"
    conditions, parameters = ["TRUE"], list[object]()
    if prefix:
        conditions.append("id >= ? AND id < ?")
        parameters += [prefix, prefix + LAST_CHARACTER]
    if before:
        conditions.append(f"({time}, id) < (?, ?)")
        parameters += before
    page, unsaved = [], []
    for id, updated_at, title in db.execute(
        f"SELECT id, updated_at, title FROM agentloop_listing WHERE {' AND '.join(conditions)}"
        f" ORDER BY {time} DESC, id DESC LIMIT ?",
        [*parameters, limit],
    ):
        record = ConversationRecord(
            id=id,
            title=_find_title(db, id) if title is None else json.loads(title),
            updated_at=updated_at,
            cursor=_cursor(updated_at, id),
        )
        page.append(record)
        # Until the turn has ended, a guard may still take the prompt out.
        if title is None and (turn := latest_turn(db, id)) and turn.record.outcome:
            unsaved.append(record)
    return page, unsaved


def _find_title(db: Connection, conversation_id: str) -> str:
    after = 0
    while rows := messages_within(db, conversation_id, after, 4, _SEARCH_BYTES):
        if (title := title_among(row.message for row in rows)) is not None:
            return title
        after = rows[-1].position
    return ""
