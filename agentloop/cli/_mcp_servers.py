"""Starting the servers of an `mcpServers` file, and naming their tools."""

import collections
import contextlib
import re
from collections.abc import AsyncIterator, Sequence

import trio

from .._tools.definition import tool
from .._tools.tools import Tool
from .._values.errors import AgentloopError, ConfigError
from .._values.groups import bare_errors
from ..models._secrets import scrub
from ._extras import importing_for
from ._mcp_config import ServerEntry
from ._narration import DIM, note

_MAX_NAME = 64


@contextlib.asynccontextmanager
async def open_servers(
    entries: Sequence[ServerEntry], own_tools: Sequence[Tool]
) -> AsyncIterator[list[Tool]]:
    """Start all side by side. If one fails, the rest are ended and its error is raised."""
    if not entries:
        yield []
        return
    with importing_for("--mcp-config"):
        from ..mcp import open_mcp
    listings: dict[int, Sequence[Tool]] = {}
    failures: list[AgentloopError] = []
    settled = trio.Event()

    async def hold(index: int, entry: ServerEntry) -> None:
        try:
            async with open_mcp(**entry.options) as listings[index]:
                if len(listings) == len(entries):
                    settled.set()
                await trio.sleep_forever()
        except AgentloopError as error:
            failures.append(_in_the_files_terms(error, entry))
            settled.set()

    with bare_errors():
        async with trio.open_nursery() as nursery:
            for index, entry in enumerate(entries):
                nursery.start_soon(hold, index, entry)
            await settled.wait()
            if failures:
                raise failures[0]
            listed = [(entry, each) for at, entry in enumerate(entries) for each in listings[at]]
            yield _name_apart(listed, own_tools)
            nursery.cancel_scope.cancel()


def _in_the_files_terms(error: AgentloopError, entry: ServerEntry) -> AgentloopError:
    scrub(error, entry.secrets)
    remedy = re.sub(r" If it is only slow.*", "", error.next_action)
    remedy = re.sub(r"\b(command|env|cwd|url|headers)=", r'"\1"', remedy)
    return ConfigError(
        f"{entry.label}: {error.message}",
        code=error.code,
        next_action=f'{remedy} To go on without it, add "disabled": true.',
    )


def _name_apart(listed: list[tuple[ServerEntry, Tool]], own_tools: Sequence[Tool]) -> list[Tool]:
    """A name that is used twice gets its server's in front. The agent's own tools keep theirs."""
    uses = collections.Counter(each.name for each in [*own_tools, *(each for _, each in listed)])
    taken = set(uses)
    tools = []
    for entry, each in listed:
        if uses[each.name] > 1:
            prefix = re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])", "_", entry.name)[:24]
            name = stem = f"{prefix}_{each.name}"[:_MAX_NAME]
            number = 1
            while name in taken:
                number += 1
                name = f"{stem[: _MAX_NAME - 6]}_{number}"
            taken.add(name)
            note(f"{entry.label}: {each.name} is offered as {name}.", DIM)
            each = tool(each, name=name)
        tools.append(each)
    return tools
