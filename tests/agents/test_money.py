"""`Price`, `Usage.cost` and `Limits(max_cost=)`."""

import pytest

from agentloop import (
    Agent,
    ConfigError,
    LimitExceededError,
    Limits,
    ModelError,
    Usage,
    dump_event,
    load_event,
)
from agentloop.hooks import Guard
from agentloop.models import Fallback, Price, make_model
from agentloop.testing import Call, ScriptedModel, check_history, open_model_server

MILLION = Usage(input_tokens=1_000_000)


def dollars(each):
    """A price at which `MILLION` costs this much."""
    return Price(input=each, output=0)


async def look_up() -> str:
    return "order 7"


async def test_each_token_is_charged_once_at_its_own_price():
    """Cached tokens are part of the input, and reasoning of the output."""
    used = Usage(
        input_tokens=10_000,
        cache_read_tokens=6000,
        cache_write_tokens=1000,
        output_tokens=2000,
        reasoning_tokens=500,
    )
    async with open_model_server([Usage(input_tokens=1000, output_tokens=100), "Hi."]) as server:
        served = make_model(
            "groq:any",
            base_url=server.base_url,
            api_key="test-key",
            price=Price(input=3, output=15),
        )
        assert (await Agent(served).run("Hi.")).usage.cost == pytest.approx(0.0045)
    model = ScriptedModel([used, "Hi."], price=Price(input=3, output=15, cache_read=0.3))
    async with Agent(model).open_turn("Hi.") as turn:
        *_, last = [event async for event in turn]
    assert turn.result.usage.cost == pytest.approx(
        (3000 * 3 + 6000 * 0.3 + 1000 * 3 + 2000 * 15) / 1e6
    )
    assert load_event(dump_event(last)).usage.cost == turn.result.usage.cost


async def test_a_cost_is_whole_or_unknown():
    """A total that leaves a model out would understate the bill."""
    priced = (await Agent(ScriptedModel([MILLION, "Hi."], price=dollars(2))).run("Hi.")).usage
    async with Agent(ScriptedModel([MILLION, "Hi."])).open_turn("Hi.") as turn:
        *_, last = [event async for event in turn]
    unpriced = turn.result.usage
    assert (unpriced.cost, (priced + unpriced).cost, (unpriced + priced).cost) == (None, None, None)
    assert sum([priced, priced], Usage()).cost == pytest.approx(4)
    assert priced == unpriced and "cost" not in dump_event(last)


async def test_a_failed_attempt_and_a_fallback_are_each_charged_at_their_own_price():
    """The bill has what the broken attempt used. A cost that the provider reports is believed."""
    first = ScriptedModel(
        [MILLION, "Hal", ModelError("Cut.", kind="server")], name="first", price=dollars(2)
    )
    second = ScriptedModel(
        [Usage(input_tokens=1_000_000, cost=0.25), "Hello."], name="second", price=dollars(5)
    )
    usage = (await Agent(Fallback(first, second)).run("Hi.")).usage
    assert usage.cost == pytest.approx(2.25)
    assert {name: each.cost for name, each in usage.by_model.items()} == pytest.approx(
        {"first": 2, "second": 0.25}
    )


async def test_max_cost_stops_a_runaway_turn():
    """A loop of calls ends at the budget, with a history to go on from."""
    model = ScriptedModel(lambda request: [MILLION, Call("look_up")], price=dollars(0.4))
    with pytest.raises(LimitExceededError) as raised:
        await Agent(model, tools=[look_up], limits=Limits(max_cost=1)).run("Go.")
    error = raised.value
    assert (error.code, error.details["limit"], len(model.requests)) == ("max_cost_exceeded", 1, 3)
    assert error.result.usage.cost == pytest.approx(1.2)
    check_history(error.result.messages)


async def test_an_unknown_price_is_never_free():
    """A budget that cannot be kept says so before the model is called, and names the remedy."""
    model = ScriptedModel("Hi.", name="home-made-7b")
    limits = Limits(max_cost=0.5)
    with pytest.raises(ConfigError, match="price="):
        await Agent(model, limits=limits).run("Hi.")
    assert not model.requests


async def test_a_well_known_model_needs_no_price():
    """With the `prices` extra, a budget works for a hosted model as it stands."""
    limits = Limits(max_cost=100)
    pytest.importorskip("genai_prices")
    async with open_model_server([MILLION, "Hi."]) as server:
        model = make_model("deepseek:deepseek-chat", base_url=server.base_url, api_key="test-key")
        assert 0.01 < (await Agent(model, limits=limits).run("Hi.")).usage.cost < 10


ASK = Call("clerk", {"prompt": "Go."})


async def test_max_cost_covers_sub_agents_and_a_guards_turn():
    """A budget that only counted the root's model would miss most of the bill."""
    clerk = Agent(ScriptedModel(lambda request: [MILLION, "Ok."], price=dollars(0.6)), name="clerk")

    async def classify(ctx, message):
        await clerk.run(message.text)

    model = ScriptedModel(lambda request: ASK, price=dollars(0))
    agent = Agent(
        model, tools=[clerk.as_tool()], hooks=[Guard(prompt=classify)], limits=Limits(max_cost=1)
    )
    with pytest.raises(LimitExceededError) as raised:
        await agent.run("Go.")
    assert (raised.value.result.usage.cost, len(model.requests)) == (pytest.approx(1.2), 1)


@pytest.mark.parametrize("own_limit", [None, 1])
async def test_a_sub_agents_unknown_price_fails_each_turn_that_has_a_limit(own_limit):
    """It is the developer's mistake, and no result for the model to work around."""
    unpriced = ScriptedModel("Hi.", name="home-made-7b")
    clerk = Agent(unpriced, name="clerk", limits=Limits(max_cost=own_limit))
    model = ScriptedModel(ASK, "Done.", price=dollars(1))
    with pytest.raises(ConfigError, match="home-made-7b"):
        await Agent(model, tools=[clerk.as_tool()], limits=Limits(max_cost=1)).run("Go.")
    assert not unpriced.requests + model.requests


async def test_an_unknown_price_behind_a_handoff_is_found_at_once():
    """Before the first model is paid."""
    billing = Agent(ScriptedModel(name="home-made-7b"), name="billing")
    model = ScriptedModel("Hi.", price=dollars(1))
    with pytest.raises(ConfigError, match="home-made-7b"):
        await Agent(model, handoffs=[billing], limits=Limits(max_cost=1)).run("Hi.")
    assert not model.requests


async def test_an_unknown_price_in_a_turn_opened_by_hand_fails_the_turn_with_the_limit():
    """It cannot be foreseen, but the tool cannot turn it into a result."""

    async def ask():
        await Agent(ScriptedModel("Hi.", name="home-made-7b")).run("Hi.")

    model = ScriptedModel(Call("ask"), "Done.", price=dollars(1))
    with pytest.raises(ConfigError, match="home-made-7b"):
        await Agent(model, tools=[ask], limits=Limits(max_cost=1)).run("Go.")


def test_a_gateway_is_priced_for_every_listed_name_and_an_open_model_loads_no_list(monkeypatch):
    from genai_prices.data import providers

    from agentloop.models import OpenAIChat, _prices

    def pricing(name):
        model = OpenAIChat(name, base_url="http://127.0.0.1:1/v1")
        return _prices.listed_pricing("openai", model, is_needed=False)

    (listed,) = [each.models for each in providers if each.id == "openai"]
    assert [each.id for each in listed if pricing(each.id) is None] == []
    assert pricing("chat-latest")  # an alias
    assert "ollama" not in [each.id for each in providers]
    monkeypatch.setattr(_prices, "_start_loading", pytest.fail)
    assert pricing("llama3.3") is pricing("Qwen/Qwen3-32B") is None
