"""Recent conversations' messages, kept so that a next turn reads only what is new.

A later turn rewrites only from the last reply on, or else records that it has cut the history.
So what precedes that reply is still true if the same turn is there, and none since has cut.
"""

from collections import OrderedDict
from typing import Any

import attrs
import trio

from .._values.messages import AssistantMessage, Message
from ._database import Connection
from ._reads import StoredMessage, TurnRow, decode_rows, message_rows

_MAX_BYTES = 32 * 2**20
_BYTES_PER_MESSAGE = 400  # what its objects take, beyond its JSON
_IDLE_SECONDS = 600


@attrs.define(eq=False)
class Reading:
    """A conversation's messages as they stood after one turn. The lists never change.

    Attributes:
        sizes: The bytes of the first 0, 1, 2... rows.
        prepared: What the turn that began from this made of it for its model, for the next turn.
    """

    turn: TurnRow | None = None
    rows: list[StoredMessage] = attrs.Factory(list)
    messages: list[Message] = attrs.Factory(list)
    sizes: list[int] = attrs.Factory(lambda: [0])
    prepared: Any = None

    def brought_up_to(self, db: Connection, latest: TurnRow | None) -> "Reading":
        if latest is None:
            return Reading()
        count = self._still_true(db)
        after = self.rows[count - 1].position if count else 0
        fetched = message_rows(db, latest.record.conversation_id, after)
        rows, sizes = decode_rows(fetched), self.sizes[: count + 1]
        for *_, body in fetched:
            sizes.append(sizes[-1] + len(body) + _BYTES_PER_MESSAGE)
        messages = self.messages[:count] + [row.message for row in rows]
        prepared = self.prepared if count else None
        return Reading(latest, self.rows[:count] + rows, messages, sizes, prepared)

    def _still_true(self, db: Connection) -> int:
        if self.turn is None:
            return 0
        seen = self.turn.record
        turns = db.execute(
            "SELECT id, owner, started_at, cut_after FROM agentloop_turns"
            " WHERE conversation_id = ? AND number >= ? ORDER BY number",
            [seen.conversation_id, seen.number],
        )
        is_same = turns and turns[0][:3] == (seen.id, self.turn.owner, seen.started_at)
        if not is_same or any(cut is not None for *_, cut in turns[1:]):
            return 0
        places = reversed(range(len(self.messages)))
        return next((i for i in places if isinstance(self.messages[i], AssistantMessage)), 0)


class Recent:
    """The latest `Reading` of each conversation, for as long as it is in use and there is room."""

    def __init__(self) -> None:
        self._kept = OrderedDict[str, tuple[Reading, int, float]]()  # with its size and expiry
        self._size = 0
        self._has_any = trio.Event()

    def get(self, conversation_id: str) -> Reading:
        return self._kept[conversation_id][0] if conversation_id in self._kept else Reading()

    def keep(self, conversation_id: str, reading: Reading, more_bytes: int = 0) -> None:
        self.forget(conversation_id)
        size = reading.sizes[-1] + more_bytes
        if reading.turn and reading.turn.record.outcome and size <= _MAX_BYTES:
            self._kept[conversation_id] = reading, size, trio.current_time() + _IDLE_SECONDS
            self._size += size
            self._has_any.set()
        while self._size > _MAX_BYTES:
            self.forget(next(iter(self._kept)))

    def forget(self, conversation_id: str) -> None:
        if conversation_id in self._kept:
            self._size -= self._kept.pop(conversation_id)[1]

    async def forget_idle(self) -> None:
        """Nothing tells of a deletion by another process, so nothing is kept for long."""
        try:
            while True:
                await self._has_any.wait()
                while self._kept:
                    oldest = next(iter(self._kept))
                    if (expiry := self._kept[oldest][2]) <= trio.current_time():
                        self.forget(oldest)
                    else:
                        await trio.sleep_until(expiry)
                self._has_any = trio.Event()
        finally:
            self._kept.clear()
