"""What `search_tools` matches, and what deferring saves."""

import json
import re
from typing import Literal

import pytest

from agentloop import Agent, tool
from agentloop.testing import Call, ScriptedModel
from tests.support import tool_results


async def route(mode: Literal["walking", "driving"], avoid_tolls: bool) -> None:
    """Give directions to a place.

    Args:
        mode: The means of transport.
    """


def described(name, description, **options):
    return tool(lambda **_: None, name=name, description=description, deferred=True, **options)


TOOLS = [
    tool(route, deferred=True),
    described("open_ticket", "File an issue on GitHub.", schema={"type": "object"}),
    described("getHTTPStatus", "", schema={"type": "object", "properties": {"url": True}}),
]


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("github", ["open_ticket"]),
        ("GitHub issues", ["open_ticket"]),
        ("status", ["getHTTPStatus"]),
        ("walk", ["route"]),
        ("toll", ["route"]),
        ("transport", ["route"]),
        ("book a flight to the moon", []),
        ('"NOT (about:* -', []),
        ("", []),
    ],
)
async def test_what_matches(query, names):
    """Names, descriptions and parameters do, in any case. Filler words and syntax do not."""
    model = ScriptedModel(Call("search_tools", {"query": query}), "done")
    (result,) = tool_results(await Agent(model, tools=TOOLS).run("go"))
    assert result.status == "ok"
    assert re.findall(r"^- (\w+):", result.text, re.MULTILINE) == names
    assert {each.name for each in model.requests[1].tools} == {"search_tools", *names}


async def test_deferring_500_tools_leaves_under_a_tenth():
    """Even after a search that fills its list, and with that list in the history."""
    plain = tool(route)

    async def sizes(deferred, *replies):
        tools = [tool(plain, name=f"route_{n}", deferred=deferred) for n in range(500)]
        model = ScriptedModel(*replies)
        await Agent(model, tools=tools).run("go")
        request = model.requests[-1]
        specs = [[each.name, each.description, each.schema] for each in request.tools]
        return len(specs), len(json.dumps(specs, default=dict) + repr(request.messages))

    all_tools, whole = await sizes(False, "done")
    few_tools, small = await sizes(True, Call("search_tools", {"query": "directions"}), "done")
    assert (all_tools, few_tools) == (500, 9)
    assert small < whole / 10
