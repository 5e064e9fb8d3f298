"""A shop assistant with pretend tools, and a script that stands in for its model."""

import re
from collections.abc import Sequence

import trio

from agentloop import (
    Agent,
    Answer,
    Approve,
    Citation,
    Deny,
    HostedToolCalled,
    ModelError,
    PendingCall,
    TextPart,
    ToolContext,
    ToolError,
    ToolResultMessage,
    tool,
)
from agentloop.asgi import Caller
from agentloop.models import Model, Request, WebSearch
from agentloop.testing import Call, Finish, ScriptedModel, Wait


async def work(ctx: ToolContext, steps: int) -> None:
    for done in range(1, steps + 1):
        await trio.sleep(0.25)
        await ctx.emit("progress", {"done": done, "total": steps})


@tool(idempotent=True)  # so that it runs again after a crash
async def check_stock(ctx: ToolContext, product: str) -> str:
    """Count a product in every warehouse."""
    await work(ctx, 12)
    return f"{product}: 37 in stock"


@tool(idempotent=True)
async def quote_shipping(ctx: ToolContext, city: str) -> str:
    """Ask the carriers for the best price to a city."""
    await work(ctx, 18)
    return f"{city}: 6.90 EUR, in two days"


@tool(needs_approval=True)
async def refund(ctx: ToolContext, order: int, euros: float) -> str:
    """Pay a customer back."""
    if euros <= 0 or round(euros, 2) != euros:
        # Without these first words, the page tells the customer that it may have gone through.
        raise ToolError("Nothing was paid: a refund must be more than 0 EUR, in whole cents.")
    await work(ctx, 8)
    return f"Refunded {euros:.2f} EUR for order {order}"


async def may_answer(caller: Caller, call: PendingCall, answer: Answer) -> bool:
    """A customer may say yes or no. An approval with arguments could name any amount."""
    return isinstance(answer, Deny) or (isinstance(answer, Approve) and answer.arguments is None)


def report(result: ToolResultMessage) -> str:
    """Only a call that never began is known to have changed nothing."""
    if result.status == "ok":
        return "All done. The results are above."
    if result.text.startswith("This call was denied, so it was not run"):
        return "I did not make the refund, so nothing has changed."
    if result.name == "refund" and result.status != "not_run":
        return "I could not confirm the refund. It may have gone through, so please check first."
    return "I could not finish that."


def typed(text: str) -> list[str | Wait | Call]:
    return [item for word in re.findall(r"\S+\s*", text) for item in (word, Wait(0.05))]


def script(request: Request) -> Sequence[str | Wait | Call | Finish | TextPart | HostedToolCalled]:
    """Choose a reply by keyword."""
    last = request.messages[-1]
    if isinstance(last, ToolResultMessage):
        return typed(report(last))
    words = last.text.lower()
    if "refund" in words:
        return [*typed("That needs your approval."), Call("refund", {"order": 1042, "euros": 49.9})]
    if "stock" in words or "shipping" in words:
        return [
            *typed("I will check both at once."),
            Call("check_stock", {"product": "Desk lamp"}),
            Call("quote_shipping", {"city": "Lisbon"}),
        ]
    if "search" in words:
        sources = (
            Citation("https://lamps.example/bulbs", "Choosing a bulb"),
            Citation("https://light.example/led", f"Results for {last.text}"),
        )
        return [
            HostedToolCalled(name="web_search", arguments={"query": last.text}),
            *typed("Warm LED bulbs suit a desk"),
            TextPart(" best.", citations=sources),
        ]
    if "essay" in words:
        return [*typed("Lamps have a long history, which"), Finish("length")]
    if "failure" in words:
        raise ModelError("The scripted model failed, as you asked.", kind="server")
    hint = "I follow a script. Try “stock”, “refund”, “search” or “failure”."
    return typed(f"You said: {last.text}\n{hint}")


def build_agent(model: Model | str | None = None, *, search: bool = False) -> Agent:
    return Agent(
        model or ScriptedModel(script, record=False),
        tools=[check_stock, quote_shipping, refund, *([WebSearch()] if search else [])],
        instructions=(
            "You help the customers of a small shop. Be brief, and write plain text. If a refund "
            "was interrupted or timed out, say that it may have gone through, and do not repeat it."
        ),
    )
