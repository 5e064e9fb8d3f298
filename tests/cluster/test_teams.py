"""A turn that uses every agent feature, handed from worker to worker on PostgreSQL."""

import dataclasses

from agentloop import Approve, tool
from agentloop.testing import Call
from tests.cluster.in_process import Gate, Rig, scripted


@dataclasses.dataclass
class Receipt:
    number: int


async def test_handovers_after_a_handoff_and_around_a_nested_pause(temporal, url):
    """The agent, the found tool, the sub-agent's pause and the final result all carry over."""
    rig, first, second = Rig(temporal, url), Gate(idempotent=True), Gate(idempotent=True)
    refunds = []
    refund = tool(lambda: refunds.append(9), name="refund", needs_approval=True)
    clerk = scripted(Call("refund", id="r"), "Refunded.", name="clerk", tools=[refund])
    billing = scripted(
        "The root gave the first reply.",
        Call("search_tools", {"query": "receipt"}),
        Call("wait"),
        Call("clerk", {"prompt": "Go."}, id="c"),
        [Call("receipt"), Call("file")],
        name="billing",
        tools=[
            clerk.as_tool(),
            tool(lambda: Receipt(7), name="receipt", deferred=True, final=True),
            *first.agent.tools,
            tool(second.agent.tools[0], name="file", sequential=True),
        ],
    )
    agent = scripted(Call("transfer_to_billing"), handoffs=[billing], output=Receipt)

    async def across_a_handover(handle, gate):
        async with rig.worker(agent):
            await gate.entered.wait()
        gate.opened.set()
        async with rig.worker(agent):
            result = await handle.wait()
        assert gate.exits == ["handover", None]
        return result

    async with rig.client() as client:
        pausing = await client.start_turn(agent, "go", conversation_id="c")
        paused = await across_a_handover(pausing, first)
        assert (paused.agent, [call.id for call in paused.pending]) == ("billing", ["c", "c/r"])
        assert paused.messages[-1].calls[0].subagent_history[0].text == "Go."
        answers = {"c/r": Approve()}
        handle = await client.start_turn(agent, None, conversation_id="c", answers=answers)
        result = await across_a_handover(handle, second)
        assert (result.agent, result.output, refunds) == ("billing", Receipt(7), [9])


async def test_a_typed_answer_after_reasoning(temporal, url):
    """The client reads it as the worker did."""
    rig = Rig(temporal, url)
    agent = scripted('It is {"number": 1}? No.</think>{"number": 7}', output=Receipt)
    async with rig.client() as client, rig.worker(agent):
        result = await (await client.start_turn(agent, "go")).wait()
    assert result.output == Receipt(7)
