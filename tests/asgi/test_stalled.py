"""What followers that have stopped reading cost the server."""

import tracemalloc

import pytest
import trio

from agentloop import Agent, open_scheduler, tool
from agentloop.asgi import create_app
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel
from tests.asgi import test_ai_sdk as sdk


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


@pytest.mark.parametrize("is_replayed", [False, True])
async def test_use_chat_followers_share_the_text(tmp_path, is_replayed):
    """Twenty that stall at the end of a megabyte, streamed or replayed, hold it once."""
    text, stalled = [*["word " * 10_000] * 20, "END"], trio.Semaphore(0)
    scope = {"type": "http", "method": "GET", "path": "/threads/t/events", "headers": []}

    @tool(needs_approval=True)
    async def refund() -> None: ...

    async def send(message):
        if b"END" in message.get("body", b""):
            stalled.release()
            await trio.sleep_forever()

    agent = Agent(ScriptedModel([*text, Call("refund", {}, id="r")], "Done."), tools=[refund])
    async with sdk.served(agent, tmp_path) as client, open_scheduler(store=client.store) as other:
        start, *_ = await sdk.post(client, sdk.chat(sdk.user()))
        if is_replayed:
            await sdk.post(client, sdk.approving(start["messageId"]))
        app = create_app(agent, scheduler=other, protocol="ai-sdk")
        tracemalloc.start()
        try:
            async with trio.open_nursery() as nursery:
                for _ in range(20):
                    nursery.start_soon(app, scope, trio.sleep_forever, send)
                for _ in range(20):
                    await stalled.acquire()
                held, _ = tracemalloc.get_traced_memory()
                nursery.cancel_scope.cancel()
        finally:
            tracemalloc.stop()
    assert held < 15 * 2**20
