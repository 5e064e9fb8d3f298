"""The whole desk on the wire, with each agent on another provider."""

import json

import httpx
import pytest

from agentloop import dump_messages, load_messages
from agentloop.models import Retry
from agentloop.testing import Call
from tests.agents import desk
from tests.wire import rules
from tests.wire.harness import FORMATS, SSE, chunk, sse


def chat(text, calls):
    functions = [{"name": name, "arguments": json.dumps(given)} for name, given in calls]
    made = [{"index": n, "id": f"c{n}", "function": each} for n, each in enumerate(functions)]
    return sse(chunk("stop", content=text, tool_calls=made))


def responses(text, calls):
    made = [
        {"type": "function_call", "call_id": f"c{n}", "name": name, "arguments": json.dumps(given)}
        for n, (name, given) in enumerate(calls)
    ]
    return sse(
        {"type": "response.output_text.delta", "output_index": 0, "delta": text},
        *[
            {"type": "response.output_item.done", "output_index": n, "item": item}
            for n, item in enumerate(made, 1)
        ],
        {"type": "response.completed"},
    )


def anthropic(text, calls):
    made = [
        {"type": "tool_use", "id": f"c{n}", "name": name, "input": given}
        for n, (name, given) in enumerate(calls)
    ]
    content = [{"type": "text", "text": text}, *made]
    return sse(
        {"type": "message_start", "message": {"content": content, "stop_reason": "end_turn"}}
    )


def gemini(text, calls):
    made = [
        {"functionCall": {"name": name, "args": given}, "thoughtSignature": "c2ln"}
        for name, given in calls
    ]
    return sse(
        {"candidates": [{"content": {"parts": [{"text": text}, *made]}, "finishReason": "STOP"}]}
    )


ENCODERS = [chat, responses, anthropic, gemini]


class Served:
    """A real model, whose server says what `script` does and enforces its provider's rules."""

    price = desk.PRICE

    def __init__(self, encode, script):
        self.name, self.bodies = encode.__name__, []
        self._encode, self._script = encode, script

    async def respond(self, request, reply):
        parts = self._script(request)
        text = "".join(part for part in parts if isinstance(part, str))
        calls = [
            (part.name, json.loads(part.arguments_json)) for part in parts if isinstance(part, Call)
        ]

        def serve(sent):
            self.bodies.append(sent.content.decode())
            return httpx.Response(
                200, headers={"content-type": SSE}, content=self._encode(text, calls)
            )

        async with httpx.AsyncClient(transport=httpx.MockTransport(serve)) as client:
            model = FORMATS[self.name].model(
                "m",
                base_url="http://127.0.0.1:1/v1",
                api_key="key-for-tests",
                retry=Retry(attempts=1),
                client=client,
            )
            await model.respond(request, reply)
        getattr(rules, self.name)(json.loads(self.bodies[-1]))


@pytest.mark.parametrize("shift", [0, 1, 2, 3])
@pytest.mark.parametrize("first", range(4), ids=[each.__name__ for each in ENCODERS])
async def test_every_feature_works_in_each_format_and_between_them(first, shift):
    """Each format hands off to each, and the sub-agent's pause goes through a dump."""
    scripts = [desk.triage_reply, desk.billing_reply, desk.clerk_reply]
    models = {x: Served(ENCODERS[(first + n * shift) % 4], x) for n, x in enumerate(scripts)}
    ran = []
    agent = desk.make_desk(ran.append, models.get)
    paused = await agent.run("Refund me.")
    history = load_messages(dump_messages(paused.messages))
    result = await agent.run(None, history=history, answers=desk.approvals(paused))

    assert (history, result.output, result.agent) == (paused.messages, {"euros": 9}, "billing")
    assert ran == ["look_up", "refund", "log"]
    assert (paused.usage.requests, result.usage.requests) == (5, 3)
    before, found, *later = models[desk.billing_reply].bodies
    assert ("prompt" in before, "prompt" in found) == (False, True)  # the clerk's parameter
    assert desk.CLERKS_NOTE in dump_messages(history)
    assert not [body for body in later if desk.CLERKS_NOTE in body or desk.CARD in body]
