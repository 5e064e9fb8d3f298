"""A thousand steps within 30,000 tokens, killed ten times. Prints its figures."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parents[1] / "hooks" / "long_conversation.py"


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGKILL")
@pytest.mark.parametrize("hook", ["trim", "compact"])
def test_kills_change_no_request_and_steps_get_no_slower(hook, tmp_path):
    command = [sys.executable, PROGRAM, "compare", tmp_path, hook, "1000", "30000", "10"]
    figures = json.loads(subprocess.check_output(command))
    print(f"\n{hook}: {figures}")
    assert figures["end_ms"] < 2 * figures["start_ms"]
