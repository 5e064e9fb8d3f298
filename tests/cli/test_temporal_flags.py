"""The usual mistakes with `worker` and `serve --temporal`. None needs a Temporal server."""

import os
import socket
import sys

import pytest

from agentloop.cli import main

APP = """
from agentloop import Agent
from agentloop.testing import ScriptedModel

agent = Agent(ScriptedModel(), deps_type=dict)

def deps(metadata): return {}
def takes_nothing(): return {}
"""
WORKER = ["worker", "app.py:agent", "--store", "chat.db"]
SERVE = ["serve", "app.py:agent", "--port", "0", "--store", "chat.db"]
EITHER = pytest.mark.parametrize("command", [[*WORKER, "--deps", "app.py:deps"], SERVE])


@pytest.fixture
def fail(tmp_path, monkeypatch, capsys):
    """Runs a command against a port that is ours, and on which nothing listens."""
    (tmp_path / "app.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    for name in list(os.environ):
        if name.startswith("TEMPORAL_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "absent.toml"))

    def fail(*arguments, code=2, scheme=""):
        address = f"{scheme}127.0.0.1:{reserved.getsockname()[1]}"
        try:
            status = main([*arguments, "--temporal", address])
        except SystemExit as refusal:
            status = refusal.code
        out, err = capsys.readouterr()
        assert (status, out) == (code, ""), err
        return err

    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield fail
    sys.modules.pop("app", None)


@EITHER
def test_a_missing_sdk_names_the_extra(fail, monkeypatch, tmp_path, command):
    """And no store is created."""
    monkeypatch.setitem(sys.modules, "temporalio.envconfig", None)
    assert "agentloop[temporal]" in fail(*command)
    assert not (tmp_path / "chat.db").exists()


@EITHER
def test_advice_names_flags_and_variables(fail, command):
    """Which a user has in place of the library's keywords."""
    message, advice = fail(*command, code=1).splitlines()
    assert "Could not connect to Temporal at 127.0.0.1:" in message
    assert "TEMPORAL_API_KEY" in advice
    assert "--temporal" in fail(*command, scheme="http://")
    assert "--task-queue: give" in fail(*command, "--task-queue", "a\nb")
    assert "--namespace: give" in fail(*command, "--namespace", "a\nb")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (WORKER, "Pass --deps module:function"),
        ([*WORKER, "--deps", "deps"], "module:function"),
        ([*WORKER, "--deps", "app.py:absent"], "does not name a function"),
        ([*WORKER, "--deps", "app.py:takes_nothing"], "one parameter"),
        ([*WORKER, "--task-queue", ""], "--task-queue: it is empty"),
        ([*WORKER, "--temporal", ""], "--temporal: it is empty"),
        (WORKER[:-2], "required: --store"),
        (SERVE[:-2], "pass the --store that the workers have"),
    ],
)
def test_bad_flags_are_refused_first(fail, tmp_path, arguments, advice):
    """Before a store is created."""
    assert advice in fail(*arguments)
    assert not (tmp_path / "chat.db").exists()
