"""The usual mistakes of a new user. Each error says what to write instead."""

import asyncio
import uuid

import pytest

from agentloop import (
    Agent,
    AgentloopError,
    Approve,
    ConfigError,
    HistoryError,
    ToolContext,
    UserMessage,
    dump_messages,
    open_scheduler,
    tool,
)
from agentloop.asgi import create_app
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
    """`await`, `async for`, a plain `with` and using it unopened are each told so."""
    remedy = rf"async with \.\.\.{name}\("
    with pytest.raises(TypeError, match=remedy):
        await BLOCKS[name]()
    with pytest.raises(TypeError, match=remedy):
        aiter(BLOCKS[name]())
    with pytest.raises(AttributeError, match=remedy):
        BLOCKS[name]().stop()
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


async def test_forgotten_deps_are_explained_in_the_log(caplog):
    """But not where the `None` cannot have been the deps."""

    async def pay(ctx: ToolContext):
        return ctx.deps.bank

    async def slip():
        return None.bank

    await agent_calling(slip).run("go")
    await agent_calling(pay).run("go", deps=object())
    assert (len(caplog.records), "pass deps=" in caplog.text) == (2, False)
    await agent_calling(pay).run("go")
    assert "pass deps=" in caplog.text


def test_a_handoff_is_not_a_name():
    """The usual reason for trying one is an agent that is not defined yet."""
    with pytest.raises(ConfigError, match=r"holds a str.*handoffs=lambda"):
        AGENT.replace(handoffs=["billing"])


@pytest.mark.parametrize("scheduler", [None, open_scheduler()])
def test_an_app_needs_an_open_scheduler(scheduler):
    """It is told how to name one that a lifespan opens later."""
    with pytest.raises(ConfigError, match=r"not an open scheduler.*lambda: app\.state"):
        create_app(AGENT, scheduler=scheduler)


async def test_mistakes_with_a_store_get_a_stores_remedy(tmp_path):
    """A UUID as an id, and an approval that is sent twice."""
    agent = agent_calling(tool(lambda: "paid", name="pay", needs_approval=True))
    async with open_store(tmp_path / "db") as store, open_scheduler(store=store) as scheduler:
        with pytest.raises(ConfigError, match=r"this UUID.*str"):
            await scheduler.start_turn(agent, "go", conversation_id=uuid.uuid4())
        paused = await (await scheduler.start_turn(agent, "go", conversation_id="c")).wait()
        options = {"conversation_id": "c", "answers": {paused.pending[0].id: Approve()}}
        await (await scheduler.start_turn(agent, None, **options)).wait()
        with pytest.raises(ConfigError, match=r"answered already.*conversation_id="):
            await scheduler.start_turn(agent, None, **options)
