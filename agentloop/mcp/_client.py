"""The HTTP client under the SDK's transport. It caps bodies, signs in, and logs no URL."""

import math
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import httpx2
from mcp import types

from .._http.reads import unwind
from .._http.waiting import close_quietly
from .._wire.failures import printable
from ._auth import Signer
from ._messages import RefusedError, method_of, too_large
from ._surrogates import WholeCharacters

CONNECT_SECONDS = 30
# The SDK logs its URL, so it gets this path, and each request gets the real one.
STAND_IN = b"/-hidden-"
_SERVER_URL = "mcp.server_url"  # the SDK's providers look up tokens by this extension
# The SDK's errors leave the status out, and these are the ones that tell what to do.
_TELLING_STATUSES = (401, 403, 429, 502, 503, 504)
# What servers answer to a forgotten session, in place of the protocol's 404.
_MAYBE_FORGOTTEN = (400, 401, 403, 409, 410, 422)
_BAD_ARGUMENTS = (400, 422)
_IN_SESSION = ("tools/", "resources/", "prompts/")
_PING = {"jsonrpc": "2.0", "id": "is-the-session-known", "method": "ping"}
_CAP = "agentloop_cap"


class QuietURL(httpx2.URL):
    """Prints as its origin, since the client logs every request's URL."""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.netloc.decode()}"


class CappedClient(httpx2.AsyncClient):
    def __init__(
        self, url: httpx2.URL, signer: Signer | None, max_bytes: int, **options: Any
    ) -> None:
        super().__init__(timeout=httpx2.Timeout(CONNECT_SECONDS, read=None), **options)
        self._server_url = url.copy_with(userinfo=b"", fragment=None)
        self._signer, self._max_bytes = signer, max_bytes

    async def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        """Always streams and follows no redirect, which is all that the SDK asks for."""
        if request.url.raw_path == STAND_IN:
            request.url = self._server_url
        request.extensions[_SERVER_URL] = str(self._server_url)
        try:
            if self._signer is None:
                response = await self._exchange(request)
            else:
                response = await self._signer.send(request, self._exchange)
        finally:
            request.url = QuietURL(request.url)
        try:
            response.request.url = QuietURL(response.request.url)
            await self._mark_forgotten_session(response)
            await _check(response)
        except BaseException:
            await close_quietly(response)
            raise
        return response

    async def _exchange(self, request: httpx2.Request) -> httpx2.Response:
        url, request.url = request.url, QuietURL(request.url)
        request.extensions["trace"] = _hide_response_headers
        try:
            response = await super().send(request, stream=True, follow_redirects=False)
        finally:
            request.url = url
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.extensions[_CAP] = capped = _Capped(response.stream, self._max_bytes)
        response.stream = WholeCharacters(capped)
        if response.headers.get("content-encoding", "").lower() not in ("", "identity"):
            capped.refusal = "The server compressed its reply, though asked not to."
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
            "POST", request.url, json=_PING, headers=headers, timeout=CONNECT_SECONDS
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
    status, capped = response.status_code, response.extensions[_CAP]
    if status in _TELLING_STATUSES:
        raise RefusedError(f"The server answered HTTP {status}.")
    if capped.refusal:
        raise RefusedError(capped.refusal)
    is_events = response.headers.get("content-type", "").lower().startswith("text/event-stream")
    if is_events and status == 200 and response.request.method != "DELETE":
        capped.allowed = math.inf  # the SDK caps each event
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


class _Capped(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, max_bytes: int) -> None:
        self.allowed: float = max_bytes
        self.refusal: str | None = None  # why none of it may be read
        self._stream, self._max_bytes = stream, max_bytes

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self.refusal:
            raise RefusedError(self.refusal)
        size = 0
        chunks = aiter(self._stream)
        try:
            async for chunk in chunks:
                size += len(chunk)
                if size > self.allowed:
                    raise RefusedError(too_large(self._max_bytes))
                yield chunk
        finally:
            await unwind(chunks)

    async def aclose(self) -> None:
        await self._stream.aclose()
