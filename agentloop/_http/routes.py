"""How an origin is reached: through which proxy, and trusting which certificates."""

import functools
import ipaddress
import os
import ssl
from typing import Self

import attrs

from .._values.errors import ConfigError
from .values import URL


@attrs.frozen
class Route:
    """An origin, and the proxy that the environment names for it."""

    scheme: str
    host: str
    port: int
    proxy: str = attrs.field(repr=False)
    # `ssl` would encode the host by older rules, and check faß.de's certificate for fass.de.
    ascii_host: str = attrs.field(repr=False)
    ca_variable: str = attrs.field(repr=False)

    @classmethod
    def to(cls, url: URL) -> Self:
        proxy = _find_proxy(url.scheme, url.host, url.port)
        return cls(url.scheme, url.host, url.port, proxy, url.ascii_host, url.ca_variable)

    def proxy_error(self, cause: Exception, package: str) -> ConfigError:
        """Why the HTTP client in `package` could not be made for this proxy."""
        if isinstance(cause, ImportError):
            problem, remedy = "names a SOCKS proxy", f"Run `pip install '{package}[socks]'`"
        else:
            problem, remedy = "is not a proxy's URL", "Set it to one like http://HOST:PORT"
        return ConfigError(
            f"{self.scheme.upper()}_PROXY or ALL_PROXY {problem}.",
            next_action=f"{remedy}, or add {self.host} to NO_PROXY.",
        )


def _find_proxy(scheme: str, host: str, port: int) -> str:
    if not (proxy := _variable(f"{scheme}_proxy") or _variable("all_proxy")):
        return ""
    exempt = _variable("no_proxy").lower().replace(",", " ").split()
    if any(_covers(entry.removeprefix(f"{scheme}://"), host, port) for entry in exempt):
        return ""
    return proxy if "://" in proxy else f"http://{proxy}"


def _variable(name: str) -> str:
    """The lower-case variable, even if empty, or else the upper-case one. Not a mixed spelling."""
    value = os.environ.get(name)
    # Under CGI, HTTP_PROXY comes from a request's header.
    if value is None and not (name == "http_proxy" and "REQUEST_METHOD" in os.environ):
        value = os.environ.get(name.upper())
    return (value or "").strip()


def _covers(entry: str, host: str, port: int) -> bool:
    """Whether an entry of NO_PROXY (`*`, a domain, an address or a network) covers the host."""
    if entry == "*":
        return True
    if entry.count(":") == 1 or "]:" in entry:
        entry = entry.removesuffix(f":{port}")
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        return f".{host}".endswith(f".{entry.lstrip('*.')}")


def trusting_context(variable: str = "SSL_CERT_FILE") -> ssl.SSLContext:
    return _load_context(variable, os.environ.get(variable), os.environ.get("SSL_CERT_DIR"))


@functools.lru_cache(maxsize=2)
def _load_context(variable: str, file: str | None, directory: str | None) -> ssl.SSLContext:
    """Shared, since loading takes tens of milliseconds. The choice is the same as httpx's."""
    import certifi

    try:
        if directory and not file:
            context = ssl.create_default_context(capath=directory)
        else:
            context = ssl.create_default_context(cafile=file or certifi.where())
    except OSError as error:
        raise ConfigError(
            f"The certificates in {file or directory or 'the default bundle'} "
            f"cannot be loaded: {error}.",
            next_action=f"Point {variable} at a PEM file, or unset it.",
        ) from None
    context.set_alpn_protocols(["http/1.1"])
    return context
