"""Ctrl-C ends a program, wherever it lands."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("arguments", [["scheduled", ""], ["stored", "store/_recorder"]])
def test_ctrl_c_is_raised_from_every_line(arguments):
    """In a background turn, a waiting one and one in a block. It never hangs and is never lost."""
    script = Path(__file__).with_name("ctrl_c.py")
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
