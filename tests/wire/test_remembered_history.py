"""What a turn remembers of its earlier requests never changes a later one."""

import itertools

import attrs
import httpx
import pytest
import trio
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from agentloop import AssistantMessage, TextPart, ToolCall, ToolResultMessage, UserMessage
from agentloop._wire.history_cache import HistoryCache
from agentloop.models import Request, Retry
from agentloop.models._protocol import Reply
from tests.wire.harness import FORMATS, SSE, Pieces
from tests.wire.test_any_history import PROVIDERS, Call, Plan, Thought, plans, run_turn

# A format and a vendor. Those of one format share the address that its replies came from.
TARGETS = [
    ("chat", "azure"),
    ("chat", "groq"),
    ("chat", "deepseek"),  # the same rule for ids, so only the dialect differs
    ("chat", "mistral"),
    ("responses", "azure"),
    ("responses", "groq"),
    ("anthropic", "anthropic"),
    ("gemini", "gemini"),
    ("bedrock", "bedrock"),
]


def reword(messages, at):
    edited = attrs.evolve(messages[at], content=(TextPart("Edited."), *messages[at].content))
    return (*messages[:at], edited, *messages[at + 1 :])


EDITS = {
    "none": lambda messages, at: messages,
    "reword": reword,
    "trim the start": lambda messages, at: messages[at:],
    "trim the end": lambda messages, at: messages[: at + 1],
    "repeat": lambda messages, at: (*messages, *messages[at:]),
    "copy": lambda messages, at: tuple(attrs.evolve(message) for message in messages),
}
steps = st.tuples(
    st.integers(0, 3), st.sampled_from(list(EDITS)), st.integers(0, 20), st.sampled_from(TARGETS)
)


async def body_sent(target, request, cache=None):
    format, vendor = target
    path = "/openai/v1" if format in ("chat", "responses") else ""  # as Azure adds it
    bodies = []

    def respond(sent):
        bodies.append(sent.content)
        stream = Pieces([FORMATS[format].last_reply])
        return httpx.Response(200, headers={"content-type": SSE}, stream=stream)

    async with httpx.AsyncClient(transport=httpx.MockTransport(respond)) as client:
        model = FORMATS[format].model(
            "gemini-3-pro" if format == "gemini" else "m",
            base_url=f"http://127.0.0.{list(PROVIDERS).index(format) + 1}:1{path}",
            api_key="key-for-tests",
            retry=Retry(attempts=1),
            client=client,
            provider=vendor,
        )
        await model.respond(request, Reply(max_bytes=2**20, history_cache=cache))
    (body,) = bodies
    return body


async def compare(format, plans, steps):
    history, serials = (), itertools.count()
    for plan in [attrs.evolve(plans[0], provider=format), *plans[1:]]:
        history = await run_turn(plan, history, serials)
    usual, *siblings = [target for target in TARGETS if target[0] == format]
    request, rest = Request(messages=history[:1]), history[1:]
    cache = HistoryCache()
    for growth, edit, at, other in steps:
        grown, rest = request.messages + rest[:growth], rest[growth:]
        edited = EDITS[edit](grown, at % len(grown))
        targets = [usual, *siblings, other, usual]
        for target, messages in [(usual, grown), *((target, edited) for target in targets)]:
            request = request.replace(messages=messages)
            assert await body_sent(target, request, cache) == await body_sent(target, request)


@pytest.mark.parametrize("format", FORMATS)
@settings(
    max_examples=15,
    derandomize=True,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@example(  # replies that follow results, which is where vendors' dialects differ
    plans=[Plan("chat", replies=[([Thought(False), Call("call_1", "look", "{}")], False)] * 3)],
    steps=[(3, "none", 0, TARGETS[0])] * 3,
)
@given(st.lists(plans, min_size=2, max_size=3), st.lists(steps, min_size=4, max_size=6))
def test_requests_match_those_encoded_afresh(format, plans, steps):
    """Byte for byte, as the history grows, is edited or trimmed, and the model changes."""
    trio.run(compare, format, plans, steps)


@pytest.mark.parametrize("target", TARGETS[:-1], ids="-".join)
def test_a_step_encodes_only_what_is_new(target):
    """Once a round is over, its messages are not read again."""
    reads = []

    class Result(ToolResultMessage):
        def __getattribute__(self, name):
            reads.append(name)
            return super().__getattribute__(name)

    async def main():
        history, cache, counts = [UserMessage("Go.")], HistoryCache(), []
        for step in range(8):
            reply = AssistantMessage([ToolCall(f"call0000{step}", "look")])
            history += [reply, Result(f"call0000{step}", "look", "Seen.")]
            reads.clear()
            await body_sent(target, Request(messages=history), cache)
            counts.append(len(reads))
        assert counts[-1] == counts[2] > 0

    trio.run(main)


@pytest.mark.parametrize("target", TARGETS, ids="-".join)
def test_half_a_surrogate_pair_is_mended_beside_encoded_rounds(target):
    """Mending takes another way through the encoder, which must cope with the kept bytes."""
    history = [UserMessage("Go.")]
    for call_id in ("call00001", "call00002"):
        reply = AssistantMessage([ToolCall(call_id, "look")])
        history += [reply, ToolResultMessage(call_id, "look", "Seen.")]
    broken, mended = (
        trio.run(body_sent, target, Request(messages=history, instructions=text))
        for text in ("Be \ud83d", "Be \ufffd")
    )
    assert broken == mended
