"""Read-only calls that start while their reply still streams.

Nothing of such a call shows until its step adopts it, so only the time differs.
"""

import contextvars
import functools
from collections import deque
from typing import Any

import attrs
import trio

from .._tools.tools import Tool, spec_of
from .._values.events import Event, SubagentEvent
from .._values.messages import ToolCall, parse_arguments
from .._wire.reply import Draft, ReplyBuffer
from .executing import Execution, outlast
from .outbox import Outbox
from .state import TurnState
from .step import Step

_MAX_HELD_EVENTS = 1024
_MAX_PARSES = 32  # of one call's unfinished arguments, which would otherwise cost their square


def may_start_early(tool: Tool) -> bool:
    is_plain = tool.needs_approval is False and tool.background_after is None
    return tool.read_only and is_plain and not (tool.sequential or tool.runs_on_client)


def _takes_nothing(tool: Tool) -> bool:
    """Then no arguments need be waited for. Most formats send none, and do not say so."""
    schema = spec_of(tool).schema
    return not (schema.get("properties", True) or schema.get("additionalProperties"))


class _HeldEvents:
    """Stands in for the outbox, and keeps what an early call sends until `release`."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._held: deque[Event] | None = deque()
        self._is_dropping = False
        self._room = trio.lowlevel.ParkingLot()

    def blocker(self) -> trio.lowlevel.ParkingLot | None:
        if self._held is None:
            return self._outbox.blocker()
        return self._room if self.is_full and not self._is_dropping else None

    @property
    def is_full(self) -> bool:
        return len(self._held or ()) >= _MAX_HELD_EVENTS

    def offer(self, event: Event) -> bool:
        if self._held is None:
            return self._outbox.offer(event)
        if has_room := self.blocker() is None:
            self.put(event)
        return has_room

    def offer_or_drop(self, event: Event) -> bool:
        return self._outbox.offer_or_drop(event) if self._held is None else self.offer(event)

    def put(self, event: Event) -> None:
        if self._held is None:
            self._outbox.put(event)
        elif not self._is_dropping:
            self._held.append(event)

    async def wait_for_room(self) -> None:
        while (lot := self.blocker()) is not None:
            await lot.park()

    def wake_senders(self) -> None:
        self._room.unpark_all()
        self._outbox.wake_senders()

    def drop(self) -> None:
        self._is_dropping = True
        self._room.unpark_all()

    async def release(self) -> None:
        assert self._held is not None
        try:
            while self._held:
                await self._outbox.wait_for_room()
                await trio.lowlevel.checkpoint_if_cancelled()  # or `send` would drop an ending
                await self._outbox.send(self._held[0])
                self._held.popleft()
        finally:
            # After a stop. A reader that saw a sub-agent start must see it end.
            for event in self._held:
                (self._outbox.put if isinstance(event, SubagentEvent) else self._outbox.offer)(
                    event
                )
            self._held = None
            self._room.unpark_all()


class EarlyCall:
    def __init__(self, step: Step, state: TurnState, call: ToolCall) -> None:
        self._events = _HeldEvents(state.outbox)
        outbox: Any = self._events
        self.execution = Execution(step, attrs.evolve(state, outbox=outbox), call, is_early=True)
        self.scope = trio.CancelScope()
        self.ended = trio.Event()

    @property
    def failed_while_held_up(self) -> bool:
        """Its timeout may have struck only because its events had to wait for the reply."""
        return self._events.is_full and self.execution.result.status == "error"

    def forget(self) -> None:
        self.scope.cancel()
        self._events.drop()
        self.execution.catch_up(is_forgotten=True)

    async def join(self) -> None:
        """Go on as if the call had begun just now."""
        try:
            await self._events.release()
        finally:
            await outlast(self.ended)
            self.execution.catch_up()


class EarlyCalls:
    """One step's."""

    def __init__(self, step: Step, state: TurnState, nursery: trio.Nursery) -> None:
        self._step = step
        self._state = state
        self._nursery = nursery
        self._variables = contextvars.copy_context()  # the turn's, and not a model hook's
        self._calls: dict[str, EarlyCall] = {}
        self._running = 0
        self._reply: ReplyBuffer | None = None
        self._key_prefix = ""
        self._next = self._parses = 0

    def watch(self, reply: ReplyBuffer | None, key_prefix: str = "") -> None:
        """Forget the calls of the reply before, which is void."""
        self._reply, self._key_prefix, self._next, self._parses = reply, key_prefix, 0, 0
        while self._calls:
            self._calls.popitem()[1].forget()

    def look(self) -> None:
        """Start each call that has become whole, in order, up to the first that must wait."""
        state = self._state
        while (reply := self._reply) is not None and self._next < len(reply.drafts):
            draft = reply.drafts[self._next]
            if draft.kind == "call":
                if (
                    self._running >= state.limits.max_tool_workers
                    or state.lifecycle.is_stopping
                    or not state.budget.has_calls_left(len(self._calls) + 1)
                ):
                    return
                is_over = draft.is_finished or reply.drafts[-1] is not draft
                if (text := self._whole_arguments(draft, is_over)) is None:
                    return
                tool = self._step.tools.get(draft.name)
                if tool is None or not may_start_early(tool):
                    self._reply = None
                    return
                if tool.limiter is not None and not tool.limiter.available_tokens:
                    self._parses += 1
                    return
                key = f"{self._key_prefix}-{self._next}"
                self._start(ToolCall(draft.call_id, draft.name, text, idempotency_key=key), tool)
            self._next, self._parses = self._next + 1, 0

    def _whole_arguments(self, draft: Draft, is_over: bool) -> str | None:
        if draft.is_blank:
            tool = self._step.tools.get(draft.name)
            return "{}" if draft.is_finished or (tool and _takes_nothing(tool)) else None
        if not draft.ends_an_object or self._parses >= _MAX_PARSES * (1 + is_over):
            return None
        if parse_arguments(text := draft.text) is None:
            self._parses += 1
            return None
        return text

    def _start(self, call: ToolCall, tool: Tool) -> None:
        early = self._calls[call.id] = EarlyCall(self._step, self._state, call)
        if tool.limiter is not None:
            tool.limiter.acquire_on_behalf_of_nowait(early.scope)
        self._running += 1
        start_soon = functools.partial(self._nursery.start_soon, name=f"tool:{call.name}")
        self._variables.run(start_soon, self._work, early, tool)

    @trio.lowlevel.enable_ki_protection
    async def _work(self, early: EarlyCall, tool: Tool) -> None:
        try:
            with early.scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                await early.execution.run()
        finally:
            if tool.limiter is not None:
                tool.limiter.release_on_behalf_of(early.scope)
            self._running -= 1
            if early.scope.cancel_called:
                early.forget()  # what it raised meanwhile, too
            early.ended.set()
        self.look()

    def keep_only(self, calls: tuple[ToolCall, ...]) -> None:
        """The reply is whole, with these calls."""
        self._reply = None
        for early, call in zip(self._calls.values(), (*calls, None), strict=False):
            if call is None or _identity(call) != _identity(early.execution.call):
                self._forget_from(early)
                return

    def _forget_from(self, first: EarlyCall) -> None:
        """None may stay ahead of a call that now starts late."""
        while not first.scope.cancel_called:
            self._calls.popitem()[1].forget()

    def get(self, call: ToolCall) -> EarlyCall | None:
        if (early := self._calls.get(call.id)) and early.failed_while_held_up:
            self._forget_from(early)
        return self._calls.get(call.id)

    def adopt(self, call: ToolCall) -> None:
        del self._calls[call.id]


def _identity(call: ToolCall) -> tuple[str, ...]:
    return call.id, call.name, call.arguments_json.rstrip(), call.idempotency_key
