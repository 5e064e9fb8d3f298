"""What is kept, and what is streamed, of a command's output. No I/O."""

import codecs

_LINE_CHARS = 8192
_Decoder = codecs.getincrementaldecoder("utf-8")


class HeadAndTail:
    """Keeps the first and the last bytes of a stream, `max_bytes` in all."""

    def __init__(self, max_bytes: int) -> None:
        self.cut = 0
        self._tail_size = max_bytes // 2
        self._head_size = max_bytes - self._tail_size
        self._head = bytearray()
        self._tail = bytearray()

    def add(self, data: bytes) -> None:
        room = self._head_size - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        excess = max(0, len(self._tail) - self._tail_size)
        del self._tail[:excess]
        self.cut += excess

    def text(self) -> str:
        if not self.cut:
            return (self._head + self._tail).decode(errors="replace")
        # A character that the cut went through is left out, not shown as invalid.
        head = _Decoder("replace").decode(self._head)
        tail = self._tail[:3].lstrip(bytes(range(0x80, 0xC0))) + self._tail[3:]
        return f"{head}\n[... {self.cut:,} bytes left out ...]\n{tail.decode(errors='replace')}"


class Lines:
    """Splits a stream into lines, each with its newline. A long one comes in pieces."""

    def __init__(self) -> None:
        self._decoder = _Decoder("replace")
        self._rest = ""

    def split(self, data: bytes) -> list[str]:
        """The lines that `data` completes. Empty data ends the stream."""
        text = self._rest + self._decoder.decode(data, final=not data)
        lines, start = [], 0
        while start < len(text):
            end = text.find("\n", start, start + _LINE_CHARS) + 1 or start + _LINE_CHARS
            if end > len(text) and data:
                break
            lines.append(text[start:end])
            start = end
        self._rest = text[start:]
        return lines
