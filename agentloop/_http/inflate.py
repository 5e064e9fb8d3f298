"""Undoing a Content-Encoding, a bounded amount at a time. No I/O."""

import zlib

from .._values.errors import UnreadableBodyError

ACCEPT_ENCODING = "gzip, deflate"
_MAX_BARREN_BYTES = 4 * 2**20


def _unreadable(problem: str, code: str) -> UnreadableBodyError:
    return UnreadableBodyError(
        f"The response's body {problem}.",
        code=code,
        next_action="Try again, or send the header Accept-Encoding: identity.",
    )


class Inflater:
    """Takes gzip or deflate data through `feed`, and gives it back through `take`."""

    def __init__(self, *, is_gzip: bool) -> None:
        self._is_gzip = is_gzip
        self._input = b""
        self._member: zlib._Decompress | None = None
        self._barren = 0

    @classmethod
    def for_encoding(cls, header: str) -> "Inflater | None":
        """The inflater for this Content-Encoding, or `None` if the body is plain."""
        names = [name for name in header.lower().replace(",", " ").split() if name != "identity"]
        if not names:
            return None
        if names not in (["gzip"], ["x-gzip"], ["deflate"]):
            problem = f"has Content-Encoding {header[:80]!r}, but only gzip or deflate can be read"
            raise _unreadable(problem, "unknown_encoding")
        return cls(is_gzip=names != ["deflate"])

    def feed(self, data: bytes) -> None:
        """Add input. Call it only once `take` has run dry."""
        # Caps count output, so input that gives none needs a cap of its own.
        self._barren += len(data)
        if self._barren > _MAX_BARREN_BYTES:
            raise _unreadable("goes on and on, but decompresses to nothing", "body_corrupt")
        self._input += data

    def take(self, max_bytes: int) -> bytes:
        """Up to `max_bytes` of output; empty when more input is needed."""
        while member := self._member or self._begin_member():
            try:
                output = member.decompress(self._input, max_bytes)
            except zlib.error:
                raise _unreadable("is not valid compressed data", "body_corrupt") from None
            # Real data gives back about a byte or more for each one taken.
            self._barren = max(0, self._barren - 2 * len(output))
            if not member.eof:
                self._input = member.unconsumed_tail
                return output
            self._input, self._member = member.unused_data, None
            if output:
                return output
        return b""

    def finish(self) -> None:
        """Check that the input ended where a member did."""
        if self._member or self._input:
            raise _unreadable("ends in the middle of its compressed data", "body_truncated")

    def _begin_member(self) -> "zlib._Decompress | None":
        if self._is_gzip:
            self._input = self._input.lstrip(b"\0")  # members may be padded
        if len(self._input) < 2:
            return None
        if self._is_gzip:
            window = 16 + zlib.MAX_WBITS
        elif self._input[0] & 0x0F == zlib.DEFLATED and int.from_bytes(self._input[:2]) % 31 == 0:
            window = zlib.MAX_WBITS
        else:
            window = -zlib.MAX_WBITS  # some servers leave the zlib header off
        self._member = zlib.decompressobj(window)
        return self._member
