"""Where a request goes, and which key may go there."""

import base64
import os
import re
import zlib
from collections.abc import Mapping
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

import attrs

from .._values.errors import ConfigError, ModelError
from ._services import DIALECTS_BY_HOST, Service

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")


@attrs.frozen(kw_only=True, repr=False)
class Endpoint:
    """A base URL and the key for it, which is empty if none is to be sent."""

    base: SplitResult
    key: str
    dialect: str

    @property
    def host(self) -> str:
        return self.base.hostname or ""

    @property
    def route(self) -> str:
        """Tells apart the providers behind one gateway. Hashed, as a path may name an account."""
        path = self.base.path.rstrip("/").removesuffix("/v1")
        return f"/{zlib.crc32(path.encode()):08x}" if path else ""

    @property
    def vendor(self) -> str:
        # Regions are subdomains, such as eu.api.openai.com.
        parent = self.host.partition(".")[2]
        return self.dialect or DIALECTS_BY_HOST.get(self.host) or DIALECTS_BY_HOST.get(parent, "")

    @property
    def basic_token(self) -> str:
        """The URL's user and password as an Authorization header carries them, or empty."""
        return _basic_token(self.base)

    def url(self, path: str) -> str:
        """The URL of `path`, with both queries and without the user and password."""
        path, _, query = path.partition("?")
        query = "&".join(filter(None, [self.base.query, query]))
        return f"{public_url(self.base).rstrip('/')}/{path}{'?' if query else ''}{query}"


def find_endpoint(service: Service, base_url: str | None, api_key: str | None) -> Endpoint:
    """Fill in from the environment. Its key never goes to a `base_url=` argument."""
    variables = " or ".join(service.key_variables)
    if base_url is not None:
        base = parse_base_url(base_url, "base_url=")
        if not base.path.strip("/"):
            base = base._replace(path=service.url_suffix)
    else:
        base = _base_from_environment(service)
    reads_variables = base_url is None and api_key is None
    if reads_variables:
        keys = (clean_header(os.environ.get(name, ""), name) for name in service.key_variables)
        api_key = next(filter(None, keys), "")
    is_vendors = base.hostname == urlsplit(service.base_url).hostname
    if not api_key and service.needs_key and is_vendors:
        if reads_variables:
            raise ModelError(
                f"{variables} is not set.",
                kind="auth",
                next_action=f"Set {variables} or pass api_key=. "
                "For a server of your own, pass base_url=.",
            )
        raise ModelError(
            f"There is no key for {base.hostname}.",
            kind="auth",
            next_action=f"Pass a key as api_key=. {variables} is read only when "
            "api_key= and base_url= are both left out.",
        )
    return Endpoint(base=base, key=api_key or "", dialect=service.dialect)


def _base_from_environment(service: Service) -> SplitResult:
    variable = service.url_variable
    url = os.environ.get(variable, "").strip()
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
            base = urlsplit(url.strip())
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


def secrets_in(url: SplitResult) -> list[str]:
    """What `public_url` leaves out, in each form that a server may have seen."""
    found = [url.username or "", url.password or ""]
    found += [pair.partition("=")[2] for pair in url.query.split("&")]
    found += [value for _, value in parse_qsl(url.query)]
    return [*found, *map(unquote, found), _basic_token(url)]


def _basic_token(url: SplitResult) -> str:
    if not (url.username or url.password):
        return ""
    pair = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
    return base64.b64encode(pair.encode()).decode()


def clean_header(value: object, setting: str) -> str:
    """Strip what a file or a paste leaves around a value, and refuse what HTTP cannot carry."""
    if isinstance(value, str):
        value = value.strip().strip("\ufeff\u200b").strip()
        if _HEADER_VALUE.fullmatch(value):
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
        isinstance(name, str) and _HEADER_NAME.fullmatch(name) for name in headers
    ):
        raise ConfigError(
            "extra_headers= is not a mapping with header names as its keys.",
            next_action='Set extra_headers= to a dict such as {"X-Title": "My app"}.',
        )
    return {
        name.lower(): clean_header(value, f"extra_headers[{name!r}]")
        for name, value in headers.items()
    }
