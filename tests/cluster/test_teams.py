"""A turn that uses every agent feature, handed from worker to worker on PostgreSQL."""

import asyncio
import dataclasses
from types import SimpleNamespace

import attrs
import pytest
import trio
from pydantic import SecretStr

from agentloop import (
    Approve,
    GuardError,
    Limits,
    OutputError,
    TextPart,
    ToolContext,
    Usage,
    client_tool,
    tool,
)
from agentloop.hooks import Guard
from agentloop.models import Price
from agentloop.testing import Call
from tests.cluster.in_process import Gate, Rig, scripted


@dataclasses.dataclass
class Receipt:
    number: int


async def across_a_handover(rig, agent, handle, gate):
    async with rig.worker(agent):
        await gate.entered.wait()
    gate.opened.set()
    async with rig.worker(agent):
        result = await handle.wait()
    assert gate.exits == ["handover", None]
    return result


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

    async with rig.client() as client:
        pausing = await client.start_turn(agent, "go", conversation_id="c")
        paused = await across_a_handover(rig, agent, pausing, first)
        assert (paused.agent, [call.id for call in paused.pending]) == ("billing", ["c", "c/r"])
        assert paused.messages[-1].calls[0].subagent_history[0].text == "Go."
        answers = {"c/r": Approve()}
        handle = await client.start_turn(agent, None, conversation_id="c", answers=answers)
        result = await across_a_handover(rig, agent, handle, second)
        assert (result.agent, result.output, refunds) == ("billing", Receipt(7), [9])


@dataclasses.dataclass
class Refusal:
    number: int


async def test_a_handle_gives_a_final_tool_s_value_or_an_error(temporal, url):
    """It has only the store, which holds no secret."""
    rig = Rig(temporal, url)

    async def answer(output, value):
        give = tool(lambda: value, name="give", final=True)
        agent = scripted(Call("give"), tools=[give], output=output)
        async with rig.client() as client, rig.worker(agent):
            return (await (await client.start_turn(agent, "go")).wait()).output

    assert await answer(Receipt | Refusal, Refusal(7)) == Refusal(7)
    assert await answer(str, "line\n" * 100_000) == "line\n" * 100_000
    with pytest.raises(OutputError) as caught:
        await answer(SecretStr, SecretStr("hunter2"))
    assert caught.value.code == "output_lost"


async def test_a_budget_counts_what_the_last_worker_spent(temporal, url):
    """Neither worker's one request spends it alone."""
    rig, gate = Rig(temporal, url), Gate(idempotent=True)
    spent = Usage(input_tokens=600_000)
    tools = [*gate.agent.tools, tool(lambda: "ok", name="more")]
    replies = [Call("wait"), spent], [Call("more"), spent], "Over budget."
    agent = scripted(*replies, price=Price(input=1, output=1), tools=tools)
    agent = agent.replace(limits=Limits(max_cost=1))
    async with rig.client() as client:
        result = await across_a_handover(rig, agent, await client.start_turn(agent, "go"), gate)
    assert result.error.code == "max_cost_exceeded"
    assert result.usage.cost == pytest.approx(1.2)


async def test_guards_and_validation_hold_after_a_handover(temporal, url):
    rig, gate, checked = Rig(temporal, url), Gate(idempotent=True), []

    async def polite(ctx, message):
        checked.append(message.text)
        if message.text == "rude":
            raise GuardError("Be polite.")

    async def redact(ctx, message):
        if message.text == '{"number": 666}':
            return attrs.evolve(message, content=[TextPart('{"number": 7}')])
        return None

    def positive(ctx, receipt):
        if receipt.number < 1:
            raise OutputError("Receipts count from 1.")

    agent = scripted(
        Call("wait"),
        '{"number": 0}',
        '{"number": 666}',
        tools=gate.agent.tools,
        hooks=[Guard(prompt=polite, reply=redact)],
        output=Receipt,
        validate=positive,
    )
    async with rig.client() as client:
        handle = await client.start_turn(agent, "go", conversation_id="c")
        result = await across_a_handover(rig, agent, handle, gate)
        assert (result.output, checked.count("go")) == (Receipt(7), 1)
        assert "666" not in repr(result.messages)
        refused = await client.start_turn(agent, "rude", conversation_id="c")
        async with rig.worker(agent):
            refusal = await refused.wait()
        assert refusal.error.code == "guard_refused"
        assert (refusal.error.message, refusal.messages) == ("Be polite.", result.messages)


async def test_a_typed_answer_after_reasoning(temporal, url):
    """The client reads it as the worker did."""
    rig = Rig(temporal, url)
    agent = scripted('It is {"number": 1}? No.</think>{"number": 7}', output=Receipt)
    async with rig.client() as client, rig.worker(agent):
        result = await (await client.start_turn(agent, "go")).wait()
    assert result.output == Receipt(7)


async def test_a_toolsets_client_tool_reaches_a_worker_that_lacks_it(temporal, url):
    rig, kit = Rig(temporal, url), SimpleNamespace(tools=[])
    bare = scripted(Call("locate", id="l"), "Done.")
    agent = bare.replace(tools=[kit])
    kit.tools.append(client_tool(name="locate", description="Where?", schema={"type": "object"}))
    async with rig.client() as client, rig.worker(bare):
        paused = await (await client.start_turn(agent, "go")).wait()
    assert (paused.status, [call.name for call in paused.pending]) == ("paused", ["locate"])


async def test_a_toolset_wraps_each_workers_part_of_a_turn(temporal, url):
    """Its asyncio tool comes late, and gives the answer."""
    rig, gate, log = Rig(temporal, url), Gate(idempotent=True), []

    @tool(runs_on="asyncio", final=True)
    async def receipt(ctx: ToolContext):
        await asyncio.sleep(0)
        return Receipt(ctx.deps)

    class Kit:
        tools = gate.agent.tools

        async def around_turn(self, ctx, deps, call_next):
            self.tools = [*gate.agent.tools, receipt]
            log.append("begin")
            try:
                log.append(await call_next(log.count("begin")))
            except trio.Cancelled:
                log.append("cancelled")
                raise
            return log[-1]

    agent = scripted(Call("wait"), Call("receipt"), tools=[Kit()], output=Receipt)
    async with rig.client() as client:
        result = await across_a_handover(rig, agent, await client.start_turn(agent, "go"), gate)
    assert (result.output, log) == (Receipt(2), ["begin", "cancelled", "begin", "completed"])
