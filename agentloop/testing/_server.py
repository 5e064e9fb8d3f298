"""A loopback server that plays a script in whichever wire format it is asked in."""

import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Sequence
from http.client import responses

import h11
import trio
from trio_util import AsyncValue

from .._hosts.blocks import opens_block
from .._hosts.crossings import either_loop
from .._values import json
from .._values.checks import require_count
from .._values.errors import ModelError, format_size
from .._values.groups import bare_errors
from .._values.limits import Limits
from .._wire.request import Request
from ._formats import CHAT, choose_format, read_request
from ._formats.writing import Writer
from ._script import (
    Item,
    ReplyFunction,
    Script,
    ScriptedReply,
    ScriptExhaustedError,
    Wait,
    estimate_input,
)

_MAX_REQUEST_BYTES = Limits().max_request_bytes
_MAX_UNREAD = 2**20


class Connection:
    """The server's end of one HTTP/1.1 connection. Raises `BrokenResourceError` after a hang-up."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream = stream
        self._http = h11.Connection(h11.SERVER)
        self._is_head = False

    async def read_request(self, max_bytes: int) -> tuple[h11.Request, bytearray]:
        """The next request and its body, or a `ModelError` to refuse it with."""
        head = await self._next_event()
        if not isinstance(head, h11.Request):
            raise trio.BrokenResourceError
        self._is_head = head.method == b"HEAD"
        _check_size(int(dict(head.headers).get(b"content-length", 0)), max_bytes)
        if self._http.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        while isinstance(event := await self._next_event(), h11.Data):
            _check_size(len(body) + len(event.data), max_bytes)
            body += event.data
        return head, body

    async def wait_for_hangup(self) -> None:
        """Return when the client leaves. What it sends meanwhile is kept for the next request."""
        unread = len(self._http.trailing_data[0])
        with contextlib.suppress(trio.BrokenResourceError):
            while unread <= _MAX_UNREAD and (data := await self._stream.receive_some()):
                self._http.receive_data(bytes(data))
                unread += len(data)

    async def begin(self, status: int, headers: Sequence[tuple[str, str]]) -> None:
        if self._http.their_state in (h11.IDLE, h11.SEND_BODY, h11.ERROR):
            headers = [*headers, ("connection", "close")]
        reason = responses.get(status, "")
        await self._send(h11.Response(status_code=status, headers=list(headers), reason=reason))

    async def write(self, data: bytes) -> None:
        if data:
            await self._send(h11.Data(data=data))

    async def end(self, data: bytes = b"") -> None:
        last = [h11.Data(data=data)] if data and not self._is_head else []
        await self._send(*last, h11.EndOfMessage())

    def start_next(self) -> bool:
        """Get ready for another request, or say that the connection cannot carry one."""
        if self._http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            return False
        self._http.start_next_cycle()
        self._is_head = False
        return True

    async def discard_rest(self, max_bytes: int) -> None:
        """Closing with unread input resets the connection, and the client loses our refusal."""
        with trio.move_on_after(1):
            while max_bytes > 0 and (data := await self._stream.receive_some()):
                max_bytes -= len(data)

    async def _next_event(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(bytes(await self._stream.receive_some()))
        except h11.RemoteProtocolError as error:
            raise ModelError(
                "The request is not valid HTTP.", kind="bad_request", status=error.error_status_hint
            ) from None
        return event

    async def _send(self, *events: h11.Event) -> None:
        await self._stream.send_all(b"".join(self._http.send(event) or b"" for event in events))


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ModelError(
            f"The request passed {format_size(max_bytes)}, this server's max_request_bytes.",
            kind="bad_request",
            status=413,
        )


class ModelServer:
    """The running server that `open_model_server` gives, and the record of what it was sent.

    Point a model at `base_url`, run the agent, and then assert on `requests` and `headers`, which
    stay readable after the block. The server accepts any key and any model's name. It runs on the
    event loop that opened it, so a sync call inside its block, such as `run_sync`, gets no answer.

    Attributes:
        base_url: Such as `http://127.0.0.1:PORT/v1`. The same one serves every wire format, as the
            `base_url=` of a shipped model or of a vendor's SDK that streams.
        requests: A `Request` for each one that could be decoded, retries included, in the order of
            arrival. Whatever the format, it has the `messages`, `instructions`, `tools`,
            `tool_choice` and `output_schema` that were sent. Empty with `record=False`.
        headers: For each of `requests`, a dict of its HTTP headers, named in lower case.
        connections: How many connections were accepted. Each is kept alive for more requests.
    """

    def __init__(self, script: Script, *, port: int, max_request_bytes: int) -> None:
        self.base_url = f"http://127.0.0.1:{port}/v1"
        self.requests: list[Request] = script.requests
        self.headers: list[dict[str, str]] = []
        self.connections = 0
        self._script = script
        self._max_request_bytes = max_request_bytes
        self._open = AsyncValue(0)
        self._numbers = itertools.count(1)

    @property
    def open_connections(self) -> int:
        """How many connections are open now."""
        return int(self._open.value)

    @either_loop
    async def wait_disconnected(self) -> None:
        """Wait until no connection is open, as when a stopped turn has hung up."""
        await self._open.wait_value(0)

    async def _serve(self, stream: trio.SocketStream) -> None:
        self.connections += 1
        self._open.value += 1
        connection = Connection(stream)
        try:
            while await self._serve_request(connection) and connection.start_next():
                pass
        finally:
            self._open.value -= 1

    async def _serve_request(self, connection: Connection) -> bool:
        """Answer one request, and say whether the client is still there."""
        with contextlib.suppress(trio.BrokenResourceError):
            try:
                head, body = await connection.read_request(self._max_request_bytes)
            except ModelError as error:
                await _refuse(connection, error, CHAT.writer)
                await connection.discard_rest(_MAX_REQUEST_BYTES)
                return False
            with bare_errors():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_cancel_on_hangup, connection, nursery.cancel_scope)
                    await self._answer(connection, head, body)
                    nursery.cancel_scope.cancel()
                    return True
        return False

    async def _answer(self, connection: Connection, head: h11.Request, body: bytearray) -> None:
        format = CHAT
        try:
            path = head.target.decode().partition("?")[0]
            format, named = choose_format(head.method.decode(), path)
            model, request = read_request(format, named, body)
            body.clear()
            if self._script.record:
                self.headers.append({k.decode(): v.decode("latin-1") for k, v in head.headers})
            items = await self._script.reply_to(request)
        except ScriptExhaustedError as error:
            await _refuse(connection, ModelError(str(error), kind="bad_request"), format.writer)
        except ModelError as error:
            await _refuse(connection, error, format.writer)
        else:
            tokens = estimate_input(request)
            writer = format.writer(model, items, number=next(self._numbers), input_tokens=tokens)
            await _play(connection, items, writer)


async def _cancel_on_hangup(connection: Connection, scope: trio.CancelScope) -> None:
    await connection.wait_for_hangup()
    scope.cancel()


def _as_model_error(error: BaseException) -> ModelError:
    if isinstance(error, ModelError):
        return error
    return ModelError(f"{type(error).__name__}: {error}", kind="server")


async def _refuse(connection: Connection, error: ModelError, writer: type[Writer]) -> None:
    body = json.dumps(writer.error_body(error))
    headers = [("content-type", "application/json"), ("content-length", str(len(body)))]
    await connection.begin(writer.describe(error)[0], headers + writer.error_headers(error))
    await connection.end(body)


async def _play(connection: Connection, items: Sequence[Item], writer: Writer) -> None:
    if items and isinstance(items[0], BaseException):
        error = _as_model_error(items[0])
        # No status means a cut or garbled stream to a client, so those are played as one.
        if error.status or error.kind not in ("network", "protocol"):
            await _refuse(connection, error, type(writer))
            return
    await connection.begin(
        200, [("content-type", writer.content_type), ("cache-control", "no-cache")]
    )
    await connection.write(writer.begin())
    for item in items:
        if isinstance(item, BaseException):
            error = _as_model_error(item)
            if error.kind == "protocol":
                await connection.end(writer.garbled_event())
            elif error.kind != "network":  # a response left unfinished closes its connection
                await connection.end(writer.error_event(error))
            return
        if isinstance(item, Wait):
            await trio.sleep(item.seconds)
        else:
            await connection.write(writer.write(item))
    await connection.end(writer.end())


@opens_block
async def open_model_server(
    *replies: ScriptedReply | ReplyFunction,
    record: bool = True,
    max_request_bytes: int = _MAX_REQUEST_BYTES,
) -> AsyncIterator[ModelServer]:
    """Serve a script, as `ScriptedModel` takes it, on a free loopback port.

    It speaks Chat Completions, Responses, Anthropic's Messages, Gemini and Bedrock's
    ConverseStream, also at Vertex AI's URLs, and chooses by how a request's path ends.

    Leaving the block closes every connection. If a reply function raises anything but a
    `ModelError`, the block is cancelled and raises it.

    Formats lose what they cannot carry. In OpenAI's two, every result arrives as `"ok"`, and Chat
    has no reasoning signature. Responses and Bedrock give usage only at the end. Bedrock has no
    reasoning count, and shows a `tool_choice` of `"auto"` or `"none"` as `None`. Gemini has no
    cache writes, plays broken JSON as `MALFORMED_FUNCTION_CALL`, and `"quota"` as status 402.
    Only Anthropic's has `Finish("continue")`.

    Args:
        *replies: One for each request, retries included; or one function.
        record: Whether to keep the requests.
        max_request_bytes: A larger body gets status 413.
    """
    require_count("max_request_bytes", max_request_bytes)
    script = Script(replies, record=record)
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    with listener.socket, bare_errors():
        port = listener.socket.getsockname()[1]
        server = ModelServer(script, port=port, max_request_bytes=max_request_bytes)
        async with trio.open_nursery() as nursery:
            serve = functools.partial(trio.serve_listeners, handler_nursery=nursery)
            await nursery.start(serve, server._serve, [listener], name="model server")  # noqa: SLF001
            yield server
            nursery.cancel_scope.cancel()
