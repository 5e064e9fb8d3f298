"""Every look that `check_cancellation` takes inside Trio, which has no public way to them."""

import contextlib
import operator
import os
import random
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import trio
from trio.lowlevel import Task

from .._values.errors import ConfigError

_LIBRARIES = tuple(
    str(Path(file).parent) + os.sep for file in (trio.__file__, Path(__file__).parent)
)
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib"))
_RUN = "trio._core._run"
_PRIVATE_NAMES = (
    "_ALLOW_DETERMINISTIC_SCHEDULING",
    "_r",
    "Task._next_send",
    "Task._cancel_status",
    "CancelStatus._scope",
    "CancelStatus.parent",
)
_CROSSINGS = ("agentloop._hosts.to_asyncio", "agentloop._hosts.threads")
_THREAD_LOCALS = ("limiter", "placeholder")
_PROCESS_MODULES = ("trio._subprocess", *["trio._unix_pipes"] * (os.name == "posix"))


def require_known_trio() -> None:
    """Without one of these parts, a check could miss faults and still pass."""
    missing = [name for name in (_RUN, *_PROCESS_MODULES) if name not in sys.modules]
    for name in _PRIVATE_NAMES:
        try:
            operator.attrgetter(name)(sys.modules.get(_RUN))
        except AttributeError:
            missing.append(name)
    code = trio.to_thread.run_sync.__code__
    missing += [name for name in _THREAD_LOCALS if name not in code.co_varnames + code.co_cellvars]
    if missing:
        raise ConfigError(
            f"check_cancellation reads private parts of Trio, and Trio {trio.__version__} "
            f"lacks {', '.join(missing)}.",
            code="unsupported_trio",
            next_action="Upgrade agentloop, or run this check with trio>=0.32,<0.36.",
        )


class _RandomPerThread(threading.local):
    def __init__(self, seed: int) -> None:
        self._source = random.Random(seed)

    def __getattr__(self, name: str) -> object:
        return getattr(self._source, name)


@contextlib.contextmanager
def seeded_scheduling(seed: int) -> Iterator[None]:
    """Each new thread gets the same order of tasks, whatever other Trio runs are doing.

    `replay=` needs that, and Trio has no public seed. It keeps these two names for test tools.
    """
    run = vars(sys.modules[_RUN])
    seeded = {"_ALLOW_DETERMINISTIC_SCHEDULING": True, "_r": _RandomPerThread(seed)}
    before = {name: run[name] for name in seeded}
    run.update(seeded)
    try:
        yield
    finally:
        run.update(before)


def incoming_cancellation(task: Task) -> trio.Cancelled | None:
    """The `Cancelled` that the task's next step begins with."""
    error = getattr(task._next_send, "error", None)
    return error if isinstance(error, trio.Cancelled) else None


def scopes_around(task: Task) -> Iterator[trio.CancelScope]:
    """From the innermost outward."""
    status: Any = task._cancel_status
    while status is not None:
        yield status._scope
        status = status.parent


def frames_of(task: Task) -> list[FrameType]:
    """From the outermost inward."""
    return [frame for frame, _ in task.iter_await_frames()]


def awaited_frames(awaitable: object) -> Iterator[tuple[FrameType, int]]:
    """As `Task.iter_await_frames`, for a coroutine that is no Trio task's."""
    while frame := getattr(awaitable, "cr_frame", None):
        yield frame, frame.f_lineno
        awaitable = getattr(awaitable, "cr_await", None)


def waits_for_real_work(task: Task) -> bool:
    return any(
        frame.f_code is trio.to_thread.run_sync.__code__
        or frame.f_globals.get("__name__") in (*_PROCESS_MODULES, *_CROSSINGS)
        for frame in frames_of(task)
    )


def awaited_thread(task: Task) -> Callable[[], bool] | None:
    """If the task is waiting for a thread, a test of whether that still runs."""
    for frame in frames_of(task):
        if frame.f_code is trio.to_thread.run_sync.__code__:
            limiter, token = map(frame.f_locals.get, _THREAD_LOCALS)
            if isinstance(limiter, trio.CapacityLimiter):
                return lambda: token in limiter.statistics().borrowers
    return None


def place_in(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The innermost `file:line` in the user's code, or failing that in a package of theirs."""
    places = [
        (frame.f_code.co_filename, line)
        for frame, line in frames
        if not frame.f_code.co_filename.startswith(_LIBRARIES)
    ]
    if not places:
        return None
    file, line = ([place for place in places if not place[0].startswith(_INSTALLED)] or places)[-1]
    return f"{file.removeprefix(str(Path.cwd()) + os.sep)}:{line}"
