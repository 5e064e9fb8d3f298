"""The stores in `fixtures` hold the same three conversations. Never regenerate them: add more."""

from pathlib import Path

from agentloop import Agent, Approve, tool
from agentloop.testing import ScriptedModel
from tests.store.conformance import followed, run, serving, stored
from tests.support import statuses
from tests.turn.test_dumps import MESSAGES

FIXTURES = Path(__file__).parent / "fixtures"


async def check_released_store(url):
    agent = Agent(
        ScriptedModel(lambda request: "done"),
        tools=[tool(lambda: "paid", name="pay", needs_approval=True)],
    )
    async with serving(url) as scheduler:
        store = scheduler.store
        assert (await stored(store, "rich"))[:4] == MESSAGES
        assert [event.seq for event in await followed(store, "finished")] == [1, 2, 3, 4, 5, 6]
        [call] = (await store.latest_turn("paused")).outcome.pending
        approved = await run(
            scheduler, agent, None, conversation_id="paused", answers={call.id: Approve()}
        )
        assert statuses(approved) == ["ok"]
        [record] = await store.interrupted_turns()
        resumed = await (await scheduler.resume_turn(agent, record.id)).wait()
        assert (record.metadata, statuses(resumed), resumed.output) == (
            {"tenant": "t"},
            ["interrupted"],
            "done",
        )
