"""Taking over a turn that has lost its owner, from the history and progress that it left."""

from collections.abc import Mapping, Sequence

import attrs

from .._tools.tools import Tool
from .._turn.calls import finished_event
from .._turn.driver import Driver
from .._turn.transcript import Transcript
from .._values.errors import StoreError, conversation_busy
from .._values.events import Retrying
from .._values.messages import AssistantMessage, Message, ToolResultMessage, UserMessage
from .._values.results import ErrorInfo
from ._database import Connection
from ._journal import Journal, Recorder, Stop
from ._ownership import take_over
from ._reads import TurnRow, messages_after, require_turn
from ._records import StoredMessage
from ._writes import Progress

_OWNER_LOST = ErrorInfo(code="turn_resumed", message="The turn moved to another process.")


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


def last_reply_in(messages: Sequence[Message], progress: Progress) -> AssistantMessage | None:
    replies = (each for each in reversed(messages) if isinstance(each, AssistantMessage))
    return next(replies) if progress.has_replied else None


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
    """A turn that has lost its owner, as its next owner found it.

    Attributes:
        is_queued: A task queue chose that owner, and will choose the next if this one is lost.
    """

    turn: TurnRow
    stored: Sequence[StoredMessage]
    is_queued: bool

    @staticmethod
    def read(db: Connection, turn_id: str) -> "InterruptedTurn":
        turn = require_ownerless(db, turn_id, may_be_queued=False)
        return InterruptedTurn.of(db, turn, is_queued=False)

    @staticmethod
    def of(db: Connection, turn: TurnRow, *, is_queued: bool) -> "InterruptedTurn":
        stored = messages_after(db, turn.record.conversation_id, 0)
        return InterruptedTurn(turn=turn, stored=stored, is_queued=is_queued)

    def transcript(self, tools: Mapping[str, Tool], key_prefix: str) -> Transcript:
        rows, progress = list(self.stored), Progress.of(self.turn)
        waiting: list[UserMessage] = []
        while rows and isinstance(prompt := rows[-1].message, UserMessage):
            waiting.insert(0, prompt)
            rows.pop()
        results: list[Message] = []
        begun: dict[str, ToolResultMessage] = {}
        while rows and isinstance(result := rows[-1].message, ToolResultMessage):
            was_running = result.status == "interrupted" and result.call_id in progress.unreported
            if was_running and (tool := tools.get(result.name)) and tool.idempotent:
                begun[result.call_id] = result
            else:
                results.insert(0, result)
            rows.pop()
        history = [*(row.message for row in rows), *results]
        prompts = len(waiting) - progress.steers
        transcript = _ResumedTranscript(history, waiting[:prompts], key_prefix)
        transcript.steers.extend(waiting[prompts:])
        transcript.begun = {
            index: begun[call.id] for index, call in enumerate(transcript.calls) if call.id in begun
        }
        transcript.last_reply = last_reply_in(history, progress)
        return transcript

    async def claim(self, recorder: Recorder, driver: Driver, stop: Stop) -> None:
        state, progress = driver.state, Progress.of(self.turn)
        state.outbox.seq, state.outbox.step = self.turn.record.last_seq, progress.step
        state.usage, state.cut_steps = progress.usage, progress.cut_steps + progress.is_asking
        state.invalid_outputs = progress.invalid_outputs
        # The open calls were counted once already.
        state.calls_made = max(0, progress.calls_made - len(state.transcript.open_indexes()))
        journal = Journal(recorder, state, self.turn.record.conversation_id, self.stored, stop)
        journal.unreported.update(progress.unreported)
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
        await recorder.claim(
            journal, lambda db, entry: take_over(db, entry, self.turn, self.is_queued)
        )
