"""Calls that go on after their step, as tasks of the turn's own nursery."""

import functools
from collections.abc import Callable

import attrs
import trio

from .._tools.results import to_content
from .._values.errors import ToolError
from .._values.events import ToolBackgrounded
from .._values.history import unfinished
from .._values.messages import Content, ToolCall, ToolResultMessage
from .._values.notices import outcome_notice, stand_in, started_notice
from .._values.pausing import PendingCall
from .executing import Execution, finished_event, outlast
from .state import TurnState


@attrs.define(eq=False)
class _Job:
    """A call that may go to the background.

    Attributes:
        index: Its place in its step, until it leaves that.
        released: Its step need wait no longer.
    """

    call: ToolCall
    index: int | None
    is_daemon: bool = False
    scope: trio.CancelScope = attrs.field(factory=trio.CancelScope)
    released: trio.Event = attrs.field(factory=trio.Event)
    ended: trio.Event = attrs.field(factory=trio.Event)


class Background:
    """One turn's background calls.

    Attributes:
        nursery: Lasts as long as the turn's steps.
    """

    def __init__(self, state: TurnState, nursery: trio.Nursery) -> None:
        self.nursery = nursery
        self._state = state
        self._jobs: dict[str, _Job] = {}
        self._paused: dict[str, tuple[ToolCall, list[PendingCall]]] = {}

    @property
    def running(self) -> list[ToolCall]:
        return [job.call for job in self._jobs.values()]

    @property
    def awaited(self) -> list[str]:
        return [call_id for call_id, job in self._jobs.copy().items() if not job.is_daemon]

    @property
    def pending(self) -> tuple[PendingCall, ...]:
        return tuple(each for _, calls in self._paused.values() for each in calls)

    async def run(
        self, index: int | None, execution: Execution, seconds: float, on_end: Callable[[], None]
    ) -> bool:
        """Wait until the call has ended, or has left its step. True if it has left.

        With no `index` it is in the background from the start.
        """
        job = _Job(execution.call, index)
        execution.allow_started(functools.partial(self._started, job))
        self.nursery.start_soon(self._work, job, execution, on_end, name=f"tool:{job.call.name}")
        if index is None:
            self._adopt(job)
            return True
        try:
            await trio.lowlevel.checkpoint()  # so that even at 0 s, the tool has always begun
            with trio.move_on_after(seconds):
                await job.released.wait()
            self._detach(job, ())
        finally:
            await outlast(job.released)
        return job.index is None

    def _started(self, job: _Job, value: object, is_daemon: bool) -> None:
        state = self._state
        content = () if value is None else to_content(value, state.limits)
        if job.index is None:
            # A model that was told to wait must hear that the wait is off, even with no value.
            if content or (is_daemon and not job.is_daemon):
                is_daemon |= job.is_daemon
                notice = started_notice(job.call, content, is_daemon=is_daemon)
                is_quiet = self._is_quiet(is_daemon)
                if not state.transcript.add_waiting(notice, len(self._jobs), is_quiet=is_quiet):
                    raise ToolError("Too many notices wait for the model already.")
                job.is_daemon = is_daemon
                self._note_daemon(job)
            state.resources.note_change()
        elif is_daemon and self._is_full:
            raise ToolError(
                f"{len(self._jobs)} calls run in the background already. End one with stop_call."
            )
        else:
            job.is_daemon = is_daemon
            self._detach(job, content)

    @property
    def _is_full(self) -> bool:
        return len(self._jobs) >= self._state.limits.max_background_calls

    def _is_quiet(self, is_daemon: bool) -> bool:
        """Nothing waits for a daemon, so its news must not cost a turn its answer."""
        return is_daemon and not self._state.budget.has_step_left()

    def _detach(self, job: _Job, value: tuple[Content, ...]) -> None:
        state = self._state
        if not (job.released.is_set() or self._is_full or state.lifecycle.is_stopping):
            assert job.index is not None
            state.transcript.answer(job.index, stand_in(job.call, value, is_daemon=job.is_daemon))
            self._adopt(job)

    def _note_daemon(self, job: _Job) -> None:
        if job.is_daemon:
            self._state.transcript.daemons.add(job.call.id)

    def _adopt(self, job: _Job) -> None:
        job.index, self._jobs[job.call.id] = None, job
        self._note_daemon(job)
        self._state.outbox.put(ToolBackgrounded(call_id=job.call.id, name=job.call.name))
        job.released.set()

    @trio.lowlevel.enable_ki_protection
    async def _work(self, job: _Job, execution: Execution, on_end: Callable[[], None]) -> None:
        lifecycle = self._state.lifecycle
        try:
            with job.scope:
                if not lifecycle.is_stopping:
                    await execution.run()
        except BaseException as raised:
            if not lifecycle.note_raised_in_call(raised):
                raise
        finally:
            on_end()
            if job.index is None:
                del self._jobs[job.call.id]
                self._note_end(job, execution)
            job.released.set()
            job.ended.set()

    def _note_end(self, job: _Job, execution: Execution) -> None:
        state, result = self._state, execution.result
        if paused := execution.paused():
            if not (job.scope.cancel_called or job.is_daemon):
                self._paused[job.call.id] = paused
                state.transcript.pause_in_background(paused[0])
                state.resources.note_change()
                return
            result = unfinished(paused[0])
        is_quiet = self._is_quiet(job.is_daemon)
        self._report(state.transcript.with_subagent_calls(result), is_quiet=is_quiet)

    def _report(self, result: ToolResultMessage, *, is_quiet: bool = False) -> None:
        state = self._state
        is_cut = result.status == "interrupted"
        if not (is_cut or is_quiet):
            state.transcript.daemons.discard(result.call_id)
        # A daemon's end must not follow the answer. The next turn finds that it has no outcome.
        if not (is_cut and state.lifecycle.steps_ended) or result.subagent_calls:
            state.transcript.add_record(outcome_notice(result), is_quiet=is_quiet)
        if not (is_cut and state.lifecycle.is_stopping):
            state.outbox.put(finished_event(result))
        state.resources.note_change()

    def give_up(self, call: ToolCall) -> None:
        """For a paused call that cannot go on."""
        self._report(unfinished(call))

    async def stop(self, call_id: str) -> bool:
        """Cancel a call, and wait until it has cleaned up. False if there is no such call."""
        if paused := self._paused.pop(call_id, None):
            self.give_up(paused[0])
        elif job := self._jobs.get(call_id):
            job.scope.cancel()
            await job.ended.wait()
        return bool(paused or job)

    def cancel_all(self) -> None:
        for job in self._jobs.values():
            job.scope.cancel()
