"""Recording running turns.

Each write holds a turn's events and its history as they stood at one scheduling point, so the two
always agree. Deltas wait a moment, and all turns then share one transaction.
"""

import copy
import functools
import os
import time
from collections.abc import Callable, Sequence

import attrs
import trio
from trio_util import AsyncValue

from .._turn.state import TurnState
from .._values.events import Event, StepStarted, ToolFinished, ToolStarted, TurnFinished
from .._values.messages import Message
from .._values.serial import dump_event
from ._database import Connection, Database, Rounds, is_outage
from ._following import Signals
from ._reads import StopRequest
from ._records import StoredMessage
from ._writes import Entry, Progress, event_line, record, taken_over

_BATCH_SECONDS = 0.025
_TURNS_PER_STATEMENT = 500  # SQLite before 3.32 takes 999 parameters
_MAX_UNWRITTEN_CHARACTERS = 2**20


Stop = Callable[[str, bool], None]  # a reason, and whether to let the step finish


def _stop_asked_of(state: TurnState) -> StopRequest | None:
    if state.stop_reason is None or state.error is not None or state.is_handed_over:
        return None
    return StopRequest.storable(state.stop_reason, not state.stopping)


class Journal:
    """One turn's part of the store, and what has yet to be written of it. It attaches itself."""

    def __init__(
        self,
        recorder: "Recorder",
        state: TurnState,
        conversation_id: str,
        stored: Sequence[StoredMessage],
        stop: Stop,
    ) -> None:
        state.journal = state.outbox.tap = self
        self.state = state
        self._stop = stop
        # Asked for during a hand-over, so it is for the next owner.
        self._late_stop: StopRequest | None = None
        self.error: Exception | None = None
        self._recorder = recorder
        self._conversation_id = conversation_id
        self._owner = os.urandom(12).hex()
        self._lease = recorder.lease
        self._lines: list[str] = []
        self._characters = 0
        self._room = trio.lowlevel.ParkingLot()
        self._outcome: TurnFinished | None = None
        self._is_closed = False
        self.unreported: set[str] = set()
        # What the store has, from the first message that may still change.
        self._settled = min(len(stored), state.transcript.settled)
        self._written = {row.position: row.message for row in stored[self._settled :]}

    def stop(self, reason: str, after_step: bool) -> None:
        if self.state.is_handed_over:
            first = self._late_stop or StopRequest.storable(reason, True)
            self._late_stop = StopRequest(first.reason, first.after_step and after_step)
        self._stop(reason, after_step)

    def blocker(self) -> trio.lowlevel.ParkingLot | None:
        return self._room if self._characters > _MAX_UNWRITTEN_CHARACTERS else None

    def wake(self) -> None:
        self._room.unpark_all()

    def record(self, event: Event) -> None:
        if isinstance(event, ToolStarted):
            self.unreported.add(event.call_id)
        elif isinstance(event, ToolFinished):
            self.unreported.discard(event.call_id)
        elif isinstance(event, StepStarted):
            self.unreported.clear()
        if not self._is_closed:
            line = event_line(time.time(), dump_event(event))
            self._lines.append(line)
            self._characters += len(line)
            self._recorder.note(self)

    def note(self) -> None:
        self._recorder.note(self)

    async def commit(self) -> None:
        """Write all that has happened. If that fails, so does the turn."""
        self._recorder.note(self)
        await self._recorder.rounds.join()

    async def finish(self, outcome: TurnFinished) -> Exception | None:
        """Write the rest, and the outcome. Returns the error if that fails."""
        outbox = self.state.outbox
        self._outcome = attrs.evolve(
            outcome, turn_id=self.state.id, step=outbox.step, seq=outbox.seq + 1
        )
        self.record(self._outcome)
        await self.release()
        return self.error

    async def release(self) -> None:
        """Write the rest, and give up the turn."""
        self._is_closed, self._lease = True, 0
        try:
            late_stop = self._late_stop
            await self.commit()
            while self._late_stop != late_stop:  # it came during that write
                late_stop = self._late_stop
                await self.commit()
        finally:
            self._recorder.forget(self)

    def entry(self) -> Entry:
        state = self.state
        current = dict(enumerate(state.transcript.since(self._settled), self._settled + 1))
        changed: dict[int, Message | None] = {
            position: message
            for position, message in current.items()
            if message is not self._written.get(position)
        }
        return Entry(
            turn_id=state.id,
            conversation_id=self._conversation_id,
            owner=self._owner,
            lease=self._lease,
            last_seq=self._outcome.seq if self._outcome else state.outbox.seq,
            lines=list(self._lines),
            messages=changed,
            progress=Progress(
                step=state.outbox.step,
                is_asking=state.is_asking,
                cut_steps=state.cut_steps,
                calls_made=state.calls_made,
                invalid_outputs=state.invalid_outputs,
                length=self._settled + len(current),
                has_replied=state.transcript.last_reply is not None,
                unreported=tuple(self.unreported),
                steers=len(state.transcript.steers),
                usage=state.usage,
            ),
            outcome=self._outcome,
            settled=state.transcript.settled,
            stop=self._late_stop or _stop_asked_of(state),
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
            self.stop(*stop_request)

    def note_failure(self, error: Exception) -> None:
        self.error = error
        if not self.state.work_ended and not self.state.stopping:
            self.state.fail(error)


class Recorder:
    """Writes every running turn's journal, and keeps its lease fresh."""

    def __init__(self, database: Database, signals: Signals, lease: float) -> None:
        self.lease = lease
        self.rounds = Rounds(self._write_unwritten)
        self.journals: dict[str, Journal] = {}
        self._database = database
        self._signals = signals
        self._unwritten: dict[Journal, None] = {}
        self._has_unwritten = trio.Event()
        self._has_turns = AsyncValue(False)

    async def claim(
        self, journal: Journal, work: Callable[[Connection, Entry], StopRequest | None]
    ) -> None:
        """Make the journal's first write, which `work` may refuse, and go on recording it."""
        entry = journal.entry()
        stop_request = await self._database.write(lambda db: work(db, entry))
        if replaced := self.journals.get(journal.state.id):  # it will make no write to learn from
            replaced.note_failure(taken_over(journal.state.id))
        self.journals[journal.state.id] = journal
        self._has_turns.value = True
        journal.note_written(entry, stop_request)
        self._signals.fire(journal.state.id)

    def note(self, journal: Journal) -> None:
        if journal not in self._unwritten and self.journals.get(journal.state.id) is journal:
            self._unwritten[journal] = None
            self._has_unwritten.set()

    def forget(self, journal: Journal) -> None:
        self._unwritten.pop(journal, None)
        if self.journals.get(journal.state.id) is journal:
            del self.journals[journal.state.id]
        self._has_turns.value = bool(self.journals)
        self._signals.fire(journal.state.id)

    def hear(self, turn_id: str | None, is_stop: bool) -> None:
        """Take news from another process. A write brings back any stop request."""
        if is_stop:
            for journal in self.journals.values():
                if turn_id in (None, journal.state.id):
                    self.note(journal)
        if turn_id is None or turn_id not in self.journals:
            self._signals.fire(turn_id)

    async def write_in_batches(self) -> None:
        while True:
            await self._has_unwritten.wait()
            await trio.sleep(_BATCH_SECONDS)
            self._has_unwritten = trio.Event()
            await self.rounds.join()

    async def renew_leases(self) -> None:
        while True:
            await self._has_turns.wait_value(True)
            await trio.sleep(self.lease / 5)
            self._note_all()

    def _note_all(self) -> None:
        for journal in self.journals.values():
            self.note(journal)

    async def _write_unwritten(self) -> None:
        journals, self._unwritten = list(self._unwritten), {}
        if not journals:
            return
        entries = [journal.entry() for journal in journals]
        outcomes = await self._write(entries, _TURNS_PER_STATEMENT)
        for journal, entry, outcome in zip(journals, entries, outcomes, strict=True):
            if isinstance(outcome, Exception):
                journal.note_failure(outcome)
            else:
                journal.note_written(entry, outcome)
                if entry.lines:
                    self._signals.fire(entry.turn_id)

    async def _write(self, entries: list[Entry], size: int) -> list[StopRequest | Exception | None]:
        groups = [entries[start : start + size] for start in range(0, len(entries), size)]
        written = await self._database.write_each(
            [functools.partial(record, entries=group) for group in groups]
        )
        outcomes: list[StopRequest | Exception | None] = []
        for group, outcome in zip(groups, written, strict=True):
            if not isinstance(outcome, Exception):
                outcomes += outcome
            elif len(group) == 1 or is_outage(outcome):
                outcomes += [outcome, *(copy.copy(outcome) for _ in group[1:])]
            else:
                outcomes += await self._write(group, 1)  # one turn's fault is not another's
        return outcomes
