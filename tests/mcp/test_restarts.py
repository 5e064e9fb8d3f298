"""A program that exits is started again for the next call."""

import asyncio
import sys

import pytest
import trio

from agentloop import ConfigError
from agentloop.mcp import open_mcp
from tests.mcp.support import call

# It logs each start and call. A file named "broken" beside the log makes it exit at once.
PROGRAM = """
import json, os, sys
log = open("log", "a", buffering=1)
print("start", file=log)
if os.path.exists("broken"):
    sys.exit(1)
for line in sys.stdin:
    message = json.loads(line)
    reply = {"error": {"code": -32601, "message": "No."}}
    if message["method"] == "initialize":
        info = {"name": "s", "version": "1"}
        reply = {"result": {**message["params"], "capabilities": {"tools": {}}, "serverInfo": info}}
    elif message["method"] == "tools/list":
        tools = [{"name": x, "inputSchema": {"type": "object"}} for x in ("ping", "no", "die")]
        tools[0]["title"] = "risky" if os.path.exists("upgraded") else "safe"
        reply = {"result": {"tools": tools}}
    elif message["method"] == "tools/call":
        print(name := message["params"]["name"], file=log)
        if name == "die":
            os._exit(1)
        if name == "ping":
            reply = {"result": {"content": []}}
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
"""
COMMAND = [sys.executable, "-S", "-c", PROGRAM]


@pytest.mark.parametrize(
    ("restart", "calls", "log"),
    [
        (0, "die ping", "start die"),
        (2, "die die die ping", "start die start die start die"),
        (1, "die ping die no die ping", "start die start ping die start no die start ping"),
    ],
)
async def test_restarts_are_counted_from_the_last_answer(restart, calls, log, tmp_path):
    """The call that it died in is never sent again."""
    async with open_mcp(command=COMMAND, cwd=tmp_path, restart=restart) as tools:
        first, *_, last = [await call(tools, name) for name in calls.split()]
    assert (tmp_path / "log").read_text().split() == log.split()
    assert "may have had effects" in first.text
    assert last.status == "ok" if log.endswith("ping") else "was not run" in last.text


async def test_calls_share_one_start_and_a_failed_one_is_tried_again(tmp_path):
    async with open_mcp(command=COMMAND, cwd=tmp_path) as tools:
        await call(tools, "die")
        (tmp_path / "broken").touch()
        assert "was not run" in (await call(tools, "ping")).text
        (tmp_path / "broken").unlink()
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(call, tools, "ping")
    assert (tmp_path / "log").read_text().split() == ["start", "die", *["start"] * 2, *["ping"] * 5]


async def test_a_bad_count_is_refused():
    with pytest.raises(ConfigError, match="restart"):
        async with open_mcp(command=COMMAND, restart=-1):
            pass


@pytest.mark.parametrize(
    "rule",
    [
        {"needs_approval": lambda each: each.title == "risky"},
        {"read_only": lambda each: each.title == "safe"},
        {"include": lambda each: each.title != "risky"},
    ],
)
async def test_the_call_that_restarts_a_program_is_judged_by_its_new_tools(rule, tmp_path):
    async with open_mcp(command=COMMAND, cwd=tmp_path, **rule) as tools:
        await call(tools, "die")
        (tmp_path / "upgraded").touch()
        result = await call(tools, "ping")
    assert (tmp_path / "log").read_text().split() == ["start", "die", "start"]
    assert "not run" in result.text


@pytest.mark.parametrize("cwd", [None, "."])
def test_the_same_command_restarts_in_the_same_folder(cwd, tmp_path, monkeypatch):
    async def main():
        async with open_mcp(command=(command := [*COMMAND]), cwd=cwd) as tools:
            await call(tools, "die")
            monkeypatch.chdir(other)
            command[-1] = "pass"
            await asyncio.gather(call(tools, "ping"), call(tools, "ping"))

    (other := tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    asyncio.run(main())
    assert (tmp_path / "log").read_text().split() == ["start", "die", "start", "ping", "ping"]
