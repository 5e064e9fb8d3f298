"""A process's share of the turns: polling for them, draining, and handing over the rest."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from datetime import timedelta
from typing import Any

import temporalio.client
import temporalio.worker
import trio

from .._hosts.blocks import opens_block
from .._hosts.context import at_loop_end
from .._hosts.crossings import either_loop
from .._hosts.to_asyncio import run_on_asyncio
from .._scheduler.scheduler import SchedulerStatistics, TurnInfo, begin_hand_over, open_scheduler
from .._turn.agent import Agent, team_of
from .._values.checks import require, require_count, require_seconds, takes_arguments
from .._values.groups import bare_errors
from ..store import Store
from ._connecting import RPC_SECONDS, open_connection, unavailable
from ._jobs import Activities, FromMetadata, Jobs, Work
from ._workflow import GIVE_UP, RUN, STOP, TurnWorkflow

# ruff: noqa: SLF001

_CANCEL_SECONDS = 0.5


class Worker:
    """Runs the turns of one task queue. Only `open_worker` makes one."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._grace = trio.CancelScope()
        self._is_closing = trio.Event()
        self._is_drained = trio.Event()
        self._has_ended = trio.Event()
        self._failure: str | None = None

    def statistics(self) -> SchedulerStatistics:
        """What its scheduler is doing now. A turn that was handed over counts as stopped."""
        return self._jobs.scheduler.statistics()

    def turns(self) -> list[TurnInfo]:
        """The turns that run on this worker, as `Scheduler.turns` gives them."""
        return self._jobs.scheduler.turns()

    @either_loop
    async def shutdown(self, *, grace: float = 0) -> None:
        """Take no more turns, and hand those still running after `grace` seconds to other workers.

        A call that is running then is cancelled with the `stop_reason` `"handover"`, and counts as
        begun. If this call is cancelled, the shutdown goes on.
        """
        require_seconds("grace", grace, allow_zero=True)
        self._close(grace)
        await self._has_ended.wait()

    def _close(self, grace: float) -> None:
        self._grace.deadline = min(self._grace.deadline, trio.current_time() + grace)
        self._is_closing.set()

    async def _serve(self, poller: temporalio.worker.Worker, activities: Activities) -> None:
        async with trio.open_nursery() as nursery:
            activities.nursery = nursery
            try:
                nursery.start_soon(self._poll, poller)
                await self._is_closing.wait()
                nursery.start_soon(run_on_asyncio, poller.shutdown())
                with self._grace:
                    await self._is_drained.wait()
                await self._jobs.hand_over()
                with trio.move_on_after(RPC_SECONDS):  # else Temporal learns it by the silence
                    await self._is_drained.wait()
            finally:
                activities.nursery = None
            nursery.cancel_scope.cancel()
        if self._failure is not None:
            raise unavailable(
                f"Temporal's worker failed: {self._failure}",
                "Check the namespace, and this worker's right to poll it.",
            )

    async def _poll(self, poller: temporalio.worker.Worker) -> None:
        try:
            await run_on_asyncio(_run_poller(poller))
        except Exception as error:
            self._failure = str(error.__cause__ or error)[:300]
        self._close(0)
        self._is_drained.set()


async def _make_poller(
    client: temporalio.client.Client, task_queue: str, activities: list[Any], max_turns: int
) -> temporalio.worker.Worker:
    return temporalio.worker.Worker(
        client,
        task_queue=task_queue,
        workflows=[TurnWorkflow],
        activities=activities,
        # Without one the SDK hashes every loaded module, which can block the host's loop for
        # seconds. A plugin may set a deployment, though, and that cannot be combined with one.
        build_id=None if client.config().get("plugins") else "agentloop",
        max_concurrent_activities=max_turns,
        # Each poll that a frozen worker has open swallows one task, until that times out.
        max_concurrent_activity_task_polls=2,
        max_concurrent_workflow_task_polls=2,
        # A cached workflow is tied to its worker, whose death would then cost a second timeout.
        max_cached_workflows=0,
        disable_eager_activity_execution=True,
        # We set the pace of heartbeats, and the end of the grace period.
        max_heartbeat_throttle_interval=timedelta(milliseconds=100),
        graceful_shutdown_timeout=timedelta(days=365),
    )


def _check_callbacks(agent: object, deps: object) -> None:
    wanted = "a function that makes {} from a turn's metadata".format
    is_agent = isinstance(agent, Agent) or takes_arguments(agent, 1)
    require(is_agent, "agent", agent, "an Agent, or " + wanted("one"))
    require(deps is None or takes_arguments(deps, 1), "deps", deps, wanted("the deps"))
    if isinstance(agent, Agent) and (needed := team_of(agent).required_deps):
        require(deps is not None, "deps", deps, wanted(f"its deps_type={needed.__name__}"))


@opens_block
async def open_worker(
    agent: Agent[Any, Any] | FromMetadata[Agent[Any, Any]],
    address: str,
    *,
    store: Store,
    deps: FromMetadata[Any] | None = None,
    task_queue: str = "agentloop",
    namespace: str = "default",
    connect_options: Mapping[str, Any] | None = None,
    max_turns: int = 100,
) -> AsyncIterator[Worker]:
    """Run turns beside the block. Leaving it in any way is a shutdown with no grace.

    Args:
        agent: An agent, or a sync or async function that gives one for a turn's metadata.
        address: Temporal's `host:port`.
        store: The store that the clients have.
        deps: Such a function for the deps. If either raises `ConfigError` the turn fails; after
            any other exception, or 60 s of waiting, Temporal tries again.
        task_queue: As the clients name it.
        namespace: Temporal's namespace.
        connect_options: Keywords of `temporalio.client.Client.connect`, such as `tls`.
        max_turns: Turns that run here at once. The rest wait in Temporal.
    """
    _check_callbacks(agent, deps)
    require_count("max_turns", max_turns)
    async with open_connection(address, namespace, task_queue, store, connect_options) as opened:
        link, client = opened

        async def run(task_status: trio.TaskStatus[Worker]) -> None:
            # The host's cancellation must hand turns over, not stop them. Once the block is left,
            # this waits only for calls that Trio cannot interrupt, and RPC_SECONDS for Temporal.
            with trio.CancelScope(shield=True):
                async with open_scheduler(max_turns=max_turns, store=store) as scheduler:
                    jobs, activities = Jobs(scheduler, store, agent, deps), Activities(link)
                    named: dict[str, Work] = {RUN: jobs.run, STOP: jobs.stop, GIVE_UP: jobs.give_up}
                    works = [activities.define(name, work) for name, work in named.items()]
                    poller = await run_on_asyncio(
                        _make_poller(client, task_queue, works, max_turns)
                    )
                    task_status.started(worker := Worker(jobs))
                    at_loop_end[trio.lowlevel.current_task()] = lambda: begin_hand_over(scheduler)
                    try:
                        await worker._serve(poller, activities)
                    finally:
                        del at_loop_end[trio.lowlevel.current_task()]
                        worker._has_ended.set()

        with bare_errors():
            async with trio.open_nursery() as nursery:
                with trio.CancelScope(shield=True):  # or it could start with nobody to close it
                    worker = await nursery.start(run)
                try:
                    await trio.lowlevel.checkpoint_if_cancelled()
                    yield worker
                finally:
                    worker._close(0)


async def _run_poller(poller: temporalio.worker.Worker) -> None:
    """As `poller.run`, which once cancelled would still wait for a server that may be gone."""
    running = asyncio.create_task(poller.run())
    try:
        await asyncio.shield(running)
    except asyncio.CancelledError:
        for _ in range(2):  # the first cancellation may only begin the SDK's shutdown
            if left := [task for task in {running, *_tasks_of(poller)} if task.cancel()]:
                await asyncio.wait(left, timeout=_CANCEL_SECONDS)
        raise


def _tasks_of(poller: temporalio.worker.Worker) -> list[asyncio.Task[object]]:
    """The tasks that run a method of the poller or of its parts, on a loop that others share.

    The SDK does not list them, and Python 3.11 cannot show which context a task has.
    """
    parts = {id(part) for part in (poller, *vars(poller).values()) if part is not None}
    return [
        task
        for task in asyncio.all_tasks()
        if (frame := getattr(task.get_coro(), "cr_frame", None))
        and frame.f_globals.get("__name__", "").startswith("temporalio.")
        and id(frame.f_locals.get("self")) in parts
    ]
