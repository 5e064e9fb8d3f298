"""What `useChat` loads after an edit."""

from agentloop import Agent
from agentloop.testing import ScriptedModel
from tests.asgi.support import history, serving


def user(id, text):
    return {"id": id, "role": "user", "parts": [{"type": "text", "text": text}]}


async def test_a_dropped_reply_leaves_no_empty_message(tmp_path):
    """Two messages got one reply. Editing the second puts nothing between them."""
    agent = Agent(ScriptedModel("First.", "Second."))
    async with serving(agent, tmp_path, protocol="ai-sdk", allow_edits=True) as client:
        await client.post("/", json={"id": "t", "messages": [user("a", "Hi"), user("b", "Tea?")]})
        edited = [user("a", "Hi"), user("b", "Coffee?")]
        await client.post("/", json={"id": "t", "messages": edited, "messageId": "b"})
        *prompts, reply = (await history(client))["messages"]
    assert prompts == edited
    assert reply["parts"][-1]["text"] == "Second."
