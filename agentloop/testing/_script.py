"""Scripts: what a fake model says, whichever way it is asked."""

from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeAlias, get_args

import attrs

from .._hosts.crossings import resolve
from .._values import json
from .._values.checks import require_seconds
from .._values.errors import AgentloopError, ConfigError, HistoryError, ModelError
from .._values.messages import FinishReason, ReasoningPart, TextPart, ToolCall
from .._values.usage import Usage
from .._wire.request import Request
from ._history import check_history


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

    name: str = attrs.field()
    arguments_json: str = attrs.field(default=None, alias="arguments", converter=_as_json)
    id: str | None = attrs.field(default=None, kw_only=True)

    @name.validator
    def _check_name(self, _: object, name: object) -> None:
        if not isinstance(name, str):
            raise ConfigError(
                f"A Call's name cannot be a {type(name).__name__}.",
                next_action="Set name to the tool's name, as a string.",
            )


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
        if self.reason not in reasons:
            raise ConfigError(
                f"A model cannot finish with reason={self.reason!r}.",
                next_action=f"Set reason to one of {', '.join(reasons)}.",
            )


Item: TypeAlias = str | ReasoningPart | Call | Wait | Finish | Usage | BaseException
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
                next_action="Make each reply a str, ReasoningPart, Call, Wait, Finish, Usage or "
                "exception instance, or a list of them; or pass one function and no replies.",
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
        self._length = len(replies)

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
            raise ScriptExhaustedError(
                f"The script ran out of replies: it has {self._length}, and another was asked for.",
                details={"replies": self._length},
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
