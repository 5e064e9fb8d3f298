"""Background calls, notices and `ask=`: a stream and a reload must tell the same story."""

import contextlib
import json
import math
import sqlite3

import pytest
import trio

from agentloop import Agent, Approve, Deny, ModelError, ToolContext, tool
from agentloop.models import Retry
from agentloop.testing import Call, ScriptedModel, Wait
from tests.asgi.support import (
    events_of,
    frames_of,
    history,
    leave_at,
    of_type,
    post,
    resume,
    say,
    serving,
)

BUILD = Call("build", id="b")
either_protocol = pytest.mark.parametrize("protocol", ["ag-ui", "ai-sdk"])


def building(*replies, ends_at=2, **options):
    """An agent whose call to `build` ends once the model is asked for that step."""
    may_end, script = trio.Event(), iter(replies)

    @tool(background_after=0)
    async def build() -> str:
        await may_end.wait()
        return "41 passed"

    @tool(background_after=math.inf)
    async def serve(ctx: ToolContext) -> None:
        ctx.started("Listening.", daemon=True)
        await trio.sleep_forever()

    def reply(request):
        if request.step == ends_at:
            may_end.set()
        return next(script)

    return Agent(
        ScriptedModel(reply, retry=Retry(initial_delay=0.01)),
        tools=[build, serve, refund],
        **options,
    )


@tool(needs_approval=True)
async def refund() -> str:
    return "paid"


def delegating():
    """An agent whose sub-agent asks for two refunds, one after the other, in the background."""
    may_ask, refunds = trio.Event(), [Call("refund", id="r1"), Call("refund", id="r2")]

    async def wait() -> str:
        await may_ask.wait()
        return "ready"

    def reply(request):
        if len(request.messages) == 1:
            return Call("clerk", {"prompt": "Pay."}, id="c")
        may_ask.set()
        return "Done." if "Paid twice." in request.messages[-1].text else "Waiting."

    clerk = Agent(ScriptedModel(Call("wait"), *refunds, "Paid twice."), tools=[wait, refund])
    clerk_tool = tool(clerk.as_tool(name="clerk", description="Pays."), background_after=0)
    return Agent(ScriptedModel(reply), tools=[clerk_tool])


def body(protocol, message="m1", run="r1"):
    if protocol == "ag-ui":
        return say(message=message, run=run)
    parts = [{"type": "text", "text": "Hi"}]
    return {"id": "t", "messages": [{"id": message, "role": "user", "parts": parts}]}


def outcomes(items):
    """Each call's id and what became of it, in events, chunks, messages or parts."""
    found = []
    for item in (x for each in items for x in each.get("parts", [each])):
        text = item.get("output") or item.get("errorText") or item.get("content")
        if "toolCallId" in item and text and "subagentRunId" not in item:
            found.append((item["toolCallId"], "cut off" if "interrupted" in text else text))
    return found


async def streamed(client, request):
    response = await client.post("/", json=request)
    assert "ackground call" not in response.text and "goes on" not in response.text
    lines = response.text.splitlines()
    return [json.loads(line[5:]) for line in lines if line.startswith("data: {")]


async def reloaded(client):
    """The thread's messages, which must not depend on the size of a page."""
    whole, paged, params = (await history(client))["messages"], [], {"limit": 1}
    while params.get("cursor", True):
        page = await history(client, params=params)
        paged += page["messages"]
        params["cursor"] = page["nextCursor"]
    assert paged == whole
    assert "background" not in json.dumps(whole)
    return whole


@either_protocol
async def test_the_outcome_is_shown_once(tmp_path, protocol):
    async with serving(
        building(BUILD, "Waiting.", "Green."), tmp_path, protocol=protocol
    ) as client:
        events = await streamed(client, body(protocol))
        assert outcomes(events) == outcomes(await reloaded(client)) == [("b", "41 passed")]


@either_protocol
async def test_a_daemon_is_cut_off_and_the_next_turn_changes_nothing(tmp_path, protocol):
    """The notice that the next turn adds also survives an edit of that turn's prompt."""
    agent = building(Call("serve", id="s"), "Up.", "Again.", "Edited.")
    async with serving(agent, tmp_path, protocol=protocol, allow_edits=True) as client:
        events, first = await streamed(client, body(protocol)), await reloaded(client)
        assert outcomes(events) == outcomes(first) == [("s", "cut off")]
        for run, text in ("r2", "Again."), ("r3", "Edited."):
            again = {"trigger": "regenerate-message"} if run == "r3" else {}
            await streamed(client, body(protocol, "m2", run) | again)
            *before, prompt, reply = await reloaded(client)
            assert (before, prompt["id"], text in json.dumps(reply)) == (first, "m2", True)


@either_protocol
async def test_it_runs_until_a_stop(tmp_path, protocol):
    agent = building(BUILD, "Waiting.", ends_at=None)
    async with serving(agent, tmp_path, protocol=protocol) as client:
        await leave_at(client, body(protocol), "Waiting.")
        assert outcomes(await reloaded(client)) == []
        await client.post("/threads/t/stop")
        events = await streamed(client, body(protocol))
        assert outcomes(events) == outcomes(await reloaded(client)) == [("b", "cut off")]


@either_protocol
async def test_a_crash_cuts_it_off(tmp_path, protocol):
    (copy := tmp_path / "copy").mkdir()
    agent = building(BUILD, "Waiting.", ends_at=None)
    async with serving(agent, tmp_path, protocol=protocol, lease=1) as client:
        await leave_at(client, body(protocol), "Waiting.")
        with (
            contextlib.closing(sqlite3.connect(tmp_path / "chat.db")) as live,
            contextlib.closing(sqlite3.connect(copy / "chat.db")) as left,
        ):
            live.backup(left)
        await client.post("/threads/t/stop")
    async with serving(
        building("Lost.", ends_at=None), copy, protocol=protocol, keep_alive=0.2
    ) as client:
        events = await streamed(client, body(protocol))
        assert outcomes(events) == outcomes(await reloaded(client)) == [("b", "cut off")]


@either_protocol
async def test_what_ask_settles_never_pauses(tmp_path, protocol):
    async def ask(ctx, pending):
        return Approve() if pending.id == "r1" else Deny("No.")

    agent = building([Call("refund", id="r1"), Call("refund", id="r2")], "Done.", ask=ask)
    async with serving(agent, tmp_path, protocol=protocol) as client:
        events, messages = await streamed(client, body(protocol)), await reloaded(client)
    assert sorted(outcomes(events)) == outcomes(messages)
    assert ("r1", "paid") in outcomes(messages)
    assert "denied" in json.dumps(events) and "denied" in json.dumps(messages)


@pytest.mark.parametrize("background_after", [None, 0])
@pytest.mark.parametrize("depth", [1, 2])
async def test_a_chat_is_streamed_what_ask_approves_in_a_subagent(
    tmp_path, depth, background_after
):
    async def look() -> str:
        return "private"

    async def ask(ctx, pending):
        return Approve()

    def reply(request):
        return "Done." if request.messages[1:] else Call("clerk", {"prompt": "Pay."}, id="c")

    model = ScriptedModel(Call("look"), Call("refund", {}, id="r"), "Done.")
    agent = Agent(model, tools=[look, refund])
    for _ in range(depth):
        clerk = agent.as_tool(name="clerk", description="Pays.")
        tools = [tool(clerk, background_after=background_after)]
        agent = Agent(ScriptedModel(reply), tools=tools)
    async with serving(agent.replace(ask=ask), tmp_path, protocol="ai-sdk") as client:
        events, messages = await streamed(client, body("ai-sdk")), await reloaded(client)
    expected = [("c", "Done."), ("c/" * depth + "r", "paid")]
    assert sorted(outcomes(events)) == sorted(outcomes(messages)) == expected


async def test_a_subagent_is_approved_in_the_background(tmp_path):
    async with serving(delegating(), tmp_path) as client:
        events = await post(client, say())
        for number, expected in enumerate([[], [("c/r1", "paid")]], 1):
            assert outcomes(events) == outcomes(await reloaded(client)) == expected
            [asked] = events[-1]["outcome"]["interrupts"]
            assert asked["id"] == f"c/r{number}"
            events += await post(client, resume(asked["id"], {"approved": True}, run=f"a{number}"))
        messages = await reloaded(client)
    expected = [("c/r1", "paid"), ("c/r2", "paid"), ("c", "Paid twice.")]
    assert outcomes(events) == outcomes(messages) == expected
    begun = [
        x["toolCallId"] for x in of_type(events, "TOOL_CALL_START") if "subagentRunId" not in x
    ]
    assert begun == [x["id"] for x in messages[1]["toolCalls"]] == ["c", "c/r1", "c/r2"]
    assert not of_type(events, "SUBAGENT_ERROR")


async def test_a_chat_that_rejoins_is_sent_the_approved_calls(tmp_path):
    async with serving(delegating(), tmp_path, protocol="ai-sdk") as client:
        await streamed(client, body("ai-sdk"))
        for _ in range(2):
            messages = await reloaded(client)
            asked = messages[-1]["parts"][-1]
            asked |= {"state": "approval-responded", "approval": {"approved": True}}
            await streamed(client, {"id": "t", "messages": messages})
        lines = (await client.get("/threads/t/events")).text.splitlines()
        chunks = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
        expected = [("c", "Paid twice."), ("c/r1", "paid"), ("c/r2", "paid")]
        assert sorted(outcomes(chunks)) == outcomes(await reloaded(client)) == expected


@either_protocol
async def test_a_new_prompt_cuts_off_a_paused_subagent(tmp_path, protocol):
    async with serving(delegating(), tmp_path, protocol=protocol) as client:
        await streamed(client, body(protocol))
        await streamed(client, body(protocol, "m2", "r2"))
        assert outcomes(await reloaded(client)) == [("c", "cut off")]


async def test_a_rejoin_at_any_event_gets_the_rest(tmp_path):
    async with serving(delegating(), tmp_path) as client:
        frames = frames_of(await client.post("/", json=say()))
        for index, (event_id, _) in enumerate(frames[:-1], 1):
            rest = await client.get("/threads/t/events", params={"lastEventId": event_id})
            events_of(rest)
            assert [x for x in frames_of(rest)[1:] if x[0]] == frames[index:]


@either_protocol
async def test_a_retry_forgets_an_early_start_and_spares_a_background_call(tmp_path, protocol):
    began = []

    @tool(read_only=True)
    async def look(ctx: ToolContext) -> str:
        began.append(ctx.call_id)
        return "seen"

    failing = [Call("look", id="void"), "Hm", Wait(0.2), ModelError("Busy.", kind="server")]
    agent = building(BUILD, failing, Call("look", id="l"), "Waiting.", "Green.", ends_at=3)
    agent = agent.replace(tools=[*agent.tools, look])
    async with serving(agent, tmp_path, protocol=protocol) as client:
        events, messages = await streamed(client, body(protocol)), await reloaded(client)
    assert began == ["void", "l"]
    ran = sorted(x for x in outcomes(events) if not x[1].startswith("Not run"))
    assert ran == outcomes(messages) == [("b", "41 passed"), ("l", "seen")]


@either_protocol
async def test_trying_again_after_a_stop(tmp_path, protocol):
    agent = building(BUILD, "Waiting.", "It was lost.", ends_at=None)
    async with serving(agent, tmp_path, protocol=protocol) as client:
        await leave_at(client, body(protocol), "Waiting.")
        await client.post("/threads/t/stop")
        await streamed(client, body(protocol))
        await streamed(client, body(protocol, run="r2") | {"trigger": "regenerate-message"})
        messages = await reloaded(client)
    assert [each["id"] for each in messages if each["role"] == "user"] == ["m1"]
    assert outcomes(messages) == [("b", "cut off")]
    assert "It was lost." in json.dumps(messages[-1])
