"""Keeping keys out of errors, whatever a server echoes."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from .._values.errors import AgentloopError

_MARK = "[hidden]"
# This much of a secret is looked for anywhere, as a message may have been cut in the middle of it.
_TELLING_LENGTH = 12


def scrub(error: AgentloopError, secrets: Iterable[str]) -> None:
    """Hide the secrets in an error, and cut off its causes, which may hold a whole request."""
    error.message, error.details = hide([error.message, error.details], secrets)
    error.args = (error.message,)
    error.__cause__ = error.__context__ = None


def hide(value: Any, secrets: Iterable[str]) -> Any:
    """A copy of text or plain data, with a mark in place of each secret."""
    return _hide(value, list(filter(None, secrets)))


def _hide(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _hide(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_hide(item, secrets) for item in value]
    if isinstance(value, str):
        # All are found before any is hidden, since one issuer's tokens start alike.
        kept, end = list[str](), 0
        for start, stop in sorted(span for each in secrets for span in _places_of(each, value)):
            if start >= end:
                kept += value[end:start], _MARK
            end = max(end, stop)
        return "".join([*kept, value[end:]])
    return value


def _places_of(secret: str, text: str) -> Iterator[tuple[int, int]]:
    head = re.escape(secret[:_TELLING_LENGTH])
    if len(secret) < 8:
        # A placeholder such as "x" must not be cut out of every word, nor "1" out of an address.
        head = rf"(?<![^\W_])(?<!\d\.){head}(?![^\W_]|\.\d)"
    for found in re.finditer(head, text):
        start, end = found.span()
        while end - start < len(secret) and text.startswith(secret[end - start], end):
            end += 1
        yield start, end
