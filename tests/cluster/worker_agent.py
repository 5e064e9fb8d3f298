"""The agent that the cluster's workers run. A prompt is its script, and it logs what it does.

Spaces separate a prompt's steps, and `+` the items of one reply. An item is a tool or one of the
texts in `play`. With `@ab` after it, it gets stuck on the workers named a and b, so that a test can
catch it there: a tool waits for its gate to open, and a text never ends.
"""

import json
import math
import os
import time
from pathlib import Path

import trio

from agentloop import Agent, AssistantMessage, ToolContext, tool
from agentloop.testing import Call, ScriptedModel, Wait

WORDS = [f"word{number} " for number in range(20)]
ANSWER = "".join(WORDS)
LOG = "log.jsonl"


def this_worker():
    return os.environ["WORKER_NAME"]


def log(what, turn, **more):
    line = {"what": what, "turn": turn, "worker": this_worker(), "time": time.time(), **more}
    with open(LOG, "ab", buffering=0) as file:  # one append, which a kill cannot tear
        file.write(json.dumps(line).encode() + b"\n")


def is_open(name):
    return Path(f"gate-{this_worker()}-{name}").exists()


def logged_tool(name, **options):
    async def run(ctx: ToolContext[str], stuck_on: str) -> str:
        call = {"name": name, "key": ctx.idempotency_key}
        log("began", ctx.turn_id, **call)
        try:
            await trio.sleep(0.05)
            while this_worker() in stuck_on and not is_open(name):  # noqa: ASYNC110
                await trio.sleep(0.1)
            return f"{name} for {ctx.deps}"
        finally:
            log("ended", ctx.turn_id, reason=ctx.stop_reason, **call)

    return tool(run, name=name, sequential=True, **options)


def paced(words, seconds):
    return [item for word in words for item in (word, Wait(seconds))]


def play(item):
    name, _, stuck_on = item.partition("@")
    is_stuck = this_worker() in stuck_on
    match name:
        case "answer":
            return [*WORDS[:10], Wait(math.inf)] if is_stuck else paced(WORDS, 0.02)
        case "drawl":
            return paced(WORDS, 0.2)
        case "gush":
            return [*paced(WORDS, 0.002) * 3000, Wait(math.inf)] if is_stuck else []
        case _:
            return [Call(name, {"stuck_on": stuck_on})]


def reply(request):
    steps = request.messages[0].text.split()
    done = sum(isinstance(message, AssistantMessage) for message in request.messages)
    return [part for item in steps[done].split("+") for part in play(item)]


def make_deps(metadata):
    log("taken", metadata.get("turn"))
    return metadata["caller_id"]


agent = Agent(
    ScriptedModel(reply, record=False),
    deps_type=str,
    tools=[
        logged_tool("charge"),
        logged_tool("ship"),
        logged_tool("notify"),
        logged_tool("search", idempotent=True),
        logged_tool("refund", needs_approval=True),
    ],
)
