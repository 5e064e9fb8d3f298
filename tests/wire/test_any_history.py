"""Any history that real turns leave can be sent to any provider."""

import functools
import itertools
import json
import re

import attrs
import httpx
import trio
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agentloop import Agent, AssistantMessage, ImagePart, ModelError
from agentloop.models import Anthropic, Bedrock, Gemini, OpenAIChat, OpenAIResponses, Retry, Vertex
from agentloop.testing import check_history
from tests.wire import converse as aws
from tests.wire import rules
from tests.wire.harness import SSE, chunk, sse

# The writers below turn a drawn reply into one format's events. `mark()` gives a new string that
# names the provider: it goes in every signature, thought and block that must stay with it.


@attrs.frozen
class Text:
    text: str


@attrs.frozen
class Thought:
    is_shown: bool


@attrs.frozen
class Search:
    """A provider's own tool."""


@attrs.frozen
class Call:
    id: str
    name: str
    arguments: str


def has_calls(parts):
    return any(isinstance(part, Call) for part in parts)


def write_chat(parts, is_too_long, mark):
    indexes = itertools.count()
    for part in parts:
        match part:
            case Text(text):
                yield chunk(content=text)
            case Thought(is_shown=True):
                yield chunk(reasoning_content=mark())
            case Thought() | Search():
                yield chunk(reasoning_details=[{"type": "reasoning.encrypted", "data": mark()}])
            case Call(id, name, arguments):
                index = next(indexes)
                yield chunk(tool_calls=[{"index": index, "id": id, "function": {"name": name}}])
                yield chunk(tool_calls=[{"index": index, "function": {"arguments": arguments}}])
    yield chunk("length" if is_too_long else "tool_calls" if has_calls(parts) else "stop")


def write_responses(parts, is_too_long, mark):
    output = []
    for index, part in enumerate(parts):
        match part:
            case Text(text):
                start = {"type": "message", "id": f"msg_{mark()}", "role": "assistant"}
                start["content"] = []
                delta = ("output_text", text)
                end = {"content": [{"type": "output_text", "text": text, "annotations": []}]}
            case Thought(is_shown):
                start = {"type": "reasoning", "id": f"rs_{mark()}", "summary": []}
                delta = ("reasoning_summary_text", mark()) if is_shown else None
                summary = [{"type": "summary_text", "text": delta[1]}] if delta else []
                end = {"summary": summary, "encrypted_content": mark()}
            case Search():
                start = {"type": "web_search_call", "id": f"ws_{mark()}", "status": "in_progress"}
                delta, end = None, {"status": "completed", "action": {"type": "search"}}
            case Call(id, name, arguments):
                # Without a call id the item's id stands in, and may then go to anyone.
                item_id = f"fc_{mark() if id else mark().upper()}"
                start = {"type": "function_call", "id": item_id, "call_id": id, "name": name}
                start["arguments"] = ""
                delta, end = ("function_call_arguments", arguments), {"arguments": arguments}
        yield {"type": "response.output_item.added", "output_index": index, "item": start}
        if delta:
            place = {"output_index": index, "item_id": start["id"]}
            place["summary_index" if isinstance(part, Thought) else "content_index"] = 0
            yield {"type": f"response.{delta[0]}.delta", "delta": delta[1], **place}
        output.append(start | end)
        yield {"type": "response.output_item.done", "output_index": index, "item": output[-1]}
    status = "incomplete" if is_too_long else "completed"
    details = {"reason": "max_output_tokens"} if is_too_long else None
    response = {"status": status, "incomplete_details": details, "output": output}
    yield {"type": f"response.{status}", "response": response}


def anthropic_blocks(parts, mark):
    for part in parts:
        match part:
            case Text(text):
                yield {"type": "text", "text": ""}, [{"type": "text_delta", "text": text}]
            case Thought(is_shown):
                thought = {"type": "thinking_delta", "thinking": mark() if is_shown else ""}
                signature = {"type": "signature_delta", "signature": mark()}
                yield {"type": "thinking", "thinking": "", "signature": ""}, [thought, signature]
            case Search():
                id = f"srvtoolu_{mark()}"
                query = {"type": "input_json_delta", "partial_json": '{"query": "q"}'}
                use = {"type": "server_tool_use", "id": id, "name": "web_search", "input": {}}
                yield use, [query]
                yield {"type": "web_search_tool_result", "tool_use_id": id, "content": []}, []
            case Call(id, name, arguments):
                delta = {"type": "input_json_delta", "partial_json": arguments}
                yield {"type": "tool_use", "id": id, "name": name, "input": {}}, [delta]


def write_anthropic(parts, is_too_long, mark):
    yield {"type": "message_start", "message": {"role": "assistant", "content": []}}
    for index, (block, deltas) in enumerate(anthropic_blocks(parts, mark)):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    reason = "max_tokens" if is_too_long else "tool_use" if has_calls(parts) else "end_turn"
    yield {"type": "message_delta", "delta": {"stop_reason": reason}}
    yield {"type": "message_stop"}


def write_gemini(parts, is_too_long, mark):
    for index, part in enumerate(parts):
        match part:
            case Text(text):
                sent = {"text": text}
            case Thought(is_shown=True):
                sent = {"text": mark(), "thought": True}
            case Thought():
                sent = {"text": "", "thoughtSignature": mark()}
            case Search():
                sent = {"executableCode": {"language": "PYTHON", "code": mark()}}
            case Call(id, name, arguments):
                args = json.loads(arguments) if arguments.endswith("}") else {}  # never cut off
                sent = {"functionCall": {"name": name, "args": args} | ({"id": id} if id else {})}
                if not has_calls(parts[:index]):
                    sent["thoughtSignature"] = mark()
        yield {"candidates": [{"content": {"role": "model", "parts": [sent]}}]}
    yield {"candidates": [{"finishReason": "MAX_TOKENS" if is_too_long else "STOP"}]}


def write_bedrock(parts, is_too_long, mark):
    yield {"messageStart": {"role": "assistant"}}
    for index, part in enumerate(parts):
        match part:
            case Text(text):
                yield aws.delta(index, text=text)
            case Thought(is_shown=True):
                yield aws.delta(index, reasoningContent={"text": mark()})
                yield aws.delta(index, reasoningContent={"signature": mark()})
            case Thought():
                hidden = mark().ljust(32, "A")  # valid base64, in which the mark still shows
                yield aws.delta(index, reasoningContent={"redactedContent": hidden})
            case Search():
                id = mark()
                yield from aws.call(100 + index, id, "search", "{}", type="server_tool_use")
                yield aws.start(index, toolResult={"toolUseId": id})
                yield aws.delta(index, toolResult=[{"text": mark()}])
            case Call(id, name, arguments):
                yield from aws.call(index, id, name, arguments)[:-1]
        yield aws.stop(index)
    yield aws.ending(
        "max_tokens" if is_too_long else "tool_use" if has_calls(parts) else "end_turn"
    )


@attrs.frozen
class Provider:
    model: type
    write: object
    check: object
    history_field: str


VERTEX = functools.partial(Vertex, project="p")
NAMES = {
    "gemini": "gemini-3-pro",
    "vertexgemini": "gemini-3-pro",
    "vertexclaude": "claude-m",
    "claude": "us.anthropic.claude-sonnet-4-6",
}
# OpenAI's own dialect goes by host name. Azure's is the same, at any address.
SERVICES = {
    "chat": "azure",
    "responses": "azure",
    "vertexgemini": None,
    "vertexclaude": None,
    "claude": "bedrock",
}
PROVIDERS = {
    "chat": Provider(OpenAIChat, write_chat, rules.chat, "messages"),
    "responses": Provider(OpenAIResponses, write_responses, rules.responses, "input"),
    "anthropic": Provider(Anthropic, write_anthropic, rules.anthropic, "messages"),
    "gemini": Provider(Gemini, write_gemini, rules.gemini, "contents"),
    "mistral": Provider(OpenAIChat, write_chat, rules.mistral, "messages"),
    "deepseek": Provider(OpenAIChat, write_chat, rules.deepseek, "messages"),
    "vertexgemini": Provider(VERTEX, write_gemini, rules.gemini, "contents"),
    "vertexclaude": Provider(VERTEX, write_anthropic, rules.anthropic, "messages"),
    "bedrock": Provider(Bedrock, write_bedrock, rules.bedrock, "messages"),
    "claude": Provider(Bedrock, write_bedrock, rules.claude_on_bedrock, "messages"),
}
IMAGE = ImagePart(b"\x89PNG\r\n\x1a\n", "image/png")
RESULTS = {"text": "Found.", "blank": " ", "image": IMAGE, "both": ["See:", IMAGE]}
ARGUMENTS = [json.dumps({"kind": kind}) for kind in RESULTS] + ["{}", "", '{"kind": "te', "[1]"]

calls = st.builds(
    Call,
    st.sampled_from(["call_1", "search:0", "", "abcDEF123", "é .", "x" * 70]),
    st.sampled_from(["look", "look", "look", "no.such tool"]),
    st.sampled_from(ARGUMENTS),
)
texts = st.sampled_from(["Hello", " there. ", "", " \n"]).map(Text)
parts = st.one_of(calls, texts, st.builds(Thought, st.booleans()), st.just(Search()))
replies = st.tuples(st.lists(parts, max_size=5), st.sampled_from([False, False, False, True]))


@attrs.frozen
class Plan:
    """One turn. A moment is an event of a stream, or the start of a tool."""

    provider: str
    prompt: object = "Go on."
    replies: list = attrs.Factory(list)
    mishap: str | None = None
    moment: int = 0
    has_tools: bool = True


plans = st.builds(
    Plan,
    st.sampled_from(list(PROVIDERS)),
    st.sampled_from(["Go.", ["", "Look:", IMAGE], [IMAGE]]),
    st.lists(replies, min_size=1, max_size=3),
    st.sampled_from([None, "stop", "cut"]),
    st.integers(0, 16),
)


async def run_turn(plan, history, serials):
    """Play `plan`, check each request that it makes, and give the history that it leaves."""
    name, provider = plan.provider, PROVIDERS[plan.provider]
    script, moments, requests = iter(plan.replies), itertools.count(), []

    async def is_cut():
        if next(moments) != plan.moment:
            return False
        if plan.mishap == "stop":
            turn.stop()
            await trio.sleep_forever()
        return plan.mishap == "cut"

    async def look(kind: str = "text"):
        """Look at something."""
        if await is_cut():
            raise ConnectionError
        return RESULTS[kind]

    class Stream(httpx.AsyncByteStream):
        def __init__(self, reply):
            self.events = provider.write(*reply, lambda: f"only{name}{next(serials)}")

        def __aiter__(self):
            return self

        async def __anext__(self):
            event = next(self.events, None)
            if event is None or await is_cut():
                raise StopAsyncIteration
            return aws.frames(event) if provider.model is Bedrock else sse(event)

    def respond(request):
        requests.append(request.content.decode())
        stream = Stream(next(script, ([Text("Done.")], False)))
        return httpx.Response(200, headers={"content-type": SSE}, stream=stream)

    async with httpx.AsyncClient(transport=httpx.MockTransport(respond)) as client:
        model = provider.model(
            NAMES.get(name, "m"),
            base_url=f"http://127.0.0.{list(PROVIDERS).index(name) + 1}:1",
            api_key="key-for-tests",
            retry=Retry(attempts=1),
            client=client,
            provider=SERVICES.get(name, name),
        )
        agent = Agent(model, tools=[look] if plan.has_tools else [])
        try:
            async with agent.open_turn(plan.prompt, history=history) as turn:
                await turn.wait()
        except ModelError:
            if not plan.replies:
                raise
    check_requests(name, requests)
    check_history(turn.result.messages)
    return turn.result.messages


def check_requests(name, requests):
    provider, earlier = PROVIDERS[name], []
    assert requests
    for request in requests:
        body = json.loads(request)
        sent = body[provider.history_field]
        try:
            provider.check(body)
            assert set(re.findall(r"only([a-z]+)\d", request)) <= {name}
            assert json.dumps(sent[: len(earlier)]) == json.dumps(earlier)
        except AssertionError as error:
            error.add_note(f"Sent to {name}: {json.dumps(sent)}")
            raise
        earlier = sent


async def converse(plans, resume):
    history, serials = (), itertools.count()
    for plan in plans:
        history = await run_turn(plan, history, serials)
    prompt = None if resume and not isinstance(history[-1], AssistantMessage) else "Go on."
    for name in PROVIDERS:
        await run_turn(Plan(name, prompt), history, serials)
    await run_turn(Plan("claude", prompt, has_tools=False), history, serials)


@settings(
    max_examples=120, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.lists(plans, min_size=1, max_size=4), st.booleans())
def test_any_history_suits_every_provider(plans, resume):
    """Each request obeys its format, holds nothing of another provider's, and extends the last."""
    trio.run(converse, plans, resume)
