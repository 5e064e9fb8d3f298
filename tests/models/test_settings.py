"""Keys, URLs and options. Requests to a vendor's URL go to a mock transport, never a socket."""

import base64
import json
import logging
import traceback

import httpx
import pytest

from agentloop import Agent, ConfigError, ModelError
from agentloop.models import OpenAIChat, Retry
from agentloop.testing import open_model_server
from tests.models.servers import HELLO, ONCE, mocked, playing, serving, whole

KEY = "sk-test-0123456789abcdef"


async def request_from(**options):
    seen = []
    await Agent(mocked(lambda r: seen.append(r) or playing(HELLO)(r), **options)).run("go")
    return seen[0]


async def test_string_model_reads_variables_at_request_time(monkeypatch):
    """An agent made at import time sees variables set later, stray whitespace removed."""
    agent = Agent("openai-chat:llama3:8b")
    async with serving(whole(HELLO)) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/\n")
        monkeypatch.setenv("OPENAI_API_KEY", f"\ufeff {KEY}\r\n")
        assert (await agent.run("go")).text == "hello"
    assert agent.model.name == "llama3:8b"
    assert server.requests[0].target == b"/v1/chat/completions"
    assert dict(server.requests[0].headers)[b"authorization"].decode() == f"Bearer {KEY}"


@pytest.mark.parametrize(
    ("options", "host", "authorization"),
    [
        ({"base_url": None}, "api.openai.com", f"Bearer {KEY}"),
        ({"base_url": None, "api_key": "mine\n"}, "api.openai.com", "Bearer mine"),
        ({}, "localhost", None),
        ({"base_url": "http://a:b%40@localhost"}, "localhost", "Basic YTpiQA=="),
        ({"api_key": "mine", "extra_headers": {"Authorization": "Own"}}, "localhost", "Own"),
    ],
)
async def test_which_key_goes_where(options, host, authorization, monkeypatch):
    """The variable's key never goes to a base_url= argument."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    request = await request_from(**options)
    assert (request.url.host, request.headers.get("authorization")) == (host, authorization)


@pytest.mark.parametrize("base_url", [None, "https://api.openai.com/v1"])
async def test_missing_key_fails_before_any_request(base_url):
    """The error names the variable."""
    with pytest.raises(ModelError, match="OPENAI_API_KEY") as caught:
        await Agent(mocked(pytest.fail, base_url=base_url)).run("go")
    assert caught.value.kind == "auth"


async def test_options_reach_the_request():
    """A base URL keeps its query, and httpx's own timeout is off."""
    request = await request_from(
        base_url="http://localhost/x/?api-version=1", temperature=0, extra_body={"top_p": 0.5}
    )
    assert request.url == "http://localhost/x/chat/completions?api-version=1"
    assert json.loads(request.content).items() >= {"temperature": 0, "top_p": 0.5}.items()
    assert set(request.extensions["timeout"].values()) == {None}


@pytest.mark.parametrize(
    ("base_url", "field"), [(None, "max_completion_tokens"), ("http://localhost", "max_tokens")]
)
async def test_dialect_follows_the_host(base_url, field):
    """OpenAI and other servers name the token limit differently."""
    request = await request_from(base_url=base_url, api_key=KEY, max_tokens=5)
    assert json.loads(request.content)[field] == 5


async def test_callers_client_follows_no_redirect():
    """Its own headers are sent, but a redirect could carry a key elsewhere."""
    seen = []

    def redirect(request):
        seen.append(request.headers["x-mine"])
        return httpx.Response(307, headers={"location": "http://localhost/other"})

    transport = httpx.MockTransport(redirect)
    client = httpx.AsyncClient(transport=transport, follow_redirects=True, headers={"x-mine": "1"})
    with pytest.raises(ModelError, match="redirect"):
        await Agent(OpenAIChat("m", base_url="http://localhost", client=client)).run("go")
    assert seen == ["1"]
    await client.aclose()
    with pytest.raises(ConfigError, match="closed"):
        await Agent(OpenAIChat("m", base_url="http://localhost", client=client)).run("go")


SECRETS = [KEY, "header-token", "url-password", "query-secret", "tiny"]
SECRETS += [KEY[:15], base64.b64encode(b"me:url-password").decode()]
ECHO = json.dumps({"error": {"message": " ".join(SECRETS), "code": KEY}}).encode()


@pytest.mark.parametrize(
    "handler",
    [
        playing(ECHO, status=401, headers={"x-request-id": KEY}),
        playing(b"data: " + ECHO + b"\n\n"),
        playing(httpx.ReadError(ECHO.decode())),
    ],
)
async def test_secrets_stay_hidden(handler, caplog):
    """Not in a repr, an event, a log or an error, though the server echoes them."""
    caplog.set_level(logging.DEBUG, logger="agentloop")
    model = mocked(
        handler,
        base_url="http://me:url-password@localhost/v1?key=query-secret",
        api_key=KEY,
        extra_headers={"X-Auth": "Bearer header-token", "X-Short": "tiny"},
        retry=ONCE,
    )
    with pytest.raises(ModelError, match="hidden") as caught:
        async with Agent(model).open_turn("go") as turn:
            events = [event async for event in turn]
    error = caught.value
    assert error.__cause__ is error.__context__ is None
    shown = repr([Agent(model), events, error, vars(error), traceback.format_exception(error)])
    assert [secret for secret in SECRETS if secret in shown + caplog.text] == []


@pytest.mark.parametrize(
    "options",
    [
        {"base_url": "localhost:8080"},
        {"base_url": ""},
        {"base_url": "http://me:hunter2@localhost:port"},
        {"api_key": "hunter2\nmore"},
        {"api_key": "hunter2é"},
        {"extra_headers": {"x": "hunter2\r\ny: z"}},
        {"extra_headers": {"x: hunter2": ""}},
        {"extra_body": {"x": object()}},
        {"retry": 3},
        {"client": "client"},
        {"idle_timeout": 0},
        {"progress_timeout": None},
        {"max_tokens": 0},
        {"temperature": float("nan")},
    ],
)
def test_bad_option_is_named(options):
    """It fails when the model is made, and quotes no secret."""
    with pytest.raises(ConfigError) as caught:
        OpenAIChat("m", **options)
    assert next(iter(options)) in caught.value.next_action
    assert "hunter2" not in str(caught.value)
    assert caught.value.__context__ is None


def test_retry_needs_an_attempt():
    """The first try counts, so zero cannot work."""
    with pytest.raises(ConfigError, match="attempts"):
        Retry(attempts=0)


@pytest.mark.parametrize("model", ["gpt", "nobody:gpt", "openai-chat:", None, OpenAIChat])
def test_unusable_model_lists_what_works(model):
    """It fails when the agent is made."""
    with pytest.raises(ConfigError, match=r"PROVIDER:NAME.*anthropic"):
        Agent(model)


@pytest.mark.parametrize("missing", [None, ""])
async def test_a_missing_key_is_not_replaced_by_the_variable(missing, monkeypatch):
    """As with `api_key=keys.get(tenant)`. The server's refusal then says that none was sent."""
    async with open_model_server(ModelError("Who are you?", kind="auth"), "hello") as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.base_url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        with pytest.raises(ModelError, match="No key was sent"):
            await Agent(OpenAIChat("m", api_key=missing)).run("go")
        await Agent(OpenAIChat("m")).run("go")
    assert [each.get("authorization") for each in server.headers] == [None, f"Bearer {KEY}"]
