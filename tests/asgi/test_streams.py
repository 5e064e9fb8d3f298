"""Running, stopping and rejoining turns over HTTP."""

import contextlib
import math
import sqlite3
import types

import pytest
import trio
from starlette.applications import Starlette
from starlette.routing import Mount

from agentloop import (
    Agent,
    AgentloopError,
    ImagePart,
    ModelError,
    ReasoningPart,
    ToolContext,
    Usage,
    open_scheduler,
    tool,
)
from agentloop.asgi import Caller, create_app
from agentloop.models import Fallback, OpenAIChat, Retry
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel, Wait, open_model_server
from tests.asgi.support import (
    connect,
    events_of,
    frames_of,
    history,
    host,
    leave_at,
    of_type,
    post,
    refusal,
    say,
    serving,
    text_in,
)


async def search(ctx: ToolContext, query: str) -> str:
    await ctx.emit("progress", {"done": 1})
    return f"found {query}"


def busy_agent():
    child = Agent(ScriptedModel(Call("search", {"query": "b"}, id="a"), "Inner."), tools=[search])
    calls = [Call("search", {"query": "a"}, id="a"), Call("ask", {"prompt": "?"}, id="b")]
    model = ScriptedModel([ReasoningPart("Hm."), "One ", "two.", *calls], "Done.")
    return Agent(model, tools=[search, child.as_tool(name="ask", description="Ask.")])


async def test_everything_in_a_turn_is_streamed(tmp_path):
    """Reasoning, text, calls, custom events and a sub-agent all arrive, and the history pages."""
    async with serving(busy_agent(), tmp_path) as client:
        events = await post(client, say())
        pages = [await history(client, params={"limit": 2})]
        while cursor := pages[-1]["nextCursor"]:
            pages.append(await history(client, params={"limit": 2, "cursor": cursor}))
    own = [event for event in events if "subagentRunId" not in event]
    assert text_in(own) == "One two.Done."
    assert text_in([event for event in events if event not in own]) == "Inner."
    assert of_type(own, "REASONING_MESSAGE_CONTENT")[0]["delta"] == "Hm."
    assert of_type(events, "SUBAGENT_STARTED")[0]["parentToolCallId"] == "b"
    assert len({event["toolCallId"] for event in of_type(events, "TOOL_CALL_START")}) == 3
    [progress] = [event for event in own if event.get("name") == "progress"]
    assert (progress["value"], progress["metadata"]) == ({"done": 1}, {"toolCallId": "a"})
    assert events[-1]["outcome"] == {"type": "success"}
    roles = [message["role"] for page in pages for message in page["messages"]]
    assert roles == ["user", "reasoning", "assistant", "tool", "tool", "assistant"]
    assert len(pages) == 3


@pytest.mark.parametrize("ending", ["Done.", ModelError("No.", kind="auth")])
async def test_a_run_declares_its_version_and_usage(tmp_path, ending):
    """As AG-UI 1.0 asks, also of a run that fails."""
    usage = Usage(
        input_tokens=90,
        output_tokens=10,
        cache_read_tokens=50,
        cache_write_tokens=20,
        reasoning_tokens=4,
    )
    model = ScriptedModel([Call("search", {"query": "a"}), usage], [Usage(), ending])
    async with serving(Agent(model, tools=[search]), tmp_path) as client:
        events = await post(client, say())
    assert events[0]["protocolVersion"] == "1.0"
    assert events[-1]["usage"] == [
        {
            "inputTokens": 90,
            "outputTokens": 10,
            "totalTokens": 100,
            "cachedInputTokens": 50,
            "cacheWriteInputTokens": 20,
            "reasoningTokens": 4,
        }
    ]


async def test_a_turn_that_could_not_be_queued_is_logged(tmp_path, caplog):
    """Temporal's client stores such a turn and then raises; clients are sent to the log."""
    async with open_store(tmp_path / "db") as store, open_scheduler(store=store) as scheduler:

        async def start_turn(*arguments, **options):
            await scheduler.start_turn(*arguments, **options)
            raise AgentloopError("Temporal is away.", code="temporal_unavailable")

        remote = types.SimpleNamespace(store=store, follow=scheduler.follow, start_turn=start_turn)
        async with host(create_app(Agent(ScriptedModel("Hi.")), scheduler=remote)) as client:
            await post(client, say())
    assert "Temporal is away." in caplog.text


async def test_rejoining_after_any_event_gives_exactly_the_rest(tmp_path):
    """From every id, what was open is opened again and nothing is lost or doubled."""
    async with serving(busy_agent(), tmp_path) as client:
        whole = frames_of(await client.post("/", json=say()))
        for index, (event_id, _) in enumerate(whole):
            response = await client.get("/threads/t/events", headers={"Last-Event-ID": event_id})
            if index == len(whole) - 1:
                assert response.status_code == 204
                continue
            events_of(response)
            rest = [each for each in frames_of(response)[1:] if each[0]]
            assert rest == whole[index + 1 :]


async def test_reload_shows_each_thing_once(tmp_path):
    """History and stream meet exactly, even when another turn has begun between the two."""
    gate = trio.Event()

    async def wait() -> str:
        await gate.wait()
        return "ok"

    agent = Agent(ScriptedModel("Old.", ["Before.", Call("wait")], "After.", "New."), tools=[wait])
    async with serving(agent, tmp_path) as client:
        await post(client, say())
        await leave_at(client, say("Go", message="m2"), "tool_started")
        page = await history(client)
        assert refusal(await client.post("/", json=say(message="m3"))) == (409, "thread_busy")
        gate.set()
        assert text_in(events_of(await client.get("/threads/t/events"))) == "Before.After."
        await post(client, say(message="m3"))
        place = {"lastEventId": page["turn"]["lastEventId"]}
        rest = events_of(await client.get("/threads/t/events", params=place))
    assert [message["content"] for message in page["messages"]] == ["Hi", "Old.", "Go"]
    assert page["turn"]["status"] == "running"
    assert text_in(rest) == "Before.After."


async def test_stop_closes_what_is_open(tmp_path):
    """A quiet stream gets comments, and a stop in mid-reply ends it as cancelled."""
    agent = Agent(ScriptedModel(["Half", Call("search"), Wait(math.inf)]), tools=[search])
    async with serving(agent, tmp_path, keep_alive=0.05) as client:
        await leave_at(client, say(), "TOOL_CALL_START")
        await leave_at(client, say(), ": keep-alive")
        assert (await client.post("/threads/t/stop")).json() == {"stopped": True}
        events = events_of(await client.get("/threads/t/events"))
        assert (await client.post("/threads/t/stop")).json() == {"stopped": False}
    assert (text_in(events), events[-1]["outcome"]) == ("Half", {"type": "cancelled"})


async def test_stop_on_disconnect(tmp_path):
    """With the option, leaving stops the turn, and its call is shown as interrupted."""

    async def hang() -> None:
        await trio.sleep_forever()

    agent = Agent(ScriptedModel(Call("hang")), tools=[hang])
    async with serving(agent, tmp_path, stop_on_disconnect=True) as client:
        await leave_at(client, say(), "tool_started")
        events = events_of(await client.get("/threads/t/events"))
    assert of_type(events, "TOOL_CALL_RESULT")[0]["metadata"] == {"status": "interrupted"}
    assert events[-1]["outcome"] == {"type": "cancelled"}


@pytest.mark.parametrize("is_mounted", [False, True])
async def test_stalled_client_is_dropped(tmp_path, is_mounted):
    """A client that never reads does not hold up the turn, and its connection is closed."""
    ended = trio.Event()

    async def flood(ctx: ToolContext) -> None:
        for _ in range(24):
            await ctx.emit("chunk", "x" * 500_000)

    agent = Agent(ScriptedModel(Call("flood"), "Done."), tools=[flood])
    async with open_store(tmp_path / "db") as store, open_scheduler(store=store) as scheduler:
        app = create_app(agent, scheduler=scheduler, client_timeout=0.5)
        app = Starlette(routes=[Mount("", app)]) if is_mounted else app

        patient = create_app(agent, scheduler=scheduler)

        async def watched(scope, receive, send):
            is_stalled = scope.get("method") == "POST"
            await (app if is_stalled else patient)(scope, receive, send)
            if is_stalled:
                ended.set()

        async with host(watched) as client, await connect(client, say()) as stalled:
            with trio.fail_after(60):
                await ended.wait()
                assert text_in(events_of(await client.get("/threads/t/events"))) == "Done."
                assert b"RUN_FINISHED" not in b"".join([chunk async for chunk in stalled])


async def test_failures_keep_their_text_on_the_server(tmp_path):
    """Neither a model's error nor a sub-agent's reaches the client, and a retry adds no message."""
    error = ModelError("http://internal.test said no", kind="auth")
    ask = Agent(ScriptedModel(error)).as_tool(name="ask", description="Ask.")
    agent = Agent(ScriptedModel(Call("ask", {"prompt": "?"}), error, "Better."), tools=[ask])
    async with serving(agent, tmp_path) as client:
        events, page = await post(client, say()), await history(client)
        assert text_in(await post(client, say(run="r2"))) == "Better."
        roles = [message["role"] for message in (await history(client))["messages"]]
    assert (events[-1]["type"], events[-1]["code"]) == ("RUN_ERROR", "model_auth")
    assert "internal.test" not in f"{events}{page}"
    assert roles.count("user") == 1


async def test_resent_request_is_stored_once(tmp_path):
    """Copies of a request, at once or later, all get the one turn. Its image is kept."""
    image = {"type": "image", "source": {"type": "data", "value": "UE5H", "mimeType": "image/png"}}
    body, texts = say([{"type": "text", "text": "Look"}, image]), []

    async def send():
        texts.append(text_in(await post(client, body)))

    async with serving(Agent(ScriptedModel("Seen.")), tmp_path) as client:
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(send)
        await send()
        stored = [message async for message in client.store.iter_messages("anonymous/t")]
        assert (await history(client))["messages"][0] == body["messages"][0]
    assert texts == ["Seen."] * 4
    assert len(stored) == 2
    assert stored[0].content[1] == ImagePart(b"PNG", "image/png")


async def test_rejoining_resumes_an_interrupted_turn(tmp_path):
    """A turn with no owner goes on with the caller's deps, and its cut reply is voided."""
    async with serving(Agent(ScriptedModel(["Cut", Wait(math.inf)])), tmp_path, lease=1) as client:
        await leave_at(client, say(), "Cut")
        (tmp_path / "copy").mkdir()
        with (
            contextlib.closing(sqlite3.connect(tmp_path / "chat.db")) as live,
            contextlib.closing(sqlite3.connect(tmp_path / "copy/chat.db")) as copy,
        ):
            live.backup(copy)  # what a crash would leave

    async def authenticate(request):
        return Caller("anonymous", deps="Fresh deps.")

    model = ScriptedModel(lambda request: request.instructions)
    agent = Agent(model, deps_type=str, instructions=lambda deps: deps)
    options = {"authenticate": authenticate, "keep_alive": 0.1}
    async with serving(agent, tmp_path / "copy", **options) as client:
        with trio.fail_after(60):
            events = events_of(await client.get("/threads/t/events"))
    [retry] = [event["value"] for event in events if event.get("name") == "agentloop.retrying"]
    kept = [event for event in events if event.get("messageId") not in retry["messageIds"]]
    assert (text_in(events), text_in(kept)) == ("CutFresh deps.", "Fresh deps.")


@pytest.mark.parametrize("prefix", ["/agent", "/threads"])
async def test_mounted_in_starlette(tmp_path, prefix):
    """It works below a prefix, with a scheduler that the lifespan opens."""

    @contextlib.asynccontextmanager
    async def lifespan(site):
        async with open_store(tmp_path / "db") as store, open_scheduler(store=store) as scheduler:
            site.state.scheduler = scheduler
            yield

    app = create_app(Agent(ScriptedModel("Hello.")), scheduler=lambda: site.state.scheduler)
    site = Starlette(routes=[Mount(prefix, app)], lifespan=lifespan)
    async with host(site, prefix) as client:
        assert text_in(await post(client, say())) == "Hello."
        assert (await history(client))["turn"]["status"] == "completed"


@pytest.mark.parametrize("is_clients", [False, True])
async def test_a_pending_call_is_announced_once(tmp_path, is_clients):
    """A client appends arguments by call id, so a repeat would leave it with broken JSON."""
    tools = [] if is_clients else [tool(search, needs_approval=True)]
    offered = [{"name": "search", "description": "Search."}] if is_clients else []
    agent = Agent(ScriptedModel(["Looking.", Call("search", {"query": "a"})]), tools=tools)
    async with serving(agent, tmp_path) as client:
        events = await post(client, say(tools=offered))
    [start] = of_type(events, "TOOL_CALL_START")
    assert start["parentMessageId"] == of_type(events, "TEXT_MESSAGE_START")[0]["messageId"]
    assert "".join(each["delta"] for each in of_type(events, "TOOL_CALL_ARGS")) == '{"query":"a"}'


async def test_an_image_that_is_left_out_is_a_custom_event(tmp_path):
    """It names the call whose result holds the image."""

    async def scan():
        return ImagePart(b"II*", "image/tiff")

    refused = ModelError("This model does not support image input.", kind="bad_request", status=400)
    async with open_model_server(Call("scan"), refused, "Blind.") as server:
        agent = Agent(OpenAIChat("m", base_url=server.base_url, api_key="k"), tools=[scan])
        async with serving(agent, tmp_path) as client:
            events = await post(client, say())
    [told] = [each["value"] for each in events if each.get("name") == "agentloop.media_left_out"]
    [call] = of_type(events, "TOOL_CALL_START")
    assert told.pop("reason")
    assert told == {"mediaType": "image/tiff", "name": None, "toolCallId": call["toolCallId"]}


@pytest.mark.parametrize("how", ["retry", "fallback", "crash"])
async def test_a_call_that_was_taken_back_is_never_reopened(tmp_path, how):
    """Some models give their first call the same id each time."""
    busy = ModelError("Busy.", kind="server", retry_after=0)
    first = [Call("refund", {"euros": 5}, id="c"), Wait(math.inf) if how == "crash" else busy]
    second = Call("search", {"query": "a"}, id="c"), "Done."
    model = ScriptedModel(first, *second, retry=Retry(attempts=2, initial_delay=0.001))
    if how == "fallback":
        model = Fallback(ScriptedModel(first, busy), ScriptedModel(*second))
    agent = Agent(model, tools=[search])
    (copy := tmp_path / "copy").mkdir()
    async with serving(agent, tmp_path) as client:
        await (leave_at(client, say(), "refund") if how == "crash" else post(client, say()))
        with (
            contextlib.closing(sqlite3.connect(tmp_path / "chat.db")) as live,
            contextlib.closing(sqlite3.connect(copy / "chat.db")) as crashed,
        ):
            live.backup(crashed)
            crashed.executescript("UPDATE agentloop_turns SET lease_until = 0")
        await client.post("/threads/t/stop")
    async with serving(agent, copy) as client:
        void, real = of_type(events_of(await client.get("/threads/t/events")), "TOOL_CALL_START")
        [stored] = (await history(client))["messages"][1]["toolCalls"]
    assert void["toolCallId"] != real["toolCallId"] == stored["id"]


async def test_no_later_turn_reopens_a_call_that_a_failure_cut_short(tmp_path):
    """The page still shows it, as not run."""
    call = Call("search", {"query": "a"}, id="c")
    model = ScriptedModel([call, ModelError("No.", kind="auth")], "Sorry.", call, "Done.")
    async with serving(Agent(model, tools=[search]), tmp_path) as client:
        events = [x for id in "abc" for x in await post(client, say(message=id, run=id))]
    void, real = of_type(events, "TOOL_CALL_START")
    assert void["toolCallId"] != real["toolCallId"]
