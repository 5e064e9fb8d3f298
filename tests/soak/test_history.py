"""`agentloop history` over a million messages. Prints its figures."""

import contextlib
import re
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest
import trio

from agentloop import Agent, open_scheduler
from agentloop.store import open_store
from agentloop.testing import ScriptedModel

MESSAGES = 1_000_000


def fill(path, count):
    """One real turn, whose two messages are then copied."""

    async def one_turn():
        agent = Agent(ScriptedModel("An answer. " * 10))
        async with open_store(path) as store, open_scheduler(store=store) as scheduler:
            turn = await scheduler.start_turn(agent, "A question? " * 10, conversation_id="c")
            await turn.wait()

    trio.run(one_turn)
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        pair = database.execute(
            "SELECT turn_id, body FROM agentloop_messages ORDER BY position"
        ).fetchall()
        database.executemany(
            "INSERT INTO agentloop_messages (conversation_id, position, turn_id, body)"
            " VALUES ('c', ?, ?, ?)",
            ((index + 1, *pair[index % 2]) for index in range(2, count)),
        )


def figure(pid, file, name):
    return int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text())[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_million_messages_start_at_once_in_flat_memory(tmp_path):
    """The first row comes before a tenth of the file is read, and the peak then stays put."""
    path = tmp_path / "long.db"
    fill(path, MESSAGES)
    size = path.stat().st_size
    command = [sys.executable, "-m", "agentloop", "history", "c", "--store", path]
    peaks = []
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        for number, row in enumerate(process.stdout, 1):
            assert row.startswith(b"%d " % number)
            if number == 1:
                first_row, read = time.monotonic() - began, figure(process.pid, "io", "rchar")
            # The pipe holds fewer rows than remain, so the process is still there.
            if number in (1, 20_000, MESSAGES - 10_000):
                peaks.append(figure(process.pid, "status", "VmHWM") / 1024)
    path.unlink()
    print(
        f"\nfirst row after {first_row:.2f} s and {read / 1e6:.0f} MB read, imports included, of "
        f"{size / 1e6:.0f} MB; all after {time.monotonic() - began:.0f} s; "
        f"peak MiB at rows 1, 20,000 and 990,000: {', '.join(f'{peak:.1f}' for peak in peaks)}"
    )
    assert (process.returncode, number) == (0, MESSAGES)
    assert read < size / 10
    assert peaks[2] - peaks[1] < 2
    assert peaks[2] - peaks[0] < 8
