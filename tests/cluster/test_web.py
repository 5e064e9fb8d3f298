"""The web app's threads and limits, with Temporal's client and PostgreSQL."""

import trio

from agentloop import ConfigError
from agentloop.asgi import Caller, create_app
from tests.asgi.support import events_of, history, host, post, say, text_in
from tests.asgi.test_rules import start_slow, stop_all
from tests.asgi.test_threads import by_header, counting, shown
from tests.cluster.in_process import Rig


async def test_queued_turns_count_and_threads_are_edited_listed_and_deleted(temporal, url):
    """With no worker yet, a burst fills the caller's share, which a restart does not clear."""
    rig, agent, statuses = Rig(temporal, url), counting(), []
    options = {"authenticate": by_header, "allow_edits": True, "max_turns_per_caller": 2}

    async def start(thread):
        statuses.append(await start_slow(web, thread))

    async with rig.client() as client, host(create_app(agent, scheduler=client, **options)) as web:
        await start("t")
        async with trio.open_nursery() as nursery:
            for thread in "abcd":
                nursery.start_soon(start, thread)
    assert sorted(statuses) == [200, 200, 429, 429, 429]

    async with rig.client() as client, host(create_app(agent, scheduler=client, **options)) as web:
        assert await start_slow(web, "z") == 429
        turn = (await history(web))["turn"]
        assert (turn["status"], turn["isResuming"]) == ("queued", False)
        assert (await web.delete("/threads/t")).status_code == 409
        await stop_all(client.store)
        events_of(await web.get("/threads/t/events"))
        assert await shown(web) == ["slow", "<stopped>"]
        async with rig.worker(agent):
            assert text_in(await post(web, say("Edited", run="edit"))) == "a1"
        assert await shown(web) == ["Edited", "a1"]
        assert [x["title"] for x in (await web.get("/threads")).json()["threads"]] == [
            "Edited",
            "slow",
        ]
        assert (await web.delete("/threads/t")).status_code == 204


async def test_a_callers_own_agent_is_refused(temporal, url, caplog):
    """A worker would run its own instead, on the operator's key."""
    caller = Caller("ann", agent=counting())
    async with Rig(temporal, url).client() as client:
        app = create_app(counting(), scheduler=client, authenticate=lambda request: caller)
        async with host(app) as web:
            assert (await web.post("/", json=say())).status_code == 500
        assert await client.store.list_conversations() == []
    assert [x.exc_info[0] for x in caplog.records if x.exc_info] == [ConfigError]
