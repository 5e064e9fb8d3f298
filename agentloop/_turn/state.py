"""The pieces of one turn, in one holder. Each piece is changed only through its own methods."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import attrs

from .._hosts.home import Home
from .._http.pool import Pool
from .._values.events import TurnFinished
from .._values.limits import Limits
from .budget import Budget
from .lifecycle import Lifecycle
from .outbox import Outbox, Tap
from .transcript import Transcript


class Journal(Tap, Protocol):
    """Where a stored turn is recorded. The store bounds each of its waits."""

    def note(self) -> None:
        """Have a change that sends no event written soon."""

    async def commit(self) -> None:
        """Write all that has happened, or fail the turn."""

    async def finish(self, outcome: TurnFinished) -> Exception | None:
        """Write the rest, and the outcome. Returns the error if the store cannot say the same."""

    async def release(self) -> None:
        """Write the rest, and leave the turn unfinished for another owner."""


class Borrowed:
    """What the caller and the scheduler lend a turn. Only its `Driver` changes this.

    Attributes:
        pool: Where connections come from and go back to, if a scheduler keeps any.
        home: The loop that the caller's callbacks and deps belong to.
    """

    def __init__(self, deps: Any, pool: Pool | None) -> None:
        self.get_deps: Callable[[], Any] = lambda: deps
        self.pool = pool
        self.home = Home()
        self.journal: Journal | None = None

    def note_change(self) -> None:
        if self.journal is not None:
            self.journal.note()

    def stop_keeping_deps(self) -> None:
        try:
            self.get_deps = weakref.ref(self.get_deps())  # for a hook that has kept its context
        except TypeError:  # such as for a dict
            self.get_deps = lambda: None


@attrs.define
class ActiveAgent:
    """The agent that has the current step, for tracing and children. Only the loop changes it.

    Attributes:
        checks_replies: One of its guards does, or an ancestor's.
    """

    name: str | None = None
    guards: tuple[Any, ...] = ()
    checks_replies: bool = False


@attrs.frozen(kw_only=True, eq=False, repr=False)
class TurnState:
    """What the parts of one turn share. It never leaves this package.

    Attributes:
        key_prefix: Starts its calls' idempotency keys. Random, since a caller may reuse an `id`.
        ancestors: Lists the turns that this one runs inside, the nearest first.
        is_in_tool: Its parent opened it in a call, and not in a model hook or a guard.
    """

    id: str
    conversation_id: str | None
    key_prefix: str
    limits: Limits
    scratch: dict[Any, Any] = attrs.field(factory=dict)
    ancestors: Callable[[], Iterator["TurnState"]]
    is_in_tool: bool
    active: ActiveAgent = attrs.field(factory=ActiveAgent)
    borrowed: Borrowed
    budget: Budget
    lifecycle: Lifecycle
    outbox: Outbox
    transcript: Transcript

    @property
    def deps(self) -> Any:
        return self.borrowed.get_deps()

    @property
    def stop_reason(self) -> str | None:
        return self.lifecycle.reason
