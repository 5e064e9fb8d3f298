"""Turns that a task queue hands to workers: what their clients and workers ask of the store.

A turn is written first, and counts as queued only for a while, until the queue has accepted it. So
if its client dies between the two, it shows as interrupted and blocks its conversation no longer.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import attrs

from .._values.errors import StoreError
from .._values.events import TurnFinished
from .._values.history import paused_in_background
from .._values.messages import AssistantMessage, Message, ToolCall, ToolResultMessage
from .._values.notices import without_last_notices
from .._values.pausing import PendingCall
from .._values.results import ErrorInfo
from ._claims import InterruptedTurn, NewTurn, require_ownerless
from ._database import Connection
from ._following import wait_for_news
from ._ownership import FOR_GOOD, abandon, queue_until
from ._reads import TurnRow, find_turn, messages_after, require_turn
from ._recorder import Journal
from ._store import Store, recorder_of

T = TypeVar("T")

_ACCEPT_SECONDS = 60


async def submit(store: Store, found: NewTurn, journal: Journal, client_tools: str) -> None:
    """Write a turn that has no owner yet, with the JSON of the tools that its caller runs."""
    recorder, entry = recorder_of(store), journal.entry()
    # Only the worker knows whether its agent has guards.
    progress = attrs.evolve(entry.progress, can_undo=found.cut_after is not None)
    entry = attrs.evolve(entry, lease=0, progress=progress, confirms=False)

    def work(db: Connection) -> None:
        begin_turn(db, entry)
        db.execute(
            "UPDATE agentloop_turns SET queued_until = ?, client_tools = ? WHERE id = ?",
            [db.now() + _ACCEPT_SECONDS, client_tools, entry.turn_id],
        )

    with found.beginning(recorder, journal) as begin_turn:
        await recorder.database.write(work)


async def check_resumable(store: Store, turn_id: str) -> None:
    await recorder_of(store).database.read(
        lambda db: require_ownerless(db, turn_id, may_be_queued=True)
    )


async def mark_accepted(store: Store, turn_id: str) -> None:
    await recorder_of(store).database.write(lambda db: queue_until(db, turn_id, FOR_GOOD))


async def fail_unless_running(store: Store, turn_id: str, error: ErrorInfo) -> bool:
    """End the turn as failed. False if it has an owner, or has ended in another way."""

    def work(db: Connection) -> bool:
        turn = find_turn(db, turn_id, lock=True)
        if turn is None or turn.record.status == "running":
            return False
        if turn.record.outcome is not None:
            return turn.record.outcome.error == error
        abandon(db, turn, error)
        return True

    has_failed = await recorder_of(store).database.write(work)
    recorder_of(store).signals.fire(turn_id)
    return has_failed


@attrs.frozen
class Assignment:
    """A turn that a worker is to take over, and the JSON of the tools that its caller runs."""

    turn: InterruptedTurn
    client_tools: str

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.turn.turn.record.metadata


async def find_assignment(store: Store, turn_id: str) -> Assignment | float | None:
    """The turn to take over; or the seconds left of its owner's lease; or `None` if it is over."""

    def work(db: Connection) -> Assignment | float | None:
        turn = require_turn(db, turn_id)
        if turn.record.outcome is not None:
            return None
        if turn.record.status == "running":
            left = turn.lease_until - db.now()
            return left if left > 0 else 1  # then it runs here, and will soon renew its lease
        rows = db.execute("SELECT client_tools FROM agentloop_turns WHERE id = ?", [turn_id])
        return Assignment(InterruptedTurn.of(db, turn, is_queued=True), rows[0][0])

    return await recorder_of(store).database.read(work)


class Ending(NamedTuple):
    """A turn's last event, its last reply, and the history as it left it."""

    outcome: TurnFinished
    reply: AssistantMessage | None
    messages: list[Message]


def _as_it_paused(reply: Message, pending: Sequence[PendingCall]) -> Message:
    """The reply without a later turn's approvals and edits."""
    assert isinstance(reply, AssistantMessage)
    by_id, parts = {call.id: call for call in pending}, []
    for part in reply.content:
        if isinstance(part, ToolCall) and (was := by_id.get(part.id)):
            if was.kind == "approval":
                part = attrs.evolve(part, approval="asked")
            if was.arguments != part.arguments:
                part = attrs.evolve(part, arguments=was.arguments)
        parts.append(part)
    return attrs.evolve(reply, content=parts)


def _with_gaps_again(stored: list[Message], pending: Sequence[PendingCall]) -> list[Message]:
    """A paused turn's history, without the results that a later turn has given its open calls."""
    open_ids = {x.id for x in pending} - {x.id for x in paused_in_background(stored)}
    messages = list(without_last_notices(stored))
    tail = stored[len(messages) :]
    while isinstance(last := messages.pop(), ToolResultMessage):
        if last.call_id not in open_ids:
            tail.insert(0, last)
    return [*messages, _as_it_paused(last, pending), *tail]


def _require_messages_held(db: Connection, turn: TurnRow) -> None:
    record = turn.record
    if db.execute(
        "SELECT 1 FROM agentloop_turns"
        " WHERE conversation_id = ? AND number > ? AND cut_after < ? LIMIT 1",
        [record.conversation_id, record.number, turn.progress.length],
    ):
        raise StoreError(
            f"Turn {record.id!r} ended as {record.status}, but a later turn has dropped messages "
            "of its result.",
            code="messages_dropped",
            next_action="Read its outcome with store.get_turn, or its events with follow.",
        )


async def wait_for_end(store: Store, turn_id: str) -> None:
    await _wait_for(store, turn_id, lambda db: require_turn(db, turn_id).record.outcome)


async def wait_for_ending(store: Store, turn_id: str) -> Ending:
    def work(db: Connection) -> Ending | None:
        turn = require_turn(db, turn_id)
        if (outcome := turn.record.outcome) is None:
            return None
        _require_messages_held(db, turn)
        progress = turn.progress
        rows = messages_after(db, turn.record.conversation_id, 0, progress.length)
        messages = [row.message for row in rows if row.position <= progress.length]
        if outcome.pending:
            messages = _with_gaps_again(messages, outcome.pending)
        return Ending(outcome, progress.last_reply_in(messages), messages)

    return await _wait_for(store, turn_id, work)


async def _wait_for(store: Store, turn_id: str, work: Callable[[Connection], T | None]) -> T:
    while True:
        with recorder_of(store).signals.watch(turn_id) as changed:
            if ended := await recorder_of(store).database.read(work):
                return ended
            await wait_for_news(changed, recorder_of(store).database.backend.poll_seconds)
