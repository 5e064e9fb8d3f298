"""Leaving stored turns for another process, as a Temporal worker does when it closes."""

import pytest
import trio

from agentloop import (
    CustomEvent,
    StoreError,
    TextDelta,
    ToolContext,
    TurnFinished,
    UserMessage,
    tool,
)
from agentloop._scheduler.scheduler import hand_over
from agentloop.testing import check_history
from tests.store.conformance import ECHO, HANGING, followed, serving, stored
from tests.support import agent_calling, of_type, read_until, statuses


async def start_and_reach(scheduler, agent, cls):
    handle = await scheduler.start_turn(agent, "go", turn_id="t", conversation_id="c")
    async with scheduler.follow("t") as events:
        await read_until(events, cls)
    return handle


async def test_a_reply_cut_by_a_handover_is_asked_for_afresh(tmp_path):
    """Its text is not kept, and followers see the turn end only once."""
    async with serving(tmp_path / "db") as old, serving(tmp_path / "db") as new:
        handle = await start_and_reach(old, HANGING, TextDelta)
        await hand_over(old)
        assert (await handle.wait()).stop_reason == "handover"
        result = await (await new.resume_turn(ECHO, "t")).wait()
        assert (result.status, result.text, len(result.messages)) == ("completed", "heard 1", 2)
        assert await stored(new.store, "c") == result.messages
        events = await followed(new.store, "t")
    assert [each.status for each in of_type(events, TurnFinished)] == ["completed"]


async def test_a_handover_reaps_the_running_call_and_leaves_the_next_to_run(tmp_path):
    """The begun call is not repeated, and the one behind it is not written off."""
    seen = []

    async def first(ctx: ToolContext):
        try:
            await ctx.emit("began")
            await trio.sleep_forever()
        finally:
            seen.append(ctx.stop_reason)

    async def second():
        seen.append("second")

    agent = agent_calling(first, tool(second, sequential=True))
    async with serving(tmp_path / "db") as old, serving(tmp_path / "db") as new:
        await start_and_reach(old, agent, CustomEvent)
        await hand_over(old)
        assert seen == ["handover"]
        result = await (await new.resume_turn(agent, "t")).wait()
    assert seen == ["handover", "second"]
    assert (result.status, statuses(result)) == ("completed", ["interrupted", "ok"])
    check_history(result.messages)


async def test_a_turn_that_waits_for_a_slot_is_handed_over_too(tmp_path):
    """It is neither refused nor ended, so its prompt is answered elsewhere."""
    async with serving(tmp_path / "db", max_turns=1) as old, serving(tmp_path / "db") as new:
        await old.start_turn(HANGING, "block")
        await old.start_turn(HANGING, "go", turn_id="t")
        await hand_over(old)
        result = await (await new.resume_turn(ECHO, "t")).wait()
    assert (result.messages[0], result.text) == (UserMessage("go"), "heard 1")


async def test_a_turn_that_was_asked_to_stop_is_not_handed_over(tmp_path):
    """It ends for good, with the caller's reason and its partial text."""
    async with serving(tmp_path / "db") as old, serving(tmp_path / "db") as new:
        handle = await start_and_reach(old, HANGING, TextDelta)
        handle.stop("enough", after_step=True)
        await hand_over(old)
        assert (await followed(new.store, "t"))[-1].stop_reason == "enough"
        assert (await stored(new.store, "c"))[-1].text == "so far"
        with pytest.raises(StoreError, match="ended"):
            await new.resume_turn(ECHO, "t")
