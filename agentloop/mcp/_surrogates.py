"""A JavaScript server that cuts text within an emoji sends JSON that the SDK refuses whole."""

import re
from collections.abc import AsyncIterator
from typing import Self

import httpx2

from .._hosts.crossings import either_loop
from .._http.reads import unwind

_ESCAPE = re.compile(
    rb"""\\(?: \\ | u[dD][89abAB]\w\w \\u[dD][c-fC-F]\w\w
        | (?P<unfinished> (?:u[dD][89abAB]\w\w (?:\\ (?:u\w{0,3})? )? | u\w{0,3} )? \Z )
        | (?P<half> u[dD][89a-fA-F]\w\w ) )""",
    re.VERBOSE,
)


class WholeCharacters(httpx2.AsyncByteStream):
    """Replaces each escaped half of a surrogate pair, even if chunks split the escape."""

    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream
        self._chunks: AsyncIterator[bytes] = aiter(stream)
        self._held = b""

    def __aiter__(self) -> Self:
        return self

    @either_loop  # an auth object may read a reply from asyncio
    async def __anext__(self) -> bytes:
        # What is held at the end is dropped: JSON that ends within an escape is invalid anyway.
        data, self._held = self._held + await anext(self._chunks), b""
        return _ESCAPE.sub(self._mend, data)

    def _mend(self, escape: re.Match[bytes]) -> bytes:
        if escape["unfinished"] is not None:
            self._held = escape[0]
            return b""
        return rb"\ufffd" if escape["half"] else escape[0]

    @either_loop
    async def aclose(self) -> None:
        try:
            await unwind(self._chunks)
        finally:
            await self._stream.aclose()
