"""How late a library's AG-UI app hands on each delta. Usage: lagging.py LIBRARY URL

A delta's text is the time at which the server sent it, on a clock that processes share.
"""

import prelude  # isort: skip  # noqa: F401

import asyncio
import contextlib
import json
import re
import sys
import tempfile
import time


@contextlib.asynccontextmanager
async def agentloop(url):
    from agentloop import Agent, open_scheduler
    from agentloop.asgi import create_app
    from agentloop.models import OpenAIChat
    from agentloop.store import open_store

    agent = Agent(OpenAIChat("m", base_url=url, api_key="none"))
    with tempfile.TemporaryDirectory() as folder:
        async with open_store(f"{folder}/lag.db") as store, open_scheduler(store=store) as turns:
            yield create_app(agent, scheduler=turns)


@contextlib.asynccontextmanager
async def pydantic_ai(url):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from pydantic_ai.ui.ag_ui import AGUIAdapter
    from starlette.requests import Request

    agent = Agent(OpenAIChatModel("m", provider=OpenAIProvider(base_url=url, api_key="none")))

    async def app(scope, receive, send):
        response = await AGUIAdapter.dispatch_request(Request(scope, receive), agent=agent)
        await response(scope, receive, send)

    yield app


async def lags_of(app, thread):
    run = {"threadId": thread, "runId": thread, "state": {}, "forwardedProps": {}}
    run |= {"messages": [{"id": "1", "role": "user", "content": "go"}], "tools": [], "context": []}
    incoming, lags = asyncio.Queue(1), []
    incoming.put_nowait({"type": "http.request", "body": json.dumps(run).encode()})

    async def send(message):
        now = time.monotonic()
        stamps = re.findall(rb"at (\d+\.\d+);", message.get("body", b""))
        lags.extend((now - float(stamp)) * 1000 for stamp in stamps)

    scope = {"type": "http", "method": "POST", "path": "/", "query_string": b""}
    scope["headers"] = [(b"content-type", b"application/json"), (b"accept", b"text/event-stream")]
    await app(scope, incoming.get, send)
    return lags


async def main(library, url):
    async with globals()[library](url) as app:
        await lags_of(app, "warm-up")
        print(json.dumps(await lags_of(app, "measured")))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
