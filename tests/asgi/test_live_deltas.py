"""Deltas reach a client before the store has them, and a crash in between must do no harm.

As a script, it serves one turn, prints its stream, and is killed in mid-reply.
"""

import json
import os
import signal
import sqlite3
import sys
import threading

import httpx
import pytest
import trio

from agentloop import Agent, ReasoningPart, TextDelta, TurnFinished, open_scheduler
from agentloop.asgi import create_app
from agentloop.store import open_store
from agentloop.testing import ScriptedModel, Wait
from tests.asgi.support import frames_of, history, of_type, say, serving

LEASE = 0.3
LOST = [f"lost{number} " for number in range(20)]
RECOVERED = Agent(ScriptedModel(lambda _: [f"new{number} " for number in range(40)]))
WHOLE = "".join(f"new{number} " for number in range(40))


async def post_to(app, on_data):
    requests = [{"type": "http.request", "body": json.dumps(say()).encode()}]

    async def receive():
        return requests.pop() if requests else await trio.sleep_forever()

    async def send(message):
        await on_data(message.get("body", b""))

    headers = [(b"content-type", b"application/json")]
    await app({"type": "http", "method": "POST", "path": "/", "headers": headers}, receive, send)


def events_in(data):
    return frames_of(httpx.Response(200, content=data))


def shown(frames):
    """The text that a client is left with."""
    texts = {}
    for _, event in frames:
        if event["type"] == "TEXT_MESSAGE_CONTENT":
            texts[event["messageId"]] = texts.get(event["messageId"], "") + event["delta"]
        elif event.get("name") == "agentloop.retrying":
            texts = {id: x for id, x in texts.items() if id not in event["value"]["messageIds"]}
    return "".join(texts.values())


async def serve_until_killed(path):
    async def on_data(data):
        os.write(1, data)
        if b"kept" in data:
            sqlite.execute("BEGIN IMMEDIATE")  # so that nothing more is stored
        if b"lost19" in data:
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGKILL]).start()

    sqlite = sqlite3.connect(path)
    agent = Agent(ScriptedModel(["kept ", Wait(0.5), *LOST, ReasoningPart("Hm"), Wait(60)]))
    async with open_store(path, lease=LEASE) as store, open_scheduler(store=store) as scheduler:
        await post_to(create_app(agent, scheduler=scheduler), on_data)


@pytest.mark.parametrize("is_stopped", [False, True])
async def test_a_client_that_is_ahead_of_the_store_rejoins_after_a_crash(tmp_path, is_stopped):
    command = [sys.executable, "-m", "tests.asgi.test_live_deltas", tmp_path / "chat.db"]
    crashed = await trio.run_process(command, capture_stdout=True, check=False)
    assert crashed.returncode == -signal.SIGKILL
    before = events_in(crashed.stdout)
    assert shown(before) == "kept " + "".join(LOST)
    assert b"REASONING" not in crashed.stdout  # which no recovery would know to void
    await trio.sleep(LEASE)
    async with serving(RECOVERED, tmp_path) as client:
        turn = await client.store.latest_turn("anonymous/t")
        assert (await client.store.read_events(turn.id))[-1].event.text == "kept "
        if is_stopped:
            await client.post("/threads/t/stop")
        rejoin = {"Last-Event-ID": before[-1][0]}
        after = frames_of(await client.get("/threads/t/events", headers=rejoin))
        assert after[-1][1]["outcome"]["type"] == ("cancelled" if is_stopped else "success")
        assert not {id for id, _ in before} & {id for id, _ in after if id}
        # The same once the journal has grown past all that the client saw.
        assert frames_of(await client.get("/threads/t/events", headers=rejoin)) == after
        if not is_stopped:
            assert shown(before + after) == WHOLE
            assert (await history(client))["messages"][-1]["content"] == WHOLE


async def test_an_open_stream_goes_back_when_another_process_takes_its_turn(tmp_path):
    path, received = tmp_path / "chat.db", bytearray()
    agent = Agent(ScriptedModel(["kept ", Wait(0.5), *LOST, Wait(60)]))

    async def take_over():
        async with open_store(path) as store, open_scheduler(store=store) as scheduler:
            turn = await store.latest_turn("anonymous/t")
            await (await scheduler.resume_turn(RECOVERED, turn.id)).wait()

    async def on_data(data):
        received.extend(data)
        if b"lost19" in data:  # the loop is blocked until the other has finished
            other = threading.Timer(LEASE + 0.1, trio.run, [take_over])
            other.start()
            other.join()

    async with open_store(path, lease=LEASE) as store, open_scheduler(store=store) as scheduler:
        await post_to(create_app(agent, scheduler=scheduler), on_data)
    frames = events_in(bytes(received))
    assert shown(frames) == WHOLE
    assert of_type([event for _, event in frames], "RUN_FINISHED")


async def test_follow_gives_only_what_is_stored_while_a_client_is_ahead(tmp_path):
    agent = Agent(ScriptedModel(["kept ", Wait(0.2), *LOST, Wait(0.2), "end"]))
    has_begun, texts = trio.Event(), []

    async def on_data(data):
        has_begun.set()

    async with (
        open_store(tmp_path / "chat.db") as store,
        open_scheduler(store=store) as scheduler,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(post_to, create_app(agent, scheduler=scheduler), on_data)
        await has_begun.wait()
        turn = await store.latest_turn("anonymous/t")
        async with store.follow(turn.id) as events:
            async for event in events:
                assert (await store.get_turn(turn.id)).last_seq >= event.seq
                texts += [event.text] if isinstance(event, TextDelta) else []
    assert isinstance(event, TurnFinished)
    assert texts == ["kept ", *LOST, "end"]


if __name__ == "__main__":
    trio.run(serve_until_killed, sys.argv[1])
