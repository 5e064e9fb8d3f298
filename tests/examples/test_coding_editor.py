"""The coding agent behind `agentloop acp`, driven by the protocol's own client."""

import asyncio
import os
import sys

import acp
import pytest
import trio

from agentloop.testing import Call, open_model_server
from examples import coding_agent

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


class Editor:
    """Always allows two things, and never answers a third."""

    def __init__(self):
        self.asked, self.is_waiting = [], asyncio.Event()

    async def session_update(self, **_):
        pass

    async def request_permission(self, options, tool_call, **_):
        self.asked.append(tool_call.raw_input["command"])
        if len(self.asked) == 3:
            self.is_waiting.set()
            await asyncio.Event().wait()
        [always] = [each.option_id for each in options if each.kind == "allow_always"]
        return {"outcome": {"outcome": "selected", "optionId": always}}


async def test_approvals_and_a_stop(tmp_path):
    """It works in the session's folder, and a stop reaps its server."""
    serve, log = "echo $$ > pid; echo up; exec sleep 600", "echo x >> log"
    runs = [Call("run_shell", {"command": each}) for each in (log, log, f"{log}; touch bad")]
    script = Call("run_server", {"command": serve, "ready": "up"}), *runs
    editor, place = Editor(), {"cwd": str(tmp_path), "mcp_servers": []}
    go = [{"type": "text", "text": "Go"}]

    async def drive(url):
        argv = [sys.executable, "-m", "agentloop", "acp", f"{coding_agent.__file__}:make_agent"]
        argv += ["--model", "any", "--base-url", url, "--store", str(tmp_path / "acp.db")]
        async with acp.spawn_agent_process(editor, *argv, env=os.environ) as (agent, _):
            await agent.initialize(protocol_version=acp.PROTOCOL_VERSION)
            id = (await agent.new_session(**place)).session_id
            turn = asyncio.create_task(agent.prompt(session_id=id, prompt=go))
            await editor.is_waiting.wait()
            process = "/proc/" + (tmp_path / "pid").read_text().strip()
            assert os.access(process, os.F_OK)
            await agent.cancel(session_id=id)
            assert (await turn).stop_reason == "cancelled"
            assert not os.access(process, os.F_OK)

    async with open_model_server(*script) as server:
        await trio.to_thread.run_sync(asyncio.run, asyncio.wait_for(drive(server.base_url), 120))
    assert editor.asked == [serve, log, f"{log}; touch bad"]
    assert ((tmp_path / "log").read_text(), (tmp_path / "bad").exists()) == ("x\nx\n", False)
