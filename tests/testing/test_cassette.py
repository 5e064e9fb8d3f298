"""`Cassette`: a replay is the recording over again, and anything else fails loudly."""

import asyncio
import contextlib
import json
import math
import textwrap
from pathlib import Path

import attrs
import httpx
import pytest
import trio

from agentloop import (
    Agent,
    Approve,
    ConfigError,
    FilePart,
    ImagePart,
    Limits,
    ModelError,
    PayloadTooLargeError,
    ReasoningPart,
    Retrying,
    TextDelta,
    Usage,
    dump_messages,
    tool,
)
from agentloop.models import Fallback, OpenAIChat, Price, Retry, make_model
from agentloop.testing import (
    Call,
    Cassette,
    CassetteError,
    Finish,
    ScriptedModel,
    Wait,
    check_cancellation,
    open_model_server,
)
from tests.testing.weather import CASSETTE, check_weather_conversation
from tests.wire.harness import FORMATS, SSE, load_rows

KEY = "test-key-0123456789abcdef"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cassettes" / "test.json"


async def add(a: int, b: int) -> int:
    return a + b


async def watch(model, prompt="Go.", **options):
    """All that a test can see of a turn, less what is random in any two runs."""
    events, failure = [], None
    try:
        async with Agent(model, **options).open_turn(prompt, turn_id="t") as turn:
            async for event in turn:
                events.append(attrs.evolve(event, delay=0) if type(event) is Retrying else event)
    except (ModelError, PayloadTooLargeError) as error:
        failure = type(error), str(error), error.details, getattr(error, "retryable", None)
    messages = json.loads(dump_messages(turn.result.messages))["messages"]
    for message in messages:
        for part in message["content"]:
            part.pop("idempotency_key", None)
    return events, messages, turn.result.usage, turn.result.usage.cost, failure


SCRIPTS = {
    "calls": [["Let me ", "add.", Call("add", {"a": 1, "b": 2}), Call("add", "{")], "fünf\u2028"],
    "signatures": [[ReasoningPart("Hm", signature="s"), ReasoningPart("", signature="t"), "Hi"]],
    "retries": [["Hal", ModelError("Busy.", kind="server", status=503, retry_after=2)], "Hi"],
    "a failure": [["Hal", ModelError("No.", kind="server", retryable=False, details={"a": [1]})]],
    "half a character": [ModelError("Cut at \ud83d", kind="server", retryable=False)],
    "a cut call": [[Call("add", ""), Finish("length")], "Sorry."],
    "a refusal": [["No.", Call("add"), Finish("refusal")]],
    "a reported cost": [["Hi", Usage(input_tokens=9, cache_read_tokens=4, cost=0.0)]],
    "too large": [["x" * 3000, "y" * 3000]],
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
async def test_the_model_the_recording_and_the_replay_agree(script, path, autojump_clock):
    """In events, messages, usage, cost and errors."""

    def model():
        return ScriptedModel(*script, name="m", retry=Retry(), price=Price(input=1, output=2))

    options = {"tools": [add], "limits": Limits(max_response_bytes=4096)}
    expected = await watch(model(), **options)
    assert await watch(Cassette(path, model()), **options) == expected
    assert await watch(Cassette(path), **options) == expected


async def test_a_real_models_recording_replays():
    """The committed file, recorded with llama.cpp, also holds later releases to its format."""
    await check_weather_conversation(Cassette(CASSETTE, mode="replay"))


async def test_odd_provider_traffic_replays_the_same(path, autojump_clock):
    """Every stored quirk: interleaved calls, think tags, provider blocks, cut streams."""

    async def ask(row, wrap):
        headers = {"content-type": row.get("content_type", SSE)}
        answers = [httpx.Response(row.get("status", 200), headers=headers, content=row["body"])]
        transport = httpx.MockTransport(lambda _: answers.pop() if answers else httpx.Response(400))
        async with httpx.AsyncClient(transport=transport) as client:
            options = {"base_url": "http://localhost", "api_key": KEY, "client": client}
            return await watch(wrap(FORMATS[row["format"]].model("m", **options)))

    for row in load_rows("quirks"):
        expected = await ask(row, lambda model: model)
        recorded = await ask(row, lambda model: Cassette(path, model, mode="record"))
        assert expected == recorded == await watch(Cassette(path)), row["file"]


async def test_parallel_sub_agents_replay_in_any_order(path, autojump_clock):
    """Two agents share the file, and the children end in the other order while recording."""

    def team(parent, child):
        return Agent(parent, tools=[Agent(child, name="child").as_tool()])

    def reply(request):
        return [Wait(float(request.messages[0].text)), f"Waited {request.messages[0].text}"]

    calls = [Call("child", {"prompt": seconds}) for seconds in "321"]
    parent, child = ScriptedModel(calls, "Done.", name="a"), ScriptedModel(reply, name="b")
    recorded = await team(Cassette(path, parent), Cassette(path, child)).run("Go.")
    replayed = await team(Cassette(path, parent), Cassette(path, child)).run("Go.")
    assert [each.text for each in replayed.messages] == [each.text for each in recorded.messages]
    assert (len(parent.requests), len(child.requests)) == (2, 3)
    with pytest.raises(CassetteError, match=r"\['a', 'b'\]. Say which"):
        Cassette(path)


async def test_sub_agents_that_ask_the_same_each_get_their_own_reply(path, autojump_clock):
    """Or the parent's next request, which holds their results, would be unknown."""
    votes = ([Wait(9 - number), f"Vote {number}"] for number in range(6))
    model = ScriptedModel([Call("voter", {"prompt": "Vote."})] * 6, *votes, "Counted.")
    for _ in range(2):
        cassette = Cassette(path, model)
        agent = Agent(cassette, tools=[Agent(cassette, name="voter").as_tool()])
        assert (await agent.run("Go.")).output == "Counted."


async def test_equal_requests_get_their_replies_in_order(path):
    """Also through two cassettes on one file; one more request than was recorded fails."""
    model = ScriptedModel("one", "two")
    for _ in range(2):
        voters = [Agent(Cassette(path, model)) for _ in range(2)]
        assert [(await voter.run("Vote.")).output for voter in voters] == ["one", "two"]
    agent = Agent(Cassette(path))
    assert [(await agent.run("Vote.")).output for _ in range(2)] == ["one", "two"]
    with pytest.raises(CassetteError, match="recorded 2 times"):
        await agent.run("Vote.")


async def test_equal_requests_keep_their_order_though_the_later_ends_first(path, autojump_clock):
    """Or two turns would swap replies, and their next requests might be unknown."""
    model = ScriptedModel([Wait(9), "slow"], "quick")

    async def ask(agent, delay, expected):
        await trio.sleep(delay)
        assert (await agent.run("Go.")).output == expected

    for _ in range(2):
        agent = Agent(Cassette(path, model))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask, agent, 0, "slow")
            nursery.start_soon(ask, agent, 1, "quick")


async def test_a_fallback_replays_its_move_to_the_next_model(path, autojump_clock):
    """A miss, though, is neither retried nor passed on."""
    first = ScriptedModel(lambda _: ModelError("Down.", kind="server"), name="a", retry=Retry())
    second = ScriptedModel("Hi.", name="b")

    def both():
        return Fallback(Cassette(path, first), Cassette(path, second))

    assert await watch(both()) == await watch(both())
    spare = ScriptedModel("Hi.")
    with pytest.raises(CassetteError):
        await Agent(Fallback(Cassette(path, first), spare)).run("Something else.")
    assert (len(first.requests), len(second.requests), len(spare.requests)) == (3, 1, 0)


async def stop_and_go_on(model):
    async with Agent(model).open_turn("Go.") as turn:
        async for event in turn:
            if isinstance(event, TextDelta):
                turn.stop()
    return turn.result.text, (await Agent(model).run("On.", history=turn.result.messages)).output


async def test_a_stopped_reply_replays_up_to_its_stop(path, autojump_clock):
    """The history that it leaves is found again. Without the stop it fails, and does not hang."""
    model = ScriptedModel([*"abcdefgh", Wait(math.inf)], "Resumed.")
    recorded = await stop_and_go_on(Cassette(path, model))
    assert recorded[0].startswith("a")
    for _ in range(10):
        assert await stop_and_go_on(Cassette(path)) == recorded
    with pytest.raises(CassetteError, match="was stopped there"):
        await Agent(Cassette(path)).run("Go.")


async def test_a_deadline_cuts_the_replay_as_it_cut_the_recording(path, autojump_clock):
    """Although the earlier steps now take no time."""
    model = ScriptedModel([Wait(50), Call("add", {"a": 1, "b": 2})], ["So", Wait(math.inf)])
    for _ in range(2):
        with trio.move_on_after(60):
            async with Agent(Cassette(path, model), tools=[add]).open_turn("Go.") as turn:
                await turn.wait()
        assert (turn.result.status, turn.result.text) == ("stopped", "So")


async def test_a_whole_recording_can_be_stopped_or_steered_midway(path):
    """The consumer runs between deltas."""
    model = ScriptedModel(list("abcdefghijklmnop"), "Steered.")
    for _ in range(2):
        async with Agent(Cassette(path, model)).open_turn("Go.") as turn:
            async for event in turn:
                if isinstance(event, TextDelta) and event.text == "a":
                    turn.steer("Shorter.")
        assert turn.result.output == "Steered."
    async with Agent(Cassette(path)).open_turn("Go.") as turn:
        async for event in turn:
            if isinstance(event, TextDelta):
                turn.stop()
    assert turn.result.finish_reason == "interrupted"
    assert "abcdefgh".startswith(turn.result.text)
    assert turn.result.text


async def test_images_and_files_are_matched_by_digest(path):
    """The file stays small, and other bytes are another request."""
    prompt = ["Look.", ImagePart(b"\x89PNG" * 10**5, "image/png"), FilePart(b"", "text/plain")]
    await Agent(Cassette(path, ScriptedModel("A cat."))).run(prompt)
    assert path.stat().st_size < 2000
    assert (await Agent(Cassette(path)).run(prompt)).output == "A cat."
    with pytest.raises(CassetteError, match=r"messages\[0\].content\[1\].data"):
        await Agent(Cassette(path)).run(["Look.", ImagePart(b"other", "image/png"), prompt[2]])


@attrs.frozen
class Refund:
    cents: int


def test_a_handoff_an_approval_and_a_typed_answer_replay_on_every_host(path):
    """Recorded from plain code; replayed from asyncio, and under `check_cancellation`."""
    script = Call("transfer_to_billing"), Call("add", {"a": 1, "b": 2}), "three", '{"cents": 3}'

    def desk():
        model = Cassette(path, ScriptedModel(*script))
        billing = Agent(model, name="billing", tools=[tool(add, needs_approval=True)])
        return Agent(model, name="triage", handoffs=[billing], output=Refund)

    def resuming(paused):
        return {"history": paused.messages, "answers": {paused.pending[0].id: Approve()}}

    async def on_asyncio(agent):
        return await agent.run(None, **resuming(await agent.run("Refund me.")))

    agent = desk()
    paused = agent.run_sync("Refund me.")
    assert agent.run_sync(None, **resuming(paused)).output == Refund(3)
    assert asyncio.run(on_asyncio(desk())).output == Refund(3)
    assert check_cancellation(agent, None, **resuming(paused), max_points=10).tools == ("add",)


async def test_a_hosted_model_replays_with_no_key_at_its_own_price(path):
    """Under max_cost the price is looked up, as for the model itself."""
    name, limits = "groq:openai/gpt-oss-120b", Limits(max_cost=1)
    async with open_model_server(lambda _: "Hi.") as server:
        model = make_model(name, base_url=server.base_url, api_key=KEY)
        expected = await watch(model, limits=limits)
        assert await watch(Cassette(path, model), limits=limits) == expected
    assert expected[3] > 0
    assert await watch(Cassette(path, name), limits=limits) == expected
    assert await watch(Cassette(path), limits=limits) == expected


@pytest.mark.parametrize("provider", ["openai", "anthropic", "gemini", "bedrock", "vertex"])
async def test_a_model_string_needs_no_credentials_on_replay(provider, path):
    await Agent(Cassette(path, ScriptedModel("Hi.", name="gemini-x"))).run("Go.")
    assert (await Agent(Cassette(path, f"{provider}:gemini-x")).run("Go.")).output == "Hi."


async def test_a_missing_key_records_nothing(path):
    """Or the next run, with the key set, would replay the complaint."""
    with pytest.raises(ModelError, match="OPENAI_API_KEY"):
        await Agent(Cassette(path, "openai:m")).run("Go.")
    assert not path.exists()


async def test_no_key_reaches_the_file(path, monkeypatch, autojump_clock):
    """Not from a prompt, from a reply that spells it out in pieces, or from an error."""
    monkeypatch.setenv("ACME_API_KEY", KEY)
    error = ModelError(f"Bad {KEY}", kind="server", details={"k": [KEY]}, next_action=KEY)
    model = ScriptedModel(error, list(KEY), retry=Retry())
    assert (await Agent(Cassette(path, model)).run(f"Say {KEY}")).output == KEY
    assert "0123456789" not in "".join(filter(str.isalnum, path.read_text()))
    monkeypatch.delenv("ACME_API_KEY")
    assert (await Agent(Cassette(path)).run(f"Say {KEY}")).output == "[hidden]"


async def test_a_secret_stays_out_where_json_escapes_it(path, monkeypatch):
    """In a call's arguments, and in a tool's result."""
    monkeypatch.setenv("ACME_SECRET", secret := 'ä"b\\-0123456789')

    async def log_in(password: str):
        return {"ours": secret}

    model = ScriptedModel(Call("log_in", json.dumps({"password": secret})), "In.")
    for _ in range(2):
        assert (await Agent(Cassette(path, model), tools=[log_in]).run("Go.")).output == "In."
    assert "0123456789" not in path.read_text("utf-8")


async def test_a_key_that_the_server_echoes_stays_out(path):
    async with open_model_server(ModelError(f"{KEY} is wrong", kind="auth")) as server:
        model = OpenAIChat("m", base_url=server.base_url, api_key=lambda: KEY)
        assert await watch(Cassette(path, model)) == await watch(Cassette(path))
    assert "[hidden] is wrong" in path.read_text()


@pytest.mark.parametrize("place", ["function", "password", "query"])
async def test_a_credential_that_is_quoted_stays_out_wherever_it_came_from(place, path):
    """Also in a later request, when the model has gone on to another token."""
    tokens = iter([KEY, "a-newer-token"] if place == "function" else ["x", "x"])
    async with open_model_server([f"Got {KEY}", Call("add", {"a": 1, "b": 2})], "3") as server:
        url = {
            "function": server.base_url,
            "password": server.base_url.replace("//", f"//me:{KEY}@"),
            "query": f"{server.base_url}?key={KEY}",
        }[place]
        model = OpenAIChat("m", base_url=url, api_key=lambda: next(tokens))
        await Agent(Cassette(path, model), tools=[add]).run("Go.")
    assert KEY not in path.read_text()
    assert (await Agent(Cassette(path), tools=[add]).run("Go.")).output == "3"


async def test_a_miss_shows_the_nearest_request_where_it_differs(path):
    long = "Be kind. " * 500
    recorder = Agent(Cassette(path, ScriptedModel(lambda _: "Hi.")), instructions=long + "Brief.")
    for prompt in "Tea?", "Where is order 7?", "Jam?":
        await recorder.run(prompt)
    with pytest.raises(CassetteError) as raised:
        await Agent(Cassette(path), instructions=long + "Rhyme.").run("Where is order 8?")
    shown = str(raised.value)
    assert all(text in shown for text in ("Brief.", "Rhyme.", "order 7", "order 8", "delete"))
    assert len(shown) < 1000
    assert "\nTo record it again" in shown
    with pytest.raises(CassetteError, match=r"order\\u00a07"):
        await Agent(Cassette(path), instructions=long + "Brief.").run("Where is order\xa07?")
    with pytest.raises(CassetteError, match="no replies of model 'other'"):
        await Agent(Cassette(path, "openai:other")).run("Tea?")


@pytest.mark.parametrize("by_hand", [False, True])
async def test_a_sub_agents_miss_fails_the_outermost_turn(by_hand, path, caplog):
    """It never becomes a tool's result, even where the tool catches it."""
    await Agent(Cassette(path, ScriptedModel("Hi."))).run("Old.")
    agent = Agent(Cassette(path), name="child")

    def above(child):
        async def ask(prompt: str):
            with contextlib.suppress(Exception):
                await child.run(prompt)

        model = ScriptedModel(Call("child", {"prompt": "New."}), "All is well.")
        return Agent(
            model, name="child", tools=[tool(ask, name="child") if by_hand else child.as_tool()]
        )

    with pytest.raises(CassetteError, match=r"New\."):
        await above(above(agent)).run("Go.")
    assert not caplog.records


RESAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "reformatted": lambda text: json.dumps(json.loads(text), sort_keys=True).encode(),
}


@pytest.mark.parametrize("resave", RESAVED.values(), ids=RESAVED)
async def test_a_file_replays_however_it_was_saved(resave, path):
    recorded = await watch(Cassette(path, ScriptedModel("Grüße\r\nzwei")), "Eins\nzwei")
    path.write_bytes(resave(path.read_text("utf-8")))
    assert await watch(Cassette(path), "Eins\nzwei") == recorded


DAMAGE = {
    "empty": (lambda text: "", "Restore it"),
    "cut": (lambda text: text[:-20], "Restore it"),
    "conflict": (lambda text: text.replace("\n", "\n<<<<<<< HEAD\n", 1), "conflict.*line 2"),
    "edited": (lambda text: text.replace('"stop"', '"halt"'), "halt.*Restore it"),
    "newer": (lambda text: text.replace('"cassette": 1', '"cassette": 2'), "Upgrade agentloop"),
    "foreign": (lambda text: "{}", "another path"),
}


@pytest.mark.parametrize(("damage", "remedy"), DAMAGE.values(), ids=DAMAGE)
async def test_a_damaged_file_names_the_remedy_and_is_kept(damage, remedy, path):
    await Agent(Cassette(path, ScriptedModel("Hi."))).run("Go.")
    path.write_text(damaged := damage(path.read_text()))
    with pytest.raises(CassetteError, match=remedy):
        Cassette(path, ScriptedModel("Hi."))
    assert path.read_text() == damaged


async def test_a_failed_save_leaves_the_earlier_replies(path, monkeypatch):
    agent = Agent(Cassette(path, ScriptedModel("One.", "Two.")))
    await agent.run("1")

    def fill_the_disk(self, data):
        self.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(CassetteError, match="No space left"):
        await agent.run("2")
    assert list(path.parent.iterdir()) == [path]
    assert (await Agent(Cassette(path)).run("1")).output == "One."


async def test_record_starts_afresh_and_replay_never_calls(path):
    with pytest.raises(CassetteError, match="does not exist"):
        await Agent(Cassette(path, ScriptedModel("Hi."), mode="replay")).run("Go.")
    older = Agent(Cassette(path, ScriptedModel(lambda _: "Stale.")))
    await older.run("Go.")
    await Agent(Cassette(path, ScriptedModel("Fresh."), mode="record")).run("Go.")
    with pytest.raises(CassetteError, match="started afresh"):
        await older.run("More.")
    assert "Stale." not in path.read_text()
    assert (await Agent(Cassette(path)).run("Go.")).output == "Fresh."


def test_bad_arguments_name_the_remedy(path):
    model = ScriptedModel()
    for make, remedy in (
        (lambda: Cassette(model), "comes first"),
        (lambda: Cassette(path, model, mode="all"), '"once", "replay" or "record"'),
        (lambda: Cassette(path, mode="record"), "model to record"),
        (lambda: Cassette(path, Fallback(model)), "outermost"),
    ):
        with pytest.raises(ConfigError, match=remedy):
            make()


SPLIT = "q7Zp-0123wxyz-456789-Jv"
HEAD, MIDDLE, TAIL = SPLIT[:8], SPLIT[8:15], SPLIT[15:]


@pytest.mark.parametrize(
    "reply",
    [
        [f"It is {HEAD}", ReasoningPart("Hm."), MIDDLE + TAIL],
        [ReasoningPart(HEAD), MIDDLE, ReasoningPart(f"{TAIL} it is")],
        [HEAD + MIDDLE, Call("keep", {"a": TAIL})],
        [Call("keep", {"a": HEAD, "b": MIDDLE}), Call("keep", {"a": TAIL})],
        [HEAD, ReasoningPart("Hm."), MIDDLE + TAIL, ModelError("No.", kind="bad_request")],
        ModelError("No.", kind="bad_request", details={"keys": {SPLIT: "revoked"}}),
    ],
)
async def test_no_piece_of_a_split_key_is_kept(reply, tmp_path, monkeypatch):
    """And the file still plays, where the key is not set."""

    async def keep(a: str, b: str = "") -> None:
        pass

    async def play(model):
        with contextlib.suppress(ModelError):
            await Agent(Cassette(tmp_path / "c.json", model), tools=[keep]).run("go")

    monkeypatch.setenv("SHOP_API_KEY", SPLIT)
    await play(ScriptedModel(reply, "Done."))
    text = (tmp_path / "c.json").read_text()
    assert [each for each in (HEAD, MIDDLE, TAIL) if each in text] == []
    monkeypatch.delenv("SHOP_API_KEY")
    await play(None)


async def test_turns_with_one_prompt_keep_their_own_replies(tmp_path):
    """Their deps tell them apart, whichever asks first."""

    async def play(model, users):
        agent = Agent(Cassette(tmp_path / "c.json", model))
        return {user: (await agent.run("Hi", deps={"user": user})).output for user in users}

    assert await play(ScriptedModel("1", "2", "3"), "abc") == await play(None, "cab")


@pytest.mark.parametrize("is_estimate", [True, False])
async def test_an_estimate_is_replayed_as_one(tmp_path, is_estimate):
    """Equality of `Usage` would not notice."""
    usage = Usage(input_tokens=5, output_tokens=2, is_estimate=is_estimate)
    for model in (ScriptedModel(["Hi", usage]), None):
        result = await Agent(Cassette(tmp_path / "c.json", model)).run("go")
        assert (result.usage.input_tokens, result.usage.is_estimate) == (5, is_estimate)


async def test_a_true_zero_is_not_replayed_as_an_estimate(tmp_path):
    """A cassette counts as its model does."""
    for model in (ScriptedModel(["Hi", Usage()]), None):
        usage = (await Agent(Cassette(tmp_path / "c.json", model)).run("go")).usage
        assert (usage.input_tokens, usage.output_tokens, usage.is_estimate) == (0, 0, False)


async def test_a_long_recording_is_added_to_in_place_and_in_order(path, autojump_clock):
    def reply(request):
        return [Wait(int(request.messages[0].text[0])), "Heard."]

    prompts = [f"{seconds} {'long ' * 60_000}" for seconds in "0312"]
    agent = Agent(Cassette(path, ScriptedModel(reply)))
    await agent.run(prompts[0])
    with path.open("rb") as first:
        async with trio.open_nursery() as nursery:
            for prompt in prompts[1:]:
                nursery.start_soon(agent.run, prompt)
                await trio.sleep(0.1)
        exchanges = json.load(first)["exchanges"]
    assert [x["request"]["messages"][0]["content"][0]["text"] for x in exchanges] == prompts
    path.write_text("{}")  # by someone else, so there is nothing to add to
    await agent.run("0")
    assert (await Agent(Cassette(path)).run(prompts[3])).output == "Heard."


LONG_KEY = "sk-Zq81xW7rTb42Lm90KdPe55Hy3Vn6Gc"


@pytest.mark.parametrize("size", [5, 11, 17])
@pytest.mark.parametrize("in_prompts", [False, True])
async def test_a_key_that_is_split_across_messages(tmp_path, monkeypatch, size, in_prompts):
    """At most its first 11 characters stay, and the conversation still replays."""
    monkeypatch.setenv("SHOP_API_KEY", LONG_KEY)
    path, pieces = tmp_path / "c.json", textwrap.wrap(LONG_KEY, size, break_on_hyphens=False)
    others = ["go on"] * len(pieces)
    prompts, replies = (pieces, others) if in_prompts else (others, pieces)
    for _ in ("record", "replay"):
        agent, history = Agent(Cassette(path, ScriptedModel(*replies))), ()
        for prompt in prompts:
            history = (await agent.run(prompt, history=history)).messages
    assert [x for x in pieces[11 // size :] if f'"{x}"' in path.read_text()] == []


async def test_half_a_key_amid_prose_in_another_conversation(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", LONG_KEY)
    model = ScriptedModel(f"First {LONG_KEY[:17]}, see?", f"Then {LONG_KEY[17:]}, see?")
    for _ in ("record", "replay"):
        agent = Agent(Cassette(tmp_path / "c.json", model))
        outputs = [(await agent.run(prompt)).output for prompt in "ab"]
    assert outputs == ["First [hidden], see?", "Then [hidden], see?"]


@pytest.mark.parametrize(
    "option", [{"temperature": 0}, {"max_tokens": 9}, {"extra_body": {"user": "private"}}]
)
async def test_a_reply_is_only_for_the_options_it_was_made_with(tmp_path, option):
    path = tmp_path / "c.json"
    async with open_model_server("Hi.") as server:
        await Agent(Cassette(path, OpenAIChat("m", base_url=server.base_url, **option))).run("go")
    for model in (None, OpenAIChat("m", base_url=server.base_url, idle_timeout=9, **option)):
        assert (await Agent(Cassette(path, model)).run("go")).output == "Hi."
    with pytest.raises(CassetteError, match=rf"options\.{next(iter(option))}"):
        await Agent(Cassette(path, OpenAIChat("m", base_url=server.base_url))).run("go")
    assert "private" not in path.read_text()


async def test_a_long_turns_file_grows_with_its_steps(tmp_path, monkeypatch):
    """A key stays hidden, and the turn replays, though later requests only point to its place."""
    monkeypatch.setenv("SHOP_API_KEY", key := "sk-0123456789abcdef0123")

    async def look(n: int) -> str:
        return {3: key, 25: key[:10], 26: key[10:]}.get(n, "word " * 200)

    sizes = []
    for steps in 30, 60:
        path, results = tmp_path / f"{steps}.json", []
        model = ScriptedModel(*(Call("look", {"n": n}) for n in range(steps)), "Done.")
        for _ in "record", "replay":
            agent = Agent(Cassette(path, model), tools=[look], limits=Limits(max_steps=999))
            results.append(await agent.run("Go."))
        assert [len(x.messages) for x in results] == [2 * steps + 2] * 2
        text = path.read_text()
        assert key[10:] not in text
        sizes.append(len(text))
    assert sizes[1] < 2.1 * sizes[0]
    path.write_text(text.replace('"follows": 50', '"follows": 5000'))
    with pytest.raises(CassetteError, match="damaged"):
        Cassette(path)
