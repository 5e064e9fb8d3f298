"""How a turn ended."""

from collections.abc import Mapping
from typing import Any, Generic, Literal, TypeAlias

import attrs
from typing_extensions import TypeVar

from .errors import AgentloopError
from .messages import AssistantMessage, Citation, FinishReason, Message
from .pausing import PendingCall
from .usage import Usage

OutputT = TypeVar("OutputT", covariant=True, default=str)
TurnStatus: TypeAlias = Literal["completed", "paused", "stopped", "failed"]
"""How a turn ended, as in `TurnResult.status`."""

_WITHOUT_OUTPUT = {
    "paused": "Answer result.pending, with history=result.messages and answers=.",
    "stopped": "result.text has any partial text. Leaving a turn's block stops it, so iterate it "
    "to its end or `await turn.wait()`.",
    "failed": "result.error says why, and result.text has any partial text.",
}


@attrs.frozen(kw_only=True)
class ErrorInfo:
    """An error as plain data, safe to store or to send to a client."""

    code: str
    message: str
    next_action: str = ""
    details: Mapping[str, Any] = attrs.field(factory=dict, hash=False)


def describe_error(error: BaseException) -> ErrorInfo:
    if not isinstance(error, AgentloopError):
        # Only the class name: the text of someone else's exception may hold secrets.
        return ErrorInfo(code="unexpected_error", message=type(error).__name__)
    return ErrorInfo(
        code=error.code,
        message=error.message,
        next_action=error.next_action,
        details=dict(error.details),
    )


@attrs.frozen(kw_only=True)
class TurnResult(Generic[OutputT]):
    """How a turn ended, and the history to go on from.

    Attributes:
        status: `"completed"`, `"paused"`, `"stopped"` or `"failed"`.
        text: The visible text of this turn's last reply, even a partial one.
        citations: That reply's sources, with offsets in `text`.
        finish_reason: Why that reply ended; `None` if there was no reply.
        messages: The whole history, including what was passed in.
        usage: This turn's tokens, with its sub-agents' and its failed attempts'.
        stop_reason: Why it was stopped; `None` unless the status is `"stopped"`.
        error: Why it failed; `None` unless the status is `"failed"`.
        pending: The calls that wait for `answers=`; empty unless the status is `"paused"`.
        agent: The name of the agent that is active after `messages`; `None` if it has none.
    """

    turn_id: str
    status: TurnStatus
    text: str
    finish_reason: FinishReason | None
    messages: tuple[Message, ...] = attrs.field(repr=lambda messages: f"<{len(messages)} messages>")
    usage: Usage
    stop_reason: str | None = None
    error: Exception | None = None
    pending: tuple[PendingCall, ...] = ()
    agent: str | None = None
    citations: tuple[Citation, ...] = attrs.field(default=(), repr=False)
    _output: OutputT = attrs.field(repr=False, hash=False)

    @property
    def output(self) -> OutputT:
        """The model's answer. Raises `AgentloopError` unless the turn completed."""
        if self.status != "completed":
            raise AgentloopError(
                f"The turn has no output: it is {self.status}.",
                code="no_output",
                details={"status": self.status},
                next_action=_WITHOUT_OUTPUT[self.status],
            ) from self.error
        return self._output


def cut_off_citations(result: TurnResult[Any]) -> tuple[Citation, ...]:
    """Of the last message alone, where `result.citations` spans a reply that was continued."""
    if result.status not in ("stopped", "failed") or not result.citations:
        return ()
    replies = (each for each in reversed(result.messages) if isinstance(each, AssistantMessage))
    return next((reply.citations for reply in replies), ())
