"""AWS's binary event stream, from bytes that may be split anywhere.

A frame is its length, its headers' length, a checksum of those two, the headers, the payload, and
a checksum of all that. botocore's parser is not used: it has no cap of ours, and a bearer key
needs no botocore.
"""

import struct
import zlib
from collections.abc import Callable

from .._values.errors import ModelError
from .._values.limits import reply_too_large
from .density import check_density

_PRELUDE = struct.Struct(">III")
_CHECKSUM_BYTES = 4
_MAX_HEADER_BYTES = 128 * 2**10  # the format's own limit
# The size of a header's value, by its type. Bytes (6) and strings (7) give their own.
_VALUE_BYTES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


class FrameParser:
    """Calls `on_frame` with the text headers and the payload of each frame that is sound."""

    def __init__(
        self, on_frame: Callable[[dict[str, str], bytearray], None], *, max_bytes: int
    ) -> None:
        self._on_frame = on_frame
        self._max_bytes = max_bytes
        self._buffer = bytearray()
        self._has_begun = False

    def feed(self, data: bytes) -> None:
        self._buffer += data
        while len(buffer := self._buffer) >= _PRELUDE.size:
            size, payload_start = self._read_prelude()
            if len(buffer) < size:
                return
            end = size - _CHECKSUM_BYTES
            if zlib.crc32(memoryview(buffer)[:end]) != int.from_bytes(buffer[end:size]):
                raise _corrupt()
            headers = _read_headers(buffer[_PRELUDE.size : payload_start])
            if 2 * size > len(buffer):  # copy the smaller part, or a huge frame is held twice
                payload, self._buffer = buffer, buffer[size:]
                del payload[end:], payload[:payload_start]
            else:
                payload = buffer[payload_start:end]
                del buffer[:size]
            check_density(payload, self._max_bytes)
            self._on_frame(headers, payload)

    def finish(self) -> None:
        if self._buffer:
            raise ModelError("The response ended in the middle of a frame.", kind="network")

    def _read_prelude(self) -> tuple[int, int]:
        """The next frame's size and where its payload starts, checked before it is waited for."""
        size, header_bytes, checksum = _PRELUDE.unpack_from(self._buffer)
        if zlib.crc32(self._buffer[:8]) != checksum:
            if self._has_begun:
                raise _corrupt()
            raise ModelError("The reply is not an AWS event stream.", kind="protocol")
        self._has_begun = True
        if size > self._max_bytes:
            raise reply_too_large(self._max_bytes, size)
        if header_bytes > min(_MAX_HEADER_BYTES, size - _PRELUDE.size - _CHECKSUM_BYTES):
            raise ValueError("a frame's headers do not fit in it")
        return size, _PRELUDE.size + header_bytes


def _read_headers(data: bytearray) -> dict[str, str]:
    headers, at = {}, 0
    while at < len(data):
        name_end = at + 1 + data[at]
        name, kind, start = data[at + 1 : name_end], data[name_end], name_end + 1
        if kind in (6, 7):
            at = start + 2 + int.from_bytes(data[start : start + 2])
        else:
            at = start + _VALUE_BYTES[kind]
        if at > len(data):
            raise ValueError("a frame's header is cut off")
        if kind == 7:
            headers[name.decode()] = data[start + 2 : at].decode("utf-8", "replace")
    return headers


def _corrupt() -> ModelError:
    return ModelError("A frame of the reply is corrupt: its checksum is wrong.", kind="network")
