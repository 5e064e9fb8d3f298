"""Keeping keys out of a cassette, even those that a tool, a model or an error quotes."""

import copy
import itertools
import json
import math
import operator
import os
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from .._values.messages import AssistantMessage, ProviderPart, ReasoningPart, ToolCall
from .._values.secrets import CREDENTIAL_VARIABLE, MARK, Secrets
from .._wire.request import Request
from ..models._http_model import HTTPModel
from ..models._protocol import Model
from ._cassette_file import (
    Called,
    Delta,
    Hosted,
    ModelFacts,
    Reasoned,
    Recording,
    SavedHistory,
    Tape,
)
from ._cassette_matching import digest_of, plain_request

# A shorter key is taken for a placeholder, such as "none", which a reply may use as a word.
_SHORTEST_KEY = 12
# A shorter start of a key may end a piece by chance.
_TELLING_START = 4
# This much of a key is hidden even if the rest never comes, as it may in a later reply.
_TELLING_RUN = 12
_SHORT_HISTORY = 20  # messages, up to which each request is kept whole, for whoever reads the file
_Spans = set[tuple[int, int, int]]
_Begun = dict[str, set[int]]  # by key, how much of it the messages so far may have spelled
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


def save_without_keys(
    tape: Tape,
    ticket: int,
    request: Request,
    recording: Recording,
    model: Model | None,
    facts: ModelFacts,
) -> None:
    """Fill in the request. Of a long history that only grew, only what is new is read and kept."""
    # A copy, as a model in another thread may add to it.
    keys = keys_of(model).add(*_spellings(tape.credentials.copy()))
    messages, sought = request.messages, frozenset(keys)
    base = tape.histories.get(id(messages[0])) if messages else None
    if not (
        base
        and (base.number or 0) < ticket
        and base.keys == sought
        and len(base.messages) <= len(messages)
        and all(map(operator.is_, base.messages, messages))
    ):
        base = SavedHistory()
    recording.request = plain_request(request.replace(messages=messages[len(base.messages) :]))
    plain = (*base.plain, *recording.request.get("messages", ()))
    if any("source" in each for each in plain):
        recording.heard_after = math.ceil(tape.seconds)
    safe = _without_keys(recording, model, keys, begun := copy.deepcopy(base.begun))
    if has_hidden := base.has_hidden or safe.request != recording.request:
        safe.digest = digest_of(recording.request | ({"messages": plain} if plain else {}))
    if is_long := len(messages) > _SHORT_HISTORY:
        safe.number, safe.follows = ticket, base.number
    tape.save(ticket, safe, facts)
    if is_long:
        saved = SavedHistory(ticket, messages, plain, sought, begun, has_hidden)
        tape.histories[id(messages[0])] = saved


def _without_keys(
    recording: Recording, model: Model | None, keys: Secrets, begun: dict[bool, _Begun]
) -> Recording:
    plain = msgspec.to_builtins(recording)
    plain["request"] = request_without(plain["request"], keys, begun)
    plain["reply"] = _hide_split(plain["reply"], keys, copy.deepcopy(begun[True]))
    plain["deltas"] = [
        _hide_split(x, keys) if isinstance(x, dict) and "arguments" in x else x
        for x in plain.get("deltas", ())
    ]
    plain["error"] = _hide_split(plain.get("error"), keys)
    safe = msgspec.convert(_map_text(plain, keys.hide, names=True), Recording)
    if (error := safe.error) is not None:
        texts = [error.message, error.next_action, error.details]
        error.message, error.next_action, error.details = keys_of(model, shortest=1).hide(texts)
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


def request_without(
    request: dict[str, Any], keys: Secrets, begun: dict[bool, _Begun] | None = None
) -> Any:
    # Replies are followed apart from the rest, since only they come back hidden in a replay.
    begun = begun or {True: {}, False: {}}
    if messages := request.get("messages"):
        hidden = [_hide_split(x, keys, begun[x.get("type") == "assistant"]) for x in messages]
        request = {**request, "messages": hidden}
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


def _hide_split(value: Any, keys: Secrets, begun: _Begun | None = None) -> Any:
    """Hide each key that some of the strings in `value`, or in the JSON that they hold, spell."""
    pieces: list[str] = []

    def collect(text: str) -> str:
        pieces.extend(text.split('"'))
        return text

    _map_text(value, collect, names=False)
    begun, spans = {} if begun is None else begun, _Spans()
    for key in keys:
        spans |= _spans(key, pieces, begun.setdefault(key, set())) | _runs(key, pieces)
    for index, own in itertools.groupby(sorted(spans), lambda span: span[0]):
        kept, end = "", 0
        for _, start, stop in own:
            if start >= end:
                kept += pieces[index][end:start] + MARK
            end = max(end, stop)
        pieces[index] = kept + pieces[index][end:]
    rest = iter(pieces)
    return _map_text(value, lambda x: '"'.join(next(rest) for _ in x.split('"')), names=False)


def _runs(key: str, pieces: list[str]) -> _Spans:
    """Long stretches from within a key. One with no digit may be a word, unless it ends the key."""
    found, half, whole = _Spans(), _TELLING_RUN // 2, "".join(pieces)
    for at in range(0, len(key) - half + 1, half):  # each such stretch holds one of these blocks
        if (block := key[at : at + half]) not in whole:
            continue
        for index, piece in enumerate(pieces):
            start = -1
            while (start := piece.find(block, start + 1)) >= 0:
                left = _shared(key[:at][::-1], piece[max(0, start - at) : start][::-1])
                right = _shared(key[at:], piece[start : start + len(key)])
                run = key[at - left : at + right]
                if len(run) >= _TELLING_RUN and (key.endswith(run) or any(map(str.isdigit, run))):
                    found.add((index, start - left, start + right))
    return found


def _shared(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


def _spans(key: str, pieces: list[str], sizes: set[int]) -> _Spans:
    """The piece, start and stop of each bit of a key that ends one piece and goes on in others.

    `sizes` are those of the key's starts that earlier messages spelled. It gains this one's.
    """
    found = _Spans()
    begun = {size: _Spans() for size in sizes}  # by how much of the key they spell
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
    sizes.update(size for size in begun if size >= _TELLING_START)
    return found.union(*(spans for size, spans in begun.items() if size >= _TELLING_RUN))
