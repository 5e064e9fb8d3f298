"""A server over Streamable HTTP: the SDK's transport, on a client that caps bodies."""

import base64
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from urllib.parse import unquote

import httpx
import httpx2
from mcp import SessionNotFoundError
from mcp.client.streamable_http import streamable_http_client

from .._hosts.threads import in_own_thread
from .._http.routes import Route
from .._http.waiting import close_quietly
from .._values import json
from .._values.errors import ConfigError
from ..models._endpoint import HEADER_NAME, HEADER_VALUE
from ._auth import Signer, SignInError
from ._client import STAND_IN, CappedClient, QuietURL
from ._messages import RefusedError, Streams, too_large

_BEFORE_SENDING = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, SignInError)
_SHORTEST_PATH_SECRET = 16


class HttpServer:
    can_rejoin = True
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
        if parsed.userinfo:
            basic = base64.b64encode(f"{parsed.username}:{parsed.password}".encode()).decode()
            self._headers.setdefault("authorization", f"Basic {basic}")
        values = list(self._headers.values())
        query = [pair.partition("=")[2] for pair in parsed.query.decode().split("&")]
        self._given_secrets = [
            *values,
            *(value.partition(" ")[2] for value in values),  # a token without its "Bearer"
            *query,
            *map(unquote, query),
            *(part for part in parsed.path.split("/") if len(part) >= _SHORTEST_PATH_SECRET),
            parsed.password or parsed.username,
        ]
        self._headers["accept-encoding"] = "identity"
        self.label = str(QuietURL(parsed))
        self._route = route = Route.to(httpx.URL(self.label))
        if route.proxy:
            self.remedy = (
                f"It is reached through a proxy: check {route.scheme.upper()}_PROXY and ALL_PROXY, "
                f"or add {route.host} to NO_PROXY. {self.remedy}"
            )

    @property
    def secrets(self) -> Sequence[str]:
        return [*self._given_secrets, *(self._signer.tokens if self._signer else ())]

    def explain(self, error: BaseException) -> str | None:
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
                self.label + STAND_IN.decode(),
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
            return CappedClient(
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
        and HEADER_NAME.fullmatch(name)
        and HEADER_VALUE.fullmatch(value.strip())
        for name, value in (headers or {}).items()
    ):
        return {name: value.strip() for name, value in (headers or {}).items()}
    raise ConfigError(
        "headers holds something that HTTP cannot carry.",
        next_action="Set headers= to a dict of names to one-line ASCII strings.",
    )
