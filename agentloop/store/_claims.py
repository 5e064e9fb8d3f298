"""A new turn's way into the store: read what it goes on from, then claim the right to write.

Nothing is written between the two, so a turn that turns out to be invalid, or is refused a slot,
leaves no trace. The claim fails if anyone else has moved in the meantime.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from .._turn.driver import Driver
from .._values import json
from .._values.errors import ConfigError, conversation_busy
from .._values.messages import Message
from ._database import Connection
from ._journal import Journal, Recorder, Stop
from ._ownership import begin, missing_results
from ._reads import TurnRow, latest_turn, messages_after, revision_of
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


def encode_metadata(metadata: Mapping[str, Any] | None) -> str:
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

    async def claim(self, recorder: Recorder, driver: Driver, stop: Stop) -> None:
        journal = self.open_journal(recorder, driver, stop)
        ended: list[str | None] = []

        def work(db: Connection, entry: Entry) -> None:
            ended.append(self.begin(db, entry))

        await recorder.claim(journal, work)
        if ended[-1] is not None:
            recorder.hear(ended[-1], False)

    def open_journal(self, recorder: Recorder, driver: Driver, stop: Stop) -> Journal:
        """A journal that holds the turn's first events, and has written nothing yet."""
        state = driver.state
        require_id("turn_id", state.id)
        journal = Journal(recorder, state, self.conversation_id or state.id, self.stored, stop)
        driver.announce()
        return journal

    def begin(self, db: Connection, entry: Entry) -> str | None:
        """Write the journal's first entry. Returns whose interrupted turn that ended."""
        return begin(db, entry, self.revision, self.previous, self.metadata)
