"""Server-sent events, from bytes that may be split anywhere.

Only CR, LF and CRLF end a line. Each byte is scanned a fixed number of times, and the event so
far plus the line so far never passes `max_bytes`.
"""

from collections.abc import Callable

from .._values.errors import ModelError
from .._values.limits import reply_too_large
from .density import check_density

EventData = bytes | bytearray

_CR, _LF = b"\r\n"
_SLICE = 64 * 2**10  # the most that is split into lines at once
_EARLY_EVENTS = 4


class SSEParser:
    """Calls `on_event` with each event's data, or `on_error` if the event is named "error".

    Before that, `on_early` sees the first few events, until it returns true, and `on_large` sees
    each large one. Neither costs the other events anything.
    """

    def __init__(
        self,
        on_event: Callable[[EventData], None],
        on_error: Callable[[EventData], None],
        *,
        max_bytes: int,
        on_early: Callable[[EventData], bool] = lambda _: True,
        on_large: Callable[[EventData], None] = lambda _: None,
    ) -> None:
        self._on_event = on_event
        self._on_error = on_error
        self._max_bytes = max_bytes
        self._on_early = on_early
        self._on_large = on_large
        self._early_left = _EARLY_EVENTS
        self._max_shortcut = 0  # until the early events have passed
        self._line = bytearray()
        self._data: EventData = b""
        self._is_error = self._after_cr = False
        self._between_events = True
        self.saw_field = False

    def feed(self, data: bytes) -> None:
        if self._between_events and 8 < len(data) <= self._max_shortcut and data[-1] == _LF:
            # A live stream mostly arrives as one whole event to a read.
            lines = data.splitlines()
            if len(lines) == 3 and lines[0][:7] == b"event: " and lines[0].find(b"error") < 0:
                del lines[0]
            if len(lines) == 2 and not lines[1] and lines[0][:6] == b"data: ":
                if event := lines[0][6:]:
                    self._on_event(event)
                return
        for start in range(0, len(data), _SLICE):
            self._split(data[start : start + _SLICE])
        self._between_events = not (self._line or self._data or self._is_error)

    def finish(self) -> None:
        """Deliver a last event that has no blank line after it."""
        if self._line:
            self._read_line(self._take_line())
        if self._is_error and _is_cut(self._data):
            raise ModelError("The response ended inside a report of an error.", kind="network")
        self._dispatch()

    def _split(self, data: bytes) -> None:
        lines = data.splitlines()
        if self._after_cr and data[0] == _LF:
            del lines[0]
        self._after_cr = data[-1] == _CR
        unfinished = b"" if data[-1] in (_CR, _LF) else lines.pop()
        if lines and self._line:
            self._hold(lines.pop(0))
            self._read_line(self._take_line())
        # An event's first data line needs no check if all of these bytes together fit the cap.
        may_hurry = len(data) <= self._max_shortcut
        for line in lines:
            if may_hurry and not self._is_error:
                if event := self._data:
                    if not line and len(event) <= _SLICE:
                        self._data = b""
                        self._on_event(event)
                        continue
                elif line[:6] == b"data: ":
                    self._data = line[6:]
                    continue
                elif line[:7] == b"event: " and line.find(b"error") < 0:
                    continue
            if line:
                self._check_room(len(line))
                self._read_line(line)
            else:
                self._dispatch()
                may_hurry = len(data) <= self._max_shortcut
        if unfinished:
            self._hold(unfinished)

    def _check_room(self, wanted: int) -> None:
        size = len(self._data) + wanted
        if size > self._max_bytes:
            raise reply_too_large(self._max_bytes, size)

    def _hold(self, piece: bytes) -> None:
        self._check_room(len(self._line) + len(piece))
        self._line += piece

    def _take_line(self) -> bytearray:
        line, self._line = self._line, bytearray()
        return line

    def _read_line(self, line: EventData) -> None:
        if line.startswith(b"data:"):
            self._add_data(line, 6 if line[5:6] == b" " else 5)
        elif line.startswith(b"event:"):
            self._is_error = len(line) < 16 and line[6:].strip() == b"error"
        elif line.startswith(b"error:"):  # older llama.cpp, which then sends [DONE]
            self._is_error = True
            self._add_data(line, 6)
        elif line.startswith(b'{"error"'):  # a gateway's error body, spliced into the stream
            self._is_error = True
            self._add_data(line, 0)
        elif not line.startswith((b":", b"id:", b"retry:")):
            return
        self.saw_field = True

    def _add_data(self, line: EventData, start: int) -> None:
        if isinstance(line, bytearray):
            del line[:start]  # in place: it may be huge
        else:
            line = line[start:]
        if not self._data:
            self._data = line
            return
        if isinstance(self._data, bytes):
            self._data = bytearray(self._data)
        self._data += b"\n"
        self._data += line

    def _dispatch(self) -> None:
        data, self._data = self._data, b""
        if self._is_error:
            self._is_error = False
            self._on_error(data)
        elif data:
            if len(data) > _SLICE:
                check_density(data, self._max_bytes)
                self._on_large(data)
            if self._early_left:
                self._early_left = 0 if self._on_early(data) else self._early_left - 1
                self._max_shortcut = 0 if self._early_left else min(self._max_bytes, _SLICE)
            self._on_event(data)


def _is_cut(data: EventData) -> bool:
    """Whether this is nothing, or only the start of a JSON object."""
    data = data.strip()
    return not data or data.count(b"{") > data.count(b"}")
