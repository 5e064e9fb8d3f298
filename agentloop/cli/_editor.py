"""Line editing and recall on a terminal.

This is prompt_toolkit and not `readline`, whose wait cannot be cancelled from another thread.
"""

import os
import signal
import stat
from typing import TextIO

from prompt_toolkit import PromptSession
from prompt_toolkit.document import Document
from prompt_toolkit.history import DummyHistory, FileHistory, History, InMemoryHistory
from prompt_toolkit.input import create_input
from prompt_toolkit.input.typeahead import get_typeahead, store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.search import stop_search

from .._hosts.to_asyncio import run_on_asyncio
from .._values.errors import ConfigError, format_size
from ._terminal import note

_MAX_HISTORY_BYTES = 64 * 2**20


class _HistoryFile:
    """Kept apart from the editor, which would write it in a key's handler and dump any error."""

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(os.path.expanduser(path))  # a tool may change the folder
        self._last = ""

    def load(self) -> list[str]:
        """The prompts, oldest first."""
        try:
            status = self._create()
            if not stat.S_ISREG(status.st_mode) and self._path != os.devnull:
                problem = "is not a regular file"
            elif status.st_size > _MAX_HISTORY_BYTES:
                problem = f"is larger than {format_size(_MAX_HISTORY_BYTES)}"
            else:
                return list(FileHistory(self._path).load_history_strings())[::-1]
        except OSError as error:
            problem = f"cannot be written: {error.strerror}"
        raise ConfigError(
            f"{self._path} {problem}.",
            next_action="Give --history-file another path, or leave it out.",
        )

    def add(self, prompt: str) -> None:
        if prompt == self._last:
            return
        self._last = prompt
        try:
            self._create()
            FileHistory(self._path).store_string(prompt)
        except OSError as error:
            note(f"That prompt was not saved in {self._path}: {error.strerror}.")

    def _create(self) -> os.stat_result:
        # Made here, because prompts may hold secrets and the library would let others read them.
        os.close(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600))
        return os.stat(self._path)


class _SuspendedError(Exception):
    """Ctrl-Z was typed."""


def _suspend(event: KeyPressEvent) -> None:
    # The library's own way sends the signal from the editor's thread, which then takes the
    # terminal back before the process has stopped. So the editor ends first, and starts again.
    if event.app.layout.is_searching:
        stop_search()
    event.app.exit(exception=_SuspendedError)


class Editor:
    """Reads from standard input and draws on standard error. Both must be a terminal."""

    def __init__(
        self, history_file: str | None, interruption: type[Exception], screen: TextIO
    ) -> None:
        self._screen = screen
        self._input = create_input()
        self._interruption = interruption
        self._file = None if history_file is None else _HistoryFile(history_file)
        self._prompts = self._make_session(InMemoryHistory(self._file.load() if self._file else ()))
        self._answers = self._make_session(DummyHistory())

    def _make_session(self, history: History) -> PromptSession[str]:
        output = Vt100_Output.from_pty(self._screen)
        output.enable_cpr = False  # only menus need the cursor's row, and not every terminal tells
        keys = KeyBindings()
        keys.add("tab")(lambda event: event.current_buffer.insert_text("\t"))
        keys.add("c-z")(_suspend)
        session = PromptSession[str](
            history=history,
            input=self._input,
            output=output,
            key_bindings=keys,
            interrupt_exception=self._interruption,
        )
        session.app.terminal_size_polling_interval = None  # each key's redraw reads the size
        return session

    async def read(self, question: str, *, is_answer: bool) -> str | None:
        """The edited line, or `None` for Ctrl-D. A cancellation restores the terminal first."""
        session = self._answers if is_answer else self._prompts
        typed = Document()
        while True:
            try:
                return await run_on_asyncio(
                    session.prompt_async(
                        question, default=typed, set_exception_handler=False, handle_sigint=False
                    )
                )
            except EOFError:
                return None
            except _SuspendedError:
                typed = session.default_buffer.document
                os.kill(0, signal.SIGTSTP)  # the whole job, as the terminal would

    def remember(self, prompt: str) -> None:
        """Let it recall a prompt that it did not read itself."""
        self._prompts.history.append_string(prompt)

    def save(self, prompt: str) -> None:
        if self._file:
            self._file.add(prompt)

    def holds_keys(self) -> bool:
        """Whether it read past the end of the last line."""
        store_typeahead(self._input, keys := get_typeahead(self._input))
        return bool(keys)

    def discard_keys(self) -> int:
        """Gives how many there were."""
        return len(get_typeahead(self._input))
