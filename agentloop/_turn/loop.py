"""The agent loop: ask the model, answer its calls, and go on until it has nothing to call."""

import trio

from .._hosts.crossings import resolve
from .._http.connections import Connections
from .._tools.shapes import MismatchError
from .._values.errors import ConfigError, unfinished_output
from .._values.events import Steered, StepFinished, StepStarted
from .._values.groups import lone_leaf, without_cancelled
from .._values.messages import AssistantMessage, UserMessage
from .._wire.history_cache import HistoryCache
from .._wire.think_tags import json_after_reasoning
from .calls import CallRunner
from .family import parenting
from .lifecycle import Phase
from .model_call import ModelCall
from .plan import Plan
from .state import TurnState
from .step import Step


class Loop:
    """
    Attributes:
        step: The current one.
        output: The model's answer, once it has given one.
        is_paused: It ended because the calls in `step.pending` need the caller.
    """

    def __init__(self, plan: Plan, state: TurnState) -> None:
        self.step = Step(state.budget.steps, plan, is_asking=False)
        self.output: object = None
        self.is_paused = False
        self.ended = trio.Event()
        self._plan = plan
        self._state = state

    @trio.lowlevel.enable_ki_protection
    async def run(self, connections: Connections, driver_scope: trio.CancelScope) -> None:
        """Take the steps, and tell the lifecycle and the driver how they ended."""
        lifecycle = self._state.lifecycle
        try:
            with parenting(self._state, None):
                await self._take_steps(connections, HistoryCache())
        except BaseException as raised:
            error = without_cancelled(raised)
            if not isinstance(error, Exception):
                lifecycle.note_cancelled()
                raise
            lone = lone_leaf(error)
            lifecycle.fail(lone if isinstance(lone, Exception) else error)
        finally:
            error = lone = None  # type: ignore[assignment]  # or they form a cycle with this frame
            lifecycle.end_work()
            self.ended.set()
            driver_scope.cancel()

    async def _take_steps(self, connections: Connections, cache: HistoryCache) -> None:
        """Run until the model answers, a call needs the caller, or a stop is due."""
        state, transcript = self._state, self._state.transcript
        await trio.lowlevel.checkpoint_if_cancelled()
        instructions = await self._write_instructions()
        await self._answer_calls()
        while not self._is_answered():
            await state.outbox.wait_for_room()  # first, so that no stop can follow the checks below
            await trio.lowlevel.checkpoint_if_cancelled()
            if state.lifecycle.phase is not Phase.RUNNING:
                return state.lifecycle.note_cancelled()
            if self.step.pending and not transcript.has_waiting_messages:
                self.is_paused = True
                return None
            await self._begin_step()
            call = ModelCall(self.step, state, connections, cache)
            reply = await call.ask(instructions)
            await self._answer_calls()
            await state.outbox.send(
                StepFinished(finish_reason=reply.finish_reason, usage=call.usage)
            )
        return None

    async def _begin_step(self) -> None:
        outbox, transcript = self._state.outbox, self._state.transcript
        self.step = Step(self._state.budget.claim_step(), self._plan, is_asking=True)
        outbox.begin_step(self.step.number)
        outbox.put(StepStarted())
        transcript.close_calls()
        while steer := transcript.take_steer():
            await outbox.send(Steered(content=steer.content))

    async def _answer_calls(self) -> None:
        if indexes := self._state.transcript.open_indexes():
            self._state.budget.claim_calls(len(indexes))
            await CallRunner(self.step, self._state).answer(indexes)
        # A tool may have swallowed its cancellation; the turn stops all the same.
        await trio.lowlevel.checkpoint_if_cancelled()

    def _is_answered(self) -> bool:
        transcript = self._state.transcript
        reply = transcript.last_reply
        if reply is None or reply.calls or reply.finish_reason in ("continue", "interrupted"):
            return False
        return not transcript.has_waiting_messages and self._accept(reply)

    def _accept(self, reply: AssistantMessage) -> bool:
        """Take the reply as the answer, or queue a prompt that says what is wrong with it."""
        reader = self._plan.output
        if reader is None:
            self.output = reply.text
            return True
        if reply.finish_reason in ("length", "refusal"):
            raise unfinished_output(reply.finish_reason)
        try:
            self.output = reader.read(json_after_reasoning(reply.text))
        except MismatchError as error:
            self._state.budget.claim_output_retry(str(error))
            text = f"That answer is invalid:\n{error}\nReply with the corrected JSON only."
            self._state.transcript.add_prompt(UserMessage(text, source="correction"))
            return False
        return True

    @trio.lowlevel.disable_ki_protection
    async def _write_instructions(self) -> str:
        source = self._plan.instructions
        written = source if isinstance(source, str) else source(self._state.deps)
        text: object = await resolve(written)
        if not isinstance(text, str):
            raise ConfigError(
                f"The instructions function returned a {type(text).__name__}.",
                next_action="Have instructions= return a str.",
            )
        return text
