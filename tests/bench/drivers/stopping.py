"""Wall time from `turn.stop()` until the turn's block has exited, among 500 streaming turns."""

import common  # isort: skip

import math
import time

import trio

from agentloop import Agent, TextDelta, open_scheduler
from agentloop.models import OpenAIChat

LIVE = 500
SINGLE_STOPS = 200
ENDLESS = common.Workload(turns=1, steps=0, width=1, deltas=10**9, pace_ms=100, tools=0)


class LiveTurn:
    """Streams until it is stopped. It counts as started once its first delta has arrived."""

    async def run(self, scheduler, agent, task_status=trio.TASK_STATUS_IGNORED):
        self.reaped = trio.Event()
        async with scheduler.open_turn(agent, "go") as self.turn:
            async for event in self.turn:
                if isinstance(event, TextDelta):
                    break
            task_status.started(self)
            async for _ in self.turn:
                pass
        self.latency_ms = (time.perf_counter() - self.stopped_at) * 1e3
        common.expect("status", self.turn.result.status, "stopped")
        self.reaped.set()

    def stop(self):
        self.stopped_at = time.perf_counter()
        self.turn.stop()


async def stop_and_reap(turns):
    for turn in turns:
        turn.stop()
    for turn in turns:
        await turn.reaped.wait()
    return [turn.latency_ms for turn in turns]


async def main(port, options):
    count, stops = (math.ceil(size / options.shrink) for size in (LIVE, SINGLE_STOPS))
    agent = Agent(OpenAIChat(ENDLESS.model, base_url=common.base_url(port), api_key="none"))
    live, singly = [], []
    common.take_request_count(port)
    async with open_scheduler(max_turns=2000) as scheduler, trio.open_nursery() as nursery:

        async def add_turn():
            live.append(await nursery.start(LiveTurn().run, scheduler, agent))

        async with trio.open_nursery() as starting:
            for _ in range(count):
                starting.start_soon(add_turn)
        with common.profiling(options.profile):
            for _ in range(stops):
                common.expect("live turns", len(live), count)
                singly += await stop_and_reap([live.pop(0)])
                await add_turn()
            together = await stop_and_reap(live)
    common.expect("requests", common.take_request_count(port), count + stops)
    return {"singly_ms": singly, "together_ms": together}


if __name__ == "__main__":
    options = common.make_parser(["stop500"]).parse_args()
    with common.serving(options.port) as port:
        common.report(trio.run(main, port, options))
