"""Whole turns in each wire format against aimock, a mock server that others wrote."""

import json
import subprocess

import httpx
import pytest
import trio

from agentloop import Agent, Retrying, TextDelta
from agentloop.models import Anthropic, Gemini, OpenAIChat, OpenAIResponses, Retry
from agentloop.testing import check_history

# Each model class, and the path that its base_url ends with.
BASE_PATHS = {OpenAIChat: "/v1", OpenAIResponses: "/v1", Anthropic: "", Gemini: ""}
PROMPT = "What is the weather?"
ANSWER = "It is 18 °C and sunny in Paris, and 4 °C with a little snow in Tromsø."


@pytest.fixture(scope="module")
def aimock_url(node, node_modules, tmp_path_factory):
    fixtures = tmp_path_factory.mktemp("aimock") / "fixtures.json"
    fixtures.write_text('{"fixtures": []}')
    program = node_modules / "@copilotkit" / "aimock" / "dist" / "cli.js"
    command = [node, program, "--host", "127.0.0.1", "--port", "0", "--fixtures", fixtures]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        try:
            url = next((line.split()[-1] for line in process.stdout if "listening" in line), None)
            assert url, "aimock ended before it began to listen."
            yield url
        finally:
            process.kill()


@pytest.fixture
def aimock(aimock_url):
    """A client of aimock's control API, with nothing left from the last test."""
    with httpx.Client(base_url=f"{aimock_url}/__aimock", timeout=30) as client:
        client.post("/reset").raise_for_status()
        yield client


@pytest.fixture(params=BASE_PATHS, ids=lambda model_class: model_class.__name__)
def model(request, aimock_url):
    base_url = aimock_url + BASE_PATHS[request.param]
    return request.param("mock", base_url=base_url, api_key="none", retry=Retry(initial_delay=0.01))


def script(aimock, *replies):
    """Have aimock give these replies in order."""
    fixtures = [
        {"match": {"userMessage": PROMPT, "sequenceIndex": index}, "chunkSize": 4, **reply}
        for index, reply in enumerate(replies)
    ]
    aimock.post("/fixtures", json={"fixtures": fixtures}).raise_for_status()


def received(aimock):
    """Each request, as aimock understood it: always in the shape of Chat Completions."""
    return aimock.get("/journal").raise_for_status().json()


async def run(agent):
    with trio.fail_after(60):
        async with agent.open_turn(PROMPT) as turn:
            events = [event async for event in turn]
    assert (turn.result.status, turn.result.text) == ("completed", ANSWER)
    check_history(turn.result.messages)
    return turn.result, events


def streamed(events):
    return "".join(event.text for event in events if isinstance(event, TextDelta))


async def test_tool_calling_turn(model, aimock):
    """Parallel calls run, and the server reads their results back, each under its call."""

    async def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        return f"Report for {city}"

    cities = ["Paris", "Tromsø"]
    calls = [{"name": "get_weather", "arguments": json.dumps({"city": city})} for city in cities]
    calling = {"toolCalls": calls}
    script(aimock, {"response": calling}, {"response": {"content": ANSWER}})
    result, events = await run(Agent(model, tools=[get_weather], instructions="Be brief."))

    assert [call.arguments["city"] for call in result.messages[1].calls] == cities
    assert streamed(events) == ANSWER
    first, second = (entry["body"] for entry in received(aimock))
    assert [tool["function"]["name"] for tool in first["tools"]] == ["get_weather"]
    assert first["messages"][0] == {"role": "system", "content": "Be brief."}
    sent = [call for message in second["messages"] for call in message.get("tool_calls") or ()]
    results = [message for message in second["messages"] if message["role"] == "tool"]
    for city, call, answer in zip(cities, sent, results, strict=True):
        assert json.loads(call["function"]["arguments"]) == {"city": city}
        assert answer["tool_call_id"] == call["id"]
        assert "Report for" in answer["content"]
        assert city in answer["content"]


async def test_429_is_retried(model, aimock):
    """A rate limit is waited out for as long as the server asks."""
    error = {"message": "Slow down.", "type": "rate_limit_error"}
    refusal = {"error": error, "status": 429, "retryAfter": 1}
    script(aimock, {"response": refusal}, {"response": {"content": ANSWER}})
    _, events = await run(Agent(model))

    [retrying] = [event for event in events if isinstance(event, Retrying)]
    assert retrying.error.details["kind"] == "rate_limit"
    assert retrying.delay >= 1
    assert streamed(events) == ANSWER
    assert [entry["response"]["status"] for entry in received(aimock)] == [429, 200]


async def test_stream_cut_midway(model, aimock):
    """Some text, then Retrying, then the whole text; the history holds it once."""
    whole = {"response": {"content": ANSWER}}
    script(aimock, {**whole, "truncateAfterChunks": 9, "latency": 20}, whole)
    result, events = await run(Agent(model))

    [cut] = [index for index, event in enumerate(events) if isinstance(event, Retrying)]
    before = streamed(events[:cut])
    assert 0 < len(before) < len(ANSWER)
    assert ANSWER.startswith(before)
    assert streamed(events[cut:]) == ANSWER
    assert [message.text for message in result.messages] == [PROMPT, ANSWER]
    first, second = received(aimock)
    assert first["body"] == second["body"]
