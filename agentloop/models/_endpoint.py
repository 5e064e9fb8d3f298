"""Where a request goes, and which key may go there."""

import os
import re
import zlib
from collections.abc import Mapping
from types import EllipsisType
from urllib.parse import SplitResult

import attrs

from .._http.values import split_url
from .._values.errors import ConfigError, ModelError
from .._values.secrets import basic_token


@attrs.frozen(kw_only=True)
class Service:
    """One provider.

    Attributes:
        formats: The wire formats that it speaks. `"provider:name"` takes the first.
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
    ),
    "openrouter": _compatible("openrouter", "https://openrouter.ai/api/v1"),
    "groq": _compatible("groq", "https://api.groq.com/openai/v1", url_suffix="/openai/v1"),
    "deepseek": _compatible("deepseek", "https://api.deepseek.com"),
    "mistral": _compatible("mistral", "https://api.mistral.ai/v1", url_suffix="/v1"),
    "xai": _compatible("xai", "https://api.x.ai/v1"),
    "ollama": attrs.evolve(
        _compatible("ollama", "http://127.0.0.1:11434/v1", url_suffix="/v1"),
        url_variable="OLLAMA_HOST",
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


HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
HEADER_VALUE = re.compile(r"[\t -~]*")


@attrs.frozen(kw_only=True, repr=False)
class Endpoint:
    """What follows from a base URL. It holds no API key, so it can be kept for later requests.

    Attributes:
        site: The host, and what tells apart the providers behind one gateway.
        basic_token: The URL's user and password as an Authorization header carries them, or empty.
    """

    base: SplitResult
    root: str
    site: str
    vendor: str
    basic_token: str
    needs_key: bool

    def url(self, path: str) -> str:
        """The URL of `path`, with both queries and without the user and password."""
        path, _, query = path.partition("?")
        query = "&".join(filter(None, [self.base.query, query]))
        return f"{self.root}/{path}{'?' if query else ''}{query}"


def configured_url(provider: str, base_url: str | None) -> str:
    """`base_url`, or else the provider's URL variable; empty means the provider's own URL."""
    if base_url is not None:
        return base_url
    return os.environ.get(SERVICES[provider].url_variable, "").strip()


def find_key(
    provider: str, endpoint: Endpoint, base_url: str | None, api_key: str | EllipsisType
) -> str:
    """The key to send, or empty. The environment's never goes to a `base_url=` argument."""
    names = SERVICES[provider].key_variables
    reads_variables = base_url is None and api_key is ...
    key = "" if api_key is ... else api_key
    if reads_variables:
        keys = (clean_header(os.environ.get(name, ""), name) for name in names)
        key = next(filter(None, keys), "")
    if key or not endpoint.needs_key:
        return key
    variables = " or ".join(names)
    if reads_variables:
        raise ModelError(
            f"{variables} is not set.",
            kind="auth",
            next_action=f"Set {variables} or pass api_key=. "
            "For a server of your own, pass base_url=.",
        )
    raise ModelError(
        f"There is no key for {endpoint.base.hostname}.",
        kind="auth",
        next_action=f"Pass a key as api_key=. {key_rule(provider)}",
    )


def is_trusted(base_url: str | None, variable: str, own_hosts: re.Pattern[str]) -> bool:
    """Whether a cloud's credentials that nobody passed may go to this `base_url=`."""
    if base_url is None:
        return True
    base = parse_base_url(base_url, "base_url=")
    is_secure = base.scheme == "https" and base.port in (None, 443)
    if is_secure and own_hosts.fullmatch(base.hostname or ""):
        return True
    return base_url.strip().rstrip("/") == os.environ.get(variable, "").strip().rstrip("/")


def key_rule(provider: str) -> str:
    variables = " or ".join(SERVICES[provider].key_variables)
    return f"{variables} is read only when api_key= and base_url= are both left out."


def make_endpoint(provider: str, url: str, *, is_argument: bool) -> Endpoint:
    service = SERVICES[provider]
    base = _base_from_argument(service, url) if is_argument else _base_from_variable(service, url)
    host, path = base.hostname or "", base.path.rstrip("/").removesuffix("/v1")
    parent = host.partition(".")[2]  # regions are subdomains, such as eu.api.openai.com
    return Endpoint(
        base=base,
        root=public_url(base).rstrip("/"),
        # Hashed, as a path may name an account.
        site=f"{host}/{zlib.crc32(path.encode()):08x}" if path else host,
        vendor=service.vendor or VENDORS_BY_HOST.get(host) or VENDORS_BY_HOST.get(parent, ""),
        basic_token=basic_token(base),
        needs_key=service.needs_key and host == split_url(service.base_url).hostname,
    )


def _base_from_argument(service: Service, url: str) -> SplitResult:
    base = parse_base_url(url, "base_url=")
    return base if base.path.strip("/") else base._replace(path=service.url_suffix)


def _base_from_variable(service: Service, url: str) -> SplitResult:
    variable = service.url_variable
    if not url and not service.base_url:
        raise ConfigError(
            f"{variable} is not set.",
            next_action=f"Set {variable} to your resource's URL, or pass base_url= and api_key=.",
        )
    if url and service.default_port and "://" not in url:
        host, slash, path = url.partition("/")
        port = "" if re.search(r":\d+$", host) else f":{service.default_port}"
        url = f"http://{'127.0.0.1' if host.startswith(':') else ''}{host}{port}{slash}{path}"
    base = parse_base_url(url or service.base_url, variable)
    path = base.path.rstrip("/")
    return base if path.endswith("/v1") else base._replace(path=path + service.url_suffix)


def parse_base_url(url: object, setting: str) -> SplitResult:
    """Split a URL, or raise an error that does not quote it, since it may hold a password."""
    try:
        if isinstance(url, str) and re.fullmatch(r"[^\x00-\x20\x7f]+", url.strip()):
            base = split_url(url.strip())
            if base.scheme in ("http", "https") and base.hostname and base.port != 0:
                return base
    except ValueError:
        pass
    raise ConfigError(
        f"{setting} is not an http:// or https:// URL with a valid host and port.",
        next_action=f"Set {setting} to the API's root, such as http://localhost:8080/v1.",
    )


def public_url(url: SplitResult) -> str:
    """The URL without the parts that may be secret: user, password and query."""
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def checked_name(value: object, setting: str, form: tuple[str, str]) -> str:
    """A value that goes into a URL or a header as it is. `form` is its pattern, and its wording."""
    pattern, wanted = form
    if value is None or (isinstance(value, str) and re.fullmatch(pattern, value, re.ASCII)):
        return value or ""
    raise ConfigError(f"{setting} cannot work.", next_action=f"Set {setting} to {wanted}.")


def clean_header(value: object, setting: str) -> str:
    """Strip what a file or a paste leaves around a value, and refuse what HTTP cannot carry."""
    if isinstance(value, str):
        value = value.strip().strip("\ufeff\u200b").strip()
        if HEADER_VALUE.fullmatch(value):
            return value
    raise ConfigError(
        f"{setting} cannot be sent in a header.",
        next_action=f"Set {setting} to a string of ASCII characters on one line.",
    )


def clean_headers(headers: Mapping[str, str] | None) -> Mapping[str, str]:
    """Check `extra_headers=`, and put its names in lower case so that they replace ours."""
    if headers is None:
        return {}
    if not isinstance(headers, Mapping) or not all(
        isinstance(name, str) and HEADER_NAME.fullmatch(name) for name in headers
    ):
        raise ConfigError(
            "extra_headers= is not a mapping with header names as its keys.",
            next_action='Set extra_headers= to a dict such as {"X-Title": "My app"}.',
        )
    return {
        name.lower(): clean_header(value, f"extra_headers[{name!r}]")
        for name, value in headers.items()
    }
