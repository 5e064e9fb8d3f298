"""Keeping keys out of errors, logs and cassettes, whatever a server echoes."""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self
from urllib.parse import SplitResult, unquote, unquote_plus

from .errors import AgentloopError

MARK = "[hidden]"
# A shorter value may be a setting, such as DEBUG=1, or a placeholder.
SHORTEST_SECRET = 8
# This much of a secret is looked for anywhere, as a message may have been cut in the middle of it.
_TELLING_LENGTH = 12
CREDENTIAL_VARIABLE = re.compile(
    r"(API_KEY|ACCESS_KEY|SECRET_KEY|PRIVATE_KEY|_TOKEN|_SECRET|PASSWORD)$"
    r"|^AWS_(ACCESS_KEY_ID$|BEARER_TOKEN_)",
    re.IGNORECASE,
)
_SECRET_HEADER = re.compile("auth|key|token|secret|cookie", re.IGNORECASE)


class Secrets:
    """The texts that must not be shown. Iterating gives each once, and never an empty one."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._values = set(filter(None, values))

    def __iter__(self) -> Iterator[str]:
        return iter(self._values.copy())  # another thread may be adding

    def add(self, *values: str, shortest: int = 1) -> Self:
        self._values.update([value for value in values if len(value) >= shortest])
        return self

    def add_headers(self, headers: Mapping[str, str], *, by_name: bool = False) -> Self:
        """Each value, also without its "Bearer". With `by_name`, only where the name suggests."""
        for name, value in headers.items():
            if not by_name or _SECRET_HEADER.search(name):
                self.add(value, value.partition(" ")[2])
        return self

    def add_url(self, url: SplitResult) -> Self:
        """The user, password and query values, in each form that a server may have seen."""
        found = [url.username or "", url.password or ""]
        query = [pair.partition("=")[2] for pair in url.query.split("&")]
        found += [*query, *map(unquote_plus, query)]
        return self.add(*found, *map(unquote, found), basic_token(url))

    def hide(self, value: Any) -> Any:
        """A copy of text or plain data, with a mark in place of each secret."""
        if isinstance(value, dict):
            return {key: self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        if not isinstance(value, str):
            return value
        # All are found before any is hidden, since one issuer's tokens start alike.
        kept, end = list[str](), 0
        for start, stop in sorted(span for each in self for span in _spans_of(each, value)):
            if start >= end:
                kept += value[end:start], MARK
            end = max(end, stop)
        return "".join([*kept, value[end:]])

    def scrub(self, error: AgentloopError) -> None:
        """Hide them in an error, and cut off its causes, which may hold a whole request."""
        error.message, error.details = self.hide([error.message, error.details])
        error.args = (error.message,)
        error.__cause__ = error.__context__ = None


def basic_token(url: SplitResult) -> str:
    """The URL's user and password as an Authorization header carries them, or empty."""
    if not (url.username or url.password):
        return ""
    pair = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
    return base64.b64encode(pair.encode()).decode()


def _spans_of(secret: str, text: str) -> Iterator[tuple[int, int]]:
    head = re.escape(secret[:_TELLING_LENGTH])
    if len(secret) < SHORTEST_SECRET:
        # A placeholder such as "x" must not be cut out of every word, nor "1" out of an address.
        head = rf"(?<![^\W_])(?<!\d\.){head}(?![^\W_]|\.\d)"
    for found in re.finditer(head, text):
        start, end = found.span()
        while end - start < len(secret) and text.startswith(secret[end - start], end):
            end += 1
        yield start, end
