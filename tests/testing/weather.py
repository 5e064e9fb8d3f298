"""One conversation, which the live tests record with llama.cpp and the default tests replay."""

from pathlib import Path

from agentloop import Agent, TextDelta, ToolFinished, ToolStarted

# Written by `nox -s live -- --record`. The replies are SmolLM2-360M-Instruct's.
CASSETTE = Path(__file__).parent / "cassettes" / "weather.json"

# Without an example, a model this small recites the tool's schema instead of calling it.
CALL_EXAMPLE = """To call a tool, reply like this:
<tool_call>
{"name": "get_time", "arguments": {"city": "Oslo"}}
</tool_call>"""


async def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"It is 18 degrees and sunny in {city}."


async def check_weather_conversation(model):
    """The model calls the tool, and streams an answer from its result. Gives the events."""
    agent = Agent(model, tools=[get_weather], instructions=CALL_EXAMPLE)
    prompt = "What is the weather in Paris? Use the get_weather tool."
    async with agent.open_turn(prompt, turn_id="weather") as turn:
        events = [event async for event in turn]
    [started] = [event for event in events if isinstance(event, ToolStarted)]
    [finished] = [event for event in events if isinstance(event, ToolFinished)]
    deltas = [event.text for event in events if isinstance(event, TextDelta) and event.step == 2]
    assert (started.arguments, finished.status) == ({"city": "Paris"}, "ok")
    assert "18" in turn.result.output
    assert len(deltas) > 1
    assert "".join(deltas) == turn.result.output
    assert turn.result.usage.by_model["smollm2"].output_tokens >= len(deltas)
    return events
