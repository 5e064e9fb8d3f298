"""What a running turn tells its consumer. Later releases may add classes and fields."""

from collections.abc import Mapping
from typing import Any, Literal

import attrs

from .messages import Citation, Content, FinishReason, ResultStatus, text_of
from .pausing import PendingCall
from .results import ErrorInfo, TurnStatus
from .usage import Usage


@attrs.frozen(kw_only=True)
class Event:
    """The base of all events.

    Attributes:
        turn_id: The turn that it came from.
        step: The model call that it belongs to, from 1; 0 before the first.
        seq: 1, 2, 3... within its turn, with no gaps.
    """

    turn_id: str = ""
    step: int = 0
    seq: int = 0


@attrs.frozen(kw_only=True)
class TurnStarted(Event):
    """The first event of every turn."""


@attrs.frozen(kw_only=True)
class StepStarted(Event):
    """A step begins: the model is about to be asked."""


@attrs.frozen(kw_only=True)
class TextDelta(Event):
    """A piece of the reply's visible text.

    Attributes:
        phase: `"commentary"` if the model marks it as a remark, and no part of a typed answer.
    """

    text: str
    phase: Literal["commentary"] | None = attrs.field(default=None, repr=False)


@attrs.frozen(kw_only=True)
class ReasoningDelta(Event):
    """A piece of the model's reasoning."""

    text: str


@attrs.frozen(kw_only=True)
class ToolCallDelta(Event):
    """A piece of the JSON arguments of a call that the model is still writing."""

    call_id: str
    name: str
    text: str


@attrs.frozen(kw_only=True)
class HostedToolCalled(Event):
    """The provider ran a tool of its own, within the reply. Any search is named `"web_search"`."""

    name: str
    arguments: Mapping[str, Any] = attrs.field(hash=False)


@attrs.frozen(kw_only=True)
class Retrying(Event):
    """A model call failed, and is tried again in `delay` seconds. Discard this step's deltas."""

    attempt: int
    delay: float
    error: ErrorInfo


@attrs.frozen(kw_only=True)
class MediaLeftOut(Event):
    """The model got a note in place of an image or file. The history still holds the part.

    Attributes:
        name: A file's name, if it has one.
        call_id: The call whose result holds the part; `None` if a user's message does.
    """

    media_type: str
    reason: str
    name: str | None = None
    call_id: str | None = None


@attrs.frozen(kw_only=True)
class Compacted(Event):
    """`CompactHistory` wrote a summary, which covers this many `messages` from the start."""

    messages: int


@attrs.frozen(kw_only=True)
class StepFinished(Event):
    """A step has ended: its reply is whole and its calls are done.

    Attributes:
        usage: Its own alone.
        citations: Its reply's sources, with offsets in that reply's text.
    """

    finish_reason: FinishReason
    usage: Usage
    citations: tuple[Citation, ...] = attrs.field(default=(), repr=False)


@attrs.frozen(kw_only=True)
class ToolStarted(Event):
    """A tool call is about to run. `approval` is `"given"` if it waited for one, and got it."""

    call_id: str
    name: str
    arguments: Mapping[str, Any] = attrs.field(hash=False)
    approval: Literal["given"] | None = None


@attrs.frozen(kw_only=True)
class ToolBackgrounded(Event):
    """A call goes on in the background, and its step no longer waits for it."""

    call_id: str
    name: str


@attrs.frozen(kw_only=True)
class CustomEvent(Event):
    """A tool's own event, sent with `ToolContext.emit`. `value` is a JSON snapshot."""

    call_id: str
    name: str
    value: Any = attrs.field(hash=False)


@attrs.frozen(kw_only=True)
class ToolFinished(Event):
    """A tool call has its result. A call that a stop interrupts gets no such event.

    Attributes:
        status: `"ok"` or `"error"`. A pending call that a new message sets aside is `"not_run"`,
            or `"interrupted"` if its sub-agent had begun. So is a background call that `stop_call`
            or its turn's end cancels.
    """

    call_id: str
    name: str
    status: ResultStatus
    content: tuple[Content, ...]

    @property
    def text(self) -> str:
        """The text parts of `content`, one to a line."""
        return text_of(self.content)


@attrs.frozen(kw_only=True)
class HandedOff(Event):
    """A handoff: `agent` answers from the next step on. It follows the call's `ToolFinished`."""

    agent: str


@attrs.frozen(kw_only=True)
class Steered(Event):
    """A steer or a notice has entered the history, for this step's model call."""

    content: tuple[Content, ...]
    source: Literal["steer", "notice"] = "steer"

    @property
    def text(self) -> str:
        """The text parts of `content`, one to a line."""
        return text_of(self.content)


@attrs.frozen(kw_only=True)
class SubagentEvent(Event):
    """An event of a sub-agent: a turn that was opened inside the tool call `call_id`."""

    call_id: str
    event: Event


@attrs.frozen(kw_only=True)
class TurnFinished(Event):
    """The last event of every turn, sent once all its work has ended.

    Attributes:
        citations: If it stopped or failed, the sources of its last step that got a reply, since
            that step may have had no `StepFinished`.
    """

    status: TurnStatus
    stop_reason: str | None = None
    usage: Usage = attrs.field(factory=Usage)
    pending: tuple[PendingCall, ...] = ()
    error: ErrorInfo | None = None
    citations: tuple[Citation, ...] = attrs.field(default=(), repr=False)
