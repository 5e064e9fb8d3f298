"""The manual's Python blocks run, each by itself, and its indexes are complete."""

import re
import runpy
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from agentloop import Agent
from tests.wire.harness import FORMATS, SSE

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^( *)```py(?:thon)?\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
SLOWER_SESSIONS = ["interop", "cluster", "coverage oldest"]

# The prefix of each vendor's variables, and the path that its base URL ends with.
VENDORS = {"OPENAI": "/v1", "ANTHROPIC": "", "GEMINI": "", "GOOGLE_GEMINI": ""}
ENDPOINTS = {
    "/chat/completions": "chat",
    "/responses": "responses",
    "/messages": "anthropic",
    ":streamGenerateContent": "gemini",
}


def find_blocks(page):
    if page.name == "tutorial.md":  # its blocks import each other; test_tutorial.py runs them
        return
    text = page.read_text(encoding="utf-8")
    for match in BLOCK.finditer(text):
        line = text.count("\n", 0, match.start(2))
        # Padded, so that a traceback gives the page's line numbers.
        source = "\n" * line + textwrap.dedent(match[2])
        yield pytest.param(source, id=f"{page.relative_to(ROOT).as_posix()}:{line}")


class PlainAnswer(BaseHTTPRequestHandler):
    """Gives one line of text, in the format that the path asks for."""

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        for ending, format in ENDPOINTS.items():
            if self.path.partition("?")[0].endswith(ending):
                self.send_response(200)
                self.send_header("content-type", SSE)
                self.send_header("content-length", str(len(FORMATS[format].last_reply)))
                self.send_header("connection", "close")
                self.end_headers()
                self.wfile.write(FORMATS[format].last_reply)
                return
        self.send_error(404)


@pytest.fixture(scope="module")
def model_server_url():
    """A server in a thread of its own, since the blocks call `trio.run` themselves."""
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), PlainAnswer) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        serving = pool.submit(server.serve_forever)
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        serving.result()


@pytest.fixture
def hosted_models(model_server_url, monkeypatch):
    for vendor, path in VENDORS.items():
        monkeypatch.setenv(f"{vendor}_BASE_URL", model_server_url + path)
        monkeypatch.setenv(f"{vendor}_API_KEY", "test-key")


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic", "gemini"])
async def test_blocks_may_name_a_hosted_model(provider, hosted_models):
    """The stand-in server answers in each wire format."""
    result = await Agent(f"{provider}:any").run("Hello")
    assert (result.status, result.text) == ("completed", "Done.")


@pytest.mark.parametrize("source", [block for page in PAGES for block in find_blocks(page)])
def test_block_runs(source, hosted_models, tmp_path, monkeypatch):
    """A block runs as a script in an empty folder; hosted models are played on loopback."""
    script = tmp_path / "block.py"
    script.write_text(source, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script.name])
    runpy.run_path(str(script), run_name="__main__")


def test_ci_runs_the_readme_test_command():
    """`.ci/run` runs a command that the README gives, and then the slower sessions."""
    script = (ROOT / ".ci" / "run").read_text(encoding="utf-8")
    first, *others = re.findall(r"^ *(.*bin/nox.*)$", script, re.MULTILINE)
    assert first in PAGES[0].read_text(encoding="utf-8").splitlines()
    assert [line.partition(" -s ")[2] for line in others] == SLOWER_SESSIONS


def test_hosted_ci_runs_the_same_commands():
    """It adds only the later Pythons."""
    workflow = (ROOT / ".github" / "workflows" / "ci.yml").read_text(encoding="utf-8")
    sessions = re.findall(r"command: nox(?: -s ([^,}]+))?", workflow)
    assert [each for each in sessions if "pythons" not in each] == ["", *SLOWER_SESSIONS]


@pytest.mark.parametrize("name", ["CHANGELOG.md", "CONTRIBUTING.md"])
def test_links_from_outside_the_site_lead_somewhere(name):
    """MkDocs checks the other pages."""
    links = re.findall(r"\]\(([\w/.-]+)(?:#([^)]+))?\)", (ROOT / name).read_text(encoding="utf-8"))
    assert links
    for path, anchor in links:
        headings = re.findall(r"^#+ (.+)", (ROOT / path).read_text(encoding="utf-8"), re.M)
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, path


def test_the_readme_lists_every_page():
    """Its tables are the manual's contents, and the site's navigation."""
    readme, *pages = PAGES
    listed = re.findall(r"^\| \[.+?\]\((docs/.+?)\)", readme.read_text(encoding="utf-8"), re.M)
    assert sorted(listed) == sorted(page.relative_to(ROOT).as_posix() for page in pages)
