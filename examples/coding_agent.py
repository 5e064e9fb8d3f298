"""Change the code in a folder. Each shell command waits for your approval.

python examples/coding_agent.py FOLDER "Make the tests pass" --model anthropic:MODEL
"""

import os
import re
import secrets
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import _shared
import trio
from _shared import NEWLINE, TextFile, inside, list_files, load, note, printable, read_file, search

from agentloop import (
    Agent,
    Approve,
    Deny,
    Message,
    PendingCall,
    Retrying,
    TextDelta,
    ToolContext,
    ToolError,
    ToolFinished,
    ToolStarted,
    TurnResult,
    tool,
)
from agentloop.models import Model
from agentloop.toolkit import CommandResult, run_command

INSTRUCTIONS = """You are a careful programmer, working in one folder. Paths are relative to it.
Read before you change, and prefer edit_file to write_file. The user must approve each shell
command, so use the other tools where you can. End with a short account of what you changed."""

# Keys go by too many names to list, so this lists what a command may see.
INHERITED = ("PATH", "HOME", "USER", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR", "VIRTUAL_ENV")


def load_for_change(root: Path, target: Path) -> TextFile:
    # Git runs what is in its hooks and config, which would get around the approval.
    if any(part.casefold() == ".git" for part in target.relative_to(root.resolve()).parts):
        raise ToolError("Nothing in .git can be written. Run git through the shell.")
    if not target.exists():
        return TextFile("")
    file = load(target)
    if not file.whole:
        raise ToolError(f"{target.name} is too large to change here. Use the shell.")
    if not os.access(target, os.W_OK):
        raise ToolError(f"{target.name} is read-only. Ask the user before you change that.")
    return file


def with_endings(text: str, *, like: str) -> str:
    ending = NEWLINE.search(like)
    return NEWLINE.sub(ending[0], text) if ending else text


def save(target: Path, text: str, *, like: TextFile) -> None:
    """Replace the file in one step, so that a crash or a full disk leaves the old one whole."""
    try:
        data = like.bom + text.encode(like.encoding)
    except UnicodeEncodeError as error:
        raise ToolError(
            f"The file is in {like.encoding}, which has no {text[error.start]!a}. Use an escape."
        ) from None
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@tool(sequential=True)
def write_file(ctx: ToolContext[Path], path: str, content: str) -> str:
    """Create a text file, or replace all of one."""
    with inside(ctx.deps, path) as target:
        file = load_for_change(ctx.deps, target)
        save(target, with_endings(content, like=file.text), like=file)
    return f"Wrote {path}."


@tool(sequential=True)
def edit_file(ctx: ToolContext[Path], path: str, old: str, new: str) -> str:
    """Replace `old`, which must occur exactly once in the file, with `new`."""
    if not old:
        raise ToolError("`old` is empty. To create a file, use write_file.")
    # The model sees every line ending as "\n".
    pattern = r"(?:\r\n|\r(?!\n)|(?<!\r)\n)".join(map(re.escape, NEWLINE.split(old)))
    with inside(ctx.deps, path) as target:
        file = load_for_change(ctx.deps, target)
        match = re.search(pattern, file.text)
        if match is None:
            raise ToolError(f"`old` is not in {path}. Read the file and copy the text exactly.")
        if re.compile(pattern).search(file.text, match.start() + 1):
            raise ToolError(f"`old` is in {path} more than once. Include the lines around it.")
        before, after = file.text[: match.start()], file.text[match.end() :]
        save(target, before + with_endings(new, like=match[0] + after + before) + after, like=file)
    return f"Edited {path}."


@tool(sequential=True, needs_approval=True)
async def shell(ctx: ToolContext[Path], command: str) -> CommandResult:
    """Run a command with sh in the folder, for at most five minutes. It has no input."""
    env = {name: os.environ[name] for name in INHERITED if name in os.environ}
    return await run_command(["/bin/sh", "-c", command], cwd=ctx.deps, env=env, timeout=300)


def build_agent(model: Model | str) -> Agent[Path, str]:
    """The agent. Give each turn its folder as `deps=`."""
    return Agent(
        model,
        tools=[list_files, search, read_file, write_file, edit_file, shell],
        instructions=INSTRUCTIONS,
        deps_type=Path,
    )


async def show_turn(
    agent: Agent[Path, str],
    folder: Path,
    prompt: str | None,
    history: Sequence[Message],
    answers: Mapping[str, Approve | Deny] | None,
) -> TurnResult[str]:
    mid_line = False
    async with agent.open_turn(prompt, deps=folder, history=history, answers=answers) as turn:
        async for event in turn:
            if mid_line and not isinstance(event, TextDelta):
                print(flush=True)
            mid_line = isinstance(event, TextDelta)
            match event:
                case TextDelta(text=text):
                    print(printable(text, keep="\n\t"), end="", flush=True)
                case ToolStarted(name=name, arguments=arguments):
                    note(f"> {name} {arguments}"[:160])
                case ToolFinished(name=name, status="error", content=content):
                    note(f"! {name}: {getattr(content[0], 'text', '')}"[:300])
                case Retrying(error=error):
                    note(f"! Trying again: {error.message}")
    return turn.result


def ask_user(call: PendingCall) -> Approve | Deny:
    # A repr, so that a real newline and a typed backslash and "n" look different.
    note(f"The agent wants to run: {call.arguments['command']!r}")
    print("Allow it? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin is not None and sys.stdin.readline().strip().lower() in ("y", "yes"):
        return Approve()
    return Deny("The user did not allow this command.")


def main() -> int:
    parser = _shared.new_parser(__doc__)
    parser.add_argument("task")
    options = _shared.parse_options(parser)
    agent = build_agent(_shared.choose_model(options))
    result = trio.run(show_turn, agent, options.folder, options.task, (), None)
    # A paused turn is only its history, so nothing runs while the user thinks.
    while result.pending:
        answers = {call.id: ask_user(call) for call in result.pending}
        result = trio.run(show_turn, agent, options.folder, None, result.messages, answers)
    if result.finish_reason in ("length", "refusal"):
        note(f"The model ended early ({result.finish_reason}). Check its work, or ask for less.")
        return 1
    return 0


if __name__ == "__main__":
    _shared.run_main(main)
