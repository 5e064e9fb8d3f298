"""A TCP connection, with or without TLS, on Trio's lowest level.

Trio's streams try a call, yield, and only then wait. A streamed reply nearly always has to wait,
so waiting first saves a system call and a trip through the scheduler for each delta.
"""

import errno
import functools
import ipaddress
import os
import socket
import ssl
from typing import Literal, Self

import trio
from trio.lowlevel import wait_readable, wait_writable

_READ_BYTES = 64 * 2**10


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
    """Its methods raise `OSError`. One task uses it at a time."""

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

    def close(self) -> None:
        self._ending = None  # an error's traceback refers back to us
        if self._socket.fileno() >= 0:
            trio.lowlevel.notify_closing(self._socket)
            self._socket.close()
