"""Work that nobody counted is estimated, and a call that never came is no answer."""

import json

import httpx
import pytest
import trio

from agentloop import (
    Agent,
    LimitExceededError,
    Limits,
    ModelError,
    TextDelta,
    Usage,
    dump_event,
    load_event,
)
from agentloop.models import OpenAIChat, Price, Retry
from agentloop.testing import Cassette, Finish, ScriptedModel, Wait, open_model_server
from tests.wire.harness import FORMATS, play

PRICE = Price(input=1000, output=1000)
PROMPT, TEXT = "p" * 3000, "t" * 600  # 1,004 tokens with its frame, and 200


def served(format, server, attempts=1):
    options = {"api_key": "k", "price": PRICE, "retry": Retry(attempts=attempts, initial_delay=0)}
    return Agent(FORMATS[format].model("m", base_url=server.base_url, **options))


def counts(usage):
    return usage.input_tokens, usage.output_tokens, usage.is_estimate


def sse(*events):
    return [b"data: %s\n\n" % json.dumps(event).encode() for event in events]


class Silent:
    """Reports no usage, and always calls a tool."""

    name, price = "silent", PRICE

    async def respond(self, request, reply):
        reply.add_call("look", {})


def look() -> str:
    return "r" * 3000


@pytest.mark.parametrize("format", FORMATS)
async def test_a_stopped_reply_is_estimated(format):
    reply = [Usage(input_tokens=1004, output_tokens=1), TEXT, Wait(60)]
    early = reply if format in ("anthropic", "gemini") else reply[1:]
    async with open_model_server(early) as server, served(format, server).open_turn(PROMPT) as turn:
        async for event in turn:
            if isinstance(event, TextDelta):
                turn.stop()
    usage = turn.result.usage
    assert counts(usage) == counts(usage.by_model["m"]) == (1004, 200, True)
    assert usage.cost == pytest.approx(1.204)
    loaded = load_event(dump_event(event)).usage
    assert loaded.is_estimate
    assert loaded.by_model["m"].is_estimate


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("given", "expected"),
    [((0, 0), (1004, 200, True)), ((7, 0), (7, 200, True)), ((7, 3), (7, 3, False))],
)
async def test_only_what_the_server_leaves_out_is_estimated(format, given, expected):
    usage = Usage(input_tokens=given[0], output_tokens=given[1])
    async with open_model_server([TEXT, usage]) as server:
        assert counts((await served(format, server).run(PROMPT)).usage) == expected


@pytest.mark.parametrize("format", FORMATS)
async def test_a_refused_request_is_free(format):
    async with open_model_server(ModelError("Busy.", kind="rate_limit")) as server:
        with pytest.raises(ModelError) as caught:
            await served(format, server).run(PROMPT)
    assert counts(caught.value.result.usage) == (0, 0, False)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([{"choices": [{"delta": {"content": TEXT}}]}], (1004, 200, True)),
        ([{"choices": [{"delta": {"role": "assistant"}}]}], (1004, 0, True)),
        ([{"error": {"message": "Overloaded", "code": 503}}], (0, 0, False)),
    ],
)
async def test_a_stream_that_fails(events, expected):
    result = (await play(sse(*events), prompt=PROMPT)).result
    assert (result.status, counts(result.usage)) == ("failed", expected)


@pytest.mark.parametrize(
    ("error", "tokens"), [(httpx.ConnectError("refused"), 0), (httpx.ReadError("reset"), 1004)]
)
async def test_an_unanswered_request_counts_only_if_it_was_sent(error, tokens):
    def fail(request):
        raise error

    async with httpx.AsyncClient(transport=httpx.MockTransport(fail)) as client:
        model = OpenAIChat(
            "m", base_url="http://127.0.0.1:1", client=client, retry=Retry(attempts=1)
        )
        with pytest.raises(ModelError) as caught:
            await Agent(model).run(PROMPT)
    assert counts(caught.value.result.usage) == (tokens, 0, bool(tokens))


async def test_a_stop_before_the_first_word_counts_the_input(autojump_clock):
    class Thinking(Silent):
        async def respond(self, request, reply):
            await trio.sleep_forever()

    async with Agent(Thinking()).open_turn(PROMPT) as turn:
        await trio.sleep(1)
    assert counts(turn.result.usage) == (1004, 0, True)


@pytest.mark.parametrize("limits", [Limits(max_cost=5), Limits(max_total_tokens=5000)])
async def test_limits_count_estimates(limits):
    """The requests take about 1,000, 2,000 and 3,000 tokens."""
    with pytest.raises(LimitExceededError) as caught:
        await Agent(Silent(), tools=[look], limits=limits).run(PROMPT)
    usage = caught.value.result.usage
    assert (usage.requests, usage.input_tokens // 1000, usage.is_estimate) == (3, 6, True)


async def test_a_model_s_own_cost_stands_beside_estimated_tokens():
    class Billed(Silent):
        async def respond(self, request, reply):
            reply.add_text(TEXT)
            reply.usage = Usage(cost=0.25)

    usage = (await Agent(Billed()).run(PROMPT)).usage
    assert (usage.cost, *counts(usage)) == (0.25, 1004, 200, True)


async def test_retries_end_when_cut_replies_have_spent_the_budget(autojump_clock):
    class Cut(Silent):
        retry = Retry(attempts=9)

        async def respond(self, request, reply):
            reply.add_text(TEXT)
            raise ModelError("Cut.", kind="network")

    with pytest.raises(LimitExceededError) as caught:
        await Agent(Cut(), limits=Limits(max_cost=2)).run(PROMPT)
    assert counts(caught.value.result.usage) == (2008, 400, True)


async def test_a_script_s_count_is_exact_once_its_reply_ends(autojump_clock):
    agent = Agent(ScriptedModel([TEXT, Wait(5)], [TEXT, Wait(5)]))
    assert counts((await agent.run(PROMPT)).usage) == (750, 150, False)
    async with agent.open_turn(PROMPT) as turn:
        await trio.sleep(1)
    assert counts(turn.result.usage) == (750, 150, True)


@pytest.mark.parametrize("format", ["chat", "anthropic", "bedrock"])
async def test_a_call_that_never_came_is_asked_for_again(format):
    async with open_model_server(["Let me look.", Finish("tool_calls")], "Four.") as server:
        result = await served(format, server, attempts=2).run("2 + 2?")
    assert [message.text for message in result.messages] == ["2 + 2?", "Four."]


@pytest.mark.parametrize(
    ("format", "event"),
    [
        ("chat", {"choices": [{"delta": {"content": "Wait."}, "finish_reason": "function_call"}]}),
        (
            "gemini",
            {
                "candidates": [
                    {"content": {"parts": [{"text": "Wait."}]}, "finishReason": "FUNCTION_CALL"}
                ]
            },
        ),
    ],
)
async def test_a_call_that_never_came_fails_the_turn(format, event):
    result = (await play(sse(event), format=format)).result
    assert (result.status, result.error.code) == ("failed", "model_server")


async def test_so_it_does_from_any_model_and_from_its_cassette(tmp_path):
    model = ScriptedModel(lambda _: ["Let me look.", Finish("tool_calls")])
    path = tmp_path / "tape.json"
    for make in (lambda: model, lambda: Cassette(path, model), lambda: Cassette(path)):
        with pytest.raises(ModelError, match="announces a tool call"):
            await Agent(make()).run("2 + 2?")
