"""How the commands show handoffs, nested pauses, cost, refusals and a final tool's answer."""

import os
import runpy

import pytest
import trio

from agentloop import open_scheduler
from agentloop.cli import main
from agentloop.store import open_store
from tests.cli.support import command

APP = """
from agentloop import Agent, GuardError, Usage, tool
from agentloop.hooks import Guard
from agentloop.models import Price
from agentloop.testing import Call, ScriptedModel

def calling(*calls):
    replies = [[call, Usage(input_tokens=1000)] for call in calls]
    return ScriptedModel(*replies, price=Price(input=2, output=0))

async def on_topic(ctx, message):
    if "poem" in message.text:
        raise GuardError("Orders only.")

refund = tool(lambda: "Refunded.", name="refund", needs_approval=True, final=True)
clerk = Agent(calling(Call("refund")), name="clerk", tools=[refund])
receipt = tool(lambda: "Receipt 7.", name="receipt", final=True)
steps = calling(Call("clerk", {"prompt": "Go."}), Call("receipt"))
billing = Agent(steps, name="billing", tools=[clerk.as_tool(), receipt])
agent = Agent(calling(Call("transfer_to_billing")), handoffs=[billing])
final = Agent(calling(Call("receipt")), tools=[receipt])
guarded = Agent(ScriptedModel(lambda _: "Yes."), hooks=[Guard(prompt=on_topic)])
"""


@pytest.fixture(autouse=True)
def app(tmp_path, monkeypatch):
    (tmp_path / "desk.py").write_text(APP)
    monkeypatch.chdir(tmp_path)


def test_run_prints_a_final_tools_answer():
    """The cost stays off standard output."""
    code, out, err = command("run", "desk:final", "Hi")
    assert (code, out) == (0, "Receipt 7.\n")
    assert "Cost: $0.002000" in err


def test_run_names_only_the_inner_call_as_not_run():
    """The call around it has begun."""
    code, _, err = command("run", "desk:agent", "Hi")
    assert (code, err.count("Not run")) == (3, 1)
    assert "Not run (approval): clerk > refund" in err


@pytest.mark.skipif(os.name != "posix", reason="chat is not for Windows")
def test_chat_asks_for_a_nested_approval_and_outlives_a_refusal():
    """There is nothing to retry after a refused prompt."""
    code, out, err = command("chat", "desk:agent", stdin=b"Hi\ny\n")
    assert (code, out) == (0, "Receipt 7.\n")
    for line in ("Handed off to billing.", "clerk > refund needs approval", "Cost: $0.008000"):
        assert line in err
    code, out, err = command("chat", "desk:guarded", stdin=b"A poem\n/retry\nMy order?\n")
    assert (code, out) == (1, "Yes.\n")
    assert "Refused: Orders only." in err


def test_history_and_show(capsys):
    """A paused call is not drawn as interrupted."""
    desk = runpy.run_path("desk.py")

    async def fill():
        async with open_store("chat.db") as store, open_scheduler(store=store) as scheduler:
            for name in ("agent", "guarded"):
                await (await scheduler.start_turn(desk[name], "A poem", turn_id=name)).wait()

    def printed(*arguments):
        assert main([*arguments, "--store", "chat.db"]) == 0
        return capsys.readouterr().out

    trio.run(fill)
    assert "[paused at refund({})]" in printed("history", "agent")
    chart = printed("show", "agent")
    for text in ("cost: $0.006000", "pending: clerk > refund", " to billing\n", " paused\n"):
        assert text in chart
    assert "interrupted" not in chart
    assert "refused: Orders only." in printed("show", "guarded")
