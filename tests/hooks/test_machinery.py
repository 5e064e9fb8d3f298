"""How hooks wrap model attempts and tool calls."""

from types import SimpleNamespace

import attrs
import pytest
import trio

from agentloop import (
    Agent,
    AssistantMessage,
    ConfigError,
    HistoryError,
    ModelError,
    Retrying,
    TextDelta,
    ToolCall,
    ToolError,
    UserMessage,
)
from agentloop.models import Retry
from agentloop.testing import Call, ScriptedModel
from tests.support import agent_calling, of_type, read_all, statuses, tool_results


async def echo(text: str = "secret"):
    return text


def model_hook(function):
    return [SimpleNamespace(around_model=function)]


def tool_hook(function):
    return [SimpleNamespace(around_tool=function)]


async def test_the_first_is_outermost_and_each_attempt_passes_through(autojump_clock):
    """An edit changes what is sent, never the history."""

    def adding(text):
        async def hook(ctx, request, call_next):
            return await call_next(request.replace(messages=[*request.messages, UserMessage(text)]))

        return model_hook(hook)

    model = ScriptedModel(ModelError("cut", kind="network"), "hi", retry=Retry(attempts=2))
    result = await Agent(model, hooks=adding("a") + adding("b")).run("go")
    assert [[m.text for m in request.messages] for request in model.requests] == [
        ["go", "a", "b"]
    ] * 2
    assert [message.text for message in result.messages] == ["go", "hi"]


async def test_asking_again_voids_the_first_replys_deltas():
    """Both are counted."""

    async def twice(ctx, request, call_next):
        await call_next(request)
        reply = await call_next(request)
        assert ctx.usage.requests == 2
        return reply

    async with Agent(ScriptedModel("one", "two"), hooks=model_hook(twice)).open_turn("go") as turn:
        events = of_type(await read_all(turn), TextDelta, Retrying)
    assert [type(event) for event in events] == [TextDelta, Retrying, TextDelta]
    assert (turn.result.output, turn.result.usage.requests) == ("two", 2)


async def test_a_hooks_own_reply_is_streamed_and_gets_unique_ids():
    """As from a cache."""

    async def cached(ctx, request, call_next):
        return AssistantMessage(["hi", *[ToolCall("a", "echo")] * (ctx.step < 3)])

    async with Agent(ScriptedModel(), tools=[echo], hooks=model_hook(cached)).open_turn(
        "go"
    ) as turn:
        assert len(of_type(await read_all(turn), TextDelta)) == 3
    assert len({result.call_id for result in tool_results(turn.result)}) == 2


async def test_a_tool_hook_edits_arguments_and_results_or_refuses():
    """A ToolError is only that call's result."""

    async def guard(ctx, call, call_next):
        if call.arguments["text"] == "bad":
            raise ToolError("Not allowed.")
        result = await call_next(attrs.evolve(call, arguments={"text": "edited"}))
        return attrs.evolve(result, content=result.text.upper())

    model = ScriptedModel([Call("echo", {"text": "bad"}), Call("echo", {"text": "good"})], "done")
    result = await Agent(model, tools=[echo], hooks=tool_hook(guard)).run("go")
    assert [answer.text for answer in tool_results(result)] == ["Not allowed.", "EDITED"]


async def test_a_hooks_exception_fails_the_turn_bare_and_reaps_the_rest(autojump_clock):
    """What it may have meant to redact stays out of the history."""

    async def broken(ctx, call, call_next):
        await call_next(call)
        raise KeyError

    with pytest.raises(KeyError):
        async with agent_calling(trio.sleep_forever, echo, hooks=tool_hook(broken)).open_turn(
            "go"
        ) as turn:
            await turn.wait()
    assert (turn.result.status, statuses(turn.result)) == ("failed", ["interrupted"] * 2)


async def test_a_hooks_mistakes_are_named():
    """A forgotten return, a call without its result, and something that is no hook."""

    async def forgetful(ctx, request, call_next):
        await call_next(request)

    async def clumsy(ctx, request, call_next):
        return await call_next(request.replace(messages=request.messages[:2]))

    with pytest.raises(ConfigError, match="forgetful returned a NoneType"):
        await agent_calling(echo, hooks=model_hook(forgetful)).run("go")
    with pytest.raises(HistoryError, match="has no result"):
        await agent_calling(echo, hooks=model_hook(clumsy)).run("go")
    with pytest.raises(ConfigError, match="around_model, around_tool"):
        Agent(ScriptedModel(), hooks=[forgetful])
