"""Making the app from its options."""

from collections.abc import Callable
from typing import Any, Literal

from .._turn.agent import Agent
from .._values.checks import require_count, require_seconds
from .._values.errors import ConfigError
from ._http import App
from ._routes import AgUiApp, Authenticate
from ._rules import MayAnswer, Rules
from ._turns import SchedulerOrClient, store_of


def create_app(
    agent: Agent[Any, Any],
    *,
    scheduler: SchedulerOrClient | Callable[[], SchedulerOrClient],
    protocol: Literal["ag-ui", "ai-sdk"] = "ag-ui",
    authenticate: Authenticate | None = None,
    allow_edits: bool = False,
    may_answer: MayAnswer | None = None,
    max_turns_per_caller: int | None = None,
    stop_on_disconnect: bool = False,
    max_body_bytes: int = 16 * 2**20,
    keep_alive: float = 15,
    client_timeout: float = 60,
) -> App:
    """An ASGI app that serves `agent` to chat clients. It runs on Trio or asyncio.

    Args:
        agent: What every turn runs.
        scheduler: A `Scheduler` that has a store, or a Temporal `Client`; or a function that
            gives one for each request.
        protocol: AG-UI, or the Vercel AI SDK's UI message stream, for `useChat`.
        authenticate: Gives a request's `Caller`, or `None` to refuse it. Without it, everyone is
            the same caller.
        allow_edits: A message that the thread holds, sent under a new `runId`, replaces that
            message and all after it.
        may_answer: Asked about each answer to a pending call. One false refuses them all.
            Without it, an approval may not change its call's arguments.
        max_turns_per_caller: Running and queued turns past which a caller is refused. By default
            a fifth of the scheduler's `max_turns`, and no limit for `"anonymous"`.
        stop_on_disconnect: Stop a turn when the client that posted it goes away.
        max_body_bytes: The largest request body.
        keep_alive: Seconds of silence after which a stream gets a comment.
        client_timeout: Seconds that a client has to send its body, and to accept each write.
    """
    if not isinstance(agent, Agent):
        raise ConfigError(
            f"A {type(agent).__name__} cannot be served.", next_action="Set agent to an Agent."
        )
    if not callable(scheduler):
        store_of(scheduler)
    require_count("max_body_bytes", max_body_bytes)
    require_seconds("keep_alive", keep_alive)
    require_seconds("client_timeout", client_timeout)
    return _app_for(protocol)(
        agent,
        scheduler,
        authenticate,
        Rules(
            allow_edits=allow_edits,
            may_answer=may_answer,
            max_turns_per_caller=max_turns_per_caller,
        ),
        stop_on_disconnect,
        max_body_bytes,
        keep_alive,
        client_timeout,
    )


def _app_for(protocol: str) -> type[AgUiApp]:
    if protocol == "ag-ui":
        return AgUiApp
    if protocol == "ai-sdk":
        from ._ai_sdk import ChatApp

        return ChatApp
    raise ConfigError(
        f"There is no protocol {protocol!r}.", next_action='Set protocol to "ag-ui" or "ai-sdk".'
    )
