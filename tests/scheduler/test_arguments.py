"""What a scheduler refuses before any turn starts."""

import pytest

from agentloop import ConfigError, open_scheduler
from tests.store.conformance import ECHO, run, serving
from tests.support import agent_calling, statuses


async def test_a_url_is_not_a_store():
    """The error says how to open one."""
    with pytest.raises(ConfigError, match="open_store"):
        async with open_scheduler(store="chat.db"):
            pass


async def test_a_conversation_needs_a_store():
    """Or its history would be lost without a word."""
    async with open_scheduler() as scheduler:
        with pytest.raises(ConfigError, match="conversation_id= needs a store"):
            await scheduler.start_turn(ECHO, "go", conversation_id="c")
        assert scheduler.statistics().running == 0


async def test_a_turn_inside_a_tool_cannot_have_a_conversation(tmp_path):
    """It is recorded with its parent, which goes on."""

    async def delegate():
        with pytest.raises(ConfigError, match="recorded with its parent"):
            async with scheduler.open_turn(ECHO, "go", conversation_id="c"):
                pass

    async with serving(tmp_path / "db") as scheduler:
        assert statuses(await run(scheduler, agent_calling(delegate))) == ["ok"]
