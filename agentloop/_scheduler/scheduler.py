"""What a service holds for its lifetime."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Unpack, overload

import attrs
import trio

from .._http.pool import Pool
from .._turn.agent import Agent, DepsT, TurnOptions
from .._turn.driver import Driver
from .._turn.turn import Turn, require_trio, run_in_block
from .._values.errors import ConfigError, SchedulerClosedError
from .._values.groups import bare_errors, lone_leaf, without_cancelled
from .._values.limits import require_count, require_seconds
from .._values.log import logger
from .._values.messages import Message, Prompt
from .._values.pausing import Answer
from .._values.results import OutputT, TurnStatus
from .admission import Admission, Seat
from .handle import TurnHandle

_CANCELLED_REAP_SECONDS = 30


@attrs.frozen(kw_only=True)
class SchedulerStatistics:
    """A snapshot of a scheduler.

    Attributes:
        running: Turns that hold a slot.
        waiting: Turns in line for one.
        idle_connections: Connections kept warm for the next turns.
        closed: Whether a shutdown has begun.
        refused: Turns refused so far, for a full line or a shutdown.
        ended: How many turns have ended with each status.
    """

    running: int
    waiting: int
    max_turns: int
    max_waiting: int
    idle_connections: int
    closed: bool
    refused: int
    ended: Counter[TurnStatus] = attrs.field(hash=False)


class Scheduler:
    """Admits turns, shares connections among them and shuts them down. See `open_scheduler`."""

    def __init__(self, nursery: trio.Nursery, admission: Admission, pool: Pool) -> None:
        self._nursery = nursery
        self._admission = admission
        self._pool = pool
        self._ended: Counter[TurnStatus] = Counter()

    @overload
    def open_turn(
        self, agent: Agent[None, OutputT], prompt: Prompt | None, **options: Unpack[TurnOptions]
    ) -> AbstractAsyncContextManager[Turn[OutputT], None]: ...

    @overload
    def open_turn(
        self,
        agent: Agent[DepsT, OutputT],
        prompt: Prompt | None,
        *,
        deps: DepsT,
        **options: Unpack[TurnOptions],
    ) -> AbstractAsyncContextManager[Turn[OutputT], None]: ...

    def open_turn(
        self,
        agent: Agent[Any, OutputT],
        prompt: Prompt | None,
        *,
        history: Iterable[Message] = (),
        deps: Any = None,
        answers: Mapping[str, Answer] | None = None,
        turn_id: str | None = None,
    ) -> AbstractAsyncContextManager[Turn[OutputT], Any]:
        """As `Agent.open_turn`, in the caller's task tree. Entering the block waits for a slot.

        The slot is freed when the turn's work ends, even if the block is still open.

        Raises:
            SchedulerBusyError: `max_waiting` turns are waiting already.
            SchedulerClosedError: A shutdown began before the turn had a slot.
        """
        return self._open(
            agent, prompt, history=history, deps=deps, answers=answers, turn_id=turn_id
        )

    @contextlib.asynccontextmanager
    async def _open(
        self, agent: Agent[Any, Any], prompt: Prompt | None, **options: Any
    ) -> AsyncIterator[Turn[Any]]:
        driver = _prepare(agent, prompt, **options)
        if driver.state.parent is None:  # a child works in its parent's slot, or it could deadlock
            await self._wait_for_slot(self._seat(driver))
        async with run_in_block(driver) as turn:
            yield turn

    async def _wait_for_slot(self, seat: Seat) -> None:
        try:
            await seat.ready.wait()
            if isinstance(seat.state.error, SchedulerClosedError):
                raise seat.state.error
        except BaseException:
            self._admission.leave(seat)
            raise

    @overload
    async def start_turn(
        self, agent: Agent[None, OutputT], prompt: Prompt | None, **options: Unpack[TurnOptions]
    ) -> TurnHandle[OutputT]: ...

    @overload
    async def start_turn(
        self,
        agent: Agent[DepsT, OutputT],
        prompt: Prompt | None,
        *,
        deps: DepsT,
        **options: Unpack[TurnOptions],
    ) -> TurnHandle[OutputT]: ...

    async def start_turn(
        self,
        agent: Agent[Any, OutputT],
        prompt: Prompt | None,
        *,
        history: Iterable[Message] = (),
        deps: Any = None,
        answers: Mapping[str, Answer] | None = None,
        turn_id: str | None = None,
    ) -> TurnHandle[OutputT]:
        """Start a turn in the scheduler's task tree, and return at once, slot or no slot.

        Its failure goes to its handle and the log. If this call is cancelled, nothing starts.

        Raises:
            SchedulerBusyError: `max_waiting` turns are waiting already.
            SchedulerClosedError: A shutdown has begun.
        """
        driver = _prepare(
            agent,
            prompt,
            history=history,
            deps=deps,
            answers=answers,
            turn_id=turn_id,
            is_independent=True,
        )
        await trio.lowlevel.checkpoint()
        seat = self._seat(driver)
        self._nursery.start_soon(_run_in_background, driver, seat, name=f"turn:{driver.state.id}")
        return TurnHandle(driver, functools.partial(self._admission.stop, seat))

    def stop(self, turn_id: str, reason: str = "stopped", *, after_step: bool = False) -> bool:
        """Stop a running or waiting turn. False if there is no such turn, or it has ended."""
        if not isinstance(turn_id, str):
            raise ConfigError(
                f"turn_id is a {type(turn_id).__name__}, not a str.", next_action="Pass its .id."
            )
        seat = self._admission.find(turn_id)
        if seat is not None:
            self._admission.stop(seat, str(reason), after_step)
        return seat is not None

    async def shutdown(self, *, grace: float = 0, reason: str = "shutdown") -> None:
        """Refuse new and waiting turns, and stop those still running after `grace` seconds.

        Returns once every turn is reaped, without waiting for callers' blocks. If this call is
        cancelled, the shutdown goes on.
        """
        require_seconds("grace", grace, allow_zero=True)
        reason = str(reason)
        self._admission.close(reason)
        if grace and self._admission.running:
            self._nursery.start_soon(self._stop_after, grace, reason, name="shutdown grace")
        else:
            self._admission.stop_all(reason)
        await self._admission.wait_empty()
        await self._pool.aclose()

    async def _stop_after(self, grace: float, reason: str) -> None:
        await trio.sleep(grace)
        self._admission.stop_all(reason)

    async def _leave(self) -> None:
        if trio.current_effective_deadline() == -math.inf:
            self._admission.stop_all("cancelled")
        try:
            await self.shutdown()
        finally:
            # Attached turns live in other task trees, so our nursery does not wait for them.
            with trio.move_on_after(_CANCELLED_REAP_SECONDS, shield=True):
                await self._admission.wait_empty()

    def statistics(self) -> SchedulerStatistics:
        """What the scheduler is doing now."""
        admission = self._admission
        return SchedulerStatistics(
            running=len(admission.running),
            waiting=len(admission.waiting),
            max_turns=admission.max_turns,
            max_waiting=admission.max_waiting,
            idle_connections=len(self._pool),
            closed=admission.closed_for is not None,
            refused=admission.refused,
            ended=self._ended.copy(),
        )

    def _seat(self, driver: Driver) -> Seat:
        seat = self._admission.enter(driver.state)
        driver.state.pool = self._pool
        driver.on_end = functools.partial(self._unseat, seat)
        return seat

    def _unseat(self, seat: Seat, status: TurnStatus) -> None:
        self._ended[status] += 1
        self._admission.leave(seat)


def _prepare(agent: Agent[Any, Any], prompt: Prompt | None, **options: Any) -> Driver:
    if not isinstance(agent, Agent):
        raise ConfigError(
            f"The first argument is a {type(agent).__name__}, not an Agent.",
            next_action="Pass the agent first, then the prompt.",
        )
    return agent._prepare(prompt, **options)


async def _run_in_background(driver: Driver, seat: Seat) -> None:
    state = driver.state
    try:
        with state.outbox.discarding():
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
        logger.error("Background turn %s was ended by an exit", state.id, exc_info=error)
    finally:
        if state.error is not None and not isinstance(state.error, SchedulerClosedError):
            logger.error("Background turn %s failed", state.id, exc_info=state.error)


@contextlib.asynccontextmanager
async def open_scheduler(
    *, max_turns: int = 500, max_waiting: int = 100
) -> AsyncIterator[Scheduler]:
    """Give a `Scheduler` for the length of the block. Leaving it is a shutdown with no grace.

    Args:
        max_turns: Turns that run at once.
        max_waiting: Turns that may wait for a slot, first come first served.
    """
    require_trio()
    require_count("max_turns", max_turns)
    require_count("max_waiting", max_waiting, minimum=0)
    pool = Pool(capacity=max_turns)
    with bare_errors():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pool.run, name="idle connections")
            scheduler = Scheduler(nursery, Admission(max_turns, max_waiting), pool)
            try:
                yield scheduler
            except BaseException as error:
                try:
                    await scheduler._leave()
                finally:
                    raise error  # the body's own, even if the wait was cancelled
            await scheduler._leave()
            nursery.cancel_scope.cancel()
