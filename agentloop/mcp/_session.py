"""One connection. The SDK's task groups live in one task, so their failure cancels no one else."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

import trio
from mcp import Client, MCPError, types
from mcp.shared.dispatcher import ProgressFnT

from .._values.errors import AgentloopError, ConfigError, PaginationError, ToolError
from .._values.groups import lone_leaf
from .._values.log import logger
from ..models._secrets import scrub
from ..toolkit import collect_items
from ._messages import Streams, forgetful

_CLOSE_SECONDS = 3
_MAX_REASON_CHARS = 2000
_LISTING_SETTINGS = {
    "max_pages_exceeded": "max_pages",
    "max_items_exceeded": "max_tools",
    "max_bytes_exceeded": "max_listing_bytes",
}


class McpError(AgentloopError):
    """An MCP server did not get as far as listing its tools.

    Its `code` is `"mcp_start_failed"` or `"mcp_start_timeout"`.
    """

    code = "mcp_start_failed"


class Server(Protocol):
    label: str
    remedy: str
    secrets: Sequence[str]

    def connect(self) -> AbstractAsyncContextManager[Streams]: ...

    def explain(self, error: BaseException) -> str | None:
        """What went wrong, if the transport knows better than the SDK."""

    def last_words(self) -> str:
        """Anything more that helps a developer to see why it did not start."""


class Session:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._client: Client | None = None
        self._listing: list[types.Tool] | None = None
        self._failure: AgentloopError | None = None
        self._settled = trio.Event()
        self._closing = trio.Event()
        # Shielded, so that a cancelled host can still cancel its calls. `close` bounds it.
        self._scope = trio.CancelScope(shield=True)

    async def run(self, max_pages: int, max_tools: int, max_bytes: int) -> None:
        try:
            with self._scope:
                transport = forgetful(self._server.connect())
                async with Client(transport, cache=None, validate_tool_results=False) as client:
                    self._listing = await _list_tools(client, max_pages, max_tools, max_bytes)
                    self._client = client
                    self._settled.set()
                    await self._closing.wait()
        except Exception as group:
            error = lone_leaf(group)
            if self._listing is not None:
                logger.warning("%s", self._error(f"was lost: {self._reason(error)}").message)
            elif isinstance(error, ConfigError | PaginationError):
                self._failure = error
            else:
                self._failure = self._error(f"did not start: {self._reason(error)}")
        finally:
            self._client = None
            self._settled.set()

    async def wait_for_listing(self, seconds: float) -> list[types.Tool]:
        with trio.move_on_after(seconds):
            await self._settled.wait()
        if self._listing is not None:
            return self._listing
        if self._failure is None:
            self._failure = self._error(f"did not list its tools within {seconds:g} s")
            self._failure.code = "mcp_start_timeout"
            self._failure.next_action += " If it is only slow, raise open_mcp(start_timeout=...)."
        scrub(self._failure, self._server.secrets)
        raise self._failure

    def close(self) -> None:
        self._scope.relative_deadline = 0 if self._client is None else _CLOSE_SECONDS
        self._client = None
        self._closing.set()

    async def call(
        self, name: str, arguments: dict[str, Any], on_progress: ProgressFnT
    ) -> types.CallToolResult:
        if self._client is None:
            raise ToolError(
                "The MCP connection is closed, so the call was not run. Go on without it.",
                code="mcp_closed",
            )
        try:
            return await self._client.call_tool(name, arguments, progress_callback=on_progress)
        except Exception as error:
            reason = self._reason(lone_leaf(error))
        failure = ToolError(
            f"The MCP call failed, and may have had effects: {reason}", code="mcp_call_failed"
        )
        scrub(failure, self._server.secrets)
        raise failure

    def _reason(self, error: BaseException) -> str:
        if known := self._server.explain(error):
            return known
        # Any other error's text may quote a request or a whole response.
        text = error.message if isinstance(error, MCPError) else type(error).__name__
        return repr(text[:_MAX_REASON_CHARS])[1:-1]

    def _error(self, what: str) -> McpError:
        server = self._server
        error = McpError(
            f"The MCP server {server.label} {what.rstrip('.')}.{server.last_words()}",
            next_action=server.remedy,
        )
        scrub(error, server.secrets)
        return error


async def _list_tools(
    client: Client, max_pages: int, max_tools: int, max_bytes: int
) -> list[types.Tool]:
    async def fetch_page(cursor: str | None) -> tuple[list[types.Tool], str | None]:
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if error.code == types.METHOD_NOT_FOUND and client.server_capabilities.tools is None:
                return [], None
            raise
        return page.tools, page.next_cursor

    try:
        return await collect_items(
            fetch_page, max_pages=max_pages, max_items=max_tools, max_bytes=max_bytes
        )
    except PaginationError as error:
        setting = _LISTING_SETTINGS.get(error.code)
        raise PaginationError(
            f"The MCP server's tool listing {f'passed {setting}' if setting else 'repeats'}.",
            code=error.code,
            details=error.details,
            next_action=f"Raise open_mcp({setting}=...)."
            if setting
            else "Fix the server's paging.",
        ) from None
