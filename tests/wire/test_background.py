"""Notices and early starts, in every wire format."""

import json
import math

import httpx
import pytest
import trio

from agentloop import Agent, ToolContext, ToolError, tool
from agentloop.models import Bedrock, Retry
from agentloop.testing import Call, Wait, open_model_server
from tests.testing.test_server_formats import MODELS, model_for
from tests.wire import converse as aws
from tests.wire import test_any_history as histories
from tests.wire.harness import SSE, sse

MARK = "A notice from the system"


@pytest.mark.parametrize("name", histories.PROVIDERS)
@pytest.mark.parametrize("outcome", [*histories.RESULTS, "error"])
async def test_notices_suit_every_provider(name, outcome, autojump_clock):
    """Behind results, behind a reply that waits, and for a daemon in the turn after."""
    provider, requests = histories.PROVIDERS[name], []

    @tool(background_after=0)
    async def slow(seconds: int):
        await trio.sleep(seconds)
        if outcome == "error":
            raise ToolError("No.")
        return histories.RESULTS[outcome]

    @tool(background_after=math.inf)
    async def serve(ctx: ToolContext):
        ctx.started(daemon=True)
        await trio.sleep_forever()

    async def look():
        await trio.sleep(2)
        turn.notify("A file has changed.")
        return histories.IMAGE

    calls = [("slow", '{"seconds": 1}'), ("slow", '{"seconds": 9}'), ("serve", ""), ("look", "")]
    script = [[histories.Call(f"c{n}", *call) for n, call in enumerate(calls)]]

    def respond(request):
        requests.append(request.content.decode())
        parts = script.pop() if script else [histories.Text("Well.")]
        events = provider.write(parts, False, lambda: f"only{name}{len(requests)}{id(object())}")
        body = b"".join(map(aws.frames if provider.model is Bedrock else sse, events))
        return httpx.Response(200, headers={"content-type": SSE}, content=body)

    async with httpx.AsyncClient(transport=httpx.MockTransport(respond)) as client:
        model = provider.model(
            histories.NAMES.get(name, "m"),
            base_url="http://127.0.0.1:1",
            api_key="key-for-tests",
            retry=Retry(attempts=1),
            client=client,
            provider=histories.SERVICES.get(name, name),
        )
        agent = Agent(model, tools=[slow, serve, look])
        async with agent.open_turn("Go.") as turn:
            await turn.wait()
        await agent.run("More.", history=turn.result.messages)
    assert [request.count(MARK) for request in requests] == [0, 2, 3, 4]
    for request in requests:
        provider.check(json.loads(request))


@pytest.mark.parametrize("format", MODELS)
@pytest.mark.parametrize(
    "calls",
    [
        [Call("read", {"n": 1})],
        [Call("list_all")],
        [Call("list_all", "")],
        [
            Call("list_all", ""),
            Call("read", {"n": 1}),
            Call("read", {"n": 2}),
            Call("list_all", ""),
        ],
    ],
    ids=["one", "empty", "blank", "parallel"],
)
async def test_read_only_calls_start_before_their_reply_ends(format, calls):
    """This reply never ends."""
    started = []

    async def note(value):
        started.append(value)
        if len(started) == len(calls):
            turn.stop()
        await trio.sleep_forever()

    @tool(read_only=True)
    async def read(n: int):
        await note(n)

    @tool(read_only=True)
    async def list_all():
        await note(0)

    async with open_model_server([*calls, Wait(math.inf)]) as server:
        agent = Agent(model_for(server, format), tools=[read, list_all])
        with trio.fail_after(2):
            async with agent.open_turn("Go.") as turn:
                await turn.wait()
    assert sorted(started) == sorted(
        json.loads(x.arguments_json or "{}").get("n", 0) for x in calls
    )


@pytest.mark.parametrize("format", MODELS)
async def test_an_early_call_runs_once_and_its_result_is_sent(format):
    """Whether its arguments are blank, empty or given."""
    runs = []

    @tool(read_only=True)
    async def read(n: int = 0) -> str:
        runs.append(n)
        return f"Read {n}."

    @tool(read_only=True)
    async def list_all() -> str:
        runs.append(9)
        return "All."

    calls = Call("list_all", ""), Call("list_all"), Call("read", {"n": 1}), Call("read", "")
    async with open_model_server([*calls, Wait(0.02)], "Done.") as server:
        await Agent(model_for(server, format), tools=[read, list_all]).run("Go.")
    assert sorted(runs) == [0, 1, 9, 9]
    sent = [message.text for message in server.requests[1].messages[2:]]
    assert sent == ["All.", "All.", "Read 1.", "Read 0."]


@pytest.mark.parametrize("format", MODELS)
async def test_a_server_gets_a_notice_marked_and_behind_the_results(format):
    """The prompt has no such mark."""

    async def look() -> str:
        turn.notify("A file has changed.")
        return "Seen."

    async with open_model_server(Call("look"), "Done.") as server:
        agent = Agent(model_for(server, format), tools=[look])
        async with agent.open_turn("Go.") as turn:
            await turn.wait()
    prompt, _, result, notice = server.requests[1].messages
    assert (prompt.text, result.text) == ("Go.", "Seen.")
    assert MARK in notice.text
    assert notice.text.endswith("A file has changed.")
