"""Turns that a task queue hands to workers: what their clients and workers ask of the store.

A turn is written first, and counts as queued only for a while, until the queue has accepted it. So
if its client dies between the two, it shows as interrupted and blocks its conversation no longer.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from .._tools.definition import client_tool
from .._tools.tools import Tool
from .._turn.driver import Driver
from .._values import json
from .._values.events import TurnFinished
from .._values.messages import AssistantMessage, Message, ToolCall, ToolResultMessage
from .._values.pausing import PendingCall
from .._values.results import ErrorInfo
from ._claims import NewTurn
from ._database import Connection
from ._following import wait_for_news
from ._ownership import FOR_GOOD, abandon, queue_until
from ._reads import find_turn, messages_after, require_turn
from ._resuming import InterruptedTurn, last_reply_in, require_ownerless
from ._store import Store
from ._writes import Progress

_ACCEPT_SECONDS = 60


async def submit(store: Store, found: NewTurn, driver: Driver, tools: Iterable[Tool]) -> None:
    """Write a turn that has no owner yet, with those of its tools that its caller runs."""
    journal = found.open_journal(store._recorder, driver, lambda reason, after_step: None)
    entry = attrs.evolve(journal.entry(), lease=0)
    driver.state.journal = driver.state.outbox.tap = None
    client_tools = json.dumps([tool._spec for tool in tools if tool.runs_on_client]).decode()

    def work(db: Connection) -> str | None:
        ended = found.begin(db, entry)
        db.execute(
            "UPDATE agentloop_turns SET queued_until = ?, client_tools = ? WHERE id = ?",
            [db.now() + _ACCEPT_SECONDS, client_tools, entry.turn_id],
        )
        return ended

    if ended := await store._database.write(work):
        store._signals.fire(ended)


async def check_resumable(store: Store, turn_id: str) -> None:
    await store._database.read(lambda db: require_ownerless(db, turn_id, may_be_queued=True))


async def mark_accepted(store: Store, turn_id: str) -> None:
    await store._database.write(lambda db: queue_until(db, turn_id, FOR_GOOD))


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

    has_failed = await store._database.write(work)
    store._signals.fire(turn_id)
    return has_failed


@attrs.frozen
class Assignment:
    """A turn that a worker is to take over, and the tools that its caller runs."""

    turn: InterruptedTurn
    client_tools: list[Tool]

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.turn.turn.record.metadata


async def find_assignment(store: Store, turn_id: str) -> Assignment | float | None:
    """The turn to take over; or the seconds left of its owner's lease; or `None` if it is over."""

    def work(db: Connection) -> tuple[InterruptedTurn, str] | float | None:
        turn = require_turn(db, turn_id)
        if turn.record.outcome is not None:
            return None
        if turn.record.status == "running":
            return max(0, turn.lease_until - db.now())
        rows = db.execute("SELECT client_tools FROM agentloop_turns WHERE id = ?", [turn_id])
        return InterruptedTurn.of(db, turn, is_queued=True), rows[0][0]

    if not isinstance(found := await store._database.read(work), tuple):
        return found
    return Assignment(found[0], [client_tool(**spec) for spec in json.loads(found[1])])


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


async def wait_for_end(store: Store, turn_id: str) -> Ending:
    def work(db: Connection) -> Ending | None:
        turn = require_turn(db, turn_id)
        if (outcome := turn.record.outcome) is None:
            return None
        progress = Progress.of(turn)
        rows = messages_after(db, turn.record.conversation_id, 0, progress.length)
        pending = {call.id for call in outcome.pending}
        messages = [row.message for row in rows if row.position <= progress.length]
        # A later turn may have filled the gaps that a pause left.
        tail: list[Message] = []
        while pending and isinstance(result := messages[-1], ToolResultMessage):
            messages.pop()
            if result.call_id not in pending:
                tail.insert(0, result)
        if pending:
            messages[-1] = _as_it_paused(messages[-1], outcome.pending)
        return Ending(outcome, last_reply_in(messages, progress), messages + tail)

    while True:
        with store._signals.watch(turn_id) as changed:
            if ended := await store._database.read(work):
                return ended
            await wait_for_news(changed, store._database.backend.poll_seconds)
