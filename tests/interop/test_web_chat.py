"""The example service, run as its users run it, and its page in headless Chromium."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

SERVICE = Path(__file__).parents[2] / "examples" / "web_chat" / "service.py"
STOCK = "Check stock and shipping"
STOCK_TEXT = [STOCK, "I will check both at once.", "All done. The results are above."]
STOCK_RESULTS = ["Desk lamp: 37 in stock", "Lisbon: 6.90 EUR, in two days"]

expect.set_options(timeout=30_000)


class Service:
    def __init__(self, folder):
        self.folder = folder
        self.port = 0
        self.process = None

    def start(self, *flags):
        command = [sys.executable, SERVICE, "--port", str(self.port), *flags]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, text=True)
        assert self.process.stdout.readline().startswith("Model: ")
        self.url = self.process.stdout.readline().split()[-1]
        self.port = httpx.URL(self.url).port

    def end(self, number):
        self.process.send_signal(number)
        self.process.communicate(timeout=30)
        process, self.process = self.process, None
        return process.returncode


@pytest.fixture
def service(tmp_path):
    service = Service(tmp_path)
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
    with browser.new_context(viewport={"width": 900, "height": 680}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.goto(service.url)
        yield page
        screenshot(page, request.node.name)
    assert not faults


def screenshot(page, name):
    if folder := os.environ.get("AGENTLOOP_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def say(page, text):
    expect(button(page, "Send")).to_be_enabled()
    page.get_by_role("textbox").fill(text)
    page.keyboard.press("Enter")


def expect_progress(page):
    expect(page.locator(".state")).to_have_text([re.compile(r"[2-9] of|1\d of")] * 2)


def expect_ended(page, texts, states):
    expect(page.locator("#log > p")).to_have_text(texts)
    expect(button(page, "Send")).to_be_enabled()
    expect(page.locator("#log > p")).to_have_text(texts)
    expect(page.locator(".state")).to_have_text(states)


def expect_same_after_reload(page):
    before = page.locator("#log").inner_text()
    page.reload()
    expect(button(page, "Send")).to_be_enabled()
    assert page.locator("#log").inner_text() == before


def test_each_tool_has_a_progress_bar(page):
    """Two tools report progress side by side, and the page says that its model is scripted."""
    expect(page.locator("#model")).to_contain_text("scripted")
    button(page, STOCK).click()
    expect_progress(page)
    bars = page.get_by_role("progressbar").evaluate_all("all => all.map(bar => bar.position)")
    screenshot(page, "progress")
    assert [0 < bar < 1 for bar in bars] == [True, True]
    expect_ended(page, STOCK_TEXT, ["Done", "Done"])
    expect(page.locator(".result")).to_have_text(STOCK_RESULTS)
    expect_same_after_reload(page)


def test_reload_rejoins_the_tools(page):
    """A reload in a second turn shows the first one once, and the running tools' progress."""
    say(page, "Hello")
    expect(page.locator(".assistant")).to_contain_text("“failure”.")
    earlier = page.locator("#log > p").all_text_contents()
    say(page, STOCK)
    expect_progress(page)
    page.reload()
    expect_progress(page)
    expect_ended(page, earlier + STOCK_TEXT, ["Done", "Done"])


def test_reload_rejoins_the_text(page):
    """Text shows while it streams, and a reload in mid-sentence loses and repeats no word."""
    words = " ".join(map(str, range(80)))
    say(page, words)
    expect(page.locator(".assistant")).to_contain_text("0 1 2")
    assert "79" not in page.locator(".assistant").inner_text()
    page.reload()
    expect_ended(page, [words, re.compile(rf"^You said: {words}\sI follow[^0]*”\.$")], [])


def test_stop(page):
    """Stop ends both tools, also from a reloaded page, and the conversation goes on."""
    say(page, STOCK)
    expect(page.get_by_role("progressbar")).to_have_count(2)
    page.reload()
    expect(page.get_by_role("progressbar")).to_have_count(2)
    button(page, "Stop").click()
    expect_ended(page, [*STOCK_TEXT[:2], "Stopped."], ["Stopped", "Stopped"])
    expect_same_after_reload(page)
    say(page, "Hello")
    expect(page.locator(".assistant").last).to_contain_text("You said: Hello")


def test_approval_survives_a_restart(page, service):
    """An open approval outlives the page and the service, and can be given by keyboard."""
    say(page, "Refund order 1042")
    expect(button(page, "Approve")).to_be_enabled()
    assert service.end(signal.SIGTERM) == 0
    service.start()
    page.reload()
    expect(button(page, "Approve")).to_be_enabled()
    expect(page.locator(".arguments")).to_have_text(re.compile(r'"order": ?1042.*49\.9'))
    screenshot(page, "approval")
    page.keyboard.press("Tab")
    expect(button(page, "Approve")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".state")).to_contain_text("of 8")
    page.reload()
    expect_ended(page, ["Refund order 1042", "That needs your approval.", STOCK_TEXT[2]], ["Done"])
    expect(page.locator(".result")).to_have_text("Refunded 49.90 EUR for order 1042")
    expect_same_after_reload(page)


def test_deny(page):
    """A denied call does not run."""
    say(page, "refund")
    expect(button(page, "Deny")).to_be_visible()
    assert page.locator(".tool").count() == 1
    button(page, "Deny").click()
    texts = ["refund", "That needs your approval.", re.compile("nothing has changed")]
    expect_ended(page, texts, ["Denied"])
    expect(page.locator("#log")).not_to_contain_text("Refunded")
    expect_same_after_reload(page)


def test_stale_approval(page):
    """An approval that another tab has denied runs nothing, and the page catches up."""
    say(page, "refund")
    expect(button(page, "Approve")).to_be_visible()
    other = page.context.new_page()
    other.goto(page.url)
    button(other, "Deny").click()
    expect(other.locator("#log")).to_contain_text("nothing has changed.")
    button(page, "Approve").click()
    expect(page.get_by_role("alert")).not_to_be_empty()
    expect(page.locator(".state")).to_have_text("Denied")


def test_markup_stays_text_on_a_narrow_screen(page):
    """Markup in a prompt and a reply makes no element, and a long word no sideways scroll."""
    page.set_viewport_size({"width": 340, "height": 640})
    markup = "<img src=x onerror=alert(1)><script>alert(2)</script><b>&amp;</b>" + "w" * 90
    say(page, markup)
    expect(page.locator(".assistant")).to_contain_text("“failure”.")
    expect(button(page, "Send")).to_be_enabled()
    expect(page.locator(".assistant")).to_contain_text(markup)
    assert page.locator("#log > p *").count() == 0
    expect_same_after_reload(page)
    for name in ("html", "main"):
        assert page.locator(name).evaluate("box => box.scrollWidth <= box.clientWidth")


def test_failure_is_shown(page):
    """A failed turn says so, also after a reload."""
    say(page, "failure")
    expect(page.locator(".failure")).to_contain_text("model")
    expect(button(page, "Send")).to_be_enabled()
    expect_same_after_reload(page)


def test_sigterm_drains(page, service):
    """SIGTERM lets the turn finish, and a message that then cannot be sent is given back."""
    say(page, STOCK)
    expect_progress(page)
    assert service.end(signal.SIGTERM) == 0
    expect_ended(page, STOCK_TEXT, ["Done", "Done"])
    say(page, "Still there?")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.get_by_role("textbox")).to_have_value("Still there?")
    service.start()
    expect_ended(page, STOCK_TEXT, ["Done", "Done"])


def test_crash(page, service):
    """After a crash the page reconnects by itself, and the turn goes on."""
    say(page, STOCK)
    expect_progress(page)
    service.end(signal.SIGKILL)
    expect(page.get_by_role("status")).to_contain_text("Reconnecting")
    service.start()
    expect_ended(page, STOCK_TEXT, ["Done", "Done"])


def test_other_sites_are_refused(service):
    """A foreign Host or Origin gets 403, and the page comes with its policy."""
    assert httpx.get(service.url, headers={"Host": "other.test"}).status_code == 403
    assert httpx.post(service.url, headers={"Origin": "http://other.test"}).status_code == 403
    assert "script-src 'self';" in httpx.get(service.url).headers["content-security-policy"]


def test_bad_flags_are_explained(service):
    """A port in use and an unknown provider each end with one plain error."""
    for flag, value, hint in [("--port", service.port, "--port"), ("--model", "no:x", "anthropic")]:
        command = [sys.executable, SERVICE, "--port", "0", flag, str(value)]
        done = subprocess.run(
            command, cwd=service.folder, capture_output=True, text=True, timeout=30
        )
        assert done.returncode == 1
        assert done.stderr.startswith("Error: ")
        assert hint in done.stderr
