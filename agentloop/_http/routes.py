"""How an origin is reached: through which proxy, and trusting which certificates."""

import functools
import importlib
import ipaddress
import os
import ssl
from typing import Any, Self

import attrs
import httpx

from .._values.errors import ConfigError
from .direct import DirectTransport, is_httpx_patched

_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=1, keepalive_expiry=60)


@attrs.frozen
class Route:
    """An origin, and the proxy that the environment names for it."""

    scheme: str
    host: str
    port: int
    proxy: str = attrs.field(repr=False)
    # `ssl` would encode the host by older rules, and check faß.de's certificate for fass.de.
    ascii_host: str = attrs.field(repr=False)

    @classmethod
    def to(cls, url: httpx.URL) -> Self:
        port = url.port or (443 if url.scheme == "https" else 80)
        proxy = _find_proxy(url.scheme, url.host, port)
        return cls(url.scheme, url.host, port, proxy, url.raw_host.decode())

    def make_transport(self) -> httpx.AsyncBaseTransport:
        if not self.proxy and not is_httpx_patched():
            return DirectTransport(
                self.ascii_host, self.port, _trusting_context() if self.scheme == "https" else None
            )
        context = _trusting_context() if self.scheme == "https" else _unused_context()
        proxy_context = _trusting_context() if self.proxy.startswith("https:") else None
        try:
            proxy = httpx.Proxy(self.proxy, ssl_context=proxy_context) if self.proxy else None
            kind = _SocksTransport if self.proxy.startswith("socks") else _CoreTransport
            return kind(verify=context, proxy=proxy, limits=_LIMITS)
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            unusable = self.proxy_error(error, "httpx")
        raise unusable  # outside the handler, whose error quotes the URL with its password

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


class _CoreTransport(httpx.AsyncHTTPTransport):
    """httpx's transport, with `is_unanswered` as in `DirectTransport`.

    httpcore raises the same error for half a head as for none, so its reads have to be watched.
    """

    is_unanswered = False
    _kept: Any = None

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        kept, self._kept, self.is_unanswered = self._kept, None, False

        async def first_read(*arguments: Any, **options: Any) -> bytes:
            del kept.read
            self.is_unanswered = True
            data: bytes = await kept.read(*arguments, **options)
            self.is_unanswered = not data
            return data

        if kept is not None:
            kept.read = first_read
        try:
            response = await super().handle_async_request(request)
        finally:
            if kept is not None:
                vars(kept).pop("read", None)
        self._kept = response.extensions.get("network_stream")
        return response


class _SocksTransport(_CoreTransport):
    """httpx lets socksio's own error through when a proxy hangs up or does not speak SOCKS."""

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        try:
            return await super().handle_async_request(request)
        except importlib.import_module("socksio").SOCKSError as error:
            raise httpx.ProxyError(str(error), request=request) from error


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


def _trusting_context() -> ssl.SSLContext:
    return _load_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@functools.lru_cache(maxsize=1)
def _load_context(file: str | None, directory: str | None) -> ssl.SSLContext:
    """Shared, since loading takes tens of milliseconds. httpx reads the variables itself."""
    try:
        context = httpx.create_ssl_context()
    except OSError as error:
        raise ConfigError(
            f"The certificates in {file or directory or 'the default bundle'} "
            f"cannot be loaded: {error}.",
            next_action="Point SSL_CERT_FILE at a PEM file, or unset it.",
        ) from None
    context.set_alpn_protocols(["http/1.1"])
    return context


@functools.cache
def _unused_context() -> ssl.SSLContext:
    """For plain HTTP, where httpx would still load every certificate. It trusts nobody."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
