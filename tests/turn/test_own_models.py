"""A user's own model loses nothing that it writes, and gets told about its mistakes."""

from types import SimpleNamespace

import pytest
import trio

from agentloop import Agent, ConfigError, Limits, ModelError, TextDelta, Usage
from agentloop.hooks import Guard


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


async def flushes_from_two_tasks(reply):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(reply.flush)
        nursery.start_soon(reply.flush)


async def gives_up_on_a_flush(reply):
    with trio.move_on_after(0.5):
        await reply.flush()


@pytest.mark.parametrize("flush", [flushes_from_two_tasks, gives_up_on_a_flush])
@pytest.mark.parametrize("hooks", [[], [Guard(prompt=lambda ctx, prompt: None)]])
async def test_deltas_arrive_whole_and_in_order_however_they_are_flushed(
    autojump_clock, flush, hooks
):
    """A flush that waits for a slow consumer holds no delta of its own to lose or delay."""

    async def respond(request, reply):
        for letter in "abcdefghij":
            reply.add_text(letter)
        await flush(reply)

    model = SimpleNamespace(name="mine", respond=respond)
    async with Agent(model, hooks=hooks, limits=Limits(event_buffer=3)).open_turn("go") as turn:
        await trio.sleep(1)
        shown = [event.text async for event in turn if isinstance(event, TextDelta)]
    assert "".join(shown) == turn.result.text == "abcdefghij"
