"""The agent loop: ask the model, answer its calls, and go on until it has nothing to call."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import attrs
import trio

from .._http.leases import Lease
from .._tools.definition import Tool
from .._values.errors import ConfigError, LimitExceededError
from .._values.events import StepFinished, StepStarted
from .._values.messages import AssistantMessage
from .._wire.request import Request, ToolSpec
from ..models._protocol import Model
from .asking import Question
from .calls import CallRunner
from .state import TurnState


@attrs.frozen(kw_only=True)
class Plan:
    """An agent as the loop needs it, worked out once and shared by all its turns."""

    model: Model
    instructions: str | Callable[[Any], str | Awaitable[str]]
    tools: Mapping[str, Tool]
    specs: tuple[ToolSpec, ...]


class Loop:
    def __init__(self, plan: Plan, state: TurnState, lease: Lease) -> None:
        self._plan = plan
        self._state = state
        self._lease = lease
        self._runner = CallRunner(state, plan.tools)
        self._instructions = ""
        self._calls_made = 0

    async def take_steps(self) -> object:
        """Run until the model answers, and return the answer."""
        state = self._state
        await trio.lowlevel.checkpoint_if_cancelled()
        self._instructions = await self._write_instructions()
        if not state.transcript.prompts:  # a new prompt sets the history's open calls aside
            await self._answer_calls()
        for _ in range(state.limits.max_steps):
            reply = await self._take_step()
            if not reply.calls and reply.finish_reason != "continue":
                return reply.text
        raise LimitExceededError.for_setting("max_steps", state.limits.max_steps)

    async def _take_step(self) -> AssistantMessage:
        state = self._state
        budget = state.limits.max_total_tokens
        if budget is not None and state.usage.total_tokens >= budget:
            raise LimitExceededError.for_setting("max_total_tokens", budget)
        await state.outbox.wait_for_room()
        await trio.lowlevel.checkpoint_if_cancelled()
        state.outbox.step += 1
        state.outbox.put(StepStarted())
        state.transcript.close_calls()
        question = Question(state, self._request())
        reply = await question.ask(self._plan.model)
        await self._answer_calls()
        await state.outbox.send(
            StepFinished(finish_reason=reply.finish_reason, usage=question.usage)
        )
        return reply

    async def _answer_calls(self) -> None:
        state = self._state
        if indexes := state.transcript.open_indexes():
            self._calls_made += len(indexes)
            if self._calls_made > state.limits.max_tool_calls:
                raise LimitExceededError.for_setting("max_tool_calls", state.limits.max_tool_calls)
            await self._runner.answer(indexes)
        # A tool may have swallowed its cancellation; the turn stops all the same.
        await trio.lowlevel.checkpoint_if_cancelled()

    def _request(self) -> Request:
        return Request(
            messages=self._state.transcript.to_send(),
            instructions=self._instructions,
            tools=self._plan.specs,
            step=self._state.outbox.step,
            limits=self._state.limits,
            lease=self._lease,
        )

    async def _write_instructions(self) -> str:
        source = self._plan.instructions
        written = source if isinstance(source, str) else source(self._state.deps)
        text: object = await written if inspect.isawaitable(written) else written
        if not isinstance(text, str):
            raise ConfigError(
                f"The instructions function returned a {type(text).__name__}.",
                next_action="Have instructions= return a str.",
            )
        return text
