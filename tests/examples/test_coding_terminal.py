"""The coding agent in a real terminal: approvals, stops and restarts."""

import contextlib
import os
import pty
import select
import signal
import subprocess
import sys

import pytest
import trio

from agentloop import ModelError
from agentloop.testing import Call, open_model_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs setsid")
QUESTION, PROMPT = "what to do instead:", "you> "
SERVER = Call("run_server", {"command": "exec 3> alive; sleep 600 & echo up; wait", "ready": "up"})
HANG = Call("run_shell", {"command": "echo once >> runs; echo > began; sleep 600"})


class Screen:
    def __init__(self, stream, process):
        self.stream, self.process, self.seen, self.position = stream, process, b"", 0

    async def expect(self, text):
        while (found := self.seen.find(text.encode(), self.position)) < 0:
            self.seen += await self.stream.receive_some()
        self.position = found + len(text)

    async def answer(self, text, keys):
        await self.expect(text)
        await self.stream.send_all(keys.encode())


@pytest.fixture
def open_screen(command, tmp_path):
    @contextlib.asynccontextmanager
    async def open_screen(server, *flags):
        ours, theirs = pty.openpty()
        argv = ["setsid", "--ctty", *command("coding_agent", server, tmp_path, *flags)]
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        env = {**os.environ, "TERM": "dumb"}
        process = await trio.lowlevel.open_process(argv, env=env, **streams)
        os.close(theirs)
        async with trio.lowlevel.FdStream(ours) as stream:
            screen = Screen(stream, process)
            try:
                with trio.fail_after(120):
                    yield screen
            finally:
                process.kill()
                print(screen.seen.decode(errors="replace"))
                await process.wait()
        assert b"Traceback" not in screen.seen

    return open_screen


async def start_both(screen, folder):
    """Start SERVER and HANG, and give what becomes readable when the server's child has ended."""
    os.mkfifo(folder / "began")
    os.mkfifo(folder / "alive")
    ended = os.open(folder / "alive", os.O_RDONLY | os.O_NONBLOCK)
    await screen.answer(PROMPT, "Serve it\n")
    await screen.answer(QUESTION, "y\n")
    await screen.answer(QUESTION, "y\n")
    await trio.run_process(["cat", folder / "began"], stdout=subprocess.DEVNULL)
    assert not select.select([ended], [], [], 0)[0]
    return open(ended, "rb")  # noqa: ASYNC230


async def test_always_covers_one_command_exactly(open_screen, tmp_path):
    """Whatever is added to it is asked about. Always for files covers no command."""
    allowed = "echo x >> log"
    tails = ["; touch bad", " && touch bad", "\ntouch bad", " $(touch bad)", " > bad"]
    writes = [Call("write_file", {"path": name, "content": "\x1b[2Jhi"}) for name in "ab"]
    runs = [Call("run_shell", {"command": allowed + tail}) for tail in ["", "", *tails]]
    async with (
        open_model_server(*writes, *runs, "Done\x1b]0;title\x07") as server,
        open_screen(server) as screen,
    ):
        await screen.answer(PROMPT, "Go\nn\n")  # typed ahead, so it answers nothing
        await screen.expect(r"+\x1b[2Jhi")
        await screen.answer(QUESTION, "a\n")
        await screen.answer(QUESTION, "a\n")
        for tail in tails:
            await screen.expect(f"Run {allowed + tail!r}?")
            await screen.answer(QUESTION, "use make\n")
        await screen.expect(r"Done\x1b]0;title\x07")
        await screen.expect("cost unknown")
        await screen.answer(PROMPT, "\x04")
        assert await screen.process.wait() == 0
    assert sorted(os.listdir(tmp_path)) == ["a", "b", "log"]
    assert (tmp_path / "log").read_text() == "x\nx\n"
    assert "use make" in server.requests[-1].messages[-1].text
    assert b"\x1b[2J" not in screen.seen


async def test_a_question_shows_what_would_change(open_screen, tmp_path):
    """With the lines that would be lost, and in the real file. A second terminal keeps apart."""
    (tmp_path / "real").write_text("kept\nlost\n")
    (tmp_path / "link").symlink_to("real")
    hopeless = Call("edit_file", {"path": "real", "old": "absent", "new": ""})
    write = Call("write_file", {"path": "link", "content": "kept\n"})
    async with (
        open_model_server([hopeless, write], "Left.", "Apart.") as server,
        open_screen(server) as screen,
    ):
        await screen.answer(PROMPT, "Go\n")
        await screen.expect(" kept\r\n-lost\r\n \r\nChange 'real'?")
        await screen.answer(QUESTION, "\n")
        await screen.expect("Left.")
        await screen.expect(PROMPT)
        async with open_screen(server, "Hi") as second:
            await second.expect("Apart.")
        await screen.stream.send_all(b"/exit\n")
        assert await screen.process.wait() == 0
    assert "`old` is not in real" in server.requests[1].messages[-2].text
    assert len(server.requests[2].messages) == 1
    assert (tmp_path / "real").read_text() == "kept\nlost\n"


async def test_a_stop_leaves_no_process(open_screen, tmp_path):
    """The chat goes on after it, after a stop at a question, and after an error."""
    script = SERVER, HANG, HANG, ModelError("No.", kind="bad_request"), "Hello.", "Afresh."
    async with open_model_server(*script) as server, open_screen(server) as screen:
        with await start_both(screen, tmp_path) as ended:
            await screen.stream.send_all(b"\x03")
            await screen.expect("[stopped:")
            await trio.lowlevel.wait_readable(ended)
        await screen.answer(PROMPT, "Again\n")
        await screen.answer(QUESTION, "\x03")
        await screen.answer(PROMPT, "Fail\n")
        await screen.expect("Error:")
        await screen.answer(PROMPT, "Hi\n")
        await screen.answer(PROMPT, "/new\n")
        await screen.answer(PROMPT, "Hi\n")
        await screen.expect("Afresh.")
    assert (tmp_path / "runs").read_text() == "once\n"
    assert server.requests[-2].messages[0].text == "Serve it"
    assert len(server.requests[-1].messages) == 1


async def test_a_conversation_outlives_kill_9(open_screen, tmp_path):
    """Its processes do not, and the command that was cut off is not run again."""
    async with open_model_server(SERVER, HANG, "Back.") as server:
        async with open_screen(server) as screen:
            with await start_both(screen, tmp_path) as ended:
                screen.process.send_signal(signal.SIGKILL)
                await trio.lowlevel.wait_readable(ended)
        async with open_screen(server) as screen:
            await screen.expect("did not end")
            await screen.answer(PROMPT, "go on\n")
            await screen.expect("Back.")
    texts = [message.text for message in server.requests[-1].messages]
    assert (texts[0], texts[-1].endswith("go on")) == ("Serve it", True)
    assert any("may have had effects" in text for text in texts)
    assert (tmp_path / "runs").read_text() == "once\n"
