"""The `mcpServers` file of desktop apps and editors."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from typing import Any

import attrs

from .._values.errors import ConfigError
from .._values.secrets import SHORTEST_SECRET, Secrets
from ._input import read_bounded
from ._mcp_references import References
from ._terminal import note

_MAX_BYTES = 4 * 2**20
_EXAMPLE = '{"mcpServers": {"NAME": {"command": "PROGRAM", "args": []}}}'
_URL_KEYS = ("url", "serverUrl", "httpUrl")
_PROGRAM_KEYS = ("command", "args", "env", "cwd")
_KINDS = {"stdio": "command", "local": "command"} | dict.fromkeys(
    ("http", "streamablehttp", "remote"), "url"
)
# Other apps' keys whose loss changes what a server can do. Any others are passed over in silence.
_UNSUPPORTED = ("envFile", "oauth", "auth", "headersHelper")


@attrs.frozen(kw_only=True)
class ServerEntry:
    """One enabled server.

    Attributes:
        label: Names the file and the server, for errors.
        options: Keywords for `open_mcp`.
        secrets: What `open_mcp` would not know to hide.
    """

    name: str
    label: str
    options: dict[str, Any] = attrs.field(repr=False)
    secrets: Secrets = attrs.field(repr=False)


def read_mcp_config(
    path: str, encoding: str | None = None, *, can_ask: bool = False
) -> list[ServerEntry | ConfigError]:
    """Each server, or what is wrong with it. With `can_ask`, tools that may write need approval."""
    text = read_bounded(path, _MAX_BYTES, encoding)
    document = _parse_jsonc(text, path) if text.strip() else None
    holders = [document, document.get("mcp")] if isinstance(document, dict) else []
    tables = [
        (holder[key], holder.get("inputs"))
        for holder in holders
        for key in ("mcpServers", "servers")
        if isinstance(holder, dict) and key in holder
    ]
    if not tables or not all(isinstance(table, dict) for table, _ in tables):
        raise ConfigError(
            f'{path} has no "mcpServers" or "servers" object.',
            next_action=f"Write it as {_EXAMPLE}.",
        )
    entries: list[ServerEntry | ConfigError] = []
    for table, inputs in tables:
        for name, fields in table.items():
            if isinstance(fields, str) and name.startswith(("//", "_", "$", "#")):  # a comment
                continue
            try:
                if entry := _Reader(path, name, fields, inputs).read(can_ask):
                    entries.append(entry)
            except ConfigError as error:
                entries.append(error)
    if not entries:
        note(f"{path} has no enabled server.")
    return entries


class _Reader:
    """Reads one server. Its errors name keys and never values."""

    def __init__(self, path: str, name: str, fields: object, inputs: object) -> None:
        self._name, self._label = name, f"{path}, server {name!r}"
        self._references = References(path, self._label, inputs, self._refuse)
        self._secrets = self._references.secrets
        if not isinstance(fields, dict):
            raise self._refuse("it is not an object.", f"Write it as in {_EXAMPLE}.")
        self._fields = {key: value for key, value in fields.items() if value not in (None, "")}

    def read(self, can_ask: bool) -> ServerEntry | None:
        if self._flag("disabled", False) or not self._flag("enabled", True):
            return None
        options = self._program() if self._kind() == "command" else self._endpoint()
        hidden = {*self._list("disabledTools"), *self._list("excludeTools")}
        kept = self._list("includeTools")
        options["include"] = lambda each: (
            each.name not in hidden and each.name in (kept or [each.name])
        )
        if can_ask and not self._flag("trust", False):
            allowed = {*self._list("autoApprove"), *self._list("alwaysAllow")}
            options["needs_approval"] = lambda each: (
                not (each.name in allowed or (each.annotations and each.annotations.read_only_hint))
            )
        if "callTimeout" in self._fields:
            options["call_timeout"] = self._seconds("callTimeout")
        for key in _UNSUPPORTED:
            if key in self._fields:
                note(f'{self._label}: "{key}" is not supported. Use "env" or "headers".')
        return ServerEntry(
            name=self._name, label=self._label, options=options, secrets=self._secrets
        )

    def _kind(self) -> str:
        present = ["command"] if "command" in self._fields else []
        present += ["url"] if self._fields.keys() & _URL_KEYS else []
        declared = self._fields.get("type", self._fields.get("transport"))
        if declared is None:
            if len(present) != 1:
                raise self._refuse(
                    'it needs either "command" or "url".', "Give it exactly one of them."
                )
            return present[0]
        spelled = re.sub(r"[-_ ]", "", str(declared).lower())
        if spelled == "sse":
            raise self._refuse(
                "the old HTTP+SSE transport is not supported.",
                'Set "type" to "http" and "url" to its Streamable HTTP endpoint, often /mcp.',
            )
        if spelled not in _KINDS:
            raise self._refuse('its "type" is unknown.', 'Set "type" to "stdio" or "http".')
        if (kind := _KINDS[spelled]) not in present:
            raise self._refuse(f'its "type" needs "{kind}".', f'Add "{kind}", or remove "type".')
        return kind

    def _program(self) -> dict[str, Any]:
        self._references.env = self._table("env")
        if isinstance(self._fields["command"], list) and self._fields["command"]:
            words = self._list("command")
        else:
            words = self._split(self._path("command"))
        words += self._list("args", words)
        # Keys and database URLs are often passed as arguments, and a failing program repeats them.
        for word in words[1:]:
            self._secrets.add(*re.findall(r"://[^/:@]*:([^@]+)@", word))
            value = word.partition("=")[2] if word.startswith("-") else word
            self._secrets.add(value, *value.split()[1:], shortest=SHORTEST_SECRET)
        return {
            "command": [os.path.expanduser(word) for word in words],
            "env": self._references.env,
            "cwd": self._path("cwd") if "cwd" in self._fields else None,
        }

    def _split(self, command: str) -> list[str]:
        """Some apps allow a whole command line in "command"."""
        has_args = self._fields.get("args")
        if shutil.which(command) or (os.sep in command.partition(" ")[0] and has_args):
            return [command]
        try:
            words = shlex.split(command) or [command]
        except ValueError:
            raise self._refuse('"command" has an open quote.', 'Put arguments in "args".') from None
        if re.match(r"\w+=", words[0]):
            raise self._refuse('"command" begins with a variable.', 'Move it to "env".')
        return words

    def _endpoint(self) -> dict[str, Any]:
        key = next(key for key in _URL_KEYS if key in self._fields)
        return {
            "url": self._text(self._fields[key], key).strip(),
            "headers": self._table("headers"),
        }

    def _flag(self, key: str, default: bool) -> bool:
        spelled = str(self._fields.get(key, default)).lower()
        if spelled not in ("true", "false", "1", "0"):
            raise self._refuse(f'"{key}" is not true or false.', "Set it to one of them.")
        return spelled in ("true", "1")

    def _seconds(self, key: str) -> float:
        text = self._text(self._fields[key], key)
        if not re.fullmatch(r"\d+(\.\d+)?", text) or not float(text):
            raise self._refuse(f'"{key}" is not a number above zero.', "Set it to seconds.")
        return float(text)

    def _path(self, key: str) -> str:
        return os.path.expanduser(self._text(self._fields[key], key).strip())

    def _list(self, key: str, words_before: Sequence[str] = ()) -> list[str]:
        items = self._fields.get(key, [])
        if not isinstance(items, list):
            raise self._refuse(f'"{key}" is not a list.', f'Write "{key}": ["one", "two"].')
        words = list(words_before)
        for index, item in enumerate(items):
            words.append(self._text(item, f"{key}[{index}]", words))
        return words[len(words_before) :]

    def _table(self, key: str) -> dict[str, str]:
        table = self._fields.get(key) or {}
        if not isinstance(table, dict):
            raise self._refuse(f'"{key}" is not an object.', f'Write "{key}": {{"NAME": "value"}}.')
        return {name: self._text(item, key) for name, item in table.items() if item is not None}

    def _text(self, value: object, key: str, words_before: Sequence[str] = ()) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        if not isinstance(value, str):
            raise self._refuse(f'a value in "{key}" is not text.', "Write it as a string.")
        text = self._references.fill(value, key, words_before)
        if key.startswith(_PROGRAM_KEYS):
            self._check_passable(text, key)
        return text

    def _check_passable(self, text: str, key: str) -> None:
        try:
            if b"\0" not in os.fsencode(text):
                return
        except UnicodeEncodeError:
            if not re.search("[\ud800-\udfff]", text):
                encoding = sys.getfilesystemencoding()
                raise self._refuse(
                    f'"{key}" has a character that the locale\'s encoding, {encoding}, lacks.',
                    "Export PYTHONUTF8=1, or use a UTF-8 locale.",
                ) from None
        raise self._refuse(
            f'"{key}" has a NUL or half of a surrogate pair, which no program can be given.',
            "Remove that \\u escape.",
        )

    def _refuse(self, problem: str, remedy: str) -> ConfigError:
        return ConfigError(f"{self._label}: {problem}", next_action=remedy)


_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"{_STRING}|(//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)|[\xa0\u200b\ufeff])")
_TRAILING_COMMA = re.compile(rf"{_STRING}|(,)(?=\s*+[}}\]])")


def _blank(match: re.Match[str]) -> str:
    """Spaces in its place, so that lines and columns stay true."""
    return match[0] if match[1] is None else re.sub(r"[^\n]", " ", match[0])


def _parse_jsonc(text: str, path: str) -> Any:
    """Allows comments and trailing commas. Numbers stay text. No error quotes a value."""

    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) != value and key.strip("/#_ ") not in ("", "comment"):
                raise ConfigError(
                    f"{path} has the key {key!r} twice in one object.",
                    next_action="Rename or remove one of them.",
                )
        return found

    plain = _TRAILING_COMMA.sub(_blank, _COMMENT.sub(_blank, text))
    try:
        return json.loads(
            plain,
            object_pairs_hook=refuse_repeats,
            parse_int=str,
            parse_float=str,
            parse_constant=str,
        )
    except json.JSONDecodeError as error:
        if plain[error.pos : error.pos + 1] in tuple("'\u2018\u2019\u201c\u201d"):
            remedy = 'Use straight double quotes (").'
        elif plain.startswith("```", error.pos):
            remedy = "Remove the ``` lines that were copied with it."
        elif "escape" in error.msg:
            remedy = "Double each backslash, or write the path with /."
        else:
            remedy = "Look for a missing comma, quote or bracket there or just before."
        problem = error.msg.removesuffix(" at")
        raise ConfigError(
            f"{path}, line {error.lineno}, column {error.colno} is not valid JSON: {problem}.",
            next_action=remedy,
        ) from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply.", next_action="Check the path.") from None
