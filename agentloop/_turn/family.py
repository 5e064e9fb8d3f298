"""Turns opened inside other turns: their events go up, and their spending is their ancestors'."""

import contextvars
from collections.abc import Iterator

import trio

from .._values.events import (
    Event,
    SubagentEvent,
    ToolFinished,
    ToolStarted,
    TurnFinished,
    TurnStarted,
)
from .._values.messages import Message
from .._values.pausing import PendingCall
from .state import TurnState


class Delegation:
    """What passes between a call and the sub-agent that `as_tool` runs for it.

    Attributes:
        history: The sub-agent's, while it is paused.
        pending: Its calls that wait for the caller, once it has paused in this call.
    """

    def __init__(self, subagent: object, history: tuple[Message, ...] | None) -> None:
        self.subagent = subagent
        self.history = history
        self.pending: tuple[PendingCall, ...] = ()

    def take_history(self) -> tuple[Message, ...] | None:
        """The paused history, given once. Otherwise a hook's retry would reuse its approvals."""
        history, self.history = self.history, None
        return history

    def pause(self, history: tuple[Message, ...], pending: tuple[PendingCall, ...]) -> None:
        self.history, self.pending = history, pending


class ParentLink:
    """A turn's link to the call, or the model hook, that it was opened in.

    Any task may inherit the link and outlive the call, so it is emptied when the call ends.
    Turns opened inside its `with` are children of `state`. Leaving does not reset the context
    variable, so enter it only in a task that ends with the call.
    """

    __slots__ = ("_started", "call_id", "delegation", "state", "token")

    def __init__(
        self, state: TurnState, call_id: str | None, delegation: Delegation | None = None
    ) -> None:
        self.delegation = delegation
        self.state: TurnState | None = state
        self.call_id = call_id
        self.token = trio.lowlevel.current_trio_token()
        self._started: dict[tuple[str, str | None], None] = {}  # smaller than a set when empty

    def __enter__(self) -> None:
        _parent.set(self)

    def __exit__(self, *_: object) -> None:
        self.state = self.delegation = None

    def lineage(self) -> Iterator[TurnState]:
        """The parent and its ancestors, while the call runs."""
        if self.state is not None:
            yield self.state
            yield from self.state.ancestors()

    def blocker(self) -> trio.lowlevel.ParkingLot | None:
        return None if self.state is None else self.state.outbox.blocker()

    def wake(self) -> None:
        if self.state is not None:
            self.state.outbox.wake_senders()

    def record(self, event: Event) -> None:
        if self.state is None or self.call_id is None:
            return
        outbox, wrapped = self.state.outbox, SubagentEvent(call_id=self.call_id, event=event)
        while isinstance(event, SubagentEvent):
            event = event.event
        # A consumer that saw a call or turn start must see it end, even if the outbox is full.
        # Only those ends are forced in, so that the outbox stays bounded.
        key = event.turn_id, getattr(event, "call_id", None)
        if isinstance(event, ToolFinished | TurnFinished) and key in self._started:
            del self._started[key]
            outbox.put(wrapped)
        elif outbox.offer_or_drop(wrapped) and isinstance(event, ToolStarted | TurnStarted):
            self._started[key] = None


_parent = contextvars.ContextVar[ParentLink | None]("agentloop.parent", default=None)


def current_parent() -> ParentLink | None:
    link = _parent.get()
    # A sync tool's thread inherits the link too. If it starts its own Trio run, turns
    # there cannot be children, since our outbox belongs to this run.
    if link is None or link.state is None or link.token is not trio.lowlevel.current_trio_token():
        return None
    return link


def fail_outermost(error: Exception) -> bool:
    """From a model or hook: if its turn is inside others, fail the outermost, and say so."""
    turns = list(link.lineage()) if (link := current_parent()) else []  # its own comes first
    if is_nested := len(turns) > 1:
        turns[-1].lifecycle.fail(error)
    return is_nested


def enclosing_calls() -> list[str]:
    """The ids of the tool calls that this task runs inside, the innermost first."""
    ids: dict[object, str] = {}
    task = trio.lowlevel.current_task()
    while (nursery := task.parent_nursery) is not None:
        task = nursery.parent_task
        if (link := task.context.copy().run(current_parent)) and link.call_id is not None:
            ids[link] = link.call_id
    return list(ids.values())
