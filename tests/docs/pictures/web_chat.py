"""examples/web_chat in Chromium, with a refund that waits for approval."""

import io
import shutil
import signal
import sys
import tempfile

from PIL import Image, ImageOps
from playwright.sync_api import expect, sync_playwright

from tests.interop.web_chat.support import STOCK, STOCK_TEXT, Service, button, expect_idle, say


def photograph(url, chromium):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(
            viewport={"width": 1080, "height": 830}, device_scale_factor=1.25, locale="en-GB"
        )
        page.goto(url)
        say(page, STOCK)
        expect(page.locator("#log .text")).to_have_text(STOCK_TEXT)
        say(page, "Refund order 1042")
        expect(button(page, "Approve")).to_be_visible()
        expect_idle(page)
        return page.screenshot()


def draw():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        sys.exit("This picture needs chromium on PATH. On Debian: apt-get install chromium")
    with tempfile.TemporaryDirectory() as folder:
        service = Service(folder)
        try:
            service.start()
            screenshot = Image.open(io.BytesIO(photograph(service.url, chromium))).convert("RGB")
        finally:
            service.end(signal.SIGTERM)
    framed = ImageOps.expand(screenshot, border=1, fill="#d0d7de")  # or it melts into a white page
    file = io.BytesIO()
    framed.save(file, "PNG", optimize=True)
    return file.getvalue()
