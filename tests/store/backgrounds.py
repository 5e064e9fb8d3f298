"""An agent that leaves work in the background. As a script, it runs a turn for a test to kill."""

import math
import sys

import trio

from agentloop import (
    Agent,
    Approve,
    AssistantMessage,
    ToolContext,
    ToolResultMessage,
    UserMessage,
    open_scheduler,
    tool,
)
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel, check_history

CALLS = {
    "serve": Call("serve", id="serve"),
    "build": Call("build", id="build"),
    "hang": Call("hang", id="hang"),
    "clerk": Call("clerk", {"prompt": "Go."}, id="clerk"),
    "pay": Call("pay", id="pay"),
    "look": Call("look", id="look"),
    "sign": Call("sign", id="sign"),
}
DAEMONS = {"serve", "serve_1", "serve_2"}  # a call that a crash cut short has used up its id


def outcomes(messages):
    """Each outcome that a notice tells of, as `(call_id, status)`."""
    return [(x.call_id, x.status) for x in messages if isinstance(x, UserMessage) and x.status]


def untold(messages):
    left = {x.call_id for x in messages if isinstance(x, ToolResultMessage) and x.is_background}
    return left - dict(outcomes(messages)).keys()


def check_ending(result):
    """It has the answer, and each outcome but the daemon's once."""
    assert (result.status, result.error) == ("completed", None)
    assert result.output == "Done."
    check_history(result.messages)
    assert untold(result.messages) <= DAEMONS
    assert len(outcomes(result.messages)) == len(dict(outcomes(result.messages)))


def approvals(result):
    return {call.id: Approve() for call in result.pending if call.kind == "approval"}


def make_agent(note, *steps):
    """Each of `steps` names one reply's calls. `note` gets the name of each that runs."""

    async def serve(ctx: ToolContext):
        note("serve")
        ctx.started("Listening.", daemon=True)
        await trio.sleep_forever()

    def work(name, seconds=0, **options):
        async def run():
            note(name)
            await trio.sleep(seconds)
            return f"{name} is over"

        return tool(run, name=name, **options)

    def reply(request):
        assert not isinstance(request.messages[-1], AssistantMessage), "nothing new to answer"
        step = sum(isinstance(x, AssistantMessage) for x in request.messages)
        if step < len(steps):
            return [CALLS[name] for name in steps[step].split()]
        return "Waiting." if untold(request.messages) - DAEMONS else "Done."

    async def ask(ctx, pending):
        await trio.sleep(0.01)
        return Approve() if pending.name == "sign" else None

    clerk = Agent(
        ScriptedModel(lambda x: "Refunded." if x.messages[1:] else Call("refund", id="r")),
        tools=[work("refund", 0.02, needs_approval=True)],
        name="clerk",
    )
    tools = [
        tool(serve, background_after=math.inf),
        tool(clerk.as_tool(), background_after=0),
        work("build", 0.05, background_after=0),
        work("hang", math.inf, background_after=0, idempotent=True),
        work("pay", needs_approval=True),
        work("sign", needs_approval=True),
        work("look", read_only=True),
    ]
    return Agent(ScriptedModel(reply, record=False), tools=tools, ask=ask)


async def main(url):
    async with open_store(url, lease=0.5) as store, open_scheduler(store=store) as scheduler:
        agent = make_agent(lambda name: None, "serve hang")
        await scheduler.start_turn(agent, "go", turn_id="t", conversation_id="c")
        print(flush=True)
        await trio.sleep_forever()


if __name__ == "__main__":
    trio.run(main, sys.argv[1])
