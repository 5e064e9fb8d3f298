"""Streamed replies, with the fields that the vendors send. Each event is one HTTP chunk.

A reply is a generator function of its words, or of the names of the tools that it calls. It yields
`(is_delta, chunk)`. A paced reply pauses before each delta: a word, or the end of a call.
"""

import functools
import itertools
import json

MODEL = "bench-2026-01-01"


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def named_event(kind, **fields):
    return chunk(f"event: {kind}\ndata: {compact({'type': kind, **fields})}\n\n".encode())


def chat_event(reply_id, delta=None, finish=None, usage=None):
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
    body = {
        "id": f"chatcmpl-{reply_id:029d}",
        "object": "chat.completion.chunk",
        "created": 1760000000,
        "model": "bench",
        "service_tier": "default",
        "system_fingerprint": "fp_0123456789",
        "choices": [] if usage else [choice],
        "usage": usage,
        "obfuscation": "Ab3dE",
    }
    return chunk(f"data: {compact(body)}\n\n".encode())


def chat_ending(reply_id, reason, tokens=10):
    usage = {"prompt_tokens": tokens, "completion_tokens": 10, "total_tokens": tokens + 10}
    finish = chat_event(reply_id, {}, reason)
    return finish + chat_event(reply_id, usage=usage) + chunk(b"data: [DONE]\n\n")


def chat_calls(reply_id, names):
    yield False, chat_event(reply_id, {"role": "assistant", "content": None})
    for index, name in enumerate(names):
        start = {"id": f"call_{reply_id}_{index}", "type": "function"}
        for part in (
            start | {"function": {"name": name, "arguments": ""}},
            {"function": {"arguments": '{"x":'}},
            {"function": {"arguments": f"{reply_id * 1000 + index}}}"}},
        ):
            is_last = part["function"]["arguments"].endswith("}")
            yield is_last, chat_event(reply_id, {"tool_calls": [{"index": index, **part}]})
    yield False, chat_ending(reply_id, "tool_calls")


def chat_text(reply_id, words):
    # Cached, so that the server keeps pace with thousands of streams.
    delta = functools.cache(lambda word: chat_event(reply_id, {"content": word}))
    yield False, chat_event(reply_id, {"role": "assistant", "content": "", "refusal": None})
    for word in words:
        yield True, delta(word)
    yield False, chat_ending(reply_id, "stop")


def chat_played(reply_id, deltas, tokens):
    for delta in deltas:
        yield True, chat_event(reply_id, {"role": "assistant", **delta})
    yield False, chat_ending(reply_id, "tool_calls" if "tool_calls" in delta else "stop", tokens)


def responses_text(reply_id, words):
    numbers, words = itertools.count(), list(words)

    def event(kind, **fields):
        return named_event(f"response.{kind}", **fields, sequence_number=next(numbers))

    response = {"id": f"resp_{reply_id:050d}", "object": "response", "model": MODEL}
    response |= {"created_at": 1760000000, "status": "in_progress", "output": [], "usage": None}
    item = {"id": f"msg_{reply_id:050d}", "type": "message", "role": "assistant"}
    item |= {"status": "in_progress", "content": []}
    part = {"type": "output_text", "annotations": [], "logprobs": [], "text": ""}
    place = {"content_index": 0, "item_id": item["id"], "output_index": 0}
    yield False, event("created", response=response)
    yield False, event("in_progress", response=response)
    yield False, event("output_item.added", item=item, output_index=0)
    yield False, event("content_part.added", **place, part=part)
    padding = {"logprobs": [], "obfuscation": "Ab3dEf6hIj9"}
    for word in words:
        yield True, event("output_text.delta", delta=word, **place, **padding)
    part |= {"text": "".join(words)}
    item |= {"status": "completed", "content": [part]}
    usage = {"input_tokens": 10, "output_tokens": len(words), "total_tokens": 10 + len(words)}
    response |= {"status": "completed", "output": [item], "usage": usage}
    yield False, event("output_text.done", **place, logprobs=[], text=part["text"])
    yield False, event("content_part.done", **place, part=part)
    yield False, event("output_item.done", item=item, output_index=0)
    yield False, event("completed", response=response)


def anthropic_message(reply_id, content, stop_reason):
    usage = {"input_tokens": 10, "cache_read_input_tokens": 0, "output_tokens": 10}
    message = {"model": MODEL, "id": f"msg_{reply_id:024d}", "type": "message", "role": "assistant"}
    message |= {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
    yield False, named_event("message_start", message=message)
    yield from content
    yield False, named_event("message_delta", delta={"stop_reason": stop_reason}, usage=usage)
    yield False, named_event("message_stop")


def anthropic_calls(reply_id, names):
    def content():
        for index, name in enumerate(names):
            block = {
                "type": "tool_use",
                "id": f"toolu_{reply_id}_{index}",
                "name": name,
                "input": {},
            }
            yield False, named_event("content_block_start", index=index, content_block=block)
            for part in ('{"x":', f"{reply_id * 1000 + index}}}"):
                delta = {"type": "input_json_delta", "partial_json": part}
                yield False, named_event("content_block_delta", index=index, delta=delta)
            yield False, named_event("content_block_stop", index=index)

    return anthropic_message(reply_id, content(), "tool_use")


def anthropic_text(reply_id, words):
    def content():
        block = {"type": "text", "text": ""}
        yield False, named_event("content_block_start", index=0, content_block=block)
        yield False, named_event("ping")
        for word in words:
            delta = {"type": "text_delta", "text": word}
            yield True, named_event("content_block_delta", index=0, delta=delta)
        yield False, named_event("content_block_stop", index=0)

    return anthropic_message(reply_id, content(), "end_turn")


def gemini_event(reply_id, parts, tokens, **ending):
    candidate = {"content": {"parts": parts, "role": "model"}, **ending, "index": 0}
    usage = {
        "promptTokenCount": 10,
        "candidatesTokenCount": tokens,
        "totalTokenCount": 10 + tokens,
        "promptTokensDetails": [{"modality": "TEXT", "tokenCount": 10}],
        "serviceTier": "standard",
    }
    body = {"candidates": [candidate], "usageMetadata": usage, "modelVersion": MODEL}
    body["responseId"] = f"{reply_id:023d}"
    return chunk(f"data: {json.dumps(body, separators=(',', ': '))}\r\n\r\n".encode())


def gemini_calls(reply_id, names):
    parts = [
        {"functionCall": {"name": name, "args": {"x": reply_id * 1000 + index}}}
        for index, name in enumerate(names)
    ]
    parts[0]["thoughtSignature"] = f"{reply_id:0256d}"  # the client has to send it back
    yield False, gemini_event(reply_id, parts, 10)
    yield False, gemini_event(reply_id, [{"text": ""}], 10, finishReason="STOP")


def gemini_text(reply_id, words):
    tokens = 0
    for tokens, word in enumerate(words, 1):
        yield True, gemini_event(reply_id, [{"text": word}], tokens)
    yield False, gemini_event(reply_id, [{"text": ""}], tokens, finishReason="STOP")
