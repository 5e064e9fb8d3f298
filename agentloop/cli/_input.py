"""Text from files, pipes and people at terminals, in whichever encoding it comes."""

import codecs
import contextlib
import os
import re
import secrets
import select
import sys
from typing import Literal, TextIO

import trio

from .._values.errors import ConfigError, format_size
from .._values.text import decode_text
from ._terminal import has_cli_extra, note, printable

MAX_PROMPT_BYTES = 16 * 2**20
_TERMINAL_LINE_BYTES = 4095  # Linux drops what is typed past this
_QUIET_SECONDS = 0.2
_PASTE_BYTES = 256  # well under any terminal's buffer, or a network's packet


def _not_text(what: str, named: str | None) -> ConfigError:
    return ConfigError(
        f"{what} is not text in {named or 'a known encoding'}.",
        next_action="Save it as UTF-8, or name its encoding with --encoding.",
    )


def _decode(data: bytes, what: str, named: str | None, locale: str = "utf-8") -> str:
    """The text, with lines that end in LF. The user is told if its encoding was a guess."""
    read = decode_text(data, named or locale, guess=not named)
    text, encoding = read.text, read.encoding
    if encoding is None or "\0" in text:
        raise _not_text(what, named)
    if not (named or encoding.startswith("utf") or encoding == codecs.lookup(locale).name):
        name = encoding.replace("cp125", "Windows-125")
        note(f"{what} is not UTF-8, so it was read as {name}. Choose another with --encoding NAME.")
    return re.sub(r"\r+\n|\r", "\n", text)


def decode_argument(word: str, encoding: str | None = None) -> str:
    """Python gives the bytes that are not in the locale's encoding as surrogates."""
    if not re.search("[\udc80-\udcff]", word):
        return word
    return _decode(os.fsencode(word), "An argument", encoding)


def read_bounded(path: str, max_bytes: int, encoding: str | None) -> str:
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
    return _decode(data, path, encoding)


def decode_prompt(data: bytes, encoding: str | None) -> str:
    if len(data) > MAX_PROMPT_BYTES:
        raise ConfigError(
            f"The prompt on standard input passed {format_size(MAX_PROMPT_BYTES)}.",
            next_action="Send less, or give the agent a tool that reads the file.",
        )
    return _decode(data, "Standard input", encoding, sys.stdin.encoding)


def read_prompt(encoding: str | None) -> str:
    if sys.stdin is None:
        return ""
    return decode_prompt(sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1), encoding)


class Lines:
    """Standard input, a line at a time. No thread reads ahead, so a cancelled wait loses none."""

    def __init__(self, encoding: str | None) -> None:
        self._encoding = encoding
        self.is_terminal = os.isatty(0)
        self._buffer = bytearray()
        self._is_first_read = True
        self._decoder: codecs.IncrementalDecoder | None = None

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
        return decode_prompt(bytes(line), "utf-8" if self._decoder else self._encoding).rstrip("\n")

    async def discard_typed_ahead(self) -> int:
        """Until the terminal is quiet. Gives how many bytes, but counts a paste only in part."""
        if not self.is_terminal:
            return 0
        import termios

        count, is_quiet = len(self._buffer), False
        self._buffer.clear()
        while not is_quiet:
            with trio.move_on_after(_QUIET_SECONDS) as waiting:
                await trio.lowlevel.wait_readable(0)
            is_quiet = waiting.cancelled_caught
            if is_quiet or count >= _PASTE_BYTES:
                termios.tcflush(0, termios.TCIFLUSH)
            elif select.select([0], [], [], 0)[0]:  # Ctrl-C may have emptied it since
                count += len(os.read(0, 2**16))
        return count

    async def _fill(self) -> bool:
        if sys.stdin is None:
            return False
        with contextlib.suppress(PermissionError):  # epoll refuses files, which are always ready
            await trio.lowlevel.wait_readable(0)
        data = os.read(0, 2**16)
        has_more = bool(data)
        if self._is_first_read:
            self._is_first_read = False
            if mark := decode_text(data[:4]).bom:
                data, self._encoding = data[len(mark) :], decode_text(mark).encoding
            # Not every encoding can be split into lines as bytes, so the buffer gets UTF-8.
            if self._encoding and self._encoding != "utf-8":
                self._decoder = codecs.getincrementaldecoder(self._encoding)()
        try:
            self._buffer += (
                self._decoder.decode(data, not has_more).encode() if self._decoder else data
            )
        except UnicodeError:
            raise _not_text("Standard input", self._encoding) from None
        return has_more


class InterruptedLineError(Exception):
    """Ctrl-C came while a line was awaited."""


class Prompter:
    def __init__(self, encoding: str | None, history_file: str | None, screen: TextIO) -> None:
        self._screen = screen
        self._may_be_pasting = False
        self._lines = Lines(encoding)
        self.is_terminal = self._lines.is_terminal
        self._editor = None
        can_draw = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        # The editor knows only the locale's encoding.
        can_edit = self.is_terminal and can_draw and encoding is None
        if can_edit and has_cli_extra("prompt_toolkit", "line editing and --history-file"):
            from ._editor import Editor

            self._editor = Editor(history_file, InterruptedLineError, screen)

    async def read_prompt(self) -> str | None:
        """The next prompt, or `None` at the end of the input."""
        if self.is_terminal:
            print(file=sys.stderr)
        # A Ctrl-D that was typed during the turn would be lost as the editor took the terminal.
        # So what the terminal has already finished is read as it is.
        if self._editor and not self._editor.holds_keys() and select.select([0], [], [], 0)[0]:
            if line := await self._read_plainly("> "):
                print(printable(line), file=sys.stderr)
                self._editor.remember(line)
        else:
            line = await self._read("> ", is_answer=False)
        if self._editor and line:
            self._editor.save(line)
        return line

    async def answer(self, question: str) -> str | None:
        """As `read_prompt`, but the line can neither recall a prompt nor be recalled."""
        # What was typed before the question was shown is no answer to it.
        count = await self._lines.discard_typed_ahead()
        count += self._editor.discard_keys() if self._editor else 0
        self._may_be_pasting |= count >= _PASTE_BYTES
        line = await self._read(question, is_answer=True)
        return line and line.strip()

    async def approve(self) -> Literal[True] | str | None:
        """True for a yes, or else as `answer`."""
        line = await self.answer("Run it? [y/N, or say why not] ")
        # No wait shows that a paste has ended, but a line that it could not have held does.
        code = str(1000 + secrets.randbelow(9000))
        while line and line.lower() in ("y", "yes"):
            if not self._may_be_pasting:
                return True
            line = await self.answer(f"That may be the rest of a paste. To run it, type {code}: ")
            if line == code:
                self._may_be_pasting = False
                return True
        return line

    async def _read(self, question: str, *, is_answer: bool) -> str | None:
        if self._editor is None:
            return await self._read_plainly(question)
        line = await self._editor.read(question, is_answer=is_answer)
        # The editor gives bytes that are not in the locale's encoding as surrogates.
        return line and decode_prompt(line.encode(errors="surrogateescape"), None)

    async def _read_plainly(self, question: str) -> str | None:
        if not self.is_terminal:
            return await self._lines.read()
        print(question, end="", file=self._screen, flush=True)
        line = None
        try:
            line = await self._lines.read()
        finally:
            if line is None:
                print(file=self._screen)
        return line
