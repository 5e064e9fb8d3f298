"""The longest that one flooding turn holds up a sibling.

The sibling's tool sleeps for a millisecond and emits, again and again. A hold-up is the gap between
two of those events at the sibling's consumer, less that millisecond.
"""

import common  # isort: skip

import itertools
import time
from collections import Counter

import trio

from agentloop import Agent, CustomEvent, TextDelta, ToolContext, open_scheduler, tool
from agentloop.models import OpenAIChat

TICK = 0.001
EMITS = 20_000
ONE_CALL = common.Workload(turns=1, steps=1, width=1, deltas=1, pace_ms=0)
FLOODS = {
    "quiet": common.Workload(turns=1, steps=0, width=1, deltas=5, pace_ms=100),
    "deltas": common.WORKLOADS["burst"],
    "emits": ONE_CALL,
}


def longest_gap_ms(times):
    return max(later - earlier for earlier, later in itertools.pairwise(times)) * 1e3


async def main(port, options):
    load, emits = FLOODS[options.workload].shrunk(options.shrink), EMITS // options.shrink
    ticking, flood_over = trio.Event(), trio.Event()
    wall, cpu, seen = [], [], Counter()

    def agent_for(workload, function):
        model = OpenAIChat(workload.model, base_url=common.base_url(port), api_key="none")
        return Agent(model, tools=[tool(function, name="work")])

    async def tick(ctx: ToolContext, x: int) -> str:
        while not flood_over.is_set():
            await trio.sleep(TICK)
            await ctx.emit("tick")
        await ctx.emit("tick")  # closes the gap in which the flood ended
        return "ok"

    async def emit_in_a_loop(ctx: ToolContext, x: int) -> str:
        for number in range(emits):
            await ctx.emit("progress", number)
        return "ok"

    async def sibling():
        async with scheduler.open_turn(agent_for(ONE_CALL, tick), "go") as turn:
            async for event in turn:
                if isinstance(event, CustomEvent):
                    wall.append(time.perf_counter())
                    cpu.append(time.thread_time())
                    ticking.set()

    flooder = agent_for(load, emit_in_a_loop)
    async with open_scheduler() as scheduler, trio.open_nursery() as nursery:
        async with scheduler.open_turn(agent_for(ONE_CALL, common.work), "go") as warm_up:
            await warm_up.wait()
        common.take_request_count(port)
        nursery.start_soon(sibling)
        await ticking.wait()
        with common.profiling(options.profile):
            async with scheduler.open_turn(flooder, "go") as turn:
                async for event in turn:
                    seen[type(event)] += 1
        flood_over.set()
    common.expect("deltas", seen[TextDelta], load.deltas)
    common.expect("emitted events", seen[CustomEvent], emits * load.steps)
    common.expect("requests", common.take_request_count(port), load.steps + 3)
    return {"wall_ms": longest_gap_ms(wall) - TICK * 1e3, "cpu_ms": longest_gap_ms(cpu)}


if __name__ == "__main__":
    options = common.make_parser(FLOODS).parse_args()
    with common.serving(options.port) as port:
        common.report(trio.run(main, port, options))
