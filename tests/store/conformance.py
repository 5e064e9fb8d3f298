"""What every kind of store must do. Import these where a `url` fixture gives an empty one."""

import collections
import contextlib
import functools
import gc
import math
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
import trio
import trio.testing

from agentloop import (
    Agent,
    Approve,
    AssistantMessage,
    ConfigError,
    ConversationBusyError,
    CustomEvent,
    Limits,
    Retrying,
    SchedulerBusyError,
    StoreError,
    TextDelta,
    ToolContext,
    ToolStarted,
    TurnFinished,
    UserMessage,
    open_scheduler,
    tool,
)
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel, Wait, check_history
from tests.store import crashing
from tests.support import StepCounter, agent_calling, of_type, read_all, read_until, statuses

# 4 bytes to a character, and in no order that compresses.
WIDEST_ID = "".join(chr(0x20000 + number**3 % 40009) for number in range(512))
ECHO = Agent(ScriptedModel(lambda request: ["heard ", str(len(request.messages))], record=False))
HANGING = Agent(ScriptedModel(lambda request: ["so far", Wait(math.inf)], record=False))


@contextlib.asynccontextmanager
async def serving(url, *, lease=10, **options):
    async with (
        open_store(url, lease=lease) as store,
        open_scheduler(store=store, **options) as scheduler,
    ):
        yield scheduler


async def run(scheduler, agent, prompt="go", **options):
    return await (await scheduler.start_turn(agent, prompt, **options)).wait()


async def stored(store, conversation_id, **options):
    return tuple([message async for message in store.iter_messages(conversation_id, **options)])


async def followed(store, turn_id, after=0):
    async with store.follow(turn_id, after=after) as events:
        return await read_all(events)


@contextlib.asynccontextmanager
async def frozen_owner(url, agent, until, **options):
    """Run a turn in a thread, whose whole event loop freezes once `until` has been stored."""
    frozen, outcome = trio.Event(), []
    token = trio.lowlevel.current_trio_token()
    thaw = threading.Event()

    async def own():
        async with serving(url, lease=0.3) as scheduler:
            handle = await scheduler.start_turn(
                agent, "go", turn_id="t", conversation_id="c", **options
            )
            async with scheduler.follow("t") as events:
                await read_until(events, *until)
            token.run_sync_soon(frozen.set)
            thaw.wait()
            outcome.append(await handle.wait())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.to_thread.run_sync, trio.run, own)
        try:
            await frozen.wait()
            await trio.sleep(0.4)
            yield outcome
        finally:
            thaw.set()


async def test_a_conversation_goes_on_after_reopening(url):
    """Whatever its text holds, and whatever the page size. Deps are never stored."""
    prompt = "nul \0, quote ', %s ? \u2028 \U0001f680"
    async with serving(url) as scheduler:
        await run(
            scheduler,
            ECHO,
            prompt,
            conversation_id="c'%s?",
            metadata={"tenant": "t"},
            deps=object(),
        )
    async with serving(url) as scheduler:
        result = await run(scheduler, ECHO, conversation_id="c'%s?")
        store = scheduler.store
        assert (result.output, result.messages[0].text) == ("heard 3", prompt)
        assert await stored(store, "c'%s?", page_size=3) == result.messages
        first, second = await store.read_turns("c'%s?")
        assert (first.metadata, first.status, second.number) == ({"tenant": "t"}, "completed", 2)
        assert await store.latest_turn("c'%s?") == await store.get_turn(result.turn_id) == second
        [row] = await store.read_messages("c'%s?", after=2, limit=1)
        assert (row.position, row.turn_id) == (3, result.turn_id)
        assert await store.read_conversations() == ["c'%s?"]


async def test_the_journal_is_what_the_consumer_saw_from_any_point(url):
    """And the outcome is committed before TurnFinished."""

    async def chatty(ctx: ToolContext):
        for number in range(40):
            await ctx.emit("n", [number, "x" * 40_000])

    agent = agent_calling(chatty, limits=Limits(event_buffer=1))
    async with serving(url) as scheduler, scheduler.open_turn(agent, "go") as turn:
        events = await read_all(turn)
        assert (await scheduler.store.get_turn(turn.id)).outcome == events[-1]
        for after in (0, 1, 9, len(events) - 1, len(events), 999):
            assert await followed(scheduler.store, turn.id, after) == events[after:]


async def test_a_conversation_has_one_live_turn_and_a_refusal_leaves_no_trace(url):
    """Across stores too."""
    async with serving(url, max_turns=1, max_waiting=0) as scheduler, serving(url) as other:
        handle = await scheduler.start_turn(HANGING, "go", conversation_id="c")
        with pytest.raises(ConversationBusyError) as caught:
            await other.start_turn(ECHO, "me too", conversation_id="c")
        assert caught.value.details["turn_id"] == handle.id
        with pytest.raises(SchedulerBusyError):
            await scheduler.start_turn(ECHO, "go", conversation_id="d")
        with pytest.raises(ConfigError, match="turn_id"):
            await other.start_turn(ECHO, "go", conversation_id="d", turn_id=handle.id)
        with pytest.raises(ConfigError, match="conversation_id"):
            await other.start_turn(ECHO, "go", conversation_id="a\0b")
        assert await other.store.read_conversations() == ["c"]
        assert other.statistics().running == 0


async def test_a_history_seeds_only_a_new_conversation(url):
    """It is never merged with a stored one."""
    seed = [UserMessage("hi"), AssistantMessage("hello")]
    async with serving(url) as scheduler:
        result = await run(scheduler, ECHO, conversation_id="c", history=seed)
        assert await stored(scheduler.store, "c") == result.messages
        with pytest.raises(ConfigError, match="history="):
            await run(scheduler, ECHO, conversation_id="c", history=seed)


async def test_a_tools_start_is_committed_before_it_runs(url):
    """With its reply and its approval."""

    @tool(needs_approval=True)
    async def inspect():
        _, reply, result = await stored(other, "c")
        return [reply.calls[0].approval, result.status]

    agent = agent_calling(inspect)
    async with serving(url) as scheduler, open_store(url) as other:
        [call] = (await run(scheduler, agent, conversation_id="c")).pending
        assert (await other.latest_turn("c")).outcome.pending == (call,)
        result = await run(
            scheduler, agent, None, conversation_id="c", answers={call.id: Approve()}
        )
        assert result.messages[2].text == '["given","interrupted"]'
        assert await stored(other, "c") == result.messages


async def test_simultaneous_approvals_run_the_tool_once(url):
    """The others are told that the conversation is busy, or that the call is not pending."""
    runs, refusals = [], []

    @tool(needs_approval=True)
    async def pay():
        runs.append(1)

    async def free():
        pass

    async def approve(scheduler):
        try:
            await run(scheduler, agent, None, conversation_id="c", answers={call.id: Approve()})
        except (ConversationBusyError, ValueError) as error:
            refusals.append(error)

    agent = agent_calling(pay, free)
    async with serving(url) as one, serving(url) as two:
        [call] = (await run(one, agent, conversation_id="c")).pending
        async with trio.open_nursery() as nursery:
            for scheduler in (one, two, one, two):
                nursery.start_soon(approve, scheduler)
        await approve(one)
        check_history(await stored(one.store, "c"))
    assert (len(runs), len(refusals)) == (1, 4)


@pytest.mark.parametrize("how", ["shutdown", "cancel"])
async def test_a_stopped_turn_is_stored_whole(url, how):
    """Partial text and accepted steers too, even when everything is cancelled."""
    with trio.CancelScope() as host:
        async with serving(url) as scheduler:
            handle = await scheduler.start_turn(HANGING, "go", conversation_id="c")
            handle.steer("one")
            async with scheduler.follow(handle.id) as events:
                await read_until(events, TextDelta)
            handle.steer("two")
            if how == "cancel":
                host.cancel()
    async with open_store(url) as store:
        assert [message.text for message in await stored(store, "c")] == [
            "go",
            "one",
            "so far",
            "two",
        ]
        assert (await followed(store, handle.id))[-1].status == "stopped"


async def test_an_idle_follower_does_not_poll_and_a_slow_one_slows_nothing(url, nursery):
    """The turn ends although one follower never reads."""
    go_on = trio.Event()

    async def flood(ctx: ToolContext):
        await go_on.wait()
        for number in range(2000):
            await ctx.emit("n", number)

    async with serving(url, lease=1000) as scheduler:
        handle = await scheduler.start_turn(agent_calling(flood), "go")
        async with scheduler.follow(handle.id) as stalled, scheduler.follow(handle.id) as idle:
            await read_until(idle, ToolStarted)
            nursery.start_soon(read_until, idle, CustomEvent)
            await trio.testing.wait_all_tasks_blocked(0.1)
            trio.lowlevel.add_instrument(counter := StepCounter())
            await trio.sleep(0.5)
            assert counter.steps == 1
            go_on.set()
            await handle.wait()
            assert len(of_type(await read_all(stalled), CustomEvent)) == 2000


async def test_another_process_follows_and_stops_a_turn_whose_owner_is_alive(url):
    """However long it runs, it is not interrupted."""
    async with serving(url, lease=1) as owner, serving(url) as other:
        handle = await owner.start_turn(HANGING, "go")
        await trio.sleep(1.3)
        assert await other.store.interrupted_turns() == []
        with pytest.raises(ConversationBusyError):
            await other.resume_turn(HANGING, handle.id)
        async with other.follow(handle.id) as events:
            assert await other.store.request_stop(handle.id, "from afar")
            assert (await read_all(events))[-1].stop_reason == "from afar"
        assert not await other.store.request_stop(handle.id)


async def test_a_replaced_owner_cannot_write(url):
    """The resumed turn keeps what finished, repeats what is idempotent, and reports the rest."""
    runs = collections.Counter()

    async def work(ctx: ToolContext, hang: bool):
        runs[ctx.call_id] += 1
        await ctx.emit("began")
        if hang and ctx.deps == "old":
            await trio.sleep_forever()

    calls = [
        Call("safe", {"hang": False}, id="done"),
        Call("safe", {"hang": True}, id="again"),
        Call("pay", {"hang": True}, id="once"),
        Call("later", {"hang": False}, id="new"),
    ]
    agent = Agent(
        ScriptedModel(lambda request: "done" if request.step > 1 else calls),
        tools=[
            tool(work, name="safe", idempotent=True),
            tool(work, name="pay"),
            tool(work, name="later", sequential=True),
        ],
    )
    async with serving(url) as scheduler:
        async with frozen_owner(url, agent, (CustomEvent, 3), deps="old", metadata={"k": 1}) as old:
            [record] = await scheduler.store.interrupted_turns()
            assert (record.id, record.conversation_id, record.metadata) == ("t", "c", {"k": 1})
            result = await (await scheduler.resume_turn(agent, "t", deps="new")).wait()
            events = await followed(scheduler.store, "t")
        assert statuses(result) == ["ok", "ok", "interrupted", "ok"]
        assert runs == {"done": 1, "again": 2, "once": 1, "new": 1}
        assert (result.usage.requests, old[0].error.code) == (2, "turn_taken_over")
        assert await stored(scheduler.store, "c") == result.messages
        assert await followed(scheduler.store, "t") == events
        with pytest.raises(StoreError, match="already ended"):
            await scheduler.resume_turn(agent, "t")


async def test_a_cut_reply_is_voided_on_resume(url):
    """A follower that waited through the takeover sees one stream."""
    async with (
        serving(url) as scheduler,
        frozen_owner(url, HANGING, (TextDelta,)),
        scheduler.follow("t") as events,
    ):
        await scheduler.resume_turn(ECHO, "t")
        seen = of_type(await read_all(events), TextDelta, Retrying)
    assert [getattr(event, "text", "void") for event in seen] == ["so far", "void", "heard ", "1"]


@pytest.mark.parametrize("how", ["new prompt", "stop"])
async def test_an_interrupted_turn_can_be_ended_without_resuming_it(url, how):
    """Its calls are all answered."""
    agent = agent_calling(
        trio.sleep_forever, tool(trio.sleep_forever, name="next", sequential=True)
    )
    async with serving(url) as scheduler, frozen_owner(url, agent, (ToolStarted,)):
        with pytest.raises(ConfigError):
            await run(scheduler, ECHO, "", conversation_id="c")
        assert (await scheduler.store.get_turn("t")).status == "interrupted"
        if how == "stop":
            assert await scheduler.store.request_stop("t")
        result = await run(scheduler, ECHO, conversation_id="c")
        assert statuses(result) == ["interrupted", "not_run"]
        assert await stored(scheduler.store, "c") == result.messages
        assert (await followed(scheduler.store, "t"))[-1].status == "stopped"


async def test_pruning_keeps_messages_and_deleting_keeps_other_conversations(url):
    """Neither touches a running turn."""
    async with serving(url) as scheduler:
        store = scheduler.store
        old = await run(scheduler, ECHO, conversation_id="old")
        live = await scheduler.start_turn(HANGING, "go", conversation_id="live")
        assert (await store.prune(older_than=60), await store.prune(older_than=0)) == (0, 1)
        with pytest.raises(StoreError, match="pruned"):
            await followed(store, old.turn_id)
        assert await stored(store, "old") == old.messages
        with pytest.raises(ConversationBusyError):
            await store.delete_conversation("live")
        assert not await store.was_deleted("old")
        assert [await store.delete_conversation("old") for _ in range(2)] == [True, False]
        await run(scheduler, ECHO, conversation_id="old")
        assert await store.delete_conversation("old")
        assert [await store.was_deleted(id) for id in ("old", "live")] == [True, False]
        with pytest.raises(StoreError, match="no turn"):
            await followed(store, old.turn_id)
        assert (await stored(store, "old"), await store.read_conversations()) == ((), ["live"])
        assert (await store.read_events(live.id))[0].event.seq == 1
    with pytest.raises(StoreError, match="closed"):
        await store.get_turn(live.id)


async def test_the_store_forgets_a_turn(url):
    """Its deps die with the handle."""

    class Deps:
        pass

    async with serving(url) as scheduler:
        alive = weakref.ref(deps := Deps())
        await run(scheduler, agent_calling(tool(lambda: "x", name="f")), deps=deps)
        del deps
        await trio.testing.wait_all_tasks_blocked(0.05)
        gc.collect()
        assert alive() is None


async def test_kill_9_at_fifty_moments(url, tmp_path):
    """Nothing committed is lost, no unsafe tool runs twice, and followers see every seq once."""
    log, seen, names = tmp_path / "runs.log", {}, []
    command = [sys.executable, "-m", "tests.store.crashing", url, str(log), "50"]

    async def watch(name):
        seen[name] = await followed(scheduler.store, name)

    async with serving(url) as scheduler, trio.open_nursery() as nursery:
        store = scheduler.store
        start = functools.partial(
            trio.run_process, command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]
        )
        process = await nursery.start(start)
        async for data in process.stdout:
            for name in data.decode().split():
                names.append(name)
                nursery.start_soon(watch, name)
        await trio.sleep(crashing.LEASE)
        before = {name: await stored(store, name) for name in names}
        interrupted = await store.interrupted_turns()
        for record in interrupted:
            await scheduler.resume_turn(crashing.AGENT, record.id, deps=log)
    assert len(names) == 50
    assert len(interrupted) >= 40
    runs = collections.Counter(tuple(line.split()) for line in log.read_text().splitlines())
    assert all(count == 1 for (_, name, _), count in runs.items() if not name.startswith("look"))
    async with open_store(url) as store:
        for name in names:
            after, events = await stored(store, name), seen[name]
            check_history(after)
            assert after[-1].text == "All done."
            assert all(
                message in after
                for message in before[name]
                if getattr(message, "status", "") != "interrupted"
            )
            # Each run that had an effect is a call in the history, under the key that it used.
            keys = {
                call.idempotency_key for message in after for call in getattr(message, "calls", ())
            }
            assert {key for turn, _, key in runs if turn == name} <= keys
            assert [event.seq for event in events] == list(range(1, len(events) + 1))
            assert of_type(events, TurnFinished) == [events[-1]]


async def test_the_widest_ids_fit_every_index_and_notification(url):
    """Another process can stop and follow such a turn."""
    async with serving(url, lease=1) as scheduler, open_store(url) as other:
        handle = await scheduler.start_turn(
            HANGING, "go", turn_id=WIDEST_ID, conversation_id=WIDEST_ID
        )
        assert await other.request_stop(WIDEST_ID, "enough")
        assert (await followed(other, WIDEST_ID))[-1].stop_reason == "enough"
        assert await stored(other, WIDEST_ID) == (await handle.wait()).messages


async def test_a_forgotten_await_is_named(url):
    """The error says to await the call, and does not quote the coroutine as an id."""
    async with serving(url) as scheduler:
        forgotten = scheduler.start_turn(ECHO, "go")
        with contextlib.closing(forgotten), pytest.raises(ConfigError, match="Await the call"):
            await scheduler.store.get_turn(forgotten)


async def test_a_turn_sees_what_another_process_did_to_its_conversation(url):
    seen = []

    def reply(request):
        seen[:] = request.messages
        return f"reply {len(seen)}"

    agent = Agent(ScriptedModel(reply, record=False))

    async def talk(scheduler, name, count, **options):
        for n in range(count):
            await run(scheduler, agent, f"{name} {n}", conversation_id="c", **options)
            assert tuple(seen) == (await stored(scheduler.store, "c"))[:-1]

    async with serving(url) as ours, serving(url) as theirs:
        await talk(ours, "first", 4)
        await talk(theirs, "added", 2)
        await talk(ours, "second", 2)
        await talk(theirs, "edited", 1, keep=2)
        await talk(theirs, "longer again", 9)
        await talk(ours, "third", 2)
        await theirs.store.delete_conversation("c")
        await talk(theirs, "begun again", 25)
        await talk(ours, "fourth", 1)
        assert seen[0].text == "begun again 0"


@pytest.mark.parametrize("why", ["deleted", "edited", "idle", "crowded out"])
async def test_only_a_conversation_in_use_is_kept_in_memory(url, why, monkeypatch, mock_clock):
    mock_clock.rate = 1
    monkeypatch.setattr("agentloop.store._recent._MAX_BYTES", 50_000)
    async with serving(url) as scheduler:
        for _ in range(3):
            result = await run(scheduler, ECHO, conversation_id="c")
        first = weakref.ref(result.messages[0])
        del result
        gc.collect()
        assert first() is (await run(scheduler, ECHO, conversation_id="c")).messages[0]
        if why == "deleted":
            await scheduler.store.delete_conversation("c")
        elif why == "edited":
            await run(scheduler, ECHO, conversation_id="c", keep=0)
        elif why == "idle":
            mock_clock.jump(601)
        else:
            for name in "dddeee":
                await run(scheduler, ECHO, "x" * 12_000, conversation_id=name)
        await trio.testing.wait_all_tasks_blocked()
        gc.collect()
        assert first() is None
