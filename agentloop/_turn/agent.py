"""An agent: a model, its tools and its limits, as one frozen value."""

import contextlib
import inspect
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from types import NoneType
from typing import Any, Generic, Self, TypedDict, Unpack, overload

import attrs
from typing_extensions import TypeVar

from .._tools.definition import Tool, as_tools
from .._values.errors import ConfigError
from .._values.limits import Limits
from .._values.messages import Message, Prompt
from .._values.results import OutputT, TurnResult
from ..models._protocol import Model
from ..models._providers import resolve_model
from .driver import Driver
from .loop import Plan
from .state import TurnState
from .transcript import Transcript
from .turn import Turn, require_trio, run_in_block

DepsT = TypeVar("DepsT", default=None)


class TurnOptions(TypedDict, total=False):
    """A turn's keywords other than `deps`, for the overloads that say whether it is required."""

    history: Iterable[Message]
    turn_id: str | None


@attrs.frozen(init=False, eq=False)
class Agent(Generic[DepsT, OutputT]):
    """A model with tools. Frozen: build it once and share it among any number of turns.

    Args:
        model: A `Model`, or `"provider:name"`.
        tools: Plain functions, or what `tool` makes of them.
        instructions: The system prompt, or a function of the deps that gives it, called once for
            each turn. Never stored in history.
        deps_type: The type of the `deps=` that each turn must be given.
        limits: The caps on each turn.
    """

    model: Model
    tools: tuple[Tool, ...]
    instructions: str | Callable[[DepsT], str | Awaitable[str]]
    deps_type: type[DepsT]
    limits: Limits = attrs.field(repr=False)
    _plan: Plan = attrs.field(init=False, repr=False)

    def __init__(
        self,
        model: Model | str,
        *,
        tools: Sequence[Tool | Callable[..., Any]] = (),
        instructions: str | Callable[[DepsT], str | Awaitable[str]] = "",
        deps_type: type[DepsT] = NoneType,  # type: ignore[assignment]
        limits: Limits = Limits(),  # noqa: B008
    ) -> None:
        if not (isinstance(instructions, str) or _takes_one_argument(instructions)):
            raise _wrong_type(
                "instructions", instructions, "a str, or a function that takes the deps"
            )
        if not isinstance(limits, Limits):
            raise _wrong_type("limits", limits, "Limits(...)")
        self.__attrs_init__(resolve_model(model), as_tools(tools), instructions, deps_type, limits)
        plan = Plan(
            model=self.model,
            instructions=instructions,
            tools={tool.name: tool for tool in self.tools},
            specs=tuple(tool.spec for tool in self.tools),
        )
        object.__setattr__(self, "_plan", plan)

    def replace(self, **changes: Any) -> Self:
        """A copy with these arguments changed. Cheap: no schema is built again."""
        return attrs.evolve(self, **changes)

    @overload
    def open_turn(
        self: "Agent[None, OutputT]", prompt: Prompt | None, **options: Unpack[TurnOptions]
    ) -> AbstractAsyncContextManager[Turn[OutputT], None]: ...

    @overload
    def open_turn(
        self, prompt: Prompt | None, *, deps: DepsT, **options: Unpack[TurnOptions]
    ) -> AbstractAsyncContextManager[Turn[OutputT], None]: ...

    def open_turn(
        self,
        prompt: Prompt | None,
        *,
        history: Iterable[Message] = (),
        deps: Any = None,
        turn_id: str | None = None,
    ) -> AbstractAsyncContextManager[Turn[OutputT], Any]:
        """Run one turn beside an `async with` block, which gets the `Turn`.

        Leaving the block early stops the turn, and the block ends only once all of the turn's
        work has. A failed turn raises its error as the block exits.

        Args:
            prompt: A string or a sequence of parts; `None` goes on from `history` as it stands.
            history: An earlier turn's `result.messages`.
            deps: What tools get as `ctx.deps`.
            turn_id: Names the turn in its events. Random by default.
        """
        return self._open(prompt, history=history, deps=deps, turn_id=turn_id)

    @contextlib.asynccontextmanager
    async def _open(self, prompt: Prompt | None, **options: Any) -> AsyncIterator[Turn[OutputT]]:
        async with run_in_block(self._prepare(prompt, **options)) as turn:
            yield turn

    @overload
    async def run(
        self: "Agent[None, OutputT]", prompt: Prompt | None, **options: Unpack[TurnOptions]
    ) -> TurnResult[OutputT]: ...

    @overload
    async def run(
        self, prompt: Prompt | None, *, deps: DepsT, **options: Unpack[TurnOptions]
    ) -> TurnResult[OutputT]: ...

    async def run(
        self,
        prompt: Prompt | None,
        *,
        history: Iterable[Message] = (),
        deps: Any = None,
        turn_id: str | None = None,
    ) -> TurnResult[OutputT]:
        """`open_turn` without the events. A failed turn raises its error."""
        async with self.open_turn(prompt, history=history, deps=deps, turn_id=turn_id) as turn:
            return await turn.wait()

    def _prepare(
        self, prompt: Prompt | None, *, history: Iterable[Message], deps: Any, turn_id: str | None
    ) -> Driver:
        """Check a turn's arguments and build it, without starting anything."""
        require_trio()
        if deps is None and isinstance(self.deps_type, type) and not _allows_none(self.deps_type):
            raise ConfigError(
                f"This agent has deps_type={self.deps_type.__name__}, but the turn has no deps.",
                next_action="Pass deps=... to open_turn or run.",
            )
        if turn_id is not None and not (isinstance(turn_id, str) and turn_id):
            raise _wrong_type("turn_id", turn_id, "a str that is not empty")
        key_prefix = os.urandom(12).hex()
        state = TurnState(
            id=turn_id or f"turn_{os.urandom(12).hex()}",
            key_prefix=key_prefix,
            deps=deps,
            limits=self.limits,
            transcript=Transcript(history, prompt, key_prefix),
        )
        return Driver(self._plan, state)


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # a builtin, whose signature is unknown
        pass
    return True


def _allows_none(deps_type: type) -> bool:
    return deps_type in (NoneType, object, Any)


def _wrong_type(setting: str, value: object, wanted: str) -> ConfigError:
    return ConfigError(
        f"{setting}= cannot be this {type(value).__name__}.",
        next_action=f"Pass {wanted} as {setting}=.",
    )
