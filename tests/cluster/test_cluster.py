"""Turns on real `agentloop worker` processes that are killed, frozen, replaced and cut off.

Every timeout is the default. `worker_agent` explains the scripts.
"""

import asyncio
import collections
import functools
import json
import random
import re
import signal
import time
import uuid

import httpx
import psycopg
import pytest
import temporalio.client
import trio

from agentloop import Approve, AssistantMessage, Retrying, TextDelta, TurnFinished
from agentloop.testing import check_history
from tests.cluster.worker_agent import ANSWER
from tests.cluster.workers import open_cluster, until
from tests.support import of_type, statuses, tool_results

TWO_TOOL_STEPS = "charge ship answer"


@pytest.fixture
def opened(url, temporal, tmp_path):
    return functools.partial(open_cluster, url, temporal, tmp_path)


def query(url, sql):
    with psycopg.connect(url, autocommit=True) as connection:
        return connection.execute(sql).fetchall()


def shown_text(events):
    """What a follower has on its screen, having removed what was voided."""
    voided = {event.step for event in of_type(events, Retrying)}
    return "".join(each.text for each in of_type(events, TextDelta) if each.step not in voided)


async def streams(cluster, turn):
    await until(lambda: of_type(cluster.seen[turn], TextDelta), "its reply had begun")


def check_whole(cluster, results):
    """Followers missed nothing, histories can be sent again, and no side effect was repeated."""
    for turn, result in results.items():
        events = cluster.seen[turn]
        assert [event.seq for event in events] == list(range(1, len(events) + 1))
        assert of_type(events, TurnFinished) == [events[-1]]
        assert events[-1].status == result.status
        if result.status != "paused":
            check_history(result.messages)
    runs = [line for line in cluster.logged("began") if line["name"] != "search"]
    assert len({line["key"] for line in runs}) == len(runs)
    assert len({(line["turn"], line["name"]) for line in runs}) == len(runs)


def check_completed(cluster, results):
    """Also, each has its whole answer once, and every result that it reports is of a real run."""
    check_whole(cluster, results)
    ran = {(line["turn"], line["name"]) for line in cluster.logged("ended")}
    for turn, result in results.items():
        assert (result.status, result.stop_reason, result.error) == ("completed", None, None)
        replies = of_type(result.messages, AssistantMessage)
        assert len(replies) == len(result.messages[0].text.split())
        assert "".join(reply.text for reply in replies) == shown_text(cluster.seen[turn]) == ANSWER
        for message in tool_results(result):
            if message.status == "ok":
                assert message.text == f"{message.name} for tenant"
                assert (turn, message.name) in ran
            else:
                assert "may have had effects" in message.text


async def test_killed_worker(opened):
    """200 turns complete although one of two workers is killed with calls and replies under way."""
    async with opened() as cluster:
        a, _ = await cluster.start_workers("ab")
        scripts = ["charge@a ship answer", "charge ship answer@a", TWO_TOOL_STEPS, TWO_TOOL_STEPS]
        # Shuffled, since workers take turns in a rhythm that could give each script to just one.
        scripts, turns = random.Random(0).sample(scripts * 50, 200), []

        async def start_all():
            for script in scripts:
                turns.append(await cluster.start(script))

        def playing(prefix):
            pairs = zip(turns, scripts, strict=False)
            return {turn for turn, script in pairs if script.startswith(prefix)}

        def on_a(what, **fields):
            return {line["turn"] for line in cluster.logged(what, worker="a", **fields)}

        def midway():
            in_call = on_a("began", name="charge") & playing("charge@a")
            answering = on_a("taken") & playing("charge ship answer@a")
            in_reply = {turn for turn in answering if shown_text(cluster.seen[turn])}
            ended = {turn for turn in turns if of_type(cluster.seen[turn], TurnFinished)}
            counts = map(len, [in_call, in_reply, ended & on_a("taken"), ended - on_a("taken")])
            return len(turns) >= 100 and min(counts) >= 5 and (in_call, in_reply, ended)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(start_all)
            in_call, in_reply, ended = await until(midway, "both workers were midway")
            a.send_signal(signal.SIGKILL)
            killed = time.monotonic()
        assert await a.exit_code() == -signal.SIGKILL
        results = await cluster.finish()
        print(
            f"\nKilled with {len(ended)} turns ended, and at least {len(in_call)} in a call and "
            f"{len(in_reply)} in a reply. All had ended {time.monotonic() - killed:.0f} s later."
        )

        assert len(results) == 200
        check_completed(cluster, results)
        for turn in in_call:
            assert statuses(results[turn]) == ["interrupted", "ok"]
            assert not cluster.logged("ended", turn=turn, name="charge")
        for turn in in_reply:
            assert statuses(results[turn]) == ["ok", "ok"]
            assert of_type(cluster.seen[turn], Retrying)
        assert all(cluster.workers_of(turn)[-1] == "b" for turn in in_call | in_reply)
        assert cluster.rejoins == 0


def stored_rows(url):
    """All but the leases, which a live owner renews."""
    return {
        table: query(url, f"SELECT to_jsonb(t) - 'lease_until' FROM agentloop_{table} t ORDER BY 1")
        for table in ("conversations", "turns", "messages", "events")
    }


async def freeze_in_transaction(worker, url):
    holding_locks = (
        "SELECT 1 FROM pg_stat_activity WHERE datname = current_database()"
        " AND state = 'idle in transaction' AND backend_xid IS NOT NULL"
    )
    with psycopg.connect(url, autocommit=True) as connection:
        while True:
            await trio.lowlevel.checkpoint()
            if connection.execute(holding_locks).fetchall():
                worker.send_signal(signal.SIGSTOP)
                await trio.sleep(0.2)  # a commit may be on its way
                if connection.execute(holding_locks).fetchall():
                    return
                worker.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("is_writing", [False, True], ids=["in a call", "in a transaction"])
async def test_frozen_worker(opened, url, is_writing):
    """Woken after a takeover, a worker changes no turn, ended or live, and begins no tool."""
    async with opened() as cluster:
        [a] = await cluster.start_workers("a", "--grace", "600")
        ending = await cluster.start("charge@a+ship answer")
        live = [await cluster.start("charge@a+ship notify@b answer")]
        for turn in [ending, *live]:
            await cluster.logs("began", turn=turn, name="charge")
        for _ in range(4 if is_writing else 0):
            live.append(await cluster.start("gush@a+notify@b answer"))
            await streams(cluster, live[-1])
        [b] = await cluster.start_workers("b")
        if is_writing:
            await freeze_in_transaction(a, url)
        else:
            a.send_signal(signal.SIGSTOP)
        frozen = time.monotonic()

        await cluster.handles[ending].wait()
        for turn in live:
            await cluster.logs("began", turn=turn, name="notify", worker="b")
        print(f"\nEvery turn had been taken over {time.monotonic() - frozen:.0f} s later.")
        before = stored_rows(url)
        cluster.open_gate(a, "charge")
        a.send_signal(signal.SIGCONT)
        await until(lambda: len(cluster.logged("ended", worker="a")) >= 2, "its calls had ended")
        # With so long a grace, it exits only once it has given up every turn by itself.
        a.send_signal(signal.SIGTERM)
        assert await a.exit_code() == 0

        assert stored_rows(url) == before
        assert [line["name"] for line in cluster.logged("began", worker="a")] == ["charge"] * 2
        cluster.open_gate(b, "notify")
        results = await cluster.finish()
        check_completed(cluster, results)
        assert statuses(results[ending]) == ["interrupted", "ok"]
        assert all(statuses(results[turn])[-1] == "ok" for turn in live)
        assert cluster.rejoins == 0


async def test_rolling_restart(opened):
    """Both workers are replaced under load: short turns end in place, and long ones move."""

    async def keep_busy():
        while not is_done.is_set():
            await cluster.start(TWO_TOOL_STEPS)
            await trio.sleep(0.2)

    async with opened() as cluster:
        is_done, caught = trio.Event(), {}
        old = await cluster.start_workers("ab", "--grace", "4")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(keep_busy)
            for worker, successor in zip(old, "cd", strict=True):
                await cluster.start_workers(successor)
                turns = caught[worker.name] = {}
                for name in ("ship", "charge", "search"):
                    turns[name] = await cluster.start_on(worker, f"{name}@ answer")
                    await cluster.logs("began", turn=turns[name])
                turns["reply"] = await cluster.start_on(worker, "answer@")
                await streams(cluster, turns["reply"])
                worker.send_signal(signal.SIGTERM)
                await worker.says("Shutting down")
                cluster.open_gate(worker, "ship")
                assert await worker.exit_code() == 0
                assert "Traceback" not in worker.output
            is_done.set()
        results = await cluster.finish()

        check_completed(cluster, results)
        for name, turns in caught.items():
            assert cluster.workers_of(turns["ship"]) == [name]
            assert statuses(results[turns["ship"]]) == ["ok"]
            assert statuses(results[turns["charge"]]) == ["interrupted"]
            assert cluster.logged("ended", turn=turns["charge"], reason="handover")
            first, again = cluster.logged("began", turn=turns["search"])
            assert first["key"] == again["key"]
            assert statuses(results[turns["search"]]) == ["ok"]
            assert len(of_type(cluster.seen[turns["reply"]], Retrying)) == 1
        for turn, result in results.items():
            if result.messages[0].text == TWO_TOOL_STEPS:
                assert statuses(result) == ["ok", "ok"]
                assert not of_type(cluster.seen[turn], Retrying)
        assert cluster.rejoins == 0


async def test_stop_and_approval(opened):
    """From a third process, a stop reaches the tool within a second, and an approval runs it."""
    async with opened() as cluster:
        delays = []
        for worker in await cluster.start_workers("ab") * 3:
            turn = await cluster.start_on(worker, "charge@ ship answer")
            await cluster.logs("began", turn=turn)
            sent = time.time()
            cluster.client.stop(turn, "changed my mind")
            ended = await cluster.logs("ended", turn=turn)
            delays.append(ended["time"] - sent)
            result = await cluster.handles[turn].wait()
            assert result.status == "stopped"
            assert ended["reason"] == result.stop_reason == "changed my mind"
            assert statuses(result) == ["interrupted"]
        print(f"\nA stop reached its tool in {min(delays):.3f} to {max(delays):.3f} s.")
        assert max(delays) < 1

        asking = await cluster.start("refund answer")
        [pending] = (await cluster.handles[asking].wait()).pending
        assert not cluster.logged("began", name="refund")
        approved = await cluster.start(
            None, conversation_id=asking, answers={pending.id: Approve()}
        )
        results = await cluster.finish()
        check_whole(cluster, results)
        check_completed(cluster, {approved: results[approved]})
        assert results[asking].status == "paused"
        assert [line["turn"] for line in cluster.logged("began", name="refund")] == [approved]


async def post_run(http, thread, script=None, **more):
    messages = [{"id": "m1", "role": "user", "content": script}] if script else []
    body = {"threadId": thread, "runId": uuid.uuid4().hex, "messages": messages, **more}
    response = await http.post("/", json=body)
    assert response.status_code == 200, response.text
    lines = response.text.splitlines()
    return [json.loads(line[5:]) for line in lines if line.startswith("data:")]


def values(events, kind, field):
    return [event[field] for event in events if event["type"] == kind]


async def test_serve(opened):
    """`agentloop serve --temporal` runs tools on workers, stops them, and resumes an interrupt."""

    async def stop_in_call():
        await cluster.logs("began", name="notify")
        assert (await http.post("/threads/t2/stop")).json() == {"stopped": True}

    async with opened() as cluster:
        server = cluster.run("serve", "serve", "--port", "0")
        await cluster.start_workers("ab")
        await server.says("Listening on")
        [address] = re.findall(r"Listening on (\S+)", server.output)
        async with httpx.AsyncClient(base_url=address, timeout=60, trust_env=False) as http:
            events = await post_run(http, "t1", "charge answer")
            assert values(events, "TOOL_CALL_RESULT", "content") == ["charge for anonymous"]
            assert "".join(values(events, "TEXT_MESSAGE_CONTENT", "delta")) == ANSWER
            assert events[-1]["outcome"]["type"] == "success"

            async with trio.open_nursery() as nursery:
                nursery.start_soon(stop_in_call)
                events = await post_run(http, "t2", "notify@ab answer")
            assert events[-1]["outcome"]["type"] == "cancelled"
            assert cluster.logged("ended", name="notify")[0]["reason"] is not None

            events = await post_run(http, "t3", "refund answer")
            [interrupt] = events[-1]["outcome"]["interrupts"]
            assert not cluster.logged("began", name="refund")
            answer = {"interruptId": interrupt["id"], "status": "resolved"}
            events = await post_run(http, "t3", resume=[answer | {"payload": {"approved": True}}])
            assert values(events, "TOOL_CALL_RESULT", "content") == ["refund for anonymous"]
            assert events[-1]["outcome"]["type"] == "success"
        assert [line["name"] for line in cluster.logged("began")] == ["charge", "notify", "refund"]
        server.send_signal(signal.SIGTERM)
        assert await server.exit_code() == 0


@pytest.mark.parametrize("is_long", [False, True], ids=["quickly", "past the retries"])
async def test_postgres_restart(opened, postgres, is_long):
    """Turns outlast a quick restart. After a long one they complete or fail clearly, and whole."""
    async with opened() as cluster:
        workers = await cluster.start_workers("ab")
        for worker in workers:
            await cluster.logs("began", turn=await cluster.start_on(worker, "charge@ ship answer"))
        await streams(cluster, await cluster.start("drawl"))
        await trio.to_thread.run_sync(postgres.stop)
        for worker in workers:
            cluster.open_gate(worker, "charge")
            await cluster.logs("ended", worker=worker.name)
        if is_long:
            for worker in workers:
                await worker.says("The store failed")
        await trio.to_thread.run_sync(postgres.start)
        results = await cluster.finish()
        print("\nOutcomes:", dict(collections.Counter(each.status for each in results.values())))

        check_whole(cluster, results)
        for turn, result in results.items():
            assert [each async for each in cluster.store.iter_messages(turn)] == [*result.messages]
            if is_long and result.status == "failed":
                assert result.error.code == "store_unavailable"
                assert "PostgreSQL" in result.error.next_action
            else:
                check_completed(cluster, {turn: result})
        for worker in workers:  # and both serve on
            turn = await cluster.start_on(worker, TWO_TOOL_STEPS)
            check_completed(cluster, {turn: (await cluster.finish())[turn]})


async def fetch_histories(address, workflow_ids):
    client = await temporalio.client.Client.connect(address)
    histories = []
    for workflow_id in workflow_ids:
        handle = client.get_workflow_handle(workflow_id)
        await handle.result()
        histories.append((await handle.fetch_history()).events)
    return histories


@pytest.mark.parametrize(("at_once", "rounds"), [(1, 10), (200, 1)], ids=["alone", "among 200"])
async def test_writes_for_each_turn(opened, url, temporal, at_once, rounds):
    """Prints what a turn of two tool steps and a 20-delta answer writes. Temporal gets no text."""
    # Only a transaction that writes takes an id.
    position = (
        "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint,"
        " (pg_current_wal_insert_lsn() - '0/0')::bigint"
    )
    count = at_once * rounds
    async with opened() as cluster:
        workers = await cluster.start_workers("ab")
        [before], began = query(url, position), time.monotonic()
        for _ in range(rounds):
            async with trio.open_nursery() as nursery:
                for _ in range(at_once):
                    nursery.start_soon(lambda: cluster.start(TWO_TOOL_STEPS, follow=False))
            results = await cluster.finish()
        seconds, [after] = time.monotonic() - began, query(url, position)
        assert [statuses(each) for each in results.values()] == [["ok", "ok"]] * count
        assert {each.text for each in results.values()} == {ANSWER}
        ids = [f"{cluster.task_queue}/{turn}" for turn in results]
        histories = await trio.to_thread.run_sync(
            lambda: asyncio.run(asyncio.wait_for(fetch_histories(temporal, ids), 120))
        )
        assert all(worker.is_running for worker in workers)
    # A session reports its counts as it ends.
    sessions = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database()"
    await until(lambda: len(query(url, sessions)) == 1, "every other session had ended")
    [(inserted, updated)] = query(
        url,
        "SELECT sum(n_tup_ins)::int, sum(n_tup_upd)::int FROM pg_stat_user_tables"
        " WHERE relname <> 'agentloop_schema'",
    )
    sent = [event.SerializeToString() for history in histories for event in history]
    print(
        f"\n{at_once} at once, {count / seconds:.1f} turns a second. For each turn: "
        f"{(after[0] - before[0]) / count:.1f} write transactions, {inserted / count:.1f} rows "
        f"inserted, {updated / count:.1f} updated, {(after[1] - before[1]) / count:.0f} bytes of "
        f"WAL; {len(sent) / count:.1f} Temporal events of {sum(map(len, sent)) / count:.0f} bytes."
    )
    assert inserted >= 8 * count  # a conversation, a turn and six messages
    assert not re.search(rb"charge|word1|tenant", b"".join(sent))
