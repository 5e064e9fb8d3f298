"""Mistakes in setting up a team, its tools and its guards. Each error names what is wrong."""

import pytest

from agentloop import Agent, ConfigError, ToolContext, tool
from agentloop.hooks import Guard
from agentloop.testing import Call, ScriptedModel


def look():
    return "seen"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"name": "front desk"}, "cannot be named 'front desk'"),
        ({"description": ["Helps."]}, "description"),
        ({"validate": lambda output: None}, r"\(ctx, output\)"),
        ({"on_tool_error": "ignore"}, '"tell" or "raise"'),
        ({"handoffs": ["billing"]}, "list of Agents"),
    ],
)
def test_a_wrong_option_is_refused_as_the_agent_is_made(options, said):
    with pytest.raises(ConfigError, match=said):
        Agent(ScriptedModel(), **options)


def test_a_sub_agent_needs_a_name():
    with pytest.raises(ConfigError, match="no name for its tool"):
        Agent(ScriptedModel()).as_tool(description="Helps.")


@pytest.mark.parametrize("options", [{}, {"reply": lambda reply: None}])
def test_a_guard_needs_a_function_of_two_arguments(options):
    with pytest.raises(ConfigError, match="no function that it can call"):
        Guard(**options)


async def test_a_guards_false_is_not_taken_for_a_pass():
    async def is_polite(ctx, reply):
        return False

    with pytest.raises(ConfigError, match="None or an AssistantMessage"):
        await Agent(ScriptedModel("Go away."), hooks=[Guard(reply=is_polite)]).run("hi")


async def test_an_enabled_that_gives_a_coroutine_is_not_taken_for_true():
    async def is_admin(ctx):
        return False

    model = ScriptedModel("never")
    with pytest.raises(ConfigError, match="'look' is async"):
        await Agent(model, tools=[tool(look, enabled=lambda ctx: is_admin(ctx))]).run("hi")
    assert not model.requests


def test_a_tool_cannot_take_the_name_of_the_search():
    tools = [tool(look, deferred=True), tool(look, name="search_tools")]
    with pytest.raises(ConfigError, match="needs the name"):
        Agent(ScriptedModel(), tools=tools)


async def test_a_wrapped_sub_agent_cannot_pause_and_its_call_does_not_run(caplog):
    """The wrapper's own work could not be resumed."""
    child = Agent(ScriptedModel(Call("look")), tools=[tool(look, needs_approval=True)])
    inner = child.as_tool(name="child", description="Helps.")

    async def ask(ctx: ToolContext):
        return await inner.function(ctx, "go")

    result = await Agent(ScriptedModel(Call("ask"), "Sorry."), tools=[ask]).run("hi")
    assert (result.status, result.messages[2].status) == ("completed", "error")
    assert "cannot be asked for here" in result.messages[2].text
    assert "unwrapped" in caplog.text
