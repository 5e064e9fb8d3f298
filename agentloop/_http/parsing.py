"""One HTTP/1.1 response, from bytes that may be split anywhere. It does no I/O.

httptools does the parsing. It has no caps and cannot see the end of a connection, so we add both.
"""

import re

import httptools
import httpx

# As httpcore's. It bounds the heads of a response together, and its framing between two chunks.
MAX_HEAD_BYTES = 100 * 2**10
_END_OF_HEAD = re.compile(rb"\n\r?\n")


class _SurplusError(Exception):
    """Bytes follow the response, and are the start of another that nobody asked for."""


class _Callbacks:
    """Apart from `ResponseParser`, which would otherwise be in a reference cycle with httptools."""

    def __init__(self) -> None:
        self.headers: list[tuple[bytes, bytes]] = []
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append  # called for every chunk, so it runs no Python
        self.is_complete = self.is_in_body = False

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise _SurplusError

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.is_in_body:  # or it is a trailer
            self.headers.append((name, value.rstrip(b" \t")))

    def on_message_complete(self) -> None:
        self.is_complete = True


class ResponseParser:
    """Its methods raise `httpx.RemoteProtocolError`.

    Attributes:
        status: 0 until the final response's head is whole.
        keeps_alive: Once `is_complete`, whether the connection can take another request.
    """

    def __init__(self) -> None:
        self.status = 0
        self.keeps_alive = False
        self._head = bytearray()
        self._framing_bytes = 0
        self._ends_with_connection = False
        self._fault = ""
        self._begin_message()

    def _begin_message(self) -> None:
        self._seen = _Callbacks()
        self.headers = self._seen.headers
        self._parser = httptools.HttpResponseParser(self._seen)
        # What h11, and so httpx, lets pass.
        self._parser.set_dangerous_leniencies(
            lenient_chunked_length=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )

    @property
    def is_complete(self) -> bool:
        return self._seen.is_complete

    def feed_head(self, data: bytes) -> bytes:
        """Take bytes until `status` is set. Gives those that follow the head."""
        if not data:
            raise httpx.RemoteProtocolError("Server disconnected without sending a response.")
        start = max(0, len(self._head) - 2)
        self._head += data
        while not self.status and (found := _END_OF_HEAD.search(self._head, start)):
            head, start = self._head[: found.end()], 0
            del self._head[: found.end()]
            self._count_framing(len(head))
            self._read_head(head)
        if self.status:
            rest, self._head, self._framing_bytes = bytes(self._head), bytearray(), 0
            return rest
        if not b"HTTP/".startswith(self._head[:5]):
            raise httpx.RemoteProtocolError("The server does not speak HTTP.")
        self._count_framing(0, unfinished=len(self._head))
        return b""

    def _read_head(self, head: bytearray) -> None:
        try:
            self._parser.feed_data(head)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise httpx.RemoteProtocolError(f"The response's head is invalid: {error}") from None
        if (status := self._parser.get_status_code()) < 100 or status == 101:
            raise httpx.RemoteProtocolError(f"The response has the status {status}.")
        if status < 200:
            self._begin_message()
            return
        self.status, self._seen.is_in_body = status, True
        framing = {name.lower(): value.lower() for name, value in self.headers}
        if framing.get(b"transfer-encoding", b"chunked") != b"chunked":
            raise httpx.RemoteProtocolError("Only Transfer-Encoding: chunked is supported.")
        ways = (b"transfer-encoding" in framing) + (b"content-length" in framing)
        self._ends_with_connection = not ways
        # From the headers, as httptools has forgotten them by now if there is no body.
        self.keeps_alive = (
            ways == 1
            and head.startswith(b"HTTP/1.1")
            and not any(
                n.lower() == b"connection" and b"close" in v.lower() for n, v in self.headers
            )
        )

    def feed_body(self, data: bytes) -> bytes:
        """Take bytes, or `b""` for the end of the connection. Gives the body that they hold."""
        if not data:
            if not self._ends_with_connection:
                raise httpx.RemoteProtocolError("The server closed the connection in mid-response.")
            self._seen.is_complete = True
            return b""
        pieces = self._seen.pieces
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self.keeps_alive = False
            if not self._seen.is_complete:
                self._fault = f"The response is corrupt: {error}"
        if not pieces:
            self._count_framing(len(data))
            return b""
        self._framing_bytes = 0
        body = b"".join(pieces)
        pieces.clear()
        return body

    def raise_if_corrupt(self) -> None:
        """Apart from `feed_body`, so that what came before the fault is still given."""
        if self._fault:
            raise httpx.RemoteProtocolError(self._fault)

    def _count_framing(self, size: int, *, unfinished: int = 0) -> None:
        self._framing_bytes += size
        if self._framing_bytes + unfinished > MAX_HEAD_BYTES:
            raise httpx.RemoteProtocolError("The response's headers are too long.")
