"""Starting a command, and saying clearly why one cannot start."""

import errno
import os
import re
import subprocess
from collections.abc import Mapping, Sequence

from .._values.errors import ConfigError
from ._process_group import Process

StrPath = str | os.PathLike[str]
CREDENTIAL_VARIABLE = re.compile(
    r"(API_KEY|ACCESS_KEY|SECRET_KEY|PRIVATE_KEY|_TOKEN|_SECRET|PASSWORD)$"
    r"|^AWS_(ACCESS_KEY_ID$|BEARER_TOKEN_)",
    re.IGNORECASE,
)
_URL_WITH_PASSWORD = re.compile(r"[\w+.-]+://[^/:]*:[^/]+@")


def is_credential(name: str, value: str) -> bool:
    # Without its proxy, a program would go round it or reach nothing.
    has_password = _URL_WITH_PASSWORD.match(value) and not name.upper().endswith("_PROXY")
    return bool(has_password or CREDENTIAL_VARIABLE.search(name))


def launch(
    argv: Sequence[StrPath],
    cwd: StrPath | None,
    env: Mapping[str, str] | None,
    *,
    feed: bool,
    setting: str,
) -> Process:
    """Start the leader of a new session. Blocks until the program is loaded.

    `setting` is what the user knows `argv` as.
    """
    _check(setting, argv, cwd, env)
    try:
        return subprocess.Popen(
            argv,
            bufsize=0,
            stdin=subprocess.PIPE if feed else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=cwd,
            env=env,
            start_new_session=True,
        )
    except OSError as error:
        if cwd is not None and error.filename in (cwd, os.fspath(cwd)):
            raise ConfigError(
                f"The folder {os.fspath(cwd)!r} cannot be entered: {error.strerror}.",
                code="command_not_started",
                details={"errno": error.errno},
                next_action="Set cwd= to a folder that exists.",
            ) from error
        raise ConfigError(
            f"The program {os.fspath(argv[0])!r} cannot be started: {error.strerror}.",
            code="command_not_started",
            details={"errno": error.errno},
            next_action="Shorten the arguments and env=, and send long input on stdin."
            if error.errno == errno.E2BIG
            else f"Check that {setting}[0] is only the name or path of an installed program.",
        ) from error


def _check(setting: str, argv: object, cwd: object, env: object) -> None:
    if os.name != "posix":
        raise ConfigError(
            f"Running {setting}= needs POSIX process groups, which this system lacks.",
            next_action="Use Linux, macOS or WSL, or start the program yourself.",
        )
    if isinstance(argv, str | bytes) or not isinstance(argv, Sequence) or not argv:
        raise ConfigError(
            f"{setting} must be a list of a program and its arguments: no shell splits a string.",
            next_action=f'Pass {setting} as a list, such as ["git", "status"].',
        )
    for index, argument in enumerate(argv):
        _require_text(f"{setting}[{index}]", argument)
    if cwd is not None:
        _require_text("cwd", cwd)
    if env is None:
        return
    if not isinstance(env, Mapping) or any("=" in str(name) for name in env):
        raise ConfigError(
            "env must map names, which have no '=', to values.",
            next_action='Set env= to a dict, such as {**os.environ, "NAME": "value"}.',
        )
    for name, value in env.items():
        _require_text("a name in env", name)
        _require_text(f"env[{name!r}]", value)


def _require_text(setting: str, value: object) -> None:
    try:
        if isinstance(value, str | bytes | os.PathLike) and b"\0" not in os.fsencode(value):
            return
    except UnicodeEncodeError:
        pass
    raise ConfigError(
        f"The {type(value).__name__} given as {setting} cannot be passed to a program.",
        next_action=f"Set {setting} to a string or path with no NUL or lone surrogate.",
    )
