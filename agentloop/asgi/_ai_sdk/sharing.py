"""What all who follow a turn hold in common. A copy for each would grow with those who stall."""

from collections.abc import Awaitable, Callable, Hashable
from weakref import WeakValueDictionary

import trio


class _Pieces(list[str]):
    """A list to which there can be weak references."""


_texts: WeakValueDictionary[Hashable, _Pieces] = WeakValueDictionary()


class SharedText:
    """One follower's place in a text. All with the same `key` must add the same pieces."""

    def __init__(self, key: Hashable) -> None:
        self._pieces = _texts.setdefault(key, _Pieces())
        self._count = 0

    def add(self, piece: str) -> None:
        if self._count == len(self._pieces):  # nobody is further on
            self._pieces.append(piece)
        self._count += 1

    def __str__(self) -> str:
        return "".join(self._pieces[: self._count])


class SharedOpening:
    """The frames that come before a turn's own. The first follower to ask builds them."""

    def __init__(self) -> None:
        self.data = b""
        self._building = trio.Lock()

    async def fill(self, build: Callable[[], Awaitable[bytes]]) -> None:
        async with self._building:
            self.data = self.data or await build()
