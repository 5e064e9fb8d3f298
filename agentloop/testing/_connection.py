"""The server's end of one HTTP/1.1 connection."""

from collections.abc import Sequence
from http.client import responses

import h11
import trio

from .._values.errors import ModelError, format_size

_MAX_UNREAD = 2**20


class Connection:
    """Raises `trio.BrokenResourceError` once the client has gone."""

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
        try:
            while unread <= _MAX_UNREAD and (data := await self._stream.receive_some()):
                self._http.receive_data(bytes(data))
                unread += len(data)
        except trio.BrokenResourceError:
            pass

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
