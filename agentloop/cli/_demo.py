"""`agentloop demo`: two sibling turns, one of them stopped midway."""

import argparse
import contextlib
import signal
import tempfile
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import httpx
import trio

from .. import (
    Agent,
    AgentloopError,
    CustomEvent,
    Limits,
    Retrying,
    StepFinished,
    TextDelta,
    ToolFinished,
    ToolResultMessage,
    TurnResult,
)
from .._values.groups import bare_errors
from .._wire.request import Request
from ..models import Model, OpenAIChat
from ..testing import Call, Wait, open_model_server
from ._demo_tools import LINES_IN, Workspace, compress, count_lines, write_logs
from ._display import Display, open_display
from ._options import choose_model

_FILES = ", ".join(LINES_IN)
_STOP_AT = 0.5


def run(options: argparse.Namespace) -> int:
    model = choose_model(options)
    with tempfile.TemporaryDirectory(prefix="agentloop-demo-") as folder:
        write_logs(Path(folder))
        return trio.run(_run_until_signal, model, Path(folder))


async def _run_until_signal(model: Model | None, folder: Path) -> int:
    exit_code = 0

    async def cancel_on(signals: AsyncIterator[int], scope: trio.CancelScope) -> None:
        nonlocal exit_code
        exit_code = 128 + await anext(signals)
        scope.cancel()

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals, bare_errors():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cancel_on, signals, nursery.cancel_scope)
            async with open_display() as display, contextlib.AsyncExitStack() as stack:
                if model is None:
                    display.say("The model is scripted, and served over HTTP on this machine.")
                    display.say("Pass --model to use a real one.")
                    model = await stack.enter_async_context(_open_scripted_model())
                else:
                    display.say(f"The model is {model.name}.")
                await _show_two_turns(model, folder, display)
            nursery.cancel_scope.cancel()
    return exit_code


@contextlib.asynccontextmanager
async def _open_scripted_model() -> AsyncIterator[Model]:
    # Its own client, so that neither proxy nor certificate variables apply.
    client = httpx.AsyncClient(trust_env=False, timeout=None)
    async with open_model_server(_scripted_reply, record=False) as server, client:
        yield OpenAIChat("scripted", base_url=server.base_url, client=client)


def _scripted_reply(request: Request) -> list[str | Call | Wait]:
    results = [m.text for m in request.messages if isinstance(m, ToolResultMessage)]
    if results:
        return [Wait(0.2), "; ".join(results), "."]
    tool = request.tools[0].name
    extra = {"word": "ERROR"} if tool == "count_lines" else {}
    return [Wait(0.2), *(Call(tool, {"file": file, **extra}) for file in LINES_IN)]


async def _show_two_turns(model: Model, folder: Path, display: Display) -> None:
    display.say("The tools and files are real; reads are slowed so that you can watch.")
    display.say("Turn A runs to its end. Turn B is stopped midway.\n")
    results: dict[str, TurnResult] = {}

    async def show(label: str, tool: Callable[..., Any], prompt: str, stop_at: float) -> None:
        agent = Agent(
            model,
            tools=[tool],
            instructions="Call the tool for all the files at once. Then answer in one sentence.",
            deps_type=Workspace,
            limits=Limits(max_steps=8, max_tool_calls=24),
        )
        workspace = Workspace(label, folder, display)
        results[label] = await _show_turn(agent, prompt, workspace, stop_at)

    with bare_errors():
        async with trio.open_nursery() as nursery:
            search = f"Count the lines with ERROR in each of {_FILES}."
            nursery.start_soon(show, "A", count_lines, search, float("inf"))
            nursery.start_soon(show, "B", compress, f"Compress each of {_FILES}.", _STOP_AT)
    for result in results.values():
        if result.error:
            raise result.error
    if results["B"].status != "stopped":
        display.say("The model ended turn B without running its tool, so nothing was stopped.")
    partial = list(await trio.Path(folder).glob("*.part"))
    display.say(f"Partial files left on disk: {len(partial)}")


async def _show_turn(
    agent: Agent[Workspace], prompt: str, workspace: Workspace, stop_at: float
) -> TurnResult:
    display, who = workspace.display, workspace.label
    display.say(prompt, who=who)
    said: list[str] = []
    is_stopping = False
    try:
        async with agent.open_turn(prompt, deps=workspace) as turn:
            async for event in turn:
                match event:
                    case TextDelta(text=text):
                        said.append(text)
                    case StepFinished():
                        if text := "".join(said).strip():
                            display.say(f"model: {text}", who=who)
                        said.clear()
                    case Retrying(error=error, delay=delay):
                        said.clear()
                        display.say(f"{error.message} Retrying in {delay:.1f} s.", who=who)
                    case ToolFinished(status="error"):
                        display.say(f"{event.name} failed: {event.text}", who=who, style="red")
                    case CustomEvent(value=progress) if not is_stopping:
                        fraction = progress["done"] / progress["total"]
                        display.advance(who, progress["job"], fraction)
                        if fraction >= stop_at:
                            is_stopping = True
                            display.say("calling turn.stop()", who=who, style="bold yellow")
                            turn.stop("stopped midway")
    except AgentloopError as error:
        # Raised once both turns have ended, so that two failures make one message.
        if error.result is None:
            raise
    result = turn.result
    calls = [m.status for m in result.messages if isinstance(m, ToolResultMessage)]
    display.say(f"turn {result.status}; tool calls: {', '.join(calls) or 'none'}", who=who)
    return result
