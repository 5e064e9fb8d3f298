"""`agentloop serve`: an agent behind the AG-UI app, on hypercorn."""

import argparse
import contextlib
import errno
import functools
import hmac
import logging
import os
import signal
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import trio

from .. import Agent, ConfigError, Scheduler, open_scheduler
from .._values.extras import needs_extra
from .._values.groups import bare_errors
from ..asgi import Caller, create_app
from ..asgi._app import _EVERYONE
from ..store import open_store
from ._draining import drain_on_signal, say
from ._hosting import reserve_stdout
from ._loading import load_agent
from ._serve_guard import Guard, is_loopback, parse_origins
from ._serve_hangup import hang_up
from ._temporal import temporal_options

if TYPE_CHECKING:
    from ..temporal import Client

_TOKEN_VARIABLE = "AGENTLOOP_TOKEN"
# How long streams get to deliver their last events, once every turn has ended.
_FLUSH_SECONDS = 5
_STALLED_CLIENT_SECONDS = 20


def run(options: argparse.Namespace) -> int:
    _require_hypercorn()
    token = _read_token(options)
    origins = parse_origins(options.allow_origin)
    _check_temporal_flags(options)
    with reserve_stdout() as out:
        load = load_agent if options.temporal else _load_without_deps
        trio.run(_serve, load(options.agent), token, origins, options, out)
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


def _load_without_deps(target: str) -> Agent[Any, Any]:
    agent = load_agent(target)
    if agent._needs_deps:
        raise ConfigError(
            f"{target} needs deps of type {agent.deps_type.__name__}, and serve has none.",
            next_action="Serve it with agentloop.asgi.create_app, whose authenticate= gives deps.",
        )
    return agent


def _require_hypercorn() -> None:
    try:
        with needs_extra("asgi"):
            import hypercorn.trio  # noqa: F401
    except ImportError as error:
        raise ConfigError("serve cannot import hypercorn.", next_action=str(error)) from None


def _read_token(options: argparse.Namespace) -> bytes | None:
    if token := os.environ.get(options.token_env or _TOKEN_VARIABLE, "").strip():
        return os.fsencode(token)
    if options.token_env is not None:
        # Not quoted: it may be the token itself, passed by mistake.
        raise ConfigError(
            "The variable that --token-env names is not set, or is empty.",
            next_action="Export the token, and give --token-env the variable's name.",
        )
    if not is_loopback(options.host):
        raise ConfigError(
            f"--host {options.host!r} would let other machines in, and there is no token.",
            next_action=f"Export a long random token in {_TOKEN_VARIABLE}, or leave out --host.",
        )
    return None


def _check_bearer(token: bytes) -> Callable[[Any], Awaitable[Caller | None]]:
    async def authenticate(request: Any) -> Caller | None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode("latin-1", "replace"), token)
        return _EVERYONE if matches and scheme.lower() == "bearer" else None

    return authenticate


def _listen(host: str, port: int) -> socket.socket:
    host = "127.0.0.1" if host.lower() == "localhost" else host.strip("[]")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"Port {port} on {host} is in use.",
                next_action="Choose another --port, or --port 0 for any free one.",
            ) from None
        raise ConfigError(
            f"Cannot listen on {host}, port {port}: {error.strerror}.",
            next_action="Set --host to an address of this machine, and --port to one above 1023.",
        ) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # hypercorn shields its writes, so a client that stops reading would keep its connection.
        timeout = _STALLED_CLIENT_SECONDS * 1000
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout)
    return listener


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
            say(f"The store is temporary: {url}\nPass --store to keep conversations.")
        async with open_store(url) as store, open_scheduler(store=store) as scheduler:
            yield scheduler


async def _serve(
    agent: Agent[Any, Any],
    token: bytes | None,
    origins: frozenset[str],
    options: argparse.Namespace,
    out: TextIO,
) -> None:
    from hypercorn.config import Config
    from hypercorn.trio import serve

    with (
        trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals,
        _listen(options.host, options.port) as listener,
    ):
        async with _open_scheduler(options) as scheduler:
            authenticate = None if token is None else _check_bearer(token)
            app = create_app(agent, scheduler=scheduler, authenticate=authenticate)
            guard = Guard(app=app, origins=origins, checks_host=is_loopback(options.host))
            port = listener.getsockname()[1]
            config = Config()
            config.bind = [f"fd://{listener.detach()}"]
            config.errorlog = logging.getLogger("hypercorn.error")
            config.graceful_timeout = _FLUSH_SECONDS
            drained = trio.Event()

            async def host(task_status: trio.TaskStatus[list[str]]) -> None:
                await start(guard, config, task_status=task_status)
                nursery.cancel_scope.cancel()

            start: Any = functools.partial(serve, shutdown_trigger=drained.wait, mode="asgi")
            with bare_errors():
                async with trio.open_nursery() as nursery:
                    urls = await nursery.start(host)
                    print(f"Listening on {urls[0]}", file=out, flush=True)
                    # It listens on meanwhile, so that clients can still rejoin and stop turns.
                    await drain_on_signal(signals, scheduler, options.grace, _notice(options))
                    drained.set()
                    await trio.sleep(_FLUSH_SECONDS)
                    hang_up(port)


def _notice(options: argparse.Namespace) -> str:
    if options.temporal:
        return "The workers' turns go on."
    return f"Running turns get {options.grace:g} s; signal again to stop them now."
