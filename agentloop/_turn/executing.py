"""One call, from its arguments to its result, through the tool hooks."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import attrs
import trio

from .._hosts.context import CutOffError
from .._hosts.crossings import loop_needed_by
from .._tools.context import ToolContext, allow_started, forbid_events, pin_of
from .._tools.final import FinalResult
from .._tools.invoking import invoke
from .._tools.results import PartsWithData, form_of, to_content, uncut
from .._tools.tools import Tool, bind, binder_of, can_pause, read_arguments, subagent_of
from .._values.errors import ToolError
from .._values.events import ToolFinished
from .._values.groups import lone_leaf, without_cancelled
from .._values.history import interrupted
from .._values.log import logger
from .._values.messages import Content, ToolCall, ToolResultMessage, parse_arguments
from .._values.pausing import PendingCall, nested_id, pending_call
from .family import Delegation, ParentLink
from .hooks import chain
from .state import ActiveAgent, TurnState
from .step import Step


class Execution:
    """One tool call as it runs.

    Attributes:
        result: Starts as interrupted and is replaced when the tool and its hooks have ended. So a
            cancelled call still has a result, and never one that a hook was about to redact.
        delegation: Set if the tool is a sub-agent, whose pause leaves the call without a result.
    """

    __slots__ = (
        "_context",
        "_finals",
        "_pausing",
        "_put_off",
        "_state",
        "_step",
        "_tool",
        "_value",
        "call",
        "cut_off",
        "delegation",
        "result",
    )

    def __init__(
        self, step: Step, state: TurnState, call: ToolCall, *, is_early: bool = False
    ) -> None:
        self.result = self.cut_off = interrupted(call)
        self._put_off: list[Callable[[], object]] | None = [] if is_early else None
        self._step = step
        self.call = call
        self._tool = step.tools.get(call.name)
        if self._tool is not None and self._tool.background_after is not None:
            # After a handoff, its sub-agents still answer to this agent's guards and `ask`.
            plan = step.plan
            active = ActiveAgent(
                plan.model, plan=plan, name=plan.name, guards=plan.guards, asks=plan.asks
            )
            state = attrs.evolve(state, active=active)
        self._state = state
        self._context: ToolContext = ToolContext(state, call)
        self._value: tuple[object, tuple[Content, ...]] | None = None  # with what hooks saw of it
        self._finals: tuple[FinalResult, ...] = ()  # a hook may run the tool more than once
        self.delegation: Delegation | None = None
        if subagent := subagent_of(self._tool):
            self.delegation = Delegation(subagent, call.subagent_history)
            self._pausing = trio.CancelScope()

    async def run(self) -> None:
        with ParentLink(self._state, self.call.id, self.delegation) as link:
            try:
                if not self._step.plan.sees_whole_results:
                    self.result = await self._run_tool(self.call)
                    if self._finals:
                        self._keep_final(self._finals[0])
                elif self.delegation is None:
                    await self._run_hooks()
                else:
                    with self._pausing:
                        await self._run_hooks()
                if (key := pin_of(self._context)) and self.result.status == "ok":
                    self.result = attrs.evolve(self.result, pin=key)
            except Exception as error:
                self._when_due(self._state.lifecycle.fail, error)
            finally:
                self._value = None
                forbid_events(self._context)
                if link.escorts:
                    await link.reap()

    def allow_started(self, on_started: Callable[[object, bool], None]) -> None:
        allow_started(self._context, on_started)

    def paused(self) -> tuple[ToolCall, list[PendingCall]] | None:
        """If its sub-agent has paused: the call with that agent's history, and what is pending."""
        call, child = self.call, self.delegation
        if child is None or not child.pending:
            return None
        inner = [attrs.evolve(each, id=nested_id(call.id, each.id)) for each in child.pending]
        kept = attrs.evolve(call, subagent_history=child.history)
        return kept, [pending_call(call, "waiting"), *inner]

    def _when_due(self, action: Callable[..., object], *args: object, **options: object) -> None:
        """An early call may yet be forgotten, and its exception with it."""
        if self._put_off is None:
            action(*args, **options)
        else:
            self._put_off.append(functools.partial(action, *args, **options))

    def catch_up(self, *, is_forgotten: bool = False) -> None:
        """Do what an early call has put off."""
        while self._put_off:
            action = self._put_off.pop(0)
            if not is_forgotten:
                action()

    async def _run_hooks(self) -> None:
        call = self.call
        run = chain(
            self._step.plan.tool_hooks, self._context, self._run_for_hook, ToolResultMessage
        )
        try:
            given = attrs.evolve(await run(call), call_id=call.id, name=call.name)
            if given.status == "ok" and self._tool is not None and self._tool.final:
                self._keep_final(FinalResult.of_hooks(given, self._finals, self._step.plan.output))
            else:
                self.result = self._cut_to_size(given)
        except ToolError as error:
            self.result = self._error(str(error))

    def _cut_to_size(self, given: ToolResultMessage) -> ToolResultMessage:
        limits, (value, seen) = self._state.limits, self._value or ("", None)
        form = form_of(value, given.content, limits)
        if self._value is None and given.form == "json":  # a hook's own answer, as from a cache
            form = form or "json"
        # From the value if no hook changed it, since a table is better cut by its rows.
        is_own = form == "cut" and given.content == seen
        content = to_content(value if is_own else given.content or "", limits)
        return attrs.evolve(
            given, content=content, form=form if self._step.plan.marks_results else None
        )

    def _keep_final(self, final: FinalResult) -> None:
        self.result = final.for_history(self._state.limits)
        self._when_due(self._step.note_final, final)

    @trio.lowlevel.enable_ki_protection
    async def _run_for_hook(self, call: ToolCall) -> ToolResultMessage:
        await trio.lowlevel.checkpoint_if_cancelled()  # a hook that ignored a stop starts no tool
        result = await self._run_tool(call)
        if self.delegation is not None and self.delegation.pending:
            self._pausing.cancel()  # there is no result to give the hooks
            await trio.lowlevel.checkpoint()
        return result

    async def _run_tool(self, call: ToolCall) -> ToolResultMessage:
        state, tool, own = self._state, self._tool, self.call
        try:
            if tool is None:
                raise ToolError(self._step.refuse_unknown(own))
            if call is not own and can_pause(tool) and own.approval != "given":
                # A call with invalid arguments was not put up for approval, as it was bound to
                # fail. It must still fail if a hook has mended them.
                read_arguments(tool, _arguments_of(own), own.arguments_json)
            bound = bind(tool, self._context, _arguments_of(call), call.arguments_json)
            value = await invoke(tool, bound)
            if self._step.plan.marks_results and isinstance(value, PartsWithData):
                value = value.data
            child, reader = self.delegation, self._step.plan.output
            tagger = subagent_of(tool)().root.output if child else None
            if tagger and not (tool.final and reader):
                value = tagger.with_tags(value)  # as it will be read only as text
            if not tool.final and self._step.plan.sees_whole_results:
                self._value = value, uncut(value, state.limits)
                form = form_of(value, (), state.limits) if self._step.plan.marks_results else None
                return ToolResultMessage(own.id, own.name, self._value[1], form=form)
            if not tool.final or (child and child.pending):
                return ToolResultMessage(own.id, own.name, to_content(value, state.limits))
            final = FinalResult.of_value(own, value, reader, state.limits)
            self._finals += (final,)
            return final.result
        except BaseException as raised:
            error = without_cancelled(raised)
            if not isinstance(error, Exception):
                raise
            is_stopped = (state.lifecycle.is_stopping or _is_cancelled()) and (
                tool is None or tool.interruptible
            )
            if is_stopped or isinstance(error, CutOffError):
                self._when_due(
                    logger.error,
                    "Tool %r raised while being stopped, in turn %r",
                    own.name,
                    state.id,
                    exc_info=error,
                )
                return interrupted(own)
            return self._failure(lone_leaf(error))
        finally:
            error = None  # or this frame and the traceback form a cycle

    def _failure(self, error: BaseException) -> ToolResultMessage:
        if isinstance(error, ToolError):
            if error.code == "invalid_arguments":  # for `check_cancellation`
                sys.audit("agentloop.call_refused", self.call.id, self.call.name)
            return self._error(str(error))
        # Only the class name: the exception's text may hold secrets.
        name = type(error).__name__
        result = self._error(f"The tool failed with {name}. Try another way, or tell the user.")
        if self._step.plan.raises_tool_errors and isinstance(error, Exception):
            self._when_due(self._state.lifecycle.fail, error)
            return result
        hint = ""
        if loop := loop_needed_by(error):
            hint = f'. It seems to need {loop}: make it with tool(fn, runs_on="{loop}")'
        elif self._context.deps is None and _used_none_as_deps(self._tool, error):
            hint = ". Its ctx.deps is None: pass deps= to each turn, also to one that resumes"
        call = self.call
        self._when_due(
            logger.error,
            "Tool %r failed in call %r of turn %r%s",
            call.name,
            call.id,
            self._state.id,
            hint,
            exc_info=error,
        )
        return result

    def _error(self, text: str) -> ToolResultMessage:
        content = to_content(text or "The tool failed.", self._state.limits)
        return ToolResultMessage(self.call.id, self.call.name, content, status="error")


def finished_event(result: ToolResultMessage) -> ToolFinished:
    return ToolFinished(
        call_id=result.call_id, name=result.name, status=result.status, content=result.content
    )


async def outlast(ended: trio.Event) -> None:
    """Wait for work in another task, even if cancelled. So is that work, which bounds the wait."""
    try:
        if not ended.is_set():
            await ended.wait()
    finally:
        if not ended.is_set():
            with trio.CancelScope(shield=True):
                await ended.wait()


def _used_none_as_deps(tool: Tool | None, error: BaseException) -> bool:
    is_about_none = isinstance(error, AttributeError | TypeError) and "'NoneType'" in str(error)
    return is_about_none and tool is not None and binder_of(tool).context is not None


def _arguments_of(call: ToolCall) -> dict[str, Any]:
    arguments = parse_arguments(call.arguments_json)
    if arguments is None:
        raise ToolError(
            "The call was not run: its arguments were cut off, or are not a valid JSON object. "
            "Call it again with complete JSON, shorter if need be.",
            code="invalid_arguments",
        )
    return arguments


def _is_cancelled() -> bool:
    """As by `stop_call`, while its turn goes on."""
    return trio.current_effective_deadline() == -math.inf
