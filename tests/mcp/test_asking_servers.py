"""Elicitation, sign-in, resources and prompts, from Trio and from asyncio."""

import asyncio
import contextvars
import copy
import dataclasses
import json
import logging
import ssl
import subprocess
import sys
from functools import partial
from pathlib import Path

import anyio
import anyio.lowlevel
import httpx2
import pytest
import sniffio
import trio
from mcp.client import auth as older
from mcp.client import oauth
from mcp.shared.auth import OAuthClientMetadata

from agentloop import (
    Agent,
    AssistantMessage,
    ConfigError,
    CustomEvent,
    ImagePart,
    McpError,
    PaginationError,
    TextPart,
    UserMessage,
)
from agentloop.mcp import open_mcp
from agentloop.testing import Call, ScriptedModel
from tests.mcp.support import call, calling
from tests.support import read_until, statuses, tool_results

TOKEN = "token-0123456789abcdef"
OLD_STDIO = [sys.executable, str(Path(__file__).with_name("asking_stdio_server.py"))]
# Loading certificates for each client would take most of these tests' time.
new_client = partial(httpx2.AsyncClient, verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
tenant = contextvars.ContextVar("tenant", default=None)

pytestmark = [
    pytest.mark.filterwarnings("ignore:Async generator 'http(x|core)2:ResourceWarning"),
    pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning"),
]
on_both_loops = pytest.mark.parametrize("loop", ["trio", "asyncio"])


def run(loop, main):
    return trio.run(main) if loop == "trio" else asyncio.run(main())


@pytest.fixture(scope="module")
def url():
    command = [sys.executable, Path(__file__).with_name("asking_server.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"{process.stdout.readline().strip()}/mcp"
        finally:
            process.kill()


def reach(kind, url):
    if kind == "stdio":
        return {"command": OLD_STDIO}
    return {"url": url, "headers": {"x-legacy": "1"} if kind == "legacy" else {}}


class Stuck:
    """A callback that waits until it is cancelled, and takes a moment to clean up."""

    def __init__(self):
        self.began, self.has_ended = anyio.Event(), False

    async def wait(self):
        self.began.set()
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.02)
            self.has_ended = True

    async def stop_during(self, agent):
        async with agent.open_turn("go") as turn:
            await self.began.wait()
        assert self.has_ended
        assert statuses(turn.result) == ["interrupted"]


@on_both_loops
@pytest.mark.parametrize("kind", ["modern", "legacy"])
def test_each_question_reaches_its_own_call(loop, kind, url):
    """Two users are asked at once, each on the host's loop with their own deps and variables."""

    async def main():
        asked, both = {}, anyio.Event()

        async def elicit(question):
            seen = (tenant.get(), question.context.deps, sniffio.current_async_library())
            asked[question.message] = seen
            if len(asked) == 2:
                both.set()
            await both.wait()
            return {"name": tenant.get()}

        async def serve(user):
            tenant.set(user)
            (result,) = tool_results(await calling(tools, "ask", message=user).run("go", deps=user))
            assert json.loads(result.content[0].text)["content"] == {"name": user, "size": 3}

        async with (
            open_mcp(**reach(kind, url), elicit=elicit) as tools,
            anyio.create_task_group() as group,
        ):
            group.start_soon(serve, "ada")
            group.start_soon(serve, "bob")
        assert asked == {user: (user, user, loop) for user in ("ada", "bob")}

    run(loop, main)


@on_both_loops
@pytest.mark.parametrize("kind", ["modern", "legacy", "stdio"])
def test_a_stop_reaps_a_question(loop, kind, url):
    """The callback has ended when the turn has, and the next question can be declined."""

    async def main():
        stuck = Stuck()

        async def elicit(question):
            if question.message == "wait":
                await stuck.wait()

        async with open_mcp(**reach(kind, url), elicit=elicit) as tools:
            await stuck.stop_during(calling(tools, "ask", message="wait"))
            result = await call(tools, "ask", message="again")
        assert json.loads(result.content[0].text) == {"action": "decline"}

    run(loop, main)


@pytest.mark.parametrize("is_stopped", [False, True])
async def test_a_question_that_may_be_another_turns_is_refused(is_stopped):
    """It reaches no one, even when its own turn has just stopped, or the turns share an id."""
    asked = []
    async with (
        open_mcp(command=OLD_STDIO, elicit=asked.append) as tools,
        calling(tools, "hold", message="ada's").open_turn("go", turn_id="1") as turn,
    ):
        await read_until(turn, CustomEvent)
        if is_stopped:
            turn.stop()
            await turn.wait()
        (result,) = tool_results(
            await calling(tools, "ask", message="bob's").run("go", turn_id="1")
        )
    assert "cannot tell which call" in result.content[0].text
    assert not asked


async def test_a_stopped_calls_second_question_reaches_no_other_turn():
    """The server misses the stop and asks again, when only another user's call is running."""
    stuck, asked = Stuck(), []

    async def elicit(question):
        asked.append(question.context.deps)
        if len(asked) == 1:
            await stuck.wait()

    async with (
        open_mcp(command=OLD_STDIO, elicit=elicit) as tools,
        calling(tools, "insist", message="ada's").open_turn("go", deps="ada") as ada,
    ):
        await stuck.began.wait()
        async with calling(tools, "wait").open_turn("go", deps="bob") as bob:
            await read_until(bob, CustomEvent)
            ada.stop()
            await bob.wait()
    assert asked == ["ada"]
    assert statuses(bob.result) == ["ok"]


async def test_one_turns_parallel_questions_are_answered():
    """They are surely that user's, though not surely one call's."""

    async def elicit(question):
        return {"name": question.message}

    model = ScriptedModel([Call("hold", {"message": each}) for each in "ab"], "done")
    async with open_mcp(command=OLD_STDIO, elicit=elicit) as tools:
        results = tool_results(await Agent(model, tools=tools).run("go"))
    assert [json.loads(each.content[0].text)["content"]["name"] for each in results] == ["a", "b"]


@pytest.mark.parametrize("answer", ["hunter2", {"name": {"nested": "hunter2"}}])
async def test_a_bad_answer_is_logged_without_its_value(answer, caplog):
    """The server hears of a failure, and the log says what may be returned."""
    async with open_mcp(command=OLD_STDIO, elicit=lambda _: answer) as tools:
        result = await call(tools, "ask", message="?")
    assert "failed to ask" in result.content[0].text
    assert "cannot carry" in caplog.text and "(in turn 'turn_" in caplog.text
    assert "hunter2" not in caplog.text


class Storage:
    tokens = client = None

    async def get_tokens(self):
        await anyio.lowlevel.checkpoint()
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        return self.client

    async def set_client_info(self, client):
        self.client = client


def provider(kind, url, on_prompt, name="test"):
    """One of the SDK's two generations of OAuth provider, with a user who always consents."""
    landed = []

    async def open_url(address):
        await on_prompt()
        async with new_client(follow_redirects=kind == "browser") as browser:
            landed.append(await browser.get(address))

    async def callback():
        return older.AuthorizationCodeResult(**httpx2.URL(landed[-1].headers["location"]).params)

    if kind == "browser":
        return oauth.BrowserAuth(name, open_url=open_url, http_client_factory=new_client)
    metadata = OAuthClientMetadata(client_name=name, redirect_uris=["http://127.0.0.1/callback"])
    return older.OAuthClientProvider(url, metadata, Storage(), open_url, callback)


@on_both_loops
@pytest.mark.parametrize("kind", ["browser", "older"])
def test_a_stop_reaps_a_sign_in_and_the_next_call_signs_in(loop, kind, url, caplog):
    """Handlers run on the host's loop with the call's variables. The token shows nowhere."""
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.DEBUG, "httpcore2")

    async def main():
        stuck, prompts = Stuck(), []

        async def on_prompt():
            prompts.append((tenant.get(), sniffio.current_async_library()))
            if len(prompts) == 1:
                await stuck.wait()

        auth = provider(kind, url, on_prompt)
        async with open_mcp(url=url, headers={"x-guard": "calls"}, auth=auth) as tools:
            tenant.set("ada")
            await stuck.stop_during(calling(tools, "hello"))
            assert (await call(tools, "hello")).content[0].text == "hello"
            assert "[hidden] is not enough" in (await call(tools, "quote_token")).content[0].text
        assert prompts == [("ada", loop)] * 2

    run(loop, main)
    assert TOKEN not in caplog.text


@on_both_loops
def test_a_sign_in_at_the_start_is_reaped(loop, url):
    """When the block fails to open, its handler has ended."""

    async def main():
        stuck = Stuck()
        auth = provider("browser", url, stuck.wait)

        async def hold():
            async with open_mcp(url=url, headers={"x-guard": "all"}, auth=auth):
                pytest.fail("It opened without a token.")

        async with anyio.create_task_group() as group:
            group.start_soon(hold)
            await stuck.began.wait()
            group.cancel_scope.cancel()
        assert stuck.has_ended

    run(loop, main)


@pytest.mark.parametrize(
    ("name", "reason"), [("malformed", "Invalid token response"), ("wordy", "max_message_bytes")]
)
async def test_a_bad_token_reply_fails_only_the_call(name, reason, url, caplog):
    """The reply is capped, and neither the error nor the log quotes it."""
    auth = provider("older", url, trio.lowlevel.checkpoint, name)
    options = {"headers": {"x-guard": "calls"}, "max_message_bytes": 50_000}
    async with open_mcp(url=url, auth=auth, **options) as server:
        said = (await call(server, "hello")).content[0].text
        assert await server.list_prompts()
    assert "was not run" in said
    assert reason in said
    assert TOKEN[:10] not in said + caplog.text


@on_both_loops
def test_any_auth_object_sees_the_real_url_and_each_refusal(loop, url, caplog):
    """It may read replies too. The URL's query is still kept out of the log."""
    caplog.set_level(logging.INFO)
    seen = []

    class Retrying(httpx2.Auth):
        async def async_auth_flow(self, request):
            response = yield request
            await response.aread()
            seen.append((str(request.url), response.status_code))
            request.headers["authorization"] = f"Bearer {TOKEN}"
            yield request

    async def main():
        options = {"headers": {"x-guard": "all", "x-legacy": "1"}, "auth": Retrying()}
        async with open_mcp(url=f"{url}?key=hunter2", **options) as tools:
            assert (await call(tools, "hello")).status == "ok"

    run(loop, main)
    assert set(seen) == {(f"{url}?key=hunter2", 401)}
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("place", ["header", "query"])
async def test_a_renewed_token_is_hidden_though_it_starts_like_the_last(place, url):
    """One issuer's JWTs all start alike."""
    token = "eyJhbGciOiJSUzI1NiJ9.first-claims.first-signature"

    def sign(request):
        if place == "header":
            request.headers["authorization"] = f"Bearer {token}"
        else:
            request.url = request.url.copy_add_param("access_token", token)
        return request

    async with open_mcp(url=url, auth=httpx2.FunctionAuth(sign)) as tools:
        token = token.replace("first", "later")
        said = (await call(tools, "refuse", saying=token)).content[0].text
    assert said.endswith(": [hidden] is not enough")


async def test_the_tools_can_be_copied_as_any_tuple_can():
    """Programs keep them in settings, which libraries copy and rebuild."""
    settings = dataclasses.make_dataclass("Settings", ["tools"])
    async with open_mcp(command=OLD_STDIO) as server:
        for tools in (copy.copy(server), copy.deepcopy(server)):
            assert await tools.list_prompts() == []
        for tools in (dataclasses.asdict(settings(server))["tools"], type(server)(server)):
            assert [each.name for each in tools] == [each.name for each in server]


async def test_bad_options_and_a_rejected_token_are_explained(url):
    """Each error names the option to change."""
    for options in ({"url": url, "auth": TOKEN}, {"command": OLD_STDIO, "auth": httpx2.Auth()}):
        with pytest.raises(ConfigError, match="auth="):
            async with open_mcp(**options):
                pass
    with pytest.raises(McpError, match=r"(?s)rejected the access token.*auth="):
        async with open_mcp(url=url, headers={"x-guard": "all"}, auth=oauth.BearerAuth("stale")):
            pass


@on_both_loops
@pytest.mark.parametrize("kind", ["modern", "legacy"])
def test_resources_and_prompts(loop, kind, url):
    """They are listed and read within the caps, and a failure leaves the session usable."""

    async def main():
        async with open_mcp(**reach(kind, url), max_message_bytes=50_000) as server:
            assert isinstance(server, tuple)
            assert (await server.list_resources())[0].uri == "note://a"
            assert (await server.list_resource_templates())[0].uri_template == "size://{size}"
            with pytest.raises(McpError, match="max_message_bytes"):
                await server.read_resource("size://60000")
            with pytest.raises(McpError, match="note://missing"):
                await server.read_resource("note://missing")
            assert await server.read_resource("note://a") == [TextPart("first")]
            assert await server.read_resource("note://logo") == [ImagePart(b"png", "image/png")]
            assert [each.name for each in await server.list_prompts()] == ["review"]
            assert await server.get_prompt("review", {"code": "x = 1"}) == [
                UserMessage([TextPart("Review this."), TextPart("x = 1")]),
                AssistantMessage("Gladly."),
            ]
        with pytest.raises(McpError, match="closed"):
            await server.list_prompts()

    run(loop, main)


async def test_a_listing_is_capped_or_empty(url):
    """A server with no resources lists none, and one with too many raises."""
    async with open_mcp(command=OLD_STDIO) as server:
        assert await server.list_resources() == await server.list_prompts() == []
    async with open_mcp(url=url, max_tools=4) as server:
        with pytest.raises(PaginationError, match="resource listing passed max_tools"):
            await server.list_resources()
