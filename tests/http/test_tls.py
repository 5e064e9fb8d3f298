"""Names, certificates and the ways that TLS ends, on both transports."""

import datetime
import socket
import ssl

import httpx
import pytest
import trio
import trustme

from agentloop._http.values import URL
from tests.http.peers import GOOD, OK, linked

pytestmark = pytest.mark.usefixtures("either_transport")


@pytest.mark.parametrize(
    ("host", "sent", "certified", "is_accepted"),
    [
        ("api.test", "api.test", "*.api.test", False),
        ("API.a.test", "api.a.test", "*.a.test", True),
        ("bücher.test", "xn--bcher-kva.test", "xn--bcher-kva.test", True),
        ("faß.test", "xn--fa-hia.test", "xn--fa-hia.test", True),
        ("faß.test", "xn--fa-hia.test", "fass.test", False),
        ("api.test.", "api.test.", "api.test", False),
    ],
)
async def test_host_names(host, sent, certified, is_accepted, certify, monkeypatch):
    """One ASCII name is dialled, sent in the handshake and checked against the certificate."""
    dialled, connect = [], trio.open_tcp_stream

    async def connect_to_loopback(host, port, **options):
        dialled.append(host)
        return await connect("127.0.0.1", port, **options)

    monkeypatch.setattr(trio, "open_tcp_stream", connect_to_loopback)
    context, names = certify(certified), []
    context.sni_callback = lambda _, name, __: names.append(name)
    async with linked(context=context, host=host) as link:
        assert (await link.ask())[-1] == (b"good" if is_accepted else httpx.ConnectError)
    assert names == dialled == [sent]


@pytest.mark.parametrize(("host", "is_secure"), [("[::1]", True), ("[::1%1]", False)])
async def test_ipv6_addresses(host, is_secure, certify):
    """With and without a zone."""
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("There is no IPv6 loopback.")
    context = certify("::1") if is_secure else None
    async with linked(context=context, host=host, address="::1") as link:
        assert (await link.ask())[-1] == b"good"


@pytest.mark.parametrize("fault", ["address", "issuer", "expired"])
async def test_bad_certificate_is_refused(fault, certify):
    """No request is sent, and the socket is closed."""
    options = {
        "address": {"name": "127.0.0.2"},
        "issuer": {"issuer": trustme.CA()},
        "expired": {"not_after": datetime.datetime(2001, 1, 1)},
    }
    async with linked(context=certify(**options[fault])) as link:
        assert await link.ask() == [httpx.ConnectError]
        await link.peers[0].ended.wait()
        assert not hasattr(link.peers[0], "head")


async def test_offers_only_http_1_1(certify, tmp_path, authority, monkeypatch):
    """Some gateways choose a backend by ALPN."""
    context = certify()
    context.set_alpn_protocols(["h2", "http/1.1"])
    # A new file gives a new context, on which httpcore has not yet set the protocols.
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    async with linked(context=context) as link:
        await link.ask()
        assert link.peers[0].stream.selected_alpn_protocol() == "http/1.1"


async def test_client_certificate(certify, authority):
    """A server that demands one refuses us, and accepts a caller's client that has one."""
    context = certify()
    context.verify_mode = ssl.CERT_REQUIRED
    authority.configure_trust(context)
    mine = ssl.create_default_context(cafile=authority.path)
    authority.issue_cert("me.test").configure_cert(mine)
    async with linked(context=context) as link, httpx.AsyncClient(verify=mine) as client:
        assert await link.ask() in ([httpx.ReadError], [httpx.RemoteProtocolError])
        assert (await link.ask(via=client))[-1] == b"good"


async def test_stalled_handshake_times_out(autojump_clock):
    """The server's backlog accepts the connection, and nothing answers."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        async with linked() as link:
            link.url = URL.parse(f"https://127.0.0.1:{silent.getsockname()[1]}")
            assert await link.ask(connect_timeout=3) == [httpx.ConnectTimeout]
    assert trio.current_time() == 3


def ends_with(data, ending):
    """Sends the data and its ending in one segment, and leaves the TCP connection open."""

    async def answer(peer):
        await peer.read_body()
        await peer.send(data[:1])  # and the session tickets, which Trio holds back until now
        secure, outgoing = peer.stream._ssl_object, peer.stream._outgoing
        secure.write(data[1:])
        if ending == "close_notify":
            with pytest.raises(ssl.SSLWantReadError):
                secure.unwrap()
            await peer.tcp.send_all(outgoing.read())
        else:
            secure.write(b"more")
            records = outgoing.read()
            await peer.tcp.send_all(records[:-1] + bytes([records[-1] ^ 1]))
        await trio.sleep_forever()

    return answer


async def test_corrupt_record_is_not_the_end_of_a_body(certify):
    """Though it comes right behind good data, in a body that ends with the connection."""
    async with linked(ends_with(OK + b"\r\nhi", "corruption"), context=certify()) as link:
        assert (await link.ask())[2:] == [b"hi", httpx.ReadError]


async def test_close_notify_ends_a_body(certify):
    """The server may wait for ours before it closes the socket."""
    async with linked(ends_with(OK + b"\r\nhi", "close_notify"), context=certify()) as link:
        assert (await link.ask())[2:] == [b"hi"]


@pytest.mark.parametrize("ending", ["close_notify", "corruption"])
async def test_connection_is_not_used_after_tls_has_ended(ending, certify):
    """The whole response that came before still counts."""
    async with linked(ends_with(GOOD, ending), context=certify()) as link:
        assert (await link.ask())[-1] == (await link.ask())[-1] == b"good"
        assert len(link.peers) == 2
