"""Every Python block in the README and the manual runs, each by itself."""

import queue
import re
import runpy
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import trio

from agentloop.testing import open_model_server

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^( *)```py(?:thon)?\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)

# The prefix of each vendor's variables, and the path that its base URL ends with.
VENDORS = {"OPENAI": "/v1", "ANTHROPIC": "", "GEMINI": ""}


def find_blocks(page):
    text = page.read_text(encoding="utf-8")
    for match in BLOCK.finditer(text):
        line = text.count("\n", 0, match.start(2))
        # Padded, so that a traceback gives the page's line numbers.
        source = "\n" * line + textwrap.dedent(match[2])
        yield pytest.param(source, id=f"{page.relative_to(ROOT).as_posix()}:{line}")


@pytest.fixture(scope="module")
def model_server_url():
    """A scripted server in a thread of its own, since the blocks call `trio.run` themselves."""
    started, scope = queue.Queue(1), trio.CancelScope()

    async def serve():
        with scope:
            async with open_model_server(lambda request: "A scripted reply.") as server:
                started.put((server.base_url, trio.lowlevel.current_trio_token()))
                await trio.sleep_forever()

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(trio.run, serve)
        serving.add_done_callback(lambda _: started.put(None))
        base_url, token = started.get() or serving.result()
        yield base_url.removesuffix("/v1")
        token.run_sync_soon(scope.cancel)
        serving.result()


@pytest.mark.parametrize("source", [block for page in PAGES for block in find_blocks(page)])
def test_block_runs(source, model_server_url, tmp_path, monkeypatch):
    """A block runs as a script in an empty folder; hosted models are played on loopback."""
    for vendor, path in VENDORS.items():
        monkeypatch.setenv(f"{vendor}_BASE_URL", model_server_url + path)
        monkeypatch.setenv(f"{vendor}_API_KEY", "test-key")
    script = tmp_path / "block.py"
    script.write_text(source, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script.name])
    runpy.run_path(str(script), run_name="__main__")


def test_ci_runs_the_readme_test_command():
    """The last line of `.ci/run` is a command that the README gives."""
    command = (ROOT / ".ci" / "run").read_text(encoding="utf-8").splitlines()[-1]
    assert "nox" in command
    assert command in PAGES[0].read_text(encoding="utf-8").splitlines()
