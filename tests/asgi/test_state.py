"""What a request brings besides messages: its caller's agent, and AG-UI's shared state."""

import pytest

from agentloop import Agent, ConfigError, ModelError, ToolContext, tool
from agentloop.asgi import Caller, shared_state
from agentloop.testing import Call, ScriptedModel
from tests.asgi.support import (
    frames_of,
    history,
    post,
    refusal,
    resume,
    say,
    serving,
    text_in,
)


async def add(ctx: ToolContext, item: str) -> None:
    state = shared_state(ctx)
    state["cart"].append(item)
    await ctx.emit("agentloop.state", state)


def carts(frames):
    return [x["snapshot"]["cart"] for _, x in frames if x["type"] == "STATE_SNAPSHOT"]


async def test_state_goes_both_ways_and_reaches_whoever_rejoins(tmp_path):
    """The model gets it as the page's words, and no usage record or page of messages has it."""
    agent = Agent(ScriptedModel(Call("add", {"item": "jam"}), "Done."), tools=[add])
    async with serving(agent, tmp_path) as client:
        frames = frames_of(await client.post("/", json=say(state={"cart": ["tea"]})))
        assert carts(frames) == [["tea", "jam"]]
        for id, _ in frames[:-1]:
            rest = frames_of(await client.get("/threads/t/events", params={"lastEventId": id}))
            assert carts(rest)[-1] == ["tea", "jam"]
        assert carts(frames_of(await client.get("/threads/t/events"))) == [["tea"], ["tea", "jam"]]
        assert "tea" not in str(await history(client))
    context, _ = agent.model.requests[0].messages
    assert (context.source, context.text.splitlines()[-1]) == ("context", 'State: {"cart":["tea"]}')


async def test_an_approved_call_gets_the_state_that_came_with_its_answer(tmp_path):
    """The user changed it while the turn was paused."""
    model = ScriptedModel(Call("add", {"item": "jam"}, id="c"), "Done.")
    async with serving(Agent(model, tools=[tool(add, needs_approval=True)]), tmp_path) as client:
        await post(client, say(state={"cart": ["tea"]}))
        answer = resume("c", {"approved": True}) | {"state": {"cart": ["figs"]}}
        assert carts(frames_of(await client.post("/", json=answer))) == [["figs", "jam"]]
    assert "figs" in model.requests[-1].messages[-1].text


async def test_an_edit_drops_the_state_that_came_with_what_it_drops(tmp_path):
    """It is the user's data, as the messages are."""
    agent = Agent(ScriptedModel(lambda request: "Hello."))
    async with serving(agent, tmp_path, allow_edits=True) as client:
        await post(client, say(state={"card": "4242-4242"}))
        await post(client, say("Bye", run="r2", state={"card": "5555-5555"}))
    files = b"".join(each.read_bytes() for each in tmp_path.glob("chat.db*"))
    assert (b"4242-4242" in files, b"5555-5555" in files) == (False, True)


async def test_state_is_bounded_and_costs_nothing_when_empty(tmp_path):
    """Stock clients send `{}` with every request."""
    agent = Agent(ScriptedModel("Hello."))
    async with serving(agent, tmp_path) as client:
        response = await client.post("/", json=say(state={"notes": "x" * 2**15}))
        assert refusal(response) == (413, "state_too_large")
        await post(client, say(state={}))
    assert [len(request.messages) for request in agent.model.requests] == [1]


@pytest.mark.parametrize("protocol", ["ag-ui", "ai-sdk"])
@pytest.mark.parametrize("role", ["user", "assistant"])
async def test_a_flood_of_empty_messages_is_too_large(tmp_path, protocol, role):
    """It is under the limits on bytes and on JSON values."""
    empty = {"id": "", "role": role} | ({"parts": []} if protocol == "ai-sdk" else {})
    async with serving(Agent(ScriptedModel()), tmp_path, protocol=protocol) as client:
        response = await client.post("/", json=say() | {"id": "t", "messages": [empty] * 60_000})
        assert refusal(response) == (413, "too_many_messages")


async def test_a_caller_may_bring_an_agent(tmp_path):
    """One who brings none gets the app's."""
    ours, theirs = Agent(ScriptedModel("Ours.")), Agent(ScriptedModel("Theirs."))
    callers = iter([Caller("ann", agent=theirs), Caller("bob")])
    async with serving(ours, tmp_path, authenticate=lambda request: next(callers)) as client:
        assert [text_in(await post(client, say())) for _ in range(2)] == ["Theirs.", "Ours."]
    with pytest.raises(ConfigError, match=r"Caller\.agent"):
        Caller("ann", agent=ours.model)


def states_in(request):
    return [
        x.text.splitlines()[-1] for x in request.messages if getattr(x, "source", 0) == "context"
    ]


@pytest.mark.parametrize(
    ("state", "added"), [({"n": 1}, []), ({"n": 2}, ['{"n":2}']), ({}, ["{}"])]
)
async def test_another_try_shows_the_model_a_state_that_changed(tmp_path, state, added):
    """Tools get the new one, so the model must not act on the old."""
    model = ScriptedModel(ModelError("No.", kind="auth"), "Done.")
    async with serving(Agent(model), tmp_path) as client:
        await post(client, say(state={"n": 1}))
        assert text_in(await post(client, say(run="r2", state=state))) == "Done."
    assert states_in(model.requests[-1]) == [f"State: {x}" for x in ('{"n":1}', *added)]


async def test_the_model_is_told_once_that_the_state_was_emptied(tmp_path):
    """An edit that drops those words says them again."""
    model = ScriptedModel(lambda request: "Hello.")
    async with serving(Agent(model), tmp_path, allow_edits=True) as client:
        for n, (id, state) in enumerate([("a", {"n": 1}), ("b", {}), ("c", {}), ("b", {})]):
            messages = [{"id": id, "role": "user", "content": f"Try {n}"}]
            await post(client, say(run=f"r{n}", state=state) | {"messages": messages})
    assert [states_in(x) for x in model.requests[1:]] == [['State: {"n":1}', "State: {}"]] * 3
