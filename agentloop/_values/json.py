"""JSON in and out, for values that came from a model, a server or a user's tool."""

import json
from collections.abc import Collection, Mapping
from pathlib import PurePath
from typing import Any

import msgspec


def mend_surrogates(text: str) -> str:
    """Join surrogate pairs and replace lone halves with U+FFFD, so the text encodes as UTF-8."""
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def _encode_other(value: object) -> object:
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    for plain in (str, int, float):  # msgspec refuses their subclasses
        if isinstance(value, plain):
            return str.__str__(value) if isinstance(value, str) else plain(value)
    if callable(model_dump := getattr(value, "model_dump", None)):  # pydantic
        return model_dump(mode="json")
    if isinstance(value, Collection):
        return list(value)
    raise TypeError(f"{type(value).__name__} cannot be encoded as JSON")


_encode = msgspec.json.Encoder(enc_hook=_encode_other).encode
_decode = msgspec.json.Decoder().decode


def dumps(value: object) -> bytes:
    """Encode as compact UTF-8 JSON, or raise `TypeError`. Lone surrogates become U+FFFD."""
    try:
        try:
            return _encode(value)
        except UnicodeEncodeError:
            plain = msgspec.to_builtins(value, enc_hook=_encode_other, str_keys=True)
            text = json.dumps(plain, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
            return mend_surrogates(text).encode()
    except RecursionError:
        raise TypeError("the value is nested too deeply, or contains itself") from None
    except (ValueError, OverflowError, msgspec.EncodeError) as error:
        raise TypeError(f"the value cannot be encoded as JSON: {error}") from None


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


# Whatever is kept must encode again later, from any depth of the call stack.
MAX_KEPT_DEPTH = 128
