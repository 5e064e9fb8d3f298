"""run_command, with real processes."""

import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from agentloop import Agent, ConfigError, CustomEvent, ToolContext
from agentloop.testing import Call, ScriptedModel
from agentloop.toolkit import run_command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc")
STUBBORN = "trap '' TERM; sleep 60 & echo $!; "


@pytest.fixture(autouse=True, params=["pidfd", "no pidfd"])
def _both_ways_to_wait(request, monkeypatch):
    if request.param == "no pidfd":
        monkeypatch.delattr(os, "pidfd_open", raising=False)


class Listener:
    def __init__(self, then=trio.lowlevel.checkpoint):
        self.events, self.then = [], then

    async def emit(self, name, value):
        self.events.append((name, value))
        await self.then()


def is_running(pid):
    try:
        return ") Z " not in Path(f"/proc/{int(pid)}/stat").read_text()
    except OSError:
        return False


def held():
    tasks = Path("/proc/self/task").glob("*/children")
    return len(os.listdir("/proc/self/fd")), "".join(task.read_text() for task in tasks)


async def test_input_output_and_status(tmp_path):
    """Arguments stay text, and Trio's shared limiter is not needed."""
    trio.to_thread.current_default_thread_limiter().total_tokens = 0
    argv = ["/bin/sh", "-c", r'/bin/cat; printf "%s\377" "$0$A$PWD" >&2; exit 3', "$(x);"]
    result = await run_command(argv, stdin="é", env={"A": "a"}, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (3, "é")
    assert result.stderr == f"$(x);a{tmp_path}\ufffd"
    assert (await run_command(["cat"])).stdout == ""
    assert (await run_command(["true"], stdin=bytes(2**20))).returncode == 0


async def test_long_line_is_cut_but_streamed_whole():
    """The result has head and tail, and the events have all of it in pieces."""
    text, ctx = "a\n" + "é" * 200_000 + "z", Listener()
    result = await run_command(["cat"], stdin=text, max_output_bytes=10, ctx=ctx)
    assert result.stdout == "a\né\n[... 399,993 bytes left out ...]\nééz"
    assert result.stdout_cut_bytes == 399_993
    assert "".join(line for _, line in ctx.events) == text
    assert max(len(line) for _, line in ctx.events) == 8192


@pytest.mark.parametrize("ending", ["exit", "cancel", "error"])
async def test_stubborn_grandchild_is_gone(ending):
    """It ignores SIGTERM and holds the pipes. A lone error arrives bare."""

    async def end():
        if ending == "error":
            raise KeyError
        if ending == "cancel":
            scope.cancel()

    before, ctx, failed = held(), Listener(end), False
    script = STUBBORN + ("exit" if ending == "exit" else "wait")
    with trio.CancelScope() as scope:
        try:
            await run_command(["sh", "-c", script], ctx=ctx, grace=0.05)
        except KeyError:
            failed = True
    assert (failed, scope.cancelled_caught) == (ending == "error", ending == "cancel")
    assert not is_running(ctx.events[0][1])
    assert held() == before


async def test_timeout_with_a_stalled_consumer():
    """The program is held back, is sent SIGTERM first, and keeps its output."""
    ctx = Listener(trio.sleep_forever)
    result = await run_command(["yes"], ctx=ctx, timeout=0.3)
    assert (result.timed_out, result.returncode) == (True, -signal.SIGTERM)
    assert ctx.events == [("stdout", "y\n")]
    assert result.stdout.startswith("y\n")


async def test_cancelled_during_spawn():
    """No child or descriptor is left, whenever the cancellation lands."""
    before = held()
    for step in range(20):
        with trio.move_on_after(step / 5000):
            await run_command(["sleep", "60"], stdin="x")
        assert held() == before


async def test_escaped_process_is_not_waited_for():
    """A child in another session survives, but its hold on the pipes delays nothing."""
    code = "import subprocess as s; print(s.Popen(['sleep', '60'], start_new_session=True).pid)"
    pid = int((await run_command([sys.executable, "-c", code])).stdout)
    assert is_running(pid)
    os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("argv", "options", "named"),
    [
        ("ls -l", {}, "as a list"),
        (["echo", 1], {}, r"argv\[1\]"),
        (["echo", "\0"], {}, r"argv\[1\]"),
        (["echo", "x" * 2**23], {}, "Shorten the arguments"),
        (["/no/such/program"], {}, r"argv\[0\]"),
        (["true"], {"cwd": Path("/no/such/folder")}, "cwd="),
        (["true"], {"env": {"A": 1}}, "env"),
    ],
)
async def test_bad_arguments(argv, options, named):
    """The error names the argument."""
    with pytest.raises(ConfigError, match=named):
        await run_command(argv, **options)


async def test_stopping_a_turn_ends_the_group():
    """A line arrives while the command runs, and the stop reaches the grandchild."""

    async def build(ctx: ToolContext) -> object:
        return await run_command(["sh", "-c", STUBBORN + "wait"], ctx=ctx, grace=0.05)

    model = ScriptedModel(Call("build", {}))
    async with Agent(model, tools=[build]).open_turn("go") as turn:
        async for event in turn:
            if isinstance(event, CustomEvent):
                pid = event.value
                assert is_running(pid)
                turn.stop()
    assert turn.result.status == "stopped"
    assert not is_running(pid)


async def test_a_stopped_child_may_write_while_it_cleans_up(tmp_path):
    """Its pipes are still drained during the grace."""
    script = "trap 'head -c 300000 /dev/zero; touch done; exit' TERM; echo up; while :; do :; done"

    async def stop():
        scope.cancel()

    with trio.CancelScope() as scope:
        await run_command(["/bin/sh", "-c", script], ctx=Listener(stop), cwd=tmp_path, grace=5)
    assert (tmp_path / "done").exists()


async def test_credentials_are_not_inherited(monkeypatch):
    """Names that only look alike are, and `env=` is given as it is."""
    secret = {
        "a_api_key",
        "AWS_ACCESS_KEY_ID",
        "AWS_BEARER_TOKEN_BEDROCK",
        "GH_TOKEN",
        "PGPASSWORD",
    }
    secret |= {"S3_ACCESS_KEY", "SECRET_KEY", "SSH_PRIVATE_KEY", "Shop_Secret"}
    plain = {"AWS_REGION", "MAX_TOKENS", "PASSWORD_FILE"}
    for name in secret | plain:
        monkeypatch.setenv(name, "x")
    argv = [sys.executable, "-c", "import os; print(*os.environ)"]
    assert set((await run_command(argv)).stdout.split()) & (secret | plain) == plain
    assert "GH_TOKEN" in (await run_command(argv, env={"GH_TOKEN": "x"})).stdout


KILLED_MIDWAY = """
import sys, trio
from agentloop.toolkit import run_command

script = 'trap "" TERM; exec 3>"$0"; sleep 0.3; echo up >&3; sleep 50'
trio.run(run_command, ["sh", "-c", script, sys.argv[1]])
"""


def test_a_command_ends_when_our_process_is_killed(tmp_path):
    """Even one that ignores SIGTERM. The pipe ends only once all that hold it have gone."""
    os.mkfifo(pipe := tmp_path / "pipe")
    with subprocess.Popen([sys.executable, "-c", KILLED_MIDWAY, pipe]) as ours, open(pipe) as held:
        assert held.readline() == "up\n"
        ours.kill()
        assert select.select([held], [], [], 25)[0]
        assert held.read() == ""


async def test_on_line_hears_a_command_that_still_runs():
    """From both streams. What it raises ends the command, and comes out bare."""
    lines = []

    def hear(line):
        lines.append(line)
        if len(lines) == 2:
            raise LookupError

    with pytest.raises(LookupError):
        await run_command(["sh", "-c", "echo $$; echo $$ >&2; exec sleep 60"], on_line=hear)
    assert (lines[0], is_running(lines[0])) == (lines[1], False)
    with pytest.raises(ConfigError, match="a sync function"):
        await run_command(["true"], on_line=trio.sleep)
