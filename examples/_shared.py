"""What the example agents share: a folder of text files, and a command line."""

import argparse
import codecs
import contextlib
import fnmatch
import functools
import io
import logging
import math
import os
import re
import secrets
import shutil
import sys
import unicodedata
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import trio

from agentloop import AgentloopError, ModelError, ToolContext, ToolError, Usage
from agentloop.models import Model, make_model
from agentloop.toolkit import decode_text

MAX_FILE_BYTES = 8 * 2**20
MAX_PAGE_CHARS = 30_000
MAX_MATCHES = 200
NEWLINE = re.compile(r"\r\n|\r|\n")
SECRETS_FILE = re.compile(r"\.env(rc|\.(?!example$|sample$).*)?", re.IGNORECASE)
SKIPPED_FOLDERS = ("node_modules", "__pycache__")
# What --encoding named. As a context variable it reaches every tool, whose deps are only a folder.
ENCODING: ContextVar[str | None] = ContextVar("ENCODING", default=None)


@dataclass(frozen=True)
class TextFile:
    """A file's text, line endings untouched, with what it takes to save it the same way."""

    text: str
    encoding: str = "utf-8"
    bom: bytes = b""
    whole: bool = True
    guessed: bool = False

    @property
    def lines(self) -> list[str]:
        return NEWLINE.sub("\n", self.text).removesuffix("\n").split("\n")


def load(path: Path, *, max_bytes: int = MAX_FILE_BYTES) -> TextFile:
    """Read the start of a file: as its BOM or --encoding says, or else as Unicode or cp1252."""
    if not path.is_file():  # Opening a pipe would hang.
        raise ToolError(f"{path.name} is missing, or is not a file. Check the path.")
    with path.open("rb") as file:
        data = file.read(max_bytes)
        whole = not file.read(1)
    named = ENCODING.get()
    read = decode_text(data, named, guess=not named)
    if not whole:  # With half a character at the end, the file would not fit its own encoding.
        starts = (decode_text(data[: len(data) - cut], named, guess=False) for cut in range(4))
        read = next((each for each in starts if each.encoding), read)
    text, encoding = read.text, read.encoding
    if encoding is None or "\0" in text or text.startswith("%PDF-"):
        problem = f"not in {named}" if named else "in an unknown encoding"
        raise ToolError(f"{path.name} is binary, or {problem}. Save it as UTF-8 text.")
    if guessed := not named and encoding == "cp1252":
        note_guess(path, encoding)
    return TextFile(text, encoding, read.bom, whole, guessed)


def load_for_change(root: Path, target: Path) -> TextFile:
    """Like `load`, for a file that may be new, and that must be safe to save again."""
    # Git runs what is in its hooks and config, which would get around the approval of commands.
    in_git = any(part.casefold() == ".git" for part in target.relative_to(root).parts)
    if in_git or target.is_relative_to(os.path.realpath(root / ".git")):
        raise ToolError("Nothing in .git can be written. Run git through the shell.")
    if not target.exists():
        return TextFile("", ENCODING.get() or "utf-8")  # As it will be read.
    if not (file := load(target)).whole:
        raise ToolError(f"{target.name} is too large to change here. Use the shell.")
    if not os.access(target, os.W_OK):
        raise ToolError(f"{target.name} is read-only. Ask the user before you change that.")
    if file.bom + file.text.encode(file.encoding, "replace") != target.read_bytes():
        raise ToolError(f"Saving in {file.encoding} would change other bytes too. Use the shell.")
    return file


def with_endings(text: str, *, like: str) -> str:
    return NEWLINE.sub(ending[0], text) if (ending := NEWLINE.search(like)) else text


def save(target: Path, text: str, *, like: TextFile) -> None:
    """Replace the file in one step, so that a crash or a full disk leaves the old one whole."""
    try:
        data = like.bom + text.encode(like.encoding)
    except UnicodeEncodeError as error:
        raise ToolError(
            f"The file is in {like.encoding}, which has no {text[error.start]!a}. Use an escape."
        ) from None
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@functools.lru_cache(maxsize=4096)  # Every search reads the file again; the user is told once.
def note_guess(path: Path, encoding: str) -> None:
    note(f"{path} is not UTF-8, so it was read as {encoding}. Choose another with --encoding NAME.")


@contextlib.contextmanager
def inside(root: Path, path: str) -> Iterator[Path]:
    """Give the real place of `path` if it is under `root`, and explain the block's OS errors."""
    try:
        try:
            target = (root / path).resolve()
        except (ValueError, RuntimeError):  # A null byte, or a loop of links.
            raise ToolError(f"{path!r} is not a usable path.") from None
        if not target.is_relative_to(root.resolve()):
            raise ToolError(f"{path} is outside the folder. Use a path within it.")
        if any(SECRETS_FILE.fullmatch(name) for name in (target.name, Path(path).name)):
            raise ToolError(f"{path} may hold keys, so it is not opened. Ask the user.")
        yield target
    except OSError as error:
        raise ToolError(f"{path}: {error.strerror}.") from error


def may_be_read_whole(root: Path, folder: Path) -> bool:
    """A skill opens every file in its folder to the model, so `inside`'s rules apply to all."""
    if not folder.is_relative_to(root):
        note(f"! {folder} is left out: it is outside the folder.")
    elif keys := [each for each in folder.rglob("*") if SECRETS_FILE.fullmatch(each.name)]:
        note(f"! {folder} is left out: {keys[0].name} in it may hold keys. Move that file.")
    else:
        return True
    return False


def walk(top: Path) -> Iterator[Path]:
    """The files under `top` in order, without links, hidden files or installed packages."""
    if top.is_file():
        yield top
    for parent, folders, names in os.walk(top):
        folders[:] = sorted(f for f in folders if f[0] != "." and f not in SKIPPED_FOLDERS)
        folders[:] = [f for f in folders if not os.path.exists(Path(parent, f, "pyvenv.cfg"))]
        for name in sorted(names):
            path = Path(parent, name)
            if name[0] != "." and not path.is_symlink():
                yield path


def first_matches(root: Path, path: str, find: Callable[[Path, str], Iterator[str]]) -> str:
    found: list[str] = []
    with inside(root, path) as top:
        if not top.exists():
            raise ToolError(f"{path} does not exist. Leave out the path to look everywhere.")
        for file in walk(top):
            trio.from_thread.check_cancelled()  # A stop waits for this thread.
            for match in find(file, file.relative_to(root.resolve()).as_posix()):
                if len(found) == MAX_MATCHES:
                    inner = ", ".join(sorted(next(os.walk(top), ("", [], []))[1])[:MAX_MATCHES])
                    found += [f"[The folders in {path}: {inner}]"] if inner else []
                    return "\n".join([*found, "[There are more. Narrow the request.]"])
                found.append(match)
    return "\n".join(found) or "Nothing found."


def composed(text: str) -> str:
    """An accented letter can be saved as one character or as two."""
    return unicodedata.normalize("NFC", text)


def list_files(ctx: ToolContext[Path], path: str = ".", pattern: str = "*") -> str:
    """List the files under a folder, except hidden ones. A pattern is like "test_*.py"."""
    if re.search(r"\{.*,.*\}", pattern):
        raise ToolError("A pattern has only *, ? and [...], and no {a,b}. Ask once for each.")
    glob = "*/" + pattern.removeprefix("./").replace("**/", "*")
    return first_matches(
        ctx.deps, path, lambda file, name: iter([name] * fnmatch.fnmatch(f"/{name}", glob))
    )


def search(ctx: ToolContext[Path], text: str, path: str = ".") -> str:
    """Find the lines that contain this literal text, in any case, under a folder or in a file.
    It is no regular expression. Hidden files and folders are searched only if `path` names one."""
    if NEWLINE.search(text.strip()):
        raise ToolError("A search looks at one line at a time. Give the text of one line.")
    unread: list[str] = []
    wanted = re.compile(r"\s+".join(map(re.escape, composed(text).split())), re.IGNORECASE)

    def find(file: Path, name: str) -> Iterator[str]:
        try:
            loaded = load(file)
        except (ToolError, OSError):
            unread.append(name)
            return
        for number, line in enumerate(map(composed, loaded.lines), 1):
            if match := wanted.search(line):
                yield f"{name}:{number}: {line[max(0, match.start() - 100) :][:300]}"
        if not loaded.whole:
            yield f"[Only the first {MAX_FILE_BYTES:,} bytes of {name} were searched.]"

    found = first_matches(ctx.deps, path, find)
    if unread:
        names = ", ".join(unread[:10]) + ", ..." * (len(unread) > 10)
        found += f"\n[{len(unread)} not searched, as binary or unreadable: {names}]"
    return found


def read_file(
    ctx: ToolContext[Path], path: str, first_line: Annotated[int, msgspec.Meta(ge=1)] = 1
) -> str:
    """Read a text file. A long one comes a page at a time."""
    with inside(ctx.deps, path) as target:
        file = load(target)
    lines = file.lines
    page: list[str] = []
    room = MAX_PAGE_CHARS
    for number, line in enumerate(lines[first_line - 1 :], first_line):
        if page and len(line) > room:
            page.append(f"[Go on with first_line={number}.]")
            break
        page.append(line if len(line) <= room else f"{line[:room]}[The line is cut here.]")
        room -= len(line) + 1
    if not page:
        page.append(f"[There are only {len(lines)} lines.]")
    if not file.whole:
        page.append(f"[Only the first {MAX_FILE_BYTES:,} bytes of this file can be read.]")
    if file.guessed:
        page.append(f"[This file is not UTF-8. It was read as {file.encoding}, a guess.]")
    return "\n".join(page)


def printable(text: str, *, keep: str = "") -> str:
    """Spell out every character, other than those in `keep`, that could act on a terminal."""
    keep += "\xa0\u202f\u3000\u200c\u200d"  # Spaces and joiners that ordinary writing needs.
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def note(text: str) -> None:
    """Show one line of progress."""
    print(printable(text), file=sys.stderr, flush=True)


def price(usage: Usage) -> str:
    if usage.cost is None:
        return "cost unknown"
    return f"{'about ' * usage.is_estimate}${math.ceil(round(usage.cost * 1e4, 6)) / 1e4:.4f}"


def existing_folder(value: str) -> Path:
    if not Path(value).is_dir():
        raise argparse.ArgumentTypeError(f"{value!r} is not a folder")
    return Path(value).resolve()


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=existing_folder)
    parser.add_argument("--model", required=True, metavar="PROVIDER:NAME")
    parser.add_argument(
        "--base-url", metavar="URL", help="another server; its key, if any, is in MODEL_API_KEY"
    )
    parser.add_argument("--encoding", metavar="NAME", help="of files with no byte order mark")
    return parser


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_intermixed_args()
    if options.encoding is not None:
        try:
            "a".encode(options.encoding)
        except (LookupError, ValueError):
            parser.error("--encoding is unknown; use a name such as cp1251 or shift_jis")
        ENCODING.set(codecs.lookup(options.encoding).name)
    return options


def choose_model(options: argparse.Namespace) -> Model | str:
    model: str = options.model
    if options.base_url is None:
        return model
    # Only a format's name is a prefix here: "mistral:7b" is also a model on a local server.
    if not model.startswith(("openai:", "openai-chat:", "anthropic:", "gemini:")):
        model = f"openai-chat:{model}"
    return make_model(model, base_url=options.base_url, api_key=os.getenv("MODEL_API_KEY"))


def explain(error: BaseException) -> str:
    remedy = ". Check the path, its permissions and the free space."
    text = f"{error}{remedy}" if isinstance(error, OSError) else str(error)
    if isinstance(error, AgentloopError) and (providers := error.details.get("providers")):
        text = f"{error.message} Use PROVIDER:NAME with one of {', '.join(providers)}."
    elif isinstance(error, ModelError) and error.kind in ("auth", "network"):
        text += " Here, base_url= is --base-url, and api_key= is MODEL_API_KEY beside it."
    return f"Error: {text}"


class PrintableLog(logging.Formatter):
    """A warning or a traceback may quote a model or a file."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record), keep="\n")


def run_main(main: Callable[[], int]) -> None:
    """Exit with the status of `main`, or with an error's message and remedy."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if logging.lastResort:
        logging.lastResort.setFormatter(PrintableLog())
    try:
        status = main()
    except* KeyboardInterrupt:
        status = 130
    except* (AgentloopError, OSError, ImportError) as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        note(explain(error))
        status = 1
    sys.exit(status)
