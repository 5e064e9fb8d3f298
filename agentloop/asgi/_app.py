"""The app: its options, its routes, and what it needs of a protocol."""

import contextlib
import re
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Literal, Protocol, TypeAlias

import attrs

from .._hosts.crossings import either_loop, on_its_loop, resolve
from .._scheduler.scheduler import Scheduler
from .._threads.callers import ANONYMOUS, Caller, Thread
from .._threads.errors import NotFound, Refusal, as_refusal
from .._threads.records import Json
from .._threads.request import Request
from .._threads.rules import MayAnswer, Rules
from .._threads.turns import SchedulerOrClient, ThreadTurns, store_of
from .._turn.agent import Agent
from .._values.checks import require, require_count, require_seconds
from .._values.errors import ConfigError
from ..store import TurnRecord
from ._ag_ui import AgUi
from ._ai_sdk import AiSdk
from ._http import App, ClientGone, HttpConnection, HttpRefusal, HTTPRequest, Receive, Scope, Send
from ._input import check_thread_id
from ._pages import list_threads, state_of
from ._streaming import Encoder, EventId, stream, unknown_event_id

Authenticate: TypeAlias = Callable[[HTTPRequest], Awaitable[Caller | None] | Caller | None]
"""`create_app`'s `authenticate`: gives a request's `Caller`, or `None` to refuse it."""

_THREAD_ROUTE = re.compile(r"/threads/(.+)/(events|stop|messages|turn)", re.DOTALL)


class WebProtocol(Protocol):
    """`rejoin_route` is a path, if the protocol has its own, to GET a thread's live turn."""

    rejoin_route: ClassVar[re.Pattern[str] | None]

    def read(self, body: object) -> Request: ...

    async def find_or_start(self, turns: ThreadTurns, request: Any, /) -> TurnRecord: ...

    async def read_page(self, turns: ThreadTurns, query: Mapping[str, str], /) -> Json: ...

    async def encoder(
        self, turns: ThreadTurns, record: TurnRecord, posted: str | None, after: EventId | None
    ) -> Encoder | None:
        """`posted` is the run id, if this client sent the request. Gives `None` if it has all."""

    def error_frame(self, refusal: Refusal) -> bytes: ...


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
        agent: What a turn runs, unless its `Caller` has an agent.
        scheduler: A `Scheduler` that has a store, or a Temporal `Client`; or a function that
            gives one for each request.
        protocol: AG-UI, or the Vercel AI SDK's UI message stream, for `useChat`.
        authenticate: Gives a request's `Caller`, or `None` to refuse it. Without it, everyone is
            the same caller.
        allow_edits: A message that the thread holds, sent under a new `runId`, replaces that
            message and all after it.
        may_answer: Asked about each answer to a pending call. One false refuses them all.
            Without it, an approval may not change its call's arguments. An `Approve`'s
            `arguments` are `None` unless the caller changed them, and are not yet validated.
        max_turns_per_caller: Running and queued turns past which a caller is refused. By default
            a fifth of the scheduler's `max_turns`, and no limit for `"anonymous"`. Each further
            app on the store can exceed it by one. Resuming is never refused.
        stop_on_disconnect: Stop a turn when the client that posted it goes away.
        max_body_bytes: The largest request body.
        keep_alive: Seconds of silence after which a stream gets a comment.
        client_timeout: Seconds that a client has to send its body, and to accept each write.
    """
    require(isinstance(agent, Agent), "agent", agent, "an Agent")
    require(protocol in ("ag-ui", "ai-sdk"), "protocol", protocol, '"ag-ui" or "ai-sdk"')
    if not callable(scheduler):
        store_of(scheduler)
    require_count("max_body_bytes", max_body_bytes)
    require_seconds("keep_alive", keep_alive)
    require_seconds("client_timeout", client_timeout)
    rules = Rules(allow_edits, may_answer, max_turns_per_caller)
    return _App(
        AgUi() if protocol == "ag-ui" else AiSdk(),
        agent,
        scheduler,
        authenticate,
        rules,
        stop_on_disconnect,
        max_body_bytes,
        keep_alive,
        client_timeout,
    )


@attrs.frozen(eq=False)
class _App:
    protocol: WebProtocol
    agent: Agent[Any, Any]
    scheduler: SchedulerOrClient | Callable[[], SchedulerOrClient]
    authenticate: Authenticate | None
    rules: Rules
    stop_on_disconnect: bool
    max_body_bytes: int
    keep_alive: float
    client_timeout: float

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(
            scope, lambda: on_its_loop(receive()), lambda message: on_its_loop(send(message))
        )

    @either_loop
    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for phase in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{phase}.complete"})
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            http = HttpConnection(scope, receive, send, self.client_timeout)
            with contextlib.suppress(ClientGone):
                try:
                    await self._route(http)
                except ClientGone:
                    raise
                except Exception as error:
                    await http.refuse(as_refusal(error), self.protocol.error_frame)

    async def _route(self, http: HttpConnection) -> None:
        request = http.request
        action, thread_id = _read_route(request, self.protocol.rejoin_route)
        caller = await self._identify(request)
        if action == "run":
            return await self._run(http, caller)
        if action == "list":
            store = store_of(self._scheduler())
            return await http.send_json(await list_threads(store, caller, request.query))
        turns = self._turns(caller, check_thread_id(thread_id))
        if action == "messages":
            return await http.send_json(await self.protocol.read_page(turns, request.query))
        if action == "delete":
            if not await turns.store.delete_conversation(turns.thread.conversation_id):
                raise _unknown_thread()
            return await http.send_nothing()
        latest = await turns.latest()
        if action == "turn":
            return await http.send_json(state_of(latest, await turns.standing(latest)))
        if action == "live" and (latest is None or latest.outcome is not None):
            return await http.send_nothing()  # so the client knows not to resume
        if latest is None:
            raise _unknown_thread()
        if action == "stop":
            is_stopped = await turns.store.request_stop(latest.id, "user")
            return await http.send_json({"stopped": is_stopped})
        if (after := _last_seen(request)) and after.turn != latest.number:
            latest = await turns.numbered(after.turn)
        if latest is None:
            raise unknown_event_id()
        return await self._follow(http, turns, latest, None, after)

    async def _identify(self, request: HTTPRequest) -> Caller:
        caller: object = ANONYMOUS
        if self.authenticate is not None:
            caller = await resolve(self.authenticate(request))
        if caller is None:
            raise HttpRefusal(
                401,
                "unauthorized",
                "The request has no valid credentials.",
                "Sign in, or send a valid Authorization header.",
                {"www-authenticate": "Bearer"},
            )
        if not isinstance(caller, Caller):
            raise ConfigError(
                f"authenticate returned a {type(caller).__name__}.",
                next_action="Have authenticate= return a Caller, or None.",
            )
        return caller

    def _turns(self, caller: Caller, thread_id: str) -> ThreadTurns:
        scheduler = self._scheduler()
        store_of(scheduler)
        if caller.agent is not None and not isinstance(scheduler, Scheduler):
            raise ConfigError(
                "Caller(agent=) cannot reach a Temporal worker, which runs its own agent.",
                next_action="Leave agent= out, and have the worker go by the turn's metadata.",
            )
        agent = caller.agent or self.agent
        return ThreadTurns(agent, scheduler, Thread(caller, thread_id), self.rules)

    def _scheduler(self) -> SchedulerOrClient:
        return self.scheduler() if callable(self.scheduler) else self.scheduler

    async def _run(self, http: HttpConnection, caller: Caller) -> None:
        run = self.protocol.read(await http.read_json(self.max_body_bytes))
        turns, run_id = self._turns(caller, run.thread_id), run.run_id
        after = _last_seen(http.request)
        async with turns.one_at_a_time():
            record = await self.protocol.find_or_start(turns, run)
        del run  # it may be megabytes, and the stream may last for hours
        try:
            await self._follow(http, turns, record, run_id, after)
        except ClientGone:
            if self.stop_on_disconnect:
                await turns.store.request_stop(record.id, "disconnected")
            raise

    async def _follow(
        self,
        http: HttpConnection,
        turns: ThreadTurns,
        record: TurnRecord,
        posted: str | None,
        after: EventId | None,
    ) -> None:
        if (encoder := await self.protocol.encoder(turns, record, posted, after)) is None:
            await http.send_nothing()  # which tells an EventSource not to come back
            return
        revive = partial(turns.revive, record.id)
        if record.status == "interrupted":
            await revive()
        # From the start, whatever the client has seen: only so can we know what is still open.
        events = await turns.follow(record.id)
        await stream(http, events, encoder, keep_alive=self.keep_alive, when_quiet=revive)


def _read_route(request: HTTPRequest, rejoin: re.Pattern[str] | None) -> tuple[str, str]:
    """What is asked for, and of which thread if the path names one."""
    path, thread_id = request.path, ""
    if request.method == "GET" and rejoin and (route := rejoin.fullmatch(path)):
        return "live", route[1]
    if request.method == "DELETE" and path.startswith("/threads/"):
        return "delete", path.removeprefix("/threads/")
    if route := _THREAD_ROUTE.fullmatch(path):
        thread_id, action = route.groups()
    elif path in ("/", "/threads"):
        action = "run" if path == "/" else "list"
    else:
        remedy = (
            "Use POST /, GET /threads, DELETE /threads/{threadId}, "
            "or /threads/{threadId}/ with events, messages, turn or stop."
        )
        raise NotFound("not_found", "There is no such route.", remedy)
    method = "POST" if action in ("run", "stop") else "GET"
    if request.method != method:
        problem = f"This route takes only {method}."
        raise HttpRefusal(405, "method_not_allowed", problem, f"Use {method}.", {"allow": method})
    return action, thread_id


def _last_seen(request: HTTPRequest) -> EventId | None:
    text = request.headers.get("last-event-id") or request.query.get("lastEventId")
    return EventId.parse(text) if text else None


def _unknown_thread() -> Refusal:
    remedy = "Check threadId, or start the thread with POST /."
    return NotFound("unknown_thread", "You have no such thread.", remedy)
