"""Running a turn that has no block, and no reader."""

import trio

from .._values.errors import SchedulerClosedError
from .._values.groups import lone_leaf, without_cancelled
from .._values.log import logger
from .admission import Seat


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
