"""A cassette replays a turn whose notices come at other moments than they did."""

import itertools

import pytest
import trio

from agentloop import Agent, Approve, ModelError, Steered, open_scheduler, tool
from agentloop.models import Retry
from agentloop.store import open_store
from agentloop.testing import Call, Cassette, CassetteError, ScriptedModel, Wait
from tests.testing.test_cassette import watch


def thinker(request):
    """Starts two jobs, looks twice, and waits. Each reply takes two seconds."""
    notices = (x for x in request.messages if getattr(x, "source", None) == "notice")
    heard = sorted(x.content[-1].text for x in notices)
    if request.step == 1:
        return [Wait(2), Call("job", {"name": "a"}), Call("job", {"name": "b"})]
    if request.step <= 3:
        return [Wait(2), Call("look")]
    return [Wait(2), f"Heard {heard}."]


def tools(a, b, ending="done"):
    @tool(background_after=0)
    async def job(name: str) -> str:
        await trio.sleep({"a": a, "b": b}[name])
        return f"{name} {ending}"

    async def look() -> None:
        await trio.sleep(0.2)

    return [job, look]


@pytest.mark.parametrize("seconds", [(0.1, 0.3), (1, 3), (3, 1), (1, 20), (5, 5.5), (20, 30)])
async def test_notices_that_come_later_in_a_replay(tmp_path, autojump_clock, seconds):
    """As they do, since the model takes no time. Each is in the history and the events once."""
    path = tmp_path / "c.json"
    recorded = await watch(Cassette(path, ScriptedModel(thinker)), tools=tools(*seconds))
    events, messages, *_, failure = await watch(Cassette(path), tools=tools(*seconds))
    assert failure is None
    assert messages[-1] == recorded[1][-1]
    assert messages[-1]["content"][0]["text"] == "Heard ['a done', 'b done']."
    assert sum(isinstance(event, Steered) for event in events) == 2
    assert messages == recorded[1]


async def test_any_timing_gives_the_recorded_answer(tmp_path, autojump_clock):
    """Sooner, later or in another order."""
    timings = list(itertools.product([0.1, 3, 5], [0.3, 4.5]))
    for number, first in enumerate([*timings, (20, 30)]):
        path = tmp_path / f"{number}.json"
        await Agent(Cassette(path, ScriptedModel(thinker)), tools=tools(*first)).run("Go.")
        for second in timings:
            result = await Agent(Cassette(path), tools=tools(*second)).run("Go.")
            assert result.text == "Heard ['a done', 'b done']."


@pytest.mark.parametrize("seconds", [(0.1, 0.1), (1, 3), (20, 30)])
async def test_another_outcome_is_a_mismatch(tmp_path, autojump_clock, seconds):
    """Whenever it comes."""
    path = tmp_path / "c.json"
    await Agent(Cassette(path, ScriptedModel(thinker)), tools=tools(1, 3)).run("Go.")
    with pytest.raises(CassetteError):
        await Agent(Cassette(path), tools=tools(*seconds, "failed")).run("Go.")


async def test_read_only_and_asked_calls_replay_as_they_ran(tmp_path, autojump_clock):
    """And as they do with no cassette."""

    async def read() -> str:
        return "Read."

    async def ask(ctx, pending):
        return Approve()

    both = [tool(read, read_only=True), tool(read, name="pay", needs_approval=True)]
    script, path = ([Call("read"), Call("pay"), Wait(1)], "Done."), tmp_path / "c.json"
    plain = await watch(ScriptedModel(*script), tools=both, ask=ask)
    assert await watch(Cassette(path, ScriptedModel(*script)), tools=both, ask=ask) == plain
    assert await watch(Cassette(path), tools=both, ask=ask) == plain


async def test_a_notice_that_was_waited_for_is_stored_once_despite_a_retry(tmp_path):
    """The second attempt's request does not have it."""

    @tool(background_after=0)
    async def job() -> None:
        await trio.sleep(0.1)

    async def look() -> None:
        pass

    script = Call("job"), [Wait(0.3), Call("look")], ModelError("Busy.", kind="server"), "Done."
    model = ScriptedModel(*script, retry=Retry(attempts=2, initial_delay=0.001))
    path, histories = tmp_path / "c.json", []
    url = f"sqlite:///{tmp_path}/s.db"
    async with open_store(url) as store, open_scheduler(store=store) as scheduler:
        for name in ("recorded", "replayed"):
            agent = Agent(Cassette(path, model), tools=[job, look])
            await (await scheduler.start_turn(agent, "Go.", conversation_id=name)).wait()
            histories.append([x.message.text for x in await store.read_messages(name)])
    assert histories[0] == histories[1]
    assert histories[1][-1] == "Done."
