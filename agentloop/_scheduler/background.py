"""A turn that has no block and no reader, and the handle that its starter gets."""

from collections.abc import Callable
from typing import Generic

import trio

from .._hosts.crossings import either_loop
from .._hosts.trio_calls import ask_trio
from .._turn.driver import Driver
from .._values.errors import SchedulerClosedError
from .._values.groups import lone_leaf, without_cancelled
from .._values.log import logger
from .._values.messages import Prompt
from .._values.results import OutputT, TurnResult
from .admission import Seat


class TurnHandle(Generic[OutputT]):
    """A background turn, from `Scheduler.start_turn`. Dropping the handle does not stop it."""

    def __init__(self, driver: Driver, stop: Callable[[str, bool], None]) -> None:
        self._driver = driver
        self._stop = stop

    def __repr__(self) -> str:
        return f"<TurnHandle {self.id!r}>"

    @property
    def id(self) -> str:
        """The turn's id, which `Scheduler.stop` takes."""
        return self._driver.id

    def stop(self, reason: str = "stopped", *, after_step: bool = False) -> None:
        """Stop the turn, as `Turn.stop` does, even if it still waits for a slot."""
        ask_trio(self._driver.token, self._stop, str(reason), after_step)

    def steer(self, prompt: Prompt) -> bool:
        """Add a user message before the next model call, as `Turn.steer` does."""
        return ask_trio(self._driver.token, self._driver.steer, prompt)

    @either_loop
    async def wait(self) -> TurnResult[OutputT]:
        """Wait until the turn has ended. This never raises the turn's error.

        Cancelling the wait does not stop the turn.
        """
        await self._driver.finished.wait()
        assert self._driver.result is not None
        return self._driver.result


@trio.lowlevel.enable_ki_protection
async def run_in_background(seat: Seat) -> None:
    driver = seat.driver
    try:
        with driver.outbox.discarding():
            driver.announce()
            try:
                await seat.ready.wait()
            finally:
                await driver.drive()  # even when cancelled, so that the handle gets a result
    except BaseException as raised:
        error = without_cancelled(raised)
        if error is None or isinstance(lone_leaf(error), KeyboardInterrupt):
            raise
        # Such as a tool's sys.exit(): it ends its own turn, not the service.
        logger.error("Background turn %s was ended by an exit", driver.id, exc_info=error)
    finally:
        if driver.error is not None and not isinstance(driver.error, SchedulerClosedError):
            logger.error("Background turn %s failed", driver.id, exc_info=driver.error)
