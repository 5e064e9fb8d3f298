"""Runs a program once for each line of the package that it reaches, with a SIGINT at that line."""

import logging
import os
import signal
import sys
import tempfile

import trio
import trio.testing

import agentloop
from agentloop import Agent, open_scheduler
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel

PACKAGE = os.path.dirname(agentloop.__file__) + os.sep


class Through:
    async def around_model(self, ctx, value, call_next):
        return await call_next(value)

    around_tool = around_model


async def nap():
    await trio.sleep(0.001)


AGENT = Agent(
    ScriptedModel(lambda request: Call("nap") if request.step == 1 else "done"),
    tools=[nap],
    hooks=[Through()],
)


async def scheduled(store=None):
    async with open_scheduler(store=store, max_turns=1) as scheduler:
        first = await scheduler.start_turn(AGENT, "go")
        (await scheduler.start_turn(AGENT, "go")).stop()
        async with scheduler.open_turn(AGENT, "go") as turn:
            async for _ in turn:
                pass
        await first.wait()


async def stored():
    with tempfile.TemporaryDirectory() as folder:
        async with open_store(f"{folder}/db") as store:
            await scheduled(store)


def run(program, target):
    """The lines reached, and how the program ended."""
    reached, is_real_time = {}, program is stored
    patience = trio.CancelScope(relative_deadline=20)

    def on_line(frame, event, _):
        place = frame.f_code.co_filename.removeprefix(PACKAGE), frame.f_lineno
        if event == "line" and target not in reached:
            reached[place] = None
            if place == target:
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT)
        return on_line

    async def main():
        with patience:
            sys.settrace(
                lambda f, *_: on_line if f.f_code.co_filename.startswith(PACKAGE) else None
            )
            try:
                await program()
            finally:
                sys.settrace(None)
                waits.append(trio.current_time() - (patience.deadline - 20))

    waits, ending = [], "returned"
    try:
        trio.run(main, clock=None if is_real_time else trio.testing.MockClock(autojump_threshold=0))
    except* KeyboardInterrupt:
        ending = "interrupted"
    return reached, "hung" if waits[0] >= 20 else ending


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.disable()
    program, folders = globals()[sys.argv[1]], tuple(sys.argv[2:])
    run(program, None)  # so that imports and caches are not among the lines
    lines = [line for line in run(program, None)[0] if line[0].startswith(folders)]
    assert len(lines) > 20
    for line in lines:
        reached, ending = run(program, line)
        assert ending == "interrupted" or line not in reached, f"{line}: {ending}"
