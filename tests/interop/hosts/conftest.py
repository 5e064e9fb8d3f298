"""Each host is a real process, started in this folder so that it finds `service`."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

PATIENCE = 60


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts Python with these arguments. Its output is in `process.log`."""
    monkeypatch.chdir(Path(__file__).parent)
    monkeypatch.setenv("HOST_FOLDER", str(tmp_path))
    with contextlib.ExitStack() as stack:

        def end(process):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any workers that it has forked
            print(process.log.read_text())

        def start(*arguments, **options):
            log = tmp_path / "log"
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **options,
            )
            process.log = log
            stack.callback(end, stack.enter_context(process))
            return process

        yield start


@pytest.fixture
def serve(start):
    """Starts a web server on a socket whose descriptor replaces `{fd}`. Gives it and a client."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, url = listener.fileno(), f"http://127.0.0.1:{listener.getsockname()[1]}"

        def serve(*arguments):
            process = start(*(each.format(fd=fd) for each in arguments), pass_fds=[fd])
            listener.close()
            return process, client

        with httpx.Client(base_url=url, timeout=PATIENCE) as client:
            yield serve


@pytest.fixture
def eventually():
    """Waits for what another process does."""

    def eventually(check):
        deadline = time.monotonic() + PATIENCE
        while not (value := check()):
            assert time.monotonic() < deadline, "It never happened."
            time.sleep(0.05)
        return value

    return eventually
