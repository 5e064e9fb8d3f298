"""The floor: Trio, one httpx pool and `json`, with no features, events or checks."""

import common  # isort: skip

import json

import httpx
import trio

SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}


async def read_reply(response):
    text, calls, rest = [], [], b""
    async for data in response.aiter_raw():
        *events, rest = (rest + data).split(b"\n\n")
        for event in events:
            if event == b"data: [DONE]":
                continue
            for choice in json.loads(event[6:].decode())["choices"]:
                if content := choice["delta"].get("content"):
                    text.append(content)
                for part in choice["delta"].get("tool_calls", ()):
                    index = part.pop("index")
                    if "id" in part:
                        calls.append(part)
                    else:
                        calls[index]["function"]["arguments"] += part["function"]["arguments"]
    return text, calls


def build(base_url, model, tools):
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=20)
    trust = httpx.create_ssl_context()
    client = httpx.AsyncClient(limits=limits, timeout=600, verify=trust, trust_env=False)
    by_name = {tool.__name__: tool for tool in tools}
    offered = [
        {
            "type": "function",
            "function": {"name": name, "description": tool.__doc__, "parameters": SCHEMA},
        }
        for name, tool in by_name.items()
    ]
    url = httpx.URL(base_url + "/chat/completions")

    async def run_tool(call, result):
        tool = by_name[call["function"]["name"]]
        result["content"] = await tool(**json.loads(call["function"]["arguments"]))

    async def turn():
        messages = [{"role": "user", "content": "go"}]
        while True:
            body = {"model": model, "messages": messages, "tools": offered, "stream": True}
            async with client.stream("POST", url, json=body) as response:
                text, calls = await read_reply(response)
            if not calls:
                return len(text)
            messages.append({"role": "assistant", "tool_calls": calls})
            async with trio.open_nursery() as nursery:
                for call in calls:
                    messages.append({"role": "tool", "tool_call_id": call["id"]})
                    nursery.start_soon(run_tool, call, messages[-1])

    return turn


if __name__ == "__main__":
    options = common.make_parser().parse_args()
    with common.serving(options.port) as port:
        common.report(trio.run(common.measure, build, common.gather_trio, port, options))
