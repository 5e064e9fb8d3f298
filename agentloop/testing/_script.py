"""Scripts of what a fake model says, and the model that plays one in the caller's task."""

import copy
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, get_args

import attrs
import trio

from .._hosts.crossings import either_loop, resolve
from .._values import json
from .._values.checks import require, require_seconds
from .._values.errors import AgentloopError, ConfigError, HistoryError, ModelError
from .._values.events import HostedToolCalled
from .._values.history import find_open_calls, ill_formed, unanswered_error
from .._values.messages import (
    AssistantMessage,
    FinishReason,
    Message,
    ReasoningPart,
    TextPart,
    ToolCall,
)
from .._values.usage import Usage
from .._wire.request import Request
from ..models._prices import Price, require_price
from ..models._protocol import Reply
from ..models._retry import Retry

_NO_RETRY = Retry(attempts=1)


def _as_json(arguments: Mapping[str, Any] | str | None) -> str:
    if isinstance(arguments, str):
        return arguments
    try:
        if arguments is None or isinstance(arguments, Mapping):
            return json.dumps(arguments or {}).decode()
        problem = f"they are a {type(arguments).__name__}"
    except TypeError as error:
        problem = str(error)
    raise ConfigError(
        f"A Call cannot take these arguments: {problem}.",
        next_action="Set arguments to a mapping of JSON values, or to raw text.",
    )


@attrs.frozen
class Call:
    """The model calls a tool. `arguments` is a mapping, or raw text to script broken JSON.

    Attributes:
        name: The tool's name.
        arguments_json: The arguments, as the text that the model sends.
        id: The call's id. By default, one is made up.
    """

    name: str
    arguments_json: str = attrs.field(default=None, alias="arguments", converter=_as_json)
    id: str | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        require(isinstance(self.name, str), "name", self.name, "the tool's name, as a string")


@attrs.frozen
class Wait:
    """The stream pauses for `seconds` on Trio's clock. `math.inf` hangs until it is stopped."""

    seconds: float

    def __attrs_post_init__(self) -> None:
        require_seconds("seconds", self.seconds, allow_zero=True)


@attrs.frozen
class Finish:
    """The reply ends for this reason, such as `"length"` or `"refusal"`."""

    reason: FinishReason

    def __attrs_post_init__(self) -> None:
        reasons = [reason for reason in get_args(FinishReason) if reason != "interrupted"]
        require(self.reason in reasons, "reason", self.reason, f"one of {', '.join(reasons)}")


Item: TypeAlias = (
    str | TextPart | ReasoningPart | Call | HostedToolCalled | Wait | Finish | Usage | BaseException
)
ScriptedReply: TypeAlias = Item | Sequence[Item]
"""One reply of a script: an item, or a list of the items that `ScriptedModel` names."""
ReplyFunction: TypeAlias = Callable[[Request], ScriptedReply | Awaitable[ScriptedReply]]
"""A script as a sync or async function, from each `Request` to its reply."""


def _as_items(reply: object) -> tuple[Item, ...]:
    items = tuple(reply) if isinstance(reply, list | tuple) else (reply,)
    for item in items:
        if not isinstance(item, Item):
            what = (
                f"the class {item.__name__}"
                if isinstance(item, type)
                else f"a value of type {type(item).__name__}"
            )
            raise ConfigError(
                f"A scripted reply cannot hold {what}.",
                next_action="Make each reply a str, TextPart, ReasoningPart, Call, "
                "HostedToolCalled, Wait, Finish, Usage or exception instance, or a list of them; "
                "or pass one function and no replies.",
            )
    return items


class Script:
    """Hands out one reply for each request."""

    def __init__(self, replies: Sequence[ScriptedReply | ReplyFunction], *, record: bool) -> None:
        self.requests: list[Request] = []
        self.record = record
        self._function: ReplyFunction | None = None
        if len(replies) == 1 and callable(replies[0]) and not isinstance(replies[0], type):
            self._function, replies = replies[0], ()
        self._all_replies = tuple(_as_items(reply) for reply in replies)
        self._replies = deque(self._all_replies)

    def rewound(self) -> "Script":
        return Script([self._function] if self._function else self._all_replies, record=self.record)

    async def reply_to(self, request: Request) -> tuple[Item, ...]:
        if self.record:
            self.requests.append(request)
        try:
            check_history(request.messages)
        except HistoryError as error:
            raise ModelError(
                error.message, kind="bad_request", status=400, next_action=error.next_action
            ) from None
        if self._function is not None:
            return _as_items(await resolve(self._function(request)))
        if not self._replies:
            count = len(self._all_replies)
            raise ScriptExhaustedError(
                f"The script ran out of replies: it has {count}, and another was asked for.",
                details={"replies": count},
                next_action="Add a reply for each model call, retries included, "
                "or pass a function from the request to a reply.",
            )
        return self._replies.popleft()


class ScriptExhaustedError(AgentloopError):
    """A `ScriptedModel` was asked for more replies than it has. `details` has `replies`."""

    code = "script_exhausted"


def estimate_tokens(item: object) -> int:
    """About one token for four characters, and at least one for anything that a model reads."""
    match item:
        case str(text) | TextPart(text=text) | ReasoningPart(text=text):
            return (len(text) + 3) // 4
        case Call() | ToolCall():
            return estimate_tokens(item.name) + estimate_tokens(item.arguments_json)
        case Wait() | Finish():
            return 0
    return 1


def estimate_input(request: Request) -> int:
    parts = (part for message in request.messages for part in message.content)
    return estimate_tokens(request.instructions) + sum(map(estimate_tokens, parts))


def check_history(messages: Iterable[Message]) -> None:
    """Raise `HistoryError` unless each call has exactly one result, directly after, in order."""
    history = tuple(messages)
    open_calls = find_open_calls(history)
    last_reply = 0
    for index, message in enumerate(history):
        if isinstance(message, AssistantMessage):
            last_reply = index
            seen: set[str] = set()
            for call in message.calls:
                if call.id in seen:
                    problem = f"two calls have the id {call.id!r}"
                    raise ill_formed(index, problem, "Give each call of a reply its own id.")
                seen.add(call.id)
    if open_calls:
        raise unanswered_error(last_reply, open_calls[0])


class ScriptedModel:
    """A model that gives `replies` in order, one for each request. It works in virtual time.

    A reply is one item or a list of them: `str`, `TextPart`, `ReasoningPart`, `Call`,
    `HostedToolCalled`, `Wait`, `Finish`, `Usage` or an exception. In place of replies, pass one
    function, sync or async, from the `Request` to a reply. An ill-formed history is refused with a
    `ModelError`.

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
        if isinstance(reply, Reply):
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
                case TextPart():
                    reply.add_text_part(item)
                case HostedToolCalled():
                    reply.add_hosted_call(item.name, item.arguments)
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
    draft = reply.start("reasoning")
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
