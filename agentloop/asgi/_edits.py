"""Finding the message that a client sends again, to replace it or to have it tried again."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from .._values.messages import Content, UserMessage
from ._notes import ids_sent_in, notes_of, pick_from_turns

if TYPE_CHECKING:
    from ..store import Store, StoredMessage, TurnRecord

PAGE_BYTES = 4 * 2**20
OUR_ID = re.compile(r"message-[0-9]+")  # what `id_at` gives


class HeldMessage(NamedTuple):
    """A user's message that is still in its thread.

    Attributes:
        kept: How many messages come before it, and before the context that was sent with it.
        turn: The turn that wrote it.
        last_turn: The last that worked on its reply. A prompt that a guard refused, or that an
            edit dropped, may have had turns since.
        is_last: No prompt follows it.
    """

    content: Sequence[Content]
    kept: int
    turn: "TurnRecord"
    last_turn: "TurnRecord"
    is_last: bool


class _Turn(NamedTuple):
    id: str
    message_id: str | None  # `None` if it only answered calls
    is_sender: bool


def id_at(position: int) -> str:
    """The id of a message to which no client gave one."""
    return f"message-{position}"


async def find_message(store: "Store", latest: "TurnRecord", message_id: str) -> HeldMessage | None:
    """The newest user's message that clients know by this id."""

    def summarise(record: "TurnRecord") -> _Turn:
        return _Turn(record.id, notes_of(record)["message_id"], message_id in ids_sent_in(record))

    conversation = latest.conversation_id
    turns = await pick_from_turns(store, conversation, range(1, latest.number + 1), summarise)
    senders = {turn.id for turn in turns if turn.is_sender}
    if not (senders or OUR_ID.fullmatch(message_id)):
        return None  # the usual case, for which no message need be read
    found: tuple[StoredMessage, int] | None = None
    # Counted, since positions have gaps where a crash left a call without its result.
    after, count, kept, is_last = 0, 0, 0, False
    while rows := await store.read_messages(conversation, after=after, max_bytes=PAGE_BYTES):
        after = rows[-1].position
        for row in rows:
            source, count = getattr(row.message, "source", None), count + 1
            if _is_known_as(row, message_id, senders):
                found, is_last = (row, kept), True
            elif source == "prompt":
                is_last = False
            if source != "context":
                kept = count
    if found is None or (turn := await store.get_turn(found[0].turn_id)) is None:
        return None
    (row, kept), last_id = found, turn.id
    own_ids, is_its_own = (message_id, notes_of(turn)["message_id"]), True
    for later in turns[turn.number :]:
        is_its_own = later.message_id in own_ids if later.message_id else is_its_own
        last_id = later.id if is_its_own else last_id
    last_turn = latest if last_id == latest.id else await store.get_turn(last_id)
    assert isinstance(row.message, UserMessage)
    return HeldMessage(row.message.content, kept, turn, last_turn or turn, is_last)


def _is_known_as(row: "StoredMessage", message_id: str, senders: set[str]) -> bool:
    message = row.message
    if not (isinstance(message, UserMessage) and message.source in ("prompt", "steer")):
        return False
    if message.client_id:
        return message.client_id == message_id
    # In a store that 0.1 wrote, the id is noted only on the turn.
    is_sent = message.source == "prompt" and row.turn_id in senders
    return is_sent or id_at(row.position) == message_id
