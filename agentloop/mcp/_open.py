"""`open_mcp`, and the `McpServer` that it gives."""

import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import httpx2
import trio
from mcp import Client, types

from .._hosts.blocks import opens_block
from .._hosts.crossings import either_loop
from .._tools.tools import Tool
from .._values.checks import require, require_count, require_seconds
from .._values.errors import ConfigError, McpError, ToolError
from .._values.groups import bare_errors
from .._values.messages import Content, Message
from ..toolkit._process_group import StrPath
from ._callers import Caller, Elicitation, Questions, run_with
from ._content import prompt_messages, resource_parts
from ._http import HttpServer
from ._listing import ListingCaps, list_all
from ._session import Server, Session
from ._stdio import StdioServer
from ._tools import ServerTools, ToolFilter, ToolOptions

T = TypeVar("T")
_CALL_SECONDS = 600


class McpServer(tuple[Tool, ...]):
    """A toolset that follows a server's tools, and can also read its resources and prompts.

    As a tuple, it holds the tools that were listed when the block opened.
    Each method asks the server anew, within the block's `call_timeout` and caps. It raises
    `McpError` if the server fails or refuses, and `PaginationError` if a listing passes a cap.
    """

    def __new__(cls, source: ServerTools | Iterable[Tool] = ()) -> Any:
        # Code that rebuilds a tuple, such as `dataclasses.asdict`, calls its type with the items.
        if isinstance(source, ServerTools):
            return super().__new__(cls, source.tools)
        return tuple(source)

    def __init__(self, source: ServerTools) -> None:
        self._source, self._session = source, source.session
        self._seconds = source.options.call_timeout

    @property
    def tools(self) -> tuple[Tool, ...]:
        """The tools as the server last listed them."""
        return self._source.tools

    @property
    def instructions(self) -> str | None:
        """What the server tells a model about its use, cut at 16,384 characters."""
        return self._session.instructions

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self  # a connection cannot be copied

    async def list_resources(self) -> list[types.Resource]:
        """The resources, each with its `uri` and `name`. Empty if the server offers none."""
        return await self._ask(partial(list_all, "resources", self._session.caps))

    async def list_resource_templates(self) -> list[types.ResourceTemplate]:
        """The patterns of further URIs that can be read, each with its `uri_template`."""
        return await self._ask(partial(list_all, "resource_templates", self._session.caps))

    async def read_resource(self, uri: str) -> list[Content]:
        """A resource as text, image and file parts, which a prompt or a tool's result can hold."""
        require(isinstance(uri, str), "uri", uri, "a string, such as a listed resource's .uri")
        return resource_parts(await self._ask(lambda client: client.read_resource(uri)))

    async def list_prompts(self) -> list[types.Prompt]:
        """The prompts, each with its `name` and `arguments`. Empty if the server offers none."""
        return await self._ask(partial(list_all, "prompts", self._session.caps))

    async def get_prompt(
        self, name: str, arguments: Mapping[str, str] | None = None
    ) -> list[Message]:
        """A prompt, filled in, as messages for `history=`."""
        require(isinstance(name, str), "name", name, "a string")
        given = {} if arguments is None else arguments
        is_text = isinstance(given, Mapping) and all(isinstance(x, str) for x in given.values())
        require(is_text, "arguments", arguments, 'a dict of strings, such as {"lines": "20"}')
        return prompt_messages(await self._ask(lambda client: client.get_prompt(name, dict(given))))

    @either_loop
    async def _ask(self, send: Callable[[Client], Awaitable[T]]) -> T:
        request = partial(self._session.request, Caller(), send)
        with trio.move_on_after(self._seconds):
            try:
                # The SDK keeps its last caller's context variables, which can lead to a turn.
                return await run_with(contextvars.Context(), request)
            except ToolError as error:
                raise McpError(error.message, code=error.code) from None
        raise McpError(
            f"The MCP server did not answer within {self._seconds:g} s.",
            code="mcp_call_timeout",
            next_action="If it is only slow, raise open_mcp(call_timeout=...).",
        )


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
    read_only: ToolFilter = False,
    deferred: ToolFilter = False,
    background_after: float | Mapping[str, float] | None = None,
    call_timeout: float | None = None,
    start_timeout: float = 60,
    restart: int = 3,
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
            It runs on the caller's loop, and `auth` on the block's. In a call, both see its
            context variables, and a stop cancels them; renewing a session belongs to no call.
        prefix: Put before each tool's name.
        include: The tools to keep: a bool, the server's names, or a function of `mcp.types.Tool`.
        needs_approval: The tools that pause for approval, chosen in the same ways.
        idempotent: The tools that recovery may run again, chosen in the same ways.
        read_only: The tools that change nothing, and so may start early, chosen likewise.
        deferred: The tools that a model must first find with `search_tools`, chosen likewise.
        background_after: Seconds until a call goes to the background: one number for every tool,
            or a dict by the server's names.
        call_timeout: Seconds for each call: 600 by default, or `math.inf` for no limit.
        start_timeout: Seconds to start, sign in and list the tools; or to do so again.
        restart: How often a program that has exited is started again for the next call, with no
            answered call between. The call in flight is never sent again.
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
    require_count("restart", restart, minimum=0)
    require_count("max_message_bytes", max_message_bytes)
    caps = ListingCaps(max_pages, max_tools, max_listing_bytes)
    call_timeout = _CALL_SECONDS if call_timeout is None else call_timeout
    options = ToolOptions(
        prefix,
        include,
        needs_approval,
        idempotent,
        read_only,
        deferred,
        background_after,
        call_timeout,
    )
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
    session = Session(server, start_timeout, restart, caps, Questions(elicit))
    with bare_errors():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.run, name="mcp")
            try:
                yield McpServer(ServerTools(options, session, await session.wait_for_listing()))
            finally:
                session.close()
