"""`agentloop demo`: two sibling turns with real tools on files, one of them stopped midway."""

import argparse
import gzip
import itertools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import attrs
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
    ToolContext,
    ToolError,
    ToolFinished,
    ToolResultMessage,
    TurnResult,
)
from .._values.groups import bare_errors
from .._wire.request import Request
from ..models import Model, OpenAIChat
from ..testing import Call, Wait, open_model_server
from ._display import Display, open_display
from ._hosting import until_signal
from ._loading import choose_model

LINES_IN = {"api.log": 9000, "db.log": 11000, "web.log": 13000}
_FILES = ", ".join(LINES_IN)
_STOP_AT = 0.5
# The work itself takes milliseconds. Slowed, it can be watched and stopped.
_LINES_PER_READ = 250
_SECONDS_PER_READ = 0.05


def write_logs(folder: Path) -> None:
    for name, count in LINES_IN.items():
        lines = (
            f"{'ERROR' if number % 97 == 0 else 'INFO'} request {number} took {number % 89} ms\n"
            for number in range(count)
        )
        (folder / name).write_text("".join(lines), encoding="utf-8")


@attrs.frozen
class Workspace:
    """The deps of one turn."""

    label: str
    folder: Path
    display: Display

    def find(self, name: str) -> Path:
        if name not in LINES_IN:
            raise ToolError(f"There is no such file. Use one of {', '.join(LINES_IN)}.")
        return self.folder / name


async def _read(ctx: ToolContext[Workspace], job: str, file: BinaryIO) -> list[bytes]:
    """The next lines, after a report of how far the job has come."""
    if done := file.tell():
        size = os.fstat(file.fileno()).st_size
        await ctx.emit("progress", {"job": job, "done": done, "total": size})
        await trio.sleep(_SECONDS_PER_READ)
    return list(itertools.islice(file, _LINES_PER_READ))


def _sign_off(ctx: ToolContext[Workspace], job: str, is_done: bool, detail: str) -> None:
    outcome, style = ("done", "green") if is_done else ("cleaned up", "yellow")
    ctx.deps.display.settle(ctx.deps.label, job, outcome, detail, style=style)


async def count_lines(ctx: ToolContext[Workspace], file: str, word: str) -> str:
    """Count the lines of a log file that contain a word.

    Args:
        file: The name of the log file.
        word: The word to look for.
    """
    path, job = ctx.deps.find(file), f"search {file}"
    count, is_done = 0, False
    source = path.open("rb")
    try:
        while batch := await _read(ctx, job, source):
            count += sum(word.encode() in line for line in batch)
        is_done = True
        return f"{file} has {count} lines with {word}"
    finally:
        source.close()
        _sign_off(ctx, job, is_done, f"closed the file, {count} matches")


async def compress(ctx: ToolContext[Workspace], file: str) -> str:
    """Compress a log file with gzip.

    Args:
        file: The name of the log file.
    """
    path, job = ctx.deps.find(file), f"compress {file}"
    partial = path.with_name(f"{file}.part")
    try:
        partial.touch(exist_ok=False)
    except FileExistsError:
        raise ToolError(f"{file} is already being compressed.") from None
    is_done = False
    try:
        with path.open("rb") as source, gzip.open(partial, "wb") as target:
            while batch := await _read(ctx, job, source):
                target.write(b"".join(batch))
        is_done = True
        return f"Wrote {file}.gz"
    finally:
        written = partial.stat().st_size
        if is_done:
            partial.replace(path.with_name(f"{file}.gz"))
            _sign_off(ctx, job, is_done, f"wrote {file}.gz ({written:,} bytes)")
        else:
            partial.unlink()
            _sign_off(ctx, job, is_done, f"deleted {partial.name} ({written:,} bytes)")


def run(options: argparse.Namespace) -> int:
    model = choose_model(options)
    with tempfile.TemporaryDirectory(prefix="agentloop-demo-") as folder:
        write_logs(Path(folder))
        return trio.run(until_signal, lambda: _show_demo(model, Path(folder)))


async def _show_demo(model: Model | None, folder: Path) -> int:
    with open_display() as display:
        if model is not None:
            display.say(f"The model is {model.name}.")
            await _show_two_turns(model, folder, display)
            return 0
        display.say("The model is scripted, and served over HTTP on this machine.")
        display.say("Pass --model to use a real one.")
        # Its own client, so that neither proxy nor certificate variables apply.
        client = httpx.AsyncClient(trust_env=False, timeout=None)
        async with open_model_server(_scripted_reply, record=False) as server, client:
            model = OpenAIChat("scripted", base_url=server.base_url, client=client)
            await _show_two_turns(model, folder, display)
    return 0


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
