"""The testing tools with asyncio tools, and from an asyncio host."""

import asyncio
import contextlib
import threading

import pytest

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
    assert "test_on_asyncio.py:" in caught.value.findings[0].places[0]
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
