"""Hooks: the user's code around each model attempt and each tool call."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import trio

from .._hosts.crossings import call_back, resolve
from .._tools.context import DepsT_co, ToolContext
from .._values.errors import ConfigError
from .._values.groups import lone_errors
from .._values.messages import AssistantMessage, Message, ToolCall, ToolResultMessage
from .._values.usage import Usage
from .._wire.request import Request
from ..models._protocol import Model
from .state import ActiveAgent, TurnState

T = TypeVar("T")
R = TypeVar("R")

NextModel: TypeAlias = Callable[[Request], Awaitable[AssistantMessage]]
"""The `call_next` of `around_model`: the inner hooks, and then the model."""
NextTool: TypeAlias = Callable[[ToolCall], Awaitable[ToolResultMessage]]
"""The `call_next` of `around_tool`: the inner hooks, and then the tool."""


class ModelContext(Generic[DepsT_co]):
    """The turn and its model call, as `around_model`, guards, `enabled=` and `validate=` see them.

    Attributes:
        model: The model that this attempt asks.
        usage: What this attempt has used so far, also after a failure or a stop.
        response_id: The server's id for the latest reply, if it gave one.
        response_model: The model that the server says wrote it, such as the one behind an alias.
    """

    def __init__(self, state: TurnState, model: Model) -> None:
        self.model = model
        self.usage = Usage()
        self.response_id: str | None = None
        self.response_model: str | None = None
        self._state = state

    @property
    def deps(self) -> DepsT_co:
        """What the turn was given as `deps=`."""
        return self._state.deps  # type: ignore[no-any-return]

    @property
    def turn_id(self) -> str:
        """The id of the turn."""
        return self._state.id

    @property
    def conversation_id(self) -> str | None:
        """The stored conversation that the turn, or its parent, is in; `None` without a store."""
        return self._state.conversation_id

    @property
    def step(self) -> int:
        """Which of the turn's model calls this is, from 1."""
        return self._state.budget.steps

    @property
    def messages(self) -> tuple[Message, ...]:
        """The history so far."""
        return self._state.transcript.so_far()

    @property
    def stop_reason(self) -> str | None:
        """Why the turn is stopping; `None` if no stop has been asked for."""
        return self._state.stop_reason

    @property
    def scratch(self) -> dict[Any, Any]:
        """A dict that lasts as long as the turn. Turns share a hook, so it keeps state here."""
        return self._state.scratch


class ModelHook(Protocol):
    """A hook around each attempt to ask the model."""

    async def around_model(
        self, ctx: ModelContext[Any], request: Request, call_next: NextModel, /
    ) -> AssistantMessage:
        """Return the reply, usually `await call_next(request)`."""


class ToolHook(Protocol):
    """A hook around each tool call."""

    async def around_tool(
        self, ctx: ToolContext[Any], call: ToolCall, call_next: NextTool, /
    ) -> ToolResultMessage:
        """Return the result, usually `await call_next(call)`, or raise `ToolError`."""


def active_agent(ctx: ModelContext[Any]) -> ActiveAgent:
    return ctx._state.active  # noqa: SLF001


def takes_arguments(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a builtin, whose signature is unknown
        pass
    return True


def methods_of(hooks: Sequence[object], name: str) -> tuple[Any, ...]:
    return tuple(method for hook in hooks if (method := getattr(hook, name, None)))


def chain(
    methods: Sequence[Any],
    ctx: object,
    innermost: Callable[[T], Awaitable[R]],
    gives: type[R],
    seen: Callable[[T], None] = lambda _: None,
) -> Callable[[T], Awaitable[R]]:
    """`innermost` inside the hooks' methods, the first outermost. `seen` gets their input."""
    call_next = innermost
    for method in reversed(methods):
        call_next = functools.partial(_through, method, ctx, call_next, gives, seen)
    return call_next


@trio.lowlevel.disable_ki_protection
async def _through(
    method: Any,
    ctx: object,
    call_next: Callable[[T], Awaitable[R]],
    gives: type[R],
    seen: Callable[[T], None],
    value: T,
) -> R:
    seen(value)
    with lone_errors():  # or a hook's nursery would hide a ModelError from retries and outer hooks
        result = await resolve(method(ctx, value, functools.partial(call_back, call_next)))
    if not isinstance(result, gives):
        raise ConfigError(
            f"{getattr(method, '__qualname__', 'A hook')} returned a {type(result).__name__}.",
            next_action=f"Return the {gives.__name__} that `await call_next(...)` gives.",
        )
    return result
