"""A turn's way into the store: read what it goes on from, then claim the right to write.

Nothing is written between the two, so a turn that turns out to be invalid, or is refused a slot,
leaves no trace. The claim fails if anyone else has moved in the meantime.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from .._tools.definition import Tool
from .._turn.calls import finished_event
from .._turn.driver import Driver
from .._turn.transcript import Transcript
from .._values import json
from .._values.errors import ConfigError, ConversationBusyError, StoreError
from .._values.events import Retrying
from .._values.messages import AssistantMessage, Message, ToolResultMessage, UserMessage
from .._values.results import ErrorInfo
from ._database import Connection
from ._journal import Journal, Recorder
from ._reads import TurnRow, latest_turn, messages_after, require_turn, revision_of
from ._records import StoredMessage
from ._writes import Entry, Progress, begin, missing_results, take_over

_MAX_METADATA_BYTES = 64 * 2**10
_OWNER_LOST = ErrorInfo(code="turn_resumed", message="The turn moved to another process.")


def require_id(setting: str, value: object) -> None:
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
        if previous and previous.record.status == "running":
            raise ConversationBusyError.of(conversation_id, previous.record.id)
        stored = messages_after(db, conversation_id, 0)
        if revision_of(db, conversation_id) != revision:
            raise ConversationBusyError.of(conversation_id, None)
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

    async def claim(self, recorder: Recorder, driver: Driver, stop: Callable[[str], None]) -> None:
        require_id("turn_id", driver.state.id)
        journal = _attach(
            recorder, driver, self.conversation_id or driver.state.id, self.stored, stop
        )
        driver.announce()
        ended: list[str | None] = []

        def work(db: Connection, entry: Entry) -> None:
            ended.append(begin(db, entry, self.revision, self.previous, self.metadata))

        await recorder.claim(journal, work)
        if ended[-1] is not None:
            recorder.hear(ended[-1], False)


class _ResumedTranscript(Transcript):
    """Until a begun call is repeated, it still "may have had effects", and is never "not run".

    Attributes:
        begun: By call index, the stored results of the calls that are open again.
    """

    begun: dict[int, ToolResultMessage]

    def since(self, start: int) -> list[Message | None]:
        return [*self.messages[start:], *self._results_so_far(), *self.prompts, *self.steers]

    def close_calls(self) -> None:
        self.results, self.begun = self._results_so_far(), {}
        super().close_calls()

    def finish(self, *, paused: bool) -> tuple[Message, ...]:
        if paused:  # a pending call has no result
            self.begun = {}
        return super().finish(paused=paused)

    def _results_so_far(self) -> list[ToolResultMessage | None]:
        return [result or self.begun.get(index) for index, result in enumerate(self.results)]


@attrs.frozen(kw_only=True)
class InterruptedTurn:
    """A turn that has lost its owner, as its next owner found it."""

    turn: TurnRow
    stored: Sequence[StoredMessage]

    @staticmethod
    def read(db: Connection, turn_id: str) -> "InterruptedTurn":
        turn = require_turn(db, turn_id)
        record = turn.record
        if record.outcome is not None:
            raise StoreError(
                f"Turn {turn_id!r} has already ended, as {record.status}.",
                code="turn_ended",
                next_action="Start a new turn in its conversation; answer a pause with answers=.",
            )
        if record.status == "running":
            raise ConversationBusyError.of(record.conversation_id, turn_id)
        return InterruptedTurn(turn=turn, stored=messages_after(db, record.conversation_id, 0))

    def transcript(self, tools: Mapping[str, Tool], key_prefix: str) -> Transcript:
        rows, turn_id = list(self.stored), self.turn.record.id
        waiting: list[UserMessage] = []
        while rows and isinstance(prompt := rows[-1].message, UserMessage):
            waiting.insert(0, prompt)
            rows.pop()
        results: list[Message] = []
        begun: dict[str, ToolResultMessage] = {}
        while rows and isinstance(result := rows[-1].message, ToolResultMessage):
            was_running = result.status == "interrupted" and rows[-1].turn_id == turn_id
            if was_running and (tool := tools.get(result.name)) and tool.idempotent:
                begun[result.call_id] = result
            else:
                results.insert(0, result)
            rows.pop()
        history = [*(row.message for row in rows), *results]
        prompts = len(waiting) - Progress.of(self.turn).steers
        transcript = _ResumedTranscript(history, waiting[:prompts], key_prefix)
        transcript.steers.extend(waiting[prompts:])
        transcript.begun = {
            index: begun[call.id] for index, call in enumerate(transcript.calls) if call.id in begun
        }
        for row in rows:
            if row.turn_id == turn_id and isinstance(row.message, AssistantMessage):
                transcript.last_reply = row.message
        return transcript

    async def claim(self, recorder: Recorder, driver: Driver, stop: Callable[[str], None]) -> None:
        state, progress = driver.state, Progress.of(self.turn)
        state.outbox.seq, state.outbox.step = self.turn.record.last_seq, progress.step
        state.usage, state.cut_steps = progress.usage, progress.cut_steps + progress.is_asking
        # The open calls were counted once already.
        state.calls_made = max(0, progress.calls_made - len(state.transcript.open_indexes()))
        journal = _attach(recorder, driver, self.turn.record.conversation_id, self.stored, stop)
        # A result enters the history before its event finds room.
        for row in self.stored:
            if (
                isinstance(result := row.message, ToolResultMessage)
                and row.turn_id == state.id
                and result.call_id in progress.unreported
                and result.status in ("ok", "error")
            ):
                state.outbox.put(finished_event(result))
        if progress.is_asking:
            state.outbox.put(Retrying(attempt=1, delay=0, error=_OWNER_LOST))
        await recorder.claim(journal, lambda db, entry: take_over(db, entry, self.turn))


def _attach(
    recorder: Recorder,
    driver: Driver,
    conversation_id: str,
    stored: Sequence[StoredMessage],
    stop: Callable[[str], None],
) -> Journal:
    journal = Journal(recorder, driver.state, conversation_id, stored)
    journal.stop = stop
    driver.state.journal = driver.state.outbox.tap = journal
    return journal
