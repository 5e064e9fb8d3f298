"""What a worker does with the id of a turn, and the activities by which Temporal's SDK asks for it.

Each activity is passed to a Trio task, which heartbeats. They ignore Temporal's cancellations. A
stop comes through the store, and so does the news that a turn is another's; an owner that merely
cannot reach Temporal carries on.
"""

import asyncio
import contextlib
import contextvars
import functools
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import attrs
import trio
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from trio_util import move_on_when, periodic

from .._hosts.crossings import resolve
from .._hosts.to_asyncio import Link
from .._hosts.trio_calls import tell_trio
from .._scheduler.scheduler import Scheduler, TurnHandle, hand_over, resume
from .._tools.definition import untrusted_client_tool
from .._turn.agent import Agent, team_of
from .._values import json
from .._values.checks import require
from .._values.errors import (
    AgentloopError,
    ConfigError,
    ConversationBusyError,
    SchedulerClosedError,
    StoreError,
)
from .._values.groups import bare_errors
from .._values.log import TurnIds, logged_turn, logger, logging_about
from .._values.results import ErrorInfo, describe_error
from ..store import Store, _queueing
from ._workflow import UNKNOWN_TURN

T = TypeVar("T")
FromMetadata: TypeAlias = Callable[[Mapping[str, Any]], T | Awaitable[T]]
"""A sync or async function that makes a worker's agent or deps from a turn's metadata."""

Work = Callable[..., Awaitable[float | None]]

_BEATS_PER_TIMEOUT = 4
_AT_ONCE = 0.0
_SHORTLY = 1.0
_CALLBACK_SECONDS = 60
_POLLS_END_SECONDS = 0.25


class _UnknownTurnError(Exception):
    """The store lacks the turn itself, and not one that a callback asked for."""


@attrs.frozen
class Jobs:
    scheduler: Scheduler
    store: Store
    agent: Agent[Any, Any] | FromMetadata[Agent[Any, Any]]
    deps: FromMetadata[Any] | None
    _is_handing_over: trio.Event = attrs.field(factory=trio.Event, init=False)

    async def hand_over(self) -> None:
        """Let go of every turn, also those whose callbacks are still running."""
        self._is_handing_over.set()
        await hand_over(self.scheduler)

    async def run(self, turn_id: str) -> float | None:
        """Run the turn as far as it goes here. `None` if it has ended, else when to look again."""
        delay = await self._run(turn_id)
        if delay is not None and self._is_handing_over.is_set():
            # Temporal takes a moment to learn that this worker's polls have ended. Until then it
            # may send the turn's next task to one of them, where it would lie until a timeout.
            await trio.sleep(_POLLS_END_SECONDS)
        return delay

    async def _run(self, turn_id: str) -> float | None:
        try:
            found = await _queueing.find_assignment(self.store, turn_id)
        except StoreError as error:
            if error.code == "unknown_turn":
                raise _UnknownTurnError from None
            raise
        if not isinstance(found, _queueing.Assignment):
            return found
        logged_turn.set(TurnIds(turn_id, found.turn.turn.record.conversation_id))
        try:
            if (handle := await self._start(turn_id, found)) is None:
                return _AT_ONCE
        except ConfigError as error:
            if error.code == "duplicate_turn_id":  # still being reaped here, after a long stall
                return _SHORTLY
            logger.exception("Turn %s cannot run on this worker", turn_id)
            has_failed = await _queueing.fail_unless_running(
                self.store, turn_id, describe_error(error)
            )
            return None if has_failed else _AT_ONCE
        del found  # the turn has its own copy of the history
        result = await handle.wait()
        # Only these two are sure to have been stored.
        if result.status in ("completed", "paused") or await self._has_ended(turn_id):
            return None
        if result.stop_reason == "handover":
            return _AT_ONCE
        raise _unfinished(turn_id)  # which costs an attempt, as if the worker had died

    async def stop(self, turn_id: str) -> None:
        await self.store.request_stop(turn_id, "cancelled")

    async def give_up(self, turn_id: str, cause: str) -> None:
        error = ErrorInfo(
            code="worker_failed",
            message=f"No worker could finish the turn. The last attempt ended with {cause}.",
            next_action="See the workers' logs, or raise open_client(max_attempts=...).",
        )
        await _queueing.fail_unless_running(self.store, turn_id, error)
        if not await self._has_ended(turn_id):
            raise _unfinished(turn_id)

    async def _start(self, turn_id: str, found: _queueing.Assignment) -> TurnHandle[Any] | None:
        """`None` if the turn is no longer this worker's to start."""
        is_made = False
        with trio.move_on_after(_CALLBACK_SECONDS) as waiting, bare_errors():
            async with move_on_when(self._wait_until_unwanted, turn_id):
                agent = await self._agent_for(found)
                deps = None if self.deps is None else await resolve(self.deps(found.metadata))
                waiting.deadline = math.inf
                is_made = True
        if waiting.cancelled_caught:
            raise AgentloopError(
                f"The agent or deps function took over {_CALLBACK_SECONDS} s for turn {turn_id!r}.",
                code="callback_timeout",
                next_action="Give what it waits for a timeout, or move the slow work into a tool.",
            )
        if is_made:
            with contextlib.suppress(ConversationBusyError, SchedulerClosedError):
                return await resume(self.scheduler, agent, found.turn, deps)
        return None

    async def _wait_until_unwanted(self, turn_id: str) -> None:
        async with move_on_when(self._is_handing_over.wait):
            await trio.sleep(_SHORTLY)  # so that only a slow callback costs a read
            await _queueing.wait_for_end(self.store, turn_id)

    async def _has_ended(self, turn_id: str) -> bool:
        record = await self.store.get_turn(turn_id)
        return record is None or record.outcome is not None

    async def _agent_for(self, found: _queueing.Assignment) -> Agent[Any, Any]:
        agent = self.agent
        if not isinstance(agent, Agent):
            agent = await resolve(agent(found.metadata))
        require(isinstance(agent, Agent), "agent", agent, "a function that returns an Agent")
        own = team_of(agent).root.current().tools
        added = [
            untrusted_client_tool(**x)
            for x in json.loads(found.client_tools)
            if x["name"] not in own
        ]
        return agent.replace(tools=[*agent.tools, *added]) if added else agent


def _unfinished(turn_id: str) -> StoreError:
    return StoreError(
        f"The store has no outcome for turn {turn_id!r} yet.",
        code="turn_unfinished",
        next_action="Temporal will try again.",
    )


class Activities:
    """
    Attributes:
        nursery: Where they run. Without one, they ask to be tried elsewhere.
    """

    def __init__(self, link: Link) -> None:
        self.nursery: trio.Nursery | None = None
        self._link = link
        self._context = contextvars.copy_context()

    def define(self, name: str, work: Work) -> Callable[..., Any]:
        @activity.defn(name=name)
        async def call(*arguments: str) -> float | None:
            done: asyncio.Future[float | str | None] = asyncio.get_running_loop().create_future()
            info = activity.info()
            timeout = info.heartbeat_timeout
            run = functools.partial(
                self._run,
                functools.partial(work, *arguments),
                about := TurnIds(arguments[0]),
                functools.partial(contextvars.copy_context().run, activity.heartbeat),
                timeout.total_seconds() / _BEATS_PER_TIMEOUT if timeout else math.inf,
                done,
            )
            tell_trio(self._link.token, functools.partial(self._start, run, done))
            while not done.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([done])
            if (outcome := done.result()) == UNKNOWN_TURN:
                # It is tried again all the same, since another worker may have the right store.
                if info.attempt == 1:
                    with logging_about(about):
                        logger.warning(
                            "This worker's store has no turn %s. Either it was deleted while it "
                            "was queued, or its client has another store.",
                            about.turn_id,
                        )
                raise ApplicationError(
                    "The worker's store has no such turn.",
                    type=UNKNOWN_TURN,
                    category=ApplicationErrorCategory.BENIGN,  # which the SDK does not warn of
                )
            if isinstance(outcome, str):
                raise ApplicationError("The worker's log has the cause.", type=outcome)
            return outcome

        return call

    def _start(self, run: Callable[[], Awaitable[None]], done: "asyncio.Future[Any]") -> None:
        if self.nursery is None:
            self._link.tell_asyncio(functools.partial(done.set_result, "worker_closed"))
        else:
            self._context.run(self.nursery.start_soon, run)

    async def _run(
        self,
        work: Callable[[], Awaitable[float | None]],
        about: TurnIds,
        heartbeat: Callable[[], None],
        period: float,
        done: "asyncio.Future[Any]",
    ) -> None:
        logged_turn.set(about)
        outcome: float | str | None = "worker_closed"
        try:
            with bare_errors():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._beat, heartbeat, period)
                    outcome = await work()
                    nursery.cancel_scope.cancel()
        except _UnknownTurnError:
            outcome = UNKNOWN_TURN
        except Exception as error:
            logger.exception("A worker could not take a turn, so Temporal will try again")
            # Only a name goes to Temporal: the text may hold secrets.
            outcome = error.code if isinstance(error, AgentloopError) else type(error).__name__
        finally:
            self._link.tell_asyncio(functools.partial(done.set_result, outcome))

    async def _beat(self, heartbeat: Callable[[], None], period: float) -> None:
        # From Trio, so that a blocked event loop counts as a silent worker.
        await trio.sleep(period)
        async for _ in periodic(period):
            self._link.tell_asyncio(heartbeat, may_be_at_once=False)  # it starts a task
