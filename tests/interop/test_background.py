"""npm's AG-UI and AI SDK clients, with calls that go on in the background."""

import json

import pytest
import trio

from agentloop import Deny
from agentloop.testing import Call, Wait
from tests.asgi.support import history, serving
from tests.asgi.test_background import BUILD, building, delegating, outcomes
from tests.interop.test_agui import AG_UI
from tests.interop.test_ai_sdk import HI, agreed, drive, gist  # noqa: F401

BUILT, PAID = ("build", "output-available", "41 passed"), ("refund", "output-available", "paid")
SLOWLY = ["Wait", Wait(0.2), "ing."]  # so that the outcome comes in mid-sentence
APPROVE = """while (agent.pendingInterrupts.length) await run({ resume: agent.pendingInterrupts.map(
  ({ id }) => ({ interruptId: id, status: "resolved", payload: { approved: true } })) });"""


def approving(*ids):
    return HI + "".join(f"await approve({id!r}); await look();" for id in ids)


@pytest.mark.parametrize("make", [lambda: building(BUILD, SLOWLY, "Green."), delegating])
async def test_ag_ui(node, node_modules, tmp_path, make):
    script = AG_UI % f"await run(); {APPROVE}"
    async with serving(make(), tmp_path) as client:
        command = [node, "--input-type=module", "--eval", script, str(client.base_url)]
        done = await trio.run_process(
            command, cwd=node_modules.parent, capture_stdout=True, capture_stderr=True, check=False
        )
        stored = (await history(client))["messages"]
    assert (done.returncode, done.stderr.decode()) == (0, "")
    shown = json.loads(done.stdout)["messages"]
    assert sorted(outcomes(shown)) == sorted(outcomes(stored)) != []
    assert shown[-1]["content"] == stored[-1]["content"]


async def test_an_outcome_in_the_middle_of_a_step_that_pauses(drive):  # noqa: F811
    agent = building(BUILD, [*SLOWLY, Call("refund", id="r")], "Green.")
    asked, done = agreed(await drive(agent, approving("r")))
    assert asked[1] == [BUILT, "Waiting.", ("refund", "approval-requested", None)]
    assert done[1] == [BUILT, "Waiting.", PAID, "Green."]


async def test_a_subagent_that_pauses_twice(drive):  # noqa: F811
    seen = await drive(delegating(), approving("c/r1", "c/r2"))
    first, _, done = shown = [gist(look["shown"]) for look in seen["looks"]]
    assert (shown, seen["errors"]) == ([gist(look["stored"]) for look in seen["looks"]], [])
    assert first[1][0] == ("clerk", "input-available", None)
    assert done[1] == [
        ("clerk", "output-available", "Paid twice."),
        "Waiting.",
        PAID,
        PAID,
        "Done.",
    ]


async def test_a_daemon_and_a_denial_by_ask(drive):  # noqa: F811
    async def ask(ctx, pending):
        return Deny("No.")

    seen = await drive(building(Call("serve"), Call("refund"), "Done.", ask=ask), HI)
    calls = [("serve", "output-error", None), ("refund", "output-denied", None)]
    assert (agreed(seen), seen["posts"]) == ([[["Hi"], [*calls, "Done."]]], 1)
