"""An agent: a model, its tools and its limits, as one frozen value."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from types import NoneType
from typing import TYPE_CHECKING, Any, Generic, Self, TypedDict, Unpack, overload

import attrs
import trio
from typing_extensions import TypeVar

from .._hosts.crossings import either_loop
from .._hosts.sync import run_sync
from .._tools.context import ToolContext
from .._tools.definition import as_tools, tool
from .._tools.output import OutputReader
from .._tools.tools import Tool, can_pause, spec_of
from .._values.errors import AgentloopError, ConfigError, ToolError
from .._values.limits import Limits
from .._values.log import logger
from .._values.messages import Message, Prompt
from .._values.pausing import Answer
from .._values.progress import TurnStart
from .._values.results import OutputT, TurnResult
from ..models._protocol import Model
from ..models._providers import resolve_model
from .building import build_turn
from .driver import Driver
from .family import current_parent
from .hooks import Hook, as_hooks, methods_of, takes_arguments
from .plan import Plan
from .sync_turn import SyncTurn, open_turn_sync
from .turn import Turn, open_turn

if TYPE_CHECKING:
    from typing_extensions import TypeForm

DepsT = TypeVar("DepsT", default=None)
T = TypeVar("T")


class TurnOptions(TypedDict, total=False):
    """A turn's keywords other than `deps`, for the overloads that say whether it is required."""

    history: Iterable[Message]
    answers: Mapping[str, Answer] | None
    turn_id: str | None


class _Changes(TypedDict, Generic[T], total=False):
    model: Model | str
    tools: Sequence[Tool | Callable[..., Any]]
    instructions: str | Callable[[T], str | Awaitable[str]]
    limits: Limits
    hooks: Sequence[Hook]


@attrs.frozen(init=False, eq=False)
class Agent(Generic[DepsT, OutputT]):
    """A model with tools. Frozen: build it once and share it among any number of turns.

    Args:
        model: A `Model`, or `"provider:name"`.
        tools: Plain functions, or what `tool` makes of them.
        instructions: The system prompt, or a function of the deps that gives it, called once for
            each turn. Never stored in history.
        deps_type: The type of the `deps=` that each turn must be given.
        output: The type of the answer. Any but `str` is read as JSON from the final reply.
        limits: The caps on each turn.
        hooks: Objects with `around_model` or `around_tool`. The first is outermost.
    """

    model: Model
    tools: tuple[Tool, ...]
    instructions: str | Callable[[DepsT], str | Awaitable[str]]
    deps_type: type[DepsT]
    output: "TypeForm[OutputT]"
    limits: Limits = attrs.field(repr=False)
    hooks: tuple[Hook, ...] = attrs.field(repr=False)
    _plan: Plan = attrs.field(init=False, repr=False)

    def __init__(
        self,
        model: Model | str,
        *,
        tools: Sequence[Tool | Callable[..., Any]] = (),
        instructions: str | Callable[[DepsT], str | Awaitable[str]] = "",
        deps_type: type[DepsT] = NoneType,  # type: ignore[assignment]
        output: "TypeForm[OutputT]" = str,  # type: ignore[assignment]
        limits: Limits = Limits(),  # noqa: B008
        hooks: Sequence[Hook] = (),
    ) -> None:
        if not (isinstance(instructions, str) or takes_arguments(instructions, 1)):
            raise _wrong_type(
                "instructions", instructions, "a str, or a function that takes the deps"
            )
        if not isinstance(limits, Limits):
            raise _wrong_type("limits", limits, "Limits(...)")
        reader = _reader_for(output)
        self.__attrs_init__(
            resolve_model(model),
            as_tools(tools),
            instructions,
            deps_type,
            reader.annotation if reader else output,
            limits,
            as_hooks(hooks),
        )
        needs_deps = isinstance(deps_type, type) and deps_type not in (NoneType, object, Any)
        plan = Plan(
            model=self.model,
            limits=limits,
            required_deps=deps_type if needs_deps else None,
            instructions=instructions,
            tools={each.name: each for each in self.tools},
            specs=tuple(spec_of(each) for each in self.tools),
            output=reader,
            model_hooks=methods_of(self.hooks, "around_model"),
            tool_hooks=methods_of(self.hooks, "around_tool"),
            watchers=methods_of(self.hooks, "_turn_started"),
        )
        object.__setattr__(self, "_plan", plan)

    @overload
    def replace(self, **changes: Unpack[_Changes[DepsT]]) -> Self: ...

    @overload
    def replace(
        self, *, output: "TypeForm[T]", **changes: Unpack[_Changes[DepsT]]
    ) -> "Agent[DepsT, T]": ...

    @overload
    def replace(
        self, *, deps_type: type[T], output: Any = ..., **changes: Unpack[_Changes[T]]
    ) -> "Agent[T, Any]": ...

    def replace(self, **changes: Any) -> "Agent[Any, Any]":
        """A copy with these arguments changed. Cheap: no schema is built again."""
        names = [*_Changes.__annotations__, "deps_type", "output"]
        if unknown := changes.keys() - names:
            raise TypeError(f"An Agent has no {min(unknown)!r}. Use one of {', '.join(names)}.")
        return attrs.evolve(self, **{"output": self._plan.output or str, **changes})

    def as_tool(self, *, name: str, description: str) -> Tool:
        """This agent as a tool that takes a `prompt` and runs a turn of its own.

        That turn gets the caller's deps, draws on its budget and stops with it. Its events arrive
        in `SubagentEvent`. Its output is the result; if it fails, the result is an error.
        """
        if pausing := [each.name for each in self.tools if can_pause(each)]:
            raise ConfigError(
                f"A sub-agent cannot pause, but its tool {pausing[0]!r} can.",
                next_action="Give that tool to the top agent, or ask approval for the whole "
                "sub-agent: tool(agent.as_tool(...), needs_approval=True).",
            )

        async def delegate(ctx: ToolContext, prompt: str) -> object:
            try:
                result = await self.run(prompt, deps=ctx.deps)
            except AgentloopError as error:
                await trio.lowlevel.checkpoint_if_cancelled()  # it may have failed this turn too
                logger.warning("Sub-agent %r failed: %s", name, error)
                # Only the code: the message may name a server, and results reach clients.
                raise ToolError(f"The sub-agent failed with {error.code}.") from None
            if result.finish_reason in ("length", "refusal"):
                flaw = "was cut off" if result.finish_reason == "length" else "is a refusal"
                raise ToolError(f"The sub-agent's answer {flaw}:\n{result.text}")
            reader = self._plan.output
            return reader.with_tags(result.output) if reader else result.output

        return tool(delegate, name=name, description=description)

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
        answers: Mapping[str, Answer] | None = None,
        turn_id: str | None = None,
    ) -> AbstractAsyncContextManager[Turn[OutputT], Any]:
        """Run one turn beside an `async with` block, which gets the `Turn`.

        Leaving the block early stops the turn, and the block ends only once all of the turn's
        work has. A failed turn raises its error as the block exits.

        Args:
            prompt: A string or a sequence of parts; `None` goes on from `history` as it stands.
            history: An earlier turn's `result.messages`.
            deps: What tools get as `ctx.deps`.
            answers: For a paused history, an `Approve`, `Deny` or `Provide` by call id.
            turn_id: Names the turn in its events. Random by default.
        """
        start = TurnStart(id=turn_id, history=history, prompt=prompt, answers=answers)

        async def prepare() -> Driver:
            return build_turn(self._plan, start, deps, current_parent())

        return open_turn(prepare)

    @overload
    async def run(
        self: "Agent[None, OutputT]", prompt: Prompt | None, **options: Unpack[TurnOptions]
    ) -> TurnResult[OutputT]: ...

    @overload
    async def run(
        self, prompt: Prompt | None, *, deps: DepsT, **options: Unpack[TurnOptions]
    ) -> TurnResult[OutputT]: ...

    @either_loop
    async def run(
        self,
        prompt: Prompt | None,
        *,
        history: Iterable[Message] = (),
        deps: Any = None,
        answers: Mapping[str, Answer] | None = None,
        turn_id: str | None = None,
    ) -> TurnResult[OutputT]:
        """`open_turn` without the events. A failed turn raises its error."""
        try:
            async with self.open_turn(
                prompt, history=history, deps=deps, answers=answers, turn_id=turn_id
            ) as turn:
                return await turn.wait()
        finally:
            turn = None  # type: ignore[assignment]  # or it forms a cycle with its error

    @overload
    def run_sync(
        self: "Agent[None, OutputT]", prompt: Prompt | None, **options: Unpack[TurnOptions]
    ) -> TurnResult[OutputT]: ...

    @overload
    def run_sync(
        self, prompt: Prompt | None, *, deps: DepsT, **options: Unpack[TurnOptions]
    ) -> TurnResult[OutputT]: ...

    def run_sync(
        self,
        prompt: Prompt | None,
        *,
        history: Iterable[Message] = (),
        deps: Any = None,
        answers: Mapping[str, Answer] | None = None,
        turn_id: str | None = None,
    ) -> TurnResult[OutputT]:
        """`run` for code with no event loop. Ctrl-C stops the turn and waits for it."""
        return run_sync(
            lambda: self.run(prompt, history=history, deps=deps, answers=answers, turn_id=turn_id)
        )

    @overload
    def open_turn_sync(
        self: "Agent[None, OutputT]", prompt: Prompt | None, **options: Unpack[TurnOptions]
    ) -> AbstractContextManager[SyncTurn[OutputT], None]: ...

    @overload
    def open_turn_sync(
        self, prompt: Prompt | None, *, deps: DepsT, **options: Unpack[TurnOptions]
    ) -> AbstractContextManager[SyncTurn[OutputT], None]: ...

    def open_turn_sync(
        self,
        prompt: Prompt | None,
        *,
        history: Iterable[Message] = (),
        deps: Any = None,
        answers: Mapping[str, Answer] | None = None,
        turn_id: str | None = None,
    ) -> AbstractContextManager[SyncTurn[OutputT], Any]:
        """`open_turn` for code with no event loop, in a plain `with` block."""
        return open_turn_sync(
            self.open_turn(prompt, history=history, deps=deps, answers=answers, turn_id=turn_id)
        )


def plan_of(agent: Agent[Any, Any]) -> Plan:
    return agent._plan  # noqa: SLF001


def _reader_for(output: Any) -> OutputReader | None:
    if output is str:
        return None
    if output is None or output is NoneType:
        raise ConfigError("output=None names no answer.", next_action="Leave output= out for text.")
    return output if isinstance(output, OutputReader) else OutputReader(output)  # from `replace`


def _wrong_type(setting: str, value: object, wanted: str) -> ConfigError:
    return ConfigError(
        f"{setting}= cannot be this {type(value).__name__}.",
        next_action=f"Pass {wanted} as {setting}=.",
    )
