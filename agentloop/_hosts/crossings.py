"""Which loop runs what. For a Trio caller each of these is one cheap test, and nothing more."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar

import trio
from trio.lowlevel import in_trio_task

from .._values.errors import ConfigError
from .context import asyncio_caller

P = ParamSpec("P")
T = TypeVar("T")

LoopName: TypeAlias = Literal["asyncio", "trio"]
"""What a tool's `runs_on=` takes."""

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# By the text of the error: what asyncio says in a Trio task, and Trio in an asyncio task.
_WRONG_LOOP = {
    "no running event loop": "asyncio",
    "unrecognized yield message": "asyncio",
    "should be used inside a task": "asyncio",
    "must be called from async context": "trio",
    "Task got bad yield": "trio",
}
_REMEDIES = {
    "asyncio": "open it from asyncio, or reach the library through agentloop.open_asyncio()",
    "trio": "open it from Trio",
}


@functools.cache
def _load(name: str) -> Any:
    return importlib.import_module(f".{name}", __package__)


def _from_asyncio() -> Any:
    if "asyncio" not in sys.modules or _load("to_asyncio").running_loop() is None:
        raise ConfigError(
            "This code runs on neither Trio nor asyncio.",
            code="not_trio",
            next_action="Start it with trio.run(main) or asyncio.run(main), or use agent.run_sync.",
        )
    return _load("from_asyncio")


def block_for_asyncio(block: AbstractAsyncContextManager[T]) -> AbstractAsyncContextManager[T]:
    return _from_asyncio().AsyncioBlock(block)  # type: ignore[no-any-return]


async def run_on_trio(
    function: Callable[[], Awaitable[T]], undo: Callable[[T], Awaitable[None]] | None = None
) -> T:
    """From either loop. `undo` gets a value that an asyncio caller was cancelled too late for."""
    if in_trio_task():
        return await function()
    return await _from_asyncio().run_on_trio(function, undo)  # type: ignore[no-any-return]


def either_loop(
    function: Callable[P, Coroutine[Any, Any, T]],
) -> Callable[P, Coroutine[Any, Any, T]]:
    """Let asyncio code await this Trio function too."""

    @functools.wraps(function)
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if in_trio_task():
            return await function(*args, **kwargs)
        return await run_on_trio(functools.partial(function, *args, **kwargs))

    return call


async def call_back(function: Callable[[Any], Awaitable[T]], value: object) -> T:
    """A hook's `call_next`. From asyncio, it runs in the Trio task that awaits the hook."""
    if in_trio_task():
        return await function(value)
    return await _from_asyncio().call_back(functools.partial(function, value))  # type: ignore[no-any-return]


def take_from_trio(
    token: trio.lowlevel.TrioToken,
    take: Callable[[Callable[[], object]], T | None],
    forget: Callable[[Callable[[], object]], object],
) -> Awaitable[T]:
    """From asyncio, wait for a value with no Trio task, so that a cancellation can lose none."""
    return _from_asyncio().take_from_trio(token, take, forget)  # type: ignore[no-any-return]


def on_its_loop(
    awaitable: Awaitable[T], runs_on: LoopName | None = None, *, may_call_back: bool = False
) -> Awaitable[T]:
    """From Trio, await what a callback gave, on `runs_on` or else on the caller's loop."""
    caller = asyncio_caller.get()
    if (caller is None and runs_on != "asyncio") or is_ours(awaitable):
        return awaitable
    if runs_on == "asyncio" or (runs_on is None and caller is trio.lowlevel.current_trio_token()):
        from .to_asyncio import run_on_asyncio

        return run_on_asyncio(awaitable, may_call_back)
    return _as_trio_caller(awaitable)


def is_ours(awaitable: Awaitable[object]) -> bool:
    """Whether this package made it. What we ship is written for Trio, whoever the caller is."""
    code = getattr(awaitable, "cr_code", None)
    return code is not None and code.co_filename.startswith(_PACKAGE)


async def _as_trio_caller(awaitable: Awaitable[T]) -> T:
    before = asyncio_caller.set(None)  # for the turns that it opens
    try:
        return await awaitable
    finally:
        asyncio_caller.reset(before)


async def resolve(given: T | Awaitable[T], runs_on: LoopName | None = None) -> T:
    """What a sync or async callback gave, once it is ready."""
    if not inspect.isawaitable(given):
        return given
    try:
        return await on_its_loop(given, runs_on, may_call_back=True)
    except Exception as error:
        if loop := loop_needed_by(error):
            note = wrong_loop_note(loop)
            if note not in getattr(error, "__notes__", ()):  # it may pass through many hooks
                error.add_note(note)
        raise


def wrong_loop_note(loop: str) -> str:
    return (
        f'This seems to use a library for {loop}. A tool can say runs_on="{loop}". Hooks, '
        f"instructions and models run on the loop that opened the turn: {_REMEDIES[loop]}."
    )


def loop_needed_by(error: BaseException) -> str | None:
    """The loop whose library raised this because it was used on the other."""
    if not isinstance(error, RuntimeError | TypeError):
        return None
    return next((loop for text, loop in _WRONG_LOOP.items() if text in str(error)), None)
