"""`may_answer` and `max_turns_per_caller`."""

import asyncio

import httpx
import pytest
import trio

from agentloop import Agent, ConfigError, Deny, open_scheduler, tool
from agentloop.asgi import Caller, create_app
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel
from tests.asgi.support import history, post, refusal, resume, say, serving, text_in
from tests.asgi.test_threads import by_header, counting, refunding, stop


async def start_slow(client, thread, user="ann"):
    body = say("slow", thread=thread)
    async with client.stream("POST", "/", json=body, headers={"user": user}) as response:
        return response.status_code


async def test_one_forbidden_answer_leaves_all_pending(tmp_path):
    """Nothing runs, even the allowed call, and a hook that raises allows nothing."""
    paid = []

    @tool(needs_approval=True)
    async def refund(euros: int) -> None:
        paid.append(euros)

    async def may_answer(caller, call, answer):
        return isinstance(answer, Deny) or (answer.arguments or call.arguments)["euros"] < 100

    def answering(**payloads):
        return say(run="r2", resume=[resume(*each)["resume"][0] for each in payloads.items()])

    calls = [Call("refund", {"euros": 5}, id="small"), Call("refund", {"euros": 500}, id="large")]
    agent, yes = Agent(ScriptedModel(calls, "Done."), tools=[refund]), {"approved": True}
    async with serving(agent, tmp_path, may_answer=may_answer) as client:
        await post(client, say())
        for body, status in [
            (answering(small=yes, large=yes), 403),
            (answering(small={**yes, "arguments": {"euros": 5000}}), 403),
            (answering(small={**yes, "arguments": {"euros": "5000"}}), 500),
        ]:
            assert refusal(await client.post("/", json=body))[0] == status
        assert (paid, len((await history(client))["turn"]["interrupts"])) == ([], 2)
        await post(client, answering(small=yes, large={"approved": False}))
    assert paid == [5]


async def test_a_burst_stays_within_the_limit_which_outlives_the_app(tmp_path):
    """Others are served meanwhile, a repeat is not refused, and an ended turn frees its place."""
    options, statuses = {"authenticate": by_header, "max_turns_per_caller": 3}, []

    async def start(thread):
        statuses.append(await start_slow(client, thread))

    async with serving(counting(), tmp_path, **options) as client:
        await start("t")
        async with trio.open_nursery() as nursery:
            for thread in "abcdefgh":
                nursery.start_soon(start, thread)
        assert sorted(statuses) == [200] * 3 + [429] * 6
        assert [await start_slow(client, "t", user) for user in ("ann", "an", "anne")] == [200] * 3
        async with serving(counting(), tmp_path, **options) as other:
            assert refusal(await other.post("/", json=say(thread="z"))) == (429, "too_many_turns")
            await stop(client)
            assert text_in(await post(other, say(thread="z"))) == "a1"
        await stop_all(client.store)


async def stop_all(store):
    for conversation in await store.read_conversations():
        await store.request_stop((await store.latest_turn(conversation)).id)


@pytest.mark.parametrize(("user", "admitted"), [("ann", 3), ("anonymous", 5)])
async def test_the_default_limit_is_a_share_of_the_scheduler(tmp_path, user, admitted):
    """It does not bind the caller who stands for everyone."""
    admission = {"max_turns": 15}
    async with serving(counting(), tmp_path, admission=admission, authenticate=by_header) as client:
        assert [await start_slow(client, x, user) for x in "abcde"].count(200) == admitted
        await stop_all(client.store)


@pytest.mark.parametrize("option", [{"max_turns_per_caller": 0}, {"may_answer": True}])
def test_bad_options_are_named(option):
    """When the app is made, and not at its first request."""
    with pytest.raises(ConfigError, match=next(iter(option))):
        create_app(counting(), scheduler=lambda: None, **option)


def test_the_rules_and_routes_work_on_asyncio(tmp_path):
    """`may_answer` runs on the server's own loop."""

    async def may_answer(caller, call, answer):
        await asyncio.sleep(0)
        return isinstance(answer, Deny)

    async def main():
        async with open_store(tmp_path / "db") as store, open_scheduler(store=store) as scheduler:
            options = {"allow_edits": True, "may_answer": may_answer, "max_turns_per_caller": 1}
            app = create_app(refunding([], "Fine.", "Hello."), scheduler=scheduler, **options)
            transport = httpx.ASGITransport(app)
            async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
                await post(client, say())
                approval = await client.post("/", json=resume("c", {"approved": True}))
                assert refusal(approval) == (403, "answer_forbidden")
                assert text_in(await post(client, resume("c", {"approved": False}))) == "Fine."
                assert text_in(await post(client, say("Edited", run="r3"))) == "Hello."
                assert (await client.get("/threads")).json()["threads"][0]["title"] == "Edited"
                assert (await client.delete("/threads/t")).status_code == 204

    asyncio.run(main())


async def test_authenticate_may_be_sync(tmp_path):
    """As `may_answer` may, and it can still refuse."""

    def authenticate(request):
        return Caller("ann") if "user" in request.headers else None

    async with serving(Agent(ScriptedModel("Hi.")), tmp_path, authenticate=authenticate) as client:
        assert refusal(await client.post("/", json=say())) == (401, "unauthorized")
        assert text_in(await post(client, say(), headers={"user": "ann"})) == "Hi."
