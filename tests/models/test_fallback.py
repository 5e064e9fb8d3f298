"""Fallback moves on after a retryable failure or an exhausted quota, and never after a stop."""

import math

import pytest
import trio

from agentloop import Agent, ConfigError, ModelError, Retrying, TextDelta, Usage
from agentloop.models import Fallback, Retry
from agentloop.testing import ScriptedModel, Wait
from tests.support import of_type, read_all, read_until


def failing(kind, **details):
    reply = [Usage(input_tokens=3), "void", ModelError("no", kind=kind, **details)]
    return ScriptedModel(lambda request: reply, name="first", retry=Retry(attempts=2))


@pytest.mark.parametrize(
    ("kind", "details", "tries"),
    [("server", {}, 2), ("quota", {}, 1), ("rate_limit", {"retry_after": 3600}, 1)],
)
async def test_it_moves_on_once_the_first_has_had_its_tries(kind, details, tries, autojump_clock):
    """Each move voids the deltas, and usage is kept apart for each model."""
    model = Fallback(Fallback(failing(kind, **details)), ScriptedModel("fine", name="second"))
    async with Agent(model).open_turn("go") as turn:
        retries = of_type(await read_all(turn), Retrying)
    assert [event.attempt for event in retries] == list(range(1, tries + 1))
    assert retries[-1].delay == 0
    assert (turn.result.output, turn.result.messages[-1].model) == ("fine", "second")
    assert turn.result.usage.by_model["first"].input_tokens == 3 * tries
    assert trio.current_time() < 10


@pytest.mark.parametrize(
    "kind", ["auth", "bad_request", "context_overflow", "not_found", "protocol"]
)
async def test_a_failure_that_needs_mending_is_not_hidden(kind):
    """The second model is never asked."""
    second = ScriptedModel("fine")
    with pytest.raises(ModelError) as caught:
        await Agent(Fallback(failing(kind), second)).run("go")
    assert (caught.value.kind, second.requests) == (kind, [])


async def test_the_last_failure_is_raised(autojump_clock):
    """When every model fails."""
    with pytest.raises(ModelError) as caught:
        await Agent(Fallback(failing("server"), failing("quota"))).run("go")
    assert (caught.value.kind, caught.value.result.usage.requests) == ("quota", 3)
    assert caught.value.details["earlier_models"] == [{"model": "first", "kind": "server"}]


async def test_a_stop_does_not_move_on():
    """Even if the model turns its cancellation into a network error."""

    class Careless:
        name = "careless"

        async def respond(self, request, reply):
            try:
                await ScriptedModel(["so", Wait(math.inf)]).respond(request, reply)
            finally:
                raise ModelError("cut", kind="network")

    second = ScriptedModel("fine")
    async with Agent(Fallback(Careless(), second)).open_turn("go") as turn:
        await read_until(turn, TextDelta)
    assert (turn.result.status, turn.result.text, second.requests) == ("stopped", "so", [])


def test_it_takes_provider_strings_and_needs_one():
    """As Agent does."""
    assert [model.name for model in Fallback("groq:a", "ollama:b").models] == ["a", "b"]
    with pytest.raises(ConfigError, match="no models"):
        Fallback()
