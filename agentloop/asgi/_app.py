"""The routes, and what each kind of failure looks like to a client."""

import contextlib
import functools
import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias
from weakref import WeakValueDictionary

import attrs
import trio

from .._hosts.crossings import either_loop, on_its_loop
from .._turn.agent import Agent
from .._values.errors import AgentloopError, ConfigError
from .._values.limits import require_count, require_seconds
from .._values.log import logger
from ._callers import ANONYMOUS, Caller, Thread, check_thread_id
from ._frames import EventId, Framer, frame, unknown_event_id
from ._history import read_page, state_of
from ._http import App, ClientGone, Exchange, HTTPRequest, Json, Receive, Refusal, Scope, Send
from ._input import RunInput, read_input
from ._notes import notes_of
from ._rules import MayAnswer, Rules
from ._streaming import stream
from ._threads import list_threads
from ._turns import ThreadTurns, Turns, store_of, thread_busy

if TYPE_CHECKING:
    from ..store import TurnRecord

Authenticate: TypeAlias = Callable[[HTTPRequest], Awaitable[Caller | None]]
"""`create_app`'s `authenticate`: gives a request's `Caller`, or `None` to refuse it."""

_THREAD_ROUTE = re.compile(r"/threads/(.+)/(events|stop|messages|turn)", re.DOTALL)


def create_app(
    agent: Agent[Any, Any],
    *,
    scheduler: Turns | Callable[[], Turns],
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
        scheduler: A scheduler with a store or a Temporal client, or a function that gives one for
            each request.
        protocol: AG-UI, or the Vercel AI SDK's UI message stream, for `useChat`.
        authenticate: Gives a request's `Caller`, or `None` to refuse it. Without it, everyone is
            the same caller.
        allow_edits: A message that the thread holds, sent under a new `runId`, replaces that
            message and all after it.
        may_answer: Asked about each answer to a pending call. One false refuses them all.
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


def _app_for(protocol: str) -> type["AgUiApp"]:
    if protocol == "ag-ui":
        return AgUiApp
    if protocol == "ai-sdk":
        from ._ai_sdk import ChatApp

        return ChatApp
    raise ConfigError(
        f"There is no protocol {protocol!r}.", next_action='Set protocol to "ag-ui" or "ai-sdk".'
    )


@attrs.frozen(eq=False)
class AgUiApp:
    """Another protocol overrides how a request is read, and how a turn or a page is sent."""

    agent: Agent[Any, Any]
    scheduler: Turns | Callable[[], Turns]
    authenticate: Authenticate | None
    rules: Rules
    stop_on_disconnect: bool
    max_body_bytes: int
    keep_alive: float
    client_timeout: float
    _starting: WeakValueDictionary[str, trio.Lock] = attrs.field(factory=WeakValueDictionary)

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
            exchange = Exchange(scope, receive, send, self.client_timeout)
            with contextlib.suppress(ClientGone):
                try:
                    await self._route(exchange)
                except ClientGone:
                    raise
                except Exception as error:
                    await self._refuse(exchange, _as_refusal(error))

    async def _route(self, exchange: Exchange) -> None:
        request = exchange.request
        action, thread_id = _read_route(request)
        caller = await self._identify(request)
        if action == "run":
            return await self._run(exchange, caller)
        if action == "list":
            store = store_of(self._scheduler())
            return await exchange.send_json(await list_threads(store, caller, request.query))
        turns = self._turns(caller, check_thread_id(thread_id))
        if action == "messages":
            return await exchange.send_json(await self._read_page(turns, exchange))
        if action == "turn":
            return await exchange.send_json(state_of(await turns.latest()))
        if action == "delete":
            if not await turns.store.delete_conversation(turns.thread.conversation_id):
                raise _unknown_thread()
            await exchange.begin(204, {})
            return await exchange.end()
        if (latest := await turns.latest()) is None:
            raise _unknown_thread()
        if action == "stop":
            return await exchange.send_json({"stopped": await turns.stop(latest.id, "user")})
        return await self._rejoin(exchange, turns, latest)

    async def _identify(self, request: HTTPRequest) -> Caller:
        caller: object = ANONYMOUS
        if self.authenticate is not None:
            caller = await on_its_loop(self.authenticate(request))
        if caller is None:
            raise Refusal(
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
        return ThreadTurns(self.agent, self._scheduler(), Thread(caller, thread_id), self.rules)

    def _scheduler(self) -> Turns:
        return self.scheduler() if callable(self.scheduler) else self.scheduler

    async def _run(self, exchange: Exchange, caller: Caller) -> None:
        run = self._read_input(await exchange.read_json(self.max_body_bytes))
        turns, run_id = self._turns(caller, run.thread_id), run.run_id
        after = _last_seen(exchange.request)
        # One at a time in a thread, so that a copy of a request finds the first one's turn.
        async with self._starting.setdefault(turns.thread.conversation_id, trio.Lock()):
            record = await self._find_or_start(turns, run)
        del run  # it may be megabytes, and the stream may last for hours
        try:
            await self._follow(exchange, turns, record, run_id, after)
        except ClientGone:
            if self.stop_on_disconnect:
                await turns.stop(record.id, "disconnected")
            raise

    def _read_input(self, body: object) -> RunInput:
        return read_input(body)

    async def _find_or_start(self, turns: ThreadTurns, run: RunInput) -> "TurnRecord":
        return await turns.find_or_start(run)

    async def _read_page(self, turns: ThreadTurns, exchange: Exchange) -> Json:
        return await read_page(turns, exchange.request.query)

    def _error_frame(self, refusal: Refusal) -> bytes:
        code, message = refusal.error["code"], refusal.error["message"]
        return frame({"type": "RUN_ERROR", "code": code, "message": message})

    async def _refuse(self, exchange: Exchange, refusal: Refusal) -> None:
        if exchange.has_begun:
            await exchange.write(self._error_frame(refusal))
            await exchange.end()
        else:
            await exchange.send_json({"error": refusal.error}, refusal.status, refusal.headers)

    async def _rejoin(self, exchange: Exchange, turns: ThreadTurns, record: "TurnRecord") -> None:
        after = _last_seen(exchange.request)
        if after and after.turn != record.number:
            conversation = turns.thread.conversation_id
            found = await turns.store.read_turns(conversation, after=after.turn - 1, limit=1)
            if not found:
                raise unknown_event_id()
            record = found[0]
        await self._follow(exchange, turns, record, notes_of(record)["run_id"], after)

    async def _follow(
        self,
        exchange: Exchange,
        turns: ThreadTurns,
        record: "TurnRecord",
        run_id: str,
        after: EventId | None,
    ) -> None:
        if after is None or after.turn != record.number:
            after = EventId(record.number)
        if after.seq > record.last_seq:
            raise unknown_event_id()
        if after.is_last and record.outcome and after.seq == record.last_seq:
            await exchange.begin(204, {})  # which tells an EventSource not to come back
            return await exchange.end()
        revive = functools.partial(turns.revive, record.id)
        if record.status == "interrupted":
            await revive()
        result_ids, is_sender = (
            notes_of(record).get("result_ids", {}),
            exchange.request.method == "POST",
        )
        framer = Framer(record.id, turns.thread.id, run_id, after, result_ids, is_sender)
        # From the start, whatever the client has seen: only so can we know what is still open.
        async with turns.scheduler.follow(record.id) as events:
            return await stream(
                exchange, events, framer, keep_alive=self.keep_alive, when_quiet=revive
            )


def _read_route(request: HTTPRequest) -> tuple[str, str]:
    """What is asked for, and of which thread if the path names one."""
    path, thread_id = request.path, ""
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
        raise Refusal(404, "not_found", "There is no such route.", remedy)
    method = "POST" if action in ("run", "stop") else "GET"
    if request.method != method:
        problem = f"This route takes only {method}."
        raise Refusal(405, "method_not_allowed", problem, f"Use {method}.", {"allow": method})
    return action, thread_id


def _unknown_thread() -> Refusal:
    remedy = "Check threadId, or start the thread with POST /."
    return Refusal(404, "unknown_thread", "You have no such thread.", remedy)


def _last_seen(request: HTTPRequest) -> EventId | None:
    text = request.headers.get("last-event-id") or request.query.get("lastEventId")
    return EventId.parse(text) if text else None


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, AgentloopError):
        match code := error.code:
            case "conversation_busy" | "duplicate_turn_id":
                return thread_busy()
            case "scheduler_busy" | "scheduler_closed":
                problem = "is full" if code == "scheduler_busy" else "is shutting down"
                remedy = "Send this again after Retry-After seconds."
                return Refusal(503, code, f"The server {problem}.", remedy, {"retry-after": "2"})
            case "empty_prompt":
                return Refusal(
                    400, code, "There is nothing to answer.", "Send a message with text."
                )
            case "invalid_answer":
                remedy = "Correct the answer, or load the thread's messages to see what is open."
                return Refusal(400, code, error.message, remedy)
            case "journal_pruned" | "unknown_turn":
                remedy = "Load the thread's messages instead."
                return Refusal(410, code, "That turn's events are no longer kept.", remedy)
    logger.error("An AG-UI request failed", exc_info=error)
    remedy = "Try again later. The server's log has the cause."
    return Refusal(500, "internal_error", "The server could not handle the request.", remedy)
