"""Running one step's tool calls: side by side, started in order, each with exactly one result."""

import itertools
from collections import deque

import attrs
import trio

from .._tools.results import to_content
from .._values.events import HandedOff, ToolFinished, ToolStarted
from .._values.groups import bare_errors, without_cancelled
from .._values.messages import ToolCall, ToolResultMessage
from .._values.pausing import PendingCall, PendingKind, nested_id
from .approvals import pause_kind
from .executing import Execution
from .family import Delegation
from .outbox import Outbox
from .plan import Plan
from .state import TurnState
from .step import Step


class CallRunner:
    def __init__(self, step: Step, state: TurnState) -> None:
        self._step = step
        self._state = state

    async def answer(self) -> None:
        """Run the last reply's open calls, but for those that must wait for the caller."""
        state, step = self._state, self._step
        unanswered = len(state.transcript.open_indexes())
        # Refuse calls to hidden tools before any await. The history does not say which tools a hook
        # hid, so a turn that resumed after a pause or a crash would run them.
        for index, why in step.refusals(state.transcript.calls):
            if state.transcript.refuse(index, to_content(why, state.limits)):
                report_settled(state, index)
        state.budget.claim_calls(unanswered)
        for _, batch in itertools.groupby(state.transcript.open_indexes(), self._barrier_at):
            is_held_up = step.is_waiting
            ready: deque[int] = deque()
            for index in batch:
                call = state.transcript.calls[index]
                hold = await pause_kind(state, call, step.tools.get(call.name))
                if hold == "approval":
                    had_deps = state.resources.has_deps or call.had_deps
                    asked = attrs.evolve(call, approval="asked", had_deps=had_deps)
                    state.transcript.replace_call(index, asked)
                if kind := hold or ("waiting" if is_held_up else None):
                    step.note_pending(index, [_pending(call, kind)])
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
        except BaseException as raised:
            if without_cancelled(raised) is not None:  # Ctrl-C has not stopped the turn yet
                state.lifecycle.stop("cancelled")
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
        if state.resources.journal is not None:
            try:
                await state.resources.journal.commit()  # so that no crash can hide that it began
            finally:
                if state.lifecycle.is_stopping:  # the tool will not begin after all
                    state.transcript.reopen(index, call)
            if state.transcript.results[index] is None:
                return
        self._step.note_begun(index, call.name)
        try:
            await execution.run()
        finally:
            self._step.note_ended(index)
            if (child := execution.delegation) is not None and child.pending:
                self._note_paused_child(index, call, child)
            else:
                state.transcript.answer(index, execution.result)
            state.resources.note_change()

    def _note_paused_child(self, index: int, call: ToolCall, child: Delegation) -> None:
        self._state.transcript.reopen(index, attrs.evolve(call, subagent_history=child.history))
        inner = [attrs.evolve(each, id=nested_id(call.id, each.id)) for each in child.pending]
        self._step.note_pending(index, [_pending(call, "waiting"), *inner])

    async def _report(self, result: ToolResultMessage | None) -> None:
        if result is None or result.status not in ("ok", "error"):
            return
        outbox = self._state.outbox
        try:
            await outbox.wait_for_room()
        finally:
            report_result(outbox, result, self._step.plan)


def report_result(outbox: Outbox, result: ToolResultMessage, plan: Plan) -> None:
    outbox.put(_finished(result))
    if result.status == "ok" and result.name in plan.transfers:
        outbox.put(HandedOff(agent=plan.transfers[result.name]))


def report_settled(state: TurnState, index: int) -> None:
    """Send both events of a call that got its result without running here."""
    result = state.transcript.results[index]
    assert result is not None
    state.outbox.put(_started(state.transcript.calls[index]))
    state.outbox.put(_finished(result))


def set_aside_pending(state: TurnState) -> None:
    """Close the calls that would have paused the turn, had no new message come."""
    for index in state.transcript.open_indexes():
        call = state.transcript.calls[index]
        result = state.transcript.set_aside(index)
        if call.subagent_history is None:  # or it has started already
            state.outbox.put(_started(call))
        state.outbox.put(_finished(result))


def _finished(result: ToolResultMessage) -> ToolFinished:
    return ToolFinished(
        call_id=result.call_id,
        name=result.name,
        status=result.status,
        content=result.content,
    )


def _started(call: ToolCall) -> ToolStarted:
    return ToolStarted(call_id=call.id, name=call.name, arguments=call.arguments)


def _pending(call: ToolCall, kind: PendingKind) -> PendingCall:
    return PendingCall(id=call.id, name=call.name, arguments=call.arguments, kind=kind)
