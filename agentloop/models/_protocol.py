"""The one seam between the loop and a model."""

from collections.abc import Callable, Container
from typing import Protocol, final, runtime_checkable

import trio

from .._hosts.crossings import either_loop
from .._http.connections import Connections
from .._values.errors import ConfigError
from .._values.events import Event
from .._values.limits import Limits
from .._wire.history_cache import HistoryCache
from .._wire.reply import ReplyBuffer
from .._wire.request import Request


class DeltaSink(Protocol):
    def offer(self, event: Event) -> bool:
        """Set the event's `turn_id`, `step` and `seq` and send it, if there is room."""

    async def wait_for_room(self) -> None:
        """Wait until a refused event is worth offering again."""


@final
class Reply(ReplyBuffer):
    """Where a model writes its answer. The turn makes one for each attempt.

    Writing never waits. Past `Limits.max_response_bytes` it raises `PayloadTooLargeError`.
    Most models need only `add_text`, `add_reasoning`, `add_call`, `flush` and these attributes.
    The rest serves the shipped models, and may change.

    Attributes:
        usage: Set it as soon as it is known, so that a stopped or failed attempt is counted.
        finish_reason: Set it if the reply was cut by `"length"`, or is a `"refusal"`.
    """

    credentials: set[str] | None = None  # if someone sets it, a shipped model adds those it sends
    on_flush: Callable[[], None] | None = None  # a call may become whole with no delta
    resends = 0  # how often the request went again because a kept connection closed

    def __init__(
        self,
        *,
        max_bytes: int = Limits().max_response_bytes,
        sink: DeltaSink | None = None,
        taken_ids: Container[str] = (),
        connections: Connections | None = None,
        history_cache: HistoryCache | None = None,
        resend_event: Callable[[], Event] | None = None,
    ) -> None:
        super().__init__(max_bytes=max_bytes, taken_ids=taken_ids)
        # What the turn keeps for its model from step to step.
        self.connections = connections
        self.history_cache = history_cache
        self._sink = sink  # without one, the deltas are dropped
        self._next = 0  # in `unsent`, which is emptied only once all of it has been sent
        self._resend_event = resend_event

    def note_resend(self) -> None:
        """Tell the consumer that the request is being sent again."""
        self.resends += 1
        # The event means "discard the deltas", so not after those of a model that wraps ours.
        if self._resend_event is not None and not self.size:
            self.unsent.append(self._resend_event())
            self.flush_nowait()

    @either_loop
    async def flush(self) -> None:
        """Send the deltas written so far, waiting for a slow consumer. A full checkpoint."""
        await trio.lowlevel.checkpoint()
        await self.send_unsent()

    def flush_nowait(self) -> bool:
        """Send the deltas that there is room for, and say whether that was all."""
        if self.on_flush is not None:
            self.on_flush()
        unsent = self.unsent
        if self._sink is not None:
            offer = self._sink.offer
            for index in range(self._next, len(unsent)):
                self._next = index
                if not offer(unsent[index]):
                    return False
        unsent.clear()
        self._next = 0
        return True

    async def send_unsent(self) -> None:
        """Like `flush`, but a checkpoint only if it has to wait."""
        while not self.flush_nowait():
            assert self._sink is not None
            # The delta stays in `unsent`, in case this is cancelled or another task flushes too.
            await self._sink.wait_for_room()


def require_reply(reply: object) -> None:
    """A stand-in would be passed by, since streamed parts do not go through `add_text`."""
    if not isinstance(reply, Reply):
        raise ConfigError(
            f"This model cannot write into a {type(reply).__name__}.",
            next_action="Pass on the reply that your own respond was given. "
            "To change what a model says, use an around_model hook.",
        )


@runtime_checkable
class Model(Protocol):
    """Anything that can answer a `Request`. One model serves many turns at once.

    A model with a `retry` attribute, a `Retry`, has its retryable failures tried again.
    """

    @property
    def name(self) -> str:
        """Names the model in messages and in `Usage.by_model`."""

    async def respond(self, request: Request, reply: Reply) -> None:
        """Make one attempt: write the answer into `reply` as it arrives, then return.

        Call `await reply.flush()` to stream what is written. Raise `ModelError` on failure.
        A stop arrives as a cancellation; what was written by then is kept.
        """
