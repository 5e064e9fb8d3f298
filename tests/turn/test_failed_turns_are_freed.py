"""A failed turn goes when the caller drops it, with no help from the cycle collector."""

import contextlib
import copy
import gc
import logging
import pickle
import weakref

import pytest
import trio

from agentloop import Agent, Limits, ModelError, open_scheduler
from agentloop.models import Retry
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel


class Deps:
    pass


class BrokenModelHook:
    async def around_model(self, ctx, request, call_next):
        raise LookupError


class BrokenToolHook:
    async def around_tool(self, ctx, call, call_next):
        async with trio.open_nursery():
            raise LookupError


async def look(): ...


def broken_instructions(deps):
    raise LookupError


def down(request):
    return ModelError("Down.", kind="server")


CALLING = Agent(ScriptedModel(lambda request: Call("look"), record=False), tools=[look])
AGENTS = {
    "model": Agent(ScriptedModel(down, record=False, retry=Retry(attempts=2, initial_delay=0))),
    "model hook": CALLING.replace(hooks=[BrokenModelHook()]),
    "tool hook": CALLING.replace(hooks=[BrokenToolHook()]),
    "instructions": CALLING.replace(instructions=broken_instructions),
    "limit": CALLING.replace(limits=Limits(max_steps=1)),
    "output": Agent(ScriptedModel(lambda request: "no JSON", record=False), output=int),
    "sub-agent": Agent(
        ScriptedModel(lambda request: Call("sub", {"prompt": "go"}), record=False),
        tools=[CALLING.as_tool(name="sub", description="")],
        limits=Limits(max_tool_calls=1),
    ),
}


async def by_run(scheduler, agent, deps):
    await agent.run("go", deps=deps())


async def in_a_block(scheduler, agent, deps):
    async with scheduler.open_turn(agent, "go", deps=deps()):
        await trio.sleep(0.05)


async def in_the_background(scheduler, agent, deps):
    assert (await (await scheduler.start_turn(agent, "go", deps=deps())).wait()).error


@contextlib.contextmanager
def watched_deps():
    alive = weakref.WeakSet()

    def make():
        alive.add(deps := Deps())
        return deps

    logging.disable()  # a kept record keeps its exception
    gc.disable()
    try:
        yield make
        assert not alive
    finally:
        gc.enable()
        logging.disable(logging.NOTSET)


@pytest.mark.parametrize("way", [by_run, in_a_block, in_the_background])
@pytest.mark.parametrize("failure", AGENTS)
async def test_its_deps_are_freed_without_the_cycle_collector(failure, way, tmp_path):
    """They hold connections and keys, which must not pile up during an outage."""
    async with open_store(tmp_path / "db") as store, open_scheduler(store=store) as scheduler:
        with watched_deps() as deps:
            with contextlib.suppress(Exception):
                await way(scheduler, AGENTS[failure], deps)
            await trio.sleep(0.03)


@pytest.mark.parametrize("wrap", [lambda deps: deps, lambda deps: {"db": deps}])
@pytest.mark.parametrize("failure", ["model", "model hook"])
async def test_a_caller_that_held_the_turn_has_deps_freed_without_the_cycle_collector(
    failure, wrap
):
    """Its own frame is in a cycle with the turn and the error."""

    async def fail():
        with contextlib.suppress(Exception):
            async with AGENTS[failure].open_turn("go", deps=wrap(deps())) as turn:
                await turn.wait()

    with watched_deps() as deps:
        await fail()
        await trio.sleep(0.01)


async def test_an_error_and_its_result_are_freed_without_the_cycle_collector():
    """Yet each leads to the other."""
    with watched_deps():
        try:
            await AGENTS["model"].run("go")
        except ModelError as error:
            assert error.result.error is error
            assert error.result is error.result
            for twin in (copy.copy(error), pickle.loads(pickle.dumps(error))):
                assert twin.result.messages == error.result.messages
            gone = weakref.ref(error), weakref.ref(error.result)
        await trio.sleep(0.01)
        assert [each() for each in gone] == [None, None]
