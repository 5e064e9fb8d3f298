"""Starting, waiting for and ending a process group.

Trio's own processes start on its shared thread limiter, so these use `subprocess`.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import trio

from .._hosts.threads import in_own_thread
from .._values.log import logger

Process = subprocess.Popen[bytes]

# Only a process that is stuck in the kernel, or is another user's, outlasts SIGKILL.
_KILL_SECONDS = 2.0
_RECHECK_SECONDS = 0.01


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
