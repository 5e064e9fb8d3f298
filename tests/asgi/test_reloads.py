"""What a reloaded page is told, in both protocols."""

import pytest
import trio

from agentloop import Agent, tool
from agentloop.testing import Call, Finish, ScriptedModel
from tests.asgi import test_ai_sdk as sdk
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
)
from tests.asgi.test_teams import YES, calls_in, nested, refund


@pytest.mark.parametrize("reason", ["length", "refusal", "stop"])
async def test_an_answer_that_was_cut_off_says_so(tmp_path, reason):
    """Live and after a reload. A whole answer has no such mark."""
    agent = Agent(ScriptedModel(lambda _: ["Do not", Finish(reason)]))
    flaw = {} if reason == "stop" else {"finishReason": reason}
    async with serving(agent, tmp_path) as client:
        events = await post(client, say())
        said = [x["value"] for x in events if x.get("name") == "agentloop.cut_off"]
        assert said == ([{"messageId": events[1]["messageId"], **flaw}] if flaw else [])
        assert (await history(client))["messages"][-1].get("metadata", {}) == flaw
    async with sdk.served(agent, tmp_path) as client:
        *_, metadata, finish = await sdk.post(client, sdk.chat(sdk.user(id="m2")))
        assert finish["finishReason"] == reason.replace("refusal", "content-filter")
        assert metadata["messageMetadata"].get("finishReason") == flaw.get("finishReason")
        assert (await history(client))["messages"][-1]["metadata"] == {"status": "completed"} | flaw


@pytest.mark.parametrize("protocol", ["ag-ui", "ai-sdk"])
@pytest.mark.parametrize("is_deleted", [False, True])
async def test_a_cursor_does_not_outlast_an_edit_or_a_deletion(tmp_path, protocol, is_deleted):
    """It does outlast a new message."""
    agent = Agent(ScriptedModel(lambda _: "Yes."))
    async with (
        serving(agent, tmp_path, allow_edits=True) as writer,
        serving(agent, tmp_path, protocol=protocol) as reader,
    ):

        async def write(text, *ids):
            for id in ids:
                await post(writer, say(text, message=id, run=text + id))

        await write("0", "m1", "m2")
        for text in "12":
            later = {"cursor": (await history(reader, params={"limit": 2}))["nextCursor"]}
            await write(text, f"more {text}")
            assert len((await history(reader, params=later))["messages"]) == 4
            if is_deleted:
                await writer.delete("/threads/t")
            await write(text, "m1", f"after {text}")
            response = await reader.get("/threads/t/messages", params=later)
            assert refusal(response) == (409, "thread_changed")


@pytest.mark.parametrize("depth", [1, 2])
async def test_use_chat_keeps_a_sub_agents_approved_calls(tmp_path, depth):
    """While it is paused again, while the next one runs, and at the end."""
    go_on = trio.Event()

    @tool(needs_approval=True)
    async def slow():
        await go_on.wait()
        return "done"

    calls = Call("refund", {"euros": 9}, id="a"), Call("slow", id="b")
    agent, (a, b) = (
        nested(*calls, tools=[refund, slow], depth=depth),
        ("o/" * depth + x for x in "ab"),
    )
    async with serving(agent, tmp_path) as client, sdk.served(agent, tmp_path) as reader:

        async def outputs():
            parts = (await history(reader))["messages"][-1]["parts"]
            return [(x["toolCallId"], x["output"]) for x in parts if "output" in x]

        await post(client, say())
        await post(client, resume(a, YES))
        assert await outputs() == [(a, "refunded 9")]

        await leave_at(client, resume(b, YES, run="r3"), '"name":"slow"')
        page = await history(client)
        assert sorted(calls_in(page)) == sorted(["o", *["o/o"][: depth - 1], a, b])
        assert [x["toolCallId"] for x in page["messages"] if x["role"] == "tool"] == [a]

        go_on.set()
        rejoined = (await reader.get("/threads/t/events")).text
        assert rejoined.count("refunded 9") == 1
        assert (await outputs())[1:] == [(a, "refunded 9"), (b, "done")]


@pytest.mark.parametrize("protocol", ["ag-ui", "ai-sdk"])
async def test_a_call_that_a_steer_sets_aside_is_shown_as_not_run(tmp_path, protocol):
    """Once, with the reason that a reload gives."""
    asked, steered = trio.Event(), trio.Event()

    async def reply(request):
        asked.set()
        await steered.wait()
        return Call("refund", {"euros": 9}, id="a") if len(request.messages) == 1 else "Fine."

    agent = Agent(ScriptedModel(reply), tools=[refund])
    async with serving(agent, tmp_path, protocol=protocol) as client:
        turn = await client.scheduler.start_turn(agent, "Hi", conversation_id="anonymous/t")
        await asked.wait()
        turn.steer("Never mind.")
        steered.set()
        why = (await turn.wait()).messages[2].text
        stream = await client.get("/threads/t/events")
        assert stream.text.count(why) == 1 and why in (await client.get("/threads/t/messages")).text
        if protocol == "ag-ui":
            [result] = of_type(events_of(stream), "TOOL_CALL_RESULT")
            assert result["metadata"] == {"status": "not_run"}
        else:
            assert "tool-output-error" in stream.text and "approval" not in stream.text
