"""A tool as a value: its function, its schema and its options."""

# ruff: noqa: SLF001

import inspect
import math
import types
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Concatenate, Generic, Self, overload

import attrs
import trio
from typing_extensions import ParamSpec, TypeVar

from .._hosts.crossings import LoopName
from .._values.checks import require, require_seconds
from .._values.errors import ConfigError, ToolError
from .._values.pausing import Deny
from .._wire.request import ToolSpec
from .context import ToolContext
from .shapes import MismatchError
from .signature import Binder

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any, covariant=True)
Q = ParamSpec("Q")
T = TypeVar("T")

ApprovalRule = (
    bool | Callable[[ToolContext[Any], dict[str, Any]], bool | Deny | Awaitable[bool | Deny]]
)
"""A tool's `needs_approval`: a bool, or a sync or async function of `(ctx, arguments)`."""


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Tool(Generic[P, R]):
    """A function that a model may call. Make one with `tool`. Calling it calls the function.

    Its attributes are the options that `tool` was given.

    Attributes:
        function: What it calls.
        runs_on_client: Whether `client_tool` made it.
    """

    _spec: ToolSpec
    function: Callable[P, R]
    _is_async: bool
    timeout: float | None = None
    limiter: trio.CapacityLimiter | None = None
    sequential: bool = False
    interruptible: bool = True
    needs_approval: ApprovalRule = False
    idempotent: bool = False
    enabled: Callable[[Any], bool] | None = None
    deferred: bool = False
    final: bool = False
    read_only: bool = False
    background_after: float | None = None
    _subagent: Any = None
    runs_on: LoopName | None = None
    runs_on_client: bool = False
    _binder: Binder
    _needs_instance: bool = False

    def __attrs_post_init__(self) -> None:
        if self.read_only:
            object.__setattr__(self, "idempotent", True)
        if self.background_after is not None:
            require_seconds("background_after", self.background_after, allow_zero=True)
            if self.final or self.runs_on_client:
                raise ConfigError(
                    f"Tool {self.name!r} is final or a client's, so its step must wait for it.",
                    next_action="Leave background_after= out.",
                )
        if self.timeout is not None:
            require_seconds("timeout", self.timeout)
        limiter, rule, enabled = self.limiter, self.needs_approval, self.enabled
        is_limiter = isinstance(limiter, trio.CapacityLimiter | None)
        require(is_limiter, "limiter", limiter, "a trio.CapacityLimiter")
        is_rule = isinstance(rule, bool) or callable(rule)
        require(is_rule, "needs_approval", rule, "a bool, or a function of (ctx, arguments)")
        is_test = enabled is None or callable(enabled)
        require(is_test, "enabled", enabled, "a function of the ModelContext")
        is_loop = self.runs_on in (None, "asyncio", "trio")
        require(is_loop, "runs_on", self.runs_on, '"asyncio" or "trio"')
        if not self.interruptible and self.timeout in (None, math.inf):
            raise ConfigError(
                f"Tool {self.name!r} has interruptible=False, so a stop could wait for ever.",
                next_action="Set timeout= to a finite number of seconds.",
            )

    @property
    def name(self) -> str:
        """The name that the model calls it by."""
        return self._spec.name

    @property
    def description(self) -> str:
        """What the model is told that it does."""
        return self._spec.description

    @property
    def schema(self) -> Mapping[str, Any]:
        """The JSON Schema of its arguments."""
        return self._spec.schema

    @property
    def __name__(self) -> str:
        return self._spec.name

    @property
    def __wrapped__(self) -> Callable[P, R]:
        return self.function

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Tool[Concatenate[T, Q], R]", instance: T, owner: type | None = None
    ) -> "Tool[Q, R]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        function: Any = self.function
        if isinstance(function, classmethod):
            method = function.__get__(instance, owner)
        elif self._needs_instance and instance is not None:
            method = types.MethodType(function, instance)
        else:
            return self
        return attrs.evolve(self, function=method, needs_instance=False)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


def spec_of(tool: Tool) -> ToolSpec:
    return tool._spec


def binder_of(tool: Tool) -> Binder:
    return tool._binder


def subagent_of(tool: Tool | None) -> Any:
    """What `Agent.as_tool` noted of its agent; `None` for any other tool."""
    return tool and tool._subagent


def is_async(tool: Tool) -> bool:
    return tool._is_async


def lacks_instance(tool: Tool) -> bool:
    """Whether it is a method that was taken from its class, and so has no `self`."""
    return tool._needs_instance


def is_enabled(tool: Tool, context: object) -> bool:
    verdict: object = tool.enabled is None or tool.enabled(context)
    if inspect.iscoroutine(verdict):  # which would always count as true
        verdict.close()
        raise ConfigError(
            f"The enabled= of tool {tool.name!r} is async.",
            next_action="Make it a plain function, and put what it needs to know in the deps.",
        )
    return bool(verdict)


def can_pause(tool: Tool) -> bool:
    """Whether a call to it may end a turn as `"paused"`."""
    return tool.runs_on_client or tool.needs_approval is not False


def bind(
    tool: Tool, ctx: ToolContext[Any], arguments: dict[str, Any], text: str = ""
) -> Callable[[], Any]:
    """The call that `arguments`, decoded from `text`, ask for. Raises `ToolError` for the model."""
    return tool._binder.bind(tool.function, ctx, _read(tool, arguments, text))


def read_arguments(tool: Tool, arguments: dict[str, Any], text: str = "") -> dict[str, Any]:
    """The values that the function would get, defaults included. Raises as `bind` does."""
    return {**tool._binder.defaults, **_read(tool, arguments, text)}


def _read(tool: Tool, arguments: dict[str, Any], text: str) -> dict[str, Any]:
    try:
        return tool._binder.read(arguments, text)
    except MismatchError as error:
        raise ToolError(
            f"Invalid arguments for {tool.name}:\n{error}\nCorrect them and call it again.",
            code="invalid_arguments",
            details={"problem": str(error)},
        ) from None
