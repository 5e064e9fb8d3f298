"""Keeping keys out of a cassette, even those that a tool, a model or an error quotes."""

import json
import os
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from .._values.messages import AssistantMessage, ProviderPart, ReasoningPart, ToolCall
from .._values.secrets import MARK, Secrets
from ..models._http_model import HTTPModel
from ..models._protocol import Model
from ..toolkit._process_group import CREDENTIAL_VARIABLE
from ._cassette_file import Called, Delta, Hosted, Reasoned, Recording, digest_of

# A shorter key is taken for a placeholder, such as "none", which a reply may use as a word.
_SHORTEST_KEY = 12
# A shorter start of a key may end a piece by chance.
_TELLING_START = 4
_LABELS = ("type", "id", "call_id", "name", "status", "origin", "finish_reason")


def keys_of(model: Model | None, *, shortest: int = _SHORTEST_KEY) -> Secrets:
    """The model's key, and whatever else in its headers or the environment may be one."""
    headers = model.extra_headers if isinstance(model, HTTPModel) else {}
    tokens = (value.split(" ")[-1] for value in Secrets().add_headers(headers, by_name=True))
    found = [getattr(model, "api_key", None), *tokens]
    others = [value for name, value in os.environ.items() if CREDENTIAL_VARIABLE.search(name)]
    return Secrets(_spellings(found, shortest) + _spellings(others))


def _spellings(keys: Iterable[object], shortest: int = _SHORTEST_KEY) -> list[str]:
    """Each key, also as JSON escapes it, since a call's arguments and most results are JSON."""
    return [
        spelling
        for key in keys
        if isinstance(key, str) and len(key) >= shortest
        for spelling in {key, json.dumps(key)[1:-1], json.dumps(key, ensure_ascii=False)[1:-1]}
    ]


def without_keys(recording: Recording, model: Model | None, sent: set[str]) -> Recording:
    """`sent` has the credentials known only from a request, such as a key function's."""
    # A copy, as a model in another thread may add to it.
    keys = keys_of(model).add(*_spellings(sent.copy()))
    plain = msgspec.to_builtins(recording)
    plain["reply"] = _hide_split(plain["reply"], keys)
    plain["deltas"] = [
        _hide_split(x, keys) if isinstance(x, dict) and "arguments" in x else x
        for x in plain.get("deltas", ())
    ]
    plain["error"] = _hide_split(plain.get("error"), keys)
    plain["request"] = request_without(plain["request"], keys)
    safe = msgspec.convert(_map_text(plain, keys.hide, names=True), Recording)
    if (error := safe.error) is not None:
        texts = [error.message, error.next_action, error.details]
        error.message, error.next_action, error.details = keys_of(model, shortest=1).hide(texts)
    if safe.request != recording.request:
        safe.digest = digest_of(recording.request)
    pieces = [x if isinstance(x, str) else getattr(x, "text", "") for x in recording.deltas]
    streamed = "".join(pieces)
    is_streamed = keys.hide(streamed) != streamed or _hide_split(pieces, keys) != pieces
    if safe.reply != recording.reply or is_streamed:
        hosted = [x for x in safe.deltas if isinstance(x, Hosted)]
        safe.deltas = [*hosted, *_whole_deltas(safe.read_reply()[0])]  # or they would spell it out
    return safe


def _whole_deltas(message: AssistantMessage) -> Iterable[Delta]:
    """One delta for each part."""
    for part in message.content:
        if isinstance(part, ToolCall):
            yield Called(part.id, part.name, part.arguments_json)
        elif not isinstance(part, ProviderPart) and part.text:
            yield Reasoned(part.text) if isinstance(part, ReasoningPart) else part.text


def request_without(request: dict[str, Any], keys: Secrets) -> Any:
    if messages := request.get("messages"):
        request = {**request, "messages": [_hide_split(each, keys) for each in messages]}
    return _map_text(request, keys.hide, names=True)


def _map_text(value: Any, change: Callable[[str], str], *, names: bool) -> Any:
    """A copy of plain data with its strings changed; the names and labels too, if `names`."""
    if isinstance(value, dict):
        return {
            change(name) if names else name: (
                item if name in _LABELS and not names else _map_text(item, change, names=names)
            )
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_map_text(item, change, names=names) for item in value]
    return change(value) if isinstance(value, str) else value


def _hide_split(value: Any, keys: Secrets) -> Any:
    """Hide each key that some of the strings in `value`, or in the JSON that they hold, spell."""
    pieces: list[str] = []

    def collect(text: str) -> str:
        pieces.extend(text.split('"'))
        return text

    _map_text(value, collect, names=False)
    # From the end, so that a piece's other places stay where they are.
    for index, start, stop in sorted({x for key in keys for x in _spans(key, pieces)})[::-1]:
        pieces[index] = f"{pieces[index][:start]}{MARK}{pieces[index][stop:]}"
    rest = iter(pieces)
    return _map_text(value, lambda x: '"'.join(next(rest) for _ in x.split('"')), names=False)


def _spans(key: str, pieces: list[str]) -> set[tuple[int, int, int]]:
    """The piece, start and stop of each bit of a key that ends one piece and goes on in others."""
    found: set[tuple[int, int, int]] = set()
    begun: dict[int, set[tuple[int, int, int]]] = {}  # by how much of the key they spell
    for index, piece in enumerate(pieces):
        reached = []
        for size, spans in begun.items() if piece else ():
            if piece.startswith(key[size:]):
                found |= {*spans, (index, 0, len(key) - size)}
            elif key.startswith(piece, size):
                reached.append((size + len(piece), {*spans, (index, 0, len(piece))}))
        start = max(0, len(piece) - len(key) + 1)
        while (start := piece.find(key[0], start)) >= 0:
            if key.startswith(piece[start:]):
                reached.append((len(piece) - start, {(index, start, len(piece))}))
            start += 1
        for size, spans in reached:
            if size < _TELLING_START:
                begun[size] = spans
            else:
                begun.setdefault(size, set()).update(spans)
    return found
