"""`around_turn` lends a turn its resources, and sees how the turn really ends."""

import asyncio
import contextlib
import math
import weakref

import pytest
import trio
import trio.lowlevel

from agentloop import (
    Agent,
    Approve,
    ConfigError,
    GuardError,
    ModelError,
    ToolContext,
    ToolStarted,
    open_scheduler,
    tool,
)
from agentloop.hooks import Guard
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel, Wait
from tests.support import agent_calling, read_until, statuses


class Around:
    def __init__(self, function):
        self.function = function

    async def around_turn(self, ctx, deps, call_next):
        return await self.function(ctx, deps, call_next)


def noting(log, name=""):
    """A hook that adds its name to the deps, and notes how `call_next` ended."""

    async def around(ctx, deps, call_next):
        try:
            log.append(status := await call_next(f"{deps}{name}"))
        except Exception as error:
            await trio.sleep(1)  # as a rollback does
            log.append(type(error))
            raise
        except trio.Cancelled:
            log.append(ctx.stop_reason)
            raise
        return status

    return Around(around)


async def ended(agent, **options):
    with contextlib.suppress(Exception):
        async with agent.open_turn("go", **options) as turn:
            await turn.wait()
    return turn.result


async def test_every_part_of_the_turn_gets_the_lent_deps_after_a_pause_too():
    """The caller gave none, so it need give none with its approval."""
    log = []

    @tool(needs_approval=True)
    async def look(ctx: ToolContext) -> str:
        return ctx.deps

    agent = agent_calling(look, hooks=[noting(log, "+a"), noting(log, "+b")], instructions=str)
    paused = await agent.run("go")
    answers = {paused.pending[0].id: Approve()}
    result = await agent.run(None, history=paused.messages, answers=answers)
    assert result.messages[2].text == agent.model.requests[0].instructions == "None+a+b"
    assert log == ["paused", "paused", "completed", "completed"]


async def test_a_failure_arrives_as_its_exception_even_past_a_hook_that_hides_it(autojump_clock):
    async def refuse(ctx, message):
        raise GuardError("No.")

    async def hide(ctx, deps, call_next):
        with contextlib.suppress(GuardError):
            await call_next(deps)
        return "completed"

    log = []
    hooks = [noting(log), Around(hide), Guard(prompt=refuse)]
    result = await ended(Agent(ScriptedModel([Wait(5), "Hi"]), hooks=hooks))
    assert (result.status, type(result.error), log) == ("failed", GuardError, [GuardError])


@pytest.mark.parametrize("after_step", [False, True])
async def test_a_stop_arrives_as_a_cancellation_once_the_tools_have_ended(
    autojump_clock, after_step
):
    log = []

    async def work() -> None:
        try:
            await trio.sleep(10)
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(1)
            log.append("cleaned")

    async with agent_calling(work, hooks=[noting(log)]).open_turn("go") as turn:
        await read_until(turn, ToolStarted)
        turn.stop("bored", after_step=after_step)
        await turn.wait()
    assert (turn.result.status, log) == ("stopped", ["cleaned", "bored"])


async def test_a_hooks_own_timeout_fails_the_turn_and_interrupts_its_calls(autojump_clock):
    async def hurry(ctx, deps, call_next):
        with trio.fail_after(5):
            return await call_next(deps)

    async def work() -> None:
        try:
            await trio.sleep(math.inf)
        finally:
            raise OSError

    result = await ended(agent_calling(work, hooks=[Around(hurry)]))
    assert (type(result.error), statuses(result)) == (trio.TooSlowError, ["interrupted"])


@pytest.mark.parametrize("fault", ["skips", "repeats", "gives up", "leaves running"])
async def test_a_hook_that_misuses_call_next_fails_the_turn(autojump_clock, fault):
    async def around(ctx, deps, call_next):
        if fault == "repeats":
            await call_next(deps)
            await call_next(deps)
        elif fault == "gives up":
            with trio.move_on_after(1):
                await call_next(deps)
        elif fault == "leaves running":
            outside.start_soon(quietly, call_next)
            await trio.sleep(1)
        return "completed"

    async def quietly(call_next):
        with contextlib.suppress(ConfigError):
            await call_next(None)

    async with trio.open_nursery() as outside:
        result = await ended(Agent(ScriptedModel([Wait(5), "Hi"]), hooks=[Around(around)]))
    assert isinstance(result.error, ConfigError)
    assert result.text == ("Hi" if fault == "repeats" else "")


async def test_the_store_records_a_commit_that_fails(tmp_path):
    """It has no outcome while the hook runs, and by then the turn takes no steer."""
    seen = []

    async def commit(ctx, deps, call_next):
        await call_next(deps)
        seen.append((await store.get_turn(ctx.turn_id)).outcome)
        seen.append(handle.steer("More."))
        raise OSError

    async with open_store(tmp_path / "a.db") as store, open_scheduler(store=store) as scheduler:
        handle = await scheduler.start_turn(
            Agent(ScriptedModel("Hi"), hooks=[Around(commit)]), "go"
        )
        assert isinstance((await handle.wait()).error, OSError)
        assert (seen, (await store.get_turn(handle.id)).status) == ([None, False], "failed")


async def test_a_team_has_the_roots_hooks_and_every_toolsets():
    class Lending(Around):
        tools = ()

    log = []
    toolset = Lending(noting(log, "+toolset").function)
    target = Agent(
        ScriptedModel("Hi"), name="b", tools=toolset, hooks=[noting(log, "+b")], instructions=str
    )
    root = Agent(ScriptedModel(Call("transfer_to_b")), handoffs=[target], hooks=[noting(log, "+a")])
    await root.run("go", deps="d")
    assert target.model.requests[0].instructions == "d+a+toolset"


async def test_a_failed_turn_frees_what_was_lent(no_cycle_collector):
    class Lent: ...

    lent = weakref.WeakSet()

    async def lend(ctx, deps, call_next):
        lent.add(deps := Lent())
        return await call_next(deps)

    with contextlib.suppress(ModelError):
        model = ScriptedModel(lambda request: ModelError("No credit.", kind="quota"))
        await Agent(model, hooks=[Around(lend)]).run("go")
    await trio.lowlevel.checkpoint()
    assert not lent


def test_on_asyncio_the_hook_can_use_its_timeouts():
    async def hurry(ctx, deps, call_next):
        async with asyncio.timeout(None) as timeout:
            return await call_next(timeout)

    async def work(ctx: ToolContext) -> None:
        ctx.deps.reschedule(0)
        await asyncio.Event().wait()

    result = asyncio.run(ended(agent_calling(work, hooks=[Around(hurry)])))
    assert (type(result.error), statuses(result)) == (TimeoutError, ["interrupted"])


@pytest.mark.parametrize("setting", ["hooks", "tools"])
def test_a_hook_that_would_commit_before_the_first_step_is_refused(setting):
    class Plain:
        tools = ()

        def around_turn(self, ctx, deps, call_next):
            with deps:
                return call_next(deps)

    with pytest.raises(ConfigError, match=r"Plain\.around_turn is not async"):
        Agent(ScriptedModel(), **{setting: [Plain()]})
