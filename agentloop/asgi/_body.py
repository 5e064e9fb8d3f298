"""A JSON body as it arrives, bounded in bytes and in what parsing it will cost. No I/O."""

import os
import re

from .._wire.density import ValueCounter

_MAX_ITEMS = 500_000  # parsed, each may take 100 bytes for the 2 that it took to send
_RESENT_FACTOR = 16
# Inside a string every quote has a backslash, so this matches only a real key and its value.
_ATTACHMENT = re.compile(
    rb'"(?:value|data|url)"\s*:\s*"(?:data:[^",]{0,256},)?([A-Za-z0-9+/=\\]{4096,}+)(?<!\\)"'
)

DROPPED = f"dropped-{os.urandom(8).hex()}"
"""Stands for an attachment that did not fit. Whoever needs its bytes must refuse the request."""


class TooLarge(Exception):
    """Its text says which limit the body has passed."""


class Body:
    """Clients send a whole thread each time, though the store already has its attachments.

    So a body that passes `max_bytes` loses its oldest attachments, for as long as it has any.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._thinned = bytearray()
        self._rest = bytearray()
        self._received = 0
        self._items = 0
        self._counter = ValueCounter()

    def add(self, chunk: bytes) -> None:
        self._received += len(chunk)
        if self._received > (most := self._max_bytes * _RESENT_FACTOR):
            raise TooLarge(f"The body, with its earlier attachments, is over {most:,} bytes.")
        self._items += self._counter.feed(chunk)
        if self._items > _MAX_ITEMS:
            raise TooLarge(f"The body has over {_MAX_ITEMS:,} JSON keys, values and brackets.")
        self._rest += chunk
        while len(self._thinned) + len(self._rest) > self._max_bytes:
            if not (oldest := _ATTACHMENT.search(self._rest)):
                raise TooLarge(f"The body is over {self._max_bytes:,} bytes.")
            self._thinned += self._rest[: oldest.start(1)] + DROPPED.encode()
            del self._rest[: oldest.end(1)]

    def take(self) -> bytearray:
        whole, self._rest = self._rest, bytearray()
        whole[:0] = self._thinned
        self._thinned.clear()
        return whole
