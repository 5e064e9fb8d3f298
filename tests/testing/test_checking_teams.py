"""`check_cancellation` with handoffs and paused sub-agents."""

import asyncio
import contextlib

import pytest
import trio

from agentloop import Agent, Approve, ModelError, ToolResultMessage, tool
from agentloop.models import Fallback
from agentloop.testing import Call, CancellationCheckError, ScriptedModel, check_cancellation


async def careful():
    await trio.sleep(1)


async def careless():
    with contextlib.suppress(trio.Cancelled):
        await trio.sleep(1)


def desk(work):
    """There and back again, with one script for both agents."""
    calls = Call("transfer_to_billing"), Call(work.__name__), Call("transfer_to_triage")
    model = ScriptedModel(*calls, "Done.")
    billing = Agent(model, name="billing", tools=[work], handoffs=lambda: [triage])
    triage = Agent(model, name="triage", handoffs=[billing])
    return triage


def test_tools_behind_a_handoff_are_checked():
    """Only the one that swallows its cancellation fails."""
    assert check_cancellation(desk(careful), "Hi").tools == ("careful",)
    with pytest.raises(CancellationCheckError, match="'careless' swallowed"):
        check_cancellation(desk(careless), "Hi")


@pytest.mark.parametrize("work", [careful, careless])
def test_an_approved_tool_behind_a_handoff_is_checked(work):
    """The paused history says which agent goes on, and each trial spends the answer afresh."""

    def reply(request):
        return "Done." if request.messages[-1].name == work.__name__ else Call(work.__name__)

    billing = Agent(ScriptedModel(reply), name="billing", tools=[tool(work, needs_approval=True)])
    agent = Agent(ScriptedModel(Call("transfer_to_billing")), name="triage", handoffs=[billing])
    paused = agent.run_sync("Hi")
    resuming = {"history": paused.messages, "answers": {paused.pending[0].id: Approve()}}
    if work is careful:
        assert check_cancellation(agent, None, **resuming).tools == ("careful",)
    else:
        with pytest.raises(CancellationCheckError, match="'careless' swallowed"):
            check_cancellation(agent, None, **resuming)


def test_each_script_of_a_fallback_is_rewound():
    down = ScriptedModel(*[ModelError("Down.", kind="server")] * 2)
    agent = Agent(Fallback(down, ScriptedModel(Call("careful"), "Done.")), tools=[careful])
    assert check_cancellation(agent, "Hi", max_points=5).tools == ("careful",)


def test_a_sub_agent_pauses_and_goes_on_under_the_check():
    """Watching its tool does not turn the pause into an error."""

    def once(call):
        def reply(request):
            return "Done." if isinstance(request.messages[-1], ToolResultMessage) else call

        return ScriptedModel(reply)

    child = Agent(once(Call("careful")), name="child", tools=[tool(careful, needs_approval=True)])
    agent = Agent(once(Call("child", {"prompt": "Go."})), tools=[child.as_tool()])
    seen = set()
    check_cancellation(agent, "Hi", invariant=lambda result, _: seen.add(result.status))
    assert seen == {"paused", "stopped"}
    paused = trio.run(agent.run, "Hi")
    check_cancellation(
        agent,
        None,
        history=paused.messages,
        answers={paused.pending[-1].id: Approve()},
        invariant=lambda result, _: seen.add(result.status),
    )
    assert "completed" in seen


class Kit:
    """A toolset that brings `late` once `unlock` has run."""

    def __init__(self, late):
        self.depth, self.deepest = 0, 0

        async def unlock():
            self.tools.append(late)

        self.tools = [unlock]

    async def around_turn(self, ctx, deps, call_next):
        self.depth += 1
        self.deepest = max(self.deepest, self.depth)
        try:
            return await call_next(deps)
        finally:
            self.depth -= 1


def with_kit(late, name):
    return Agent(ScriptedModel(Call("unlock"), Call(name), "Done."), tools=[Kit(late)])


def test_a_tool_that_a_toolset_brings_later_is_checked_in_virtual_time():
    async def slow():
        await trio.sleep(3600)

    report = check_cancellation(lambda: with_kit(slow, "slow"), "Hi", max_points=5)
    assert report.tools == ("slow", "unlock")
    with pytest.raises(CancellationCheckError, match="'careless' swallowed"):
        check_cancellation(lambda: with_kit(careless, "careless"), "Hi")


def test_a_task_that_a_toolsets_later_asyncio_tool_leaks_is_found():
    tasks = []

    @tool(runs_on="asyncio")
    async def leaky():
        tasks.append(asyncio.create_task(asyncio.sleep(60)))

    with pytest.raises(CancellationCheckError, match="'leaky' left an asyncio task running"):
        check_cancellation(lambda: with_kit(leaky, "leaky"), "Hi")


def test_a_shared_toolset_wraps_each_trial_once():
    kit, model = Kit(careful), ScriptedModel(Call("careful"), "Done.")
    billing = Agent(model, name="billing", tools=[kit])
    agent = Agent(model, tools=[careful, kit], hooks=[kit], handoffs=[billing])
    check_cancellation(agent, "Hi", max_points=5)
    assert (kit.deepest, kit.depth) == (1, 0)
