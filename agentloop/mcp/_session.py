"""One server's connection. The SDK's task groups live in one task, so they cancel no one else."""

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol, TypeVar

import trio
from mcp import Client, MCPError, SessionNotFoundError, types
from trio_util import AsyncValue

from .._values import json
from .._values.errors import AgentloopError, ConfigError, McpError, PaginationError, ToolError
from .._values.groups import lone_leaf
from .._values.log import logger
from ..models._secrets import hide, scrub
from ._callers import Caller, current_caller
from ._elicitation import Questions
from ._listing import ListingCaps, ToolWatcher
from ._mending import Mender
from ._messages import Streams, watched

_CLOSE_SECONDS = 3
_MAX_INSTRUCTIONS_CHARS = 16_384
_MAX_LEFT_OUT = 1000
_MAX_REASON_CHARS = 2000

T = TypeVar("T")


class Server(Protocol):
    can_rejoin: bool
    label: str
    remedy: str

    @property
    def secrets(self) -> Sequence[str]: ...

    def connect(self) -> AbstractAsyncContextManager[Streams]: ...

    def explain(self, error: BaseException) -> str | None:
        """What went wrong, if the transport knows better than the SDK."""

    def was_never_sent(self, error: BaseException) -> bool:
        """Whether it is certain that the call which failed so did not reach the server."""

    def last_words(self) -> str:
        """Anything more that helps a developer to see why it did not start."""


class Session:
    def __init__(
        self, server: Server, start_timeout: float, caps: ListingCaps, questions: Questions
    ) -> None:
        self.caps = caps
        self.watcher = ToolWatcher(caps, start_timeout, self._warn_of_listing)
        self.instructions: str | None = None
        self._questions = questions
        self.left_out: set[object] = set()  # the names of malformed tools
        self._why_not_joined = ""
        self._server = server
        self._start_timeout = start_timeout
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
                        if self.watcher.listed is None or not self._server.can_rejoin:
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
        transport = watched(
            self._server.connect(),
            mender,
            on_tools_changed=self.watcher.announce,
            on_end=self._lose,
        )
        asking = self._questions.client_options()
        # `wait_for_listing` times the first try.
        with trio.move_on_after(
            math.inf if self.watcher.listed is None else self._start_timeout
        ) as step:
            async with (
                Client(transport, cache=None, validate_tool_results=False, **asking) as client,
                trio.open_nursery() as watching,
            ):
                mender.version = client.protocol_version
                self.instructions = _capped(client.instructions)
                await self.watcher.start(client, watching, is_http=self._server.can_rejoin)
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
            logger.warning("%s", self._error("gave no new session within start_timeout").message)

    def _report(self, error: BaseException) -> None:
        if self.watcher.listed is not None:
            self._why_not_joined = self._reason(error)
            logger.warning("%s", self._error(f"was lost: {self._why_not_joined}").message)
        elif isinstance(error, ConfigError | PaginationError):
            self._failure = error
        else:
            self._failure = self._error(f"did not start: {self._reason(error)}")

    def _warn_of_listing(self, error: Exception) -> None:
        reason = error.message if isinstance(error, AgentloopError) else self._reason(error)
        logger.warning(
            "%s", self._error(f"keeps its old tools, as listing failed: {reason}").message
        )

    def _leave_out(self, name: object, why: str) -> None:
        if name in self.left_out or len(self.left_out) >= _MAX_LEFT_OUT:
            return
        self.left_out.add(name)
        which = "a tool" if name is None else f"the tool {repr(name)[:200]}"
        warning = f"The MCP server {self._server.label} lists {which}, which is left out: {why}."
        logger.warning("%s", hide(warning, self._server.secrets))

    def _renew(self, expired: Client | None) -> None:
        if self._client is expired and not self._is_closed:
            self._client, self._settled = None, trio.Event()
            self._leaving.set()

    def _lose(self) -> None:
        """The server's messages have ended. The SDK tells only the calls in flight."""
        self._is_lost = True
        if self._client is not None:
            logger.warning("%s", self._error("was lost: its connection ended").message)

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
        scrub(self._failure, self._server.secrets)
        raise self._failure

    def close(self) -> None:
        self._scope.relative_deadline = 0 if self._client is None else _CLOSE_SECONDS
        self._client, self._is_closed = None, True
        self._leaving.set()

    async def request(self, caller: Caller, send: Callable[[Client], Awaitable[T]]) -> T:
        """Call it in a task of its own, with no context variables. A failure is a `ToolError`."""
        current_caller.set(caller)
        try:
            return await self._request(caller, send)
        finally:
            await caller.leave()

    async def _request(self, caller: Caller, send: Callable[[Client], Awaitable[T]]) -> T:
        for _ in range(2):  # once more in a new session, as an expired one runs nothing
            client = await self._usable_client()
            self._calls_in_flight.value += 1
            try:
                with self._questions.expected_for(caller):
                    return await send(client)
            except PaginationError:
                raise
            except SessionNotFoundError as error:
                failure = self._call_error(error, caller)
                self._renew(client)
            except Exception as group:
                failure = self._call_error(lone_leaf(group), caller)
                break
            finally:
                self._calls_in_flight.value -= 1
        scrub(failure, self._server.secrets)
        raise failure

    async def _usable_client(self) -> Client:
        is_down = self._settled.is_set() and (self._client is None or self._is_lost)
        if is_down and self._server.can_rejoin:
            self._renew(self._client)
        while not self._settled.is_set():
            await self._settled.wait()
        if self._client is not None and not self._is_lost:
            return self._client
        if self._is_closed or not self._server.can_rejoin:
            raise ToolError(
                "The MCP connection is closed, so the call was not run. Go on without it.",
                code="mcp_closed",
            )
        failure = ToolError(
            "The MCP server gave no new session, so the call was not run. "
            f"A later call may work. {self._why_not_joined}",
            code="mcp_call_failed",
        )
        scrub(failure, self._server.secrets)
        raise failure

    def _call_error(self, error: BaseException, caller: Caller) -> ToolError:
        outcome = "was not run" if self._server.was_never_sent(error) else "may have had effects"
        what = f"call failed, and {outcome}" if caller.tool_context else "request failed"
        return ToolError(f"The MCP {what}: {self._reason(error)}", code="mcp_call_failed")

    def _reason(self, error: BaseException) -> str:
        if known := self._server.explain(error):
            return known
        # Any other error's text may quote a request or a whole response.
        text = error.message if isinstance(error, MCPError) else type(error).__name__
        if isinstance(error, MCPError) and error.code == types.INVALID_PARAMS and error.data:
            text += f" {json.dumps(error.data).decode()}"  # often all that says which argument
        return repr(text[:_MAX_REASON_CHARS])[1:-1]

    def _error(self, what: str) -> McpError:
        server = self._server
        error = McpError(
            f"The MCP server {server.label} {what.rstrip('.')}.{server.last_words()}",
            next_action=server.remedy,
        )
        scrub(error, self._server.secrets)
        return error


def _capped(instructions: str | None) -> str | None:
    if instructions and len(instructions) > _MAX_INSTRUCTIONS_CHARS:
        return f"{instructions[:_MAX_INSTRUCTIONS_CHARS]}\n[The instructions are cut here.]"
    return instructions
