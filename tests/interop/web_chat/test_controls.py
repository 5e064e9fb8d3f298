"""The message box, edits, the list of conversations, and a phone's screen."""

import httpx
import pytest
from playwright.sync_api import expect

from tests.interop.web_chat.support import (
    PHONE,
    STOCK,
    STOCK_TEXT,
    ask_for_refund,
    button,
    echo,
    expect_ended,
    expect_idle,
    expect_progress,
    expect_same_after_reload,
    freeze,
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


@pytest.mark.parametrize("is_slow", [False, True])
def test_double_click_on_send(page, is_slow):
    """One message is sent and answered, even if the second click is too slow to count as double."""
    expect_idle(page)
    page.get_by_role("textbox").fill("Hello")
    box = button(page, "Send").bounding_box()
    place = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    if is_slow:
        page.mouse.click(*place)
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


@pytest.mark.parametrize("action", ["Regenerate", "Edit"])
def test_a_stopped_answer_is_replaced(page, release, action):
    """The same message again starts afresh, and does not go on from the stopped calls."""
    say(page, STOCK)
    expect_progress(page)
    button(page, "Stop").click()
    expect_ended(page, [*STOCK_TEXT[:2], "Stopped."], ["Stopped"] * 2)
    release()
    button(page, action).click()
    if action == "Edit":
        page.keyboard.press("Enter")
    expect_ended(page, STOCK_TEXT, ["Done"] * 2)
    expect_same_after_reload(page)


@pytest.mark.parametrize("unheard", [(), ("turn",), ("turn", "messages")])
def test_a_stale_edit_is_refused(page, unheard):
    """However late the page hears that its message is gone. No typed text is lost."""
    for text in ("One", "Two"):
        say(page, text)
    expect_ended(page, echo("One") + echo("Two"), [])
    box = page.get_by_role("textbox")
    box.fill("A draft")
    button(page, "Edit").last.click()
    freeze(page, *unheard)
    other = second_tab(page)
    expect_idle(other)
    button(other, "Edit").first.click()
    say(other, "Un")
    expect_ended(other if unheard else page, echo("Un"), [])
    say(page, "Deux")
    expect(page.get_by_role("alert")).to_contain_text("no longer in this chat")
    page.unroute_all(behavior="wait")
    expect_ended(page, echo("Un"), [])
    expect(box).to_have_value("Deux\nA draft")
    screenshot(page, "stale_edit")
    say(page, "Deux")
    expect_ended(page, echo("Un") + echo("Deux"), [])


def test_regenerate_drops_nothing_unseen(page):
    """A tab that has yet to show a later message does not wipe it out."""
    say(page, "One")
    expect_ended(page, echo("One"), [])
    freeze(page, "turn")
    other = second_tab(page)
    say(other, "Two")
    expect_ended(other, echo("One") + echo("Two"), [])
    button(page, "Regenerate").click()
    expect(page.get_by_role("alert")).to_contain_text("has changed")
    expect_ended(page, echo("One") + echo("Two"), [])


def test_errors_go_once_the_turn_has_ended(page, release):
    """A message and a deletion that met a busy chat, and a stop that was lost."""
    say(page, "One")
    expect_ended(page, echo("One"), [])
    freeze(page, "turn")
    other = second_tab(page)
    say(other, STOCK)
    expect_progress(other)
    say(page, "Two")
    expect_progress(page)
    page.unroute_all(behavior="wait")
    page.on("dialog", lambda dialog: dialog.accept())
    button(page, "Delete One").click()
    other.route("**/stop", lambda route: route.abort())
    button(other, "Stop").click()
    errors = [page.locator("#error"), page.locator("#chats-error"), other.locator("#error")]
    for error, text in zip(errors, ["answering", "answering", "not have stopped"], strict=True):
        expect(error).to_contain_text(text)
    release()
    for error in errors:
        expect(error).to_be_empty()
    expect(page.get_by_role("status")).to_contain_text("not sent")
    expect(page.get_by_role("textbox")).to_have_value("Two")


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


def test_the_list_follows_another_tab(page, release):
    """Even while this tab follows a turn. A chat that was deleted says so, and a new one never."""
    say(page, STOCK)
    expect_progress(page)
    other = second_tab(page)
    other.get_by_role("link", name="New chat").click()
    expect(other.locator("#welcome")).to_be_visible()
    other.reload()
    expect(other.locator("#welcome")).to_be_visible()
    expect(other.get_by_text("was deleted")).to_be_hidden()
    say(other, "Two")
    expect(page.get_by_role("link", name="Two")).to_be_visible()
    release()
    expect_ended(page, STOCK_TEXT, ["Done"] * 2)
    page.get_by_role("link", name=STOCK).focus()
    other.on("dialog", lambda dialog: dialog.accept())
    button(other, f"Delete {STOCK}").click()
    expect(page.locator("nav .title")).to_have_text(["Two"])
    expect(page.get_by_role("link", name="Two")).to_be_focused()
    expect(page.get_by_text("was deleted")).to_be_visible()
    page.reload()
    expect(page.get_by_text("was deleted")).to_be_visible()
    screenshot(page, "deleted")
    say(page, "Three")
    expect_ended(page, echo("Three"), [])
    expect(page.get_by_text("was deleted")).to_be_hidden()


@pytest.mark.parametrize("is_phone", [False, True])
def test_deleting_by_keyboard(page, is_phone):
    """The focus goes to a neighbour, also from the open chat, and at last to the empty list."""
    for text in ("One", "Two", "Three"):
        page.goto(page.url.split("?")[0])
        say(page, text)
        expect_ended(page, echo(text), [])
    if is_phone:
        page.set_viewport_size(PHONE)
        button(page, "Chats").press("Enter")
    page.on("dialog", lambda dialog: dialog.accept())
    button(page, "Delete Two").focus()
    for neighbour in ("One", "Three"):
        page.keyboard.press("Enter")
        expect(page.get_by_role("link", name=neighbour)).to_be_focused()
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#threads")).to_be_focused()
    expect(page.locator("nav li")).to_have_count(0)


@pytest.mark.parametrize("device", ["touchscreen", "mouse"])
def test_the_drawer_shields_the_page(page, device):
    """A tap beside it only closes it, and the keyboard cannot get behind it."""
    page.set_viewport_size(PHONE)
    ask_for_refund(page)
    page.get_by_role("textbox").fill("A draft")
    tap = page.touchscreen.tap if device == "touchscreen" else page.mouse.click
    for name in ("Deny", "Send"):
        box = button(page, name).bounding_box()
        button(page, "Chats").click()
        expect(page.locator("nav")).to_be_visible()
        screenshot(page, "drawer")
        tap(box["x"] + box["width"] - 4, box["y"] + box["height"] / 2)
        expect(page.locator("nav")).to_be_hidden()
        expect_ended(page, ["refund", "That needs your approval."], ["Needs your approval"])
    button(page, "Chats").press("Enter")
    for _ in range(6):
        page.keyboard.press("Tab")
        assert page.locator("main:focus-within, footer:focus-within").count() == 0
    button(page, "Close").press("Enter")
    expect(button(page, "Chats")).to_be_focused()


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
    expect(page.locator("nav li a:focus")).to_have_count(1)
    rows.last.get_by_role("link").click()
    expect(page.locator(".user")).to_have_text("failure 0")


def test_a_phone(page, release):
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
