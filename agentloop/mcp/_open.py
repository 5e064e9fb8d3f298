"""`open_mcp`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any

import httpx2
import trio

from .._hosts.blocks import opens_block
from .._values.checks import require_count, require_seconds
from .._values.errors import ConfigError
from .._values.groups import bare_errors
from ..toolkit._process_group import StrPath
from ._elicitation import Elicitation, Questions
from ._http import HttpServer
from ._listing import ListingCaps
from ._server import McpServer
from ._session import Server, Session
from ._stdio import StdioServer
from ._tools import ServerTools, ToolFilter, ToolOptions

_CALL_SECONDS = 600


@opens_block
async def open_mcp(
    *,
    command: Sequence[StrPath] | None = None,
    env: Mapping[str, str] | None = None,
    cwd: StrPath | None = None,
    url: str | None = None,
    headers: Mapping[str, str] | None = None,
    auth: httpx2.Auth | None = None,
    elicit: Callable[[Elicitation], Awaitable[Mapping[str, Any] | None]] | None = None,
    prefix: str = "",
    include: ToolFilter = True,
    needs_approval: ToolFilter = False,
    idempotent: ToolFilter = False,
    deferred: ToolFilter = False,
    call_timeout: float | None = None,
    start_timeout: float = 60,
    max_message_bytes: int = 16 * 2**20,
    max_pages: int = 100,
    max_tools: int = 1000,
    max_listing_bytes: int = 16 * 2**20,
) -> AsyncIterator[McpServer]:
    """Connect to an MCP server and give its tools, for any number of agents and turns.

    However the block ends, a server started with `command` is gone first, with its process group.
    A server's failure gives error results, and never cancels the block.

    Args:
        command: A program and its arguments, to speak to over stdio.
        env: Variables to add to the few harmless ones that the program inherits.
        cwd: The folder to run it in.
        url: A Streamable HTTP endpoint, in place of `command`.
        headers: Sent with each request.
        auth: Signs in to `url`: an `httpx2.Auth`, such as one from `mcp.client.oauth`.
        elicit: Answers the server's questions: a dict accepts one, and `None` declines.
        prefix: Put before each tool's name.
        include: The tools to keep: a bool, the server's names, or a function of `mcp.types.Tool`.
        needs_approval: The tools that pause for approval, chosen in the same ways.
        idempotent: The tools that recovery may run again, chosen in the same ways.
        deferred: The tools that a model must first find with `search_tools`, chosen likewise.
        call_timeout: Seconds for each call: 600 by default, or `math.inf` for no limit.
        start_timeout: Seconds to start, sign in and list the tools; or to do so again.
        max_message_bytes: The cap on each message from the server.
        max_pages: The cap on pages of each listing.
        max_tools: The cap on listed tools, before `include`; and on resources or prompts.
        max_listing_bytes: The cap on each whole listing, as JSON.

    Raises:
        ConfigError: An argument cannot work, or the program cannot be started.
        McpError: The server failed, or did not answer in time, before its tools were listed.
        PaginationError: The listing passed a cap.
    """
    require_seconds("start_timeout", start_timeout)
    require_count("max_message_bytes", max_message_bytes)
    caps = ListingCaps(max_pages, max_tools, max_listing_bytes)
    call_timeout = _CALL_SECONDS if call_timeout is None else call_timeout
    options = ToolOptions(prefix, include, needs_approval, idempotent, deferred, call_timeout)
    server: Server
    if command is not None and url is None and headers is None and auth is None:
        server = StdioServer(command, env, cwd, max_message_bytes)
    elif url is not None and command is None and env is None and cwd is None:
        server = HttpServer(url, headers, auth, max_message_bytes)
    else:
        raise ConfigError(
            "open_mcp needs one server, and only the options for its kind.",
            next_action="Pass command= (with env= and cwd=), or url= (with headers= and auth=).",
        )
    session = Session(server, start_timeout, caps, Questions(elicit))
    with bare_errors():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.run, name="mcp")
            try:
                yield McpServer(ServerTools(options, session, await session.wait_for_listing()))
            finally:
                session.close()
