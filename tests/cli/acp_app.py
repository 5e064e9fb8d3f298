"""An agent for the tests of `agentloop acp`. Each prompt names the replies that it gets."""

import atexit
import contextlib
import math
import os
import subprocess
import sys

import trio

from agentloop import (
    Agent,
    Citation,
    GuardError,
    HostedToolCalled,
    Limits,
    ModelError,
    ReasoningPart,
    TextPart,
    ToolContext,
    UserMessage,
    client_tool,
    tool,
)
from agentloop.hooks import Guard
from agentloop.models import Retry
from agentloop.testing import Call, Finish, ScriptedModel

print("noise at import")
os.write(1, b"noise below Python\n")
atexit.register(print, "noise at exit")


@tool
def read_file(path: str) -> str:
    print("noise from a tool")
    code = "import sys; print('noise from a child'); sys.exit(len(sys.stdin.read()))"
    child = subprocess.run([sys.executable, "-S", "-c", code])
    return f"stdin: {sys.stdin.read()!r} {os.read(0, 1)!r} {child.returncode}"


@tool(needs_approval=True)
def deploy(target: str) -> str:
    return f"deployed {target}"


@tool(needs_approval=True)
def run_shell(command: str) -> str:
    return f"ran {command}"


@tool(needs_approval=True)
def sql(query: str) -> str:
    return query


@tool(background_after=math.inf)
async def dev_server(ctx: ToolContext) -> None:
    child = await trio.lowlevel.open_process(["cat"], stdin=subprocess.PIPE)
    try:
        await trio.Path(ctx.metadata["cwd"], "pid").write_text(str(child.pid))
        ctx.started("Listening.", daemon=True)
        await trio.sleep_forever()
    finally:
        print("Cleaning up.")
        child.kill()
        with trio.CancelScope(shield=True):
            await child.wait()
            await trio.Path(ctx.metadata["cwd"], "reaped").touch()


@tool(background_after=math.inf)
async def build(ctx: ToolContext) -> str:
    ctx.started()
    return "built"


@tool
async def hang() -> None:
    await trio.sleep_forever()


@tool
async def leave() -> None:
    sys.exit(3)


SOURCED = TextPart("So.", citations=[Citation("https://a.example/", "A")])
FLAKY = [["Hal", Call("build"), ModelError("Busy.", kind="rate_limit", retry_after=0)]]
SCRIPTS = {
    "read": [[ReasoningPart("Hmm."), "Looking.", Call("read_file", {"path": "a.py"})]],
    "deploy": [Call("deploy", {"target": x}, id="same") for x in "abcd"],
    "shell": [Call("run_shell", {"command": x}) for x in ("ls", "ls", "rm")],
    "sql": [Call("sql", {"query": x}) for x in ("select", "select", "drop")],
    "markup": [Call("sql", {"query": "![](a.png) __init__.py"})],
    "handoff": [Call(x, {"query": "select"}) for x in ("sql", "transfer_to_live", "sql")],
    "team": [Call("helper", {"prompt": "inner"}, id="same")],
    "inner": [["On it.", Call("deploy", {"target": "inner"}, id="same")]],
    "build": [Call("build")],
    "hang": [Call("dev_server"), Call("hang")],
    "ask": [Call("dev_server"), Call("deploy", {"target": "late"})],
    "client": [Call("pick")],
    "mcp": [Call("where")],
    "leave": [Call("leave")],
    "cite": [[HostedToolCalled(name="web_search", arguments={"query": "q"}), SOURCED]],
    "length": [["Cut", Finish("length")]],
    "refuse": [["No.", Finish("refusal")]],
    "blurt": ["Rude."],
    "loop": [Call("missing")] * 9,
    "fail": [ModelError("The key is wrong.", kind="auth")],
    "bug": [ZeroDivisionError("a secret")],
}


def reply(request):
    prompts = [x for x in request.messages if isinstance(x, UserMessage) and x.source == "prompt"]
    since = request.messages[max(i for i, x in enumerate(request.messages) if x is prompts[-1]) :]
    done = sum(hasattr(x, "finish_reason") for x in since)
    if prompts[-1].text == "flaky":
        return FLAKY.pop() if FLAKY else "Whole."
    if prompts[-1].text == "recall":
        return repr([x.text for x in prompts])
    if prompts[-1].text.startswith("echo"):
        return repr(prompts[-1].content)
    return [*SCRIPTS[prompts[-1].text][done:], "Done."][0]


def polite(ctx, message):
    if message.text in ("rude", "Rude."):
        raise GuardError("Be polite.")


helper = Agent(ScriptedModel(reply), name="helper", tools=[deploy])
live = Agent(ScriptedModel(reply), name="live", tools=[sql])
tools = [read_file, deploy, run_shell, sql, dev_server, build, hang, leave, helper.as_tool()]
agent = Agent(
    ScriptedModel(reply, retry=Retry(initial_delay=0)),
    tools=[*tools, client_tool("pick", description="Pick.")],
    limits=Limits(max_steps=6),
    hooks=[Guard(prompt=polite)],
    handoffs=[live],
)


@contextlib.asynccontextmanager
async def in_folder(folder):
    if folder.name == "wrong":
        yield None
    elif folder.name == "guarded":
        yield agent.replace(hooks=[Guard(prompt=polite, reply=polite)])
    else:
        yield agent
        (folder / "closed").touch()
