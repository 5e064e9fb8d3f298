"""One running turn's part of the store, and what has yet to be written of it.

Each write holds a turn's events and its history as they stood at one scheduling point, so the two
always agree. A write that fails loses nothing: the next one includes it.
"""

import copy
import os
import time
from collections.abc import Sequence
from typing import Protocol

import attrs
import trio

from .._values.errors import StoreError
from .._values.events import Event, StepStarted, ToolFinished, ToolStarted, TurnFinished
from .._values.messages import Message
from .._values.progress import Snapshot, StopRequest
from .._values.results import describe_error
from .._values.serial import dump_event
from ._database import is_outage
from ._reads import StoredMessage
from ._recorder import RETRY_SECONDS, Recorder
from ._writes import Entry, event_line

_MAX_UNWRITTEN_CHARACTERS = 2**20
_MAX_ENDING_SECONDS = 10


class RunningTurn(Protocol):
    @property
    def id(self) -> str: ...

    def snapshot(self, since: int) -> Snapshot: ...

    def stop(self, reason: str, after_step: bool) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Journal:
    """Takes a running turn's events, and gives the recorder an `Entry` of what is unwritten.

    Attributes:
        error: Why the last write failed, if it did.
    """

    def __init__(
        self,
        recorder: Recorder,
        turn: RunningTurn,
        conversation_id: str,
        stored: Sequence[StoredMessage],
        unreported: Sequence[str] = (),
    ) -> None:
        self.turn_id = turn.id
        self.owner = os.urandom(12).hex()
        self.error: Exception | None = None
        self._turn = turn
        self._recorder = recorder
        self._conversation_id = conversation_id
        self._lines: list[str] = []
        self._characters = 0
        self._room = trio.lowlevel.ParkingLot()
        self._unreported = set(unreported)
        # Kept here too, since a turn that is failing or handing over ignores it.
        self._stop_request: StopRequest | None = None
        self._outcome: TurnFinished | None = None
        self._is_closed = False
        self._failing_since = 0.0
        self._has_failed_turn = False
        # What the store has, from the first message that may still change.
        self._settled = min(len(stored), turn.snapshot(len(stored)).settled)
        self._written = {row.position: row.message for row in stored[self._settled :]}

    def stop(self, request: StopRequest) -> None:
        self._stop_request = request.following(self._stop_request)
        self._turn.stop(*request)

    def blocker(self) -> trio.lowlevel.ParkingLot | None:
        return self._room if self._characters > _MAX_UNWRITTEN_CHARACTERS else None

    def wake(self) -> None:
        self._room.unpark_all()

    def record(self, event: Event) -> None:
        if isinstance(event, ToolStarted):
            self._unreported.add(event.call_id)
        elif isinstance(event, ToolFinished):
            self._unreported.discard(event.call_id)
        elif isinstance(event, StepStarted):
            self._unreported.clear()
        line = event_line(time.time(), dump_event(event))
        self._lines.append(line)
        self._characters += len(line)
        self.note()

    def note(self) -> None:
        self._recorder.note(self)

    async def write(self) -> None:
        """Try once to write all that has happened. `error` then says how it went."""
        self.note()
        await self._recorder.rounds.join()

    async def commit(self) -> None:
        """Write all that has happened, or fail the turn. An outage is waited out for a lease."""
        await self.write()
        while self.error is not None and is_outage(self.error) and not self._has_failed_turn:
            await trio.sleep(RETRY_SECONDS)
            await self.write()
        if self.error is not None:
            self._fail_turn(self.error)

    async def finish(self, outcome: TurnFinished) -> Exception | None:
        """Write the rest, and the outcome. Returns the error if the store cannot say the same."""
        now = self._turn.snapshot(self._settled)
        self._outcome = attrs.evolve(
            outcome, turn_id=self.turn_id, step=now.progress.step, seq=now.seq + 1
        )
        self.record(self._outcome)
        try:
            with trio.CancelScope(shield=True):  # bounded by the patience
                await self._close(patience=min(self._recorder.lease, _MAX_ENDING_SECONDS))
            if (error := self.error) is None or _is_taken_over(error):
                return error
            # The caller will hear "failed" and may try again, so no recovery may go on with it.
            cause = outcome.error or describe_error(error)
            stored = await self._recorder.end_as_failed(self, cause)
            if stored is None:
                return _with_warning(error)
            return None if stored == outcome.status else error
        finally:
            self._recorder.forget(self)

    async def release(self) -> None:
        """Write the rest, and give up the turn."""
        try:
            await self._close(patience=0)
        finally:
            self._recorder.forget(self)

    async def _close(self, patience: float) -> None:
        self._is_closed = True
        while True:
            stop_request = self._stop_request
            await self.write()
            if self._stop_request != stop_request:  # it came during that write
                continue
            if self.error is None or not self._may_retry(patience):
                return
            await trio.sleep(RETRY_SECONDS)

    def entry(self) -> Entry:
        now = self._turn.snapshot(self._settled)
        if now.dropped_at is not None:  # the later messages have moved up, so write them afresh
            self._settled, self._written = min(self._settled, now.dropped_at), {}
            now = self._turn.snapshot(self._settled)
        changed: dict[int, Message | None] = {
            position: message
            for position, message in enumerate(now.messages, self._settled + 1)
            if message is not self._written.get(position)
        }
        return Entry(
            turn_id=self.turn_id,
            conversation_id=self._conversation_id,
            owner=self.owner,
            lease=0 if self._is_closed else self._recorder.lease,
            last_seq=self._outcome.seq if self._outcome else now.seq,
            lines=list(self._lines),
            messages=changed,
            progress=attrs.evolve(now.progress, unreported=tuple(self._unreported)),
            outcome=self._outcome,
            settled=now.settled,
            cut_after=now.dropped_at,
            stop=now.stop or self._stop_request,
        )

    def note_written(self, entry: Entry, stop_request: StopRequest | None) -> None:
        self.error = None
        del self._lines[: len(entry.lines)]
        self._characters = sum(map(len, self._lines))
        self._settled = entry.settled
        self._written = {
            position: message
            for position, message in (self._written | entry.messages).items()
            if position > entry.settled and message is not None
        }
        self.wake()
        if stop_request is not None:
            self.stop(stop_request)

    def note_failure(self, error: Exception) -> None:
        if self.error is None:
            self._failing_since = trio.current_time()
        self.error = error
        if not self._may_retry(self._recorder.lease):
            self._fail_turn(error)

    def _may_retry(self, patience: float) -> bool:
        may_pass = getattr(self.error, "code", "") in ("store_failed", "store_unavailable")
        return may_pass and trio.current_time() - self._failing_since < patience

    def _fail_turn(self, error: Exception) -> None:
        if not (self._has_failed_turn or self._is_closed):
            self._has_failed_turn = True
            self._turn.fail(error)

    async def request_stop(self, request: StopRequest) -> bool:
        """Stop the turn and store that, or raise. False if the turn is now another owner's."""
        self.stop(request)
        await self.write()
        if self.error is not None and not _is_taken_over(self.error):
            raise copy.copy(self.error) from self.error.__cause__
        return self.error is None


def _is_taken_over(error: Exception) -> bool:
    return isinstance(error, StoreError) and error.code == "turn_taken_over"


def _with_warning(error: Exception) -> Exception:
    if isinstance(error, StoreError):
        error.details["may_resume"] = True
        error.next_action += (
            " The turn's end is not stored yet, so a recovery may still go on with it. Before you"
            " try again, have store.request_stop succeed, or use the same conversation_id."
        )
    return error
