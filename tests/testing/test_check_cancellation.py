"""check_cancellation finds each kind of fault, and raises no false alarm."""

import asyncio
import runpy
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import trio

from agentloop import Agent, ConfigError, ToolContext, tool
from agentloop.testing import Call, CancellationCheckError, ScriptedModel, check_cancellation

ROOT = Path(__file__).parents[2]


def calling(function, **options):
    tools = [tool(function, name="work", **options)]
    return Agent(ScriptedModel(Call("work"), "Done."), tools=tools)


def failure_of(agent, **options):
    with pytest.raises(CancellationCheckError) as caught:
        check_cancellation(agent, "go", **options)
    return caught.value


async def nap():
    await trio.sleep(1)


async def goes_on():
    try:
        await nap()
    except trio.Cancelled:
        time.sleep(0)  # noqa: ASYNC251
    await nap()


async def swallows_a_group():
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(nap)
    except BaseException:
        return


async def retries_for_ever():
    while True:
        try:
            return await nap()
        except BaseException:
            continue


async def hangs():
    try:
        await nap()
    except trio.Cancelled:
        with trio.CancelScope(shield=True):
            await trio.sleep_forever()
        raise


async def raises():
    try:
        await nap()
    except trio.Cancelled:
        raise KeyError("lock") from None


async def cleans_up():
    try:
        await nap()
    finally:
        with trio.move_on_after(5, shield=True):
            await trio.sleep_forever()
        await nap()


async def times_itself_out():
    for shield in (False, True):
        with trio.move_on_after(0.5, shield=shield):
            await nap()


async def races():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.sleep_forever)
        await nap()
        nursery.cancel_scope.cancel()


def in_a_thread():
    time.sleep(0.005)


def test_example_prints_what_the_docs_show(capsys, monkeypatch):
    """Three planted bugs are caught, one replays, and the fixed tools pass."""
    monkeypatch.chdir(ROOT)
    runpy.run_path("examples/check_your_tools.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.startswith("Found 3 problems.")
    assert printed in (ROOT / "docs/checking-cancellation.md").read_text()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (goes_on, "swallowed"),
        (swallows_a_group, "swallowed"),
        (retries_for_ever, "swallowed"),
        (hangs, "overstayed"),
        (raises, "raised"),
    ],
)
def test_finds_the_fault(function, cause):
    """Each fault is named with its tool and place, the same on every run."""
    failure = failure_of(calling(function))
    assert {(each.cause, each.tool) for each in failure.findings} == {(cause, "work")}
    assert "test_check_cancellation.py:" in str(failure)
    assert failure_of(calling(function)).findings == failure.findings


@pytest.mark.parametrize("function", [nap, cleans_up, times_itself_out, races, in_a_thread])
def test_sound_tools_pass(function):
    """Bounded clean-up, a tool's own scopes and threads are no fault."""
    report = check_cancellation(calling(function, timeout=60), "go")
    assert report.trials == 2 * report.points + 1 > 10


def test_uninterruptible_tool_has_its_timeout():
    """It may run past the clean-up allowance."""
    agent = calling(nap, interruptible=False, timeout=2)
    assert check_cancellation(agent, "go", cleanup_timeout=0.1).tools == ("work",)


@pytest.mark.parametrize("kind", ["thread", "abandoned thread", "process"])
def test_finds_threads_and_processes(kind):
    """What a tool leaves behind is reported, and a process is killed."""
    release, processes = threading.Event(), []

    def start():
        if kind == "thread":
            threading.Thread(target=release.wait).start()
        else:
            processes.append(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(9)"]))

    async def abandon():
        with trio.move_on_after(0.02):
            await trio.to_thread.run_sync(release.wait, abandon_on_cancel=True)

    try:
        failure = failure_of(calling(abandon if kind == "abandoned thread" else start))
    finally:
        release.set()
    assert [each.cause for each in failure.findings] == ["leaked"]
    assert f"{kind.split()[-1]} running" in str(failure)
    assert all(process.returncode for process in processes)


def test_replay_raises_the_original():
    """The tool's own exception comes through."""
    point = failure_of(calling(raises)).findings[0].point
    with pytest.raises(KeyError, match="lock") as caught:
        check_cancellation(calling(raises), "go", replay=point)
    assert caught.traceback[-1].name == "raises"


@pytest.mark.parametrize(
    ("agent", "text"),
    [
        (Agent(ScriptedModel("Hi.")), "No tool ran"),
        (Agent(ScriptedModel(Call("nap")), tools=[nap]), "ran out of replies"),
        (calling(lambda: 1 / 0), "ZeroDivisionError"),
        (calling(trio.sleep_forever), "trial_timeout=0.5"),
    ],
)
def test_uncancelled_turn_must_work(agent, text):
    """A turn that proves nothing does not pass."""
    assert text in str(failure_of(agent, trial_timeout=0.5))


def test_inside_loops_with_a_sample():
    """It works under Trio and asyncio, takes a factory, and restores what it patched."""
    before = (trio._core._run._r, threading.Thread.start, subprocess.Popen.__init__)

    async def main():
        return check_cancellation(lambda: calling(in_a_thread), "go", max_points=3, real_time=True)

    for report in (trio.run(main), asyncio.run(main())):
        assert report.points > report.points_tried == 3
        assert "sample" in str(report)
    assert before == (trio._core._run._r, threading.Thread.start, subprocess.Popen.__init__)


@pytest.mark.parametrize(
    "options", [{"replay": "x"}, {"replay": "stop@999"}, {"max_points": 0}, {"make_deps": 1}]
)
def test_bad_options(options):
    """The error names the setting."""
    with pytest.raises(ConfigError, match=next(iter(options))):
        check_cancellation(calling(nap), "go", **options)


def test_thread_keeps_real_time():
    """Virtual time neither jumps past a thread nor excuses a slow one."""

    def slow():
        time.sleep(0.1)

    failure = failure_of(calling(slow), cleanup_timeout=0.01)
    assert {each.cause for each in failure.findings} == {"overstayed"}
    assert "test_check_cancellation.py:" in str(failure)


def test_real_sockets_processes_and_events():
    """Sound tools that run side by side on real resources pass."""

    async def talk(ctx: ToolContext):
        left, right = map(trio.SocketStream, trio.socket.socketpair())
        async with left, right:
            await left.send_all(b"x")
            await ctx.emit("got", len(await right.receive_some()))

    async def spawn():
        await trio.run_process(["true"])

    def report(ctx: ToolContext):
        ctx.emit_from_thread("progress")

    model = ScriptedModel([Call("talk"), Call("spawn"), Call("report")], "Done.")
    agent = Agent(model, tools=[talk, spawn, report])
    assert len(check_cancellation(agent, "go", real_time=True, max_points=12).tools) == 3


def test_async_invariant_replays_its_assertion():
    """Both ways of cancelling are tried, and a replay raises the user's own assertion."""

    async def invariant(result, deps):
        assert result.stop_reason != "cancelled", "by the host"

    points = [each.point for each in failure_of(calling(nap), invariant=invariant).findings]
    assert {point.partition("@")[0] for point in points} == {"scope"}
    with pytest.raises(AssertionError, match="by the host") as caught:
        check_cancellation(calling(nap), "go", invariant=invariant, replay=points[-1])
    assert caught.type is AssertionError
