"""Getting one reply from the model: attempts, hooks, usage, and what a cut attempt leaves."""

import functools
import inspect

import attrs
import trio

from .._values.errors import ConfigError, ModelError
from .._values.events import Retrying
from .._values.history import find_open_calls, unanswered_error
from .._values.messages import AssistantMessage, ReasoningPart, TextPart, ToolCall
from .._values.results import ErrorInfo, describe_error
from .._values.usage import Usage, as_one_request
from .._wire.request import Request
from ..models._fallback import candidates_of
from ..models._protocol import Model
from ..models._retry import with_retries
from ..models._streamed import StreamedReply
from .hooks import ModelContext, chain
from .plan import Plan
from .state import TurnState

_ASKED_AGAIN = ErrorInfo(code="asked_again", message="A hook set the reply aside.")


class Question:
    """One step's model call. However `ask` ends, what arrived is in the transcript."""

    def __init__(self, plan: Plan, state: TurnState, request: Request) -> None:
        self.usage = Usage()
        self._plan = plan
        self._state = state
        self._request = request
        self._retries = 0
        self._is_asking = False
        # The reply whose deltas the consumer has seen, and the name of its model.
        self._shown: tuple[StreamedReply, str] | None = None

    async def ask(self) -> AssistantMessage:
        transcript = self._state.transcript
        models = candidates_of(self._plan.model)
        try:
            message = await with_retries(models, self._attempt, self._announce_retry)
        except BaseException:
            shown = None if self._state.is_handed_over else self._shown  # it will be asked afresh
            if shown and (partial := shown[0].to_partial_message(shown[1])):
                transcript.add_reply(partial)
            raise
        finally:
            self._shown = None
        transcript.add_reply(message)
        return message

    async def _attempt(self, model: Model) -> AssistantMessage:
        if not self._plan.model_hooks:
            return await self._call(model, self._request)
        context: ModelContext = ModelContext(self._state, model)
        innermost = functools.partial(self._call_for_hook, context)
        ask = chain(self._plan.model_hooks, context, innermost, AssistantMessage)
        return await self._adopt(await ask(self._request), model)

    async def _call_for_hook(self, context: ModelContext, request: Request) -> AssistantMessage:
        if self._is_asking or not isinstance(request, Request):
            raise ConfigError(
                "A hook's call_next takes a Request, and one at a time.",
                next_action="In around_model, use `await call_next(request)`.",
            )
        if request.messages is not self._request.messages and (
            unanswered := find_open_calls(request.messages)
        ):
            raise unanswered_error(len(request.messages), unanswered[0])
        self._is_asking, before = True, self.usage
        self.usage = Usage()
        try:
            if self._shown and self._shown[0].size:
                await self._void(0, _ASKED_AGAIN)
            return await self._call(context.model, request)
        finally:
            context.usage += self.usage
            self._is_asking, self.usage = False, before + self.usage

    async def _call(self, model: Model, request: Request) -> AssistantMessage:
        state = self._state
        reply = self._new_reply(model)
        try:
            await _respond(model, request, reply)
            message = reply.to_message(model.name, key_prefix=self._key_prefix)
        except Exception as error:
            try:
                await reply.send_unsent()  # what came before the failure is still news
            except trio.Cancelled:
                if state.stopping:
                    state.fail(error)  # which logs it, since the stop came first
                raise
            raise
        finally:
            spent = as_one_request(reply.usage, model.name)
            self.usage += spent
            state.spend(spent)
        await reply.send_unsent()
        return message

    async def _adopt(self, message: AssistantMessage, model: Model) -> AssistantMessage:
        """Make what the hooks gave as good as a model's reply: streamed, with unique ids."""
        if self._shown is None or not self._shown[0].size:  # a hook answered by itself
            reply = self._new_reply(model)
            for part in message.content:
                if isinstance(part, TextPart):
                    reply.add_text(part.text)
                elif isinstance(part, ReasoningPart):
                    reply.add_reasoning(part.text)
            await reply.send_unsent()
        ids = StreamedReply(taken_ids=self._state.transcript.call_ids)
        parts = [
            attrs.evolve(
                part,
                id=ids.unique_id(part.id),
                idempotency_key=f"{self._key_prefix}-{index}",
                approval=None,
            )
            if isinstance(part, ToolCall)
            else part
            for index, part in enumerate(message.content)
        ]
        return attrs.evolve(message, content=parts)

    @property
    def _key_prefix(self) -> str:
        return f"{self._state.key_prefix}-{self._state.outbox.step}"

    def _new_reply(self, model: Model) -> StreamedReply:
        state = self._state
        reply = StreamedReply(
            max_bytes=state.limits.max_response_bytes,
            sink=state.outbox,
            taken_ids=state.transcript.call_ids,
        )
        self._shown = reply, model.name
        return reply

    async def _announce_retry(self, _: int, delay: float, error: ModelError) -> None:
        await self._void(delay, describe_error(error))

    async def _void(self, delay: float, error: ErrorInfo) -> None:
        self._retries += 1
        await self._state.outbox.send(Retrying(attempt=self._retries, delay=delay, error=error))
        self._shown = None


async def _respond(model: Model, request: Request, reply: StreamedReply) -> None:
    responding: object = model.respond(request, reply)
    if not inspect.isawaitable(responding) or await responding is not None:
        raise ConfigError(
            f"The respond method of model {model.name!r} yields, returns a value or is not async.",
            next_action="Make it an `async def` that writes its answer with reply.add_text(...).",
        )
