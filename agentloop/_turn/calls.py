"""Running one step's tool calls: side by side, started in order, each with exactly one result."""

import functools
import itertools
from collections import deque
from collections.abc import Callable

import attrs
import trio

from .._tools.results import to_content
from .._tools.tools import Tool
from .._values.events import HandedOff, ToolStarted
from .._values.groups import bare_errors
from .._values.messages import ToolCall, ToolResultMessage
from .._values.notices import resume_mark
from .._values.pausing import Deny, PendingKind, pending_call
from .approvals import apply_answer, ask_about, askers_of, pause_kind
from .background import Background
from .early import EarlyCalls
from .executing import Execution, finished_event
from .outbox import Outbox
from .plan import Plan
from .state import TurnState
from .step import Step


class CallRunner:
    def __init__(
        self, step: Step, state: TurnState, background: Background | None, early: EarlyCalls | None
    ) -> None:
        self._step = step
        self._state = state
        self._background = background
        self._early = early
        self._ready: deque[int] = deque()
        self._slots: trio.Semaphore | None = None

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
            to_ask: list[tuple[int, PendingKind]] = []
            for index in batch:
                call = state.transcript.calls[index]
                hold = await pause_kind(state, call, step.tools.get(call.name))
                if isinstance(hold, Deny):
                    apply_answer(state.transcript, index, hold, step.tools[call.name], step.plan)
                    report_settled(state, index)
                elif hold and askers_of(state):
                    to_ask.append((index, hold))
                elif hold or is_held_up:
                    self._hold(index, hold or "waiting")
                else:
                    self._ready.append(index)
            await self._run_side_by_side(to_ask, is_held_up)

    def _barrier_at(self, index: int) -> int | None:
        """A key that groups neighbouring calls, but gives each sequential one its own group."""
        tool = self._step.tools.get(self._state.transcript.calls[index].name)
        return index if tool is not None and tool.sequential else None

    def _hold(self, index: int, kind: PendingKind) -> None:
        state = self._state
        call = state.transcript.calls[index]
        if kind == "approval":
            had_deps = state.resources.has_deps or call.had_deps
            asked = attrs.evolve(call, approval="asked", had_deps=had_deps)
            state.transcript.replace_call(index, asked)
        self._step.note_pending(index, [pending_call(call, kind)])

    async def _run_side_by_side(
        self, to_ask: list[tuple[int, PendingKind]], is_held_up: bool
    ) -> None:
        count, workers = len(self._ready), self._state.limits.max_tool_workers
        self._slots = slots = trio.Semaphore(workers) if count + len(to_ask) > workers else None
        with bare_errors():
            async with trio.open_nursery() as nursery:
                if to_ask:
                    nursery.start_soon(self._ask, to_ask, is_held_up, nursery, name="ask")
                for _ in range(count):
                    if slots is not None:
                        try:
                            slots.acquire_nowait()
                        except trio.WouldBlock:
                            await slots.acquire()
                    nursery.start_soon(self._work, name="tool")

    async def _ask(
        self, calls: list[tuple[int, PendingKind]], is_held_up: bool, nursery: trio.Nursery
    ) -> None:
        state, step = self._state, self._step
        for index, kind in calls:
            with state.waits.held("answer"):
                is_answered = await ask_about(state, step, index, kind)
            if not is_answered:
                self._hold(index, kind)
            elif state.transcript.results[index] is not None:
                report_settled(state, index)
            elif is_held_up:
                self._hold(index, "waiting")
            else:
                self._ready.append(index)
                nursery.start_soon(self._work_in_turn, name="tool")

    async def _work_in_turn(self) -> None:
        if self._slots is not None:
            await self._slots.acquire()
        await self._work()

    @trio.lowlevel.enable_ki_protection
    async def _work(self) -> None:
        state = self._state
        try:
            # Trio runs tasks in any order, so each takes the next call once it is able to begin.
            if state.outbox.blocker() is not None:
                await state.outbox.wait_for_room()
            index = self._ready.popleft()
            call = state.transcript.calls[index]
            trio.lowlevel.current_task().name = f"tool:{call.name}"
            try:
                await self._run(index, call, self._step.tools.get(call.name))
            finally:
                await self._report(state.transcript.results[index])
        except BaseException as raised:
            if not state.lifecycle.note_raised_in_call(raised):
                raise
        finally:
            if self._slots is not None:
                self._slots.release()

    async def _run(self, index: int, call: ToolCall, tool: Tool | None) -> None:
        """Run the call and record its result, unless a stop came first."""
        state, release = self._state, _do_nothing
        early = self._early and self._early.get(call)
        if tool is not None and tool.limiter is not None and not early:
            release = await self._take_token(tool.limiter)
        try:
            if state.lifecycle.is_stopping:
                return
            state.outbox.put(_started(call))
            execution = early.execution if early else Execution(self._step, state, call)
            state.transcript.answer(index, execution.cut_off)
            if state.resources.journal is not None and not await self._commit_start(index, call):
                return
            self._step.note_begun(index, call)
            try:
                if self._early and early:
                    self._early.adopt(call)
                    await early.join()
                elif tool is None or tool.background_after is None or self._background is None:
                    await execution.run()
                else:
                    on_end, release = release, _do_nothing
                    await self._background.run(index, execution, tool.background_after, on_end)
            finally:
                self._record(index, execution)
        finally:
            release()

    async def _take_token(self, limiter: trio.CapacityLimiter) -> Callable[[], None]:
        """Gives what releases it. Other turns share it, so it never waits for our consumer."""
        borrower = object()
        release = functools.partial(limiter.release_on_behalf_of, borrower)
        while True:
            with self._state.waits.held("limiter"):
                await limiter.acquire_on_behalf_of(borrower)
            if self._state.outbox.has_room():
                return release
            release()
            await self._state.outbox.wait_for_room()

    async def _commit_start(self, index: int, call: ToolCall) -> bool:
        """So that no crash can hide that it began. False if it will not begin after all."""
        state = self._state
        try:
            await self._commit()
        finally:
            if state.lifecycle.is_stopping:
                state.transcript.reopen(index, call)
        return state.transcript.results[index] is not None

    async def _commit(self) -> None:
        if (journal := self._state.resources.journal) is not None:
            with self._state.waits.held("store"):
                await journal.commit()

    def _record(self, index: int, execution: Execution) -> None:
        transcript = self._state.transcript
        self._step.note_ended(index)
        if (result := transcript.results[index]) is not None and result.is_background:
            return
        if paused := execution.paused():
            transcript.reopen(index, paused[0])
            self._step.note_pending(index, paused[1])
        else:
            transcript.answer(index, execution.result)
        self._state.resources.note_change()

    async def _report(self, result: ToolResultMessage | None) -> None:
        if result is None or result.status not in ("ok", "error") or result.is_background:
            return
        outbox = self._state.outbox
        try:
            if outbox.blocker() is not None:
                await outbox.wait_for_room()
        finally:
            report_result(outbox, result, self._step.plan)

    async def resume_in_background(self, call: ToolCall) -> None:
        """Go on with a sub-agent that paused after its step."""
        state, tool, release = self._state, self._step.tools.get(call.name), _do_nothing
        assert self._background is not None
        await state.outbox.wait_for_room()
        if tool is not None and tool.limiter is not None:
            release = await self._take_token(tool.limiter)
        try:
            state.outbox.put(_started(call))
            if tool is None or any(self._step.refusals([call])):
                self._background.give_up(call)
                return
            execution = Execution(self._step, state, call)
            state.transcript.add_record(resume_mark(execution.cut_off))
            await self._commit()
            on_end, release = release, _do_nothing
            await self._background.run(None, execution, 0, on_end)
        finally:
            release()


def _do_nothing() -> None:
    pass


def report_result(outbox: Outbox, result: ToolResultMessage, plan: Plan) -> None:
    outbox.put(finished_event(result))
    if result.status == "ok" and result.name in plan.transfers:
        outbox.put(HandedOff(agent=plan.transfers[result.name]))


def report_settled(state: TurnState, index: int) -> None:
    """Send both events of a call that got its result without running here."""
    result = state.transcript.results[index]
    assert result is not None
    state.outbox.put(_started(state.transcript.calls[index]))
    state.outbox.put(finished_event(result))


def report_answers(state: TurnState) -> None:
    """The same for each call that `answers=` has ended."""
    for index in state.transcript.answered_by_caller:
        report_settled(state, index)
    for call, result in state.transcript.denied:
        state.outbox.put(_started(call))
        state.outbox.put(finished_event(result))


def set_aside_pending(state: TurnState) -> None:
    """Close the calls that would have paused the turn, had no new message come."""
    for index in state.transcript.open_indexes():
        call = state.transcript.calls[index]
        result = state.transcript.set_aside(index)
        if call.subagent_history is None:  # or it has started already
            state.outbox.put(_started(call))
        state.outbox.put(finished_event(result))


def _started(call: ToolCall) -> ToolStarted:
    approval = call.approval if call.approval == "given" else None
    return ToolStarted(call_id=call.id, name=call.name, arguments=call.arguments, approval=approval)
