"""A turn's metadata: JSON from the moment that it is given, and read-only to tools and hooks."""

import functools
from collections.abc import Mapping
from typing import Any, NoReturn

from . import json
from .checks import require

_MAX_BYTES = 64 * 2**10


def encode_metadata(metadata: Mapping[str, Any] | None) -> str:
    if metadata is None:
        return "{}"
    try:
        encoded = json.dumps(metadata)
    except TypeError:
        encoded = b""
    is_object = encoded.startswith(b"{") and len(encoded) <= _MAX_BYTES
    require(is_object, "metadata", metadata, "a dict of plain data, at most 64 KiB as JSON")
    return encoded.decode()


def _refuse(*_: object, **__: object) -> NoReturn:
    raise TypeError("A turn's metadata is read-only. Change a copy.deepcopy of it, or use deps.")


# Subclasses, so that they compare, print and encode as what was given. Their copies are plain.
class _Dict(dict[str, Any]):
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _List(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = append = extend = insert = _refuse
    clear = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return _Dict(zip(value, map(_frozen, value.values()), strict=True))
    return _List(map(_frozen, value)) if isinstance(value, list) else value


class Metadata:
    """Decoded only if someone reads it."""

    def __init__(self, encoded: str) -> None:
        self._encoded = encoded

    @functools.cached_property
    def value(self) -> Mapping[str, Any]:
        return _frozen(json.loads(self._encoded))  # type: ignore[no-any-return]
