"""Reading a conversation a page at a time, without joining two versions of it."""

import functools
from collections import deque
from typing import NamedTuple, Self

import trio

from .._hosts.crossings import either_loop
from .._values.errors import StoreError
from .._values.messages import Message, ToolResultMessage
from ._database import Connection, Database
from ._reads import StoredMessage, messages_after, messages_within

_PAGE_BYTES = 2**20


class _Place(NamedTuple):
    """How far a reader has come.

    Attributes:
        turn: The latest turn's number, start and id, when the last page was read.
        open_step: By position, what was read and may change with no edit. `None` is a gap.
    """

    position: int
    turn: tuple[int, float, str] | None
    open_step: dict[int, Message | None]
    is_end: bool = False


def _read_page(
    conversation_id: str, place: _Place, limit: int, db: Connection
) -> tuple[list[StoredMessage], _Place]:
    if _has_changed(db, conversation_id, place):
        raise StoreError(
            f"Conversation {conversation_id!r} was changed or deleted while it was being read.",
            code="conversation_changed",
            next_action="Discard what you have read of it, and read it again.",
        )
    latest = db.execute(
        "SELECT number, started_at, id FROM agentloop_turns WHERE conversation_id = ?"
        " ORDER BY number DESC LIMIT 1",
        [conversation_id],
    )
    rows = messages_within(db, conversation_id, place.position, limit, _PAGE_BYTES)
    position, step = place.position, dict(place.open_step)
    for row in rows:
        step |= dict.fromkeys(range(position + 1, row.position))
        if not isinstance(row.message, ToolResultMessage):
            step = {row.position: row.message}
        elif row.message.status == "interrupted":  # as a running call's result is
            step[row.position] = row.message
        position = row.position
    has_more = db.execute(
        "SELECT 1 FROM agentloop_messages WHERE conversation_id = ? AND position > ? LIMIT 1",
        [conversation_id, position],
    )
    return rows, _Place(position, latest[0] if latest else None, step, is_end=not has_more)


def _has_changed(db: Connection, conversation_id: str, place: _Place) -> bool:
    for position, seen in place.open_step.items():
        now = messages_after(db, conversation_id, position - 1, 1)
        if seen != (now[0].message if now and now[0].position == position else None):
            return True
    if place.turn is None:
        return False
    turns = db.execute(
        "SELECT number, started_at, id, cut_after FROM agentloop_turns"
        " WHERE conversation_id = ? AND number >= ? ORDER BY number",
        [conversation_id, place.turn[0]],
    )
    if not turns or turns[0][:3] != place.turn:  # deleted, and perhaps begun again
        return True
    return any(cut is not None and cut < place.position for *_, cut in turns[1:])


class Pages:
    """Gives one version of a conversation, or raises `conversation_changed`."""

    def __init__(self, database: Database, conversation_id: str, after: int = 0) -> None:
        self._database = database
        self._conversation_id = conversation_id
        self._place = _Place(after, None, {})

    @either_loop
    async def read(self, limit: int) -> list[StoredMessage]:
        """The next page. An empty one is the end."""
        if self._place.is_end:
            return []
        rows, self._place = await self._database.read(
            functools.partial(_read_page, self._conversation_id, self._place, min(limit, 2**62))
        )
        return rows


class Messages:
    """A class, because a generator that is left early would be finalised late."""

    def __init__(self, pages: Pages, page_size: int) -> None:
        self._read = functools.partial(pages.read, page_size)
        self._page: deque[StoredMessage] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        if trio.lowlevel.in_trio_task():
            await trio.lowlevel.checkpoint_if_cancelled()
        if not self._page:
            self._page.extend(await self._read())
        if not self._page:
            raise StopAsyncIteration
        return self._page.popleft().message
