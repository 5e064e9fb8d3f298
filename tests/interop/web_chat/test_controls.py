"""The message box, edits, the list of conversations, and a phone's screen."""

import httpx
import pytest
from playwright.sync_api import expect

from tests.interop.web_chat.support import (
    PHONE,
    ask_for_refund,
    button,
    echo,
    expect_ended,
    expect_idle,
    expect_same_after_reload,
    say,
    screenshot,
    second_tab,
)


def test_markup_stays_text_on_a_narrow_screen(page):
    """Markup in a prompt and a reply makes no element, and a long word no sideways scroll."""
    page.set_viewport_size({"width": 340, "height": 640})
    markup = "<img src=x onerror=alert(1)><script>alert(2)</script><b>&amp;</b>" + "w" * 90
    say(page, markup)
    expect(page.locator(".assistant")).to_contain_text("“failure”.")
    expect(button(page, "Send")).to_be_enabled()
    expect(page.locator(".assistant")).to_contain_text(markup)
    expect(page.locator("nav .title")).to_have_text(markup[:100])
    assert page.locator("#log .text *, nav .title *").count() == 0
    expect_same_after_reload(page)
    for name in ("html", "main"):
        assert page.locator(name).evaluate("box => box.scrollWidth <= box.clientWidth")


@pytest.mark.parametrize("pause", [0, 300])
def test_double_click_on_send(page, pause):
    """One message is sent and answered, even if the second click is too slow to count as double."""
    expect_idle(page)
    page.get_by_role("textbox").fill("Hello")
    box = button(page, "Send").bounding_box()
    place = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    if pause:
        page.mouse.click(*place)
        page.wait_for_timeout(pause)
        page.mouse.click(*place)
    else:
        page.mouse.dblclick(*place)
    expect_ended(page, echo("Hello"), [])


def test_edit(page):
    """An edit replaces its message and all after it, outlives a reload, and spares the draft."""
    for text in ("One", "Two", "Three"):
        say(page, text)
    expect_ended(page, echo("One") + echo("Two") + echo("Three"), [])
    box = page.get_by_role("textbox")
    box.fill("A draft")
    button(page, "Edit").first.click()
    expect(box).to_have_value("One")
    button(page, "Cancel").click()
    expect(box).to_have_value("A draft")
    button(page, "Edit").nth(1).click()
    page.reload()
    expect(box).to_have_value("Two")
    expect_idle(page)
    screenshot(page, "editing")
    say(page, "Deux")
    expect_ended(page, echo("One") + echo("Deux"), [])
    expect(box).to_have_value("A draft")
    expect_same_after_reload(page)


def test_regenerate(page):
    """Regenerate replaces the answer, so a denied refund is asked about afresh, and only once."""
    ask_for_refund(page)
    button(page, "Deny").click()
    button(page, "Regenerate").click()
    expect_ended(page, ["refund", "That needs your approval."], ["Needs your approval"])
    expect_same_after_reload(page)


def test_draft_and_focus_survive(page):
    """An approval that arrives, and then a reload, leave the text, the caret and the focus."""
    box = page.get_by_role("textbox")
    say(page, "refund")
    expect(box).to_be_empty()
    page.keyboard.type("ad")
    page.keyboard.press("ArrowLeft")
    expect(button(page, "Approve")).to_be_visible()
    page.keyboard.type("b")
    page.reload()
    expect(button(page, "Approve")).to_be_visible()
    page.keyboard.type("c")
    expect(box).to_have_value("abcd")


def test_focus_survives_another_tabs_turn(page):
    """A button in the conversation keeps the focus while the page catches up around it."""
    say(page, "One")
    expect_ended(page, echo("One"), [])
    button(page, "Edit").focus()
    say(second_tab(page), "Two")
    expect_ended(page, echo("One") + echo("Two"), [])
    expect(button(page, "Edit").first).to_be_focused()


def test_conversations(page):
    """An old chat is listed, opens with its own draft, and can be deleted."""
    say(page, "One")
    expect_ended(page, echo("One"), [])
    page.get_by_role("textbox").fill("A draft")
    page.get_by_role("link", name="New chat").click()
    expect(page.get_by_role("textbox")).to_be_empty()
    say(page, "Two")
    expect(page.locator("nav .title")).to_have_text(["Two", "One"])
    page.get_by_role("link", name="One").click()
    expect_ended(page, echo("One"), [])
    expect(page.get_by_role("textbox")).to_have_value("A draft")
    page.on("dialog", lambda dialog: dialog.accept())
    button(page, "Delete One").click()
    expect(page.locator("nav .title")).to_have_text(["Two"])
    expect(page.locator("#welcome")).to_be_visible()


def test_older_conversations(page, service):
    """A list longer than a page can be read to its end."""
    with httpx.Client() as client:
        for number in range(101):
            message = {"id": "m", "role": "user", "content": f"failure {number}"}
            run = {"threadId": f"t/{number}", "runId": "r", "messages": [message]}
            with client.stream("POST", service.url, json=run) as response:
                response.raise_for_status()
    page.reload()
    rows = page.locator("nav li")
    expect(rows.first).to_be_visible()
    while (count := rows.count()) < 101:
        button(page, "Show older").click()
        expect(rows).not_to_have_count(count)
    expect(button(page, "Show older")).to_be_hidden()
    rows.last.get_by_role("link").click()
    expect(page.locator(".user")).to_have_text("failure 0")


def test_a_phone(page):
    """Every control is at least 44 px each way, and the conversations open in a drawer."""

    def expect_large_controls():
        controls = page.locator("button:visible, a:visible, textarea")
        boxes = controls.evaluate_all("all => all.map(each => each.getBoundingClientRect())")
        assert min(min(box["width"], box["height"]) for box in boxes) >= 44

    page.set_viewport_size(PHONE)
    expect(page.locator("#welcome")).to_be_visible()
    expect_large_controls()
    ask_for_refund(page)
    expect_large_controls()
    screenshot(page, "phone_approval")
    button(page, "Approve").click()
    expect(page.locator(".state")).to_contain_text("of 8")
    expect_large_controls()
    screenshot(page, "phone_running")
    button(page, "Chats").click()
    expect(page.get_by_role("link", name="refund")).to_be_visible()
    expect_large_controls()
