"""Hooks that hide tools, copy the request or open a nursery."""

import attrs
import pytest
import trio

from agentloop import (
    Agent,
    Approve,
    AssistantMessage,
    ModelError,
    ToolCall,
    ToolError,
    ToolFinished,
    ToolResultMessage,
    ToolStarted,
    UserMessage,
    dump_messages,
    load_messages,
    tool,
)
from agentloop.hooks import TrimHistory
from agentloop.models import Fallback, Retry, ToolSpec
from agentloop.testing import Call, ScriptedModel
from tests.models.servers import CALL, HELLO, agent_at, serving, whole
from tests.support import of_type, read_all, statuses, tool_results


class InNurseries:
    async def around_model(self, ctx, request, call_next):
        async with trio.open_nursery(), trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep, 1)
            return await call_next(request)

    async def around_tool(self, ctx, call, call_next):
        async with trio.open_nursery():
            raise ToolError("Refused.")


def failing_once(kind, **options):
    return ScriptedModel(ModelError("No.", kind=kind), "done", **options)


@pytest.mark.parametrize(
    "model",
    [
        lambda: failing_once("server", retry=Retry()),
        lambda: Fallback(failing_once("quota"), ScriptedModel("done")),
        lambda: failing_once("context_overflow"),
        lambda: ScriptedModel(Call("look"), "done"),
    ],
    ids=["retry", "fallback", "trimming", "tool error"],
)
async def test_a_lone_error_is_read_through_a_hooks_nurseries(model, autojump_clock):
    """The turn goes on as it would if the error were bare."""
    agent = Agent(model(), hooks=[TrimHistory(max_tokens=100_000), InNurseries()])
    history = [UserMessage("More. " * 50), AssistantMessage("More. " * 50)] * 10
    assert (await agent.run("go", history=history)).text == "done"


async def test_a_lone_error_is_read_through_a_models_nursery(autojump_clock):
    """So a model of your own may have tasks, and still be retried."""
    inner = failing_once("server")

    class Own:
        name, retry = "own", Retry()

        async def respond(self, request, reply):
            async with trio.open_nursery():
                await inner.respond(request, reply)

    assert (await Agent(Own()).run("go")).text == "done"


class HideWipe:
    async def around_model(self, ctx, request, call_next):
        return await call_next(request.replace(tools=request.tools[:-1]))


def agent_hiding_wipe(*replies, hooks=(), **options):
    def wipe():
        pytest.fail("The hidden tool ran.")

    tools = [tool(lambda: 1, name="pay", needs_approval=True, sequential=True)]
    model = ScriptedModel(*replies, "done")
    return Agent(model, tools=[*tools, tool(wipe, **options)], hooks=[HideWipe(), *hooks])


@pytest.mark.parametrize("needs_approval", [False, True])
@pytest.mark.parametrize("name", ["wipe", "guess"])
async def test_a_hidden_tool_is_unknown(name, needs_approval):
    """It neither runs, nor asks for approval, nor is named to the model."""
    agent = agent_hiding_wipe(Call(name), needs_approval=needs_approval)
    async with agent.open_turn("go") as turn:
        events = of_type(await read_all(turn), ToolStarted, ToolFinished)
    assert [type(event) for event in events] == [ToolStarted, ToolFinished]
    [answer] = tool_results(turn.result)
    assert answer.text == f"There is no tool named {name!r}. Use one of: pay."


async def test_a_hidden_tool_stays_unknown_after_a_pause():
    """Even if its call came after the one that paused."""
    agent = agent_hiding_wipe([Call("pay", id="p"), Call("wipe")])
    paused = await agent.run("go")
    assert [call.id for call in paused.pending] == ["p"]
    history = load_messages(dump_messages(paused.messages))
    result = await agent.run(None, history=history, answers={"p": Approve()})
    assert statuses(result) == ["ok", "error"]


async def test_an_inner_hook_cannot_call_what_an_outer_one_hid():
    """A cache that answers by itself is bound by the request that it was given."""

    class Cache:
        async def around_model(self, ctx, request, call_next):
            return AssistantMessage([ToolCall("c", "wipe")] if ctx.step == 1 else "done")

    assert statuses(await agent_hiding_wipe(hooks=[Cache()]).run("go")) == ["error"]


async def test_a_reply_is_bound_by_the_request_that_it_answered():
    """Though its hook has since asked again with every tool."""

    class AskTwice:
        async def around_model(self, ctx, request, call_next):
            first = await call_next(request.replace(tools=[]))
            await call_next(request)
            return first

    model = ScriptedModel(Call("wipe"), "unused", "done", "unused")
    agent = Agent(model, tools=[tool(lambda: 1, name="wipe")], hooks=[AskTwice()])
    assert statuses(await agent.run("go")) == ["error"]


async def test_a_hook_may_still_offer_and_answer_a_tool_of_its_own():
    """Only the agent's tools can be run, but a tool hook sees every call that was offered."""

    class Extra:
        async def around_model(self, ctx, request, call_next):
            spec = ToolSpec(name="extra", description="", schema={"type": "object"})
            return await call_next(request.replace(tools=[*request.tools, spec]))

        async def around_tool(self, ctx, call, call_next):
            return ToolResultMessage(call.id, call.name, "mine")

    assert statuses(await agent_hiding_wipe(Call("extra"), hooks=[Extra()]).run("go")) == ["ok"]


async def test_a_request_is_a_plain_value():
    """A copy made in any way goes over the turn's connection."""

    class Copy:
        async def around_model(self, ctx, request, call_next):
            return await call_next(attrs.evolve(request))

    async with serving(whole(CALL), whole(CALL), whole(HELLO)) as server:
        await agent_at(server.url).replace(hooks=[Copy()]).run("go")
    assert server.connections == 1
