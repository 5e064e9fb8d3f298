"""One request to a model's server, and the reading of its response."""

import logging
import math
import re
import ssl
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

import attrs
import trio

from .._http.connections import Connections, out_of_descriptors
from .._http.reads import ACCEPT_ENCODING, AnyResponse, Body, read_start, refuse_declared_size
from .._http.sending import post, route_of
from .._http.values import URL, errors, split_url
from .._values.errors import ConfigError, ModelError, UnreadableBodyError
from .._values.limits import reply_too_large
from .._values.secrets import Secrets
from .._wire import failures
from .._wire.format import Decoder, FrameDecoder
from .._wire.reader import ResponseReader
from ._endpoint import public_url
from ._protocol import Reply

if TYPE_CHECKING:
    import httpx

_HEADERS = {
    "accept": "text/event-stream, application/json",
    "accept-encoding": ACCEPT_ENCODING,
    "content-type": "application/json",
    "user-agent": "agentloop",
}
_STREAM_TYPE = re.compile("event-?stream", re.IGNORECASE)  # server-sent events, or AWS's frames
_ERROR_BODY_BYTES = 64 * 2**10
_ERROR_BODY_SECONDS = 5.0
_NOT_WORKED_ON = "ConnectError", "ConnectTimeout", "HTTPStatusError", "PoolTimeout", "ProxyError"


def parse_url(url: str) -> URL:
    try:
        parsed = URL.parse(url)
        parsed.host.encode("idna")  # as the resolver will
        return parsed
    except ValueError:
        pass
    raise ConfigError(
        "The model's URL has an invalid host or path.",
        next_action="Set base_url= to the API's root, such as http://localhost:8080/v1.",
    )


@attrs.define(kw_only=True, repr=False, eq=False)
class HTTPCall:
    """Runs once. Its errors may quote the server, so the caller must scrub them."""

    _url: URL
    _headers: Mapping[str, str]
    _body: bytes
    _via: "Connections | httpx.AsyncClient"
    _reply: Reply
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
                response = watchdog.response = await self._send()
                if response.is_success:
                    async with Body(response) as body:
                        reader = self._make_reader(response)
                        watchdog.heard()
                        async for piece in body:
                            reader.feed(piece)
                            del piece  # or it is held until the next one comes
                            watchdog.heard()
                            if not reply.flush_nowait():
                                await watchdog.flush(reply)
        # httpcore lets some of the socket's and TLS's own errors through.
        except errors("HTTPError", also=(OSError, UnreadableBodyError)) as error:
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

    def route_secrets(self) -> Secrets:
        """The credentials of the caller's client, or of the proxy if one was used."""
        if not isinstance(client := self._via, Connections):
            return Secrets(client.params.values()).add_headers(client.headers, by_name=True)
        try:
            return Secrets().add_url(split_url(self._proxy))
        except ValueError:  # no request went through a proxy whose URL is invalid
            return Secrets()

    @property
    def _server(self) -> str:
        return public_url(split_url(str(self._url)))

    @property
    def _proxy(self) -> str:
        return route_of(self._via, self._url).proxy if isinstance(self._via, Connections) else ""

    async def _send(self) -> AnyResponse:
        if not isinstance(self._via, Connections) and self._via.is_closed:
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
        except errors(*_NOT_WORKED_ON, also=(ConfigError,)):
            self._reply.is_sent = False
            raise
        finally:
            self._body = b""
        self._reply.is_sent = response.is_success
        return response

    def _make_reader(self, response: AnyResponse) -> ResponseReader:
        if isinstance(self._decoder, FrameDecoder):  # Bedrock names its reply only in a header
            request_id = response.headers.get("x-amzn-requestid", "")
            self._reply.response_id = failures.printable(request_id, limit=100) or None
        content_type = response.headers.get("content-type", "")
        if not _STREAM_TYPE.search(content_type):
            refuse_declared_size(response, self._max_bytes, reply_too_large)
        return ResponseReader(self._decoder, content_type=content_type, max_bytes=self._max_bytes)

    async def _read_failure(self, response: AnyResponse) -> ModelError:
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
        if isinstance(error, errors("HTTPStatusError")):  # from a hook on the caller's client
            response = error.response  # type: ignore[attr-defined]
            return failures.from_response(response.status_code, dict(response.headers), b"")
        if isinstance(error, errors("ConnectTimeout")):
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
                f"set {self._url.ca_variable} to its PEM file."
            )
        elif isinstance(cause, ssl.SSLError) and _is_handshake_refusal(error, cause):
            problem, retryable = f"The TLS handshake with {self._server} failed", False
            remedy = "If the server speaks plain HTTP, begin base_url= with http://."
        elif isinstance(error, errors("ProxyError", "ConnectError")) and self._proxy:
            problem = f"Could not reach {self._server} through the proxy"
            retryable = not reason.startswith(("403", "407"))
            remedy = (
                f"Check {self._url.scheme.upper()}_PROXY and ALL_PROXY, "
                f"or add {self._url.host} to NO_PROXY."
            )
        elif isinstance(error, errors("ConnectError")):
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
    return isinstance(error, errors("ConnectError")) and not hung_up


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


# A whole reply may still be followed by its usage.
_USAGE_GRACE = 2.0
# After the stream's last event, only the chance to use the connection again is at stake.
_END_GRACE = 0.25


class Watchdog:
    """Cancels `scope` when a response has been silent, or added nothing, for too long."""

    def __init__(self, decoder: Decoder, idle_timeout: float, progress_timeout: float) -> None:
        self.response: AnyResponse | None = None
        self._clock = trio.lowlevel.current_clock()  # read for every chunk
        self._decoder = decoder
        self._idle_timeout = idle_timeout
        self._progress_timeout = progress_timeout
        # Moving a deadline is costly, so a timeout may come up to twice this early.
        self._slack = min(idle_timeout, progress_timeout, 200) / 1000
        self._progress = (decoder.reply.progress, False, False)
        now = self._clock.current_time()
        self._fresh_until = now + self._slack
        self._idle_due, self._progress_due = now + idle_timeout, now + progress_timeout
        self._armed = min(self._idle_due, self._progress_due)
        self.scope = trio.CancelScope(deadline=self._armed)

    def heard(self) -> None:
        """Note that bytes have arrived and been decoded."""
        now, decoder = self._clock.current_time(), self._decoder
        before = self._progress
        self._progress = decoder.reply.progress, decoder.complete, decoder.ended
        if now < self._fresh_until and not decoder.complete:
            return  # both timeouts were reset a moment ago
        if self._progress != before:
            self._fresh_until = now + self._slack
            if decoder.ended and getattr(self.response, "has_arrived", False):
                return  # nothing is left to wait for
            patience = _USAGE_GRACE if decoder.complete else self._progress_timeout
            self._progress_due = now + (_END_GRACE if decoder.ended else patience)
        self._idle_due = now + self._idle_timeout
        due = min(self._idle_due, self._progress_due)
        if abs(due - self._armed) > self._slack:
            self.scope.deadline = self._armed = due

    async def flush(self, reply: Reply) -> None:
        """Wait for the consumer, with the clock stopped: the delay is not the server's."""
        began = trio.current_time()
        self.scope.deadline = self._armed = math.inf
        await reply.send_unsent()
        self._fresh_until = -math.inf
        self._progress_due += trio.current_time() - began
        self.heard()

    def error(self, server: str) -> ModelError:
        """Say which timeout passed."""
        if self._idle_due <= self._progress_due:
            setting, problem = "idle_timeout", f"sent nothing for {self._idle_timeout:g} s"
        else:
            setting = "progress_timeout"
            problem = f"added nothing to its reply for {self._progress_timeout:g} s"
        return ModelError(
            f"{server} {problem}.",
            kind="network",
            details={"setting": setting},
            next_action=f"Check the server. If the model is just slow, raise its {setting}=.",
        )


# A filter sees only its own logger's records, not those of that logger's children.
_LOGGERS = (
    "httpx",
    *(f"httpcore.{part}" for part in ("connection", "http11", "http2", "proxy", "socks")),
    "hpack.hpack",
    "hpack.table",
)
_SOCKS_LOGIN = re.compile(r"auth=\(.*\)")

# In a list that is emptied after the request: a task begun meanwhile keeps a copy of the context.
_finders: ContextVar[Sequence[Callable[[], Secrets]]] = ContextVar("secrets", default=())


class hidden_from_logs:
    """Hide secrets in this task's records. They are looked for only if something is logged."""

    __slots__ = ("_held", "_token")

    def __init__(self, find_secrets: Callable[[], Secrets]) -> None:
        self._held = [find_secrets]

    def __enter__(self) -> None:
        self._token = _finders.set(self._held)

    def __exit__(self, *_: object) -> None:
        self._held.clear()
        _finders.reset(self._token)


def _clean_record(record: logging.LogRecord) -> bool:
    if not (finders := tuple(_finders.get())):
        return True
    if record.name.startswith("hpack"):
        return False  # HTTP/2's headers, also compressed, in which form no key can be recognised
    if isinstance(record.args, tuple):
        import httpx  # which is what logs

        record.args = tuple(
            each.copy_with(query=None, userinfo=b"") if isinstance(each, httpx.URL) else each
            for each in record.args
        )
    message = _SOCKS_LOGIN.sub("auth=[hidden]", record.getMessage())
    record.msg, record.args = finders[0]().hide(message), ()
    return True


for _name in _LOGGERS:
    logging.getLogger(_name).addFilter(_clean_record)
