"""A stdio server of the older protocol, whose questions do not say which call they are for.

`ask` asks at once. `hold` reports progress, and asks only when the next call arrives.
`insist` asks again if its question is cancelled. `wait` reports progress, and ends with `insist`.
"""

import json
import sys

SCHEMA = {"type": "object", "properties": {"size": {"type": "integer", "default": 3}}}
held = []
again = {}
waiting = []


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
            names = ("ask", "hold", "insist", "wait")
            tools = [{"name": name, "inputSchema": {"type": "object"}} for name in names]
            send(id=message["id"], result={"tools": tools})
        case {"method": "tools/call", "params": {"name": "hold"}} if not held:
            held.append(message)
            progress = {"progressToken": message["id"], "progress": 0}
            send(method="notifications/progress", params=progress)
        case {"method": "tools/call", "params": {"name": "insist"}}:
            again[f"for-{message['id']}"] = message
            ask(message)
        case {"method": "tools/call", "params": {"name": "wait"}}:
            waiting.append(message["id"])
            progress = {"progressToken": message["id"], "progress": 0}
            send(method="notifications/progress", params=progress)
        case {"method": "tools/call"}:
            while held:
                ask(held.pop())
            ask(message)
        case {"method": _, "id": _}:
            send(id=message["id"], error={"code": -32601, "message": "Method not found"})
        case {"id": str(question), "result": {"action": "cancel"}} if question in again:
            ask(again.pop(question))
        case {"id": str(question)}:
            while waiting:
                send(id=waiting.pop(), result={"content": []})
            text = json.dumps(message.get("result") or message["error"])
            send(id=int(question[4:]), result={"content": [{"type": "text", "text": text}]})
