import contextlib
import itertools
import os
import signal
import subprocess
import sys

import pytest
import trio

from agentloop import ModelError
from agentloop.cli import main
from agentloop.testing import Call, open_model_server

DEMO = [sys.executable, "-W", "error", "-m", "agentloop", "demo"]
# Each job gets past a quarter, and then waits until standard input ends.
HELD_DEMO = """
import sys, trio
from agentloop.cli import _demo, main

async def held(ctx, job, file, read=_demo._read):
    if file.tell() > 110_000:
        await trio.to_thread.run_sync(sys.stdin.buffer.raw.read, abandon_on_cancel=True)
    return await read(ctx, job, file)

_demo._read, _demo._SECONDS_PER_READ = held, 0
sys.exit(main(["demo"]))
"""
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and a pty")


@pytest.fixture
def env(tmp_path):
    return {**os.environ, "TMPDIR": str(tmp_path), "TERM": "xterm", "PYTHONIOENCODING": "utf-8"}


def test_piped_demo_stops_one_turn_and_finishes_the_other(env, tmp_path):
    """In plain lines, whatever the proxy and colour variables say, leaving no file behind."""
    env |= {"http_proxy": "unusable://", "ALL_PROXY": "unusable://", "no_proxy": ""}
    done = subprocess.run(DEMO, env=env | {"FORCE_COLOR": "1"}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "The model is scripted" in done.stdout
    assert "\x1b" not in done.stdout
    before_stop, after_stop = done.stdout.split("B: calling turn.stop()")
    reaping, rest = after_stop.split("B: turn stopped; tool calls: " + "interrupted, " * 2)
    assert (before_stop.count("cleaned up"), reaping.count("cleaned up: deleted")) == (0, 3)
    assert "api.log has 93 lines with ERROR" in rest
    assert "A: turn completed; tool calls: ok, ok, ok" in rest
    assert "Partial files left on disk: 0" in rest
    assert list(tmp_path.iterdir()) == []


@posix_only
@pytest.mark.parametrize(("how", "code"), [("interrupt", 130), ("close", 141)])
def test_leaving_early_prints_no_traceback(env, tmp_path, how, code):
    """Ctrl-C and a closed pipe both end it quietly and remove its files."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*DEMO[:3], "-c", HELD_DEMO], env=env, **pipes) as demo:
        assert len(list(itertools.islice((line for line in demo.stdout if b"%" in line), 6))) == 6
        if how == "interrupt":
            demo.send_signal(signal.SIGINT)
            assert demo.stdout.read().count(b"cleaned up") == 6
        else:
            demo.stdout.close()
            demo.stdin.close()
        assert (demo.stderr.read(), demo.wait()) == (b"", code)
    assert list(tmp_path.iterdir()) == []


@posix_only
async def test_a_terminal_gets_bars_and_a_models_text_stays_text(env):
    """With --model and --base-url; escapes and markup are shown, not obeyed."""
    screen, terminal = os.openpty()

    def reply(request):
        if len(request.messages) == 1 and request.tools[0].name == "compress":
            return [Call("compress", {"file": name}) for name in ("api.log", "../elsewhere")]
        return "[red]hi[/nope] \x1b]0;title\x07 \x9b2J"

    output = b""
    async with open_model_server(reply) as server, trio.lowlevel.FdStream(screen) as stream:
        flags = ["--model", "a:b", "--base-url", server.base_url]
        demo = await trio.lowlevel.open_process(DEMO + flags, env=env, stdout=terminal)
        os.close(terminal)
        with contextlib.suppress(trio.BrokenResourceError):  # how a pty ends
            async for data in stream:
                output += data
        assert await demo.wait() == 0
    text = output.decode()
    assert r"[red]hi[/nope] \x1b]0;title\x07 \x9b2J" in text
    assert "━" in text
    assert "There is no such file" in text
    assert "scripted" not in text


async def test_a_models_error_is_printed_once_with_its_remedy(env):
    """Both turns fail; the advice names the flag."""
    async with open_model_server(lambda _: ModelError("Bad\x1b[2J key.", kind="auth")) as server:
        flags = ["--model", "m", "--base-url", server.base_url, "--api-key-env", "DEMO_KEY"]
        options = {"capture_stdout": True, "capture_stderr": True, "check": False}
        done = await trio.run_process(DEMO + flags, env=env | {"DEMO_KEY": "k-123"}, **options)
    message, advice = done.stderr.decode().splitlines()
    assert done.returncode == 1
    assert "Bad" in message
    assert "\x1b" not in message
    assert "--api-key-env" in advice


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--api-key-env", "DEMO_KEY"], "Add --model"),
        (["--model", "nobody:m"], "nobody"),
        (["--model", "m", "--base-url", "not a url"], "--base-url"),
        (["--model", "m", "--api-key-env", "UNSET_DEMO_KEY"], "UNSET_DEMO_KEY is not set"),
        (["--model", "m", "--api-key-env", "sk-secret"], "its name, not the key"),
    ],
)
def test_bad_flags_say_what_to_do(capsys, flags, advice):
    """Before anything runs, and without echoing a key given by mistake."""
    assert main(["demo", *flags]) == 2
    out, err = capsys.readouterr()
    assert (out, advice in err, "sk-secret" in err) == ("", True, False)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_reported(env):
    """As a cause and a remedy."""
    with open("/dev/full", "wb") as full:
        done = subprocess.run(DEMO, env=env, stdout=full, stderr=subprocess.PIPE, text=True)
    message, advice = done.stderr.splitlines()
    assert (done.returncode, "No space left" in message, "have room" in advice) == (1, True, True)
