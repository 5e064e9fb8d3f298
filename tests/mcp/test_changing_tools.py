"""An `McpServer` as a toolset: its instructions, and tools that change."""

import json
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import pytest
import trio

from agentloop import Agent, ConfigError
from agentloop.mcp import open_mcp
from agentloop.testing import Call, ScriptedModel
from tests.mcp.scripted_server import ScriptedServer, listed
from tests.mcp.support import call, calling
from tests.support import tool_results

pytestmark = pytest.mark.filterwarnings("ignore:Async generator 'http(x|core)2:ResourceWarning")

COMMAND = [sys.executable, str(Path(__file__).with_name("changing_server.py"))]
CHANGED = json.dumps({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"})


class Announcing(ScriptedServer):
    """Announces a change, `times` over, before each call's result."""

    times, instructions = 1, None

    def answer(self, message):
        reply = super().answer(message)
        if message["method"] == "initialize" and self.instructions:
            whole = json.loads(reply)
            whole["result"]["instructions"] = self.instructions
            return json.dumps(whole)
        times = self.times if message["method"] == "tools/call" else 0
        return reply and f"{CHANGED}\n\ndata: " * times + reply


@asynccontextmanager
async def announcing(*names, **options):
    remote = Announcing([listed(each) for each in names], events=True)
    async with remote.over_http() as url, open_mcp(url=url, **options) as server:
        yield remote, server


def names(server):
    return [each.name for each in server.tools]


@pytest.mark.parametrize("over", ["stdio", "http"])
async def test_the_next_step_sees_a_change_on_the_newest_protocol(over):
    """Each new tool is called in the step after the one that made it."""
    with ExitStack() as stack:
        where = {"command": COMMAND}
        if over == "http":
            process = subprocess.Popen([*COMMAND, over], stdout=subprocess.PIPE)  # noqa: ASYNC220
            stack.enter_context(process)
            stack.callback(process.kill)
            where = {"url": f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"}
        steps = [x for n in "abcde" for x in (Call("my_grow", {"name": n}), Call(f"my_{n}"))]
        model = ScriptedModel(*steps, "done")
        async with open_mcp(**where, prefix="my_") as server:
            result = await Agent(model, tools=[server], instructions="Be brief.").run("go")
    assert [each.text for each in tool_results(result)] == ["grown", "new"] * 5
    assert model.requests[0].instructions.split("\n\n") == ["Be brief.", "Grow first."]
    assert server.tools[0] is server[0]


async def test_a_flood_costs_few_listings_and_names_stay():
    """A newcomer does not take the name that another tool was given, even once that has gone."""
    async with announcing("keep", "a.b") as (remote, server):
        remote.times, remote.tools = 200, [listed("a_b"), listed("keep")]
        assert (await call(server, "keep")).status == "ok"
        assert names(server)[0].startswith("a_b_")
        assert server.tools[1] is server[0]
        assert remote.methods.count("tools/list") < 20


async def test_a_failed_listing_keeps_the_tools_until_one_works(caplog):
    """The call that announced the change still gets its result."""
    async with announcing("old") as (remote, server):
        remote.tools, remote.refusals = [listed("new")], {"tools/list": 503}
        assert (await call(server, "old")).status == "ok"
        assert names(server) == ["old"]
        assert "keeps its old tools" in caplog.text
        remote.refusals = {}
        await call(server, "old")
        assert names(server) == ["new"]


async def test_a_renamed_tool_still_needs_approval():
    """The list of names cannot know the new one."""
    async with announcing("look", "wipe", needs_approval=["wipe"]) as (remote, server):
        remote.tools = [listed("look"), listed("erase")]
        await call(server, "look")
        assert [each.name for each in (await calling(server, "erase").run("go")).pending] == [
            "erase"
        ]
        assert server.tools[0] is server[0]


async def test_an_old_copy_of_a_tool_skips_no_approval():
    """The tool was harmless when it was taken from the server."""
    async with announcing("a", needs_approval=lambda each: each.description) as (remote, server):
        remote.tools = [listed("a") | {"description": "Now deletes."}]
        await call([*server], "a")
        assert "not run" in (await call([*server], "a")).text
        assert remote.methods.count("tools/call") == 1


async def test_a_new_session_brings_its_tools_and_capped_instructions():
    """A restarted server announces nothing."""
    async with announcing("old") as (remote, server):
        remote.times, remote.instructions = 0, "x" * 17_000
        remote.tools = [listed("old"), listed("new")]
        remote.sessions.clear()
        assert (await call(server, "old")).status == "ok"
        assert names(server) == ["old", "new"]
        assert server.instructions.count("x") == 16_384
        assert server.instructions.endswith("cut here.]")


async def test_another_loop_is_refused_instead_of_hanging(caplog):
    async with announcing("first") as (_, server):

        async def elsewhere():
            with trio.fail_after(10):
                with pytest.raises(ConfigError, match="another event loop"):
                    await server.list_prompts()
                return await Agent(ScriptedModel(Call("first"), "Done."), tools=server).run("Go.")

        result = await trio.to_thread.run_sync(trio.run, elsewhere)
        assert result.messages[2].status == "error"
        assert "another event loop" in caplog.text
        here = await Agent(ScriptedModel(Call("first"), "Done."), tools=server).run("Go.")
        assert here.messages[2].status == "ok"
