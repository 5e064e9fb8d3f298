"""Turns that stream, stop, fail and outlive the service."""

import re
import signal

from playwright.sync_api import expect

from tests.interop.web_chat.support import (
    STOCK,
    STOCK_RESULTS,
    STOCK_TEXT,
    button,
    echo,
    expect_ended,
    expect_idle,
    expect_progress,
    expect_same_after_reload,
    say,
    screenshot,
)


def test_each_tool_has_a_progress_bar(page, release):
    """Two tools report progress side by side, and the page says that its model is scripted."""
    expect(page.locator("#model")).to_contain_text("scripted")
    button(page, STOCK).click()
    expect_progress(page)
    bars = page.get_by_role("progressbar").evaluate_all("all => all.map(bar => bar.position)")
    screenshot(page, "progress")
    assert [0 < bar < 1 for bar in bars] == [True, True]
    release()
    expect_ended(page, STOCK_TEXT, ["Done", "Done"])
    expect(page.locator(".result")).to_have_text(STOCK_RESULTS)
    expect_same_after_reload(page)


def test_reload_rejoins_the_tools(page, release):
    """A reload in a second turn shows the first one once, and the running tools' progress."""
    say(page, "Hello")
    expect(page.locator(".assistant")).to_contain_text("“failure”.")
    expect_idle(page)
    earlier = page.locator("#log .text").all_text_contents()
    say(page, STOCK)
    expect_progress(page)
    page.reload()
    expect_progress(page)
    release()
    expect_ended(page, earlier + STOCK_TEXT, ["Done", "Done"])


def test_reload_rejoins_the_text(page, release):
    """Text shows while it streams, and a reload in mid-sentence loses and repeats no word."""
    words = "1 2 hold 3 4"
    say(page, words)
    expect(page.locator(".assistant")).to_have_text("You said: 1 2")
    page.reload()
    expect(page.locator(".assistant")).to_have_text("You said: 1 2")
    release()
    expect_ended(page, [words, re.compile(r"^You said: 1 2 3 4\sI follow\D*”\.$")], [])


def test_stop(page, release):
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


def test_sigterm_drains(page, service, release):
    """SIGTERM lets the turn finish, and a message that is then not sent can be sent later."""
    say(page, STOCK)
    expect_progress(page)
    service.process.send_signal(signal.SIGTERM)
    assert service.process.stdout.readline().startswith("Shutting down")
    release()
    assert service.end(0) == 0
    expect_ended(page, STOCK_TEXT, ["Done", "Done"])
    say(page, "Still there?")
    expect(page.get_by_role("alert")).to_contain_text("could not reach")
    expect(page.get_by_role("textbox")).to_have_value("Still there?")
    service.start()
    expect_ended(page, STOCK_TEXT, ["Done", "Done"])
    page.keyboard.press("Enter")
    expect_ended(page, STOCK_TEXT + echo("Still there?"), ["Done", "Done"])
    expect(page.locator("#error")).to_be_empty()
    expect(page.get_by_role("textbox")).to_be_empty()


def test_crash(page, service, release):
    """After a crash the page reconnects by itself, and the turn goes on."""
    say(page, STOCK)
    expect_progress(page)
    service.end(signal.SIGKILL)
    expect(page.get_by_role("status")).to_contain_text("Reconnecting")
    service.start()
    expect(page.get_by_role("status")).to_have_text("Resuming…")
    screenshot(page, "resuming")
    release()
    expect_ended(page, STOCK_TEXT, ["Done", "Done"])


def test_earlier_endings_stay(page, release):
    """A stop and a failure keep their places, in plain words, after more turns and a reload."""
    say(page, STOCK)
    expect_progress(page)
    button(page, "Stop").click()
    say(page, "failure")
    expect(button(page, "Try again")).to_be_visible()
    say(page, "Hello")
    failure = ["failure", "Sorry, something went wrong on our side."]
    expect_ended(page, [*STOCK_TEXT[:2], "Stopped.", *failure, *echo("Hello")], ["Stopped"] * 2)
    expect_same_after_reload(page)


def test_stopping_is_shown(page, release):
    """The page says "Stopping…" from the click until the turn has ended."""
    held = []
    page.route("**/stop", lambda route: held.append(route))
    say(page, STOCK)
    expect(page.get_by_role("progressbar")).to_have_count(2)
    with page.expect_request("**/stop"):
        button(page, "Stop").click()
    expect(page.get_by_role("status")).to_have_text("Stopping…")
    expect(button(page, "Stop")).to_be_disabled()
    held[0].continue_()
    expect(page.locator(".note")).to_have_text("Stopped.")
    expect(page.locator("#status")).to_be_empty()


def test_a_message_whose_response_is_lost(page):
    """The page finds that the message did arrive, so it is neither "Not sent" nor sent twice."""

    def lose_response(route):
        route.fetch()
        route.abort()

    expect_idle(page)
    page.route(re.compile(r"/$"), lose_response)
    say(page, "Hello")
    expect_ended(page, echo("Hello"), [])
    expect(page.locator("#error")).to_be_empty()
    expect(page.get_by_role("textbox")).to_be_empty()


def test_an_answer_that_was_cut_off_says_so(page):
    """Also after a reload."""
    say(page, "Write an essay")
    expect(page.locator("#log")).to_contain_text("This answer was cut off")
    expect_same_after_reload(page)


def test_sources_are_links_whose_text_stays_text(page):
    """Live and after a reload. The page itself links only http and https."""
    query = "search <img src=x> bulbs"
    say(page, query)
    texts = [query, f"Searched the web for “{query}”.", "Warm LED bulbs suit a desk best."]
    expect_ended(page, texts, [])
    expect_same_after_reload(page)
    links = page.get_by_role("list", name="Sources").get_by_role("link")
    expect(links).to_have_text(["Choosing a bulb", f"Results for {query}"])
    expect(links.first).to_have_attribute("href", "https://lamps.example/bulbs")
    screenshot(page, "sources")
    drawn = page.evaluate("""async () => {
        const { Transcript } = await import("/transcript.js");
        const { drawTranscript } = await import("/view.js");
        const live = new Transcript();
        const tell = (name, value) =>
            live.apply({ type: "CUSTOM", name: `agentloop.${name}`, value });
        tell("hosted_tool_called", { messageId: "void", name: "web_search", arguments: {} });
        tell("retrying", { messageIds: ["void"], toolCallIds: [] });
        const urls = ["javascript:void 0", "https://", "HTTP://a.example/<b>"];
        tell("citations", { citations: urls.map((url) => ({ url, title: "" })) });
        drawTranscript(live, false);
        return [...document.querySelectorAll("#log :is(a, p)")].map((each) => each.href);
    }""")
    assert drawn == ["", "", "http://a.example/%3Cb%3E"]


IN_BACKGROUND = """
import sys, trio
sys.path.insert(0, {folder!r})
import service
from agentloop import Agent, tool
from agentloop.testing import Call, ScriptedModel

@tool(background_after=0)
async def build() -> str:
    while not await trio.Path("may_end").exists():
        await trio.sleep(0.05)
    return "41 passed"

model = ScriptedModel(Call("build"), "Waiting.", "Green.")
service.build_agent = lambda *_, **__: Agent(model, tools=[build])
service.main()
"""


def test_a_background_call_runs_while_the_model_speaks(page, service):
    service.end(signal.SIGTERM)
    program = IN_BACKGROUND.format(folder=str(service.program.parent))
    service.program = service.folder / "in_background.py"
    service.program.write_text(program, encoding="utf-8")
    service.start()
    page.reload()
    say(page, "Build")
    for _ in range(2):
        expect(page.locator("#log .text")).to_have_text(["Build", "Waiting."])
        expect(page.locator(".state")).to_have_text([re.compile("Running")])
        page.reload()
    (service.folder / "may_end").touch()
    expect_ended(page, ["Build", "Waiting.", "Green."], ["Done"])
    expect(page.locator(".result")).to_have_text(["41 passed"])
    expect_same_after_reload(page)
