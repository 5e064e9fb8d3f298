"""A program: a long stored turn, run once whole and once with kills, must send the same requests.

Usage: long_conversation.py compare FOLDER trim|compact STEPS MAX_TOKENS KILLS
"""

import hashlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import trio

from agentloop import Agent, Limits, ToolContext, open_scheduler, tool
from agentloop.hooks import CompactHistory, TrimHistory
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel

LEASE = 1.5


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:12]


async def run(log, kind, steps, max_tokens, dies_at):
    """Start the turn or resume it, and die in step `dies_at`: in its tool if that is even."""

    def maybe_die(number, parity):
        if number == dies_at and number % 2 == parity:
            os.kill(os.getpid(), signal.SIGKILL)

    @tool(idempotent=True)
    async def work(ctx: ToolContext, number: int) -> str:
        maybe_die(number, 0)
        if number % 150 == 3:
            ctx.pin(f"plan {number % 4}")
        return f"{number} " + "output " * (100 + number * 37 % 200)

    def reply(request):
        began, last = time.process_time(), request.messages[-1].text.split()[0]
        number = int(last) + 1 if last.isdigit() else 1
        sent = [digest(repr(each)) for each in request.messages]
        with log.open("a") as file:
            print(json.dumps([number, sent, began, time.process_time()]), file=file)
        maybe_die(number, 1)
        return Call("work", {"number": number}, id=f"c{number}") if number < steps else "done"

    writer = ScriptedModel(lambda request: digest(request.messages[0].text), record=False)
    hook = TrimHistory(max_tokens=max_tokens)
    if kind == "compact":
        hook = CompactHistory(writer, max_tokens=max_tokens)
    limits = Limits(max_steps=steps + 20, max_tool_calls=steps + 20)
    agent = Agent(ScriptedModel(reply, record=False), tools=[work], hooks=[hook], limits=limits)
    async with (
        open_store(log.with_suffix(".db"), lease=LEASE) as store,
        open_scheduler(store=store) as scheduler,
    ):
        if log.exists():
            await trio.sleep(LEASE)
            turn = await scheduler.resume_turn(agent, "t")
        else:
            turn = await scheduler.start_turn(agent, "Work.", conversation_id="c", turn_id="t")
        assert (await turn.wait()).output == "done"


def compare(folder, kind, steps, max_tokens, kills):
    def requests(name, deaths):
        log = folder / f"{name}.jsonl"
        for step in (*deaths, 0):
            arguments = map(str, ["run", log, kind, steps, max_tokens, step])
            code = subprocess.call([sys.executable, __file__, *arguments])
            assert code == (-signal.SIGKILL if step else 0)
        return [json.loads(line) for line in log.read_text().splitlines()]

    whole = requests("whole", [])
    sent = {number: messages for number, messages, *_ in whole}
    killed = requests("killed", [n * (steps // (kills + 1) | 1) for n in range(1, kills + 1)])
    assert {each[0] for each in killed} == set(range(1, steps + 1))
    for number, messages, *_ in killed:
        assert messages == sent[number], f"step {number} differs"
    cuts = sum(new[: len(old)] != old for old, new in itertools.pairwise(sent.values()))
    assert 0 < cuts < steps * 1500 / max_tokens
    # The time between two replies, which leaves out the writing of the log.
    spent = [new[2] - old[3] for old, new in itertools.pairwise(whole)]
    start, end = (statistics.mean(x) * 1000 for x in (spent[5 : steps // 5], spent[-steps // 10 :]))
    print(json.dumps({"cuts": cuts, "start_ms": start, "end_ms": end}))


if __name__ == "__main__":
    verb, path, kind, *numbers = sys.argv[1:]
    if verb == "run":
        trio.run(run, Path(path), kind, *map(int, numbers))
    else:
        compare(Path(path), kind, *map(int, numbers))
