"""Handoffs, paused sub-agents, guards and final tools, as a web client sees them."""

import json

import pytest
import trio

from agentloop import Agent, GuardError, client_tool, tool
from agentloop.hooks import Guard
from agentloop.testing import Call, ScriptedModel
from tests.asgi.support import (
    events_of,
    history,
    leave_at,
    of_type,
    post,
    refusal,
    resume,
    say,
    serving,
    text_in,
)

YES = {"approved": True}


@tool(needs_approval=True)
async def refund(euros: int) -> str:
    return f"refunded {euros}"


def nested(*replies, tools=(refund,), depth=1):
    """The agent with these replies, inside `depth` others, whose calls all have the id "o"."""
    agent = Agent(ScriptedModel(*replies, "Private."), tools=tools)
    for _ in range(depth):
        model = ScriptedModel(Call("helper", {"prompt": "Secret."}, id="o"), "Done.")
        agent = Agent(model, tools=[agent.as_tool(name="helper", description="Helps.")])
    return agent


def own(events, kind):
    return [each for each in of_type(events, kind) if "subagentRunId" not in each]


def started(events):
    return [each["toolCallId"] for each in own(events, "TOOL_CALL_START")]


def results(events):
    return {x["toolCallId"]: x["metadata"]["status"] for x in own(events, "TOOL_CALL_RESULT")}


def calls_in(page):
    return [call["id"] for each in page["messages"] for call in each.get("toolCalls", ())]


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_sub_agents_pending_calls_are_the_parents_own(tmp_path, depth):
    """Each is shown once and gets one result, over two pauses. A pause is no result or error."""
    first, second = (Call("refund", {"euros": 9}, id=name) for name in "ab")
    outer = ["o", "o/o"][:depth]
    a, b = (f"{outer[-1]}/{name}" for name in "ab")
    async with serving(nested(["Musing.", first], second, depth=depth), tmp_path) as client:
        events = await post(client, say())
        assert started(events) == [*outer, a]
        assert not of_type(events, "TOOL_CALL_RESULT") + of_type(events, "SUBAGENT_ERROR")
        assert [each["toolCallId"] for each in events[-1]["outcome"]["interrupts"]] == [a]
        page = await history(client)
        assert calls_in(page) == [*outer, a]
        assert "Musing" not in json.dumps(page)

        events = await post(client, resume(a, YES))
        assert (started(events), results(events)) == ([b], {a: "ok"})
        assert calls_in(await history(client)) == [*outer, a, b]

        events = await post(client, resume(b, {"approved": False}, run="r3"))
        assert started(events) == []
        assert results(events) == {b: "error"} | dict.fromkeys(outer, "ok")
        page = await history(client)
        assert calls_in(page) == ["o", a]
        shown = [(x["toolCallId"], x["content"]) for x in page["messages"] if x["role"] == "tool"]
        assert shown[0] == (a, "refunded 9") and len(shown) == 2
        first_page = await history(client, params={"limit": 2})  # which ends before the result
        assert first_page["messages"] == page["messages"][:3]


async def test_a_sub_agents_call_cannot_be_edited(tmp_path):
    """`true` is not 1, and the same arguments are no edit."""
    async with serving(nested(Call("refund", {"euros": 1}, id="a")), tmp_path) as client:
        await post(client, say())
        for edit in {"euros": 2}, {"euros": True}, {}, {"euros": 1, "to": "me"}:
            response = await client.post("/", json=resume("o/a", YES | {"arguments": edit}))
            assert refusal(response) == (403, "answer_forbidden")
        events = await post(client, resume("o/a", YES | {"arguments": {"euros": 1}}))
        assert results(events) == {"o/a": "ok", "o": "ok"}


async def test_a_sub_agents_client_tool_and_a_partial_answer(tmp_path):
    """The call that stays pending is not shown a second time."""
    calls = [Call("locate", id="a"), Call("refund", {"euros": 9}, id="b")]
    agent = nested(calls, tools=[refund, client_tool("locate", description="Where?")])
    async with serving(agent, tmp_path) as client:
        await post(client, say())
        events = await post(client, resume("o/b", YES))
        assert (started(events), results(events)) == ([], {"o/b": "ok"})
        assert events[-1]["outcome"]["pendingToolCallIds"] == ["o/a"]
        answer = {"id": "x", "role": "tool", "toolCallId": "o/a", "content": "Oslo"}
        events = await post(client, say(run="r3") | {"messages": [answer]})
        assert results(events) == {"o": "ok"}  # the client has its own


@pytest.mark.parametrize("is_stopped", [False, True])
async def test_a_reload_while_an_approved_inner_call_runs(tmp_path, is_stopped):
    """The page has the calls whose results the rest of the stream brings."""
    go_on = trio.Event()

    @tool(needs_approval=True)
    async def slow():
        await go_on.wait()

    async with serving(nested(Call("slow", id="a"), tools=[slow]), tmp_path) as client:
        await post(client, say())
        await leave_at(client, resume("o/a", YES), '"name":"slow"')
        page = await history(client)
        assert calls_in(page) == ["o", "o/a"]
        assert [each["role"] for each in page["messages"]] == ["user", "assistant"]
        if is_stopped:
            await client.post("/threads/t/stop")
        else:
            go_on.set()
        events = events_of(await client.get("/threads/t/events"))
        status = "interrupted" if is_stopped else "ok"
        assert results(events) == {"o/a": status, "o": status}


async def test_a_handoff_to_a_final_tool_and_the_names_that_a_client_may_not_take(tmp_path):
    """The final tool's result is the last thing in the stream and in the history."""
    tools = [
        tool(lambda: "Receipt 7.", name="receipt", final=True),
        tool(lambda: "", name="rare", deferred=True),
    ]
    billing = Agent(ScriptedModel(Call("receipt")), name="billing", tools=tools)
    agent = Agent(ScriptedModel(Call("transfer_to_billing")), handoffs=[billing])
    async with serving(agent, tmp_path) as client:
        for name in ("transfer_to_billing", "search_tools", "receipt"):
            response = await client.post("/", json=say(tools=[{"name": name}]))
            assert refusal(response) == (400, "invalid_tool")
        events = await post(client, say(tools=[{"name": "locate"}]))
        [handoff] = [each for each in events if each.get("name") == "agentloop.handed_off"]
        assert handoff["value"] == {"agent": "billing"}
        assert (events[-2]["content"], events[-1]["outcome"]) == ("Receipt 7.", {"type": "success"})
        assert (await history(client))["messages"][-1]["content"] == "Receipt 7."


async def test_a_refusal_is_told_and_its_prompt_forgotten(tmp_path):
    """Sending it again gives the same refusal, and the thread goes on."""

    async def on_topic(ctx, message):
        if "poem" in message.text:
            raise GuardError("Orders only.")

    agent = Agent(ScriptedModel(lambda _: "Yes."), hooks=[Guard(prompt=on_topic)])
    async with serving(agent, tmp_path) as client:
        for run in ("r1", "r2"):
            events = await post(client, say("A poem!", run=run))
            assert (events[-1]["message"], text_in(events)) == ("Orders only.", "")
        page = await history(client)
        assert page["messages"] == []
        assert page["turn"]["error"] == {"code": "guard_refused", "message": "Orders only."}
        assert text_in(await post(client, say("My order?", message="m2", run="r3"))) == "Yes."
