"""What a store keeps between turns must not change what a model is sent."""

import pytest

from agentloop import Agent, AssistantMessage, UserMessage
from agentloop.models import Anthropic, Gemini, OpenAIChat, OpenAIResponses
from agentloop.testing import Call, open_model_server
from tests.store.conformance import run, serving, stored


async def look() -> str:
    return "seen"


def reply(request):
    return Call("look") if request.messages[-1].text.endswith("look") else "Done."


def texts(messages):
    return [message.text for message in messages]


@pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses, Anthropic, Gemini])
async def test_each_request_has_the_history_as_it_is_stored(kind, tmp_path):
    url = tmp_path / "store.db"
    async with open_model_server(reply) as server, serving(url) as ours, serving(url) as theirs:
        agent = Agent(kind("m", base_url=server.base_url, api_key="none"), tools=[look])
        size = 1300 if kind is OpenAIChat else 3  # 1,300 turns are encoded in a thread
        seed = [x for n in range(size) for x in (UserMessage(f"{n}?"), AssistantMessage(f"{n}."))]
        turns = [(ours, {"history": seed}), (ours, {}), (ours, {"keep": 2}), (ours, {}), (ours, {})]
        turns += [(theirs, {}), (ours, {}), (theirs, {"keep": 2}), (ours, {}), (ours, {})]
        for n, (scheduler, options) in enumerate(turns):
            await run(scheduler, agent, f"{n} {'look' * (n % 2)}", conversation_id="c", **options)
            assert texts(server.requests[-1].messages) == texts(await stored(ours.store, "c"))[:-1]
