"""`agentloop worker`: an agent's turns, taken from a Temporal task queue."""

import argparse
import signal
from typing import Any, TextIO

import trio

from .._values.checks import needs_extra
from .._values.errors import ConfigError
from ..store import open_store
from ._hosting import drain_on_signal, reserve_stdout, run_main
from ._loading import load_agent, load_deps_function
from ._terminal import importing_for


def run(options: argparse.Namespace) -> int:
    settings = temporal_options(options)
    remedy = "Pass --deps module:function, which makes them from a turn's metadata."
    with reserve_stdout() as out:
        settings["agent"] = load_agent(options.target, remedy if options.deps is None else None)
        settings["deps"] = None if options.deps is None else load_deps_function(options.deps)
        run_main(options.runs_on, _work, settings, options, out)
    return 0


def temporal_options(options: argparse.Namespace) -> dict[str, Any]:
    """What the flags leave out comes from Temporal's own variables and profile."""
    with importing_for(options.command), needs_extra("temporal"):
        from temporalio.envconfig import ClientConfig
    try:
        found: dict[str, Any] = dict(ClientConfig.load_client_connect_config())
    except (RuntimeError, OSError, ValueError) as error:
        raise ConfigError(
            f"Temporal's settings cannot be read ({type(error).__name__}).",  # they hold keys
            next_action="Check the TEMPORAL_ variables, and the files that they name.",
        ) from None
    address, namespace = found.pop("target_host", None), found.pop("namespace", None)
    return {
        "address": options.temporal or address or "localhost:7233",
        "namespace": options.namespace or namespace or "default",
        "task_queue": options.task_queue or "agentloop",
        "connect_options": found,
    }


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
                await drain_on_signal(signals, worker.shutdown, options.grace, notice)
