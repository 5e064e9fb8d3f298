import json
import os
import shlex
import subprocess
import sys

import pytest
import trio

from agentloop import Agent, ImagePart, open_scheduler
from agentloop.cli import main
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel

HOSTILE = "a\x1b[2J\x9b\x7f\u202e\r\nb é🙂"


async def echo(text: str) -> str:
    return text


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("history") / "chat.db"

    async def fill():
        async with open_store(path) as store, open_scheduler(store=store) as scheduler:
            for name, prompt, replies in [
                ("c1", "Hi", [Call("echo", {"text": "x"}), "Done."]),
                ("c1", ["Look", ImagePart(b"123", "image/png")], [HOSTILE]),
                ("-it's", "Hi", ["Hello."]),
                ("-a b", "Hi", ["Hello."]),
            ]:
                agent = Agent(ScriptedModel(*replies), tools=[echo])
                turn_id = f"{name}.{len(replies)}"
                turn = await scheduler.start_turn(
                    agent, prompt, conversation_id=name, turn_id=turn_id
                )
                await turn.wait()

    trio.run(fill)
    return str(path)


@pytest.fixture
def history(path, capsys):
    def run(*flags, code=0):
        assert main(["history", "--store", path, *flags]) == code
        out, err = capsys.readouterr()
        return out.splitlines(), err

    return run


def test_one_row_for_each_message(history):
    """Each has its position and turn, and no control character."""
    assert history("c1", "--page-size", "4") == (
        [
            "1    c1.2  user       Hi",
            '2    c1.2  assistant  echo({"text":"x"})',
            "3    c1.2  tool       echo [ok] x",
            "4    c1.2  assistant  Done.",
            "5    c1.1  user       Look [image/png, 3 bytes]",
            r"6    c1.1  assistant  a\x1b[2J\x9b\x7f\u202e\r\nb é🙂",
        ],
        "",
    )


@pytest.mark.parametrize(("what", "limit"), [(["c1"], 4), ([], 1)])
def test_the_hint_goes_on_where_the_limit_cut(history, what, limit):
    """Pasted into a shell, it gives the rest; a limit that cuts nothing gives no hint."""
    everything, _ = history(*what)
    first, hint = history(*what, "--limit", str(limit), "--page-size", "3")
    rest, _ = history(*what, shlex.split(hint)[-1])
    assert (len(first), first + rest) == (limit, everything)
    assert history(*what, "--limit", str(len(everything))) == (everything, "")


def test_conversations_are_listed(history):
    """In order, plainly or as JSON."""
    assert history()[0] == ["-a b", "-it's", "c1"]
    assert json.loads(history("--json")[0][1]) == {"conversation_id": "-it's"}


def test_json_is_exact_and_safe(history):
    """Control characters are escaped in a way that JSON reads back."""
    (line,), _ = history("c1", "--json", "--cursor", "5")
    row = json.loads(line)
    assert line.isprintable()
    assert (row["position"], row["turn_id"]) == (6, "c1.1")
    assert row["message"]["content"][0]["text"] == HOSTILE


def test_mistakes_are_named(history, tmp_path):
    """A missing file is not created."""
    assert "no conversation 'c2'" in history("c2", code=1)[1]
    assert "--cursor" in history("c1", "--cursor", "9" * 30, code=2)[1]
    assert "typo.db" in history("--store", str(tmp_path / "typo.db"), code=1)[1]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(os.name != "posix", reason="needs EPIPE")
def test_a_closed_pipe_is_quiet(path):
    """As with `history | head`."""
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-W", "error", "-m", "agentloop", "history", "c1", "--store", path]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
