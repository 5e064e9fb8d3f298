"""A bound on what JSON takes once decoded: `{},` is 3 bytes on the wire and 72 in memory."""

from .._values.errors import too_large

_VALUE_BYTES = 128  # no less than a decoded value takes, on average, besides its text
_FREE_VALUES = 2**16  # allowed under any cap, so that ordinary events need no counting
_SLICE = 64 * 2**10
_QUOTE, _BACKSLASH = b'"\\'
_UNCOUNTED = bytes(set(range(256)) - set(b'"{[,:'))


class ValueCounter:
    """Counts the values and keys of JSON that may be split anywhere, without decoding it."""

    __slots__ = ("_escaped", "_in_string")

    def __init__(self) -> None:
        self._escaped = False
        self._in_string = False

    def feed(self, data: bytes | bytearray) -> int:
        """How many of `{[,:` these next bytes have outside strings."""
        if len(data) < _SLICE and not (self._escaped or _QUOTE in data or _BACKSLASH in data):
            return 0 if self._in_string else len(data.translate(None, _UNCOUNTED))
        count = 0
        for start in range(0, len(data), _SLICE):
            piece = data[start + self._escaped : start + _SLICE].replace(b"\\\\", b"")
            self._escaped = piece.endswith(b"\\")
            runs = piece.replace(b'\\"', b"").translate(None, _UNCOUNTED).split(b'"')
            count += sum(map(len, runs[self._in_string :: 2]))
            self._in_string ^= len(runs) % 2 == 0
        return count


def count_values(data: bytes | bytearray) -> int:
    return ValueCounter().feed(data)


def check_values(count: int, max_bytes: int) -> None:
    """Raise if this many values would pass the cap once decoded."""
    if count > _FREE_VALUES and count * _VALUE_BYTES > max_bytes:
        raise too_large(
            "The reply's JSON, once decoded,",
            max_bytes=max_bytes,
            observed_bytes=count * _VALUE_BYTES,
            next_action="Raise Limits(max_response_bytes=...) or ask for less.",
        )


def check_density(data: bytes | bytearray, max_bytes: int) -> None:
    if len(data) > _FREE_VALUES:
        check_values(count_values(data), max_bytes)
