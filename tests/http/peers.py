"""A scripted server on a real socket, and one request to it through either transport."""

import contextlib
import re
import socket
import struct

import httpx
import pytest
import trio
import trio.testing

from agentloop._http.connections import Connections
from agentloop._http.reads import Body
from agentloop._http.sending import post
from agentloop._http.values import URL, errors

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
GOOD = OK + b"Content-Length: 4\r\n\r\ngood"


@contextlib.contextmanager
def on_httpcore():
    """Wraps httpx's transport as a tracer would, which sends requests through httpcore."""
    original, seen = httpx.AsyncHTTPTransport.handle_async_request, []

    async def traced(self, request):
        seen.append(request.url)
        return await original(self, request)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", traced)
        yield seen


def comparable(headers):
    """h11 puts this one value in lower case."""
    return [(n, v.lower() if n == b"Transfer-Encoding" else v) for n, v in headers]


def headers_of(response):
    headers = response.headers
    if isinstance(headers, httpx.Headers):
        headers.encoding = "latin-1"
    return {n: v.lower() if n == "transfer-encoding" else v for n, v in headers.items()}


class Peer:
    """The server's end of one connection."""

    def __init__(self, tcp, context):
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.tcp = self.stream = tcp
        if context:
            self.stream = trio.SSLStream(tcp, context, server_side=True, https_compatible=True)
        self.ended = trio.Event()

    async def read_head(self):
        data = b""
        while b"\r\n\r\n" not in data:
            data += await self._read()
        self.head, _, self.body = data.partition(b"\r\n\r\n")

    async def read_body(self):
        body, size = bytearray(self.body), int(re.search(rb"(?i)length: (\d+)", self.head)[1])
        while len(body) < size:
            body += await self._read()
        self.body = body

    async def _read(self):
        if not (data := await self.stream.receive_some()):
            raise EOFError
        return data

    async def send(self, *pieces):
        """The client reads each piece apart from the next."""
        for index, piece in enumerate(pieces):
            if index:
                await trio.testing.wait_all_tasks_blocked()
            await self.stream.send_all(piece)

    def reset(self):
        self.tcp.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.tcp.socket.close()


def says(*pieces, then=None):
    """An answer to one request. `then` is "close", "half-close" or "reset"."""

    async def answer(peer):
        await peer.read_body()
        await peer.send(*pieces)
        if then == "close":
            await peer.tcp.aclose()
        elif then == "half-close":
            await peer.tcp.send_eof()
        elif then == "reset":
            await trio.testing.wait_all_tasks_blocked()
            peer.reset()

    return answer


class Link:
    """A server that gives its answers in turn and then `GOOD`, and one turn's connections to it."""

    def __init__(self, answers, context):
        self.answers, self.context = list(answers), context
        self.peers = []
        self.connections = Connections()

    async def serve(self, tcp):
        self.peers.append(peer := Peer(tcp, self.context))
        with contextlib.suppress(EOFError, trio.BrokenResourceError, trio.ClosedResourceError):
            while True:
                await peer.read_head()
                await (self.answers.pop(0) if self.answers else says(GOOD))(peer)
        peer.ended.set()

    async def ask(self, body=b"{}", *, headers=(), via=None, connect_timeout=20):
        """The status, headers and body, as far as they came, and then the kind of any error."""
        seen = []
        try:
            response = await post(
                self.url,
                dict(headers),
                body,
                via=via or self.connections,
                connect_timeout=connect_timeout,
            )
            seen += [response.status_code, headers_of(response), b""]
            async with Body(response) as reader:
                while piece := await reader.read():
                    seen[-1] += piece
        except (*errors("HTTPError"), OSError) as error:
            seen.append(getattr(httpx, type(error).__name__, type(error)))
        return seen


@contextlib.asynccontextmanager
async def linked(*answers, context=None, host="127.0.0.1", address="127.0.0.1", patience=20):
    link = Link(answers, context)
    listener = trio.socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    await listener.bind((address, 0))
    listener.listen()
    link.url = URL.parse(f"http{'s' * bool(context)}://{host}:{listener.getsockname()[1]}/a?b=c")
    async with trio.open_nursery() as nursery:
        await nursery.start(trio.serve_listeners, link.serve, [trio.SocketListener(listener)])
        try:
            with trio.fail_after(patience):
                yield link
        finally:
            await link.connections.aclose()
            nursery.cancel_scope.cancel()


async def story(*answers, **options):
    """What two requests in a row give, and how many connections they take."""
    async with linked(*answers, **options) as link:
        return await link.ask(), await link.ask(), len(link.peers)


async def both_stories(*answers, **options):
    ours = await story(*answers, **options)
    with on_httpcore() as seen:
        theirs = await story(*answers, **options)
    assert seen
    return ours, theirs
