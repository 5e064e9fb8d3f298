"""What the driver, the loop and the workers of one turn share, and how they are stopped."""

from typing import Any

import trio

from .._values.limits import Limits
from .._values.log import logger
from .._values.usage import Usage
from .outbox import Outbox
from .transcript import Transcript


class TurnState:
    """
    Attributes:
        key_prefix: Random, unlike `id`, which the caller may choose and reuse.
        scope: Holds all the turn's work, and never the caller's block.
        running: The names of the tools that have begun and not ended, by call index.
        work_ended: The loop is over, so the outcome can no longer change.
    """

    def __init__(
        self, *, id: str, key_prefix: str, deps: Any, limits: Limits, transcript: Transcript
    ) -> None:
        self.id = id
        self.key_prefix = key_prefix
        self.deps = deps
        self.limits = limits
        self.transcript = transcript
        self.outbox = Outbox(id, limits.event_buffer)
        self.usage = Usage()
        self.scope = trio.CancelScope()
        self.running: dict[int, str] = {}
        self.stop_reason: str | None = None
        self.error: Exception | None = None
        self.work_ended = False

    @property
    def stopping(self) -> bool:
        return self.outbox.stopping

    def note_stop(self, reason: str) -> None:
        """Record that the work is being cancelled. Wakes nobody, so it is safe inside Trio."""
        if not self.work_ended:
            if self.stop_reason is None:
                self.stop_reason = reason
            self.outbox.stopping = True

    def stop(self, reason: str) -> None:
        if not self.work_ended:
            self.note_stop(reason)
            # In this order, so that an unshielded sender gets Cancelled and not a quiet drop.
            self.scope.cancel()
            self.outbox.release_senders()

    def fail(self, error: Exception) -> None:
        if self.stopping:
            logger.error("Turn %s raised while it was stopping", self.id, exc_info=error)
        else:
            self.error = error
            self.stop("failed")
