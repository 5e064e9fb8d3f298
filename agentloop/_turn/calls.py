"""Running one step's tool calls: side by side, started in order, each with exactly one result."""

import itertools
from collections import deque

import attrs
import trio

from .._tools.results import to_content
from .._values.events import ToolFinished, ToolStarted
from .._values.groups import bare_errors
from .._values.messages import ToolCall, ToolResultMessage
from .._values.pausing import PendingCall
from .approvals import pause_kind
from .executing import Execution
from .state import TurnState
from .step import Step


class CallRunner:
    def __init__(self, step: Step, state: TurnState) -> None:
        self._step = step
        self._state = state

    async def answer(self, indexes: list[int]) -> None:
        """Run these calls of the last reply, but for those that must wait for the caller."""
        for _, batch in itertools.groupby(indexes, self._barrier_at):
            is_held_up = bool(self._step.pending)
            ready: deque[int] = deque()
            for index in batch:
                call = self._state.transcript.calls[index]
                hold = await pause_kind(self._state, call, self._step.tools.get(call.name))
                if hold == "approval":
                    self._state.transcript.replace_call(index, attrs.evolve(call, approval="asked"))
                if kind := hold or ("waiting" if is_held_up else None):
                    self._step.note_pending(
                        PendingCall(id=call.id, name=call.name, arguments=call.arguments, kind=kind)
                    )
                else:
                    ready.append(index)
            await self._run_side_by_side(ready)

    def _barrier_at(self, index: int) -> int | None:
        """A key that groups neighbouring calls, but gives each sequential one its own group."""
        tool = self._step.tools.get(self._state.transcript.calls[index].name)
        return index if tool is not None and tool.sequential else None

    async def _run_side_by_side(self, ready: deque[int]) -> None:
        workers = self._state.limits.max_tool_workers
        slots = trio.Semaphore(workers) if len(ready) > workers else None
        with bare_errors():
            async with trio.open_nursery() as nursery:
                for _ in range(len(ready)):
                    if slots is not None:
                        try:
                            slots.acquire_nowait()
                        except trio.WouldBlock:
                            await slots.acquire()
                    nursery.start_soon(self._work, ready, slots, name="tool")

    @trio.lowlevel.enable_ki_protection
    async def _work(self, ready: deque[int], slots: trio.Semaphore | None) -> None:
        state = self._state
        try:
            # Trio runs tasks in any order, so each takes the next call once it is able to begin.
            await state.outbox.wait_for_room()
            index = ready.popleft()
            call = state.transcript.calls[index]
            tool = self._step.tools.get(call.name)
            trio.lowlevel.current_task().name = f"tool:{call.name}"
            try:
                if tool is None or tool.limiter is None:
                    await self._begin(index, call)
                else:
                    await self._begin_limited(index, call, tool.limiter)
            finally:
                await self._report(state.transcript.results[index])
        except Exception as error:
            state.lifecycle.fail(error)
        except BaseException:
            state.lifecycle.stop("cancelled")  # a KeyboardInterrupt has not stopped the turn yet
            raise
        finally:
            if slots is not None:
                slots.release()

    async def _begin_limited(
        self, index: int, call: ToolCall, limiter: trio.CapacityLimiter
    ) -> None:
        # Other turns share the limiter, so it is never held while waiting for our consumer.
        while True:
            async with limiter:
                if self._state.outbox.has_room():
                    return await self._begin(index, call)
            await self._state.outbox.wait_for_room()

    async def _begin(self, index: int, call: ToolCall) -> None:
        """Run the call and record its result, unless a stop came first."""
        state = self._state
        if state.lifecycle.is_stopping:
            return
        state.outbox.put(_started(call))
        execution = Execution(self._step, state, call)
        state.transcript.answer(index, execution.result)
        if state.borrowed.journal is not None:
            try:
                await state.borrowed.journal.commit()  # so that no crash can hide that it began
            finally:
                if state.lifecycle.is_stopping:
                    state.transcript.answer(index, None)  # the tool will not begin after all
            if state.transcript.results[index] is None:
                return
        self._step.note_begun(index, call.name)
        try:
            await execution.run()
        finally:
            self._step.note_ended(index)
            state.transcript.answer(index, execution.result)
            state.borrowed.note_change()

    async def _report(self, result: ToolResultMessage | None) -> None:
        if result is None or result.status not in ("ok", "error"):
            return
        outbox = self._state.outbox
        try:
            await outbox.wait_for_room()
        finally:
            outbox.put(finished_event(result))


def refuse_call(state: TurnState, index: int, why: str) -> None:
    """Give a call an error as its result, without running it or any hook."""
    call = state.transcript.calls[index]
    content = to_content(why, state.limits)
    state.transcript.answer(index, ToolResultMessage(call.id, call.name, content, status="error"))
    report_settled(state, index)


def report_settled(state: TurnState, index: int) -> None:
    """Send both events of a call that got its result without running here."""
    result = state.transcript.results[index]
    assert result is not None
    state.outbox.put(_started(state.transcript.calls[index]))
    state.outbox.put(finished_event(result))


def finished_event(result: ToolResultMessage) -> ToolFinished:
    return ToolFinished(
        call_id=result.call_id,
        name=result.name,
        status="ok" if result.status == "ok" else "error",
        content=result.content,
    )


def _started(call: ToolCall) -> ToolStarted:
    return ToolStarted(call_id=call.id, name=call.name, arguments=call.arguments)
