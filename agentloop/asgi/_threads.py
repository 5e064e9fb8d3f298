"""A caller's list of threads, and how any page is asked for."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from .._values.errors import ConfigError
from ._branches import branch_of
from ._callers import Caller, prefix_of
from ._http import Json, Refusal

if TYPE_CHECKING:
    from ..store import Store, TurnRecord

_MAX_LIMIT = 1000


def _invalid_page() -> Refusal:
    return Refusal(
        400,
        "invalid_request",
        "cursor or limit is not valid.",
        "Set cursor to the last page's nextCursor, and limit to a whole number above 0.",
    )


def read_limit(query: Mapping[str, str], default: int) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,14}", limit := query.get("limit", str(default))):
        raise _invalid_page()
    return min(int(limit), _MAX_LIMIT)


def cursor_after(position: int, latest: "TurnRecord | None") -> str:
    """The cursor of a page of messages. It holds only until an edit or a deletion."""
    return f"{branch_of(latest)}{position}"


def read_position(query: Mapping[str, str], latest: "TurnRecord | None") -> int:
    cursor = query.get("cursor", "0")
    if not (found := re.fullmatch(r"(?:[0-9a-f]{12}-)?([0-9]{1,15})", cursor)):
        raise _invalid_page()
    if (position := int(found[1])) and (latest is None or cursor != cursor_after(position, latest)):
        raise Refusal(
            409,
            "thread_changed",
            "The thread has been edited or deleted since the page before this one.",
            "Discard the pages that you have, and read again with no cursor.",
        )
    return position


async def list_threads(store: "Store", caller: Caller, query: Mapping[str, str]) -> Json:
    prefix, limit = prefix_of(caller), read_limit(query, 50)
    try:
        # One more than is shown, to know whether there is a next page.
        found = await store.list_conversations(
            prefix=prefix, before=query.get("cursor"), limit=limit + 1
        )
    except ConfigError:
        raise _invalid_page() from None
    return {
        "threads": [
            {
                "threadId": each.id.removeprefix(prefix),
                "title": each.title,
                "updatedAt": each.updated_at,
            }
            for each in found[:limit]
        ],
        "nextCursor": found[limit - 1].cursor if len(found) > limit else None,
    }
