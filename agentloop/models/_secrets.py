"""Keeping keys out of errors, whatever a server echoes."""

import re
from collections.abc import Iterable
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
    return _hide(value, sorted(filter(None, secrets), key=len, reverse=True))


def _hide(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {key: _hide(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_hide(item, secrets) for item in value]
    if isinstance(value, str):
        for secret in secrets:
            value = _hide_one(value, secret)
    return value


def _hide_one(text: str, secret: str) -> str:
    if len(secret) < _TELLING_LENGTH:
        # A placeholder such as "x" must not be cut out of every word, nor "1" out of an address.
        alone = rf"(?<![^\W_])(?<!\d\.){re.escape(secret)}(?![^\W_]|\.\d)"
        return re.sub(alone, _MARK, text) if len(secret) < 8 else text.replace(secret, _MARK)
    head = secret[:_TELLING_LENGTH]
    kept: list[str] = []
    while (start := text.find(head)) >= 0:
        length = len(head)
        while length < len(secret) and text.startswith(secret[length], start + length):
            length += 1
        kept.append(text[:start])
        text = text[start + length :]
    return _MARK.join([*kept, text])
