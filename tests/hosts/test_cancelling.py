"""asyncio's cancellation stops a turn, and goes on outward only once the turn is reaped."""

import asyncio
import contextlib
import signal

import anyio
import attrs
import pytest
import trio

from agentloop import (
    open_scheduler,
)
from agentloop._hosts.blocks import opens_block
from agentloop.testing import check_history
from tests.hosts.support import Job, calling, in_fresh_process, results, ticks


def test_task_cancel_reaps_the_tools_and_spares_a_sibling():
    """A cancelled task ends only after its tool's finally, and the turn beside it goes on."""

    async def main():
        doomed, spared = Job(), Job()
        task = await doomed.begin(calling(doomed.work).run("go"))
        sibling = await spared.begin(calling(spared.work).run("go"))
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and doomed.cleaned
        spared.release.set()
        assert results(await sibling) == [("ok", "worked")]

    asyncio.run(main())


def test_asyncio_timeout_leaves_a_resumable_turn():
    """A deadline gives TimeoutError, with the tool cleaned up and a history to go on from."""

    async def main():
        job = Job()
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as deadline, calling(job.work).open_turn("go") as turn:
                await job.started.wait()
                deadline.reschedule(0)
                await turn.wait()
        assert job.cleaned and not asyncio.current_task().cancelling()
        assert (turn.result.status, turn.result.stop_reason) == ("stopped", "cancelled")
        assert [status for status, _ in results(turn.result)] == ["interrupted"]
        check_history(turn.result.messages)

    asyncio.run(main())


def test_a_stop_does_not_skip_a_hook_that_redacts():
    """A secret stays out of the history when the stop comes just as its tool returns."""

    class Redact:
        async def around_tool(self, ctx, call, call_next):
            return attrs.evolve(await call_next(call), content="hidden")

    async def main():
        async def look_up() -> str:
            await entered.wait()
            turn.stop()
            return "secret"

        entered = asyncio.Event()
        async with calling(look_up, hooks=[Redact()]).open_turn("go") as turn:
            entered.set()
            await turn.wait()
        assert results(turn.result) == [("ok", "hidden")]

    asyncio.run(main())


def press_ctrl_c_on_a_bare_loop():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    job = Job()
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        task = loop.run_until_complete(job.begin(calling(job.work).run("go")))
        loop.call_later(0.01, signal.raise_signal, signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            loop.run_until_complete(asyncio.wait([task], timeout=10))
        task.cancel()
        loop.run_until_complete(asyncio.wait([task]))
    assert task.cancelled() and job.cleaned


def test_ctrl_c_reaches_the_host():
    """Ctrl-C interrupts run_until_complete as usual, and the turn can then be reaped."""
    in_fresh_process(press_ctrl_c_on_a_bare_loop)


@pytest.mark.parametrize("in_block", [False, True])
def test_repeated_cancellation(in_block):
    """However often the caller is cancelled, its tool's clean-up runs to the end first."""

    async def take_turn(agent):
        if not in_block:
            return await agent.run("go")
        async with agent.open_turn("go") as turn:
            return await turn.wait()

    async def main():
        job = Job()
        task = await job.begin(take_turn(calling(job.work)))
        while task.cancel():  # noqa: ASYNC110
            await asyncio.sleep(0)
        assert task.cancelled() and job.cleaned

    asyncio.run(main())


def test_an_anyio_scope_does_not_spin_during_a_clean_up():
    """AnyIO cancels on every tick unless shielded, which would keep a core busy meanwhile."""

    async def main():
        job = Job(0.1)
        with anyio.CancelScope() as scope:
            async with calling(job.work).open_turn("go") as turn:
                await job.started.wait()
                scope.cancel()
                try:
                    await asyncio.Event().wait()
                finally:
                    caller = asyncio.current_task()
                    asyncio.get_running_loop().call_later(
                        0.05, lambda: counts.append(caller.cancelling())
                    )
        assert scope.cancelled_caught and job.cleaned and turn.result.stop_reason == "cancelled"

    counts = []
    asyncio.run(main())
    assert counts[0] < 5


def test_cancelling_only_the_wait():
    """The turn goes on, and a later wait gets its result."""

    async def main():
        job = Job()
        async with calling(job.work).open_turn("go") as turn:
            waiting = await job.begin(turn.wait())
            waiting.cancel()
            await asyncio.wait([waiting])
            job.release.set()
            assert results(await turn.wait()) == [("ok", "worked")]

    asyncio.run(main())


def test_a_cancelled_start_turn_leaves_no_turn():
    """Wherever the cancellation lands, the caller gets a handle or no turn is running."""

    async def main():
        agent = calling(Job(0).work)
        async with open_scheduler() as scheduler:
            for delay in range(10_000):
                task = asyncio.create_task(scheduler.start_turn(agent, "go", turn_id=f"t{delay}"))
                await ticks(delay)
                task.cancel()
                await asyncio.wait([task])
                assert scheduler.stop(f"t{delay}") is not task.cancelled()
                if not task.cancelled():
                    break
            assert delay > 1

    asyncio.run(main())


def test_a_cancelled_entry_leaves_nothing():
    """Wherever a cancellation lands as a block is entered or left, Trio's run ends with it."""

    async def enter_and_leave():
        async with calling(Job(0).work).open_turn("go"):
            pass

    async def main():
        for delay in range(40):
            task = asyncio.create_task(enter_and_leave())
            await ticks(delay)
            was_in_time = task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() == was_in_time
            assert not trio.lowlevel.in_trio_run()
            assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())


def test_a_block_left_from_another_task():
    """As a fixture or a lifespan does it: the turn outlives the task that opened it."""

    async def main():
        job, stack = Job(), contextlib.AsyncExitStack()
        turn = await asyncio.create_task(
            stack.enter_async_context(calling(job.work).open_turn("go"))
        )
        await job.started.wait()
        await asyncio.create_task(stack.aclose())
        assert job.cleaned and turn.result.stop_reason == "stopped"

    asyncio.run(main())


def test_a_block_whose_own_task_fails():
    """As in a TaskGroup, the body is cancelled and the block raises the failure in its place."""
    failure = OSError("broken")

    async def fail(when):
        await when.wait()
        raise failure

    @opens_block  # no shipped block lets a task fail on demand
    async def open_fragile():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fail, when := trio.Event())
            yield when

    async def main():
        with pytest.raises(ExceptionGroup) as raised:
            async with open_fragile() as when:
                when.set()
                await asyncio.Event().wait()
        assert raised.value.exceptions == (failure,)
        assert not asyncio.current_task().cancelling()

    asyncio.run(main())
