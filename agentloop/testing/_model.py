"""A model that plays a script in the caller's task."""

import copy

import trio

from .._hosts.crossings import either_loop
from .._values.errors import AgentloopError
from .._values.messages import ReasoningPart
from .._values.usage import Usage
from .._wire.request import Request
from ..models._prices import Price, require_price
from ..models._protocol import Reply
from ..models._retry import Retry
from ..models._streamed import StreamedReply, as_streamed
from ._script import (
    Call,
    Finish,
    ReplyFunction,
    Script,
    ScriptedReply,
    Wait,
    estimate_input,
    estimate_tokens,
)

_NO_RETRY = Retry(attempts=1)


class ScriptedModel:
    """A model that gives `replies` in order, one for each request. It works in virtual time.

    A reply is one item or a list of them: `str`, `ReasoningPart`, `Call`, `Wait`, `Finish`,
    `Usage` or an exception. In place of replies, pass one function, sync or async, from the
    `Request` to a reply. An ill-formed history is refused with a `ModelError`.

    Args:
        *replies: One for each request, retries included; or one function.
        name: The model's name.
        retry: How a scripted `ModelError` is retried. By default, it is not.
        price: What its tokens cost.
        record: Whether to keep the requests.

    Attributes:
        name: As given.
        retry: As given.
        price: As given.
        requests: The requests received; none with `record=False`.
    """

    def __init__(
        self,
        *replies: ScriptedReply | ReplyFunction,
        name: str = "scripted",
        retry: Retry = _NO_RETRY,
        record: bool = True,
        price: Price | None = None,
    ) -> None:
        require_price(price)
        self.price = price
        self.name = name
        self.retry = retry
        self._script = Script(replies, record=record)
        self.requests = self._script.requests

    def __repr__(self) -> str:
        return f"ScriptedModel(name={self.name!r})"

    @either_loop
    async def respond(self, request: Request, reply: Reply) -> None:
        """Play the next reply into `reply`."""
        if isinstance(reply, StreamedReply):
            reply.is_usage_given = True
        await trio.lowlevel.checkpoint_if_cancelled()
        items = await self._script.reply_to(request)
        input_tokens, output_tokens, is_counting = estimate_input(request), 0, True
        for item in items or ("",):
            if isinstance(item, BaseException):
                raise _fresh_copy(item)
            if isinstance(item, Usage):
                reply.usage, is_counting = item, False
            elif is_counting:
                output_tokens += estimate_tokens(item)
                reply.usage = Usage(
                    input_tokens=input_tokens, output_tokens=output_tokens, is_estimate=True
                )
            match item:
                case str():
                    reply.add_text(item)
                case ReasoningPart():
                    _add_reasoning(reply, item)
                case Call():
                    reply.add_call(item.name, item.arguments_json, id=item.id or "")
                case Wait():
                    await trio.sleep(item.seconds)
                case Finish():
                    reply.finish_reason = item.reason
            await reply.flush()
        if is_counting:  # like a provider, it vouches for its count only at the end
            reply.usage = Usage(input_tokens=input_tokens, output_tokens=output_tokens)


def rewound(model: ScriptedModel) -> ScriptedModel:
    """A copy of `model` that starts from the first reply."""
    fresh = copy.copy(model)
    fresh._script = script = model._script.rewound()  # noqa: SLF001
    fresh.requests = script.requests
    return fresh


def _add_reasoning(reply: Reply, part: ReasoningPart) -> None:
    draft = as_streamed(reply).start("reasoning")
    draft.append(part.text)
    draft.signature = part.signature
    if part.provider_data is not None:
        draft.keep(part.provider_data)


def _fresh_copy(error: BaseException) -> BaseException:
    """A raised error gains a traceback and the turn's result, which the script must not hold."""
    try:
        fresh = copy.copy(error)
    except Exception:  # its __init__ does not take its own `args`
        fresh = type(error).__new__(type(error), *error.args)
        vars(fresh).update(vars(error))
    if not isinstance(error, AgentloopError):
        fresh.args = error.args
    if hasattr(error, "__notes__"):
        fresh.__notes__ = list(error.__notes__)
    return fresh
