"""A model server on loopback. Prints its port, then serves.

The model's name is a script, such as `bench-s2-w1-d50-p20-t1-r2-c0`: `s` steps of `w` parallel
calls, then `d` text deltas, `p` milliseconds apart or in one burst. The steps go round `t` tools,
whose results have `r` bytes. In Chat Completions, each call takes `c` milliseconds to stream.
`GET /requests` gives the number of model requests since it was last asked.
`GET /tls` gives a port that serves the same over TLS, and its authority's certificate.
`POST /play` takes the replies of the model `played`, each a list of deltas, of which the last is
repeated. It gives the number of those that were left over, and the last request that was answered.
"""

import asyncio
import itertools
import json
import re
import ssl

import common
import histories
import replies

OK = b"HTTP/1.1 200 OK\r\n"
SSE_HEAD = OK + b"content-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"
WORDS = [" The", " quick", " brown", " fox", " jumps", " over", " the", " lazy"]
SCRIPT = re.compile(r"bench-s(\d+)-w(\d+)-d(\d+)-p(\d+)-t(\d+)-r(\d+)-c(\d+)")
# By the end of the path: how to read a request, call tools and send text.
FORMATS = {
    "/chat/completions": (histories.chat, replies.chat_calls, replies.chat_text),
    "/responses": (histories.responses, None, replies.responses_text),
    "/messages": (histories.anthropic, replies.anthropic_calls, replies.anthropic_text),
    ":streamGenerateContent": (histories.gemini, replies.gemini_calls, replies.gemini_text),
}


def whole_response(status, text):
    body = text.encode()
    head = b"HTTP/1.1 %s\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % (status, len(body)) + body


def find_omission(history, body, tools, result_bytes):
    if sorted(history.calls) != sorted(history.results):
        return f"The calls are {history.calls}, but the results are for {history.results}."
    if history.tools != tools:
        return f"The request offers {history.tools} tools, not {tools}."
    if len(body) < len(history.results) * result_bytes:
        return f"The request is too short to hold results of {result_bytes} bytes."
    return None


async def stream(writer, events, interval):
    """Writes whatever lies between two pauses at once, so that a burst is a single write."""
    ready = [SSE_HEAD]
    for is_delta, data in events:
        if is_delta and interval:
            writer.write(b"".join(ready))
            ready.clear()
            await asyncio.sleep(interval)
            if writer.is_closing():
                return
        ready.append(data)
    writer.write(b"".join(ready) + END)


class Server:
    def __init__(self):
        self.requests = 0
        self.tls = None
        self.play, self.last_request = [], b""

    async def listen(self, **options):
        listener = await asyncio.start_server(self.serve, "127.0.0.1", 0, backlog=4096, **options)
        return listener.sockets[0].getsockname()[1]

    async def listen_on_tls(self):
        import trustme  # here, so that a peer's environment can serve the other workloads

        authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        port = await self.listen(ssl=context)
        return {"port": port, "authority": authority.cert_pem.bytes().decode()}

    async def respond(self, writer, path, body):
        self.requests += 1
        request = json.loads(body)
        if request.get("model") in ("played", "summariser"):
            await self.respond_as_told(writer, request, body)
            return
        script = SCRIPT.search(request.get("model", path))
        steps, width, deltas, pace_ms, tools, result_bytes, call_ms = map(int, script.groups())
        read, call, say = next(each for ending, each in FORMATS.items() if path.endswith(ending))
        history = read(request)
        if omission := find_omission(history, body, tools, result_bytes):
            writer.write(whole_response(b"400 Bad Request", omission))
            return
        if (step := len(history.calls) // width) < steps:
            events = call(self.requests, [common.tool_name(step % tools)] * width)
            pace_ms = call_ms
        else:
            events = say(self.requests, itertools.islice(itertools.cycle(WORDS), deltas))
        await stream(writer, events, pace_ms / 1000)

    async def respond_as_told(self, writer, request, body):
        deltas = [{"content": "The gist."}]
        if request["model"] == "played":
            deltas = self.play.pop(0) if len(self.play) > 1 else self.play[0]
            self.last_request = body
        if request.get("stream"):
            await stream(writer, replies.chat_played(self.requests, deltas, len(body) // 4), 0)
        else:
            choice = {"index": 0, "message": {"role": "assistant", **deltas[0]}}
            reply = {"id": "c", "object": "chat.completion", "created": 1, "model": "bench"}
            reply["choices"] = [choice | {"finish_reason": "stop"}]
            writer.write(whole_response(b"200 OK", json.dumps(reply)))

    async def serve(self, reader, writer):
        try:
            while not writer.is_closing():
                head = await reader.readuntil(b"\r\n\r\n")
                path = head.split()[1].decode().partition("?")[0]
                if path == "/requests":
                    writer.write(whole_response(b"200 OK", str(self.requests)))
                    self.requests = 0
                    return
                if path == "/tls":
                    self.tls = self.tls or await self.listen_on_tls()
                    writer.write(whole_response(b"200 OK", json.dumps(self.tls)))
                    return
                length = int(re.search(rb"(?i)content-length: *(\d+)", head)[1])
                body = await reader.readexactly(length)
                if path == "/play":
                    seen = [len(self.play) - 1, self.last_request.decode()]
                    self.play = json.loads(body)
                    writer.write(whole_response(b"200 OK", json.dumps(seen)))
                    return
                await self.respond(writer, path, body)
                await writer.drain()
        except (asyncio.IncompleteReadError, ConnectionError, ssl.SSLError):
            pass  # the client has gone
        finally:
            writer.close()


async def main():
    print(await Server().listen(), flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    common.raise_open_file_limit()
    asyncio.run(main())
