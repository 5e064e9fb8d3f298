"""What each provider demands of a request's history. Shares no code with the encoders.

Each function takes a request's body and fails where the provider would refuse it.
"""

import json
import re

from tests.wire import converse

TOOL_NAME = r"[A-Za-z0-9_-]{1,64}"


def require(condition, rule):
    if not condition:
        raise AssertionError(rule)


def check_call(name, arguments):
    require(re.fullmatch(TOOL_NAME, name), f"{name!r} is not a legal tool name")
    require(isinstance(arguments, dict), "arguments are a JSON object")


def check_ids(ids, pattern):
    require(len(set(ids)) == len(ids), f"ids are unique: {ids}")
    require(all(re.fullmatch(pattern, id) for id in ids), f"ids match {pattern}: {ids}")


def check_content(content):
    blocks = [{"text": content}] if isinstance(content, str) else content
    require(blocks, "no message is empty")
    require(all(block["text"].strip() for block in blocks if "text" in block), "no text is blank")


def chat(body, id_pattern=r".{1,40}"):
    ids, waiting = [], []
    for message in body["messages"]:
        if message["role"] == "tool":
            require(message["tool_call_id"] in waiting, "a result answers an open call")
            require(isinstance(message["content"], str), "a tool message holds only text")
            waiting.remove(message["tool_call_id"])
            continue
        require(not waiting, "results directly follow their calls")
        require(message.get("tool_calls") != [], "tool_calls is not an empty list")
        for call in message.get("tool_calls", ()):
            check_call(call["function"]["name"], json.loads(call["function"]["arguments"]))
            waiting.append(call["id"])
        ids += waiting
        if message.get("content") or not waiting:
            check_content(message.get("content"))
    require(not waiting, "every call has a result")
    require(body["messages"][-1]["role"] in ("user", "tool"), "the user's side speaks last")
    check_ids(ids, id_pattern)


def mistral(body):
    chat(body, r"[A-Za-z0-9]{9}")
    roles = " ".join(message["role"] for message in body["messages"])
    require("tool user" not in roles, "no user message directly follows a result")


def deepseek(body):
    chat(body, r".+")
    for message in body["messages"]:
        if message.get("tool_calls"):
            require("reasoning_content" in message, "calls come with reasoning_content")


def responses(body):
    items, ids, waiting = body["input"], [], []
    for item, following in zip(items, [*items[1:], None], strict=True):
        match item.get("type", "message"):
            case "function_call":
                check_call(item["name"], json.loads(item["arguments"]))
                ids.append(item["call_id"])
                waiting.append(item["call_id"])
            case "function_call_output":
                require(item["call_id"] in waiting, "an output answers an open call")
                waiting.remove(item["call_id"])
            case "reasoning":
                require(item.get("encrypted_content"), "unstored reasoning is sent encrypted")
                require("summary" in item, "reasoning has a summary, even if empty")
                require(following and not is_from_user(following), "reasoning leads to something")
            case "message":
                check_content(item["content"])
                require(not (waiting and is_from_user(item)), "outputs come before the next prompt")
                if isinstance(item["content"], list):
                    for part in item["content"]:
                        is_input = part["type"].startswith("input_")
                        require(is_input == is_from_user(item), "a part's type suits its role")
    require(not waiting, "every call has an output")
    require(is_from_user(items[-1]), "the user's side speaks last")
    check_ids(ids, r".{1,64}")
    check_ids([item["id"] for item in items if "id" in item], r"[A-Za-z0-9_-]{1,64}")


def is_from_user(item):
    return item.get("role", "assistant") != "assistant" or "output" in item


def anthropic(body):
    messages, ids, waiting = body["messages"], [], []
    require(messages[0]["role"] == messages[-1]["role"] == "user", "the user is first and last")
    for message in messages:
        check_content(message["content"])
        blocks = message["content"] if isinstance(message["content"], list) else [{"type": "text"}]
        answered = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        require(sorted(answered) == sorted(waiting), "the next message answers exactly the calls")
        leading = blocks[: len(answered)]
        require(all(block["type"] == "tool_result" for block in leading), "results come first")
        require("thinking" not in blocks[-1]["type"], "a message does not end with thinking")
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
        ids += waiting
        for block in blocks:
            check_anthropic_block(block, message["role"])
        searches = [block["id"] for block in blocks if block["type"] == "server_tool_use"]
        found = [b["tool_use_id"] for b in blocks if b["type"] == "web_search_tool_result"]
        require(searches == found, "a server tool's use comes with its result")
    check_ids(ids, r"[A-Za-z0-9_-]+")


def check_anthropic_block(block, role):
    match block["type"]:
        case "tool_use":
            require(role == "assistant", "only the assistant calls")
            check_call(block["name"], block["input"])
        case "tool_result":
            require(role == "user", "only the user answers")
            if block.get("content") or block.get("is_error"):
                check_content(block.get("content"))
        case "thinking":
            require(block.get("signature"), "thinking is signed")


def gemini(body):
    contents, waiting, last_role = body["contents"], [], None
    require(contents[0]["role"] == contents[-1]["role"] == "user", "the user is first and last")
    for content in contents:
        role, parts = content["role"], content["parts"]
        require(role in ("user", "model"), "there are two roles")
        require(parts, "no content is empty")
        for part in parts:
            require(part.get("text") != "" or part.get("thoughtSignature"), "no text is empty")
        answers = [part["functionResponse"] for part in parts if "functionResponse" in part]
        answered = [(answer["name"], answer.get("id")) for answer in answers]
        require(answered == waiting, "the next content answers exactly the calls, in order")
        require(all(isinstance(a["response"], dict) for a in answers), "a response is an object")
        calling = [part for part in parts if "functionCall" in part]
        if calling:
            require((last_role, role) == ("user", "model"), "calls directly follow a user content")
            require(calling[0].get("thoughtSignature"), "a step's first call is signed")
        calls = [part["functionCall"] for part in calling]
        for call in calls:
            check_call(call["name"], call.get("args", {}))
        waiting, last_role = [(call["name"], call.get("id")) for call in calls], role


def bedrock(body, beside_results=()):
    converse.validate(body)
    messages, ids, waiting, names = body["messages"], [], [], []
    roles = [message["role"] for message in messages]
    require(roles == ["user", "assistant"] * (len(roles) // 2) + ["user"], "roles alternate")
    for message in messages:
        blocks = message["content"]
        check_content(blocks)
        kinds = [next(iter(block)) for block in blocks]
        uses = [block["toolUse"] for block in blocks if "toolUse" in block]
        results = [block["toolResult"] for block in blocks if "toolResult" in block]
        answered = [result["toolUseId"] for result in results]
        require("toolConfig" in body or not (uses or results), "calls and results need toolConfig")
        require("document" not in kinds or "text" in kinds, "a document comes with text")
        names += [block["document"]["name"] for block in blocks if "document" in block]
        if message["role"] == "user":
            require(answered == waiting, "the next message answers exactly the calls")
            others = set(kinds[len(results) :]) - {"cachePoint", *beside_results}
            require(not (results and others), "results come first, and with little else")
            for result in results:
                check_content(result["content"])
            continue
        require(kinds[-1] != "reasoningContent", "a message does not end with reasoning")
        for block in blocks:
            if thought := block.get("reasoningContent", {}).get("reasoningText"):
                require(thought.get("signature"), "reasoning is signed")
        for use in uses:
            check_call(use["name"], use["input"])
        own = [use["toolUseId"] for use in uses if "type" in use]
        require(own == answered, "a server tool's use comes with its result")
        waiting = [use["toolUseId"] for use in uses if "type" not in use]
        ids += waiting
    check_ids(ids, r"[A-Za-z0-9_-]{1,64}")
    check_ids(names, r"[A-Za-z0-9()\[\]-]+( [A-Za-z0-9()\[\]-]+)*")


def claude_on_bedrock(body):
    bedrock(body, beside_results=("text", "image"))
