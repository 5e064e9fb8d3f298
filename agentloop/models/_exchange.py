"""One request to a model's server, and the reading of its response."""

import re
import ssl
from collections.abc import Mapping

import attrs
import httpx

from .._http.connections import Connections
from .._http.inflate import ACCEPT_ENCODING
from .._http.reads import Body, read_start, refuse_declared_size
from .._http.sending import post, route_of
from .._values.errors import ConfigError, ModelError, UnreadableBodyError
from .._values.limits import reply_too_large
from .._wire import failures
from .._wire.format import Decoder, FrameDecoder
from .._wire.reader import ResponseReader
from ._descriptors import out_of_descriptors
from ._endpoint import public_url, secrets_in, split_url
from ._streamed import StreamedReply
from ._watchdog import Watchdog

_HEADERS = {
    "accept": "text/event-stream, application/json",
    "accept-encoding": ACCEPT_ENCODING,
    "content-type": "application/json",
    "user-agent": "agentloop",
}
_SECRET_HEADER = re.compile("auth|key|token|secret|cookie")
_STREAM_TYPE = re.compile("event-?stream", re.IGNORECASE)  # server-sent events, or AWS's frames
_ERROR_BODY_BYTES = 64 * 2**10
_ERROR_BODY_SECONDS = 5.0
# httpcore lets some of the socket's and TLS's own errors through.
_TRANSPORT_ERRORS = (httpx.HTTPError, OSError, UnreadableBodyError)
_NOT_WORKED_ON = (
    ConfigError,
    httpx.ConnectError,
    httpx.ConnectTimeout,
    httpx.HTTPStatusError,
    httpx.PoolTimeout,
    httpx.ProxyError,
)


def parse_url(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
        parsed.host.encode("idna")  # as the resolver will
        return parsed
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise ConfigError(
        "The model's URL has an invalid host or path.",
        next_action="Set base_url= to the API's root, such as http://localhost:8080/v1.",
    )


@attrs.define(kw_only=True, repr=False, eq=False)
class Exchange:
    """Runs once. Its errors may quote the server, so the caller must scrub them."""

    _url: httpx.URL
    _headers: Mapping[str, str]
    _body: bytes
    _via: Connections | httpx.AsyncClient
    _reply: StreamedReply
    _decoder: Decoder
    _max_bytes: int
    _connect_timeout: float
    _idle_timeout: float
    _progress_timeout: float

    async def run(self) -> None:
        """Send the request and write the whole reply, or raise an `AgentloopError`."""
        decoder, reply = self._decoder, self._reply
        watchdog = Watchdog(decoder, self._idle_timeout, self._progress_timeout)
        response = reader = None
        try:
            with watchdog.scope:
                response = await self._send()
                if response.is_success:
                    async with Body(response) as body:
                        reader = self._make_reader(response)
                        watchdog.heard()
                        while piece := await body.read():
                            reader.feed(piece)
                            del piece  # or it is held until the next one comes
                            watchdog.heard()
                            if not reply.flush_nowait():
                                await watchdog.flush(reply)
        except _TRANSPORT_ERRORS as error:
            if not decoder.complete:
                raise self._explain(error) from None
        finally:
            if reader is not None:
                reader.settle_usage()
        if response is not None and not response.is_success:
            raise await self._read_failure(response)
        if reader is None or (watchdog.scope.cancelled_caught and not decoder.complete):
            raise watchdog.error(self._server)
        try:
            reader.finish()
        finally:
            reader.settle_usage()  # the last event may be read only now
        if not reply.flush_nowait():
            await reply.flush()

    def route_secrets(self) -> list[str]:
        """The credentials of the caller's client, or of the proxy if one was used."""
        if isinstance(client := self._via, httpx.AsyncClient):
            found = [value for name, value in client.headers.items() if _SECRET_HEADER.search(name)]
            tokens = [value.partition(" ")[2] for value in found]
            return [*found, *tokens, *client.params.values()]
        try:
            return secrets_in(split_url(self._proxy))
        except ValueError:  # no request went through a proxy whose URL is invalid
            return []

    @property
    def _server(self) -> str:
        return public_url(split_url(str(self._url)))

    @property
    def _proxy(self) -> str:
        return route_of(self._via, self._url).proxy if isinstance(self._via, Connections) else ""

    async def _send(self) -> httpx.Response:
        if isinstance(self._via, httpx.AsyncClient) and self._via.is_closed:
            raise ConfigError(
                "The model's client= has been closed.",
                next_action="Keep it open while turns run, or leave client= out.",
            )
        self._reply.is_sent = True
        try:
            response = await post(
                self._url,
                {**_HEADERS, **self._headers},
                self._body,
                via=self._via,
                connect_timeout=self._connect_timeout,
                on_resend=self._reply.note_resend,
            )
        except _NOT_WORKED_ON:
            self._reply.is_sent = False
            raise
        finally:
            self._body = b""
        self._reply.is_sent = response.is_success
        return response

    def _make_reader(self, response: httpx.Response) -> ResponseReader:
        if isinstance(self._decoder, FrameDecoder):  # Bedrock names its reply only in a header
            request_id = response.headers.get("x-amzn-requestid", "")
            self._reply.response_id = failures.printable(request_id, limit=100) or None
        content_type = response.headers.get("content-type", "")
        if not _STREAM_TYPE.search(content_type):
            refuse_declared_size(response, self._max_bytes, reply_too_large)
        return ResponseReader(self._decoder, content_type=content_type, max_bytes=self._max_bytes)

    async def _read_failure(self, response: httpx.Response) -> ModelError:
        seconds = min(_ERROR_BODY_SECONDS, self._idle_timeout)
        body = await read_start(response, max_bytes=_ERROR_BODY_BYTES, seconds=seconds)
        return failures.from_response(response.status_code, dict(response.headers), body)

    def _explain(self, error: Exception) -> ModelError:
        if isinstance(error, UnreadableBodyError):
            return ModelError(
                error.message,
                kind="network" if error.code == "body_truncated" else "protocol",
                next_action='Try again, or set extra_headers={"Accept-Encoding": "identity"}.',
            )
        if isinstance(error, httpx.HTTPStatusError):  # from a hook on the caller's client
            response = error.response
            return failures.from_response(response.status_code, dict(response.headers), b"")
        if isinstance(error, httpx.ConnectTimeout):
            through = " through the proxy" if self._proxy else ""
            return ModelError(
                f"Could not connect to {self._server}{through} in {self._connect_timeout:g} s.",
                kind="network",
                details={"setting": "connect_timeout"},
                next_action="Check the host and port in base_url=, and any proxy or firewall. "
                "If the network is just slow, raise the model's connect_timeout=.",
            )
        cause = _root_cause(error)
        if explained := out_of_descriptors(cause):
            return explained
        reason = (str(cause) or type(cause).__name__)[:300].rstrip(".")
        remedy, retryable = "", True
        if isinstance(cause, ssl.SSLCertVerificationError):
            problem, retryable = f"The TLS certificate of {self._server} was refused", False
            remedy = (
                "Check the host in base_url=. To trust a private authority, "
                "set SSL_CERT_FILE to its PEM file."
            )
        elif isinstance(cause, ssl.SSLError) and _is_handshake_refusal(error, cause):
            problem, retryable = f"The TLS handshake with {self._server} failed", False
            remedy = "If the server speaks plain HTTP, begin base_url= with http://."
        elif isinstance(error, httpx.ProxyError | httpx.ConnectError) and self._proxy:
            problem = f"Could not reach {self._server} through the proxy"
            retryable = not reason.startswith(("403", "407"))
            remedy = (
                f"Check {self._url.scheme.upper()}_PROXY and ALL_PROXY, "
                f"or add {self._url.host} to NO_PROXY."
            )
        elif isinstance(error, httpx.ConnectError):
            problem = f"Could not connect to {self._server}"
            remedy = "Check that the server is running, and the host and port in base_url=."
        else:
            problem = f"The connection to {self._server} failed before the reply was whole"
        return ModelError(
            f"{problem}: {reason}.", kind="network", retryable=retryable, next_action=remedy
        )


def _is_handshake_refusal(error: Exception, cause: ssl.SSLError) -> bool:
    """Tell a peer that cannot speak our TLS from one that merely hung up."""
    hung_up = isinstance(cause, ssl.SSLEOFError | ssl.SSLSyscallError | ssl.SSLZeroReturnError)
    return isinstance(error, httpx.ConnectError) and not hung_up


def _root_cause(error: BaseException) -> BaseException:
    """The error that says why: httpx's own often has no text."""
    for _ in range(16):
        if isinstance(error, ssl.SSLError):
            break
        if isinstance(error, BaseExceptionGroup):
            inner: object = error.exceptions[0]
        elif error.__cause__ is None and error.args and isinstance(error.args[0], Exception):
            inner = error.args[0]  # httpcore's pool drops the cause, but it is also the argument
        else:
            inner = error.__cause__
        if not isinstance(inner, Exception):
            break
        error = inner
    return error
