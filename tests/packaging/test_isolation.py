"""The suite's own network guard. Even with the guard broken, nothing here leaves loopback."""

import socket

import pytest
import trio

ADDRESS = ("127.0.0.1", 0)


@pytest.mark.parametrize("host", [None, "localhost", b"127.0.0.1", "::1", "::ffff:127.0.0.1"])
def test_loopback_is_allowed(host, loopback_guard):
    """Each spelling of loopback passes."""
    assert loopback_guard.allows(host)


@pytest.mark.parametrize("host", ["192.0.2.1", "2001:db8::1", b"a.invalid", "127.0.0.1.invalid"])
def test_other_hosts_are_not_allowed(host, loopback_guard):
    """Other addresses and names do not."""
    assert not loopback_guard.allows(host)


async def connect_with_trio(sock):
    with trio.socket.socket(type=socket.SOCK_DGRAM) as trio_sock:
        await trio_sock.connect(ADDRESS)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda sock: sock.connect(ADDRESS),
        lambda sock: sock.connect_ex(ADDRESS),
        lambda sock: sock.sendto(b"", ADDRESS),
        lambda sock: socket.getaddrinfo(*ADDRESS),
        lambda sock: socket.gethostbyname(ADDRESS[0]),
        lambda sock: trio.run(connect_with_trio, sock),
    ],
)
def test_a_host_that_is_not_allowed_fails_the_test(attempt, loopback_guard, monkeypatch):
    """Connections and lookups all ask the guard, which here is told to refuse even loopback."""
    with socket.socket(type=socket.SOCK_DGRAM) as sock, monkeypatch.context() as patch:
        patch.setattr(loopback_guard, "allows", lambda host: host != ADDRESS[0])
        with pytest.raises(pytest.fail.Exception, match="only loopback"):
            attempt(sock)
    assert loopback_guard.refused.pop() == ADDRESS[0]
