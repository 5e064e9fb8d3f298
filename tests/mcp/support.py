"""Reaching the test server, and calling its tools through a turn."""

import gc
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pytest

from agentloop import Agent
from agentloop.testing import Call, ScriptedModel
from tests.support import tool_results

COMMAND = [sys.executable, str(Path(__file__).with_name("server.py"))]

# The SDK leaves each event stream's generators for Trio to close, and Trio warns of that.
SSE = pytest.param(
    "sse",
    marks=pytest.mark.filterwarnings("ignore:Async generator 'http(x|core)2:ResourceWarning"),
)


@contextmanager
def serving(kind):
    """The arguments of `open_mcp` for a fresh server: "stdio", "sse", "json" or "legacy"."""
    if kind == "stdio":
        yield {"command": COMMAND}
        return
    with subprocess.Popen([*COMMAND, kind], stdout=subprocess.PIPE) as process:
        try:
            yield {"url": f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"}
        finally:
            process.kill()


def calling(tools, name, /, **arguments):
    return Agent(ScriptedModel(Call(name, arguments), "done"), tools=tools)


async def call(tools, name, /, **arguments):
    (result,) = tool_results(await calling(tools, name, **arguments).run("go"))
    return result


async def growth_over(tools, calls):
    """Bytes still allocated after this many turns, each with a result of 100 KB."""
    await call(tools, "text", size=100_000)
    tracemalloc.start()
    try:
        for _ in range(calls):
            assert len((await call(tools, "text", size=100_000)).content[0].text) == 100_000
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
