"""The released commands, flags and routes. Add to these tables; never change or remove."""

import re

import pytest

from agentloop import Agent
from agentloop.cli import main
from agentloop.testing import ScriptedModel
from tests.asgi.support import history, post, refusal, say, serving

MODEL = "--model MODEL, --base-url URL, --api-key-env NAME"
AGENT = f"{MODEL}, --instructions TEXT, --mcp-config FILE, --runs-on LOOP"
SERVICE = (
    "--store URL, --grace SECONDS, --temporal HOST:PORT, --task-queue NAME, --namespace NAME, "
    "--runs-on LOOP"
)
FLAGS = {
    "run": f"{AGENT}, --encoding NAME, --json",
    "chat": f"{AGENT}, --encoding NAME, --history-file FILE",
    "acp": f"{AGENT}, --encoding NAME, --store URL",
    "serve": f"{SERVICE}, --port N, --host HOST, --token-env NAME, --allow-origin ORIGIN, "
    "--allow-edits",
    "worker": f"{SERVICE}, --deps module:function, --max-turns N",
    "history": "--store URL, --limit N, --page-size N, --cursor CURSOR, --json",
    "show": "--store URL",
    "demo": MODEL,
}
ROUTES = {
    "/": "POST",
    "/threads": "GET",
    "/threads/t/turn": "GET",
    "/threads/t/events": "GET",
    "/threads/t/messages": "GET",
    "/threads/t/stop": "POST",
}


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("PYTHON_COLORS", "0")

    def printed(*arguments):
        with pytest.raises(SystemExit):
            main(arguments)
        return "".join(capsys.readouterr())

    return printed


def flags_in(text):
    return set(re.findall(r"^  (--\S+(?: \S+)?)", text, re.MULTILINE))


def test_the_commands(printed):
    """And the one flag that needs none."""
    text = printed("--help")
    assert set(re.findall(r"^    (\w+)", text, re.MULTILINE)) == FLAGS.keys()
    assert flags_in(text) == {"--version"}


@pytest.mark.parametrize("command", FLAGS)
def test_each_commands_flags(printed, command):
    """With whether each takes a value."""
    assert flags_in(printed(command, "--help")) == set(FLAGS[command].split(", "))


def test_flags_cannot_be_abbreviated(printed):
    """Or every prefix would be released too."""
    assert "unrecognized arguments: --lim" in printed("history", "--store", "absent", "--lim=1")


async def test_the_routes_and_their_fields(tmp_path):
    """Each takes one method, and the JSON that is ours keeps its names."""
    async with serving(Agent(ScriptedModel("Hello.")), tmp_path) as client:
        await post(client, say())
        for path, method in ROUTES.items():
            response = await client.put(path)
            assert refusal(response) == (405, "method_not_allowed")
            assert response.headers["allow"] == method
            assert (await client.request(method, path, json=say())).status_code == 200
        assert response.json()["error"].keys() == {"code", "message", "nextAction"}
        page = await history(client, params={"cursor": "0", "limit": "1"})
        assert page.pop("version")
        assert page == {
            "endings": [],
            "messages": [{"id": "m1", "role": "user", "content": "Hi"}],
            "nextCursor": "1",
            "turn": {
                "runId": "r1",
                "status": "completed",
                "interrupts": [],
                "pendingToolCallIds": [],
                "lastEventId": None,
                "error": None,
                "isResuming": False,
                "isStopping": False,
            },
        }
