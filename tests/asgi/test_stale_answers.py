"""An answer from a stale page never reaches a later call that has the same id."""

import pytest

from agentloop import Agent, client_tool, tool
from agentloop.testing import Call, ScriptedModel
from tests.asgi import test_ai_sdk as sdk
from tests.asgi.support import history, of_type, post, refusal, say, serving


def refunder(paid, kind="approval"):
    """Its calls all have the id `r`, and each asks for one euro more."""
    amounts = iter(range(1, 100))

    @tool(needs_approval=True)
    async def refund(euros: int) -> None:
        paid.append(euros)

    def calling(name, arguments):
        def reply(request):
            return "Done." if len(request.messages) > 1 else Call(name, arguments(), id="r")

        return ScriptedModel(reply)

    tools = [client_tool("refund", description="Pay.") if kind == "client" else refund]
    agent = Agent(calling("refund", lambda: {"euros": next(amounts)}), tools=tools)
    if kind != "nested":
        return agent
    clerk = agent.as_tool(name="clerk", description="Refunds.")
    return Agent(calling("clerk", lambda: {"prompt": "Go."}), tools=[clerk])


def answer(outcome, run):
    if outcome["type"] == "interrupt":
        entry = {"interruptId": outcome["interrupts"][0]["id"], "status": "resolved"}
        return say(run=run, resume=[entry | {"payload": {"approved": True}}])
    result = {"id": "a", "role": "tool", "toolCallId": outcome["pendingToolCallIds"][0]}
    return say(run=run) | {"messages": [result | {"content": "paid"}]}


@pytest.mark.parametrize("kind", ["approval", "nested", "client"])
async def test_only_the_call_that_was_shown_is_answered(tmp_path, kind):
    """After each edit, regeneration and deletion, all earlier answers are refused."""
    paid, shown = [], []
    expected = (400, "nothing_to_run") if kind == "client" else (409, "unknown_interrupt")
    async with serving(refunder(paid, kind), tmp_path, allow_edits=True) as client:
        for number, text in enumerate(["Hi", "Edited", "Edited", None, None, "Again"]):
            if text is None:
                assert (await client.delete("/threads/t")).status_code == 204
            events = await post(client, say(text or "Hi", run=f"r{number if text else 0}"))
            for stale in shown:
                assert refusal(await client.post("/", json=answer(stale, "late"))) == expected
            shown.append(events[-1]["outcome"])
        page = await history(client)
        calls = {call["id"] for call in page["messages"][-1]["toolCalls"]}
        assert calls <= {event["toolCallId"] for event in of_type(events, "TOOL_CALL_START")}
        assert page["turn"]["interrupts"] == shown[-1].get("interrupts", [])
        results = of_type(await post(client, answer(shown[-1], "go")), "TOOL_CALL_RESULT")
        messages = (await history(client))["messages"]
        *_, result, last = messages
        asked = next(each for each in reversed(messages) if "toolCalls" in each)
    assert (result["toolCallId"], last["content"]) == (asked["toolCalls"][0]["id"], "Done.")
    if kind != "client":
        assert (paid, calls <= {each["toolCallId"] for each in results}) == ([6], True)


async def test_use_chat_cannot_answer_a_deleted_threads_call(tmp_path):
    """The same first message again gives a reply with another id."""
    paid = []
    async with sdk.served(refunder(paid), tmp_path) as client:
        old = (await sdk.post(client, sdk.chat(sdk.user())))[0]["messageId"]
        await client.delete("/threads/t")
        new = (await sdk.post(client, sdk.chat(sdk.user())))[0]["messageId"]
        assert refusal(await client.post("/", json=sdk.approving(old)))[0] == 409
        assert (await history(client))["messages"][-1]["id"] == new
        await sdk.post(client, sdk.approving(new))
    assert paid == [2]
