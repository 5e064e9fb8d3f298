"""The app's routes, in AG-UI's terms."""

import contextlib
import functools
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakValueDictionary

import attrs
import trio

from .._hosts.crossings import either_loop, on_its_loop, resolve
from .._turn.agent import Agent
from .._values.errors import ConfigError
from ._branches import branch_of
from ._callers import ANONYMOUS, Caller, Thread, check_thread_id
from ._frames import EventId, Framer, frame, unknown_event_id
from ._history import read_page, state_of
from ._http import ClientGone, Exchange, HTTPRequest, Json, Receive, Refusal, Scope, Send
from ._input import RunInput, read_input
from ._matching import find_or_start
from ._notes import notes_of
from ._refusals import as_refusal, unknown_thread
from ._rules import Rules
from ._streaming import Encoder, stream
from ._threads import list_threads
from ._turns import SchedulerOrClient, ThreadTurns, store_of

if TYPE_CHECKING:
    from ..store import TurnRecord

Authenticate: TypeAlias = Callable[[HTTPRequest], Awaitable[Caller | None] | Caller | None]
"""`create_app`'s `authenticate`: gives a request's `Caller`, or `None` to refuse it."""

_THREAD_ROUTE = re.compile(r"/threads/(.+)/(events|stop|messages|turn)", re.DOTALL)


@attrs.frozen(eq=False)
class AgUiApp:
    """Another protocol overrides how a request is read, and how a turn or a page is sent."""

    agent: Agent[Any, Any]
    scheduler: SchedulerOrClient | Callable[[], SchedulerOrClient]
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
                    await self._refuse(exchange, as_refusal(error))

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
                raise unknown_thread()
            return await exchange.send_nothing()
        if (latest := await turns.latest()) is None:
            raise unknown_thread()
        if action == "stop":
            return await exchange.send_json(
                {"stopped": await turns.store.request_stop(latest.id, "user")}
            )
        return await self._rejoin(exchange, turns, latest)

    async def _identify(self, request: HTTPRequest) -> Caller:
        caller: object = ANONYMOUS
        if self.authenticate is not None:
            caller = await resolve(self.authenticate(request))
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

    def _scheduler(self) -> SchedulerOrClient:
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
                await turns.store.request_stop(record.id, "disconnected")
            raise

    def _read_input(self, body: object) -> RunInput:
        return read_input(body)

    async def _find_or_start(self, turns: ThreadTurns, run: RunInput) -> "TurnRecord":
        return await find_or_start(turns, run)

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
            if (found := await turns.numbered(after.turn)) is None:
                raise unknown_event_id()
            record = found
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
            return await exchange.send_nothing()  # which tells an EventSource not to come back
        result_ids = notes_of(record).get("result_ids", {})
        is_sender = exchange.request.method == "POST"
        framer = Framer(
            record.id, branch_of(record), turns.thread.id, run_id, after, result_ids, is_sender
        )
        return await self._stream(exchange, turns, record, framer)

    async def _stream(
        self,
        exchange: Exchange,
        turns: ThreadTurns,
        record: "TurnRecord",
        encoder: Encoder,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        revive = functools.partial(turns.revive, record.id)
        if record.status == "interrupted":
            await revive()
        # From the start, whatever the client has seen: only so can we know what is still open.
        async with turns.scheduler.follow(record.id) as events:
            await stream(
                exchange,
                events,
                encoder,
                keep_alive=self.keep_alive,
                when_quiet=revive,
                headers=headers,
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


def _last_seen(request: HTTPRequest) -> EventId | None:
    text = request.headers.get("last-event-id") or request.query.get("lastEventId")
    return EventId.parse(text) if text else None
