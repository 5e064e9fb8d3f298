"""Follows the tutorial as a reader does: saves its files, runs its commands, and chats."""

import doctest
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import httpx

TUTORIAL = (Path(__file__).parent.parent / "docs" / "tutorial.md").read_text(encoding="utf-8")
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
TYPED = re.compile(r"(?<=\[y/n\] ).*\n")  # what the reader types, which only a terminal echoes
URL = re.compile(r"http://127\.0\.0\.1:\d+")


def start(command, folder):
    """Runs with this Python, on a free port, and without the pytest plugins that a reader lacks."""
    program, *arguments = shlex.split(command.removeprefix("$ "))
    module = [] if program == "python" else ["-m", program]
    return subprocess.Popen(
        [sys.executable, *module, *arguments],
        cwd=folder,
        env={**os.environ, "UVICORN_PORT": "0", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def check_output(shown, printed):
    """`...` on the page stands for any text."""
    printed = re.sub(r" +$", "", printed, flags=re.MULTILINE)
    assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


def apply_diff(path, diff):
    old, new = ("".join(re.findall(rf"^\{sign}(.*\n)", diff, re.MULTILINE)) for sign in "-+")
    source = path.read_text(encoding="utf-8")
    assert source.count(old) == 1
    path.write_text(source.replace(old, new), encoding="utf-8")


def run_turn(client, button, **fields):
    """Makes the requests of the page's `runTurn`. Gives the text, and how the last turn ended."""
    text = ""
    body = {"threadId": "t", "runId": str(uuid.uuid4()), **fields}
    with client.stream("POST", "/agent/", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data:"):
                event = json.loads(line.removeprefix("data:"))
                if event["type"] == "TEXT_MESSAGE_CONTENT":
                    text += event["delta"]
                if event.get("value") == "on hold" and button == "Press Stop":
                    client.post("/agent/threads/t/stop", json={}).raise_for_status()
    if button == "Press OK":
        [interrupt] = event["outcome"]["interrupts"]
        assert interrupt["metadata"] == {"name": "refund", "arguments": {"order": 7}}
        yes = {"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}
        return run_turn(client, "", messages=[], resume=[yes])
    return text.strip(), event["outcome"]["type"]


def chat(url, folder):
    """Tries each row of the page's table."""
    _, _, *rows = re.findall(r"^\|(.*)\|(.*)\|(.*)\|$", TUTORIAL, re.MULTILINE)
    endings = []
    with httpx.Client(base_url=url, timeout=60) as client:
        assert client.get("/").text == (folder / "index.html").read_text(encoding="utf-8")
        for row in rows:
            prompt, button, shown = map(str.strip, row)
            message = {"id": str(uuid.uuid4()), "role": "user", "content": prompt}
            text, ending = run_turn(client, button, messages=[message])
            assert text == shown
            endings.append(ending)
    assert endings == ["success", "cancelled", "success"]


def test_each_step_does_what_the_page_shows(tmp_path):
    """Every block but the first, which installs, is a file, a change to one, or a command."""
    _, *steps, (_, serving) = BLOCK.findall(TUTORIAL)
    for language, block in steps:
        first_line, rest = block.split("\n", 1)
        if language == "console":
            with start(first_line, tmp_path) as process:
                printed, _ = process.communicate("".join(TYPED.findall(rest)))
            check_output(TYPED.sub("", rest), printed)
        elif language == "diff":
            apply_diff(tmp_path / first_line.split()[1], rest)
        else:
            (tmp_path / first_line.split()[1]).write_text(block, encoding="utf-8")

    command, shown = serving.split("\n", 1)
    with start(command, tmp_path) as server:
        try:
            printed = ""
            for line in server.stdout:
                printed += line
                if URL.search(line):
                    break
            check_output(URL.sub("URL", shown), URL.sub("URL", printed))
            chat(URL.search(printed)[0], tmp_path)
            server.send_signal(signal.SIGINT)
            printed, _ = server.communicate()
        finally:
            server.kill()
    assert "[hung up]" in printed
    assert "Traceback" not in printed
