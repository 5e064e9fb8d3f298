"""`agentloop acp`: an agent for editors, over the Agent Client Protocol on stdio."""

import argparse
import contextlib
import functools
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import trio

from .. import Agent, ConfigError, open_scheduler
from .._hosts.crossings import resolve
from .._values.checks import needs_extra
from ..store import open_store
from ._hosting import reserve_stdout, run_main, until_signal
from ._loading import choose_agent, choose_model, find_agent_function
from ._mcp_servers import choose_servers
from ._terminal import importing_for

with importing_for("acp"), needs_extra("acp"):
    import platformdirs

    from ._acp_sessions import LEASE_SECONDS, OpenAgent, Server
    from ._acp_stdio import Peer, take_stdio


def run(options: argparse.Namespace) -> int:
    peer = Peer(*take_stdio())  # first, as the agent's module may print
    with reserve_stdout():
        open_agent = _choose_opener(options)
        entries = choose_servers(options, can_ask=True)
        url = _default_store() if options.store is None else options.store

        async def serve() -> int:
            async with (
                open_store(url, lease=LEASE_SECONDS) as store,
                open_scheduler(store=store) as scheduler,
                trio.open_nursery() as sessions,
            ):
                server = Server(peer, scheduler, options.target, open_agent, entries, sessions)
                await peer.serve(server.handle, server.cancel_all)
                await server.close_all()
            return 0

        return run_main(options.runs_on, until_signal, serve)


def _choose_opener(options: argparse.Namespace) -> OpenAgent:
    choose = functools.partial(choose_agent, options.target, options)
    if not (make := options.target and find_agent_function(options.target)):
        agent = choose()
        return lambda folder: contextlib.nullcontext(agent)
    choose_model(options)  # so that a wrong flag is refused at the start

    @contextlib.asynccontextmanager
    async def open_agent(folder: Path) -> AsyncIterator[Agent[Any, Any]]:
        made = await resolve(make(folder))
        is_block = isinstance(made, contextlib.AbstractAsyncContextManager)
        async with made if is_block else contextlib.nullcontext(made) as agent:
            if not isinstance(agent, Agent):
                problem = f"{options.target} gave a {type(agent).__name__}."
                raise ConfigError(problem, next_action="Have it give an Agent.")
            yield choose(agent)

    return open_agent


def _default_store() -> Path:
    folder = platformdirs.user_data_path("agentloop", appauthor=False)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        problem = f"The folder for conversations cannot be made: {error}."
        raise ConfigError(problem, next_action="Pass --store FILE.") from None
    return folder / "acp.db"
