"""A user's own model gets told about its mistakes."""

from types import SimpleNamespace

import pytest
import trio

from agentloop import Agent, ConfigError, Limits, ModelError, Usage


async def returns_text(request, reply):
    return "hello"


async def yields_text(request, reply):
    yield "hello"


async def passes_a_vendors_reason(request, reply):
    reply.finish_reason = "end_turn"


async def passes_a_missing_count(request, reply):
    reply.usage = Usage(input_tokens=None)


@pytest.mark.parametrize(
    ("attributes", "remedy"),
    [
        ({"respond": returns_text}, "reply.add_text"),
        ({"respond": yields_text}, "reply.add_text"),
        ({"respond": lambda request, reply: None}, "async def"),
        ({"respond": passes_a_vendors_reason}, "one of stop, tool_calls, length"),
        ({"respond": passes_a_missing_count}, "whole numbers"),
        ({"respond": returns_text, "retry": 3}, "Retry"),
    ],
)
async def test_a_mistake_names_its_remedy(attributes, remedy):
    """Rather than losing the answer, or leaving a history that cannot be loaded."""
    with pytest.raises(ConfigError, match=remedy):
        await Agent(SimpleNamespace(name="mine", **attributes)).run("go")


async def test_an_error_behind_unread_deltas_is_logged_if_a_stop_overtakes_it(
    autojump_clock, caplog
):
    """It never vanishes."""

    async def respond(request, reply):
        for _ in range(6):
            reply.add_text("x")
        raise ModelError("out of credit", kind="quota")

    agent = Agent(SimpleNamespace(name="mine", respond=respond), limits=Limits(event_buffer=3))
    async with agent.open_turn("go"):
        await trio.sleep(1)
    assert "out of credit" in caplog.text
