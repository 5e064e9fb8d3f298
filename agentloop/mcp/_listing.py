"""Reading every page of a listing, within the caps."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeAlias

import attrs
from mcp import Client, MCPError, types
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from .._values.checks import require_count
from .._values.errors import PaginationError
from ..toolkit import collect_items

Listed: TypeAlias = Literal["tools", "resources", "resource_templates", "prompts"]

_SETTINGS = {
    "max_pages_exceeded": "max_pages",
    "max_items_exceeded": "max_tools",
    "max_bytes_exceeded": "max_listing_bytes",
}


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
        setting = _SETTINGS.get(error.code)
        noun = kind.removesuffix("s").replace("_", " ")
        raise PaginationError(
            f"The MCP server's {noun} listing {f'passed {setting}' if setting else 'repeats'}.",
            code=error.code,
            details=error.details,
            next_action=f"Raise open_mcp({setting}=...)."
            if setting
            else "Fix the server's paging.",
        ) from None
