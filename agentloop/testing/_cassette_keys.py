"""Keeping keys out of a cassette, even those that a tool, a model or an error quotes."""

import json
import os
import re
from collections.abc import Iterable

import msgspec

from ..models._http_model import HTTPModel
from ..models._protocol import Model
from ..models._secrets import hide
from ._cassette_file import Exchange
from ._cassette_replies import whole_deltas
from ._cassette_requests import digest_of

_SECRET_VARIABLE = re.compile(r"(API_KEY|ACCESS_KEY|_TOKEN|_TOKEN_BEDROCK|_SECRET)$")
_SECRET_HEADER = re.compile(r"key|auth|token|secret|cookie", re.IGNORECASE)
# A shorter key is taken for a placeholder, such as "none", which a reply may use as a word.
_SHORTEST_KEY = 12


def keys_of(model: Model | None, *, shortest: int = _SHORTEST_KEY) -> list[str]:
    """The model's key, and whatever else in its headers or the environment may be one."""
    headers = model.extra_headers if isinstance(model, HTTPModel) else {}
    found = [
        getattr(model, "api_key", None),
        *(value.split(" ")[-1] for name, value in headers.items() if _SECRET_HEADER.search(name)),
    ]
    others = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    return _spellings(found, shortest) + _spellings(others)


def _spellings(keys: Iterable[object], shortest: int = _SHORTEST_KEY) -> list[str]:
    """Each key, also as JSON escapes it, since a call's arguments and most results are JSON."""
    return [
        spelling
        for key in keys
        if isinstance(key, str) and len(key) >= shortest
        for spelling in {key, json.dumps(key)[1:-1], json.dumps(key, ensure_ascii=False)[1:-1]}
    ]


def without_keys(exchange: Exchange, model: Model | None, sent: set[str]) -> Exchange:
    """`sent` has the credentials known only from a request, such as a key function's."""
    # A copy, as a model in another thread may add to it.
    keys = keys_of(model) + _spellings(sent.copy())
    safe = msgspec.convert(hide(msgspec.to_builtins(exchange), keys), Exchange)
    if (error := safe.error) is not None:
        texts = [error.message, error.next_action, error.details]
        error.message, error.next_action, error.details = hide(texts, keys_of(model, shortest=1))
    if safe.request != exchange.request:
        safe.digest = digest_of(exchange.request)
    pieces = (x if isinstance(x, str) else getattr(x, "text", "") for x in exchange.deltas)
    streamed = "".join(pieces)
    if safe.reply != exchange.reply or hide(streamed, keys) != streamed:
        safe.deltas = list(whole_deltas(safe.read_reply()[0]))  # or they would spell the key out
    return safe
