"""What the driver, the loop and the workers of one turn share: its budget, and how it stops."""

from collections.abc import Iterator
from typing import Any, Protocol

import trio

from .._http.pool import Pool
from .._values.errors import LimitExceededError, limit_exceeded
from .._values.events import TurnFinished
from .._values.limits import Limits
from .._values.log import logger
from .._values.pausing import PendingCall
from .._values.usage import Usage
from .family import Parent
from .outbox import Outbox
from .transcript import Transcript

MAX_WAITING_STEERS = 16


class Journal(Protocol):
    """Where a stored turn is recorded. Its waits are shielded, and bounded by the store."""

    def note(self) -> None:
        """Have a change that sends no event written soon."""

    async def commit(self) -> None:
        """Write all that has happened, or fail the turn."""

    async def finish(self, outcome: TurnFinished) -> Exception | None:
        """Write the rest, and the outcome. Returns the error if that fails."""

    async def release(self) -> None:
        """Write the rest, and leave the turn unfinished for another owner."""


class TurnState:
    """
    Attributes:
        key_prefix: Random, unlike `id`, which the caller may choose and reuse.
        pool: Where connections come from and go back to, if a scheduler keeps any.
        is_asking: A step has begun, and its reply is not in the history yet.
        is_handed_over: It stops here only to go on in another process.
        cut_steps: Steps whose reply was lost with an earlier owner. They count toward no limit.
        scope: Holds all the turn's work, and never the caller's block.
        running: The names of the tools that have begun and not ended, by call index.
        stop_reason: Set once any stop is asked for, even one that lets the step finish.
        work_ended: The loop is over, so the outcome can no longer change.
    """

    def __init__(
        self,
        *,
        id: str,
        key_prefix: str,
        deps: Any,
        limits: Limits,
        transcript: Transcript,
        parent: Parent | None,
    ) -> None:
        self.id = id
        self.key_prefix = key_prefix
        self.deps = deps
        self.limits = limits
        self.transcript = transcript
        self.parent = parent
        self.pool: Pool | None = parent.state.pool if parent and parent.state else None
        self.outbox = Outbox(id, limits.event_buffer)
        if parent is not None and parent.call_id is not None:
            self.outbox.tap = parent
        self.journal: Journal | None = None
        self.is_asking = False
        self.is_handed_over = False
        self.cut_steps = 0
        self.usage = Usage()
        self.calls_made = 0
        self.invalid_outputs = 0
        self.scratch: dict[Any, Any] = {}
        self.scope = trio.CancelScope()
        self.running: dict[int, str] = {}
        self.pending: tuple[PendingCall, ...] = ()
        self.stop_reason: str | None = None
        self.error: Exception | None = None
        self.work_ended = False

    @property
    def stopping(self) -> bool:
        return self.outbox.stopping

    def cancellation_reason(self) -> str:
        return next(filter(None, (turn.stop_reason for turn in self._lineage())), "cancelled")

    def note_stop(self, reason: str) -> None:
        """Record that the work is being cancelled. Wakes nobody, so it is safe inside Trio."""
        if not self.work_ended:
            if self.stop_reason is None:
                self.stop_reason = reason
            self.outbox.stopping = True

    def stop(self, reason: str, *, after_step: bool = False) -> None:
        if self.work_ended:
            return
        if self.stop_reason is None or not (after_step or self.stopping):
            self.note_change()
        if self.stop_reason is None:
            self.stop_reason = reason
        if not after_step:
            self.note_stop(reason)
            # In this order, so that an unshielded sender gets Cancelled and not a quiet drop.
            self.scope.cancel()
            self.outbox.wake_senders()

    def hand_over(self) -> None:
        """Stop, but leave the stored turn open. One that was asked to stop just stops."""
        if self.stop_reason is None and not self.work_ended:
            self.is_handed_over = True
        self.stop("handover")

    def note_change(self) -> None:
        if self.journal is not None:
            self.journal.note()

    def fail(self, error: Exception) -> None:
        if not self.stopping:
            self.error = error
            self.stop("failed")
        elif not isinstance(error, LimitExceededError):  # which its owner already has
            logger.error("Turn %s raised while it was stopping", self.id, exc_info=error)

    def can_steer(self) -> bool:
        is_ending = self.work_ended or self.stop_reason is not None
        has_room = len(self.transcript.steers) < MAX_WAITING_STEERS
        return not is_ending and has_room and self.has_step_left()

    def has_step_left(self) -> bool:
        return self.outbox.step - self.cut_steps < self.limits.max_steps

    def spend(self, usage: Usage) -> None:
        for turn in self._lineage():
            turn.usage += usage

    def check_tokens(self) -> None:
        for turn in self._lineage():
            budget = turn.limits.max_total_tokens
            if budget is not None and turn.usage.total_tokens >= budget:
                raise self._exceeded(turn, "max_total_tokens", budget)

    def claim_calls(self, count: int) -> None:
        for turn in self._lineage():
            if turn.calls_made + count > turn.limits.max_tool_calls:
                raise self._exceeded(turn, "max_tool_calls", turn.limits.max_tool_calls)
        for turn in self._lineage():
            turn.calls_made += count

    def check_depth(self) -> None:
        # A model hook's own turn, such as a summary, may go one deeper than a sub-agent.
        allowance = self.parent is not None and self.parent.call_id is None
        for depth, turn in enumerate(self._lineage()):
            if depth > turn.limits.max_depth + allowance:
                raise self._exceeded(turn, "max_depth", turn.limits.max_depth)

    def _exceeded(self, owner: "TurnState", setting: str, limit: int) -> LimitExceededError:
        if owner is not self and not owner.stopping:
            # Or a tool could turn the error into a result, and the owner would never know.
            owner.fail(limit_exceeded(setting, limit))
        return limit_exceeded(setting, limit)

    def _lineage(self) -> Iterator["TurnState"]:
        turn: TurnState | None = self
        while turn is not None:
            yield turn
            turn = turn.parent.state if turn.parent else None
