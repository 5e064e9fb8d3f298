"""What `open_mcp` gives."""

import contextvars
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self, TypeVar

import trio
from mcp import Client, types

from .._hosts.crossings import either_loop
from .._tools.tools import Tool
from .._values.errors import ConfigError, McpError, ToolError
from .._values.messages import Content, Message
from ._callers import Caller, run_with
from ._content import prompt_messages, resource_parts
from ._listing import list_all
from ._tools import ServerTools

T = TypeVar("T")


class McpServer(tuple[Tool, ...]):
    """A toolset that follows a server's tools, and can also read its resources and prompts.

    As a tuple, it holds the tools that were listed when the block opened.
    Each method asks the server anew, within the block's `call_timeout` and caps. It raises
    `McpError` if the server fails or refuses, and `PaginationError` if a listing passes a cap.
    """

    def __new__(cls, source: ServerTools | Iterable[Tool] = ()) -> Any:
        # Code that rebuilds a tuple, such as `dataclasses.asdict`, calls its type with the items.
        return (
            super().__new__(cls, source.tools) if isinstance(source, ServerTools) else tuple(source)
        )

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
        if not isinstance(uri, str):
            raise ConfigError(
                f"uri cannot be a {type(uri).__name__}.",
                next_action="Pass a string, such as a listed resource's .uri.",
            )
        return resource_parts(await self._ask(lambda client: client.read_resource(uri)))

    async def list_prompts(self) -> list[types.Prompt]:
        """The prompts, each with its `name` and `arguments`. Empty if the server offers none."""
        return await self._ask(partial(list_all, "prompts", self._session.caps))

    async def get_prompt(
        self, name: str, arguments: Mapping[str, str] | None = None
    ) -> list[Message]:
        """A prompt, filled in, as messages for `history=`."""
        if not isinstance(arguments, Mapping | None) or not all(
            isinstance(each, str) for each in (name, *(arguments or {}).values())
        ):
            raise ConfigError(
                "A prompt's name and arguments must be strings.",
                next_action='Call it as get_prompt("review", {"lines": "20"}).',
            )
        given = dict(arguments or {})
        return prompt_messages(await self._ask(lambda client: client.get_prompt(name, given)))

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
