"""A server that sends what the SDK's own would refuse to. As a program, it speaks over stdio."""

import json
import re
import sys
from contextlib import asynccontextmanager, suppress


def listed(name, **schema):
    return {"name": name, "inputSchema": {"type": "object", **schema}}


class ScriptedServer:
    """A call gives its `result` argument, or else its arguments as text. `hang` never answers."""

    def __init__(self, tools, *, events=False):
        self.tools, self.events = tools, events
        self.sessions, self.methods = set(), []
        self.forgotten_status, self.refusals = 404, {}
        self.refusal_body = ""

    def answer(self, message):
        params = message.get("params", {})
        if "id" not in message or params.get("name") == "hang":
            return None
        arguments = params.get("arguments", {})
        results = {
            "initialize": {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "scripted", "version": "1"},
            },
            "ping": {},
            "tools/list": {"tools": self.tools},
            "tools/call": json.loads(arguments["result"])
            if "result" in arguments
            else {"content": [{"type": "text", "text": json.dumps(arguments)}]},
        }
        reply = {"error": {"code": -32601, "message": "No such method"}}
        if message["method"] in results:
            reply = {"result": results[message["method"]]}
        if "error" in arguments:
            reply = {"error": arguments["error"]}
        return json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply})

    def respond(self, head, message):
        self.methods.append(method := message["method"])
        session = re.search(r"(?i)mcp-session-id: (\S+)", head)
        if "/mcp?key=1 " not in head:
            return 500, "", ""
        if session and session[1] not in self.sessions:
            return self.forgotten_status, "", ""
        if method in self.refusals:
            return self.refusals[method], "Content-Type: application/json\r\n", self.refusal_body
        if not (body := self.answer(message)):
            return 202, "", ""
        headers = f"Content-Type: {'text/event-stream' if self.events else 'application/json'}\r\n"
        if method == "initialize":
            self.sessions.add(name := f"s{len(self.methods)}")
            headers += f"Mcp-Session-Id: {name}\r\n"
        return 200, headers, f"data: {body}\n\n" if self.events else body

    @asynccontextmanager
    async def over_http(self):
        import trio  # the stdio server starts sooner without it

        async def handle(stream):
            data = b""
            with suppress(trio.BrokenResourceError):
                async for more in stream:
                    data += more
                    head, gap, body = data.decode().partition("\r\n\r\n")
                    length = re.search(r"(?i)content-length: (\d+)", head)
                    if gap and len(body) >= int(length[1] if length else 0):
                        status, headers, text = (
                            self.respond(head, json.loads(body)) if body else (405, "", "")
                        )
                        # Chunks of 5 bytes split every escape.
                        pieces = [text[at : at + 5] for at in range(0, len(text), 5)]
                        chunks = "".join(f"{len(each)}\r\n{each}\r\n" for each in [*pieces, ""])
                        headers += "Connection: close\r\nTransfer-Encoding: chunked\r\n"
                        await stream.send_all(
                            f"HTTP/1.1 {status} X\r\n{headers}\r\n{chunks}".encode()
                        )
                        return

        async with trio.open_nursery() as nursery:
            listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
            await nursery.start(trio.serve_listeners, handle, listeners)
            yield f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}/mcp?key=1"
            nursery.cancel_scope.cancel()


def command(tools):
    return [sys.executable, __file__, json.dumps(tools)]


if __name__ == "__main__":
    server = ScriptedServer(json.loads(sys.argv[1]))
    for line in sys.stdin:
        if reply := server.answer(json.loads(line)):
            print(reply, flush=True)
