"""The providers that have a name: where each is, and which variables its own tools read."""

import re

import attrs

from .._wire.openai_rules import REASONS_ONLY_WITHOUT_TOOLS


@attrs.frozen(kw_only=True)
class Service:
    """One provider.

    Attributes:
        formats: The wire formats that it speaks. `"provider:name"` takes the first.
        responses_models: The names for which it takes the Responses API instead.
        base_url: Its own URL; empty if each customer has another.
        key_variables: The first that is set is used.
        url_suffix: What `url_variable` usually lacks, to be the API's root.
        vendor: Whose dialect it speaks, wherever it is hosted. Otherwise the host decides.
        default_port: With this, `url_variable` may be a bare host.
    """

    formats: tuple[str, ...]
    base_url: str
    key_variables: tuple[str, ...]
    url_variable: str
    url_suffix: str = ""
    vendor: str = ""
    needs_key: bool = True
    default_port: int | None = None
    responses_models: re.Pattern[str] | None = None


_OPENAI = Service(
    formats=("openai-responses", "openai-chat"),
    base_url="https://api.openai.com/v1",
    key_variables=("OPENAI_API_KEY",),
    url_variable="OPENAI_BASE_URL",
)


def _compatible(name: str, base_url: str, *, url_suffix: str = "") -> Service:
    return Service(
        formats=("openai-chat", "openai-responses"),
        base_url=base_url,
        key_variables=(f"{name.upper()}_API_KEY",),
        url_variable=f"{name.upper()}_BASE_URL",
        url_suffix=url_suffix,
        vendor=name,
    )


SERVICES = {
    "openai": _OPENAI,
    "openai-chat": attrs.evolve(_OPENAI, formats=("openai-chat",)),
    "anthropic": Service(
        formats=("anthropic",),
        base_url="https://api.anthropic.com",
        key_variables=("ANTHROPIC_API_KEY",),
        url_variable="ANTHROPIC_BASE_URL",
    ),
    "gemini": Service(
        formats=("gemini",),
        base_url="https://generativelanguage.googleapis.com",
        key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        url_variable="GOOGLE_GEMINI_BASE_URL",
    ),
    # Its URL, variables and format all follow from the model, so `Vertex` works them out.
    "vertex": Service(formats=("vertex",), base_url="", key_variables=(), url_variable=""),
    "bedrock": Service(
        formats=("bedrock",),
        base_url="",  # each region has its own
        key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
        url_variable="AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
        needs_key=False,
    ),
    "azure": Service(
        formats=("openai-chat", "openai-responses"),
        base_url="",
        key_variables=("AZURE_OPENAI_API_KEY",),
        url_variable="AZURE_OPENAI_ENDPOINT",
        url_suffix="/openai/v1",
        vendor="azure",
        responses_models=REASONS_ONLY_WITHOUT_TOOLS,
    ),
    "openrouter": _compatible("openrouter", "https://openrouter.ai/api/v1"),
    "groq": _compatible("groq", "https://api.groq.com/openai/v1", url_suffix="/openai/v1"),
    "deepseek": _compatible("deepseek", "https://api.deepseek.com"),
    "mistral": _compatible("mistral", "https://api.mistral.ai/v1", url_suffix="/v1"),
    "xai": _compatible("xai", "https://api.x.ai/v1"),
    "ollama": Service(
        formats=("openai-chat", "openai-responses"),
        base_url="http://127.0.0.1:11434/v1",
        key_variables=("OLLAMA_API_KEY",),
        url_variable="OLLAMA_HOST",
        url_suffix="/v1",
        vendor="ollama",
        needs_key=False,
        default_port=11434,
    ),
}

VENDORS_BY_HOST = {
    "api.anthropic.com": "anthropic",
    "api.deepseek.com": "deepseek",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral",
    "api.openai.com": "openai",
    "api.x.ai": "xai",
    "codestral.mistral.ai": "mistral",
    "cognitiveservices.azure.com": "azure",
    "generativelanguage.googleapis.com": "google",
    "openai.azure.com": "azure",
    "openrouter.ai": "openrouter",
    "services.ai.azure.com": "azure",
}
