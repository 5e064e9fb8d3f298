"""Listing, deleting and editing threads, and what a page is told of their past."""

import base64
import math

import pytest
import trio

from agentloop import Agent, ModelError, tool
from agentloop.asgi import Caller
from agentloop.testing import Call, ScriptedModel, Wait
from tests.asgi.support import (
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


async def by_header(request):
    return Caller(request.headers.get("user", "ann"))


def counting():
    """Answers "a1", "a2" and so on; fails at "fail", and never ends its answer to "slow"."""

    def reply(request):
        if (text := request.messages[-1].text) == "fail":
            raise ModelError("No.", kind="auth")
        return ["Well", Wait(math.inf)] if text == "slow" else f"a{len(model.requests)}"

    model = ScriptedModel(reply)
    return Agent(model)


def refunding(paid, *replies):
    @tool(needs_approval=True)
    async def refund(euros: int) -> None:
        paid.append(euros)

    return Agent(ScriptedModel(Call("refund", {"euros": 5}, id="c"), *replies), tools=[refund])


async def shown(client, **params):
    """The thread as a page would draw it, with each ending in its place."""
    lines = []
    while True:
        page = await history(client, params=params)
        for message in [{"id": None}, *page["messages"]]:
            lines += [message["content"]] if "content" in message else []
            lines += [
                f"<{each['status']}>"
                for each in page["endings"]
                if each["afterMessageId"] == message["id"]
            ]
        if page["nextCursor"] is None:
            return lines
        params["cursor"] = page["nextCursor"]


async def stop(client):
    await client.post("/threads/t/stop")
    await client.get("/threads/t/events")


async def test_a_caller_lists_and_deletes_only_their_own(tmp_path):
    """Ids that look like routes, and callers whose ids begin alike, are kept apart."""
    async with serving(counting(), tmp_path, authenticate=by_header) as client:
        for user, thread in ("ann", "t"), ("ann/t", "x"), ("anne", "b"), ("ann", "t/messages"):
            await post(client, say(f"On {thread}", thread=thread), headers={"user": user})
        first = (await client.get("/threads?limit=1")).json()
        rest = await client.get("/threads", params={"limit": 1, "cursor": first["nextCursor"]})
        listed = [(x["threadId"], x["title"]) for x in first["threads"] + rest.json()["threads"]]
        assert listed == [("t/messages", "On t/messages"), ("t", "On t")]
        assert rest.json()["nextCursor"] is None
        for query in "limit=0", "cursor=nonsense", "cursor=%00", "cursor=" + "9" * 400:
            assert refusal(await client.get(f"/threads?{query}")) == (400, "invalid_request")

        assert (await client.delete("/threads/t/messages")).status_code == 204
        for gone in "t/messages", "b", "t/x":
            assert refusal(await client.delete(f"/threads/{gone}")) == (404, "unknown_thread")
        assert await shown(client) == ["On t", "a1"]


async def test_edits_replace_and_repeats_change_nothing(tmp_path):
    """That holds for an edit back to the first words, and for a message that an edit dropped."""
    async with serving(counting(), tmp_path, allow_edits=True) as client:
        sent = []
        for text, message, expected in [
            ("one", "m1", ["one", "a1"]),
            ("two", "m2", ["one", "a1", "two", "a2"]),
            ("ONE", "m1", ["ONE", "a3"]),
            ("ONE", "m1", ["ONE", "a4"]),
            ("one", "m1", ["one", "a5"]),
            ("two", "m3", ["one", "a5", "two", "a6"]),
        ]:
            sent.append(say(text, message=message, run=f"r{len(sent)}"))
            for number, body in reversed([*enumerate(sent, 1)]):
                if f"a{number}" in expected:
                    assert text_in(await post(client, body)) == f"a{number}"
                elif body["messages"][0]["id"] == "m2":
                    assert refusal(await client.post("/", json=body)) == (409, "stale_edit")
                else:  # its answer is gone
                    assert refusal(await client.post("/", json=body)) == (410, "journal_pruned")
            assert await shown(client) == expected


async def test_an_edit_takes_its_context_with_it_and_may_be_of_an_earlier_new_message(tmp_path):
    """The model sees one context, and nothing twice."""
    agent, context = counting(), [{"description": "Page", "value": "Orders"}]
    one, two = say("one")["messages"], say("two", message="m2")["messages"]
    async with serving(agent, tmp_path, allow_edits=True) as client:
        await post(client, say(context=context) | {"messages": one + two})
        await post(client, say(run="r2") | {"messages": one + two})
        assert await shown(client) == ["one", "two", "a2"]
        await post(client, say("ONE", run="r3", context=context))
        assert await shown(client) == ["ONE", "a3"]
    assert [each.source for each in agent.model.requests[-1].messages] == ["context", "prompt"]


async def test_a_live_thread_is_followed_but_not_changed(tmp_path):
    """The same message under a new run joins the turn; an edit or a delete is refused."""
    agent = counting()
    async with serving(agent, tmp_path, allow_edits=True) as client:
        await leave_at(client, say("slow"), "Well")
        await leave_at(client, say("slow", run="r2"), "Well")
        assert refusal(await client.post("/", json=say("new", run="r3"))) == (409, "thread_busy")
        assert refusal(await client.delete("/threads/t")) == (409, "thread_busy")
        await stop(client)
    assert len(agent.model.requests) == 1


async def test_an_edited_message_can_pause_fail_and_go_on_without_paying_twice(tmp_path):
    """An edit drops a pending call; a retry after an approved one keeps its result."""
    paid = []
    again, failure = Call("refund", {"euros": 7}, id="d"), ModelError("No.", kind="auth")
    agent = refunding(paid, again, failure, "Done.")
    async with serving(agent, tmp_path, allow_edits=True) as client:
        await post(client, say("Five"))
        await post(client, say("Hi", run="edit"))
        assert refusal(await client.post("/", json=resume("c", {"approved": True})))[0] == 409
        [asked] = (await history(client))["turn"]["interrupts"]
        approval = resume(asked["id"], {"approved": True})
        assert (await post(client, approval))[-1]["type"] == "RUN_ERROR"
        assert text_in(await post(client, say("Hi", run="retry"))) == "Done."
        roles = [message["role"] for message in (await history(client))["messages"]]
    assert (paid, roles) == ([7], ["user", "assistant", "tool", "assistant"])


@pytest.mark.parametrize("limit", [1, 2, 100])
async def test_endings_keep_their_places_until_an_edit_drops_them(tmp_path, limit):
    """Each is given once, whatever the page size, even if its turn wrote no message."""
    async with serving(counting(), tmp_path, allow_edits=True) as client:
        await leave_at(client, say("slow"), "Well")
        await stop(client)
        await post(client, say("fail", message="m2", run="r2"))
        await post(client, say("fail", message="m2", run="r3"))
        await post(client, say("ok", message="m3", run="r4"))
        await post(client, say("fail", message="m4", run="r5"))
        start = ["slow", "Well", "<stopped>"]
        rest = ["fail", "<failed>", "<failed>", "ok", "a4", "fail", "<failed>"]
        assert await shown(client, limit=limit) == start + rest
        assert (await history(client))["endings"][1]["error"]["code"] == "model_auth"
        await post(client, say("mended", message="m2", run="r6"))
        assert await shown(client, limit=limit) == [*start, "mended", "a6"]


@pytest.mark.parametrize(
    ("second", "metadata"),
    [
        (resume("c", {"approved": True}), {"status": "ok"}),
        (resume("c", {"approved": False, "reason": "No"}), {"status": "error", "denied": True}),
        (say("Never mind", message="m2", run="r2"), {"status": "not_run"}),
    ],
)
async def test_another_tab_learns_what_became_of_a_call(tmp_path, second, metadata):
    """The version moves, and the history agrees with the stream."""
    async with serving(refunding([], "Done."), tmp_path) as client:
        await post(client, say())
        drawn = (await history(client))["version"]
        assert (await client.get("/threads/t/turn")).json()["version"] == drawn
        results = of_type(await post(client, second), "TOOL_CALL_RESULT")
        assert all(result["metadata"] == metadata for result in results)
        page = await history(client)
        assert (await client.get("/threads/t/turn")).json()["version"] == page["version"] != drawn
        assert page["messages"][2]["metadata"] == metadata


async def test_a_slow_stop_shows_as_stopping(tmp_path):
    """Until the tool lets go; its call then may have gone through."""
    let_go = trio.Event()

    async def pay() -> None:
        with trio.move_on_after(30, shield=True):
            await let_go.wait()
        await trio.sleep_forever()

    async with serving(Agent(ScriptedModel(Call("pay")), tools=[pay]), tmp_path) as client:
        await leave_at(client, say(), "tool_started")
        running = await history(client)
        await client.post("/threads/t/stop")
        stopping = await history(client)
        let_go.set()
        await stop(client)
        ended = await history(client)
    pages = running, stopping, ended
    assert [page["turn"]["isStopping"] for page in pages] == [False, True, False]
    assert len({page["version"] for page in pages}) == 3
    assert ended["messages"][-1]["metadata"] == {"status": "interrupted"}


async def test_pictures_come_in_small_pages(tmp_path):
    """A page ends early, and the pages still hold every message."""
    value = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(2 * 2**20)).decode()
    picture = {"type": "image", "source": {"type": "data", "value": value, "mimeType": "image/png"}}
    async with serving(counting(), tmp_path) as client:
        for number in range(4):
            await post(client, say([picture], message=f"m{number}", run=f"r{number}"))
        assert len((await client.get("/threads/t/messages")).content) < 6 * 2**20
        assert (await shown(client))[1::2] == ["a1", "a2", "a3", "a4"]
