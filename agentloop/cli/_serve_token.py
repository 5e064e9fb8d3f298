"""The bearer token of `agentloop serve`."""

import argparse
import hmac
import os

from .._threads.callers import ANONYMOUS
from .._values.errors import ConfigError
from ..asgi import Authenticate, Caller, HTTPRequest
from ._serve_guard import is_loopback

_TOKEN_VARIABLE = "AGENTLOOP_TOKEN"


def choose_authentication(options: argparse.Namespace) -> Authenticate | None:
    """`None` lets everyone in, and is given only for loopback."""
    token = _read_token(options)
    return None if token is None else _check_bearer(token)


def _read_token(options: argparse.Namespace) -> bytes | None:
    if token := os.environ.get(options.token_env or _TOKEN_VARIABLE, "").strip():
        return os.fsencode(token)
    if options.token_env is not None:
        # Not quoted: it may be the token itself, passed by mistake.
        raise ConfigError(
            "The variable that --token-env names is not set, or is empty.",
            next_action="Export the token, and give --token-env the variable's name.",
        )
    if not is_loopback(options.host):
        raise ConfigError(
            f"--host {options.host!r} would let other machines in, and there is no token.",
            next_action=f"Export a long random token in {_TOKEN_VARIABLE}, or leave out --host.",
        )
    return None


def _check_bearer(token: bytes) -> Authenticate:
    async def authenticate(request: HTTPRequest) -> Caller | None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode("latin-1", "replace"), token)
        return ANONYMOUS if matches and scheme.lower() == "bearer" else None

    return authenticate
