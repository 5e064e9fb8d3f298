"""Reading a server's listings within the caps, and its tools again when they change."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import attrs
import trio
from mcp import Client, MCPError, types
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from trio_util import AsyncValue

from .._values.checks import require_count
from .._values.errors import PaginationError
from ..toolkit import collect_items

Listed: TypeAlias = Literal["tools", "resources", "resource_templates", "prompts"]

_PAUSE_SECONDS = 0.5  # between listings that no call waits for
_TRAILING_SECONDS = 0.02  # over HTTP, an announcement has its own stream and may trail the result
_WAIT_SECONDS = 3  # the longest that a slow server holds up a result, or the start


@attrs.frozen
class ListingCaps:
    max_pages: int
    max_tools: int
    max_listing_bytes: int

    def __attrs_post_init__(self) -> None:
        for setting, value in attrs.asdict(self).items():
            require_count(setting, value)


async def list_all(kind: Listed, caps: ListingCaps, client: Client) -> list[Any]:
    list_page: Callable[..., Awaitable[types.PaginatedResult]] = getattr(client, f"list_{kind}")
    capability = "resources" if kind == "resource_templates" else kind

    async def fetch_page(cursor: list[str] | None) -> tuple[list[Any], list[str] | None]:
        try:
            page = await list_page(cursor=cursor[0] if cursor else None)
        except MCPError as error:
            # Templates have no capability of their own, so any server may lack them.
            is_promised = kind == capability and getattr(client.server_capabilities, kind)
            if error.code == types.METHOD_NOT_FOUND and not is_promised:
                return [], None
            raise
        # Since 2026-07-28, "" is a cursor like any other. Older servers may end with it.
        is_modern = client.protocol_version in MODERN_PROTOCOL_VERSIONS
        if page.next_cursor is None or not (page.next_cursor or is_modern):
            return getattr(page, kind), None
        return getattr(page, kind), [page.next_cursor]  # wrapped, as `collect_items` stops at ""

    try:
        return await collect_items(
            fetch_page,
            max_pages=caps.max_pages,
            max_items=caps.max_tools,
            max_bytes=caps.max_listing_bytes,
        )
    except PaginationError as error:
        cap = str(error.details.get("setting", ""))
        setting = {"max_items": "max_tools", "max_bytes": "max_listing_bytes"}.get(cap, cap)
        noun = kind.removesuffix("s").replace("_", " ")
        raise PaginationError(
            f"The MCP server's {noun} listing {f'passed {setting}' if setting else 'repeats'}.",
            code=error.code,
            details=error.details,
            next_action=f"Raise open_mcp({setting}=...)."
            if setting
            else "Fix the server's paging.",
        ) from None


class ToolWatcher:
    """Keeps `listed` up to date. Any number of announcements cost one listing at a time."""

    def __init__(
        self, caps: ListingCaps, seconds: float, on_failure: Callable[[Exception], None]
    ) -> None:
        self.listed: list[types.Tool] | None = None
        self.on_listed: Callable[[list[types.Tool]], None] = lambda _: None
        self._caps, self._seconds, self._on_failure = caps, seconds, on_failure
        self._announced, self._handled = AsyncValue(0), AsyncValue(0)
        self._calls = AsyncValue(0)  # what has failed is tried again at the next call
        self._is_awaited = AsyncValue(False)
        self._has_failed = self._may_trail = False

    def announce(self) -> None:
        self._announced.value += 1

    async def start(self, client: Client, nursery: trio.Nursery, *, is_http: bool) -> None:
        """Follow a new session. Only the first listing's failure is raised."""
        tools = client.server_capabilities.tools
        announces = bool(tools and tools.list_changed)
        self._may_trail = announces and is_http
        if announces and client.protocol_version in MODERN_PROTOCOL_VERSIONS:
            answered = trio.Event()
            nursery.start_soon(self._listen, client, answered)
            with trio.move_on_after(min(_WAIT_SECONDS, self._seconds / 4)):
                await answered.wait()
        if self.listed is None:
            self._handled.value = self._announced.value
            self.listed = await list_all("tools", self._caps, client)
        else:  # it may be another version, whose tools need approval
            await self._list_again(client)
        nursery.start_soon(self._follow, client)

    def call_begins(self) -> int:
        """The mark to give to `catch_up`."""
        self._calls.value += 1
        if self._has_failed:
            self._has_failed = False
            self.announce()
        return int(self._announced.value)

    async def catch_up(self, mark: int) -> None:
        """Let the next step see what was announced during a call, but never time the call out."""
        left = max(0, trio.current_effective_deadline() - trio.current_time())
        if self._may_trail:
            with trio.move_on_after(min(_TRAILING_SECONDS, left / 4)):
                await self._announced.wait_value(lambda count: count > mark)
        if (wanted := self._announced.value) > max(mark, self._handled.value):
            self._is_awaited.value = True
            with trio.move_on_after(min(_WAIT_SECONDS, left / 2)):
                await self._handled.wait_value(lambda count: count >= wanted)

    async def _follow(self, client: Client) -> None:
        while True:
            await self._announced.wait_value(lambda count: count > self._handled.value)
            await self._list_again(client)
            with trio.move_on_after(_PAUSE_SECONDS):
                await self._is_awaited.wait_value(True)

    async def _list_again(self, client: Client) -> None:
        count, self._is_awaited.value = self._announced.value, False
        try:
            with trio.fail_after(self._seconds):
                listed = await list_all("tools", self._caps, client)
            self.on_listed(listed)
            self.listed, self._has_failed = listed, False
        except Exception as error:
            self._has_failed = True
            self._on_failure(error)
        self._handled.value = count

    async def _listen(self, client: Client, answered: trio.Event) -> None:
        """Since 2026-07-28, a server announces changes only while it is asked to."""
        while True:
            heard_since = math.inf
            with suppress(Exception):  # the calls themselves report a server that is down
                async with client.listen(tools_list_changed=True) as events:
                    answered.set()
                    if not events.honored.tools_list_changed:
                        return
                    heard_since = trio.current_time()
                    self.announce()  # for what was missed meanwhile
                    async for _ in events:  # `announce` has had them, in order with the replies
                        pass
            answered.set()
            if trio.current_time() - heard_since < _WAIT_SECONDS:  # not just a proxy's idle limit
                await self._calls.wait_transition()
