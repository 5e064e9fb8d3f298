"""One HTTP request and its response, with every read and write bounded in size and time."""

import contextvars
from collections.abc import Awaitable, Callable, Iterator, Mapping, MutableMapping
from typing import Any, TypeAlias
from urllib.parse import parse_qsl

import attrs
import trio

from .._threads.errors import (
    Conflict,
    Forbidden,
    Gone,
    Invalid,
    NotFound,
    Refusal,
    TooLarge,
    TooMany,
    Unavailable,
)
from .._threads.records import Json
from .._values import json
from ._input import Body

Scope: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send: TypeAlias = Callable[[MutableMapping[str, Any]], Awaitable[None]]
App: TypeAlias = Callable[[Scope, Receive, Send], Awaitable[None]]

_PIECE_BYTES = 64 * 1024
_STATUSES: dict[type[Refusal], int] = {Invalid: 400, Forbidden: 403, NotFound: 404, Conflict: 409}
_STATUSES |= {Gone: 410, TooLarge: 413, TooMany: 429, Unavailable: 503}


class ClientGone(Exception):
    """The client has disconnected, or has stopped reading."""


class HttpRefusal(Refusal):
    """For a reason that only HTTP has."""

    def __init__(
        self, status: int, code: str, message: str, remedy: str, headers: Json | None = None
    ):
        super().__init__(code, message, remedy)
        self.status, self.headers = status, headers


class _Headers(Mapping[str, str]):
    def __init__(self, scope: Scope) -> None:
        self._values: dict[str, str] = {}
        for raw_name, raw_value in scope["headers"]:
            name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
            if name in self._values:
                value = self._values[name] + ("; " if name == "cookie" else ", ") + value
            self._values[name] = value

    def __getitem__(self, name: str) -> str:
        return self._values[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@attrs.frozen(kw_only=True, eq=False)
class HTTPRequest:
    """An HTTP request without its body, as `authenticate` is given it.

    Attributes:
        method: In capitals.
        path: Below the point where the app is mounted.
        headers: Looked up in any case.
        query: The decoded query string. Of a repeated name, the last value is kept.
        scope: The ASGI scope, with whatever middleware has put there.
    """

    method: str
    path: str
    headers: Mapping[str, str] = attrs.field(repr=False)
    query: Mapping[str, str] = attrs.field(repr=False)
    scope: Scope = attrs.field(repr=False)


class HttpConnection:
    def __init__(self, scope: Scope, receive: Receive, send: Send, timeout: float) -> None:
        path, root = scope["path"], scope.get("root_path", "").rstrip("/")
        if f"{path}/".startswith(f"{root}/"):
            path = path[len(root) :]
        self.request = HTTPRequest(
            method=scope["method"],
            path=path or "/",
            headers=_Headers(scope),
            query=dict(parse_qsl(scope.get("query_string", b"").decode("latin-1"))),
            scope=scope,
        )
        self._has_begun = False
        self._receive = receive
        self._send = send
        self._timeout = timeout

    async def read_json(self, max_bytes: int) -> object:
        media_type = self.request.headers.get("content-type", "").partition(";")[0]
        # A page on another site cannot send this type without the browser asking us first.
        if media_type.strip().lower() != "application/json":
            raise HttpRefusal(
                415,
                "unsupported_media_type",
                "The body is not declared as JSON.",
                "Send the header Content-Type: application/json.",
            )
        try:
            body = await self._read_body(max_bytes)
            value, may_have_surrogates = json.loads(body), b"\\ud" in body or b"\\uD" in body
            del body
            if json.is_deeper_than(value, json.MAX_KEPT_DEPTH):
                raise ValueError
            return json.plain_copy(value) if may_have_surrogates else value
        except (ValueError, TypeError):
            raise Invalid(
                "invalid_json",
                "The body is not valid JSON, or is nested too deeply.",
                "Send the request as uncompressed UTF-8 JSON.",
            ) from None

    async def _read_body(self, max_bytes: int) -> bytearray:
        body = Body(max_bytes)
        with trio.move_on_after(self._timeout):
            while True:
                message = await self._receive()
                if message["type"] == "http.disconnect":
                    raise ClientGone
                data = message.get("body", b"")
                for start in range(0, len(data), _PIECE_BYTES):  # a server may give it all at once
                    body.add(data[start : start + _PIECE_BYTES])
                    await trio.lowlevel.checkpoint()
                if not message.get("more_body"):
                    return body.take()
        raise HttpRefusal(
            408,
            "body_too_slow",
            f"The body did not arrive within {self._timeout:g} s.",
            "Send it again, or raise create_app(client_timeout=...).",
        )

    async def wait_for_disconnect(self) -> None:
        # Some servers let `send` succeed for ever, so this is the only sign.
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self._has_begun = True
        fields = {"cache-control": "no-store", "x-content-type-options": "nosniff", **headers}
        if status >= 400:  # the body may be unread, and then the server drops the connection
            fields["connection"] = "close"
        encoded = [(name.encode(), value.encode()) for name, value in fields.items()]
        await self._deliver({"type": "http.response.start", "status": status, "headers": encoded})

    async def write(self, data: bytes) -> None:
        # In pieces, so that the timeout tells a stalled client from a slow one.
        for start in range(0, len(data), _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            await self._deliver({"type": "http.response.body", "body": piece, "more_body": True})

    async def end(self) -> None:
        await self._deliver({"type": "http.response.body", "body": b""})

    async def send_nothing(self) -> None:
        await self.begin(204, {})
        await self.end()

    async def send_json(
        self, value: Json, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        body = json.dumps(value)
        described = {"content-type": "application/json", "content-length": str(len(body))}
        await self.begin(status, {**described, **(headers or {})})
        await self.write(body)
        await self.end()

    async def refuse(self, refusal: Refusal, as_frame: Callable[[Refusal], bytes]) -> None:
        if self._has_begun:
            await self.write(as_frame(refusal))
            return await self.end()
        status = _STATUSES.get(type(refusal), 500)
        headers = {"retry-after": "2"} if isinstance(refusal, TooMany | Unavailable) else None
        if isinstance(refusal, HttpRefusal):
            status, headers = refusal.status, refusal.headers
        error = {
            "code": refusal.code,
            "message": refusal.message,
            "nextAction": refusal.next_action,
        }
        return await self.send_json({"error": error}, status, headers)

    async def _deliver(self, message: Json) -> None:
        # Hypercorn shields its socket writes, and closes the socket only once the app returns. So
        # a write to a stalled client must be in a task that we need not wait for. It ends with
        # the connection.
        scope, done = trio.CancelScope(), trio.Event()
        errors: list[Exception] = []

        async def send() -> None:
            try:
                with scope:
                    await self._send(message)
            except Exception as error:
                errors.append(error)
            finally:
                done.set()

        trio.lowlevel.spawn_system_task(send, name="asgi send", context=contextvars.copy_context())
        try:
            with trio.fail_after(self._timeout):
                await done.wait()
            if errors:
                raise errors.pop()
        except (trio.TooSlowError, trio.BrokenResourceError, OSError):
            raise ClientGone from None
        finally:
            scope.cancel()
