"""Writing to a terminal: notes to the user, and other people's text made safe."""

import contextlib
import importlib.util
import json
import os
import re
import string
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import IO, Any
from urllib.parse import quote

from .._values.errors import ConfigError
from .._values.messages import is_web_url

DIM, RED, YELLOW = "2", "31", "33"
# Control codes, line separators, lone surrogates, and the marks that reorder text.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line, with each control character spelled out as its escape."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\t", " "))


def printable_lines(text: str) -> str:
    """As `printable`, but line feeds and tabs stay."""
    return _UNSAFE.sub(
        lambda match: match[0] if match[0] in "\n\t" else printable(match[0]),
        text.replace("\r\n", "\n"),
    )


def printable_json(document: str) -> str:
    """Compact JSON with the same value, and no character that a terminal would obey."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", document)


def note(line: str, colour: str = YELLOW, *, link: str = "") -> None:
    line = printable(line)
    if sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        if is_web_url(link):  # OSC 8, whose address may hold only printable ASCII
            address = quote(link, safe=string.punctuation)
            line = f"\x1b]8;;{address}\x1b\\{line}\x1b]8;;\x1b\\"
        line = f"\x1b[{colour}m{line}\x1b[0m"
    print(line, file=sys.stderr, flush=True)


class Curtain:
    """Keeps back what anyone prints while a question is open. The question goes to `screen`."""

    def __init__(self) -> None:
        self.screen = sys.stderr
        self._streams = sys.stdout, sys.stderr
        self._held: IO[str] | None = None
        self._lock = threading.RLock()  # sync tools print from threads

    def write(self, index: int, text: str) -> int:
        with self._lock:
            if self._held is None:
                return self._streams[index].write(text)
            self._held.write(json.dumps([index, text]) + "\n")
            return len(text)

    @contextlib.contextmanager
    def drawn(self) -> Iterator[None]:
        # A file, so that a server which logs all night neither stalls nor fills the memory.
        with tempfile.SpooledTemporaryFile(2**20, "w+", encoding="ascii") as held:
            self._held = held
            try:
                yield
            finally:
                with self._lock:
                    self._held = None
                    held.seek(0)
                    for index, text in map(json.loads, held):
                        print(text, end="", file=self._streams[index], flush=True)


class _BehindCurtain:
    def __init__(self, stream: object, write: object) -> None:
        self._stream, self.write = stream, write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def open_curtain() -> Iterator[Curtain]:
    curtain = Curtain()
    out: Any = _BehindCurtain(sys.stdout, lambda text: curtain.write(0, text))
    err: Any = _BehindCurtain(sys.stderr, lambda text: curtain.write(1, text))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield curtain


def has_cli_extra(package: str, adds: str) -> bool:
    """Whether a package of the `cli` extra is there. If not, the user is told what it `adds`."""
    if not (is_there := importlib.util.find_spec(package) is not None):
        note(f"For {adds}: pip install 'path/to/agentloop[cli]'", DIM)
    return is_there


@contextlib.contextmanager
def importing_for(feature: str) -> Iterator[None]:
    """Wrap imports whose `ImportError` names the extra to install."""
    try:
        yield
    except ImportError as error:
        raise ConfigError(f"{feature} lacks a package.", next_action=str(error)) from None
