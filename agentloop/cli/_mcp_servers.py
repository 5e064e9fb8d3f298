"""Starting the servers of an `mcpServers` file, and naming their tools."""

import argparse
import collections
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from .._tools.definition import tool
from .._tools.tools import Tool
from .._turn.agent import Agent, team_of
from .._values.errors import AgentloopError, ConfigError
from .._values.groups import bare_errors
from ._mcp_config import ServerEntry, read_mcp_config
from ._terminal import DIM, importing_for, note

if TYPE_CHECKING:
    from ..mcp import McpServer

_MAX_NAME = 64
_T = TypeVar("_T")


def choose_servers(options: argparse.Namespace, *, can_ask: bool = False) -> list[ServerEntry]:
    return _usable(
        [
            entry
            for path in options.mcp_config
            for entry in read_mcp_config(path, options.encoding, can_ask=can_ask)
        ]
    )


def _usable(outcomes: Sequence[_T | ConfigError]) -> list[_T]:
    """A file is shared with other apps, so a server that fails is skipped, unless all do."""
    usable = [each for each in outcomes if not isinstance(each, ConfigError)]
    for each in outcomes:
        if isinstance(each, ConfigError):
            if not usable and each is outcomes[-1]:
                raise each
            for line in f"Skipped {each.message} {each.next_action}".splitlines():
                note(line)
    return usable


async def with_servers(
    agent: Agent[Any, Any],
    entries: Sequence[ServerEntry],
    work: Callable[[Agent[Any, Any]], Awaitable[int]],
    skipped: list[ConfigError] | None = None,
) -> int:
    """Start all side by side, then `work`. With `skipped`, failures go there, and all may fail."""
    if not entries:
        return await work(agent)
    with importing_for("--mcp-config"):
        from ..mcp import open_mcp
    outcomes: dict[int, tuple[McpServer, ServerEntry] | ConfigError] = {}
    settled = trio.Event()

    def settle(index: int, outcome: "tuple[McpServer, ServerEntry] | ConfigError") -> None:
        outcomes[index] = outcome
        if len(outcomes) == len(entries):
            settled.set()

    async def hold(index: int, entry: ServerEntry) -> None:
        try:
            async with open_mcp(**entry.options) as server:
                settle(index, (server, entry))
                await trio.sleep_forever()
        except AgentloopError as error:
            settle(index, _in_the_files_terms(error, entry))

    with bare_errors():
        async with trio.open_nursery() as nursery:
            for index, entry in enumerate(entries):
                nursery.start_soon(hold, index, entry)
            await settled.wait()
            found = [outcomes[index] for index in range(len(entries))]
            if skipped is not None:
                skipped += [each for each in found if isinstance(each, ConfigError)]
                found = [each for each in found if not isinstance(each, ConfigError)]
            servers = _usable(found)
            uses = collections.Counter(team_of(agent).root.tools.keys())
            uses.update(each.name for server, _ in servers for each in server.tools)
            toolsets = [_NamedApart(server, entry, uses) for server, entry in servers]
            exit_code = await work(agent.replace(tools=[*agent.tools, *toolsets]))
            nursery.cancel_scope.cancel()
    return exit_code


def _in_the_files_terms(error: AgentloopError, entry: ServerEntry) -> ConfigError:
    entry.secrets.scrub(error)
    # The file has no key for the time that a start may take.
    remedy = "Check its entry." if error.code == "mcp_start_timeout" else error.next_action
    return ConfigError(f"{entry.label}: {error.message}", code=error.code, next_action=remedy)


class _NamedApart:
    """A server as a toolset, in which a name that is used twice gets the server's in front.

    A tool keeps the name that it was first given. `uses` counts the names of all the agent's tools.
    """

    def __init__(
        self, server: "McpServer", entry: ServerEntry, uses: collections.Counter[str]
    ) -> None:
        self._server, self._entry, self._uses = server, entry, uses
        self._names = {each.name: self._choose_name(each.name) for each in server.tools}
        self._listed: list[Tool] = []
        self._renamed: list[Tool] = []

    @property
    def instructions(self) -> str | None:
        return self._server.instructions

    @property
    def tools(self) -> list[Tool]:
        if (listed := list(self._server.tools)) != self._listed:
            for each in listed:
                if each.name not in self._names:
                    self._uses[each.name] += 1
                    self._names[each.name] = self._choose_name(each.name)
            self._listed = listed
            self._renamed = [tool(each, name=self._names[each.name]) for each in listed]
        return self._renamed

    def _choose_name(self, own: str) -> str:
        if self._uses[own] == 1:
            return own
        prefix = re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])", "_", self._entry.name)[:24]
        name = stem = f"{prefix}_{own}"[:_MAX_NAME]
        number = 1
        while name in self._uses:
            number += 1
            name = f"{stem[: _MAX_NAME - 6]}_{number}"
        self._uses[name] = 1
        note(f"{self._entry.label}: {own} is offered as {name}.", DIM)
        return name
