"""Toolsets bring tools, instructions and hooks, and may change between steps."""

from types import SimpleNamespace

import pytest

from agentloop import Agent, AgentloopError, Approve, ConfigError, ToolDefinitionError, tool
from agentloop.testing import Call, ScriptedModel, check_cancellation
from tests.support import offered, statuses


@tool(needs_approval=True)
async def pay() -> None: ...


async def look() -> None: ...


def growing(*later, **attributes):
    """A toolset whose tool `grow` adds these."""

    async def grow() -> None:
        box.tools = [grow, *later]
        box.instructions = "Grown."

    box = SimpleNamespace(tools=[grow], **attributes)
    return box


async def test_each_step_has_the_tools_and_instructions_of_that_moment():
    """The agent's own instructions are still worked out only once."""
    asked = []
    box = growing(look, instructions="Small.")
    model = ScriptedModel(Call("grow"), Call("look"), "Done.")
    agent = Agent(model, tools=box, instructions=lambda deps: asked.append(1) or "Be brief.")
    assert statuses(await agent.run("go")) == ["ok", "ok"]
    assert [offered(each) for each in model.requests[:2]] == [{"grow"}, {"grow", "look"}]
    said = [each.instructions for each in model.requests[:2]]
    assert (said, asked) == (["Be brief.\n\nSmall.", "Be brief.\n\nGrown."], [1])
    assert agent.tools == (box,)


async def test_its_hooks_wrap_only_its_own_agents_calls_inside_the_teams_hooks():
    order = []

    class Noting:
        tools = (look,)

        async def around_tool(self, ctx, call, call_next):
            order.append((self, call.name))
            return await call_next(call)

    hook, box = Noting(), Noting()
    target = Agent(ScriptedModel(Call("look"), "Done."), name="b", tools=[look])
    model = ScriptedModel(Call("transfer_to_b"))
    await Agent(model, tools=[box], hooks=[hook], handoffs=[target]).run("go")
    assert order == [(hook, "transfer_to_b"), (box, "transfer_to_b"), (hook, "look")]


async def test_an_approved_call_does_not_run_once_its_tool_has_gone():
    box = SimpleNamespace(tools=[pay])
    agent = Agent(ScriptedModel(Call("pay", id="p"), "Done."), tools=[box])
    paused = await agent.run("go")
    box.tools = []
    result = await agent.run(None, history=paused.messages, answers={"p": Approve()})
    assert statuses(result) == ["error"]


async def test_a_newcomer_never_takes_a_name_that_is_in_use(caplog):
    """Even from an earlier toolset, and in a copy of the agent. At the start it is a mistake."""
    tools = [growing(tool(pay, needs_approval=False)), SimpleNamespace(tools=[pay])]
    agent = Agent(ScriptedModel(Call("grow"), Call("pay"), Call("pay")), tools=tools)
    assert (await agent.run("go")).status == "paused"
    assert (await agent.replace(tools=[*agent.tools, look]).run("go")).status == "paused"
    assert caplog.text.count("'pay' is left out") == 1
    with pytest.raises(ConfigError, match="Two tools are named 'pay'"):
        Agent(agent.model, tools=tools)


async def test_a_deferred_tool_that_comes_later_can_be_found():
    model = ScriptedModel(Call("grow"), Call("search_tools", {"query": "look"}), "Done.")
    await Agent(model, tools=[growing(tool(look, deferred=True))]).run("go")
    assert [offered(each) - {"grow"} for each in model.requests] == [
        set(),
        {"search_tools"},
        {"search_tools", "look"},
    ]


@pytest.mark.parametrize(
    ("item", "remedy"),
    [
        (SimpleNamespace(tools=look), "a list"),
        (SimpleNamespace(tools=[], instructions=3), "a str"),
        (SimpleNamespace(tools=[], around_tool=look), "async def"),
        (Agent(ScriptedModel(), tools=[look]), "as_tool"),
    ],
)
def test_a_bad_toolset_is_refused_with_a_remedy(item, remedy):
    with pytest.raises(AgentloopError, match=remedy):
        Agent(ScriptedModel(), tools=[item])


def test_check_cancellation_sees_a_toolsets_tools():
    agent = Agent(ScriptedModel(Call("grow"), Call("look"), "Done."), tools=[growing(look)])
    assert set(check_cancellation(agent, "go").tools) == {"grow", "look"}


async def test_a_late_deferred_tool_does_not_displace_a_tool_named_like_the_search(caplog):
    own = tool(lambda: "mine", name="search_tools", needs_approval=True)
    model = ScriptedModel(Call("grow"), Call("search_tools"))
    result = await Agent(model, tools=[own, growing(tool(look, deferred=True))]).run("go")
    assert (result.status, offered(model.requests[1])) == ("paused", {"grow", "search_tools"})
    assert "'look' is left out" in caplog.text


def test_a_toolsets_own_mistakes_are_named():
    class Broken:
        @property
        def tools(self):
            return self.typo

    with pytest.raises(AttributeError, match="typo"):
        Agent(ScriptedModel(), tools=[Broken()])
    with pytest.raises(ToolDefinitionError, match="toolset's class"):
        Agent(ScriptedModel(), tools=[Broken])
