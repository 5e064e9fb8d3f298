"""`agentloop acp`, driven by the official npm client, and ended by a signal."""

import asyncio
import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.test_acp import Editor, assert_reaped

HERE = Path(__file__).parent


def test_a_stop_an_approval_and_a_restart(node, node_modules, tmp_path):
    (tmp_path / "node_modules").symlink_to(node_modules)
    script = shutil.copy(HERE / "acp_client.mjs", tmp_path)
    target = f"{HERE.parent / 'cli' / 'acp_app.py'}:agent"
    server = [sys.executable, "-m", "agentloop", "acp", target, "--store", tmp_path / "acp.db"]
    done = subprocess.run(
        [node, script, tmp_path, *server], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    # The client logs any message that its schema refuses.
    assert [line for line in done.stderr.splitlines() if not re.search("noise|Clean", line)] == []
    seen = json.loads(done.stdout)
    assert seen["stops"] == ["end_turn", "end_turn", "cancelled", "end_turn"]
    assert (seen["error"], seen["exit"], (tmp_path / "reaped").exists()) == (-32603, 0, True)
    calls = {x["toolCallId"]: x["status"] for x in seen["live"] if "status" in x}
    assert list(calls.values()) == ["completed"] * 3 + ["failed"] * 2
    said = [x["content"]["text"] for x in seen["loaded"] if x["sessionUpdate"].endswith("_chunk")]
    assert said[:4] == ["read", "Hmm.", "Looking.", "Done."]
    assert "".join(said).endswith(repr(["read", "team", "ask", "fail", "recall"]))


def test_a_signal_reaps(tmp_path):
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        editor = Editor(runner, tmp_path, "agent")
        editor.open(tmp_path)
        task = editor.begin("ask")
        editor.process.terminate()
        with pytest.raises(ConnectionError):
            editor.run(task)
        assert editor.end() == 128 + signal.SIGTERM
    assert_reaped(tmp_path)
