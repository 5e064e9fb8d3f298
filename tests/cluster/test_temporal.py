"""Temporal's client and worker, with a real server and everything else in this process."""

import contextlib
import dataclasses
import gc
import logging
import math
import threading
import weakref
from pathlib import Path

import pytest
import trio
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from agentloop import (
    Agent,
    AgentloopError,
    Approve,
    ConfigError,
    ConversationBusyError,
    ModelError,
    Provide,
    Retrying,
    SchedulerClosedError,
    StoreError,
    TextDelta,
    ToolContext,
    TurnFinished,
    client_tool,
    open_asyncio,
    tool,
)
from agentloop.store import _sqlite
from agentloop.temporal import _client, _connecting, _jobs, _worker
from agentloop.temporal._workflow import TurnWorkflow
from agentloop.testing import Call, ScriptedModel, Wait, check_history
from tests.cluster.in_process import Gate, Proxy, Rig, scripted, until
from tests.store.conformance import ECHO, WIDEST_ID, followed, serving
from tests.support import live_tasks, of_type, read_until, statuses

HISTORIES = Path(__file__).with_name("workflow_histories")


@pytest.fixture
async def deadline():
    # Room for Temporal's 10 s timeouts on a busy machine, but not for a callback's 60 s.
    with trio.fail_after(50):
        yield


@pytest.fixture
def rig(temporal, tmp_path, deadline):
    return Rig(temporal, tmp_path / "chat.db")


@pytest.fixture
async def proxy(temporal, nursery):
    return await nursery.start(Proxy(temporal).serve)


async def finish(client, agent, prompt="go", **options):
    return await (await client.start_turn(agent, prompt, **options)).wait()


async def whole_events(client, turn_id):
    events = await followed(client.store, turn_id)
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert of_type(events, TurnFinished) == events[-1:]
    return events


# Results


@dataclasses.dataclass
class Count:
    n: int


async def pay(amount: int):
    return f"paid {amount}"


async def look():
    return "seen"


PAUSING = scripted(
    [Call("pay", {"amount": 1}, id="p"), Call("look", id="l"), Call("ask", id="a")],
    "done",
    tools=[tool(pay, needs_approval=True), look, client_tool("ask")],
)
BOTH = {"p": Approve(), "a": Provide("yes")}
CONVERSATIONS = {
    "typed": (scripted("no", '{"n": 3}', output=Count), [("go", None)]),
    "failing": (scripted(["so far", ModelError("no", kind="bad_request")]), [("go", None)] * 2),
    "answered": (PAUSING, [("go", None), (None, BOTH), ("more", None)]),
    "one by one": (PAUSING, [("go", None), (None, {"a": Provide(1)}), (None, {"p": Approve()})]),
    "edited": (PAUSING, [("go", None), (None, BOTH | {"p": Approve(arguments={"amount": 2})})]),
    "with a prompt": (PAUSING, [("go", None), ("and", {"p": Approve()})]),
    "ignored": (PAUSING, [("go", None), ("never mind", None)]),
}


def essence(result):
    def describe(message):
        calls = [(c.id, c.arguments, c.approval) for c in getattr(message, "calls", ())]
        return type(message), calls or message.content, getattr(message, "status", None)

    return (
        (result.status, result.text, result.finish_reason, result.stop_reason, result.pending),
        (result.usage, result.error and (result.error.code, result.error.message)),
        result.output if result.status == "completed" else None,
        [describe(message) for message in result.messages],
    )


@pytest.mark.parametrize("name", CONVERSATIONS)
async def test_results_are_a_local_schedulers_however_late_they_are_read(rig, name):
    """Two clients take turns in a seeded conversation; later turns and pruning change nothing."""
    agent, turns = CONVERSATIONS[name]
    seed = (await ECHO.run("earlier")).messages[:1]

    async def converse(*starters):
        handles, results = [], []
        for number, (prompt, answers) in enumerate(turns):
            handle = await starters[number % len(starters)].start_turn(
                agent, prompt, answers=answers, conversation_id="c", history=() if number else seed
            )
            handles.append(handle)
            results.append(essence(await handle.wait()))
        return handles, results

    async with serving(rig.url.with_name("local.db")) as scheduler:
        _, expected = await converse(scheduler)
    own_tools = [each for each in agent.tools if not each.runs_on_client]
    async with rig.client() as a, rig.client() as b, rig.worker(agent.replace(tools=own_tools)):
        handles, results = await converse(a, b)
        assert results == expected
        assert await a.store.prune(older_than=0) == len(turns)
        assert [essence(await handle.wait()) for handle in handles] == expected


# Callbacks


async def test_callbacks_get_the_metadata_and_are_tried_again(rig):
    """One failure costs an attempt, not the turn."""
    seen = []

    async def whose(ctx: ToolContext[str]):
        return ctx.deps

    async def deps(metadata):
        seen.append(metadata)
        if len(seen) == 1:
            raise OSError
        return metadata["tenant"]

    agent = scripted(Call("whose"), "done", tools=[whose], deps_type=str)
    async with rig.client() as client, rig.worker(lambda _: agent, deps=deps):
        result = await finish(client, agent, metadata={"tenant": "t1"})
    assert (result.messages[2].content[0].text, seen) == ("t1", [{"tenant": "t1"}] * 2)


@pytest.mark.parametrize(
    ("error", "code", "attempts"),
    [
        (ConfigError("SECRET", next_action="SECRET"), ConfigError.code, 1),
        (OSError("SECRET"), "worker_failed", 2),
        (SchedulerClosedError("SECRET", next_action="SECRET"), "worker_failed", 2),
    ],
)
async def test_a_failing_callback_fails_the_turn_and_tells_temporal_no_text(
    rig, error, code, attempts
):
    """Neither the prompt, the metadata nor the exception's text is in the workflow's history."""
    seen = []

    def deps(metadata):
        seen.append(metadata)
        raise error

    async with rig.client(max_attempts=2) as client, rig.worker(ECHO, deps=deps):
        result = await finish(client, ECHO, "SECRET", metadata={"SECRET": "SECRET"})
        history = await rig.history(result.turn_id)
    assert (result.status, result.error.code, len(seen)) == ("failed", code, attempts)
    sent = b"".join(event.SerializeToString() for event in history.events)
    assert result.turn_id.encode() in sent
    assert b"SECRET" not in sent


@pytest.mark.parametrize("way_out", ["stop", "shutdown", "timeout"])
async def test_a_callback_that_hangs_holds_nothing_up(rig, monkeypatch, way_out):
    """It is cancelled by a stop, by a hand-over, and at last by a timeout."""
    entered = trio.Event()
    if way_out == "timeout":
        monkeypatch.setattr(_jobs, "_CALLBACK_SECONDS", 0.2)

    async def deps(metadata):
        if metadata:
            entered.set()
            await trio.sleep_forever()

    async with (
        rig.client(max_attempts=1) as client,
        rig.worker(ECHO, deps=deps, max_turns=1) as worker,
    ):
        handle = await client.start_turn(ECHO, "go", metadata={"hang": True})
        await entered.wait()
        if way_out == "stop":
            handle.stop()
            assert (await finish(client, ECHO)).status == "completed"
        elif way_out == "timeout":
            assert "callback_timeout" in (await handle.wait()).error.message
        else:
            await worker.shutdown()
            async with rig.worker(ECHO):
                assert (await handle.wait()).status == "completed"


# Stopping


async def test_a_queued_turn_holds_its_conversation_until_it_is_stopped(rig):
    """It is not interrupted meanwhile, and no worker runs it afterwards."""
    gate = Gate()
    async with rig.client() as client:
        handle = await client.start_turn(gate.agent, "go", conversation_id="c")
        assert (await client.store.get_turn(handle.id)).status == "queued"
        assert await client.store.interrupted_turns() == []
        with pytest.raises(ConversationBusyError):
            await client.start_turn(gate.agent, "again", conversation_id="c")
        handle.stop("first", after_step=True)
        handle.stop("second")
        result = await handle.wait()
        assert (result.status, result.stop_reason, len(result.messages)) == ("stopped", "first", 1)
        async with rig.worker(gate.agent):
            await rig.history(handle.id)
        await whole_events(client, handle.id)
    assert gate.keys == []


@pytest.mark.parametrize(("then", "status"), [("finish", "ok"), ("stop", "interrupted")])
async def test_a_stop_after_the_step_waits_for_the_tool_unless_overridden(rig, then, status):
    """The first reason reaches the tool."""
    gate = Gate()
    async with rig.client() as client, rig.worker(gate.agent):
        handle = await client.start_turn(gate.agent, "go")
        await gate.entered.wait()
        handle.stop("first", after_step=True)
        await trio.sleep(1)  # two of the owner's writes
        assert gate.exits == []
        gate.opened.set() if then == "finish" else handle.stop("second")
        result = await handle.wait()
    assert (result.stop_reason, statuses(result), gate.exits) == ("first", [status], ["first"])


async def test_cancelling_workflows_stops_their_turns_on_a_full_worker(rig):
    """The second turn waits for the only slot, and so must not the stops."""
    gate = Gate()
    async with rig.client() as client, rig.worker(gate.agent, max_turns=1) as worker:
        running = await client.start_turn(gate.agent, "go")
        await gate.entered.wait()
        queued = await client.start_turn(gate.agent, "go")
        await trio.sleep(0.3)
        assert (await client.store.get_turn(queued.id)).status == "queued"
        assert (worker.statistics().running, worker.statistics().waiting) == (1, 0)
        for handle in (queued, running):
            await rig.workflow(handle.id, lambda workflow: workflow.cancel())
            with trio.fail_after(8):
                assert (await handle.wait()).stop_reason == "cancelled"
        await rig.history(running.id)
    assert gate.exits == ["cancelled"]


async def test_a_terminated_workflows_turn_goes_on_and_can_be_resumed(rig):
    """Once it loses its worker it waits, queued, for resume_turn."""
    gate = Gate(idempotent=True)
    async with rig.client(heartbeat_timeout=1) as client:
        async with rig.worker(gate.agent):
            handle = await client.start_turn(gate.agent, "go")
            await gate.entered.wait()
            await rig.workflow(handle.id, lambda workflow: workflow.terminate())
            await trio.sleep(0.6)  # a heartbeat brings the news
            assert gate.exits == []
        assert (await client.store.get_turn(handle.id)).status == "queued"
        gate.opened.set()
        async with rig.worker(gate.agent):
            resumed = await client.resume_turn(gate.agent, handle.id)
            assert statuses(await resumed.wait()) == ["ok"]


async def test_a_cancelled_start_leaves_nothing_or_gives_its_handle(rig):
    """Whenever the cancellation comes."""
    outcomes = set()
    async with rig.client() as client, rig.worker(ECHO):
        for number, delay in enumerate([0, 0.0005, 0.001, 0.002, 0.005, 0.02, 5]):
            handle = None
            with trio.move_on_after(delay):
                handle = await client.start_turn(ECHO, "go", turn_id=f"t{number}")
            if handle is None:
                assert await client.store.get_turn(f"t{number}") is None
            outcomes.add(handle and (await handle.wait()).status)
    assert outcomes == {None, "completed"}


# Handing over


async def take_over(rig, client, agent, handle):
    async with rig.worker(agent):
        result = await handle.wait()
    check_history(result.messages)
    await whole_events(client, handle.id)
    return result


async def test_a_reply_cut_by_a_hand_over_is_voided_and_asked_again(rig):
    """Its text does not reach the history."""
    agent = Agent(ScriptedModel(["half", Wait(math.inf)], "whole"))
    async with rig.client(max_attempts=1) as client:
        handle = await client.start_turn(agent, "go")
        async with rig.worker(agent), client.follow(handle.id) as events:
            await read_until(events, TextDelta)
        result = await take_over(rig, client, agent, handle)
        assert len(of_type(await whole_events(client, handle.id), Retrying)) == 1
    assert [message.text for message in result.messages] == ["go", "whole"]


@pytest.mark.parametrize(
    ("leaving", "idempotent"), [("shutdown", False), ("cancel", True), ("raise", True)]
)
async def test_leaving_a_worker_in_any_way_hands_a_running_call_over(rig, leaving, idempotent):
    """Only an idempotent one runs again, with the same key. The body's error arrives bare."""
    gate = Gate(idempotent=idempotent)
    async with rig.client(max_attempts=1) as client:
        handle = await client.start_turn(gate.agent, "go")
        raising = pytest.raises(KeyError) if leaving == "raise" else contextlib.nullcontext()
        with raising, trio.CancelScope() as scope:
            async with rig.worker(gate.agent) as worker:
                await gate.entered.wait()
                if leaving == "raise":
                    raise KeyError
                if leaving == "cancel":
                    scope.cancel()
                await worker.shutdown(grace=0.1)
        assert (gate.exits, scope.cancelled_caught) == (["handover"], leaving == "cancel")
        gate.opened.set()
        result = await take_over(rig, client, gate.agent, handle)
    assert (result.status, statuses(result)) == (
        "completed",
        ["ok" if idempotent else "interrupted"],
    )
    assert gate.keys == gate.keys[:1] * (1 + idempotent)


async def test_a_hand_over_reaches_a_sub_agents_tool(rig):
    """The parent goes on, with the sub-agent's call interrupted."""
    gate = Gate()
    child = gate.agent.as_tool(name="child", description="Helps.")
    agent = scripted(Call("child", {"prompt": "go"}), "done", tools=[child])
    async with rig.client() as client:
        handle = await client.start_turn(agent, "go")
        async with rig.worker(agent):
            await gate.entered.wait()
        result = await take_over(rig, client, agent, handle)
    assert (result.text, statuses(result), gate.exits) == ("done", ["interrupted"], ["handover"])


@pytest.mark.parametrize("write", range(1, 5))
async def test_a_hand_over_during_any_write_runs_a_tool_at_most_once(rig, monkeypatch, write):
    """The writes: the claim, the commit before each of two tools, and the outcome."""
    runs, writes = [], []

    async def act(name: str):
        runs.append(name)

    steps = [Call("act", {"name": name}) for name in "ab"]
    agent = scripted(*steps, "done", tools=[act])
    monkeypatch.setattr("agentloop.store._recorder._BATCH_SECONDS", 1)
    async with rig.client(max_attempts=1) as client:
        handle = await client.start_turn(agent, "go")
        lane = client.store._database._writes
        submit = lane.submit

        async def submit_and_hand_over(works):
            writes.append(await submit(works))
            if len(writes) == write:
                worker._close(0)
                await until(lambda: worker.statistics().closed)
            return writes[-1]

        monkeypatch.setattr(lane, "submit", submit_and_hand_over)
        async with rig.worker(agent, store=client.store) as worker:
            await until(lambda: worker.statistics().closed)
        result = await take_over(rig, client, agent, handle)
    assert (result.text, statuses(result), runs) == ("done", ["ok", "ok"], ["a", "b"])


@pytest.mark.parametrize("shares_store", [True, False])
async def test_a_stop_during_a_hand_over_is_not_lost(rig, shares_store):
    """The next owner stops the turn, and keeps the uninterruptible tool's result."""
    gate = Gate(interruptible=False, timeout=20)
    async with rig.client() as client:
        handle = await client.start_turn(gate.agent, "go")
        async with rig.worker(gate.agent, store=client.store if shares_store else None) as worker:
            await gate.entered.wait()
            with trio.move_on_after(0.1):
                await worker.shutdown()
            assert await client.store.request_stop(handle.id, "user")
            gate.opened.set()
        result = await take_over(rig, client, gate.agent, handle)
    assert (result.status, result.stop_reason, statuses(result)) == ("stopped", "user", ["ok"])


async def test_a_turn_already_asked_to_stop_is_not_handed_over(rig):
    """It ends on the worker that is leaving, with the user's reason."""
    gate = Gate()
    async with rig.client() as client:
        handle = await client.start_turn(gate.agent, "go")
        async with rig.worker(gate.agent, store=client.store):
            await gate.entered.wait()
            assert await client.store.request_stop(handle.id, "user", after_step=True)
        assert ((await handle.wait()).stop_reason, gate.exits) == ("user", ["user"])


async def test_an_uninterruptible_tool_outlasts_every_timeout_of_leaving(rig, nursery, monkeypatch):
    """It is waited for and its result is kept, and that costs no attempt."""
    monkeypatch.setattr(_worker, "RPC_SECONDS", 2)
    gate = Gate(interruptible=False, timeout=20)

    async def open_later():
        await trio.sleep(5)
        gate.opened.set()

    async with rig.client(max_attempts=1, heartbeat_timeout=3) as client:
        handle = await client.start_turn(gate.agent, "go")
        async with rig.worker(gate.agent):
            await gate.entered.wait()
            nursery.start_soon(open_later)
        assert gate.exits == ["handover"]
        result = await take_over(rig, client, gate.agent, handle)
    assert (result.status, statuses(result), len(gate.keys)) == ("completed", ["ok"], 1)


async def test_a_worker_that_is_cancelled_as_it_starts_ends(rig, monkeypatch):
    """The shield that protects a hand-over must not keep it running."""
    make_poller = _worker._make_poller
    token = trio.lowlevel.current_trio_token()

    async def cancel_and_make(*arguments):
        token.run_sync_soon(scope.cancel)
        return await make_poller(*arguments)

    monkeypatch.setattr(_worker, "_make_poller", cancel_and_make)
    with trio.CancelScope() as scope:
        async with rig.worker(ECHO):
            await trio.sleep_forever()
    assert scope.cancelled_caught


# Losing Temporal


async def test_an_unreachable_temporal_is_a_bare_error_that_says_so(rig, proxy, monkeypatch):
    """At start_turn the stored turn fails, which frees its conversation; and at opening."""
    async with rig.client(proxy.address) as client:
        for module in (_client, _connecting):
            monkeypatch.setattr(module, "RPC_SECONDS", 0.5)
        proxy.cut()
        await trio.sleep(0.05)
        with pytest.raises(AgentloopError) as raised:
            await client.start_turn(ECHO, "go", conversation_id="c")
        turn = await client.store.latest_turn("c")
        assert (raised.value.code, turn.outcome.error.code) == ("temporal_unavailable",) * 2
    for opening in (rig.client(proxy.address), rig.worker(ECHO, proxy.address)):
        with pytest.raises(AgentloopError, match=proxy.address):
            async with opening:
                pass


@pytest.mark.parametrize("is_first_write", [True, False])
async def test_a_start_that_raised_in_a_store_outage_is_never_recovered(
    rig, proxy, monkeypatch, is_first_write
):
    """The turn was committed unconfirmed, or Temporal's failure could not be stored."""
    write, faults = _sqlite.SQLite.write, []

    def write_with_faults(self, work):
        fault = faults.pop(0) if faults else None
        if fault != "refused":
            write(self, work)
        if fault:
            raise StoreError("Gone.", code="store_unavailable")

    monkeypatch.setattr(_sqlite.SQLite, "write", write_with_faults)
    monkeypatch.setattr(_client, "RPC_SECONDS", 0.5)
    async with rig.client(proxy.address) as client:
        proxy.cut()
        await trio.sleep(0.05)
        faults += ["unconfirmed"] if is_first_write else [None, "refused"]
        with pytest.raises(StoreError, match="Gone"):
            await client.start_turn(ECHO, "go", turn_id="t")
        with trio.fail_after(5):
            assert (await followed(client.store, "t"))[-1].status == "failed"


async def test_an_owner_that_loses_only_temporal_finishes_its_turn(rig, proxy, monkeypatch):
    """The worker that Temporal sends instead leaves the turn alone. The first can still leave."""
    monkeypatch.setattr(_worker, "RPC_SECONDS", 0.5)
    gate = Gate(idempotent=True)
    async with rig.client(heartbeat_timeout=1) as client, rig.worker(gate.agent, proxy.address):
        handle = await client.start_turn(gate.agent, "go")
        await gate.entered.wait()
        proxy.cut()
        async with rig.worker(gate.agent):
            await trio.sleep(3.5)
            gate.opened.set()
            assert statuses(await handle.wait()) == ["ok"]
            history = await rig.history(handle.id)
    assert gate.exits == [None]
    assert any(e.activity_task_started_event_attributes.attempt > 1 for e in history.events)
    assert not [each for each in threading.enumerate() if each.name == "agentloop asyncio"]


# Leaving nothing


async def test_nothing_outlives_its_turn_or_its_block(rig, monkeypatch):
    """Deps and results go, however the turn ended; then the tasks and threads go."""
    monkeypatch.setattr(logging.getLogger("agentloop"), "disabled", True)  # pytest keeps records
    held, hanging = [], trio.Event()

    def deps(metadata):
        made = Count(metadata["n"])
        held.append(weakref.ref(made))
        return made

    async def act(ctx: ToolContext[Count]):
        if ctx.deps.n == 2:
            hanging.set()
            await trio.sleep_forever()

    def reply(request):
        if len(request.messages) == 1:
            return Call("act")
        return ModelError("no", kind="bad_request") if request.messages[0].text == "1" else "done"

    agent = Agent(ScriptedModel(reply, record=False), tools=[act], deps_type=Count)
    tasks, threads = live_tasks(), set(threading.enumerate())
    async with rig.client() as client, rig.worker(agent, deps=deps):
        for n, status in enumerate(["completed", "failed", "stopped"]):
            handle = await client.start_turn(agent, str(n), metadata={"n": n})
            if status == "stopped":
                await hanging.wait()
                handle.stop()
            result = await handle.wait()
            assert result.status == status
            held.append(weakref.ref(result))
            del result
            await rig.history(handle.id)
            gc.collect()
            assert [each() for each in held] == [None] * 2 * (n + 1)
    assert live_tasks() <= tasks
    left = set(threading.enumerate()) - threads
    # Trio keeps idle threads for a while, and Python names those that call in from Rust "Dummy".
    assert [each.name for each in left if not each.name.startswith(("Trio", "Dummy"))] == []


# Upgrading


@pytest.mark.parametrize("name", ["handed_over", "cancelled", "given_up", "continued"])
async def test_recorded_workflows_replay(name):
    """A change that fails this would break running turns: make it under `workflow.patched`."""
    history = WorkflowHistory.from_json(name, (HISTORIES / f"{name}.json").read_text())
    async with open_asyncio() as aio:
        replayed = await aio.run(
            lambda: Replayer(workflows=[TurnWorkflow]).replay_workflow(history)
        )
    assert replayed.replay_failure is None


async def test_the_widest_turn_id_runs_on_the_longest_queue(rig):
    """Temporal itself refuses so long a workflow id."""
    rig.queue = rig.queue.ljust(128, "q")
    async with rig.client() as client, rig.worker(ECHO):
        handle = await client.start_turn(ECHO, "go", turn_id=WIDEST_ID)
        assert (await handle.wait()).status == "completed"


@pytest.mark.parametrize("queue", ["a/b", "é" * 65])
async def test_a_queue_that_cannot_name_workflows_is_refused(rig, queue):
    """By both sides, as they open."""
    rig.queue = queue
    for opening in (rig.client(), rig.worker(ECHO)):
        with pytest.raises(ConfigError, match="128 bytes, with no slash"):
            async with opening:
                pass


@pytest.mark.parametrize(
    ("mistake", "hint"),
    [("queue", "same task_queue="), ("store", "same store"), ("deps", "with KeyError")],
)
async def test_a_client_says_why_its_turn_stays_queued(
    rig, postgres, monkeypatch, caplog, mistake, hint
):
    """The turn is not lost: a worker that is set up rightly then runs it."""
    monkeypatch.setattr(_client, "_PATIENCE_SECONDS", 2)
    wrong = Rig(rig.address, postgres.new_database() if mistake == "store" else rig.url)
    if mistake != "queue":
        wrong.queue = rig.queue
    async with rig.client() as client:
        async with wrong.worker(ECHO, deps=lambda metadata: metadata["tenant"]):
            handle = await client.start_turn(ECHO, "go")
            await until(lambda: "is still queued" in caplog.text)
        assert hint in caplog.text
        async with rig.worker(ECHO):
            assert (await handle.wait()).status == "completed"


async def test_a_turn_that_only_waits_for_room_is_not_warned_of(rig, monkeypatch, caplog):
    """A full worker is no mistake."""
    monkeypatch.setattr(_client, "_PATIENCE_SECONDS", 2)
    gate = Gate()
    async with rig.client() as first, rig.client() as second, rig.worker(gate.agent, max_turns=1):
        await first.start_turn(gate.agent, "go")
        await gate.entered.wait()
        await second.start_turn(gate.agent, "go")
        await until(lambda: second._checking is None)
    assert "is still queued" not in caplog.text


async def test_a_turn_deleted_while_queued_costs_one_warning(rig, caplog):
    """However many attempts Temporal makes."""
    async with rig.client(max_attempts=2) as client:
        handle = await client.start_turn(ECHO, "go")
        await client.store.request_stop(handle.id)
        await client.store.delete_conversation(handle.id)
        async with rig.worker(ECHO):
            await rig.history(handle.id)
    [record] = [each for each in caplog.records if each.levelno >= logging.WARNING]
    assert (record.levelname, record.exc_info) == ("WARNING", None)
    assert "deleted while it was queued" in record.getMessage() and record.turn_id == handle.id


async def test_a_worker_knows_whose_turn_it_runs(rig, caplog):
    """Its tools, its list of turns and its log all do, also before the turn has begun."""
    seen = []

    async def look(ctx: ToolContext) -> None:
        seen.append(
            (ctx.agent, ctx.metadata, [(x.metadata, x.waiting_for) for x in worker.turns()])
        )
        raise RuntimeError

    acme = {"tenant": "acme"}
    agent = Agent(ScriptedModel(Call("look"), "Done."), name="front", tools=[look])
    async with rig.client() as client, rig.worker(lambda x: agent if x else None) as worker:
        for name, metadata in ("a", acme), ("b", None):
            options = {"turn_id": f"{rig.queue}-{name}", "conversation_id": name}
            await (await client.start_turn(agent, "go", metadata=metadata, **options)).wait()
    assert seen == [("front", acme, [(acme, "tools")])]
    named = [(x.turn_id, x.conversation_id) for x in caplog.records if x.name == "agentloop"]
    assert named == [(f"{rig.queue}-{name}", name) for name in "ab"]


async def test_invalid_answers_are_counted_across_a_hand_over(rig):
    """Of the three that the default allows, the first worker has had one."""
    first = Agent(ScriptedModel("bad", Wait(math.inf)), output=list[int])
    second = Agent(ScriptedModel("bad", "bad", "[1]"), output=list[int])
    async with rig.client() as client:
        async with rig.worker(first):
            handle = await client.start_turn(first, "go")
            async with client.follow(handle.id) as events:
                async for event in events:
                    if event.step == 2:
                        break
        async with rig.worker(second):
            result = await handle.wait()
    assert result.status == "failed"
    assert "max_output_retries" in result.error.next_action
