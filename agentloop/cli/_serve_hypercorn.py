"""An ASGI app on hypercorn, which no stalled client can keep from exiting."""

import contextlib
import errno
import functools
import logging
import os
import socket
import stat
from collections.abc import AsyncIterator
from typing import Any

import trio

from .._values.errors import ConfigError
from .._values.groups import bare_errors
from ..asgi._http import App

# How long streams get to deliver their last events, once every turn has ended.
_FLUSH_SECONDS = 5
_STALLED_CLIENT_SECONDS = 20


def listen(host: str, port: int) -> socket.socket:
    host = "127.0.0.1" if host.lower() == "localhost" else host.strip("[]")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"Port {port} on {host} is in use.",
                next_action="Choose another --port, or --port 0 for any free one.",
            ) from None
        raise ConfigError(
            f"Cannot listen on {host}, port {port}: {error.strerror}.",
            next_action="Set --host to an address of this machine, and --port to one above 1023.",
        ) from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # hypercorn shields its writes, so a client that stops reading would keep its connection.
        timeout = _STALLED_CLIENT_SECONDS * 1000
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout)
    return listener


@contextlib.asynccontextmanager
async def open_server(app: App, listener: socket.socket) -> AsyncIterator[str]:
    """Serve beside the block, and give the URL. Afterwards open streams get a moment to end."""
    from hypercorn.config import Config
    from hypercorn.trio import serve

    port = listener.getsockname()[1]
    config = Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.errorlog = logging.getLogger("hypercorn.error")
    config.graceful_timeout = _FLUSH_SECONDS
    left = trio.Event()
    start: Any = functools.partial(serve, shutdown_trigger=left.wait, mode="asgi")

    async def host(task_status: trio.TaskStatus[list[str]]) -> None:
        await start(app, config, task_status=task_status)
        nursery.cancel_scope.cancel()

    with bare_errors():
        async with trio.open_nursery() as nursery:
            urls = await nursery.start(host)
            yield urls[0]
            left.set()
            await trio.sleep(_FLUSH_SECONDS)
            _hang_up(port)


def _hang_up(port: int) -> None:
    """Shut down our connections on `port`, if there is a /dev/fd. hypercorn shields its HTTP/2
    writes and hides its sockets, so a client that has stopped reading would hold up the exit.
    """
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):  # closed since it was listed
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    _shut_down_if_on(port, descriptor)


def _shut_down_if_on(port: int, descriptor: int) -> None:
    borrowed = socket.socket(fileno=descriptor)
    try:
        is_ip = borrowed.family in (socket.AF_INET, socket.AF_INET6)
        if is_ip and borrowed.type == socket.SOCK_STREAM and borrowed.getsockname()[1] == port:
            borrowed.shutdown(socket.SHUT_RDWR)
    finally:
        borrowed.detach()
