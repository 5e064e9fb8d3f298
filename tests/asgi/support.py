"""The app on a real hypercorn, and a small AG-UI client."""

import contextlib
import functools
import json
import logging

import httpx
import hypercorn.config
import hypercorn.trio
import trio

from agentloop import open_scheduler
from agentloop.asgi import create_app
from agentloop.store import open_store


@contextlib.asynccontextmanager
async def host(app, prefix=""):
    config = hypercorn.config.Config()
    config.bind, config.graceful_timeout = ["127.0.0.1:0"], 1
    config.errorlog = logging.getLogger("hypercorn.error")
    done = trio.Event()
    serve = functools.partial(hypercorn.trio.serve, app, config, shutdown_trigger=done.wait)
    async with trio.open_nursery() as nursery:
        [url] = await nursery.start(serve)
        async with httpx.AsyncClient(
            base_url=url + prefix, trust_env=False, verify=False, timeout=60
        ) as client:
            yield client
        done.set()


@contextlib.asynccontextmanager
async def serving(agent, folder, *, admission=None, lease=60, **options):
    async with (
        open_store(folder / "chat.db", lease=lease) as store,
        open_scheduler(store=store, **(admission or {})) as scheduler,
        host(create_app(agent, scheduler=scheduler, **options)) as client,
    ):
        client.store, client.scheduler = store, scheduler
        yield client


def say(content="Hi", *, message="m1", run="r1", thread="t", **more):
    messages = [{"id": message, "role": "user", "content": content}]
    return {"threadId": thread, "runId": run, "messages": messages, **more}


def resume(interrupt, payload=None, *, run="r2", status="resolved"):
    entry = {"interruptId": interrupt, "status": status, "payload": payload}
    return say(run=run, resume=[entry])


def frames_of(response):
    """Each event with its id, which may be None."""
    assert response.status_code == 200, response.text
    blocks = [
        dict(line.split(": ", 1) for line in block.split("\n"))
        for block in response.text.split("\n\n")[:-1]
    ]
    return [(block.get("id"), json.loads(block["data"])) for block in blocks if "data" in block]


def events_of(response):
    """The events of a whole stream, in which everything must be opened before use, and closed."""
    events, opened = [event for _, event in frames_of(response)], set()
    for event in events[1:-1]:
        kind, _, edge = event["type"].rpartition("_")
        key = kind, event.get("toolCallId") or event.get("messageId") or event.get("subagentRunId")
        if edge in ("START", "STARTED"):
            assert key not in opened
            opened.add(key)
        elif edge in ("END", "FINISHED", "ERROR"):
            opened.remove(key)
        elif edge in ("CONTENT", "ARGS"):
            assert key in opened
    assert not opened
    assert events[0]["type"] == "RUN_STARTED"
    assert events[-1]["type"] in ("RUN_FINISHED", "RUN_ERROR")
    return events


async def post(client, body, **options):
    return events_of(await client.post("/", json=body, **options))


async def connect(client, body):
    """Post on a bare socket, from which nothing is read."""
    data = json.dumps(body)
    stream = await trio.open_tcp_stream("127.0.0.1", client.base_url.port)
    head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    await stream.send_all(f"POST / HTTP/1.1\r\n{head}\r\n\r\n{data}".encode())
    return stream


async def leave_at(client, body, marker):
    """Post, and disconnect once `marker` has come."""
    seen = b""
    with trio.fail_after(60):
        async with await connect(client, body) as stream:
            while marker.encode() not in seen:
                chunk = await stream.receive_some()
                assert chunk, seen
                seen += chunk


async def history(client, **options):
    return (await client.get("/threads/t/messages", **options)).json()


def of_type(events, kind):
    return [event for event in events if event["type"] == kind]


def text_in(events):
    return "".join(event["delta"] for event in of_type(events, "TEXT_MESSAGE_CONTENT"))


def refusal(response):
    error = response.json()["error"]
    assert error["message"] and error["nextAction"]
    return response.status_code, error["code"]
