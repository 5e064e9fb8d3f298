"""The Agent Client Protocol's methods: an editor's sessions, and their prompts."""

import contextlib
import os
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs
import pydantic
import trio
from acp import WIRE_VALIDATION_CONTEXT, RequestError, schema

from .. import Agent, Answer, Approve, Deny, PendingCall, Scheduler, ToolContext, Turn, TurnResult
from .._threads.callers import ANONYMOUS, Thread, check_id
from .._threads.errors import Invalid, Refusal, invalid_request, thread_busy
from .._threads.records import Json, read_rows
from .._threads.turns import store_of
from .._turn.agent import with_last_ask
from .._values import json
from .._values.errors import AgentloopError, ConfigError, GuardError
from .._values.groups import bare_errors
from .._values.log import logger
from .._values.messages import AssistantMessage, ToolResultMessage, UserMessage
from .._values.notices import without_last_notices
from .._values.secrets import Secrets
from ..store import Store
from ._acp_stdio import Peer
from ._acp_translator import Translator, read_block, remark
from ._flags import advice_for
from ._mcp_config import ServerEntry
from ._mcp_servers import with_servers
from ._narration import advise_loop, answer_as_json

LEASE_SECONDS = 5  # the longest that a killed process keeps its conversation from the next
OpenAgent = Callable[[Path], contextlib.AbstractAsyncContextManager[Agent[Any, Any]]]
_CAPABILITIES = {
    "loadSession": True,
    "promptCapabilities": {"image": True, "embeddedContext": True},
    "mcpCapabilities": {"http": True},
    "sessionCapabilities": {"close": {}},
}
# By a reply's finish reason or an error's code. Any other error is sent as one.
_STOP_REASONS = {
    "length": "max_tokens",
    "output_truncated": "max_tokens",
    "max_total_tokens_exceeded": "max_tokens",
    "max_steps_exceeded": "max_turn_requests",
    "refusal": "refusal",
    "output_refused": "refusal",
    GuardError.code: "refusal",
}


@attrs.define
class Server:
    peer: Peer
    scheduler: Scheduler
    target: str | None
    open_agent: OpenAgent
    entries: Sequence[ServerEntry]
    nursery: trio.Nursery
    _sessions: dict[str, "_Session"] = attrs.field(factory=dict)

    def cancel_all(self) -> None:
        for session in self._sessions.values():
            session.cancel()

    async def close_all(self) -> None:
        async with trio.open_nursery() as nursery:
            for session in self._sessions.values():
                nursery.start_soon(session.close)
        self.nursery.cancel_scope.cancel()

    async def handle(self, method: str, params: Any) -> Json:
        methods: dict[str, tuple[type[pydantic.BaseModel], Any]] = {
            "initialize": (schema.InitializeRequest, self._initialize),
            "session/new": (schema.NewSessionRequest, self._new),
            "session/load": (schema.LoadSessionRequest, self._load),
            "session/prompt": (schema.PromptRequest, self._prompt),
            "session/cancel": (schema.CancelNotification, self._cancel),
            "session/close": (schema.CloseSessionRequest, self._close),
        }
        if method not in methods:
            raise RequestError.method_not_found(method[:100])
        model, answer = methods[method]
        try:
            request = model.model_validate(params, context=WIRE_VALIDATION_CONTEXT)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, ["params", *first["loc"]]))
            raise RequestError(-32602, f"{place}: {first['msg']}"[:300]) from None
        try:
            return await answer(request) or {}
        except RequestError:
            raise
        except (Exception, SystemExit) as error:  # a tool's sys.exit() ends only its own turn
            raise _as_request_error(error) from None

    async def _initialize(self, request: schema.InitializeRequest) -> Json:
        return {"protocolVersion": 1, "agentCapabilities": _CAPABILITIES, "authMethods": []}

    async def _new(self, request: schema.NewSessionRequest) -> Json:
        thread = (await self._open(secrets.token_hex(16), request)).thread
        # An editor also loads a session in which nothing was said.
        await store_of(self.scheduler).import_conversation(thread.conversation_id, [])
        return {"sessionId": thread.id}

    async def _load(self, request: schema.LoadSessionRequest) -> None:
        thread = Thread(ANONYMOUS, check_id("sessionId", request.session_id))
        if not (latest := await store_of(self.scheduler).latest_turn(thread.conversation_id)):
            raise _unknown_session()
        # Its paths would lead into another project. A folder that is gone may have moved here.
        home = latest.metadata.get("cwd", request.cwd)
        with contextlib.suppress(OSError, ValueError):
            if not await trio.Path(home).samefile(request.cwd):
                raise invalid_request(f"This conversation belongs to {home}.", "Open it there.")
        session = await self._open(thread.id, request)
        await session.replay()
        if (was := latest.metadata.get("agent", self.target)) != self.target:
            await session.send([remark(f"[This conversation was with {was or 'another agent'}.]")])

    async def _prompt(self, request: schema.PromptRequest) -> Json:
        return {"stopReason": await self._find(request.session_id).prompt(request.prompt)}

    async def _cancel(self, request: schema.CancelNotification) -> None:
        self._find(request.session_id).cancel()

    async def _close(self, request: schema.CloseSessionRequest) -> None:
        await self._sessions.pop(self._find(request.session_id).thread.id).close()

    def _find(self, id: str) -> "_Session":
        if id not in self._sessions:
            raise _unknown_session()
        return self._sessions[id]

    async def _open(
        self, id: str, request: schema.NewSessionRequest | schema.LoadSessionRequest
    ) -> "_Session":
        folder = Path(request.cwd)
        if not (folder.is_absolute() and await trio.to_thread.run_sync(os.path.isdir, folder)):
            raise invalid_request("cwd is not a folder's absolute path.", "Open a project first.")
        session = _Session(self, Thread(ANONYMOUS, id), folder)
        while earlier := self._sessions.pop(id, None):
            await earlier.close()
        await self.nursery.start(session.hold, request.mcp_servers)
        if self._sessions.setdefault(id, session) is not session:  # loaded twice at once
            await session.close()
        return self._find(id)


def _unknown_session() -> RequestError:
    return RequestError(-32002, "There is no such session. Load a stored one, or start a new one.")


def _as_request_error(error: BaseException) -> RequestError:
    """In full, unlike on the web: the editor's user is the one who can mend it."""
    if isinstance(error, Refusal | AgentloopError):
        if error.code == "empty_prompt":
            error = Invalid(error.code, "The prompt is empty.", "Type something.")
        advice = error.next_action if isinstance(error, Refusal) else advice_for(error)
        code = -32602 if isinstance(error, Invalid) else -32603
        return RequestError(code, f"{error.message} {advice}".strip(), {"code": error.code})
    logger.error("An editor's request failed", exc_info=error)
    message = f"The agent raised {type(error).__name__}. Its standard error has the traceback."
    message = f"{message} {advise_loop(error)}".strip()
    return RequestError(-32603, message, {"code": "unexpected_error"})


def _entry_of(server: Any, folder: Path) -> ServerEntry | ConfigError:
    label = f"MCP server {server.name!r}"
    options: dict[str, Any]
    if isinstance(server, schema.McpServerStdio):
        env = {each.name: each.value for each in server.env}
        options = {"command": [server.command, *server.args], "env": env, "cwd": folder}
    elif isinstance(server, schema.HttpMcpServer):
        options = {"url": server.url, "headers": {x.name: x.value for x in server.headers}}
    else:
        return ConfigError(f"{label}: it is not stdio or HTTP.", next_action="Use one of those.")
    options["needs_approval"] = lambda x: not (x.annotations and x.annotations.read_only_hint)
    hidden = Secrets().add(*getattr(server, "args", ()), shortest=8)
    return ServerEntry(name=server.name, label=label, options=options, secrets=hidden)


async def _before_refusal(store: Store, conversation_id: str) -> int | None:
    """How many messages precede the last prompt, if that was refused and no tool ran for it.

    ACP leaves such a prompt, and all that follows it, out of the next turn.
    """
    count, kept, turn_id, reason = 0, None, "", ""
    async with contextlib.aclosing(read_rows(store, conversation_id)) as rows:
        async for row in rows:
            match row.message:
                case UserMessage(source="prompt"):
                    kept, turn_id, reason = count, row.turn_id, ""
                case AssistantMessage() as reply:
                    reason = reply.finish_reason
                case ToolResultMessage():
                    kept = None
            count += 1
    record = None if kept is None else await store.get_turn(turn_id)
    error = record.outcome.error if record and record.outcome else None
    return kept if _STOP_REASONS.get(error.code if error else reason) == "refusal" else None


@attrs.define
class _Prompt:
    translator: Translator
    turn: Turn[Any] | None = None
    waiting: trio.CancelScope = attrs.field(factory=trio.CancelScope)  # a cancel cancels it
    shown_seq: int = 0
    shown: trio.lowlevel.ParkingLot = attrs.field(factory=trio.lowlevel.ParkingLot)


class _Session:
    _agent: Agent[Any, Any]

    def __init__(self, server: Server, thread: Thread, folder: Path) -> None:
        self._server, self.thread, self._folder = server, thread, folder
        self._store = store_of(server.scheduler)
        self._prompts: list[_Prompt] = []  # the one that runs, then any sent since its cancel
        self._lock = trio.StrictFIFOLock()
        self._unsent, self._sending = deque[Json](), trio.StrictFIFOLock()
        self._lease_ends = trio.current_time() + LEASE_SECONDS
        self._closing, self._closed = trio.Event(), trio.Event()
        self._always_allowed: set[tuple[str | None, str, bytes]] = set()
        self._skipped: list[ConfigError] = []

    async def hold(self, servers: Sequence[Any], task_status: trio.TaskStatus[None]) -> None:
        """Keep the session's agent and MCP servers until it is closed."""

        async def work(agent: Agent[Any, Any]) -> int:
            self._agent = with_last_ask(agent, self._ask)
            task_status.started()
            await self._closing.wait()
            return 0

        found = [*self._server.entries, *(_entry_of(each, self._folder) for each in servers)]
        self._skipped += [each for each in found if isinstance(each, ConfigError)]
        entries = [each for each in found if isinstance(each, ServerEntry)]
        try:
            with bare_errors():
                async with self._server.open_agent(self._folder) as agent:
                    await with_servers(agent, entries, work, self._skipped)
        except Exception:
            if not hasattr(self, "_agent"):
                raise
            logger.exception("A session's agent failed to close")  # the other sessions go on
        finally:
            self._closed.set()

    def cancel(self) -> None:
        for prompt in self._prompts:
            prompt.waiting.cancel()
            if prompt.turn:
                prompt.turn.stop("cancelled")

    async def close(self) -> None:
        self.cancel()
        async with self._lock:
            self._closing.set()
        await self._closed.wait()

    async def replay(self) -> None:
        translator, id = Translator(self._folder), self.thread.conversation_id
        async with self._lock, contextlib.aclosing(read_rows(self._store, id)) as rows:
            count, kept = 0, await _before_refusal(self._store, id)
            async for row in rows:
                if count == kept:
                    break
                await self.send(translator.replay(row.message))
                count += 1
            await self.send(translator.close("turn_end"))

    async def prompt(self, blocks: Sequence[Any]) -> str:
        if self._prompts and not self._prompts[-1].waiting.cancel_called:
            raise thread_busy()
        content, prompt = list(map(read_block, blocks)), _Prompt(Translator(self._folder))
        self._prompts.append(prompt)
        try:
            async with self._lock:
                result = await self._take_turn(prompt, content)
        except AgentloopError:  # it could not start
            if not prompt.waiting.cancel_called:
                raise
            result = None
        finally:
            self._prompts.remove(prompt)
        if prompt.waiting.cancel_called or result is None or result.status == "stopped":
            return "cancelled"  # ACP wants this after any cancel, whatever else happened
        if (error := result.error) is not None:
            if not (isinstance(error, AgentloopError) and error.code in _STOP_REASONS):
                raise error
            await self.send([remark(error.message)])  # an editor may show nothing of the reason
            return _STOP_REASONS[error.code]
        answer, output = result.output, self._agent.output  # which raises if it has paused
        if isinstance(without_last_notices(result.messages)[-1], ToolResultMessage):
            await self.send([remark(answer if output is str else answer_as_json(answer, output))])
        return _STOP_REASONS.get(result.finish_reason or "", "end_turn")

    async def _take_turn(self, prompt: _Prompt, content: Any) -> TurnResult[Any] | None:
        skipped, self._skipped = self._skipped, []
        await self.send(remark(f"[Skipped {x.message} {x.next_action}]") for x in skipped)
        latest = await self._store.latest_turn(self.thread.conversation_id)
        if latest and latest.status == "running":  # in another process, which may have been killed
            with prompt.waiting:
                await trio.sleep_until(self._lease_ends)
            if prompt.waiting.cancelled_caught:
                return None
        keep = await _before_refusal(self._store, self.thread.conversation_id)
        try:
            async with self._server.scheduler.open_turn(
                self._agent,
                content,
                conversation_id=self.thread.conversation_id,
                metadata={"cwd": str(self._folder), "agent": self._server.target},
                keep=keep,
                after_turn=latest.id if latest and keep is not None else None,
            ) as turn:
                prompt.turn = turn
                if prompt.waiting.cancel_called:
                    turn.stop("cancelled")
                async for event in turn:
                    await self.send(prompt.translator.translate(event))
                    prompt.shown_seq = event.seq
                    prompt.shown.unpark_all()
        except (Exception, SystemExit) as error:
            await self.send(prompt.translator.close("turn_end"))
            if prompt.turn is None or error is not turn.result.error:
                raise
        return turn.result

    async def send(self, updates: Iterable[Json]) -> None:
        """The translator counts these as shown, so after a cancel the next call sends them."""
        self._unsent += updates
        async with self._sending:
            while self._unsent:
                params = {"sessionId": self.thread.id, "update": self._unsent[0]}
                await self._server.peer.notify("session/update", params)
                self._unsent.popleft()

    async def _ask(self, ctx: ToolContext[Any], call: PendingCall) -> Answer:
        if call.kind != "approval":
            return Deny("The user's editor cannot run this tool.")
        prompt = self._prompts[0]
        assert prompt.turn is not None
        sent = prompt.turn.statistics().events_sent
        while prompt.shown_seq < sent:  # what led to the question comes before it
            await prompt.shown.park()
        name, update = prompt.translator.question(call)
        await self.send([update])
        # After a handoff, the same name may be another tool's.
        grants = {
            "allow_always": (ctx.agent, name, json.dumps(call.arguments)),
            "allow_tool": (ctx.agent, name, b""),
        }
        if not self._always_allowed.isdisjoint(grants.values()):
            return Approve()
        options = [
            ("allow_once", "allow_once", "Allow"),
            ("allow_always", "allow_always", "Always allow this exact call"),
            ("allow_tool", "allow_always", f"Always allow {name}, with any arguments"),
            ("reject_once", "reject_once", "Reject"),
        ]
        if update["kind"] == "execute" or "command" in call.arguments:  # that would be everything
            del options[2], grants["allow_tool"]
        params = {
            "sessionId": self.thread.id,
            "toolCall": {key: value for key, value in update.items() if key != "sessionUpdate"},
            "options": [{"optionId": id, "kind": kind, "name": text} for id, kind, text in options],
        }
        match await self._server.peer.request("session/request_permission", params):
            case {"outcome": {"outcome": "selected", "optionId": "allow_once"}}:
                return Approve()
            case {"outcome": {"outcome": "selected", "optionId": str(id)}} if id in grants:
                self._always_allowed.add(grants[id])
                return Approve()
            case {"outcome": {"outcome": "selected", "optionId": "reject_once"}}:
                return Deny()
            case {"outcome": {"outcome": "cancelled"}}:
                prompt.turn.stop("cancelled")
                await trio.sleep_forever()
        return Deny("The editor gave no valid answer when asked for permission.")
