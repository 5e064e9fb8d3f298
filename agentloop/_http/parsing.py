"""One HTTP/1.1 response, from bytes that may be split anywhere. It does no I/O.

httptools does the parsing. It has no caps and cannot see the end of a connection, so we add both.
It is also stricter than httpcore's parser, h11, which therefore has the last word on an odd head.
"""

import re

import httptools

from .values import RemoteProtocolError

# As httpcore's. It bounds the heads of a response together, and its framing between two chunks.
MAX_HEAD_BYTES = 100 * 2**10
_END_OF_HEAD = re.compile(rb"\n\r?\n")
# A folded line, and stray bytes that some releases of httptools let pass.
_ODDITY = re.compile(rb"\n[ \t]|\r\r|\0")
_CLOSE = re.compile(rb"\nconnection:(?:.|\n[ \t])*close")
_FRAMING_HEADERS = (b"transfer-encoding", b"content-length")

_Headers = list[tuple[bytes, bytes]]


def asks_to_close(head: bytes | bytearray) -> bool:
    return _CLOSE.search(head.lower()) is not None


def _framing_in(headers: _Headers) -> _Headers:
    return [(n.lower(), v.lower()) for n, v in headers if n.lower() in _FRAMING_HEADERS]


class _SurplusError(Exception):
    """Bytes follow the response, and are the start of another that nobody asked for."""


class _Callbacks:
    """Apart from `ResponseParser`, which would otherwise be in a reference cycle with httptools."""

    def __init__(self) -> None:
        self.headers: _Headers = []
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
    """Its methods raise `RemoteProtocolError`.

    Attributes:
        status: 0 until the final response's head is whole.
        keeps_alive: Once `is_complete`, whether the connection can take another request.
    """

    def __init__(self) -> None:
        self.status = self._framing_bytes = 0
        self.keeps_alive = self._ends_with_connection = False
        self._head = bytearray()
        self._framing: _Headers = []
        self._fault = ""
        self._begin_message()

    def _begin_message(self) -> None:
        self._seen = _Callbacks()
        self.headers = self._seen.headers
        self._parser = httptools.HttpResponseParser(self._seen)
        self._parser.set_dangerous_leniencies(lenient_spaces_after_chunk_size=True)  # as h11

    @property
    def is_complete(self) -> bool:
        return self._seen.is_complete

    def take_headers(self) -> dict[str, str]:
        """Give the headers, by lower-case name, and forget them, or they would be held twice."""
        joined: dict[str, str] = {}
        for raw_name, raw_value in self.headers:
            name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
            joined[name] = f"{joined[name]}, {value}" if name in joined else value
        self.headers = self._seen.headers = self._framing = []
        return joined

    def feed_head(self, data: bytes) -> bytes:
        """Take bytes until `status` is set. Gives those that follow the head."""
        if not data:
            raise RemoteProtocolError("Server disconnected without sending a response.")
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
            raise RemoteProtocolError("The server does not speak HTTP.")
        self._count_framing(0, unfinished=len(self._head))
        return b""

    def _read_head(self, head: bytearray) -> None:
        if not self._read_usual_head(head):
            self._read_odd_head(head)
        if (status := self._parser.get_status_code()) < 200:
            self._begin_message()
            return
        self.status, self._seen.is_in_body = status, True
        self._ends_with_connection = not (self._framing or self.is_complete)
        # From the headers, as httptools has forgotten them by now if there is no body.
        self.keeps_alive = (
            not self._ends_with_connection
            and len(self._framing) < 2  # or a proxy may disagree with us on where the body ends
            and head.startswith(b"HTTP/1.1")
            and not asks_to_close(head)
        )

    def _read_usual_head(self, head: bytearray) -> bool:
        if not head.startswith(b"HTTP/1.") or _ODDITY.search(head):
            return False
        try:
            self._parser.feed_data(head)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return False
        self._framing = _framing_in(self.headers)
        match self._framing:
            case [] | [(b"content-length", _)] | [(b"transfer-encoding", b"chunked")]:
                return self._parser.get_status_code() >= 200
        return False

    def _read_odd_head(self, head: bytearray) -> None:
        """h11 reads the head, and httptools is told only how the body is framed."""
        import h11  # here, as most processes never need it

        reader = h11.Connection(h11.CLIENT)
        reader.send(h11.Request(method="POST", target="/", headers=[("host", "")]))
        reader.receive_data(bytes(head))
        try:
            response = reader.next_event()
            assert isinstance(response, h11.Response | h11.InformationalResponse)
            self._begin_message()
            self.headers = response.headers.raw_items()
            self._framing = _framing_in(self.headers)
            lines = [b"HTTP/1.1 %d " % response.status_code]
            if self._framing and response.status_code >= 200:
                lines.append(b"%s: %s" % max(self._framing))  # Transfer-Encoding, if both
            self._parser.feed_data(b"\r\n".join([*lines, b"", b""]))
        except (h11.RemoteProtocolError, httptools.HttpParserError) as error:
            raise RemoteProtocolError(f"The response's head is invalid: {error}") from None

    def feed_body(self, data: bytes) -> bytes:
        """Take bytes, or `b""` for the end of the connection. Gives the body that they hold."""
        if not data:
            if not self._ends_with_connection:
                raise RemoteProtocolError("The server closed the connection in mid-response.")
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
            raise RemoteProtocolError(self._fault)

    def _count_framing(self, size: int, *, unfinished: int = 0) -> None:
        self._framing_bytes += size
        if self._framing_bytes + unfinished > MAX_HEAD_BYTES:
            raise RemoteProtocolError("The response's headers are too long.")
