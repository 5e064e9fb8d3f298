"""A support desk: triage, two specialists, a refund that needs approval, a guard and a budget.

    python examples/support_desk.py

Each line that you type is a customer's message. Try "Where is my parcel?", then "I want a refund".
The tools only pretend, and without --model so does the model.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import Any

import trio
from _shared import printable, run_main

from agentloop import (
    Agent,
    AgentloopError,
    Answer,
    Approve,
    Deny,
    GuardError,
    HandedOff,
    Limits,
    Message,
    ModelContext,
    TextDelta,
    ToolError,
    ToolResultMessage,
    TurnResult,
    UserMessage,
    tool,
)
from agentloop.hooks import Guard
from agentloop.models import Model, Price, Request
from agentloop.testing import Call, ScriptedModel

CARD_NUMBER = re.compile(r"\b(?:\d[ -]?){12,18}\d\b")


@tool(needs_approval=True)
async def refund(order: int, euros: float) -> str:
    """Pay a customer back."""
    if euros <= 0:
        raise ToolError("A refund must be more than 0 EUR.")
    return f"Refunded {euros:.2f} EUR for order {order}."


# A real desk has hundreds of these. The model sees none until it has searched for it.
@tool(deferred=True)
async def track_parcel(order: int) -> str:
    """Find where an order's parcel is, and when it will arrive."""
    return f"Order {order} is in Lisbon, and arrives on Friday."


@tool(deferred=True)
async def change_address(order: int, address: str) -> str:
    """Have an order delivered somewhere else."""
    return f"Order {order} now goes to {address}."


async def refuse_card_numbers(ctx: ModelContext, message: UserMessage) -> None:
    # This keeps the number out of the history. The model call runs beside the check, so to keep
    # it from the provider too, check before you start the turn.
    if CARD_NUMBER.search(message.text):
        raise GuardError("Please never send a card number. That message was not kept.")


def build_agent(model: Model | str, max_cost: float) -> Agent:
    cashier = Agent(
        model,
        name="cashier",
        description="Pays refunds. Tell it the order and the amount.",
        instructions="Pay the refund that you are asked for, and report what happened.",
        tools=[refund],
    )
    billing = Agent(
        model,
        name="billing",
        description="Refunds and charges.",
        instructions="Help with refunds and charges. Hand anything else to triage.",
        tools=[cashier.as_tool()],
        handoffs=lambda: [triage],  # a function, since triage does not exist yet
    )
    shipping = Agent(
        model,
        name="shipping",
        description="Parcels and deliveries.",
        instructions="Help with deliveries. Hand anything else to triage.",
        tools=[track_parcel, change_address],
        handoffs=lambda: [triage],
    )
    # The root's guard and limits hold whichever agent is active.
    triage: Agent = Agent(
        model,
        name="triage",
        description="Finds the right specialist.",
        instructions="Hand the customer to the right specialist.",
        handoffs=[billing, shipping],
        hooks=[Guard(prompt=refuse_card_numbers)],
        limits=Limits(max_cost=max_cost),
    )
    return triage


def script(request: Request) -> str | Call:
    """Play every agent, by keyword and by the tools on offer."""
    last = request.messages[-1]
    if isinstance(last, ToolResultMessage) and not last.name.startswith(("transfer_", "search_")):
        return last.text if last.status == "ok" else "That did not go through."
    asked = next(m.text for m in reversed(request.messages) if isinstance(m, UserMessage)).lower()
    if "refund" in asked:
        wishes = [
            Call("refund", {"order": 1042, "euros": 49.9}),
            Call("cashier", {"prompt": "Refund 49.90 EUR for order 1042."}),
            Call("transfer_to_billing"),
        ]
    elif "parcel" in asked:
        wishes = [
            Call("track_parcel", {"order": 1042}),
            Call("search_tools", {"query": "track parcel"}),
            Call("transfer_to_shipping"),
        ]
    else:
        return "I follow a script. Ask about a parcel or a refund."
    offered = {each.name for each in request.tools}
    return next((call for call in wishes if call.name in offered), Call("transfer_to_triage"))


async def read_line() -> str:
    return await trio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True)


async def show_turn(
    desk: Agent, prompt: str | None, history: Sequence[Message], answers: dict[str, Answer] | None
) -> TurnResult[Any]:
    try:
        async with desk.open_turn(prompt, history=history, answers=answers) as turn:
            async for event in turn:
                match event:
                    case TextDelta(text=text):
                        print(printable(text, keep="\n"), end="", flush=True)
                    case HandedOff(agent=name):
                        print(f"[now with {name}]")
    except AgentloopError as error:
        if error.result is None or error.code not in ("guard_refused", "max_cost_exceeded"):
            raise
        print(error.message, end="")
    print(f"\n[{turn.result.status}, ${turn.result.usage.cost or 0:.4f}]")
    return turn.result


async def ask_supervisor(paused: TurnResult[Any]) -> dict[str, Answer]:
    answers: dict[str, Answer] = {}
    for call in paused.pending:
        if call.kind == "approval":  # billing's own call, to the cashier, is only "waiting"
            print(printable(f"Approve {call.name} {dict(call.arguments)}? [y/N]"), flush=True)
            agreed = (await read_line()).strip().lower() == "y"
            answers[call.id] = Approve() if agreed else Deny("The supervisor said no.")
    return answers


async def chat(desk: Agent) -> int:
    history: Sequence[Message] = ()  # all the state there is, the active agent included
    print("How can we help?", flush=True)
    while line := await read_line():
        if line.strip():
            result = await show_turn(desk, line.strip(), history, None)
            while result.status == "paused":
                result = await show_turn(desk, None, result.messages, await ask_supervisor(result))
            history = result.messages
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", metavar="PROVIDER:NAME", help="needs the `prices` extra")
    parser.add_argument("--max-cost", type=float, default=0.05, help="US dollars for each turn")
    options = parser.parse_args()
    model = options.model or ScriptedModel(script, price=Price(input=3, output=15), record=False)
    return trio.run(chat, build_agent(model, options.max_cost))


if __name__ == "__main__":
    run_main(main)
