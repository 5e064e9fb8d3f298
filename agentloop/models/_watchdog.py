"""How long a response may keep us waiting."""

import math

import trio

from .._values.errors import ModelError
from .._wire.format import Decoder
from ._streamed import StreamedReply

# A whole reply may still be followed by its usage.
_USAGE_GRACE = 2.0
# After the stream's last event, only the chance to use the connection again is at stake.
_END_GRACE = 0.25


class Watchdog:
    """Cancels `scope` when a response has been silent, or added nothing, for too long."""

    def __init__(self, decoder: Decoder, idle_timeout: float, progress_timeout: float) -> None:
        self.scope = trio.CancelScope()
        self._clock = trio.lowlevel.current_clock()  # read for every chunk
        self._decoder = decoder
        self._idle_timeout = idle_timeout
        self._progress_timeout = progress_timeout
        # Moving a deadline is costly, so a timeout may come up to twice this early.
        self._slack = min(idle_timeout, progress_timeout, 200) / 1000
        self._progress = (-1, False, False)
        self._fresh_until = -math.inf
        self._progress_due = self._idle_due = self._armed = math.inf
        self.heard()

    def heard(self) -> None:
        """Note that bytes have arrived and been decoded."""
        now = self._clock.current_time()
        decoder = self._decoder
        before, self._progress = (
            self._progress,
            (decoder.reply.progress, decoder.complete, decoder.ended),
        )
        if now < self._fresh_until and not decoder.complete:
            return  # both timeouts were reset a moment ago
        if self._progress != before:
            self._fresh_until = now + self._slack
            if decoder.ended:
                self._progress_due = now + _END_GRACE
            elif decoder.complete:
                self._progress_due = now + _USAGE_GRACE
            else:
                self._progress_due = now + self._progress_timeout
        self._idle_due = now + self._idle_timeout
        due = min(self._idle_due, self._progress_due)
        if abs(due - self._armed) > self._slack:
            self.scope.deadline = self._armed = due

    async def flush(self, reply: StreamedReply) -> None:
        """Wait for the consumer, with the clock stopped: the delay is not the server's."""
        began = trio.current_time()
        self.scope.deadline = self._armed = math.inf
        await reply.send_unsent()
        self._fresh_until = -math.inf
        self._progress_due += trio.current_time() - began
        self.heard()

    def error(self, server: str) -> ModelError:
        """Say which timeout passed."""
        if self._idle_due <= self._progress_due:
            setting, problem = "idle_timeout", f"sent nothing for {self._idle_timeout:g} s"
        else:
            setting = "progress_timeout"
            problem = f"added nothing to its reply for {self._progress_timeout:g} s"
        return ModelError(
            f"{server} {problem}.",
            kind="network",
            details={"setting": setting},
            next_action=f"Check the server. If the model is just slow, raise its {setting}=.",
        )
