"""Running one step's tool calls: side by side, started in order, each with exactly one result."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import trio

from .._tools.context import ToolContext
from .._tools.definition import Tool
from .._tools.invoking import invoke
from .._tools.results import to_content
from .._values.errors import ToolError
from .._values.events import ToolFinished, ToolStarted
from .._values.groups import bare_errors, lone_leaf, without_cancelled
from .._values.history import interrupted
from .._values.log import logger
from .._values.messages import ToolCall, ToolResultMessage, parse_arguments
from .state import TurnState


class CallRunner:
    def __init__(self, state: TurnState, tools: Mapping[str, Tool]) -> None:
        self._state = state
        self._tools = tools

    async def answer(self, indexes: list[int]) -> None:
        """Run these calls of the last reply. However this ends, the transcript knows what ran."""
        slots = trio.Semaphore(self._state.limits.max_tool_workers)
        for batch in self._between_barriers(indexes):
            with bare_errors():
                async with trio.open_nursery() as nursery:
                    for _ in range(len(batch)):
                        try:
                            slots.acquire_nowait()
                        except trio.WouldBlock:
                            await slots.acquire()
                        nursery.start_soon(self._work, batch, slots, name="tool")

    def _between_barriers(self, indexes: list[int]) -> Iterator[deque[int]]:
        batch: deque[int] = deque()
        for index in indexes:
            tool = self._tools.get(self._state.transcript.calls[index].name)
            if tool is not None and tool.sequential:
                if batch:
                    yield batch
                yield deque([index])
                batch = deque()
            else:
                batch.append(index)
        if batch:
            yield batch

    async def _work(self, batch: deque[int], slots: trio.Semaphore) -> None:
        state = self._state
        try:
            # Trio runs tasks in any order, so each takes the next call once it is able to begin.
            await state.outbox.wait_for_room()
            index = batch.popleft()
            call = state.transcript.calls[index]
            tool = self._tools.get(call.name)
            trio.lowlevel.current_task().name = f"tool:{call.name}"
            if tool is None or tool.limiter is None:
                result = await self._begin(index, call, tool)
            else:
                result = await self._begin_limited(index, call, tool, tool.limiter)
            if result is not None:
                await self._report(result)
        except Exception as error:
            state.fail(error)
        except BaseException:
            state.stop("cancelled")  # for a KeyboardInterrupt; otherwise already so
            raise
        finally:
            slots.release()

    async def _begin_limited(
        self, index: int, call: ToolCall, tool: Tool, limiter: trio.CapacityLimiter
    ) -> ToolResultMessage | None:
        # Other turns share the limiter, so it is never held while waiting for our consumer.
        while True:
            async with limiter:
                if self._state.outbox.has_room():
                    return await self._begin(index, call, tool)
            await self._state.outbox.wait_for_room()

    async def _begin(
        self, index: int, call: ToolCall, tool: Tool | None
    ) -> ToolResultMessage | None:
        """Run the call and record its result; `None` if a stop came first or interrupted it."""
        state = self._state
        if state.stopping:
            return None
        state.outbox.put(ToolStarted(call_id=call.id, name=call.name, arguments=call.arguments))
        # Prefilled, so that any exit from here on says "may have had effects".
        state.transcript.answer(index, interrupted(call))
        state.running[index] = call.name
        context: ToolContext = ToolContext(state, call)
        try:
            result = await self._execute(context, call, tool)
        finally:
            context._returned = True
            del state.running[index]
        if result is not None:
            state.transcript.answer(index, result)
        return result

    async def _report(self, result: ToolResultMessage) -> None:
        outbox = self._state.outbox
        try:
            await outbox.wait_for_room()
        finally:
            outbox.put(
                ToolFinished(
                    call_id=result.call_id,
                    name=result.name,
                    status="ok" if result.status == "ok" else "error",
                    content=result.content,
                )
            )

    async def _execute(
        self, context: ToolContext, call: ToolCall, tool: Tool | None
    ) -> ToolResultMessage | None:
        state = self._state
        try:
            if tool is None:
                raise ToolError(self._no_such_tool(call.name))
            value = await invoke(tool, tool.bind(context, _arguments_of(call)))
            return ToolResultMessage(call.id, call.name, to_content(value, state.limits))
        except BaseException as raised:
            error = without_cancelled(raised)
            if not isinstance(error, Exception):
                raise
            if state.stopping and (tool is None or tool.interruptible):
                logger.error("Tool %r raised while being stopped", call.name, exc_info=error)
                return None
            content = to_content(_explain(call, lone_leaf(error)), state.limits)
            return ToolResultMessage(call.id, call.name, content, status="error")
        finally:
            error = None  # or this frame and the traceback form a cycle

    def _no_such_tool(self, name: str) -> str:
        if not self._tools:
            return f"There is no tool named {name[:80]!r}, nor any other. Answer without one."
        return f"There is no tool named {name[:80]!r}. Use one of: {', '.join(self._tools)}."


def _arguments_of(call: ToolCall) -> dict[str, Any]:
    arguments = parse_arguments(call.arguments_json)
    if arguments is None:
        raise ToolError(
            "The call was not run: its arguments were cut off, or are not a valid JSON object. "
            "Call it again with complete JSON, shorter if need be."
        )
    return arguments


def _explain(call: ToolCall, error: BaseException) -> str:
    if isinstance(error, ToolError):
        return str(error) or "The tool failed."
    logger.error("Tool %r failed in call %r", call.name, call.id, exc_info=error)
    # Only the class name: the exception's text may hold secrets.
    return f"The tool failed with {type(error).__name__}. Try another way, or tell the user."
