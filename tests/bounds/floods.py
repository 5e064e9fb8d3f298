"""A loopback server whose replies are too long, too dense or too deep."""

import contextlib
import http.server
import itertools
import json
import threading
import zlib

MIB = 2**20
SSE = {"content-type": "text/event-stream"}
JSON = {"content-type": "application/json"}
GZIP = {"content-encoding": "gzip"}
DONE = b"data: [DONE]\n\n"
OPEN_TEXT = b'{"choices":[{"message":{"content":"'


def event(**delta):
    return (
        b"data: %s\n\n" % json.dumps({"choices": [{"delta": delta}]}, ensure_ascii=False).encode()
    )


def call(arguments, index=0, **function):
    return event(tool_calls=[{"index": index, "function": {"arguments": arguments, **function}}])


def endless(piece, lead=b""):
    return itertools.chain([lead], itertools.repeat(piece * (2**16 // len(piece) + 1)))


def filler(lead, megabytes):
    return itertools.chain([lead], itertools.repeat(b"x" * 10**6, megabytes))


def gzipped(pieces):
    packer = zlib.compressobj(wbits=31)
    yield from map(packer.compress, pieces)
    yield packer.flush()


def packed(item, size=15 * MIB):
    return b'{"choices":[],"usage":[' + item * (size // len(item)) + b"0]}"


def nested(depth):
    return b'{"error":' + b"[" * depth + b"]" * depth + b"}"


def stream(*pieces):
    return 200, SSE, itertools.chain(*pieces)


def one_event(data):
    return stream([b"data: ", data, b"\n\n", DONE])


def endless_text(text):
    return stream(endless(event(content=text)))


TOO_LARGE = {
    "endless-line": lambda: stream(endless(b"x", b"data: ")),
    "endless-event": lambda: stream(endless(b"data: " + b"x" * 100 + b"\n")),
    "text-16B": lambda: endless_text("x" * 16),
    "text-4KiB": lambda: endless_text("x" * 4096),
    "text-1MiB": lambda: endless_text("x" * MIB),
    "cjk-48B": lambda: endless_text("語" * 16),
    "cjk-1MiB": lambda: endless_text("語" * (MIB // 3)),
    "emoji-64KiB": lambda: endless_text("😀" + "x" * 2**16),
    "endless-arguments": lambda: stream(endless(call("x" * 1000), call('{"a":"', name="f"))),
    "endless-calls": lambda: stream(call("{}", n, name="f") for n in itertools.count()),
    "gzip-sse": lambda: (200, SSE | GZIP, gzipped(filler(b"data: ", 200))),
    "gzip-json": lambda: (200, JSON | GZIP, gzipped(filler(OPEN_TEXT, 200))),
    "packed-event": lambda: one_event(packed(b"{},")),
    "packed-json": lambda: (200, JSON, [packed(b"[],")]),
    "packed-arguments": lambda: stream(
        [call('{"a":[', name="f")], [call("{}," * 1000)] * 5000, [call("0]}"), DONE]
    ),
    "packed-reasoning": lambda: stream(
        endless(event(reasoning_details=[{"data": "x", "more": [{}] * 1000}]))
    ),
    "packed-signatures": lambda: stream(
        event(tool_calls=[{"index": n, "id": f"c{n}", "extra_content": [{}] * 1000}])
        for n in itertools.count()
    ),
    "deepest-event": lambda: one_event(nested(7 * MIB)),
    "deepest-arguments": lambda: stream(endless(call("[" * 1000), call('{"a":', name="f"))),
}
# Each case's reply, and the code of the error that it must end in.
FLOODS = {name: (reply, "payload_too_large") for name, reply in TOO_LARGE.items()} | {
    "error-body": (lambda: (400, JSON, filler(b'{"error":"', 300)), "model_bad_request"),
    "deep-error-body": (lambda: (400, JSON, [nested(30_000)]), "model_bad_request"),
    "deep-event": (lambda: one_event(nested(100_000)), "model_protocol"),
    "deep-json": (lambda: (200, JSON, [nested(100_000)]), "model_protocol"),
}
# Replies that fit, from their size in KiB.
FITTING = {
    "deltas": lambda size: stream([event(content="x" * 128) * 8] * size, [DONE]),
    "event": lambda size: stream([event(content="x" * 1024 * size), DONE]),
    "json": lambda size: (200, JSON, [OPEN_TEXT, b"x" * 1024 * size, b'"}}]}']),
}


def reply_for(case, request):
    if case == "hello" or b'"tool_call_id"' in request:
        return stream([event(content="hello"), DONE])
    if case == "deep-arguments":
        return stream([call(nested(100_000).decode(), name="f"), DONE])
    if case in FLOODS:
        return FLOODS[case][0]()
    shape, size = case.split("-")
    if shape in ("huge", "wide"):  # one emoji makes Python use four bytes for every character
        return endless_text("😀" * (shape == "wide") + "x" * int(size) * MIB)
    return FITTING[shape](int(size))


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = self.rfile.read(int(self.headers["content-length"]))
        status, headers, pieces = reply_for(self.path.split("/")[1], request)
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            for piece in pieces:
                self.wfile.write(piece)


@contextlib.contextmanager
def serve_floods():
    """Gives a URL, to which a case's name is added to make a base URL."""
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
