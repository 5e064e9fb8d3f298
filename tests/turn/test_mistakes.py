"""The usual mistakes of a new user. Each error says what to write instead."""

import asyncio

import pytest

from agentloop import (
    Agent,
    AgentloopError,
    Approve,
    ConfigError,
    HistoryError,
    UserMessage,
    dump_messages,
    open_scheduler,
    tool,
)
from agentloop.mcp import open_mcp
from agentloop.store import open_store
from agentloop.testing import ScriptedModel, open_model_server
from tests.support import agent_calling

AGENT = Agent(ScriptedModel(lambda request: "Hello.", record=False))
BLOCKS = {
    "open_turn": lambda: AGENT.open_turn("go"),
    "open_scheduler": open_scheduler,
    "open_store": lambda: open_store("no/such/folder.db"),
    "open_mcp": lambda: open_mcp(command=["never"]),
    "open_model_server": lambda: open_model_server("Hello."),
}


@pytest.mark.parametrize("name", BLOCKS)
async def test_a_block_needs_async_with(name):
    """`await`, `async for` and a plain `with` are each told so."""
    remedy = rf"async with \.\.\.{name}\("
    with pytest.raises(TypeError, match=remedy):
        await BLOCKS[name]()
    with pytest.raises(TypeError, match=remedy):
        aiter(BLOCKS[name]())
    with pytest.raises(TypeError, match=remedy), BLOCKS[name]():
        pass


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_needs_a_loop(name):
    """On neither Trio nor asyncio, nothing is begun."""

    async def enter():
        async with BLOCKS[name]():
            pass

    with pytest.raises(ConfigError, match=r"trio\.run"):
        enter().send(None)


async def test_a_block_is_entered_once():
    """The second time says to make another."""
    block = AGENT.open_turn("go")
    async with block:
        pass
    with pytest.raises(RuntimeError, match=r"Call open_turn\(\.\.\.\) again"):
        async with block:
            pass


@pytest.mark.parametrize(
    "prompt", [UserMessage("hi"), (UserMessage("hi"),), [{"role": "user", "content": "hi"}]]
)
async def test_messages_are_not_a_prompt(prompt):
    """They belong in `history=`."""
    with pytest.raises(ConfigError, match="history="):
        await AGENT.run(prompt)


async def test_a_result_is_not_its_messages():
    """Neither as a history nor to dump."""
    result = await AGENT.run("go")
    with pytest.raises(HistoryError, match=r"result\.messages"):
        dump_messages(result)
    with pytest.raises(HistoryError, match=r"result\.messages"):
        await AGENT.run("go", history=result)


async def test_a_missing_output_says_how_to_get_one():
    """For a turn whose block was left at once, and for a paused one."""
    async with AGENT.open_turn("go") as turn:
        pass
    with pytest.raises(AgentloopError, match=r"await turn\.wait"):
        _ = turn.result.output
    agent = agent_calling(tool(lambda: "paid", name="pay", needs_approval=True))
    paused = await agent.run("go")
    with pytest.raises(AgentloopError, match="answers="):
        _ = paused.output
    with pytest.raises(ConfigError, match=r"the class Approve itself.*Approve\(\)"):
        await agent.run(None, history=paused.messages, answers={paused.pending[0].id: Approve})


def test_an_agents_wrong_options_are_named():
    """A typo, no output type, and tools whose block was never entered."""
    with pytest.raises(TypeError, match=r"no 'instruction'.*instructions"):
        AGENT.replace(instruction="Be brief.")
    with pytest.raises(ConfigError, match="Leave output= out"):
        AGENT.replace(output=None)
    with pytest.raises(ConfigError, match="async with open_mcp"):
        AGENT.replace(tools=BLOCKS["open_mcp"]())


async def test_asyncio_in_a_tool_is_explained_in_the_log(caplog):
    """Its own error does not name the remedy."""

    async def nap():
        await asyncio.sleep(0.001)

    await agent_calling(nap).run("go")
    assert 'runs_on="asyncio"' in caplog.text
