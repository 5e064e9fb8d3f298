"""What the commands that run an agent share: its loop, the output, and signals."""

import contextlib
import logging
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TextIO, TypeVar, TypeVarTuple

import trio

from .._hosts.context import asyncio_caller
from .._hosts.crossings import LoopName
from .._hosts.shared_loop import open_asyncio
from .._values.groups import bare_errors
from .._values.log import logger
from ._narration import advise_loop
from ._terminal import note, printable_lines

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

FAILED, PAUSED, INCOMPLETE = 1, 3, 4


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        error = record.exc_info[1] if record.exc_info else None
        return printable_lines(f"{text}\n{advice}" if (advice := advise_loop(error)) else text)


def run_main(runs_on: LoopName, main: Callable[[*Ts], Awaitable[T]], *args: *Ts) -> T:
    """As `trio.run`, with the user's async code on the loop that `--runs-on` names."""

    async def for_asyncio() -> T:
        asyncio_caller.set(trio.lowlevel.current_trio_token())
        async with open_asyncio():  # one loop for all turns, so that a tool may keep a client
            return await main(*args)

    return trio.run(for_asyncio) if runs_on == "asyncio" else trio.run(main, *args)


@contextlib.contextmanager
def reserve_stdout(*, shows_events: bool = False) -> Iterator[TextIO]:
    """Give the real stdout. What the user's code prints or logs goes to stderr meanwhile."""
    out, last_resort = sys.stdout, logging.lastResort
    # A failed tool's traceback may quote the model.
    logging.lastResort = handler = logging.StreamHandler(sys.stderr)
    handler.setLevel(logging.WARNING)
    handler.setFormatter(_PrintableFormatter())
    if shows_events:  # the warning of an image or file that is left out would repeat its event
        handler.addFilter(lambda record: (record.name, record.module) != (logger.name, "_media"))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield out
    finally:
        logging.lastResort = last_resort


async def until_signal(
    work: Callable[[], Awaitable[int]], absorb_signal: Callable[[int], bool] = lambda _: False
) -> int:
    """The exit code of `work`. A signal cancels it, unless `absorb_signal` takes it."""
    exit_code = 0

    async def watch(signals: AsyncIterator[int], scope: trio.CancelScope) -> None:
        nonlocal exit_code
        async for number in signals:
            if scope.cancel_called:
                note("Still waiting for tools and servers to end.")
            elif not absorb_signal(number):
                exit_code = 128 + number
                scope.cancel()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        numbers.append(signal.SIGHUP)
    with trio.open_signal_receiver(*numbers) as signals, bare_errors():
        async with trio.open_nursery() as nursery:
            with trio.CancelScope() as scope:
                nursery.start_soon(watch, signals, scope)
                exit_code = await work()
            nursery.cancel_scope.cancel()
    return exit_code


async def drain_on_signal(
    signals: AsyncIterator[int], shutdown: Callable[..., Awaitable[None]], grace: float, notice: str
) -> None:
    """Shut a service down at the first signal, and end the grace period at the second."""

    async def hurry() -> None:
        await anext(signals)
        await shutdown(grace=0)

    await anext(signals)
    with contextlib.suppress(OSError):  # a log that nobody reads must not cut a drain short
        print(f"Shutting down. {notice}", file=sys.stderr, flush=True)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(hurry)
        await shutdown(grace=grace)
        nursery.cancel_scope.cancel()
