"""However a turn ends, its stream has the sources that a reload shows, once each."""

import json

import pytest

from agentloop import Agent, Citation, ModelError, TextPart
from agentloop.testing import Call, ScriptedModel
from tests.asgi.support import history, say, serving
from tests.asgi.test_ai_sdk import chat, user

URL = "https://tides.example/"
CITED = TextPart("At noon.", citations=(Citation(URL, "Tides", 3, 7),))
FAILURE = ModelError("No.", kind="auth")


@pytest.mark.parametrize(("protocol", "body"), [("ag-ui", say()), ("ai-sdk", chat(user()))])
@pytest.mark.parametrize(
    ("replies", "count"),
    [
        ([[CITED, FAILURE]], 1),
        ([[CITED, Call("look", {})], [FAILURE]], 1),
        ([[CITED, Call("look", {})], [CITED, FAILURE]], 2),
        ([[CITED, Call("stop", {})]], 1),
    ],
)
async def test_a_step_that_is_cut_off_shows_its_sources(tmp_path, protocol, body, replies, count):
    async def look() -> str:
        return "seen"

    async def stop() -> str:
        await client.post("/threads/t/stop")
        return "too late"

    agent = Agent(ScriptedModel(*replies), tools=[look, stop])
    async with serving(agent, tmp_path, protocol=protocol) as client:
        live = (await client.post("/", json=body)).text
        reloaded = json.dumps((await history(client))["messages"])
    assert '"completed"' not in reloaded
    assert live.count(URL) == reloaded.count(URL) > 0
    assert live.count('"Tides"') == count
