"""What commands share: the agent that the flags name, its loop, its MCP servers, and signals."""

import argparse
import contextlib
import logging
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TextIO, TypeVar, TypeVarTuple

import trio

from .._hosts.context import asyncio_caller
from .._hosts.crossings import LoopName
from .._hosts.shared_loop import open_asyncio
from .._turn.agent import Agent, team_of
from .._values.errors import ConfigError
from .._values.groups import bare_errors
from .._values.log import logger
from ._input import decode_argument
from ._loading import load_agent, require_no_deps
from ._mcp_config import ServerEntry, read_mcp_config
from ._mcp_servers import open_servers
from ._narration import advise_loop, note
from ._options import choose_model
from ._text import printable_lines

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


def choose_agent(target: str | None, options: argparse.Namespace) -> Agent[Any, Any]:
    model = choose_model(options)
    if target is not None:
        agent = load_agent(target)
        remedy = (
            "Name an agent without deps_type=, whose tools hold what they need, "
            "or call agent.run(prompt, deps=...) from a script."
        )
        require_no_deps(target, agent, remedy)
        agent = agent if model is None else agent.replace(model=model)
    elif model is not None:
        agent = Agent(model)
    else:
        raise ConfigError(
            "There is no agent to run.",
            next_action="Name one as module:agent, or pass --model PROVIDER:NAME.",
        )
    if options.instructions is not None:
        agent = agent.replace(instructions=decode_argument(options.instructions, options.encoding))
    return agent


def choose_servers(options: argparse.Namespace, *, can_ask: bool = False) -> list[ServerEntry]:
    return [
        entry
        for path in options.mcp_config
        for entry in read_mcp_config(path, options.encoding, can_ask=can_ask)
    ]


async def host(
    agent: Agent[Any, Any],
    servers: list[ServerEntry],
    work: Callable[[Agent[Any, Any]], Awaitable[int]],
    absorb_signal: Callable[[int], bool],
) -> int:
    """Run `work` beside the servers. A signal cancels both, unless `absorb_signal` takes it."""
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
                own = list(team_of(agent).root.tools.values())
                async with open_servers(servers, own) as tools:
                    exit_code = await work(agent.replace(tools=[*agent.tools, *tools]))
            nursery.cancel_scope.cancel()
    return exit_code
