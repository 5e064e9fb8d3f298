"""Getting one reply from the model: attempts, their usage, and what a cut one leaves."""

import inspect

import trio

from .._values.errors import ConfigError, ModelError
from .._values.events import Retrying
from .._values.messages import AssistantMessage
from .._values.results import describe_error
from .._values.usage import Usage, as_one_request
from .._wire.reply import Reply
from .._wire.request import Request
from ..models._fallback import candidates_of
from ..models._protocol import Model
from ..models._retry import with_retries
from .state import TurnState


class Question:
    """One step's model call. However `ask` ends, what arrived is in the transcript."""

    def __init__(self, state: TurnState, request: Request) -> None:
        self.usage = Usage()
        self._state = state
        self._request = request
        self._unfinished: tuple[Reply, str] | None = None

    async def ask(self, model: Model) -> AssistantMessage:
        transcript = self._state.transcript
        try:
            message = await with_retries(candidates_of(model), self._attempt, self._announce_retry)
        except BaseException:
            if self._unfinished is not None:
                reply, name = self._unfinished
                if partial := reply._to_partial_message(name):
                    transcript.add_reply(partial)
            raise
        finally:
            self._unfinished = None
        transcript.add_reply(message)
        return message

    async def _attempt(self, model: Model) -> AssistantMessage:
        state = self._state
        reply = Reply(
            max_bytes=state.limits.max_response_bytes,
            sink=state.outbox,
            taken_ids=state.transcript.call_ids,
        )
        self._unfinished = reply, model.name
        try:
            await _respond(model, self._request, reply)
            message = reply.to_message(
                model.name, key_prefix=f"{state.key_prefix}-{state.outbox.step}"
            )
        except Exception as error:
            try:
                await reply._send_unsent()  # what came before the failure is still news
            except trio.Cancelled:
                state.fail(error)  # which logs it, since the stop came first
                raise
            raise
        finally:
            spent = as_one_request(reply.usage, model.name)
            self.usage += spent
            state.usage += spent
        await reply._send_unsent()
        return message

    async def _announce_retry(self, attempt: int, delay: float, error: ModelError) -> None:
        await self._state.outbox.send(
            Retrying(attempt=attempt, delay=delay, error=describe_error(error))
        )
        self._unfinished = None


async def _respond(model: Model, request: Request, reply: Reply) -> None:
    responding: object = model.respond(request, reply)
    if not inspect.isawaitable(responding) or await responding is not None:
        raise ConfigError(
            f"The respond method of model {model.name!r} yields, returns a value or is not async.",
            next_action="Make it an `async def` that writes its answer with reply.add_text(...).",
        )
