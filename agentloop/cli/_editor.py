"""Line editing and recall on a terminal.

This is prompt_toolkit and not `readline`, whose wait cannot be cancelled from another thread.
"""

import os
import sys

from prompt_toolkit import PromptSession
from prompt_toolkit.history import DummyHistory, FileHistory, History, InMemoryHistory
from prompt_toolkit.input import create_input
from prompt_toolkit.input.typeahead import clear_typeahead, get_typeahead, store_typeahead
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output.vt100 import Vt100_Output

from .._hosts.to_asyncio import run_on_asyncio
from .._values.errors import ConfigError


def _open_history(path: str | None) -> History:
    if path is None:
        return InMemoryHistory()
    path = os.path.abspath(os.path.expanduser(path))  # a tool may change the current folder
    try:
        # Made here, because prompts may hold secrets and the library would let others read them.
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError as error:
        raise ConfigError(
            f"{path} cannot be written: {error.strerror}.",
            next_action="Give --history-file another path, or leave it out.",
        ) from None
    return FileHistory(path)


class Editor:
    """Reads from standard input and draws on standard error. Both must be a terminal."""

    def __init__(self, history_file: str | None, interruption: type[Exception]) -> None:
        self._input = create_input()
        self._interruption = interruption
        self._prompts = self._make_session(_open_history(history_file))
        self._answers = self._make_session(DummyHistory())

    def _make_session(self, history: History) -> PromptSession[str]:
        output = Vt100_Output.from_pty(sys.stderr)
        output.enable_cpr = False  # only menus need the cursor's row, and not every terminal tells
        keys = KeyBindings()
        keys.add("tab")(lambda event: event.current_buffer.insert_text("\t"))
        session = PromptSession[str](
            history=history,
            input=self._input,
            output=output,
            key_bindings=keys,
            enable_suspend=True,
            interrupt_exception=self._interruption,
        )
        session.app.terminal_size_polling_interval = None  # each key's redraw reads the size
        return session

    async def read(self, question: str, *, is_answer: bool) -> str | None:
        """The edited line, or `None` for Ctrl-D. A cancellation restores the terminal first."""
        session = self._answers if is_answer else self._prompts
        try:
            return await run_on_asyncio(
                session.prompt_async(question, set_exception_handler=False, handle_sigint=False)
            )
        except EOFError:
            return None

    def remember(self, prompt: str) -> None:
        self._prompts.history.append_string(prompt)

    def holds_keys(self) -> bool:
        """Whether it read past the end of the last line."""
        store_typeahead(self._input, keys := get_typeahead(self._input))
        return bool(keys)

    def discard_keys(self) -> None:
        clear_typeahead(self._input)
