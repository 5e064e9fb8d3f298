import functools
import os
import subprocess
import sys
import time

import pytest
import trio
import trio.testing
from rich.cells import cell_len

from agentloop import Agent, ToolError, ToolStarted, open_scheduler, tool
from agentloop.cli import main
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel


async def hang() -> str:
    await trio.sleep_forever()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("show") / "chat.db"
    now, has_passed, running = time.time(), trio.Event(), 0

    async def take(seconds):
        """The only way that the clock moves, so that no load can change the chart."""
        nonlocal now
        await trio.testing.wait_all_tasks_blocked()
        now += seconds

    async def slow() -> str:
        nonlocal running
        if (running := running + 1) == 2:
            await take(0.3)
            has_passed.set()
        await has_passed.wait()
        return "ok"

    async def broken() -> str:
        await take(0.1)
        raise ToolError("No.")

    child = Agent(ScriptedModel(Call("slow"), "Found."), tools=[slow])
    model = ScriptedModel([Call("slow"), Call("ask", {"prompt": "Go"})], Call("broken"), "Done.")
    agent = Agent(model, tools=[slow, broken, child.as_tool(name="ask", description="Ask.")])

    async def fill():
        async with open_store(path) as store, open_scheduler(store=store) as scheduler:
            name = "会話" * 30
            turn = await scheduler.start_turn(agent, "Hi", conversation_id=name, turn_id="t")
            await turn.wait()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: now)
        trio.run(fill)
    return str(path)


@pytest.fixture
def show(capsys, monkeypatch):
    def run(turn, path, *, width=80, code=0):
        monkeypatch.setenv("COLUMNS", str(width))
        assert main(["show", turn, "--store", str(path)]) == code
        return "".join(capsys.readouterr())

    return run


def chart(text):
    return text.split("\n\n")[1].splitlines()[1:]


def test_calls_overlap_beneath_their_step(path, show):
    """A sub-agent's steps sit beneath its call, and a later step's call comes after them."""
    rows = chart(show("t", path))
    labels = [row[: min(map(row.index, set("░█·") & set(row)))].rstrip() for row in rows]
    assert labels == [
        *("step 1", "  slow", "  ask", "    step 1", "      slow", "    step 2"),
        *("step 2", "  broken", "step 3"),
    ]
    slow, inner, broken = ({i for i, c in enumerate(rows[n]) if c == "█"} for n in (1, 4, 7))
    assert len(slow & inner) > 1
    assert min(broken) >= max(slow)
    assert [row.endswith(" error") for row in rows] == [n == 7 for n in range(9)]


@pytest.mark.parametrize("width", [20, 40, 80, 200])
def test_it_fits_the_terminal(path, show, width):
    """Wide characters included."""
    lines = show("t", path, width=width).splitlines()
    assert width - 1 <= max(map(cell_len, lines)) <= width
    assert all(line.isprintable() for line in lines)


def test_ascii_where_the_encoding_needs_it(path):
    """The bars are drawn, not replaced by question marks."""
    command = [sys.executable, "-W", "error", "-m", "agentloop", "show", "t", "--store", path]
    env = {**os.environ, "PYTHONIOENCODING": "ascii", "COLUMNS": "80"}
    rows = chart(subprocess.check_output(command, env=env, encoding="ascii"))
    assert ("==" in rows[0], "##" in rows[1], "?" in "".join(rows)) == (True, True, False)


async def test_running_stopped_paused_and_pruned_turns(tmp_path, show):
    """Each says what it is, and so do its calls."""
    path = tmp_path / "chat.db"

    async def shown(turn_id, **options):
        return await trio.to_thread.run_sync(functools.partial(show, turn_id, path, **options))

    model = ScriptedModel(Call("hang"), Call("slow"))
    agent = Agent(model, tools=[hang, tool(hang, name="slow", needs_approval=True)])
    async with open_store(path) as store, open_scheduler(store=store) as scheduler:
        turn = await scheduler.start_turn(agent, "Hi", conversation_id="c")
        async with scheduler.follow(turn.id) as events:
            async for event in events:
                if isinstance(event, ToolStarted):
                    break
        assert [row.split()[-1] for row in chart(await shown(turn.id))] == ["running"] * 2
        turn.stop("enough\x1b[2J")
        await turn.wait()
        text = await shown(turn.id)
        assert [row.split()[-1] for row in chart(text)] == ["stopped", "interrupted"]
        assert r"reason: enough\x1b[2J" in text
        paused = await scheduler.start_turn(agent, "Hi", conversation_id="c")
        await paused.wait()
        assert "pending: slow (approval)" in await shown(paused.id)
        await store.prune(older_than=0)
        assert "been pruned" in await shown(turn.id, code=1)
        assert "no turn 'nope'" in await shown("nope", code=1)
