"""A turn as its caller sees it."""

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable
from typing import Any, Generic, Self

import attrs
import trio

from .._values.errors import AgentloopError
from .._values.events import Event
from .._values.groups import bare_errors
from .._values.log import logger
from .._values.messages import Prompt
from .._values.results import OutputT, TurnResult
from .driver import Driver
from .transcript import user_message


@attrs.frozen(kw_only=True)
class TurnStatistics:
    """A snapshot of one turn.

    Attributes:
        step: The current model call, from 1.
        tools_running: Calls that have begun and not ended.
        events_sent: The `seq` of the newest event.
        events_buffered: Events that wait for the consumer.
        events_dropped: Events that found no room while the turn was stopping.
        senders_waiting: Tasks that wait for the consumer.
    """

    step: int
    tools_running: int
    events_sent: int
    events_buffered: int
    events_dropped: int
    senders_waiting: int


class Turn(Generic[OutputT]):
    """One request, running from the moment its block is entered. Iterate it for its events."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._outbox = driver.state.outbox

    def __repr__(self) -> str:
        result = self._driver.result
        return f"<Turn {self.id!r}, {result.status if result else 'running'}>"

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[Event]:
        return self._outbox.receive()

    @property
    def id(self) -> str:
        """The `turn_id=` that was passed, or a random one."""
        return self._driver.state.id

    @property
    def result(self) -> TurnResult[OutputT]:
        """How the turn ended. Readable from `TurnFinished` on, and always after the block."""
        if self._driver.result is None:
            raise AgentloopError(
                "The turn is still running, so it has no result.",
                code="turn_running",
                next_action="Use `await turn.wait()`, or read turn.result after the block.",
            )
        return self._driver.result

    def stop(self, reason: str = "stopped", *, after_step: bool = False) -> None:
        """Cancel the turn's work, and nothing else. The first reason wins.

        This returns at once; `wait()`, `TurnFinished` or the block's end says that all is reaped.
        With `after_step`, the current reply and its tools finish first, unless a plain `stop()`
        follows.
        """
        self._driver.state.stop(str(reason), after_step=after_step)

    def steer(self, prompt: Prompt) -> bool:
        """Add a user message before the next model call, forcing one if need be.

        False if the turn is ending or on its last step, or 16 such messages are waiting. What is
        accepted always ends up in the history.
        """
        state, message = self._driver.state, user_message(prompt)
        if accepted := state.can_steer():
            state.transcript.steers.append(attrs.evolve(message, source="steer"))
            state.note_change()
        return accepted

    async def wait(self) -> TurnResult[OutputT]:
        """Wait until the turn has ended, discarding every event but `TurnFinished`.

        This never raises the turn's error. Cancelling the wait alone does not stop the turn.
        """
        with self._outbox.discarding():
            await self._driver.finished.wait()
        return self.result

    def statistics(self) -> TurnStatistics:
        """What the turn is doing now."""
        outbox = self._outbox
        return TurnStatistics(
            step=outbox.step,
            tools_running=len(self._driver.state.running),
            events_sent=outbox.seq,
            events_buffered=outbox.unread,
            events_dropped=outbox.dropped,
            senders_waiting=outbox.senders_waiting,
        )


@contextlib.asynccontextmanager
async def run_in_block(driver: Driver) -> AsyncIterator[Turn[Any]]:
    """Run the turn beside the caller's block, and reap it before the block ends."""
    state = driver.state
    if state.parent is not None:
        await state.outbox.wait_for_room()  # in the parent's buffer
    driver.announce()
    try:
        with bare_errors():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(driver.drive, name=f"turn:{state.id}")
                try:
                    yield Turn(driver)
                finally:
                    cancelled = trio.current_effective_deadline() == -math.inf
                    state.stop(state.cancellation_reason() if cancelled else "stopped")
        if state.error is not None:
            await trio.lowlevel.checkpoint_if_cancelled()  # the host's cancellation wins
    except BaseException as winner:
        if state.error is not None and winner is not state.error:
            logger.error("Turn %s failed, but its block did too", state.id, exc_info=state.error)
        raise
    if state.error is not None:
        raise state.error
