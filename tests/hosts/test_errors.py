"""Errors cross between the loops bare, keep nothing alive, and name the remedy."""

import asyncio
import weakref

import pytest
import trio

from agentloop import (
    Agent,
    ConfigError,
    ModelError,
    open_scheduler,
)
from agentloop.testing import ScriptedModel
from tests.hosts.support import Job, calling, hosts, ticks


def test_errors_arrive_bare():
    """`except ModelError` catches a failed turn, and a block's own error comes out as it was."""

    async def main():
        with pytest.raises(ModelError) as failed:
            await Agent(ScriptedModel(ModelError("Down.", kind="server"))).run("go")
        assert failed.value.result.status == "failed"
        job, own = Job(), KeyError("mine")
        with pytest.raises(KeyError) as raised:
            async with calling(job.work).open_turn("go"):
                await job.started.wait()
                raise own
        assert raised.value is own and job.cleaned

    asyncio.run(main())


# `deps` is a list that each caller empties: a frame that holds a failed turn keeps its variables.
async def read_turn(agent, deps):
    async with agent.open_turn("go", deps=deps.pop()) as turn:
        async for _ in turn:
            pass


def read_turn_sync(agent, deps):
    with agent.open_turn_sync("go", deps=deps.pop()) as turn:
        for _ in turn:
            pass


async def run_turn(agent, deps):
    await agent.run("go", deps=deps.pop())


def on_asyncio(take_turn):
    def caller(agent, deps, inspect):
        async def main():
            try:
                await take_turn(agent, deps)
            except KeyError as error:
                inspect(error)

        asyncio.run(main())

    return caller


def without_a_loop(take_turn):
    def caller(agent, deps, inspect):
        try:
            take_turn(agent, deps)
        except KeyError as error:
            inspect(error)

    return caller


callers = pytest.mark.parametrize(
    "caller",
    [
        on_asyncio(run_turn),
        on_asyncio(read_turn),
        without_a_loop(lambda agent, deps: agent.run_sync("go", deps=deps.pop())),
        without_a_loop(read_turn_sync),
    ],
    ids=["run", "open_turn", "run_sync", "open_turn_sync"],
)


class Deps:
    pass


class Passing:
    async def around_model(self, ctx, request, call_next):
        return await call_next(request)


@callers
def test_an_error_crosses_as_the_same_object(caller):
    """From a model on asyncio, through Trio and a hook on asyncio, to the caller."""
    failure, caught = KeyError("mine"), []

    async def fail(request):
        raise failure

    caller(Agent(ScriptedModel(fail), hooks=[Passing()], deps_type=Deps), [Deps()], caught.append)
    assert len(caught) == 1 and caught[0] is failure


@callers
def test_a_failed_turn_frees_its_deps_without_the_collector(caller, no_cycle_collector):
    """No crossing ties the error into a cycle with the caller's arguments."""

    async def fail(request):
        raise KeyError

    deps, caught = [Deps()], []
    kept = weakref.ref(deps[0])
    agent = Agent(ScriptedModel(fail, record=False), hooks=[Passing()], deps_type=Deps)
    caller(agent, deps, lambda error: caught.append(type(error)))
    assert caught == [KeyError] and kept() is None


@hosts
@pytest.mark.parametrize("place", ["instructions", "hook", "model"])
def test_a_callback_on_the_wrong_loop_names_the_remedy(run, place):
    """The error that fails the turn gets one note, however many hooks it passes."""
    needed, sleep = ("asyncio", asyncio.sleep) if run is trio.run else ("trio", trio.sleep)

    async def misplaced(*_):
        await sleep(0.001)

    class Misplaced:
        name, respond, around_model = "misplaced", misplaced, misplaced

    agent = Agent(
        Misplaced() if place == "model" else ScriptedModel("hi"),
        instructions=misplaced if place == "instructions" else "",
        hooks=[Passing(), Misplaced() if place == "hook" else Passing()],
    )

    async def main():
        with pytest.raises(RuntimeError) as raised:
            await agent.run("go")
        [note] = raised.value.__notes__
        assert f'runs_on="{needed}"' in note

    run(main)


@pytest.mark.parametrize("passes", range(1, 6))
def test_a_block_cancelled_on_the_way_in_frees_its_deps(passes, no_cycle_collector):
    async def enter(deps):
        async with Agent(ScriptedModel("hi", record=False)).open_turn("go", deps=deps):
            await asyncio.Event().wait()

    async def main():
        deps = Deps()
        kept, task = weakref.ref(deps), asyncio.create_task(enter(deps))
        await ticks(passes)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        return kept

    assert asyncio.run(main())() is None


def test_a_scheduler_refuses_another_loop():
    agent = Agent(ScriptedModel("hi"))

    async def main():
        async with open_scheduler() as scheduler:
            with pytest.raises(ConfigError, match="another event loop"):
                await asyncio.to_thread(asyncio.run, scheduler.start_turn(agent, "go"))
            assert (await (await scheduler.start_turn(agent, "go")).wait()).text == "hi"

    asyncio.run(main())
