"""`agentloop worker`: an agent's turns, taken from a Temporal task queue."""

import argparse
import signal
from collections.abc import Callable
from typing import Any, TextIO

import trio

from .._turn.agent import Agent
from .._values.checks import takes_arguments
from .._values.errors import ConfigError
from ..store import open_store
from ._draining import drain_on_signal
from ._hosting import reserve_stdout, run_main
from ._loading import load_agent, load_function, require_no_deps
from ._temporal import naming_temporal_flags, temporal_options


def run(options: argparse.Namespace) -> int:
    settings = temporal_options(options)
    with reserve_stdout() as out, naming_temporal_flags():
        agent = load_agent(options.target)
        settings |= {"agent": agent, "deps": _choose_deps(agent, options)}
        run_main(options.runs_on, _work, settings, options, out)
    return 0


def _choose_deps(agent: Agent[Any, Any], options: argparse.Namespace) -> Callable[..., Any] | None:
    if options.deps is None:
        remedy = "Pass --deps module:function, which makes them from a turn's metadata."
        require_no_deps(options.target, agent, remedy)
        return None
    function = load_function(options.deps)
    if not takes_arguments(function, 1):
        raise ConfigError(
            f"--deps {options.deps} cannot be called with one argument.",
            next_action="Give the function one parameter, for the turn's metadata.",
        )
    return function


async def _work(settings: dict[str, Any], options: argparse.Namespace, out: TextIO) -> None:
    from ..temporal import open_worker

    async with open_store(options.store) as store:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with open_worker(store=store, max_turns=options.max_turns, **settings) as worker:
                queue, address = settings["task_queue"], settings["address"]
                print(f"Working on task queue {queue} at {address}", file=out, flush=True)
                notice = (
                    f"Running turns get {options.grace:g} s; signal again to hand them over now."
                )
                await drain_on_signal(signals, worker, options.grace, notice)
