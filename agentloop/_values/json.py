"""JSON in and out, for values that came from a model, a server or a user's tool."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from .foreign import Slicer, simplified

# Whatever is kept must encode again later, from any depth of the call stack.
MAX_KEPT_DEPTH = 128


def mend_surrogates(text: str) -> str:
    """Join surrogate pairs and replace lone halves with U+FFFD, so the text encodes as UTF-8."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


_encode = msgspec.json.Encoder(enc_hook=simplified).encode
_decode = msgspec.json.Decoder().decode


def dumps(value: object, hook: Callable[[Any], object] = simplified) -> bytes:
    """Encode as compact UTF-8 JSON, or raise `TypeError`. Lone surrogates become U+FFFD."""
    try:
        try:
            return (
                _encode(value) if hook is simplified else msgspec.json.encode(value, enc_hook=hook)
            )
        except UnicodeEncodeError:
            plain = msgspec.to_builtins(
                value, enc_hook=hook, str_keys=True, builtin_types=[msgspec.Raw]
            )
            text = json.dumps(plain, ensure_ascii=False, default=_decode)
            return _encode(json.loads(mend_surrogates(text)))  # which also makes NaN null
    except RecursionError:
        raise TypeError("the value is nested too deeply, or contains itself") from None
    except (ValueError, OverflowError, msgspec.EncodeError) as error:
        raise TypeError(f"the value cannot be encoded as JSON: {error}") from None


def encoded(value: object) -> msgspec.Raw:
    """`value` encoded now, for `dumps` to copy into any number of documents."""
    return msgspec.Raw(dumps(value))


def dumps_abridged(value: object, max_bytes: int) -> bytes:
    """As `dumps`, but a table or array that passes `max_bytes` keeps only its first and last rows.

    The others are never converted, so a million rows do not hold up the event loop.
    """
    return dumps(value, partial(_abridged, max_bytes))


def _abridged(max_bytes: int, value: object) -> object:
    return simplified(value, partial(_rows_within, max_bytes))


def _rows_within(max_bytes: int, count: int, rows: Slicer) -> list[Any]:
    kept = b""
    each_end = 1
    while True:
        left_out = count - 2 * each_end
        is_whole = left_out <= 0
        marker = "" if is_whole else f"... {left_out:,} of {count:,} rows left out ..."
        if is_whole:
            more = rows(0, count)
        else:
            more = [*rows(0, each_end), marker, *rows(count - each_end, count)]
        encoded = dumps_abridged(more, max_bytes)
        if len(encoded) <= max_bytes or not kept:
            kept = encoded
        if is_whole or len(encoded) - len(marker) > max_bytes:
            # Decoded, so that the arrays inside these rows are not abridged all over again.
            return list(loads(kept))
        each_end *= 2


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def loads(data: bytes | bytearray | str) -> Any:
    """Decode JSON, or raise `ValueError`. Strings may hold lone surrogates, as providers' do."""
    try:
        try:
            return _decode(data)
        except (msgspec.DecodeError, UnicodeError):
            text = data if isinstance(data, str) else data.decode("utf-8", "replace")
            return json.loads(text.removeprefix("\ufeff"), parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def plain_copy(value: object) -> Any:
    """`value` as JSON's own types, with lone surrogates mended. Raises `TypeError` as `dumps`."""
    return loads(dumps(value))


def is_deeper_than(value: object, depth: int) -> bool:
    """Whether decoded JSON has more than `depth` levels of arrays and objects."""
    level = [value]
    for _ in range(depth + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [
            child
            for item in containers
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    return True
