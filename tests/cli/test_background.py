"""How the commands show background calls and notices, and how a piped chat asks."""

import os
import runpy
import time

import pytest
import trio

from agentloop import StepStarted, ToolBackgrounded, ToolFinished, ToolStarted, open_scheduler
from agentloop.cli import main
from agentloop.cli._show import Timeline
from agentloop.store import open_store
from tests.cli.support import command

needs_chat = pytest.mark.skipif(os.name != "posix", reason="chat is not for Windows")
APP = """
import asyncio, math, trio
from agentloop import Agent, Deny, Limits, ToolContext, ToolError, tool
from agentloop.testing import Call, ScriptedModel, Wait

@tool(background_after=math.inf)
async def serve(ctx: ToolContext):
    ctx.started("Up.", daemon=True)
    while True:
        await ctx.emit("log", "GET")
        await trio.sleep(0.01)

waiting = trio.Event()

@tool(background_after=0)
async def tests():
    await waiting.wait()
    await trio.sleep(0.05)
    raise ToolError("2 failed")

script = [Call("serve"), Call("tests"), "Waiting.", ["Two ", Wait(0.05), "are red."]]

def reply(request):
    if len(script) == 2:
        waiting.set()
    return script.pop(0)

agent = Agent(ScriptedModel(reply), tools=[serve, tests])

@tool(needs_approval=True)
def pay(euros: int):
    return f"paid {euros}"

async def policy(ctx, pending):
    await asyncio.sleep(0)
    return Deny("Too much.") if pending.arguments["euros"] > 9 else None

def paying(*amounts):
    return [Call("pay", {"euros": euros}) for euros in amounts]

careful = Agent(ScriptedModel(paying(99, 1), "Done."), tools=[pay], ask=policy)
twice = Agent(ScriptedModel(paying(1, 2), "Done."), tools=[pay])
model = ScriptedModel(lambda _: paying(1))
limited = Agent(model, tools=[pay], limits=Limits(max_steps=2))
clerk = tool(twice.as_tool(name="clerk", description="Pays."), background_after=0)
model = ScriptedModel(lambda r: "Waiting." if r.messages[1:] else Call("clerk", {"prompt": "Go"}))
lead = Agent(model, tools=[clerk])

def abstain(ctx, pending):
    with open("asked", "a") as file:
        print(pending.name, file=file)

payer = Agent(ScriptedModel(paying(1), "Paid."), tools=[pay], ask=abstain)
model = ScriptedModel(Call("payer", {"prompt": "Go"}), "Done.")
sharing = Agent(model, tools=[payer.as_tool(name="payer", description="Pays.")], ask=abstain)
"""


@pytest.fixture(autouse=True)
def app(tmp_path, monkeypatch):
    (tmp_path / "site_app.py").write_text(APP)
    monkeypatch.chdir(tmp_path)


def test_run_prints_only_the_true_answer():
    """A daemon's log and its end do not turn the answer into a remark."""
    code, out, err = command("run", "site_app:agent", "Go")
    assert (code, out) == (0, "Two are red.\n")
    assert ("Waiting." in err, "Two" in err, "tests ->" in err) == (True, False, False)
    for line in ("tests goes on in the background", "tests (background) failed: 2 failed"):
        assert line in err
    assert "Notice to the model: Background call" in err


@needs_chat
def test_a_log_does_not_split_a_chats_replies():
    """Nor do two replies run together."""
    assert command("chat", "site_app:agent", stdin=b"Go\n")[:2] == (0, "Waiting.\nTwo are red.\n")


@needs_chat
def test_an_agents_own_ask_goes_first():
    """On its own loop."""
    code, _, err = command("chat", "site_app:careful", "--runs-on", "asyncio", stdin=b"Go\ny\n")
    assert (code, err.count("needs approval")) == (0, 1)
    assert ("Too much." in err, "paid 1" in err, "paid 99" in err) == (True, True, False)


@needs_chat
def test_an_ask_that_a_subagent_shares_is_asked_once(tmp_path):
    """Then the person is."""
    code, _, err = command("chat", "site_app:sharing", stdin=b"Go\ny\n")
    assert (code, err.count("needs approval")) == (0, 1)
    assert (tmp_path / "asked").read_text() == "pay\n"


@needs_chat
def test_an_approval_resets_no_limit():
    """It is still the same turn."""
    code, _, err = command("chat", "site_app:limited", stdin=b"Go\ny\ny\n")
    assert (code, "max_steps" in err) == (1, True)


@needs_chat
def test_the_end_of_input_denies_a_whole_reply_and_bad_input_ends_the_chat():
    """The lines after a bad answer must not become prompts."""
    code, out, err = command("chat", "site_app:twice", stdin=b"Go\n")
    assert (code, out, "paid" in err) == (0, "Done.\n", False)
    code, out, err = command("chat", "site_app:twice", stdin=b"Go\n\0\ny\n")
    assert (code, out, "is not text" in err) == (2, "", True)


@needs_chat
def test_a_background_subagent_is_asked_about():
    """By its path."""
    code, _, err = command("chat", "site_app:lead", stdin=b"Go\ny\nn\n")
    assert (code, err.count("clerk > pay needs approval")) == (0, 2)
    assert ("clerk (background) > pay -> paid 1" in err, "paid 2" in err) == (True, False)


def test_history_and_show(capsys, monkeypatch):
    """A notice is not the user's, and a call does not end with its step."""
    app, start = runpy.run_path("site_app.py"), time.time()
    # Only the last reply takes any time, so that no load can change the chart.
    monkeypatch.setattr(time, "time", lambda: start if app["script"] else start + 0.5)

    async def fill():
        async with open_store("chat.db") as store, open_scheduler(store=store) as scheduler:
            for name in ("agent", "lead"):
                await (await scheduler.start_turn(app[name], "Go", turn_id=name)).wait()

    def rows(*arguments):
        assert main([*arguments, "--store", "chat.db"]) == 0
        return capsys.readouterr().out.splitlines()

    trio.run(fill)
    history = [row.split(maxsplit=3)[2:] for row in rows("history", "agent")]
    assert [text for role, text in history if role == "user"] == ["Go"]
    assert [text.split()[1] for role, text in history if role == "tool"] == ["[background]"] * 2
    assert [text[-20:] for role, text in history if role == "notice"] == ["has failed: 2 failed"]
    assert "[paused at pay(" in "".join(rows("history", "lead"))
    chart = {row.split()[0]: row for row in rows("show", "agent") if row}
    assert chart["tests"].endswith(" background, error")
    assert chart["serve"].endswith(" background, interrupted")
    assert chart["serve"].rindex("█") > chart["tests"].rindex("█")
    assert any(row.endswith(" background, paused") for row in rows("show", "lead"))


def test_the_time_after_a_crash_is_not_drawn_as_work():
    """The next owner reports the lost calls, perhaps much later."""
    timeline, calls = Timeline(), [{"call_id": each, "name": "tests"} for each in "ab"]
    timeline.add(StepStarted(), 0)
    for call in calls:
        timeline.add(ToolStarted(**call, arguments={}), 1)
        timeline.add(ToolBackgrounded(**call), 2)
    for call in calls:
        timeline.add(ToolFinished(**call, status="interrupted", content=()), 3600)
    assert [span.end for span in timeline.spans[0].children] == [2, 2]
