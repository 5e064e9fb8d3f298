"""One server's connection. The SDK's task groups live in one task, so they cancel no one else."""

import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio
from mcp import Client, MCPError, SessionNotFoundError, types
from trio_util import AsyncValue

from .._values import json
from .._values.errors import AgentloopError, ConfigError, McpError, PaginationError, ToolError
from .._values.groups import lone_leaf
from .._values.log import logger
from ._callers import Caller, Questions, current_caller
from ._http import HttpServer
from ._listing import ListingCaps, ToolWatcher
from ._messages import Mender, watched
from ._stdio import StdioServer

_CLOSE_SECONDS = 3
_MAX_INSTRUCTIONS_CHARS = 16_384
_MAX_LEFT_OUT = 1000
_MAX_REASON_CHARS = 2000

T = TypeVar("T")
Server = HttpServer | StdioServer


class Session:
    def __init__(
        self,
        server: Server,
        start_timeout: float,
        restart: int,
        caps: ListingCaps,
        questions: Questions,
    ) -> None:
        self.caps = caps
        self._loop = trio.lowlevel.current_trio_token()
        self.watcher = ToolWatcher(caps, start_timeout, self._keep_old_tools)
        self.instructions: str | None = None
        self._questions = questions
        self.left_out: set[object] = set()  # the names of malformed tools
        self._why_not_joined = ""
        self._server = server
        self._start_timeout = start_timeout
        self._is_http = isinstance(server, HttpServer)
        self._rejoins = self._rejoins_left = math.inf if self._is_http else restart
        self._client: Client | None = None
        self._failure: AgentloopError | None = None
        self._is_lost = self._is_closed = False
        self._calls_in_flight = AsyncValue(0)
        self._settled = trio.Event()  # connecting has worked or failed
        self._leaving = trio.Event()  # to close, or to connect again
        # Shielded, so that a cancelled host can still cancel its calls. `close` bounds it.
        self._scope = trio.CancelScope(shield=True)

    async def run(self) -> None:
        try:
            with self._scope:
                while not self._is_closed:
                    self._is_lost, self._leaving = False, trio.Event()
                    try:
                        await self._connect()
                    except Exception as group:
                        self._report(lone_leaf(group))
                    if not self._leaving.is_set():  # so it failed
                        if self.watcher.listed is None:
                            return
                        self._client = None
                        self._settled.set()
                        await self._leaving.wait()  # for the next call, which tries again
        finally:
            self._client, self._is_closed = None, True
            self._settled.set()

    async def _connect(self) -> None:
        """Let calls use one session, until the block ends or the server forgets it."""
        mender = Mender(self._leave_out)
        transport = watched(self._server.connect(), mender, self.watcher.announce, self._lose)
        asking = self._questions.client_options()
        # `wait_for_listing` times the first try.
        seconds = math.inf if self.watcher.listed is None else self._start_timeout
        with trio.move_on_after(seconds) as step:
            async with (
                Client(transport, cache=None, validate_tool_results=False, **asking) as client,
                trio.open_nursery() as watching,
            ):
                mender.version = client.protocol_version
                self.instructions = _capped(client.instructions)
                await self.watcher.start(client, watching, is_http=self._is_http)
                if not self._is_closed:
                    self._client, step.deadline = client, math.inf
                    self._settled.set()
                    await self._leaving.wait()
                if not self._is_closed:
                    step.relative_deadline = 2 * _CLOSE_SECONDS
                    with trio.move_on_after(_CLOSE_SECONDS):  # the others hear that they never ran
                        await self._calls_in_flight.wait_value(0)
                watching.cancel_scope.cancel()
        if not self._leaving.is_set():
            self._why_not_joined = "It gave none within start_timeout."
            self._warn("gave no new session within start_timeout")

    def _report(self, error: BaseException) -> None:
        if self.watcher.listed is not None:
            self._why_not_joined = self._reason(error)
            self._warn(f"was lost: {self._why_not_joined}")
        elif isinstance(error, ConfigError | PaginationError):
            self._failure = error
        else:
            self._failure = self._error(f"did not start: {self._reason(error)}")

    def _keep_old_tools(self, error: Exception) -> None:
        self._warn(f"keeps its old tools, as listing failed: {self._reason(error)}")

    def _leave_out(self, name: object, why: str) -> None:
        if name in self.left_out or len(self.left_out) >= _MAX_LEFT_OUT:
            return
        self.left_out.add(name)
        which = "a tool" if name is None else f"the tool {repr(name)[:200]}"
        self._warn(f"lists {which}, which is left out: {why}")

    def _warn(self, what: str) -> None:
        logger.warning("%s", self._error(what).message)

    def _renew(self, expired: Client | None) -> None:
        if self._client is expired and not self._is_closed:
            self._client, self._settled = None, trio.Event()
            self._leaving.set()

    def _lose(self) -> None:
        """The server's messages have ended. The SDK tells only the calls in flight."""
        self._is_lost = True
        if self._client is not None:
            self._warn("was lost: its connection ended")

    async def wait_for_listing(self) -> list[types.Tool]:
        seconds = self._start_timeout
        with trio.move_on_after(seconds):
            await self._settled.wait()
        if self.watcher.listed is not None:
            return self.watcher.listed
        if self._failure is None:
            self._failure = self._error(f"did not list its tools within {seconds:g} s")
            self._failure.code = "mcp_start_timeout"
            self._failure.next_action += " If it is only slow, raise open_mcp(start_timeout=...)."
        self._server.secrets.scrub(self._failure)
        raise self._failure

    def close(self) -> None:
        self._scope.relative_deadline = 0 if self._client is None else _CLOSE_SECONDS
        self._client, self._is_closed = None, True
        self._leaving.set()

    def require_its_loop(self) -> None:
        """A task on another loop would never be woken by the answer."""
        if not self._is_closed and trio.lowlevel.current_trio_token() is not self._loop:
            raise ConfigError(
                "This MCP block was opened on another event loop, so nothing was sent.",
                next_action="Use `await agent.run(...)` on the loop that entered open_mcp.",
            )

    async def request(self, caller: Caller, send: Callable[[Client], Awaitable[T]]) -> T:
        """Call it in a task of its own, with no context variables. A failure is a `ToolError`."""
        self.require_its_loop()
        current_caller.set(caller)
        try:
            return await self._request(caller, send)
        except ToolError as error:
            self._server.secrets.scrub(error)
            raise
        finally:
            await caller.leave()

    async def _request(self, caller: Caller, send: Callable[[Client], Awaitable[T]]) -> T:
        for _ in range(2):  # once more in a new session, as an expired one runs nothing
            client = await self._usable_client()
            self._calls_in_flight.value += 1
            try:
                with self._questions.expected_for(caller):
                    answer = await send(client)
            except (PaginationError, ToolError):
                raise
            except SessionNotFoundError as error:
                failure = self._call_error(error, caller)
                self._renew(client)
            except Exception as group:
                failure = self._call_error(lone_leaf(group), caller)
                if self._client is client and not self._is_lost:  # a refusal is an answer too
                    self._rejoins_left = self._rejoins
                break
            else:
                self._rejoins_left = self._rejoins
                return answer
            finally:
                self._calls_in_flight.value -= 1
        raise failure

    async def _usable_client(self) -> Client:
        is_down = self._settled.is_set() and (self._client is None or self._is_lost)
        if is_down and self._rejoins_left:
            self._rejoins_left -= 1
            self._renew(self._client)
        while not self._settled.is_set():
            await self._settled.wait()
        if self._client is not None and not self._is_lost:
            return self._client
        if self._is_closed or not self._rejoins_left:
            raise ToolError(
                "The MCP connection is closed, so the call was not run. Go on without it.",
                code="mcp_closed",
            )
        raise ToolError(
            "The MCP server gave no new session, so the call was not run. "
            f"A later call may work. {self._why_not_joined}",
            code="mcp_call_failed",
        )

    def _call_error(self, error: BaseException, caller: Caller) -> ToolError:
        outcome = "was not run" if self._server.was_never_sent(error) else "may have had effects"
        what = f"call failed, and {outcome}" if caller.tool_context else "request failed"
        return ToolError(f"The MCP {what}: {self._reason(error)}", code="mcp_call_failed")

    def _reason(self, error: BaseException) -> str:
        if known := self._server.explain(error):
            return known
        # Any other error's text may quote a request or a whole response.
        text = type(error).__name__
        if isinstance(error, MCPError | AgentloopError):
            text = error.message
        if isinstance(error, MCPError) and error.code == types.INVALID_PARAMS and error.data:
            text += f" {json.dumps(error.data).decode()}"  # often all that says which argument
        return repr(text[:_MAX_REASON_CHARS])[1:-1]

    def _error(self, what: str) -> McpError:
        server = self._server
        error = McpError(
            f"The MCP server {server.label} {what.rstrip('.')}.{server.last_words()}",
            next_action=server.remedy,
        )
        self._server.secrets.scrub(error)
        return error


def _capped(instructions: str | None) -> str | None:
    if instructions and len(instructions) > _MAX_INSTRUCTIONS_CHARS:
        return f"{instructions[:_MAX_INSTRUCTIONS_CHARS]}\n[The instructions are cut here.]"
    return instructions
