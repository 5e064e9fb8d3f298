"""Telling a retry from an edit, where a mistake would pay twice or drop the wrong messages."""

import contextlib
import math
import sqlite3

import pytest

from agentloop import Agent, GuardError, ModelError, tool
from agentloop.hooks import Guard
from agentloop.store import Store
from agentloop.testing import Call, ScriptedModel, Wait
from tests.asgi import test_ai_sdk as sdk
from tests.asgi.support import history, leave_at, post, refusal, resume, say, serving, text_in


def paying_then_failing(paid, *, needs_approval=False, hooks=()):
    """Pays for each prompt that it has not yet paid for, and fails once, after the first."""

    @tool(needs_approval=needs_approval)
    async def refund() -> None:
        paid.append(5)

    def reply(request):
        if len(model.requests) == 2:
            raise ModelError("No.", kind="auth")
        return "Done." if len(request.messages) > 1 else Call("refund", id="r")

    model = ScriptedModel(reply)
    return Agent(model, tools=[refund], hooks=hooks)


async def no_poems(ctx, message):
    if "poem" in message.text:
        raise GuardError("Orders only.")


async def contents(client):
    return [message.get("content") for message in (await history(client))["messages"]]


@pytest.mark.parametrize("allow_edits", [True, False])
async def test_a_retry_after_a_reload_is_no_edit(tmp_path, allow_edits):
    """The page has the message's text parts joined, which is not how it sent them."""
    paid, parts = [], [{"type": "text", "text": text} for text in ("Refund", "this")]
    async with serving(paying_then_failing(paid), tmp_path, allow_edits=allow_edits) as client:
        await post(client, say(parts))
        reloaded, *_ = await contents(client)
        assert text_in(await post(client, say(reloaded, run="r2"))) == "Done."
        assert (await contents(client)).count(reloaded) == 1
    assert paid == [5]


async def test_a_refused_prompt_does_not_stand_for_the_one_before(tmp_path):
    """That one is tried again if its own turn failed, and regenerated if it did not."""
    paid = []
    agent = paying_then_failing(paid, hooks=[Guard(prompt=no_poems)])
    async with serving(agent, tmp_path, allow_edits=True) as client:
        await post(client, say())
        for number in 1, 2:
            await post(client, say("A poem!", message=f"poem{number}", run=f"poem{number}"))
            assert text_in(await post(client, say(run=f"again{number}"))) == "Done."
            assert len(paid) == number


async def test_a_failure_after_an_approval_can_be_tried_again(tmp_path):
    """Without allow_edits too. A copy of the first request still only replays."""
    paid = []
    async with serving(paying_then_failing(paid, needs_approval=True), tmp_path) as client:
        paused = await post(client, say())
        await post(client, resume("r", {"approved": True}))
        assert await post(client, say()) == paused
        assert text_in(await post(client, say(run="r3"))) == "Done."
    assert paid == [5]


async def test_use_chat_can_try_again_after_an_approval(tmp_path):
    """Its regenerate is then no edit, and is not refused as one."""
    paid = []
    async with sdk.served(paying_then_failing(paid, needs_approval=True), tmp_path) as client:
        paused = await sdk.post(client, sdk.chat(sdk.user()))
        await sdk.post(client, sdk.approving(paused[0]["messageId"]))
        chunks = await sdk.post(client, sdk.chat(sdk.user(), trigger="regenerate-message"))
    assert ("".join(chunk.get("delta", "") for chunk in chunks), paid) == ("Done.", [5])


async def test_a_message_with_files_keeps_the_turn_id_that_a_release_gave_it(tmp_path):
    """Otherwise a request that is repeated across an upgrade would run twice."""
    source = {"type": "data", "value": "aGk="}
    parts = [
        {"type": "text", "text": "Hi"},
        {"type": "image", "source": source | {"mimeType": "image/png"}},
        {
            "type": "document",
            "source": source | {"mimeType": "text/plain; charset=cp1251"},
            "metadata": {"filename": "a.txt"},
        },
    ]
    async with serving(Agent(ScriptedModel("Seen.")), tmp_path) as client:
        await post(client, say(parts))
        turn = await client.store.latest_turn("anonymous/t")
    assert turn.id == "786ec35a7770d834359742f8f6e3e8e2"


async def test_an_edit_that_waited_does_not_cut_a_thread_that_has_changed(tmp_path, monkeypatch):
    """Another app on the store finishes a turn while this one counts the caller's turns."""
    agent, count = Agent(ScriptedModel(lambda request: "Yes.")), Store.count_live_turns
    async with (
        serving(agent, tmp_path, allow_edits=True, max_turns_per_caller=5) as client,
        serving(agent, tmp_path) as other,
    ):
        await post(client, say("one"))

        async def count_slowly(store, **options):
            await post(other, say("two", message="m2", run="r2"))
            return await count(store, **options)

        monkeypatch.setattr(Store, "count_live_turns", count_slowly)
        assert refusal(await client.post("/", json=say("ONE", run="r3"))) == (409, "thread_busy")
        assert await contents(client) == ["one", "Yes.", "two", "Yes."]


async def test_an_edit_counts_messages_past_the_gap_that_a_crash_left(tmp_path):
    """The message came with an approval and a denial, and its turn was waiting for a slot."""

    @tool(needs_approval=True)
    async def refund() -> None: ...

    calls = [Call("refund", id=id) for id in "ab"]
    agent = Agent(ScriptedModel(calls, ["Well", Wait(math.inf)], "Done."), tools=[refund])
    answers = [
        {"interruptId": id, "status": "resolved", "payload": {"approved": id == "a"}} for id in "ab"
    ]
    (tmp_path / "crashed").mkdir()
    async with serving(agent, tmp_path, admission={"max_turns": 1}) as client:
        await post(client, say())
        await leave_at(client, say(thread="busy"), "Well")
        await leave_at(client, say("two", message="m2", run="r2", resume=answers), "RUN_STARTED")
        with (
            contextlib.closing(sqlite3.connect(tmp_path / "chat.db")) as live,
            contextlib.closing(sqlite3.connect(tmp_path / "crashed" / "chat.db")) as crashed,
        ):
            live.backup(crashed)
            crashed.executescript("UPDATE agentloop_turns SET lease_until = 0")
        for thread in "t", "busy":
            await client.post(f"/threads/{thread}/stop")
            await client.get(f"/threads/{thread}/events")
    async with serving(agent, tmp_path / "crashed", allow_edits=True) as client:
        assert (await contents(client))[-1] == "two"
        await post(client, say("TWO", message="m2", run="r3"))
        shown = await contents(client)
    assert shown[-2:] == ["TWO", "Done."] and "two" not in shown
