"""Background calls, notices, `ask=` and early starts in a store, and through its crashes."""

import subprocess
import sys

import pytest
import trio

from agentloop import (
    ConfigError,
    HistoryError,
    Limits,
    StepFinished,
    ToolBackgrounded,
    ToolFinished,
    UserMessage,
)
from agentloop.testing import check_history
from tests.store import backgrounds
from tests.store.backgrounds import approvals, check_ending, make_agent, outcomes
from tests.store.conformance import followed, run, serving, stored
from tests.store.test_agent_recovery import crashing_at_each_commit
from tests.store.test_recovery import SQLiteFiles
from tests.support import of_type, read_until


@pytest.fixture
def url(tmp_path):
    return tmp_path / "chat.db"


@pytest.fixture
def database():
    return SQLiteFiles()


async def go_on(scheduler, agent, result, prompt=None):
    """Approve all that the turn has paused for, until there is an answer."""
    while True:
        assert await stored(scheduler.store, "c") == result.messages
        if result.status != "paused":
            return result
        result = await run(scheduler, agent, prompt, conversation_id="c", answers=approvals(result))


async def crashes_of(url, database, agent, ran, prompt=None):
    with crashing_at_each_commit(url, database, ran.copy) as crashes:
        async with serving(url) as scheduler:
            first = await run(scheduler, agent, conversation_id="c")
            result = await go_on(scheduler, agent, first, prompt)
    check_ending(result)
    assert set(dict(outcomes(result.messages)).values()) <= {"ok", "interrupted"}
    return crashes


@pytest.mark.parametrize(
    ("steps", "prompt"),
    [
        (["look serve build", "sign"], None),
        (["clerk"], None),
        (["clerk build pay"], None),
        (["clerk build", "pay"], "And hurry."),
    ],
)
async def test_background_work_resumes_from_every_commit(url, database, steps, prompt):
    ran, resumed = [], 0
    agent = make_agent(ran.append, *steps)
    for copy, ran_before in await crashes_of(url, database, agent, ran, prompt):
        ran[:] = ran_before
        async with serving(copy) as scheduler:
            for record in await scheduler.store.interrupted_turns():
                resumed += 1
                before = await stored(scheduler.store, "c")
                result = await (await scheduler.resume_turn(agent, record.id)).wait()
                events = await followed(scheduler.store, record.id)
                ended = [x.call_id for x in of_type(events, ToolFinished)]
                left = {x.call_id for x in of_type(events, ToolBackgrounded)}
                assert len(ended) == len(set(ended))
                assert left <= {*ended, *(call.id for call in result.pending)}

                check_ending(result := await go_on(scheduler, agent, result))
                assert set(outcomes(before)) <= set(outcomes(result.messages))
                assert all(ran.count(name) == 1 for name in ran if name != "look")
    assert resumed >= 4


@pytest.mark.parametrize("how", ["stop", "new turn"])
async def test_a_turn_ended_without_an_owner_leaves_nothing_to_go_on(url, database, how):
    """Not even a sub-agent whose call was approved, and had yet to run."""
    ran, checked = [], 0
    agent = make_agent(ran.append, "clerk build pay")
    for copy, _ in await crashes_of(url, database, agent, ran):
        async with serving(copy) as scheduler:
            for record in await scheduler.store.interrupted_turns():
                if len(await stored(scheduler.store, "c")) == 1:
                    continue
                checked += 1
                ran.clear()
                if how == "stop":
                    await scheduler.store.request_stop(record.id)
                    check_history(await stored(scheduler.store, "c"))
                try:
                    result = await run(scheduler, agent, None, conversation_id="c")
                except ConfigError:  # the answer was stored already
                    result = await run(scheduler, agent, "Well?", conversation_id="c")
                check_ending(result)
                assert (await stored(scheduler.store, "c"), ran) == (result.messages, [])
    assert checked >= 4


async def test_a_new_prompt_follows_the_notices_that_a_pause_kept(url):
    """So no stored message changes its place or its turn. Pruning takes none of them."""
    agent = make_agent(lambda name: None, "build pay")
    async with serving(url) as scheduler:
        store = scheduler.store
        paused = await run(scheduler, agent, conversation_id="c")
        assert outcomes(paused.messages[-1:]) == [("build", "ok")]
        before = await store.read_messages("c")
        assert await store.prune(older_than=0) == 1
        with pytest.raises(HistoryError):
            await run(scheduler, agent, conversation_id="c", keep=len(before) - 1)
        check_ending(result := await run(scheduler, agent, "Do not pay.", conversation_id="c"))
        after = await store.read_messages("c")
        assert tuple(row.message for row in after) == result.messages
        assert before[-1] in after
        assert (after[-2].message.text, after[-2].turn_id) == ("Do not pay.", result.turn_id)
        assert [x.title for x in await store.list_conversations()] == ["go"]


async def test_no_cut_brings_back_a_sub_agent_that_has_gone_on(url):
    ran = []
    agent = make_agent(ran.append, "clerk")
    async with serving(url) as scheduler:
        result = await go_on(scheduler, agent, await run(scheduler, agent, conversation_id="c"))
        marks = [i for i, x in enumerate(result.messages) if getattr(x, "subagent_history", None)]
        result = await run(scheduler, agent, None, conversation_id="c", keep=marks[-1] + 1)
        assert await stored(scheduler.store, "c") == result.messages
    check_ending(result)
    assert (ran, outcomes(result.messages)) == (["refund"], [("clerk", "interrupted")])
    assert not any(getattr(x, "subagent_history", None) for x in result.messages)


async def test_notices_and_steers_by_id_are_stored_and_outlast_a_crash(url, database):
    agent = make_agent(lambda name: None, "hang")
    async with serving(url) as scheduler:
        handle = await scheduler.start_turn(agent, "go", turn_id="t", conversation_id="c")
        async with scheduler.follow("t") as events:
            await read_until(events, ToolBackgrounded)
            assert [handle.notify("a"), scheduler.notify("t", "b"), scheduler.steer("t", "c")] == [
                True
            ] * 3
            assert not scheduler.notify("another", "d")
            while "c" not in [x.text for x in await stored(scheduler.store, "c")]:
                await read_until(events, StepFinished)
        copy = database.crash(url)
    async with serving(copy) as scheduler:
        check_ending(result := await (await scheduler.resume_turn(agent, "t")).wait())
    said = [(x.text, x.source) for x in result.messages if isinstance(x, UserMessage)]
    assert said[1:-1] == [("a", "notice"), ("b", "notice"), ("c", "steer")]


async def test_a_turn_killed_while_it_waits_tells_the_model_and_repeats_nothing(url):
    command = [sys.executable, "-m", backgrounds.__name__, str(url)]
    process = await trio.lowlevel.open_process(command, stdout=subprocess.PIPE)
    ran = []
    try:
        assert await process.stdout.receive_some()
        async with serving(url) as scheduler, scheduler.follow("t") as events:
            await read_until(events, StepFinished)
            await read_until(events, StepFinished)
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdout.aclose()
    async with serving(url) as scheduler:
        assert (await stored(scheduler.store, "c"))[-1].text == "Waiting."
        while not await scheduler.store.interrupted_turns():  # noqa: ASYNC110
            await trio.sleep(0.05)
        handle = await scheduler.resume_turn(make_agent(ran.append, "serve hang"), "t")
        check_ending(result := await handle.wait())
        assert await stored(scheduler.store, "c") == result.messages
    assert outcomes(result.messages) == [("serve", "interrupted"), ("hang", "interrupted")]
    assert not ran


async def test_a_daemon_lost_after_the_answer_does_not_cost_the_answer(url, database):
    """The turn would have cancelled it anyway, and has no step left to ask again."""
    ran, answered = [], 0

    async def once_stored(ctx, answer):
        """Or the answer and the turn's end could share a commit, with no crash between them."""
        while (await stored(scheduler.store, "c"))[-1].text != "Done.":  # noqa: ASYNC110
            await trio.sleep(0.01)

    agent = make_agent(ran.append, "serve").replace(limits=Limits(max_steps=2))
    with crashing_at_each_commit(url, database, ran.copy) as crashes, trio.fail_after(60):
        async with serving(url) as scheduler:
            held = agent.replace(validate=once_stored)
            check_ending(await run(scheduler, held, conversation_id="c"))
    for copy, _ in crashes:
        async with serving(copy) as scheduler:
            for record in await scheduler.store.interrupted_turns():
                answered += (await stored(scheduler.store, "c"))[-1].text == "Done."
                check_ending(await (await scheduler.resume_turn(agent, record.id)).wait())
                result = await run(scheduler, agent, "Well?", conversation_id="c")
                assert not backgrounds.untold(result.messages)
    assert answered
