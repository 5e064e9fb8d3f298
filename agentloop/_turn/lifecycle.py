"""How a turn stops: its phases, and the table of what moves it from one to another."""

import enum
import functools
from collections.abc import Callable, Iterable
from typing import Literal

import trio

from .._hosts.trio_calls import tell_trio
from .._values.errors import LimitExceededError
from .._values.groups import lone_leaf, without_cancelled
from .._values.log import TurnIds, logger, logging_about
from .._values.progress import StopRequest
from .outbox import Outbox


class Phase(enum.Enum):
    RUNNING = enum.auto()  # also while it waits for a slot
    LAST_STEP = enum.auto()  # it stops when the loop would otherwise pause or begin a step
    STOPPING = enum.auto()
    HANDING_OVER = enum.auto()  # it stops here, but its stored turn stays open for another process
    FAILING = enum.auto()


Cause = Literal["stop_after_step", "stop", "hand_over", "fail"]

# What is not listed changes nothing, and neither does anything once the work has ended.
TRANSITIONS: dict[tuple[Phase, Cause], Phase] = {
    (Phase.RUNNING, "stop_after_step"): Phase.LAST_STEP,
    (Phase.RUNNING, "stop"): Phase.STOPPING,
    (Phase.RUNNING, "hand_over"): Phase.HANDING_OVER,
    (Phase.RUNNING, "fail"): Phase.FAILING,
    (Phase.LAST_STEP, "stop"): Phase.STOPPING,
    (Phase.LAST_STEP, "hand_over"): Phase.STOPPING,
    (Phase.LAST_STEP, "fail"): Phase.FAILING,
}


class Lifecycle:
    """One turn's phase, which only `TRANSITIONS` and a failed last write can change.

    Attributes:
        scope: Holds all the turn's work, and never the caller's block.
        reason: The first that was given for leaving `RUNNING`.
        is_orphaned: It was stopped for a call on another thread, so its block has to raise.
        steps_ended: No step will follow, though an `around_turn` hook may still run.
        work_ended: The loop is over, so only the store's last write can change the outcome.
    """

    def __init__(
        self,
        turn_id: str,
        outermost: TurnIds,
        outbox: Outbox,
        ancestors: Callable[[], Iterable["Lifecycle"]],
        on_change: Callable[[], None],
    ) -> None:
        self.outermost = outermost
        self.phase = Phase.RUNNING
        self.scope = trio.CancelScope()
        self.reason: str | None = None
        self.error: Exception | None = None
        self.steps_ended = self.work_ended = self.is_orphaned = False
        self._steps_scope: trio.CancelScope | None = None
        self._is_abandoned = False
        self._turn_id = turn_id
        self._token = trio.lowlevel.current_trio_token()
        self._outbox = outbox
        self._ancestors = ancestors
        self._on_change = on_change

    @property
    def is_stopping(self) -> bool:
        """Whether the work is being cancelled, for whatever cause."""
        return self.phase is not Phase.RUNNING and self.phase is not Phase.LAST_STEP

    @property
    def stop_request(self) -> StopRequest | None:
        if self.reason is None or self.phase in (Phase.HANDING_OVER, Phase.FAILING):
            return None
        return StopRequest(self.reason, after_step=self.phase is Phase.LAST_STEP)

    def stop(self, reason: str, *, after_step: bool = False) -> None:
        self._apply("stop_after_step" if after_step else "stop", reason)

    def hand_over(self) -> None:
        self._apply("hand_over", "handover")

    def orphan(self, reason: str) -> None:
        self.is_orphaned = self._apply("stop", reason)

    def fail(self, error: Exception) -> None:
        if self._apply("fail", "failed"):
            self.error = error
        elif not isinstance(error, LimitExceededError):  # the turn with that limit reports it
            with logging_about(self.outermost):
                logger.error("Turn %s raised while it was stopping", self._turn_id, exc_info=error)

    def fail_from_any_thread(self, error: Exception) -> None:
        """A child on another thread may reach this turn's limit."""
        tell_trio(self._token, functools.partial(self.fail, error))

    def cancellation_reason(self) -> str:
        """A turn that is cancelled because an ancestor stops takes that one's reason."""
        reasons = (each.reason for each in (self, *self._ancestors()))
        return next(filter(None, reasons), "cancelled")

    def note_cancelled(self) -> None:
        """Record a cancellation from outside. It wakes nobody, so it is safe inside `cancel()`."""
        self._move("stop", self.cancellation_reason())

    def note_raised(self, raised: BaseException) -> bool:
        """Record what ended the work. False for a cancellation or an exit, which must go on."""
        error = without_cancelled(raised)
        if not isinstance(error, Exception):
            self.note_cancelled()
            return False
        lone = lone_leaf(error)
        self.fail(lone if isinstance(lone, Exception) else error)
        return True

    def note_raised_in_call(self, raised: BaseException) -> bool:
        """As `note_raised`, but a cancellation may be this call's alone."""
        if isinstance(raised, Exception):
            self.fail(raised)
        elif without_cancelled(raised) is not None:  # Ctrl-C has not stopped the turn yet
            self.stop("cancelled")
        return isinstance(raised, Exception)

    def open_steps_scope(self) -> trio.CancelScope:
        """From now on a failure cancels only this, so that `around_turn` hooks see the error."""
        self._steps_scope = trio.CancelScope()
        return self._steps_scope

    def abandon_steps(self, error: Exception) -> None:
        """Fail with this error, unless the hook that gave them up goes on to raise its own."""
        self.fail(error)
        self._is_abandoned = self.error is error

    def fail_in_hook(self, error: Exception) -> None:
        if self._is_abandoned:
            self._is_abandoned, self.error = False, error
        elif error is not self.error:
            self._steps_scope = self._steps_scope or trio.CancelScope()  # spare the outer hooks
            self.fail(error)

    def end_steps(self) -> None:
        self.steps_ended = True

    def end_work(self) -> None:
        self.steps_ended = self.work_ended = True

    def fail_last_write(self, error: Exception) -> None:
        """The outcome was not stored. That matters more to the caller than an earlier error."""
        if self.error is not None and type(self.error) is not type(error):
            logger.error("Turn %s failed, and so did its store", self._turn_id, exc_info=self.error)
        self.phase, self.error = Phase.FAILING, error

    def forget_error(self) -> None:
        """Its traceback refers to this turn, so keeping it would make a reference cycle."""
        self.error = None

    @trio.lowlevel.enable_ki_protection
    def _apply(self, cause: Cause, reason: str) -> bool:
        if has_moved := self._move(cause, reason):
            self._on_change()
        if self.is_stopping and not self.work_ended and cause != "stop_after_step":
            # In this order, so that an unshielded sender gets Cancelled and not a quiet drop.
            ((cause == "fail" and self._steps_scope) or self.scope).cancel()
            self._outbox.wake_senders()
        return has_moved

    def _move(self, cause: Cause, reason: str) -> bool:
        phase = TRANSITIONS.get((self.phase, cause))
        if phase is None or self.work_ended:
            return False
        self.phase = phase
        if self.reason is None:
            self.reason = reason
        if self.is_stopping:
            self._outbox.stop_waiting()
        return True
