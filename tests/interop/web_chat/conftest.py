"""The example service, run as its users run it, and its page in headless Chromium."""

import shutil
import signal
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests.interop.web_chat.support import Service, screenshot


@pytest.fixture
def release(tmp_path):
    """In a test that asks for this, tools and the word "hold" wait until it is called."""
    return (tmp_path / "may_end").touch


@pytest.fixture
def service(tmp_path, request):
    service = Service(tmp_path)
    if "release" in request.fixturenames:
        service.program = Path(__file__).with_name("held_service.py")
    try:
        service.start()
        yield service
    finally:
        if service.process:
            service.end(signal.SIGKILL)


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    if not (program := next(found, None)):
        pytest.fail("These tests need chromium on PATH. On Debian: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def page(browser, service, request):
    """The open page. An uncaught error in it, or a breach of its policy, fails the test."""
    faults = []
    with browser.new_context(viewport={"width": 1100, "height": 680}, has_touch=True) as context:
        page = context.new_page()
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.goto(service.url)
        yield page
        screenshot(page, request.node.name)
    assert not faults
