"""A coding agent for one folder. It asks before it changes a file or runs a command.

python examples/coding_agent.py      # needs no key: plays a script on a temporary project
python examples/coding_agent.py FOLDER ["Make the tests pass"] --model anthropic:MODEL
agentloop acp examples/coding_agent.py:make_agent --model anthropic:MODEL      # for an editor
"""

import difflib
import fcntl
import hashlib
import math
import os
import re
import readline
import shlex
import signal
import sys
import tempfile
import termios
import uuid
from collections import deque
from pathlib import Path
from typing import Annotated, Any, Literal

import _shared
import msgspec
import trio
from _shared import NEWLINE, TextFile, inside, load, note, price, printable, save, with_endings
from trio.to_thread import run_sync

import agentloop
from agentloop import Agent, Approve, Deny, ToolContext, ToolError, Usage, tool
from agentloop.hooks import CompactHistory, ShortenResults
from agentloop.models import Model, Price, Request
from agentloop.store import open_store
from agentloop.testing import Call, ScriptedModel
from agentloop.toolkit import run_command

INSTRUCTIONS = """You are a careful programmer, working in one folder. Paths are relative to it.
Read before you change, prefer edit_file to write_file, and run the tests afterwards. Follow any
AGENTS.md in the folders that you change. The user must approve each command, so use the other
tools where you can, and ask for several reads at once. Plan longer work with set_todos. End with
a short account of what you changed, and of what you did not check."""
# Keys go by too many names to list, so this lists what a command may see.
INHERITED = ("PATH", "HOME", "USER", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR", "VIRTUAL_ENV")
Topic = Annotated[str, msgspec.Meta(pattern="^[a-z0-9_-]{1,60}$")]
SHOP = 'def total(xs):\n    """\n    >>> total([2, 3])\n    5\n    """\n    return sum(xs[1:])\n'
LEASE = 3  # Seconds after a crash until the store frees the conversation.


def plan(root: Path, target: Path, new: str, old: str | None = None) -> tuple[TextFile, str]:
    """The file as it is, and its text with `new` in place of `old`, or of everything."""
    file = _shared.load_for_change(root, target)
    if old is None:
        return file, with_endings(new, like=file.text)
    if not old or not target.exists():
        raise ToolError("`old` is empty, or the file is missing. To create one, use write_file.")
    # The model sees every line ending as "\n".
    pattern = r"(?:\r\n|\r(?!\n)|(?<!\r)\n)".join(map(re.escape, NEWLINE.split(old)))
    if not (match := re.search(pattern, file.text)):
        raise ToolError(f"`old` is not in {target.name}. Read the file and copy the text exactly.")
    if re.compile(pattern).search(file.text, match.start() + 1):
        raise ToolError(f"`old` is in {target.name} more than once. Include the lines around it.")
    before, after = file.text[: match.start()], file.text[match.end() :]
    return file, before + with_endings(new, like=match[0] + after + before) + after


def preview(root: Path, given: Any) -> list[str]:
    with inside(root, given["path"]) as target:
        file, text = plan(root, target, given.get("new", given.get("content")), given.get("old"))
    diff = difflib.unified_diff(NEWLINE.split(file.text), NEWLINE.split(text), lineterm="")
    verb = "Change" if target.exists() else "Create"
    return [*list(diff)[2:], f"{verb} {str(target.relative_to(root))!r}?"]  # Where a link leads.


@tool(sequential=True, needs_approval=True)
def write_file(ctx: ToolContext[Path], path: str, content: str) -> str:
    """Create a text file, or replace all of one."""
    with inside(ctx.deps, path) as target:
        file, text = plan(ctx.deps, target, content)
        save(target, text, like=file)
    return f"Wrote {path}."


@tool(sequential=True, needs_approval=True)
def edit_file(ctx: ToolContext[Path], path: str, old: str, new: str) -> str:
    """Replace `old`, which must occur exactly once in the file, with `new`."""
    with inside(ctx.deps, path) as target:
        file, text = plan(ctx.deps, target, new, old)
        save(target, text, like=file)
    return f"Edited {path}."


class Todo(msgspec.Struct):
    content: str
    status: Literal["pending", "in_progress", "completed"] = "pending"


async def set_todos(ctx: ToolContext[Path], todos: list[Todo]) -> str:
    """Replace your to-do list. The user sees it, and you keep it however long the work gets."""
    ctx.pin("todos")
    marks = {"pending": " ", "in_progress": ">", "completed": "x"}
    return "\n".join(f"[{marks[todo.status]}] {todo.content}" for todo in todos) or "Empty."


class Project:
    """A toolset of commands and notes. As a hook, it gives every tool the folder as its deps."""

    def __init__(self, folder: Path, notes: Path) -> None:
        self.folder, self.notes = folder, notes
        self.outputs: dict[str, deque[str]] = {}
        command = tool(sequential=True, needs_approval=True, runs_on="trio")
        self.tools = [
            tool(command(self.run_shell), background_after=10, timeout=1800),
            tool(command(self.run_server), background_after=math.inf),
            tool(self.read_output, runs_on="trio"),
            tool(self.remember, sequential=True),
        ]

    async def around_turn(self, ctx: object, deps: object, call_next: agentloop.NextTurn) -> Any:
        return await call_next(self.folder)

    async def run(self, call_id: str, command: str, ready: str, up: trio.Event) -> str:
        def keep(line: str) -> None:
            self.outputs[call_id].append(line)
            if ready in line:
                up.set()

        env = {name: os.environ[name] for name in INHERITED if name in os.environ}
        env["PYTHONUNBUFFERED"] = "1"
        self.outputs[call_id] = deque(maxlen=100)
        try:
            argv = ["sh", "-c", f"exec 2>&1; {command}"]  # One stream keeps errors in their place.
            done = await run_command(argv, cwd=self.folder, env=env, on_line=keep)
        finally:
            del self.outputs[call_id]
        text = done.stdout + done.stderr  # The shell's own syntax errors come before the `exec`.
        return (text and text.removesuffix("\n") + "\n") + f"[Exit status {done.returncode}]"

    async def run_shell(self, ctx: ToolContext[Path], command: str) -> str:
        """Run a command with sh, with no input. A slow one moves to the background, and you are
        told when it ends. For one that never ends, use run_server: `&` does not work."""
        return await self.run(ctx.call_id, command, "", trio.Event())

    async def run_server(self, ctx: ToolContext[Path], command: str, ready: str) -> str:
        """Start a server or watcher, and wait up to 20 s for it to print the text `ready`.
        It runs until you give your final answer."""
        up = trio.Event()

        async def announce() -> None:
            with trio.move_on_after(20):
                await up.wait()
            state = "Ready" if up.is_set() else f"It has not printed {ready!r} yet"
            ctx.started(f"{state}. {await self.read_output(ctx.call_id)}", daemon=True)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(announce)
            result = await self.run(ctx.call_id, command, ready, up)
            nursery.cancel_scope.cancel()
        return result

    async def read_output(self, call_id: str) -> str:
        """See the last 100 lines from a command or server that runs in the background."""
        if call_id not in self.outputs:
            return f"It is not running. These are: {list(self.outputs)}."
        return "Its output so far:\n" + "".join(self.outputs[call_id])

    def remember(self, topic: Topic, text: str) -> str:
        """Keep a short note for all later conversations here, such as a preference of the user's.
        It replaces the note on that topic, and empty text deletes it."""
        file = self.notes / f"{topic}.md"
        if not text:
            file.unlink(missing_ok=True)
        elif len(text) > 1000 or len({file, *self.notes.glob("*.md")}) > 50:
            raise ToolError("Keep to 50 notes of 1,000 characters. Shorten it, or delete one.")
        else:
            save(file, text, like=TextFile(""))
        return f"Noted: {' '.join(text.split())}" if text else "Deleted."  # The user sees it all.

    def brief(self, deps: object) -> str:
        parts = [INSTRUCTIONS]
        if (self.folder / "AGENTS.md").exists():
            try:
                with inside(self.folder, "AGENTS.md") as path:
                    file = load(path, max_bytes=2**16)
                parts += ["# AGENTS.md", *file.lines, "" if file.whole else "[Read the rest.]"]
            except ToolError as error:
                note(f"! AGENTS.md is left out: {error}")
        for path in sorted(self.notes.glob("*.md")):
            parts += [f"# Your note on {path.stem}", path.read_text("utf-8", "replace")]
        return "\n".join(parts)


def state_of(folder: Path) -> Path:
    """Where notes and conversations go: outside the project, so that none is ever committed."""
    home = Path(os.getenv("XDG_STATE_HOME") or Path.home() / ".local/state")
    return home / "coding_agent" / hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]


def make_agent(folder: Path, model: Model | str | None = None) -> Agent[None, str]:
    """The agent, with nothing of the terminal in it, so that an editor can have it too."""
    folder = folder.resolve()
    state_of(folder).mkdir(0o700, parents=True, exist_ok=True)
    model = model or ScriptedModel(lambda request: "I have no model. Add --model PROVIDER:NAME.")
    project = Project(folder, state_of(folder) / "notes")
    readers = _shared.list_files, _shared.search, _shared.read_file
    tools: list[Any] = [tool(each, read_only=True) for each in readers]
    tools += [edit_file, write_file, set_todos, project, ShortenResults(max_tokens=12_000)]
    found = (file.resolve().parent for file in sorted(folder.glob(".agents/skills/*/SKILL.md")))
    if skills := [skill for skill in found if _shared.may_be_read_whole(folder, skill)]:
        from agentloop.skills import Skills  # It needs the `skills` extra.

        tools.append(Skills(*skills))
    hooks, limits = [CompactHistory(model, max_tokens=100_000)], agentloop.Limits(max_steps=200)
    return Agent(model, tools=tools, instructions=project.brief, hooks=hooks, limits=limits)


class Terminal:
    """Runs the turns of a stored conversation, shows them, and asks the user."""

    turn: agentloop.Turn[str]

    def __init__(self, folder: Path, model: Model | str) -> None:
        self.folder, self.agent = folder.resolve(), make_agent(folder, model).replace(ask=self.ask)
        self.database = state_of(folder) / "conversations.db"
        self.conversation = uuid.uuid4().hex
        self.always: set[str | None] = set()
        self.spent = Usage()
        self.screen = trio.Condition()  # Held during a question, so that nothing scrolls it away.
        self.shown, self.mid_line = 0, False

    async def begin(self, new: bool) -> None:
        lock = os.open(self.database.parent, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            new = True
            note("Another terminal has this folder open, so this is a new conversation.")
        fcntl.flock(lock, fcntl.LOCK_SH)  # Every terminal holds this until it exits.
        async with open_store(self.database, lease=LEASE) as store:
            for latest in [] if new else await store.list_conversations(limit=1):
                self.conversation = latest.id
                note(f"Going on with {latest.title!r}. For a fresh start, pass --new.")
                if (last := await store.latest_turn(latest.id)) and last.outcome is None:
                    note('Its last turn did not end. To finish it, say "go on".')
                    await trio.sleep(LEASE if last.status == "running" else 0)

    async def take_turn(self, prompt: str) -> int:
        async with (
            open_store(self.database, lease=LEASE) as store,
            agentloop.open_scheduler(store=store) as scheduler,
            scheduler.open_turn(self.agent, prompt, conversation_id=self.conversation) as self.turn,
            trio.open_nursery() as nursery,
        ):
            self.shown = 0
            await nursery.start(self.stop_on_ctrl_c)
            async for event in self.turn:
                async with self.screen:
                    self.show(event)
                    self.shown = event.seq
                    self.screen.notify_all()
            nursery.cancel_scope.cancel()
        result = self.turn.result
        if cut := result.finish_reason in ("length", "refusal"):
            note(f"The model ended early ({result.finish_reason}). Check its work.")
        return 130 if result.status == "stopped" else int(cut)

    async def stop_on_ctrl_c(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGINT) as signals:
            task_status.started()
            async for _ in signals:
                self.turn.stop()

    def say(self, *lines: str) -> None:
        print(end="\n" * self.mid_line, flush=True)
        self.mid_line = False
        for line in lines:
            note(line.expandtabs(4))

    def show(self, event: agentloop.Event) -> None:
        match event:
            case agentloop.TextDelta(text=text):
                print(printable(text, keep="\n\t"), end="", flush=True)
                self.mid_line = True
            case agentloop.ToolStarted(name=name, arguments=arguments):
                self.say(f"> {name} {arguments}"[:160])
            case agentloop.ToolBackgrounded(name=name):
                self.say(f"  {name} goes on in the background.")
            case agentloop.ToolFinished(name=name, status="interrupted"):
                self.say(f"  {name} was stopped.")
            case agentloop.ToolFinished(name=name, status=status, content=content):
                lines = "".join(getattr(part, "text", "") for part in content).split("\n")
                if status != "ok":
                    self.say(f"! {name}: {' '.join(lines)}"[:300])
                elif name in ("set_todos", "remember", "run_shell", "run_server"):
                    self.say(*(f"  {line}"[:1010] for line in lines[-20:]))
            case agentloop.Compacted(messages=count):
                self.say(f"  A summary now stands for the first {count} messages.")
            case agentloop.Retrying(error=error):
                self.say(f"! Trying again: {error.message}")
            case agentloop.TurnFinished(status=status, usage=usage):
                self.spent += usage
                tokens = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
                self.say(f"[{status}: {tokens}, {price(usage)}. This run: {price(self.spent)}]")

    async def ask(self, ctx: ToolContext[Any], call: agentloop.PendingCall) -> Approve | Deny:
        given = call.arguments
        rule, scope = None, "file changes"
        if call.name not in ("edit_file", "write_file"):
            # The whole text and never a prefix, which `;`, `$(...)` or a flag could stretch.
            rule, scope = repr(given["command"]), "this exact command"
        if rule in self.always:
            return Approve()
        try:
            lines = [f"Run {rule}?"] if rule else await run_sync(preview, self.folder, given)
        except ToolError as error:  # It cannot work, so the user is not troubled.
            return Deny(str(error))
        async with self.screen:
            while self.shown < self.turn.statistics().events_sent:  # What led here comes first.
                await self.screen.wait()
            if sys.stdin.isatty():
                termios.tcflush(sys.stdin, termios.TCIFLUSH)  # What was typed ahead is no answer.
            self.say(*lines, f"[y]es, [a]lways allow {scope}, [N]o, or say what to do instead:")
            answer = (await self.read_answer()).strip()
        if answer.lower() in ("a", "always"):
            self.always.add(rule)
        elif answer.lower() not in ("y", "yes"):
            return Deny(f"The user did not allow this, and said: {answer or 'no'}")
        return Approve()

    async def read_answer(self) -> str:
        if not sys.stdin.isatty():
            return await run_sync(sys.stdin.readline, abandon_on_cancel=True)
        await trio.lowlevel.wait_readable(0)  # Unlike a thread, a stop can end this.
        return os.read(0, 4096).decode(errors="replace")

    def chat(self) -> int:
        note("Ctrl-C stops a turn, /new begins another conversation, and /exit or Ctrl-D leaves.")
        readline.parse_and_bind("set enable-bracketed-paste on")  # A paste is one prompt.
        while True:
            try:
                if (prompt := input("you> ").strip()) == "/new":
                    self.conversation = uuid.uuid4().hex
                elif prompt in ("/exit", "/quit"):
                    return 0
                elif prompt:
                    trio.run(self.take_turn, prompt)
            except EOFError:
                return 0
            except KeyboardInterrupt:
                print()
            except agentloop.AgentloopError as error:
                note(_shared.explain(error))


def demo(folder: Path) -> int:
    """The model is a script, and all that it does is real."""
    (folder / "shop.py").write_text(SHOP)
    python = f"{shlex.quote(sys.executable)} -B -m"
    test = Call("run_shell", {"command": f"{python} doctest shop.py"})
    serve = {"command": f"{python} http.server 0 --bind 127.0.0.1", "ready": "Serving"}
    steps: list[Any] = [
        [Call("set_todos", {"todos": [{"content": "Mend total", "status": "in_progress"}]}), test],
        ["I will look.", Call("search", {"text": "total"}), Call("read_file", {"path": "shop.py"})],
        ["It skips a price.", Call("edit_file", {"path": "shop.py", "old": "[1:]", "new": ""})],
        ["This server will end with the turn.", Call("run_server", serve)],
        [Call("remember", {"topic": "tests", "text": "Run them with doctest."}), test],
    ]

    def reply(request: Request) -> Any:
        last = request.messages[-1].text
        if not steps and last.endswith("[Exit status 0]"):
            return Call("set_todos", {"todos": [{"content": "Mend total", "status": "completed"}]})
        return steps.pop(0) if steps else f"The tests {'pass' if '[x]' in last else 'do not pass'}."

    terminal = Terminal(folder, ScriptedModel(reply, price=Price(input=3, output=15)))
    if not sys.stdin.isatty():  # Nobody is there to ask, and the script is our own.
        terminal.agent = terminal.agent.replace(ask=lambda ctx, call: Approve())
    note(f"A scripted model, at a made-up price, works in {folder}. For a real one, see --help.")
    return trio.run(terminal.take_turn, "Make the tests pass.")


def main() -> int:
    if len(sys.argv) == 1:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as state:
            os.environ["XDG_STATE_HOME"] = state
            return demo(Path(folder))
    parser = _shared.new_parser(__doc__)
    parser.add_argument("task", nargs="?", help="do this and leave, in place of a chat")
    parser.add_argument("--new", action="store_true", help="start another conversation")
    options = _shared.parse_options(parser)
    terminal = Terminal(options.folder, _shared.choose_model(options))
    trio.run(terminal.begin, options.new)
    return trio.run(terminal.take_turn, options.task) if options.task else terminal.chat()


if __name__ == "__main__":
    _shared.run_main(main)
