"""`agentloop worker`: an agent's turns, taken from a Temporal task queue."""

import argparse
import signal
from typing import Any, TextIO

import trio

from .._values.errors import ConfigError
from ..store import open_store
from ._draining import drain_on_signal
from ._hosting import reserve_stdout
from ._loading import load_agent, load_function
from ._temporal import temporal_options


def run(options: argparse.Namespace) -> int:
    settings = temporal_options(options)
    with reserve_stdout() as out:
        settings["agent"] = load_agent(options.agent)
        settings["deps"] = load_function(options.deps) if options.deps else None
        if settings["deps"] is None and settings["agent"]._needs_deps:
            raise ConfigError(
                f"{options.agent} needs deps of type {settings['agent'].deps_type.__name__}.",
                next_action="Pass --deps module:function, which makes them from a turn's metadata.",
            )
        trio.run(_work, settings, options, out)
    return 0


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
