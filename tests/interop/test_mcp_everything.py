"""The protocol's reference server, in TypeScript. Only tools that stay local are called."""

import json

from agentloop import CustomEvent, ImagePart
from agentloop.mcp import open_mcp
from tests.mcp.support import call, calling
from tests.support import of_type, read_all, read_until, statuses

SLOW = "trigger-long-running-operation"


async def test_the_reference_server(node, node_modules):
    """Each kind of content, progress, the cap and a stop work on one session."""
    command = [node, node_modules / "@modelcontextprotocol/server-everything/dist/index.js"]
    async with open_mcp(command=command, max_message_bytes=100_000) as tools:
        assert ImagePart in map(type, (await call(tools, "get-tiny-image")).content)
        (weather,) = (await call(tools, "get-structured-content", location="Chicago")).content
        assert "temperature" in json.loads(weather.text)
        assert "resource_link" in (await call(tools, "get-resource-links")).content[-1].text
        assert "[Resource " in (await call(tools, "get-resource-reference")).content[1].text
        assert (await call(tools, "get-sum", a="one")).status == "error"
        refused = await call(tools, "echo", message="x" * 200_000)
        assert "max_message_bytes" in refused.content[0].text

        async with calling(tools, SLOW, duration=0.3, steps=3).open_turn("go") as turn:
            reports = of_type(await read_all(turn), CustomEvent)
        assert [report.value["progress"] for report in reports] == [1, 2, 3]
        async with calling(tools, SLOW, duration=60, steps=600).open_turn("go") as turn:
            await read_until(turn, CustomEvent)
        assert statuses(turn.result) == ["interrupted"]
        assert (await call(tools, "echo", message="héllo")).content[0].text == "Echo: héllo"
