"""A new turn's way into the store: read what it goes on from, then claim the right to write.

Nothing is written between the two, so a turn that turns out to be invalid, or is refused a slot,
leaves no trace. The claim fails if anyone else has moved in the meantime.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from .._values import json
from .._values.errors import ConfigError, StoreError, conversation_busy
from .._values.messages import Message
from .._values.results import describe_error
from ._database import Connection, is_outage
from ._journal import Journal, RunningTurn
from ._ownership import begin, missing_results
from ._reads import TurnRow, latest_turn, messages_after, revision_of
from ._recorder import Recorder
from ._records import StoredMessage
from ._writes import Entry

_MAX_METADATA_BYTES = 64 * 2**10


def require_id(setting: str, value: object) -> None:
    if inspect.isawaitable(value):
        raise ConfigError(
            f"{setting} is a {type(value).__name__}, not a str.",
            next_action="Await the call that gave it, and pass the id.",
        )
    # At 4 bytes each, 512 characters fit PostgreSQL's index rows (2,704) and notifications (8,000).
    if not (isinstance(value, str) and 0 < len(value) <= 512 and value.isprintable()):
        raise ConfigError(
            f"{setting}={str(value)[:40]!r} cannot be stored.",
            next_action=f"Set {setting} to a str of 1 to 512 printable characters.",
        )


def _encode_metadata(metadata: Mapping[str, Any] | None) -> str:
    try:
        encoded = json.dumps({} if metadata is None else metadata)
    except TypeError:
        encoded = b""
    if not encoded.startswith(b"{") or len(encoded) > _MAX_METADATA_BYTES:
        raise ConfigError(
            "metadata= is not a JSON object of at most 64 KiB.",
            next_action="Set metadata= to a small dict of plain data.",
        )
    return encoded.decode()


@attrs.frozen(kw_only=True)
class NewTurn:
    """A conversation as a new turn found it. Without an id, the turn has one to itself."""

    conversation_id: str | None
    metadata: str
    revision: str = ""
    previous: TurnRow | None = None
    stored: Sequence[StoredMessage] = ()
    history: Sequence[Message] = ()

    @staticmethod
    async def find(
        recorder: Recorder, conversation_id: str | None, metadata: Mapping[str, Any] | None
    ) -> "NewTurn":
        encoded = _encode_metadata(metadata)
        if conversation_id is None:
            return NewTurn(conversation_id=None, metadata=encoded)
        require_id("conversation_id", conversation_id)
        return await recorder.database.read(lambda db: NewTurn.read(db, conversation_id, encoded))

    @staticmethod
    def read(db: Connection, conversation_id: str, metadata: str) -> "NewTurn":
        revision = revision_of(db, conversation_id)
        previous = latest_turn(db, conversation_id)
        if previous and previous.is_running_or_queued:
            raise conversation_busy(conversation_id, previous.record.id)
        stored = messages_after(db, conversation_id, 0)
        if revision_of(db, conversation_id) != revision:
            raise conversation_busy(conversation_id, None)
        places: dict[int, Message | None] = {row.position: row.message for row in stored}
        if previous and previous.record.status == "interrupted":  # which this turn will end
            places |= missing_results(stored)
        return NewTurn(
            conversation_id=conversation_id,
            metadata=metadata,
            revision=revision,
            previous=previous,
            stored=stored,
            history=[message for _, message in sorted(places.items()) if message],
        )

    def open_journal(self, recorder: Recorder, turn: RunningTurn) -> Journal:
        require_id("turn_id", turn.id)
        return Journal(recorder, turn, self.conversation_id or turn.id, self.stored)

    async def claim(self, recorder: Recorder, journal: Journal) -> None:
        with self.beginning(recorder, journal) as begin_turn:
            await recorder.claim(journal, begin_turn)

    @contextlib.contextmanager
    def beginning(
        self, recorder: Recorder, journal: Journal
    ) -> Iterator[Callable[[Connection, Entry], None]]:
        """Give the job that writes the journal's first entry, for the block to run."""
        ended: list[str | None] = []  # for each run, whose interrupted turn it ended
        try:
            yield lambda db, entry: ended.append(
                begin(db, entry, self.revision, self.previous, self.metadata)
            )
        except StoreError as error:
            if ended and is_outage(error):  # it may be committed, with only the answer lost
                recorder.end_later(journal.turn_id, journal.owner, describe_error(error))
            raise
        if ended[-1] is not None:
            recorder.signals.fire(ended[-1])
