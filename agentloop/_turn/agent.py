"""An agent: a model, its tools and its limits, as one frozen value."""

import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from types import NoneType
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypedDict, Unpack, overload

import attrs
from typing_extensions import TypeVar

from .._hosts.crossings import either_loop
from .._hosts.sync import run_sync
from .._tools.context import ToolContext
from .._tools.output import OutputReader
from .._tools.tools import Tool
from .._tools.toolsets import Catalog, Toolset
from .._values.checks import require, takes_arguments
from .._values.errors import ConfigError
from .._values.limits import Limits
from .._values.messages import Message, Prompt
from .._values.pausing import Answer, PendingCall
from .._values.progress import TurnStart
from .._values.results import OutputT, TurnResult
from ..models._protocol import Model
from ..models._providers import resolve_model
from .delegating import Delegate
from .driver import Driver, build_turn
from .family import current_parent
from .handoffs import LazyTeam, Team, require_name
from .hooks import Hook, check_hooks
from .plan import Plan
from .state import ModelContext
from .swapping import Swap
from .turn import SyncTurn, Turn, open_turn, open_turn_sync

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
    tools: Sequence[Tool | Callable[..., Any] | Toolset] | Toolset
    instructions: str | Callable[[T], str | Awaitable[str]]
    limits: Limits
    hooks: Sequence[Hook]
    name: str | None
    description: str
    handoffs: "Sequence[Agent[Any, Any]] | Callable[[], Sequence[Agent[Any, Any]]]"
    validate: Callable[[ModelContext[Any], Any], object] | None
    on_tool_error: Literal["tell", "raise"]
    ask: Callable[[ToolContext[Any], PendingCall], Awaitable[Answer | None] | Answer | None] | None


@attrs.frozen(init=False, eq=False)
class Agent(Generic[DepsT, OutputT]):
    """A model with tools. Frozen: build it once and share it among any number of turns.

    Args:
        model: A `Model`, or `"provider:name"`.
        tools: Plain functions, what `tool` makes of them, and toolsets.
        instructions: The system prompt, or a function of the deps that gives it, called once for
            each turn. Never stored in history.
        deps_type: The type of the `deps=` that each turn must be given.
        output: The type of the answer. Any but `str` is read as JSON from the final reply.
        limits: The caps on each turn.
        hooks: Guards, and objects with `around_` methods. The first is outermost.
        name: What handoffs, `as_tool` and `result.agent` call it.
        description: Tells another agent's model when to hand off to it, or to call it.
        handoffs: Named agents that it may hand the conversation to, or, for cycles, a function
            that gives them. It is called once, before the first turn.
        validate: A sync or async function of `(ctx, output)`. If it raises `OutputError(reason)`,
            the model is told the reason and answers again.
        on_tool_error: With `"raise"`, a tool's unexpected exception fails the turn.
        ask: A sync or async function of `(ctx, pending)`, for each call that would pause the turn,
            a sub-agent's too. An `Answer` settles the call in this turn, and `None` pauses.
    """

    model: Model
    tools: tuple[Tool | Toolset, ...]
    instructions: str | Callable[[DepsT], str | Awaitable[str]]
    deps_type: type[DepsT]
    output: "TypeForm[OutputT]"
    limits: Limits = attrs.field(repr=False)
    hooks: tuple[Hook, ...] = attrs.field(repr=False)
    name: str | None
    description: str = attrs.field(repr=False)
    handoffs: "Sequence[Agent[Any, Any]] | Callable[[], Sequence[Agent[Any, Any]]]" = attrs.field(
        repr=False
    )
    validate: Callable[[ModelContext[DepsT], Any], object] | None = attrs.field(repr=False)
    on_tool_error: Literal["tell", "raise"] = attrs.field(repr=False)
    ask: (
        Callable[[ToolContext[DepsT], PendingCall], Awaitable[Answer | None] | Answer | None] | None
    ) = attrs.field(repr=False)
    _plan: Plan = attrs.field(init=False, repr=False)
    _get_team: LazyTeam = attrs.field(init=False, repr=False)

    def __init__(
        self,
        model: Model | str,
        *,
        tools: Sequence[Tool | Callable[..., Any] | Toolset] | Toolset = (),
        instructions: str | Callable[[DepsT], str | Awaitable[str]] = "",
        deps_type: type[DepsT] = NoneType,  # type: ignore[assignment]
        output: "TypeForm[OutputT]" = str,  # type: ignore[assignment]
        limits: Limits = Limits(),  # noqa: B008
        hooks: Sequence[Hook] = (),
        name: str | None = None,
        description: str = "",
        handoffs: "Sequence[Agent[Any, Any]] | Callable[[], Sequence[Agent[Any, Any]]]" = (),
        validate: Callable[[ModelContext[DepsT], OutputT], object] | None = None,
        on_tool_error: Literal["tell", "raise"] = "tell",
        ask: Callable[[ToolContext[DepsT], PendingCall], Awaitable[Answer | None] | Answer | None]
        | None = None,
    ) -> None:
        is_usable = isinstance(instructions, str) or takes_arguments(instructions, 1)
        require(is_usable, "instructions", instructions, "a str, or a function that takes the deps")
        require(isinstance(limits, Limits), "limits", limits, "Limits(...)")
        require_name(name)
        require(isinstance(description, str), "description", description, "a str")
        if not callable(handoffs):
            _plans_of(handoffs)
        is_usable = validate is None or takes_arguments(validate, 2)
        require(is_usable, "validate", validate, "a function of (ctx, output)")
        require(
            on_tool_error in ("tell", "raise"), "on_tool_error", on_tool_error, '"tell" or "raise"'
        )
        require(ask is None or takes_arguments(ask, 2), "ask", ask, "a function of (ctx, pending)")
        catalog = tools if isinstance(tools, Catalog) else Catalog(tools)  # from `replace`
        check_hooks(hooks, catalog.toolsets)
        reader = _reader_for(output)
        self.__attrs_init__(
            resolve_model(model),
            catalog.entries,
            instructions,
            deps_type,
            reader.annotation if reader else output,
            limits,
            tuple(hooks),
            name,
            description,
            handoffs if callable(handoffs) else tuple(handoffs),
            validate,
            on_tool_error,
            ask,
        )
        needs_deps = isinstance(deps_type, type) and deps_type not in (NoneType, object, Any)
        plan = Plan(
            name=name,
            description=description,
            model=self.model,
            limits=limits,
            required_deps=deps_type if needs_deps else None,
            instructions=instructions,
            catalog=catalog,
            listing=catalog.read(),
            output=reader,
            validate=validate,
            asks=() if ask is None else (ask,),
            raises_tool_errors=on_tool_error == "raise",
            hooks=self.hooks,
            list_targets=functools.partial(_plans_of, self.handoffs) if self.handoffs else None,
        )
        object.__setattr__(self, "_plan", plan)
        # Not before the first turn, since a function in handoffs= may name a later agent.
        object.__setattr__(self, "_get_team", LazyTeam(plan))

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
        """A copy with these arguments changed. Cheap: no schema is built again.

        The agents that it can reach keep their own settings, and models: see `replace_models`.
        """
        names = [*_Changes.__annotations__, "deps_type", "output"]
        if unknown := changes.keys() - names:
            raise TypeError(f"An Agent has no {min(unknown)!r}. Use one of {', '.join(names)}.")
        changes["tools"] = Catalog(changes.get("tools", self.tools), self._plan.catalog)
        return attrs.evolve(self, **{"output": self._plan.output or str, **changes})

    def replace_models(self, model: Model | str | Callable[[Any], Model | str]) -> Self:
        """A copy in which every agent that it can reach has this model.

        That takes in handoffs, sub-agents, those in toolsets and `CodeMode`, and the summariser of
        `CompactHistory`; but no agent inside a function or hook of your own.

        Args:
            model: Or a function, which is given each model, and each member of a `Fallback`, and
                returns its replacement. It is called now, and later for agents that appear later.
        """
        return Swap(model).start(self)

    def _with_models(self, swap: Swap) -> Self:
        return self.replace(
            model=swap.model(self.model),
            tools=[*map(swap, self.tools)],
            hooks=[*map(swap, self.hooks)],
            handoffs=swap.handoffs(self.name, self.handoffs),
        )

    def as_tool(self, *, name: str | None = None, description: str | None = None) -> Tool:
        """This agent as a tool that takes a `prompt` and runs a turn of its own.

        That turn gets the caller's deps, draws on its budget, and stops and pauses with it. Its
        events arrive in `SubagentEvent`. Its output is the result; if it fails, the result is an
        error. `name` and `description` default to the agent's.
        """
        if (name := self.name if name is None else name) is None:
            raise ConfigError(
                "This agent has no name for its tool.",
                next_action="Pass name= to it or to as_tool.",
            )
        about = self.description if description is None else description
        return Delegate(lambda: self, team_of, name).as_tool(about)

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
            return build_turn(self._get_team(), start, deps, current_parent())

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
        """Run one turn to its end and return its result. A failed turn raises its error.

        It takes the arguments of `open_turn`, which also gives the events.
        """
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
        """Run one turn as `run` does, with no event loop. Ctrl-C stops it and waits for it."""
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
        """Run one turn beside a plain `with` block, as `open_turn` does, with no event loop."""
        return open_turn_sync(
            self.open_turn(prompt, history=history, deps=deps, answers=answers, turn_id=turn_id)
        )


def team_of(agent: Agent[Any, Any]) -> Team:
    return agent._get_team()  # noqa: SLF001


def _plans_of(handoffs: Any) -> list[Plan]:
    agents = handoffs() if callable(handoffs) else handoffs
    is_list = isinstance(agents, Sequence) and not isinstance(agents, str)
    require(is_list, "handoffs", agents, "a list of Agents, or a function that gives one")
    for each in agents:
        if not isinstance(each, Agent):
            raise ConfigError(
                f"handoffs= holds a {type(each).__name__}, not an Agent.",
                next_action="Pass a list of Agents. For one that is defined later, "
                "pass a function: handoffs=lambda: [agent].",
            )
    return [each._plan for each in agents]  # noqa: SLF001


def _reader_for(output: Any) -> OutputReader | None:
    if output is str:
        return None
    if output is None or output is NoneType:
        raise ConfigError("output=None names no answer.", next_action="Leave output= out for text.")
    return output if isinstance(output, OutputReader) else OutputReader(output)  # from `replace`


def with_last_ask(agent: Agent[Any, Any], ask: Callable[..., Any]) -> Agent[Any, Any]:
    """A copy that asks this after its own. A wrapper would hide that a sub-agent shares it."""
    copy = agent.replace()
    plan = attrs.evolve(copy._plan, asks=(*copy._plan.asks, ask))  # noqa: SLF001
    object.__setattr__(copy, "_plan", plan)
    object.__setattr__(copy, "_get_team", LazyTeam(plan))
    return copy
