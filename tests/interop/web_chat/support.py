"""The service's process, and what a user does on its page."""

import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
from playwright.sync_api import expect

SERVICE = Path(__file__).parents[3] / "examples" / "web_chat" / "service.py"
STOCK = "Check stock and shipping"
STOCK_TEXT = [STOCK, "I will check both at once.", "All done. The results are above."]
STOCK_RESULTS = ["Desk lamp: 37 in stock", "Lisbon: 6.90 EUR, in two days"]
PHONE = {"width": 360, "height": 700}

expect.set_options(timeout=30_000)


class Service:
    def __init__(self, folder):
        self.folder = folder
        self.program = SERVICE
        self.port = 0
        self.process = None

    def start(self, *flags):
        command = [sys.executable, self.program, "--port", str(self.port), *flags]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, text=True)
        assert self.process.stdout.readline().startswith("Model: ")
        self.url = self.process.stdout.readline().split()[-1]
        self.port = httpx.URL(self.url).port

    def end(self, number):
        self.process.send_signal(number)
        self.process.communicate(timeout=30)
        process, self.process = self.process, None
        return process.returncode


def screenshot(page, name):
    if folder := os.environ.get("AGENTLOOP_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def expect_idle(page):
    expect(page.locator("#log")).to_have_attribute("aria-busy", "false")


def say(page, text):
    expect_idle(page)
    page.get_by_role("textbox").fill(text)
    page.keyboard.press("Enter")


def expect_progress(page):
    expect(page.locator(".state")).to_have_text(["2 of 12", "2 of 18"])


def expect_ended(page, texts, states):
    expect(page.locator("#log .text")).to_have_text(texts)
    expect_idle(page)
    expect(page.locator("#log .text")).to_have_text(texts)
    expect(page.locator(".state")).to_have_text(states)


def expect_same_after_reload(page):
    expect_idle(page)
    before = page.locator("#log").inner_text()
    page.reload()
    expect_idle(page)
    assert page.locator("#log").inner_text() == before


def echo(text):
    """A message, and the scripted model's answer to it."""
    return [text, re.compile(rf"^You said: {re.escape(text)}\s.*”\.$")]


def ask_for_refund(page):
    say(page, "refund")
    expect(button(page, "Approve")).to_be_visible()


def second_tab(page):
    other = page.context.new_page()
    other.goto(page.url)
    return other


def freeze(page, *routes):
    """Until `unroute_all`, the page is told what these routes of its thread say now."""
    for name in routes:
        url = page.url.split("?")[0] + f"threads/{thread_id(page)}/{name}"
        answer = page.request.get(url).json()
        page.route(url, lambda route, _, answer=answer: route.fulfill(json=answer))


def thread_id(page):
    return httpx.URL(page.url).params["chat"]
