"""Writing every running turn's journal. Deltas wait a moment, and then share one transaction.

Each write holds a turn's events and its history as they stood at one scheduling point, so the two
always agree. A write that fails loses nothing: the next one includes it.
"""

import copy
import functools
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import attrs
import trio
from trio_util import AsyncValue

from .._values.errors import StoreError
from .._values.events import (
    Event,
    ReasoningDelta,
    StepStarted,
    TextDelta,
    ToolBackgrounded,
    ToolFinished,
    ToolStarted,
    TurnFinished,
)
from .._values.messages import Message
from .._values.progress import Snapshot, StopRequest
from .._values.results import ErrorInfo, TurnStatus, describe_error
from .._values.serial import dump_event
from .._values.usage import Usage
from ._database import Connection, Database, Rounds, is_outage
from ._following import Follower, Signals, Tail
from ._ownership import fail_own
from ._reads import StoredMessage
from ._writes import Entry, event_line, record, taken_over

_RETRY_SECONDS = 0.1
_MAX_UNWRITTEN_CHARACTERS = 2**20
_MAX_ENDING_SECONDS = 10
_BATCH_SECONDS = 0.025
_STREAMED_SECONDS = 0.25  # for deltas that this process's followers have had already
_TURNS_PER_STATEMENT = 500  # SQLite before 3.32 takes 999 parameters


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
        recorder: "Recorder",
        turn: RunningTurn,
        conversation_id: str,
        stored: Sequence[StoredMessage],
        can_undo: bool,
        unreported: Sequence[str] = (),
    ) -> None:
        self.turn_id = turn.id
        self.owner = os.urandom(12).hex()
        self.error: Exception | None = None
        self.tail = Tail(self.owner)
        self._turn = turn
        self._recorder = recorder
        self._conversation_id = conversation_id
        self._can_undo = can_undo
        self._lines: list[str] = []
        self._characters = 0
        self._room = trio.lowlevel.ParkingLot()
        self._unreported = set(unreported)
        self._in_background: set[str] = set()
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
            self._unreported &= self._in_background
        elif isinstance(event, ToolBackgrounded):
            self._in_background.add(event.call_id)
        line = event_line(time.time(), dumped := dump_event(event))
        self._lines.append(line)
        self._characters += len(line)
        continues, eagerness = self.tail.add(event, dumped), self.tail.eagerness
        within = _BATCH_SECONDS
        if True in eagerness and continues:
            self._recorder.signals.fire(self.turn_id)
            if False not in eagerness and self.blocker() is None:
                within = _STREAMED_SECONDS
        elif True in eagerness and isinstance(event, TextDelta | ReasoningDelta):
            within = 0  # all that continues it waits for this write
        self._recorder.note(self, within)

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
            await trio.sleep(_RETRY_SECONDS)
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
            stored = await self._recorder.end_as_failed(self, cause, outcome.usage)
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
            await trio.sleep(_RETRY_SECONDS)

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
        can_undo = self._can_undo and now.awaits_guards
        return Entry(
            turn_id=self.turn_id,
            conversation_id=self._conversation_id,
            owner=self.owner,
            lease=0 if self._is_closed else self._recorder.lease,
            last_seq=self._outcome.seq if self._outcome else now.seq,
            lines=list(self._lines),
            messages=changed,
            progress=attrs.evolve(
                now.progress, unreported=tuple(self._unreported), can_undo=can_undo
            ),
            confirms=self._can_undo and not can_undo,
            outcome=self._outcome,
            settled=now.settled,
            cut_after=now.dropped_at,
            stop=now.stop or self._stop_request,
        )

    def note_written(self, entry: Entry, stop_request: StopRequest | None) -> None:
        self.error = None
        self.tail.note_written(len(entry.lines), entry.last_seq)
        del self._lines[: len(entry.lines)]
        self._characters = sum(map(len, self._lines))
        self._settled = entry.settled
        self._can_undo &= not entry.confirms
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


class Recorder:
    """Writes the journals of a store's running turns, and keeps their leases fresh."""

    def __init__(self, database: Database, lease: float) -> None:
        self.database = database
        self.signals = Signals()
        self.lease = lease
        self.rounds = Rounds(self._write_unwritten)
        self.journals: dict[str, Journal] = {}
        self._unwritten: dict[Journal, None] = {}
        self._until_batch = trio.CancelScope()
        self._shortest_wait = math.inf  # that anything in that batch has asked for
        self._has_turns = AsyncValue(False)
        # By owner, the turns that were reported as failed, but are not yet stored as that.
        self._failed: dict[str, tuple[str, ErrorInfo, Usage | None]] = {}

    def start(self, nursery: trio.Nursery) -> None:
        nursery.start_soon(self._write_in_batches)
        nursery.start_soon(self._renew_leases)
        nursery.start_soon(self.database.keep_erasing)
        nursery.start_soon(self.database.backend.listen, self.hear)

    async def aclose(self) -> None:
        try:
            await self._write_failures()  # the last chance
        finally:
            await self.database.aclose()
            self.signals.close()  # followers then find the store closed

    async def claim(
        self, journal: Journal, work: Callable[[Connection, Entry], StopRequest | None]
    ) -> None:
        """Make the journal's first write, which `work` may refuse, and go on recording it."""
        entry = journal.entry()
        stop_request = await self.database.write(lambda db: work(db, entry))
        if replaced := self.journals.get(journal.turn_id):
            # The old journal will not write again, so it would never find out that it has lost.
            replaced.note_failure(taken_over(journal.turn_id))
        self.journals[journal.turn_id] = journal
        self.database.live_owners.add(journal.owner)
        self._has_turns.value = True
        journal.note_written(entry, stop_request)
        self.note(journal)  # it may have been stopped or steered during that write
        self.signals.fire(journal.turn_id)

    def follow_eagerly(self, turn_id: str) -> Follower:
        return Follower(self.database, self.signals, self.journals, turn_id, 0, is_eager=True)

    def note(self, journal: Journal, within: float = _BATCH_SECONDS) -> None:
        if self.journals.get(journal.turn_id) is journal:
            self._unwritten[journal] = None
            self._write_within(within)

    def _write_within(self, seconds: float) -> None:
        if seconds < self._shortest_wait:
            self._shortest_wait, scope = seconds, self._until_batch
            wait = _RETRY_SECONDS if self._failed else seconds
            scope.deadline = min(scope.deadline, trio.current_time() + wait)

    def forget(self, journal: Journal) -> None:
        self._unwritten.pop(journal, None)
        if self.journals.get(journal.turn_id) is journal:
            del self.journals[journal.turn_id]
        if journal.owner not in self._failed:
            self.database.live_owners.discard(journal.owner)
        self._has_turns.value = bool(self.journals)
        self.signals.fire(journal.turn_id)

    def end_later(
        self, turn_id: str, owner: str, error: ErrorInfo, usage: Usage | None = None
    ) -> None:
        self._failed[owner] = turn_id, error, usage
        self.database.live_owners.add(owner)
        self._write_within(_RETRY_SECONDS)

    async def end_as_failed(
        self, journal: Journal, error: ErrorInfo, usage: Usage
    ) -> TurnStatus | None:
        """End a turn with the smallest write, and give its stored status. `None` if not known."""
        self.end_later(journal.turn_id, journal.owner, error, usage)
        self.forget(journal)  # or a renewal of its lease could yet store another outcome
        return (await self._write_failures()).get(journal.owner)

    async def _write_failures(self) -> dict[str, TurnStatus | None]:
        """Returns by owner what `fail_own` gave. What fails is tried again until it works."""
        due, ended = dict(self._failed), {}
        works = [functools.partial(fail_own, *each, owner) for owner, each in due.items()]
        for owner, outcome in zip(due, await self.database.write_each(works), strict=True):
            if isinstance(outcome, Exception):
                self._write_within(_RETRY_SECONDS)
                continue
            self._failed.pop(owner, None)
            self.database.live_owners.discard(owner)
            self.signals.fire(due[owner][0])
            ended[owner] = outcome
        return ended

    def hear(self, turn_id: str | None, is_stop: bool) -> None:
        """Take news from another process. A journal learns of a stop request by writing."""
        if is_stop:
            for journal in self.journals.values():
                if turn_id in (None, journal.turn_id):
                    self.note(journal)
        if turn_id is None or turn_id not in self.journals:
            self.signals.fire(turn_id)

    @trio.lowlevel.enable_ki_protection
    async def _write_in_batches(self) -> None:
        while True:
            with self._until_batch:
                await trio.sleep_forever()
            self._until_batch, self._shortest_wait = trio.CancelScope(), math.inf
            await self.rounds.join()
            if self._failed:
                await self._write_failures()

    async def _renew_leases(self) -> None:
        while True:
            await self._has_turns.wait_value(True)
            await trio.sleep(self.lease / 5)
            self._note_all()

    def _note_all(self) -> None:
        # Not inline: there, the loop's variable would keep the last turn alive after it ended.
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
                    self.signals.fire(entry.turn_id)

    async def _write(self, entries: list[Entry], size: int) -> list[StopRequest | Exception | None]:
        groups = [entries[start : start + size] for start in range(0, len(entries), size)]
        written = await self.database.write_each(
            [functools.partial(record, entries=group) for group in groups]
        )
        outcomes: list[StopRequest | Exception | None] = []
        for group, outcome in zip(groups, written, strict=True):
            if not isinstance(outcome, Exception):
                outcomes += outcome
            elif len(group) == 1 or is_outage(outcome):
                outcomes += [outcome, *(copy.copy(outcome) for _ in group[1:])]
            else:
                outcomes += await self._write(group, 1)  # so that one turn's fault fails no other
        return outcomes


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
