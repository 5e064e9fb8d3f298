"""Workloads that run in a process of their own, so that its memory is theirs alone.

Usage: python probe.py WORKLOAD JSON_ARGUMENTS. The figures are printed as JSON.
"""

import collections
import contextlib
import functools
import gc
import json
import logging
import os
import random
import resource
import sys
import threading
import time
import weakref
from pathlib import Path

import trio
import trio.testing

from agentloop import (
    Agent,
    AgentloopError,
    ModelError,
    TextDelta,
    ToolContext,
    ToolFinished,
    ToolResultMessage,
    open_scheduler,
)
from agentloop.models import OpenAIChat
from agentloop.testing import Call, ScriptedModel, Wait, open_model_server


def mib(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def chat(url):
    return OpenAIChat("m", base_url=url, api_key="test-key")


async def one_reply(url, case):
    """Read one reply with the default limits, after a warm-up turn."""
    await Agent(chat(f"{url}/hello")).run("go")
    reset_peak()
    before, began, error = mib("VmRSS"), time.process_time(), None
    try:
        async with Agent(chat(f"{url}/{case}")).open_turn("go") as turn:
            async for _ in turn:
                pass
    except AgentloopError as caught:
        error = caught
    return {
        "growth": mib("VmHWM") - before,
        "seconds": time.process_time() - began,
        "code": error and error.code,
        "length": len(turn.result.text),
        "results": [m.status for m in turn.result.messages if isinstance(m, ToolResultMessage)],
    }


class Deps:
    def __init__(self, number):
        self.number = number
        self.fetched = trio.Event()


async def fetch(ctx: ToolContext[Deps]):
    ctx.deps.fetched.set()
    return f"{ctx.deps.number:010}" * 20_000


def fetch_then_end(request):
    if len(request.messages) == 1:
        return Call("fetch")
    return {
        "completed": "done",
        "stopped": ["wait", Wait(3600)],
        "failed": ModelError("refused", kind="bad_request", status=400),
    }[request.messages[0].text]


async def watched_turn(scheduler, agent, number, watch):
    ending = ("completed", "stopped", "failed")[number % 3]
    deps = Deps(number)
    watch = functools.partial(watch, ending)
    watch("deps", deps)
    if number % 2:
        handle = await scheduler.start_turn(agent, ending, deps=deps)
        if ending == "stopped":
            await deps.fetched.wait()
            scheduler.stop(handle.id, "enough")
        result = await handle.wait()
    else:
        with contextlib.suppress(ModelError):
            async with scheduler.open_turn(agent, ending, deps=deps) as turn:
                async for event in turn:
                    if isinstance(event, ToolFinished | TextDelta):
                        watch("event", event)
                    if ending == "stopped" and isinstance(event, TextDelta):
                        turn.stop()
        result = turn.result
    assert result.status == ending, result.error
    assert result.messages[2].text == f"{number:010}" * 20_000
    watch("result", result)
    watch("tool result", result.messages[2])


async def many_turns(turns, http):
    """Run turns that end in every way under one scheduler, collecting only at the end."""
    logging.getLogger("agentloop").addHandler(logging.NullHandler())
    alive, watched, samples = {}, collections.Counter(), []

    def watch(ending, kind, value):
        watched[kind] += 1
        key = ending, kind, watched[kind]
        alive[key] = weakref.ref(value, lambda _: alive.pop(key))

    async with (
        open_model_server(fetch_then_end, record=False) as server,
        open_scheduler() as scheduler,
    ):
        model = chat(server.base_url) if http else ScriptedModel(fetch_then_end, record=False)
        agent = Agent(model, tools=[fetch], deps_type=Deps)
        for number in range(turns):
            await watched_turn(scheduler, agent, number, watch)
            if (number + 1) % (turns // 10) == 0:
                samples.append(mib("VmRSS"))
        await trio.testing.wait_all_tasks_blocked()
        uncollected = collections.Counter(key[0] for key in list(alive))
        gc.collect()
        left = collections.Counter(key[1] for key in list(alive))
    return {"rss": samples, "watched": watched, "uncollected": uncollected, "alive": left}


def count_tasks(task):
    children = [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return 1 + sum(map(count_tasks, children))


def census():
    return {
        "tasks": count_tasks(trio.lowlevel.current_root_task()),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


async def crowd(turns, drain):
    """Run all the turns at once, and stop a random half at random moments."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8 * turns + 256), hard))
    chance = random.Random(0)
    # Each is stopped a moment after its nth event, so that stops land all through a turn.
    doomed = {
        number: (chance.randint(1, 8), chance.uniform(0, 0.05))
        for number in chance.sample(range(turns), turns // 2)
    }
    outcomes, arrived, everyone = collections.Counter(), set(), trio.Event()
    stopped_in, in_tool, threads = collections.Counter(), set(), threading.active_count()

    def square(number: int):
        in_tool.add(number)
        time.sleep(0.01)
        in_tool.remove(number)
        return number * number

    def answer(request):
        number = int(request.messages[0].text)
        if len(request.messages) == 1:
            return [Wait(0.02), Call("square", {"number": number})]
        ending = Wait(3600 if number in doomed else 0.02)
        return [f"{number}: ", ending, request.messages[-1].text]

    async def instructions(number):
        arrived.add(number)
        if len(arrived) == turns:
            everyone.set()
        await everyone.wait()
        return "Square it."

    async def run(scheduler, agent, number):
        async with scheduler.open_turn(agent, str(number), deps=number) as turn:
            await everyone.wait()
            if number in doomed:
                seq, delay = doomed[number]
                async for event in turn:
                    if event.seq == seq or isinstance(event, TextDelta):
                        break
                await trio.sleep(delay)
                turn.stop("chosen")
            result = await turn.wait()
            assert number not in in_tool
        if number in doomed:
            assert result.stop_reason == "chosen", result.error
            stopped_in[len(result.messages)] += 1
        else:
            assert result.output == f"{number}: {number * number}"
        outcomes[result.status] += 1

    before, began = census(), time.monotonic()
    async with open_model_server(answer, record=False) as server:
        agent = Agent(
            chat(server.base_url), tools=[square], instructions=instructions, deps_type=int
        )
        async with open_scheduler(max_turns=turns) as scheduler, trio.open_nursery() as nursery:
            for number in range(turns):
                nursery.start_soon(run, scheduler, agent, number)
        with trio.fail_after(30):
            await server.wait_disconnected()
    seconds, after = time.monotonic() - began, census()
    if drain:  # Trio keeps an idle thread for 10 s
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join(30)
    return {
        "outcomes": outcomes,
        "history_lengths": stopped_in,
        "connections": server.connections,
        "seconds": seconds,
        "before": before,
        "after": after,
        "threads": threading.active_count() - threads,
    }


if __name__ == "__main__":
    workload = {"one_reply": one_reply, "many_turns": many_turns, "crowd": crowd}[sys.argv[1]]
    print(json.dumps(trio.run(workload, *json.loads(sys.argv[2]))))
