"""Asking whoever is at standard input, be it a person at a terminal or a pipe."""

import os
import select
import sys

from ._input import Lines, decode_prompt
from ._text import printable


class InterruptedLineError(Exception):
    """Ctrl-C came while a line was awaited."""


class Prompter:
    def __init__(self, encoding: str | None, history_file: str | None) -> None:
        self._lines = Lines(encoding)
        self.is_terminal = self._lines.is_terminal
        self._editor = None
        can_draw = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        # The editor knows only the locale's encoding.
        if self.is_terminal and can_draw and encoding is None:
            from ._editor import Editor

            self._editor = Editor(history_file, InterruptedLineError)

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

    async def read_answer(self, question: str) -> str | None:
        """As `read_prompt`, but the line can neither recall a prompt nor be recalled."""
        # What was typed before the question was shown is no answer to it.
        await self._lines.discard_typed_ahead()
        if self._editor:
            self._editor.discard_keys()
        return await self._read(question, is_answer=True)

    async def _read(self, question: str, *, is_answer: bool) -> str | None:
        if self._editor is None:
            return await self._read_plainly(question)
        line = await self._editor.read(question, is_answer=is_answer)
        # The editor gives bytes that are not in the locale's encoding as surrogates.
        return line and decode_prompt(line.encode(errors="surrogateescape"), None)

    async def _read_plainly(self, question: str) -> str | None:
        if not self.is_terminal:
            return await self._lines.read()
        print(question, end="", file=sys.stderr, flush=True)
        line = None
        try:
            line = await self._lines.read()
        finally:
            if line is None:
                print(file=sys.stderr)
        return line
