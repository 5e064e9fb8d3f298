"""What a long conversation keeps: summaries, pins and the newest work."""

import gc
import itertools
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import trio

from agentloop import (
    Agent,
    AssistantMessage,
    Compacted,
    Limits,
    ToolContext,
    UserMessage,
    dump_messages,
    load_messages,
)
from agentloop.hooks import CompactHistory, Guard, ShortenResults, TrimHistory
from agentloop.testing import Call, Finish, ScriptedModel, Wait, check_history

BUDGET = 6000
LONG = Limits(max_steps=200)


def shown(request):
    return "\n".join(message.text for message in request.messages)


def facts(request):
    return sorted(set(re.findall(r"F\d{3}", shown(request))))


def faithful():
    return ScriptedModel(lambda request: [Wait(1), " ".join(["gist", *facts(request)])])


def compact(writer=None):
    return CompactHistory(writer or faithful(), max_tokens=BUDGET, count_tokens=len)


def trim():
    return TrimHistory(max_tokens=BUDGET, count_tokens=len)


def chat(turns):
    pairs = [
        (UserMessage(f"F{n:03} " + "word " * 90), AssistantMessage("ok")) for n in range(turns)
    ]
    return [message for pair in pairs for message in pair]


async def work(ctx: ToolContext, text: str = "", key: str = "", size: int = 400) -> str:
    if key:
        ctx.pin(key)
    return text.ljust(size, ".")


both = pytest.mark.parametrize("make", [trim, compact])


async def test_summary_outlasts_a_dump_and_a_guard_and_is_no_field_of_a_request(autojump_clock):
    guard = Guard(reply=lambda ctx, reply: AssistantMessage("mended"))
    first = await Agent(ScriptedModel("ok"), hooks=[guard, compact()]).run("go", history=chat(30))
    writer, model = faithful(), ScriptedModel("ok", "ok")
    history = load_messages(dump_messages(first.messages))
    await Agent(model, hooks=[compact(writer)]).run("more", history=history)
    assert (len(facts(model.requests[0])), writer.requests) == (30, [])
    await Agent(model).run("more", history=history)
    assert "gist" in str(dump_messages(history))
    assert "gist" not in str(dump_messages(model.requests[1].messages))


@pytest.mark.parametrize("is_one_message", [False, True])
async def test_all_is_read_side_by_side(is_one_message, autojump_clock):
    history, writer, model = chat(100), faithful(), ScriptedModel("ok")
    if is_one_message:
        history = [UserMessage(" ".join(each.text for each in history)), AssistantMessage("ok")]
    await Agent(model, hooks=[compact(writer)]).run("go", history=history)
    assert len(facts(model.requests[0])) == 100
    assert max(len(shown(each)) for each in writer.requests) <= BUDGET
    assert trio.current_time() <= 3 < len(writer.requests) / 2


async def test_cut_off_summary_is_neither_sent_nor_kept(caplog, autojump_clock):
    writer, model = ScriptedModel(lambda _: ["half", Finish("length")]), ScriptedModel("ok")
    result = await Agent(model, hooks=[compact(writer)]).run("go", history=chat(60))
    assert "half" not in shown(model.requests[0]) + str(dump_messages(result.messages))
    assert "cut off" in caplog.text


async def test_event_counts_the_marks_that_requests_leave_out(autojump_clock):
    mark = UserMessage("paused", source="notice", call_id="c")
    history, model = [*chat(2), mark, mark, mark, *chat(30)], ScriptedModel("ok")
    async with Agent(model, hooks=[compact()]).open_turn("go", history=history) as turn:
        [event] = [event async for event in turn if isinstance(event, Compacted)]
    rest = turn.result.messages[event.messages : -1]
    assert model.requests[0].messages[-len(rest) :] == rest
    assert len(model.requests[0].messages) <= len(rest) + 2


@both
async def test_old_steers_go_and_the_newest_result_stays(make, autojump_clock):
    async def migrate(number: int) -> str:
        turn.steer(f"steer {number} " + "word " * 90)
        return f"result {number} " + "log " * (BUDGET if number % 9 == 0 else 1)

    model = ScriptedModel(*[Call("migrate", {"number": n}) for n in range(30)], "done")
    async with Agent(model, tools=[migrate], hooks=[make()]).open_turn("the task") as turn:
        await turn.wait()
    for n, request in enumerate(model.requests[1:]):
        assert len(shown(request)) <= BUDGET
        assert all(x in shown(request) for x in ("the task", f"result {n} ", f"steer {n} "))


@both
async def test_pins(make, autojump_clock):
    """They lose their neighbours, yield to a newer one, and one that is too large harms none."""
    first = [Call("work", {"text": text, "key": key}) for text, key in [("A1", "a"), ("N", "")]]
    later = [("B", "b", 400), ("A2", "a", 400), ("HUGE", "h", 1600), ("C", "c", 800)]
    script = [first, *[Call("work")] * 20]
    for text, key, size in later:
        script += [Call("work", {"text": text, "key": key, "size": size}), *[Call("work")] * 20]
    model = ScriptedModel(*script, "done")
    await Agent(model, tools=[work], hooks=[make()], limits=LONG).run("go")
    kept = [re.findall(r"^(\w+)\.\.", shown(each), re.M) for each in model.requests[21::21]]
    assert kept == [["A1"], ["A1", "B"], ["B", "A2"], ["B", "A2"], ["A2", "C"]]
    for request in model.requests:
        check_history(request.messages)
        assert len(shown(request)) <= BUDGET


@both
async def test_cache_is_kept_behind_a_large_prompt(make, autojump_clock):
    model = ScriptedModel(*[Call("work", {"size": 50})] * 120, "done")
    await Agent(model, tools=[work], hooks=[make()], limits=LONG).run("word " * 650)
    pairs = itertools.pairwise(request.messages for request in model.requests)
    assert 1 <= sum(new[: len(old)] != old for old, new in pairs) <= 15


async def test_an_outer_hook_may_change_the_end_at_each_step(autojump_clock):
    class Clock:
        async def around_model(self, ctx, request, call_next):
            now = UserMessage(f"time {ctx.step}")
            return await call_next(request.replace(messages=[*request.messages, now]))

    model = ScriptedModel(*[Call("work")] * 40, "done")
    await Agent(model, tools=[work], hooks=[Clock(), trim()]).run("the task")
    for step, request in enumerate(model.requests, 1):
        assert len(shown(request)) <= BUDGET
        assert [request.messages[n].text for n in (0, -1)] == ["the task", f"time {step}"]


@both
async def test_each_message_is_measured_once(make):
    counted = []

    def count(text):
        counted.append(text)
        return len(text)

    hook = TrimHistory(max_tokens=BUDGET, count_tokens=count)
    if make is compact:
        writer = ScriptedModel(lambda _: "gist")
        hook = CompactHistory(writer, max_tokens=BUDGET, count_tokens=count)
    model = ScriptedModel(*[Call("work", {"text": str(n)}) for n in range(190)], "done")
    result = await Agent(model, tools=[work], hooks=[hook], limits=LONG).run("go")
    assert counted.count(result.messages[2].text) == 1
    assert [each.call_id for each in result.messages[2::2]] == [f"call_{n}" for n in range(1, 191)]


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGKILL")
def test_killed_conversation_sends_the_same_requests(tmp_path):
    program = Path(__file__).with_name("long_conversation.py")
    subprocess.run(
        [sys.executable, program, "compare", tmp_path, "compact", "40", "3000", "1"], check=True
    )


@pytest.mark.parametrize("kind", [TrimHistory, CompactHistory])
async def test_later_turns_measure_only_what_is_new_and_send_what_a_new_hook_would(kind):
    counted = []

    def count(text):
        counted.append(text)
        return len(text)

    def make(count):
        writer = [ScriptedModel(lambda x: " ".join(facts(x)))] * (kind is CompactHistory)
        return kind(*writer, max_tokens=BUDGET, count_tokens=count)

    async def run(hook, number, history):
        call = Call("work", {"text": f"T{number}", "key": "k" * (number % 7 == 0)}, id=f"c{number}")
        model = ScriptedModel(call, "ok")
        agent = Agent(model, tools=[work], hooks=[hook])
        result = await agent.run(f"ask {number % 3}", history=history)
        return result.messages, [shown(each) for each in model.requests]

    hook, history = make(count), chat(20)
    for number in range(40):
        if number == 20:
            history = history[:-24]
        if number == 30:
            history = [*history[:4], UserMessage("F999 edited"), *history[5:]]
        _, expected = await run(make(len), number, load_messages(dump_messages(history)))
        counted.clear()
        history, sent = await run(hook, number, history)
        assert sent == expected
        assert (history[10].text in counted) == (number in (0, 20, 30))
    old = weakref.ref(history[10])
    del history
    gc.collect()
    assert old() is None


@pytest.mark.parametrize("make", [trim, compact])
@pytest.mark.parametrize("turns", [1, 2, 4])
async def test_a_shared_opening_keeps_no_conversation_alive(make, turns):
    hook, opening = make(), [UserMessage("An example."), AssistantMessage("Its answer.")]
    history, tools = opening, [work, ShortenResults(max_tokens=50)]
    for _ in range(turns):
        model = ScriptedModel(Call("work", {"text": "private", "key": "k"}), "ok")
        history = (
            await Agent(model, tools=tools, hooks=[hook]).run("Go.", history=history)
        ).messages
    own = [weakref.ref(each) for each in history[2:]]
    del history, model
    gc.collect()
    assert [each() for each in own if each()] == []
