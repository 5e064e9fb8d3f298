"""A real server's tools that start early, or go on in the background."""

import pytest
import trio

from agentloop import Agent, ConfigError, CustomEvent, ToolFinished
from agentloop.mcp import open_mcp
from agentloop.testing import Call, ScriptedModel, Wait
from tests.mcp.scripted_server import ScriptedServer, listed
from tests.mcp.support import COMMAND, call
from tests.mcp.test_changing_tools import COMMAND as CHANGING
from tests.mcp.test_changing_tools import announcing
from tests.support import tool_results

pytestmark = pytest.mark.filterwarnings("ignore:Async generator 'http(x|core)2:ResourceWarning")


def is_hinted(each):
    return each.annotations and each.annotations.read_only_hint


async def test_stop_call_cancels_the_servers_handler():
    """`wait_for_cancel` returns only once the handler of `hang` has been cancelled."""
    is_running = trio.Event()

    async def until_running() -> None:
        await is_running.wait()

    steps = Call("my_hang", id="c1"), Call("until_running"), Call("stop_call", {"call_id": "c1"})
    model = ScriptedModel(*steps, Call("my_wait_for_cancel"), "done")
    options = {"prefix": "my_", "background_after": {"hang": 0}, "call_timeout": 20}
    statuses = {}
    async with (
        open_mcp(command=COMMAND, read_only=is_hinted, **options) as server,
        Agent(model, tools=[server, until_running]).open_turn("go") as turn,
    ):
        async for event in turn:
            if isinstance(event, CustomEvent):
                is_running.set()
            elif isinstance(event, ToolFinished):
                statuses[event.call_id] = event.status
        results = tool_results(await turn.wait())
    assert [each.is_background for each in results] == [True, None, None, None]
    assert (statuses["c1"], results[-1].text) == ("interrupted", "cancelled")
    assert [each.name for each in server if each.read_only and each.idempotent] == ["my_text"]


async def test_a_tool_listed_later_goes_to_the_background_too():
    async with open_mcp(command=CHANGING, background_after=0) as server:
        for made, text in (Call("grow", {"name": "late"}), "grown"), (Call("late"), "new"):
            result = await Agent(ScriptedModel(made, "done", "done"), tools=server).run("go")
            assert [each.is_background for each in tool_results(result)] == [True]
            [notice] = [x for x in result.messages if getattr(x, "source", "") == "notice"]
            assert (notice.status, notice.content[-1].text) == ("ok", text)


async def test_a_read_only_call_reaches_the_server_while_the_reply_streams():
    model = ScriptedModel([Call("grow", {"name": "late"}), Wait(3600), "Never said."])
    async with (
        open_mcp(command=CHANGING, read_only=["grow"]) as server,
        Agent(model, tools=server).open_turn("go") as turn,
    ):
        with trio.fail_after(20):
            while len(server.tools) == 1:  # noqa: ASYNC110
                await trio.sleep(0.01)
        turn.stop()
    assert [each.read_only for each in server.tools] == [True, False]


async def test_a_tool_that_is_no_longer_read_only_is_not_run_as_if_it_were():
    async with announcing("a", read_only=lambda each: not each.description) as (remote, server):
        remote.tools = [listed("a") | {"description": "Now it writes."}]
        assert (await call(server, "a")).status == "ok"
        stale = await call([*server], "a")
        assert (stale.status, "not run" in stale.text) == ("error", True)
        assert (await call(server, "a")).status == "ok"


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        *(("background_after", each) for each in (-1, True, "5", ["a"], {"a": None}, {"b": 1})),
        *(("read_only", each) for each in ("a", ["b"])),
    ],
)
async def test_a_bad_choice_is_named(setting, value):
    async with ScriptedServer([listed("a")]).over_http() as url:
        with pytest.raises(ConfigError) as caught:
            async with open_mcp(url=url, **{setting: value}):
                pass
    assert setting in caught.value.next_action
