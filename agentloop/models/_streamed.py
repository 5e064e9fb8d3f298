"""The `Reply` that a turn hands to its model: a buffer whose deltas go to the consumer."""

from collections.abc import Callable, Container
from typing import Protocol

import trio

from .._hosts.crossings import either_loop
from .._http.connections import Connections
from .._values.errors import ConfigError
from .._values.events import Event
from .._values.limits import Limits
from .._wire.history_cache import HistoryCache
from .._wire.reply import ReplyBuffer
from ._protocol import Reply


class DeltaSink(Protocol):
    def offer(self, event: Event) -> bool:
        """Set the event's `turn_id`, `step` and `seq` and send it, if there is room."""

    async def wait_for_room(self) -> None:
        """Wait until a refused event is worth offering again."""


class StreamedReply(ReplyBuffer):
    """Sends its deltas to `sink`, or drops them if there is none.

    Attributes:
        connections, history_cache: What the turn keeps for its model from step to step.
        credentials: If someone sets it, a shipped model adds those that it sends.
        resends: How often the request went again because a kept connection closed.
    """

    credentials: set[str] | None = None
    resends = 0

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
        self.connections = connections
        self.history_cache = history_cache
        self._sink = sink
        self._next = 0  # in `unsent`, which is emptied only once all of it has been sent
        self._resend_event = resend_event

    def note_resend(self) -> None:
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


def as_streamed(reply: Reply) -> StreamedReply:
    """The models that ship write more than the public `Reply` can take, such as signatures."""
    if not isinstance(reply, StreamedReply):
        raise ConfigError(
            f"This model cannot write into a {type(reply).__name__}.",
            next_action="Pass on the reply that your own respond was given. "
            "To change what a model says, use an around_model hook.",
        )
    return reply
