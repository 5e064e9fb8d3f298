"""The `${...}` forms in an `mcpServers` file, and which of them belong to a server's script."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .._values.errors import ConfigError
from .._values.secrets import SHORTEST_SECRET, Secrets
from ._input import read_bounded
from ._terminal import note

_MAX_FILE_BYTES = 2**16
_SETTINGS_FOLDERS = (".vscode", ".cursor", ".roo", ".gemini")
_VARIABLE = re.compile(r"(env[:.])?((?!\d+\b)\w+|/)(?::-(.*))?", re.DOTALL)
_EDITORS_OWN = re.compile(
    r"(input|command|config|workspaceFolder\w*|extensionInstallFolder):[^-=?+\d]"
    r"|\{?\s*(user_config|secrets|inputs)\."
)
_SHELL = r"(?:^|[\s/])(?:ba|da|z|k|a)?sh\s+(?:[-\w]+\s+)*?-[a-z]*c"
_INTERPRETER = r"(?:^|[\s/])(?:node|bun|perl|python[\d.]*)\s+(?:-\S+\s+)*?(?:-[cep]|--eval)"
_SCRIPT_FLAG = f"(?:{_SHELL}|{_INTERPRETER})"
_READS_VARIABLES = re.compile(r"(?:^|[;&|\n'\"])\s*(?:source|\.|eval|export \$\S+)\s")
_SHELLS_OWN = re.compile(r"PWD|OLDPWD|PPID|RANDOM|E?UID|HOSTNAME|OSTYPE|IFS|BASH\w*")


class References:
    """Fills in one server's references. Its errors name keys and variables, and never values.

    Attributes:
        env: The server's own variables, once read. Those that its script needs are added.
        secrets: The values that were filled in.
    """

    def __init__(
        self, path: str, label: str, inputs: object, refuse: Callable[[str, str], ConfigError]
    ) -> None:
        self.env: dict[str, str] = {}
        self.secrets = Secrets()
        self._label, self._refuse = label, refuse
        self._inputs = inputs if isinstance(inputs, list) else []
        file = Path(path).expanduser().absolute()
        self._folder = folder = file.parent
        workspace = folder.parent if folder.name in _SETTINGS_FOLDERS else Path.cwd()
        self._built_in = {
            "workspaceFolder": workspace,
            "workspaceRoot": workspace,
            "workspaceFolderBasename": workspace.name,
            f"workspaceFolder:{workspace.name}": workspace,
            "userHome": Path.home(),
            "pathSeparator": os.sep,
            "/": os.sep,
        }
        self._unless_set = {
            "cwd": str(Path.cwd()),
            "CLAUDE_PROJECT_DIR": str(folder if file.name == ".mcp.json" else workspace),
            "CLAUDE_PLUGIN_ROOT": str(folder.parent if folder.name == ".claude-plugin" else folder),
        }

    def fill(self, text: str, key: str, words_before: Sequence[str] = ()) -> str:
        """`words_before` are those that precede `text` in a command."""
        before = " ".join(words_before)
        is_script = bool(
            re.search(f"{_SCRIPT_FLAG}$", before)
            or (key == "command" and re.search(rf"{_SCRIPT_FLAG}\s", text))
        )
        # A shell that we start reads its variables itself, so no value is ever read as code.
        # Within single quotes it would not, and one in a container would not have them.
        shell_can_fill = bool(re.fullmatch(rf"\S*?{_SHELL}", before)) and "'" not in text
        pieces, done = [], 0
        for start, end in _spans(text):
            body = text[start + 2 : end - 1]
            if is_script and self._is_the_scripts(body, text[:start], shell_can_fill):
                for name in re.findall(r"\$\{[#!]?(\w+)", text[start:end]):
                    if name in os.environ and name not in self.env:
                        self.env[name] = self._secret(os.environ[name], key)
            else:
                pieces += [text[done:start], self._value(body, key)]
                done = end
        return "".join(pieces) + text[done:]

    def _is_the_scripts(self, body: str, earlier: str, shell_can_fill: bool) -> bool:
        if body in self._built_in or _EDITORS_OWN.match(body) or body.startswith("file:/"):
            return False
        if not (variable := _VARIABLE.fullmatch(body)):
            return True
        prefix, name, _ = variable.groups()
        if prefix or name in self._built_in:
            return False
        sets_it = rf"(?<![\w-]){name}\s*=.*[\s;]|\b(?:for|read(?: -\w+)*) {name}\b|\{{{name}:?="
        if re.search(sets_it, earlier, re.DOTALL):
            return True
        if name in os.environ:
            return shell_can_fill or self.env.get(name, os.environ[name]) != os.environ[name]
        if name in self.env:
            return shell_can_fill
        is_in_template = earlier.count("`") % 2  # JavaScript's
        return name not in self._unless_set and bool(
            is_in_template or _READS_VARIABLES.search(earlier) or _SHELLS_OWN.fullmatch(name)
        )

    def _value(self, body: str, key: str) -> str:
        if body in self._built_in:
            return str(self._built_in[body])
        if variable := _VARIABLE.fullmatch(body):
            return self._variable(variable, key)
        kind, _, rest = body.partition(":")
        if kind == "input":
            return self._input(rest, key)
        if kind == "file" and rest:
            file = self._folder / os.path.expanduser(self.fill(rest, key))
            return self._secret(read_bounded(str(file), _MAX_FILE_BYTES, None).strip(), key)
        if _EDITORS_OWN.match(body):
            raise self._refuse(
                f'"{key}" has a reference, such as ${{command:...}}, that only an editor can fill.',
                "Write ${NAME} in its place, and export NAME.",
            )
        if not key.startswith(("args", "env")):
            raise self._refuse(
                f'"{key}" has a ${{...}} of an unknown form.', "Write ${NAME} or ${NAME:-default}."
            )
        note(f'{self._label}: "{key}" has a ${{...}} of an unknown form, passed on as it is.')
        return f"${{{body}}}"

    def _variable(self, variable: re.Match[str], key: str) -> str:
        prefix, name, default = variable.groups()
        if name in self._built_in and not (prefix and name in os.environ):
            return str(self._built_in[name])
        value = os.environ.get(name, self.env.get(name))
        if value is None and name in self._unless_set:
            return self._unless_set[name]
        if not value and default is not None:
            return self.fill(default, key)
        if value is None:
            raise self._refuse(
                f'"{key}" refers to the variable {name}, which is not set.',
                f"Export {name}, or write ${{{name}:-default}}. "
                f"If it is a script's own variable, write ${name}.",
            )
        return self._secret(value, key)

    def _input(self, input_id: str, key: str) -> str:
        """VS Code would ask for it. The prefix keeps an id such as "path" from reading PATH."""
        name = "INPUT_" + re.sub(r"\W", "_", input_id, flags=re.ASCII).upper()
        if name in os.environ:
            return self._secret(os.environ[name], key)
        for each in self._inputs:
            is_it = isinstance(each, dict) and each.get("id") == input_id
            if is_it and isinstance(default := each.get("default"), str):
                return self._secret(default, key)
        raise self._refuse(
            f'"{key}" has an ${{input:...}} with no default, which only an editor can ask for.',
            f"Export {name} with its value.",
        )

    def _secret(self, value: str, key: str) -> str:
        if key not in ("command", "cwd"):
            self.secrets.add(value, shortest=SHORTEST_SECRET)
        return value


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """Where each outermost `${...}` starts and ends. A default may hold braces of its own."""
    start = depth = 0
    for brace in re.finditer(r"\$?\{|\}", text):
        if depth:
            depth += -1 if brace[0] == "}" else 1
            if not depth:
                yield start, brace.end()
        elif brace[0] == "${":
            start, depth = brace.start(), 1
