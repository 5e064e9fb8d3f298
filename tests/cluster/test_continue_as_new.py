"""Workflows that outgrow their history, on a server that says so after a few events."""

import pytest
import trio
from temporalio.client import WorkflowExecutionStatus

from agentloop import Approve, ConversationBusyError, ToolContext, TurnFinished, tool
from agentloop.testing import Call, check_history
from tests.cluster.in_process import Gate, Rig, scripted, until
from tests.cluster.servers import run_temporal
from tests.support import of_type, statuses


@pytest.fixture(scope="module")
def temporal(outside_environment):
    setting = "limit.historyCount.suggestContinueAsNew=4"  # so every hand-over is one too many
    with run_temporal(outside_environment, setting) as address:
        yield address


@pytest.fixture
async def rig(temporal, url):
    with trio.fail_after(120):
        yield Rig(temporal, url)


async def count_runs(rig, turn_id):
    """How many runs the turn's workflow took, by following each back to the one before."""

    async def count(handle):
        runs, history = 1, await handle.fetch_history()
        while earlier := started(history).continued_execution_run_id:
            run = handle._client.get_workflow_handle(handle.id, run_id=earlier)
            assert (await run.describe()).status == WorkflowExecutionStatus.CONTINUED_AS_NEW
            runs, history = runs + 1, await run.fetch_history()
        return runs

    await rig.history(turn_id)
    return await rig.workflow(turn_id, count)


def started(history):
    return history.events[0].workflow_execution_started_event_attributes


async def is_later_run(handle):
    return bool(started(await handle.fetch_history()).continued_execution_run_id)


async def test_a_turn_its_approvals_and_its_follower_carry_on_in_each_new_run(rig, nursery):
    """An approved call is handed over three times, and the turn then pauses for another."""
    keys, events, is_followed = [], [], trio.Event()

    @tool(needs_approval=True, idempotent=True)
    async def pay(ctx: ToolContext):
        keys.append(ctx.idempotency_key)
        if len(keys) <= 3:
            await trio.sleep_forever()
        return "paid"

    async def follow(turn_id):
        async with client.follow(turn_id) as following:
            events.extend([event async for event in following])
        is_followed.set()

    async def approve(call_id):
        answers = {call_id: Approve()}
        return await client.start_turn(agent, None, answers=answers, conversation_id="c")

    agent = scripted(Call("pay", id="a"), Call("pay", id="b"), "done", tools=[pay])
    async with rig.client() as client:
        async with rig.worker(agent):
            await (await client.start_turn(agent, "go", conversation_id="c")).wait()
        handle = await approve("a")
        nursery.start_soon(follow, handle.id)
        for count in (1, 2, 3):
            async with rig.worker(agent):
                await until(lambda count=count: len(keys) == count)
            assert (await client.store.get_turn(handle.id)).status == "queued"
            with pytest.raises(ConversationBusyError):
                await client.start_turn(agent, "me too", conversation_id="c")
        waiting = await client.start_turn(agent, "another conversation")
        async with rig.worker(agent):
            paused = await handle.wait()
            await is_followed.wait()
            assert await count_runs(rig, handle.id) >= 4
            assert (await waiting.wait()).status == "paused"
            result = await (await approve("b")).wait()
    assert [call.id for call in paused.pending] == ["b"]
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert (of_type(events, TurnFinished), events[-1].status) == (events[-1:], "paused")
    assert (len(keys), len(set(keys[:4]))) == (5, 1)
    assert (result.messages[0].text, statuses(result), result.text) == ("go", ["ok", "ok"], "done")
    check_history(result.messages)


async def test_cancelling_the_workflow_reaches_a_later_run(rig):
    """The operator needs only the workflow's id."""
    gate = Gate(idempotent=True)
    async with rig.client() as client:
        handle = await client.start_turn(gate.agent, "go")
        async with rig.worker(gate.agent):
            await gate.entered.wait()
        async with rig.worker(gate.agent):
            await until(lambda: len(gate.keys) == 2)
            await rig.workflow(handle.id, lambda workflow: workflow.cancel())
            assert (await handle.wait()).stop_reason == "cancelled"
            assert await count_runs(rig, handle.id) >= 2
    assert gate.exits == ["handover", "cancelled"]


async def test_a_cancellation_outlasts_the_run_that_it_was_sent_to(rig):
    """A new run knows nothing of it, so the stop must be in the store."""
    gate = Gate(interruptible=False, timeout=60)
    async with rig.client() as client, rig.worker(gate.agent):
        handle = await client.start_turn(gate.agent, "go")
        await gate.entered.wait()
        await rig.workflow(handle.id, lambda workflow: workflow.cancel())
        while not await rig.workflow(handle.id, is_later_run):  # noqa: ASYNC110
            await trio.sleep(0.2)
        gate.opened.set()
        assert (await handle.wait()).stop_reason == "cancelled"
    assert gate.exits == ["cancelled"]


async def test_a_later_run_keeps_the_limit_on_attempts(rig):
    """It is the client's, which only the first run was told."""
    gate, attempts = Gate(), []

    def fail(metadata):
        attempts.append(metadata)
        raise OSError

    async with rig.client(max_attempts=3) as client:
        handle = await client.start_turn(gate.agent, "go")
        async with rig.worker(gate.agent):
            await gate.entered.wait()
        async with rig.worker(gate.agent, deps=fail):
            assert (await handle.wait()).error.code == "worker_failed"
            assert await count_runs(rig, handle.id) >= 2
    assert 2 <= len(attempts) <= 3  # Temporal may have lost one to a worker that was leaving
