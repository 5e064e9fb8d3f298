"""Taking over a turn that has lost its owner, from the history and progress that it left."""

from collections.abc import Sequence

import attrs

from .._values.errors import StoreError, conversation_busy
from .._values.progress import TurnStart
from ._claims import require_id
from ._database import Connection
from ._journal import Journal, RunningTurn
from ._ownership import take_over
from ._reads import TurnRow, messages_after, require_turn
from ._recorder import Recorder
from ._records import StoredMessage


def require_ownerless(db: Connection, turn_id: str, *, may_be_queued: bool) -> TurnRow:
    turn = require_turn(db, turn_id)
    record = turn.record
    if record.outcome is not None:
        raise StoreError(
            f"Turn {turn_id!r} has already ended, as {record.status}.",
            code="turn_ended",
            next_action="Start a new turn in its conversation; answer a pause with answers=.",
        )
    if record.status == "running" or (record.status == "queued" and not may_be_queued):
        raise conversation_busy(record.conversation_id, turn_id)
    return turn


@attrs.frozen(kw_only=True)
class InterruptedTurn:
    """A turn that has lost its owner, as its next owner found it.

    Attributes:
        is_queued: A task queue chose that owner, and will choose the next if this one is lost.
    """

    turn: TurnRow
    stored: Sequence[StoredMessage]
    is_queued: bool

    @staticmethod
    async def find(recorder: Recorder, turn_id: str) -> "InterruptedTurn":
        def read(db: Connection) -> InterruptedTurn:
            turn = require_ownerless(db, turn_id, may_be_queued=False)
            return InterruptedTurn.of(db, turn, is_queued=False)

        require_id("turn_id", turn_id)
        return await recorder.database.read(read)

    @staticmethod
    def of(db: Connection, turn: TurnRow, *, is_queued: bool) -> "InterruptedTurn":
        stored = messages_after(db, turn.record.conversation_id, 0)
        return InterruptedTurn(turn=turn, stored=stored, is_queued=is_queued)

    @property
    def start(self) -> TurnStart:
        return TurnStart(
            id=self.turn.record.id,
            conversation_id=self.turn.record.conversation_id,
            history=[row.message for row in self.stored],
            last_seq=self.turn.record.last_seq,
            progress=self.turn.progress,
        )

    def open_journal(self, recorder: Recorder, turn: RunningTurn) -> Journal:
        record, progress = self.turn.record, self.turn.progress
        return Journal(recorder, turn, record.conversation_id, self.stored, progress.unreported)

    async def claim(self, recorder: Recorder, journal: Journal) -> None:
        await recorder.claim(
            journal, lambda db, entry: take_over(db, entry, self.turn, self.is_queued)
        )
