import io
import json
import os
import signal
import subprocess
import sys

import pytest
import trio

from agentloop import ModelError, TextPart, ToolFinished, load_event
from agentloop.cli import main
from agentloop.cli._narration import Narrator
from agentloop.testing import Call, Wait, open_model_server
from tests.cli import support

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and a pty")
COMMAND = [sys.executable, "-W", "error", "-m", "agentloop"]
HOSTILE = "a\x1b[2J\x9b\x7f\rb"
APP = """
import dataclasses
from pydantic import SecretStr
from agentloop import Agent, ImagePart, Usage, tool
from agentloop.testing import Call, Finish, ScriptedModel

def shout(text: str) -> str:
    print("printed")
    raise ValueError(text)

@tool(needs_approval=True)
def pay(euros: int) -> str:
    return f"paid {euros}"

def scan():
    return ImagePart(b"II*", "image/tiff")

@dataclasses.dataclass
class City:
    name: str

@dataclasses.dataclass
class Town:
    name: str

@dataclasses.dataclass
class Login:
    key: SecretStr

@tool(final=True)
def find() -> City | Town:
    return Town("Voss")

@tool(final=True)
def log_in() -> Login:
    return Login(SecretStr("hush"))

agent = Agent(ScriptedModel(lambda request: ascii(request.messages[-1].text)), tools=[shout, pay])
typed = Agent(ScriptedModel('{ "name": "Oslo" }'), output=City)
pausing = agent.replace(model=ScriptedModel(Call("pay", {"euros": 9})))
cut = Agent(ScriptedModel(["half", Finish("length")]))
guessed = Agent(ScriptedModel(["Hi", Usage(output_tokens=1, cost=2, is_estimate=True)]))
failing = Agent(ScriptedModel())
scanning = agent.replace(tools=[scan])
needy = agent.replace(deps_type=City)
either = Agent(ScriptedModel(Call("find")), tools=[find], output=City | Town)
secret = Agent(ScriptedModel(Call("log_in")), tools=[log_in], output=Login)
"""


@pytest.fixture(autouse=True)
def app(tmp_path, monkeypatch):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "broken.py").write_text("import not_installed_here")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("app", "broken"):
        sys.modules.pop(name, None)


def command(name, server, *rest):
    return [*COMMAND, name, "app:agent", "--model", "m", "--base-url", server.base_url, *rest]


async def finish(arguments, stdin):
    return await trio.run_process(
        arguments, stdin=stdin, capture_stdout=True, capture_stderr=True, check=False
    )


async def read_until(stream, wanted):
    seen = b""
    with trio.fail_after(60):
        while wanted not in seen:
            data = await stream.receive_some()
            assert data, seen
            seen += data
    return seen


@pytest.mark.parametrize(
    ("arguments", "code", "out", "err"),
    [
        (["app.py:typed", "go"], 0, '{"name":"Oslo"}\n', ""),
        (["app:either", "go"], 0, '{"type":"Town","name":"Voss"}\n', ""),
        (["app:secret", "go"], 1, "", "cannot be printed: SecretStr"),
        (["app:agent", "--instructions", "x", "--", "-go"], 0, "'-go'\n", ""),
        (["app:pausing", "go"], 3, "", 'pay {"euros":9}'),
        (["app:cut", "go"], 4, "half\n", "cut off"),
        (["app:failing", "go"], 1, "", "agentloop: "),
        (["app:needy", "go"], 2, "", "needs deps of type City"),
        (["app:agnet", "go"], 2, "", "Use app:agent or"),
        (["app:City", "go"], 2, "", "not an Agent"),
        (["absent:agent", "go"], 2, "", "no module 'absent'"),
        (["broken:agent", "go"], 2, "", 'broken.py", line 1'),
        (["app:agent", " "], 2, "", "prompt is empty"),
        (["hello there"], 2, "", "module:agent"),
    ],
)
def test_each_ending_has_its_code(capsys, arguments, code, out, err):
    """Only an answer reaches stdout, and stderr names any cause."""
    assert main(["run", *arguments]) == code
    printed = capsys.readouterr()
    assert printed.out == out
    assert err in printed.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_stdin_in_any_ordinary_encoding(capsys, monkeypatch, encoding):
    """It follows the prompt."""
    data = io.BytesIO("café\r\n€\r\n".encode(encoding))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(data, "utf-8"))
    assert main(["run", "app:agent", "Read:", "-"]) == 0
    assert capsys.readouterr().out == ascii("Read:\n\ncafé\n€") + "\n"


def test_version(capsys, monkeypatch):
    """It is the installed distribution's."""
    monkeypatch.setattr("importlib.metadata.version", {"trio-agentloop": "1.2"}.get)
    assert (main(["--version"]), capsys.readouterr().out) == (0, "agentloop 1.2\n")


def test_stdin_is_bounded(capsys, monkeypatch):
    """Reading stops at the cap."""
    data = io.BytesIO(b"x" * 17 * 2**20)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(data, "utf-8"))
    assert main(["run", "app:agent", "-"]) == 2
    assert "passed 16 MiB" in capsys.readouterr().err
    assert data.tell() == 16 * 2**20 + 1


async def test_run_prints_the_answer_alone():
    """Remarks, prints and tracebacks go to stderr, and no control character gets out."""
    script = ["Let me see.", Call("shout", {"text": HOSTILE})], f"\t{HOSTILE}\r\nend"
    async with open_model_server(*script) as server:
        done = await finish(command("run", server, "--instructions", "Be brief."), b"go\n")
    assert (done.returncode, done.stdout) == (0, b"\ta\\x1b[2J\\x9b\\x7f\\rb\nend\n")
    assert server.requests[0].instructions == "Be brief."
    for wanted in (b"Let me see.", b"printed", b"ValueError: a\\x1b", b"shout failed"):
        assert wanted in done.stderr
    assert done.stderr.decode().replace("\n", "").isprintable()


async def test_json_lines_are_live_and_end_after_a_signal():
    """Escaped, they still hold the exact text."""
    async with open_model_server([HOSTILE, Wait(600)]) as server:
        arguments = command("run", server, "--json", "go")
        process = await trio.lowlevel.open_process(arguments, stdout=subprocess.PIPE)
        async with process.stdout:
            try:
                seen = await read_until(process.stdout, b"[2J")
            finally:
                process.send_signal(signal.SIGTERM)
            seen += b"".join([data async for data in process.stdout])
        assert await process.wait() == 143
    lines = seen.decode().splitlines()
    assert all(line.isprintable() and json.loads(line) for line in lines)
    assert (load_event(lines[2]).text, load_event(lines[-1]).status) == (HOSTILE, "stopped")


async def test_piped_chat_survives_a_failure_and_denies_at_the_end():
    """A model that keeps asking is not denied for ever, and a mistyped command is not sent."""
    pay = Call("pay", {"euros": 9})
    async with open_model_server(ModelError("No.", kind="auth"), "Hi.", pay, pay) as server:
        done = await finish(command("chat", server), "é\r\n/nope\r\n/retry\r\npay".encode("utf-16"))
    assert (done.returncode, done.stdout) == (1, b"Hi.\n")
    texts = [message.text for message in server.requests[-1].messages]
    assert texts[:3] == ["é", "Hi.", "pay"]
    assert "denied" in texts[-1]
    assert b"no command /nope" in done.stderr
    assert b"paused again" in done.stderr


@pytest.mark.parametrize(
    ("name", "shown"),
    [("either", '{"type":"Town","name":"Voss"}\n'), ("secret", '{"key":"**********"}\n')],
)
def test_chat_shows_a_final_tools_answer(name, shown):
    """It says which member of a union it is, and hides a secret."""
    assert support.command("chat", f"app:{name}", stdin=b"go")[:2] == (0, shown)


async def test_an_image_that_is_left_out_is_told_once():
    """On standard error, and the answer is not repeated there."""
    refusal = ModelError("This model does not support image input.", kind="bad_request", status=400)
    async with open_model_server(Call("scan"), refusal, "Blind.") as server:
        flags = ["--model", "m", "--base-url", server.base_url]
        done = await finish([*COMMAND, "run", "app:scanning", *flags, "go"], b"")
    assert done.stdout == b"Blind.\n"
    assert (done.stderr.count(b"  image/tiff left out"), b"Blind" in done.stderr) == (1, False)
    assert done.stderr.count(b"left out") == 1, done.stderr


def test_an_estimated_cost_says_so(capsys):
    """It must not pass for the provider's own count."""
    assert main(["run", "app:guessed", "Go"]) == 0
    assert "Cost: $2.00 (estimated)" in capsys.readouterr().err


def test_a_call_that_was_set_aside_is_not_shown_as_failed(capsys):
    """Only a steer gives this event, and no command can type one."""
    content = (TextPart("Not run."),)
    Narrator(None).show(ToolFinished(call_id="c", name="pay", status="not_run", content=content))
    assert capsys.readouterr().err == "  pay: Not run.\n"
