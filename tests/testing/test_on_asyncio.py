"""The testing tools with asyncio tools, and from an asyncio host."""

import asyncio
import contextlib
import threading

import pytest
import trio

from agentloop import Agent, ToolContext, open_asyncio, tool
from agentloop.models import OpenAIChat
from agentloop.testing import (
    Call,
    CancellationCheckError,
    ScriptedModel,
    check_cancellation,
    open_model_server,
)


def calling(function):
    tools = [tool(function, name="work", runs_on="asyncio")]
    return Agent(ScriptedModel(Call("work"), "Done."), tools=tools)


async def nap():
    await asyncio.sleep(0)


def test_a_sound_tool_is_cancelled_at_each_of_its_awaits():
    """Its `finally` may await, and its deps are on its own loop."""
    reached = set()

    @contextlib.asynccontextmanager
    async def make_deps():
        async with open_asyncio() as aio:
            yield await aio.run(get_loop)

    async def get_loop():
        return asyncio.get_running_loop()

    async def work(ctx: ToolContext):
        assert asyncio.get_running_loop() is ctx.deps
        for step in range(3):
            try:
                await nap()
            except asyncio.CancelledError:
                await asyncio.sleep(0.001)
                reached.add(step)
                raise

    assert check_cancellation(calling(work), "go", make_deps=make_deps).tools == ("work",)
    assert reached == {0, 1, 2}


async def swallows():
    await nap()
    with contextlib.suppress(asyncio.CancelledError):
        await nap()


async def raises():
    try:
        await nap()
    except asyncio.CancelledError:
        raise KeyError("gone") from None


async def leaks():
    task = asyncio.create_task(asyncio.Event().wait())
    await nap()
    task.cancel()
    await asyncio.wait([task])


async def hangs():
    try:
        await nap()
    except asyncio.CancelledError:
        await asyncio.Event().wait()


def gives_a_coroutine():
    return swallows()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (swallows, "swallowed"),
        (gives_a_coroutine, "swallowed"),
        (raises, "raised"),
        (leaks, "leaked"),
        (hangs, "overstayed"),
    ],
)
def test_each_fault_of_an_asyncio_tool_is_found(function, cause):
    """The finding names the tool's line."""
    seconds, threads = 0.1 if function is hangs else 5, set(threading.enumerate())
    with pytest.raises(CancellationCheckError) as caught:
        check_cancellation(calling(function), "go", cleanup_timeout=seconds)
    assert {finding.cause for finding in caught.value.findings} == {cause}
    assert any("test_on_asyncio.py:" in x for each in caught.value.findings for x in each.places)
    assert "check_cancellation" not in {each.name for each in set(threading.enumerate()) - threads}


def test_a_model_server_serves_an_asyncio_host():
    """Its reply function runs on the host's loop, and one that fails ends the block."""

    async def reply(request):
        await asyncio.sleep(0.001)
        return {"go": "hello"}[request.messages[-1].text]

    async def main():
        async with open_model_server(reply) as server:
            agent = Agent(OpenAIChat("m", base_url=server.base_url, api_key="k"))
            assert (await agent.run("go")).text == "hello"
            await server.wait_disconnected()
            await agent.run("other")

    with pytest.raises(KeyError, match="other"):
        asyncio.run(main())


def test_an_asyncio_host_needs_no_change_to_the_agent():
    """Tools, sub-agents' tools, hooks, deps and the invariant all run on one asyncio loop."""
    seen = set()

    def note(what, deps):
        assert asyncio.get_running_loop() is deps
        seen.add(what)

    @contextlib.asynccontextmanager
    async def make_deps():
        yield asyncio.get_running_loop()
        await nap()

    async def work(ctx: ToolContext):
        note("tool", ctx.deps)
        await nap()

    async def inner(ctx: ToolContext):
        note("inner tool", ctx.deps)

    @tool(runs_on="trio")
    async def native():
        await trio.lowlevel.checkpoint()

    class Hook:
        async def around_tool(self, ctx, call, call_next):
            note("hook", ctx.deps)
            return await call_next(call)

    async def invariant(result, deps):
        note("invariant", deps)

    script = ScriptedModel(lambda request: Call("inner") if request.step == 1 else "Done.")
    helper = Agent(script, tools=[inner]).as_tool(name="helper", description="Helps.")
    model = ScriptedModel(Call("work"), Call("helper", {"prompt": "go"}), Call("native"), "Done.")
    agent = Agent(model, tools=[work, helper, native], hooks=[Hook()])
    report = check_cancellation(
        agent, "go", runs_on="asyncio", make_deps=make_deps, invariant=invariant, max_points=8
    )
    assert report.tools == ("helper", "native", "work")
    assert seen == {"tool", "inner tool", "hook", "invariant"}


@pytest.mark.parametrize(("function", "cause"), [(swallows, "swallowed"), (leaks, "leaked")])
def test_faults_are_found_from_an_asyncio_host(function, cause):
    agent = Agent(ScriptedModel(Call(function.__name__), "Done."), tools=[function])
    with pytest.raises(CancellationCheckError) as caught:
        check_cancellation(agent, "go", runs_on="asyncio")
    assert {finding.cause for finding in caught.value.findings} == {cause}


def test_an_asyncio_tool_checked_on_trio_is_told_of_runs_on():
    agent = Agent(ScriptedModel(Call("work"), "Done."), tools=[tool(needs_asyncio, name="work")])
    with pytest.raises(CancellationCheckError, match='runs_on="asyncio"'):
        check_cancellation(agent, "go")


async def needs_asyncio():
    await asyncio.sleep(0.001)
