"""What a store gives back."""

from collections.abc import Mapping
from typing import Any, Literal

import attrs

from .._values.events import Event, TurnFinished
from .._values.messages import Message
from .._values.results import TurnStatus


@attrs.frozen(kw_only=True)
class ConversationRecord:
    """A conversation, as `Store.list_conversations` gives it.

    Attributes:
        id: The conversation's id.
        title: The first 100 characters of the first prompt that it still holds. It may be empty.
        updated_at: When its latest turn started, in Unix seconds.
        cursor: As `before=`, it gives the conversations after this one. It is safe in a URL.
    """

    id: str
    title: str
    updated_at: float
    cursor: str


@attrs.frozen(kw_only=True)
class TurnRecord:
    """A turn as the store has it. Times are Unix seconds.

    Attributes:
        id: The turn's id.
        conversation_id: The one it was given, or else its own id.
        number: Its place in its conversation, from 1.
        metadata: What it was started with.
        status: `"interrupted"` is a turn that has not ended, and whose owner has gone silent.
            `"queued"` is one that waits for a Temporal worker.
        started_at: When it was first stored.
        finished_at: When it ended, if it has.
        last_seq: The `seq` of its newest stored event.
        outcome: Its last event, once it has ended. It outlasts pruning.
        is_stopping: A stop has been asked for, and it has not ended yet.
    """

    id: str
    conversation_id: str
    number: int
    metadata: Mapping[str, Any] = attrs.field(hash=False)
    status: TurnStatus | Literal["queued", "running", "interrupted"]
    started_at: float
    finished_at: float | None
    last_seq: int
    outcome: TurnFinished | None
    is_stopping: bool = False


@attrs.frozen(kw_only=True)
class StoredMessage:
    """A message as the store has it.

    Attributes:
        position: Its place in the conversation, from 1. A pending call's result leaves a gap.
        turn_id: The turn that first wrote it.
        message: The message itself.
    """

    position: int
    turn_id: str
    message: Message


@attrs.frozen(kw_only=True)
class StoredEvent:
    """An event as the store has it.

    Attributes:
        time: When it happened, in Unix seconds.
        event: The event itself.
    """

    time: float
    event: Event
