"""A turn as a caller with no event loop sees it."""

import contextlib
import threading
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Self

import trio

from .._hosts.errands import ask_trio
from .._hosts.sync import enter_sync, refuse_deadlock, run_of_this_tool, wait_in
from .._values.events import Event
from .._values.messages import Prompt
from .._values.results import OutputT, TurnResult
from .turn import Turn, TurnStatistics, driver_of


class SyncTurn(Generic[OutputT]):
    """A `Turn` for plain `for` and `wait()` on any thread, from `Agent.open_turn_sync`."""

    def __init__(self, turn: Turn[OutputT]) -> None:
        self._turn = turn

    def __repr__(self) -> str:
        return repr(self._turn)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        driver, woken = driver_of(self._turn), threading.Event()
        refuse_deadlock(driver.token)
        try:
            if run_of_this_tool() is driver.token:
                return wait_in(driver.token, driver.outbox.receive)
            while (event := ask_trio(driver.token, driver.outbox.take, woken.set)) is None:
                woken.wait()
                woken.clear()
        except StopAsyncIteration:
            raise StopIteration from None
        finally:
            driver.outbox.forget_reader(woken.set)
        return driver.partial_output.note(event) if driver.partial_output else event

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

    def wait(self) -> TurnResult[OutputT]:
        """Block until the turn has ended. See `Turn.wait`."""
        driver = driver_of(self._turn)
        with contextlib.suppress(trio.RunFinishedError):  # then so has the turn
            wait_in(driver.token, self._turn.wait)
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
