"""iter_items and collect_items."""

import weakref

import httpx
import pytest
import trio

from agentloop import ConfigError, PaginationError
from agentloop.toolkit import collect_items, iter_items


def playing(*pages):
    remaining = iter(pages)

    async def fetch_page(cursor):
        return next(remaining)

    return fetch_page


PAGES = [([1, 2], 0), ([], {}), ([3], "")]


async def test_exactly_at_every_cap():
    """Falsy cursors and empty pages go on, and an empty string ends."""
    caps = {"max_pages": 3, "max_items": 3, "max_bytes": len("[1,2,3]")}
    assert await collect_items(playing(*PAGES), **caps) == [1, 2, 3]
    assert [item async for item in iter_items(playing(*PAGES), max_pages=3)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("setting", "limit", "pages"), [("max_pages", 2, 2), ("max_items", 2, 3), ("max_bytes", 6, 3)]
)
async def test_one_past_a_cap(setting, limit, pages):
    """The error says how far it got and names the argument."""
    with pytest.raises(PaginationError, match=rf"collect_items\({setting}=") as caught:
        await collect_items(playing(*PAGES), **{setting: limit})
    assert caught.value.code == f"{setting}_exceeded"
    assert (caught.value.details["pages"], caught.value.details["items"]) == (pages, 2)


@pytest.mark.parametrize(
    "cursors",
    [[0, 0], [*range(500), 7], [{"a": 1, "b": 2}, [1], {"b": 2, "a": 1}], [httpx.URL("/a")] * 2],
)
async def test_cycles(cursors):
    """A cycle is caught before any page comes twice."""
    with pytest.raises(PaginationError) as caught:
        await collect_items(playing(*[([1], cursor) for cursor in cursors]))
    assert (caught.value.code, caught.value.details["pages"]) == ("repeated_cursor", len(cursors))


async def test_one_page_at_a_time():
    """A page is dead before the next is fetched."""
    pages = []

    class Page(list):
        pass

    async def fetch_page(cursor):
        assert not any(page() for page in pages)
        pages.append(weakref.ref(page := Page([1])))
        return page, len(pages) if len(pages) < 3 else None

    assert [item async for item in iter_items(fetch_page)] == [1, 1, 1]


async def test_empty_pages_can_be_cancelled():
    """The loop is a checkpoint even if fetch_page is not."""

    async def fetch_page(cursor):
        scope.cancel()
        return [], (cursor or 0) + 1

    with trio.CancelScope() as scope:
        await anext(iter_items(fetch_page))
    assert scope.cancelled_caught


@pytest.mark.parametrize("page", [None, ("ab", None), ([object()], None), ([], object())])
async def test_misshapen_page(page):
    """The error points to fetch_page."""
    with pytest.raises(ConfigError, match="fetch_page"):
        await collect_items(playing(page))


async def test_workers_can_share_one_iterator():
    """Each item goes to exactly one of them."""
    seen = []

    async def fetch(cursor):
        await trio.lowlevel.checkpoint()
        page = cursor or 0
        return [page], page + 1 if page < 3 else None

    async def work():
        seen.extend([item async for item in items])

    items = iter_items(fetch)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(work)
        nursery.start_soon(work)
    assert sorted(seen) == [0, 1, 2, 3]
