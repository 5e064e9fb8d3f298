"""Getting one reply from the model: attempts, hooks, usage, and what a cut attempt leaves."""

import functools
import inspect
from collections.abc import Awaitable

import attrs
import trio

from .._hosts.crossings import resolve
from .._http.connections import Connections
from .._values.errors import ConfigError, HistoryError, ModelError
from .._values.events import Retrying, ToolCallDelta
from .._values.groups import lone_errors
from .._values.history import find_open_calls, unanswered_error
from .._values.messages import AssistantMessage, Message, ReasoningPart, TextPart, ToolCall
from .._values.results import ErrorInfo, describe_error
from .._values.usage import Usage, as_one_request
from .._wire.history_cache import HistoryCache
from .._wire.request import Request, ToolSpec
from .._wire.slips import with_correction
from ..models._fallback import candidates_of
from ..models._protocol import DeltaSink, Model, Reply
from ..models._retry import with_retries
from .budget import is_free
from .early import EarlyCalls
from .guards import GuardBuffer
from .hooks import chain
from .lifecycle import Phase
from .state import ModelContext, TurnState
from .step import Step

_ASKED_AGAIN = ErrorInfo(code="asked_again", message="A hook set the reply aside.")
_NO_USAGE = Usage()
_RESENT = ErrorInfo(code="model_network", message="A kept connection closed with no answer.")


class ModelCall:
    """One step's model call. However `ask` ends, what arrived is in the transcript."""

    def __init__(
        self,
        step: Step,
        state: TurnState,
        connections: Connections,
        cache: HistoryCache,
        early: EarlyCalls | None,
    ) -> None:
        self.usage = _NO_USAGE
        self._step = step
        self._state = state
        self._connections = connections
        self._cache = cache
        self._offered = step.specs
        self._buffer: GuardBuffer | None = None
        if step.plan.guards or state.active.checks_replies:
            self._buffer = GuardBuffer(
                step.plan.guards, state, ModelContext(state, step.plan.model)
            )
        self._sink: DeltaSink = self._buffer or state.outbox
        self._early = early
        # Each call that a hook was given, with the tools of the request that it answered.
        self._calls_given: list[tuple[ToolCall, tuple[ToolSpec, ...]]] = []
        self._retries = 0
        self._corrected: Request | None = None  # what to ask after the server rejected a reply
        self._is_in_call_next = False
        # The reply whose deltas the consumer has seen, and the name of its model.
        self._shown: tuple[Reply, str] | None = None

    async def ask(self, instructions: str) -> AssistantMessage:
        plan, state = self._step.plan, self._state
        # A program is given only what is new to it, or its many steps would each copy them all.
        read = getattr(plan.model, "messages_read", 0) if plan.marks_results else 0
        self._request = Request(
            messages=state.transcript.messages[read:] if read else state.transcript.to_send(),
            instructions=instructions,
            tools=self._step.specs,
            web_search=plan.web_search,
            output_schema=plan.output.schema if plan.output else None,
            step=self._step.number,
            limits=state.limits,
        )
        state.waits.begin("model")
        try:
            message = await (
                self._ask_models() if self._buffer is None else self._guard(self._buffer)
            )
        except BaseException:
            self._keep_partial_reply()
            raise
        finally:
            self._shown = None
            state.waits.begin("tools")
        state.transcript.add_reply(message)
        self._step.note_reply(self._offered)
        if self._early is not None:
            self._early.keep_only(message.calls)
        return message

    def _ask_models(self) -> Awaitable[AssistantMessage]:
        models = candidates_of(self._step.plan.model)
        return with_retries(models, self._attempt, self._prepare_retry, self._state.waits.held)

    async def _guard(self, buffer: GuardBuffer) -> AssistantMessage:
        message = await buffer.beside_prompt_checks(self._ask_models, self._look)
        if buffer.holds_whole_reply:
            model = self._step.plan.model
            self._shown = None
            message = self._with_own_ids(await buffer.check_reply(message))
            await self._stream(message, model, with_calls=True)
        return message

    def _keep_partial_reply(self) -> None:
        is_unseen = self._buffer is not None and self._buffer.hides_reply
        # After a hand-over the next owner asks afresh, so a partial reply would be a double.
        if self._shown and not is_unseen and self._state.lifecycle.phase is not Phase.HANDING_OVER:
            reply, model_name = self._shown
            if partial := reply.to_partial_message(model_name):
                self._state.transcript.add_reply(partial)

    def _attempt(self, model: Model) -> Awaitable[AssistantMessage]:
        plan = self._step.plan  # a hook that shortens requests would falsify a program's data
        call = (
            self._call_through_hooks if plan.model_hooks and not plan.marks_results else self._call
        )
        return call(model, self._corrected or self._request)

    async def _call_through_hooks(self, model: Model, request: Request) -> AssistantMessage:
        hooks = self._step.plan.model_hooks
        context: ModelContext = ModelContext(self._state, model)
        innermost = functools.partial(self._call_for_hook, context, request.messages)
        ask = chain(hooks, context, innermost, AssistantMessage, self._note_offer)
        message = await ask(request)
        for call, tools in self._calls_given:  # a hook that asked twice may keep the first reply
            if any(call is part for part in message.content):
                self._offered = tools
        return await self._adopt(message, model)

    def _note_offer(self, request: Request) -> None:
        """The request that got furthest counts, also when an inner hook answers by itself."""
        if isinstance(request, Request):
            self._offered = request.tools

    @trio.lowlevel.enable_ki_protection
    async def _call_for_hook(
        self, context: ModelContext, original: tuple[Message, ...], request: Request
    ) -> AssistantMessage:
        if self._is_in_call_next or not isinstance(request, Request):
            raise ConfigError(
                "A hook's call_next takes a Request, and one at a time.",
                next_action="In around_model, use `await call_next(request)`.",
            )
        if request.messages is not original:
            self._check_history(request.messages)
        self._note_offer(request)
        self._is_in_call_next, before = True, self.usage
        context.response_id = context.response_model = None
        self.usage = Usage()
        try:
            if self._shown and self._shown[0].size:
                await self._discard_shown_reply(0, _ASKED_AGAIN)
            message = await self._call(context.model, request)
            self._calls_given += [(call, request.tools) for call in message.calls[:1]]
            return message
        finally:
            context.usage += self.usage
            if self._shown:
                context.response_id = self._shown[0].response_id
                context.response_model = self._shown[0].response_model
            self._is_in_call_next, self.usage = False, before + self.usage

    def _check_history(self, messages: tuple[Message, ...]) -> None:
        """Of a hook's history that only grew since the last step, only the new end is read."""
        sound = self._state.transcript.last_checked
        start = len(sound) if messages[: len(sound)] == sound else 0
        try:
            is_sound = not find_open_calls(messages[start:])
        except HistoryError:
            is_sound = False  # the error must count from the true start
        if not is_sound and (unanswered := find_open_calls(messages)):
            raise unanswered_error(len(messages), unanswered[0])
        self._state.transcript.last_checked = messages

    async def _call(self, model: Model, request: Request) -> AssistantMessage:
        state = self._state
        if is_free(model):
            await _respond(model, request, reply := self._new_reply(model))
            await reply.send_unsent()
            return reply.to_message(model.name, key_prefix=self._key_prefix)
        if self._retries:  # the attempts before this one may have spent the rest
            state.budget.check_spending()
        state.budget.count_lost_request(request, model)
        pricing = state.budget.pricing_for(model)
        reply = self._new_reply(model)
        usage = reply.usage
        if self._early is not None:
            self._early.watch(reply, self._key_prefix)
            reply.on_flush = self._look
        state.budget.begin_request(request, model, pricing)
        try:
            await _respond(model, request, reply)
            message = reply.to_message(model.name, key_prefix=self._key_prefix)
            usage = state.budget.usage_of(request, reply, None)
        except BaseException as error:
            usage = state.budget.usage_of(request, reply, error)
            if self._early is not None:
                self._early.watch(None)
            if not isinstance(error, Exception):
                raise
            try:
                await reply.send_unsent()  # the consumer still gets what came before the failure
            except trio.Cancelled:
                if state.lifecycle.is_stopping:
                    state.lifecycle.fail(error)  # which logs it, since the stop came first
                raise
            raise
        finally:
            if self._early is not None:
                reply.on_flush = None  # or the two would form a cycle
            spent = as_one_request(usage, model.name, pricing, resends=reply.resends)
            self.usage = self.usage + spent if self.usage.requests else spent
            state.budget.spend(spent)
        await reply.send_unsent()
        return message

    def _look(self) -> None:
        if self._early is not None and not (self._buffer and self._buffer.hides_reply):
            self._early.look()

    async def _adopt(self, message: AssistantMessage, model: Model) -> AssistantMessage:
        """Make what the hooks gave as good as a model's reply: streamed, with unique ids."""
        if self._shown is None or not self._shown[0].size:  # a hook answered by itself
            await self._stream(message, model, with_calls=False)
        # No hook has changed a reply whose calls may have begun, and those know their keys.
        return message if self._early else self._with_own_ids(message)

    async def _stream(self, message: AssistantMessage, model: Model, *, with_calls: bool) -> None:
        reply = self._new_reply(model)
        for call in message.hosted_calls:
            reply.add_hosted_call(call.name, call.arguments)
        for part in message.content:
            if isinstance(part, TextPart) and part.citations:
                reply.add_text_part(part)
            elif isinstance(part, TextPart):
                reply.add_text(part.text)
            elif isinstance(part, ReasoningPart):
                reply.add_reasoning(part.text)
            elif isinstance(part, ToolCall) and with_calls:
                delta = ToolCallDelta(call_id=part.id, name=part.name, text=part.arguments_json)
                reply.unsent.append(delta)
        await reply.send_unsent()

    def _with_own_ids(self, message: AssistantMessage) -> AssistantMessage:
        ids = Reply(taken_ids=self._state.transcript.call_ids)
        parts = [
            attrs.evolve(
                part,
                id=ids.unique_id(part.id),
                idempotency_key=f"{self._key_prefix}-{index}",
                approval=None,
                subagent_history=None,
            )
            if isinstance(part, ToolCall)
            else part
            for index, part in enumerate(message.content)
        ]
        return attrs.evolve(message, content=parts)

    @property
    def _key_prefix(self) -> str:
        return f"{self._state.key_prefix}-{self._step.number}"

    def _new_reply(self, model: Model) -> Reply:
        state = self._state
        self._cache.called = model.name
        reply = Reply(
            max_bytes=state.limits.max_response_bytes,
            sink=self._sink,
            taken_ids=state.transcript.call_ids,
            connections=self._connections,
            history_cache=self._cache,
            resend_event=self._next_retry,
        )
        state.transcript.begin_attempt(reply.call_ids)
        self._shown = reply, model.name
        return reply

    async def _prepare_retry(self, delay: float, error: ModelError) -> None:
        self._corrected = with_correction(self._request, error) or self._corrected
        await self._discard_shown_reply(delay, describe_error(error))

    def _next_retry(self, delay: float = 0, error: ErrorInfo = _RESENT) -> Retrying:
        self._retries += 1
        return Retrying(attempt=self._retries, delay=delay, error=error)

    async def _discard_shown_reply(self, delay: float, error: ErrorInfo) -> None:
        event = self._next_retry(delay, error)
        while not self._sink.offer(event):
            await self._sink.wait_for_room()
        self._shown = None


@trio.lowlevel.disable_ki_protection
async def _respond(model: Model, request: Request, reply: Reply) -> None:
    with lone_errors():
        responding: object = model.respond(request, reply)
        is_proper = inspect.isawaitable(responding) and await resolve(responding) is None
    if not is_proper:
        raise ConfigError(
            f"The respond method of model {model.name!r} yields, returns a value or is not async.",
            next_action="Make it an `async def` that writes its answer with reply.add_text(...).",
        )
