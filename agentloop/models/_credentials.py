"""Getting a credential that expires, without blocking the loop."""

import contextlib
import copy
import inspect
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeAlias, TypeVar

import attrs
import trio

from .._hosts.crossings import loop_needed_by, resolve, wrong_loop_note
from .._hosts.threads import in_own_thread
from .._values.errors import AgentloopError, ModelError
from ._endpoint import clean_header

T = TypeVar("T")

KeyFunction: TypeAlias = Callable[[], str | Awaitable[str | None] | None]
"""A sync or async function for `api_key=`, asked for each request, in the turn's context.

It has `connect_timeout` seconds. A sync one runs in a thread, for several turns at once. If it
raises, the `ModelError` names only the type, since the text may hold a secret. Its kind is
`network` for a `ConnectionError` or `TimeoutError`, else `auth`; your own `ModelError` passes.
"""

_THREAD_NAME = "agentloop credentials"
# A refresh that hangs is replaced, but nothing can end its thread. So only this many may run.
_MAX_THREADS = 4


async def ask_for_key(function: KeyFunction, seconds: float) -> str:
    """What an `api_key=` function gives. No call is shared: the key may follow from the context."""
    what, remedy = "the key from the api_key= function", "Call the function yourself to see why."
    try:
        with trio.move_on_after(seconds):
            given: object
            if inspect.iscoroutinefunction(function):
                given = function()
            else:
                # In a tuple, since Trio refuses a bare coroutine, which a lambda may give.
                (given,) = await in_own_thread(
                    lambda: (function(),), name="agentloop api_key", abandon=True
                )
            key = await resolve(given)
            return clean_header("" if key is None else key, "the api_key= function's result")
        failure: AgentloopError = _too_slow(what, seconds)
    except AgentloopError:
        raise
    except Exception as error:
        if loop := loop_needed_by(error):
            remedy += f" {wrong_loop_note(loop)}"
        failure = _without_text(error, what, remedy)
    raise failure  # out here, where it does not keep the function's error as its context


def _too_slow(what: str, seconds: float) -> ModelError:
    return ModelError(
        f"Could not get {what} in {seconds:g} s.",
        kind="network",
        details={"setting": "connect_timeout"},
        next_action="Check that the issuer can be reached, or raise the model's connect_timeout=.",
    )


def _without_text(error: BaseException, what: str, next_action: str) -> ModelError:
    """Only the type is told. The text may quote a secret that we do not know, so cannot hide."""
    return ModelError(
        f"Could not get {what}: {type(error).__name__} was raised.",
        kind="network" if isinstance(error, ConnectionError | TimeoutError) else "auth",
        next_action=next_action,
    )


@attrs.define(repr=False, eq=False)
class _Refresh(Generic[T]):
    waiters: dict[trio.Event, trio.lowlevel.TrioToken] = attrs.field(factory=dict)
    value: T | None = None
    error: AgentloopError | None = None
    is_overdue: bool = False
    started: float = attrs.field(factory=time.monotonic)  # Trio runs do not share a clock


@attrs.define(kw_only=True, repr=False, eq=False)
class Credential(Generic[T]):
    """A value that a blocking library fetches, once for all the turns of any thread or Trio run.

    The refresh has a thread that belongs to no turn, so a turn that is stopped just leaves.

    Attributes:
        fetch: Blocks, and gives a value that is not changed afterwards. An `AgentloopError` from
            it must hold no secret, and reaches each waiter. Any other is told by its type alone.
        is_fresh: Whether a value may still be used. It runs on the loop, so must not block.
        what: For errors, such as `"Google's credentials"`.
        next_action: For an error of `fetch` that is not an `AgentloopError`.
    """

    _fetch: Callable[[], T]
    _is_fresh: Callable[[T], bool]
    _what: str
    _next_action: str
    _lock: threading.Lock = attrs.field(factory=threading.Lock, init=False)
    _value: T | None = attrs.field(default=None, init=False)
    _running: list[_Refresh[T]] = attrs.field(factory=list, init=False)

    async def get(self, seconds: float) -> T:
        """The value, after waiting at most `seconds` for a refresh if it needs one."""
        done = trio.Event()
        with self._lock:
            if self._value is not None and self._is_fresh(self._value):
                return self._value
            refresh = self._join_or_start(seconds)
            refresh.waiters[done] = trio.lowlevel.current_trio_token()
        try:
            with trio.move_on_after(seconds):
                await done.wait()
        finally:
            with self._lock:
                del refresh.waiters[done]
        if refresh.error is not None:
            raise copy.copy(refresh.error)  # each turn puts its own result on its error
        if refresh.value is None:
            refresh.is_overdue = True
            raise _too_slow(self._what, seconds)
        return refresh.value

    def discard(self, refused: T) -> None:
        """Forget a value that the server refused, unless a refresh has already replaced it."""
        with self._lock:
            if self._value is refused:
                self._value = None

    def _join_or_start(self, seconds: float) -> _Refresh[T]:
        running = self._running
        # Turns with short deadlines all leave before any of them sees that the refresh has hung.
        if running and time.monotonic() - running[-1].started > seconds:
            running[-1].is_overdue = True
        if not running or (running[-1].is_overdue and len(running) < _MAX_THREADS):
            refresh = _Refresh[T]()
            threading.Thread(
                target=self._run, args=[refresh], name=_THREAD_NAME, daemon=True
            ).start()
            running.append(refresh)
        return running[-1]

    def _run(self, refresh: _Refresh[T]) -> None:
        value = failure = None
        try:
            value = self._fetch()
        except AgentloopError as error:
            failure = copy.copy(error)  # without its causes and frames
        except BaseException as error:
            failure = _without_text(error, self._what, self._next_action)
        with self._lock:
            self._running.remove(refresh)
            refresh.value, refresh.error = value, failure
            if value is not None:
                self._value = value
            for done, token in refresh.waiters.items():
                with contextlib.suppress(trio.RunFinishedError):
                    token.run_sync_soon(done.set)


def silence_during_refresh(*logger_names: str) -> None:
    """Drop what these loggers, which may quote secrets, say in a refresh. Name each child too."""
    for name in logger_names:
        logging.getLogger(name).addFilter(_is_outside_refresh)


def _is_outside_refresh(_: logging.LogRecord) -> bool:
    return threading.current_thread().name != _THREAD_NAME
