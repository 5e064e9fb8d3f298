"""The activities as Temporal's SDK calls them. Each is passed to a Trio task, which heartbeats.

They ignore Temporal's cancellations. A stop comes through the store, and so does the news that a
turn is another's; an owner that merely cannot reach Temporal carries on.
"""

import asyncio
import contextlib
import contextvars
import functools
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import trio
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from trio_util import periodic

from .._hosts.to_asyncio import Link
from .._hosts.trio_calls import tell_trio
from .._values.errors import AgentloopError
from .._values.groups import bare_errors
from .._values.log import logger
from ._jobs import UnknownTurnError
from ._workflow import UNKNOWN_TURN

Work = Callable[..., Awaitable[float | None]]

_BEATS_PER_TIMEOUT = 4


class Activities:
    """
    Attributes:
        nursery: Where they run. Without one, they ask to be tried elsewhere.
    """

    def __init__(self, link: Link) -> None:
        self.nursery: trio.Nursery | None = None
        self._link = link
        self._context = contextvars.copy_context()

    def define(self, works: Mapping[str, Work]) -> list[Callable[..., Any]]:
        return [self._define(name, work) for name, work in works.items()]

    def _define(self, name: str, work: Work) -> Callable[..., Any]:
        @activity.defn(name=name)
        async def call(*arguments: str) -> float | None:
            done: asyncio.Future[float | str | None] = asyncio.get_running_loop().create_future()
            info = activity.info()
            timeout = info.heartbeat_timeout
            run = functools.partial(
                self._run,
                functools.partial(work, *arguments),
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
                    logger.warning(
                        "This worker's store has no turn %s. Either it was deleted while it was "
                        "queued, or its client has another store.",
                        arguments[0],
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
        heartbeat: Callable[[], None],
        period: float,
        done: "asyncio.Future[Any]",
    ) -> None:
        outcome: float | str | None = "worker_closed"
        try:
            with bare_errors():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._beat, heartbeat, period)
                    outcome = await work()
                    nursery.cancel_scope.cancel()
        except UnknownTurnError:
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
