"""The tools that a client declares, and runs itself."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from .._tools.definition import untrusted_client_tool
from .._turn.agent import Agent, team_of
from .._values.errors import ConfigError
from ._http import Refusal
from ._input import ClientTool
from ._notes import notes_of

if TYPE_CHECKING:
    from ..store import TurnRecord

# Reading a schema holds up the event loop, for some microseconds a value.
_MAX_SCHEMA_VALUES = 5000
# In these, mending makes a schema even of a bare "int".
_HOLDERS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
_HOLDERS |= {"dependencies", "dependentRequired", "allOf", "anyOf", "oneOf", "items", "prefixItems"}


def tools_of(record: "TurnRecord") -> list[ClientTool]:
    return msgspec.convert(notes_of(record)["tools"], list[ClientTool])


def _count_values(schemas: list[Any]) -> float:
    count = 0.0
    values = [(each, False, False) for each in schemas]
    while values and count <= _MAX_SCHEMA_VALUES:
        value, is_schema, holds = values.pop()
        # Other text is quick to read.
        count += 1 if is_schema or isinstance(value, dict | list | bool) else 0.02
        if isinstance(value, dict):
            values += [(each, holds, key in _HOLDERS) for key, each in value.items()]
        elif isinstance(value, list):
            values += [(each, holds, False) for each in value]
    return count


def with_client_tools(agent: Agent[Any, Any], tools: Sequence[ClientTool]) -> Agent[Any, Any]:
    if not tools:
        return agent
    if _count_values([each.parameters for each in tools]) > _MAX_SCHEMA_VALUES:
        raise Refusal(
            400,
            "invalid_tool",
            f"The schemas of the client's tools hold over {_MAX_SCHEMA_VALUES:,} parts.",
            "Send fewer tools, or simpler schemas.",
        )
    made = {}
    # With those that the library adds, and those of each agent that a handoff can reach.
    taken = {name for plan in team_of(agent).plans for name in plan.current().tools}
    for each in tools:
        is_taken = each.name in made or each.name in taken
        problem = "has the name of another tool" if is_taken else ""
        try:
            made[each.name] = untrusted_client_tool(
                each.name, description=each.description or "", schema=each.parameters or None
            )
        except ConfigError as error:
            problem = f"has an invalid name or schema ({error.message[:400].removesuffix('.')})"
        if problem:
            raise Refusal(
                400,
                "invalid_tool",
                f"The client's tool {each.name[:100]!r} {problem}.",
                "Give it a name of its own (up to 64 letters, digits, _ or -), and an "
                "object's JSON Schema as parameters.",
            )
    return agent.replace(tools=[*agent.tools, *made.values()])
