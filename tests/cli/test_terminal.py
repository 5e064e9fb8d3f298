"""`agentloop chat` on a pseudo-terminal, whose screen an emulator draws."""

import contextlib
import json
import os
import signal
import stat
import sys

import pyte
import pytest
import trio

from agentloop.testing import Call, Wait, open_model_server

termios = pytest.importorskip("termios")

UP, LEFT, HOME, BACKSPACE = "\x1b[A", "\x1b[D", "\x1b[H", "\x7f"
CTRL_C, CTRL_D, CTRL_R, CTRL_U, CTRL_Z = "\x03", "\x04", "\x12", "\x15", "\x1a"
QUESTION = "Run it? [y/N, or say why not]"
PAY = Call("pay", {"euros": 9})
# As under a shell, the terminal controls the process, so that its Ctrl-C is a signal.
LOGIN = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"
APP = """
import math, os, sys, trio
from agentloop import Agent, ToolContext, tool
from agentloop.testing import ScriptedModel

@tool(needs_approval=True)
def pay(euros: int) -> str:
    return f"paid {euros}"

async def work():
    try:
        print("working", flush=True)
        await (trio.Path("pipe").read_text() if os.path.exists("pipe") else trio.sleep(600))
    finally:
        print("cleaned up", flush=True)

SERVER = '''
import os, socket
listener = socket.create_server(("127.0.0.1", 0))
with open("address", "w") as file:
    file.write(f"{os.getpid()} {listener.getsockname()[1]}")
print("up", flush=True)
while client := listener.accept()[0]:
    print(*["GET " + "x" * 50] * int(client.recv(9)), sep=chr(10), flush=True)
    client.close()
'''

@tool(background_after=math.inf, runs_on="trio")
async def serve(ctx: ToolContext):
    from agentloop.toolkit import run_command  # only one test needs it, and it is slow to import
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: run_command([sys.executable, "-c", SERVER], ctx=ctx))
        while not (os.path.exists("address") and os.path.getsize("address")):
            await trio.sleep(0.01)
        ctx.started("Up.", daemon=True)

agent = Agent(ScriptedModel(), tools=[pay, work, serve])
"""


class Terminal:
    def __init__(self, stream, process):
        self.process = process
        self._stream, self._screen = stream, pyte.Screen(80, 60)
        self._emulator = pyte.ByteStream(self._screen)

    @property
    def rows(self):
        """Down to the cursor's, without the empty ones."""
        # `display` would measure every cell of the screen, which takes most of a test's time.
        lines = [self._screen.buffer[y] for y in range(self._screen.cursor.y + 1)]
        rows = ["".join(line[x].data for x in range(max(line, default=-1) + 1)) for line in lines]
        return [row.rstrip() for row in rows if row.strip()]

    async def type(self, keys, *last_rows):
        """Then wait until the screen ends with these rows."""
        await self._stream.send_all(keys.encode(errors="surrogateescape"))
        if last_rows:
            await self.wait_until(lambda: tuple(self.rows[-len(last_rows) :]) == last_rows)

    async def wait_until(self, condition):
        with trio.move_on_after(60):
            while not condition():
                self._emulator.feed(await self._stream.receive_some())
        assert condition(), self.rows

    async def start_work(self):
        await self.type("work\r")
        await self.wait_until(lambda: {"working", "  work {}"} == set(self.rows[-2:]))
        await self.wait_until(lambda: self._screen.cursor.x == 0)  # or an echo joins that row

    async def exit_code(self):
        async def drain():  # macOS keeps a process until its output has been read
            with contextlib.suppress(trio.BrokenResourceError):
                async for data in self._stream:
                    self._emulator.feed(data)

        with trio.fail_after(60):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(drain)
                await self.process.wait()
                nursery.cancel_scope.cancel()
        return self.process.returncode


@pytest.fixture(autouse=True)
def app(tmp_path, monkeypatch):
    (tmp_path / "app.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PYTHONUTF8", "1")


@contextlib.asynccontextmanager
async def open_chat(server, *flags, shell=(), first_row=">"):
    """However the chat ends, it must leave the terminal's settings as it found them."""
    command = [sys.executable, "-c", LOGIN, *shell, sys.executable, "-W", "error"]
    command += ["-m", "agentloop", "chat", "app:agent", *flags]
    command += ["--model", "m", "--base-url", server.base_url]
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (60, 80))
    settings = termios.tcgetattr(ours)
    async with trio.lowlevel.FdStream(ours) as stream:
        process = await trio.lowlevel.open_process(
            command, stdin=theirs, stdout=theirs, stderr=theirs
        )
        try:
            terminal = Terminal(stream, process)
            await terminal.type("", first_row)
            yield terminal
            assert termios.tcgetattr(ours) == settings
        finally:
            process.kill()
            os.close(theirs)
            await process.wait()


def prompts(server):
    return [request.messages[-1].text for request in server.requests]


async def test_lines_are_edited_and_recalled():
    """By arrows and by search. A paste is one prompt, and no length is cut off."""
    long = "x" * 5000
    async with open_model_server(*"ABCDEF") as server, open_chat(server) as chat:
        await chat.type(f"wrld!{BACKSPACE}{LEFT * 3}o{HOME}héllo ", "> héllo world")
        await chat.type("\r", "A", ">")
        await chat.type(f"no{CTRL_U}a\tb\r", "B", ">")
        await chat.type(UP * 2, "> héllo world")
        await chat.type(" again\r", "C", ">")
        await chat.type(f"{CTRL_R}b\r\r", "D", ">")
        await chat.type("\x1b[200~one\rtwo\x1b[201~\r", "E", ">")
        await chat.type(f"{long}\r", "F", ">")
        await chat.type(CTRL_D)
        assert await chat.exit_code() == 0
    assert prompts(server) == ["héllo world", "a\tb", "héllo world again", "a\tb", "one\ntwo", long]
    assert set(os.listdir()) <= {"app.py", "__pycache__"}


@pytest.mark.parametrize("term", ["xterm", "dumb"])
async def test_ctrl_c_stops_only_the_turn_and_an_early_yes_approves_nothing(monkeypatch, term):
    """With the editor and without it."""
    monkeypatch.setenv("TERM", term)
    script = ["Once", Wait(600)], Call("work"), ["Hmm", PAY], ["Again", PAY], "Done."
    async with open_model_server(*script) as server, open_chat(server) as chat:
        await chat.type(f"dropped{CTRL_C}", "Press Ctrl-D to leave.", ">")
        chat.process.send_signal(signal.SIGINT)
        await chat.type("", "Press Ctrl-D to leave.", ">", "Press Ctrl-D to leave.", ">")
        await chat.type("story\r", "Once")
        await chat.type(CTRL_C, "Stopped.", ">")
        await chat.start_work()
        await chat.type(CTRL_C, "Stopped.", ">")
        assert "cleaned up" in "".join(chat.rows)
        await chat.type("pay\ry\r", 'pay needs approval: {"euros":9}', QUESTION)
        await chat.type("too much\r", "Again", 'pay needs approval: {"euros":9}', QUESTION)
        await chat.type("y\r", "Done.", ">")
        await chat.type(CTRL_D)
        assert await chat.exit_code() == 0
    story, work, pay, denial, result = prompts(server)
    assert (story, work, pay, result) == ("story", "work", "pay", "paid 9")
    assert denial.endswith("too much")


@pytest.mark.parametrize("term", ["xterm", "dumb"])
async def test_the_rest_of_a_paste_approves_nothing_however_late(monkeypatch, term):
    """Not at a later question either. Only a number from the screen shows that it has ended."""
    monkeypatch.setenv("TERM", term)

    async def reply(request):
        if len(server.requests) == 1:
            await chat.type("y\r" * 200)
        return ["Again", PAY] if len(server.requests) < 4 else "Done."

    def is_doubted(times):
        return lambda: sum("rest of a paste" in row for row in chat.rows) == times

    async with open_model_server(reply) as server, open_chat(server) as chat:
        await chat.type("pay\r", QUESTION)
        for times in (1, 2):
            await chat.type("y\r")
            await chat.wait_until(is_doubted(times))
        await chat.type("too much\r", QUESTION)
        await chat.type("y\r")
        await chat.wait_until(lambda: is_doubted(3)() and chat.rows[-1].endswith(":"))
        await chat.type(f"{chat.rows[-1][-5:-1]}\r", QUESTION)
        await chat.type("y\r", "Done.", ">")
        await chat.type(CTRL_D)
        assert await chat.exit_code() == 0
    assert prompts(server)[1].endswith("too much")
    assert prompts(server)[2:] == ["paid 9", "paid 9"]


@pytest.mark.parametrize(("term", "loop"), [("xterm", "asyncio"), ("dumb", "trio")])
async def test_a_server_serves_on_behind_a_question(monkeypatch, term, loop):
    """Its log, though longer than any buffer, waits for the answer. Ctrl-C at the next ends it."""
    monkeypatch.setenv("TERM", term)
    asked = 'pay needs approval: {"euros":9}', QUESTION

    async def visit(lines):
        with trio.fail_after(60):
            async with await trio.open_tcp_stream("127.0.0.1", port) as client:
                await client.send_all(b"%d" % lines)
                assert await client.receive_some() == b""

    async with (
        open_model_server(Call("serve"), PAY, ["Again", PAY]) as server,
        open_chat(server, "--runs-on", loop) as chat,
    ):
        await chat.type("go\r", *asked)
        pid, port = map(int, (await trio.Path("address").read_text()).split())
        await visit(2)
        await chat.type("y", asked[0], f"{QUESTION} y")
        await chat.type("\r", *asked)
        assert any(row.startswith('  serve (background) stdout: "GET') for row in chat.rows)
        await visit(3000)
        await chat.type("n", asked[0], f"{QUESTION} n")
        await chat.type(CTRL_C, "  serve (background) was cut off.", "Stopped.", ">")
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
        await chat.type(CTRL_D)
        assert await chat.exit_code() == 0
    assert prompts(server)[2:] == ["paid 9"]


async def test_a_history_file_is_private_and_holds_no_answer(tmp_path):
    """A later chat recalls from it. A signal in mid-line ends the chat as it ends `run`."""
    async with open_model_server(PAY, "Done.") as server:
        async with open_chat(server, "--history-file", "typed") as chat:
            await chat.type("pay\r", QUESTION)
            await chat.type(f"{UP}yes\r", "Done.", ">")
            await chat.type(UP, "> pay")
            chat.process.terminate()
            assert await chat.exit_code() == 143
        async with open_chat(server, "--history-file", "typed") as chat:
            await chat.type(UP, "> pay")
            await chat.type(f"{CTRL_U}{CTRL_D}")
            assert await chat.exit_code() == 0
    assert prompts(server) == ["pay", "paid 9"]
    assert stat.S_IMODE((tmp_path / "typed").stat().st_mode) == 0o600


async def test_ctrl_z_gives_the_terminal_back_and_keeps_the_line():
    """The shell's `read` ends at Enter only if the terminal is in its usual mode again."""
    shell = "sh", "-mc", '"$@"; for _ in 1 2; do echo shell; read _; fg >/dev/null; done', "sh"
    async with open_model_server("A") as server, open_chat(server, shell=shell) as chat:
        await chat.type(f"hllo{LEFT * 3}{CTRL_Z}", "shell")
        await chat.type("\r", "> hllo")
        await chat.type(f"e{CTRL_R}{CTRL_Z}", "shell")
        await chat.type("\r", "> hello")
        await chat.type("!\r", "A", ">")
        await chat.type(CTRL_D)
        assert await chat.exit_code() == 0
    assert prompts(server) == ["he!llo"]


async def test_the_chat_outlives_a_bad_paste_and_the_loss_of_its_history_file(tmp_path):
    """Each gets a note. A file that is made again is private too."""
    (folder := tmp_path / "kept").mkdir()
    flags = "--history-file", "kept/typed"
    async with open_model_server("A", "B") as server, open_chat(server, *flags) as chat:
        await chat.type("\x1b[200~a\0b\x1b[201~\r", "Press Ctrl-D to leave.", ">")
        folder.rename("moved")
        await chat.type("one\r", "A", ">")
        folder.mkdir()
        await chat.type("caf\udce9 au lait\r", "B", ">")
        await chat.type(CTRL_D)
        assert await chat.exit_code() == 0
    shown = "".join(chat.rows)
    assert ("was dropped" in shown, "not saved" in shown, "Traceback" in shown) == (1, 1, 0)
    assert (folder / "typed").read_text("utf-8").endswith("+café au lait\n")
    assert stat.S_IMODE((folder / "typed").stat().st_mode) == 0o600


async def test_a_history_file_that_might_never_end_is_refused():
    """Reading a pipe would hang the editor, beyond the reach of Ctrl-C."""
    os.mkfifo("pipe")
    remedy = "Give --history-file another path, or leave it out."
    flags = "--history-file", "pipe"
    async with open_model_server() as server, open_chat(server, *flags, first_row=remedy) as chat:
        assert await chat.exit_code() == 2


async def test_what_is_typed_during_a_turn_comes_next():
    """Even Ctrl-D, and a line in another encoding than the locale's."""
    os.mkfifo("pipe")
    async with open_model_server("A", Call("work"), "B", "C") as server, open_chat(server) as chat:
        await chat.type("caf\udce9 au lait\r", "A", ">")
        await chat.start_work()
        await chat.type(f"next\r{CTRL_D}", "next")
        await trio.Path("pipe").write_text("go on")
        assert await chat.exit_code() == 0
    assert (prompts(server)[0], prompts(server)[-1]) == ("café au lait", "next")


SHOP = """
from mcp.server import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("shop")
server.tool("look", annotations=ToolAnnotations(read_only_hint=True))(lambda: "seen")
server.tool("tidy")(lambda: "tidied")
server.tool("wipe")(lambda: "wiped")
server.run()
"""


async def test_an_mcp_tool_that_may_write_is_asked_about(tmp_path):
    """Unless it is read-only, or the file allows it."""
    shop = {"command": sys.executable, "args": ["-c", SHOP], "autoApprove": ["tidy"]}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"shop": shop}}))
    async with (
        open_model_server(Call("look"), Call("tidy"), Call("wipe"), "Done.") as server,
        open_chat(server, "--mcp-config", "mcp.json") as chat,
    ):
        await chat.type("go\r", "wipe needs approval: {}", QUESTION)
        await chat.type("n\r", "Done.", ">")
        await chat.type(CTRL_D)
        assert await chat.exit_code() == 0
    assert prompts(server)[1:3] == ["seen", "tidied"]
    assert "wiped" not in prompts(server)
