"""How often `search_tools` finds the right one among real MCP servers' tools. None is called."""

import re
from contextlib import AsyncExitStack
from pathlib import Path

from agentloop.mcp import open_mcp
from tests.mcp.support import call

# Each program, and the prefix for its tools if their names have none.
SERVERS = [
    (["mcp-server-filesystem", "."], "files_"),
    (["mcp-server-github"], "github_"),
    (["mcp-server-gitlab"], "gitlab_"),
    (["mcp-server-google-maps"], ""),
    (["mcp-server-memory"], "memory_"),
    (["mcp-server-slack"], ""),
    (["notion-mcp-server"], "notion_"),
    (["playwright-mcp"], ""),
]
# Some do not start without a key, though listing their tools needs none.
KEYS = ["GITLAB_PERSONAL_ACCESS_TOKEN", "GOOGLE_MAPS_API_KEY", "SLACK_BOT_TOKEN", "SLACK_TEAM_ID"]


def read_queries():
    lines = Path(__file__).with_name("tool_queries.txt").read_text(encoding="utf-8").splitlines()
    pairs = (line.split(" | ") for line in lines if not line.startswith("#"))
    return [(query, set(names.split())) for query, names in pairs]


async def test_the_right_tool_is_usually_found(node_modules, tmp_path):
    """Run with -s for the figures and the misses."""
    async with AsyncExitStack() as stack:
        tools = []
        for (program, *arguments), prefix in SERVERS:
            tools += await stack.enter_async_context(
                open_mcp(
                    command=[node_modules / ".bin" / program, *arguments],
                    env=dict.fromkeys(KEYS, "unused"),
                    cwd=tmp_path,
                    prefix=prefix,
                    deferred=True,
                )
            )
    queries = read_queries()
    for half, entries in [("tuning", queries[0::2]), ("held out", queries[1::2])]:
        first, misses = 0, []
        for query, wanted in entries:
            assert wanted <= {each.name for each in tools}
            result = await call(tools, "search_tools", query=query)
            found = re.findall(r"^- ([\w-]+):", result.text, re.MULTILINE)
            first += bool(wanted.intersection(found[:1]))
            if wanted.isdisjoint(found):
                misses.append(query)
        hits = len(entries) - len(misses)
        print(f"{half}, {len(tools)} tools: {hits} of {len(entries)}, {first} first; not {misses}")
        assert hits / len(entries) >= 0.75
