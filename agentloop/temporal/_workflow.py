"""The workflow that sees one turn to its end.

Running workflows are replayed against this code after an upgrade. So the names here, the order's
fields and the sequence of commands are a released format: change them under `workflow.patched`.
"""

import asyncio
import dataclasses
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, is_cancelled_exception

WORKFLOW = "agentloop.turn"
# Each takes a turn's id. RUN gives `None` once the turn has ended, or else when to look again.
RUN, STOP, GIVE_UP = "agentloop.run", "agentloop.stop", "agentloop.give_up"
# How RUN fails on a worker whose store lacks the turn.
UNKNOWN_TURN = "unknown_turn"

_LONGEST_TURN = timedelta(days=365)
_LONGEST_STOP = timedelta(seconds=60)
_LONGEST_BACKOFF = timedelta(seconds=10)


@dataclasses.dataclass(frozen=True)
class Order:
    turn_id: str
    heartbeat_timeout: float
    max_attempts: int


@workflow.defn(name=WORKFLOW, sandboxed=False)
class TurnWorkflow:
    @workflow.run
    async def run(self, order: Order) -> None:
        try:
            await _see_through(order)
        except (asyncio.CancelledError, ActivityError) as error:
            if is_cancelled_exception(error):
                # A local activity needs no slot, and this very turn may hold the last one.
                await workflow.execute_local_activity(
                    STOP,
                    order.turn_id,
                    start_to_close_timeout=_LONGEST_STOP,
                    retry_policy=RetryPolicy(maximum_interval=_LONGEST_BACKOFF),
                )
                await _see_through(order)  # its owner may die before it hears of the stop
            raise


async def _see_through(order: Order) -> None:
    try:
        while (delay := await _execute(RUN, order, attempts=order.max_attempts)) is not None:
            if delay:
                await asyncio.sleep(delay)
            if workflow.info().is_continue_as_new_suggested():
                # A new run is not cancelled even if this one was, but the store has the stop.
                workflow.continue_as_new(order)
    except ActivityError as error:
        if not is_cancelled_exception(error):
            cause = error.cause.type if isinstance(error.cause, ApplicationError) else None
            await _execute(GIVE_UP, order, cause or "a silent worker", attempts=0)
        raise


async def _execute(activity: str, order: Order, *arguments: str, attempts: int) -> float | None:
    """With 0 `attempts`, Temporal tries until it succeeds."""
    delay: float | None = await workflow.execute_activity(
        activity,
        args=[order.turn_id, *arguments],
        start_to_close_timeout=_LONGEST_TURN,
        heartbeat_timeout=timedelta(seconds=order.heartbeat_timeout),
        retry_policy=RetryPolicy(maximum_attempts=attempts, maximum_interval=_LONGEST_BACKOFF),
    )
    return delay
