"""The turn's answer: a last reply or a final tool's result, parsed and validated."""

from collections.abc import Sequence

import trio

from .._hosts.crossings import resolve
from .._hosts.threads import in_own_thread
from .._tools.final import read_answer
from .._tools.output import answer_text
from .._tools.shapes import MismatchError
from .._values.errors import ConfigError, OutputError, unfinished_output
from .._values.groups import lone_errors
from .._values.messages import AssistantMessage, Message, ToolResultMessage, UserMessage
from .._values.notices import is_notice, without_last_notices
from .._wire.think_tags import json_after_reasoning
from .plan import Plan
from .state import ModelContext, TurnState
from .step import Step

_MAX_READ_ON_LOOP = 100_000  # characters, which take 5 to 15 ms


def final_result(plan: Plan, messages: Sequence[Message]) -> ToolResultMessage | None:
    """Of the results that end the history, the first `"ok"` one of a final tool."""
    first = None
    for message in reversed(without_last_notices(messages)):
        if not isinstance(message, ToolResultMessage):
            break
        if message.status == "ok" and (tool := plan.tools.get(message.name)) and tool.final:
            first = message
    return first


def _read(step: Step, source: AssistantMessage | ToolResultMessage) -> object:
    reader = step.plan.output
    if isinstance(source, AssistantMessage):
        return reader.read(json_after_reasoning(answer_text(source))) if reader else source.text
    final = step.finals.get(source.call_id)
    return read_answer(source, reader) if final is None else final.answer()


class Answering:
    """Decides after each step whether the turn has its answer.

    Attributes:
        output: The answer, once one has been accepted.
    """

    def __init__(self, state: TurnState) -> None:
        self.output: object = None
        self._state = state

    async def is_answered(self, step: Step) -> bool:
        """Accept the step's answer, if it has one, or queue a prompt that says what is wrong."""
        transcript = self._state.transcript
        if transcript.has_waiting_messages or (source := self._source_of(step)) is None:
            return False
        plan = step.plan
        reason = source.finish_reason if isinstance(source, AssistantMessage) else None
        if plan.output is not None and reason in ("length", "refusal"):
            raise unfinished_output(reason)
        try:
            if plan.output is not None and len(source.text) > _MAX_READ_ON_LOOP:
                self.output = await in_own_thread(lambda: _read(step, source))
            else:
                self.output = _read(step, source)
            if plan.validate is not None:
                await self._validate(plan)
        except MismatchError as error:
            self._correct(plan, str(error))
        except OutputError as error:
            # An error with a result is no verdict on our answer: `validate` ran a turn that failed.
            # And to correct a lost answer would run its tool a second time.
            if error.result is not None or error.code == "output_lost":
                raise
            self._correct(plan, error.message)
        return not transcript.has_waiting_messages  # a steer may have come during `validate`

    def is_idle(self, step: Step) -> bool:
        """Whether the model has nothing more to do until it is told something new."""
        transcript = self._state.transcript
        if transcript.has_waiting_messages:
            return False
        is_resuming = transcript.last_reply is None and not transcript.calls
        if is_resuming and isinstance(transcript.to_send()[-1], AssistantMessage):
            return True
        return self._source_of(step) is not None

    def _source_of(self, step: Step) -> AssistantMessage | ToolResultMessage | None:
        transcript, plan = self._state.transcript, step.plan
        reply = transcript.last_reply
        if reply is None or reply.calls:
            if step.is_waiting or not plan.has_final_tools:
                return None
            if not transcript.calls and is_notice(transcript.to_send()[-1]):
                return None  # the model has yet to hear it
            return final_result(plan, transcript.so_far())
        if reply.finish_reason in ("continue", "interrupted"):
            return None
        return reply

    @trio.lowlevel.disable_ki_protection
    async def _validate(self, plan: Plan) -> None:
        assert plan.validate is not None
        with lone_errors():
            verdict = await resolve(
                plan.validate(ModelContext(self._state, plan.model), self.output)
            )
        if verdict is False and self.output is not False:
            raise ConfigError(
                "The validate= function returned False, which would pass the answer.",
                next_action="Raise OutputError(reason) to reject an answer.",
            )

    def _correct(self, plan: Plan, problem: str) -> None:
        self._state.budget.claim_output_retry(problem)
        wish = "Reply with the corrected JSON only." if plan.output else "Answer again."
        text = f"That answer is invalid:\n{problem}\n{wish}"
        self._state.transcript.add_prompt(UserMessage(text, source="correction"))
