"""Servers that say exactly the bytes a test gives them, on loopback or in virtual time."""

import contextlib
import functools
import json

import h11
import httpx
import trio

from agentloop import Agent
from agentloop.models import OpenAIChat, Retry

ONCE = Retry(attempts=1)
SSE = {"content-type": "text/event-stream"}
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"
DONE = b"data: [DONE]\n\n"
PING = b": ping\n\n"
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":7,"completion_tokens":3}}\n\n'


def event(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode()


def text(content):
    return event({"content": content})


FINISH = event({}, "stop")
HELLO = text("hello") + FINISH + DONE
_FUNCTION = {"name": "noop", "arguments": "{}"}
CALL = event({"tool_calls": [{"index": 0, "id": "c", "function": _FUNCTION}]}, "tool_calls") + DONE


async def noop() -> str:
    return "done"


def chunked(*pieces):
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)


def whole(*pieces):
    return HEAD + chunked(*pieces) + END


class Server:
    """Answers each request with the next reply: bytes, `None` to hang up, or a function."""

    def __init__(self, replies, tls):
        self.replies = list(replies)
        self.tls = tls
        self.requests = []
        self.connections = 0
        self.open = 0
        self._changed = trio.Event()

    async def all_closed(self):
        with trio.fail_after(5):
            while self.open:
                await self._changed.wait()

    async def serve(self, stream):
        self.connections += 1
        self.open += 1
        try:
            with contextlib.suppress(trio.BrokenResourceError, h11.RemoteProtocolError):
                await self.converse(stream)
        finally:
            self.open -= 1
            self._changed.set()
            self._changed = trio.Event()

    async def converse(self, stream):
        if self.tls:
            stream = trio.SSLStream(stream, self.tls, server_side=True, https_compatible=True)
        while request := await receive_request(stream):
            self.requests.append(request)
            reply = self.replies.pop(0)
            if reply is None:
                return
            await (reply(stream) if callable(reply) else stream.send_all(reply))


async def receive_request(stream):
    parser, request = h11.Connection(h11.SERVER), None
    while True:
        match parser.next_event():
            case h11.NEED_DATA:
                parser.receive_data(await stream.receive_some())
            case h11.Request() as head:
                request = head
            case h11.EndOfMessage() | h11.ConnectionClosed():
                return request


@contextlib.asynccontextmanager
async def serving(*replies, tls=None, converse=None):
    server = Server(replies, tls)
    server.converse = converse or server.converse
    async with trio.open_nursery() as nursery:
        serve = functools.partial(trio.serve_tcp, server.serve, 0, host="127.0.0.1")
        (listener,) = await nursery.start(serve)
        server.address = f"127.0.0.1:{listener.socket.getsockname()[1]}"
        server.url = f"{'https' if tls else 'http'}://{server.address}/v1"
        yield server
        nursery.cancel_scope.cancel()


def agent_at(url, **options):
    return Agent(OpenAIChat("m", base_url=url, **{"retry": ONCE, **options}), tools=[noop])


def mocked(handler, **options):
    """A model whose requests go to `handler`, and to no socket."""
    client = httpx.AsyncClient(transport=httpx.MockTransport(handler))
    defaults = {"base_url": "http://localhost/v1", "retry": ONCE, "client": client}
    return OpenAIChat("m", **{**defaults, **options})


def playing(*script, status=200, headers=SSE):
    """A handler whose body is the script: bytes to send, seconds to wait, errors to raise."""

    async def body():
        for item in script:
            if isinstance(item, bytes):
                yield item
            elif isinstance(item, Exception):
                raise item
            else:
                await trio.sleep(item)

    return lambda _: httpx.Response(status, headers=headers, content=body())
