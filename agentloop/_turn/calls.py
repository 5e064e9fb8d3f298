"""Running one step's tool calls: side by side, started in order, each with exactly one result."""

from collections import deque
from collections.abc import Iterator

import attrs
import trio

from .._values.events import ToolFinished, ToolStarted
from .._values.groups import bare_errors
from .._values.messages import ToolCall, ToolResultMessage
from .._values.pausing import PendingCall
from .approvals import pause_kind
from .executing import Execution
from .plan import Plan
from .state import TurnState


class CallRunner:
    def __init__(self, plan: Plan, state: TurnState) -> None:
        self._plan = plan
        self._state = state

    async def answer(self, indexes: list[int]) -> tuple[PendingCall, ...]:
        """Run these calls of the last reply, and return those that must wait for the caller."""
        pending: list[PendingCall] = []
        for batch in self._between_barriers(indexes):
            is_held_up = bool(pending)
            ready: deque[int] = deque()
            for index in batch:
                call = self._state.transcript.calls[index]
                hold = await pause_kind(self._state, call, self._plan.tools.get(call.name))
                if hold == "approval":
                    self._state.transcript.replace_call(index, attrs.evolve(call, approval="asked"))
                if kind := hold or ("waiting" if is_held_up else None):
                    pending.append(
                        PendingCall(id=call.id, name=call.name, arguments=call.arguments, kind=kind)
                    )
                else:
                    ready.append(index)
            await self._run_side_by_side(ready)
        return tuple(pending)

    def _between_barriers(self, indexes: list[int]) -> Iterator[list[int]]:
        batch: list[int] = []
        for index in indexes:
            tool = self._plan.tools.get(self._state.transcript.calls[index].name)
            if tool is not None and tool.sequential:
                if batch:
                    yield batch
                yield [index]
                batch = []
            else:
                batch.append(index)
        if batch:
            yield batch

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

    async def _work(self, ready: deque[int], slots: trio.Semaphore | None) -> None:
        state = self._state
        try:
            # Trio runs tasks in any order, so each takes the next call once it is able to begin.
            await state.outbox.wait_for_room()
            index = ready.popleft()
            call = state.transcript.calls[index]
            tool = self._plan.tools.get(call.name)
            trio.lowlevel.current_task().name = f"tool:{call.name}"
            try:
                if tool is None or tool.limiter is None:
                    await self._begin(index, call)
                else:
                    await self._begin_limited(index, call, tool.limiter)
            finally:
                await self._report(state.transcript.results[index])
        except Exception as error:
            state.fail(error)
        except BaseException:
            state.stop("cancelled")  # for a KeyboardInterrupt; otherwise already so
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
        if state.stopping:
            return
        state.outbox.put(_started(call))
        execution = Execution(self._plan, state, call)
        state.transcript.answer(index, execution.result)
        if state.journal is not None:
            await state.journal.commit()  # so that no crash can hide that the tool began
            if state.stopping:
                state.transcript.results[index] = None  # it never began, after all
                return
        state.running[index] = call.name
        try:
            await execution.run()
        finally:
            del state.running[index]
            state.transcript.answer(index, execution.result)
            state.note_change()

    async def _report(self, result: ToolResultMessage | None) -> None:
        if result is None or result.status not in ("ok", "error"):
            return
        outbox = self._state.outbox
        try:
            await outbox.wait_for_room()
        finally:
            outbox.put(finished_event(result))


def report_answers(state: TurnState) -> None:
    """Send the events of the calls that the caller answered: denied, or run on a client."""
    for index in state.transcript.answered_by_caller:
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
