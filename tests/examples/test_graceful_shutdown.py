"""The SIGTERM example drains."""

import subprocess
import sys

from examples import graceful_shutdown


def test_sigterm_finishes_the_short_turn_and_stops_the_long_one():
    """The reason reaches the tool, and the exit code is 0."""
    command = [sys.executable, graceful_shutdown.__file__]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("Running")
        process.terminate()
        lines = process.stdout.read().splitlines()
    assert lines == ["long: cleaning up because of SIGTERM", "short: completed", "long: stopped"]
    assert process.returncode == 0
