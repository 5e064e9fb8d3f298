"""What followers that have stopped reading cost the server."""

import tracemalloc

import trio

from agentloop import Agent, open_scheduler
from agentloop.asgi import create_app
from agentloop.store import open_store
from agentloop.testing import ScriptedModel


async def test_followers_share_a_large_event(tmp_path):
    """Forty that stall on one event of a megabyte never hold a copy each."""
    agent, stalled = Agent(ScriptedModel(["word " * 200_000])), trio.Semaphore(0)
    scope = {"type": "http", "method": "GET", "path": "/threads/t/events", "headers": []}

    async def send(message):
        if b"word" in message.get("body", b""):
            stalled.release()
            await trio.sleep_forever()

    async with open_store(tmp_path / "db") as store, open_scheduler(store=store) as scheduler:
        await (await scheduler.start_turn(agent, "Hi", conversation_id="anonymous/t")).wait()
        app = create_app(agent, scheduler=scheduler)
        tracemalloc.start()
        try:
            async with trio.open_nursery() as nursery:
                for _ in range(40):
                    nursery.start_soon(app, scope, trio.sleep_forever, send)
                for _ in range(40):
                    await stalled.acquire()
                nursery.cancel_scope.cancel()
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < 25 * 2**20
