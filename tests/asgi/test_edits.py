"""Replacing on request, and refusing what a stale page sends, in both protocols."""

import pytest

from agentloop import Agent, AssistantMessage, UserMessage
from agentloop.hooks import Guard
from agentloop.store import Store
from agentloop.testing import Call, ScriptedModel
from tests.asgi import test_ai_sdk as sdk
from tests.asgi.support import history, leave_at, refusal, resume, say, serving
from tests.asgi.test_retries import no_poems
from tests.asgi.test_threads import counting, stop

pytestmark = pytest.mark.parametrize("protocol", ["ag-ui", "ai-sdk"])
STALE = 409, "stale_edit"


def sending(protocol, text, id, run=None, *, replace=False):
    """A new message, or with `run`, one that is sent again."""
    if protocol == "ag-ui":
        return say(text, message=id, run=run or id, forwardedProps={"replace": replace})
    return sdk.chat(sdk.user(text, id), messageId=run and id, replace=replace)


async def send(client, *message, **options):
    response = await client.post("/", json=sending(*message, **options))
    return None if response.status_code == 200 else refusal(response)


async def drawn(client, **params):
    page = await history(client, params=params)
    found = [
        (x["id"], x.get("content") or "".join(y.get("text", "") for y in x.get("parts", ())))
        for x in page["messages"]
    ]
    if page["nextCursor"]:
        found += (await drawn(client, **params | {"cursor": page["nextCursor"]})).items()
    assert len(dict(found)) == len(found)
    return dict(found)


async def texts(client, **params):
    return list((await drawn(client, **params)).values())


def echo(**options):
    return Agent(ScriptedModel(lambda request: f"re {request.messages[-1].text}"), **options)


async def test_replace_cuts_a_stopped_answer(tmp_path, protocol):
    """It is refused while the turn is live, and a copy of it starts nothing more."""
    agent = counting()
    again = sending(protocol, "slow", "m1", "again", replace=True)
    async with serving(agent, tmp_path, protocol=protocol, allow_edits=True) as client:
        await leave_at(client, sending(protocol, "slow", "m1"), "Well")
        assert refusal(await client.post("/", json=again)) == (409, "thread_busy")
        await stop(client)
        for _ in range(2):
            await leave_at(client, again, "Well")
        await stop(client)
        assert await texts(client) == ["slow", "Well"]
    assert [len(request.messages) for request in agent.model.requests] == [1, 1]


async def test_replace_needs_allow_edits(tmp_path, protocol):
    """It is never taken for another try."""
    async with serving(counting(), tmp_path, protocol=protocol) as client:
        await send(client, protocol, "fail", "m1")
        refused = await send(client, protocol, "fail", "m1", "r", replace=True)
        assert refused == (403, "edits_not_allowed")
        assert await send(client, protocol, "fail", "m1", "r", replace="yes") == (
            400,
            "invalid_request",
        )


async def test_a_dropped_id_is_stale_for_every_process(tmp_path, protocol):
    """Whether or not it was answered. One that the server never had is new."""
    async with serving(counting(), tmp_path, protocol=protocol, allow_edits=True) as client:
        for message in ("one", "m1"), ("two", "m2"), ("fail", "m3"), ("ONE", "m1", "edit"):
            assert await send(client, protocol, *message) is None
    async with serving(echo(), tmp_path, protocol=protocol, allow_edits=True) as client:
        for id in "m2", "m3":
            for text, replace in ("two", False), ("new", False), ("new", True):
                assert await send(client, protocol, text, id, "late", replace=replace) == STALE
        await send(client, protocol, "lost", "m4", "retry", replace=True)
        assert await texts(client) == ["ONE", "a4", "lost", "re lost"]


@pytest.mark.parametrize("id", ["m1", "m2"])
@pytest.mark.parametrize(
    "before", ["latest_turn", "read_turns", "read_messages", "count_live_turns"]
)
async def test_an_edit_that_races_a_deletion_is_refused(
    tmp_path, monkeypatch, protocol, before, id
):
    """The deletion comes just before each of the edit's reads, and the thread stays deleted."""
    options = {"protocol": protocol, "allow_edits": True, "max_turns_per_caller": 5}
    read = getattr(Store, before)

    async def delete_first(store, *arguments, **more):
        await store.delete_conversation("anonymous/t")
        return await read(store, *arguments, **more)

    async with serving(echo(), tmp_path, **options) as client:
        for each in "m1", "m2":
            await send(client, protocol, "Hi", each)
        monkeypatch.setattr(Store, before, delete_first)
        status, _ = await send(client, protocol, "Edited", id, "r", replace=True)
        assert (status, await client.store.list_conversations()) == (409, [])


@pytest.mark.parametrize(
    ("before", "id"),
    [("read_messages", "message-3"), ("count_live_turns", "message-3"), ("read_turns", "new")],
)
async def test_a_request_that_an_edit_overtakes_is_refused(
    tmp_path, monkeypatch, protocol, before, id
):
    """Else a dropped message would come back as a new one, or a new one revive a dropped branch."""
    options = {"protocol": protocol, "allow_edits": True, "max_turns_per_caller": 5}
    read = getattr(Store, before)

    async def edit_first(store, *arguments, **more):
        monkeypatch.undo()
        await send(other, protocol, "ONE", "message-1", "other", replace=True)
        return await read(store, *arguments, **more)

    async with (
        serving(echo(), tmp_path, **options) as client,
        serving(echo(), tmp_path, **options) as other,
    ):
        old = [UserMessage("one"), AssistantMessage("Old."), UserMessage("two")]
        await client.store.import_conversation("anonymous/t", old)
        monkeypatch.setattr(Store, before, edit_first)
        status, _ = await send(client, protocol, "TWO", id, "r", replace=True)
        assert (status, await texts(client)) == (409, ["ONE", "re ONE"])


@pytest.mark.parametrize("has_ids", [False, True])
async def test_an_imported_thread_is_like_any_other(tmp_path, protocol, has_ids):
    """A fork's messages have their clients' ids, and other imports have none."""
    old = []
    for text in "one", "two", "three":
        old += UserMessage(text, client_id=text if has_ids else None), AssistantMessage("Old.")
    async with serving(echo(), tmp_path, protocol=protocol, allow_edits=True) as client:
        await client.store.import_conversation("anonymous/t", old, updated_at=1e9)
        listed = (await client.get("/threads")).json()["threads"]
        assert listed == [{"threadId": "t", "title": "one", "updatedAt": 1e9}]
        assert await texts(client, limit=1) == [message.text for message in old]
        _, _, two, _, three, _ = await drawn(client)
        await send(client, protocol, "three", three, "again")
        assert (await texts(client))[-3:] == ["Old.", "three", "re three"]
        await send(client, protocol, "TWO", two, "edit")
        await send(client, protocol, "more", "m4")
        assert await send(client, protocol, "THREE", three, "late") == STALE
        assert await texts(client) == ["one", "Old.", "TWO", "re TWO", "more", "re more"]
        assert (await client.delete("/threads/t")).status_code == 204


async def test_a_seeded_thread_shows_every_reply(tmp_path, protocol):
    """One turn wrote them all, and no turn names the messages that an edit then drops."""
    seed = [UserMessage("one"), AssistantMessage("Old.")]
    async with serving(echo(), tmp_path, protocol=protocol, allow_edits=True) as client:
        options = {"history": seed, "conversation_id": "anonymous/t"}
        await (await client.scheduler.start_turn(echo(), "two", **options)).wait()
        assert await texts(client) == ["one", "Old.", "two", "re two"]
        one, _, two, _ = await drawn(client)
        await send(client, protocol, "ONE", one, "edit")
        assert await send(client, protocol, "TWO", two, "late") == STALE


async def test_a_refused_edit_leaves_the_thread_as_it_was(tmp_path, protocol):
    """Its pause can still be answered, and its messages edited."""
    paid = []
    call = Call("refund", {"euros": 9}, id="r")
    model = ScriptedModel(lambda request: "Done." if request.messages[1:] else call)
    agent = sdk.refunder(paid).replace(model=model, hooks=[Guard(prompt=no_poems)])
    async with serving(agent, tmp_path, protocol=protocol, allow_edits=True) as client:
        await send(client, protocol, "Hi", "m1")
        before = await history(client)
        for run in "ab":
            await send(client, protocol, "A poem", "m1", run, replace=True)
        after = await history(client)
        assert (after["messages"], after["turn"]["status"]) == (before["messages"], "failed")
        assert after["turn"]["interrupts"] == before["turn"]["interrupts"] != []
        answer = resume("r", {"approved": True})
        if protocol == "ai-sdk":
            answer = sdk.approving(after["messages"][-1]["id"])
        assert (await client.post("/", json=answer)).status_code == 200
        shown = await texts(client)
    assert (paid, shown[0], shown[-1], len(shown)) == (
        [9],
        "Hi",
        "Done.",
        4 if protocol == "ag-ui" else 2,
    )
