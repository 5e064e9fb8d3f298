"""What differs between Bedrock's models, and what its replies hold besides text and calls."""

import base64
import json
import ssl

import httpx
import pytest
import trio
import trustme

from agentloop import (
    Agent,
    AssistantMessage,
    ConfigError,
    FilePart,
    HostedToolCalled,
    ImagePart,
    ModelError,
    UserMessage,
)
from agentloop.models import Bedrock, OpenAIChat, Retry
from tests.wire.converse import call, delta, ending, frames, start, stop, validate
from tests.wire.harness import read
from tests.wire.test_bedrock import CLAUDE, LLAMA, NOVA, POINT, look, looked, talk

DONE = frames(delta(text="Done."), ending())
FIELDS = "additionalModelRequestFields"


def whole(*content, reason="end_turn", **fields):
    return {"output": {"message": {"content": content}}, "stopReason": reason, **fields}


def hosted(name, answer, **options):
    """A model whose `answer(request, body)` gives a response, or the words of a refusal."""

    def handle(request):
        validate(body := json.loads(request.content))
        if isinstance(said := answer(request, body), str):
            return httpx.Response(400, json={"message": said})
        return said or httpx.Response(200, content=DONE)

    client = httpx.AsyncClient(transport=httpx.MockTransport(handle))
    options = {"api_key": "key-for-tests", "retry": Retry(attempts=1), **options}
    return Bedrock(name, region="us-east-1", client=client, **options)


@pytest.mark.parametrize(
    ("name", "base_url", "refusals"),
    [
        (LLAMA, None, 0),
        ("mistral.mistral-large-2407-v1:0", None, 0),
        ("acme.new-v1:0", None, 1),
        (LLAMA, "https://gateway.example/aws?team=a", 1),
    ],
)
async def test_tools_go_unstreamed_where_they_must(name, base_url, refusals):
    """A refusal is remembered, and requests without tools still stream."""
    paths = []

    def answer(request, body):
        paths.append(request.url.path.rpartition("/")[2])
        if paths[-1] == "converse-stream":
            return "toolConfig" in body and "This model doesn't support tool use in streaming mode."
        if len(body["messages"]) > 1:
            return httpx.Response(
                200, json=whole(*body["messages"][-1]["content"][0]["toolResult"]["content"])
            )
        use = {"toolUseId": "tooluse_1", "name": "look", "input": {"at": "x"}}
        return httpx.Response(200, json=whole({"toolUse": use}, reason="tool_use"))

    model = hosted(name, answer, base_url=base_url)
    assert (await Agent(model, tools=[look]).run("Look.")).output == "saw x"
    assert (await Agent(model).run("Hi.")).output == "Done."
    assert paths == ["converse-stream"] * refusals + ["converse"] * 2 + ["converse-stream"]


async def test_mistral_gets_ids_of_nine_characters():
    """Bedrock's own are longer."""
    played = await talk(
        name="mistral.mistral-large-3-675b-instruct", history=looked("a"), tools=[look]
    )
    assert len(played.requests[0]["messages"][1]["content"][0]["toolUse"]["toolUseId"]) == 9


@pytest.mark.parametrize(("name", "marked"), [(NOVA, [0]), (LLAMA, [])])
async def test_cache_points_go_only_where_they_are_taken(name, marked):
    """Nova has no hour's cache, and takes no point beside a result."""
    played = await talk(name=name, history=looked("a"), tools=[look], options={"cache": "1h"})
    (body,) = played.requests
    assert [n for n, each in enumerate(body["messages"]) if POINT in each["content"]] == marked
    assert json.dumps(body).count("cachePoint") == len(marked)


@pytest.mark.parametrize(
    ("name", "effort", "fields"),
    [
        ("openai.gpt-oss-20b-1:0", "none", {"reasoning_effort": "low"}),
        ("openai.gpt-oss-20b-1:0", "max", {"reasoning_effort": "high"}),
        ("us.openai.gpt-5.6-sol", "none", {"reasoning": {"effort": "none"}}),
        ("us.openai.gpt-6-astra", "none", {"reasoning": {"effort": "low"}}),
        ("us.xai.grok-4.6", "max", {"reasoning": {"effort": "xhigh"}}),
        ("qwen.qwen3-32b-v1:0", "xhigh", {"reasoning_config": "high"}),
        ("deepseek.v3.2", "low", {"reasoning_effort": "high"}),
        ("zai.glm-5.3", "none", {"reasoning_effort": "low"}),
        ("us.amazon.nova-pro-v1:0", "high", None),
        (LLAMA, "high", None),
    ],
)
async def test_an_effort_is_the_nearest_that_the_model_has(name, effort, fields):
    """A model that does not reason gets none."""
    (body,) = (await talk(name=name, options={"reasoning_effort": effort})).requests
    assert body.get(FIELDS) == fields


async def test_claude_drops_stale_thinking_and_takes_no_temperature():
    """The user's betas stay."""
    options = {"temperature": 0.5, "extra_body": {FIELDS: {"anthropic_beta": ["own"]}}}
    (body,) = (await talk(name="global.anthropic.claude-opus-5-5", options=options)).requests
    assert body[FIELDS] == {
        "thinking": {
            "type": "adaptive",
            "block_binding": {"prefix_mismatch_behavior": "drop_block"},
        },
        "anthropic_beta": ["own", "thinking-binding-controls-2026-08-01"],
    }
    assert "temperature" not in body["inferenceConfig"]


@pytest.mark.parametrize(
    ("kinds", "limit", "refusal"),
    [
        (("document",), 5, "You can't include more than 5 documents in a request."),
        (("image", "document"), 20, "too many images and documents: 24 + 8 > 20"),
    ],
)
async def test_past_a_limit_on_files_the_newest_are_kept(kinds, limit, refusal):
    """After one refusal, and with nothing else left out."""
    history, sent = [], []
    for n in range(32):
        pdf = FilePart(b"%%PDF-1.4 %d" % n, "application/pdf")
        part = ImagePart(b"\x89PNG\r\n\x1a\n %d" % n, "image/png") if n % 4 else pdf
        history += [UserMessage(["See.", part]), AssistantMessage("Seen.")]

    def answer(_, body):
        blocks = [block for each in body["messages"] for block in each["content"]]
        files = [(k, x[k]["source"]["bytes"]) for x in blocks for k in x if "source" in x[k]]
        sent.append([(k, int(base64.b64decode(data).split()[-1])) for k, data in files])
        return sum(k in kinds for k, _ in files) > limit and refusal

    await Agent(hosted(CLAUDE, answer)).run("Compare.", history=history)
    first, second = sent
    oldest = [each for each in first if each[0] in kinds][:-limit]
    assert second == [each for each in first if each not in oldest]


def source(name):
    return {"location": {"web": {"url": f"https://{name}.example/"}}}


async def test_novas_search_and_sources():
    """A source backs the text before it. One that has no text beside it is not sent back."""
    played = await talk(
        *call(0, "s1", "nova_grounding", '{"query": "tea"}', type="server_tool_use"),
        delta(1, text="Thé. "),
        delta(1, citation=source("a")),
        delta(1, citation=source("b")),
        delta(1, text="Milk."),
        delta(1, citation=source("c")),
        delta(1, citation={"location": {"documentPage": {"start": 1}}}),
        stop(1),
        delta(2, citation={"source": "https://d.example/", "title": "D"}),
        delta(2, text=" Sugar."),
        stop(2),
        delta(3, citation=source("e")),
        ending(),
        name=NOVA,
    )
    result = played.result
    spans = [(each.url[8], result.text[each.start : each.end]) for each in result.citations]
    assert spans == [("a", "Thé. "), ("b", "Thé. "), ("c", "Milk."), ("d", " Sugar."), ("e", "")]
    calls = [(x.name, x.arguments) for x in played.events if isinstance(x, HostedToolCalled)]
    assert calls == [("web_search", {"query": "tea"})]
    (body,) = (await talk(name=NOVA, history=result.messages)).requests
    assert body["messages"][1]["content"] == [{"text": "Thé. Milk."}, {"text": " Sugar."}]


def test_a_whole_reply_keeps_what_a_stream_does():
    """Sources, an image, and the model that a router chose."""
    trace = {"trace": {"promptRouter": {"invokedModelId": "chosen"}}}
    image = {"image": {"format": "png", "source": {"bytes": "YWI="}}}
    cited = {"citationsContent": {"content": [{"text": "Tea."}], "citations": [source("a")]}}
    pieces = [delta(1, image={"source": {"bytes": each}}) for each in ("YQ==", "Yg==")]
    events = [delta(text="Tea."), delta(citation=source("a")), start(1, image={"format": "png"})]
    for body in (
        json.dumps(whole(cited, image, **trace)).encode(),
        frames(*events, *pieces, ending(), {"metadata": trace}),
    ):
        reply, error = read([body], format="bedrock")
        text, kept = reply.to_message().content
        assert [(x.url, x.start, x.end) for x in text.citations] == [("https://a.example/", 0, 4)]
        assert (error, kept.provider_data, reply.response_model) == (None, image, "chosen")


@pytest.mark.parametrize(
    ("variables", "base_url", "host", "is_signed"),
    [
        ({}, None, "all.example", True),
        ({}, "https://all.example", "all.example", True),
        ({"AWS_ENDPOINT_URL_BEDROCK_RUNTIME": "https://own.example"}, None, "own.example", True),
        ({}, "https://other.example", "other.example", False),
        (
            {"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"},
            None,
            "bedrock-runtime.us-east-1.amazonaws.com",
            True,
        ),
        (
            {"AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"},
            "https://all.example",
            "all.example",
            False,
        ),
    ],
)
async def test_aws_endpoint_url(variables, base_url, host, is_signed, monkeypatch, tmp_path):
    """In botocore's order. Found credentials go to the variable that is in force."""
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "config"),
        "AWS_ACCESS_KEY_ID": "AKIDEXAMPLE",
        "AWS_SECRET_ACCESS_KEY": "secret-for-tests",
        "AWS_ENDPOINT_URL": "https://all.example",
        **variables,
    }.items():
        monkeypatch.setenv(name, value)
    seen = []
    model = hosted(NOVA, lambda request, _: seen.append(request), api_key=..., base_url=base_url)
    await Agent(model).run("Hi.")
    assert (seen[0].url.host, "authorization" in seen[0].headers) == (host, is_signed)


async def test_aws_ca_bundle_is_trusted_for_bedrock_alone(monkeypatch, tmp_path):
    """Another provider at the same address still refuses the certificate."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))

    async def serve(stream):
        try:
            await stream.receive_some()
            await stream.send_all(
                b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(DONE), DONE)
            )
            async for _ in stream:
                pass
        except trio.BrokenResourceError:
            pass
        await trio.aclose_forcefully(stream)

    async with trio.open_nursery() as nursery:
        (listener,) = await trio.open_ssl_over_tcp_listeners(0, context, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, serve, [listener])
        port = listener.transport_listener.socket.getsockname()[1]
        options = {"base_url": f"https://127.0.0.1:{port}", "api_key": "key-for-tests"}
        agent = Agent(Bedrock(NOVA, **options))
        with pytest.raises(ConfigError, match="Point AWS_CA_BUNDLE"):
            await agent.run("Hi.")
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        assert (await agent.run("Hi.")).output == "Done."
        with pytest.raises(ModelError, match="certificate"):
            await Agent(OpenAIChat("m", **options)).run("Hi.")
        nursery.cancel_scope.cancel()
