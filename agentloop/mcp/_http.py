"""A server over Streamable HTTP: the SDK's transport, on a client that caps bodies."""

import base64
import os
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from urllib.parse import unquote

import httpx
import httpx2
from mcp import SessionNotFoundError, types
from mcp.client.streamable_http import streamable_http_client

from .._http.closing import close_quietly
from .._http.reads import unwind
from .._http.routes import Route
from .._values import json
from .._values.errors import ConfigError
from .._wire.failures import printable
from ..toolkit._process_group import in_own_thread
from ._messages import Streams, too_large
from ._surrogates import WholeCharacters

_CONNECT_SECONDS = 30
# The SDK logs its URL, so it gets this path, and each request gets the real one.
_STAND_IN = b"/-hidden-"
# The SDK's errors leave the status out, and these are the ones that tell what to do.
_TELLING_STATUSES = (401, 403, 429, 502, 503, 504)
# What servers answer to a forgotten session, in place of the protocol's 404.
_MAYBE_FORGOTTEN = (400, 401, 403, 409, 410, 422)
_BAD_ARGUMENTS = (400, 422)
_IS_PING = "agentloop_ping"
_PING = {"jsonrpc": "2.0", "id": "is-the-session-known", "method": "ping"}
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")
_SHORTEST_PATH_SECRET = 16


class _RefusedError(httpx2.RequestError):
    """The SDK fails only the one call for an error of this kind."""


class _QuietURL(httpx2.URL):
    """Prints as its origin, since the client logs every request's URL."""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.netloc.decode()}"


async def _hide_response_headers(event: str, logged: dict[str, object]) -> None:
    """The client logs them at DEBUG, and a redirect's Location repeats the URL's query."""
    if event.endswith(".receive_response_headers.complete"):
        logged.clear()


def _is_call(request: httpx2.Request) -> bool:
    return request.method == "POST" and json.loads(request.content).get("method") == "tools/call"


async def _raise_plain_refusal(response: httpx2.Response) -> None:
    """The SDK drops a body that is not JSON-RPC, and the model needs it to correct its call."""
    body = await response.aread()
    if response.headers.get("content-type", "").lower().startswith("application/json"):
        with suppress(ValueError):
            types.JSONRPCError.model_validate_json(body)
            return
    said = printable(body.decode("utf-8", "replace"))
    raise _RefusedError(f"The server answered HTTP {response.status_code}. {said}".strip())


async def _mark_forgotten_session(client: httpx2.AsyncClient, response: httpx2.Response) -> None:
    """Make it the 404 that the SDK knows, if a ping is refused as the call was.

    Servers word this in many ways, and give the same statuses for a bad call in a good session.
    """
    request, status = response.request, response.status_code
    if not (
        status in _MAYBE_FORGOTTEN and "mcp-session-id" in request.headers and _is_call(request)
    ):
        return
    headers = {name: value for name, value in request.headers.items() if name != "content-length"}
    with suppress(httpx2.RequestError):
        async with client.stream(
            "POST",
            request.url,
            json=_PING,
            headers=headers,
            timeout=_CONNECT_SECONDS,
            extensions={_IS_PING: True},
        ) as pong:
            if pong.status_code in (status, 404):
                response.status_code = 404


class HttpServer:
    can_rejoin = True
    remedy = "Check that url= is a running Streamable HTTP endpoint, and the keys in headers=."

    def __init__(self, url: str, headers: Mapping[str, str] | None, max_bytes: int) -> None:
        self._url = parsed = _checked_url(url)
        self._headers = httpx2.Headers(_checked_headers(headers))
        self._max_bytes = max_bytes
        if parsed.userinfo:
            basic = base64.b64encode(f"{parsed.username}:{parsed.password}".encode()).decode()
            self._headers.setdefault("authorization", f"Basic {basic}")
        values = list(self._headers.values())
        query = [pair.partition("=")[2] for pair in parsed.query.decode().split("&")]
        self.secrets: Sequence[str] = [
            *values,
            *(value.partition(" ")[2] for value in values),  # a token without its "Bearer"
            *query,
            *map(unquote, query),
            *(part for part in parsed.path.split("/") if len(part) >= _SHORTEST_PATH_SECRET),
            parsed.password or parsed.username,
        ]
        self._headers["accept-encoding"] = "identity"
        self.label = str(_QuietURL(parsed))
        self._route = route = Route.to(httpx.URL(self.label))
        if route.proxy:
            self.remedy = (
                f"It is reached through a proxy: check {route.scheme.upper()}_PROXY and ALL_PROXY, "
                f"or add {route.host} to NO_PROXY. {self.remedy}"
            )

    def explain(self, error: BaseException) -> str | None:
        cause = error.__cause__
        if isinstance(cause, _RefusedError):
            return str(cause)
        # The SDK passes this one on only as text.
        is_too_large = f"event exceeded the {self._max_bytes} byte limit" in str(error)
        return too_large(self._max_bytes) if is_too_large else None

    def was_never_sent(self, error: BaseException) -> bool:
        if isinstance(error, SessionNotFoundError):
            return True
        cause = error.__cause__
        if not isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
            return False
        # A GET resumes the reply to a call, and these fields mark a later round of one.
        return cause.request.method == "POST" and not (
            json.loads(cause.request.content)["params"].keys() & {"requestState", "inputResponses"}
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
            client = httpx2.AsyncClient(
                headers=self._headers,
                timeout=httpx2.Timeout(_CONNECT_SECONDS, read=None),
                limits=limits,
                transport=transport,
            )
            client.event_hooks["request"] = [self._address]
            client.event_hooks["response"] = [partial(_mark_forgotten_session, client), self._bound]
            return client
        raise unusable  # outside the handler, whose error quotes the proxy's password

    async def _address(self, request: httpx2.Request) -> None:
        url = request.url
        if url.raw_path == _STAND_IN:
            url = url.copy_with(raw_path=self._url.raw_path)
        request.url = _QuietURL(url)
        request.extensions["trace"] = _hide_response_headers

    async def _bound(self, response: httpx2.Response) -> None:
        status, headers = response.status_code, response.headers
        if response.request.extensions.get(_IS_PING):
            return  # only its status is read
        if status in _TELLING_STATUSES:
            raise _RefusedError(f"The server answered HTTP {status}.")
        if headers.get("content-encoding", "").lower() not in ("", "identity"):
            raise _RefusedError("The server compressed its reply, though asked not to.")
        is_events = headers.get("content-type", "").lower().startswith("text/event-stream")
        stream = response.stream
        assert isinstance(stream, httpx2.AsyncByteStream)
        if not (is_events and status == 200 and response.request.method != "DELETE"):
            stream = _Capped(stream, self._max_bytes)
        response.stream = WholeCharacters(stream)
        if status in _BAD_ARGUMENTS and _is_call(response.request):
            await _raise_plain_refusal(response)


class _Capped(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, max_bytes: int) -> None:
        self._stream, self._max_bytes = stream, max_bytes

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        chunks = aiter(self._stream)
        try:
            async for chunk in chunks:
                size += len(chunk)
                if size > self._max_bytes:
                    raise _RefusedError(too_large(self._max_bytes))
                yield chunk
        finally:
            await unwind(chunks)

    async def aclose(self) -> None:
        await self._stream.aclose()


def _checked_url(url: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL, TypeError, ValueError):
        parsed = httpx2.URL(url.strip() if isinstance(url, str) else url)
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16:
            return parsed
    raise ConfigError(
        "url is not an HTTP or HTTPS address.",
        next_action='Set url= to one such as "http://localhost:8000/mcp".',
    )


def _checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    if isinstance(headers, Mapping | None) and all(
        isinstance(name, str)
        and isinstance(value, str)
        and _HEADER_NAME.fullmatch(name)
        and _HEADER_VALUE.fullmatch(value.strip())
        for name, value in (headers or {}).items()
    ):
        return {name: value.strip() for name, value in (headers or {}).items()}
    raise ConfigError(
        "headers holds something that HTTP cannot carry.",
        next_action="Set headers= to a dict of names to one-line ASCII strings.",
    )
