"""The task that owns a turn's work: it starts the loop, sees any stop first, and ends the turn."""

from collections.abc import Callable
from typing import Any, NoReturn

import trio

from .._http.leases import Lease
from .._values.errors import AgentloopError
from .._values.events import TurnFinished, TurnStarted
from .._values.groups import bare_errors, lone_leaf, without_cancelled
from .._values.log import logger
from .._values.results import TurnResult, TurnStatus, describe_error
from .calls import report_answers
from .family import parenting
from .hooks import ModelContext
from .loop import Loop
from .plan import Plan
from .state import TurnState

SLOW_REAP_SECONDS = 5


class Driver:
    """
    Attributes:
        on_end: Called as the turn ends, before anyone can see its result.
    """

    def __init__(self, plan: Plan, state: TurnState) -> None:
        self.state = state
        self.result: TurnResult[Any] | None = None
        self.finished = trio.Event()
        self.on_end: Callable[[TurnStatus], None] | None = None
        self._plan = plan
        self._loop_ended = trio.Event()
        self._output: object = None

    def announce(self) -> None:
        """Send the turn's first events, unless they have been sent."""
        if not self.state.outbox.seq:
            self.state.outbox.put(TurnStarted())
            report_answers(self.state)

    async def drive(self) -> None:
        lease = Lease(self.state.pool)
        watchers = self._start_watchers()
        try:
            with self.state.scope, bare_errors():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._run_loop, lease, nursery.cancel_scope, name="loop")
                    await self._watch_for_stop()
        finally:
            try:
                await lease.aclose()
            finally:
                result = await self._finish()
                for tell in reversed(watchers):
                    tell(result)

    def _start_watchers(self) -> list[Callable[[TurnResult[Any]], None]]:
        started = []
        try:
            for watch in self._plan.watchers:
                started.append(watch(ModelContext(self.state, self._plan.model)))
        except Exception as error:
            self.state.fail(error)
        return started

    async def _run_loop(self, lease: Lease, watch: trio.CancelScope) -> None:
        state = self.state
        try:
            loop = Loop(self._plan, state, lease)
            with parenting(state, None):
                await loop.take_steps()
            self._output = loop.output
        except BaseException as raised:
            error = without_cancelled(raised)
            if not isinstance(error, Exception):
                state.note_stop(state.cancellation_reason())
                raise
            lone = lone_leaf(error)
            state.fail(lone if isinstance(lone, Exception) else error)
        finally:
            error = lone = None  # type: ignore[assignment]  # or they form a cycle with this frame
            state.work_ended = True
            self._loop_ended.set()
            watch.cancel()

    async def _watch_for_stop(self) -> None:
        def note_cancellation(_: Callable[[], NoReturn]) -> trio.lowlevel.Abort:
            # Trio calls this inside cancel() itself, before any task runs again. That is how a
            # tool's `finally` already sees the reason when it was the host that cancelled.
            self.state.note_stop(self.state.cancellation_reason())
            return trio.lowlevel.Abort.SUCCEEDED

        try:
            await trio.lowlevel.wait_task_rescheduled(note_cancellation)
        finally:
            if not self._loop_ended.is_set():
                self.state.outbox.wake_senders()
                await self._report_slow_reaping()

    async def _report_slow_reaping(self) -> None:
        with trio.move_on_after(SLOW_REAP_SECONDS, shield=True):
            await self._loop_ended.wait()
            return
        logger.warning(
            "Turn %s is still waiting for %s, %d s after its stop. "
            "Trio cannot interrupt a thread or shielded code.",
            self.state.id,
            ", ".join(f"tool {name!r}" for name in self.state.running.values()) or "the model",
            SLOW_REAP_SECONDS,
        )

    async def _finish(self) -> TurnResult[Any]:
        state = self.state
        journal, state.journal = state.journal, None
        if journal is not None:
            state.outbox.tap = None
            if state.is_handed_over:
                await journal.release()  # before the open calls are answered "not run"
        result = self._sum_up()
        if journal is not None and not state.is_handed_over:
            failure = await journal.finish(_last_event(result))
            if failure is not None and state.error is None:
                state.error = failure
                result = self._sum_up()
        self.result = result
        if isinstance(state.error, AgentloopError):
            state.error.result = result
        state.outbox.close(_last_event(result))
        if self.on_end is not None:
            self.on_end(result.status)
        self.finished.set()
        return result

    def _sum_up(self) -> TurnResult[Any]:
        state = self.state
        status: TurnStatus = "paused" if state.pending else "completed"
        if state.error is not None:
            status = "failed"
        elif state.stopping:
            status = "stopped"
        reply = state.transcript.last_reply
        return TurnResult(
            turn_id=state.id,
            status=status,
            text=reply.text if reply else "",
            finish_reason=reply.finish_reason if reply else None,
            messages=state.transcript.finish(paused=status == "paused"),
            usage=state.usage,
            stop_reason=state.stop_reason if status == "stopped" else None,
            error=state.error,
            pending=state.pending if status == "paused" else (),
            output=self._output,
        )


def _last_event(result: TurnResult[Any]) -> TurnFinished:
    return TurnFinished(
        status=result.status,
        stop_reason=result.stop_reason,
        usage=result.usage,
        pending=result.pending,
        error=None if result.error is None else describe_error(result.error),
    )
