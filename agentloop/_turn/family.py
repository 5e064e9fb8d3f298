"""Turns opened inside other turns: their events go up, and their spending is their ancestors'."""

import contextvars
import functools
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import trio

from .._hosts.context import UNBOUNDED, call_bounds, loop_keeper
from .._hosts.trio_calls import tell_trio
from .._values.events import (
    Event,
    SubagentEvent,
    ToolFinished,
    ToolStarted,
    TurnFinished,
    TurnStarted,
)
from .._values.log import logged_turn, logger
from .._values.messages import Message
from .._values.pausing import PendingCall
from .lifecycle import Lifecycle
from .state import TurnState

_EVENTS_IN_TRANSIT = 32
_REAP_SECONDS = 30


class Delegation:
    """What passes between a call and the sub-agent that `as_tool` runs for it.

    Attributes:
        history: The sub-agent's, while it is paused.
        pending: Its calls that wait for the caller, once it has paused in this call.
    """

    def __init__(self, subagent: Callable[[], Any], history: tuple[Message, ...] | None) -> None:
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

    __slots__ = ("_started", "call_id", "delegation", "escorts", "nursery", "state", "token")

    def __init__(
        self, state: TurnState, call_id: str | None, delegation: Delegation | None = None
    ) -> None:
        self.delegation = delegation
        self.state: TurnState | None = state
        self.call_id = call_id
        self.token = trio.lowlevel.current_trio_token()
        self.nursery = trio.lowlevel.current_task().parent_nursery
        self.escorts: list[Escort] = []
        self._started: dict[tuple[str, str | None], None] = {}  # smaller than a set when empty

    def __enter__(self) -> "ParentLink":
        _parent.set(self)
        if call_bounds.get() is not UNBOUNDED:  # those of an outer turn's call
            call_bounds.set(UNBOUNDED)
        return self

    def __exit__(self, *_: object) -> None:
        self.state = self.delegation = self.nursery = None
        for escort in self.escorts.copy():
            escort.dismiss()

    async def reap(self) -> None:
        """As the call ends: stop its children on other threads, and pass on their last events."""
        with trio.CancelScope(shield=True):  # an escort bounds its own wait
            while escorts := self.escorts.copy():
                for escort in escorts:
                    escort.dismiss()
                await escorts[0].ended.wait()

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


class Escort:
    """Joins a child to a call whose task it is not under: one on another thread, or another loop.

    It is the child's listener. Its task, beside the call's, takes events up and a stop down.
    """

    def __init__(self, link: ParentLink) -> None:
        self.ended = trio.Event()
        self._link = link
        self._token = trio.lowlevel.current_trio_token()
        deadline, shield = call_bounds.get()
        self._scope = trio.CancelScope(deadline=deadline, shield=shield)
        self._events: deque[Event] = deque()
        self._is_finished = False
        self._room = trio.lowlevel.ParkingLot()  # of the child's run
        self._idle = trio.lowlevel.ParkingLot()  # of the parent's

    @classmethod
    def if_needed(cls, link: ParentLink | None) -> "Escort | None":
        if link is None:
            return None
        is_under_it = loop_keeper.get() and link.token is trio.lowlevel.current_trio_token()
        return None if is_under_it else cls(link)

    def start(self, child: Lifecycle) -> None:
        self._link.escorts.append(self)
        tell_trio(self._link.token, functools.partial(self._spawn, child))

    def blocker(self) -> trio.lowlevel.ParkingLot | None:
        is_full = len(self._events) >= _EVENTS_IN_TRANSIT and not self.ended.is_set()
        return self._room if is_full else None

    def wake(self) -> None:
        self._room.unpark_all()

    def record(self, event: Event) -> None:
        self._events.append(event)
        self._is_finished = isinstance(event, TurnFinished)
        tell_trio(self._link.token, self._idle.unpark)

    def dismiss(self) -> None:
        if not self._is_finished:
            self._scope.cancel()

    def _spawn(self, child: Lifecycle) -> None:
        if (nursery := self._link.nursery) is None:  # the call has just ended
            self._stop(child)
            self._end()
        else:
            contextvars.Context().run(nursery.start_soon, self._run, child)

    async def _run(self, child: Lifecycle) -> None:
        logged_turn.set(child.outermost)
        try:
            with self._scope:
                await self._relay(may_drop=self._link.call_id is None)
        finally:
            if not self.ended.is_set():
                self._stop(child)
                # Bounded, since the child's loop is its caller's, who may never run it again.
                with trio.move_on_after(_REAP_SECONDS, shield=True):
                    await self._relay(may_drop=True)
            if not self.ended.is_set():
                logger.warning("A turn on another thread has outlived the call that opened it.")
                self._end()

    async def _relay(self, *, may_drop: bool) -> None:
        while True:
            while self._events:
                while not may_drop and (lot := self._link.blocker()) is not None:
                    await lot.park()
                self._link.record(event := self._events.popleft())
                if isinstance(event, TurnFinished):
                    self._end()
                    return
            tell_trio(self._token, self.wake)
            await self._idle.park()

    def _stop(self, child: Lifecycle) -> None:
        tell_trio(self._token, functools.partial(child.orphan, child.cancellation_reason()))

    def _end(self) -> None:
        self._link.escorts.remove(self)
        self.ended.set()
        tell_trio(self._token, self.wake)


_parent = contextvars.ContextVar[ParentLink | None]("agentloop.parent", default=None)
if hasattr(os, "register_at_fork"):  # a forked worker has no thread that runs the parent
    os.register_at_fork(after_in_child=lambda: _parent.set(None))


def current_parent() -> ParentLink | None:
    link = _parent.get()
    return None if link is None or link.state is None else link


def fail_outermost(error: Exception) -> bool:
    """From a model or hook: if its turn is inside others, fail the outermost, and say so."""
    turns = list(link.lineage()) if (link := current_parent()) else []  # its own comes first
    if is_nested := len(turns) > 1:
        turns[-1].budget.fail(error)  # which any thread may call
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
