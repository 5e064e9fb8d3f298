"""A long MCP session. Prints its figures."""

import pytest

from agentloop.mcp import open_mcp
from tests.mcp.support import SSE, growth_over, serving


@pytest.mark.parametrize("kind", ["stdio", SSE])
async def test_two_thousand_large_results_leave_memory_flat(kind):
    """200 MB pass through one session, and less than 1 MB stays."""
    with serving(kind) as server:
        async with open_mcp(**server) as tools:
            growth = await growth_over(tools, 2000)
    print(f"\n{kind}: {growth:,} bytes kept after 2,000 calls")
    assert growth < 1_000_000
