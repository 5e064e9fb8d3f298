"""Provider strings: where each request goes, and with which key. Nothing leaves the process."""

import json
import logging
import traceback

import attrs
import httpx
import pytest
from anthropic.types.beta import message_create_params as beta

from agentloop import Agent, ConfigError, ModelError, dump_event
from agentloop.models import Anthropic, Gemini, OpenAIChat, OpenAIResponses, Retry
from tests.wire.sdk_types import validate

KEY = "sk-live-0123456789abcdefghij"
CLASSES = [OpenAIChat, OpenAIResponses, Anthropic, Gemini]


async def first_request(model):
    """What the model sends, caught by a mock transport."""
    sent = []

    def refuse(request):
        sent.append(request)
        return httpx.Response(400)

    async with httpx.AsyncClient(transport=httpx.MockTransport(refuse)) as client:
        with pytest.raises(ModelError):
            await Agent(attrs.evolve(Agent(model).model, client=client)).run("go")
    return sent[0]


@pytest.mark.parametrize(
    ("provider", "variable", "url"),
    [
        ("openai", "OPENAI_API_KEY", "api.openai.com/v1/responses"),
        ("openai-chat", "OPENAI_API_KEY", "api.openai.com/v1/chat/completions"),
        ("anthropic", "ANTHROPIC_API_KEY", "api.anthropic.com/v1/messages"),
        ("gemini", "GEMINI_API_KEY", "generativelanguage.googleapis.com/v1beta/models/m:"),
        ("gemini", "GOOGLE_API_KEY", "generativelanguage.googleapis.com/v1beta/models/m:"),
        ("openrouter", "OPENROUTER_API_KEY", "openrouter.ai/api/v1/chat/completions"),
        ("groq", "GROQ_API_KEY", "api.groq.com/openai/v1/chat/completions"),
        ("deepseek", "DEEPSEEK_API_KEY", "api.deepseek.com/chat/completions"),
        ("mistral", "MISTRAL_API_KEY", "api.mistral.ai/v1/chat/completions"),
        ("xai", "XAI_API_KEY", "api.x.ai/v1/chat/completions"),
    ],
)
async def test_a_provider_has_its_url_and_its_key(provider, variable, url, monkeypatch):
    """Without the key, the error names the variable."""
    with pytest.raises(ModelError, match=variable):
        await Agent(f"{provider}:m").run("go")
    monkeypatch.setenv(variable, KEY)
    request = await first_request(f"{provider}:m")
    assert str(request.url).startswith(f"https://{url}")
    assert KEY in str(request.headers.raw)
    assert KEY not in str(request.url)


@pytest.mark.parametrize(
    ("provider", "variable", "value", "root"),
    [
        ("azure", "AZURE_OPENAI_ENDPOINT", "https://a.test/", "https://a.test/openai/v1"),
        ("azure", "AZURE_OPENAI_ENDPOINT", "https://a.test/openai/v1/", "https://a.test/openai/v1"),
        ("groq", "GROQ_BASE_URL", "https://a.test", "https://a.test/openai/v1"),
        ("ollama", "OLLAMA_HOST", "", "http://127.0.0.1:11434/v1"),
        ("ollama", "OLLAMA_HOST", "a.test", "http://a.test:11434/v1"),
        ("ollama", "OLLAMA_HOST", "a.test:9", "http://a.test:9/v1"),
        ("ollama", "OLLAMA_HOST", "https://a.test", "https://a.test/v1"),
    ],
)
async def test_a_url_variable_means_what_it_does_to_its_vendor(
    provider, variable, value, root, monkeypatch
):
    """And another vendor's key stays at home."""
    monkeypatch.setenv(variable, value)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    request = await first_request(f"{provider}:llama3:8b")
    assert str(request.url) == f"{root}/chat/completions"
    assert "authorization" not in request.headers


async def test_azure_needs_its_endpoint():
    """It has no URL of its own."""
    with pytest.raises(ConfigError, match="AZURE_OPENAI_ENDPOINT"):
        await Agent("azure:m").run("go")


def test_a_provider_must_speak_the_format():
    """The error lists those that do."""
    with pytest.raises(ConfigError, match="one of anthropic"):
        Anthropic("m", provider="groq")


@pytest.mark.parametrize("cls", CLASSES)
async def test_a_key_variable_never_goes_to_a_base_url_argument(cls, monkeypatch):
    """In any format."""
    for vendor in ("OPENAI", "ANTHROPIC", "GEMINI", "GOOGLE"):
        monkeypatch.setenv(f"{vendor}_API_KEY", KEY)
    request = await first_request(cls("m", base_url="http://127.0.0.1:1"))
    assert KEY not in f"{request.url} {request.headers.raw}"


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("status", [200, 401, 500])
async def test_no_key_in_any_repr_log_event_or_error(cls, status, caplog, autojump_clock):
    """Even when the server echoes it."""
    caplog.set_level(logging.DEBUG)
    body = {"type": "error", "error": {"type": "api_error", "message": f"Bad key {KEY}"}}
    transport = httpx.MockTransport(lambda request: httpx.Response(status, json=body))
    async with httpx.AsyncClient(transport=transport) as client:
        model = cls(
            "m", base_url="http://127.0.0.1:1", api_key=KEY, client=client, retry=Retry(attempts=2)
        )
        with pytest.raises(ModelError, match="Bad key") as caught:
            async with Agent(model).open_turn("go") as turn:
                events = [dump_event(event) async for event in turn]
    error = caught.value
    shown = [
        Agent(model),
        events,
        turn.result,
        error.details,
        traceback.format_exception(error),
        caplog.text,
    ]
    assert KEY not in repr(shown)


@pytest.mark.parametrize(
    ("name", "is_bound"),
    [
        ("claude-opus-5-5", True),
        ("claude-fable-5-1", True),
        ("claude-sonnet-6", True),
        ("claude-fable-5", False),
        ("claude-opus-5-20260101", False),
        ("claude-haiku-4-5-20251001", False),
    ],
)
async def test_claude_may_drop_thinking_that_an_edit_made_stale(name, is_bound):
    """Newer models would refuse a trimmed history. The user's own beta flags are kept."""
    sent = await first_request(Anthropic(name, api_key=KEY, extra_headers={"Anthropic-Beta": "a"}))
    body = json.loads(b"".join([piece async for piece in sent.stream]))
    validate(beta.MessageCreateParamsStreaming, body)
    forgiving = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    assert (body.get("thinking"), sent.headers["anthropic-beta"]) == (
        (forgiving, "a,thinking-binding-controls-2026-08-01") if is_bound else (None, "a")
    )


@pytest.mark.parametrize(
    ("name", "level"),
    [("3-flash-preview", "MINIMAL"), ("3.8-flash", "LOW"), ("flash-latest", "LOW")],
)
async def test_gemini_gets_the_least_thinking_that_it_takes(name, level):
    """From 3.7 on, Flash refuses MINIMAL."""
    sent = await first_request(Gemini(f"gemini-{name}", api_key=KEY, reasoning_effort="none"))
    body = json.loads(b"".join([piece async for piece in sent.stream]))
    assert body["generationConfig"]["thinkingConfig"] == {"thinkingLevel": level}
