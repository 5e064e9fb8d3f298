"""The agent loop: ask the model, answer its calls, and go on until it has nothing to call."""

import inspect

import trio

from .._http.leases import Lease
from .._tools.shapes import MismatchError
from .._values.errors import (
    ConfigError,
    invalid_output,
    limit_exceeded,
    unfinished_output,
)
from .._values.events import Steered, StepFinished, StepStarted
from .._values.messages import AssistantMessage, UserMessage
from .._values.pausing import PendingCall
from .._wire.replay import Replay
from .._wire.request import Request, attach_to_turn
from .asking import Question
from .calls import CallRunner
from .plan import Plan
from .state import TurnState


class Loop:
    """
    Attributes:
        output: The model's answer, once it has given one.
    """

    def __init__(self, plan: Plan, state: TurnState, lease: Lease) -> None:
        self.output: object = None
        self._plan = plan
        self._state = state
        self._lease = lease
        self._replay = Replay()
        self._runner = CallRunner(plan, state)
        self._instructions = ""
        self._pending: tuple[PendingCall, ...] = ()

    async def take_steps(self) -> None:
        """Run until the model answers, a call needs the caller, or a stop is due."""
        state, transcript = self._state, self._state.transcript
        await trio.lowlevel.checkpoint_if_cancelled()
        self._instructions = await self._write_instructions()
        await self._answer_calls()
        while not self._is_answered():
            await state.outbox.wait_for_room()  # first, so that no stop can follow the checks below
            await trio.lowlevel.checkpoint_if_cancelled()
            if state.stop_reason is not None:
                state.note_stop(state.stop_reason)
                return
            if self._pending and not (transcript.prompts or transcript.steers):
                state.pending = self._pending
                return
            await self._take_step()

    async def _take_step(self) -> None:
        state = self._state
        if not state.has_step_left():
            raise limit_exceeded("max_steps", state.limits.max_steps)
        state.check_tokens()
        state.outbox.step += 1
        state.is_asking = True
        state.outbox.put(StepStarted())
        state.transcript.close_calls()
        while steer := state.transcript.take_steer():
            await state.outbox.send(Steered(content=steer.content))
        question = Question(self._plan, state, self._request())
        reply = await question.ask()
        state.is_asking = False
        await self._answer_calls()
        await state.outbox.send(
            StepFinished(finish_reason=reply.finish_reason, usage=question.usage)
        )

    async def _answer_calls(self) -> None:
        self._pending = ()
        if indexes := self._state.transcript.open_indexes():
            self._state.claim_calls(len(indexes))
            self._pending = await self._runner.answer(indexes)
        # A tool may have swallowed its cancellation; the turn stops all the same.
        await trio.lowlevel.checkpoint_if_cancelled()

    def _is_answered(self) -> bool:
        transcript = self._state.transcript
        reply = transcript.last_reply
        if reply is None or reply.calls or reply.finish_reason in ("continue", "interrupted"):
            return False
        return not (transcript.prompts or transcript.steers) and self._accept(reply)

    def _accept(self, reply: AssistantMessage) -> bool:
        """Take the reply as the answer, or queue a prompt that says what is wrong with it."""
        reader = self._plan.output
        if reader is None:
            self.output = reply.text
            return True
        if reply.finish_reason in ("length", "refusal"):
            raise unfinished_output(reply.finish_reason)
        try:
            self.output = reader.read(reply.text)
        except MismatchError as error:
            state = self._state
            state.invalid_outputs += 1
            if state.invalid_outputs > state.limits.max_output_retries:
                raise invalid_output(str(error), state.invalid_outputs) from None
            text = f"That answer is invalid:\n{error}\nReply with the corrected JSON only."
            state.transcript.prompts.append(UserMessage(text, source="correction"))
            return False
        return True

    def _request(self) -> Request:
        plan, state = self._plan, self._state
        request = Request(
            messages=state.transcript.to_send(),
            instructions=self._instructions,
            tools=plan.specs,
            output_schema=plan.output.schema if plan.output else None,
            step=state.outbox.step,
            limits=state.limits,
        )
        attach_to_turn(request, self._lease, self._replay)
        return request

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
