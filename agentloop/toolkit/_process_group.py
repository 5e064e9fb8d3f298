"""Starting, waiting for and ending a process group.

Trio's own processes start on its shared thread limiter, so these use `subprocess`.
"""

import contextlib
import errno
import os
import re
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import trio

from .._hosts.threads import in_own_thread
from .._values.checks import require
from .._values.errors import ConfigError
from .._values.log import logger
from .._values.secrets import CREDENTIAL_VARIABLE

# Only a process that is stuck in the kernel, or is another user's, outlasts SIGKILL.
_KILL_SECONDS = 2.0
_RECHECK_SECONDS = 0.01
# Its input ends only when our process does, however that ends.
_WATCH = 'read _; kill -s TERM -- "-$0" && sleep 1 && kill -s KILL -- "-$0"'


class Process(subprocess.Popen[bytes]):
    """A group's leader, with a watchdog that ends the group if our own process is killed."""

    _watchdog: subprocess.Popen[bytes] | None = None

    def watch(self) -> None:
        with contextlib.suppress(OSError):  # no shell, or no room for another process
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCH, str(self.pid)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"PATH": os.defpath},
                start_new_session=True,
            )

    def unwatch(self) -> None:
        watchdog, self._watchdog = self._watchdog, None
        if watchdog is not None:
            with watchdog:  # which closes its input and reaps it
                watchdog.kill()


async def wait_for_leader(process: Process) -> None:
    pidfd = _open_pidfd(process.pid)
    if pidfd is None:
        await in_own_thread(process.wait, abandon=True)  # `end_group` ends this thread's wait
        return
    try:
        await trio.lowlevel.wait_readable(pidfd)
    finally:
        os.close(pidfd)


async def end_group(process: Process, grace: float) -> None:
    """SIGTERM, then SIGKILL after `grace` seconds; reaps the leader. Works under cancellation."""
    if process.poll() is not None and not _signal(process, 0):
        process.unwatch()
        return
    # The thread bounds the shield. It keeps real time, as processes do, also under a mock clock.
    with trio.CancelScope(shield=True):
        await in_own_thread(lambda: _end_group(process, grace))


def _end_group(process: Process, grace: float) -> None:
    try:
        _signal(process, signal.SIGTERM)
        _signal(process, signal.SIGCONT)  # a suspended process cannot act on SIGTERM
        _wait_until_gone(process, grace)
    finally:
        _signal(process, signal.SIGKILL)
        process.unwatch()
    if not _wait_until_gone(process, _KILL_SECONDS):
        logger.warning("Process group %d is still there after SIGKILL.", process.pid)


def _signal(process: Process, number: int) -> bool:
    """False if the group has nobody left that we may signal."""
    try:
        os.killpg(process.pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _wait_until_gone(process: Process, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while (pid := _living_member(process)) is not None:
        left = deadline - time.monotonic()
        if left <= 0:
            return False
        pidfd = _open_pidfd(pid)
        if pidfd is None:  # nothing else tells of the exit of another's child
            time.sleep(min(left, _RECHECK_SECONDS))
            continue
        try:
            exits = select.poll()
            exits.register(pidfd, select.POLLIN)
            exits.poll(left * 1000)
        finally:
            os.close(pidfd)
    return True


def _living_member(process: Process) -> int | None:
    if process.poll() is None:
        return process.pid
    if not _signal(process, 0):
        return None
    if sys.platform == "linux":
        # Zombies take signals too, and in a container there may be nobody to reap them.
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError, ValueError):
                state, _, group, *_ = (entry / "stat").read_bytes().rpartition(b")")[2].split()
                if int(group) == process.pid and state not in (b"Z", b"X"):
                    return int(entry.name)
        return None
    return process.pid


def _open_pidfd(pid: int) -> int | None:
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            return os.pidfd_open(pid)
    return None


StrPath = str | os.PathLike[str]
_URL_WITH_PASSWORD = re.compile(r"[\w+.-]+://[^/:]*:[^/]+@")


def is_credential(name: str, value: str) -> bool:
    # Without its proxy, a program would go round it or reach nothing.
    has_password = _URL_WITH_PASSWORD.match(value) and not name.upper().endswith("_PROXY")
    return bool(has_password or CREDENTIAL_VARIABLE.search(name))


def launch(
    argv: Sequence[StrPath],
    cwd: StrPath | None,
    env: Mapping[str, str],
    *,
    feed: bool,
    setting: str,
) -> Process:
    """Start the leader of a new session. Blocks until the program is loaded.

    `setting` is what the user knows `argv` as.
    """
    _check(setting, argv, cwd, env)
    try:
        process = Process(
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
        what = f"The program {os.fspath(argv[0])!r} cannot be started"
        remedy = f"Check that {setting}[0] is only the name or path of an installed program."
        if cwd is not None and error.filename in (cwd, os.fspath(cwd)):
            what = f"The folder {os.fspath(cwd)!r} cannot be entered"
            remedy = "Set cwd= to a folder that exists."
        elif error.errno == errno.E2BIG:
            remedy = "Shorten the arguments and env=, and send long input on stdin."
        raise ConfigError(
            f"{what}: {error.strerror}.",
            code="command_not_started",
            details={"errno": error.errno},
            next_action=remedy,
        ) from error
    process.watch()
    return process


def _check(setting: str, argv: object, cwd: object, env: Any) -> None:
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
    is_dict = isinstance(env, Mapping) and not any("=" in str(name) for name in env)
    require(is_dict, "env", env, "a dict whose names have no '='")
    for name, value in env.items():
        _require_text("a name in env", name)
        _require_text(f"env[{name!r}]", value)


def _require_text(setting: str, value: object) -> None:
    is_text = False
    with contextlib.suppress(UnicodeEncodeError):
        is_text = isinstance(value, str | bytes | os.PathLike) and b"\0" not in os.fsencode(value)
    require(is_text, setting, value, "a string or path with no NUL or lone surrogate")
