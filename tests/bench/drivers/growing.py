"""Costs that must not follow a history's length. Each prints its figures, in ms of CPU time."""

import argparse
import contextlib
import gc
import json
import statistics
import tempfile
import time
from pathlib import Path

import trio

from agentloop import (
    Agent,
    AssistantMessage,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
    open_scheduler,
)
from agentloop.models import OpenAIChat
from agentloop.store import open_store
from agentloop.testing import Cassette

TEXT = "Some words of an ordinary message, which is about a line long. "
CHUNK = {
    "choices": [{"delta": {"content": TEXT}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 9, "completion_tokens": 9},
}
BODY = f"data: {json.dumps(CHUNK)}\n\ndata: [DONE]\n\n".encode()
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncontent-length: %d\r\n\r\n"


class Plain:
    """Unlike `ScriptedModel`, it keeps and checks nothing, so the time is all the turn's."""

    name = "plain"

    async def respond(self, request, reply):
        reply.add_text(TEXT)
        reply.usage = Usage(input_tokens=9, output_tokens=9)


async def answer(stream):
    """Counts a request's bytes and no more, since its time is in the figures too."""
    async with stream:
        while data := await stream.receive_some():
            head, _, body = data.partition(b"\r\n\r\n")
            left = int(head.lower().split(b"content-length:")[1].split()[0]) - len(body)
            while left:
                left -= len(await stream.receive_some(left))
            await stream.send_all(HEAD % len(BODY) + BODY)


@contextlib.asynccontextmanager
async def open_agent(over_http):
    async with trio.open_nursery() as nursery:
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        nursery.start_soon(trio.serve_listeners, answer, listeners)
        url = f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}/v1"
        yield Agent(OpenAIChat("m", base_url=url, api_key="none") if over_http else Plain())
        nursery.cancel_scope.cancel()


def history_of(length):
    rounds = (
        (
            UserMessage(f"{n} {TEXT}"),
            AssistantMessage([ToolCall(f"c{n}", "read", {"page": n})], finish_reason="tool_calls"),
            ToolResultMessage(f"c{n}", "read", TEXT),
            AssistantMessage(TEXT),
        )
        for n in range(length // 4)
    )
    return [message for each in rounds for message in each]


async def run(scheduler, agent, **options):
    start = time.process_time()
    async with scheduler.open_turn(agent, TEXT, **options) as turn:
        result = await turn.wait()
    assert result.output == TEXT
    return (time.process_time() - start) * 1000, len(result.messages)


async def turns(folder, size, over_http):
    """Turns around the 10th and from the `size`th on, in turns so that both meet the same noise."""
    async with (
        open_agent(over_http) as agent,
        open_store(folder / "store.db") as store,
        open_scheduler(store=store) as scheduler,
    ):
        seed = [x for _ in range(size - 11) for x in (UserMessage(TEXT), AssistantMessage(TEXT))]
        await run(scheduler, agent, conversation_id="long", history=seed)
        for _ in range(9):
            await run(scheduler, agent, conversation_id="long")
        early, late = [], []
        for n in range(11):
            for _ in range(10):
                cost, _ = await run(scheduler, agent, conversation_id=f"short {n}")
            early.append(cost)
            cost, length = await run(scheduler, agent, conversation_id="long")
            late.append(cost)
            assert length == 2 * (size + n)
    return {"small": statistics.median(early), "large": statistics.median(late)}


class LongestStep(trio.abc.Instrument):
    longest = started = 0

    def before_task_step(self, task):
        self.started = time.thread_time()

    def after_task_step(self, task):
        if self.started:
            self.longest = max(self.longest, time.thread_time() - self.started)


async def longest_step(scheduler, agent, length, **options):
    gc.collect()  # a full collection is the whole process's, and would fall on any step
    trio.lowlevel.add_instrument(watch := LongestStep())
    await trio.lowlevel.checkpoint()  # so that the step which builds the turn is seen whole
    assert (await run(scheduler, agent, **options))[1] > length
    await trio.lowlevel.checkpoint()
    trio.lowlevel.remove_instrument(watch)
    return watch.longest * 1000


async def steps(folder, size, over_http):
    figures = {"passed": [], "stored": []}
    async with open_agent(over_http) as agent:
        for _ in range(3):
            async with open_scheduler() as scheduler:
                await run(scheduler, agent)
                step = await longest_step(scheduler, agent, size, history=history_of(size))
                figures["passed"].append(step)
        async with open_store(folder / "s.db") as store, open_scheduler(store=store) as scheduler:
            await run(scheduler, agent, conversation_id="long", history=history_of(size))
        for _ in range(3):  # a store that has not seen the conversation, which is the worse case
            async with open_store(folder / "s.db") as store, open_scheduler(store=store) as each:
                figures["stored"].append(
                    await longest_step(each, agent, size, conversation_id="long")
                )
    return {name: min(values) for name, values in figures.items()}


async def cassette(folder, size, _):
    """The cost of an exchange, in a recording of `size` turns and of a tenth as many."""
    figures = {}
    for name, count in (("warm-up", 5), ("small", size // 10), ("large", size)):
        agent = Agent(Cassette(folder / f"{name}.json", Plain()))
        start = time.process_time()
        for n in range(count):
            await agent.run(f"{n} {TEXT * 20}")
        figures[name] = (time.process_time() - start) * 1000 / count
        assert len(json.loads((folder / f"{name}.json").read_bytes())["exchanges"]) == count
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["turns", "steps", "cassette"])
    parser.add_argument("size", type=int)
    parser.add_argument("--http", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure = globals()[given.measure]
        print(json.dumps(trio.run(measure, Path(folder), given.size, given.http)))
