"""All that AG-UI lets a client send, and the limits on it."""

import base64
import math

import pytest

from agentloop import Agent, FilePart, GuardError, ImagePart, ModelError, tool
from agentloop.hooks import Guard
from agentloop.testing import Call, ScriptedModel, Wait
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


def user(message_id, content):
    return {"id": message_id, "role": "user", "content": content}


def inline(kind, data, media_type, **more):
    source = {"type": "data", "value": base64.b64encode(data).decode(), "mimeType": media_type}
    return {"type": kind, "source": source, **more}


def page(name):
    return [{"description": "Page", "value": name}]


async def test_media_comes_back_as_it_was_sent(tmp_path):
    """Each kind keeps its type, and a text file its charset and name."""
    parts = [
        inline("audio", b"RIFF", "audio/wav"),
        inline("video", b"moov", "video/mp4"),
        inline("document", b"\xe4\xe0", "text/plain; charset=cp1251", metadata={"filename": "a"}),
    ]
    model = ScriptedModel("Done.")
    async with serving(Agent(model), tmp_path) as client:
        await post(client, say(parts))
        assert (await history(client))["messages"][0]["content"] == parts
    expected = FilePart(b"\xe4\xe0", "text/plain", name="a", charset="cp1251")
    assert model.requests[0].messages[0].content[2] == expected


async def test_parts_without_bytes_become_notes(tmp_path):
    """URLs, handles and unknown parts are left out, while other ways to send bytes are read."""
    parts = [
        {"type": "image", "source": {"type": "url", "value": "data:image/png;base64,AAAA"}},
        {"type": "binary", "mimeType": "image/png", "data": "AAAA"},
        {"type": "video", "source": {"type": "url", "value": "a.mp4"}},
        {"type": "document", "source": {"type": "file", "value": "files/a"}},
        {"type": "hologram", "source": 3, "text": []},
    ]
    model = ScriptedModel("Done.")
    async with serving(Agent(model), tmp_path) as client:
        await post(client, say(parts))
    content = model.requests[0].messages[0].content
    assert content[:2] == (ImagePart(b"\0\0\0", "image/png"),) * 2
    assert ["left out" in part.text for part in content[2:]] == [True] * 3


@pytest.mark.parametrize(("later", "added"), [("cart", 0), ("receipt", 1)])
async def test_context_is_only_for_the_model(tmp_path, later, added):
    """It outlasts a pause, is added again only if it has changed, and is never shown."""

    @tool(needs_approval=True)
    async def pay() -> str:
        return "Paid."

    model = ScriptedModel(Call("pay", id="c"), "Done.")
    async with serving(Agent(model, tools=[pay]), tmp_path) as client:
        await post(client, say(context=page("cart")))
        await post(client, {**resume("c", {"approved": True}), "context": page(later)})
        shown = [each.get("content") for each in (await history(client))["messages"]]
    sent = model.requests[-1].messages
    contexts = [x.text.split()[-1] for x in sent if getattr(x, "source", "") == "context"]
    assert contexts == ["cart", "receipt"][: 1 + added]
    assert shown == ["Hi", None, "Paid.", "Done."]


async def test_each_new_message_is_taken_once(tmp_path):
    """All keep their ids. Neither a failed turn's messages nor a refused one are taken again."""

    async def check(ctx, message):
        if message.text == "C":
            raise GuardError("No.")

    def reply(request):
        if request.messages[-1].text == "B":
            raise ModelError("Down.", kind="bad_request", next_action="Wait.")
        return "Done."

    said = [user(text.lower(), text) for text in "ABCDE"]
    async with serving(
        Agent(ScriptedModel(reply), hooks=[Guard(prompt=check)]), tmp_path
    ) as client:
        for count in (2, 3, 5):
            await post(client, say(messages=said[:count], run=f"r{count}"))
        assert (await history(client))["messages"][:-1] == said[:2] + said[3:]


async def test_a_clients_result_is_not_echoed(tmp_path):
    """Only a follower gets it, under the client's id. A failure keeps what the tool had done."""
    model = ScriptedModel(Call("paint", id="c"), "Done.")
    result = {"id": "x", "role": "tool", "toolCallId": "c", "content": "Half.", "error": "Spilt."}
    async with serving(Agent(model), tmp_path) as client:
        await post(client, say(tools=[{"name": "paint"}]))
        events = await post(client, say(run="r2", messages=[result]))
        followed = (await client.get("/threads/t/events")).text
    assert not of_type(events, "TOOL_CALL_RESULT")
    assert '"TOOL_CALL_RESULT","messageId":"x"' in followed
    assert "Spilt.\n\nHalf." in model.requests[-1].messages[-1].text


async def test_a_stopped_call_does_not_look_pending(tmp_path):
    """A call that was shown and will never run gets a result."""
    agent = Agent(ScriptedModel([Call("paint", id="c"), "So", Wait(math.inf)]))
    async with serving(agent, tmp_path) as client:
        await leave_at(client, say(tools=[{"name": "paint"}]), "TEXT_MESSAGE_CONTENT")
        await client.post("/threads/t/stop")
        [result] = of_type(events_of(await client.get("/threads/t/events")), "TOOL_CALL_RESULT")
    assert (result["toolCallId"], result["metadata"]) == ("c", {"status": "not_run"})


async def test_resent_pictures_do_not_count(tmp_path):
    """A thread outgrows the body's limit, while new pictures that pass it are refused."""
    model, messages = ScriptedModel(lambda request: "Nice."), []
    async with serving(Agent(model), tmp_path, max_body_bytes=100_000) as client:
        for number in range(4):
            picture = inline("image", bytes([number]) * 50_000, "image/png")
            if number % 2:
                url = "data:image/png;base64," + picture["source"]["value"]
                picture["source"] = {"type": "url", "value": url}
            messages.append(user(f"m{number}", [picture]))
            await post(client, say(messages=messages, run=f"r{number}"))
            assert model.requests[-1].messages[-1].content[0].data == bytes([number]) * 50_000
            messages.append({"id": f"a{number}", "role": "assistant", "content": "Nice."})
        for body in say([picture] * 2, message="x"), say(messages=messages * 7):
            assert refusal(await client.post("/", json=body)) == (413, "body_too_large")


async def test_each_limit_is_named(tmp_path):
    """Each gets a 413 with its figure. Brackets, commas and quotes in text count for nothing."""
    many = [user(f"m{number}", "Hi") for number in range(33)]
    async with serving(Agent(ScriptedModel("Done.")), tmp_path) as client:
        for body, code, figure in [
            (say(state=[0] * 500_000), "body_too_large", "500,000"),
            (say(tools=[{"name": "a", "description": "x" * 70_000}]), "tools_too_large", "65,536"),
            (say(tools=[{"name": "a", "description": "x" * 65_450}]), "tools_too_large", "65,536"),
            (say(context=page("x" * 300_000)), "context_too_large", "262,144"),
            (say(messages=many), "too_many_messages", "32"),
            (say([{"type": "text", "text": "x"}] * 1001), "too_many_parts", "1,000"),
        ]:
            response = await client.post("/", json=body)
            assert refusal(response) == (413, code) and figure in response.text
        events = await post(client, say('\\"' + ",[{:" * 150_000 + '\\",' * 100_000))
    assert events[-1]["type"] == "RUN_FINISHED"
