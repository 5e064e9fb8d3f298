"""The transport for the usual case: one connection, straight to the server, over HTTP/1.1.

It costs a fraction of httpcore's CPU time. Proxies, a caller's own client, and a process in which
anything has patched httpx's transport, as tracing and mocks do, stay on httpcore.
"""

import atexit
import errno
import functools
import ipaddress
import os
import socket
import ssl
import sys
import time
import types
from collections.abc import Awaitable, Callable, Mapping
from typing import Literal, Self

import trio
from trio.lowlevel import wait_readable, wait_writable

from .parsing import ResponseParser, asks_to_close
from .values import URL, ConnectError, ConnectTimeout, LocalProtocolError, ReadError

_READ_BYTES = 64 * 2**10
UPLOAD_BYTES = 256 * 2**10


@functools.lru_cache(maxsize=64)
def _family_of(host: str) -> socket.AddressFamily | None:
    """`None` if the host is a name, or an address with a zone, and so has to be looked up."""
    try:
        version = ipaddress.ip_address(host).version
    except ValueError:
        return None
    return None if "%" in host else socket.AF_INET if version == 4 else socket.AF_INET6


async def _open_stream(host: str, port: int) -> trio.SocketStream:
    """Trio races a name's addresses in tasks of their own, which a lone address does not need."""
    if (family := _family_of(host)) is None:
        return await trio.open_tcp_stream(host, port)
    lone = trio.socket.socket(family)
    try:
        await lone.connect((host, port))
        return trio.SocketStream(lone)  # which sets the same TCP options for both
    except BaseException:
        lone.close()
        raise


class Socket:
    """A connection, with or without TLS, for one task at a time. Its methods raise `OSError`.

    Trio's streams try a call, yield, and only then wait. A streamed reply nearly always has to
    wait, so waiting first saves a system call and a trip through the scheduler for each delta.
    """

    __slots__ = ("_ending", "_is_tls", "_socket")

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._is_tls = False
        # How TLS ended, if a read met that behind some data. OpenSSL reports it only once.
        self._ending: Literal["clean"] | OSError | None = None

    @classmethod
    async def connect(cls, host: str, port: int, context: ssl.SSLContext | None) -> Self:
        stream = await _open_stream(host, port)
        self = cls(socket.socket(fileno=stream.socket.detach()))
        try:
            self._socket.setblocking(False)
            if context is not None:
                await self._start_tls(context, host)
        except BaseException:
            self.close()
            raise
        return self

    async def _start_tls(self, context: ssl.SSLContext, host: str) -> None:
        self._is_tls = True
        self._socket = secure = context.wrap_socket(
            self._socket,
            server_hostname=host,
            do_handshake_on_connect=False,
            suppress_ragged_eofs=False,
        )
        while True:
            try:
                return secure.do_handshake()
            except ssl.SSLWantReadError:
                wait = wait_readable
            except ssl.SSLWantWriteError:
                wait = wait_writable
            await wait(secure)

    async def send_all(self, data: bytes) -> None:
        """A checkpoint only if it has to wait, though it sends nothing once cancelled."""
        await trio.lowlevel.checkpoint_if_cancelled()
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self._socket.send(rest) :]
                continue
            except (BlockingIOError, ssl.SSLWantWriteError):
                wait = wait_writable
            except ssl.SSLWantReadError:
                wait = wait_readable
            await wait(self._socket)

    async def receive(self) -> bytes:
        """Some bytes, or none at the end of the connection. Always a checkpoint."""
        wait = wait_readable
        while self._ending is None:
            await wait(self._socket)
            try:
                if not self._is_tls:
                    return self._socket.recv(_READ_BYTES)
                if data := self._read_records():
                    return data
            except (BlockingIOError, ssl.SSLWantReadError):
                wait = wait_readable
            except ssl.SSLWantWriteError:
                wait = wait_writable
        await trio.lowlevel.checkpoint()
        if self._ending == "clean":
            return b""
        raise self._ending

    def _read_records(self) -> bytes:
        """A read gives one whole TLS record, of 16 KiB at most, however many have arrived."""
        records, size = [], 0
        try:
            while size < _READ_BYTES - 2**14:
                if not (data := self._socket.recv(_READ_BYTES)):
                    self._ending = "clean"
                    break
                records.append(data)
                size += len(data)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            if not records:
                raise
        except OSError as error:
            self._ending = self._ending_for(error)
        return b"".join(records)

    def _ending_for(self, error: OSError) -> Literal["clean"] | OSError:
        """Many servers hang up without closing TLS first, which httpcore takes as a clean end."""
        if not isinstance(error, ssl.SSLEOFError):
            return error
        if not error.reason:  # Before 3.13, Python reports a reset in this way too.
            try:
                self._socket.getpeername()
            except OSError:
                return ConnectionResetError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))
        return "clean"

    def is_quiet(self) -> bool:
        """An idle connection that has anything to read has been closed, or is out of step."""
        if self._ending is not None:
            return False
        try:
            self._socket.recv(1)
        except (BlockingIOError, ssl.SSLWantReadError):
            return True
        except OSError:
            pass
        return False

    def close(self, *, is_spare: bool = False) -> None:
        """A spare belongs to no Trio run, and a forked child must not touch its parent's."""
        self._ending = None  # an error's traceback refers back to us
        if self._socket.fileno() >= 0:
            if not is_spare:
                trio.lowlevel.notify_closing(self._socket)
            self._socket.close()


_KEEP_ALIVE_SECONDS = 60

_Address = tuple[str, int, ssl.SSLContext | None]


class _Spares:
    """Idle TLS connections that outlive their turns, for any thread and any Trio run.

    No task watches them, so an old one is closed when another is next kept or wanted. There is no
    lock for a fork to copy: a socket belongs to whoever pops it.
    """

    def __init__(self) -> None:
        self._capacity = 8
        # Oldest first. Each expires by the wall clock, which goes on while a machine is suspended.
        self._idle: dict[Socket, tuple[_Address, int, float]] = {}

    def keep(self, address: _Address, socket: Socket, seconds: float) -> None:
        self._idle[socket] = address, os.getpid(), time.time() + seconds
        self._prune(self._capacity)

    def take(self, address: _Address) -> Socket | None:
        self._prune(self._capacity)
        for spare, (to, _, _) in reversed(self._idle.copy().items()):
            if to == address and self._idle.pop(spare, None) is not None:
                return spare
        return None

    def _prune(self, room: int) -> None:
        for rank, (spare, (_, pid, expiry)) in enumerate(reversed(self._idle.copy().items())):
            is_fit = pid == os.getpid() and time.time() < expiry
            if not (is_fit and rank < room) and self._idle.pop(spare, None) is not None:
                spare.close(is_spare=True)  # sends nothing, so a parent's copy still works

    def clear(self) -> None:
        self._prune(0)

    def close(self) -> None:
        self._capacity = 0  # a later exit handler may yet run a turn
        self.clear()


_spares = _Spares()
atexit.register(_spares.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_spares.clear)


def is_httpx_patched() -> bool:
    for name, owner in ("httpx", "AsyncHTTPTransport"), ("httpcore", "AsyncConnectionPool"):
        if (package := sys.modules.get(name)) is None:
            continue
        method = vars(getattr(package, owner, object)).get("handle_async_request")
        if type(method) is not types.FunctionType:
            return True
        if not method.__code__.co_filename.startswith(package.__path__[0] + os.sep):
            return True
    return False


class DirectTransport:
    """Serves one request at a time. The connection is kept only after a whole, clean response.

    Attributes:
        is_unanswered: The latest request went over a kept connection, and no byte has come back.
    """

    def __init__(self, host: str, port: int, context: ssl.SSLContext | None) -> None:
        self.is_unanswered = False
        self._address = host, port, context
        self._idle: Socket | None = None
        self._idle_until = 0.0

    async def post(
        self, url: URL, headers: Mapping[str, str], body: bytes, connect_timeout: float
    ) -> "Response":
        fields = "\r\n".join([*map(": ".join, headers.items()), "", ""]).encode("ascii")
        head = b"POST %s HTTP/1.1\r\n%s" % (url.target.encode(), fields)
        if len(head) - len(head.translate(None, b"\0\r\n")) != 2 * (len(headers) + 2):
            raise LocalProtocolError("A header has a line break in it.")
        asks_close = asks_to_close(head)
        del fields  # or each turn that waits for its model would hold them
        socket = self._take_idle() or await self._connect(connect_timeout)
        try:
            try:
                await socket.send_all(head + body[:UPLOAD_BYTES])
                for start in range(UPLOAD_BYTES, len(body), UPLOAD_BYTES):
                    await trio.lowlevel.checkpoint()  # a fast reader never makes us wait
                    await socket.send_all(body[start : start + UPLOAD_BYTES])
            except OSError:  # it may have refused the request before reading it all: read why
                asks_close = True
            del head
            parser, rest = ResponseParser(), await socket.receive()
            self.is_unanswered &= not rest
            rest = parser.feed_head(rest)
            while not parser.status:
                rest = parser.feed_head(await socket.receive())
        except BaseException as error:
            socket.close()
            if isinstance(error, OSError):
                raise ReadError(str(error)) from error
            raise
        parser.keeps_alive &= not asks_close
        return Response(self, socket, parser, rest)

    def _take_idle(self) -> Socket | None:
        socket, self._idle = self._idle, None
        if socket and not (trio.current_time() < self._idle_until and socket.is_quiet()):
            socket.close()
            socket = None
        self.is_unanswered = socket is not None
        return socket

    async def _connect(self, seconds: float) -> Socket:
        with trio.move_on_after(seconds):
            try:
                return await Socket.connect(*self._address)
            except OSError as error:
                raise ConnectError(str(error)) from error
        raise ConnectTimeout("Connecting took too long.")

    def keep(self, socket: Socket) -> None:
        self._idle, self._idle_until = socket, trio.current_time() + _KEEP_ALIVE_SECONDS

    def set_aside(self) -> None:
        """Leave an idle connection to a later turn, if that saves a TLS handshake."""
        socket, (_, _, context) = self._idle, self._address
        if socket is not None and context is not None and socket.is_quiet():
            self._idle = None
            _spares.keep(self._address, socket, self._idle_until - trio.current_time())

    @classmethod
    def from_spare(cls, host: str, port: int, context: ssl.SSLContext) -> Self | None:
        """One on a connection that was set aside, and that trusted the same certificates."""
        if (socket := _spares.take((host, port, context))) is None:
            return None
        self = cls(host, port, context)
        self.keep(socket)
        return self

    async def aclose(self) -> None:
        socket, self._idle = self._idle, None
        if socket is not None:
            socket.close()


class Response:
    """Its head, and an iterator of its raw body. Closing neither waits nor raises."""

    on_close: Callable[[], Awaitable[None]]

    def __init__(
        self, transport: DirectTransport, socket: Socket, parser: ResponseParser, rest: bytes
    ) -> None:
        self.status_code = parser.status
        self.is_success = 200 <= parser.status < 300
        self.headers = parser.take_headers()
        self._transport = transport
        self._socket: Socket | None = socket
        self._parser = parser
        self._rest = rest

    @property
    def has_arrived(self) -> bool:
        """Whether what is left of it can be read without waiting."""
        return self._parser.is_complete

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        parser = self._parser
        if self._rest:
            rest, self._rest = self._rest, b""
            if body := parser.feed_body(rest):
                return body
        while not parser.is_complete:
            parser.raise_if_corrupt()
            if self._socket is None:
                raise trio.ClosedResourceError
            try:
                data = await self._socket.receive()
            except OSError as error:
                raise ReadError(str(error)) from error
            if body := parser.feed_body(data):
                return body
        raise StopAsyncIteration

    async def aclose(self) -> None:
        socket, self._socket = self._socket, None
        if socket is None:
            return
        if self._parser.is_complete and self._parser.keeps_alive and not self._rest:
            self._transport.keep(socket)
        else:
            socket.close()
        await self.on_close()
