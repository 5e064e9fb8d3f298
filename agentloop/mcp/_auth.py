"""Running an auth object's flow on the loop that it was written for, and keeping its tokens."""

import contextvars
import logging
from collections.abc import Awaitable, Callable, Generator
from contextlib import aclosing
from functools import partial
from typing import Any

import httpx2
from mcp.client.auth import OAuthFlowError
from mcp.client.oauth import OAuthError

from .._hosts.context import asyncio_caller
from .._hosts.crossings import on_its_loop, run_on_trio
from .._http.waiting import close_quietly
from .._values.checks import require
from .._wire.failures import printable
from ._callers import current_caller, run_for, run_with
from ._messages import RefusedError, method_of

SendRequest = Callable[[httpx2.Request], Awaitable[httpx2.Response]]

_MAX_REQUESTS = 40  # discovery, registration and a refresh, with their redirects, take fewer
_KEPT_TOKENS = 32
_PLAIN_HEADERS = ("host", "accept", "content-type", "content-length", "mcp-protocol-version")
_NO_PROMPT = "mcp.no_interactive_login"  # the SDK's providers read this extension

_is_signing = contextvars.ContextVar("agentloop.mcp_signing", default=False)


class SignInError(RefusedError):
    """The auth object failed, and the server has accepted nothing."""


def _without_traceback(record: logging.LogRecord) -> bool:
    """The SDK's older providers log errors that quote the token endpoint's whole reply."""
    if _is_signing.get():
        record.exc_info = None
    return True


logging.getLogger("mcp.client.auth.oauth2").addFilter(_without_traceback)


class Signer:
    """Sends requests through an auth object. Made in the task that opens the block.

    Attributes:
        tokens: The latest credentials that were sent, to hide if a server quotes one.
    """

    def __init__(self, auth: httpx2.Auth) -> None:
        wanted = "an httpx2.Auth, such as BearerAuth(token) from mcp.client.oauth"
        require(isinstance(auth, httpx2.Auth), "auth", auth, wanted)
        self.tokens: dict[str, None] = {}
        self._auth = auth
        self._variables = contextvars.copy_context()

    async def send(self, request: httpx2.Request, exchange: SendRequest) -> httpx2.Response:
        method = method_of(request)
        is_farewell = request.method == "DELETE" or method == "notifications/cancelled"
        if is_farewell:  # or a stop would begin the very sign-in that it ended
            request.extensions[_NO_PROMPT] = True
        # These must still be sent once their caller has left.
        is_for_session = is_farewell or (request.method == "POST" and method is None)
        caller = None if is_for_session else current_caller.get()
        flow = _Flow(self._auth, request, exchange, self._keep_token)

        async def run() -> httpx2.Response:
            # One loop for every request, as the object's locks and clients belong to it.
            asyncio_caller.set(self._variables.get(asyncio_caller))
            _is_signing.set(True)
            return await on_its_loop(flow)

        try:
            return await (run_for([caller], run) if caller else run_with(self._variables, run))
        except BaseException as error:
            if flow.response is not None:
                await close_quietly(flow.response)
            if not isinstance(error, Exception) or error is flow.network_error:
                raise
            kind = RefusedError if flow.may_have_run else SignInError
            failure = kind(f"The sign-in failed: {_safe_text(error)}", request=request)
        raise failure  # outside the handler, whose error may quote a token

    def _keep_token(self, before: set[str], request: httpx2.Request) -> None:
        for token in _possible_tokens(request) - before:
            self.tokens.pop(token, None)
            self.tokens[token] = None
        while len(self.tokens) > _KEPT_TOKENS:
            del self.tokens[next(iter(self.tokens))]


class _Flow:
    """One request's flow. It is all one task, as providers hold a lock from step to step."""

    def __init__(
        self,
        auth: httpx2.Auth,
        request: httpx2.Request,
        exchange: SendRequest,
        on_sending: Callable[[set[str], httpx2.Request], None],
    ) -> None:
        self.response: httpx2.Response | None = None
        self.network_error: Exception | None = None
        self.may_have_run = False
        self._auth, self._request, self._exchange = auth, request, exchange
        self._on_sending = partial(on_sending, _possible_tokens(request))

    def __await__(self) -> Generator[Any, None, httpx2.Response]:
        # `on_its_loop` keeps our own coroutines on Trio, but this one awaits the user's code.
        return self._follow().__await__()

    async def _follow(self) -> httpx2.Response:
        async with aclosing(self._auth.async_auth_flow(self._request)) as steps:
            outgoing = await anext(steps)
            for _ in range(_MAX_REQUESTS):
                response = await run_on_trio(partial(self._send, outgoing))
                try:
                    outgoing = await steps.asend(response)
                except StopAsyncIteration:
                    return response
        raise RefusedError(f"It took more than {_MAX_REQUESTS} requests.")

    async def _send(self, outgoing: httpx2.Request) -> httpx2.Response:
        if self.response is not None:
            await self.response.aread()  # a provider may come back to an earlier reply
        self._on_sending(outgoing)
        is_to_server = outgoing is self._request or outgoing.url == self._request.url
        self.may_have_run |= is_to_server
        try:
            self.response = await self._exchange(outgoing)
        except httpx2.RequestError as error:
            self.network_error = error if is_to_server else None
            raise
        if is_to_server:
            self.may_have_run = self.response.status_code not in (401, 403)
        return self.response


def _possible_tokens(request: httpx2.Request) -> set[str]:
    headers = [value for name, value in request.headers.items() if name not in _PLAIN_HEADERS]
    query = [value for _, value in request.url.params.multi_items()]
    return {*(value.rpartition(" ")[2] for value in headers), *query}


def _safe_text(error: Exception) -> str:
    """The SDK's `OAuthError` never quotes a secret. Any other error's text may."""
    if isinstance(error, OAuthError | RefusedError):
        return printable(str(error))
    if isinstance(error, OAuthFlowError):
        return printable(str(error).partition(": ")[0])  # a reply's body comes after the colon
    return f"auth raised {type(error).__name__}"
