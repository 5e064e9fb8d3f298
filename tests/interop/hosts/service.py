"""What each host runs, in a process of its own. As a script: `service.py LOOP_MODULE FOLDER`."""

import asyncio
import contextlib
import importlib
import json
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import httpx
import trio

from agentloop import (
    Agent,
    ConfigError,
    CustomEvent,
    ToolContext,
    ToolResultMessage,
    open_scheduler,
)
from agentloop.asgi import create_app
from agentloop.mcp import open_mcp
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel, check_history

MCP_SERVER = """
from mcp.server import MCPServer
server = MCPServer("pings", log_level="ERROR")
@server.tool()
def ping() -> str:
    return "pong"
server.run()
"""
cleaned = []


async def nap() -> str:
    await asyncio.sleep(0.001)
    return "rested"


async def hang(ctx: ToolContext) -> None:
    """Works until it is stopped. Its clean-up awaits, so a second cancellation would cut it."""
    try:
        print("hanging", flush=True)
        await ctx.emit("hanging", None)
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0.1)
        cleaned.append(ctx.stop_reason)


def call_the_named_tool(request):
    last = request.messages[-1]
    return last.text if isinstance(last, ToolResultMessage) else Call(last.text)


agent = Agent(ScriptedModel(call_the_named_tool, record=False), tools=[nap, hang])


@contextlib.asynccontextmanager
async def open_service(folder):
    async with (
        open_store(Path(folder, "chat.db")) as store,
        open_scheduler(store=store) as scheduler,
        open_mcp(command=[sys.executable, "-c", MCP_SERVER]) as tools,
    ):
        whole = agent.replace(tools=[nap, hang, *tools])
        app = create_app(whole, scheduler=scheduler)
        yield SimpleNamespace(store=store, scheduler=scheduler, agent=whole, app=app)


async def until_hanging(events):
    async for event in events:
        if isinstance(event, CustomEvent):
            return
    raise AssertionError("The tool never began.")


async def post_run(client, url, thread, prompt):
    """The results of an AG-UI run's tools."""
    messages = [{"id": "m", "role": "user", "content": prompt}]
    response = await client.post(url, json={"threadId": thread, "runId": "r", "messages": messages})
    events = [json.loads(x[5:]) for x in response.text.splitlines() if x.startswith("data:")]
    assert events[-1]["type"] == "RUN_FINISHED", events
    return [event["content"] for event in events if event["type"] == "TOOL_CALL_RESULT"]


async def use_everything(service, name):
    """`name` keeps this use's conversations apart from another's."""
    agent, scheduler, store = service.agent, service.scheduler, service.store
    cleaned.clear()
    both = await asyncio.gather(agent.run("nap"), agent.run("ping"))
    assert [result.text for result in both] == ["rested", "pong"]

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as timeout, agent.open_turn("hang") as turn:
            await until_hanging(turn)
            timeout.reschedule(0)
            await turn.wait()
    assert cleaned == ["cancelled"], cleaned
    check_history(turn.result.messages)

    handle = await scheduler.start_turn(agent, "hang", conversation_id=name)
    async with scheduler.follow(handle.id) as events:
        await until_hanging(events)
    assert scheduler.stop(handle.id, "button")
    result = await handle.wait()
    assert (result.status, cleaned) == ("stopped", ["cancelled", "button"]), cleaned
    assert [message async for message in store.iter_messages(name)] == list(result.messages)

    async with httpx.AsyncClient(transport=httpx.ASGITransport(service.app)) as client:
        assert await post_run(client, "http://localhost/", name, "ping") == ["pong"]


def refusals():
    """What each kind of sync call says when it cannot run."""
    said = []
    for call in (agent.run_sync, lambda prompt: agent.open_turn_sync(prompt).__enter__()):
        try:
            call("nap")
        except ConfigError as error:
            said.append(str(error))
    return said


def left_behind():
    """Our threads and Trio run, of which there should be none once the last block has ended."""
    names = [thread.name for thread in threading.enumerate() if "agentloop" in thread.name]
    return names + ["a Trio run"] * trio.lowlevel.in_trio_run()


async def main(folder):
    async with open_service(folder) as service:
        await use_everything(service, "script")
    assert asyncio.all_tasks() == {asyncio.current_task()}
    print(left_behind())


if __name__ == "__main__":
    importlib.import_module(sys.argv[1]).run(main(sys.argv[2]))
