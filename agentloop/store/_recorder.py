"""Writing every running turn's journal. Deltas wait a moment, and then share one transaction."""

import copy
import functools
from collections.abc import Callable
from typing import Protocol

import trio
from trio_util import AsyncValue

from .._values.progress import StopRequest
from .._values.results import ErrorInfo, TurnStatus
from ._database import Connection, Database, Rounds, is_outage
from ._following import Signals
from ._ownership import fail_own
from ._writes import Entry, record, taken_over

RETRY_SECONDS = 0.1
_BATCH_SECONDS = 0.025
_TURNS_PER_STATEMENT = 500  # SQLite before 3.32 takes 999 parameters


class Writer(Protocol):
    """A `Journal`, as the recorder and the store need it."""

    turn_id: str
    owner: str

    def entry(self) -> Entry: ...

    def note_written(self, entry: Entry, stop_request: StopRequest | None) -> None: ...

    def note_failure(self, error: Exception) -> None: ...

    async def request_stop(self, request: StopRequest) -> bool: ...


class Recorder:
    """Writes the journals of a store's running turns, and keeps their leases fresh."""

    def __init__(self, database: Database, lease: float) -> None:
        self.database = database
        self.signals = Signals()
        self.lease = lease
        self.rounds = Rounds(self._write_unwritten)
        self.journals: dict[str, Writer] = {}
        self._unwritten: dict[Writer, None] = {}
        self._has_unwritten = trio.Event()
        self._has_turns = AsyncValue(False)
        # By owner, the turns that were reported as failed, but are not yet stored as that.
        self._failed: dict[str, tuple[str, ErrorInfo]] = {}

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
            self.signals.fire(None)  # followers then find the store closed

    async def claim(
        self, journal: Writer, work: Callable[[Connection, Entry], StopRequest | None]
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

    def note(self, journal: Writer) -> None:
        if journal not in self._unwritten and self.journals.get(journal.turn_id) is journal:
            self._unwritten[journal] = None
            self._has_unwritten.set()

    def forget(self, journal: Writer) -> None:
        self._unwritten.pop(journal, None)
        if self.journals.get(journal.turn_id) is journal:
            del self.journals[journal.turn_id]
        if journal.owner not in self._failed:
            self.database.live_owners.discard(journal.owner)
        self._has_turns.value = bool(self.journals)
        self.signals.fire(journal.turn_id)

    def end_later(self, turn_id: str, owner: str, error: ErrorInfo) -> None:
        self._failed[owner] = turn_id, error
        self.database.live_owners.add(owner)
        self._has_unwritten.set()

    async def end_as_failed(self, journal: Writer, error: ErrorInfo) -> TurnStatus | None:
        """End a turn with the smallest write, and give its stored status. `None` if not known."""
        self.end_later(journal.turn_id, journal.owner, error)
        self.forget(journal)  # or a renewal of its lease could yet store another outcome
        return (await self._write_failures()).get(journal.owner)

    async def _write_failures(self) -> dict[str, TurnStatus | None]:
        """Returns by owner what `fail_own` gave. What fails is tried again until it works."""
        due, ended = dict(self._failed), {}
        works = [functools.partial(fail_own, *each, owner) for owner, each in due.items()]
        for owner, outcome in zip(due, await self.database.write_each(works), strict=True):
            if isinstance(outcome, Exception):
                self._has_unwritten.set()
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
            await self._has_unwritten.wait()
            await trio.sleep(RETRY_SECONDS if self._failed else _BATCH_SECONDS)
            self._has_unwritten = trio.Event()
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
