"""The pieces of one turn, in one holder. Each piece is changed only through its own methods."""

import contextlib
import weakref
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Generic, Protocol

import attrs
import trio

from .._hosts.own_loop import OwnLoop
from .._http.connections import Pool
from .._tools.context import DepsT_co, TurnContext
from .._values.events import TurnFinished
from .._values.limits import Limits
from .._values.log import TurnIds
from .._values.messages import Message
from .._values.metadata import Metadata
from .._values.usage import Usage
from .._wire.history_cache import HistoryCache
from ..models._protocol import Model
from .budget import Budget
from .lifecycle import Lifecycle
from .outbox import Listener, Outbox
from .transcript import Transcript
from .waits import Waits


class Journal(Listener, Protocol):
    """Where a stored turn is recorded. The store bounds each of its waits."""

    def note(self) -> None:
        """Have a change that sends no event written soon."""

    async def commit(self) -> None:
        """Write all that has happened, or fail the turn."""

    async def finish(self, outcome: TurnFinished) -> Exception | None:
        """Write the rest, and the outcome. Returns the error if the store cannot say the same."""

    async def release(self) -> None:
        """Write the rest, and leave the turn unfinished for another owner."""


class TurnResources:
    """What the caller and the scheduler lend a turn.

    Attributes:
        has_deps: The caller gave some, whatever `around_turn` hooks put in their place.
        pool: Where connections come from and go back to, if a scheduler keeps any.
        own_loop: The loop that the caller's callbacks and deps belong to.
    """

    def __init__(self, deps: Any, pool: Pool | None) -> None:
        self.get_deps: Callable[[], Any] = lambda: deps
        self.has_deps = deps is not None
        self.pool = pool
        self.history_cache: HistoryCache | None = None  # lent, to last beyond the turn
        self.own_loop = OwnLoop()
        self.journal: Journal | None = None
        self.stop_call: Callable[[str], Awaitable[bool]] | None = None  # while it can have any
        self._changed: trio.Event | None = None

    def note_change(self) -> None:
        if self.journal is not None:
            self.journal.note()
        if self._changed is not None:
            self._changed.set()

    async def wait_for_change(self) -> None:
        """Such as a steer, a notice, a call's end or a stop after the step."""
        self._changed = trio.Event()
        await self._changed.wait()

    @contextlib.contextmanager
    def lending(self, deps: Any) -> Iterator[None]:
        before, self.get_deps = self.get_deps, lambda: deps
        try:
            yield
        finally:
            self.get_deps = before

    def stop_keeping_deps(self) -> None:
        try:
            self.get_deps = weakref.ref(self.get_deps())  # for a hook that has kept its context
        except TypeError:  # such as for a dict
            self.get_deps = lambda: None


@attrs.define(eq=False, repr=False)
class ActiveAgent:
    """The agent that has the current step, for tracing and children. Only the loop changes it.

    Attributes:
        checks_replies: One of its guards does, or an ancestor's.
    """

    model: Model
    plan: Any = None
    name: str | None = None
    guards: tuple[Any, ...] = ()
    asks: tuple[Any, ...] = ()
    checks_replies: bool = False


@attrs.frozen(kw_only=True, eq=False, repr=False)
class TurnState:
    """What the parts of one turn share. It never leaves this package.

    Attributes:
        outermost: The ids of the turn that all others run inside. `metadata` is that one's too.
        key_prefix: Starts its calls' idempotency keys. Random, since a caller may reuse an `id`.
        ancestors: Lists the turns that this one runs inside, the nearest first.
        is_in_tool: Its parent opened it in a call, and not in a model hook or a guard.
        delegated_by: The id of the parent's call, if `as_tool` runs it for that.
        tree: Like `scratch`, but shared with the turns that run under its calls.
    """

    id: str
    outermost: TurnIds
    metadata: Metadata
    key_prefix: str
    limits: Limits
    scratch: dict[Any, Any] = attrs.field(factory=dict)
    ancestors: Callable[[], Iterator["TurnState"]]
    is_in_tool: bool
    delegated_by: str | None
    tree: dict[Any, Any]
    active: ActiveAgent
    resources: TurnResources
    budget: Budget
    lifecycle: Lifecycle
    outbox: Outbox
    transcript: Transcript
    waits: Waits = attrs.field(factory=Waits)

    @property
    def agent(self) -> str | None:
        """A program's calls are those of the agent that wrote it."""
        parent = next(self.ancestors(), None) if self.active.plan.marks_results else None
        return parent.agent if parent else self.active.name

    @property
    def deps(self) -> Any:
        return self.resources.get_deps()

    @property
    def stop_reason(self) -> str | None:
        return self.lifecycle.reason

    def context(self) -> "ModelContext[Any]":
        return ModelContext(self, self.active.model)

    async def stop_call(self, call_id: str) -> bool:
        return self.resources.stop_call is not None and await self.resources.stop_call(call_id)


class ModelContext(TurnContext, Generic[DepsT_co]):
    """The turn and its model call, as hooks, guards, `enabled=` and `validate=` see them.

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
        self._turn: TurnState = state

    @property
    def deps(self) -> DepsT_co:
        """What the turn was given as `deps=`."""
        return self._turn.deps  # type: ignore[no-any-return]

    @property
    def step(self) -> int:
        """Which of the turn's model calls this is, from 1."""
        return self._turn.budget.steps

    @property
    def messages(self) -> tuple[Message, ...]:
        """The history so far."""
        return self._turn.transcript.so_far()

    @property
    def scratch(self) -> dict[Any, Any]:
        """A dict that lasts as long as the turn. Turns share a hook, so it keeps state here."""
        return self._turn.scratch


def state_of(ctx: ModelContext[Any]) -> TurnState:
    return ctx._turn  # noqa: SLF001


def active_agent(ctx: ModelContext[Any]) -> ActiveAgent:
    return state_of(ctx).active
