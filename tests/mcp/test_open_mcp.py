"""`open_mcp` against a real server. Starting one is slow, so each test checks several things."""

import contextlib
import contextvars
import gc
import json
import logging
import subprocess
import sys
import weakref
from urllib.parse import urlsplit

import pytest
import trio
import trio.testing

from agentloop import (
    Agent,
    ConfigError,
    CustomEvent,
    ImagePart,
    McpError,
    PaginationError,
    ToolFinished,
    open_scheduler,
)
from agentloop.mcp import open_mcp
from agentloop.testing import Call, ScriptedModel
from tests.mcp.support import COMMAND, SSE, call, calling, growth_over, serving
from tests.support import of_type, read_all, read_until, statuses

SECRET = "s3cret-0123456789"
HELD = contextvars.ContextVar("held")


async def check_content(tools):
    text, image, resource, link, structured = (await call(tools, "mixed")).content
    assert (text.text, image) == ("hi", ImagePart(b"png", "image/png"))
    assert resource.text == "[Resource note://a]\ninside"
    assert json.loads(link.text)["uri"] == "note://b"
    assert structured.text == '{"n":1}'
    failed = await call(tools, "mixed", error=True)
    assert (failed.status, failed.content[0].text[:2]) == ("error", "hi")
    assert "(image/png) is left out" in failed.text and "inside" in failed.text


async def check_cap(tools):
    refused = await call(tools, "text", size=600_000)
    assert refused.status == "error"
    assert "max_message_bytes" in refused.content[0].text
    assert [part.text for part in (await call(tools, "text", size=2)).content] == ["xx"]


async def check_progress(tools):
    async with calling(tools, "count", to=100).open_turn("go") as turn:
        *reports, last = of_type(await read_all(turn), CustomEvent, ToolFinished)
    assert [report.value["progress"] for report in reports] == list(range(100))
    assert last.status == "ok"


async def check_stalled_turn(tools):
    async with calling(tools, "count", to=500).open_turn("go") as stalled:
        await read_until(stalled, CustomEvent)
        assert (await call(tools, "count", to=800)).status == "ok"
        seen = [event.value["progress"] for event in of_type(await read_all(stalled), CustomEvent)]
    assert (seen, seen[-1]) == (sorted(seen), 499)
    assert len(seen) < 400


async def check_shutdown(tools):
    async with open_scheduler() as scheduler:
        async with scheduler.open_turn(calling(tools, "hang"), "go") as turn:
            await read_until(turn, CustomEvent)
            await scheduler.shutdown(grace=0)
        assert statuses(turn.result) == ["interrupted"]
    assert (await call(tools, "wait_for_cancel")).content[0].text == "cancelled"


async def check_forgotten(tools):
    held = set()
    gone, token = weakref.ref(held), HELD.set(held)
    await call(tools, "text", size=1)
    HELD.reset(token)
    del held, token
    await trio.testing.wait_all_tasks_blocked()
    gc.collect()
    assert gone() is None
    assert await growth_over(tools, 15) < 700_000


async def wait_until_refused(url):
    """A dying process may close its listener after its connections."""
    with contextlib.suppress(OSError):
        while True:
            await (await trio.open_tcp_stream("127.0.0.1", urlsplit(url).port)).aclose()
            await trio.sleep(0.01)


@pytest.mark.parametrize("kind", ["stdio", SSE])
async def test_a_session_from_first_call_to_death(kind):
    """One session survives caps, stalls and a shutdown, and the server's death is a result."""
    with serving(kind) as server, trio.fail_after(90):
        async with open_mcp(**server, max_message_bytes=500_000, restart=0) as tools:
            await check_content(tools)
            await check_cap(tools)
            await check_progress(tools)
            await check_stalled_turn(tools)
            await check_shutdown(tools)
            await check_forgotten(tools)
            died = await call(tools, "die")
            assert (died.status, "may have had effects" in died.text) == ("error", True)
            if "url" in server:
                await wait_until_refused(server["url"])
            later = await call(tools, "text", size=1)
            assert (later.status, "was not run" in later.text) == ("error", True)
        assert "not run" in (await call(tools, "text", size=1)).content[0].text


async def test_options_over_plain_json(caplog):
    """Names, filters, approvals and caps apply; the body's error is bare; no secret is logged."""
    caplog.set_level(logging.DEBUG)
    with serving("json") as server:
        url = server["url"].replace("//", f"//me:{SECRET}@") + f"?key={SECRET}"
        async with open_mcp(url=url, headers={"X-Key": SECRET}, max_message_bytes=500_000) as tools:
            await check_cap(tools)
            said = [(await call(tools, each.name)).content[0].text for each in tools[-3:]]
            assert (said, tools[-2].name) == (["a.b", "a_b", "9" * 70], "a_b")
        async with open_mcp(
            url=url,
            prefix="my_",
            include=["text", "die"],
            needs_approval=lambda t: not (t.annotations and t.annotations.read_only_hint),
        ) as tools:
            assert [each.name for each in tools] == ["my_text", "my_die"]
            assert (await call(tools, "my_text", size=1)).status == "ok"
            assert (await calling(tools, "my_die").run("go")).status == "paused"
        with pytest.raises(KeyError):
            async with open_mcp(url=url.replace("/mcp?", "/mcp/?")):  # which redirects
                raise KeyError
        with pytest.raises(ConfigError, match="no tool named 'dye'"):
            async with open_mcp(url=url, needs_approval=["dye"]):
                pass
        async with open_mcp(url=url, prefix="my_", include=["text", "die"], deferred=["text"]) as t:
            search, use = Call("search_tools", {"query": "text"}), Call("my_text", {"size": 1})
            model = ScriptedModel(use, search, use, "done")
            assert statuses(await Agent(model, tools=t).run("go")) == ["error", "ok", "ok"]
            assert [each.name for each in model.requests[0].tools] == ["my_die", "search_tools"]
        with pytest.raises(PaginationError, match="max_tools"):
            async with open_mcp(url=url, max_tools=2):
                pass
    with pytest.raises(McpError, match="ConnectError") as caught:
        async with open_mcp(url=url):
            pass
    assert "HTTP Request" in caplog.text
    assert SECRET not in caplog.text + str(caught.value)


@pytest.mark.filterwarnings("ignore:Async generator 'http(x|core)2:ResourceWarning")
async def test_an_expired_session_is_renewed():
    """Calls that met a 404 side by side all run, in one new session, each time it happens."""
    with serving("legacy") as server, trio.fail_after(90):
        async with open_mcp(**server) as tools:
            for sessions in "12":
                assert (await call(tools, "expire")).text == sessions
                model = ScriptedModel([Call("text", {"size": 1})] * 4, "done")
                assert statuses(await Agent(model, tools=tools).run("go")) == ["ok"] * 4


async def test_credentials_are_sent_and_a_refusal_names_its_status():
    """What is hidden from logs still reaches the server."""
    request = bytearray()

    async def refuse(stream):
        while not request.endswith(b"}"):
            request.extend(await stream.receive_some())
        await stream.send_all(b"HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n")

    async with trio.open_nursery() as nursery:
        (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, refuse, [listener])
        url = f"http://me:pw@127.0.0.1:{listener.socket.getsockname()[1]}/a/mcp?key=k%2F"
        with pytest.raises(McpError, match="HTTP 401"):
            async with open_mcp(url=url, headers={"X-Key": f"{SECRET}\n"}):
                pass
        nursery.cancel_scope.cancel()
    assert request.startswith(b"POST /a/mcp?key=k%2F ")
    assert b"Basic bWU6cHc=\r\n" in request
    assert f"X-Key: {SECRET}\r\n".encode() in request


async def test_a_cancelled_block_reaps_the_family(monkeypatch, caplog):
    """The server and its child end. It inherited no key, and its stderr was made harmless."""
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    with trio.CancelScope() as scope:
        async with open_mcp(command=COMMAND, env={"GIVEN": SECRET}) as tools:
            seen = json.loads((await call(tools, "family")).content[0].text)
            scope.cancel()
            await trio.sleep_forever()
    assert "OPENAI_API_KEY" not in seen["env"]
    assert r"\x1b[2Jhello [hidden]" in caplog.text
    for pid in seen["pids"]:
        state = await trio.run_process(
            ["ps", "-o", "stat=", "-p", str(pid)], capture_stdout=True, check=False
        )
        assert state.stdout.strip()[:1] in (b"", b"Z")


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"command": [sys.executable, "-c", "exit('no token')"]}, McpError, "status 1.*no token"),
        ({"command": ["sleep", "60"], "start_timeout": 0.1}, McpError, "start_timeout"),
        ({"command": ["/no/such/program"]}, ConfigError, r"command\[0\]"),
        ({"command": ["/no/such/argv"]}, ConfigError, "'/no/such/argv'"),
        ({"command": "npx server"}, ConfigError, "command as a list"),
        ({"url": "localhost/mcp"}, ConfigError, "url="),
        ({"url": "http://127.0.0.1", "headers": {"a": "b\nc"}}, ConfigError, "headers="),
        ({"command": COMMAND, "needs_approval": "die"}, ConfigError, "list of names"),
        ({}, ConfigError, "one server"),
    ],
)
async def test_a_bad_start_says_why(options, error, text):
    """The error is bare, and names the cause or the setting."""
    with pytest.raises(error, match=text):
        async with open_mcp(**options):
            pass


def test_a_missing_sdk_names_the_extra():
    """The import error has the command that installs it."""
    code = "import sys; sys.modules['mcp'] = None; import agentloop.mcp"
    failed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'path/to/agentloop[mcp]'" in failed.stderr
