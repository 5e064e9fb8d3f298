"""The floor: Trio's sockets, httptools, msgspec and a consumer task, with no features or checks."""

import common  # isort: skip

import ssl
from urllib.parse import urlsplit

import httptools
import trio
from msgspec.json import decode, encode

SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
HEAD = b"POST %s/chat/completions HTTP/1.1\r\nhost: %s\r\ncontent-length: %d\r\n\r\n"


class Reply:
    """Takes httptools' callbacks."""

    def __init__(self):
        self.texts, self.calls, self.rest, self.is_whole = [], [], b"", False

    def on_body(self, data):
        *events, self.rest = (self.rest + data).split(b"\n\n")
        for event in events:
            if event == b"data: [DONE]":
                continue
            for choice in decode(event[6:])["choices"]:
                if content := choice["delta"].get("content"):
                    self.texts.append(content)
                for part in choice["delta"].get("tool_calls", ()):
                    index = part.pop("index")
                    if "id" in part:
                        self.calls.append(part)
                    else:
                        self.calls[index]["function"]["arguments"] += part["function"]["arguments"]

    def on_message_complete(self):
        self.is_whole = True


async def read_reply(stream, deltas):
    parser = httptools.HttpResponseParser(reply := Reply())
    while not reply.is_whole:
        if not (data := await stream.receive_some()):
            raise ConnectionError("the server hung up")
        parser.feed_data(data)
        if reply.texts:
            await deltas.send(reply.texts)
            reply.texts = []
    return reply.calls


def build(base_url, model, tools):
    url = urlsplit(base_url)
    trust = ssl.create_default_context() if url.scheme == "https" else None
    by_name = {tool.__name__: tool for tool in tools}
    offered = [
        {
            "type": "function",
            "function": {"name": name, "description": tool.__doc__, "parameters": SCHEMA},
        }
        for name, tool in by_name.items()
    ]

    async def run_tool(call, result):
        tool = by_name[call["function"]["name"]]
        result["content"] = await tool(**decode(call["function"]["arguments"]))

    async def loop(deltas):
        stream = await trio.open_tcp_stream(url.hostname, url.port)
        if trust:
            stream = trio.SSLStream(
                stream, trust, server_hostname=url.hostname, https_compatible=True
            )
        messages = [{"role": "user", "content": "go"}]
        async with stream, deltas:
            while True:
                body = encode(
                    {"model": model, "messages": messages, "tools": offered, "stream": True}
                )
                head = HEAD % (url.path.encode(), url.netloc.encode(), len(body))
                await stream.send_all(head + body)
                if not (calls := await read_reply(stream, deltas)):
                    return
                messages.append({"role": "assistant", "tool_calls": calls})
                async with trio.open_nursery() as nursery:
                    for call in calls:
                        messages.append({"role": "tool", "tool_call_id": call["id"]})
                        nursery.start_soon(run_tool, call, messages[-1])

    async def turn():
        seen, (deltas, received) = 0, trio.open_memory_channel(16)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(loop, deltas)
            async for texts in received:
                seen += len(texts)
        return seen

    return turn


if __name__ == "__main__":
    options = common.make_parser().parse_args()
    with common.serving(options.port) as port:
        common.report(trio.run(common.measure, build, common.gather_trio, port, options))
