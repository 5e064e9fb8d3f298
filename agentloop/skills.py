"""Skills: folders of instructions that a model loads when it needs them (agentskills.io)."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ._tools.context import ToolContext
from ._tools.definition import tool
from ._tools.tools import Tool
from ._values import json
from ._values.checks import needs_extra, require
from ._values.errors import ConfigError, ToolError, format_size
from ._values.log import logger
from ._values.text import decode_text

with needs_extra("skills"):
    import yaml

__all__ = ["Skills"]

_FILE_NAMES = ("SKILL.md", "skill.md")
_MAX_FILE_BYTES = 4 * 2**20
_MAX_LISTED_FILES = 50
_FRONT_MATTER = re.compile(r"(\s*---[ \t]*\n.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_PLAIN_FIELD = re.compile(r"""^([\w-]+:)(?=\s)(?!\s*["'\[{|>])(.*(?:\n+[ \t].*)*)""", re.MULTILINE)
_INSTRUCTIONS = (
    "Skills hold instructions for particular tasks. When a task fits one of these, "
    "call load_skill with its name before you begin, and follow what it says."
)


class _Skill(NamedTuple):
    name: str
    description: str
    body: str
    folder: Path


class Skills:
    """A toolset that lists skills in the instructions, and lets the model read them.

    Each `SKILL.md` is read now. One that is broken is left out, with a logged warning.

    Args:
        *folders: Each is a skill or holds skills. The first skill of a name wins.

    Attributes:
        tools: `load_skill` and `read_skill_file`, if there is any skill.
        instructions: Each skill's name and description.

    Raises:
        ConfigError: A folder is missing or cannot be read.
    """

    def __init__(self, *folders: str | os.PathLike[str]) -> None:
        for each in folders or [None]:
            is_path = each and isinstance(each, str | os.PathLike)
            require(is_path, "folders", each, 'one or more paths, as in Skills("mine", "shared")')
        self._skills: dict[str, _Skill] = {}
        for file in itertools.chain.from_iterable(map(_find_files, folders)):
            try:
                skill = _read_skill(file)
            except ValueError as error:
                logger.warning("The skill %s is left out: %s", file, error)
                continue
            if (first := self._skills.setdefault(skill.name, skill)).folder != skill.folder:
                logger.warning(
                    "The skill %s is left out: %s has its name. Rename one to use both.",
                    *(file, first.folder),
                )
        lines = [f"- {each.name}: {each.description}" for each in self._skills.values()]
        self.instructions: str = "\n".join([_INSTRUCTIONS, *lines]) if lines else ""
        load = tool(self._load, name="load_skill", read_only=True)
        read = tool(self._read, name="read_skill_file", read_only=True)
        self.tools: list[Tool] = [load, read] if lines else []

    def __repr__(self) -> str:
        return f"<Skills {list(self._skills)}>"

    def _named(self, name: str) -> _Skill:
        if name not in self._skills:
            raise ToolError(f"No skill is named {name[:80]!r}. Use a name from your instructions.")
        return self._skills[name]

    def _load(self, ctx: ToolContext, name: str) -> str:
        """Get a skill's instructions.

        Args:
            name: The skill's name, exactly as listed.
        """
        skill = self._named(name)
        ctx.pin(f"skill:{name}")
        files = list(itertools.islice(_list_files(skill.folder), _MAX_LISTED_FILES + 1))
        files[_MAX_LISTED_FILES:] = ["... and more"] if files[_MAX_LISTED_FILES:] else []
        listing = ["", "This skill's files, for read_skill_file:", *files] if files else []
        return "\n".join([skill.body or skill.description, *listing])

    def _read(self, name: str, path: str) -> str:
        """Read a text file that comes with a skill.

        Args:
            name: The skill's name.
            path: From the skill's folder, such as "references/forms.md".
        """
        try:
            return _read_text(_inside(self._named(name).folder, path))
        except ValueError as error:
            raise ToolError(f"{path[:200]!r} cannot be read: {error}") from None


def _find_files(folder: str | os.PathLike[str]) -> list[Path]:
    """The folder's own `SKILL.md`, or else those of its subfolders, in the same order anywhere."""
    root = Path(os.path.expanduser(folder))
    try:
        inner = sorted(root.iterdir())
    except OSError as error:
        raise ConfigError(
            f"Skills cannot read the folder {str(root.absolute())!r}: {error.strerror}.",
            next_action="Pass a folder that holds a SKILL.md, or whose subfolders do.",
        ) from None
    files = _file_in(root) or [file for each in inner for file in _file_in(each)]
    if not files:
        logger.warning("%s holds no skill. Save each as NAME/SKILL.md inside it.", root)
    return files


def _file_in(folder: Path) -> list[Path]:
    for name in _FILE_NAMES:
        try:
            (folder / name).lstat()
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:  # reading it will say why
            pass
        return [folder / name]
    return []


def _read_skill(file: Path) -> _Skill:
    """Raises `ValueError` with the cause and the remedy."""
    text = re.sub(r"\r\n?", "\n", _read_text(file))
    if not (front := _FRONT_MATTER.match(text)):
        raise ValueError("it has no front matter. Begin it with fields between two lines of ---.")
    fields = _parse(front[1].replace("\xa0", " "))  # as pasted from a web page
    if not isinstance(fields, dict):
        raise ValueError("its front matter has no fields. Give it `name:` and `description:`.")
    name, description = (_one_line(fields.get(key)) for key in ("name", "description"))
    if not description:
        raise ValueError("it has no description. Add `description:`, with when to use it, as text.")
    folder = file.parent.resolve()
    return _Skill(name or folder.name, description, text[front.end() :].strip("\n"), folder)


def _one_line(value: object) -> str:
    return " ".join(value.split()) if isinstance(value, str) else ""


def _parse(front: str) -> object:
    """`BaseLoader` builds no objects, and leaves `name: 2048` or `name: no` a string."""
    with contextlib.suppress(yaml.YAMLError, RecursionError):
        return yaml.load(front, yaml.BaseLoader)
    try:
        return yaml.load(_PLAIN_FIELD.sub(_quote_colons, front), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "context_mark", None) or getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or _one_line(str(error))
        raise ValueError(
            f"its front matter is not YAML{where} ({problem}). Mend that, or quote the value."
        ) from None


def _quote_colons(field: re.Match[str]) -> str:
    """YAML forbids `description: Use when: ...`, but people write it and other agents read it."""
    if not re.search(r":(\s|$)", field[2]):
        return field[0]
    blank_lines = "\n" * field[0].count("\n")  # so that an error's line number stays right
    return f"{field[1]} {json.dumps(_one_line(field[2])).decode()}{blank_lines}"


def _inside(folder: Path, path: str) -> Path:
    with contextlib.suppress(OSError):
        # Strict, or the links that follow a loop of links would be left unresolved.
        file = Path(os.path.realpath(folder / path, strict=True))
        if file.is_relative_to(folder):
            return file
    raise ValueError("it is not in the skill's folder. Use a path that load_skill lists.")


def _read_text(file: Path) -> str:
    try:
        if not file.is_file():  # opening a pipe would wait for ever
            raise ValueError("there is no such file. Check its path.")
        with file.open("rb") as stream:
            data = stream.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{error.strerror}. Check its path and permissions.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {format_size(_MAX_FILE_BYTES)}. It must be split.")
    read = decode_text(data)
    if read.encoding is None or "\0" in read.text:
        raise ValueError("it is not text. It must be saved as UTF-8.")
    return read.text


def _list_files(folder: Path) -> Iterator[str]:
    for parent, inner, names in os.walk(folder):
        inner[:] = sorted(each for each in inner if not each.startswith((".", "__pycache__")))
        for name in sorted(names):
            path = Path(parent, name).relative_to(folder).as_posix()
            if not name.startswith(".") and path not in _FILE_NAMES:
                yield path
