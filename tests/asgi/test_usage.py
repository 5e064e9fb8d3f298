"""A stream says when its usage is an estimate."""

import pytest

from agentloop import Agent, Usage
from agentloop.testing import ScriptedModel
from tests.asgi.support import say, serving

CHAT = {
    "id": "t",
    "messages": [{"id": "m", "role": "user", "parts": [{"type": "text", "text": "?"}]}],
}


@pytest.mark.parametrize("is_estimate", [False, True])
@pytest.mark.parametrize(("protocol", "body"), [("ag-ui", say()), ("ai-sdk", CHAT)])
async def test_only_an_estimate_is_marked(tmp_path, protocol, body, is_estimate):
    usage = Usage(input_tokens=5, output_tokens=2, is_estimate=is_estimate)
    async with serving(Agent(ScriptedModel(["Hi", usage])), tmp_path, protocol=protocol) as client:
        text = (await client.post("/", json=body)).text
    assert '"totalTokens":7' in text
    assert ('"usageIsEstimate":true' in text) == is_estimate
