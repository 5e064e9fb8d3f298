"""An agent to kill in mid-turn. As a script, it forks and kills one process for each turn."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import trio

from agentloop import Agent, AssistantMessage, ToolContext, open_scheduler, tool
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel, Wait

LEASE = 0.5


async def act(ctx: ToolContext[Path], name: str):
    with ctx.deps.open("a") as log:
        print(ctx.turn_id, name, ctx.idempotency_key, file=log)
    await ctx.emit("progress", name)
    await trio.sleep(0.01)
    return name


def reply(request):
    step = sum(isinstance(message, AssistantMessage) for message in request.messages)
    calls = [Call(kind, {"name": f"{kind}{step}"}) for kind in ("pay", "look", "write")]
    return ["Working ", Wait(0.03), "on it.", *calls] if step < 3 else ["All ", Wait(0.03), "done."]


AGENT = Agent(
    ScriptedModel(reply, record=False),
    tools=[
        tool(act, name="pay"),
        tool(act, name="look", idempotent=True),
        tool(act, name="write", sequential=True),
    ],
    deps_type=Path,
)


async def run_turn(url, log, name, started):
    async with open_store(url, lease=LEASE) as store, open_scheduler(store=store) as scheduler:
        handle = await scheduler.start_turn(
            AGENT, "go", deps=log, turn_id=name, conversation_id=name
        )
        os.write(started, b"!")
        await handle.wait()
        await trio.sleep_forever()


if __name__ == "__main__":
    url, log, count = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    moments = random.Random(0)
    for number in range(count):
        waiting, started = os.pipe()
        if not (child := os.fork()):
            try:
                trio.run(run_turn, url, log, f"turn{number}", started)
            finally:
                os._exit(1)
        os.close(started)
        assert os.read(waiting, 1)
        print(f"turn{number}", flush=True)
        time.sleep(moments.uniform(0, 0.2))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
