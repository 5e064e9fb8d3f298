"""Text from files and standard input, in whichever encoding it was saved."""

import codecs
import contextlib
import os
import re
import sys

import trio

from .._values.errors import ConfigError, format_size
from ._narration import note

MAX_PROMPT_BYTES = 16 * 2**20
_TERMINAL_LINE_BYTES = 4095  # Linux drops what is typed past this


def _wide_encoding(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if re.match(rb"([^\0]\0){2}", start):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(\0[^\0]){2}", start) else None


def decode(data: bytes, what: str, fallback: str = "utf-8") -> str:
    """Unicode if it is that, then `fallback`, then Windows-1252 with a note. Lines end in LF."""
    wide = _wide_encoding(data)
    for encoding in [wide] if wide else ["utf-8-sig", fallback, "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" in text:
            break
        if encoding == "cp1252" != fallback:
            note(f"{what} is not UTF-8, so it was read as Windows-1252.")
        return re.sub(r"\r+\n|\r", "\n", text)
    raise ConfigError(f"{what} is not text in a known encoding.", next_action="Save it as UTF-8.")


def read_bounded(path: str, max_bytes: int) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be read: {error.strerror}.", next_action="Check the path."
        ) from None
    if len(data) > max_bytes:
        raise ConfigError(
            f"{path} is larger than {format_size(max_bytes)}.", next_action="Check the path."
        )
    return decode(data, path)


def _decode_prompt(data: bytes) -> str:
    if len(data) > MAX_PROMPT_BYTES:
        raise ConfigError(
            f"The prompt on standard input passed {format_size(MAX_PROMPT_BYTES)}.",
            next_action="Send less, or give the agent a tool that reads the file.",
        )
    return decode(data, "Standard input", sys.stdin.encoding)


def read_prompt() -> str:
    if sys.stdin is None:
        return ""
    return _decode_prompt(sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1))


class Lines:
    """Standard input, a line at a time. No thread reads ahead, so a cancelled wait loses none."""

    def __init__(self) -> None:
        self.is_terminal = os.isatty(0)
        self._buffer = bytearray()
        self._is_first_read = True
        self._wide: codecs.IncrementalDecoder | None = None

    async def read(self) -> str | None:
        """The next line, or `None` at the end of the input."""
        await trio.lowlevel.checkpoint()
        while b"\n" not in self._buffer and len(self._buffer) <= MAX_PROMPT_BYTES:
            if not await self._fill():
                break
        if not self._buffer:
            return None
        line, _, self._buffer = self._buffer.partition(b"\n")
        if self.is_terminal and len(line) >= _TERMINAL_LINE_BYTES:
            note("The terminal may have cut that line. Pipe long text to `agentloop run`.")
        return _decode_prompt(bytes(line)).rstrip("\n")

    def discard_typed_ahead(self) -> None:
        if self.is_terminal:
            import termios

            termios.tcflush(0, termios.TCIFLUSH)
            self._buffer.clear()

    async def _fill(self) -> bool:
        if sys.stdin is None:
            return False
        with contextlib.suppress(PermissionError):  # epoll refuses files, which are always ready
            await trio.lowlevel.wait_readable(0)
        data = os.read(0, 2**16)
        if self._is_first_read and (encoding := _wide_encoding(data)):
            self._wide = codecs.getincrementaldecoder(encoding)("replace")
        self._is_first_read = False
        self._buffer += self._wide.decode(data).encode() if self._wide else data
        return bool(data)
