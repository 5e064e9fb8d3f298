"""One call, from its arguments to its result, through the tool hooks."""

from collections.abc import Mapping
from typing import Any

import attrs
import trio

from .._tools.context import ToolContext
from .._tools.invoking import invoke
from .._tools.results import to_content
from .._tools.tools import Tool
from .._values.errors import ToolError
from .._values.groups import lone_leaf, without_cancelled
from .._values.history import interrupted
from .._values.log import logger
from .._values.messages import ToolCall, ToolResultMessage, parse_arguments
from .family import parenting
from .hooks import chain
from .plan import Plan
from .state import TurnState


class Execution:
    """
    Attributes:
        result: Right at every moment, so that any exit leaves the call truthfully answered.
    """

    __slots__ = ("_call", "_context", "_plan", "_state", "_tool", "result")

    def __init__(self, plan: Plan, state: TurnState, call: ToolCall) -> None:
        self.result = interrupted(call)
        self._plan = plan
        self._state = state
        self._call = call
        self._tool = plan.tools.get(call.name)
        self._context: ToolContext = ToolContext(state, call)

    async def run(self) -> None:
        try:
            with parenting(self._state, self._call.id):
                if self._plan.tool_hooks:
                    await self._run_hooks()
                else:
                    await self._run_tool(self._call)
        finally:
            self._context._returned = True

    async def _run_hooks(self) -> None:
        call = self._call
        run = chain(self._plan.tool_hooks, self._context, self._run_for_hook, ToolResultMessage)
        try:
            given = await run(call)
            content = to_content(given.content or "", self._state.limits)
            self.result = attrs.evolve(given, call_id=call.id, name=call.name, content=content)
        except ToolError as error:
            self.result = self._error(str(error))
        except Exception:
            self.result = interrupted(call)  # the hook may have meant to redact the tool's own
            raise

    async def _run_for_hook(self, call: ToolCall) -> ToolResultMessage:
        await trio.lowlevel.checkpoint_if_cancelled()  # a hook may have outlasted a stop
        self.result = interrupted(self._call)
        await self._run_tool(call)
        return self.result

    async def _run_tool(self, call: ToolCall) -> None:
        state, tool, own = self._state, self._tool, self._call
        try:
            if tool is None:
                raise ToolError(_no_such_tool(own.name, self._plan.tools))
            if call is not own and tool._can_pause and own.approval != "given":
                # Invalid arguments skip approval because they fail, so no hook may mend them.
                tool._read_arguments(_arguments_of(own))
            value = await invoke(tool, tool._bind(self._context, _arguments_of(call)))
            self.result = ToolResultMessage(own.id, own.name, to_content(value, state.limits))
        except BaseException as raised:
            error = without_cancelled(raised)
            if not isinstance(error, Exception):
                raise
            if state.stopping and (tool is None or tool.interruptible):
                logger.error("Tool %r raised while being stopped", own.name, exc_info=error)
            else:
                self.result = self._error(_explain(own, lone_leaf(error)))
        finally:
            error = None  # or this frame and the traceback form a cycle

    def _error(self, text: str) -> ToolResultMessage:
        content = to_content(text or "The tool failed.", self._state.limits)
        return ToolResultMessage(self._call.id, self._call.name, content, status="error")


def _no_such_tool(name: str, tools: Mapping[str, Tool]) -> str:
    if not tools:
        return f"There is no tool named {name[:80]!r}, nor any other. Answer without one."
    return f"There is no tool named {name[:80]!r}. Use one of: {', '.join(tools)}."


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
        return str(error)
    hint = ""
    if isinstance(error, RuntimeError) and "no running event loop" in str(error):
        hint = ". Tools run on Trio: call asyncio code from a sync tool, with asyncio.run"
    logger.error("Tool %r failed in call %r%s", call.name, call.id, hint, exc_info=error)
    # Only the class name: the exception's text may hold secrets.
    return f"The tool failed with {type(error).__name__}. Try another way, or tell the user."
