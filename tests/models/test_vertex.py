"""Vertex AI, beside the vendors' SDKs, with google-auth and a token server on loopback."""

import asyncio
import logging
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
import trio
from google.oauth2 import credentials as user_account
from google.oauth2 import service_account
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agentloop import Agent, ConfigError, Limits, ModelError
from agentloop.models import Vertex, WebSearch
from agentloop.otel import Tracing
from tests.models.google_cloud import TOKEN, serving_cloud
from tests.models.servers import ONCE, SSE
from tests.wire.harness import FORMATS, sse

GEMINI, CLAUDE = "gemini-2.5-flash", "claude-sonnet-4-5@20250929"


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    with serving_cloud(tmp_path / "key.json") as cloud:
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(cloud.key_file))
        monkeypatch.setenv("GOOGLE_VERTEX_BASE_URL", cloud.url)
        monkeypatch.setenv("ANTHROPIC_VERTEX_BASE_URL", f"{cloud.url}/v1")
        yield cloud


async def weather(city: str) -> str:
    """Look outside."""
    return "Rain."


def tokens(cloud):
    return [
        each.headers["authorization"].removeprefix(f"Bearer {TOKEN}") for each in cloud.requests
    ]


async def failure(model, error=ModelError):
    with pytest.raises(error) as caught:
        await Agent(model).run("Hi")
    return caught.value


def shown(error):
    return f"{''.join(traceback.format_exception(error))}{error.details}{error.__context__}"


async def sent_by(name, **options):
    """The request of a turn that reaches no socket."""
    sent, wire = [], FORMATS["anthropic" if "claude" in name else "gemini"]

    def handler(request):
        sent.append(request)
        return httpx.Response(200, headers=SSE, content=wire.last_reply)

    async with httpx.AsyncClient(transport=httpx.MockTransport(handler)) as client:
        await Agent(Vertex(name, client=client, **{"api_key": "t", **options})).run("Hi")
    return sent[0]


@pytest.mark.parametrize(
    ("url", "gets_token"),
    [
        ("https://aiplatform.googleapis.com", True),
        ("https://us-east5-aiplatform.mtls.googleapis.com/v1", True),
        ("https://aiplatform.eu.rep.googleapis.com", True),
        ("https://us-central1-aiplatform-shop.p.googleapis.com", True),
        ("http://aiplatform.googleapis.com", False),
        ("https://aiplatform.googleapis.com.example", False),
        ("https://aiplatform.googleapis.com@gateway.example", False),
        ("https://my-aiplatform.storage.googleapis.com", False),
        ("https://storage.googleapis.com/aiplatform.googleapis.com", False),
    ],
)
async def test_found_credentials_go_only_to_vertex(cloud, url, gets_token):
    """Those that are given go anywhere."""
    options = {"base_url": url, "project": "p", "api_key": ...}
    assert (TOKEN in str((await sent_by(GEMINI, **options)).headers.raw)) == gets_token
    request = await sent_by(GEMINI, credentials=user_account.Credentials("given"), **options)
    assert request.headers["authorization"] == "Bearer given"


@pytest.mark.parametrize(
    "name", [GEMINI, f"google/{GEMINI}", "projects/9/locations/europe-west4/endpoints/7"]
)
def test_gemini_is_asked_as_googles_sdk_asks(cloud, monkeypatch, name):
    """The URL, the token, the quota project and the body are the SDK's."""
    from google import genai

    monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "payer")
    model = Vertex(name, project="p", location="europe-west4", max_tokens=9, temperature=0.5)
    assert Agent(model, instructions="Be brief.", tools=[weather]).run_sync("Hi").text == "Done."
    (declared,) = cloud.requests[0].body["tools"][0]["functionDeclarations"]
    tool = {"name": "weather", "description": "Look outside."}
    tool["parameters_json_schema"] = declared["parametersJsonSchema"]
    config = {"system_instruction": "Be brief.", "max_output_tokens": 9, "temperature": 0.5}
    config["tools"] = [{"function_declarations": [tool]}]
    with genai.Client(vertexai=True, project="p", location="europe-west4") as client:
        list(client.models.generate_content_stream(model=name, contents="Hi", config=config))
    ours, theirs = cloud.requests
    assert ours.url == theirs.url
    assert tokens(cloud) == ["1", "2"]
    assert ours.headers["x-goog-user-project"] == theirs.headers["x-goog-user-project"] == "payer"
    assert "x-goog-api-key" not in ours.headers
    del theirs.body["systemInstruction"]["role"]  # which the API ignores
    (declared,) = theirs.body["tools"][0]["functionDeclarations"]
    if "parameters_json_schema" in declared:  # the API takes either spelling
        declared["parametersJsonSchema"] = declared.pop("parameters_json_schema")
    assert ours.body == theirs.body


def test_claude_is_asked_as_anthropics_sdk_asks(cloud, monkeypatch):
    """The SDK's variables are read, and the URL and the body are the SDK's."""
    from anthropic import AnthropicVertex

    monkeypatch.setenv("CLOUD_ML_REGION", "us-east5")
    monkeypatch.setenv("ANTHROPIC_VERTEX_PROJECT_ID", "example.com:p")
    model = Vertex(CLAUDE, max_tokens=9, cache=True)
    assert Agent(model, instructions="Be brief.", tools=[weather]).run_sync("Hi").text == "Done."
    schema = cloud.requests[0].body["tools"][0]["input_schema"]
    marked = {"type": "text", "cache_control": {"type": "ephemeral", "ttl": "5m"}}
    with AnthropicVertex() as client:
        client.messages.create(
            model=CLAUDE,
            max_tokens=9,
            stream=True,
            system=[{"text": "Be brief.", **marked}],
            messages=[{"role": "user", "content": [{"text": "Hi", **marked}]}],
            tools=[{"name": "weather", "description": "Look outside.", "input_schema": schema}],
        ).close()
    ours, theirs = cloud.requests
    # Our encoder writes the first version of the API, as it does for Anthropic's own host.
    assert ours.body.pop("anthropic_version") == "vertex-2023-10-16"
    del theirs.body["anthropic_version"]
    assert (ours.url, ours.body) == (theirs.url, theirs.body)
    assert tokens(cloud) == ["1", "2"]
    assert ours.headers.get("anthropic-version") == theirs.headers.get("anthropic-version")
    assert "x-api-key" not in ours.headers


@pytest.mark.parametrize("location", ["global", "us", "eu", "asia-east1"])
async def test_each_location_has_the_sdks_host(location):
    """Both SDKs are only asked where they would send."""
    from anthropic import AnthropicVertex
    from google import genai

    with AnthropicVertex(region=location, project_id="p", access_token="t") as client:
        claude_root = str(client.base_url)
    with genai.Client(vertexai=True, project="p", location=location) as client:
        options = client._api_client.get_read_only_http_options()
    gemini_root = f"{options['base_url']}{options['api_version']}/"
    for name, root in [(CLAUDE, claude_root), (GEMINI, gemini_root)]:
        request = await sent_by(name, project="p", location=location)
        assert str(request.url).startswith(f"{root}projects/p/locations/{location}/publishers/")


def test_claudes_search_comes_with_its_flag(cloud):
    """It is added to the user's own."""
    model = Vertex(CLAUDE, project="p", extra_headers={"anthropic-beta": "mine"})
    Agent(model, tools=[WebSearch()]).run_sync("Hi")
    (request,) = cloud.requests
    assert request.headers["anthropic-beta"] == "mine,web-search-2025-03-05"
    assert [tool["name"] for tool in request.body["tools"]] == ["web_search"]


async def test_a_name_stays_in_the_path():
    """Nothing in a name becomes a query or a fragment."""
    url = (await sent_by("a?b#c d", project="p")).url
    assert url.raw_path.endswith(b"/models/a%3Fb%23c%20d:streamGenerateContent?alt=sse")


@pytest.mark.parametrize(
    "options",
    [
        {"location": "example.com/"},
        {"project": "a/../b"},
        {"quota_project": "a\nb"},
        {"credentials": "key.json"},
        {"provider": "gemini"},
        {"name": "../m"},
    ],
)
def test_a_setting_that_cannot_work_is_named(options):
    """It is refused before anything is sent."""
    with pytest.raises(ConfigError, match=f"^{next(iter(options))}="):
        Vertex(**{"name": GEMINI, **options})


def test_one_refresh_serves_every_turn_thread_and_run(cloud):
    """Turns of several models, on Trio and asyncio in several threads, share one token."""

    async def many(name):
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(Agent(f"vertex:{name}").run, "Hi")
            await trio.testing.wait_all_tasks_blocked()
            if name == GEMINI:
                cloud.may_issue.set()

    cloud.may_issue.clear()
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(trio.run, many, CLAUDE)]
        runs.append(pool.submit(asyncio.run, Agent(f"vertex:{GEMINI}").run("Hi")))
        assert cloud.asked.wait(10)
        trio.run(many, GEMINI)
        [run.result() for run in runs]
    assert tokens(cloud) == ["1"] * 11
    assert len(cloud.grants) == 1
    assert all("/projects/from-file/locations/global/" in each.url for each in cloud.requests)


async def test_a_stop_leaves_the_refresh_to_the_others(cloud):
    """The turn that began a refresh ends at once, and another gets that refresh's token."""
    agent = Agent(f"vertex:{GEMINI}")
    cloud.may_issue.clear()
    async with agent.open_turn("Hi") as first:
        assert await trio.to_thread.run_sync(cloud.asked.wait, 10)
        async with agent.open_turn("Hi") as second:
            await trio.testing.wait_all_tasks_blocked()
            first.stop()
            assert (await first.wait()).status == "stopped"
            cloud.may_issue.set()
            assert (await second.wait()).text == "Done."
    assert (tokens(cloud), len(cloud.grants)) == (["1"], 1)


async def test_a_refresh_that_hangs_is_given_up_and_replaced(cloud, mock_clock):
    """The turn fails at `connect_timeout`, and the next does not wait for the same refresh."""
    model = Vertex(GEMINI, retry=ONCE)
    cloud.may_issue.clear()

    async def time_out():
        assert "Google's credentials in 30 s" in (await failure(model)).message

    for _ in range(2):
        cloud.asked.clear()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(time_out)
            assert await trio.to_thread.run_sync(cloud.asked.wait, 10)
            mock_clock.jump(30)
    assert len(cloud.grants) == 2


async def test_a_hung_refresh_is_replaced_though_no_turn_waited_it_out(cloud, monkeypatch):
    """Turns with short deadlines would otherwise all join it, for good."""
    cloud.may_issue.clear()
    for _ in range(2):
        cloud.asked.clear()
        async with Agent(f"vertex:{GEMINI}").open_turn("Hi") as turn:
            assert await trio.to_thread.run_sync(cloud.asked.wait, 5)
            turn.stop()
        later = SimpleNamespace(monotonic=lambda: time.monotonic() + 31)
        monkeypatch.setattr("agentloop.models._credentials.time", later)
    assert len(cloud.grants) == 2


async def test_models_with_the_same_credentials_share_a_token(cloud):
    """A server may make a model for each request."""
    account = service_account.Credentials.from_service_account_file(cloud.key_file)
    for model in [Vertex(name, credentials=account) for name in (GEMINI, CLAUDE, GEMINI)]:
        await Agent(model).run("Hi")
    assert tokens(cloud) == ["1"] * 3


async def test_a_token_near_its_end_is_renewed(cloud):
    """One that lasts is kept."""
    for cloud.lifetime in (60, 3600, 3600):
        await Agent(f"vertex:{GEMINI}").run("Hi")
    assert tokens(cloud) == ["1", "2", "2"]


async def test_a_401_refreshes_once(cloud, caplog):
    """A revoked token costs no attempt. A second refusal is raised, with no token anywhere."""
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "google")
    model = Vertex(CLAUDE, retry=ONCE)
    cloud.refuse = lambda bearer: bearer.endswith("1") and 401
    assert (await Agent(model).run("Hi")).text == "Done."
    cloud.refuse = lambda _: 401
    error = await failure(model)
    assert tokens(cloud) == ["1", "2", "2", "3"]
    assert (error.kind, "gcloud auth" in error.next_action) == ("auth", True)
    assert TOKEN not in f"{shown(error)}{caplog.text}{[vars(x) for x in caplog.records]}{model!r}"


@pytest.mark.parametrize(("status", "advice"), [(403, "aiplatform.user"), (404, "/from-file/")])
async def test_other_refusals_say_what_to_check(cloud, status, advice):
    """They cause no refresh."""
    cloud.refuse = lambda _: status
    assert advice in (await failure(f"vertex:{GEMINI}")).next_action
    assert tokens(cloud) == ["1"]


async def test_credentials_of_your_own(cloud, monkeypatch):
    """They are scoped and refreshed, and a token that is still valid is used as it is."""
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    account = service_account.Credentials.from_service_account_file(cloud.key_file)
    await Agent(Vertex(GEMINI, credentials=account, quota_project="payer")).run("Hi")
    user = user_account.Credentials(f"{TOKEN}mine")
    await Agent(Vertex(GEMINI, credentials=user, project="p")).run("Hi")
    assert tokens(cloud) == ["1", "mine"]
    assert cloud.requests[0].headers["x-goog-user-project"] == "payer"


async def test_an_api_key_replaces_the_credentials(cloud):
    """`None` is no token, so a tenant who lacks one is never given the operator's."""
    for key in (lambda: "t", None):
        await Agent(Vertex(GEMINI, project="p", api_key=key)).run("Hi")
    assert [each.headers.get("authorization") for each in cloud.requests] == ["Bearer t", None]
    assert not cloud.grants


async def test_a_refused_grant_gives_its_code_alone(cloud):
    """The token server's words may quote a secret. The failure is not kept for later turns."""
    cloud.token_error = 400, {"error": "invalid_grant", "error_description": f"{TOKEN}0"}
    error = await failure(f"vertex:{GEMINI}")
    assert (error.kind, "invalid_grant" in error.message) == ("auth", True)
    assert TOKEN not in shown(error)
    cloud.token_error = None
    assert (await Agent(f"vertex:{GEMINI}").run("Hi")).text == "Done."


async def test_what_is_missing_is_named(cloud, monkeypatch):
    """The project, the token server, a readable key file, any credentials, and the extra."""
    model = Vertex(GEMINI, retry=ONCE)
    cloud.write_key_file(token_uri="http://127.0.0.1:1/token")
    assert (await failure(model)).kind == "network"
    cloud.write_key_file(project_id=None)
    assert "GOOGLE_CLOUD_PROJECT" in (await failure(model, ConfigError)).next_action
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", f'{{"private_key": "{TOKEN}"}}')
    error = await failure(model)
    assert "GOOGLE_APPLICATION_CREDENTIALS names is missing" in error.message
    assert TOKEN not in shown(error)
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    assert "No Google credentials were found. Run `gcloud" in str(await failure(model))
    monkeypatch.setitem(sys.modules, "google.auth", None)
    assert "agentloop[vertex]" in (await failure(model, ConfigError)).next_action


@pytest.mark.parametrize("name", [GEMINI, f"publishers/google/models/{GEMINI}"])
async def test_its_models_have_listed_prices(name):
    """A million tokens of Gemini 2.5 Flash's input cost 30 cents."""
    candidate = {"content": {"parts": [{"text": "Done."}]}, "finishReason": "STOP"}
    usage = {"promptTokenCount": 10**6, "candidatesTokenCount": 2}
    body = sse({"candidates": [candidate], "usageMetadata": usage})
    transport = httpx.MockTransport(lambda _: httpx.Response(200, headers=SSE, content=body))
    async with httpx.AsyncClient(transport=transport) as client:
        model = Vertex(name, project="p", api_key="t", client=client)
        result = await Agent(model, limits=Limits(max_cost=1)).run("Hi")
    assert result.usage.cost == pytest.approx(0.3, abs=1e-4)


@pytest.mark.parametrize("name", [GEMINI, CLAUDE])
async def test_a_full_quota_is_tried_again(name):
    """Vertex AI's streaming methods put an error in a list, and its quotas are by the minute."""
    said = "Quota exceeded for aiplatform.googleapis.com/online_prediction_requests_per_base_model."
    body = [{"error": {"code": 429, "message": said, "status": "RESOURCE_EXHAUSTED"}}]
    transport = httpx.MockTransport(lambda _: httpx.Response(429, json=body))
    async with httpx.AsyncClient(transport=transport) as client:
        error = await failure(Vertex(name, project="p", api_key="t", client=client, retry=ONCE))
    assert (error.kind, error.message.endswith(said)) == ("rate_limit", True)


async def test_a_trace_names_the_provider(cloud):
    """The name is that of OpenTelemetry's conventions."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    await Agent(f"vertex:{CLAUDE}", hooks=[Tracing(tracer_provider=provider)]).run("Hi")
    assert exporter.get_finished_spans()[0].attributes["gen_ai.provider.name"] == "gcp.vertex_ai"


def test_the_command_line(cloud):
    """`--model vertex:NAME` keeps its meaning beside `--base-url`."""
    command = ["run", "--model", f"vertex:{CLAUDE}", "--base-url", f"{cloud.url}/v1", "Hi"]
    done = subprocess.run(
        [sys.executable, "-m", "agentloop", *command],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == "Done.", done.stderr
    assert cloud.requests[0].url.startswith("/v1/projects/from-file/")
