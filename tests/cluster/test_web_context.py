"""What a web client sends reaches a model that runs on a Temporal worker."""

from agentloop import Agent
from agentloop.asgi import create_app
from agentloop.testing import ScriptedModel
from tests.asgi.support import host, post, say
from tests.cluster.in_process import Rig


async def test_context_and_new_messages_reach_a_worker(temporal, tmp_path):
    """They travel in the store, as messages of their own."""
    rig, model = Rig(temporal, tmp_path / "chat.db"), ScriptedModel("Done.")
    agent, body = Agent(model), say(context=[{"description": "Order", "value": "A-1"}])
    body["messages"].append({"id": "m2", "role": "user", "content": "Where?"})
    async with (
        rig.worker(agent),
        rig.client() as scheduler,
        host(create_app(agent, scheduler=scheduler)) as client,
    ):
        await post(client, body)
    context, *said = model.requests[0].messages
    assert context.source == "context" and context.text.endswith("Order: A-1")
    assert [(each.client_id, each.text) for each in said] == [("m1", "Hi"), ("m2", "Where?")]
