"""The history hooks treat a notice as a tool's result, and not as the user's word."""

import pytest
import trio

from agentloop import Agent, tool
from agentloop.hooks import CompactHistory, TrimHistory
from agentloop.testing import Call, ScriptedModel


@tool(background_after=1)
async def build(name: str) -> str:
    await trio.sleep(10)
    return f"{name} begins\n" + "log line\n" * 10_000 + f"{name} ends"


@pytest.mark.parametrize("compacts", [False, True])
async def test_new_notices_are_shortened_and_old_ones_go(compacts, autojump_clock):
    writer = ScriptedModel(*["It was built."] * 20)
    hook = CompactHistory(writer, max_tokens=2000) if compacts else TrimHistory(max_tokens=2000)
    steps = [step for name in "abc" for step in (Call("build", {"name": name}), "Waiting.")]
    model = ScriptedModel(*steps, "done")
    result = await Agent(model, tools=[build], hooks=[hook]).run("Build thrice.")

    assert sum(each.text.count("log line") for each in result.messages) == 30_000
    for request in model.requests:
        assert sum(len(each.text) for each in request.messages) <= 3 * 2000
        assert "Build thrice." in [each.text for each in request.messages]
    for name, request in zip("abc", model.requests[2::2], strict=True):
        assert f"{name} begins" in request.messages[-1].text
        assert f"{name} ends" in request.messages[-1].text
    assert not any("a ends" in each.text for each in model.requests[-1].messages)
    read = "".join(request.messages[0].text for request in writer.requests)
    assert ("[notice]" in read) == compacts


async def test_notices_that_come_together_are_all_sent_and_stay_marked(autojump_clock):
    """However little room there is, each still says what it is and which call it is about."""
    calls = [Call("build", {"name": name}, id=name) for name in "ab"]
    model = ScriptedModel([*calls, Call("pause")], "done")

    async def pause() -> str:
        await trio.sleep(20)
        return "rested"

    await Agent(model, tools=[build, pause], hooks=[TrimHistory(max_tokens=400)]).run("Go.")
    *_, rested, first, second = model.requests[-1].messages
    assert (rested.text, {first.call_id, second.call_id}) == ("rested", {"a", "b"})
    for each in first, second:
        assert len(each.text) < 600
        assert "not from the user" in each.text
        assert f"call {each.call_id} to build has finished" in each.text
