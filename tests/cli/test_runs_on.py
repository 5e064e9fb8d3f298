"""`--runs-on asyncio`: the commands run an agent that was written for asyncio, unchanged."""

import os

import pytest

from tests.cli.support import command
from tests.cli.test_serve import body, serving

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs chat and signals")

APP = """
import asyncio
from agentloop import Agent, ToolResultMessage
from agentloop.testing import Call, ScriptedModel

loops = []

async def nap():
    await asyncio.sleep(0.001)
    loops.append(asyncio.get_running_loop())
    return f"Naps: {len(loops)}. Loops: {len(set(loops))}."

async def instruct(deps):
    return await asyncio.sleep(0.001, "Nap.")

def reply(request):
    last = request.messages[-1]
    return last.text if isinstance(last, ToolResultMessage) else Call("nap")

plain = Agent(ScriptedModel(reply), tools=[nap])
agent = plain.replace(instructions=instruct)
"""


@pytest.fixture(autouse=True)
def app(tmp_path, monkeypatch):
    (tmp_path / "napper.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("AGENTLOOP_TOKEN", raising=False)


@pytest.mark.parametrize("target", ["napper:plain", "napper:agent"])
def test_the_wrong_loop_names_the_flag(target):
    """Whether a tool fails or the turn does. The flag then mends it."""
    assert "pass --runs-on asyncio" in command("run", target, "Hi")[2]
    assert command("run", target, "Hi", "--runs-on", "asyncio")[:2] == (0, "Naps: 1. Loops: 1.\n")


def test_a_chats_turns_share_one_loop():
    """So a tool may keep a client from one turn to the next."""
    code, out, _ = command("chat", "napper:agent", "--runs-on", "asyncio", stdin=b"Hi\nAgain\n")
    assert (code, out.splitlines()[-1]) == (0, "Naps: 2. Loops: 1.")


def test_serve_keeps_its_server_on_trio():
    """Only the agent's code moves."""
    with serving("napper:agent", "--runs-on", "asyncio") as (process, client):
        client.post("/", json=body("first"))
        assert "Naps: 2. Loops: 1." in client.post("/", json=body("second")).text
        process.terminate()
        assert process.wait(30) == 0
