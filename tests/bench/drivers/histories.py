"""What a request holds, in each format, so that the server can refuse one that leaves work out."""

from typing import NamedTuple


class History(NamedTuple):
    tools: int  # that the request offers
    calls: list[str]  # each one's id or, in Gemini's format, its tool
    results: list[str]  # the same, of the call that each answers


def chat(request):
    messages = request["messages"]
    return History(
        len(request.get("tools", ())),
        [call["id"] for message in messages for call in message.get("tool_calls") or ()],
        [message["tool_call_id"] for message in messages if message["role"] == "tool"],
    )


def responses(request):
    """The server calls no tools in this format."""
    return History(len(request.get("tools", ())), [], [])


def anthropic(request):
    contents = (message["content"] for message in request["messages"])
    blocks = [block for content in contents if isinstance(content, list) for block in content]
    return History(
        len(request.get("tools", ())),
        [block["id"] for block in blocks if block["type"] == "tool_use"],
        [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"],
    )


def gemini(request):
    parts = [part for content in request["contents"] for part in content["parts"]]
    return History(
        sum(len(group["functionDeclarations"]) for group in request.get("tools", ())),
        [part["functionCall"]["name"] for part in parts if "functionCall" in part],
        [part["functionResponse"]["name"] for part in parts if "functionResponse" in part],
    )
