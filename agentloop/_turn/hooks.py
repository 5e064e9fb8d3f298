"""Hooks: the user's code around a turn, each model attempt and each tool call."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import trio

from .._hosts.crossings import call_back, resolve
from .._tools.context import ToolContext
from .._values.checks import require, takes_arguments
from .._values.errors import ConfigError
from .._values.groups import lone_errors
from .._values.messages import AssistantMessage, ToolCall, ToolResultMessage
from .._values.results import TurnStatus
from .._wire.request import Request
from .guards import Guard
from .state import ModelContext

T = TypeVar("T")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

NextModel: TypeAlias = Callable[[Request], Awaitable[AssistantMessage]]
"""The `call_next` of `around_model`: the inner hooks, and then the model."""
NextTool: TypeAlias = Callable[[ToolCall], Awaitable[ToolResultMessage]]
"""The `call_next` of `around_tool`: the inner hooks, and then the tool."""
NextTurn: TypeAlias = Callable[[Any], Awaitable[TurnStatus]]
"""The `call_next` of `around_turn`: the inner hooks, and then all the steps, with these deps."""

_METHODS = ("around_model", "around_tool", "around_turn")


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


class TurnHook(Protocol):
    """A hook around all of a turn's steps."""

    async def around_turn(
        self, ctx: ModelContext[Any], deps: Any, call_next: NextTurn, /
    ) -> TurnStatus:
        """Return `await call_next(deps)`, perhaps with other deps.

        A failure passes through as its exception, and a stop as a cancellation. To raise here
        fails the turn, and to swallow either changes nothing.
        """


Hook: TypeAlias = ModelHook | ToolHook | TurnHook | Guard
"""What `hooks=` takes: a `Guard`, or an object with `around_` methods."""


def keeps_reply(around_model: F) -> F:
    """Marks a shipped hook that returns the model's reply as it is, so calls may start early."""
    vars(around_model)["keeps_reply"] = True
    return around_model


def cuts_history(around_model: F) -> F:
    """Marks a shipped hook that measures the history, to leave some of it out."""
    vars(around_model)["cuts_history"] = True
    return around_model


def before_history(around_model: F) -> F:
    """Marks a shipped hook that goes outside those, though a toolset's hooks are innermost."""
    vars(around_model)["before_history"] = True
    return around_model


def model_methods(hooks: Sequence[object]) -> tuple[Any, ...]:
    methods = methods_of(hooks, "around_model")
    at = next((i for i, x in enumerate(methods) if hasattr(x, "cuts_history")), len(methods))
    return *methods[:at], *sorted(methods[at:], key=lambda x: not hasattr(x, "before_history"))


def check_hooks(hooks: Sequence[object], toolsets: Sequence[object]) -> None:
    require(isinstance(hooks, Sequence), "hooks", hooks, "a list, such as [first, second]")
    for hook in (*hooks, *toolsets):
        methods = [each for name in _METHODS for each in methods_of([hook], name)]
        has_job = methods or isinstance(hook, Guard) or any(hook is each for each in toolsets)
        if isinstance(hook, type) or not has_job or not all(takes_arguments(m, 3) for m in methods):
            raise ConfigError(
                f"A {type(hook).__name__} is not a hook.",
                next_action="Pass in hooks= an instance with around_model, around_tool or "
                "around_turn, each an `async def` of (self, ctx, value, call_next).",
            )
        for method in methods_of([hook], "around_turn"):
            inner = inspect.unwrap(method, stop=inspect.iscoroutinefunction)
            # A plain `def` would leave its `with`, and so commit, before the first step.
            if not inspect.iscoroutinefunction(inner):
                raise ConfigError(
                    f"{type(hook).__name__}.around_turn is not async.",
                    next_action="Make it an `async def` that returns `await call_next(deps)`.",
                )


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
