"""The turns behind one assistant message, which goes by the id of the first of them.

To `useChat` all that follows a prompt is one message, however often it paused for answers.
"""

from typing import TYPE_CHECKING

from .._branches import branch_of
from .._notes import notes_of
from .._turns import ThreadTurns

if TYPE_CHECKING:
    from ...store import TurnRecord


def reply_id(first: "TurnRecord") -> str:
    """Answers come inside this message, so its id names the branch, and its calls' ids need not."""
    return branch_of(first) + first.id


def _only_answers(record: "TurnRecord") -> bool:
    notes = notes_of(record)
    return bool(notes["calls"]) and notes["message_id"] is None


async def turns_up_to(turns: ThreadTurns, last: "TurnRecord") -> list["TurnRecord"]:
    reply = [last]
    while _only_answers(reply[0]) and (earlier := await turns.numbered(reply[0].number - 1)):
        reply.insert(0, earlier)
    return reply


async def turns_around(turns: ThreadTurns, record: "TurnRecord") -> list["TurnRecord"]:
    reply = await turns_up_to(turns, record)
    while (later := await turns.numbered(reply[-1].number + 1)) and _only_answers(later):
        reply.append(later)
    return reply
