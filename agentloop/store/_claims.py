"""A turn's way into the store, new or taken over: read what it goes on from, then claim it."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from .._values import json
from .._values.checks import require
from .._values.errors import ConversationBusyError, HistoryError, StoreError, conversation_busy
from .._values.history import find_open_calls
from .._values.messages import Message
from .._values.metadata import encode_metadata
from .._values.notices import is_notice
from .._values.progress import TurnStart
from .._values.results import describe_error
from .._values.serial import dump_messages
from . import _edits
from ._database import Connection, is_outage
from ._listing import title_among
from ._ownership import begin, cut_off_paused, missing_results, take_over
from ._reads import StoredMessage, TurnRow, latest_turn, messages_after, require_turn, revision_of
from ._recent import Reading, Recent
from ._recorder import Journal, Recorder, RunningTurn
from ._writes import Entry


def require_id(setting: str, value: object) -> None:
    require(not inspect.isawaitable(value), setting, value, "a str. Await the call that gave it")
    # At 4 bytes each, 512 characters fit PostgreSQL's index rows (2,704) and notifications (8,000).
    is_id = isinstance(value, str) and 0 < len(value) <= 512 and value.isprintable()
    require(is_id, setting, value, "a str of 1 to 512 printable characters, such as str(uuid)")


@attrs.frozen(kw_only=True)
class NewTurn:
    """A conversation as a new turn found it. Without an id, the turn has one to itself.

    Attributes:
        cut_after: The position after which the claim drops the messages, for `keep=`.
        emptied: By position, the kept marks of pauses, without their sub-agents' histories.
        shared: If the claim undoes an interrupted edit, how many messages that edit had kept.
    """

    conversation_id: str | None
    metadata: str
    revision: str = ""
    previous: TurnRow | None = None
    stored: Sequence[StoredMessage] = ()
    history: Sequence[Message] = ()
    cut_after: int | None = None
    emptied: Mapping[int, Message] = attrs.Factory(dict)
    shared: int | None = None
    reading: Reading = attrs.Factory(Reading)
    recent: Recent | None = None

    @staticmethod
    async def find(
        recorder: Recorder,
        recent: Recent,
        conversation_id: str | None,
        metadata: Mapping[str, Any] | None,
    ) -> "NewTurn":
        encoded = encode_metadata(metadata)
        if conversation_id is None:
            return NewTurn(conversation_id=None, metadata=encoded)
        require_id("conversation_id", conversation_id)
        known = recent.get(conversation_id)
        found = await recorder.database.read(
            lambda db: NewTurn.read(db, conversation_id, encoded, known)
        )
        return attrs.evolve(found, recent=recent)

    @staticmethod
    def read(db: Connection, conversation_id: str, metadata: str, known: Reading) -> "NewTurn":
        revision = revision_of(db, conversation_id)
        previous = latest_turn(db, conversation_id)
        if previous and previous.is_running_or_queued:
            raise conversation_busy(conversation_id, previous.record.id)
        reading = known.brought_up_to(db, previous)
        stored, history = reading.rows, reading.messages
        shared = None
        if previous and previous.record.status == "interrupted" and previous.progress.can_undo:
            shared = _edits.cut_of(db, previous.record.id)
            stored = _edits.if_undone(db, conversation_id, stored[:shared])
            history, reading = [row.message for row in stored], Reading()
        elif previous and previous.record.status == "interrupted":  # which this turn will end
            places = {row.position: row.message for row in stored} | missing_results(stored)
            history = [message for _, message in sorted(places.items()) if message]
        return NewTurn(
            conversation_id=conversation_id,
            metadata=metadata,
            revision=revision,
            previous=previous,
            stored=stored,
            history=history,
            shared=shared,
            reading=reading,
        )

    def require_latest(self, turn_id: str) -> None:
        if (latest := self.previous and self.previous.record.id) != turn_id:
            raise ConversationBusyError(
                f"Turn {turn_id!r} is not the latest of conversation {self.conversation_id!r}.",
                details={"conversation_id": self.conversation_id, "turn_id": latest},
                next_action="Read the conversation again: it has gone on, or was deleted.",
            )

    def keeping(self, keep: int) -> "NewTurn":
        """The same, from only the first `keep` of the stored messages."""
        if self.previous and self.shared is not None and keep > self.shared:
            # The caller has counted that edit's prompt, which only its own turn can keep.
            raise conversation_busy(self.previous.record.conversation_id, self.previous.record.id)
        if keep > len(self.stored):
            raise HistoryError(
                f"keep={keep} is past the end: the conversation has {len(self.stored)} messages.",
                details={"index": keep},
                next_action="Read the conversation again, and count the messages to keep.",
            )
        if keep == len(self.stored):
            return self
        # By position, since `history` also has results for the gaps that an interrupted turn left.
        cut_after = self.stored[keep].position - 1
        history = self.history[:cut_after]
        if open_calls := find_open_calls(history):
            raise HistoryError(
                f"keep={keep} cuts between call {open_calls[0].id!r} and its result.",
                details={"index": keep},
                next_action="Cut just before or just after a UserMessage.",
            )
        history = [*history, *cut_off_paused(history)]  # they may have gone on since
        emptied: dict[int, Message] = {}
        for index, message in enumerate(history):
            if is_notice(message) and message.subagent_history:
                history[index] = emptied[index + 1] = attrs.evolve(message, subagent_history=None)
        return attrs.evolve(
            self,
            stored=self.stored[:keep],
            history=history,
            cut_after=cut_after,
            emptied=emptied,
            reading=Reading(),
        )

    def pass_on(self, prepared: object, messages: Sequence[Message]) -> None:
        """Keep what the turn has prepared of its `messages`, if its conversation is still kept."""
        name, reading = self.conversation_id, self.reading
        if prepared and name and self.recent and self.recent.get(name) is reading:
            reading.prepared = prepared
            self.recent.keep(name, reading, len(dump_messages(messages[len(reading.rows) :])))

    def open_journal(self, recorder: Recorder, turn: RunningTurn) -> Journal:
        require_id("turn_id", turn.id)
        is_edit = self.cut_after is not None
        return Journal(recorder, turn, self.conversation_id or turn.id, self.stored, is_edit)

    async def claim(self, recorder: Recorder, journal: Journal) -> None:
        with self.beginning(recorder, journal) as begin_turn:
            await recorder.claim(journal, begin_turn)

    @contextlib.contextmanager
    def beginning(
        self, recorder: Recorder, journal: Journal
    ) -> Iterator[Callable[[Connection, Entry], None]]:
        """Give the job that writes the journal's first entry, for the block to run."""
        ended: list[str | None] = []  # for each run, whose interrupted turn it ended

        def begin_turn(db: Connection, entry: Entry) -> None:
            title = title_among(itertools.chain(self.history, entry.messages.values()))
            messages = {**self.emptied, **entry.messages}
            entry = attrs.evolve(entry, cut_after=self.cut_after, messages=messages)
            ended.append(begin(db, entry, self.revision, self.previous, self.metadata, title))

        try:
            yield begin_turn
        except StoreError as error:
            if ended and is_outage(error):  # it may be committed, with only the answer lost
                recorder.end_later(journal.turn_id, journal.owner, describe_error(error))
            raise
        if self.conversation_id and self.recent:  # only now, when no deletion can come between
            self.recent.keep(self.conversation_id, self.reading)
        if ended[-1] is not None:
            recorder.signals.fire(ended[-1])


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
            metadata=json.dumps(self.turn.record.metadata).decode(),
            history=[row.message for row in self.stored],
            last_seq=self.turn.record.last_seq,
            progress=self.turn.progress,
        )

    def open_journal(self, recorder: Recorder, turn: RunningTurn) -> Journal:
        record, progress = self.turn.record, self.turn.progress
        return Journal(
            recorder,
            turn,
            record.conversation_id,
            self.stored,
            progress.can_undo,
            progress.unreported,
        )

    async def claim(self, recorder: Recorder, journal: Journal) -> None:
        await recorder.claim(
            journal, lambda db, entry: take_over(db, entry, self.turn, self.is_queued)
        )
