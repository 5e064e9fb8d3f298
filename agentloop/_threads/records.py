"""What is stored with a thread's turns, and reading its turns and messages back."""

import contextlib
import re
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs

from .._values.history import approved_calls, interrupted
from .._values.messages import AssistantMessage, Message, ToolCall, ToolResultMessage, UserMessage
from .._values.notices import is_notice, outcome_in
from .._values.pausing import PendingCall
from ..store import Store, StoredMessage, TurnRecord

Json: TypeAlias = dict[str, Any]
T = TypeVar("T")
_BATCH = 100
PAGE_BYTES = 4 * 2**20
OUR_ID = re.compile(r"message-([0-9]{1,15})")  # what `id_at` gives


def notes_of(record: TurnRecord) -> Json:
    """What the app stored about the request. A turn that other code started has the defaults."""
    defaults: Json = {
        "run_id": record.id,
        "message_id": None,
        "tools": [],
        "calls": [],
        "replaces": None,
        "branch": "",
        "last_unnamed": 0,
        "state": None,
    }
    return {**defaults, **record.metadata.get("ag_ui", {})}


def ids_sent_in(record: TurnRecord) -> list[str | None]:
    """The client's ids of the messages that this turn brought."""
    notes = notes_of(record)
    return [notes["message_id"], *notes.get("earlier_ids", ())]


def replaced_by(record: TurnRecord) -> int | None:
    """The number of the first turn whose messages this one dropped, if it is an edit that did."""
    return None if record.is_undone else notes_of(record)["replaces"]


def pending_of(record: TurnRecord | None) -> Sequence[PendingCall]:
    return record.outcome.pending if record and record.outcome else ()


def branch_of(record: TurnRecord | None) -> str:
    """What goes before the ids of calls, so that an answer reaches only the call that was shown.

    After an edit, or in a thread that was deleted and begun again, the model may use an id again
    while a stale page still shows the first call. So each of those starts a branch, with a random
    name. A thread's first branch has none.
    """
    return str(notes_of(record)["branch"]) if record else ""


def as_shown(pending: Sequence[PendingCall], branch: str) -> list[PendingCall]:
    return [attrs.evolve(call, id=branch + call.id) for call in pending]


def id_at(position: int) -> str:
    """The id of a message to which no client gave one."""
    return f"message-{position}"


def result_id(call_id: str) -> str:
    return f"result-{call_id}"


def id_of(message: UserMessage, position: int, author: TurnRecord | None) -> str:
    """The client's own id if it gave one, so that the message is not new when it is sent back."""
    noted = notes_of(author)["message_id"] if author and message.source == "prompt" else None
    return message.client_id or noted or id_at(position)


async def pick_from_turns(
    store: Store, conversation_id: str, numbers: range, pick: Callable[[TurnRecord], T | None]
) -> list[T]:
    """What `pick` finds in those turns. Their records can be large, so few are held at once."""
    picked: list[T] = []
    for first in numbers[::_BATCH]:
        limit = min(_BATCH, numbers.stop - first)
        records = await store.read_turns(conversation_id, after=first - 1, limit=limit)
        picked += filter(None, map(pick, records))
    return picked


async def read_rows(
    store: Store, conversation: str, after: int = 0
) -> AsyncGenerator[StoredMessage]:
    while rows := await store.read_messages(conversation, after=after, max_bytes=PAGE_BYTES):
        after = rows[-1].position
        for row in rows:
            yield row


async def read_notices(
    store: Store, conversation: str, after: int, call_ids: Iterable[str]
) -> list[UserMessage]:
    """What is said of these background calls after that position, up to their outcomes."""
    found: list[UserMessage] = []
    if unended := set(call_ids):
        async with contextlib.aclosing(read_rows(store, conversation, after)) as rows:
            async for row in rows:
                if is_notice(notice := row.message) and notice.call_id in unended:
                    found.append(notice)
                    if notice.status:
                        unended.remove(notice.call_id)
                    if not unended:
                        break
    return found


def outcome_of(stand_in: ToolResultMessage, notice: UserMessage | None) -> ToolResultMessage:
    """Of a background call that is over. One that was cut off has no notice until the next turn."""
    if notice is None:
        return interrupted(ToolCall(stand_in.call_id, stand_in.name))
    return outcome_in(notice, stand_in.name)


def approved_in(message: Message) -> Iterator[tuple[ToolCall, ToolResultMessage | None]]:
    """The calls approved in sub-agents. A paused reply holds them, and later its result does."""
    records = []
    if isinstance(message, ToolResultMessage):
        records = [message.subagent_calls]
    elif isinstance(message, AssistantMessage):
        records = [
            approved_calls(x.id, x.subagent_history) for x in message.calls if x.subagent_history
        ]
    elif message.call_id:
        paused = approved_calls(message.call_id, message.subagent_history)
        records = [message.subagent_calls or paused]
    for reply, *rest in filter(None, records):
        assert isinstance(reply, AssistantMessage)
        results = {x.call_id: x for x in rest if isinstance(x, ToolResultMessage)}
        for call in reply.calls:
            yield call, results.get(call.id)
