"""Running the examples as their users do."""

import os
import sys
from pathlib import Path

import pytest
import trio

EXAMPLES = Path(__file__).parents[2] / "examples"
# A script finds the modules beside it; an imported example needs this to do the same.
sys.path.append(str(EXAMPLES))


@pytest.fixture(autouse=True)
def _state_of_its_own(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def command():
    def command(name, server, *arguments):
        model = ["--model", "openai-chat:any", "--base-url", server.base_url]
        return [sys.executable, EXAMPLES / f"{name}.py", *arguments, *model]

    return command


@pytest.fixture
def run_example(command):
    async def run_example(*arguments, stdin=b"", **env):
        done = await trio.run_process(
            command(*arguments),
            stdin=stdin,
            env={**os.environ, **env},
            capture_stdout=True,
            capture_stderr=True,
            check=False,
        )
        out, err = done.stdout.decode(), done.stderr.decode()
        assert "Traceback" not in err
        assert "\x1b" not in out + err
        return done.returncode, out, err

    return run_example
