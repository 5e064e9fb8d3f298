"""What the tests of hosts share."""

import asyncio
import os
import subprocess
import sys
import threading

import pytest
import trio

from agentloop import (
    Agent,
    ToolResultMessage,
    tool,
)
from agentloop.testing import Call, ScriptedModel


def calling(*tools, arguments=None, **options):
    """An agent that calls each of `tools` once, and then says "done"."""
    calls = [Call(tool(each).name, arguments or {}) for each in tools]
    model = ScriptedModel(
        lambda request: "done" if isinstance(request.messages[-1], ToolResultMessage) else calls
    )
    return Agent(model, tools=list(tools), **options)


def results(result):
    return [(m.status, m.text) for m in result.messages if isinstance(m, ToolResultMessage)]


def threads():
    return {each for each in threading.enumerate() if not each.name.startswith("Trio thread")}


class Job:
    """A tool that works until it is released, and whose clean-up has to await."""

    def __init__(self, clean_up_seconds=0.01):
        self.started, self.release, self.cleaned = asyncio.Event(), asyncio.Event(), False
        self.seconds = clean_up_seconds

    async def work(self) -> str:
        self.started.set()
        try:
            await self.release.wait()
            return "worked"
        finally:
            await asyncio.sleep(self.seconds)
            self.cleaned = True

    async def begin(self, coroutine):
        """Give the coroutine's task once the tool has started, or raise what ended it first."""
        task, started = asyncio.create_task(coroutine), asyncio.create_task(self.started.wait())
        await asyncio.wait([task, started], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            task.result()
        return task


hosts = pytest.mark.parametrize(
    "run", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "asyncio"]
)


async def ticks(count):
    for _ in range(count):
        await asyncio.sleep(0)


def in_fresh_process(function):
    """For what changes a whole process: signals and forks."""
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    path = function.__code__.co_filename
    code = f"import runpy, sys; sys.path.append({root!r}); "
    code += f"runpy.run_path({path!r})[{function.__name__!r}]()"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=50)
    assert ended.returncode == 0, ended.stderr
