"""A stop after the step, asked for by another process."""

import trio

from agentloop import CustomEvent, ToolContext, tool
from agentloop.store import open_store
from tests.store.conformance import serving
from tests.store.test_recovery import SQLiteFiles
from tests.support import agent_calling, read_until, statuses


def agent_that_finishes_once_asked_to_stop():
    async def work(ctx: ToolContext):
        await ctx.emit("began")
        while ctx.stop_reason is None:  # noqa: ASYNC110
            await trio.sleep(0.01)
        await trio.sleep(0.01)  # a plain stop would cancel this

    return agent_calling(tool(work, idempotent=True))


async def test_the_step_finishes_here_and_after_a_crash(tmp_path):
    """The request is in the store, so the next owner also finishes the step, and then stops."""
    url, agent = tmp_path / "chat.db", agent_that_finishes_once_asked_to_stop()
    with trio.fail_after(20):
        async with serving(url, lease=2) as scheduler, open_store(url) as other:
            handle = await scheduler.start_turn(agent, "go")
            async with other.follow(handle.id) as events:
                await read_until(events, CustomEvent)
            copy = SQLiteFiles().crash(url)
            assert await other.request_stop(handle.id, "enough", after_step=True)
            results = [await handle.wait()]
        async with serving(copy) as scheduler, open_store(copy) as other:
            await scheduler.resume_turn(agent, handle.id)
            assert await other.request_stop(handle.id, "enough", after_step=True)
            second_copy = SQLiteFiles().crash(copy)
        async with serving(second_copy) as scheduler:
            results.append(await (await scheduler.resume_turn(agent, handle.id)).wait())
    for result in results:
        assert (result.status, result.stop_reason) == ("stopped", "enough")
        assert statuses(result) == ["ok"]
