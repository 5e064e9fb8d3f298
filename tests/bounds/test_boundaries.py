"""Each limit allows exactly its value, and says what to change one past it."""

import json

import httpx
import pytest
import trio
import trio.testing

from agentloop import Agent, LimitExceededError, Limits, PayloadTooLargeError, ToolContext, Usage
from agentloop.models import OpenAIChat
from agentloop.testing import Call, ScriptedModel
from tests.bounds.floods import DONE, JSON, OPEN_TEXT, SSE, call, event
from tests.support import agent_calling, statuses


async def noop():
    return "ok"


def assert_too_large(error, setting, cap, observed):
    assert error.code == "payload_too_large"
    assert (error.details["max_bytes"], error.details["observed_bytes"]) == (cap, observed)
    assert f"Limits({setting}=" in error.next_action


@pytest.mark.parametrize(
    ("setting", "enough"), [("max_steps", 2), ("max_tool_calls", 3), ("max_total_tokens", 61)]
)
async def test_counts(setting, enough):
    """A turn of two steps and three calls, whose first step spends 60 tokens."""

    def run(limit):
        model = ScriptedModel([Usage(input_tokens=60), *[Call("noop")] * 3], "done")
        return Agent(model, tools=[noop], limits=Limits(**{setting: limit})).run("go")

    assert (await run(enough)).output == "done"
    with pytest.raises(LimitExceededError) as caught:
        await run(enough - 1)
    assert caught.value.code == f"{setting}_exceeded"
    assert caught.value.details == {"setting": setting, "limit": enough - 1}
    assert f"Limits({setting}=" in caught.value.next_action


@pytest.mark.parametrize(("calls", "seconds"), [(16, 1), (17, 2)])
async def test_max_tool_workers(calls, seconds, autojump_clock):
    """Sixteen calls run at once, and the next waits."""

    async def nap():
        await trio.sleep(1)

    await Agent(ScriptedModel([Call("nap")] * calls, "done"), tools=[nap]).run("go")
    assert trio.current_time() == seconds


async def test_event_buffer():
    """Once the consumer stalls, a tool can emit exactly as many events as the buffer holds."""
    sent, stalled = [], trio.Event()

    async def chatter(ctx: ToolContext):
        await stalled.wait()
        for number in range(100):
            await ctx.emit("n", number)
            sent.append(number)

    async with agent_calling(chatter, limits=Limits(event_buffer=5)).open_turn("go") as turn:
        with trio.move_on_after(0.05):
            async for _ in turn:
                pass
        stalled.set()
        await trio.testing.wait_all_tasks_blocked()
        assert len(sent) == 5


async def test_max_event_bytes():
    """The name counts, and the value as JSON."""

    async def report(ctx: ToolContext):
        await ctx.emit("n", "x" * 97)
        with pytest.raises(PayloadTooLargeError) as caught:
            await ctx.emit("n", "x" * 98)
        assert_too_large(caught.value, "max_event_bytes", 100, 101)

    result = await agent_calling(report, limits=Limits(max_event_bytes=100)).run("go")
    assert statuses(result) == ["ok"]


async def run_against(body, headers, sizes=None, **limits):
    def respond(request):
        if sizes is not None:
            sizes.append(len(request.content))
        if b'"tool_call_id"' in request.content:
            return httpx.Response(200, headers=SSE, content=event(content="done") + DONE)
        return httpx.Response(200, headers=headers, stream=httpx.ByteStream(body))

    async with httpx.AsyncClient(transport=httpx.MockTransport(respond)) as client:
        model = OpenAIChat("m", base_url="http://127.0.0.1/v1", client=client)
        return await Agent(model, limits=Limits(**limits)).run("go")


DOCUMENT = OPEN_TEXT + b"x" * 1000 + b'"}}]}'
LINE = event(content="x" * 1000)
CROWDED = call(json.dumps({"a": [0] * 69_998}), name="f") + DONE


@pytest.mark.parametrize(
    ("body", "headers", "size"),
    [
        pytest.param(DOCUMENT, JSON, len(DOCUMENT), id="body"),
        pytest.param(
            DOCUMENT, JSON | {"content-length": str(len(DOCUMENT))}, len(DOCUMENT), id="declared"
        ),
        pytest.param(LINE + DONE, SSE, len(LINE.strip()), id="event"),
        pytest.param(LINE * 3 + DONE, SSE, 3001, id="kept, and one byte for the part"),
        pytest.param(CROWDED, SSE, 70_000 * 128, id="decoded"),
    ],
)
async def test_max_response_bytes(body, headers, size):
    """It caps a body, an event, what is kept, and what that decodes to."""
    assert (await run_against(body, headers, max_response_bytes=size)).status == "completed"
    with pytest.raises(PayloadTooLargeError) as caught:
        await run_against(body, headers, max_response_bytes=size - 1)
    assert_too_large(caught.value, "max_response_bytes", size - 1, size)


async def test_max_request_bytes():
    """A request one byte too long is not sent."""
    sizes = []
    await run_against(DOCUMENT, JSON, sizes)
    size = sizes[0]
    await run_against(DOCUMENT, JSON, sizes, max_request_bytes=size)
    with pytest.raises(PayloadTooLargeError) as caught:
        await run_against(DOCUMENT, JSON, sizes, max_request_bytes=size - 1)
    assert_too_large(caught.value, "max_request_bytes", size - 1, size)
    assert sizes == [size, size]


async def test_max_tool_result_bytes():
    """One byte past it, the middle gives way to a marker with the size."""

    async def write(size: int):
        return "x" * size

    model = ScriptedModel([Call("write", {"size": size}) for size in (200, 201)], "done")
    result = await Agent(model, tools=[write], limits=Limits(max_tool_result_bytes=200)).run("go")
    whole, cut = [message.text for message in result.messages[2:4]]
    assert whole == "x" * 200
    assert len(cut) == 200
    assert "201 bytes" in cut
