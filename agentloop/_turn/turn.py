"""A turn as its caller sees it, with an event loop or without."""

import contextlib
import math
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Self

import attrs
import trio
from trio.lowlevel import in_trio_task

from .._hosts.blocks import opens_block
from .._hosts.context import CallEndedError
from .._hosts.crossings import either_loop, take_from_trio
from .._hosts.sync import enter_sync, refuse_deadlock, run_of_this_tool, wait_in
from .._hosts.trio_calls import ask_trio
from .._tools.output import PartialOutput
from .._values.errors import AgentloopError
from .._values.events import Event
from .._values.groups import bare_errors
from .._values.log import blame, logger, logging_about
from .._values.messages import Prompt
from .._values.results import OutputT, TurnResult
from .driver import Driver


@attrs.frozen(kw_only=True)
class TurnStatistics:
    """A turn's counts at one moment, from `Turn.statistics`.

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
    """An agent's running work on one prompt. Iterate it for its events, or wait for its result."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._outbox = driver.outbox
        self._partial = driver.partial_output
        self._trio_thread = threading.get_ident()

    def __repr__(self) -> str:
        result = self._driver.result
        return f"<Turn {self.id!r}, {result.status if result else 'running'}>"

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[Event]:
        if self._partial is not None:
            return self._note_next(self._partial)
        return self._outbox.receive() if in_trio_task() else self._receive_on_asyncio()

    async def _note_next(self, partial: PartialOutput) -> Event:
        receive = self._outbox.receive if in_trio_task() else self._receive_on_asyncio
        return partial.note(await receive())

    async def _receive_on_asyncio(self) -> Event:
        outbox = self._outbox
        if threading.get_ident() == self._trio_thread and (event := outbox.pop()) is not None:
            return event  # as in a burst, where preparing for a wait would double the cost
        return await take_from_trio(self._driver.token, outbox.take, outbox.forget_reader)

    @property
    def id(self) -> str:
        """The `turn_id=` that was passed, or a random one."""
        return self._driver.id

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

    def partial_output(self) -> Any:
        """The typed answer as far as you have read it, as plain JSON data; else `None`.

        Unfinished strings are included. `Retrying` and a new step reset it.
        """
        return self._partial and self._partial.parse()

    def stop(self, reason: str = "stopped", *, after_step: bool = False) -> None:
        """Cancel the turn's work, and nothing else. The first reason wins.

        This returns at once; `wait()`, `TurnFinished` or the block's end says that all is reaped.
        With `after_step`, the current reply and its tools finish first, unless a plain `stop()`
        follows.
        """
        ask_trio(self._driver.token, self._driver.stop, str(reason), after_step)

    def steer(self, prompt: Prompt) -> bool:
        """Add a user message before the next model call, forcing one if need be.

        False if the turn is ending or on its last step, or 16 such messages are waiting. What is
        accepted always ends up in the history.
        """
        return ask_trio(self._driver.token, self._driver.steer, prompt)

    def notify(self, text: Prompt) -> bool:
        """As `steer`, but with a notice: something for the model that is not the user's word.

        It sets no pending call aside, no prompt guard checks it, and the web does not show it.
        """
        return ask_trio(self._driver.token, self._driver.steer, text, "notice")

    @either_loop
    async def wait(self) -> TurnResult[OutputT]:
        """Wait until the turn has ended, discarding every event but `TurnFinished`.

        This never raises the turn's error. Cancelling the wait alone does not stop the turn.
        """
        with self._outbox.discarding():
            await self._driver.finished.wait()
        return self.result

    def statistics(self) -> TurnStatistics:
        """What the turn is doing now."""
        return ask_trio(self._driver.token, self._count)

    def _count(self) -> TurnStatistics:
        outbox = self._outbox
        return TurnStatistics(
            step=outbox.step,
            tools_running=len(self._driver.tools_running),
            events_sent=outbox.seq,
            events_buffered=outbox.buffered,
            events_dropped=outbox.dropped,
            senders_waiting=outbox.senders_waiting,
        )


def driver_of(turn: Turn[Any]) -> Driver:
    return turn._driver  # noqa: SLF001


@opens_block
async def open_turn(prepare: Callable[[], Awaitable[Driver]]) -> AsyncIterator[Turn[Any]]:
    """Run the turn beside the caller's block, and reap it before the block ends."""
    driver = await prepare()
    if driver.is_child:
        await driver.outbox.wait_for_room()  # in the parent's buffer
    driver.announce()
    try:
        with bare_errors():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(driver.drive, name=f"turn:{driver.id}")
                try:
                    yield Turn(driver)
                finally:
                    cancelled = trio.current_effective_deadline() == -math.inf
                    driver.stop(driver.lifecycle.cancellation_reason() if cancelled else "stopped")
        if (error := driver.error) is not None:
            await trio.lowlevel.checkpoint_if_cancelled()  # the host's cancellation wins
            blame(error, driver.outermost)
            raise error
        if driver.lifecycle.is_orphaned:  # or its tool would take half an answer for a whole one
            await trio.lowlevel.checkpoint_if_cancelled()
            raise CallEndedError(
                "The turn was stopped, since the call that opened it was stopped or has ended.",
                code="call_ended",
                next_action="For a turn that outlives its call, use scheduler.start_turn.",
            )
    except BaseException as winner:
        if driver.error is not None and winner is not driver.error:
            with logging_about(driver.outermost):
                logger.error(
                    "Turn %s failed, but its block did too", driver.id, exc_info=driver.error
                )
        raise
    finally:
        # The error's traceback keeps this frame, which must not keep the error or the deps.
        driver = error = prepare = None  # type: ignore[assignment]


class SyncTurn(Generic[OutputT]):
    """A `Turn` for plain `for` and `wait()` on any thread, from `Agent.open_turn_sync`."""

    def __init__(self, turn: Turn[OutputT]) -> None:
        self._turn = turn
        self._driver = driver_of(turn)
        self._reading = threading.RLock()  # so that the partial output gets its text in order
        self._last_reader: int | None = None

    def __repr__(self) -> str:
        return repr(self._turn)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        driver = self._driver
        if self._last_reader != threading.get_ident():
            refuse_deadlock(driver.token)
            self._last_reader = threading.get_ident()
        try:
            if run_of_this_tool() is driver.token:
                return wait_in(driver.token, self._receive)
            while True:
                with self._reading:
                    if (event := driver.outbox.pop_batched(driver.token)) is not None:
                        return driver.partial_output.note(event) if driver.partial_output else event
                self._wait_for_event()
        except StopAsyncIteration:
            raise StopIteration from None

    async def _receive(self) -> Event:
        return await anext(self._turn)

    def _wait_for_event(self) -> None:
        driver, woken = self._driver, threading.Event()
        refuse_deadlock(driver.token)
        try:
            if not ask_trio(driver.token, driver.outbox.fetch_batch, woken.set):
                woken.wait()
        finally:
            driver.outbox.forget_reader(woken.set)

    @property
    def id(self) -> str:
        """The turn's id. See `Turn.id`."""
        return self._turn.id

    @property
    def result(self) -> TurnResult[OutputT]:
        """How the turn ended. See `Turn.result`."""
        return self._turn.result

    def partial_output(self) -> Any:
        """The typed answer as far as you have read it. See `Turn.partial_output`."""
        return self._turn.partial_output()

    def stop(self, reason: str = "stopped", *, after_step: bool = False) -> None:
        """Cancel the turn's work. See `Turn.stop`."""
        self._turn.stop(reason, after_step=after_step)

    def steer(self, prompt: Prompt) -> bool:
        """Add a user message before the next model call. See `Turn.steer`."""
        return self._turn.steer(prompt)

    def notify(self, text: Prompt) -> bool:
        """Add a notice before the next model call. See `Turn.notify`."""
        return self._turn.notify(text)

    def wait(self) -> TurnResult[OutputT]:
        """Block until the turn has ended. See `Turn.wait`."""
        with contextlib.suppress(trio.RunFinishedError):  # then so has the turn
            wait_in(self._driver.token, self._turn.wait)
        return self.result

    def statistics(self) -> TurnStatistics:
        """What the turn is doing now. See `Turn.statistics`."""
        return self._turn.statistics()


@contextlib.contextmanager
def open_turn_sync(
    block: AbstractAsyncContextManager[Turn[OutputT]],
) -> Iterator[SyncTurn[OutputT]]:
    with enter_sync(block) as turn:
        try:
            yield SyncTurn(turn)
        finally:
            del turn  # or this frame, the turn and its error form a cycle
