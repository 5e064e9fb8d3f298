"""What a running tool knows of its turn."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, Protocol

import trio
from typing_extensions import TypeVar

from .._hosts.crossings import either_loop
from .._hosts.trio_calls import ask_trio
from .._values import json
from .._values.checks import require
from .._values.errors import AgentloopError, ToolError, too_large
from .._values.events import CustomEvent, Event
from .._values.limits import Limits
from .._values.log import TurnIds, logging_about
from .._values.messages import ToolCall
from .._values.metadata import Metadata

DepsT_co = TypeVar("DepsT_co", covariant=True, default=Any)


class EventSink(Protocol):
    def offer(self, event: Event) -> bool: ...

    async def wait_for_room(self) -> None: ...


class RunningTurn(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def outermost(self) -> TurnIds: ...

    @property
    def metadata(self) -> Metadata: ...

    @property
    def agent(self) -> str | None: ...

    @property
    def deps(self) -> Any: ...

    @property
    def limits(self) -> Limits: ...

    @property
    def stop_reason(self) -> str | None: ...

    @property
    def outbox(self) -> EventSink: ...

    def context(self) -> Any: ...

    async def stop_call(self, call_id: str) -> bool: ...


class TurnContext:
    """What tools and hooks alike are told."""

    __slots__ = ("_turn",)
    _turn: RunningTurn

    @property
    def turn_id(self) -> str:
        """The id of the turn."""
        return self._turn.id

    @property
    def conversation_id(self) -> str | None:
        """The stored conversation that the turn, or its parent, is in; `None` without a store."""
        return self._turn.outermost.conversation_id

    @property
    def agent(self) -> str | None:
        """The `name` of the agent that has the step. A call stays with the agent that made it."""
        return self._turn.agent

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The outermost turn's `metadata=`, read-only at every depth; `{}` if it has none."""
        return self._turn.metadata.value

    @property
    def stop_reason(self) -> str | None:
        """Why the turn is stopping, set before any `finally` runs; `None` if it is not."""
        return self._turn.stop_reason


class ToolContext(TurnContext, Generic[DepsT_co]):
    """A tool's access to its turn: deps, ids and `emit`. Annotate its first parameter with it."""

    __slots__ = ("__weakref__", "_call", "_deps", "_on_started", "_pin", "_returned", "_token")

    def __init__(self, turn: RunningTurn, call: ToolCall) -> None:
        self._turn = turn
        self._call = call
        self._deps: DepsT_co = turn.deps
        self._returned = False
        self._pin: str | None = None
        self._on_started: Callable[[object, bool], None] | None = None
        self._token = trio.lowlevel.current_trio_token()

    def __repr__(self) -> str:
        return f"<ToolContext of call {self.call_id!r} in turn {self.turn_id!r}>"

    @property
    def deps(self) -> DepsT_co:
        """What the turn was given as `deps=`."""
        return self._deps

    @property
    def call_id(self) -> str:
        """The id of this call, as in its events."""
        return self._call.id

    @property
    def idempotency_key(self) -> str:
        """Unique to this call, and the same after a resume. Pass it to APIs that take one."""
        return self._call.idempotency_key

    @either_loop
    async def emit(self, name: str, value: object = None) -> None:
        """Send a `CustomEvent` with a JSON snapshot of `value`.

        A full checkpoint. It waits while the consumer is behind, except once the turn is
        stopping: then, even under a shield, an event that does not fit is dropped and counted.

        Raises:
            TypeError: `value` cannot be encoded as JSON.
            PayloadTooLargeError: It passes `Limits.max_event_bytes`.
            AgentloopError: The tool has already returned.
        """
        await self._send(self._snapshot(name, value))

    def emit_from_thread(self, name: str, value: object = None) -> None:
        """Send a `CustomEvent` from a sync tool or a thread. Blocks while the consumer is behind.

        In the tool's own thread, a stop or timeout raises `trio.Cancelled` here: let it pass.
        """
        if trio.lowlevel.in_trio_run():
            raise AgentloopError(
                "emit_from_thread was called on Trio's thread.",
                code="wrong_thread",
                next_action="In an async tool, use `await ctx.emit(...)`.",
            )
        event = self._snapshot(name, value)
        try:
            trio.from_thread.check_cancelled()
        except RuntimeError:  # a thread that Trio did not start has no task to borrow
            trio.from_thread.run(self._send, event, trio_token=self._token)
        else:
            trio.from_thread.run(self._send, event)

    def pin(self, key: str) -> None:
        """If this call's result is `"ok"`, keep both in every request, however the history is cut.

        That lasts until another call pins the same `key`. Pins get a quarter of the budget.
        """
        require(isinstance(key, str) and key, "key", key, "a str that is not empty")
        self._require_running()
        self._pin = json.mend_surrogates(key)

    def started(self, value: object = None, *, daemon: bool = False) -> None:
        """Go on in the background from now on, and tell the model `value`. From any thread.

        Nothing waits for a `daemon`, which is cancelled when the turn ends.

        Raises:
            AgentloopError: The tool has no `background_after=`, or has returned.
            ToolError: It is a daemon, and `Limits.max_background_calls` are running already.
        """
        ask_trio(self._token, self._start, value, daemon)

    def _start(self, value: object, is_daemon: bool) -> None:
        self._require_running()
        if self._on_started is None:
            raise AgentloopError(
                f"The tool {self._call.name!r} cannot go on in the background.",
                code="not_background",
                next_action="Make it with tool(fn, background_after=math.inf).",
            )
        with logging_about(self._turn.outermost):
            self._on_started(value, is_daemon)

    def _snapshot(self, name: str, value: object) -> CustomEvent:
        self._require_running()
        if not isinstance(name, str):
            raise TypeError(
                f"An event's name is a str, not {type(name).__name__}: emit(name, value)."
            )
        encoded = json.dumps(value)
        size, max_bytes = len(encoded) + len(name), self._turn.limits.max_event_bytes
        if size > max_bytes:
            raise too_large(
                f"The event {name[:80]!r}",
                max_bytes=max_bytes,
                observed_bytes=size,
                next_action="Raise Limits(max_event_bytes=...) or emit less at a time.",
            )
        snapshot = json.loads(encoded)
        if size > 2 * json.MAX_KEPT_DEPTH and json.is_deeper_than(snapshot, json.MAX_KEPT_DEPTH):
            raise TypeError(f"The value is nested more than {json.MAX_KEPT_DEPTH} levels deep.")
        return CustomEvent(call_id=self._call.id, name=json.mend_surrogates(name), value=snapshot)

    async def _send(self, event: CustomEvent) -> None:
        await trio.lowlevel.checkpoint()
        outbox = self._turn.outbox
        # Checked after every wait: a task that outlives the tool must not follow ToolFinished.
        self._require_running()
        while not outbox.offer(event):
            await outbox.wait_for_room()
            self._require_running()

    def _require_running(self) -> None:
        if self._returned:
            raise AgentloopError(
                f"The tool {self._call.name!r} has returned, so it can no longer emit.",
                code="call_finished",
                next_action="Emit before returning, and keep the tool's tasks in its own nursery.",
            )


def forbid_events(context: ToolContext) -> None:
    """Make `emit` raise from now on, since the call is not running."""
    context._returned, context._on_started = True, None  # noqa: SLF001


def pin_of(context: ToolContext) -> str | None:
    return context._pin  # noqa: SLF001


def allow_started(context: ToolContext, on_started: Callable[[object, bool], None]) -> None:
    context._on_started = on_started  # noqa: SLF001


async def stop_call(ctx: ToolContext, call_id: str) -> str:
    """Stop a call that runs in the background.

    Args:
        call_id: The id that its result gave.
    """
    if not await ctx._turn.stop_call(call_id):  # noqa: SLF001
        raise ToolError(f"No call with the id {call_id[:80]!r} runs in the background.")
    return "It has ended."


def model_context(context: ToolContext) -> Any:
    """The call's turn as a `ModelContext`, for the toolsets that ship."""
    return context._turn.context()  # noqa: SLF001
