"""A provider's searches and sources, in each command."""

import io
import sys
import types

import pytest
import trio

from agentloop import Agent, Citation, HostedToolCalled, TextPart, open_scheduler
from agentloop.cli import main
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel
from tests.cli.support import piped_stdin

TIDES = Citation("https://tides.example/é\x1b\\\x07", "Tides\x1b[2J\nnow", 0, 2)
SHOWN = r"Tides\x1b[2J now <https://tides.example/é\x1b\\x07>"
SEARCH = 'web_search {"query":"tides"}'


def ping() -> str:
    return "pong"


@pytest.fixture
def agent(monkeypatch):
    first = [TextPart("Hm.", citations=[Citation("http://first.example")]), Call("ping")]
    search = HostedToolCalled(name="web_search", arguments={"query": "tides"})
    model = ScriptedModel(first, ["Well. ", search, TextPart("Noon.", citations=[TIDES, TIDES])])
    agent = Agent(model, tools=[ping])
    monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(agent=agent))
    monkeypatch.setattr(sys, "path", sys.path[:])
    return agent


def test_run_keeps_them_out_of_the_answer(agent, capsys):
    """Each step's sources are listed once, and text before a search is not shown twice."""
    assert main(["run", "mine:agent", "go"]) == 0
    out, err = capsys.readouterr()
    assert out == "Well. Noon.\n"
    wanted = ["Source: <http://first.example>", f"  {SEARCH}", f"Source: {SHOWN}"]
    assert err.splitlines()[-3:] == wanted


def test_chat_links_them_on_a_terminal(agent, monkeypatch):
    """Neither the title nor the address can end the link's escape, or start another."""

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    with piped_stdin(b"go\n"):
        assert main(["chat", "mine:agent"]) == 0
    link = f"\x1b]8;;https://tides.example/%C3%A9%1B\\%07\x1b\\Source: {SHOWN}\x1b]8;;\x1b\\"
    assert screen.getvalue().endswith(f"\x1b[2m{link}\x1b[0m\n")


def test_history_and_show(agent, tmp_path, capsys):
    """One reads the stored messages, and the other the journal."""
    url = f"sqlite:///{tmp_path}/chats.db"

    async def converse():
        async with open_store(url) as store, open_scheduler(store=store) as scheduler:
            async with scheduler.open_turn(agent, "go", conversation_id="c") as turn:
                await turn.wait()
            return (await store.latest_turn("c")).id

    turn_id = trio.run(converse)
    assert main(["history", "--store", url, "c"]) == 0
    row = capsys.readouterr().out.splitlines()[-1]
    assert (f"[{SEARCH}] Well." in row, row.endswith(f"Noon. [source: {SHOWN}]")) == (True, True)
    assert main(["show", "--store", url, turn_id]) == 0
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "step 1: cites <http://first.example>",
        f"step 2: {SEARCH}",
        f"step 2: cites {SHOWN}",
    ]
