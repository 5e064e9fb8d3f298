"""Finding the message that a client wants to replace."""

import re
from typing import TYPE_CHECKING, NamedTuple

from .._values.messages import UserMessage
from ._notes import notes_of, pick_from_turns

if TYPE_CHECKING:
    from ..store import Store, StoredMessage, TurnRecord

PAGE_BYTES = 4 * 2**20


class HeldMessage(NamedTuple):
    """A user's message that is still in its thread.

    Attributes:
        kept: How many messages come before it, and before the context that was sent with it.
        turn: The turn that wrote it.
        is_last: No prompt follows it.
    """

    kept: int
    turn: "TurnRecord"
    is_last: bool


def id_at(position: int) -> str:
    """The id of a message to which no client gave one."""
    return f"message-{position}"


async def find_message(store: "Store", latest: "TurnRecord", message_id: str) -> HeldMessage | None:
    """The newest user's message that clients know by this id."""

    def id_if_sender(record: "TurnRecord") -> str | None:
        notes = notes_of(record)
        ids = [notes["message_id"], *notes.get("earlier_ids", ())]
        return record.id if message_id in ids else None

    conversation = latest.conversation_id
    numbers = range(1, latest.number + 1)
    senders = set(await pick_from_turns(store, conversation, numbers, id_if_sender))
    if not (senders or re.fullmatch(r"message-[0-9]+", message_id)):
        return None  # the usual case, for which no message need be read
    found: tuple[int, str] | None = None
    after, kept, is_last = 0, 0, False
    while rows := await store.read_messages(conversation, after=after, max_bytes=PAGE_BYTES):
        after = rows[-1].position
        for row in rows:
            source = getattr(row.message, "source", None)
            if _is_known_as(row, message_id, senders):
                found, is_last = (kept, row.turn_id), True
            elif source == "prompt":
                is_last = False
            if source != "context":
                kept = row.position
    if found is None or (turn := await store.get_turn(found[1])) is None:
        return None
    return HeldMessage(found[0], turn, is_last)


def _is_known_as(row: "StoredMessage", message_id: str, senders: set[str]) -> bool:
    message = row.message
    if not (isinstance(message, UserMessage) and message.source in ("prompt", "steer")):
        return False
    if message.client_id:
        return message.client_id == message_id
    # An older release noted the id only on the turn.
    is_sent = message.source == "prompt" and row.turn_id in senders
    return is_sent or id_at(row.position) == message_id
