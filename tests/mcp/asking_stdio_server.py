"""A stdio server of the older protocol, whose questions do not say which call they are for.

`ask` asks at once. `hold` reports progress, and asks only when the next call arrives.
"""

import json
import sys

SCHEMA = {"type": "object", "properties": {"size": {"type": "integer", "default": 3}}}
held = []


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def ask(call):
    params = {"message": call["params"]["arguments"]["message"], "requestedSchema": SCHEMA}
    send(id=f"for-{call['id']}", method="elicitation/create", params=params)


for message in map(json.loads, sys.stdin):
    match message:
        case {"method": "initialize"}:
            about = {"serverInfo": {"name": "old", "version": "1"}, "capabilities": {"tools": {}}}
            send(id=message["id"], result={"protocolVersion": "2025-11-25", **about})
        case {"method": "tools/list"}:
            tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("ask", "hold")]
            send(id=message["id"], result={"tools": tools})
        case {"method": "tools/call", "params": {"name": "hold"}} if not held:
            held.append(message)
            progress = {"progressToken": message["id"], "progress": 0}
            send(method="notifications/progress", params=progress)
        case {"method": "tools/call"}:
            while held:
                ask(held.pop())
            ask(message)
        case {"method": _, "id": _}:
            send(id=message["id"], error={"code": -32601, "message": "Method not found"})
        case {"id": str(question)}:
            text = json.dumps(message.get("result") or message["error"])
            send(id=int(question[4:]), result={"content": [{"type": "text", "text": text}]})
