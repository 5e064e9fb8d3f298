"""Long results: shortened for the model, whole in the history, and there to be read."""

import gc
import itertools
import re
import weakref

import pytest
import trio

from agentloop import (
    Agent,
    ConfigError,
    FilePart,
    ImagePart,
    TextPart,
    ToolResultMessage,
    UserMessage,
    tool,
)
from agentloop.hooks import ShortenResults, TrimHistory
from agentloop.testing import Call, ScriptedModel

LOG = "".join(f"{n:03} {'a.*(B' if n % 7 == 0 else 'é猫🙂'}\n" for n in range(200))


async def logs() -> str:
    return LOG


def reading(take, **arguments):
    """A model that reads the call "log", from each offset that it is told, until there is none."""

    def reply(request):
        last = request.messages[-1]
        if len(request.messages) == 1:
            return Call("logs", id="log")
        take(last.text)
        if told := re.search(r"offset=(\d+)", last.text):
            offset = 0 if arguments and last.name == "logs" else int(told[1])
            return Call("read_result", {"call_id": "log", "offset": offset, **arguments})
        return "done"

    return ScriptedModel(reply)


@pytest.mark.parametrize("max_tokens", [70, 200])
async def test_the_pages_fit_and_add_up(max_tokens):
    texts = []
    model = reading(texts.append)
    result = await Agent(model, tools=[logs, ShortenResults(max_tokens)]).run("go")
    assert result.messages[2].text == LOG and texts[0].endswith(LOG[-20:])
    assert "".join(each.split("\n[")[0] for each in texts) == LOG
    assert max(len(each.encode()) for each in texts) <= 3 * max_tokens
    for before, after in itertools.pairwise(model.requests):  # as the prompt cache needs
        assert all(a is b for a, b in zip(before.messages, after.messages, strict=False))


async def test_a_pattern_is_plain_text_and_each_match_comes_once():
    texts = []
    await Agent(reading(texts.append, pattern=".*(b"), tools=[logs, ShortenResults(70)]).run("go")
    found = re.findall(r"\[offset (\d+)\] (.*)", "\n".join(texts[1:]))
    assert found == [(str(m.start()), m[0]) for m in re.finditer(r"\d+ a.*", LOG)]
    assert len(texts) > 2 and max(len(each.encode()) for each in texts) <= 210


async def test_a_background_outcome_is_shortened_and_read(autojump_clock):
    @tool(background_after=1)
    async def slow() -> str:
        await trio.sleep(5)
        return LOG

    read = Call("read_result", {"call_id": "bg", "offset": LOG.index("100 ")})
    model = ScriptedModel(Call("slow", id="bg"), "waiting", read, "done")
    await Agent(model, tools=[slow, ShortenResults(100)]).run("go")
    *_, notice, _, page = model.requests[-1].messages
    assert "not from the user" in notice.text and "has finished" in notice.text
    assert 'call_id="bg"' in notice.text and "100 " not in notice.text
    assert page.text.startswith("100 ")


async def test_a_text_file_is_shortened_and_an_image_kept():
    image = ImagePart(b"png", "image/png")

    async def fetch():
        return [image, FilePart(LOG.encode(), "text/plain", name="log.txt")]

    model = ScriptedModel(Call("fetch"), "done")
    await Agent(model, tools=[fetch, ShortenResults(100)]).run("go")
    text, kept = model.requests[-1].messages[-1].content
    assert "log.txt" in text.text and len(text.text) < 300 and kept == image


async def test_it_acts_before_a_history_hook_and_follows_an_outer_one():
    class Reminding:
        async def around_model(self, ctx, request, call_next):
            messages = [*request.messages, UserMessage(f"Step {ctx.step}")]
            return await call_next(request.replace(messages=messages))

    model = ScriptedModel(*[Call("logs")] * 3, "done")
    hooks = [Reminding(), TrimHistory(max_tokens=900)]
    await Agent(model, tools=[logs, ShortenResults(100)], hooks=hooks).run("go")
    assert [len(each.messages) for each in model.requests] == [2, 4, 6, 8]
    assert [m.text for m in model.requests[-1].messages if "Step" in m.text] == ["Step 4"]


async def test_mistakes():
    wrong = [{"call_id": "no"}, *({"call_id": "log", "offset": n} for n in (-1, len(LOG) + 1))]
    model = ScriptedModel(Call("logs", id="log"), [Call("read_result", x) for x in wrong], "done")
    result = await Agent(model, tools=[logs, ShortenResults()]).run("go")
    statuses = [m.status for m in result.messages if isinstance(m, ToolResultMessage)]
    assert statuses == ["ok", "error", "error", "error"]
    with pytest.raises(ConfigError, match="max_tokens"):
        ShortenResults(0)
    with pytest.raises(ConfigError, match="tools="):
        await Agent(ScriptedModel("done"), hooks=[ShortenResults()]).run("go")


async def test_later_turns_reuse_shortened_results_and_keep_no_history_alive():
    sent = []

    def reply(request):
        sent[:] = request.messages
        return Call("logs", id="log") if len(sent) == 1 else "done"

    agent = Agent(ScriptedModel(reply, record=False), tools=[logs, ShortenResults(50)])
    history = (await agent.run("one")).messages
    for prompt in "two", "again":
        history = (await agent.run(prompt, history=history)).messages
    short = sent[2]
    history = (await agent.run("three", history=history)).messages
    assert sent[2] is short
    assert "left out" in short.text

    edited = ToolResultMessage(call_id="log", name="logs", content=(TextPart("edited"),))
    await agent.run("four", history=[*history[:2], edited, *history[3:]])
    assert sent[2].text == "edited"

    kept = weakref.ref(history[1])
    del history, sent[:]
    await trio.lowlevel.checkpoint()
    gc.collect()
    assert kept() is None
