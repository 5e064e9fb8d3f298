"""Without rich and prompt-toolkit a terminal gets plain lines, and is told once what it misses."""

import os
import subprocess
import sys

import pytest

pty = pytest.importorskip("pty")

PROGRAM = """
import sys
sys.modules["rich"] = sys.modules["prompt_toolkit"] = None
from agentloop import Agent
from agentloop.cli import _demo, main
from agentloop.testing import ScriptedModel
_demo._SECONDS_PER_READ = 0
_demo._LINES_PER_READ = 25
agent = Agent(ScriptedModel("Hello there."))
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize(
    ("arguments", "wanted", "notes"),
    [
        (["demo"], "compress api.log cleaned up", 1),
        (["chat", "__main__:agent"], "Hello there.", 1),
        (["show", "turn", "--store", "absent.db"], "agentloop: ", 0),
    ],
)
def test_a_command_on_a_terminal(arguments, wanted, notes, tmp_path):
    """`show` draws the same either way, so it has nothing to say."""
    ours, theirs = pty.openpty()
    os.write(ours, b"Hi\n/exit\n")
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    env = os.environ | {"TERM": "xterm", "NO_COLOR": "1"}
    command = [sys.executable, "-c", PROGRAM, *arguments]
    try:
        subprocess.run(command, cwd=tmp_path, env=env, timeout=60, **streams)
        os.set_blocking(ours, False)
        said = b"".join(iter(lambda: read_what_is_there(ours), b"")).decode()
    finally:
        os.close(ours)
        os.close(theirs)
    assert (wanted in said, said.count("agentloop[cli]"), "\x1b" in said) == (True, notes, False)


def read_what_is_there(descriptor):
    try:
        return os.read(descriptor, 4096)
    except BlockingIOError:
        return b""
