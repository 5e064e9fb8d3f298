"""A model server on loopback, in the standard library alone. Prints its port, then serves.

The model's name is a script, such as `bench-s2-w1-d50-p20`: `s` steps of `w` parallel calls to the
tool `work` (Chat Completions only), then `d` text deltas, `p` milliseconds apart or in one burst.
`GET /requests` gives the number of model requests since it was last asked.
"""

import asyncio
import itertools
import json
import re

import common
import replies

OK = b"HTTP/1.1 200 OK\r\n"
SSE_HEAD = OK + b"content-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"
WORDS = [" The", " quick", " brown", " fox", " jumps", " over", " the", " lazy"]
TEXT_REPLIES = {
    "/chat/completions": replies.chat_text,
    "/responses": replies.responses_text,
    "/messages": replies.anthropic_text,
    ":streamGenerateContent": replies.gemini_text,
}


def whole_response(status, text):
    body = text.encode()
    return b"HTTP/1.1 %s\r\ncontent-length: %d\r\n\r\n%s" % (status, len(body), body)


def unanswered_calls(messages):
    pending = set()
    for message in messages:
        if message["role"] == "tool":
            pending.discard(message["tool_call_id"])
        elif pending:
            break
        else:
            pending = {call["id"] for call in message.get("tool_calls") or ()}
    return pending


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

    async def respond(self, writer, path, request):
        self.requests += 1
        messages = request.get("messages", ())
        script = re.search(r"bench-s(\d+)-w(\d+)-d(\d+)-p(\d+)", request.get("model", path))
        steps, width, deltas, pace_ms = map(int, script.groups())
        if pending := unanswered_calls(messages):
            writer.write(whole_response(b"400 Bad Request", f"No results for {sorted(pending)}"))
            return
        if sum(1 for message in messages if message.get("tool_calls")) < steps:
            events = replies.chat_calls(self.requests, width)
        else:
            reply = next(reply for ending, reply in TEXT_REPLIES.items() if path.endswith(ending))
            events = reply(self.requests, itertools.islice(itertools.cycle(WORDS), deltas))
        await stream(writer, events, pace_ms / 1000)

    async def serve(self, reader, writer):
        try:
            while not writer.is_closing():
                head = await reader.readuntil(b"\r\n\r\n")
                path = head.split()[1].decode().partition("?")[0]
                if path == "/requests":
                    writer.write(whole_response(b"200 OK", str(self.requests)))
                    self.requests = 0
                    return
                length = int(re.search(rb"(?i)content-length: *(\d+)", head)[1])
                await self.respond(writer, path, json.loads(await reader.readexactly(length)))
                await writer.drain()
        except (asyncio.IncompleteReadError, ConnectionError):
            pass  # the client has gone
        finally:
            writer.close()


async def main():
    server = await asyncio.start_server(Server().serve, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    common.raise_open_file_limit()
    asyncio.run(main())
