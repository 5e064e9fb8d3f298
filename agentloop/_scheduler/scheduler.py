"""The scheduler: it seats each turn, joins it to the store, and shuts them all down."""

import copy
import functools
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Generic, Unpack, overload

import attrs
import trio

from .._hosts.blocks import opens_block
from .._hosts.crossings import either_loop, run_on_trio
from .._hosts.trio_calls import ask_trio
from .._http.connections import Pool
from .._turn.agent import Agent, DepsT, team_of
from .._turn.driver import Driver, build_turn
from .._turn.turn import Turn, open_turn
from .._turn.waits import WaitingFor
from .._values.checks import require_count, require_seconds
from .._values.errors import ConfigError, SchedulerClosedError
from .._values.events import Event
from .._values.groups import bare_errors, lone_leaf, without_cancelled
from .._values.log import logger
from .._values.messages import Message, Prompt
from .._values.pausing import Answer
from .._values.progress import TurnStart
from .._values.results import OutputT, TurnResult, TurnStatus
from .admission import Admission, Seat
from .requests import (
    Claim,
    ScheduledOptions,
    TurnRequest,
    carry_over,
    recorder_of,
    require_agent,
    require_store,
)

if TYPE_CHECKING:
    from ..store import Store
    from ..store._claims import InterruptedTurn

# ruff: noqa: SLF001

_CANCELLED_REAP_SECONDS = 30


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

    def notify(self, text: Prompt) -> bool:
        """Tell the model something that is not the user's, as `Turn.notify` does."""
        return ask_trio(self._driver.token, self._driver.steer, text, "notice")

    @either_loop
    async def wait(self) -> TurnResult[OutputT]:
        """Wait until the turn has ended. This never raises the turn's error.

        Cancelling the wait does not stop the turn.
        """
        await self._driver.finished.wait()
        assert self._driver.result is not None
        return self._driver.result


@trio.lowlevel.enable_ki_protection
async def _run_in_background(seat: Seat) -> None:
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


@attrs.frozen(kw_only=True)
class SchedulerStatistics:
    """A scheduler's counts at one moment, from `Scheduler.statistics`.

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


@attrs.frozen(kw_only=True)
class TurnInfo:
    """A live turn at one moment, from `Scheduler.turns`.

    Attributes:
        waiting_for: `"rate_limit"` is any wait before an attempt. `"tools"` is also a background
            call, an `around_turn` hook, and a sub-agent, unless that waits for an `"answer"`, a
            `"limiter"` or a `"rate_limit"`. Those last two are told only while no call is at work.
        since: The Unix time at which that wait began.
    """

    id: str
    conversation_id: str | None
    metadata: Mapping[str, Any] = attrs.field(hash=False)
    waiting_for: WaitingFor
    since: float


def _info_of(driver: Driver) -> TurnInfo:
    waiting_for, since = driver.find_wait()
    return TurnInfo(
        id=driver.id,
        conversation_id=driver.outermost.conversation_id,
        metadata=driver.metadata.value,
        waiting_for=waiting_for,
        since=since,
    )


class Scheduler:
    """Runs many turns at once, for a service. Only `open_scheduler` makes one.

    It limits how many run, shares connections among them and shuts them down.
    """

    def __init__(
        self, nursery: trio.Nursery, admission: Admission, pool: Pool, store: "Store | None"
    ) -> None:
        self.store = store
        self._token = trio.lowlevel.current_trio_token()
        self._nursery = nursery
        self._admission = admission
        self._pool = pool
        self._ended: Counter[TurnStatus] = Counter()

    @overload
    def open_turn(
        self,
        agent: Agent[None, OutputT],
        prompt: Prompt | None,
        **options: Unpack[ScheduledOptions],
    ) -> AbstractAsyncContextManager[Turn[OutputT], None]: ...

    @overload
    def open_turn(
        self,
        agent: Agent[DepsT, OutputT],
        prompt: Prompt | None,
        *,
        deps: DepsT,
        **options: Unpack[ScheduledOptions],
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
        conversation_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        keep: int | None = None,
        after_turn: str | None = None,
    ) -> AbstractAsyncContextManager[Turn[OutputT], Any]:
        """Run a turn beside a block, as `Agent.open_turn` does. Entering it waits for a slot.

        The turn is in the caller's task tree. Its slot is freed when its work ends, even if the
        block is still open.

        With a store, the history is that of `conversation_id`, and the turn keeps `metadata`.
        `keep=N` starts from the conversation's first N messages, and drops the rest for good once
        any guards have passed the prompt.

        Raises:
            HistoryError: `keep` is past the end, or between a call and its result.
            ConversationBusyError: The conversation has a running turn, or one after `after_turn`.
            SchedulerBusyError: `max_waiting` turns are waiting already.
            SchedulerClosedError: A shutdown began before the turn had a slot.
        """
        start = TurnStart(id=turn_id, history=history, prompt=prompt, answers=answers)
        request = TurnRequest(agent, start, deps, conversation_id, metadata, keep, after_turn)
        return open_turn(functools.partial(self._prepare_in_block, request))

    async def _prepare_in_block(self, request: TurnRequest) -> Driver:
        driver, claim = await request.prepare(self.store, is_independent=False)
        if not driver.is_child:  # a child works in its parent's slot, or it could deadlock
            await self._seat(driver, claim, wait=True)
        return driver

    @overload
    async def start_turn(
        self,
        agent: Agent[None, OutputT],
        prompt: Prompt | None,
        **options: Unpack[ScheduledOptions],
    ) -> TurnHandle[OutputT]: ...

    @overload
    async def start_turn(
        self,
        agent: Agent[DepsT, OutputT],
        prompt: Prompt | None,
        *,
        deps: DepsT,
        **options: Unpack[ScheduledOptions],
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
        conversation_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        keep: int | None = None,
        after_turn: str | None = None,
    ) -> TurnHandle[OutputT]:
        """Start a turn in the scheduler's task tree, and return at once, slot or no slot.

        Its failure goes to its handle and the log. If this call is cancelled, nothing starts.
        With a store, the turn and its prompt are committed when this returns.

        Raises:
            HistoryError: `keep` is past the end, or between a call and its result.
            ConversationBusyError: The conversation has a running turn, or one after `after_turn`.
            SchedulerBusyError: `max_waiting` turns are waiting already.
            SchedulerClosedError: A shutdown has begun.
        """
        start = TurnStart(id=turn_id, history=history, prompt=prompt, answers=answers)
        request = TurnRequest(agent, start, deps, conversation_id, metadata, keep, after_turn)

        async def begin() -> TurnHandle[OutputT]:
            return await self._start(*await request.prepare(self.store, is_independent=True))

        return await run_on_trio(begin, undo=_call_off)

    @overload
    async def resume_turn(
        self, agent: Agent[None, OutputT], turn_id: str
    ) -> TurnHandle[OutputT]: ...

    @overload
    async def resume_turn(
        self, agent: Agent[DepsT, OutputT], turn_id: str, *, deps: DepsT
    ) -> TurnHandle[OutputT]: ...

    async def resume_turn(
        self, agent: Agent[Any, OutputT], turn_id: str, *, deps: Any = None
    ) -> TurnHandle[OutputT]:
        """Take over an interrupted turn from the store, and run it on in the background.

        A finished call is never run again, and a begun one only if its tool is `idempotent`.

        Raises:
            ConversationBusyError: The turn's owner is alive, or another has just taken it over.
            StoreError: There is no such turn, or it has ended.
        """
        from ..store._claims import InterruptedTurn

        require_agent(agent)
        recorder = recorder_of(require_store(self.store, "resume_turn"))

        async def begin() -> TurnHandle[OutputT]:
            return await resume(self, agent, await InterruptedTurn.find(recorder, turn_id), deps)

        return await run_on_trio(begin, undo=_call_off)

    def follow(
        self, turn_id: str, *, after: int = 0
    ) -> AbstractAsyncContextManager[AsyncIterator[Event], None]:
        """Give a turn's events, stored and then live, as `Store.follow` does."""
        return require_store(self.store, "follow").follow(turn_id, after=after)

    @trio.lowlevel.enable_ki_protection
    def stop(self, turn_id: str, reason: str = "stopped", *, after_step: bool = False) -> bool:
        """Stop a running or waiting turn. False if there is no such turn, or it has ended."""
        if (seat := self._admission.find(turn_id)) is not None:
            ask_trio(self._token, seat.stop, str(reason), after_step)
        return seat is not None

    def steer(self, turn_id: str, prompt: Prompt) -> bool:
        """Steer a turn, as `Turn.steer` does. False also if there is no such turn."""
        seat = self._admission.find(turn_id)
        return seat is not None and ask_trio(self._token, seat.driver.steer, prompt)

    def notify(self, turn_id: str, text: Prompt) -> bool:
        """Give a turn a notice, as `Turn.notify` does. False also if there is no such turn."""
        seat = self._admission.find(turn_id)
        return seat is not None and ask_trio(self._token, seat.driver.steer, text, "notice")

    @trio.lowlevel.enable_ki_protection
    @either_loop
    async def shutdown(self, *, grace: float = 0, reason: str = "shutdown") -> None:
        """Refuse new and waiting turns, and stop those still running after `grace` seconds.

        Returns once every turn is reaped and stored, without waiting for callers' blocks. If this
        call is cancelled, the shutdown goes on.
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

    @trio.lowlevel.enable_ki_protection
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

    def turns(self) -> list[TurnInfo]:
        """Its live turns, the oldest first, and what each is waiting for. From any thread."""
        seats = self._admission.seats
        return ask_trio(self._token, lambda: [_info_of(each.driver) for each in seats.values()])

    @trio.lowlevel.enable_ki_protection  # or Ctrl-C could leave a seat taken that nobody drives
    async def _start(self, driver: Driver, claim: "Claim | None") -> TurnHandle[Any]:
        await trio.lowlevel.checkpoint()
        seat = await self._seat(driver, claim, wait=False)
        self._nursery.start_soon(_run_in_background, seat, name=f"turn:{driver.id}")
        return TurnHandle(driver, seat.stop)

    async def _seat(self, driver: Driver, claim: "Claim | None", *, wait: bool) -> Seat:
        """Take a seat, and then the turn's place in the store. The caller must drive the turn."""
        if driver.token is not self._token:
            raise ConfigError(
                "This scheduler belongs to another event loop.",
                next_action="Open one on each loop that needs it.",
            )
        seat = self._admission.enter(driver)
        try:
            if wait:
                await seat.ready.wait()
                if isinstance(driver.error, SchedulerClosedError):
                    raise copy.copy(driver.error)  # the driver's own would be in a cycle with it
            if claim is not None:
                recorder = recorder_of(self.store)
                driver.attach_journal(journal := claim.open_journal(recorder, seat))
                driver.announce()
                with driver.waits.held("store"):
                    await claim.claim(recorder, journal)
                carry_over(driver, claim)
        except BaseException:
            driver.attach_journal(None)
            self._admission.leave(seat)
            raise
        driver.attach_scheduler(self._pool, functools.partial(self._unseat, seat))
        return seat

    def _unseat(self, seat: Seat, status: TurnStatus) -> None:
        self._ended[status] += 1
        self._admission.leave(seat)


async def _call_off(handle: TurnHandle[Any]) -> None:
    handle.stop("cancelled")
    await handle.wait()


async def resume(
    scheduler: Scheduler, agent: Agent[Any, OutputT], found: "InterruptedTurn", deps: Any
) -> TurnHandle[OutputT]:
    return await scheduler._start(build_turn(team_of(agent), found.start, deps, None), found)


def begin_hand_over(scheduler: Scheduler) -> None:
    scheduler._admission.hand_over_all()


async def hand_over(scheduler: Scheduler) -> None:
    """Shut down at once, leaving the stored turns open for other processes to resume."""
    begin_hand_over(scheduler)
    await scheduler.shutdown()


@opens_block
async def open_scheduler(
    *, max_turns: int = 500, max_waiting: int = 100, store: "Store | None" = None
) -> AsyncIterator[Scheduler]:
    """Open a `Scheduler` for the length of the block. Leaving it stops all its turns at once.

    Args:
        max_turns: Turns that run at once.
        max_waiting: Turns that may wait for a slot, first come first served.
        store: Where every turn's messages and events are recorded, from `open_store`.
    """
    require_count("max_turns", max_turns)
    require_count("max_waiting", max_waiting, minimum=0)
    if store is not None:
        recorder_of(store)  # which refuses anything but a store
    pool = Pool(capacity=max_turns)
    with bare_errors():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pool.run, name="idle connections")
            scheduler = Scheduler(nursery, Admission(max_turns, max_waiting), pool, store)
            try:
                yield scheduler
            except BaseException as error:
                try:
                    await scheduler._leave()
                finally:
                    raise error  # the body's own, even if the wait was cancelled
            await scheduler._leave()
            nursery.cancel_scope.cancel()
