"""Whole turns against llama.cpp and a real model, in each wire format."""

import pytest
import trio

from agentloop import Agent, TextDelta, ToolFinished, ToolStarted
from agentloop.models import Anthropic, OpenAIChat, OpenAIResponses
from agentloop.testing import Cassette, check_history
from tests.testing.weather import CALL_EXAMPLE, CASSETTE, check_weather_conversation

# Each model class, and the path that its base_url ends with.
BASE_PATHS = {OpenAIChat: "/v1", OpenAIResponses: "/v1", Anthropic: ""}


@pytest.fixture(params=BASE_PATHS, ids=lambda model_class: model_class.__name__)
def model(request, llama):
    print(f"\n{request.node.name}")
    return request.param("smollm2", base_url=llama.url + BASE_PATHS[request.param], api_key="none")


async def test_tool_calling_turn(model):
    """The model calls a tool, and answers from its result."""
    cities = []

    async def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return f"It is 18 degrees and sunny in {city}."

    agent = Agent(model, tools=[get_weather], instructions=CALL_EXAMPLE)
    deltas = []
    with trio.fail_after(300):
        async with agent.open_turn(
            "What is the weather in Paris? Use the get_weather tool."
        ) as turn:
            async for event in turn:
                match event:
                    case ToolStarted(name=name, arguments=arguments):
                        print(f"  call: {name}({arguments})")
                    case ToolFinished(status=status, content=content):
                        print(f"  result: {status}, {content[0].text!r}")
                        deltas.clear()
                    case TextDelta(text=text):
                        deltas.append(text)
    result = turn.result
    print(f"  {result.status}: {result.text!r} in {len(deltas)} deltas")
    print(f"  tokens: {result.usage.input_tokens} in, {result.usage.output_tokens} out")

    assert result.status == "completed"
    assert cities == ["Paris"]
    assert "18" in result.text
    assert "".join(deltas) == result.text
    assert result.usage.input_tokens > 0
    assert result.usage.output_tokens > 0
    check_history(result.messages)


async def test_stop_in_mid_reply(model, llama):
    """A stop keeps the partial text, frees the server's slot and leaves a history that resumes."""
    agent = Agent(model)
    cancellations = llama.count_cancellations()
    deltas = []
    with trio.fail_after(300):
        async with agent.open_turn("Write a long story about a lighthouse keeper.") as turn:
            async for event in turn:
                if isinstance(event, TextDelta):
                    deltas.append(event.text)
                    if len(deltas) == 8:
                        assert await trio.to_thread.run_sync(llama.is_busy)
                        turn.stop("user pressed stop")
    stopped = turn.result
    print(f"  {stopped.status} ({stopped.stop_reason}), keeping {stopped.text!r}")
    assert (stopped.status, stopped.stop_reason) == ("stopped", "user pressed stop")
    assert stopped.finish_reason == "interrupted"
    assert stopped.text.startswith("".join(deltas))
    assert stopped.messages[-1].text == stopped.text

    await trio.to_thread.run_sync(llama.wait_until_cancelled, cancellations + 1)
    print("  the server cancelled the request, and its slot is free")

    with trio.fail_after(300):
        resumed = await agent.run("What is the capital of France?", history=stopped.messages)
    print(f"  history sent again, {resumed.status}: {resumed.text!r}")
    assert resumed.status == "completed"
    assert "Paris" in resumed.text
    assert resumed.messages[:2] == stopped.messages


async def test_a_recording_replays(model, request, tmp_path):
    """With `--record`, the one in Chat Completions replaces the file that is committed."""
    keeps = request.config.getoption("--record") and isinstance(model, OpenAIChat)
    path = CASSETTE if keeps else tmp_path / "weather.json"
    with trio.fail_after(300):
        recorded = await check_weather_conversation(Cassette(path, model, mode="record"))
    assert await check_weather_conversation(Cassette(path, mode="replay")) == recorded
    print(f"  recorded {len(recorded)} events in {path}, and replayed the same")
