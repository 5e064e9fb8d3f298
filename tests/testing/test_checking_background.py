"""`check_cancellation` with background calls, daemons, early starts and `ask`."""

import asyncio
import contextlib
import math
import threading
import time

import pytest
import trio

from agentloop import Agent, Approve, ModelError, ToolContext, tool
from agentloop.models import Retry
from agentloop.testing import Call, CancellationCheckError, ScriptedModel, Wait, check_cancellation


async def tidy(ctx, seconds):
    try:
        await trio.sleep(seconds)
    finally:
        with trio.CancelScope(shield=True):
            await trio.sleep(1)


async def swallows(ctx, seconds):
    with contextlib.suppress(trio.Cancelled):
        await trio.sleep(seconds)


async def goes_on(ctx, seconds):
    while True:
        with contextlib.suppress(trio.Cancelled):
            return await trio.sleep(seconds)


async def hangs(ctx, seconds):
    try:
        await trio.sleep(seconds)
    except trio.Cancelled:
        with trio.CancelScope(shield=True):
            await trio.sleep_forever()
        raise


async def raises(ctx, seconds):
    try:
        await trio.sleep(seconds)
    except trio.Cancelled:
        raise OSError("Closed twice.") from None


async def leaks(ctx, seconds):
    done = trio.Event()
    ctx.deps.start_soon(done.wait)
    await trio.sleep(seconds)
    done.set()


async def approve(ctx, pending):
    await trio.sleep(1)
    return Approve()


def agent_for(kind, body):
    async def work(ctx: ToolContext) -> None:
        if kind in ("daemon", "stopped"):
            ctx.started("Up.", daemon=kind == "daemon")
        await body(ctx, 10 if kind in ("background", "early", "asked") else math.inf)

    call, busy = Call("work", id="w"), ModelError("Busy.", kind="server")
    options, script = {
        "background": ({"background_after": 1}, [call, "Waiting."]),
        "daemon": ({"background_after": math.inf}, [call]),
        "stopped": ({"background_after": math.inf}, [call, Call("stop_call", {"call_id": "w"})]),
        "early": ({"read_only": True}, [[call, Wait(2)]]),
        "forgotten": ({"read_only": True}, [[call, Wait(2), busy]]),
        "asked": ({"needs_approval": True}, [call]),
    }[kind]
    model = ScriptedModel(*script, "Done.", retry=Retry(attempts=2))
    return Agent(model, tools=[tool(work, **options)], ask=approve)


KINDS = ["background", "daemon", "stopped", "early", "forgotten", "asked"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_tidy_tool_passes(kind):
    """At every point."""
    report = check_cancellation(agent_for(kind, tidy), "Go.")
    assert (report.tools, report.points_tried) == (("work",), report.points)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (swallows, "swallowed"),
        (goes_on, "swallowed"),
        (hangs, "overstayed"),
        (raises, "raised"),
        (leaks, "leaked"),
    ],
)
def test_each_fault_is_found_and_named(kind, body, cause):
    """Also if the turn itself cancels the call."""
    with pytest.raises(CancellationCheckError) as caught:
        check_cancellation(agent_for(kind, body), "Go.", make_deps=trio.open_nursery, max_points=8)
    assert {(each.cause, each.tool) for each in caught.value.findings} == {(cause, "work")}


def test_a_slow_turn_is_not_blamed_for_a_call_that_it_cancelled():
    """The clean-up allowance is the call's alone."""
    script = Call("work", id="w"), Call("stop_call", {"call_id": "w"}), [Wait(60), "Done."]
    check_cancellation(agent_for("stopped", tidy).replace(model=ScriptedModel(*script)), "Go.")


async def on_asyncio(ctx: ToolContext) -> None:
    ctx.started(daemon=True)
    await asyncio.Event().wait()


def in_thread(ctx: ToolContext) -> None:
    ctx.started(daemon=True)
    while True:
        trio.from_thread.check_cancelled()
        time.sleep(0.001)


@pytest.mark.parametrize(("work", "loop"), [(on_asyncio, "asyncio"), (in_thread, "trio")])
def test_a_daemon_off_trio_passes(work, loop):
    """Though it keeps its own time."""
    model = ScriptedModel(Call("work"), "Done.")
    agent = Agent(model, tools=[tool(work, name="work", background_after=math.inf)])
    check_cancellation(agent, "Go.", runs_on=loop, max_points=8)


def test_a_daemons_thread_is_a_leak():
    """If it outlives the turn."""
    over = threading.Event()

    async def body(ctx, seconds):
        threading.Thread(target=over.wait).start()
        await trio.sleep(seconds)

    try:
        with pytest.raises(CancellationCheckError, match="left a thread running"):
            check_cancellation(agent_for("daemon", body), "Go.")
    finally:
        over.set()
