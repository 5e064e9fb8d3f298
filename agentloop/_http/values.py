"""URLs and errors that need no httpx, which is slow to import."""

import inspect
import ipaddress
import re
import sys
from collections.abc import Callable
from typing import Self
from urllib.parse import SplitResult, quote, urlsplit

import attrs
import idna

# Without the standard library's cache, which would keep a URL's password for good.
split_url: Callable[[str], SplitResult] = inspect.unwrap(urlsplit)
_SAFE_IN_PATH = "!$%&'()*+,/:;=@[\\]^|"


@attrs.frozen(repr=False)
class URL:
    """Spelt as httpx would send it, so that a signature holds on either transport."""

    scheme: str
    host: str
    ascii_host: str
    port: int
    netloc: str
    target: str
    ca_variable: str = "SSL_CERT_FILE"  # names the file of the authorities to trust there

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises `ValueError`. Any login and fragment are left out."""
        parts = split_url(text)
        if not (name := parts.hostname) or re.search(r"[\0-\x1f\x7f]", text):
            raise ValueError("The URL has no host, or has a control character.")
        if ":" in name or re.fullmatch(r"([0-9]+\.){3}[0-9]+", name):
            ipaddress.ip_address(name)
        else:
            name = quote(name, "!$%&'()*+,;=") if name.isascii() else idna.encode(name).decode()
        usual_port = 443 if parts.scheme == "https" else 80
        port = usual_port if parts.port is None else parts.port
        netloc = (f"[{name}]" if ":" in name else name) + f":{port}" * (port != usual_port)
        segments: list[str] = []
        for segment in parts.path.split("/")[1:]:
            if segment == "..":
                del segments[-1:]
            elif segment != ".":
                segments.append(quote(segment, _SAFE_IN_PATH))
        query = parts.query and "?" + quote(parts.query, _SAFE_IN_PATH + "?`{}")
        host = idna.decode(name) if name.startswith("xn--") else name
        return cls(parts.scheme, host, name, port, netloc, "/" + "/".join(segments) + query)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.netloc}{self.target}"


class HTTPError(Exception):
    """The direct transport's errors. Each has the name and the sense of one of httpx's."""


class ConnectError(HTTPError): ...


class ConnectTimeout(HTTPError): ...


class ReadError(HTTPError): ...


class LocalProtocolError(HTTPError): ...


class RemoteProtocolError(HTTPError): ...


def errors(*names: str, also: tuple[type[Exception], ...] = ()) -> tuple[type[Exception], ...]:
    """The classes of these names: ours, and httpx's if it is loaded and so can have raised one."""
    modules = sys.modules[__name__], sys.modules.get("httpx")
    return *also, *(getattr(m, name) for m in modules for name in names if hasattr(m, name))
