"""A support desk that uses every feature at once. As a script, it is killed in mid-turn.

Its models answer from the history alone, so any process can go on with any of its turns.
"""

import os
import signal
import sys
from typing import TypedDict

import trio

from agentloop import (
    Agent,
    Approve,
    AssistantMessage,
    GuardError,
    Limits,
    OutputError,
    TextPart,
    Usage,
    open_scheduler,
    tool,
)
from agentloop.hooks import Guard
from agentloop.models import Price
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel

PRICE = Price(input=1, output=0)
A_DOLLAR = Usage(input_tokens=1_000_000)
CARD = "4242-4242"
CLERKS_NOTE = "only the clerk knows"


class Ticket(TypedDict):
    euros: int


def triage_reply(request):
    return [A_DOLLAR, f"Card {CARD}.", Call("transfer_to_billing")]


def billing_reply(request):
    last = request.messages[-1]
    if getattr(last, "source", "") == "correction":
        return [A_DOLLAR, Call("close", {"euros": 9})]
    return {
        "transfer_to_billing": [A_DOLLAR, Call("search_tools", {"query": "clerk"})],
        "search_tools": [A_DOLLAR, Call("wipe"), Call("clerk", {"prompt": "Refund."}), Call("log")],
    }.get(getattr(last, "name", ""), [A_DOLLAR, Call("close", {"euros": 0})])


def clerk_reply(request):
    done = sum(isinstance(message, AssistantMessage) for message in request.messages)
    return [A_DOLLAR, *[[CLERKS_NOTE, Call("look_up")], [Call("refund")], ["Refunded."]][done]]


async def no_poison(ctx, message):
    await trio.sleep(0.01)
    if "poison" in message.text:
        raise GuardError("I can only help with orders.")


async def redact(ctx, message):
    return (
        AssistantMessage([TextPart("Card ****."), *message.calls]) if CARD in message.text else None
    )


def is_paid(ctx, ticket):
    if not ticket["euros"]:
        raise OutputError("Name the sum.")


class NoWiping:
    async def around_model(self, ctx, request, call_next):
        return await call_next(
            request.replace(tools=[x for x in request.tools if x.name != "wipe"])
        )


def make_desk(on_run, model_for=lambda reply: ScriptedModel(reply, price=PRICE)):
    """`on_run` is told the name of each tool that runs."""

    def noting(name, **options):
        async def work() -> None:
            on_run(name)
            await trio.sleep(0.01)

        return tool(work, name=name, **options)

    @tool(final=True)
    async def close(euros: int) -> Ticket:
        return {"euros": euros}

    clerk = Agent(
        model_for(clerk_reply),
        name="clerk",
        tools=[noting("look_up"), noting("refund", needs_approval=True)],
    )
    billing = Agent(
        model_for(billing_reply),
        name="billing",
        tools=[
            tool(clerk.as_tool(), deferred=True),
            noting("wipe"),
            noting("log", sequential=True),
            close,
        ],
        hooks=[NoWiping()],
    )
    return Agent(
        model_for(triage_reply),
        name="triage",
        handoffs=[billing],
        output=Ticket,
        validate=is_paid,
        hooks=[Guard(prompt=no_poison, reply=redact)],
        limits=Limits(max_cost=100),
    )


async def die_in(url, victim):
    desk = make_desk(lambda name: name == victim and os.kill(os.getpid(), signal.SIGKILL))
    async with open_store(url) as store, open_scheduler(store=store) as scheduler:
        paused = await (await scheduler.start_turn(desk, "Refund me.", conversation_id="c")).wait()
        await (
            await scheduler.start_turn(desk, None, conversation_id="c", answers=approvals(paused))
        ).wait()


def approvals(result):
    return {call.id: Approve() for call in result.pending if call.kind == "approval"}


if __name__ == "__main__":
    trio.run(die_in, *sys.argv[1:])
