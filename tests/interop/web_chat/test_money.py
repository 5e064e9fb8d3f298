"""What the page says about a refund is never more than the service knows."""

import re
import signal

import httpx
import pytest
from playwright.sync_api import expect

from tests.interop.web_chat.support import (
    STOCK_TEXT,
    ask_for_refund,
    button,
    echo,
    expect_ended,
    expect_same_after_reload,
    freeze,
    say,
    screenshot,
    second_tab,
    thread_id,
)

ASKED = ["refund", "That needs your approval."]
PAID = "Refunded 49.90 EUR for order 1042"
UNSURE = re.compile("It may have gone through")


def approve_and_wait_for_progress(page):
    ask_for_refund(page)
    button(page, "Approve").click()
    expect(page.locator(".state")).to_contain_text("of 8")


def expect_no_way_to_drop_it(page):
    expect(button(page, "Edit")).to_have_count(0)
    expect(button(page, "Regenerate")).to_have_count(0)


def test_approval_survives_a_restart(page, service, release):
    """An open approval outlives the page and the service, and can be given by keyboard."""
    say(page, "Refund order 1042")
    expect(button(page, "Approve")).to_be_enabled()
    assert service.end(signal.SIGTERM) == 0
    service.start()
    page.reload()
    expect(button(page, "Approve")).to_be_enabled()
    expect(page.locator(".arguments > *")).to_have_text(["Order", "1042", "Amount", "49.90 EUR"])
    screenshot(page, "approval")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Shift+Tab")
    expect(button(page, "Approve")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".state")).to_contain_text("of 8")
    expect(page.get_by_role("group", name="Refund")).to_be_focused()
    page.reload()
    release()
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


def test_the_other_tab_shows_it_paid(page):
    """A tab that nobody touches catches up with an approval given in another."""
    ask_for_refund(page)
    button(second_tab(page), "Approve").click()
    expect_ended(page, [*ASKED, STOCK_TEXT[2]], ["Done"])
    expect(page.locator(".result")).to_have_text(PAID)
    expect_no_way_to_drop_it(page)


@pytest.mark.parametrize("action", ["Deny", "Approve", "send", "edit"])
def test_a_stale_tab_cannot_hide_a_payment(page, action):
    """Whatever is done in a tab that has yet to hear of the payment, it then shows it paid."""
    ask_for_refund(page)
    freeze(page, "turn")
    other = second_tab(page)
    button(other, "Approve").click()
    expect_ended(other, [*ASKED, STOCK_TEXT[2]], ["Done"])
    if action == "send":
        say(page, "Hello")
    elif action == "edit":
        button(page, "Edit").click()
        say(page, "Hello")
        expect(page.get_by_role("alert")).to_contain_text("can no longer be changed")
    else:
        button(page, action).click()
    later = echo("Hello") if action == "send" else []
    expect_ended(page, [*ASKED, STOCK_TEXT[2], *later], ["Done"])
    expect(page.locator(".result")).to_have_text(PAID)
    if action == "Deny":
        expect(page.get_by_role("alert")).to_contain_text("no longer open")
    elif action != "edit":
        expect(page.locator("#error")).to_be_empty()


def test_approving_in_two_tabs_at_once(page, release):
    """The slower tab got what it asked for, so it is left with no error."""
    ask_for_refund(page)
    freeze(page, "turn")
    other = second_tab(page)
    button(other, "Approve").click()
    expect(other.locator(".state")).to_contain_text("of 8")
    button(page, "Approve").click()
    expect(page.locator(".state")).to_contain_text("of 8")
    release()
    expect_ended(page, [*ASKED, STOCK_TEXT[2]], ["Done"])
    expect(page.locator("#error")).to_be_empty()


def test_kill_during_an_approved_refund(page, service, release):
    """After kill -9 both the card and the assistant say that it may have gone through."""
    approve_and_wait_for_progress(page)
    assert service.end(signal.SIGKILL) == -signal.SIGKILL
    expect(page.locator(".result")).to_have_text(UNSURE)
    service.start()
    expect_ended(page, [*ASKED, UNSURE], ["Not confirmed"])
    expect(page.locator(".result")).to_have_text(UNSURE)
    expect_no_way_to_drop_it(page)
    expect_same_after_reload(page)


def test_stop_during_an_approved_refund(page, release):
    """Stop does not pass for a cancelled payment."""
    approve_and_wait_for_progress(page)
    button(page, "Stop").click()
    expect_ended(page, [*ASKED, "Stopped."], ["Not confirmed"])
    expect(page.locator(".result")).to_have_text(UNSURE)
    expect_no_way_to_drop_it(page)


def test_an_approval_that_cannot_be_sent(page):
    """The page claims neither outcome, and asks again once it knows that the call is still open."""
    ask_for_refund(page)
    freeze(page, "turn")  # or a failed check could take the buttons away before the click
    page.context.set_offline(True)
    button(page, "Approve").click()
    expect(page.get_by_role("alert")).to_contain_text("may or may not have arrived")
    page.context.set_offline(False)
    expect(button(page, "Approve")).to_be_visible()
    expect(page.locator("#error")).to_be_empty()
    expect(page.get_by_role("status")).to_contain_text("not sent")
    button(page, "Approve").click()
    expect_ended(page, [*ASKED, STOCK_TEXT[2]], ["Done"])
    expect(page.locator("#error")).to_be_empty()


def test_moving_on_leaves_it_not_run(page):
    """A new message in place of a decision pays nothing."""
    ask_for_refund(page)
    say(page, "Hello")
    expect_ended(page, ASKED + echo("Hello"), ["Not run"])


def test_the_amount_cannot_be_changed(page, service):
    """An approval with another amount gets 403, and the refund can still be paid as it stood."""
    ask_for_refund(page)
    turn = httpx.get(f"{service.url}/threads/{thread_id(page)}/turn").json()["turn"]
    payload = {"approved": True, "arguments": {"order": 1042, "euros": 4990}}
    answer = {"interruptId": turn["interrupts"][0]["id"], "status": "resolved", "payload": payload}
    run = {"threadId": thread_id(page), "runId": "r", "messages": [], "resume": [answer]}
    assert httpx.post(service.url, json=run).status_code == 403
    button(page, "Approve").click()
    expect(page.locator(".result")).to_have_text(PAID)


def test_the_card_shows_exactly_what_the_model_asked(page):
    """Digits are not rounded, no argument is left out, and markup and hidden marks are spelled."""

    def with_odd_arguments(route):
        thread = route.fetch().json()
        thread["messages"][-1]["toolCalls"][0]["function"]["arguments"] = (
            '{"order": 12345678901234567891, "euros": 49.999, "<i>to</i>": "<b>a\u202eb</b>"}'
        )
        route.fulfill(json=thread)

    ask_for_refund(page)
    page.route("**/messages", with_odd_arguments)
    page.reload()
    expect(page.locator("dt")).to_have_text(["Order", "Amount", "<i>to</i>"])
    values = ["12345678901234567891", "49.999 EUR", "<b>a\\u{202e}b</b>"]
    expect(page.locator("dd")).to_have_text(values)
