"""`agentloop serve`: an agent behind the AG-UI app, on hypercorn."""

import argparse
import contextlib
import signal
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import trio

from .. import Agent, ConfigError, Scheduler, open_scheduler
from .._values.checks import needs_extra
from ..asgi import Authenticate, create_app
from ..asgi._http import App, Receive, Scope, Send
from ..store import open_store
from ._hosting import drain_on_signal, reserve_stdout, run_main
from ._loading import load_agent
from ._serve_access import OriginCheck, choose_authentication, is_loopback, parse_origins
from ._serve_hypercorn import listen, open_server
from ._terminal import importing_for
from ._worker import temporal_options

if TYPE_CHECKING:
    from ..temporal import Client


def run(options: argparse.Namespace) -> int:
    with importing_for("serve"), needs_extra("asgi"):
        import hypercorn.trio  # noqa: F401
    authenticate = choose_authentication(options)
    origins = parse_origins(options.allow_origin)
    _check_temporal_flags(options)
    with reserve_stdout() as out:
        remedy = "Serve it with agentloop.asgi.create_app, whose authenticate= gives deps."
        agent = load_agent(options.target, None if options.temporal else remedy)  # or workers do
        run_main(options.runs_on, _serve, agent, authenticate, origins, options, out)
    return 0


def _check_temporal_flags(options: argparse.Namespace) -> None:
    if options.temporal and options.store is None:
        raise ConfigError(
            "Workers cannot reach a temporary store.",
            next_action="With --temporal, pass the --store that the workers have.",
        )
    if not options.temporal and (options.namespace or options.task_queue):
        raise ConfigError(
            "--namespace and --task-queue are Temporal's.", next_action="Add --temporal HOST:PORT."
        )


@contextlib.asynccontextmanager
async def _open_scheduler(options: argparse.Namespace) -> AsyncIterator["Scheduler | Client"]:
    if options.temporal:
        settings = temporal_options(options)
        from ..temporal import open_client

        async with (
            open_store(options.store) as store,
            open_client(store=store, **settings) as client,
        ):
            yield client
        return
    with contextlib.ExitStack() as stack:
        url = options.store
        if url is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="agentloop-serve-"))
            url = Path(folder, "store.db")
            with contextlib.suppress(OSError):
                print(
                    f"The store is temporary: {url}\nPass --store to keep conversations.",
                    file=sys.stderr,
                )
        async with open_store(url) as store, open_scheduler(store=store) as scheduler:
            yield scheduler


async def _serve(
    agent: Agent[Any, Any],
    authenticate: Authenticate | None,
    origins: frozenset[str],
    options: argparse.Namespace,
    out: TextIO,
) -> None:
    with (
        trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals,
        listen(options.host, options.port) as listener,
    ):
        async with _open_scheduler(options) as scheduler:
            app = create_app(
                agent,
                scheduler=scheduler,
                authenticate=authenticate,
                allow_edits=options.allow_edits,
            )
            checked = OriginCheck(_on_trio(app), origins, checks_host=is_loopback(options.host))
            async with open_server(checked, listener) as url:
                print(f"Listening on {url}", file=out, flush=True)
                # It listens on meanwhile, so that clients can still rejoin and stop turns.
                await drain_on_signal(signals, scheduler.shutdown, options.grace, _notice(options))


def _on_trio(app: App) -> App:
    """The app would await the server's calls on the loop of `--runs-on`, but ours stay on Trio."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_here() -> Any:
            return await receive()

        async def send_here(message: Any) -> None:
            await send(message)

        await app(scope, receive_here, send_here)

    return call


def _notice(options: argparse.Namespace) -> str:
    if options.temporal:
        return "The workers' turns go on."
    return f"Running turns get {options.grace:g} s; signal again to stop them now."
