"""A server over Streamable HTTP: the SDK's transport, on a client that caps bodies and signs in."""

import math
import os
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Self
from urllib.parse import urlsplit

import httpx2
from mcp import SessionNotFoundError, types
from mcp.client.streamable_http import streamable_http_client

from .._hosts.crossings import either_loop
from .._hosts.threads import in_own_thread
from .._http.reads import unwind
from .._http.routes import Route
from .._http.values import URL
from .._http.waiting import close_quietly
from .._values import json
from .._values.checks import require
from .._values.errors import ConfigError
from .._values.secrets import Secrets, basic_token
from .._wire.failures import printable
from ..models._endpoint import HEADER_NAME, HEADER_VALUE
from ._auth import Signer, SignInError
from ._messages import RefusedError, Streams, method_of, too_large

_BEFORE_SENDING = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, SignInError)
_SHORTEST_PATH_SECRET = 16
_CONNECT_SECONDS = 30
# The SDK logs its URL, so it gets this path, and each request gets the real one.
_STAND_IN = b"/-hidden-"
_SERVER_URL = "mcp.server_url"  # the SDK's providers look up tokens by this extension
# The SDK's errors leave the status out, and these are the ones that tell what to do.
_TELLING_STATUSES = (401, 403, 429, 502, 503, 504)
# What servers answer to a forgotten session, in place of the protocol's 404.
_MAYBE_FORGOTTEN = (400, 401, 403, 409, 410, 422)
_BAD_ARGUMENTS = (400, 422)
_IN_SESSION = ("tools/", "resources/", "prompts/")
_PING = {"jsonrpc": "2.0", "id": "is-the-session-known", "method": "ping"}
_CAP = "agentloop_cap"
_ESCAPE = re.compile(
    rb"""\\(?: \\ | u[dD][89abAB]\w\w \\u[dD][c-fC-F]\w\w
        | (?P<unfinished> (?:u[dD][89abAB]\w\w (?:\\ (?:u\w{0,3})? )? | u\w{0,3} )? \Z )
        | (?P<half> u[dD][89a-fA-F]\w\w ) )""",
    re.VERBOSE,
)


class HttpServer:
    remedy = "Check that url= is a running Streamable HTTP endpoint, and the keys in headers=."

    def __init__(
        self, url: str, headers: Mapping[str, str] | None, auth: httpx2.Auth | None, max_bytes: int
    ) -> None:
        self._url = parsed = _checked_url(url)
        self._headers = httpx2.Headers(_checked_headers(headers))
        self._max_bytes = max_bytes
        self._signer = None if auth is None else Signer(auth)
        if auth is not None:
            self.remedy = "Check that url= is a running Streamable HTTP endpoint, and auth=."
        address = urlsplit(str(parsed))
        if token := basic_token(address):
            self._headers.setdefault("authorization", f"Basic {token}")
        self._secrets = Secrets().add_headers(self._headers).add_url(address)
        self._secrets.add(*parsed.path.split("/"), shortest=_SHORTEST_PATH_SECRET)
        self._headers["accept-encoding"] = "identity"
        self.label = str(_QuietURL(parsed))
        self._route = route = Route.to(URL.parse(self.label))
        if route.proxy:
            self.remedy = (
                f"It is reached through a proxy: check {route.scheme.upper()}_PROXY and ALL_PROXY, "
                f"or add {route.host} to NO_PROXY. {self.remedy}"
            )

    @property
    def secrets(self) -> Secrets:
        return Secrets([*self._secrets, *(self._signer.tokens if self._signer else ())])

    def explain(self, error: BaseException) -> str | None:
        """What went wrong, if the transport knows better than the SDK."""
        cause = error.__cause__
        if isinstance(cause, RefusedError):
            return str(cause)
        # The SDK passes this one on only as text.
        is_too_large = f"event exceeded the {self._max_bytes} byte limit" in str(error)
        return too_large(self._max_bytes) if is_too_large else None

    def was_never_sent(self, error: BaseException) -> bool:
        if isinstance(error, SessionNotFoundError):
            return True
        cause = error.__cause__
        if not isinstance(cause, _BEFORE_SENDING):
            return False
        # A GET resumes the reply to a call, and these fields mark a later round of one.
        return cause.request.method == "POST" and not (
            json.loads(cause.request.content).get("params", {}).keys()
            & {"requestState", "inputResponses"}
        )

    def last_words(self) -> str:
        return ""

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Streams]:
        client = await in_own_thread(self._new_client)  # loading certificates blocks
        try:
            async with streamable_http_client(
                self.label + _STAND_IN.decode(),
                http_client=client,
                max_sse_event_size=self._max_bytes,
                keep_open_on_network_error=True,
            ) as streams:
                yield streams
        finally:
            await close_quietly(client)

    def _new_client(self) -> httpx2.AsyncClient:
        # No cap, or one turn's slow calls would hold up another's.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=20)
        # Left to read the variables, the client sets up every proxy, and fails on one that this
        # host does not use. With none set, it may still find the system's.
        has_variables = any(name.lower().endswith("_proxy") for name in os.environ)
        try:
            proxy = self._route.proxy or None
            transport = (
                httpx2.AsyncHTTPTransport(proxy=proxy, limits=limits) if has_variables else None
            )
        except (ImportError, ValueError, httpx2.InvalidURL) as error:
            unusable = self._route.proxy_error(error, "httpx2")
        else:
            return _CappedClient(
                self._url,
                self._signer,
                self._max_bytes,
                headers=self._headers,
                limits=limits,
                transport=transport,
            )
        raise unusable  # outside the handler, whose error quotes the proxy's password


def _checked_url(url: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL, TypeError, ValueError):
        parsed = httpx2.URL(url.strip() if isinstance(url, str) else url)
        if parsed.scheme in ("http", "https") and URL.parse(str(parsed)):
            return parsed
    raise ConfigError(
        "url is not an HTTP or HTTPS address.",
        next_action='Set url= to one such as "http://localhost:8000/mcp".',
    )


def _checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    is_right = isinstance(headers, Mapping | None) and all(
        isinstance(name, str)
        and isinstance(value, str)
        and HEADER_NAME.fullmatch(name)
        and HEADER_VALUE.fullmatch(value.strip())
        for name, value in (headers or {}).items()
    )
    require(is_right, "headers", headers, "a dict of names to one-line ASCII strings")
    return {name: value.strip() for name, value in (headers or {}).items()}


class _QuietURL(httpx2.URL):
    """Prints as its origin, since the client logs every request's URL."""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.netloc.decode()}"


class _CappedClient(httpx2.AsyncClient):
    def __init__(
        self, url: httpx2.URL, signer: Signer | None, max_bytes: int, **options: Any
    ) -> None:
        super().__init__(timeout=httpx2.Timeout(_CONNECT_SECONDS, read=None), **options)
        self._server_url = url.copy_with(userinfo=b"", fragment=None)
        self._signer, self._max_bytes = signer, max_bytes

    async def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        """Always streams and follows no redirect, which is all that the SDK asks for."""
        if request.url.raw_path == _STAND_IN:
            request.url = self._server_url
        request.extensions[_SERVER_URL] = str(self._server_url)
        try:
            if self._signer is None:
                response = await self._exchange(request)
            else:
                response = await self._signer.send(request, self._exchange)
        finally:
            request.url = _QuietURL(request.url)
        try:
            response.request.url = _QuietURL(response.request.url)
            await self._mark_forgotten_session(response)
            await _check(response)
        except BaseException:
            await close_quietly(response)
            raise
        return response

    async def _exchange(self, request: httpx2.Request) -> httpx2.Response:
        url, request.url = request.url, _QuietURL(request.url)
        request.extensions["trace"] = _hide_response_headers
        try:
            response = await super().send(request, stream=True, follow_redirects=False)
        finally:
            request.url = url
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.extensions[_CAP] = response.stream = body = _Body(response.stream, self._max_bytes)
        if response.headers.get("content-encoding", "").lower() not in ("", "identity"):
            body.refusal = "The server compressed its reply, though asked not to."
        return response

    async def _mark_forgotten_session(self, response: httpx2.Response) -> None:
        """Make it the 404 that the SDK knows, if a ping is refused as the call was.

        Servers word this in many ways, and give the same statuses for a bad call in a good session.
        """
        request, status = response.request, response.status_code
        if status not in _MAYBE_FORGOTTEN or "mcp-session-id" not in request.headers:
            return
        method = method_of(request) or ""
        if method == "tools/list" or not method.startswith(_IN_SESSION):
            return
        headers = {key: value for key, value in request.headers.items() if key != "content-length"}
        ping = self.build_request(
            "POST", request.url, json=_PING, headers=headers, timeout=_CONNECT_SECONDS
        )
        with suppress(httpx2.RequestError):
            pong = await self._exchange(ping)
            await close_quietly(pong)
            if pong.status_code in (status, 404):
                response.status_code = 404


async def _hide_response_headers(event: str, logged: dict[str, object]) -> None:
    """The client logs them at DEBUG, and a redirect's Location repeats the URL's query."""
    if event.endswith(".receive_response_headers.complete"):
        logged.clear()


async def _check(response: httpx2.Response) -> None:
    """Judge the reply that the SDK will get, once the auth object has had its say."""
    status, body = response.status_code, response.extensions[_CAP]
    if status in _TELLING_STATUSES:
        raise RefusedError(f"The server answered HTTP {status}.")
    if body.refusal:
        raise RefusedError(body.refusal)
    is_events = response.headers.get("content-type", "").lower().startswith("text/event-stream")
    if is_events and status == 200 and response.request.method != "DELETE":
        body.allowed = math.inf  # the SDK caps each event
    if status in _BAD_ARGUMENTS and method_of(response.request) == "tools/call":
        await _raise_plain_refusal(response)


async def _raise_plain_refusal(response: httpx2.Response) -> None:
    """The SDK drops a body that is not JSON-RPC, and the model needs it to correct its call."""
    body = await response.aread()
    if response.headers.get("content-type", "").lower().startswith("application/json"):
        with suppress(ValueError):
            types.JSONRPCError.model_validate_json(body)
            return
    said = printable(body.decode("utf-8", "replace"))
    raise RefusedError(f"The server answered HTTP {response.status_code}. {said}".strip())


class _Body(httpx2.AsyncByteStream):
    """A reply's bytes, capped, and with U+FFFD for each escaped half of a surrogate pair.

    A JavaScript server that cuts text within an emoji sends JSON that the SDK refuses whole.
    """

    def __init__(self, stream: httpx2.AsyncByteStream, max_bytes: int) -> None:
        self.allowed: float = max_bytes
        self.refusal: str | None = None  # why none of it may be read
        self._stream, self._max_bytes = stream, max_bytes
        self._chunks: AsyncIterator[bytes] = aiter(stream)
        self._held = b""  # an escape that a chunk split; JSON that ends in one is invalid anyway

    def __aiter__(self) -> Self:
        return self

    @either_loop  # an auth object may read a reply from asyncio
    async def __anext__(self) -> bytes:
        if self.refusal:
            raise RefusedError(self.refusal)
        chunk = await anext(self._chunks)
        self.allowed -= len(chunk)
        if self.allowed < 0:
            raise RefusedError(too_large(self._max_bytes))
        data, self._held = self._held + chunk, b""
        return _ESCAPE.sub(self._mend, data)

    def _mend(self, escape: re.Match[bytes]) -> bytes:
        if escape["unfinished"] is not None:
            self._held = escape[0]
            return b""
        return rb"\ufffd" if escape["half"] else escape[0]

    @either_loop
    async def aclose(self) -> None:
        try:
            await unwind(self._chunks)
        finally:
            await self._stream.aclose()
