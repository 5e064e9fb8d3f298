"""TrimHistory and CompactHistory."""

import gc
import itertools
import weakref

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from agentloop import (
    Agent,
    Approve,
    AssistantMessage,
    ConfigError,
    ImagePart,
    Limits,
    ModelError,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    dump_messages,
    load_messages,
    open_scheduler,
    tool,
)
from agentloop.hooks import CompactHistory, TrimHistory
from agentloop.models import OpenAIChat
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel, Wait, check_history, open_model_server


def trim(max_tokens):
    return TrimHistory(max_tokens=max_tokens, count_tokens=len)


def compact(max_tokens, writer=None, **options):
    writer = writer or ScriptedModel(lambda _: "gist " * 1000)
    return CompactHistory(writer, max_tokens=max_tokens, count_tokens=len, **options)


both = pytest.mark.parametrize("make", [trim, compact])


def size(request):
    return len(request.instructions) + sum(len(m.text) for m in request.messages)


def chat(turns):
    pairs = [(UserMessage(f"q{n} " * 25), AssistantMessage(f"a{n} " * 25)) for n in range(turns)]
    return [message for pair in pairs for message in pair]


def prefix_changes(requests):
    pairs = itertools.pairwise(request.messages for request in requests)
    return sum(new[: len(old)] != old for old, new in pairs)


async def read(length: int) -> str:
    return "x" * length


def reader(lengths, max_size=10**9):
    def reply(request):
        if size(request) > max_size:
            return ModelError("Too long.", kind="context_overflow")
        if request.step > len(lengths):
            return "done"
        return [Call("read", {"length": n}) for n in lengths[request.step - 1]]

    return ScriptedModel(reply)


steps = st.lists(st.lists(st.sampled_from([0, 50, 400, 9000]), min_size=1, max_size=3), max_size=7)


@both
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(turns=st.lists(steps, min_size=1, max_size=4), budget=st.integers(1500, 6000))
def test_every_request_is_sound(make, turns, budget):
    """Each request is well-formed, fits, opens with a user and has the prompt and newest result."""

    async def main():
        hook, history = make(budget), ()
        for number, lengths in enumerate(turns):
            model, prompt = reader(lengths), f"prompt {number}"
            agent = Agent(model, tools=[read], instructions="i" * 200, hooks=[hook])
            result = await agent.run(prompt, history=history)
            assert len(result.messages) == len(history) + 2 + sum(len(s) + 1 for s in lengths)
            history = result.messages
            for request in model.requests:
                check_history(request.messages)
                assert size(request) <= budget
                assert isinstance(request.messages[0], UserMessage)
                assert UserMessage(prompt) in request.messages
                assert isinstance(request.messages[-1], ToolResultMessage) == (request.step > 1)

    trio.run(main)


@both
async def test_prefix_is_stable_in_a_long_turn(make):
    """Sixty steps move the cut only a few times."""
    model = reader([[200]] * 60)
    await Agent(model, tools=[read], hooks=[make(5000)]).run("go")
    assert 1 <= prefix_changes(model.requests) <= 6


@both
async def test_prefix_is_stable_across_turns(make):
    """Sixty short turns move the cut only a few times."""
    model, history = ScriptedModel(lambda _: "a" * 100), ()
    agent = Agent(model, hooks=[make(5000)])
    for number in range(60):
        history = (await agent.run(f"{number:0100}", history=history)).messages
    assert 1 <= prefix_changes(model.requests) <= 5


@both
async def test_one_huge_result_is_shortened(make):
    """It uses most of the budget, and the history keeps all of it."""
    model = reader([[50_000]])
    result = await Agent(model, tools=[read], hooks=[make(3000)]).run("go")
    assert 2500 < size(model.requests[1]) <= 3000
    assert "50,000 bytes" in model.requests[1].messages[-1].text
    assert len(result.messages[2].text) == 50_000


@both
async def test_overflow_is_remembered(make):
    """One refusal is enough for the turn's later steps."""
    model = reader([[300]] * 30, max_size=4000)
    result = await Agent(model, tools=[read], hooks=[make(10**6)]).run("go")
    assert result.output == "done"
    assert len(model.requests) == 32


@both
@pytest.mark.parametrize(("turns", "requests"), [(0, 1), (2000, 6)])
async def test_overflow_is_retried_only_so_often(make, turns, requests):
    """A model that refuses everything fails the turn with its own error."""
    model = reader([], max_size=0)
    with pytest.raises(ModelError, match="Too long"):
        await Agent(model, hooks=[make(10**6)]).run("go", history=chat(turns))
    assert len(model.requests) == requests


@both
async def test_too_many_bytes(make):
    """Old images go when the encoded request passes max_request_bytes."""
    photo = UserMessage(["see", ImagePart(bytes(30_000), "image/png")])
    async with open_model_server("ok") as server:
        model = OpenAIChat("m", base_url=server.base_url)
        agent = Agent(model, hooks=[make(10**6)], limits=Limits(max_request_bytes=100_000))
        result = await agent.run("go", history=[photo, AssistantMessage("seen")] * 20)
    assert result.output == "ok"
    assert result.usage.by_model["m"].requests == 2


async def test_images_count():
    """An image takes room, however few its bytes."""
    call = AssistantMessage([ToolCall("1", "look")])
    images = ToolResultMessage("1", "look", [ImagePart(bytes(500), "image/png")] * 10)
    model = ScriptedModel("ok")
    await Agent(model, hooks=[trim(5000)]).run(None, history=[UserMessage("go"), call, images])
    assert sum(isinstance(p, ImagePart) for p in model.requests[0].messages[-1].content) in (2, 3)


@both
async def test_bad_budgets(make):
    """The error names max_tokens."""
    with pytest.raises(ConfigError, match="max_tokens"):
        make(0)
    with pytest.raises(ConfigError, match="instructions and tools alone"):
        await Agent(ScriptedModel(), tools=[read], hooks=[make(20)]).run("go")


async def test_summary_is_reused_extended_and_paid_for():
    """A later turn reuses the summary; the next one builds on it, from bounded input."""
    numbers = itertools.count()
    writer = ScriptedModel(lambda _: f"gist {next(numbers)}", name="writer")
    model = ScriptedModel(lambda _: "ok")
    agent = Agent(model, hooks=[compact(3000, writer)])
    first = await agent.run("one", history=chat(20))
    asked = len(writer.requests)
    assert first.usage.by_model["writer"].requests == asked
    assert any("q0 " in request.messages[0].text for request in writer.requests)
    second = await agent.run("two", history=first.messages)
    assert len(writer.requests) == asked
    assert model.requests[1].messages[0].text.endswith(f"gist {asked - 1}")
    await agent.run("three", history=[*second.messages, *chat(200)])
    read = "".join(request.messages[0].text for request in writer.requests[asked:])
    assert f"gist {asked - 1}\n" in read
    assert all(f"q{n} " in read for n in range(190))
    assert max(map(size, writer.requests)) <= 3000


async def test_summary_stays_with_its_conversation():
    """A history that differs in one early message gets a summary of its own."""
    writer = ScriptedModel(lambda r: "secret" if "secret" in r.messages[0].text else "plain")
    model, shared = ScriptedModel("ok", "ok"), chat(20)
    agent = Agent(model, hooks=[compact(3000, writer)])
    first = await agent.run("go", history=[UserMessage("secret"), *shared])
    await agent.run("go", history=[UserMessage("public"), *first.messages[1:-2]])
    assert [r.messages[0].text.split()[-1] for r in model.requests] == ["secret", "plain"]


async def test_summarised_messages_are_forgotten():
    """The hook keeps no message once the caller drops them."""
    hook = compact(3000)
    agent = Agent(ScriptedModel("ok", record=False), hooks=[hook])
    result = await agent.run("go", history=chat(20))
    oldest = weakref.ref(result.messages[0])
    del result
    await trio.lowlevel.checkpoint()
    gc.collect()
    assert oldest() is None


@pytest.mark.parametrize("pauses", [False, True])
async def test_summaries_cost_the_same_however_the_history_travels(pauses, tmp_path):
    """Kept in memory, dumped or stored, a conversation makes the same requests of both models."""

    async def converse(take_turn):
        writer = ScriptedModel(lambda request: f"gist {len(request.messages[0].text)}")
        call = Call("read", {"length": 100}, id="c")
        model = ScriptedModel(lambda r: call if isinstance(r.messages[-1], UserMessage) else "ok")
        tools = [tool(read, needs_approval=pauses)]
        agent, history = Agent(model, tools=tools, hooks=[compact(2000, writer)]), ()
        for number in range(20):
            result = await take_turn(agent, f"{number:0100}", history, None)
            if pauses:
                answers = {result.pending[0].id: Approve()}
                result = await take_turn(agent, None, result.messages, answers)
            history = result.messages
        pieces = sorted(writer.requests, key=lambda r: r.messages[0].text)  # they run side by side
        return [[m.text for m in r.messages] for r in pieces + model.requests]

    async def kept(agent, prompt, history, answers):
        return await agent.run(prompt, history=history, answers=answers)

    async def dumped(agent, prompt, history, answers):
        return await kept(agent, prompt, load_messages(dump_messages(history)), answers)

    async def stored(agent, prompt, _, answers):
        handle = await scheduler.start_turn(agent, prompt, conversation_id="c", answers=answers)
        return await handle.wait()

    expected = await converse(kept)
    assert 40 < len(expected) < 55
    assert await converse(dumped) == expected
    async with open_store(tmp_path / "s.db") as store, open_scheduler(store=store) as scheduler:
        assert await converse(stored) == expected


@pytest.mark.parametrize(("kept", "written"), [(0, "abacab"), (2, "abcb"), (3, "abc")])
async def test_only_the_most_recently_used_summaries_are_kept(kept, written):
    """Conversations that differ only in an image each have their own, up to max_summaries."""
    writer, wrote = ScriptedModel(lambda _: "gist"), ""
    agent = Agent(ScriptedModel(lambda _: "ok"), hooks=[compact(3000, writer, max_summaries=kept)])
    for name in "abacab":
        history = [UserMessage(ImagePart(name.encode(), "image/png")), *chat(20)]
        writer.requests.clear()
        await agent.run("go", history=history)
        wrote += name * bool(writer.requests)
    assert wrote == written


@pytest.mark.parametrize("failure", [ModelError("Down.", kind="server"), RuntimeError(), " "])
async def test_failed_summary_falls_back_to_trimming(failure, caplog):
    """The turn completes, and the summariser is not tried at every step."""
    writer, model = ScriptedModel(lambda _: failure), reader([[200]] * 40)
    result = await Agent(model, tools=[read], hooks=[compact(5000, writer)]).run("go")
    assert result.output == "done"
    assert max(map(size, model.requests)) <= 5000
    assert 1 <= len(writer.requests) <= 3
    assert "could not be summarised" in caplog.text


async def test_stop_while_summarising(autojump_clock):
    """The summariser is cancelled, and the model is never asked."""
    model, hook = ScriptedModel(), compact(3000, ScriptedModel(lambda _: Wait(100)))
    async with Agent(model, hooks=[hook]).open_turn("go", history=chat(20)) as turn:
        await trio.sleep(1)
        turn.stop()
        await turn.wait()
    assert (turn.result.status, model.requests, trio.current_time()) == ("stopped", [], 1)
