"""check_cancellation finds each kind of fault, and raises no false alarm."""

import asyncio
import re
import runpy
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import trio

from agentloop import Agent, ConfigError, ToolContext, ToolError, tool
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
    page = (ROOT / "docs/checking-cancellation.md").read_text()
    moving = re.compile(r"(?<=[@:])\d+| \(and \d+ more\)|\d+ of \d+ points, in \d+")
    assert moving.sub("", printed) in moving.sub("", page)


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

    async def long_nap():
        await trio.sleep(100)

    agent = calling(long_nap, interruptible=False, timeout=200)
    assert check_cancellation(agent, "go", cleanup_timeout=50).tools == ("work",)


@pytest.mark.parametrize("kind", ["thread", "abandoned thread", "process"])
def test_finds_threads_and_processes(kind):
    """What a tool leaves behind is reported, and a process is killed."""
    release, processes = threading.Event(), []

    def start():
        if kind == "thread":
            threading.Thread(target=release.wait).start()
        else:
            processes.append(subprocess.Popen([sys.executable, "-c", "import time;time.sleep(99)"]))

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
        (calling(trio.sleep_forever), "trial_timeout=0.3"),
    ],
)
def test_uncancelled_turn_must_work(agent, text):
    """A turn that proves nothing does not pass."""
    assert text in str(failure_of(agent, trial_timeout=0.3 if "timeout" in text else 30))


def test_inside_loops_with_a_sample():
    """It works under Trio and asyncio, takes a factory, and restores what it changed."""
    before = (trio._core._run._r, threading.Thread.start)

    async def main():
        return check_cancellation(lambda: calling(in_a_thread), "go", max_points=3, real_time=True)

    for report in (trio.run(main), asyncio.run(main())):
        assert report.points > report.points_tried == 3
        assert "sample" in str(report)
    assert before == (trio._core._run._r, threading.Thread.start)


@pytest.mark.parametrize(
    "options",
    [
        {"replay": "x"},
        {"replay": "stop@999"},
        {"max_points": 0},
        {"make_deps": 1},
        {"make_deps": lambda extra: 1},
        {"invariant": lambda deps: True},
    ],
)
def test_bad_options(options):
    """The error names the setting."""
    with pytest.raises(ConfigError, match=next(iter(options))):
        check_cancellation(calling(nap), "go", **options)


def test_thread_keeps_real_time():
    """Virtual time neither jumps past a thread nor excuses a slow one."""

    def slow():
        time.sleep(0.05)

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


@pytest.mark.parametrize("real_time", [False, True])
@pytest.mark.parametrize("stateful", ["tool", "script"])
def test_turn_that_differs_does_not_pass(stateful, real_time):
    """Points that later trials never reach are not counted."""
    replies, pauses = iter([Call("work")]), iter(range(10))

    async def work():
        for _ in pauses:
            await trio.lowlevel.checkpoint()

    agent = calling(work)
    if stateful == "script":
        agent = agent.replace(model=ScriptedModel(lambda request: next(replies, "Done.")))
    failure = failure_of(agent, real_time=real_time)
    assert {each.cause for each in failure.findings} == {"differs"}
    assert failure.report.points_tried < failure.report.points
    assert "make_deps= or an agent factory" in str(failure)


@pytest.mark.parametrize("real_time", [False, True])
def test_blocking_cleanup_overstays(real_time):
    """No timer can fire while the loop is blocked, so the steps are timed."""

    async def blocks():
        try:
            await trio.sleep(0.005)
        except trio.Cancelled:
            time.sleep(0.06)  # noqa: ASYNC251
            raise

    failure = failure_of(calling(blocks), cleanup_timeout=0.05, real_time=real_time)
    assert "'work' blocked the loop" in str(failure)
    assert {each.cause for each in failure.findings} == {"overstayed"}


@pytest.mark.parametrize("call", [Call("npa"), Call("nap", {"q": 1}), Call("nap", "{")])
def test_refused_call_is_reported(call):
    """Another tool having run does not hide it."""
    agent = Agent(ScriptedModel(Call("nap"), call, "Done."), tools=[nap])
    assert f"{call.name!r} was refused" in str(failure_of(agent))


def test_a_tools_own_error_is_no_refusal_however_it_is_worded():
    async def relay() -> None:
        with pytest.raises(FileNotFoundError):  # nor is a process that never began a leak
            subprocess.Popen(["/no/such/program"])  # noqa: ASYNC220
        raise ToolError("There is no tool named hammer in stock.")

    check_cancellation(calling(relay), "go", max_points=1)


async def needs_deps(ctx: ToolContext[set]):
    ctx.deps.add(1)


async def converts():
    try:
        await nap()
    except BaseException:
        raise ToolError("failed") from None


@pytest.mark.parametrize(
    ("agent", "fix"),
    [
        (calling(needs_deps), "make_deps="),
        (calling(converts), "catch Exception"),
        (Agent(ScriptedModel(Call("nap")), tools=[nap]), "Add a reply"),
    ],
)
def test_fix_fits_the_cause(agent, fix):
    """The remedy is the one for this mistake, and the replay argument is given once."""
    failure = failure_of(agent)
    assert fix in failure.next_action
    assert f"fix:   {failure.next_action}" in str(failure)
    assert f"{failure} {failure.next_action}".count("replay=") == 1


def test_replay_does_not_suggest_itself():
    """The user has just typed it."""
    point = failure_of(calling(goes_on)).findings[0].point
    assert "replay=" not in str(failure_of(calling(goes_on), replay=point))


@pytest.mark.parametrize(
    ("owner", "name"),
    [(sys.modules["trio._core._run"], "_r"), (trio.lowlevel.Task, "_next_send")],
)
def test_an_unknown_trio_is_refused(monkeypatch, owner, name):
    """The error names the version, the missing part and the way out."""
    monkeypatch.delattr(owner, name)
    with pytest.raises(ConfigError, match=rf"Trio \d.* lacks \S*{name}\. Upgrade") as caught:
        check_cancellation(calling(nap), "go")
    assert caught.value.code == "unsupported_trio"
