"""Where Bedrock's requests go, and how they are signed."""

import http.server
import json
import logging
import shlex
import subprocess
import sys
import threading

import botocore.auth
import httpx
import pytest
import trio
from botocore.credentials import AssumeRoleCredentialFetcher, Credentials, RefreshableCredentials
from botocore.session import Session
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agentloop import Agent, ConfigError, Limits, ModelError
from agentloop.models import Bedrock, Retry, make_model
from agentloop.otel import Tracing
from tests.wire.converse import delta, ending, frames

NAME = "us.amazon.nova-pro-v1:0"
ARN = "arn:aws:bedrock:eu-west-3:123456789012:application-inference-profile/abc"
SECRET, TOKEN = "secret-key-for-tests", "session-token-for-tests"
USAGE = {"metadata": {"usage": {"inputTokens": 1_000_000, "outputTokens": 0}}}
REPLY = frames(delta(text="Done."), ending(), USAGE)


@pytest.fixture(autouse=True)
def own_files(monkeypatch, tmp_path):
    """Files of its own also give each test credentials that no other test has cached."""
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))


@pytest.fixture
def keys(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_SESSION_TOKEN", TOKEN)


@pytest.fixture
def server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            made.seen.append((self.path, self.headers, body))
            status, reply = made.answer(self)
            self.send_response(status)
            self.send_header("content-type", "application/vnd.amazon.eventstream")
            self.send_header("content-length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as made:
        made.seen, made.url = [], f"http://127.0.0.1:{made.server_port}"
        made.answer = lambda _: (200, REPLY)
        monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", made.url)
        threading.Thread(target=made.serve_forever, args=[0.01]).start()
        yield made
        made.shutdown()


async def sent(name=NAME, *, answer=lambda _: httpx.Response(200, content=REPLY), **options):
    """The request, which a mock transport keeps from leaving."""
    seen = []
    transport = httpx.MockTransport(lambda request: seen.append(request) or answer(request))
    async with httpx.AsyncClient(transport=transport) as client:
        await Agent(Bedrock(name, client=client, retry=Retry(attempts=1), **options)).run("go")
    return seen[0]


@pytest.mark.parametrize("name", [NAME, ARN])
def test_botocores_client_signs_the_same_request_alike(name, server, keys, monkeypatch):
    """Given our body and Accept header, its path and its signature are ours."""
    now = botocore.auth.get_current_datetime()
    monkeypatch.setattr(botocore.auth, "get_current_datetime", lambda: now)
    url = f"{server.url}/private"
    model = Bedrock(name, region="eu-west-3", base_url=url, credentials=Session())
    assert trio.run(Agent(model).run, "é").text == "Done."
    path, headers, body = server.seen[0]

    def as_ours(request, **_):
        assert json.loads(request.data) == json.loads(body)
        request.data, request.headers["accept"] = body, headers["accept"]

    client = Session().create_client("bedrock-runtime", "eu-west-3", endpoint_url=url)
    client.meta.events.register("before-sign", as_ours)
    list(client.converse_stream(modelId=name, **json.loads(body))["stream"])
    client.close()
    their_path, theirs, _ = server.seen[1]
    assert (path, headers["authorization"]) == (their_path, theirs["authorization"])
    assert headers["x-amz-security-token"] == TOKEN


async def test_the_region_comes_from_the_most_specific_place(keys, monkeypatch, tmp_path):
    """The host and the signature agree on it."""

    async def check(region, name=NAME, /, **options):
        request = await sent(name, **options)
        assert f"bedrock-runtime.{region}." in request.url.host
        assert f"/{region}/bedrock/" in request.headers["authorization"]
        return request.url.host

    with pytest.raises(ConfigError, match="Set AWS_REGION or pass region="):
        await sent()
    (tmp_path / "config").write_text("[default]\nregion = ca-central-1\n")
    await check("ca-central-1")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-2")
    await check("us-east-2")
    monkeypatch.setenv("AWS_REGION", "us-gov-west-1")
    await check("us-gov-west-1")
    await check("eu-west-3", ARN)
    await check("sa-east-1", base_url="https://vpce-1.bedrock-runtime.sa-east-1.vpce.amazonaws.com")
    assert (await check("cn-north-1", region="cn-north-1")).endswith(".amazonaws.com.cn")
    with pytest.raises(ConfigError, match="to an AWS region"):
        Bedrock(NAME, region="example.test/")


async def test_which_credential_is_sent(keys, monkeypatch):
    """A key wins, the variable's never goes to a base_url=, and `None` borrows nothing."""
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "from-variable")
    assert (await sent()).headers["authorization"] == "Bearer from-variable"
    assert (await sent(api_key=lambda: "asked")).headers["authorization"] == "Bearer asked"
    assert "authorization" not in (await sent(api_key=None)).headers
    for base_url in None, "https://gateway.example":
        request = await sent(base_url=base_url, credentials=Credentials("GIVEN", "secret"))
        assert "=GIVEN/" in request.headers["authorization"]
    for options in {"credentials": "key"}, {"credentials": Session(), "api_key": "key"}:
        with pytest.raises(ConfigError, match="credentials="):
            Bedrock(NAME, **options)


@pytest.mark.parametrize(
    ("url", "is_signed"),
    [
        ("https://bedrock-runtime.us-east-1.amazonaws.com:443/", True),
        ("https://bedrock-runtime-fips.us-gov-west-1.api.aws", True),
        ("https://vpce-0a-4e-us-east-1a.bedrock-runtime.us-east-1.vpce.amazonaws.com", True),
        ("http://ours.example/bedrock/", True),
        ("http://ours.example/other", False),
        ("http://bedrock-runtime.us-east-1.amazonaws.com", False),
        ("https://bedrock-runtime.us-east-1.amazonaws.com:8443", False),
        ("https://bedrock-runtime.us-east-1.amazonaws.com.example", False),
        ("https://bedrock-runtime.us-east-1.amazonaws.com@gateway.example", False),
        ("https://gateway.example/bedrock-runtime.us-east-1.amazonaws.com", False),
        ("https://bedrock-runtime.s3-us-west-2.amazonaws.com", False),
        ("https://bedrock-runtime.us-east-1.s3.amazonaws.com", False),
        ("https://a1.execute-api.us-east-1.amazonaws.com", False),
        ("https://vpce-0a.vpce-svc-1b.us-east-1.vpce.amazonaws.com", False),
    ],
)
async def test_found_credentials_go_only_to_bedrock(url, is_signed, keys, monkeypatch):
    """Or to the URL in its variable. The variable's key goes to no base_url= at all."""
    monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "http://ours.example/bedrock")
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "from-variable")
    headers = str((await sent(region="us-east-1", base_url=url)).headers.raw)
    assert ("AKIDEXAMPLE" in headers, TOKEN in headers) == (is_signed, is_signed)
    assert "from-variable" not in headers


async def test_an_unsigned_request_that_is_refused_says_why(keys):
    """The remedy names the option."""
    options = {"base_url": "https://gateway.example", "answer": lambda _: httpx.Response(403)}
    with pytest.raises(ModelError, match="pass credentials="):
        await sent(**options)


async def test_fips_is_honoured(keys, monkeypatch):
    """As AWS's own clients do."""
    monkeypatch.setenv("AWS_USE_FIPS_ENDPOINT", "true")
    host = (await sent(region="us-east-1")).url.host
    assert host == "bedrock-runtime-fips.us-east-1.amazonaws.com"


async def test_what_is_missing_is_named(monkeypatch):
    """A key needs no botocore."""
    with pytest.raises(ModelError, match=r"No AWS credentials.*AWS_ACCESS_KEY_ID") as caught:
        await sent(region="us-east-1")
    assert caught.value.kind == "auth"
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    with pytest.raises(ConfigError, match=r"agentloop\[bedrock\]"):
        await sent(region="us-east-1")
    await sent(region="us-east-1", api_key="key-for-tests")


async def test_an_echoed_signature_leaks_nothing(keys, caplog):
    """AWS quotes the request that it expected, with the session token in it."""
    caplog.set_level(logging.DEBUG)

    def refuse(request):
        return httpx.Response(403, json={"message": f"Expected {dict(request.headers)}"})

    with pytest.raises(ModelError, match="x-amz-security-token") as caught:
        await sent(region="us-east-1", answer=refuse)
    said = f"{caught.value} {caught.value.details} {caplog.text}"
    assert not [each for each in (TOKEN, SECRET, "No key was sent") if each in said]


async def test_refused_keys_are_looked_for_again(tmp_path):
    """A new sign-in rewrites the file while the program runs."""
    profile = "[default]\naws_access_key_id = {}\naws_secret_access_key = secret\n"
    (tmp_path / "credentials").write_text(profile.format("OLD"))
    with pytest.raises(ModelError):
        await sent(region="us-east-1", answer=lambda _: httpx.Response(403))
    (tmp_path / "credentials").write_text(profile.format("NEW"))
    assert "=NEW/" in (await sent(region="us-east-1")).headers["authorization"]


@pytest.mark.parametrize("expires", [False, True])
async def test_a_credential_process_runs_once_for_many_turns(expires, tmp_path):
    """And again once its keys near their end. Each turn here has a model of its own."""
    (script := tmp_path / "issue.py").write_text(
        "import datetime as d, json, sys\n"
        "print(file=open(sys.argv[0] + '.runs', 'a'), flush=True)\n"
        f"end = d.datetime.now(d.UTC) + d.timedelta(minutes={5 if expires else 60})\n"
        "print(json.dumps(dict(Version=1, AccessKeyId='A', SecretAccessKey='secret',"
        " Expiration=end.isoformat())))"
    )
    command = shlex.join([sys.executable, "-S", str(script)])
    (tmp_path / "config").write_text(f"[default]\ncredential_process = {command}\n")
    async with trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(lambda: sent(region="us-east-1"))
    runs = tmp_path / "issue.py.runs"
    before = len(runs.read_text())
    assert before == 1 or expires
    await sent(region="us-east-1")
    assert len(runs.read_text()) == before + expires


async def test_keys_that_were_renewed_in_their_file_fail_no_turn(server, tmp_path):
    """Keys that are still refused cost one more request, and no more."""
    profile = "[default]\naws_access_key_id = {}\naws_secret_access_key = secret\n"
    expired = 403, b'{"message": "The security token included in the request is expired"}'
    agent = Agent(Bedrock(NAME, region="us-east-1", retry=Retry(attempts=1)))
    (tmp_path / "credentials").write_text(profile.format("OLD"))
    await agent.run("go")
    (tmp_path / "credentials").write_text(profile.format("NEW"))
    server.answer = lambda asked: expired if "=OLD/" in str(asked.headers) else (200, REPLY)
    assert (await agent.run("go")).text == "Done."
    server.answer = lambda _: expired
    with pytest.raises(ModelError, match="expired"):
        await agent.run("go")
    assert len(server.seen) == 5


async def test_keys_are_made_fit_for_a_header(keys, server, monkeypatch):
    """A file's last line break is dropped, and what cannot be sent is named but not quoted."""
    agent = Agent(Bedrock(NAME, region="us-east-1", retry=Retry(attempts=1)))
    monkeypatch.setenv("AWS_SESSION_TOKEN", f"{TOKEN}\n")
    await agent.run("go")
    assert server.seen[0][1]["x-amz-security-token"] == TOKEN
    monkeypatch.setenv("AWS_SESSION_TOKEN", f"{TOKEN}é")
    with pytest.raises(ConfigError, match="AWS session token") as caught:
        await agent.run("go")
    assert TOKEN not in repr(caught.value)


@pytest.fixture
def role(server, tmp_path, monkeypatch):
    """An agent whose profile assumes a role. `server.issue` answers as STS."""
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", f"{server.url}/sts")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    (tmp_path / "config").write_text(
        "[default]\nrole_arn = arn:aws:iam::123456789012:role/agent\nsource_profile = own\n"
        f"[profile own]\naws_access_key_id = OLD\naws_secret_access_key = {SECRET}\n"
    )
    server.answer = lambda asked: server.issue(asked) if "/sts" in asked.path else (200, REPLY)
    return Agent(Bedrock(NAME, region="eu-west-3", retry=Retry(attempts=1)))


def granted(year):
    return 200, (
        "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>ROLE</AccessKeyId>"
        f"<SecretAccessKey>{SECRET}</SecretAccessKey><SessionToken>{TOKEN}</SessionToken>"
        f"<Expiration>{year}-01-01T00:00:00Z</Expiration>"
        "</Credentials></AssumeRoleResult></AssumeRoleResponse>"
    ).encode()


def refused(status, code):
    error = f"<Error><Code>{code}</Code><Message>{TOKEN}</Message></Error>"
    return status, f"<ErrorResponse>{error}</ErrorResponse>".encode()


async def test_a_role_is_assumed_with_only_the_models_region(role, server, caplog):
    """No log shows the keys that STS gave."""
    caplog.set_level(logging.DEBUG)
    server.issue = lambda _: granted(2999)
    await role.run("go")
    assert "=ROLE/" in server.seen[1][1]["authorization"]
    assert TOKEN not in caplog.text
    assert SECRET not in caplog.text


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [(403, "AccessDenied", "auth"), (400, "Throttling", "server"), (503, "Unavailable", "server")],
)
async def test_an_issuers_refusal_gives_its_code_alone(role, server, status, code, kind):
    """What may pass by itself has a kind that is tried again."""
    server.issue = lambda _: refused(status, code)
    with pytest.raises(ModelError, match=code) as caught:
        await role.run("go")
    assert (caught.value.kind, TOKEN in repr(caught.value)) == (kind, False)


async def test_an_issuer_that_is_down_is_a_network_error(role, monkeypatch):
    """So it is tried again, and nobody is told to sign in."""
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", "http://127.0.0.1:1")
    with pytest.raises(ModelError) as caught:
        await role.run("go")
    assert caught.value.kind == "network"


async def test_a_new_sign_in_mends_a_role_that_cannot_be_renewed(
    role, server, tmp_path, monkeypatch
):
    """The keys that assumed the role may no longer, and the file now holds others."""
    server.issue = lambda _: granted(2999)
    await role.run("go")
    monkeypatch.setattr(RefreshableCredentials, "refresh_needed", lambda *_: True)
    monkeypatch.setattr(AssumeRoleCredentialFetcher, "_is_expired", lambda *_: True)
    server.issue = lambda asked: (
        refused(403, "AccessDenied") if "=OLD/" in str(asked.headers) else granted(2999)
    )
    with pytest.raises(ModelError, match="AccessDenied"):
        await role.run("go")
    (tmp_path / "config").write_text((tmp_path / "config").read_text().replace("OLD", "NEW"))
    assert (await role.run("go")).text == "Done."


async def test_the_listed_price_is_awss(server):
    """genai-prices has its own name for the provider."""
    pytest.importorskip("genai_prices")
    model = make_model(f"bedrock:{NAME}", base_url=server.url, api_key="key-for-tests")
    result = await Agent(model, limits=Limits(max_cost=100)).run("go")
    assert result.usage.cost > 0


async def test_a_trace_names_the_provider(server):
    """The name is that of OpenTelemetry's conventions."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    model = Bedrock(NAME, base_url=server.url, api_key="key-for-tests")
    await Agent(model, hooks=[Tracing(tracer_provider=provider)]).run("go")
    assert exporter.get_finished_spans()[0].attributes["gen_ai.provider.name"] == "aws.bedrock"


def test_the_command_line(server, keys, monkeypatch):
    """With --base-url, the prefix still names the format."""
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    arguments = ["run", "--model", f"bedrock:{NAME}", "--base-url", server.url, "go"]
    done = subprocess.run(
        [sys.executable, "-m", "agentloop", *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == "Done.", done.stderr
    assert server.seen[0][1]["authorization"].startswith("AWS4")
