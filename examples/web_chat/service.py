"""A chat service and its page. Without --model its model is scripted, and needs no key.

python examples/web_chat/service.py
"""

import argparse
import functools
import json
import re
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hypercorn.trio
import trio
from shop import build_agent, may_answer

from agentloop import AgentloopError, open_scheduler
from agentloop.asgi import create_app
from agentloop.store import open_store

PAGE = Path(__file__).with_name("page")
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
LOOPBACK = re.compile(rb"(127\.0\.0\.1|localhost)(:\d+)?")
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"  # The browser then refuses any use of innerHTML.
)


def load_files(model: str) -> dict[str, tuple[str, bytes]]:
    """Each URL's media type and body. No request's path ever reaches the file system."""
    files = {
        f"/{path.name}": (MEDIA_TYPES[path.suffix], path.read_bytes())
        for path in PAGE.iterdir()
        if path.suffix in MEDIA_TYPES
    }
    files["/"] = files.pop("/index.html")
    files["/about.json"] = ("application/json", json.dumps({"model": model}).encode())
    return files


def is_own(scope: Any) -> bool:
    """Any site can make a browser call loopback, but its Origin or its Host gives it away."""
    headers = dict(scope["headers"])
    host = headers.get(b"host", b"")
    origin = b"http://" + host
    return bool(LOOPBACK.fullmatch(host)) and headers.get(b"origin", origin) == origin


async def respond(send: Any, status: int, media_type: str, body: bytes) -> None:
    headers = {
        "content-type": f"{media_type}; charset=utf-8",
        "content-security-policy": POLICY,
        "x-content-type-options": "nosniff",
        "cache-control": "no-cache",
    }
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": status, "headers": pairs})
    await send({"type": "http.response.body", "body": body})


@dataclass(frozen=True)
class Site:
    """An ASGI app that serves the page, and leaves the rest to the agent's app."""

    api: Any
    files: dict[str, tuple[str, bytes]]

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "lifespan" and not is_own(scope):
            await respond(send, 403, "text/plain", b"Use the URL that the service printed.")
        elif scope.get("method") == "GET" and scope["path"] in self.files:
            await respond(send, 200, *self.files[scope["path"]])
        else:
            await self.api(scope, receive, send)


async def serve(options: argparse.Namespace) -> None:
    agent = build_agent(options.model, search=options.search)
    model = options.model or "scripted (pass --model for a real one)"
    config = hypercorn.Config()
    config.bind = [f"127.0.0.1:{options.port}"]
    config.loglevel = "WARNING"
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with (
            open_store(options.store) as store,
            open_scheduler(store=store) as scheduler,
            trio.open_nursery() as nursery,
        ):
            # The server stays up until this returns, so pages see their turns to the end.
            async def drain() -> None:
                await anext(signals)
                print(f"Shutting down. Running turns get {options.grace:g} s.", flush=True)
                await scheduler.shutdown(grace=options.grace)

            api = create_app(
                agent, scheduler=scheduler, allow_edits=True, may_answer=may_answer, keep_alive=5
            )
            site = Site(api, load_files(model))
            run = functools.partial(hypercorn.trio.serve, shutdown_trigger=drain, mode="asgi")
            urls = await nursery.start(run, site, config)
            print(f"Model: {model}\nOpen {urls[0]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", metavar="PROVIDER:NAME")
    parser.add_argument("--search", action="store_true", help="let the model search the web")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one")
    parser.add_argument("--store", default="web_chat.db", help="an SQLite file")
    parser.add_argument("--grace", type=float, default=10, help="seconds to drain on SIGTERM")
    options = parser.parse_args()
    if not 0 <= options.port <= 65535:
        parser.error("--port must be from 0 to 65535")
    if not options.grace >= 0:
        parser.error("--grace must be 0 or more")
    try:
        trio.run(serve, options)
    except* (AgentloopError, OSError) as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        remedy = ". Try another --port." if isinstance(error, OSError) else ""
        sys.exit(f"Error: {error}{remedy}")


if __name__ == "__main__":
    main()
