"""Following an API's cursors, with an end."""

import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from inspect import isawaitable
from typing import Any, TypeVar

import httpx
import msgspec
import trio

from .._http.waiting import checkpoint, new_lock
from .._values import json
from .._values.checks import require_count
from .._values.errors import ConfigError, PaginationError

T = TypeVar("T")
FetchPage = Callable[[Any], Awaitable[tuple[Iterable[T], Any]]]
"""An async function from a cursor to `(items, next_cursor)`."""

_ITEMS_PER_CHECKPOINT = 256


def iter_items(fetch_page: FetchPage[T], *, max_pages: int = 1000) -> AsyncIterator[T]:
    """Iterate over the items of every page, holding one page at a time.

    `await fetch_page(cursor)` gives `(items, next_cursor)`. The first cursor is `None`, and a
    `next_cursor` of `None` or `""` marks the last page. Every step is a checkpoint. The iterator
    needs no closing, and can go on after a fetch that failed or was cancelled.

    Raises:
        PaginationError: While iterating, in place of a page past `max_pages` or a repeated one.
    """
    return _Pages("iter_items", fetch_page, max_pages)


async def collect_items(
    fetch_page: FetchPage[T],
    *,
    max_pages: int = 1000,
    max_items: int = 100_000,
    max_bytes: int = 64 * 2**20,
) -> list[T]:
    """Fetch every page as `iter_items` does, into one list. `max_bytes` caps it as JSON.

    Raises:
        PaginationError: A cap was passed, or a cursor came twice.
    """
    require_count("max_items", max_items)
    require_count("max_bytes", max_bytes)
    pages = _Pages("collect_items", fetch_page, max_pages)
    items: list[T] = []
    size = len("[")
    while not pages.ended:
        for item in await pages.fetch():
            if len(items) == max_items:
                raise pages.past("max_items", max_items)
            size += len(_encode("An item", item)) + len(",")
            if size > max_bytes:
                raise pages.past("max_bytes", max_bytes, observed_bytes=size)
            items.append(item)
            pages.items += 1
            if not len(items) % _ITEMS_PER_CHECKPOINT:
                await checkpoint()
    return items


class _Pages(AsyncIterator[T]):
    """A class, because a generator that is left early would be finalised late."""

    def __init__(self, function: str, fetch_page: FetchPage[T], max_pages: int) -> None:
        require_count("max_pages", max_pages)
        if not callable(fetch_page):
            raise _misshapen("is not a function")
        self.ended = False
        self.items = 0  # counted by whoever takes them
        self._function = function
        self._fetch_page = fetch_page
        self._max_pages = max_pages
        self._cursor: object = None
        # One digest for each page, so that a cursor's own size does not matter.
        self._seen: set[bytes] = set()
        self._page: Iterator[T] = iter(())
        self._one_reader: AbstractAsyncContextManager[None, None] | None = None

    async def __anext__(self) -> T:
        self._one_reader = self._one_reader or new_lock()  # only now is the loop known
        if not trio.lowlevel.in_trio_task():
            await checkpoint()  # which taking a free asyncio lock is not
        async with self._one_reader:  # or two tasks would each fetch the same page
            while True:
                for item in self._page:
                    self.items += 1
                    return item
                self._page = iter(())  # not every iterator lets go of its page at the end
                if self.ended:
                    raise StopAsyncIteration
                self._page = await self.fetch()

    async def fetch(self) -> Iterator[T]:
        await checkpoint()
        digest = _digest(self._cursor)
        if digest in self._seen:
            raise self._error(
                "The next cursor has been used before, so the pages go in a circle",
                "repeated_cursor",
                "Check that fetch_page sends its cursor, and returns None as the last one.",
            )
        if len(self._seen) == self._max_pages:
            raise self.past("max_pages", self._max_pages)
        pending = self._fetch_page(self._cursor)
        if not isawaitable(pending):
            raise _misshapen("is not async")
        page: object = await pending
        if not isinstance(page, tuple | list) or len(page) != 2:
            raise _misshapen(f"returned a {type(page).__name__} that is not a pair")
        items, cursor = page
        if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
            raise _misshapen(f"returned {type(items).__name__} in place of a list of items")
        self._seen.add(digest)
        self._cursor = cursor
        self.ended = cursor is None or cursor == ""
        return iter(items)

    def past(self, setting: str, limit: int, **details: int) -> PaginationError:
        return self._error(
            f"There is more than {setting}={limit:,} allows",
            f"{setting}_exceeded",
            f"Raise {self._function}({setting}=...) or ask for less.",
            setting=setting,
            limit=limit,
            **details,
        )

    def _error(self, problem: str, code: str, remedy: str, **details: object) -> PaginationError:
        pages = len(self._seen)
        return PaginationError(
            f"{problem} (pages so far: {pages:,}; items: {self.items:,}).",
            code=code,
            details={"pages": pages, "items": self.items, **details},
            next_action=remedy,
        )


def _misshapen(problem: str) -> ConfigError:
    return ConfigError(
        f"fetch_page {problem}.",
        next_action="Make fetch_page an async function of a cursor that returns "
        "(items, next_cursor).",
    )


def _encode(what: str, value: object) -> bytes:
    try:
        return json.dumps(value)
    except TypeError as error:
        raise ConfigError(
            f"{what} from fetch_page has no JSON form: {error}.",
            next_action="Return plain data from fetch_page, such as strings, numbers and dicts.",
        ) from None


def _digest(cursor: object) -> bytes:
    encoded = _encode("A cursor", str(cursor) if isinstance(cursor, httpx.URL) else cursor)
    plain = json.loads(encoded)
    if json.is_deeper_than(plain, json.MAX_KEPT_DEPTH):
        raise _misshapen("returned a cursor that is nested too deeply")
    return hashlib.sha256(msgspec.json.encode(plain, order="sorted")).digest()
