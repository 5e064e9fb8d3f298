"""The vendors' own SDKs hold a conversation with the model server, and raise its errors."""

import contextlib
import json

import anthropic
import botocore.config
import botocore.exceptions
import botocore.session
import openai
import pytest
import trio
from google import genai

from agentloop import ModelError, ReasoningPart, Usage
from agentloop.testing import Call, open_model_server

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
# Strict validation makes the SDK check each event against the vendor's schema.
OPTIONS = {"api_key": "k", "max_retries": 0, "_strict_response_validation": True}

# Each of these asks twice, with the first reply and a result in its second request. It gives the
# first reply's text, call, finish reason and output tokens.


def chat(url):
    messages = [{"role": "user", "content": "go"}]
    tools = [{"type": "function", "function": {"name": "double", "parameters": SCHEMA}}]
    with openai.OpenAI(base_url=url, **OPTIONS) as client:

        def ask():
            options = {"tools": tools, "tool_choice": "required"}
            with client.chat.completions.stream(model="m", messages=messages, **options) as stream:
                return stream.get_final_completion()

        reply = ask()
        [choice] = reply.choices
        [call] = choice.message.tool_calls
        messages += (
            choice.message.to_dict(),
            {"role": "tool", "tool_call_id": call.id, "content": "8"},
        )
        ask()
    assert choice.finish_reason == "tool_calls"
    arguments = json.loads(call.function.arguments)
    return choice.message.content, call.function.name, arguments, reply.usage.completion_tokens


def responses(url):
    items = [{"role": "user", "content": "go"}]
    tools = [{"type": "function", "name": "double", "parameters": SCHEMA}]
    with openai.OpenAI(base_url=url, **OPTIONS) as client:

        def ask():
            options = {"tools": tools, "tool_choice": "required"}
            with client.responses.stream(model="m", input=items, **options) as stream:
                return stream.get_final_response()

        reply = ask()
        call = reply.output[-1]
        items += [item.to_dict() for item in reply.output]
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": "8"})
        ask()
    assert reply.status == "completed"
    return reply.output_text, call.name, json.loads(call.arguments), reply.usage.output_tokens


def claude(url, client=None):
    messages = [{"role": "user", "content": "go"}]
    options = {
        "tools": [{"name": "double", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
    }
    with client or anthropic.Anthropic(base_url=url, **OPTIONS) as client:

        def ask():
            with client.messages.stream(
                model="m", max_tokens=9, messages=messages, **options
            ) as stream:
                return stream.get_final_message()

        reply = ask()
        _, text, call = reply.content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "8"}
        messages += (
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [result]},
        )
        ask()
    assert reply.stop_reason == "tool_use"
    return text.text, call.name, call.input, reply.usage.output_tokens


def claude_on_vertex(url):
    place = {"region": "global", "project_id": "p", "access_token": "t"}
    return claude(url, anthropic.AnthropicVertex(base_url=url, max_retries=0, **place))


def gemini(url, **options):
    config = {
        "tools": [
            {"function_declarations": [{"name": "double", "parameters_json_schema": SCHEMA}]}
        ],
        "tool_config": {"function_calling_config": {"mode": "ANY"}},
    }
    with genai.Client(api_key="k", http_options={"base_url": url}, **options) as client:
        talk = client.chats.create(model="m", config=config)
        chunks = list(talk.send_message_stream("go"))
        parts = [part for chunk in chunks for part in chunk.parts or ()]
        [call] = [part.function_call for part in parts if part.function_call]
        result = genai.types.Part.from_function_response(name=call.name, response={"output": 8})
        list(talk.send_message_stream(result))
    assert chunks[-1].candidates[0].finish_reason == "STOP"
    text = "".join(part.text for part in parts if part.text and not part.thought)
    return text, call.name, call.args, chunks[-1].usage_metadata.candidates_token_count


def gemini_on_vertex(url):
    return gemini(url, vertexai=True)


def bedrock(url):
    client = botocore.session.Session().create_client(
        "bedrock-runtime",
        region_name="us-east-1",
        endpoint_url=url,
        aws_access_key_id="a",
        aws_secret_access_key="s",
        config=botocore.config.Config(retries={"total_max_attempts": 1}),
    )
    messages = [{"role": "user", "content": [{"text": "go"}]}]
    spec = {"name": "double", "inputSchema": {"json": SCHEMA}}
    config = {"tools": [{"toolSpec": spec}], "toolChoice": {"any": {}}}

    def ask():
        response = client.converse_stream(modelId="a/b:0", messages=messages, toolConfig=config)
        with contextlib.closing(response["stream"]) as stream:
            return list(stream)

    with contextlib.closing(client):
        events = ask()
        last = {name: fields for event in events for name, fields in event.items()}
        deltas = [x["contentBlockDelta"]["delta"] for x in events if "contentBlockDelta" in x]
        text = "".join(delta.get("text", "") for delta in deltas)
        use = last["contentBlockStart"]["start"]["toolUse"]
        use["input"] = json.loads(deltas[-1]["toolUse"]["input"])
        result = {"toolUseId": use["toolUseId"], "content": [{"json": 8}]}
        messages.append({"role": "assistant", "content": [{"text": text}, {"toolUse": use}]})
        messages.append({"role": "user", "content": [{"toolResult": result}]})
        ask()
    assert last["messageStop"]["stopReason"] == "tool_use"
    return text, use["name"], use["input"], last["metadata"]["usage"]["outputTokens"]


# With what each raises for a rate limit before the reply, and in the middle of it.
SDKS = {
    chat: (openai.RateLimitError, openai.APIError),
    responses: (openai.RateLimitError, openai.APIError),
    claude: (anthropic.RateLimitError, anthropic.APIStatusError),
    claude_on_vertex: (anthropic.RateLimitError, anthropic.APIStatusError),
    gemini: (genai.errors.ClientError, genai.errors.ClientError),
    gemini_on_vertex: (genai.errors.ClientError, genai.errors.ClientError),
    bedrock: (botocore.exceptions.ClientError, botocore.exceptions.EventStreamError),
}


@pytest.mark.parametrize("converse", SDKS)
async def test_the_sdk_and_the_server_understand_each_other(converse):
    usage = Usage(input_tokens=9, output_tokens=5)
    first = [ReasoningPart("hm"), "Let ", "me.", Call("double", {"n": 4}), usage]
    busy = ModelError("Slow down.", kind="rate_limit")
    async with open_model_server(first, "Eight.", busy, ["Hal", busy]) as server:
        seen = await trio.to_thread.run_sync(converse, server.base_url)
        for error in SDKS[converse]:
            with pytest.raises(error, match="Slow down"):
                await trio.to_thread.run_sync(converse, server.base_url)
    assert seen == ("Let me.", "double", {"n": 4}, 5)
    request = server.requests[1]
    assert (request.tool_choice, request.tools[0].schema) == ("required", SCHEMA)
    assert (request.messages[-1].name, request.messages[-1].text) == ("double", "8")
    assert request.messages[-2].calls[0].arguments == {"n": 4}
