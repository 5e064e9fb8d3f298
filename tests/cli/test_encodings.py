"""The command says when it guessed an encoding, and --encoding replaces the guess."""

import json
import os
import subprocess
import sys

import pytest

from tests.cli.support import command

pytestmark = pytest.mark.skipif(os.name != "posix", reason="chat needs POSIX")
APP = """
from agentloop import Agent
from agentloop.testing import ScriptedModel
agent = Agent(ScriptedModel(lambda request: request.messages[-1].text))
"""
REMEDY = "read as Windows-1252. Choose another with --encoding"


@pytest.fixture
def agentloop(tmp_path, monkeypatch):
    (tmp_path / "app.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    return lambda name, *flags, stdin=b"go": command(name, "app:agent", *flags, stdin=stdin)


@pytest.mark.parametrize("name", ["run", "chat"])
def test_standard_input(agentloop, name):
    """The flag that the note names gives the right text, and no note, blank lines included."""
    data = "Привет\n\n".encode("cp1251")
    assert REMEDY in agentloop(name, stdin=data)[2]
    assert agentloop(name, "--encoding", "windows-1251", stdin=data) == (0, "Привет\n", "")


def test_mcp_config(agentloop, tmp_path):
    """The server's name comes back in the error about it."""
    config = json.dumps({"mcpServers": {"Привет": {}}}, ensure_ascii=False)
    (tmp_path / "mcp.json").write_text(config, "cp1251")
    assert REMEDY in agentloop("run", "--mcp-config", "mcp.json")[2]
    err = agentloop("run", "--mcp-config", "mcp.json", "--encoding", "cp1251")[2]
    assert ("Привет" in err, REMEDY in err) == (True, False)


@pytest.mark.parametrize("name", ["run", "chat"])
@pytest.mark.parametrize(
    ("saved", "named"),
    [("utf-16-le",) * 2, ("iso2022_jp",) * 2, ("utf-16", "cp1251"), ("utf-8-sig", "cp1251")],
)
def test_only_a_byte_order_mark_wins_over_the_flag(agentloop, name, saved, named):
    """The flag is obeyed even if the bytes are also valid UTF-8."""
    assert agentloop(name, "--encoding", named, stdin="Привет".encode(saved)) == (0, "Привет\n", "")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_only_a_byte_order_mark(agentloop, encoding):
    """It is empty input, and nothing is logged about it."""
    assert agentloop("run", "Hi", "-", stdin="".encode(encoding))[::2] == (0, "")


@pytest.mark.parametrize(
    ("line", "data", "reason"),
    [
        ("run --encoding hex", b"a", "such as cp1251"),
        ("run --encoding cp1251", b"\xcf\x98", "is not text in cp1251"),
        ("chat --encoding cp1251", b"\xcf\x98", "is not text in cp1251"),
        ("run", b"ab\0c", "is not text"),
        ("run", b"caf\xe9 \x81 ok", "is not text"),
        ("run", "Привет".encode("utf-16")[:-1], "is not text"),
    ],
)
def test_refusals(agentloop, line, data, reason):
    """Nothing is sent to the model."""
    status, out, err = agentloop(*line.split(), stdin=data)
    assert (status, out, reason in err) == (2, "", True)


@pytest.mark.parametrize("words", [["run", "é日"], ["run"], ["chat"]])
def test_an_ascii_locale_loses_nothing_on_a_pipe(tmp_path, words):
    """Neither in an argument, nor on standard input or output."""
    (tmp_path / "app.py").write_text(APP)
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
    line = [sys.executable, "-m", "agentloop", words[0], "app:agent", *words[1:]]
    done = subprocess.run(
        line, input="é日".encode(), capture_output=True, cwd=tmp_path, env=os.environ | env
    )
    assert done.stdout.decode() == "é日\n"
