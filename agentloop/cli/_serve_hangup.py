"""Ending the connections that hypercorn cannot.

It shields its HTTP/2 writes from cancellation and does not expose its sockets, so a client that has
stopped reading would hold up the exit.
"""

import contextlib
import os
import socket
import stat


def hang_up(port: int) -> None:
    """Shut down this process's connections on `port`. Does nothing where there is no /dev/fd."""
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
