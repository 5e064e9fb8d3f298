"""Who may call `agentloop serve`: whoever has the token, and no other site's pages.

Any page can make a browser send requests to loopback. Such a request has the page's `Origin`, or,
if the page pointed its own name at loopback, that name as its `Host`.
"""

import argparse
import hmac
import ipaddress
import os
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import attrs

from .._threads.callers import ANONYMOUS
from .._values import json
from .._values.errors import ConfigError
from ..asgi import Authenticate, Caller, HTTPRequest

_Send = Callable[[Any], Awaitable[None]]
_Headers = list[tuple[bytes, bytes]]
_AUTHORITY = re.compile(r"(?P<name>\[[0-9a-f:.]+\]|[a-z0-9._-]+)(:[0-9]{1,5})?")
_TOKEN_VARIABLE = "AGENTLOOP_TOKEN"
_PREFLIGHT_ANSWER = [
    (b"access-control-allow-methods", b"GET, POST, DELETE"),
    (b"access-control-max-age", b"600"),
]


def is_loopback(host: str) -> bool:
    """Decided without DNS, whose answers an outsider may choose."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def parse_origins(given: Iterable[str]) -> frozenset[str]:
    """Each origin as a browser would write it."""
    origins = set()
    for text in given:
        scheme, _, authority = text.lower().removesuffix("/").partition("://")
        if not scheme or not _AUTHORITY.fullmatch(authority):
            raise ConfigError(
                f"--allow-origin {text} is not an origin.",
                next_action="Set --allow-origin to a scheme and a host with no path or wildcard, "
                "such as http://localhost:5173.",
            )
        default_port = {"http": ":80", "https": ":443"}.get(scheme, "")
        origins.add(f"{scheme}://{authority.removesuffix(default_port)}")
    return frozenset(origins)


@attrs.frozen
class OriginCheck:
    """An ASGI app that refuses foreign requests, and speaks CORS with the allowed `origins`."""

    app: Callable[[Any, Any, Any], Awaitable[None]]
    origins: frozenset[str]
    checks_host: bool

    async def __call__(self, scope: Any, receive: Any, send: _Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        host, origin = _header(scope, b"host"), _header(scope, b"origin")
        if self.checks_host and not self._is_own(host):
            return await _refuse(send, "Host")
        if origin in self.origins:
            return await self._share(origin, scope, receive, send)
        if origin and origin not in (f"http://{host}", f"https://{host}"):
            return await _refuse(send, "Origin")
        return await self.app(scope, receive, send)

    def _is_own(self, host: str) -> bool:
        # A proxy on this machine passes on the host of the origin that it serves.
        if any(origin.partition("://")[2] == host for origin in self.origins):
            return True
        match = _AUTHORITY.fullmatch(host)
        return match is not None and is_loopback(match["name"])

    async def _share(self, origin: str, scope: Any, receive: Any, send: _Send) -> None:
        shared = [
            (b"access-control-allow-origin", origin.encode("latin-1")),
            (b"access-control-expose-headers", b"*"),
            (b"vary", b"origin"),
        ]

        async def send_shared(message: Any) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message.get("headers", ()), *shared]}
            await send(message)

        if scope["method"] == "OPTIONS":
            asked = _header(scope, b"access-control-request-headers").encode("latin-1")
            headers = [*_PREFLIGHT_ANSWER, (b"access-control-allow-headers", asked)]
            await _respond(send_shared, 204, headers, b"")
        else:
            await self.app(scope, receive, send_shared)


def _header(scope: Any, name: bytes) -> str:
    """Repeats are joined, and so match nothing."""
    values = [value for key, value in scope["headers"] if key == name]
    return b",".join(values).decode("latin-1").lower()


async def _refuse(send: _Send, header: str) -> None:
    error = {
        "code": f"foreign_{header.lower()}",
        "message": f"The request's {header} header names another site.",
        "nextAction": "Use the URL that agentloop serve printed, or give it --allow-origin.",
    }
    headers = [(b"content-type", b"application/json"), (b"connection", b"close")]
    await _respond(send, 403, headers, json.dumps({"error": error}))


async def _respond(send: _Send, status: int, headers: _Headers, body: bytes) -> None:
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def choose_authentication(options: argparse.Namespace) -> Authenticate | None:
    """`None` lets everyone in, and is given only for loopback."""
    token = os.fsencode(os.environ.get(options.token_env or _TOKEN_VARIABLE, "").strip())

    async def authenticate(request: HTTPRequest) -> Caller | None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode("latin-1", "replace"), token)
        return ANONYMOUS if matches and scheme.lower() == "bearer" else None

    if token:
        return authenticate
    if options.token_env is not None:
        # Not quoted: it may be the token itself, passed by mistake.
        raise ConfigError(
            "The variable that --token-env names is not set, or is empty.",
            next_action="Export the token, and give --token-env the variable's name.",
        )
    if not is_loopback(options.host):
        raise ConfigError(
            f"--host {options.host!r} would let other machines in, and there is no token.",
            next_action=f"Export a long random token in {_TOKEN_VARIABLE}, or leave out --host.",
        )
    return None
